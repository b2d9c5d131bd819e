"""Tiny runs of the scripts, in this process or in a subprocess, and functions that read and interrupt them.

Only `call_at_step`, `advance_clock_at_step` and `read_checkpoint` depend on a script's internals.
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import tqdm

from toy_robot import Slider, make_slider

ROOT = Path(__file__).parents[2]
SCRIPTS = ("iql_refit", "calql_refit", "iql_opt", "calql_pars", "iql_cpr", "calql_cpr", "calql_wsrl")
TWO_SEEDS = (0, 1)  # Each seed count is compiled separately, so tests share this one.
# No budget is a multiple of an interval. Each script takes the flags that it has.
TINY_FLAGS = {
    "env": "toy_robot:Slider-v0",
    "dataset": "random",
    "dataset_size": 60,
    "max_episode_steps": 7,
    "hidden_size": 16,
    "batch_size": 8,
    "offline_steps": 13,
    "distill_steps": 9,
    "online_steps": 23,
    "log_every": 5,
    "offline_eval_every": 6,
    "eval_every": 10,
    "eval_episodes": 1,
    "final_episodes": 2,
    "sampled_actions": 2,
    "pretrain_steps": 7,
    "warmup_steps": 4,
    "reset_every": 10,
    "revival_passes": 3,
    "num_critics": 3,
    "critic_updates": 2,
    "run_dir": ".",  # The same flags in another working directory reuse the functions that JAX has traced.
}
# For a run that cannot share compiled code with another, such as one with other sizes. Fewer layers compile faster.
SHALLOW_NETWORKS = {"actor_layers": 1, "critic_layers": 1}


def build_flags(script, **changes):
    names = {field.name for field in dataclasses.fields(importlib.import_module(script).Args)}
    collect_flags = {"collect_steps": 10} if script in ("iql_opt", "calql_wsrl") else {}  # 0 in the others
    if script == "calql_wsrl":
        changes = {"actor_layer_norm": False} | changes  # policy.npz, which the tests compare, cannot hold LayerNorm.
    return {name: value for name, value in TINY_FLAGS.items() if name in names} | collect_flags | changes


def run_script(script, directory, task=None, **changes):
    """Call `main` in `directory`, which is also the run directory unless `run_dir` is changed. Return the latter."""
    module = importlib.import_module(script)
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(directory):
        return directory / module.main(module.Args(**build_flags(script, **changes)), task)


def build_cli_arguments(script="iql_refit", **changes):
    """Return the flags as command-line arguments."""
    arguments = []
    for name, value in build_flags(script, **changes).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments += [f"--{flag}", *map(str, np.ravel(value))]
    return arguments


def get_cli_error(script, directory, **changes):
    """Return the error message that `cli` exits with. Python prints it to stderr, and exits with status 1."""
    directory.mkdir(parents=True, exist_ok=True)
    patched_argv = mock.patch.object(sys, "argv", [script, *build_cli_arguments(script, **changes)])
    with contextlib.chdir(directory), patched_argv, pytest.raises(SystemExit, match="^error: ") as raised:
        importlib.import_module(script).cli()
    return raised.value.code


def get_default_run_directory(script, directory, **changes):
    """Return the run directory that the command prints. A file named `runs` makes it fail before training."""
    (directory / "runs").touch()
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        get_cli_error(script, directory, run_dir=None, **changes)
    return stdout.getvalue().split("Run directory: ")[1].strip()


def run_command(arguments, directory, **environment):
    """Run a program in `directory`. PYTHONPATH is empty unless given, and `python` is this interpreter."""
    directory.mkdir(parents=True, exist_ok=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": "", "PATH": path} | {key: str(x) for key, x in environment.items()}
    return subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)


def run_checked(arguments, directory, **environment):
    result = run_command(arguments, directory, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_toy_task(wrap=None, created_envs=None, **bounds):
    """Return the toy robot as a `Task` with `dataset_size` transitions. `created_envs` collects its environments."""
    from iql_refit import Task

    env = make_slider(**bounds)
    episode_ends = [True]
    for index, fraction in enumerate(np.random.default_rng(0).integers(1, 64, TINY_FLAGS["dataset_size"]) / 64):
        if episode_ends[-1]:
            env.reset(seed=index)
        space = env.action_space
        episode_ends.append(any(env.step(np.float32(space.low + fraction * (space.high - space.low)))[2:4]))
    make_env = functools.partial(make_slider, wrap, created_envs, **bounds)
    return Task(
        make_env, get_logged_transitions(env.unwrapped) | {"episode_ends": np.array([*episode_ends[1:-1], True])}
    )


@contextlib.contextmanager
def patch_environment(make_env, limit=7):
    """Register `make_env` under the id in TINY_FLAGS. The flags are unchanged, so JAX does not retrace."""
    spec = gymnasium.envs.registration.EnvSpec("Slider-v0", make_env, max_episode_steps=limit)
    with mock.patch.dict(gymnasium.registry, {"Slider-v0": spec}):
        yield


def exclude_check_envs(created_envs):
    """Exclude the environments of the pre-training check, which resets them with seeds 0 and 1."""
    return [env for env in created_envs if env.log and {0, 1}.isdisjoint(env.seeds)]


def get_training_env(created_envs):
    """Return a one-seed run's training environment: the only one that never repeats a reset seed."""
    (env,) = (env for env in exclude_check_envs(created_envs) if len(set(env.seeds)) == len(env.seeds))
    return env


