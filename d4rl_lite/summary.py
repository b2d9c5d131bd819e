"""The output of `python -m d4rl_lite check`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4rl_lite.env_config import make_env_checked, resolve_env_config
from d4rl_lite.formats.reading import Dataset, is_ogbench_name, read_dataset
from d4rl_lite.transitions.episodes import Transitions
from d4rl_lite.trees import count_columns, flatten_tree
from d4rl_lite.validation.pipeline import validate_dataset


def summarize_dataset(
    source: str, env_name: str | None = None, env_kwargs: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Return the summary's lines by label. With `env_name`, the data is validated against it, as in a run."""
    if env_name is None and is_ogbench_name(source):
        env_name = source  # Its rewards come from the task.
    if env_name is None:
        dataset = read_dataset(source)
        return format_summary(dataset, validate_dataset(dataset))
    config = resolve_env_config(env_name, source, env_kwargs or {})
    with make_env_checked(config) as env:
        dataset = read_dataset(source, config.ogbench_task)
        return format_summary(dataset, validate_dataset(dataset, config, env))


def format_summary(dataset: Dataset, transitions: Transitions) -> dict[str, str]:
    data = transitions.data
    summary = format_origin(dataset.origin) | {
        "rows": f"{len(dataset.arrays['actions']):,}",
        "transitions": f"{len(data['actions']):,}",
        "observation size": format_observation_size(data["observations"]),
        "action size": str(data["actions"].shape[1]),
        "action range": f"{data['actions'].min():.6g} to {data['actions'].max():.6g}",
    }
    lengths = np.diff(np.flatnonzero(data["episode_ends"]), prepend=-1)
    if "rewards" not in data:
        summary["rewards"] = "none: in OGBench's layout they come from the task, so give --env"
        return summary | {"episodes": f"{len(lengths):,}", "episode lengths": format_statistics(lengths)}
    summary["rewards"] = format_statistics(data["rewards"])
    if transitions.is_shuffled:
        return summary | {"episodes": "none: most rows are not continued by the next, as in a shuffled buffer"}
    returns = np.add.reduceat(data["rewards"], lengths.cumsum() - lengths, dtype=np.float64)
    terminated_count = int((data["terminals"] & data["episode_ends"]).sum())
    truncated_count = len(lengths) - terminated_count
    return summary | {
        "episodes": f"{len(lengths):,} ({terminated_count:,} terminated, {truncated_count:,} truncated)",
        "episode lengths": format_statistics(lengths),
        "returns": format_statistics(returns),
    }


def format_origin(origin: Mapping[str, Any]) -> dict[str, str]:
    if metadata := origin.get("generated"):
        return {"generated": f"{metadata.get('name')}, seed {metadata.get('seed')}"}
    if spec := origin.get("minari", {}).get("env_spec"):
        return {"recorded in": spec["id"]}
    return {}


def format_observation_size(observations: Any) -> str:
    if not isinstance(observations, Mapping):
        return str(count_columns(observations))
    leaves = flatten_tree("", observations)
    sizes = (f"{path.removeprefix('/')} {count_columns(values)}" for path, values in leaves.items())
    return f"{count_columns(observations)} ({', '.join(sizes)})"


def format_statistics(values: np.ndarray) -> str:
    return f"min {values.min():.6g}, mean {values.mean(dtype=np.float64):.6g}, max {values.max():.6g}"
