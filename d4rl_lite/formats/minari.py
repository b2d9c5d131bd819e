"""Find a local Minari dataset, and convert its episodes to D4RL's layout."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from d4rl_lite.errors import DatasetError
from d4rl_lite.formats.d4rl import check_shape, check_size, select_dtype, standardize_arrays
from d4rl_lite.formats.minari_specs import check_entry_points
from d4rl_lite.trees import Arrays, flatten_tree

MINARI_PREFIX = "minari:"
METADATA_FILE = "metadata.json"
NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def find_minari_directory(source: str) -> Path | None:
    """Return the `data` directory of the dataset that `source` names: minari:ID, a bare id, or a path into it."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets")))
    if source.startswith(MINARI_PREFIX):
        return root / source.removeprefix(MINARI_PREFIX) / "data"
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        candidates = [root / source / "data"]
    elif path.name in ("main_data.hdf5", METADATA_FILE):
        candidates = [path.parent]
    else:
        candidates = [path / "data", path]
    return next((directory for directory in candidates if os.path.isfile(directory / METADATA_FILE)), None)


def open_minari(directory: Path) -> Any:
    """Return the `MinariDataset`, without reading its episodes."""
    try:
        import minari
    except ImportError as error:
        raise DatasetError(
            f'Minari datasets need the `minari` extra ({error}): pip install "minari[hdf5,hf]"'
        ) from error
    if not directory.exists():
        raise DatasetError("No such local Minari dataset (`minari list local`). Get it with `minari download ID`.")
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    try:
        if not {"observation_space", "action_space"} <= set(metadata):  # Minari will get them from the environment.
            check_entry_points(json.loads(metadata["env_spec"]))
        return minari.MinariDataset(directory)
    except ImportError as error:
        raise DatasetError(f'{error}. This storage format needs: pip install "minari[arrow]"') from error
    except (AssertionError, TypeError, AttributeError) as error:
        raise DatasetError(f"Its {METADATA_FILE} is not in Minari's format ({error!r}).") from error


def extract_metadata(dataset: Any) -> dict[str, Any]:
    """Return the dataset's id and environment specs, as JSON data."""
    metadata = {"id": dataset.id}
    for key, spec in ("env_spec", dataset.env_spec), ("eval_env_spec", dataset._eval_env_spec):
        if spec is not None:
            metadata[key] = json.loads(spec.to_json())
    return metadata


def read_minari(dataset: Any) -> Arrays:
    row_count = int(dataset.total_steps)
    if row_count == 0:
        raise DatasetError("It has no steps.")
    observation_sizes = get_column_counts("observations", dataset.observation_space, row_count)
    sizes = observation_sizes | get_column_counts("actions", dataset.action_space, row_count)
    check_size(row_count, sum(observation_sizes.values()), sizes["actions"])
    sizes |= {f"next_{path}": size for path, size in observation_sizes.items()}
    sizes |= {"rewards": 1, "terminals": 1, "timeouts": 1}

    arrays: Arrays = {}
    start = 0
    for episode in dataset.iterate_episodes():
        step_count = len(episode.rewards)
        if step_count == 0:
            continue
        columns = get_episode_columns(episode)
        for path, size in sizes.items():
            values = np.asarray(columns[path])
            if len(values) != step_count:
                raise DatasetError(
                    f"Episode {episode.id} has {step_count} rewards, but '{path}' has {len(values)} rows."
                )
            if start == 0:
                arrays[path] = np.empty((row_count, size), select_dtype(path, values.dtype))
            arrays[path][start : start + step_count] = values.reshape(step_count, size)
        start += step_count
        if not episode.terminations[-1]:
            arrays["timeouts"][start - 1] = True  # An episode's recording may stop with neither flag set.
    if start != row_count:
        raise DatasetError(f"Its metadata counts {row_count:,} steps, but its episodes hold {start:,}.")
    return standardize_arrays(arrays)


def get_column_counts(key: str, space: Any, row_count: int) -> dict[str, int]:
    """Return the number of values per step in each leaf of `space`, by path."""
    if key == "observations" and isinstance(space, spaces.Dict):
        subspaces = flatten_tree(key, space)
        for path, subspace in subspaces.items():
            if not isinstance(subspace, NUMERIC_SPACES):
                raise DatasetError(f"'{path}' must hold numbers, but comes from a {type(subspace).__name__} space.")
            check_shape(path, (row_count, *subspace.shape))
        return {path: math.prod(subspace.shape) for path, subspace in subspaces.items()}
    if isinstance(space, spaces.Box) and len(space.shape) <= 1:
        return {key: math.prod(space.shape)}
    actual = f"{type(space).__name__} {space.shape}"
    if key == "actions":
        raise DatasetError(f"'actions' must come from a flat Box space, not {actual}.")
    raise DatasetError(
        f"'observations' must come from a flat Box or a Dict space, not {actual}. "
        "Record the environment through `gymnasium.wrappers.FlattenObservation`."
    )


def get_episode_columns(episode: Any) -> Arrays:
    columns = {
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": episode.terminations,
        "timeouts": episode.truncations,
    }
    for path, values in flatten_tree("observations", episode.observations).items():
        columns |= {path: values[:-1], f"next_{path}": values[1:]}
    return columns
