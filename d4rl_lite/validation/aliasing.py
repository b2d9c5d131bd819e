"""Detect observations that were recorded without a copy from an environment that overwrites its array in each step."""

import itertools
from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError, log_warning
from d4rl_lite.formats.d4rl import get_flagged_ends
from d4rl_lite.indexing import sample_indices
from d4rl_lite.trees import Arrays, flatten_tree
from d4rl_lite.validation.rollout import run_random_rollout

ROLLOUT_STEP_COUNT = 10
EXPLANATION = (
    "That happens when an environment reuses its array and the recording stores it without a copy: "
    "record again, with `copy.deepcopy(observation)`."
)


def check_observations_change(arrays: Arrays, env: Any | None) -> None:
    """Raise if no step changes the observation, and warn for each such key, unless it is static in `env` too."""
    static_paths = find_static_paths(arrays)
    if not static_paths:
        return
    dynamic_paths = find_dynamic_paths(env)
    if len(static_paths) == len(flatten_tree("", arrays["observations"])):
        if dynamic_paths is None or dynamic_paths:
            raise DatasetError(f"No step changes the observation. {EXPLANATION}")
    elif dynamic_paths:  # A static key is usually a goal, so only the environment can show that it is wrong.
        for path in static_paths:
            if path in dynamic_paths:
                log_warning(f"No step changes '{path}', although the environment's steps do. {EXPLANATION}")


def find_static_paths(arrays: Arrays) -> list[str]:
    """Return the paths of the observation's leaves that no sampled step inside an episode changes."""
    end_mask = get_flagged_ends(arrays)
    inner_mask = ~end_mask & ~np.roll(end_mask, 1)  # `reset` may return a separate array.
    inner_mask[[0, -1]] = False
    indices = sample_indices(np.flatnonzero(inner_mask))
    if len(indices) < 2:
        return []
    next_leaves = flatten_tree("observations", arrays.get("next_observations", {}))
    static_paths = []
    for path, values in flatten_tree("observations", arrays["observations"]).items():
        is_static = np.array_equal(values[indices], values[indices + 1])
        if path in next_leaves:
            next_values = next_leaves[path]
            is_static |= np.array_equal(next_values[indices], values[indices])
            is_static |= np.array_equal(next_values[indices], next_values[indices + 1])
        if is_static:
            static_paths.append(path)
    return static_paths


def find_dynamic_paths(env: Any | None) -> list[str] | None:
    """Return the paths of the leaves that most steps of `env` change, or None if it cannot be stepped."""
    rollout = run_random_rollout(env, ROLLOUT_STEP_COUNT)
    if rollout is None:
        return None
    observations = [flatten_tree("observations", observation) for observation in rollout.observations]
    steps = list(itertools.pairwise(observations))
    return [
        path
        for path in observations[0]
        if np.mean([not np.array_equal(before[path], after[path]) for before, after in steps]) > 0.5
    ]
