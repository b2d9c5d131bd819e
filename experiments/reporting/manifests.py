"""Read the manifests that the launcher writes to `studies/`, and label a study file's runs with its own names."""

import dataclasses
import json
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from experiments.errors import UsageError, require
from experiments.reporting.comparisons import Cell, Comparison
from experiments.reporting.entries import Entry, disambiguate_task_labels, find_differences, group_by
from experiments.reporting.labels import format_flags, join_labels, shorten_task_name
from experiments.runs import read_text
from experiments.scripts import Flags


class PlannedCell(NamedTuple):
    """What was launched for one arm on one task."""

    directory: Path
    parent_directory: Path | None
    seeds: set[int]
    online_steps: int
    reference_returns: tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class Manifest:
    """One launch of a study."""

    name: str
    title: str
    file: str
    """The study file's path relative to the report's root directory. Empty if it was not recorded."""
    is_builtin: bool
    setting: str
    """What the command line changed."""
    tasks: list[str]
    arms: list[str]
    cells: dict[Cell, PlannedCell]


def parse_cell(cell: dict[str, Any], runs_directory: Path) -> PlannedCell:
    reference_returns = None
    if "reference_returns" in cell:
        random_return, expert_return = map(float, cell["reference_returns"])
        is_valid = -math.inf < random_return < expert_return < math.inf
        require(is_valid, f"reference_returns is {cell['reference_returns']}, not finite with random < expert")
        reference_returns = random_return, expert_return
    return PlannedCell(
        directory=runs_directory / cell["folder"],
        parent_directory=runs_directory / cell["parent_folder"] if cell.get("parent_folder") else None,
        seeds={int(seed) for seed in cell["seeds"]},
        online_steps=cell["online_steps"],
        reference_returns=reference_returns,
    )


