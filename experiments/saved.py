"""Load a seed's checkpoint with its script's functions. Modules named only in config.json are never imported."""

import dataclasses
import enum
import importlib
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

import d4rl_lite
from experiments import runs, scripts
from experiments.agent import SavedAgent
from experiments.errors import UsageError, prefix_errors, require
from experiments.script_interface import ScriptInterface, convert_run_errors, require_interface

MINARI_PREFIX = "minari:"
# The SHA-256 of release 0.2.0's scripts, whose networks the current scripts still define.
RELEASED_SCRIPT_HASHES = {
    "iql_refit": "d20bdd6dedf18b9b38cc99fc4bf152484385079b66219d5f281d438b77b150e9",
    "calql_refit": "14598fff190dc4f5d4bc39500d21f60aa10f3aa7a03cd3b18ba78581a316e5c6",
    "iql_opt": "1bc4662ffbede0fa34dba8112b78df2198f7a05386f8bb1f40de6ca5608a61cd",
    "calql_pars": "865f6e9c46490386e091671732508963afdf2d87cd19f813a3bf39a26261143b",
    "iql_cpr": "87307768dbebc746cc1ff0b7959ec4f2c07a17f86a4aa62fd8a6e70d0a2609e3",
    "calql_cpr": "7ce851fa37e21013fe58749b84e19aeb8b427e46735ee1684a5da06e37f87c12",
}


def load_agent(
    run_dir: str | Path,
    seed: int | None = None,
    *,
    offline: bool = False,
    phase: str | None = None,
    step: int | None = None,
    script: str | Path | None = None,
    env: str | None = None,
    task: Any = None,
    dataset: str | None = None,
) -> SavedAgent:
    """Load a seed's latest networks. `seed` is optional if `run_dir` has only one. Raises UsageError.

    `offline` selects the end of the offline phase instead, and `phase` with `step` a snapshot. `script` is the file of
    an edited copy, `env` an environment id that imports a module, and `task` the `Task` that was passed to `main`.
    `dataset` is needed only by a run of format 1 that normalised its observations.
    """
    directory, *other_directories = find_seed_directories(Path(run_dir).expanduser(), seed)
    require(not other_directories, f"{run_dir} has several seeds. Select one with `seed`.")
    require(env is None or (env and task is None), "Give either a non-empty --env or a `task`.")
    run = runs.read_run(directory.resolve())
    if phase is None and step is None:
        path, record = find_checkpoint(run, offline), run.get_final_record("offline" if offline else "online")
    else:
        require(not offline, "--offline cannot be combined with --phase and --step.")
        path, record = find_snapshot(run, phase, step), get_record(run, phase, step)

    loaded_script = resolve_script(run, script)
    module: ScriptInterface = loaded_script.module
    with prefix_errors(f"Cannot use {directory / 'config.json'}"):
        args = restore_args(loaded_script, run.config)
    args = dataclasses.replace(args, env=env or args.env)
    make_task = partial(make_task_without_data, module, run.config, env, task)

    with convert_run_errors(module):
        checkpoint = module.read_checkpoint(path)
        run_task = make_task(args)
        mean, std = read_observation_statistics(module, args, run, checkpoint, task, dataset)
        with module.LearnerEnv(args, run_task.make_env, mean, std) as learner_env:
            shape = learner_env.observation_space.shape
            require(np.shape(mean) in (shape, ()), f"{path} has observations of shape {np.shape(mean)}, not {shape}.")
            learner_env.mean, learner_env.std = np.broadcast_to(mean, shape), np.broadcast_to(std, shape)
            learner_env.args = args = dataclasses.replace(args, action_size=learner_env.action_space.shape[0])
        state = module.load_state(args, run.seed, make_placeholder_batch(learner_env), checkpoint)

    rendering_kwargs = json.loads(args.env_kwargs or "{}") | {"render_mode": "rgb_array"}
    return SavedAgent(
        module=module,
        args=args,
        state=jax.device_put(state),
        seed=run.seed,
        task=run_task,
        make_rendering_task=partial(make_task, dataclasses.replace(args, env_kwargs=json.dumps(rendering_kwargs))),
        learner_env=learner_env,
        is_offline=checkpoint["progress"]["phase"] == 0,
        logged_record=record,
    )


# ---------------------------------------------------------------------------------------------------------------- Files
def find_seed_directories(run_dir: Path, seed: int | None) -> list[Path]:
    """Return the directory of `seed`, or of every seed. `run_dir` may also be `seed-N` or `seed-N/online-STEPS`."""
    require(run_dir.is_dir(), f"There is no directory {run_dir}.")
    if (run_dir / "config.json").exists():
        directories = {runs.read_run(run_dir).seed: run_dir}
    else:
        matches = [re.fullmatch(r"seed-(\d+)", path.parent.name) for path in run_dir.glob("seed-*/config.json")]
        directories = {int(match[1]): run_dir / match[0] for match in matches if match}
    if not directories:
        nested_config = next(run_dir.rglob("seed-*/config.json"), None)
        hint = f" Did you mean {nested_config.parent.parent}?" if nested_config else ""
        raise UsageError(f"{run_dir} is not a run directory: it contains no seed-N/config.json.{hint}")
    if seed is None:
        return [directories[number] for number in sorted(directories)]
    require(
        seed in directories,
        f"{run_dir} has no seed {seed}, only {', '.join(map(str, sorted(directories)))}. "
        "--seed selects a trained seed; --episode-seed selects the episodes.",
    )
    return [directories[seed]]


