"""Resolve --env: a benchmark's name, a Gymnasium id, or the environment that a Minari dataset records."""

import difflib
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from d4rl_lite.errors import DatasetError, prefix_errors
from d4rl_lite.formats.minari import MINARI_PREFIX, extract_metadata, find_minari_directory, open_minari
from d4rl_lite.formats.minari_specs import make_recorded_env
from d4rl_lite.ogbench.tasks import PAPER_NAMES, OGBenchTask, create_env_factory, find_ogbench_task, import_ogbench
from d4rl_lite.registry import TASKS, check_task_supported

DEFAULT_ENV = "antmaze-medium-play-v2"
MakeEnv = Callable[[], gymnasium.Env]


class EnvironmentConfig(NamedTuple):
    """A task's name and environment factories."""

    name: str  # The full name. Passed as --env, it resolves to the same task.
    make_env: MakeEnv
    make_eval_env: MakeEnv | None = None  # None if evaluation uses `make_env`.
    minari_metadata: Mapping[str, Any] | None = None  # Set if the environments come from a Minari dataset.
    is_default: bool = False  # True if neither --env nor the dataset selected the task.

    @property
    def ogbench_task(self) -> OGBenchTask | None:
        return find_ogbench_task(self.name)


def get_full_name(name: str) -> str:
    """Return the name that runs record: a short OGBench name gains its task suffix, and any other is unchanged."""
    task = find_ogbench_task(name)
    return task.name if task else name


def get_time_limit(name: str) -> int | None:
    """Return the step count at which a benchmark truncates episodes, or None if `name` is not a benchmark task."""
    if name in TASKS:
        return TASKS[name].max_episode_steps
    if task := find_ogbench_task(name):
        import_ogbench()
        if task.env_id in gymnasium.registry:
            return gymnasium.spec(task.env_id).max_episode_steps
    return None


def resolve_env_config(
    env: str | None,
    dataset: str | None,
    make_kwargs: Mapping[str, Any],
    stored_metadata: Mapping[str, Any] | None = None,
) -> EnvironmentConfig:
    """`make_kwargs` go to `gymnasium.make`. With a run's `stored_metadata`, its Minari dataset is not opened."""
    if stored_metadata and env == MINARI_PREFIX + stored_metadata["id"]:
        return build_minari_config(stored_metadata, make_kwargs)
    if env is None or env.startswith(MINARI_PREFIX):
        metadata = find_minari_metadata(env, dataset)
        if metadata:
            return build_minari_config(metadata, make_kwargs)
    name = get_full_name(env or DEFAULT_ENV)
    if task := find_ogbench_task(name):
        import_ogbench()
        return EnvironmentConfig(name, create_env_factory(task, **make_kwargs))
    if name not in gymnasium.registry:
        check_task_supported(name)
    return EnvironmentConfig(name, partial(gymnasium.make, name, **make_kwargs), is_default=env is None)


def find_minari_metadata(env: str | None, dataset: str | None) -> dict[str, Any] | None:
    """Return the metadata of `env` (minari:ID), or else of `dataset`, which may be a path to that same dataset."""
    metadata = read_minari_metadata(dataset) if dataset and dataset != "random" else None
    if env is None or (metadata and env == MINARI_PREFIX + metadata["id"]):
        return metadata
    return read_minari_metadata(env)


def read_minari_metadata(source: str) -> dict[str, Any] | None:
    with prefix_errors(source):
        directory = find_minari_directory(source)
        return extract_metadata(open_minari(directory)) if directory else None


def build_minari_config(metadata: Mapping[str, Any], make_kwargs: Mapping[str, Any]) -> EnvironmentConfig:
    name = MINARI_PREFIX + metadata["id"]
    if "env_spec" not in metadata:
        raise DatasetError(f"{name} does not record its environment. Give --env.")
    make_env = partial(make_recorded_env, metadata["env_spec"], **make_kwargs)
    make_eval_env = None
    if "eval_env_spec" in metadata:
        make_eval_env = partial(make_recorded_env, metadata["eval_env_spec"], **make_kwargs)
    return EnvironmentConfig(name, make_env, make_eval_env, metadata)


def make_env_checked(config: EnvironmentConfig) -> gymnasium.Env:
    """Create the environment, or raise DatasetError with the cause."""
    try:
        return config.make_env()
    except Exception as error:  # It may be the user's code, which can raise anything.
        if config.minari_metadata:
            subject = f"the environment of {config.name}"
        else:
            subject = f"--env {config.name}{suggest_name(config)}"
        raise DatasetError(f"Cannot make {subject}: {str(error) or format_error_location(error)}") from error


def format_error_location(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.filename}, line {frame.lineno}"


def suggest_name(config: EnvironmentConfig) -> str:
    """Return a parenthesis with the nearest registered name, or "" if the configured one is registered."""
    task = config.ogbench_task
    env_id = task.env_id if task else config.name.rpartition(":")[-1]
    if env_id in gymnasium.registry:
        return ""
    matches = difflib.get_close_matches(task.short_name if task else env_id, [*PAPER_NAMES, *gymnasium.registry], 1)
    return f" (the nearest name is {matches[0]})" if matches else ""