def read_manifest(path: Path, root: Path) -> Manifest:
    runs_directory = path.parent.parent
    try:
        content = json.loads(read_text(path))
        require(content["format"] == 1, "it is not of format 1")
        return Manifest(
            name=str(content["name"]),
            title=str(content["title"]),
            file=os.path.relpath(runs_directory / content["file"], root) if content.get("file") else "",
            is_builtin=bool(content["built_in"]),
            setting=str(content["setting"]),
            tasks=[shorten_task_name(str(task)) for task in content["tasks"]],
            arms=[str(arm) for arm in content["arms"]],
            cells={
                (shorten_task_name(str(cell["task"])), str(cell["arm"])): parse_cell(cell, runs_directory)
                for cell in content["cells"]
            },
        )
    except KeyError as error:
        raise UsageError(f"Cannot read {path}: it has no {error}") from error
    except (OSError, ValueError, TypeError, UsageError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def find_manifests(root: Path) -> tuple[list[Manifest], list[str]]:
    """Return every readable manifest at any depth under `root`, and an error message for each unreadable one."""
    manifests, errors = [], []
    for path in sorted(root.rglob("studies/*.json")):
        try:
            manifests.append(read_manifest(path, root))
        except UsageError as error:
            errors.append(str(error))
    return manifests, errors


def expand_variants(names: list[str], variants: dict[str, set[str]]) -> list[str]:
    """Deduplicate `names`, replacing each one that has variants by those."""
    return [variant for name in dict.fromkeys(names) for variant in sorted(variants.get(name) or [name])]


def find_common_changes(entries: list[Entry]) -> Flags:
    changes = entries[0].changes if entries else {}
    return {
        name: value for name, value in changes.items() if all(entry.changes.get(name) == value for entry in entries)
    }


def describe_setting(entries: list[Entry], common_changes: Flags) -> str:
    data = join_labels(*(entry.data for entry in entries), separator=" or ")
    sizes = ""
    if any(entry.setting_changes for entry in entries):
        labels = [format_flags(entry.setting_changes) or "the defaults" for entry in entries]
        sizes = join_labels(*labels, separator=" or ")
    budgets = join_labels(*(entry.budgets for entry in entries), separator=" or ")
    return join_labels(data, sizes, budgets, format_flags(common_changes)) or "not started"


def compare_study(manifests: list[Manifest], variant: str, entries: list[Entry], pool_versions: bool) -> Comparison:
    """`manifests` are of one study and setting. There are several if it was launched into several directories."""
    entries_by_directory = defaultdict(list)
    for entry in entries:
        entries_by_directory[entry.run.seed_directory.parent].append(entry)
    members: dict[Cell, list[Entry]] = defaultdict(list)
    planned_seeds: dict[Cell, set[int]] = defaultdict(set)
    job_directories: dict[Cell, set[Path]] = defaultdict(set)
    reference_returns = {}
    for manifest in manifests:
        for (task, arm), planned in manifest.cells.items():
            # The directory can also hold other budgets: a run that is yet to be extended, or was extended manually.
            members[task, arm] += [
                dataclasses.replace(entry, task=task)
                for entry in entries_by_directory[planned.directory]
                if entry.flags["online_steps"] == planned.online_steps
            ]
            planned_seeds[task, arm] |= planned.seeds
            job_directories[task, arm].add(planned.directory)
            if planned.reference_returns:
                reference_returns[task] = planned.reference_returns
    study_entries = [entry for cell_entries in members.values() for entry in cell_entries]
    disambiguate_task_labels(study_entries, pool_versions)

    cells, task_variants, arm_variants = defaultdict(list), defaultdict(set), defaultdict(set)
    for (task, arm), cell_entries in members.items():
        if not cell_entries:
            task_variants[task].add(task)
            arm_variants[arm].add(arm)
        for group in group_by(cell_entries, lambda entry: entry.task):
            for entry, differences in zip(group, find_differences(group, pool_versions)):
                name = join_labels(arm, format_flags(differences), separator=", ")
                cells[entry.task, name].append(entry.run)
                task_variants[task].add(entry.task)
                arm_variants[arm].add(name)

    # Until every arm has started, a change that the runs have in common may be specific to one arm.
    common_changes = find_common_changes(study_entries) if all(members.values()) else {}
    has_paper_setting = bool(study_entries) and all(entry.has_paper_setting for entry in study_entries)
    return Comparison(
        name=manifests[0].name,
        title=join_labels(join_labels(manifests[0].name, manifests[0].title, separator=": "), variant),
        setting=describe_setting(study_entries, common_changes),
        has_paper_setting=has_paper_setting and not common_changes,
        tasks=expand_variants([task for manifest in manifests for task in manifest.tasks], task_variants),
        arms=expand_variants([arm for manifest in manifests for arm in manifest.arms], arm_variants),
        cells=cells,
        variant=variant,
        planned_seeds={cell: seeds for cell, seeds in planned_seeds.items() if cell in cells or not members[cell]},
        job_directories=job_directories,
        reference_returns=reference_returns,
        conflicts=sorted({name for entry in study_entries for name in entry.conflicts}),
    )


def compare_by_manifest(entries: list[Entry], manifests: list[Manifest], pool_versions: bool) -> list[Comparison]:
    """Return one comparison per study file and setting. Built-in studies are identified by their flags instead."""
    comparisons = []
    custom_manifests = [manifest for manifest in manifests if not manifest.is_builtin]
    for same_name in group_by(custom_manifests, lambda manifest: manifest.name):
        has_several_files = len({manifest.file for manifest in same_name} - {""}) > 1
        for group in group_by(same_name, lambda manifest: (manifest.file, manifest.setting)):
            # A manifest of release 0.2.0 records no file, so it is ambiguous only beside one of the same setting.
            same_setting_count = sum(manifest.setting == group[0].setting for manifest in same_name)
            is_ambiguous = has_several_files or same_setting_count > len(group)
            variant = join_labels(group[0].file if is_ambiguous else "", group[0].setting)
            comparisons.append(compare_study(group, variant, entries, pool_versions))
    return comparisons
