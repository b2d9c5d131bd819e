"""Compare the code hashes that runs recorded. Two runs differ if a name that both recorded has different hashes."""

import hashlib
from collections import defaultdict
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from experiments.runs import Run

Histories = dict[str, tuple[str, ...]]  # By name, each hash that a run has trained with, oldest first.
DATA_FILE_PREFIX = "file:"
# Parentheses keep these names apart from those of modules.
SCRIPT_PREFIX = "(script) "
TASK_CODE = "(task_sha256)"
BEHAVIOR = "(behavior_sha256)"


class Versions(NamedTuple):
    labels: list[str]
    """One per run. Runs with equal labels may be pooled. All are empty if no hashes conflict."""
    conflicts: list[str]
    """The names whose hashes conflict, without directories."""


def get_hashes(config: dict[str, Any], script: str) -> dict[str, str]:
    """Return the hashes in a config, or in its `parent` or an entry of its `earlier_code`."""
    # These two are always compared: a run that recorded none cannot be shown to match one that did.
    hashes = {
        SCRIPT_PREFIX + script: config.get("script_sha256") or "unknown",
        TASK_CODE: config.get("task_sha256") or "unknown",
    }
    if config.get("behavior_sha256"):
        hashes[BEHAVIOR] = config["behavior_sha256"]
    if isinstance(config.get("files_sha256"), dict):
        hashes |= {name: digest for name, digest in config["files_sha256"].items() if name != script}
    return {name: str(digest) for name, digest in hashes.items()}


def is_task_library(name: str) -> bool:
    return name.partition(".")[0] == "d4rl_lite"


def get_histories(run: Run, include_parent: bool, pool_versions: bool) -> Histories:
    earlier_configs = run.config.get("earlier_code")
    configs: list[Any] = [*earlier_configs, run.config] if isinstance(earlier_configs, list) else [run.config]
    if include_parent:
        configs.insert(0, run.config.get("parent"))
    histories: Histories = {}
    for config in configs:
        if not isinstance(config, dict):
            continue
        for name, digest in get_hashes(config, str(config.get("script", run.config["script"]))).items():
            if pool_versions and (name.startswith(SCRIPT_PREFIX) or is_task_library(name)):
                continue
            history = histories.get(name, ())
            if history[-1:] != (digest,):
                histories[name] = (*history, digest)
    return histories


def label_versions(histories_by_run: list[Histories]) -> Versions:
    distinct_histories = defaultdict(set)
    for histories in histories_by_run:
        for name, history in histories.items():
            distinct_histories[name].add(history)
    conflicts = sorted(name for name, histories in distinct_histories.items() if len(histories) > 1)
    labels = []
    for histories in histories_by_run:
        signature = [histories.get(name, ("unknown",)) for name in conflicts]
        if len(signature) > 1:
            labels.append(hashlib.sha256(repr(signature).encode()).hexdigest()[:8])
        else:
            labels.append(" then ".join(digest[:8] for history in signature for digest in history))
    # A Windows path splits at both kinds of slash.
    return Versions(labels, [PureWindowsPath(name.removeprefix(DATA_FILE_PREFIX)).name for name in conflicts])


def label_task_versions(runs: list[Run], pool_versions: bool) -> Versions:
    """Label the runs of one task by the version of the task's code and data files.

    A module that only some of the runs loaded belongs to their method, and is left to `label_method_versions`.
    """
    recorded_files = [run.config["files_sha256"] for run in runs if isinstance(run.config.get("files_sha256"), dict)]

    def belongs_to_task(name: str) -> bool:
        if name in (TASK_CODE, BEHAVIOR) or name.startswith(DATA_FILE_PREFIX) or is_task_library(name):
            return True
        return not name.startswith(SCRIPT_PREFIX) and all(name in files for files in recorded_files)

    task_histories = []
    for run in runs:
        histories = get_histories(run, include_parent=False, pool_versions=pool_versions)
        task_histories.append({name: history for name, history in histories.items() if belongs_to_task(name)})
    return label_versions(task_histories)


def label_method_versions(runs: list[Run], pool_versions: bool) -> Versions:
    """Label the seeds of one arm on one task by all the code that trained them, their parents' included."""
    return label_versions([get_histories(run, include_parent=True, pool_versions=pool_versions) for run in runs])
