"""A comparison is a grid of tasks by arms. This module also builds one for each setting, naming arms by their flags."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from experiments.reporting.entries import DEFAULT_DATA, Entry, group_by
from experiments.reporting.labels import format_count, format_flags, join_labels, shorten_task_name
from experiments.runs import Run
from experiments.scripts import SCHEDULE_FLAGS, Flags
from experiments.studies import ALL_TASKS, ARMS, Arm

Cell = tuple[str, str]  # A task and an arm.
Measure = Literal["score", "online_mean"]
PHASE_LENGTH_FLAGS = (*SCHEDULE_FLAGS, "kappa_steps")
STEP_COUNT_FLAGS = ("offline_steps", "online_steps", *PHASE_LENGTH_FLAGS)


@dataclass(eq=False)
class Comparison:
    """Runs by task and arm. The runs in a cell differ only in their seed."""

    name: str
    """A study's name, or "all"."""
    title: str
    setting: str
    has_paper_setting: bool
    tasks: list[str]
    arms: list[str]
    cells: dict[Cell, list[Run]]
    variant: str
    """Distinguishes comparisons with the same `name`. Unlike `setting`, it does not change as runs are added."""
    builtin_study: str | None = None
    """The built-in study whose layout and figures it has."""
    planned_seeds: dict[Cell, set[int]] = field(default_factory=dict)
    """From the study's manifest."""
    job_directories: dict[Cell, set[Path]] = field(default_factory=dict)
    """From the study's manifest."""
    reference_returns: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The random and expert returns by task, from the study's manifest."""
    diverged_parent_seeds: dict[Cell, set[int]] = field(default_factory=dict)
    """The seeds whose shared offline run diverged, so that the cell has no run of them."""
    conflicts: list[str] = field(default_factory=list)
    """The files and fingerprints whose hashes differ between runs that would otherwise be pooled."""

    def __post_init__(self) -> None:
        self.cells = {cell: deduplicate_seeds(runs) for cell, runs in self.cells.items()}

    @property
    def label(self) -> str:
        if not any(shorten_task_name(run.config["env"]) in ALL_TASKS for run in self.all_runs):
            return self.setting
        return f"{self.setting} ({'as in the paper' if self.has_paper_setting else 'not as in the paper'})"

    @property
    def all_runs(self) -> list[Run]:
        return [run for runs in self.cells.values() for run in runs]

    def get_runs(self, task: str, arm: str) -> list[Run]:
        return self.cells.get((task, arm), [])

    def get_finished_runs(self, task: str, arm: str) -> list[Run]:
        return [run for run in self.get_runs(task, arm) if run.is_finished]

    def get_diverged_seeds(self, task: str, arm: str) -> list[int]:
        runs = self.get_runs(task, arm)
        seeds_without_runs = self.diverged_parent_seeds.get((task, arm), set()) - {run.seed for run in runs}
        return sorted({run.seed for run in runs if run.error} | seeds_without_runs)

    def get_scores(self, task: str, arm: str, measure: Measure = "score") -> list[float]:
        """Return `measure` for each of the cell's runs that has it."""
        return filter_finite(getattr(run, measure) for run in self.get_runs(task, arm))

    def get_paired_differences(self, task: str, arm: str, baseline: str, measure: Measure = "score") -> list[float]:
        """Return `arm` minus `baseline` for each seed at which both start from the same offline result."""
        baseline_runs = {run.offline_id: run for run in self.get_runs(task, baseline) if run.offline_id}
        paired_runs = [run for run in self.get_runs(task, arm) if run.offline_id in baseline_runs]
        return filter_finite(
            getattr(run, measure) - getattr(baseline_runs[str(run.offline_id)], measure) for run in paired_runs
        )


