"""Detect formats that store T + 1 rows for an episode of T steps, with a dummy action of 0 in the extra row."""

import numpy as np

from d4rl_lite.errors import DatasetError, cite_conversion
from d4rl_lite.indexing import MIN_SAMPLE_SIZE, sample_indices
from d4rl_lite.trees import Arrays, concatenate_leaves

MIN_EPISODE_COUNT = 3
MAX_ZERO_ACTION_FRACTION = 0.1  # If more of the other actions are 0, a zero action is no evidence of a dummy row.
MIN_EXPLAINED_VARIANCE_GAIN = 0.05


def check_no_dummy_rows(data: Arrays) -> None:
    start_mask = np.append(True, data["episode_ends"][:-1])
    # A valid policy can also start with a zero action, so the dynamics must confirm the shift.
    if has_only_zero_actions(data, start_mask) and are_actions_delayed(data):
        raise DatasetError(
            f"The first action of all {start_mask.sum():,} episodes is 0, and each step is predicted by the next row's "
            "action: 'actions' and 'rewards' are one row late, as in ExORL's and Dreamer's files. "
            + cite_conversion("Dummy first row")
        )
    for end_mask in data["episode_ends"], data["terminals"]:
        if has_only_zero_actions(data, end_mask) and are_empty_steps(data, np.flatnonzero(end_mask)):
            raise DatasetError(
                f"The last row of {end_mask.sum():,} episodes has action 0, reward 0 and no new observation: it holds "
                "only the final observation, as in RLDS, and is not a transition. " + cite_conversion("Dummy last row")
            )


def has_only_zero_actions(data: Arrays, mask: np.ndarray) -> bool:
    """Return whether the action is 0 in every transition of `mask`, and rarely elsewhere."""
    if mask.sum() < MIN_EPISODE_COUNT or mask.all() or data["actions"][mask].any():
        return False
    other_actions = data["actions"][sample_indices(np.flatnonzero(~mask))]
    return bool((other_actions == 0).all(axis=1).mean() < MAX_ZERO_ACTION_FRACTION)


def are_empty_steps(data: Arrays, indices: np.ndarray) -> bool:
    observations = concatenate_leaves(data["observations"], indices)
    next_observations = concatenate_leaves(data["next_observations"], indices)
    return not data["rewards"][indices].any() and np.array_equal(observations, next_observations)


def are_actions_delayed(data: Arrays) -> bool:
    """Return whether a linear model predicts each step better from the next row's action than from its own."""
    indices = sample_indices(np.flatnonzero(~data["episode_ends"]))
    observations = np.float64(concatenate_leaves(data["observations"], indices))
    if len(indices) < MIN_SAMPLE_SIZE + observations.shape[1] + data["actions"].shape[1]:
        return False
    steps = standardize_columns(concatenate_leaves(data["next_observations"], indices) - observations)

    def compute_residual_variance(actions: np.ndarray) -> np.ndarray:
        inputs = standardize_columns(np.hstack([observations, actions]))
        return np.var(steps - inputs @ np.linalg.lstsq(inputs, steps)[0], axis=0)

    gain = compute_residual_variance(data["actions"][indices]) - compute_residual_variance(data["actions"][indices + 1])
    return bool(gain.max() > max(MIN_EXPLAINED_VARIANCE_GAIN, -gain.min()))


def standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