def find_checkpoint(run: runs.Run, offline: bool) -> Path:
    if offline:
        path = run.seed_directory / "offline.npz"
        require(path.exists(), f"{path.parent} has no offline.npz, which is written at the end of the offline phase.")
    else:
        path = run.directory / "checkpoint.npz"
        require(path.exists(), f"{path.parent} has no checkpoint.npz.")
    return path


def find_snapshot(run: runs.Run, phase: str | None, step: int | None) -> Path:
    directory = run.seed_directory / "snapshots"
    matches = [re.fullmatch(r"(.+)-(\d+)\.npz", path.name) for path in directory.glob("*.npz")]
    paths = {(match[1], int(match[2])): directory / match[0] for match in matches if match}
    if (phase, step) in paths:
        return paths[phase, step]  # type: ignore[index]

    steps_by_phase: dict[str, list[int]] = {}
    for saved_phase, saved_step in sorted(paths):
        steps_by_phase.setdefault(saved_phase, []).append(saved_step)
    if phase is None or step is None:
        problem = "--phase and --step must be given together."
    else:
        problem = f"{run.seed_directory} has no snapshot of {phase} step {step}."
    available = f"The saved steps are {steps_by_phase}." if paths else "Only a run with --snapshot-every saves any."
    parent = run.config.get("parent") if run.config["format"] > 1 and phase == "offline" else None
    hint = f" The offline phase ran in the parent, {parent.get('folder')}." if parent else ""
    raise UsageError(f"{problem} {available}{hint}")


def get_record(run: runs.Run, phase: str | None, step: int | None) -> runs.Record:
    """Return the metrics record of `phase` and `step`, or {} if none was logged."""
    records = run.metrics[(run.metrics["phase"] == phase) & (run.metrics["step"] == step)]
    return {} if records.empty else records.iloc[0].dropna().to_dict()


# ----------------------------------------------------------------------------------------------------- Script and flags
def resolve_script(run: runs.Run, given_script: str | Path | None) -> scripts.Script:
    """Import `given_script`, or else the project's script, if that or a released version of it wrote `run`."""
    name, saved_hash = run.config["script"], run.config.get("script_sha256")
    require(
        given_script or name in scripts.PROJECT,
        f"{run.directory} was written by {name!r}, which is not one of the project's scripts. "
        "Give its file with --script.",
    )
    script = scripts.load_script(given_script or name)
    require_interface(script)
    if script.sha256 != saved_hash:
        # Matching weight shapes do not rule out an edit, such as another activation function.
        is_released = run.config["format"] == 1 or (name, saved_hash) in RELEASED_SCRIPT_HASHES.items()
        require(
            given_script or is_released,
            f"Another version of {name}.py wrote {run.directory}. Give that file with --script, "
            f"or give --script {name} if its networks are unchanged.",
        )
        print(f"{script.path.name} is not the version of the script that wrote {run.directory}.", file=sys.stderr)
    unknown_flags = [flag for flag in run.config.get("changed_flags", ()) if flag not in script.fields]
    options = ", ".join(map(scripts.format_option, unknown_flags))
    require(not unknown_flags, f"The run in {run.directory} set {options}, which {script.path.name} does not have.")
    return script


def restore_args(script: scripts.Script, config: dict[str, Any]) -> Any:
    """Return the run's `Args`. A flag that `config` lacks has its default."""
    try:
        flags = {name: parse_json_value(config.get(name, default), default) for name, default in script.fields.items()}
        flags["seed"] = (config["seed"],)
        # With "random", `make_task` makes a Gymnasium id without d4rl_lite. No other dataset affects the environment.
        flags["dataset"] = "random" if flags["dataset"] == "random" else None
        script.check_flags(flags)
        defaults = script.get_defaults(flags)
        return script.make_args({name: defaults[name] if value is None else value for name, value in flags.items()})
    except (TypeError, ValueError, d4rl_lite.DatasetError) as error:
        raise UsageError(str(error)) from error


def parse_json_value(value: Any, default: Any) -> Any:
    """Restore a flag's type. config.json stores a tuple as a list, and an Enum or a Path as a string."""
    if isinstance(value, list):
        return tuple(parse_json_value(item, None) for item in value)
    if isinstance(default, enum.Enum):
        return type(default)({str(member): member for member in type(default)}.get(value, value))
    return Path(value) if isinstance(default, Path) and value is not None else value


