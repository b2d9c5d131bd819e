"""A custom environment, `toy_robot:Slider-v0`. It has Pendulum's shapes, so the two share compiled code."""

import gymnasium
import numpy as np


class Slider(gymnasium.Env):
    """Episodes terminate at random, so their lengths differ between seeds. `log` holds every transition."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, low=1.0, high=5.0):
        self.action_space = gymnasium.spaces.Box(low, high, (1,))
        self.log = []
        self.seeds = []  # of each `reset` call

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.state = np.float32([0, 3, -2] + self.np_random.normal(size=3) * [1, 0.5, 2])
        return self.state.copy(), {}

    def step(self, action):
        low, high = self.action_space.low[0], self.action_space.high[0]
        force = 2 * (action[0] - low) / (high - low) - 1
        previous_state = self.state
        self.state = np.float32(self.state + 0.2 * force + 0.1 * self.np_random.normal(size=3))
        reward = -abs(float(self.state[0]))
        terminated = self.np_random.random() < 0.1
        self.log.append((previous_state, action.copy(), reward, self.state, terminated))
        return self.state.copy(), reward, terminated, False, {"position": float(self.state[0])}


def make_slider(wrap=None, created_envs=None, **bounds):
    env = gymnasium.wrappers.TimeLimit(Slider(**bounds), 7)
    if created_envs is not None:
        created_envs.append(env.unwrapped)
    return wrap(env) if wrap else env


gymnasium.register("Slider-v0", Slider, max_episode_steps=7)
