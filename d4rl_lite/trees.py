"""Observations are one array or, for a `Dict` space, a nested dict of arrays. These functions accept either."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, Any]  # Each value is an array, but observations may be a nested dict of arrays.


def flatten_tree(name: str, tree: Any) -> dict[str, Any]:
    """Return the arrays, or the subspaces of a `Dict`, by paths such as "observations/arm/position"."""
    if not isinstance(tree, Mapping):
        return {name: tree}
    leaves: dict[str, Any] = {}
    for key in sorted(tree, key=str):
        leaves |= flatten_tree(f"{name}/{key}", tree[key])
    return leaves


def unflatten_tree(leaves: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *parent_keys, leaf_key = path.split("/")
        subtree = tree
        for key in parent_keys:
            subtree = subtree.setdefault(key, {})
        subtree[leaf_key] = leaf
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, subtree) for key, subtree in tree.items()}
    return function(tree)


def select_rows(tree: Any, indices: np.ndarray) -> Any:
    return map_leaves(lambda array: array.take(indices, axis=0), tree)


def count_columns(tree: Any) -> int:
    return sum(math.prod(array.shape[1:]) for array in flatten_tree("", tree).values())


def concatenate_leaves(tree: Any, rows: np.ndarray | slice) -> np.ndarray:
    """Return `rows` of all leaves as one (row count, column count) array."""
    if not isinstance(tree, Mapping):
        return tree[rows]
    return np.hstack([array[rows].reshape(-1, count_columns(array)) for array in flatten_tree("", tree).values()])
