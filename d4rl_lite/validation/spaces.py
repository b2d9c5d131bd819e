"""Check that transitions match an environment's observation and action spaces."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from d4rl_lite.errors import DatasetError, log_info
from d4rl_lite.formats.d4rl import OBSERVATION_KEYS
from d4rl_lite.indexing import iterate_blocks
from d4rl_lite.trees import Arrays, flatten_tree

BOUNDS_TOLERANCE = 0.01  # fraction of a Box's range


def conform_to_spaces(data: Arrays, env: Any, env_name: str) -> Arrays:
    """Return `data` with each leaf of a `Dict` observation in its subspace's shape, or raise DatasetError."""
    observation_space = env.observation_space
    if not isinstance(observation_space, spaces.Dict) and not is_flat_box(observation_space):
        raise DatasetError(
            f"The observation space of {env_name} must be a flat Box or a Dict, not {format_space(observation_space)}. "
            "Wrap the environment in `gymnasium.wrappers.FlattenObservation`, and save the flattened observations."
        )
    if not is_flat_box(env.action_space):
        raise DatasetError(f"The action space of {env_name} must be a flat Box, not {format_space(env.action_space)}.")
    check_observation_keys(data["observations"], observation_space, env_name)
    observations = {
        key: conform_to_space(key, flatten_tree(key, data[key]), observation_space, env_name)
        for key in OBSERVATION_KEYS
    }
    check_action_bounds(conform_to_space("actions", data, env.action_space, env_name), env.action_space, env_name)
    return data | observations


def is_flat_box(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def format_space(space: Any) -> str:
    name = type(space).__name__
    return f"{name} of shape {space.shape}" if space.shape else name


def check_observation_keys(observations: Any, space: Any, env_name: str) -> None:
    actual_keys = ", ".join(map(repr, flatten_tree("observations", observations)))
    expected_keys = ", ".join(map(repr, flatten_tree("observations", space)))
    if actual_keys == expected_keys:
        return
    if not isinstance(observations, Mapping):
        raise DatasetError(
            f"'observations' is one array, but {env_name} has a Dict observation space, so the key of each column is "
            f"unknown. Save an array for each key ({expected_keys}), and likewise for 'next_observations'."
        )
    remedy = "" if isinstance(space, spaces.Dict) else " If a wrapper flattens its observations, remove that wrapper."
    raise DatasetError(f"The data has {actual_keys}, but {env_name} needs {expected_keys}.{remedy}")


def conform_to_space(path: str, leaves: Mapping[str, np.ndarray], space: Any, env_name: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: conform_to_space(f"{path}/{key}", leaves, subspace, env_name) for key, subspace in space.items()}
    if space.shape is None:
        raise DatasetError(f"'{path}' must hold numbers, but {env_name} has a {type(space).__name__} space there.")
    values = leaves[path]
    expected_shape = (len(values), *space.shape)
    if values.size != np.prod(expected_shape):
        raise DatasetError(f"'{path}' has shape {values.shape}, but {env_name} needs {expected_shape}.")
    values = values.reshape(expected_shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # Gymnasium flattens these by indexing.
        stop = space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
        is_valid = ((values >= space.start) & (values < stop) & (values % 1 == 0)).reshape(len(values), -1).all(axis=1)
        if not is_valid.all():
            index = is_valid.argmin()
            raise DatasetError(f"'{path}' has {values[index]} in row {index}, but {env_name} needs {space}.")
        return values.astype(space.dtype)
    return values


def find_rows_out_of_bounds(values: np.ndarray, space: Any) -> np.ndarray:
    """Return a mask of the rows that exceed the bounds of the Box `space` by more than BOUNDS_TOLERANCE."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    with np.errstate(over="ignore"):
        tolerance = np.nan_to_num(BOUNDS_TOLERANCE * (high - low), posinf=BOUNDS_TOLERANCE)
        return ((values < low - tolerance) | (values > high + tolerance)).reshape(len(values), -1).any(axis=1)


def check_action_bounds(actions: np.ndarray, space: Any, env_name: str) -> None:
    masks = [find_rows_out_of_bounds(actions[block], space) for block in iterate_blocks(*actions.shape)]
    indices = np.flatnonzero(np.concatenate(masks))
    if len(indices):
        raise DatasetError(
            f"'actions' has {actions[indices[0]]} in row {indices[0]}, outside the bounds of {env_name}, {space}; "
            f"{len(indices):,} of {len(actions):,} rows are. If they were logged before the environment clipped them, "
            "save `np.clip(actions, env.action_space.low, env.action_space.high)`. If in other units, convert them."
        )


def log_flattening_order(env: Any) -> None:
    """If the user's own wrapper flattens a Dict, the order of the data's columns cannot be checked, so print it."""
    while isinstance(env, gymnasium.Wrapper):
        inner_space = env.env.observation_space
        if isinstance(env, gymnasium.wrappers.FlattenObservation) and isinstance(inner_space, Mapping):
            log_info(
                f"The environment flattens its observations in the order {', '.join(map(str, inner_space))}, and the "
                "data's columns are assumed to be in that order. To have it checked, remove the wrapper and save an "
                "array for each key."
            )
        env = env.env
