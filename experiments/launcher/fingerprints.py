"""Checks that the runs of earlier launches were produced by the current code and data.

The launcher rehashes the scripts and the task libraries. Anything of the user's own is checked by the script, because
only the script imports the user's modules and creates the environment.
"""

import hashlib
import importlib.machinery
import importlib.util
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from experiments.errors import require
from experiments.launcher.jobs import Job
from experiments.runs import Run

# The packages that define the built-in tasks.
TASK_LIBRARIES = ("d4rl_lite", "gymnasium", "ogbench")
# Two finished runs of one script on one task need only one verification if these keys of config.json are equal.
FINGERPRINT_KEYS = ("env_kwargs", "files_sha256", "behavior_sha256", "task_sha256", "data_fingerprint")


def hash_file(path: Path) -> str:
    status = path.stat()
    return hash_file_version(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def hash_file_version(path: Path, version: tuple[int, ...]) -> str:
    """Return the file's SHA-256. `version` keys the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_task_library_module(name: str) -> bool:
    parts = name.split(".")
    return parts[0] in TASK_LIBRARIES and all(part.isidentifier() for part in parts)


def find_module_source(name: str, script_directory: Path) -> Path | None:
    """Return the file that a script in `script_directory` would import as `name`, without importing anything."""
    package, *submodules = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(package, [str(script_directory)])
    if spec is None or spec.origin is None:
        spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    base = Path(spec.origin).parent.joinpath(*submodules)
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def get_file_hashes(run: Run) -> dict[str, str]:
    hashes = run.config.get("files_sha256")
    return hashes if isinstance(hashes, dict) else {}


def find_changed_source(run: Run, job: Job) -> Path | None:
    """Return a script or task library file that has changed since `run`, unless --resume-changed-code was given."""
    if job.flags.get("resume_changed_code"):
        return None
    if run.config.get("script_sha256") != job.script.sha256:
        return job.script.path
    if job.parent and job.parent.script.name != job.script.name:
        # The parent's own directory may have been deleted since, so compare the hash that the branch recorded.
        parent_config = run.config.get("parent")
        if isinstance(parent_config, dict) and parent_config.get("script_sha256") != job.parent.script.sha256:
            return job.parent.script.path
    for name, recorded_hash in get_file_hashes(run).items():
        path = find_module_source(name, job.script.path.parent) if is_task_library_module(name) else None
        if path and hash_file(path) != recorded_hash:
            return path
    return None


def check_sources(jobs: list[Job]) -> None:
    """Raise UsageError if any existing run of `jobs` was written by another version of a script or task library."""
    for job in jobs:
        for run in job.read_runs():
            path = find_changed_source(run, job)
            require(
                path is None,
                f"{path} has changed since it wrote {run.directory}. To start again, give a new --runs-dir or delete "
                "the directories that it wrote. To keep those runs, give --resume-changed-code.",
            )


def depends_on_user_inputs(run: Run, job: Job) -> bool:
    """Whether `run` depends on code or data that neither its directory's name nor `check_sources` covers."""
    dataset = job.requested_flags.get("dataset") or ""
    is_dataset_unhashed = dataset not in ("", "random") and job.context.dataset_id == dataset
    has_user_files = not all(is_task_library_module(name) for name in get_file_hashes(run))
    # Format 2 has `task_sha256` in place of `is_builtin`, and a script written from scratch may have neither.
    is_user_task = run.config.get("is_builtin") is False or bool(run.config.get("task_sha256")) or ":" in job.task
    return is_dataset_unhashed or has_user_files or is_user_task


def make_verification_jobs(jobs: list[Job]) -> list[Job]:
    """Return commands of finished runs. They train nothing, and fail if the script finds a fingerprint mismatch."""
    verification_jobs: dict[str, Job] = {}
    for job in jobs:
        for run in job.read_finished_runs():
            if not depends_on_user_inputs(run, job):
                continue
            fingerprints = [run.config.get(key) for key in FINGERPRINT_KEYS]
            key = json.dumps([job.script.name, job.task, job.context.dataset_id, fingerprints], sort_keys=True)
            untracked_job = job.replace_flags(track=False)
            verification_jobs.setdefault(key, replace(untracked_job, seeds=(run.seed,), parent=None, copy_sources={}))
    return list(verification_jobs.values())
