"""Describe each run by its task, data, setting and changed flags, which determine the runs that it is pooled with."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from experiments.reporting.fingerprints import label_method_versions, label_task_versions
from experiments.reporting.labels import format_count, format_flags, join_labels, shorten_task_name
from experiments.runs import Run
from experiments.scripts import INTERVAL_FLAGS, Flags
from experiments.studies import ALL_TASKS, BUDGETS

DEFAULT_DATA = "the task's own data"
GENERATED_DATA = "generated data"
VERSION_SEPARATOR = ", code "
PAPER_SIZES = {"hidden_size": 256, "batch_size": 256}
# These change the task, so they belong to a setting and not to an arm.
TASK_FLAGS = ("env_kwargs", "max_episode_steps")
# Keys of config.json that do not change what a method learns, or that the task, data and version labels cover.
NON_METHOD_KEYS = {
    *("format", "versions", "device", "identity", "offline_identity", "parent", "warnings", "error"),
    *("script_sha256", "task_sha256", "files_sha256", "behavior_sha256", "earlier_code", "is_builtin"),
    *("changed_flags", "unused_flags", "defaults", "action_size"),
    *("seed", "run_dir", "from_offline", "track", "resume_changed_code"),
    *("env", "dataset", "dataset_size", "data_source", "data_fingerprint", "origin"),
    *("eval_episodes", "final_episodes", "snapshot_every", *INTERVAL_FLAGS),
}


@dataclass
class Entry:
    """A run with its labels."""

    run: Run
    task: str
    data: str
    flags: Flags
    """Every flag that affects what the run learns."""
    setting_changes: Flags
    """The flags that change the sizes or the task."""
    changes: Flags
    """The method's flags that are not at their defaults."""
    conflicts: list[str] = field(default_factory=list)
    """The files and fingerprints whose hashes keep this run from being pooled with otherwise equal ones."""

    @property
    def script(self) -> str:
        return self.run.config["script"]

    @property
    def budgets(self) -> str:
        return f"{format_count(self.flags['offline_steps'])} offline, {format_count(self.flags['online_steps'])} online"

    @property
    def setting(self) -> str:
        return join_labels(self.data, format_flags(self.setting_changes), self.budgets)

    @property
    def has_paper_setting(self) -> bool:
        has_budgets = all(self.flags[name] == BUDGETS[name] for name in ("offline_steps", "online_steps"))
        return has_budgets and self.task in ALL_TASKS and self.data == DEFAULT_DATA and not self.setting_changes


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def get_conflicts(entries: list[Entry], runs: list[Run]) -> list[str]:
    """Return the distinct `conflicts` of the entries of `runs`."""
    included_runs = set(runs)
    return sorted({name for entry in entries if entry.run in included_runs for name in entry.conflicts})


def get_data_label(config: Flags) -> str:
    source = str(config.get("data_source") or config.get("dataset"))
    if isinstance(config.get("origin"), dict) and "generated" in config["origin"]:
        return GENERATED_DATA
    if source == "caller":
        return "the caller's data"
    if config.get("dataset") is None:
        return DEFAULT_DATA
    if source == "random":
        size = config.get("dataset_size")
        return f"data from {format_count(size)} random steps" if isinstance(size, int) else "random data"
    # A Windows path splits at both kinds of slash.
    return source if source.startswith("minari:") else f"data from {PureWindowsPath(source).name}"


def describe_run(run: Run) -> Entry:
    config = run.config
    flags = {name: config[name] for name in config.keys() - NON_METHOD_KEYS if name not in config["unused_flags"]}
    flags |= {name: config[name] for name in ("offline_steps", "online_steps")}
    changes = {name: value for name, value in config["changed_flags"].items() if name in flags}
    setting_changes = {name: flags[name] for name, size in PAPER_SIZES.items() if flags.get(name, size) != size}
    setting_changes |= {name: changes[name] for name in TASK_FLAGS if name in changes}
    for name in ("offline_steps", "online_steps", *PAPER_SIZES, *TASK_FLAGS):
        changes.pop(name, None)
    return Entry(run, shorten_task_name(config["env"]), get_data_label(config), flags, setting_changes, changes)


def disambiguate_data_labels(entries: list[Entry]) -> None:
    """Make data labels and data fingerprints correspond one to one within each task, whatever the files' names."""

    def get_fingerprint(entry: Entry) -> str:
        return str(entry.run.config.get("data_fingerprint") or entry.data)

    for group in group_by(entries, lambda entry: (entry.task, get_fingerprint(entry))):
        labels = [entry.data for entry in group]
        label = min(labels, key=lambda label: (label != GENERATED_DATA, label != DEFAULT_DATA, label))
        for entry in group:
            entry.data = label
    for group in group_by(entries, lambda entry: (entry.task, entry.data)):
        if len(group_by(group, get_fingerprint)) > 1:
            for entry in group:
                entry.data += f" {get_fingerprint(entry)[:8]}"


def disambiguate_task_labels(entries: list[Entry], pool_versions: bool) -> None:
    """Give each version of a task its own label. TASK_FLAGS change the hashes too, but the setting shows them."""

    def get_task_key(entry: Entry) -> tuple[str, str]:
        return entry.task, str([entry.setting_changes.get(name) for name in TASK_FLAGS])

    for group in group_by(entries, get_task_key):
        versions = label_task_versions([entry.run for entry in group], pool_versions)
        if versions.conflicts:
            for entry, label in zip(group, versions.labels):
                entry.task += VERSION_SEPARATOR + label
                entry.conflicts = [*entry.conflicts, *versions.conflicts]


def find_differences(entries: list[Entry], pool_versions: bool) -> list[Flags]:
    """Return, for each candidate for one cell, the values in which it differs from another. Usually there are none.

    Conflicting hashes are also added to each entry's `conflicts`.
    """
    versions = label_method_versions([entry.run for entry in entries], pool_versions)
    attributes_by_entry = []
    for entry, label in zip(entries, versions.labels):
        attributes_by_entry.append(entry.flags | {"data": entry.data, "code": label})
        entry.conflicts = [*entry.conflicts, *versions.conflicts]
    # A flag that only a later version has is no difference here: a non-default value of it is in `changes`.
    distinct_values = defaultdict(set)
    for attributes in attributes_by_entry:
        for name, value in attributes.items():
            distinct_values[name].add(json.dumps(float(value) if type(value) is int else value, sort_keys=True))
    return [
        {name: value for name, value in attributes.items() if len(distinct_values[name]) > 1}
        for attributes in attributes_by_entry
    ]


def describe_runs(runs: list[Run]) -> list[Entry]:
    entries = [describe_run(run) for run in runs]
    disambiguate_data_labels(entries)
    return entries


def separate_versions(entries: list[Entry], pool_versions: bool) -> None:
    """Extend the labels so that entries with equal script, task, setting and changes may be pooled."""
    disambiguate_task_labels(entries, pool_versions)
    for group in group_by(
        entries, lambda entry: (entry.script, entry.task, entry.setting, format_flags(entry.changes))
    ):
        for entry, differences in zip(group, find_differences(group, pool_versions)):
            entry.changes = entry.changes | differences
