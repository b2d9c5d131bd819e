"""Variants of the toy robot, with the faults and the unusual behaviours of users' environments."""

import itertools
import time

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from toy_robot import Slider


class ArrayReward(Slider):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward]), *rest


class TwoRewards(Slider):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, reward]), *rest


class GymStep(Slider):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class GymReset(Slider):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class ShortObservation(Slider):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation[:2], *rest


class NanReward(Slider):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


class SharedSimulator(Slider):
    """One simulator for the whole process, as with pybullet's default client."""

    shared_state = {}
    state = property(lambda self: self.shared_state["state"], lambda self, value: self.shared_state.update(state=value))


class InternalTimeLimit(Slider):
    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        self.step_count += 1
        return observation, reward, terminated, self.step_count == 7, info


class NoStep(Slider):
    def step(self, action):
        raise NotImplementedError("there is no simulator")


class NoResetOrStep(NoStep):
    def reset(self, **options):
        raise NotImplementedError("there is no simulator")


class ReusedArray(Slider):
    """Every observation is the same array, overwritten."""

    def reset(self, **options):
        self.array, info = super().reset(**options)
        return self.array, info

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


class Unseeded(Slider):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class PrintingStep(Slider):
    def step(self, action):
        print("a step", flush=True)
        return super().step(action)


class GlobalGenerator(Slider):
    """The reward is drawn from NumPy's global generator. `step` fails if another thread uses it meanwhile."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward = np.random.random()
        generator_state = np.random.get_state()
        time.sleep(0.002)  # Releases the GIL.
        np.testing.assert_equal(np.random.get_state(), generator_state)
        return observation, reward, *rest


@jax.jit(static_argnames="cache_key")
def compute_reward(observation, cache_key):
    return -abs(observation[0])


class JittedStep(Slider):
    """`step` returns JAX arrays. A new `cache_key` every 30 steps makes it compile during the online phase too."""

    step_counter = itertools.count()

    def step(self, action):
        observation, _, *rest = super().step(action)
        observation = jax.device_put(observation)
        return observation, compute_reward(observation, next(self.step_counter) // 30), *rest


class DictObservation(gymnasium.Wrapper):
    """Observations are nested dictionaries with unsorted keys, a matrix and a Discrete entry."""

    def __init__(self, env):
        super().__init__(env)
        arm = Dict([("pose", Box(-np.inf, np.inf, (2, 2))), ("gear", Discrete(2, start=1))])
        self.observation_space = Dict([("position", Box(-np.inf, np.inf, (3,))), ("arm", arm)])

    def reset(self, *, seed=None, options=None):
        state, info = self.env.reset(seed=seed)
        return make_dict_observation(state), info

    def step(self, action):
        state, *rest = self.env.step(action)
        return make_dict_observation(state), *rest


def make_dict_observation(states):
    """Return the DictObservation of one state of the robot, or of a batch of states."""
    pose = states[..., :2, None] * np.float32([2, -3])
    return {"arm": {"gear": 1 + np.int64(states[..., 2] > -2), "pose": pose}, "position": states}
