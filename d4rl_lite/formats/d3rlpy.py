"""Convert d3rlpy's HDF5 files to D4RL's layout. Neither version records an episode's last observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError
from d4rl_lite.formats.d4rl import (
    as_column,
    check_no_missing_keys,
    check_shapes,
    check_size,
    read_flags,
    select_dtype,
    standardize_arrays,
)
from d4rl_lite.trees import Arrays, count_columns

COLUMN_KEYS = ("observations", "actions", "rewards")


def is_d3rlpy_v1(file: Mapping[str, Any]) -> bool:
    has_d4rl_boundaries = any(key in file for key in ("timeouts", "truncations", "next_observations"))
    return not has_d4rl_boundaries and ("episode_terminals" in file or "discrete_action" in file)


def read_d3rlpy_v1(file: Mapping[str, Any]) -> Arrays:
    """The episodes are concatenated, and `episode_terminals` marks each one's last row."""
    if "discrete_action" in file and "version" not in file:
        raise DatasetError(
            "It has no 'version', so d3rlpy wrote it before 1.0, when each row held the reward of the step before. "
            "Move 'rewards' and 'terminals' one row earlier within each episode, and save it in D4RL's layout."
        )
    if "discrete_action" in file and np.asarray(file["discrete_action"]).any():
        raise DatasetError("Its actions are discrete, but must be continuous.")
    check_no_missing_keys(
        [key for key in (*COLUMN_KEYS, "terminals", "episode_terminals") if key not in file], list(file)
    )
    arrays = standardize_arrays(
        {key: file[key] for key in (*COLUMN_KEYS, "terminals")} | {"timeouts": file["episode_terminals"]}
    )
    return arrays | {"timeouts": arrays["timeouts"] & ~arrays["terminals"]}


def is_d3rlpy_v2(file: Mapping[str, Any]) -> bool:
    return "num_episodes" in file and "columns" in file and "observations" not in file


def read_d3rlpy_v2(file: Mapping[str, Any]) -> Arrays:
    """Each episode has its own arrays: `observations_0`, `actions_0`, `rewards_0`, `terminated_0`, and so on."""
    if "observations_0_0" in file:
        raise DatasetError(
            "Its observations are tuples. Save them in D4RL's layout, as 'observations/KEY' for each element."
        )
    episode_count = int(np.asarray(file["num_episodes"]).item())
    if episode_count < 1:
        raise DatasetError("It has no episodes.")
    lengths = [count_episode_rows(file, episode) for episode in range(episode_count)]
    row_count = sum(lengths)
    check_size(row_count, count_columns(file["observations_0"]), count_columns(file["actions_0"]))

    arrays: Arrays = {"terminals": np.zeros(row_count, bool), "timeouts": np.zeros(row_count, bool)}
    for key in COLUMN_KEYS:
        first_column = file[f"{key}_0"]
        arrays[key] = np.empty((row_count, *first_column.shape[1:]), select_dtype(key, first_column.dtype))
    for episode, stop in enumerate(np.cumsum(lengths)):
        for key in COLUMN_KEYS:
            arrays[key][stop - lengths[episode] : stop] = file[f"{key}_{episode}"]
        terminated = read_flags(f"terminated_{episode}", file[f"terminated_{episode}"]).item()
        arrays["terminals" if terminated else "timeouts"][stop - 1] = True
    return standardize_arrays(arrays)


def count_episode_rows(file: Mapping[str, Any], episode: int) -> int:
    for key in (*COLUMN_KEYS, "terminated"):
        if f"{key}_{episode}" not in file:
            raise DatasetError(f"Missing key '{key}_{episode}'.")
    try:
        columns = {key: as_column(key, file[f"{key}_{episode}"]) for key in COLUMN_KEYS}
        check_shapes(columns)
    except DatasetError as error:
        raise DatasetError(f"Episode {episode}: {error}") from None
    for key, column in columns.items():
        if column.shape[1:] != file[f"{key}_0"].shape[1:]:
            raise DatasetError(f"Episode {episode}: '{key}' has rows of another size than in episode 0.")
    return columns["rewards"].shape[0]
