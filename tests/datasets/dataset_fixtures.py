"""Tiny datasets and environments that the dataset tests share."""

import gymnasium
import h5py
import numpy as np
from gymnasium import spaces

from d4rl_lite import qlearning_dataset
from d4rl_lite.trees import flatten_tree
from recordings import KEYS, drop_keys, stack_rows

ROW_COUNT = 12


def make_valid_arrays():
    """Three episodes of four steps: one terminates, one times out, and one stops with the file."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((3, 5, 3), np.float32)
    return {
        "observations": states[:, :-1].reshape(ROW_COUNT, 3),
        "next_observations": states[:, 1:].reshape(ROW_COUNT, 3),
        "actions": np.linspace(-1, 1, ROW_COUNT, dtype=np.float32)[:, None],
        "rewards": np.arange(ROW_COUNT, dtype=np.float32),
        "terminals": np.arange(ROW_COUNT) == 3,
        "timeouts": np.arange(ROW_COUNT) == 7,
    }


def write_file(path, arrays, compress=False):
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            (np.savez_compressed if compress else np.savez)(file, **arrays)
    else:
        with h5py.File(path, "w") as file:
            for key, values in arrays.items():
                file.create_dataset(key, data=values, compression="gzip" if compress else None)
    return path


def assert_expected_transitions(raw):
    expected = make_valid_arrays() | {"episode_ends": np.arange(ROW_COUNT) % 4 == 3}
    del expected["timeouts"]
    data = qlearning_dataset(raw)
    assert data.keys() == expected.keys()
    for key in expected:
        values = np.float32(data[key]) if "observations" in key else data[key]  # float64 observations stay float64.
        np.testing.assert_array_equal(values, expected[key], strict=True)


def stack_dict_rows(rows):
    """Return the columns, with an array for each key of the observations."""
    arrays = drop_keys(stack_rows(rows), "observations", "next_observations")
    for key in "observations", "next_observations":
        values_by_row = [flatten_tree(key, row[KEYS.index(key)]) for row in rows]
        arrays |= {path: np.array([row[path] for row in values_by_row]) for path in values_by_row[0]}
    return arrays


class ArrayReusingEnv(gymnasium.Env):
    """Returns the same array at every step."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, new_array="never", speed=1):
        self.new_array, self.speed, self.position = new_array, speed, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.new_array == "each episode":
            self.position = self.position.copy()
        self.position[:] = self.np_random.uniform(-1, 1, 2)
        return self.position.copy() if self.new_array == "from reset" else self.position, {}

    def step(self, action):
        self.position += self.speed * action
        return self.position, 1.0, False, False, {}


class RandomObservationEnv(gymnasium.Env):
    """Observes samples of any space."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_box(*shape):
    return spaces.Box(-1, 1, shape)


# Not in alphabetical order, which is the order of an HDF5 group.
GOAL_SPACE = spaces.Dict([("position", make_box(2)), ("goal", make_box(2))])
gymnasium.register("ArrayReusing-v0", ArrayReusingEnv, max_episode_steps=8, disable_env_checker=True)
gymnasium.register("RandomObservation-v0", RandomObservationEnv, max_episode_steps=4, kwargs={"space": GOAL_SPACE})
gymnasium.register(
    "Flattened-v0", lambda: gymnasium.wrappers.FlattenObservation(RandomObservationEnv(GOAL_SPACE)), max_episode_steps=4
)
