"""Open an HDF5 or .npz file, without reading its arrays."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from d4rl_lite.errors import DatasetError, cite_conversion

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield the file's arrays by name. Each has a `shape` and `dtype`, and is read by `np.asarray`."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise DatasetError("No such file.")
    if suffix in TABLE_SUFFIXES or (path / "meta" / "info.json").exists():  # The latter is a LeRobot dataset.
        raise DatasetError(f"Tables are not read. {cite_conversion('Parquet and CSV')}")
    if path.is_dir() or suffix not in (".hdf5", ".h5", ".npz"):
        raise DatasetError(
            "Not an .hdf5, .h5 or .npz file, nor a Minari dataset. Pickles are never loaded. "
            "Save the arrays with `np.savez`: see docs/datasets.md#dataset-files."
        )
    if suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            yield {member.removesuffix(".npy"): NpzArray(archive, member) for member in archive.namelist()}
    else:
        with h5py.File(path, "r") as file:
            yield file


class NpzArray:
    """An array in an .npz file. Like an HDF5 dataset, it has a shape and a type before it is read."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self.archive = archive
        self.member = member

    @functools.cached_property
    def header(self) -> dict[str, Any]:
        with self.archive.open(self.member) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        return {"shape": shape, "dtype": dtype}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header["shape"]

    @property
    def dtype(self) -> np.dtype:
        return self.header["dtype"]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.archive.open(self.member) as stream:
            return np.asarray(np.lib.format.read_array(stream, allow_pickle=False), dtype)
