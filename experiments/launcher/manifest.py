"""Writes a study's manifest to RUNS_DIR/studies/, so that the report needs neither the study file nor its scripts."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from experiments.launcher import reuse, sweeps
from experiments.launcher.cells import Cell, Options, is_dataset_missing, make_cells, select_tasks
from experiments.launcher.jobs import compute_digest, sanitize_file_name
from experiments.studies import Study

Manifest = dict[str, Any]


def describe_setting(options: Options) -> str:
    """Describe what the command line changes for all arms alike."""
    parts = [f"data from {os.path.basename(options.dataset)}"] if options.dataset else []
    if options.scale != 1:
        parts.append(f"budgets ×{float(options.scale):g}")
    parts += [sweeps.format_setting(name, values[0]) for name, values in options.settings.items() if len(values) == 1]
    return "; ".join(parts)


def select_whole_study(study: Study, options: Options) -> Options:
    """Remove the options that select a subset of the study, so that launches of its parts share one manifest."""
    is_subset = not options.dataset and all(task.name in study.tasks for task in select_tasks(study, options))
    return replace(options, arms=(), tasks=() if is_subset else options.tasks)


def format_relative_path(path: Path, runs_dir: Path) -> str:
    if path.anchor != runs_dir.anchor:  # Another drive, on Windows.
        return path.as_posix()
    return path.relative_to(runs_dir, walk_up=True).as_posix()


def describe_cell(cell: Cell, runs_dir: Path) -> dict[str, Any]:
    job = cell.job
    parent = reuse.select_offline_job(replace(job.parent, seeds=job.seeds)) if job.parent else None
    entry = {
        "task": cell.task.name,
        "arm": job.arm,
        "folder": format_relative_path(job.directory, runs_dir),
        "parent_folder": format_relative_path(parent.directory, runs_dir) if parent else None,
        "seeds": job.seeds,
        "online_steps": job.flags["online_steps"],
    }
    if cell.task.reference_returns:
        entry["reference_returns"] = cell.task.reference_returns
    return entry


def build_manifest(name: str, study: Study, options: Options) -> Manifest:
    cells = make_cells(study, options)
    arm_order = [arm.name for arm in study.arms]
    cells_by_arm = sorted(cells, key=lambda cell: arm_order.index(cell.arm.name))
    is_built_in = study.file is None
    if is_built_in and any(len(values) > 1 for values in options.settings.values()):
        name, is_built_in = f"{name}-sweep", False  # Its arms are not those of the built-in study.
    return {
        "format": 1,
        "name": name,
        "title": study.title,
        "file": format_relative_path(study.file.resolve(), options.runs_dir) if study.file else None,
        "built_in": is_built_in,
        "setting": describe_setting(options),
        "tasks": list(dict.fromkeys(cell.task.name for cell in cells)),
        "arms": list(dict.fromkeys(cell.job.arm for cell in cells_by_arm)),
        "cells": [describe_cell(cell, options.runs_dir) for cell in cells if not is_dataset_missing(cell.task)],
    }


def can_replace(path: Path, manifest: Manifest, runs_dir: Path) -> bool:
    """Whether the file `path` is missing, unreadable, or an earlier manifest of the same study."""
    try:
        previous = json.loads(path.read_bytes())
        previous_directories = {cell["folder"] for cell in previous["cells"]}
    except OSError, ValueError, KeyError, TypeError:
        return True
    if "file" in previous and previous["file"] == manifest["file"]:
        return True
    if previous.get("file") and (runs_dir / str(previous["file"])).exists():
        return False
    # The study file has moved, or the manifest does not name it.
    directories = {cell["folder"] for cell in manifest["cells"]}
    return previous.get("title") == manifest["title"] and not directories.isdisjoint(previous_directories)


def write_manifest(name: str, study: Study, options: Options) -> None:
    """Write the manifest atomically. It never replaces that of another study file with the same name."""
    options = select_whole_study(study, options)
    manifest = build_manifest(name, study, options)
    variant = {"tasks": options.tasks, "scale": options.scale, "set": options.settings, "dataset": options.dataset}
    directory, prefix = options.runs_dir / "studies", sanitize_file_name(manifest["name"])
    plain_path = directory / f"{prefix}-{compute_digest(variant)}.json"
    qualified_path = directory / f"{prefix}-{compute_digest(variant | {'file': manifest['file']})}.json"
    uses_plain_path = not qualified_path.exists() and can_replace(plain_path, manifest, options.runs_dir)
    path = plain_path if uses_plain_path else qualified_path
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.partial")
    temporary_path.write_text(json.dumps(manifest, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    temporary_path.replace(path)
