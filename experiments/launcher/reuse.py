"""Finds the runs of earlier launches that a job can skip, extend or branch from."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from experiments.launcher.fingerprints import find_changed_source
from experiments.launcher.jobs import LOG_FLAGS, Job, TaskContext, read_configs
from experiments.scripts import Flags


@lru_cache(maxsize=256)
def read_flag_combinations(context: TaskContext, names: tuple[str, ...]) -> list[Flags]:
    """Return the distinct values of the integer flags `names` in a task's run directories; None where absent."""
    combinations = {}
    for directory in sorted(context.directory.glob("*/")):
        if config := next(read_configs(directory.glob("seed-*/config.json")), None):
            flags = {name: config[name] if type(config.get(name)) is int else None for name in names}
            combinations[tuple(flags.values())] = flags
    return list(combinations.values())


def find_compatible_jobs(job: Job, free_flags: tuple[str, ...]) -> Iterator[Job]:
    """Yield the jobs that have a run directory and differ from `job` only in `free_flags`."""
    for flags in read_flag_combinations(job.context, free_flags):
        candidate = job.replace_flags(**flags)
        # The digest in the directory's name covers all other flags, the dataset and the offline script.
        if candidate.directory != job.directory and candidate.directory.exists():
            yield candidate


def select_offline_job(job: Job) -> Job:
    """Return the most advanced offline job that differs from `job` at most in its logging and evaluation flags."""
    candidates = [job, *find_compatible_jobs(job, LOG_FLAGS)]
    if len(candidates) == 1:
        return job
    return max(candidates, key=lambda other: (len(other.read_finished_runs()), len(list(other.read_runs()))))


def reuse_compatible_runs(job: Job) -> None:
    """Make `job` extend finished runs with fewer online steps and, if it has no parent, branch from its own arm."""
    new_job = replace(job, seeds=tuple(seed for seed in job.seeds if not job.get_seed_directory(seed).exists()))
    if not new_job.seeds:
        return
    other_budgets = find_compatible_jobs(new_job, ("online_steps",))
    for other in sorted(other_budgets, key=lambda other: other.flags["online_steps"]):
        if other.flags["online_steps"] < job.flags["online_steps"]:
            runs = [run for run in other.read_finished_runs() if not find_changed_source(run, job)]
            job.copy_sources |= {run.seed: run.directory for run in runs}
    if job.parent is None and "from_offline" in job.script.fields:
        for other in find_compatible_jobs(new_job, ("online_steps", *LOG_FLAGS)):
            if not other.find_unfinished_seeds():
                job.parent = other
                return


def drop_finished_seeds(jobs: list[Job]) -> list[Job]:
    """Narrow each job to its unfinished seeds, and return those that have any. An offline job serves only its arms."""
    needed_seeds: dict[Job, set[int]] = defaultdict(set, {job: set(job.seeds) for job in jobs if job.is_arm})
    for job in reversed(jobs):
        needed_seeds[job] &= job.find_unfinished_seeds()
        if job.parent:
            needed_seeds[job.parent] |= needed_seeds[job]
    for job in jobs:
        job.seeds = tuple(seed for seed in job.seeds if seed in needed_seeds[job])
    return [job for job in jobs if job.seeds]


def copy_shorter_runs(job: Job) -> None:
    """Copy each of `job.copy_sources` into the job's directory atomically, leaving the source unchanged."""
    for seed, source in job.copy_sources.items():
        job.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".copy-", dir=job.directory) as temporary_directory:
            copy = Path(temporary_directory) / "run"
            # The pattern matches archived results, but not snapshots/online-STEP.npz.
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns(".lock", "online-*[0-9]"))
            copy.rename(job.get_seed_directory(seed))
