"""The arguments and the output file that all dataset generators share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from d4rl_lite.cache.atomic import write_atomically
from d4rl_lite.cache.downloads import get_ogbench_cache_directory
from d4rl_lite.errors import DatasetError

MAX_EPISODE_COUNT = 10_000  # An episode takes up to 1 MB of memory.


def check_episodes_and_seed(episode_count: int, seed: int) -> None:
    if not 1 <= episode_count <= MAX_EPISODE_COUNT:
        raise DatasetError(f"--episodes must be from 1 to {MAX_EPISODE_COUNT:,}, not {episode_count:,}.")
    if not 0 <= seed < 2**32:
        raise DatasetError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")


def check_output_path(path: Path) -> None:
    if path.suffix != ".npz":
        raise DatasetError(f"The file's name must end in .npz, which {path} does not.")
    if path.parent.resolve() == get_ogbench_cache_directory().resolve():
        raise DatasetError(
            f"In {path.parent}, generated data would be mistaken for OGBench's published file. "
            "Write it to another directory, and give its path to --dataset."
        )
    if os.path.lexists(path):
        raise DatasetError(f"{path} exists. Delete it, or name another file.")


@contextlib.contextmanager
def create_output_file(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a file that becomes the new .npz file `path` if the block succeeds."""
    path = Path(os.path.expanduser(path))
    try:
        check_output_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            yield file
    except OSError as error:
        raise DatasetError(f"Cannot write {path}: {error}") from error
