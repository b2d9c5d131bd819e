"""Generate a file of OGBench's "play" data in parallel, with metadata that identifies it as generated."""

import contextlib
import json
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Generator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from d4rl_lite.errors import DatasetError
from d4rl_lite.generation import check_episodes_and_seed, create_output_file
from d4rl_lite.ogbench.oracles import EPISODE_LENGTH, Episode, generate_episode
from d4rl_lite.ogbench.tasks import PAPER_NAMES, find_ogbench_task
from d4rl_lite.pointmaze import MAZE_NAMES

PUBLISHED_EPISODE_COUNT = 1000
LIBRARIES = ("ogbench", "mujoco", "numpy", "scipy")  # Their versions affect the data.


def generate_dataset(
    name: str,
    path: str | Path,
    episode_count: int = PUBLISHED_EPISODE_COUNT,
    seed: int = 0,
    worker_count: int | None = None,
) -> dict[str, Any]:
    """Write a new .npz file in OGBench's layout, and return the metadata that it holds as JSON under `generated`."""
    task = find_ogbench_task(name)
    if task is None or task.short_name not in PAPER_NAMES:
        raise DatasetError(f"Cannot generate {name!r}. The names are {', '.join(PAPER_NAMES + MAZE_NAMES)}.")
    if worker_count is None:
        worker_count = os.process_cpu_count() or 1
    check_episodes_and_seed(episode_count, seed)
    if worker_count < 1:
        raise DatasetError(f"--workers must be at least 1, not {worker_count}.")
    try:
        with create_output_file(path) as file:
            columns, solved = collect_episodes(task.short_name, episode_count, seed, worker_count)
            metadata = {
                "name": task.short_name,
                "episodes": episode_count,
                "seed": seed,
                "subtasks": len(solved),
                "solved": sum(solved),
                "versions": {library: version(library) for library in LIBRARIES},
            }
            np.savez_compressed(file, allow_pickle=False, generated=json.dumps(metadata), **columns)
    except BrokenExecutor as error:
        raise DatasetError("A worker was killed, possibly because memory ran out. Try fewer --workers.") from error
    except MemoryError as error:
        raise DatasetError(f"Not enough memory for {episode_count:,} episodes: {error}") from error
    return metadata


def collect_episodes(
    name: str, episode_count: int, seed: int, worker_count: int
) -> tuple[dict[str, np.ndarray], list[bool]]:
    """Return the episodes' concatenated columns, and whether each of their subtasks was solved."""
    columns: dict[str, np.ndarray] = {}
    solved = []
    with contextlib.closing(generate_in_parallel(name, episode_count, seed, worker_count)) as results:
        for index, episode in enumerate(tqdm(results, name, total=episode_count, unit="episode")):
            for key, values in episode.columns.items():
                if index == 0:
                    columns[key] = np.empty((episode_count * EPISODE_LENGTH, *values.shape[1:]), values.dtype)
                columns[key][index * EPISODE_LENGTH : (index + 1) * EPISODE_LENGTH] = values
            solved += episode.solved
    return columns, solved


def generate_in_parallel(name: str, episode_count: int, seed: int, worker_count: int) -> Generator[Episode]:
    """Yield the episodes in order."""
    pool = ProcessPoolExecutor(
        min(worker_count, episode_count), multiprocessing.get_context("spawn"), initialize_worker
    )
    try:
        with ignore_sigint():
            results = pool.map(partial(generate_episode, name, seed), range(episode_count))
        yield from results
    except BaseException:
        pool.terminate_workers()
        raise
    pool.shutdown()


@contextlib.contextmanager
def ignore_sigint() -> Generator[None]:
    """Processes started in the block keep ignoring SIGINT, even during their imports, so only the parent handles it."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def initialize_worker() -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Every worker would repeat OGBench's warnings about its own action space and a display that it does not need.
    warnings.filterwarnings("ignore", ".*precision lowered")
    warnings.filterwarnings("ignore", module="glfw")


def exit_with_parent() -> None:
    """Without this, the pool's workers block indefinitely after the parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
