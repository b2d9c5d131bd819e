"""Add `changed_flags` and `unused_flags`, which later formats record, to the configs of format 1."""

import dataclasses
import json

import d4rl_lite
from experiments import scripts
from experiments.reporting.entries import group_by
from experiments.runs import Run
from experiments.scripts import Flags

GROUP_KEYS = ("script", "env", "data_fingerprint", "offline_steps", "online_steps")


def get_defaults_and_unused_flags(config: Flags) -> tuple[Flags, set[str]]:
    """Return the known defaults and the flags without effect. Only the project's own scripts are imported."""
    if config["script"] not in scripts.PROJECT:
        return {}, set()
    script = scripts.load_script(config["script"])
    defaults = script.get_defaults(config) | {"max_episode_steps": d4rl_lite.get_time_limit(config["env"])}
    known_defaults = {name: value for name, value in defaults.items() if value is not None}
    return known_defaults, script.fields.keys() - script.get_used_flags(config)


def migrate_runs(runs: list[Run]) -> list[Run]:
    """A flag with no known default counts as changed if it varies among the runs with equal GROUP_KEYS."""
    old_runs = [run for run in runs if run.config["format"] == 1]
    migrated_runs = {}
    for group in group_by(old_runs, lambda run: str([run.config.get(key) for key in GROUP_KEYS])):
        names = {name for run in group for name in run.config}
        varying_names = {name for name in names if len({json.dumps(run.config.get(name)) for run in group}) > 1}
        for run in group:
            defaults, unused_flags = get_defaults_and_unused_flags(run.config)
            changed_flags = {}
            for name in run.config.keys() - unused_flags:
                value = run.config[name]
                is_changed = value not in (None, defaults[name]) if name in defaults else name in varying_names
                if is_changed:
                    changed_flags[name] = value
            config = run.config | {"changed_flags": changed_flags, "unused_flags": sorted(unused_flags)}
            migrated_runs[run] = dataclasses.replace(run, config=config)
    return [migrated_runs.get(run, run) for run in runs]
