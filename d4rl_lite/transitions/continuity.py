"""Compare each row's next observation with the following row's observation, whatever a column's offset and scale."""

import numpy as np

from d4rl_lite.indexing import iterate_blocks, sample_indices
from d4rl_lite.trees import Arrays, concatenate_leaves, count_columns

RANGE_TOLERANCE = 2e-5  # Fraction of a column's range: well above arithmetic error, and well below a reset.
# Machine epsilon of each floating-point type.
BFLOAT16_EPSILON = 2.0**-7
FLOAT16_EPSILON = 2.0**-10
FLOAT32_EPSILON = 2.0**-23
FLOAT64_EPSILON = 2.0**-52


def find_mismatches(arrays: Arrays) -> np.ndarray:
    """Return a mask of the rows i where `next_observations[i]` differs from `observations[i + 1]`."""
    absolute_tolerance, relative_tolerance = estimate_tolerances(arrays)
    mismatch_mask = np.zeros(len(arrays["rewards"]), bool)
    for block in iterate_blocks(len(mismatch_mask) - 1, count_columns(arrays["observations"])):
        reached = concatenate_leaves(arrays["next_observations"], block)
        following = concatenate_leaves(arrays["observations"], slice(block.start + 1, block.stop + 1))
        # Nearly all rows are exactly equal, which is much cheaper to test.
        indices = np.flatnonzero((reached != following).any(axis=1))
        is_close = np.isclose(np.float64(reached[indices]), following[indices], relative_tolerance, absolute_tolerance)
        mismatch_mask[block.start + indices] = ~is_close.all(axis=1)
    return mismatch_mask


def estimate_tolerances(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's absolute and relative tolerance between two copies of one observation."""
    observations, next_observations = sample_observations(arrays)
    column_range = np.ptp(np.float64(observations), axis=0)
    # A constant column has no scale, and its usual difference from `next_observations` does not indicate a reset.
    constant_tolerance = np.median(np.abs(np.float64(next_observations) - observations), axis=0)
    absolute_tolerance = np.where(column_range > 0, RANGE_TOLERANCE * column_range, constant_tolerance)

    epsilon, next_epsilon = infer_epsilon(observations), infer_epsilon(next_observations)
    # If both copies were rounded to the same type, they were rounded to the same value.
    relative_tolerance = np.where(
        epsilon == next_epsilon, np.finfo(observations.dtype).eps, np.maximum(epsilon, next_epsilon)
    )
    return absolute_tolerance, relative_tolerance


def sample_observations(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    indices = sample_indices(np.arange(len(arrays["rewards"])))
    return concatenate_leaves(arrays["observations"], indices), concatenate_leaves(arrays["next_observations"], indices)


def infer_epsilon(values: np.ndarray) -> np.ndarray:
    """Return the epsilon of the smallest type that represents each column. The dtype may be from a later conversion."""
    float32_values = values.astype(np.float32)
    is_float32 = (float32_values == values).all(axis=0)
    is_bfloat16 = is_float32 & (float32_values.view(np.uint32) & 0xFFFF == 0).all(axis=0)
    with np.errstate(over="ignore"):
        is_float16 = (values.astype(np.float16) == values).all(axis=0)
    return np.select(
        [is_bfloat16, is_float16, is_float32], [BFLOAT16_EPSILON, FLOAT16_EPSILON, FLOAT32_EPSILON], FLOAT64_EPSILON
    )


def match_episode_ends(arrays: Arrays, end_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows in any order, return masks of the ends that another row continues, and of those other rows."""
    continued_mask, continuation_mask = np.zeros((2, len(end_mask)), bool)
    if not end_mask.any():
        return continued_mask, continuation_mask
    observations, next_observations = sample_observations(arrays)
    has_mixed_precision = infer_epsilon(observations) != infer_epsilon(next_observations)

    def hash_rows(key: str, rows: np.ndarray | slice) -> np.ndarray:
        values = concatenate_leaves(arrays[key], rows)
        words = np.where(has_mixed_precision, np.float32(values), np.float64(values)).view(np.uint32)
        return words @ np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)

    column_count = observations.shape[1]
    end_indices = np.flatnonzero(end_mask)
    end_blocks = iterate_blocks(len(end_indices), column_count)
    end_hashes = np.concatenate([hash_rows("next_observations", end_indices[block]) for block in end_blocks])
    sorted_hashes = np.sort(end_hashes)
    is_matched = np.zeros(len(sorted_hashes), bool)
    for block in iterate_blocks(len(end_mask), column_count):
        hashes = hash_rows("observations", block)
        indices = sorted_hashes.searchsorted(hashes).clip(max=len(sorted_hashes) - 1)
        continuation_mask[block] = sorted_hashes[indices] == hashes
        is_matched[indices[continuation_mask[block]]] = True
    continued_mask[end_mask] = is_matched[sorted_hashes.searchsorted(end_hashes)]
    return continued_mask, continuation_mask
