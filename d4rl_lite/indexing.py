"""Row indices for processing a large dataset in blocks or from a sample."""

from collections.abc import Iterator

import numpy as np

BLOCK_SIZE = 2**16  # Values per block, so that the temporaries of a pass over an array stay in the CPU cache.
SAMPLE_SIZE = 10_000  # Rows from which a dataset's statistics are estimated.
MIN_SAMPLE_SIZE = 30  # No statistical check is made from fewer rows.


def iterate_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    step = max(1, BLOCK_SIZE // column_count)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def sample_indices(indices: np.ndarray, count: int = SAMPLE_SIZE) -> np.ndarray:
    """Return a seeded random subset of `indices`, sorted. A fixed stride could alias with the episode length."""
    if len(indices) <= count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, count, replace=False))