def get_evaluation_envs(created_envs):
    """Return a one-seed run's evaluation environments."""
    return [env for env in exclude_check_envs(created_envs) if env is not get_training_env(created_envs)]


def find_episode_boundaries(columns):
    """For each transition except the last, return whether the next one starts a new episode."""
    return (columns["next_observations"][:-1] != columns["observations"][1:]).any(1)


def get_logged_transitions(slider):
    names = "observations", "actions", "rewards", "next_observations", "terminals"
    return dict(zip(names, map(np.array, zip(*slider.log))))


# ---------------------------------------------------------------------------------------------- Reading run directories
def read_metrics(directory, seed=0):
    return [json.loads(line) for line in (directory / f"seed-{seed}" / "metrics.jsonl").read_text().splitlines()]


def read_untimed_metrics(directory, seed=0):
    """Return the metrics records without the `time/` keys."""
    return [
        {key: value for key, value in record.items() if not key.startswith("time/")}
        for record in read_metrics(directory, seed)
    ]


def read_config(directory, seed=0):
    return json.loads((directory / f"seed-{seed}" / "config.json").read_text())


def update_config(directory, seed=0, **changes):
    (directory / f"seed-{seed}" / "config.json").write_text(json.dumps(read_config(directory, seed) | changes))


def read_policy(directory, seed=0):
    return read_arrays(directory / f"seed-{seed}" / "policy.npz")


def read_arrays(path):
    with np.load(path) as file:
        return dict(file)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_policy(directory, expected_directory, seed=0):
    first, second = (read_policy(path, seed) for path in (directory, expected_directory))
    assert {key: x.tobytes() for key, x in first.items()} == {key: x.tobytes() for key, x in second.items()}


def assert_same_run(directory, expected_directory, seeds=(0,)):
    for seed in seeds:
        assert read_untimed_metrics(directory, seed) == read_untimed_metrics(expected_directory, seed)
        assert_same_policy(directory, expected_directory, seed)


def assert_runs_close(directory, expected_directory, seed=0):
    for record, expected in zip(
        read_untimed_metrics(directory, seed), read_untimed_metrics(expected_directory, seed), strict=True
    ):
        assert record.pop("phase") == expected.pop("phase")
        assert record == pytest.approx(expected, rel=1e-3, abs=1e-5)


