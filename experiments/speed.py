"""Benchmarks the scripts through their command lines, against this machine's peak matrix-multiply throughput.

python -m experiments.speed --scripts iql_refit --tasks halfcheetah-medium-v2 --seeds 1
"""

import itertools
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import gymnasium
import h5py
import numpy as np
import pandas as pd
import tyro

import d4rl_lite
from experiments import operations, scripts
from experiments.errors import UsageError, require
from experiments.runs import Run, read_run
from experiments.scripts import Flags, Script

Result = dict[str, Any]

EPISODE_STEPS = 100  # Evaluation is timed on short episodes, and extrapolated to the task's time limit.
MIN_STEPS = 20  # The logged rate excludes a phase's first step, which compiles.
NEVER = 10**8  # An interval that no phase reaches.
POLL_SECONDS = 0.02
# Rough seconds spent outside matrix products. They only size the step budgets, which they dominate on a GPU.
UPDATE_OVERHEAD, STEP_OVERHEAD = 1e-4, 3e-4
D4RL_STEP_SECONDS, OGBENCH_STEP_SECONDS = 2e-4, 2e-3


@dataclass(frozen=True)
class Options:
    """Benchmark every logged phase of the scripts. Run it on an idle machine."""

    scripts: tuple[str, ...] = scripts.PROJECT
    """the scripts to benchmark"""
    tasks: tuple[str, ...] = ("halfcheetah-medium-v2", "antmaze-medium-play-v2", "cube-single-play")
    """D4RL or OGBench names; nothing is downloaded"""
    seeds: tuple[int, ...] = (1, 5)
    """the numbers of seeds to train together"""
    rows: int = 1_000_000
    """transitions in the file that a D4RL task reads"""
    batch_size: int = 256
    """transitions per update"""
    hidden_size: int = 256
    """units in each hidden layer"""
    set: tuple[str, ...] = ()
    """FLAG=VALUE pairs for the scripts, such as updates-per-step=4 critic-layer-norm=true"""
    seconds: float = 2.0
    """the approximate duration of each phase"""
    rounds: int = 1
    """the number of passes over all cases; each figure is the median of its rounds"""
    out: Path | None = None
    """also write the unrounded figures to this CSV file"""


class Case(NamedTuple):
    """One combination of script, task and seed count."""

    script: Script
    task: str
    seed_count: int
    settings: Flags  # The sizes, and --set.

    def get_flags(self) -> Flags:
        return self.script.get_defaults({"env": self.task} | self.settings) | self.settings


def time_matmul(size: int = 2048) -> float:
    """Return the best operations per second of several float32 products on all cores, by JAX or by NumPy."""
    import jax

    host_array = np.random.default_rng(0).random((size, size), np.float32)
    device_array = jax.numpy.asarray(host_array)
    square = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    products = (lambda: square(device_array).block_until_ready(), lambda: host_array @ host_array)
    return 2 * size**3 / min(min(timeit.repeat(product, number=1, repeat=8)) for product in products)


def measure_peak_flops() -> float:
    """Run `time_matmul` in a subprocess, so that this process holds no GPU memory while the scripts run."""
    code = "from experiments.speed import time_matmul; print(time_matmul())"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=scripts.ROOT))


def write_dataset(task: str, transition_count: int, path: Path) -> None:
    """Write a file in D4RL's format: a thousand transitions with uniform actions, repeated."""
    transitions = []
    with gymnasium.make(task, max_episode_steps=EPISODE_STEPS) as env:
        env.action_space.seed(0)
        observation, _ = env.reset(seed=0)
        for step in range(1, 1001):
            action = env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            transitions.append((observation, action, reward, next_observation, terminated, truncated or step == 1000))
            observation = env.reset()[0] if terminated or truncated else next_observation
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    with h5py.File(path, "w") as file:
        for key, column in zip(keys, zip(*transitions)):
            file[key] = np.array(column, np.float32)[np.arange(transition_count) % len(transitions)]


