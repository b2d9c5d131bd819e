"""`load_task`, the scripts' entry point: from --env and --dataset to environments, transitions and a score."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium

from d4rl_lite.cache.random_data import compute_cache_key, is_benchmark, load_or_collect
from d4rl_lite.env_config import EnvironmentConfig, MakeEnv, make_env_checked, resolve_env_config
from d4rl_lite.errors import DatasetError, log_info, record_warnings
from d4rl_lite.formats.reading import read_dataset
from d4rl_lite.ogbench.tasks import compute_success_score
from d4rl_lite.registry import TASKS, get_normalized_score
from d4rl_lite.trees import Arrays
from d4rl_lite.validation.pipeline import validate_dataset

MAX_PARALLEL_ARM_ENVS = 2  # Limits memory: each of OGBench's manipulation environments holds its own meshes.


def load_task(
    env: str | None,
    dataset: str | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    collect: Callable[[MakeEnv], Arrays] | None = None,
    recipe: str = "",
    with_data: bool = True,
    origin: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the fields of a script's `Task` for its --env and --dataset.

    They are `name`, `make_env` and `data`, and where they apply `score`, `make_eval_env`, `abreast` and `origin`.
    `origin["warnings"]` lists the warnings about the data, if there are any; they are also printed to stderr.

    `collect` creates the data for `dataset="random"`. A benchmark's is cached on disk if `recipe` is not empty;
    `recipe` must change whenever `collect` would return different data. If `with_data` is false, `data` is empty, and
    a Minari dataset need not exist if `origin` is the value that an earlier call returned.
    """
    make_kwargs = dict(env_kwargs or {})
    if max_episode_steps is not None:
        make_kwargs["max_episode_steps"] = max_episode_steps
    config = resolve_env_config(env, dataset, make_kwargs, (origin or {}).get("minari"))
    task = build_task_fields(config)
    if with_data and dataset == "random":
        make_env_checked(config).close()  # Raises DatasetError if the environment cannot be created.
        # `env_kwargs` may name files, whose contents the cache key does not cover.
        task["data"] = load_random_data(config, collect, "" if env_kwargs else recipe, max_episode_steps)
    elif with_data:
        with make_env_checked(config) as validation_env:
            task["data"], data_origin = load_recorded_data(config, dataset, validation_env)
        task["origin"] |= data_origin
    return {field: value for field, value in task.items() if value or field == "data"}


def build_task_fields(config: EnvironmentConfig) -> dict[str, Any]:
    """Return a task's fields, with empty `data`."""
    task: dict[str, Any] = {
        "name": config.name,
        "make_env": config.make_env,
        "make_eval_env": config.make_eval_env,
        "data": {},
        "origin": {"minari": config.minari_metadata} if config.minari_metadata else {},
    }
    if config.name in TASKS:
        task["score"] = partial(compute_d4rl_score, config.name)
    if config.ogbench_task:
        task["score"] = compute_success_score
        if config.ogbench_task.has_arm:
            task["abreast"] = MAX_PARALLEL_ARM_ENVS
        if config.name.startswith("ant"):
            task["origin"]["physics"] = "MuJoCo 3.1.6"
    return task


def compute_d4rl_score(name: str, episode_return: float, last_info: dict[str, Any]) -> float:
    return 100.0 * get_normalized_score(name, episode_return)


def load_random_data(
    config: EnvironmentConfig, collect: Callable[[MakeEnv], Arrays] | None, recipe: str, max_episode_steps: int | None
) -> Arrays:
    if collect is None:
        raise DatasetError('dataset="random" requires a `collect` function, which the scripts supply.')
    if not recipe or not is_benchmark(config):
        return collect(config.make_env)
    return load_or_collect(compute_cache_key(config, recipe, max_episode_steps), partial(collect, config.make_env))


def load_recorded_data(
    config: EnvironmentConfig, source: str | None, env: gymnasium.Env
) -> tuple[Arrays, dict[str, Any]]:
    """Return the validated transitions and their `origin` entries."""
    if not (source or config.name in TASKS or config.ogbench_task or config.minari_metadata):
        raise DatasetError(f"{config.name} has no dataset of its own. Give --dataset a file or random.")
    with record_warnings() as warnings:
        dataset = read_dataset(source or config.name, config.ogbench_task)
        data, is_shuffled = validate_dataset(dataset, config, env)
    if source and config.is_default:
        log_info(f"--env was not given, so it defaults to {config.name}.")
    if is_shuffled:
        del data["episode_ends"]
    if warnings:
        return data, dataset.origin | {"warnings": warnings}
    return data, dataset.origin
