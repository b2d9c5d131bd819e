"""A 2-D point that is rewarded for approaching the origin, and recordings of it with known contents."""

import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from recordings import collect_rows, stack_rows

POINT = "DatasetPoint-v0"
DICT_POINT = "DatasetDictPoint-v0"
EPISODE_COUNT = 12
HORIZON = 30
ROW_COUNT = EPISODE_COUNT * HORIZON


class PointEnv(gymnasium.Env):
    """The episode terminates at step `terminal_step`, and within `goal_radius` of the origin."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, terminal_step=None, goal_radius=0.0):
        self.action_space = Box(-1, 1, (2,))
        self.terminal_step = terminal_step
        self.goal_radius = goal_radius

    def get_observation(self):
        return self.position.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.position += 0.1 * action
        self.step_count += 1
        distance = float(np.linalg.norm(self.position))
        terminated = self.step_count == self.terminal_step or distance < self.goal_radius
        return self.get_observation(), -distance, terminated, False, {}


class DictPointEnv(PointEnv):
    """Each step overwrites the array 'velocity'. 'goal' is constant."""

    observation_space = Dict(dict.fromkeys(("position", "velocity", "goal"), PointEnv.observation_space))

    def __init__(self):
        super().__init__()
        self.velocity = np.zeros(2)

    def get_observation(self):
        return {"position": self.position.copy(), "velocity": self.velocity, "goal": np.zeros(2)}

    def step(self, action):
        self.velocity[:] = action
        return super().step(action)


gymnasium.register(POINT, f"{__name__}:PointEnv", max_episode_steps=HORIZON)
gymnasium.register(DICT_POINT, DictPointEnv, max_episode_steps=HORIZON, disable_env_checker=True)


@functools.cache
def collect_point_rows(**kwargs):
    return collect_rows(gymnasium.make(POINT, **kwargs), EPISODE_COUNT)


def record_point(**kwargs):
    """Return new arrays, which the caller may modify."""
    return stack_rows(collect_point_rows(**kwargs))


def assert_same_transitions(data, expected):
    for key in "observations", "next_observations", "terminals":
        np.testing.assert_array_equal(data[key], expected[key])
    for key in "actions", "rewards":
        np.testing.assert_array_equal(data[key], np.float32(expected[key]))
    np.testing.assert_array_equal(data["episode_ends"], expected["terminals"] | expected["timeouts"])