def compute_budgets(case: Case, seconds: float, peak_flops: float) -> Flags:
    """Return step counts that take about `seconds` in each phase, assuming HalfCheetah's dimensions."""
    flags = case.get_flags() | {"script": case.script.name}
    step_seconds = {
        phase: case.seed_count * count / (0.6 * peak_flops) + UPDATE_OVERHEAD
        for phase, count in operations.count_operations(flags, 17, 6).items()
    }
    env_seconds = D4RL_STEP_SECONDS if case.task in d4rl_lite.TASKS else OGBENCH_STEP_SECONDS
    step_seconds["online"] += STEP_OVERHEAD + case.seed_count * env_seconds
    step_seconds["pretrain"] = 3 * step_seconds["offline"]
    budgets = {f"{phase}_steps": max(MIN_STEPS, round(seconds / each)) for phase, each in step_seconds.items()}

    timed_steps = budgets["online_steps"]
    budgets["collect_steps"] = 0
    if "pretrain_steps" in flags:  # OPT pre-trains on collected transitions.
        budgets |= {"collect_steps": MIN_STEPS, "online_steps": MIN_STEPS + timed_steps}
    if "reset_every" in flags:  # Time CPR after its first revival, when it has an archived actor.
        budgets |= {"collect_steps": timed_steps, "reset_every": timed_steps, "online_steps": 2 * timed_steps}
        budgets |= {"warmup_steps": 0, "revival_passes": 1}
    used_names = case.script.get_used_flags({"env": case.task} | case.settings)
    return {name: count for name, count in budgets.items() if name in used_names}


def build_flags(case: Case, seconds: float, peak_flops: float, data_directory: Path) -> Flags:
    """Return all flags of the case's command except --run-dir."""
    flags = compute_budgets(case, seconds, peak_flops) | {"env": case.task, "seed": tuple(range(case.seed_count))}
    flags |= dict.fromkeys(scripts.INTERVAL_FLAGS, NEVER) | {"max_episode_steps": EPISODE_STEPS}
    if case.task in d4rl_lite.TASKS:
        flags |= {"dataset": data_directory / f"{case.task}.hdf5", "final_episodes": 10}
    else:  # OGBench's manipulation tasks are slow, and have only two evaluation environments.
        flags |= {"dataset": "random", "dataset_size": 200, "final_episodes": 10 if "maze" in case.task else 2}
    if case.seed_count > 1:  # Evaluation is measured only for one seed.
        flags["final_episodes"] = 0
    for name in case.settings:
        message = f"--set cannot change {scripts.to_kebab_case(name)}, which the benchmark sets."
        require(name not in (*flags, "run_dir"), message)
    return flags | case.settings


def start_script(script: Script, flags: Flags, cache_directory: Path, log: IO[bytes]) -> subprocess.Popen:
    arguments = [argument for name, value in flags.items() for argument in script.to_cli_arguments(name, value)]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",  # As the scripts set it for their own cache.
        "D4RL_DATASET_DIR": str(cache_directory / "data"),
    }
    return subprocess.Popen([sys.executable, script.path, *arguments], stdout=log, stderr=log, env=environment)


def make_script_error(script: Script, exit_status: int, log: IO[bytes]) -> UsageError:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return UsageError(f"{script.path.name} failed with status {exit_status}: {lines[-1] if lines else 'no output'}")


def measure_start_up(script: Script, flags: Flags, cache_directory: Path) -> float:
    """Return the seconds from starting the command until it has logged its first update."""
    with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryFile() as log:
        metrics_path = Path(run_directory, "seed-0", "metrics.jsonl")
        start_time = time.perf_counter()
        with start_script(script, flags | {"log_every": 1, "run_dir": run_directory}, cache_directory, log) as process:
            try:
                while not (metrics_path.exists() and metrics_path.stat().st_size):
                    if process.poll() is not None:
                        raise make_script_error(script, process.returncode, log)
                    time.sleep(POLL_SECONDS)
                return time.perf_counter() - start_time
            finally:
                process.kill()