def assert_all_phases_ran(directory, script="iql_refit"):
    """Each phase ends at its budget with a logged and evaluated record, and every metric is finite."""
    config = read_config(directory)
    last_records = {record["phase"]: record for record in read_metrics(directory)}
    phases = ["offline", "online"]
    if script.endswith("refit"):
        phases.append("distill")
    if script.endswith("opt"):
        phases.append("pretrain")
    assert {phase: record["step"] for phase, record in last_records.items()} == {
        name: config[f"{name}_steps"] for name in phases
    }
    for record in last_records.values():
        assert record["eval/episodes"] == config["final_episodes"]
        assert any(key.endswith("loss") for key in record) and 0 < record["actor/fau"] < 1
    assert all(
        np.isfinite(value) for record in read_metrics(directory) for key, value in record.items() if key != "phase"
    )


# ----------------------------------------------------------------------------------------------- The scripts' internals
def read_checkpoint(directory, seed=0):
    """Return the online transitions by column, the `step` in the phase, and the critics' count of `updates`."""
    with np.load(directory / f"seed-{seed}" / "checkpoint.npz") as file:
        online = {name.removeprefix("online/"): file[name] for name in file if name.startswith("online/")}
        step = json.loads(file["progress"].item())["step"]
        return online | {"step": step, "updates": int(file["state/agent/adam/critic/count"])}


@contextlib.contextmanager
def call_at_step(phase, step, action):
    """Call `action` once, when the progress bar of `phase` reaches `step`."""
    update = tqdm.tqdm.update
    pending = [action]

    def update_and_call(bar, count=1):
        update(bar, count)
        if pending and bar.desc == phase and bar.n >= step:
            pending.pop()()

    with mock.patch.object(tqdm.tqdm, "update", update_and_call):
        yield
    assert not pending, f"The run never reached {phase} step {step}."


@contextlib.contextmanager
def call_in_env_step(action):
    """Call `action(env)` after each online step of a `Slider`, inside the compiled loop. Needs `final_episodes=0`."""
    step = Slider.step

    def step_and_call(env, env_action):
        result = step(env, env_action)
        if env.seeds[0] != 0:  # The environment check and the random dataset start from seed 0.
            action(env)
        return result

    with mock.patch.object(Slider, "step", step_and_call):
        yield


@contextlib.contextmanager
def advance_clock_at_step(phase, step, seconds):
    """Advance `time.monotonic` by `seconds` when `phase` reaches `step`."""
    clock = time.monotonic
    offsets = []
    patched = mock.patch.object(time, "monotonic", lambda: clock() + sum(offsets))
    with patched, call_at_step(phase, step, lambda: offsets.append(seconds)):
        yield


# -------------------------------------------------------------------------------------------------------- Interruptions
class SimulatedCrash(BaseException):
    """Ends a run in this process without saving, as SIGKILL would."""


def run_until_crash(script, directory, phase, step, **changes):
    with call_at_step(phase, step, mock.Mock(side_effect=SimulatedCrash)), contextlib.suppress(SimulatedCrash):
        run_script(script, directory, **changes)


def run_until_signal(script, directory, phase, step, signal_number=signal.SIGTERM, **changes):
    """Raise `signal_number` when `phase` reaches `step`, and check the run's exit status."""
    with call_at_step(phase, step, lambda: signal.raise_signal(signal_number)), pytest.raises(SystemExit) as raised:
        run_script(script, directory, **changes)
    assert raised.value.code == 128 + signal_number


def run_subprocess_until_signal(script, directory, phase, step, signal_number, **changes):
    """Run `cli` in a subprocess that receives `signal_number` when `phase` reaches `step`."""
    program = f"""
import os, {script}, tiny_runs
with tiny_runs.call_at_step({phase!r}, {step}, lambda: os.kill(os.getpid(), {int(signal_number)})):
    {script}.cli()
"""
    python_path = f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support'}"
    return run_command(
        [sys.executable, "-c", program, *build_cli_arguments(script, **changes)], directory, PYTHONPATH=python_path
    )
