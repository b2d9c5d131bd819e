"""Observations keep their precision, and episode boundaries do not depend on a column's offset or scale."""

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from point_env import POINT, ROW_COUNT, assert_same_transitions, record_point

from d4rl_lite import DatasetError, get_dataset, is_shuffled, load_task, qlearning_dataset
from recordings import drop_keys, save_arrays

OBSERVATION_KEYS = "observations", "next_observations"
SCALES = st.tuples(*[st.integers(-12, 12).map(lambda exponent: 10.0**exponent)] * 2)
OFFSETS = st.tuples(*[st.floats(-1e9, 1e9)] * 2)


def transform_observations(raw, offset, scale):
    return raw | {key: (raw[key] + offset) * scale for key in OBSERVATION_KEYS}


@pytest.mark.parametrize("omitted_key", ["timeouts", "next_observations"])
def test_float64_observations_reach_the_script_unrounded(omitted_key, tmp_path):
    raw = transform_observations(record_point(), 5e6, 1)
    data = load_task(POINT, save_arrays(tmp_path, drop_keys(raw, omitted_key)))["data"]
    mask = ~raw["timeouts"] if omitted_key == "next_observations" else slice(None)
    for key in OBSERVATION_KEYS:
        np.testing.assert_array_equal(data[key], raw[key][mask], strict=True)
    assert data["actions"].dtype == data["rewards"].dtype == np.float32


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("f2", "f4"), ("f4", "f4"), ("i2", "f4"), ("u1", "f4"), (">f8", "f8"), ("i4", "f8"), ("i8", "f8")],
)
def test_observations_are_float32_only_if_that_is_lossless(stored, expected, tmp_path):
    raw = record_point()
    raw |= {key: (40 * np.abs(raw[key])).astype(stored) for key in OBSERVATION_KEYS}
    observations = get_dataset(save_arrays(tmp_path, raw))["observations"]
    np.testing.assert_array_equal(observations, raw["observations"].astype(expected), strict=True)


def test_d3rlpy_observations_keep_float64(tmp_path):
    raw = record_point()
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({f"{key}_0": raw[key] for key in ("observations", "actions", "rewards")})
        file.update(terminated_0=False, num_episodes=1, columns=["observations"])
    np.testing.assert_array_equal(get_dataset(tmp_path / "data.h5")["observations"], raw["observations"], strict=True)


def test_float64_observation_beyond_float32_range_is_rejected():
    raw = record_point()
    raw["observations"][3, 1] = 1e300
    with pytest.raises(DatasetError, match="too large for float32, in row 3, column 1"):
        qlearning_dataset(raw)


@settings(max_examples=40)
@given(OFFSETS, SCALES)
@example((5e6, 5e6), (1, 1))
@example((0, 0), (1e-6, 1e-6))
def test_boundaries_are_invariant_to_offset_and_scale(offset, scale):
    raw = transform_observations(record_point(), offset, scale)
    assert_same_transitions(qlearning_dataset(drop_keys(raw, "timeouts")), raw)
    assert is_shuffled({key: values[::-1] for key, values in raw.items()})


@settings(max_examples=20)
@given(st.tuples(*[st.floats(-1e4, 1e4)] * 2), SCALES, st.sampled_from(OBSERVATION_KEYS))
def test_one_array_in_float32_does_not_change_the_boundaries(offset, scale, key):
    raw = transform_observations(record_point(), offset, scale)
    data = qlearning_dataset(drop_keys(raw, "timeouts") | {key: np.float32(raw[key])})
    np.testing.assert_array_equal(data["episode_ends"], raw["timeouts"])


@pytest.mark.parametrize(("offset", "dtype"), [(5e8, np.float64), (0, np.float32)])
def test_shuffled_reset_rows_are_found_at_any_offset_and_in_mixed_precision(offset, dtype):
    raw = transform_observations(record_point(), offset, 1)
    ends = np.flatnonzero(raw["timeouts"])[:-1]
    resets = {key: np.zeros_like(values[ends]) for key, values in raw.items()}
    resets |= {"observations": raw["next_observations"][ends], "next_observations": raw["observations"][ends + 1]}
    order = np.random.default_rng(0).permutation(ROW_COUNT + len(ends))
    log = {key: np.concatenate([raw[key], resets[key]])[order] for key in raw}
    data = qlearning_dataset(log | {"observations": dtype(log["observations"])})
    np.testing.assert_array_equal(np.sort(data["rewards"]), np.sort(np.float32(raw["rewards"])))
