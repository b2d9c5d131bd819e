"""OGBench's files. They hold the simulator's states, from which each task computes its own rewards."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError
from d4rl_lite.formats.d4rl import as_column, check_no_missing_keys, check_shapes, check_size, read_flags, read_numbers
from d4rl_lite.ogbench.tasks import OGBenchTask, import_ogbench
from d4rl_lite.trees import Arrays, count_columns

COLUMN_KEYS = ("observations", "actions", "terminals")
STATE_KEYS = ("qpos", "button_states")
MAX_METADATA_BYTES = 2**20


def is_ogbench(file: Mapping[str, Any]) -> bool:
    return "rewards" not in file and any(key in file for key in STATE_KEYS)


def get_state_keys(task: OGBenchTask) -> tuple[str, ...]:
    if task.name.startswith("puzzle"):
        return ("button_states",)
    return STATE_KEYS if task.name.startswith("scene") else ("qpos",)


def read_ogbench(file: Mapping[str, Any], task: OGBenchTask | None) -> Arrays:
    """Return the file's rows, with the states that `task` needs. `terminals` marks each episode's last row."""
    state_keys = get_state_keys(task) if task else ()
    missing_keys = [key for key in state_keys if key not in file]
    if missing_keys and "rewards" in file:
        raise DatasetError(
            f"It has rewards of an unknown task, and lacks the '{missing_keys[0]}' to compute them from. "
            "Give OGBench's own file, or one saved from `make_env_and_datasets(..., add_info=True)`."
        )
    check_no_missing_keys([key for key in COLUMN_KEYS if key not in file] + missing_keys, list(file))
    columns = {key: as_column(key, file[key]) for key in (*COLUMN_KEYS, *state_keys)}
    check_shapes(columns)
    for key in state_keys:
        check_size(columns[key].shape[0], count_columns(columns[key]), 0)

    arrays = {key: read_numbers(key, columns[key]) for key in ("observations", "actions")}
    for key in state_keys:
        # States keep their stored type, since rounding could move one across a goal's boundary.
        arrays[key] = np.asarray(columns[key]).reshape(columns[key].shape[0], -1)
        read_numbers(key, arrays[key])  # Raises for NaN and infinity.
    arrays["terminals"] = read_flags("terminals", columns["terminals"])
    arrays["terminals"][-1] = True  # A file may end in the middle of an episode.
    if arrays["terminals"].all():
        raise DatasetError("No transitions: every row is the last of its episode.")
    return arrays


def pair_ogbench_rows(arrays: Arrays) -> Arrays:
    """Return transitions without rewards. As in OGBench's loader, an episode's last row is only an observation."""
    indices = np.flatnonzero(~arrays["terminals"])
    data = {key: values.take(indices, axis=0) for key, values in arrays.items()}
    return data | {
        "next_observations": arrays["observations"].take(indices + 1, axis=0),
        "episode_ends": arrays["terminals"][indices + 1],
    }


def add_rewards(data: Arrays, task: OGBenchTask, env: Any) -> Arrays:
    """Replace the states by the task's rewards and terminations."""
    states = {key: data[key] for key in get_state_keys(task)}
    for key, values in states.items():
        size = env.unwrapped.model.nq if key == "qpos" else env.unwrapped._num_buttons
        if values.shape[1] != size:
            raise DatasetError(f"'{key}' has {values.shape[1]} columns, but {task.name} needs {size}.")
    import_ogbench().relabel_utils.relabel_dataset(task.env_id, env, states)
    labels = {"rewards": states["rewards"], "terminals": states["masks"] == 0}
    return {key: values for key, values in data.items() if key not in STATE_KEYS} | labels


def read_generator_metadata(file: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the metadata that `python -m d4rl_lite generate` wrote, or None for any other file."""
    if "generated" not in file:
        return None
    entry = file["generated"]
    is_text = (
        getattr(entry, "shape", None) == () and entry.dtype.kind == "U" and entry.dtype.itemsize <= MAX_METADATA_BYTES
    )
    metadata = json.loads(np.asarray(entry).item()) if is_text else None
    if not isinstance(metadata, dict):
        raise DatasetError("Its entry 'generated' is not the JSON object that `python -m d4rl_lite generate` writes.")
    return metadata
