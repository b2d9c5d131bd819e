"""Drop rows of zeros: the unfilled part of a preallocated buffer, and the padding of episodes to one length."""

import numpy as np

from d4rl_lite.errors import DatasetError, log_warning
from d4rl_lite.formats.d4rl import get_flagged_ends
from d4rl_lite.indexing import MIN_SAMPLE_SIZE
from d4rl_lite.trees import Arrays, concatenate_leaves, flatten_tree, select_rows


def drop_padding(arrays: Arrays) -> Arrays:
    padding_mask = find_padding(arrays)
    if not padding_mask.any():
        return arrays
    if padding_mask.all():
        raise DatasetError("No transitions: every value is 0, as in a buffer that was never filled.")
    log_warning(
        f"Dropped {padding_mask.sum():,} rows in which every value is 0, as in the unfilled part of a buffer "
        f"(first index: {padding_mask.argmax()})."
    )
    if "next_observations" not in arrays:  # Otherwise the row before the padding would be paired with the one after it.
        arrays = arrays | {"timeouts": arrays["timeouts"] | np.append(padding_mask[1:], False)}
    return select_rows(arrays, np.flatnonzero(~padding_mask))


def find_padding(arrays: Arrays) -> np.ndarray:
    """Return a mask of the runs of all-zero rows that are not part of a trajectory through the zero observation."""
    end_mask = get_flagged_ends(arrays)
    zero_mask = ~end_mask & (arrays["rewards"] == 0)
    for leaf in flatten_tree("", arrays).values():  # Sorted by key, so 'actions' excludes nearly all rows first.
        if leaf.ndim == 2 and zero_mask.any():
            zero_mask &= ~leaf.any(axis=1)

    padding_mask = np.zeros_like(zero_mask)
    for start, stop in np.flatnonzero(np.diff(zero_mask, prepend=False, append=False)).reshape(-1, 2).tolist():
        follows_end = start == 0 or end_mask[start - 1]
        is_at_file_end = stop == len(zero_mask)
        # A shuffled buffer can have short runs of valid all-zero rows anywhere.
        min_length = 2 if follows_end or is_at_file_end else MIN_SAMPLE_SIZE
        is_entered = not follows_end and is_zero_row(arrays, "next_observations", start - 1)
        is_exited = not is_at_file_end and is_zero_row(arrays, "observations", stop)
        padding_mask[start:stop] = stop - start >= min_length and not is_entered and not is_exited
    return padding_mask


def is_zero_row(arrays: Arrays, key: str, index: int) -> bool:
    return key in arrays and not concatenate_leaves(arrays[key], slice(index, index + 1)).any()
