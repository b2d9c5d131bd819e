"""Reading Minari's storage."""

import sys

import gymnasium
import minari
import numpy as np
import pytest
from dataset_fixtures import ROW_COUNT, assert_expected_transitions, make_valid_arrays
from minari.data_collector import EpisodeBuffer

from d4rl_lite import DatasetError, get_dataset, qlearning_dataset
from d4rl_lite.formats import d4rl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari warns about a missing author and so on.


@pytest.fixture
def create_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create_dataset(action_space):
        arrays = {key: np.split(values, 3) for key, values in make_valid_arrays().items()}
        episodes = [
            EpisodeBuffer(
                observations=np.vstack([arrays["observations"][i], arrays["next_observations"][i][-1]]),
                actions=arrays["actions"][i],
                rewards=arrays["rewards"][i],
                terminations=arrays["terminals"][i],
                truncations=arrays["timeouts"][i],
            )
            for i in range(3)
        ]
        space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
        minari.create_dataset_from_buffers("lab/arm-v0", episodes, observation_space=space, action_space=action_space)
        return "minari:lab/arm-v0"

    return create_dataset


def test_dataset_gives_the_same_transitions_as_a_file(create_minari):
    assert_expected_transitions(get_dataset(create_minari(gymnasium.spaces.Box(-1, 1, (1,)))))


def test_collector_recording_gives_the_recorded_transitions(create_minari):
    env = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=4))
    steps = []
    for seed, length in enumerate([4, 2, 3]):  # The last two are abandoned before the time limit.
        observation, _ = env.reset(seed=seed)
        for step in range(length):
            action = np.float32([step - 1.5])
            next_observation, reward, *_ = env.step(action)
            steps.append((observation, action, reward, next_observation, False, step == length - 1))
            observation = next_observation
    env.create_dataset("lab/pendulum-v0")
    data = qlearning_dataset(get_dataset("minari:lab/pendulum-v0"))
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "episode_ends"
    for key, expected in zip(keys, zip(*steps)):
        np.testing.assert_array_equal(data[key], np.float32(expected))


def test_discrete_actions_are_rejected(create_minari):
    with pytest.raises(DatasetError, match="'actions' must come from a flat Box space, not Discrete"):
        get_dataset(create_minari(gymnasium.spaces.Discrete(2)))


def test_size_limit_applies(create_minari, monkeypatch):
    monkeypatch.setattr(d4rl, "MAX_ROWS", ROW_COUNT - 1)
    with pytest.raises(DatasetError, match="Too large"):
        get_dataset(create_minari(gymnasium.spaces.Box(-1, 1, (1,))))


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_truncated_dataset_is_rejected(create_minari, tmp_path, name):
    source = create_minari(gymnasium.spaces.Box(-1, 1, (1,)))
    path = tmp_path / "lab" / "arm-v0" / "data" / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DatasetError, match="truncated"):
        get_dataset(source)


def test_missing_dataset_names_the_download_command(create_minari):
    with pytest.raises(DatasetError, match="minari download"):
        get_dataset("minari:lab/absent-v0")


def test_missing_package_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(DatasetError, match="pip install"):
        get_dataset("minari:lab/arm-v0")
