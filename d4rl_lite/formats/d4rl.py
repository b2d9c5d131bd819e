"""D4RL's layout: a dataset's keys, their accepted shapes and types, and the size limit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError, cite_conversion
from d4rl_lite.indexing import iterate_blocks
from d4rl_lite.trees import Arrays, count_columns, flatten_tree, unflatten_tree

MAX_ROWS = 100_000_000
MAX_GIB = 32  # of transitions in float32

REQUIRED_KEYS = ("observations", "actions", "rewards", "terminals")
OBSERVATION_KEYS = ("observations", "next_observations")
FLAG_KEYS = ("terminals", "timeouts")
# Each key that is read, and its key in the result.
CANONICAL_KEYS = {key: key for key in ("observations", "actions", "next_observations", "rewards", *FLAG_KEYS)}
CANONICAL_KEYS |= {"terminations": "terminals", "truncations": "timeouts"}


def get_flagged_ends(arrays: Arrays) -> np.ndarray:
    return arrays["terminals"] | arrays.get("timeouts", False)


def standardize_arrays(source: Mapping[str, Any]) -> Arrays:
    """Check a dataset and return it under D4RL's keys: (N, size) vectors, (N,) rewards and (N,) boolean flags.

    The values may be arrays that are still on disk: none is read until every shape and type has been checked.
    An array that already has the right shape and type is not copied.
    """
    if not isinstance(source, Mapping):
        raise DatasetError(f"A dataset is a dict of arrays, not a {type(source).__name__}.")
    columns = find_columns(source)
    check_keys({CANONICAL_KEYS[path.partition("/")[0]] for path in columns}, list(source))
    check_shapes(columns)

    arrays: Arrays = {}
    for path, column in columns.items():
        key = CANONICAL_KEYS.get(path, path)
        values = read_flags(path, column) if key in FLAG_KEYS else read_numbers(path, column)
        if key in arrays and not np.array_equal(arrays[key], values):
            index = np.argmax(arrays[key] != values)
            raise DatasetError(f"'{key}' and '{path}' are synonyms but differ in row {index}. Keep one of them.")
        arrays[key] = values
    return unflatten_tree(arrays)


def find_columns(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays to read, by path. An observation's leaves are a group, or keys such as "observations/goal"."""
    columns: dict[str, Any] = {}
    for key in CANONICAL_KEYS:
        if key in source:
            columns |= flatten_tree(key, source[key]) if key in OBSERVATION_KEYS else {key: source[key]}
        elif key in OBSERVATION_KEYS:
            columns |= {path: source[path] for path in source if str(path).startswith(f"{key}/")}
    for path in columns:
        if any(path.startswith(f"{other_path}/") for other_path in columns):
            raise DatasetError(f"'{path}' is nested inside a key that is an array itself. Keep one of them.")
    return {path: as_column(path, value) for path, value in columns.items()}


def as_column(key: str, value: Any) -> Any:
    """Return an array-like object with a shape and a numeric NumPy type, without reading it."""
    if isinstance(value, Mapping):
        raise DatasetError(f"'{key}' is a group of arrays. Concatenate them into one array with a row for each step.")
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        try:
            value = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise DatasetError(f"'{key}' is not an array with rows of one size: {error}") from error
    if value.dtype.hasobject:
        remedy = "Save it as one numeric array, with the episodes concatenated."
        if key in OBSERVATION_KEYS:
            remedy += f" Save dictionaries as one array for each key, named '{key}/KEY'."
        raise DatasetError(
            f"'{key}' holds pickled Python objects or rows of unequal size, which are never loaded. {remedy}"
        )
    if value.dtype.kind not in "biuf":
        raise DatasetError(f"'{key}' has the type {value.dtype}, but must hold real numbers.")
    return value


def check_keys(canonical_keys: set[str], source_keys: list[str]) -> None:
    check_no_missing_keys([key for key in REQUIRED_KEYS if key not in canonical_keys], source_keys)
    if not canonical_keys & {"timeouts", "next_observations"}:
        raise DatasetError(
            "Episode boundaries are unknown: 'terminals' does not mark truncated episodes. "
            "Add 'next_observations', or 'timeouts' (true in the last row of each episode that did not terminate)."
        )


def check_no_missing_keys(missing_keys: list[str], source_keys: list[str]) -> None:
    if missing_keys:
        listing = ", ".join(map(repr, source_keys[:12])) + (", ..." if len(source_keys) > 12 else "")
        raise DatasetError(
            f"Missing key {', '.join(map(repr, missing_keys))}. The keys found are: {listing or 'none'}. "
            "See docs/datasets.md#dataset-files."
        )


