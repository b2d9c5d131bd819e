"""Read a runs directory, and assign each run to a task and an arm. The report and `load_results` share this."""

import dataclasses
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from experiments.errors import UsageError, require
from experiments.reporting.builtin_studies import compare_builtin_study, explain_missing_arms, find_missing_arms
from experiments.reporting.comparisons import Comparison, compare_by_setting
from experiments.reporting.entries import Entry, describe_runs, separate_versions
from experiments.reporting.labels import join_labels
from experiments.reporting.manifests import Manifest, compare_by_manifest, find_manifests
from experiments.reporting.migration import migrate_runs
from experiments.runs import Run, find_runs
from experiments.studies import STUDIES


class Assignment(NamedTuple):
    task: str
    arm: str
    setting: str


@dataclasses.dataclass(frozen=True)
class Catalog:
    root: Path
    runs: list[Run]
    parents: set[Run]
    """Offline-only runs that arms branch from."""
    entries: list[Entry]
    """One for each run that is not a parent."""
    manifests: list[Manifest]
    custom_studies: list[Comparison]
    settings: list[Comparison]
    errors: list[str]
    """One message for each unreadable run or manifest."""

    def get_relative_path(self, run: Run) -> str:
        return run.directory.relative_to(self.root).as_posix()

    def find_builtin_study(self, name: str) -> list[Comparison]:
        comparisons = compare_builtin_study(self.entries, name)
        self.mark_diverged_parents(comparisons)
        return comparisons

    def select_studies(self, names: tuple[str, ...]) -> list[Comparison]:
        """Return the comparisons of the named studies, however incomplete. A study file shadows a built-in study."""
        selected = []
        for name in names:
            comparisons = [study for study in self.custom_studies if name in (study.name, f"{study.name}.toml")]
            if not comparisons:
                choices = dict.fromkeys([*(study.name for study in self.custom_studies), *STUDIES])
                require(name in STUDIES, f"There is no study called {name!r}. Choose from: {', '.join(choices)}.")
                comparisons = self.find_builtin_study(name)
            if not comparisons:
                raise UsageError(f"{explain_missing_arms(self.entries, name)} Without --study, all runs are reported.")
            selected += comparisons
        return list({(comparison.name, comparison.variant): comparison for comparison in selected}.values())

    def select_default_comparisons(self) -> list[Comparison]:
        """Return the study files, the complete built-in studies, and the settings.

        A comparison whose runs all belong to study files would repeat them under other names, so it is omitted, unless
        it is a built-in study that was launched.
        """
        custom_runs = set(get_all_runs(self.custom_studies))
        launched_names = {manifest.name for manifest in self.manifests if manifest.is_builtin}
        comparisons = list(self.custom_studies)
        for name in STUDIES:
            for comparison in self.find_builtin_study(name):
                is_relevant = name in launched_names or not custom_runs.issuperset(comparison.all_runs)
                if is_relevant and not find_missing_arms(comparison):
                    comparisons.append(comparison)
        return comparisons + [setting for setting in self.settings if not custom_runs.issuperset(setting.all_runs)]

    def mark_diverged_parents(self, comparisons: list[Comparison]) -> None:
        diverged_seeds = defaultdict(set)
        for run in self.runs:
            if run.error:
                diverged_seeds[run.directory.parent].add(run.seed)
        seeds_by_job_directory: dict[Path, set[int]] = defaultdict(set)
        for manifest in self.manifests:
            for planned in manifest.cells.values():
                if planned.parent_directory:
                    seeds_by_job_directory[planned.directory] |= (
                        diverged_seeds[planned.parent_directory] & planned.seeds
                    )
        for comparison in comparisons:
            for cell in comparison.cells.keys() | comparison.planned_seeds.keys():
                directories = {run.seed_directory.parent for run in comparison.get_runs(*cell)}
                directories |= comparison.job_directories.get(cell, set())
                seeds = {seed for directory in directories for seed in seeds_by_job_directory[directory]}
                comparison.diverged_parent_seeds[cell] = seeds

    def assign_runs(self, study_names: tuple[str, ...] = ()) -> dict[Run, Assignment]:
        """Assign each run to the first cell that contains it, among the named studies or else among all runs.

        No two cells get the same task and arm, so grouping by those never pools runs that the report separates.
        """
        comparisons = self.select_studies(study_names) if study_names else self.custom_studies + self.settings
        assigned_runs: set[Run] = set()
        cells = []
        for comparison in comparisons:
            for (task, arm), runs in comparison.cells.items():
                new_runs = [run for run in runs if run not in assigned_runs]
                assigned_runs.update(new_runs)
                if new_runs:
                    cells.append((comparison, task, arm, new_runs))
        cell_counts = Counter((task, arm) for _, task, arm, _ in cells)
        study_cell_counts = Counter(
            (task, arm) for comparison, task, arm, _ in cells if comparison not in self.settings
        )
        assignments: dict[Run, Assignment] = {}
        for comparison, task, arm, runs in cells:
            # A study's arm keeps its name unless another study uses it too.
            counts = cell_counts if comparison in self.settings else study_cell_counts
            if counts[task, arm] > 1:
                study_name = "" if comparison in self.settings else comparison.name
                arm = f"{arm} [{join_labels(study_name, comparison.variant)}]"
            assignments |= dict.fromkeys(runs, Assignment(task, arm, comparison.label))
        return assignments


def get_all_runs(comparisons: list[Comparison]) -> list[Run]:
    return [run for comparison in comparisons for run in comparison.all_runs]


def find_parents(runs: list[Run], manifests: list[Manifest]) -> set[Run]:
    """Return the offline-only runs that another run continues, or that the launcher started for other runs."""
    continued_ids = {run.offline_id for run in runs if not run.is_offline_only} - {None}
    parent_directories = {planned.parent_directory for manifest in manifests for planned in manifest.cells.values()}
    return {
        run
        for run in runs
        if run.is_offline_only and (run.offline_id in continued_ids or run.directory.parent in parent_directories)
    }


def read_catalog(root: Path, pool_versions: bool = False) -> Catalog:
    runs, run_errors = find_runs(root)
    manifests, manifest_errors = find_manifests(root)
    runs = migrate_runs(runs)
    parents = find_parents(runs, manifests)
    all_entries = describe_runs(runs)
    # A study file may list an offline-only run as an arm, so it also sees the parents.
    custom_studies = compare_by_manifest(all_entries, manifests, pool_versions)
    entries = [entry for entry in all_entries if entry.run not in parents]
    separate_versions(entries, pool_versions)
    settings = compare_by_setting(entries)
    catalog = Catalog(root, runs, parents, entries, manifests, custom_studies, settings, run_errors + manifest_errors)
    catalog.mark_diverged_parents(custom_studies + settings)
    return catalog
