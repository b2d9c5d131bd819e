"""A short rollout that shows whether suspicious data is what the environment really produces."""

import copy
from typing import Any, NamedTuple


class Rollout(NamedTuple):
    observations: list[Any]  # the initial observation, and one for each step
    terminated: bool


def run_random_rollout(env: Any, max_step_count: int) -> Rollout | None:
    """Run one seeded episode of at most `max_step_count` steps. Return None if `env` is None or cannot be stepped."""
    if env is None:
        return None
    try:
        observations = [copy.deepcopy(env.reset(seed=0)[0])]
        env.action_space.seed(0)
        for _ in range(max_step_count):
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            observations.append(copy.deepcopy(observation))
            if terminated or truncated:
                break
    except Exception:  # Some environments define spaces but have no simulator.
        return None
    return Rollout(observations, bool(terminated))
