"""Find episode boundaries, and the transitions between them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from d4rl_lite.errors import DatasetError, log_warning
from d4rl_lite.formats.d4rl import get_flagged_ends, standardize_arrays
from d4rl_lite.transitions.continuity import find_mismatches
from d4rl_lite.transitions.missing_flags import warn_about_missing_flags
from d4rl_lite.transitions.padding import drop_padding
from d4rl_lite.transitions.resets import find_reset_rows, find_unpaired_reset_rows
from d4rl_lite.trees import Arrays, select_rows


class Transitions(NamedTuple):
    data: Arrays  # as `qlearning_dataset` returns it
    is_shuffled: bool = False


def qlearning_dataset(raw: Mapping[str, Any]) -> Arrays:
    """Check a dataset in D4RL's layout, and return its transitions in their order.

    `actions` (N, size) and `rewards` (N,) are float32. `observations` and `next_observations` (N, size) are float32, or
    float64 if float32 cannot represent their type; a dict of arrays stays a dict. `terminals` (N,) is true where not to
    bootstrap; `episode_ends` (N,) is true at each episode's last transition, terminated or truncated. `raw` is not
    modified. To save memory, the result shares its arrays where possible.
    """
    return build_transitions(standardize_arrays(raw)).data


def is_shuffled(raw: Mapping[str, Any]) -> bool:
    """Return whether most rows are followed by an unrelated row without a flag, so that episodes are undefined."""
    arrays = standardize_arrays(raw)
    return "next_observations" in arrays and has_shuffled_rows(arrays, find_mismatches(arrays))


def has_shuffled_rows(arrays: Arrays, mismatch_mask: np.ndarray) -> bool:
    return bool((mismatch_mask & ~get_flagged_ends(arrays)).mean() > 0.5)


def build_transitions(arrays: Arrays) -> Transitions:
    arrays = drop_padding(arrays)
    return filter_rows(arrays) if "next_observations" in arrays else pair_rows(arrays)


def filter_rows(arrays: Arrays) -> Transitions:
    """Return the transitions of a dataset with `next_observations`: every row that is an environment step."""
    mismatch_mask = find_mismatches(arrays)
    shuffled = has_shuffled_rows(arrays, mismatch_mask)
    data = {key: values for key, values in arrays.items() if key != "timeouts"}
    data["episode_ends"] = get_flagged_ends(arrays) | mismatch_mask
    data["episode_ends"][-1] = True
    reset_mask = find_reset_rows(arrays, mismatch_mask, shuffled)
    if reset_mask.any():
        data["episode_ends"][:-1] |= reset_mask[1:]
        data = select_rows(data, np.flatnonzero(~reset_mask))
        warn_about_reset_rows(reset_mask)
    return Transitions(data, shuffled)


def pair_rows(arrays: Arrays) -> Transitions:
    """Return the transitions of a dataset without `next_observations`: row i + 1 supplies that of row i."""
    end_mask = get_flagged_ends(arrays)
    reset_mask = find_unpaired_reset_rows(arrays)
    if reset_mask.any():
        # A reset row holds the last observation of the preceding episode, which therefore ends one row later.
        end_mask[:-1] &= arrays["terminals"][:-1] | ~reset_mask[1:]
        end_mask |= reset_mask
        warn_about_reset_rows(reset_mask)
    warn_about_missing_flags(arrays, end_mask)
    end_mask[-1] = True

    # The next observation of an episode's last row was not recorded. Only a terminal transition does not need it.
    indices = np.flatnonzero(arrays["terminals"] | ~end_mask)
    if len(indices) == 0:
        raise DatasetError("No transitions: every row is the last of its episode, and 'next_observations' is missing.")
    data = {key: select_rows(arrays[key], indices) for key in ("observations", "actions", "rewards", "terminals")}
    # A terminal transition repeats its own observation, since the following row may belong to another episode.
    next_indices = np.where(data["terminals"], indices, indices + 1)
    data["next_observations"] = select_rows(arrays["observations"], next_indices)
    data["episode_ends"] = data["terminals"] | np.append(np.diff(indices) > 1, True)
    return Transitions(data)


def warn_about_reset_rows(reset_mask: np.ndarray) -> None:
    log_warning(
        f"Dropped {reset_mask.sum():,} rows that cross from one episode into the next, as a vector environment's "
        f"automatic resets do (first index: {reset_mask.argmax()})."
    )