def run_to_completion(script: Script, flags: Flags, cache_directory: Path) -> tuple[Run, int, int]:
    """Return the run of seed 0, its observation size, and the command's peak resident bytes."""
    with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryFile() as log:
        with start_script(script, flags | {"run_dir": run_directory}, cache_directory, log) as process:
            _, wait_status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode != 0:
            raise make_script_error(script, process.returncode, log)
        run = read_run(Path(run_directory, "seed-0"))
        with np.load(run.directory / "checkpoint.npz") as checkpoint:
            observation_size = len(checkpoint["observation_mean"])
    return run, observation_size, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def get_step_rates(run: Run) -> dict[str, float]:
    """Return each logged phase's steps per second and seed, from its last record."""
    key = "time/updates_per_second"
    rates = {phase: record[key] for phase, record in run.last_records.items() if key in record}
    if "online" in rates:
        rates["online"] /= run.config["updates_per_step"]
    return rates


def estimate_default_run(case: Case, rates: dict[str, float], evaluation_step_seconds: float) -> tuple[float, float]:
    """Return the seconds that one seed at the default budgets spends training and, at most, evaluating."""
    flags = case.get_flags()
    budgets = {phase: flags[f"{phase}_steps"] for phase in rates if flags[f"{phase}_steps"]}
    intervals = {"offline": flags["offline_eval_every"], "online": flags["eval_every"]}
    # A phase's last step has the final evaluation in place of a periodic one.
    periodic_count = sum((budgets[phase] - 1) // every for phase, every in intervals.items() if phase in budgets)
    episode_count = len(budgets) * flags["final_episodes"] + periodic_count * flags["eval_episodes"]
    training_seconds = sum(steps / rates[phase] for phase, steps in budgets.items())
    return training_seconds, episode_count * d4rl_lite.get_time_limit(case.task) * evaluation_step_seconds


def measure_case(case: Case, flags: Flags, shared_cache: Path) -> Result:
    """Start the command with empty caches, start it again, and then run it to completion with `shared_cache`."""
    with tempfile.TemporaryDirectory() as new_cache:
        result = {"start_up": measure_start_up(case.script, flags, Path(new_cache))}
        result["repeated_start_up"] = measure_start_up(case.script, flags, Path(new_cache))
        shutil.copytree(new_cache, shared_cache, dirs_exist_ok=True)
    run, observation_size, result["peak_bytes"] = run_to_completion(case.script, flags, shared_cache)
    rates = get_step_rates(run)
    counts = operations.count_operations(run.config, observation_size, run.config["action_size"])
    result |= {f"{phase}_rate": case.seed_count * rate for phase, rate in rates.items()}
    result |= {f"{phase}_operations": counts[phase] for phase in rates if phase in counts}
    # CPR does not log its revivals, so the duration of its whole run is unknown.
    if case.seed_count == 1 and "reset_every" not in flags:
        record = run.last_records["online"]
        step_seconds = record["time/evaluation"] / (record["eval/episodes"] * record["eval/length"])
        training_seconds, evaluation_seconds = estimate_default_run(case, rates, step_seconds)
        result["default_run_seconds"] = training_seconds + evaluation_seconds
        result["evaluation_part"] = evaluation_seconds / result["default_run_seconds"]
    return result


def summarize_rounds(case: Case, rounds: list[Result], peak_flops: float) -> Result:
    medians = {name: statistics.median(result[name] for result in rounds) for name in rounds[0]}
    labels = {"script": case.script.name, "task": case.task, "seeds": case.seed_count}
    return labels | case.settings | medians | {"rounds": len(rounds), "limit": peak_flops}


def measure_cases(cases: list[Case], options: Options, directory: Path) -> Iterator[list[Result]]:
    """Yield the results so far after each measurement. Rounds alternate between the cases."""
    peak_flops = measure_peak_flops()
    flags_by_case = [build_flags(case, options.seconds, peak_flops, directory) for case in cases]
    for task in d4rl_lite.TASKS.keys() & options.tasks:
        write_dataset(task, options.rows, directory / f"{task}.hdf5")
    rounds_by_case: list[list[Result]] = [[] for _ in cases]
    for round_number in range(1, options.rounds + 1):
        for case, flags, rounds in zip(cases, flags_by_case, rounds_by_case):
            print(f"Round {round_number}: {case.script.name}, {case.task}, {case.seed_count} seed(s)", file=sys.stderr)
            rounds.append(measure_case(case, flags, directory / "cache"))
            # On a shared machine, one slow measurement of the peak would overstate every utilisation.
            if case.seed_count == options.seeds[-1]:
                peak_flops = max(peak_flops, measure_peak_flops())
            yield [summarize_rounds(each, done, peak_flops) for each, done in zip(cases, rounds_by_case) if done]


def format_rate(result: Result, *phases: str) -> str:
    """Format the rate of the first of `phases` that was measured, followed by its utilisation if that is known."""
    for phase in phases:
        if rate := result.get(f"{phase}_rate"):
            utilization = rate * result.get(f"{phase}_operations", 0) / result["limit"]
            text = f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}"
            return f"{text} ({utilization:.2f})" if utilization else text
    return ""