def check_shapes(columns: Mapping[str, Any]) -> None:
    for path, column in columns.items():
        check_shape(path, column.shape or ())  # An HDF5 dataset without data has the shape None.

    first_path = next(iter(columns))
    row_count = columns[first_path].shape[0]
    for path, column in columns.items():
        if column.shape[0] != row_count:
            raise DatasetError(
                f"Unequal lengths: '{path}' has {column.shape[0]:,} rows, '{first_path}' has {row_count:,}."
            )

    tree = unflatten_tree(columns)
    if "next_observations" in tree:
        check_same_structure(tree["observations"], tree["next_observations"])
    check_size(row_count, count_columns(tree["observations"]), count_columns(tree["actions"]))


def check_shape(path: str, shape: tuple[int, ...]) -> None:
    if shape[:1] == (0,):
        raise DatasetError(f"'{path}' has no rows.")
    if "/" in path:
        is_valid = len(shape) in (1, 2, 3)
        expected = "one scalar, vector or matrix per step, and no image."
    elif is_scalar_column(path):
        is_valid = len(shape) > 0 and shape[1:] in ((), (1,))
        expected = "(rows,) or (rows, 1): one value per step."
    else:
        is_valid = len(shape) in (1, 2)
        expected = "(rows, size): one flat vector per step."
        if len(shape) == 3:
            expected += (
                " If axis 1 is part of one step, as with stacked frames, save `array.reshape(len(array), -1)`. In "
                "Stable-Baselines3's buffers, it indexes parallel environments. " + cite_conversion("Environment axis")
            )
    if not is_valid or 0 in shape:
        raise DatasetError(f"'{path}' has the shape {shape}, but must be {expected}")


def is_scalar_column(path: str) -> bool:
    return CANONICAL_KEYS.get(path) in ("rewards", *FLAG_KEYS)


def check_same_structure(observations: Any, next_observations: Any) -> None:
    leaves = flatten_tree("observations", observations)
    next_leaves = flatten_tree("observations", next_observations)
    if leaves.keys() != next_leaves.keys():
        next_paths = ", ".join(f"'next_{path}'" for path in next_leaves)
        raise DatasetError(
            f"Observations and next observations differ in keys: {', '.join(map(repr, leaves))}; {next_paths}."
        )
    for path in leaves:
        size, next_size = count_columns(leaves[path]), count_columns(next_leaves[path])
        if size != next_size:
            raise DatasetError(f"'next_{path}' has {next_size} columns, '{path}' has {size}.")


def check_size(row_count: int, observation_size: int, action_size: int) -> None:
    gib = row_count * (4 * (2 * observation_size + action_size + 1) + 2) / 2**30
    if row_count > MAX_ROWS or gib > MAX_GIB:
        raise DatasetError(
            f"Too large: 'observations' has {row_count:,} rows of size {observation_size:,}, which make {gib:,.1f} GiB "
            f"of transitions. The limit is {MAX_ROWS:,} rows and {MAX_GIB} GiB."
        )


def select_dtype(path: str, stored_dtype: np.dtype) -> type[np.floating]:
    """Observations keep their precision, since float32 would round away the variation in a column with a large mean."""
    is_observation = path.partition("/")[0] in OBSERVATION_KEYS
    return np.float64 if is_observation and not np.can_cast(stored_dtype, np.float32) else np.float32


def read_numbers(path: str, column: Any) -> np.ndarray:
    with np.errstate(over="ignore"):  # An overflow is reported below, with its row.
        values = np.asarray(column, select_dtype(path, column.dtype), order="C").reshape(column.shape[0], -1)
        for block in iterate_blocks(*values.shape):
            is_finite = np.isfinite(values[block].astype(np.float32, copy=False))
            if not is_finite.all():
                row_index, column_index = np.argwhere(~is_finite)[0] + (block.start, 0)
                is_nan = np.isnan(values[row_index, column_index])
                cause = "NaN" if is_nan else "infinity, or a number too large for float32,"
                location = f"row {row_index}" if is_scalar_column(path) else f"row {row_index}, column {column_index}"
                raise DatasetError(f"'{path}' has {cause} in {location}.")
    return values[:, 0] if is_scalar_column(path) else values


def read_flags(key: str, column: Any) -> np.ndarray:
    values = np.asarray(column).reshape(-1)
    flags = values.astype(bool, copy=False)
    if not np.array_equal(flags, values):
        index = np.argmax(flags != values)
        value = "NaN" if np.isnan(values[index]) else str(values[index])
        raise DatasetError(f"'{key}' has {value} in row {index}, but a flag must be 0 or 1.")
    return flags
