"""Datasets recorded as users record them, and the `check` command's summary of them."""

import copy
import warnings

import gymnasium
import numpy as np

from d4rl_lite.summary import summarize_dataset

KEYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


def collect_rows(env, episode_count, copy_observation=copy.deepcopy):
    """Return a tuple in the order of KEYS for each step of `episode_count` episodes of random actions."""
    env.action_space.seed(0)
    rows = []
    for episode in range(episode_count):
        observation = copy_observation(env.reset(seed=episode)[0])
        done = False
        while not done:
            action = env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            next_observation = copy_observation(next_observation)
            rows.append((observation, action, reward, next_observation, terminated, truncated))
            observation, done = next_observation, terminated or truncated
    return rows


def stack_rows(rows):
    return dict(zip(KEYS, map(np.array, zip(*rows))))


def record_arrays(env_id, episode_count, **kwargs):
    with gymnasium.make(env_id, **kwargs) as env:
        return stack_rows(collect_rows(env, episode_count))


def drop_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def save_arrays(directory, arrays):
    np.savez(directory / "data.npz", **arrays)
    return str(directory / "data.npz")


def check_arrays(directory, arrays, env_name=None):
    return summarize_dataset(save_arrays(directory, arrays), env_name)


def record_with_minari(dataset_id, env, episode_count, **metadata):
    """Record with Minari's own collector, and return the rows that the environment produced."""
    import minari

    collector = minari.DataCollector(env)
    rows = collect_rows(collector, episode_count)
    with warnings.catch_warnings(action="ignore"):  # Minari warns about a missing author, description and so on.
        collector.create_dataset(dataset_id, **metadata)
    collector.close()
    return rows
