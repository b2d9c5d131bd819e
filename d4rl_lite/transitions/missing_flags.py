"""Warn about resets that no flag marks. Without `next_observations`, nothing else reveals an episode boundary."""

import numpy as np

from d4rl_lite.errors import log_warning
from d4rl_lite.indexing import MIN_SAMPLE_SIZE, iterate_blocks, sample_indices
from d4rl_lite.transitions.resets import compute_step_sizes, normalize_step_sizes
from d4rl_lite.trees import Arrays, concatenate_leaves, flatten_tree

# Step sizes above which a step counts as a reset, in multiples of a column's scale.
DISCONTINUITY_THRESHOLD = 5.0  # Valid steps in D4RL's Walker2d reach 4.5.
UNRELIABLE_TIMEOUT_THRESHOLD = 3.0  # Applies if the steps at the timeouts are of ordinary size.
DRIFT_STEP_COUNT = 10  # Steps over which motion accumulates measurably, and sensor noise does not.
MIN_START_COUNT = 10  # Episodes needed to estimate the range of initial observations.


def warn_about_missing_flags(arrays: Arrays, end_mask: np.ndarray) -> None:
    inner_indices = np.flatnonzero(~end_mask[:-1])
    if len(inner_indices) < MIN_SAMPLE_SIZE:
        return
    truncated_indices = np.flatnonzero((end_mask & ~arrays["terminals"])[:-1])
    # If every flag is misaligned, `inner_indices` holds as many resets as there are flags.
    quantile = np.clip(1 - 2 * len(truncated_indices) / len(inner_indices), 0.5, 0.99)
    typical_size = np.quantile(compute_step_sizes(arrays, sample_indices(inner_indices)), quantile, axis=0)
    scale = compute_column_scales(arrays, end_mask, typical_size)

    def measure_steps(indices: np.ndarray) -> np.ndarray:
        return normalize_step_sizes(compute_step_sizes(arrays, indices), scale)

    threshold = DISCONTINUITY_THRESHOLD
    if len(truncated_indices):  # Flags that do mark resets show how large a reset is, compared with a collision.
        reset_size = np.median(measure_steps(sample_indices(truncated_indices)).max(axis=1))
        threshold = max(threshold, reset_size / 2) if reset_size > 1 else UNRELIABLE_TIMEOUT_THRESHOLD
    blocks = iterate_blocks(len(inner_indices), len(scale))
    sizes = np.concatenate([measure_steps(inner_indices[block]).max(axis=1) for block in blocks])
    indices = inner_indices[sizes > threshold]
    indices = indices[are_initial_observations(arrays, indices + 1, end_mask, typical_size)]
    if len(indices):
        column = measure_steps(indices[:1]).argmax()
        step_size = compute_step_sizes(arrays, indices[:1])[0, column]
        log_warning(
            f"{len(indices):,} transitions have observation discontinuities where 'terminals' and 'timeouts' are false "
            f"(first index: {indices[0]}, where column {column} changes by {step_size:.3g}; {quantile:.0%} of its "
            f"steps are within {typical_size[column]:.3g}). If they are resets, set 'timeouts' in those rows, or add "
            "'next_observations'."
        )


def compute_column_scales(arrays: Arrays, end_mask: np.ndarray, typical_size: np.ndarray) -> np.ndarray:
    """Return the unit in which each column's steps are measured, or 0 for a column that is usually at rest.

    The position of an object that is rarely touched changes only by sensor noise in most rows, so its typical step says
    nothing about how far it can move in one step.
    """
    leaves = flatten_tree("", arrays["observations"]).values()
    column_range = np.concatenate([np.float64(leaf.max(axis=0)) - leaf.min(axis=0) for leaf in leaves])
    min_scale = column_range / 20  # In a slowly moving column, a reset must also cross much of the range.
    is_at_rest = typical_size == 0

    episode_ids = np.cumsum(end_mask) - end_mask
    indices = sample_indices(np.flatnonzero(episode_ids[:-DRIFT_STEP_COUNT] == episode_ids[DRIFT_STEP_COUNT:]))
    if len(indices) >= MIN_SAMPLE_SIZE:
        later_observations = np.float64(concatenate_leaves(arrays["observations"], indices + DRIFT_STEP_COUNT))
        drift = np.median(np.abs(later_observations - concatenate_leaves(arrays["observations"], indices)), axis=0)
        noise = np.median(compute_step_sizes(arrays, indices), axis=0)
        is_at_rest |= (typical_size < min_scale) & (drift <= 2 * noise)
    return np.where(is_at_rest, 0, np.maximum(typical_size, min_scale))


def are_initial_observations(
    arrays: Arrays, indices: np.ndarray, end_mask: np.ndarray, typical_size: np.ndarray
) -> np.ndarray:
    """Return, for each row in `indices`, whether its observation could start an episode, judged by the known starts."""
    start_indices = np.flatnonzero(np.append(True, end_mask[:-1]))
    if len(start_indices) < MIN_START_COUNT:
        return np.ones(len(indices), bool)
    starts = np.float64(concatenate_leaves(arrays["observations"], start_indices))
    margin = np.ptp(starts, axis=0) + DISCONTINUITY_THRESHOLD * typical_size
    observations = concatenate_leaves(arrays["observations"], indices)
    is_in_range = (observations >= starts.min(axis=0) - margin) & (observations <= starts.max(axis=0) + margin)
    return is_in_range.all(axis=1)
