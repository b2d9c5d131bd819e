"""The environments that a Minari dataset records. A `spec` here is a Gymnasium `EnvSpec` as JSON data."""

import inspect
import json
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from d4rl_lite.errors import DatasetError

Spec = dict[str, Any]

# These wrappers do not change an environment's behaviour, so they are neither recreated nor compared.
PASSIVE_WRAPPERS = ("HumanRendering", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection")
RENDERING_KWARGS = ("render_mode", "width", "height", "camera_id", "camera_name")


def make_recorded_env(spec: Spec, **kwargs: Any) -> gymnasium.Env:
    check_entry_points(spec)
    time_limit = spec["max_episode_steps"]
    overrides = {
        "kwargs": {key: value for key, value in spec["kwargs"].items() if key != "render_mode"},
        "additional_wrappers": [
            wrapper for wrapper in spec["additional_wrappers"] if wrapper["name"] not in PASSIVE_WRAPPERS
        ],
        "max_episode_steps": None if time_limit is None else int(time_limit),  # A recording may give it as 1e6.
    }
    return gymnasium.make(EnvSpec.from_json(json.dumps(spec | overrides)), **kwargs)


def check_entry_points(spec: Spec) -> None:
    """Gymnasium calls whatever a spec names, with the spec's arguments. A dataset may name only environments."""
    entry_point = spec["entry_point"]
    creator = load_entry_point(entry_point)
    is_registered = any(
        registered_spec.entry_point in (entry_point, creator) for registered_spec in gymnasium.registry.values()
    )
    if not is_registered and not is_subclass(creator, gymnasium.Env):
        raise DatasetError(f"The recorded environment, {entry_point}, is not a gymnasium.Env and is not registered.")
    for wrapper in spec.get("additional_wrappers", ()):
        if not is_subclass(load_entry_point(wrapper["entry_point"]), gymnasium.Wrapper):
            raise DatasetError(f"The recorded wrapper, {wrapper['entry_point']}, is not a gymnasium.Wrapper.")


def load_entry_point(entry_point: str) -> Any:
    if "__main__" in entry_point.partition(":")[0].split("."):  # Importing such a module would run a program.
        raise DatasetError(f"The recorded {entry_point} was defined in the recording program itself. Give --env.")
    try:
        return load_env_creator(entry_point)
    except ModuleNotFoundError as error:
        if entry_point.startswith("gymnasium_robotics."):
            raise DatasetError("The recorded environment needs: pip install gymnasium-robotics") from error
        raise DatasetError(
            f"The recorded {entry_point} cannot be imported ({error}). Install it, or give --env."
        ) from error


def is_subclass(candidate: Any, base: type) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, base)


def compare_spec(spec: Spec, env: Any) -> list[str]:
    """Return how the recorded `spec` differs from that of `env`, ignoring time limits and rendering."""
    actual_spec = env.spec
    if spec["id"] != actual_spec.id:
        return [f"it was recorded in {spec['id']}"]
    parameters = inspect.signature(type(env.unwrapped)).parameters
    defaults = {key: value.default for key, value in parameters.items() if value.default is not value.empty}
    recorded, actual = normalize_as_json(defaults | spec["kwargs"]), normalize_as_json(defaults | actual_spec.kwargs)
    differences = [
        f"it was recorded with {key}={format_kwarg(recorded, key)}, not {format_kwarg(actual, key)}"
        for key in sorted(recorded | actual)
        if key not in RENDERING_KWARGS and recorded.get(key) != actual.get(key)
    ]
    recorded_wrappers = [
        wrapper["name"] for wrapper in spec["additional_wrappers"] if wrapper["name"] not in PASSIVE_WRAPPERS
    ]
    wrappers = [wrapper.name for wrapper in actual_spec.additional_wrappers if wrapper.name not in PASSIVE_WRAPPERS]
    if recorded_wrappers != wrappers:
        differences.append(f"it was recorded with the wrappers {recorded_wrappers}, not {wrappers}")
    return differences


def normalize_as_json(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` as a recording stores them: a tuple becomes a list."""
    return json.loads(json.dumps(kwargs, default=str))


def format_kwarg(kwargs: dict[str, Any], key: str) -> str:
    return json.dumps(kwargs[key]) if key in kwargs else "its default"
