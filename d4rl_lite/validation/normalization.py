"""Detect data recorded through Gymnasium's normalising wrappers, whose statistics change with every step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError
from d4rl_lite.indexing import MIN_SAMPLE_SIZE, sample_indices
from d4rl_lite.trees import Arrays, concatenate_leaves

NORMALIZING_WRAPPERS = ("NormalizeObservation", "NormalizeReward")
EXPLANATION = (
    "Running statistics change the units with every step, and are not saved. Record again without normalising "
    "wrappers, and train with --normalize-observations and --reward-scale."
)


def check_no_normalizing_wrappers(minari_metadata: Mapping[str, Any]) -> None:
    wrappers = minari_metadata.get("env_spec", {}).get("additional_wrappers", ())
    names = [wrapper["name"] for wrapper in wrappers if wrapper["name"] in NORMALIZING_WRAPPERS]
    if names:
        raise DatasetError(f"It was recorded through {' and '.join(names)}. {EXPLANATION}")


def check_observations_unnormalized(data: Arrays) -> None:
    """Raise if the data starts as the output of a new `NormalizeObservation` wrapper does.

    The wrapper's statistics include the current observation, so |output n| <= sqrt(n), counting from 0. Its prior count
    of 1e-4 makes output 0 nonzero but below 0.01, and output 1 is almost +-1 in each column that changed.
    """
    if len(data["rewards"]) < MIN_SAMPLE_SIZE:
        return
    magnitudes = np.abs(concatenate_leaves(data["observations"], slice(MIN_SAMPLE_SIZE))).max(axis=1)
    upper_bounds = np.sqrt(np.arange(MIN_SAMPLE_SIZE) + 1e-4)
    if magnitudes[0] == 0 or magnitudes[1] < 0.9 or (magnitudes > upper_bounds).any():
        return

    start_indices = np.flatnonzero(data["episode_ends"][:-1]) + 1
    starts = concatenate_leaves(data["observations"], sample_indices(start_indices))
    if len(starts) and np.median(np.abs(starts).max(axis=1)) < 0.1:
        return  # Every episode starts near 0.
    sample = np.float64(concatenate_leaves(data["observations"], sample_indices(np.arange(len(data["rewards"])))))
    is_standardized = (np.abs(sample.mean(axis=0)) < 0.5) & (sample.std(axis=0) > 0.5) & (sample.std(axis=0) < 2)
    if is_standardized.mean() >= 0.5:
        raise DatasetError(
            "'observations' was recorded through NormalizeObservation: row 0 is within 0.01 of 0, row 1 reaches 1, and "
            f"the columns have mean 0 and variance 1. {EXPLANATION}"
        )
