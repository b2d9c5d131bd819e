"""Find rows that cross from one episode into the next, although their flags do not say so.

A vector environment resets automatically. By default the reset takes one call of `step`, which a recording loop logs as
a row from the last observation to the next episode's first. With `AutoresetMode.SAME_STEP`, an episode's last step
returns the next episode's first observation. But some tasks do continue after a flag, so a reset row must also differ
from ordinary rows: in its reward, or in the size of its step.
"""

import numpy as np

from d4rl_lite.formats.d4rl import get_flagged_ends
from d4rl_lite.indexing import MIN_SAMPLE_SIZE, sample_indices
from d4rl_lite.transitions.continuity import match_episode_ends
from d4rl_lite.trees import Arrays, concatenate_leaves

RESET_THRESHOLD = 1.5  # A step next to a flag is a reset above this multiple of ordinary steps' 99th percentile.


def find_reset_rows(arrays: Arrays, mismatch_mask: np.ndarray, is_shuffled: bool) -> np.ndarray:
    """Return a mask of the reset rows of a dataset with `next_observations`."""
    end_mask = get_flagged_ends(arrays)
    if is_shuffled:  # Also true if the rows of a vector environment's sub-environments are interleaved.
        continued_mask, continuation_mask = match_episode_ends(arrays, end_mask)
    else:
        continued_mask = end_mask & ~mismatch_mask
        continued_mask[-1] = False
        continuation_mask = np.roll(continued_mask, 1)
    continuation_mask &= ~end_mask
    ordinary_mask = ~end_mask & ~continuation_mask
    if are_reset_steps(arrays, continuation_mask, ordinary_mask):
        return continuation_mask

    truncated_mask = end_mask & ~arrays["terminals"]  # A terminal row's next observation is never used.
    candidate_mask = truncated_mask & continued_mask
    if not candidate_mask.any() or compute_discontinuity_fraction(arrays, candidate_mask, ordinary_mask) <= 0.5:
        return np.zeros_like(end_mask)
    final_indices = np.flatnonzero(truncated_mask & ~continued_mask)  # No row continues these, so each is tested alone.
    truncated_mask[final_indices] = find_discontinuities(arrays, final_indices, ordinary_mask)
    return truncated_mask


def find_unpaired_reset_rows(arrays: Arrays) -> np.ndarray:
    """Return a mask of the reset rows of a dataset without `next_observations`."""
    end_mask = get_flagged_ends(arrays)
    candidate_mask = np.append(False, end_mask[:-1]) & ~end_mask
    ordinary_mask = ~end_mask & ~candidate_mask
    candidate_mask[-1] = ordinary_mask[-1] = False  # The last row has no next observation.
    if (
        are_reset_steps(arrays, candidate_mask, ordinary_mask)
        and compute_discontinuity_fraction(arrays, np.roll(candidate_mask, -1), ordinary_mask) < 0.1
    ):
        return candidate_mask
    return np.zeros_like(end_mask)


def are_reset_steps(arrays: Arrays, candidate_mask: np.ndarray, ordinary_mask: np.ndarray) -> bool:
    """A reset's reward is 0, or a constant after a shift. If other steps have that reward too, step sizes decide."""
    rewards, other_rewards = arrays["rewards"][candidate_mask], arrays["rewards"][~candidate_mask]
    if len(rewards) == 0 or np.ptp(rewards) > 0 or len(other_rewards) < MIN_SAMPLE_SIZE:
        return False
    if rewards[0] == 0 and (other_rewards == 0).mean() < 0.01:
        return True
    return compute_discontinuity_fraction(arrays, candidate_mask, ordinary_mask) > 0.5


def compute_discontinuity_fraction(arrays: Arrays, candidate_mask: np.ndarray, ordinary_mask: np.ndarray) -> float:
    return float(find_discontinuities(arrays, sample_indices(np.flatnonzero(candidate_mask)), ordinary_mask).mean())


def find_discontinuities(arrays: Arrays, indices: np.ndarray, ordinary_mask: np.ndarray) -> np.ndarray:
    """Return, for each row in `indices`, whether it changes the observation far more than ordinary rows do."""
    if ordinary_mask.sum() < MIN_SAMPLE_SIZE:
        return np.zeros(len(indices), bool)
    ordinary_sizes = compute_step_sizes(arrays, sample_indices(np.flatnonzero(ordinary_mask)))
    scale = np.quantile(ordinary_sizes, 0.99, axis=0)
    threshold = RESET_THRESHOLD * np.quantile(normalize_step_sizes(ordinary_sizes, scale).max(axis=1), 0.99)
    return normalize_step_sizes(compute_step_sizes(arrays, indices), scale).max(axis=1) > threshold


def compute_step_sizes(arrays: Arrays, indices: np.ndarray) -> np.ndarray:
    """Return the absolute change of each observation column in the rows `indices`: (row count, column count)."""
    if "next_observations" in arrays:
        next_observations = concatenate_leaves(arrays["next_observations"], indices)
    else:
        next_observations = concatenate_leaves(arrays["observations"], indices + 1)
    return np.abs(np.subtract(next_observations, concatenate_leaves(arrays["observations"], indices), dtype=np.float64))


def normalize_step_sizes(step_sizes: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Divide each column by its `scale`. A column of scale 0, such as a goal or a button, becomes 0."""
    return step_sizes / np.where(scale > 0, scale, np.inf)
