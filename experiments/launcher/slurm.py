"""Submits jobs to Slurm through submitit."""

import hashlib
import json
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from experiments.errors import UsageError, require
from experiments.launcher import slurm_job
from experiments.launcher.jobs import Job, sanitize_file_name

POLL_SECONDS = 20
SIGNAL_LEAD_SECONDS = 90
# On Slurm 22.05, srun does not inherit --cpus-per-task from sbatch, and would bind the script to one core.
EXPORT_CORE_COUNT = 'if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"; fi'
RESERVED_OPTIONS = ("job-name", "dependency", "signal", "array")

SbatchOptions = dict[str, str | bool]


def parse_sbatch_options(pairs: tuple[str, ...]) -> SbatchOptions:
    options: SbatchOptions = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        require(pair.isprintable() and name.replace("-", "").isalpha(), f"--sbatch takes OPTION=VALUE, not {pair!r}.")
        require(name != "time", "Give the time limit as --minutes.")
        require(name not in RESERVED_OPTIONS, f"--sbatch cannot set {name}, which the launcher sets.")
        options[name] = value if separator else True
    return options


def read_queue() -> dict[str, str]:
    """Return the ids of this user's pending and running Slurm jobs, by name."""
    result = subprocess.run(["squeue", "--me", "--noheader", "--format=%i %j"], capture_output=True, text=True)
    require(result.returncode == 0, f"squeue failed: {result.stderr.strip()}")
    return {name: job_id for job_id, _, name in (line.partition(" ") for line in result.stdout.splitlines())}


def get_queue_key(job: Job, seed: int) -> str:
    return f"{hashlib.sha256(str(job.directory).encode()).hexdigest()[:10]}:{seed}"


def read_queued_seeds() -> dict[str, str]:
    """Return the id of the Slurm job for each queue key. A job's name is SCRIPT@DIGEST:SEED,SEED."""
    job_ids: dict[str, str] = {}
    for name, job_id in read_queue().items():
        digest, _, seeds = name.rpartition("@")[2].partition(":")
        job_ids |= {f"{digest}:{seed}": job_id for seed in seeds.split(",")}
    return job_ids


def submit_job(job: Job, parent_ids: set[str], log_directory: Path, minutes: int, options: SbatchOptions) -> str:
    """Submit one job, and return its Slurm id."""
    spec = slurm_job.JobSpec(
        command=job.command[: -len(job.seeds)],
        seeds=list(job.seeds),
        directory=str(job.directory),
        parent_directory=str(job.parent.directory) if job.parent else None,
        is_arm=job.is_arm,
    )
    # `python` is submitit's option for a wrapper around the interpreter. This wrapper runs the command in `spec` and
    # ignores the arguments that submitit appends, so no job loads a pickle from a shared directory.
    wrapper = shlex.join([sys.executable, "-P", slurm_job.__file__, json.dumps(spec._asdict())])
    executor = submitit.SlurmExecutor(log_directory, python=wrapper)
    first_key, other_seeds = get_queue_key(job, job.seeds[0]), map(str, job.seeds[1:])
    signal_option = f"{slurm_job.TIME_LIMIT_SIGNAL}@{SIGNAL_LEAD_SECONDS}"
    executor.update_parameters(
        job_name=",".join([f"{sanitize_file_name(job.script.name)}@{first_key}", *other_seeds]),
        time=minutes,
        dependency=":".join(["afterok", *sorted(parent_ids)]) if parent_ids else None,
        stderr_to_stdout=True,
        wckey=None,  # The default is "submitit", which a cluster that validates keys rejects.
        setup=[EXPORT_CORE_COUNT, f"cd {shlex.quote(str(job.context.working_directory))} || exit"],
        additional_parameters={"requeue": True, "kill-on-invalid-dep": "yes", "signal": signal_option} | options,
    )
    try:
        submitted_job = executor.submit(print)  # `submit` requires a callable, which the wrapper never loads.
    except FailedJobError as error:
        raise UsageError(f"Slurm rejected {job}: {error}") from error
    submitted_job.paths.submitted_pickle.unlink()
    return submitted_job.job_id


def submit_jobs(jobs: list[Job], log_directory: Path, minutes: int, options: SbatchOptions) -> set[str]:
    """Submit the seeds that are not queued already. Return the ids of the Slurm jobs for all seeds of `jobs`."""
    is_valid_path = "%" not in str(log_directory) and str(log_directory).isprintable()
    require(is_valid_path, f"Slurm cannot write logs under {str(log_directory)!r}.")
    job_ids = read_queued_seeds()

    def get_job_ids(job: Job, seeds: tuple[int, ...]) -> set[str]:
        keys = [get_queue_key(job, seed) for seed in seeds]
        return {job_ids[key] for key in keys if key in job_ids}

    log_directory.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        if queued_ids := get_job_ids(job, job.seeds):
            print(f"{job} is already in the queue, as {', '.join(sorted(queued_ids))}")
        new_job = replace(job, seeds=tuple(seed for seed in job.seeds if get_queue_key(job, seed) not in job_ids))
        if not new_job.seeds:
            continue
        parent_ids = get_job_ids(job.parent, new_job.seeds) if job.parent else set()
        job_id = submit_job(new_job, parent_ids, log_directory, minutes, options)
        print(f"Submitted {new_job} as {job_id}", flush=True)
        job_ids |= {get_queue_key(job, seed): job_id for seed in new_job.seeds}
    return {job_id for job in jobs for job_id in get_job_ids(job, job.seeds)}


def wait_for_jobs(job_ids: set[str]) -> None:
    while job_ids & set(read_queue().values()):
        time.sleep(POLL_SECONDS)
