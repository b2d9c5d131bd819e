"""Resolve a dataset source (a task's name, a file or a Minari dataset), detect its format, and read its rows."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d4rl_lite.cache.downloads import fetch_dataset
from d4rl_lite.errors import DatasetError, cite_conversion, prefix_errors
from d4rl_lite.formats.d3rlpy import is_d3rlpy_v1, is_d3rlpy_v2, read_d3rlpy_v1, read_d3rlpy_v2
from d4rl_lite.formats.d4rl import standardize_arrays
from d4rl_lite.formats.files import open_arrays
from d4rl_lite.formats.minari import extract_metadata, find_minari_directory, open_minari, read_minari
from d4rl_lite.formats.ogbench import is_ogbench, read_generator_metadata, read_ogbench
from d4rl_lite.ogbench.tasks import OGBenchTask, find_ogbench_task
from d4rl_lite.registry import TASKS, get_task_spec
from d4rl_lite.trees import Arrays

MINARI_ID = re.compile(r"[\w-]+(/[\w-]+)+-v\d+")  # Every published Minari id has a namespace.


class Dataset(NamedTuple):
    source: str  # its name in messages
    arrays: Arrays  # in D4RL's layout, unless `is_ogbench_layout`
    origin: dict[str, Any]  # for a run's config.json
    is_ogbench_layout: bool = False


def get_dataset(source: str | os.PathLike[str]) -> Arrays:
    """Read and check a dataset: a D4RL task's (downloaded if necessary), an .hdf5, .h5 or .npz file, or Minari's.

    The result has `observations`, `actions`, `rewards` and `terminals`, and `timeouts` and `next_observations`
    if the source has them.
    """
    dataset = read_dataset(os.fspath(source))
    if dataset.is_ogbench_layout:
        raise DatasetError(f"{source}: It is in OGBench's layout, which has no rewards. `load_task` computes a task's.")
    return dataset.arrays


def read_dataset(source: str, ogbench_task: OGBenchTask | None = None) -> Dataset:
    """With an `ogbench_task`, the dataset must be in OGBench's layout."""
    if is_ogbench_name(source) and ogbench_task is None:
        raise DatasetError(f"{source} is an OGBench task, whose rewards come from its environment. Give it to --env.")
    if source in TASKS or is_ogbench_name(source):
        source = os.fspath(fetch_dataset(source))
    with prefix_errors(source):
        if directory := find_minari_directory(source):
            if ogbench_task:
                raise DatasetError(f"It is a Minari dataset, but {ogbench_task.name} needs a file in OGBench's layout.")
            minari_dataset = open_minari(directory)
            return Dataset(source, read_minari(minari_dataset), {"minari": extract_metadata(minari_dataset)})
        path = Path(os.path.expanduser(source))
        if not path.exists():
            reject_unknown_name(source)
        with open_arrays(path) as file:
            if ogbench_task or is_ogbench(file):
                metadata = read_generator_metadata(file)
                origin = {"generated": metadata} if metadata else {}
                return Dataset(source, read_ogbench(file, ogbench_task), origin, is_ogbench_layout=True)
            return Dataset(source, read_file(file), {})


def is_ogbench_name(source: str) -> bool:
    return find_ogbench_task(source) is not None and not os.path.exists(source)


def reject_unknown_name(source: str) -> None:
    """Raise if `source`, which is not a file, has the form of a Minari id or of a task's name."""
    path = Path(source)
    if MINARI_ID.fullmatch(source):
        raise DatasetError(
            f"No such file, nor local Minari dataset. Run `minari download {source}`, and give minari:{source}."
        )
    if not path.suffix and len(path.parts) == 1:
        get_task_spec(source)  # Probably a misspelt name: this raises, and suggests the nearest.


def read_file(file: Mapping[str, Any]) -> Arrays:
    if is_d3rlpy_v1(file):
        return read_d3rlpy_v1(file)
    if is_d3rlpy_v2(file):
        return read_d3rlpy_v2(file)
    if "observations" not in file:
        reject_episode_groups(file)
    arrays = standardize_arrays(file)
    if "timeouts" not in arrays and has_nonzero_terminal_masks(file, arrays["terminals"]):
        raise DatasetError(
            "'masks' is nonzero where 'terminals' is true, as in the output of OGBench's loader: there 'terminals' "
            "marks every episode's end. For an OGBench task, give OGBench's own file, and the task's name to --env. "
            "Otherwise save 'terminals' as 'timeouts', and `masks == 0` as 'terminals'."
        )
    return arrays


def reject_episode_groups(file: Mapping[str, Any]) -> None:
    """Raise for the known layouts that have an HDF5 group for each episode."""
    if "episode_0" in file:
        raise DatasetError(
            "It holds a Minari dataset's episodes, without the metadata.json that describes them. "
            "Give the dataset's directory, or minari:ID."
        )
    groups = file.get("data")
    if isinstance(groups, Mapping) and any(name.startswith("demo_") for name in groups):
        raise DatasetError(f"It has robomimic's layout, a group for each episode. {cite_conversion('robomimic')}")


def has_nonzero_terminal_masks(file: Mapping[str, Any], terminals: np.ndarray) -> bool:
    masks: Any = file.get("masks")
    if getattr(masks, "shape", None) not in (terminals.shape, (*terminals.shape, 1)) or masks.dtype.kind not in "biuf":
        return False
    return bool((np.ravel(masks)[terminals] != 0).any())
