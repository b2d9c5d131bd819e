"""Turns cells into jobs: each distinct offline run once, followed by the arms that branch from it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.errors import require
from experiments.launcher import reuse
from experiments.launcher.cells import Cell, Options, make_cells
from experiments.launcher.jobs import LOG_FLAGS, Job, compute_digest
from experiments.studies import Study

OfflineGroupKey = tuple[Path, str, str]


def get_offline_group_key(job: Job) -> OfflineGroupKey:
    """Return a key that is equal for offline jobs that run the same training, up to different steps."""
    free_flags = {"offline_steps", *LOG_FLAGS}
    if job.script.can_branch:
        # A learning-rate schedule that ends with the budget makes offline_steps an offline flag.
        free_flags -= job.script.get_offline_flags(job.requested_flags)
    identity = {name: value for name, value in job.identity.items() if name not in free_flags}
    return job.context.directory, job.script.name, compute_digest(identity)


def plan_batch(arm_jobs: list[Job], seeds: tuple[int, ...]) -> list[Job]:
    """Return the offline jobs that `arm_jobs` need for `seeds`, followed by the arms' own jobs."""
    offline_jobs: dict[tuple[OfflineGroupKey, int], Job] = {}
    jobs = [replace(job, seeds=seeds) for job in arm_jobs]
    for job in jobs:
        if job.parent:
            key = get_offline_group_key(job.parent), job.parent.flags["offline_steps"]
            if key not in offline_jobs:
                offline_jobs[key] = reuse.select_offline_job(replace(job.parent, seeds=seeds))
            job.parent = offline_jobs[key]
    parents = sorted(offline_jobs.values(), key=lambda job: job.flags["offline_steps"])
    longest_jobs: dict[OfflineGroupKey, Job] = {}
    for job in parents:
        # A longer offline run continues the next shorter one.
        job.parent = longest_jobs.get(get_offline_group_key(job))
        longest_jobs[get_offline_group_key(job)] = job
    return parents + jobs


def make_batches(cells: list[Cell], seeds_per_job: int) -> Iterator[tuple[list[Job], tuple[int, ...]]]:
    """Yield a task's arm jobs with seeds that all of them train. No seed of a task is in two batches."""
    jobs_by_task: dict[Path, dict[int, dict[Path, Job]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        for seed in cell.job.seeds:
            jobs_by_task[cell.job.context.directory][seed].setdefault(cell.job.directory, cell.job)
    for jobs_by_seed in jobs_by_task.values():
        for jobs_by_directory, seeds in itertools.groupby(jobs_by_seed, jobs_by_seed.__getitem__):
            for batch in itertools.batched(seeds, seeds_per_job, strict=False):
                yield list(jobs_by_directory.values()), batch


def check_name_collisions(cells: list[Cell]) -> None:
    """Run directories are named after a script and a task, so each of those names must refer to one file."""
    script_paths: dict[str, Path] = {}
    working_directories: dict[str, Path] = {}
    for job in (job for cell in cells for job in (cell.job, cell.job.parent) if job):
        first_path = script_paths.setdefault(job.script.name, job.script.path)
        require(first_path == job.script.path, f"{first_path} and {job.script.path} have the same name. Rename yours.")
        if ":" in (job.requested_flags["env"] or ""):
            directory = job.context.working_directory
            first_directory = working_directories.setdefault(job.task, directory)
            message = f"{job.task} is used in both {first_directory} and {directory}. Launch those studies separately."
            require(first_directory == directory, message)


def plan_cells(cells: list[Cell], seeds_per_job: int) -> list[Job]:
    check_name_collisions(cells)
    return [job for arm_jobs, seeds in make_batches(cells, seeds_per_job) for job in plan_batch(arm_jobs, seeds)]


def plan_studies(studies: list[Study], options: Options) -> list[Job]:
    """Return every job of `studies`, each after its parent."""
    return plan_cells([cell for study in studies for cell in make_cells(study, options)], options.seeds_per_job)