def format_results(results: list[Result]) -> str:
    """Format `results` as a Markdown table."""
    header = ["Script", "Task", "Seeds", "Offline", "Distil or pre-train", "Online"]
    header += ["Start-up, s", "Repeated, s", "Evaluation", "Peak, GB"]
    rows = [header, ["---"] * 2 + ["---:"] * (len(header) - 2)]
    for result in results:
        row = [result["script"], result["task"], str(result["seeds"]), format_rate(result, "offline")]
        row += [format_rate(result, "distill", "pretrain"), format_rate(result, "online")]
        row += [f"{result['start_up']:.1f}", f"{result['repeated_start_up']:.1f}"]
        row.append(f"{result['evaluation_part']:.1%}" if "evaluation_part" in result else "")
        rows.append([*row, f"{result['peak_bytes'] / 1e9:.2f}"])
    caption = (
        "Updates per second, and online steps per second, summed over the seeds. "
        f"In brackets, the fraction of the peak of {results[0]['limit'] / 1e9:.0f} GFLOP/s."
    )
    return f"{caption}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def check_options(options: Options) -> None:
    for script in options.scripts:
        require(script in scripts.PROJECT, f"--scripts takes {', '.join(scripts.PROJECT)}, not {script}.")
    for task in options.tasks:
        require(d4rl_lite.get_time_limit(task), f"--tasks takes D4RL's and OGBench's names, not {task}.")
    require(options.scripts and options.tasks and options.seeds, "--scripts, --tasks and --seeds cannot be empty.")
    sizes = (*options.seeds, options.rows, options.batch_size, options.hidden_size, options.seconds, options.rounds)
    are_positive = all(0 < size < math.inf for size in sizes)
    require(are_positive, "--seeds, --rows, --seconds, --rounds and the sizes must be positive.")
    require(options.rows <= 10**8, "--rows is limited to 100,000,000.")
    require(options.out is None or options.out.parent.is_dir(), f"--out: there is no directory for {options.out}.")


def parse_settings(script: Script, options: Options) -> Flags:
    settings = {"batch_size": options.batch_size, "hidden_size": options.hidden_size}
    for pair in options.set:
        flag, separator, value = pair.partition("=")
        require(separator, f"--set takes FLAG=VALUE, not {pair}.")
        name = flag.replace("-", "_")
        settings[name] = script.parse_value(name, value)
    script.check_flags(settings)
    return settings


def main(options: Options) -> str:
    """Run the benchmark, and return its table."""
    check_options(options)
    cases = []
    for task, name, seed_count in itertools.product(options.tasks, options.scripts, options.seeds):
        script = scripts.load_script(name)
        cases.append(Case(script, task, seed_count, parse_settings(script, options)))
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as directory:
        for results in measure_cases(cases, options, Path(directory)):
            if options.out:
                pd.DataFrame(results).to_csv(options.out, index=False)
    return format_results(results)


if __name__ == "__main__":
    try:
        print(main(tyro.cli(Options)))
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
