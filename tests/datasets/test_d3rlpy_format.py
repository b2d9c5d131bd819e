"""d3rlpy's two HDF5 layouts, written as its `dump` methods write them."""

import h5py
import numpy as np
import pytest

from d4rl_lite import DatasetError, get_dataset, qlearning_dataset
from d4rl_lite.formats import d4rl
from recordings import drop_keys, record_arrays


@pytest.fixture(scope="module")
def raw():
    """Three episodes of four steps, of which the second terminates."""
    arrays = record_arrays("Pendulum-v1", 3, max_episode_steps=4)
    return arrays | {"terminals": np.arange(12) == 7}


def build_v1_entries(raw):
    entries = {key: np.float32(raw[key]) for key in ("observations", "actions", "rewards", "terminals")}
    return entries | {"episode_terminals": np.float32(raw["timeouts"]), "discrete_action": False, "version": "1.0"}


def build_v2_entries(raw):
    entries = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 3, "version": "2.1"}
    for episode in range(3):
        rows = slice(4 * episode, 4 * episode + 4)
        entries |= {f"{key}_{episode}": raw[key][rows].reshape(4, -1) for key in ("observations", "actions", "rewards")}
        entries[f"terminated_{episode}"] = episode == 1
    return entries


def write_and_read(directory, entries):
    with h5py.File(directory / "data.h5", "w") as file:
        for key, value in entries.items():
            file.create_dataset(key, data=value)
    return get_dataset(directory / "data.h5")


@pytest.mark.parametrize("build_entries", [build_v1_entries, build_v2_entries])
def test_file_gives_the_recorded_transitions(build_entries, raw, tmp_path):
    data = qlearning_dataset(write_and_read(tmp_path, build_entries(raw)))
    indices = [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]  # The next observation of a timeout is not recorded.
    for key in "observations", "actions", "rewards", "terminals":
        np.testing.assert_array_equal(data[key], np.float32(raw[key][indices]))
    is_nonterminal = ~data["terminals"]
    np.testing.assert_array_equal(
        data["next_observations"][is_nonterminal], raw["next_observations"][indices][is_nonterminal]
    )
    assert np.flatnonzero(data["episode_ends"]).tolist() == [2, 6, 9]


@pytest.mark.parametrize(
    ("build_entries", "message"),
    [
        (lambda raw: drop_keys(build_v1_entries(raw), "version"), "before 1.0"),
        (lambda raw: build_v1_entries(raw) | {"discrete_action": True}, "actions are discrete"),
        (lambda raw: drop_keys(build_v1_entries(raw), "episode_terminals"), "Missing key 'episode_terminals'"),
        (lambda raw: drop_keys(build_v2_entries(raw), "rewards_2"), "Missing key 'rewards_2'"),
        (lambda raw: build_v2_entries(raw) | {"num_episodes": 10**12}, "Missing key 'observations_3'"),
        (lambda raw: build_v2_entries(raw) | {"num_episodes": 0}, "no episodes"),
        (lambda raw: build_v2_entries(raw) | {"actions_1": np.zeros((1, 1))}, "Episode 1: Unequal lengths"),
        (
            lambda raw: build_v2_entries(raw) | {"observations_2": np.zeros((4, 1))},
            "Episode 2: 'observations' has rows of",
        ),
        (lambda raw: build_v2_entries(raw) | {"observations_0_0": np.zeros((4, 1))}, "observations are tuples"),
        (lambda raw: build_v2_entries(raw) | {"rewards_1": np.full((4, 1), np.nan)}, "'rewards' has NaN in row 4"),
    ],
)
def test_invalid_file_is_rejected(build_entries, message, raw, tmp_path):
    with pytest.raises(DatasetError, match=message):
        write_and_read(tmp_path, build_entries(raw))


def test_size_limit_counts_all_episodes(raw, tmp_path, monkeypatch):
    monkeypatch.setattr(d4rl, "MAX_ROWS", 11)
    with pytest.raises(DatasetError, match="Too large"):
        write_and_read(tmp_path, build_v2_entries(raw))