def filter_finite(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def deduplicate_seeds(runs: list[Run]) -> list[Run]:
    """Keep one run per seed: a finished one with the most final episodes, or else the one with the most records."""

    def get_priority(run: Run) -> tuple:
        episode_count = run.get_final_record("online").get("eval/episodes", 0)
        return run.is_finished, episode_count, not run.is_archived, len(run.metrics)

    sorted_runs = sorted(runs, key=lambda run: run.seed)
    return [max(duplicates, key=get_priority) for duplicates in group_by(sorted_runs, lambda run: run.seed)]


def sort_tasks(tasks: Iterable[str]) -> list[str]:
    """Sort the paper's tasks in its order, then the others by name."""
    return sorted(set(tasks), key=lambda task: ([*ALL_TASKS, task].index(task), task))


def find_builtin_arm(entry: Entry) -> Arm:
    """Return the built-in arm that accounts for most of the run's changes, or else an arm named after its script."""
    candidates = []
    for arm in ARMS.values():
        has_flags = arm.script == entry.script and arm.flags.items() <= entry.flags.items()
        # "ρ = 0.1" does not name a run on a task where 0.1 is the default.
        explains_changes = not arm.flags or not arm.flags.keys().isdisjoint(entry.changes)
        # "distill ×2" has a meaning only at its study's scale.
        depends_on_scale = any(arm.flags.get(name) for name in STEP_COUNT_FLAGS)
        if has_flags and explains_changes and not depends_on_scale:
            candidates.append(arm)
    return max(candidates, key=lambda arm: len(arm.flags), default=Arm(entry.script, entry.script))


def get_phase_lengths(entry: Entry) -> Flags:
    """Return the lengths of the method's extra phases. `collect_steps` is one only where it is non-zero by default."""
    lengths = {name: entry.flags[name] for name in PHASE_LENGTH_FLAGS if entry.flags.get(name)}
    if "pretrain_steps" not in entry.flags and "num_target_critics" not in entry.flags:  # Neither OPT nor WSRL.
        lengths.pop("collect_steps", None)
    return {name: steps for name, steps in lengths.items() if isinstance(steps, int)}


def find_shared_phase_lengths(entries: list[Entry]) -> dict[str, str]:
    """Return the phase lengths that all runs with that phase changed equally, as --scale does."""
    shared_lengths = {}
    for name in PHASE_LENGTH_FLAGS:
        with_phase = [entry for entry in entries if name in get_phase_lengths(entry)]
        lengths = {(entry.task, entry.flags[name]) for entry in with_phase}
        has_one_length_per_task = len(lengths) == len({entry.task for entry in with_phase})
        if with_phase and has_one_length_per_task and all(name in entry.changes for entry in with_phase):
            shared_lengths[name] = " or ".join(map(format_count, sorted({steps for _, steps in lengths})))
    return shared_lengths


def compare_setting(entries: list[Entry]) -> Comparison:
    """Shared phase lengths go into the setting's label, which keeps the arms' names short."""
    shared_lengths = find_shared_phase_lengths(entries)
    cells, sort_keys = defaultdict(list), {}
    for entry in entries:
        arm = find_builtin_arm(entry)
        implied_names = arm.flags.keys() | (shared_lengths.keys() & get_phase_lengths(entry).keys())
        other_changes = {name: value for name, value in entry.changes.items() if name not in implied_names}
        name = join_labels(arm.name, format_flags(other_changes), separator=", ")
        cells[entry.task, name].append(entry.run)
        family = (entry.script == "calql_wsrl", name.startswith("Cal-QL"))
        sort_keys[name] = (family, "REFIT" in name, [*ARMS, arm.name].index(arm.name), name)
    if "collect_steps" in shared_lengths:
        collecting = [entry for entry in entries if "collect_steps" in get_phase_lengths(entry)]
        methods = sorted("OPT's" if "pretrain_steps" in entry.flags else "WSRL's" for entry in collecting)
        shared_lengths[f"{join_labels(*methods, separator=' and ')} collect_steps"] = shared_lengths.pop(
            "collect_steps"
        )
    return Comparison(
        name="all",
        title="All runs",
        setting=join_labels(entries[0].setting, format_flags(shared_lengths)),
        has_paper_setting=not shared_lengths and all(entry.has_paper_setting for entry in entries),
        tasks=sort_tasks(entry.task for entry in entries),
        arms=sorted(sort_keys, key=lambda name: sort_keys[name]),
        cells=cells,
        variant=entries[0].setting,
        conflicts=sorted({name for entry in entries for name in entry.conflicts}),
    )


def compare_by_setting(entries: list[Entry]) -> list[Comparison]:
    """Return one comparison per setting. The task's own data and the larger budgets come first."""

    def get_sort_key(entry: Entry) -> tuple:
        budgets = -entry.flags["offline_steps"], -entry.flags["online_steps"]
        return entry.data != DEFAULT_DATA, entry.data, format_flags(entry.setting_changes), budgets

    groups = group_by(sorted(entries, key=get_sort_key), lambda entry: entry.setting)
    return [compare_setting(group) for group in groups]
