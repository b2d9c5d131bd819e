"""From a dataset's rows to validated transitions. `load_task` and `python -m d4rl_lite check` both call this."""

from typing import Any

from d4rl_lite.env_config import DEFAULT_ENV, EnvironmentConfig
from d4rl_lite.errors import DatasetError, log_info, log_warning, prefix_errors
from d4rl_lite.formats.ogbench import add_rewards, pair_ogbench_rows
from d4rl_lite.formats.reading import Dataset
from d4rl_lite.registry import TASKS
from d4rl_lite.transitions.episodes import Transitions, build_transitions
from d4rl_lite.trees import Arrays
from d4rl_lite.validation.aliasing import check_observations_change
from d4rl_lite.validation.dummy_rows import check_no_dummy_rows
from d4rl_lite.validation.normalization import check_no_normalizing_wrappers, check_observations_unnormalized
from d4rl_lite.validation.provenance import find_bound_violations, find_dynamics_mismatches, find_spec_mismatches
from d4rl_lite.validation.spaces import conform_to_spaces, log_flattening_order
from d4rl_lite.validation.terminals import check_timeouts_not_terminal


def validate_dataset(dataset: Dataset, config: EnvironmentConfig | None = None, env: Any = None) -> Transitions:
    """Return the transitions. Raise DatasetError for data that is certainly wrong, and warn about improbable data.

    With `config` and its `env`, the data is also checked against the environment. Without them, data in OGBench's
    layout gets no rewards.
    """
    minari_metadata = dataset.origin.get("minari", {})
    with prefix_errors(dataset.source):
        check_no_normalizing_wrappers(minari_metadata)
        if dataset.is_ogbench_layout:
            transitions = Transitions(pair_ogbench_rows(dataset.arrays))
        else:
            transitions = build_transitions(dataset.arrays)
        data = transitions.data if config is None else conform_to_task(dataset, transitions.data, config, env)
        check_observations_change(dataset.arrays, env)
        # A Minari dataset that records its environment has that environment's own rewards and flags.
        if not dataset.is_ogbench_layout and "env_spec" not in minari_metadata:
            check_recording(dataset.arrays, transitions, config, env)
    if "generated" in dataset.origin:
        log_info(f"{dataset.source} is generated data, not OGBench's published file.")
    if config is not None:
        warn_about_other_environment(dataset, data, config, env)
    return transitions._replace(data=data)


def check_recording(arrays: Arrays, transitions: Transitions, config: EnvironmentConfig | None, env: Any) -> None:
    """Detect the mistakes of a custom recording loop or format conversion."""
    data = transitions.data
    if not transitions.is_shuffled:
        check_no_dummy_rows(data)
        check_observations_unnormalized(data)
    check_timeouts_not_terminal(arrays, transitions, env)
    # For D4RL's tasks, the rewards of non-terminal transitions are verified by replay.
    is_replayed = config is not None and config.name in TASKS and not data["terminals"].any()
    if not data["rewards"].any() and not is_replayed:
        log_warning(
            "'rewards' is 0 in every row, so offline training has no reward signal. Unless no episode earned a reward, "
            "save the rewards that the environment returned."
        )


def conform_to_task(dataset: Dataset, data: Arrays, config: EnvironmentConfig, env: Any) -> Arrays:
    try:
        if dataset.is_ogbench_layout and not config.ogbench_task:
            raise DatasetError(
                f"It is in OGBench's layout, which has no rewards, and {config.name} is not an OGBench task that could "
                "compute them. Give --env the file's task, such as scene-play."
            )
        data = conform_to_spaces(data, env, config.name)
    except DatasetError as error:
        if config.is_default:
            raise DatasetError(f"--env was not given, so it defaults to {DEFAULT_ENV}. {error}") from None
        raise
    return add_rewards(data, config.ogbench_task, env) if config.ogbench_task else data


def warn_about_other_environment(dataset: Dataset, data: Arrays, config: EnvironmentConfig, env: Any) -> None:
    minari_metadata = dataset.origin.get("minari", {})
    if "env_spec" in minari_metadata:
        reasons = find_spec_mismatches(minari_metadata, env)
    elif config.name in TASKS:
        reasons = find_dynamics_mismatches(data, env)
    else:
        reasons = find_bound_violations(data, env)
        log_flattening_order(env)
    if reasons:
        log_warning(f"{dataset.source} does not come from {config.name} as configured: {'; '.join(reasons)}.")
