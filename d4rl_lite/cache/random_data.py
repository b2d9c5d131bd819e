"""Cache a benchmark's random data on disk, so that it is collected once.

A file is named KEY-CHECKSUM.npz. KEY is a hash of everything that determines the data; CHECKSUM is the file's hash.
"""

import hashlib
import importlib
import json
import platform
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from d4rl_lite.env_config import EnvironmentConfig
from d4rl_lite.errors import log_info
from d4rl_lite.registry import TASKS, get_d4rl_cache_directory
from d4rl_lite.trees import Arrays

LIBRARIES = ("gymnasium", "mujoco", "numpy")
SOURCE_PATHS = [Path(__file__).parents[1] / name for name in ("environments.py", "ogbench/tasks.py", "physics.py")]


def is_benchmark(config: EnvironmentConfig) -> bool:
    """Only a benchmark's data may be cached, since the key does not cover a user's code."""
    if config.name not in TASKS and not config.ogbench_task:
        return False
    return str(get_registered_spec(config).entry_point).startswith(("d4rl_lite.", "ogbench."))


def get_registered_spec(config: EnvironmentConfig) -> Any:
    return gymnasium.spec(config.ogbench_task.env_id if config.ogbench_task else config.name)


def compute_cache_key(config: EnvironmentConfig, recipe: str, max_episode_steps: int | None) -> str:
    """The key covers the environment but not the task's name, so D4RL's datasets of one robot share random data."""
    spec = get_registered_spec(config)
    libraries = (*LIBRARIES, "dm_control", "ogbench") if config.ogbench_task else LIBRARIES
    inputs = {
        "recipe": recipe,
        "environment": [spec.entry_point, spec.kwargs, max_episode_steps or spec.max_episode_steps],
        "versions": [version(library) for library in libraries],
        "platform": [platform.system(), platform.machine()],
    }
    digest = hashlib.sha256(json.dumps(inputs, default=repr).encode())
    # Source files are hashed too, since a researcher may edit a benchmark.
    paths = SOURCE_PATHS + list_package_files("gymnasium", "envs/mujoco/assets/*.xml", "envs/mujoco/mujoco_env.py")
    if config.ogbench_task:
        paths += list_package_files("ogbench", "**/*.py", "**/*.xml")
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def list_package_files(package: str, *patterns: str) -> list[Path]:
    directory = Path(importlib.import_module(package).__path__[0])
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def load_or_collect(key: str, collect: Callable[[], Arrays]) -> Arrays:
    directory = get_d4rl_cache_directory() / "random"
    for path in directory.glob(f"{key}-*.npz"):
        try:
            if path.name == compute_file_name(key, path):
                with np.load(path) as file:
                    return dict(file)
            log_info(f"{path} is corrupt, so the random data is collected again.")
            path.unlink()
        except OSError as error:
            log_info(f"Cannot use the random data in {path}: {error}")
    data = collect()
    try:
        save_data(data, key, directory)
    except OSError as error:
        log_info(f"Cannot cache the random data in {directory}: {error}. Set D4RL_DATASET_DIR to another directory.")
    return data


def save_data(data: Arrays, key: str, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as temporary_directory:
        path = Path(temporary_directory) / "data.npz"
        np.savez(path, allow_pickle=False, **data)
        path.replace(directory / compute_file_name(key, path))


def compute_file_name(key: str, path: Path) -> str:
    with path.open("rb") as file:
        return f"{key}-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.npz"