# ----------------------------------------------------------------------------------------------------------------- Task
def make_task_without_data(
    module: ScriptInterface, config: dict[str, Any], given_env: str | None, given_task: Any, args: Any
) -> Any:
    """Return `given_task`, or else the `Task` of `args.env`, which is `given_env` or the run's environment."""
    if given_task is not None:
        return given_task._replace(data={})
    require(
        given_env or config.get("data_source") != "caller",
        f"This run used a custom Task, {config['env']!r}. Pass it to load_agent as `task`, or give --env.",
    )
    origin = config.get("origin") or {}
    try:
        metadata = origin.get("minari")
        if metadata and config["env"] == MINARI_PREFIX + metadata["id"] and is_recorded_env(given_env, metadata):
            require_trusted_entry_points(metadata, given_env)
            options = {"env_kwargs": json.loads(args.env_kwargs or "{}"), "max_episode_steps": args.max_episode_steps}
            return module.Task(**d4rl_lite.load_task(config["env"], with_data=False, origin=origin, **options))
        require(
            given_env or ":" not in args.env,
            f"The run's environment, {args.env!r}, imports a module. If you trust it, give it with --env.",
        )
        return module.make_task(args, with_data=False)
    except UsageError, module.RunError:
        raise
    except Exception as error:  # Importing the user's module can raise anything.
        raise UsageError(f"Cannot make the run's environment: {error!r}") from error


def is_recorded_env(given_env: str | None, metadata: dict[str, Any]) -> bool:
    """Whether `given_env` selects the specs in Minari's `metadata`, with their arguments and evaluation environment."""
    if given_env is None:
        return True
    return not given_env.startswith(MINARI_PREFIX) and given_env.rpartition(":")[2] == metadata["env_spec"]["id"]


def require_trusted_entry_points(metadata: dict[str, Any], given_env: str | None) -> None:
    """Each entry point must be registered, in Gymnasium, or in the package of the user's `module:Id`."""
    trusted_packages = {"gymnasium"}
    if given_env and ":" in given_env:
        module_name = given_env.partition(":")[0]
        sys.path.append(os.getcwd())
        importlib.import_module(module_name)
        trusted_packages.add(module_name.partition(".")[0])
    registered_entry_points = [spec.entry_point for spec in gymnasium.registry.values()]
    for env_spec in metadata["env_spec"], metadata.get("eval_env_spec", metadata["env_spec"]):
        for spec in env_spec, *env_spec["additional_wrappers"]:
            entry_point = spec["entry_point"]
            package = entry_point.partition(":")[0].partition(".")[0]
            require(
                package in trusted_packages or entry_point in registered_entry_points,
                f"Making the run's environment executes {entry_point!r}. If you trust it, give "
                f"--env {package}:{metadata['env_spec']['id']}, or, with the dataset installed, "
                f"--env {MINARI_PREFIX}{metadata['id']}.",
            )


def read_observation_statistics(
    module: ScriptInterface, args: Any, run: runs.Run, checkpoint: dict[str, Any], task: Any, dataset: str | None
) -> tuple[Any, Any]:
    """Return the observations' mean and standard deviation. Format 1 stored neither, so they are recomputed."""
    if "observation_mean" in checkpoint and "observation_std" in checkpoint:
        return checkpoint["observation_mean"], checkpoint["observation_std"]
    if not args.normalize_observations:
        return np.float32(0), np.float32(1)
    # Loading a Minari dataset can import modules, so the dataset that config.json names is not opened.
    require(
        task or dataset or run.config.get("dataset") in (None, "random"),
        f"{run.directory} is of format 1, which did not store the observation statistics. "
        f"Give its data with --dataset: it was {run.config.get('data_source')!r}.",
    )
    task_flags = {name: getattr(args, name) for name in ("env", "env_kwargs", "max_episode_steps", "reward_scale")}
    if not task:
        task_flags["dataset"] = dataset or args.dataset
    if task_flags.get("dataset") == "random":
        task_flags["dataset_size"] = args.dataset_size
    _, task, config = module.resolve_task(module.Args(**task_flags, online_steps=0), task)
    is_same_data = config["data_fingerprint"] == run.config.get("data_fingerprint")
    require(is_same_data, f"This is not the data that {run.directory} was trained on: its data_fingerprint differs.")
    observations = task.data["observations"]
    return np.float32(observations.mean(0, np.float64)), np.float32(observations.std(0, np.float64) + 1e-3)


def make_placeholder_batch(env: Any) -> dict[str, np.ndarray]:
    """Return one transition of zeros, from which `load_state` infers the networks' input sizes."""
    shapes = {"observations": env.observation_space.shape, "next_observations": env.observation_space.shape}
    shapes |= {"actions": env.action_space.shape, "rewards": (), "masks": ()}
    return {name: np.zeros((1, *shape), np.float32) for name, shape in shapes.items()}
