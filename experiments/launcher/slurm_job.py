"""The program that a Slurm job runs: `python slurm_job.py SPEC`, where SPEC is a JobSpec as JSON.

It imports only the standard library, since it runs by path from the study's directory.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

TIME_LIMIT_SIGNAL = "USR2"  # Slurm sends it shortly before the time limit. A name, because Windows lacks the signal.
MAX_RESTARTS = 100
GRACE_SECONDS = 600


class JobSpec(NamedTuple):
    command: list[str]
    """Ends with `--seed`, so that the seeds can be appended."""
    seeds: list[int]
    directory: str
    parent_directory: str | None
    is_arm: bool


def read_seed_config(directory: str, seed: int) -> dict[str, Any]:
    """Return the seed's config.json, or {} if it is missing or unreadable."""
    try:
        return json.loads(Path(directory, f"seed-{seed}", "config.json").read_bytes())
    except OSError, ValueError:
        return {}


def has_usable_parent(spec: JobSpec, seed: int) -> bool:
    """Whether the seed can start. It cannot if it diverged in the parent job, or in an earlier job of that chain."""
    if spec.parent_directory is None:
        return True
    parent_config = read_seed_config(spec.parent_directory, seed)
    return bool(parent_config) and not parent_config.get("error")


def has_ended(spec: JobSpec, seed: int) -> bool:
    """Whether the seed has diverged or finished."""
    config = read_seed_config(spec.directory, seed)
    if config.get("error"):
        return True
    try:
        lines = Path(spec.directory, f"seed-{seed}", "metrics.jsonl").read_bytes().splitlines()
        last_record = json.loads(lines[-1])
    except OSError, ValueError, IndexError:
        return False
    return (last_record["phase"], last_record["step"]) == ("online", config.get("online_steps"))


def run_command(command: list[str]) -> int:
    """Return the command's exit status. If the time limit comes first, the command saves and the job is requeued."""
    time_limit_signal = signal.Signals[f"SIG{TIME_LIMIT_SIGNAL}"]
    # Slurm signals every process of the job, which would kill the script before it saves. The script inherits SIG_IGN.
    signal.signal(time_limit_signal, signal.SIG_IGN)
    process = subprocess.Popen(command)
    received_signals: set[int] = set()

    def stop_process(number: int, frame: object) -> None:
        received_signals.add(number)
        process.terminate()

    signal.signal(time_limit_signal, stop_process)
    signal.signal(signal.SIGTERM, stop_process)
    if process.wait() == 0:
        return 0
    if time_limit_signal in received_signals and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < MAX_RESTARTS:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
    elif signal.SIGTERM in received_signals:
        # Let Slurm end the job: one that exits during a preemption's grace time counts as failed.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(GRACE_SECONDS)
    return process.returncode


def run_job(spec: JobSpec) -> int:
    """Run the seeds that have a usable parent, and return the job's exit status."""
    seeds = [seed for seed in spec.seeds if has_usable_parent(spec, seed)]
    for seed in sorted(set(spec.seeds) - set(seeds)):
        print(f"Skipping seed {seed}, which did not finish in {spec.parent_directory}.", flush=True)
    exit_status = run_command([*spec.command, *map(str, seeds)]) if seeds else 1
    # Slurm cancels the dependents of a failed job, so a diverged seed must not fail an offline job.
    if exit_status == 1 and not spec.is_arm:
        has_diverged_seed = any(read_seed_config(spec.directory, seed).get("error") for seed in seeds)
        if has_diverged_seed and all(has_ended(spec, seed) for seed in seeds):
            return 0
    return exit_status


if __name__ == "__main__":
    sys.exit(run_job(JobSpec(**json.loads(sys.argv[1]))))
