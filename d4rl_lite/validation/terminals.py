"""Detect `terminals` saved as `terminated or truncated`, which stops bootstrapping at the time limit."""

from typing import Any

import numpy as np

from d4rl_lite.errors import DatasetError, log_warning
from d4rl_lite.transitions.episodes import Transitions
from d4rl_lite.trees import Arrays
from d4rl_lite.validation.rollout import run_random_rollout

MIN_EPISODE_COUNT = 3  # Fewer episodes can terminate exactly at the time limit by chance.


def check_timeouts_not_terminal(arrays: Arrays, transitions: Transitions, env: Any | None) -> None:
    timeouts = arrays.get("timeouts", np.zeros_like(arrays["terminals"]))
    if (timeouts & ~arrays["terminals"])[:-1].any():
        return  # The file does distinguish truncation from termination.
    timeout_count = int((timeouts & arrays["terminals"]).sum())
    time_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    if transitions.is_shuffled:  # The episodes' lengths are unknown.
        length, episode_count = time_limit, timeout_count
        if timeout_count == arrays["terminals"].sum() and not is_never_terminated(env, time_limit):
            return  # 'timeouts' may mark every episode's end, with all episodes terminated.
    else:
        length, episode_count = count_longest_terminated_episodes(transitions.data)
        if length != time_limit and not 0 < timeout_count < 2 * episode_count:
            return  # Neither the environment nor 'timeouts' shows that `length` is a time limit.
    if episode_count < MIN_EPISODE_COUNT or is_finite_horizon(env, length):
        return

    cause = f"'terminals' is true at the time limit in all {episode_count:,} episodes that reach it"
    cause += ", so no value would be bootstrapped there."
    if timeout_count:
        raise DatasetError(
            f"{cause} Save `terminals & ~timeouts` as 'terminals'. If the task does terminate at that step, set "
            "'timeouts' to false instead."
        )
    remedy = f"In step {length} of each episode, set 'terminals' to false and 'timeouts' to true."
    if "timeouts" not in arrays:
        raise DatasetError(f"{cause} {remedy} If the task does terminate at that step, add 'timeouts', all false.")
    log_warning(f"{cause} Unless the task does terminate at that step: {remedy}")


def count_longest_terminated_episodes(data: Arrays) -> tuple[int, int]:
    """Return the greatest episode length, and the count of such episodes if all of them terminate, else 0."""
    end_indices = np.flatnonzero(data["episode_ends"])
    lengths = np.diff(end_indices, prepend=-1)
    is_terminated = data["terminals"][end_indices[lengths == lengths.max()]]
    return int(lengths.max()), len(is_terminated) if is_terminated.all() else 0


def is_finite_horizon(env: Any | None, length: int | None) -> bool:
    """Return whether `env` itself terminates an episode at step `length`."""
    rollout = run_random_rollout(env, length) if length else None
    return rollout is not None and rollout.terminated and len(rollout.observations) - 1 == length


def is_never_terminated(env: Any | None, time_limit: int | None) -> bool:
    rollout = run_random_rollout(env, time_limit) if time_limit else None
    return rollout is not None and not rollout.terminated
