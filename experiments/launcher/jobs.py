"""A job is one command of a launch: its flags, its arguments and its run directory."""

import dataclasses
import hashlib
import json
import re
import shlex
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from experiments.errors import UsageError
from experiments.runs import Run, read_config, read_run
from experiments.scripts import INTERVAL_FLAGS, Flags, Script
from experiments.studies import DEFAULT_PARENT_SCRIPTS

DATA_FLAGS = ("env", "env_kwargs", "dataset", "dataset_size")
# These affect what a run logs, not what it learns.
LOG_FLAGS = (*INTERVAL_FLAGS, "eval_episodes", "final_episodes", "snapshot_every")
NON_IDENTITY_FLAGS = ("track", "resume_changed_code")
# These are passed on even if the script reports that they have no effect.
ALWAYS_PASSED_FLAGS = ("env", "dataset", *INTERVAL_FLAGS, *NON_IDENTITY_FLAGS)
DIGEST_LENGTH = 10
DIRECTORY_NAME = re.compile(rf"(?P<script>.+?)(-offline)?-[0-9a-f]{{{DIGEST_LENGTH}}}")


@dataclasses.dataclass(frozen=True, eq=False)
class TaskContext:
    """What all jobs on one task share. Each launch creates new instances, so they also key its caches."""

    directory: Path
    """The parent of the jobs' run directories."""
    dataset_id: str | None
    """Replaces --dataset in a job's identity. For a file it is the SHA-256 of its content."""
    working_directory: Path
    """The jobs' working directory, from which a script imports the module of `module:Id`."""


@dataclasses.dataclass(eq=False)
class Job:
    """One command."""

    script: Script
    requested_flags: Flags
    """The flags from the study and the command line, including those that have no effect."""
    context: TaskContext
    arm: str
    """The name of the first arm that requested this job."""
    seeds: tuple[int, ...] = ()
    is_arm: bool = True
    """False for an offline run, which exists only for arms to branch from."""
    parent: Job | None = None
    """The job to branch from with --from-offline."""
    offline_script: str | None = None
    """The name of the script that runs the offline phase. None: this job's own script."""
    copy_sources: dict[int, Path] = dataclasses.field(default_factory=dict)
    """By seed, a finished run with fewer online steps, which is copied and then extended."""

    def __str__(self) -> str:
        role = self.arm if self.is_arm else f"{self.script.name} offline to step {self.flags['offline_steps']:,}"
        return f"{self.task}: {role} (seed {' '.join(map(str, self.seeds))})"

    @property
    def task(self) -> str:
        return self.requested_flags["env"] or self.requested_flags["dataset"]

    @property
    def name(self) -> str:
        return f"{self.directory.parent.name}_{self.directory.name}_seed-{self.seeds[0]}"

    def replace_flags(self, **flags: Any) -> Job:
        """Return a copy with `flags` replaced. A value of None restores the flag's default."""
        unchanged_flags = {name: value for name, value in self.requested_flags.items() if name not in flags}
        new_flags = {name: value for name, value in flags.items() if value is not None}
        return dataclasses.replace(self, requested_flags=unchanged_flags | new_flags)

    @cached_property
    def flags(self) -> Flags:
        """Every flag that has an effect, including those at their defaults."""
        used_names = self.script.get_used_flags(self.requested_flags) | set(ALWAYS_PASSED_FLAGS)
        given = {name: value for name, value in self.requested_flags.items() if value is not None or name == "env"}
        flags = self.script.get_defaults(self.requested_flags) | given
        return {name: flags[name] for name in self.script.fields if name in used_names}

    @cached_property
    def explicit_flags(self) -> Flags:
        """The flags that the command has to pass."""
        explicit_flags = self.get_non_default_flags(self.requested_flags)
        if self.get_non_default_flags(explicit_flags).keys() - explicit_flags.keys():
            # Omitting a flag at its default would change another flag's default, so pass all computed ones.
            explicit_flags |= {
                name: self.flags[name]
                for name in self.flags
                if self.script.fields[name] is None and self.requested_flags.get(name) is not None
            }
        return explicit_flags

    def get_non_default_flags(self, passed_flags: Flags) -> Flags:
        """Return those of `self.flags` that differ from the defaults of a command with `passed_flags`."""
        defaults = self.script.get_defaults(passed_flags) | {"env": None}
        return {name: value for name, value in self.flags.items() if value not in (None, defaults[name])}

    @property
    def identity(self) -> Flags:
        """The flags that determine the result. Study and arm names are excluded, so that studies share runs."""
        names = [name for name in self.explicit_flags if name not in NON_IDENTITY_FLAGS]
        identity = {name: normalize_number(self.explicit_flags[name]) for name in names}
        if "dataset" in identity:
            identity["dataset"] = self.context.dataset_id
        return identity

    @cached_property
    def directory(self) -> Path:
        """The run directory. Jobs whose offline phases come from different scripts never share one.

        The digest includes the offline script unless it is the default one. If the directory without it already
        contains runs, the offline script that they recorded takes the role of the default.
        """
        prefix = self.script.name if self.is_arm else f"{self.script.name}-offline"
        plain_directory = self.context.directory / f"{prefix}-{compute_digest(self.identity)}"
        if not self.is_arm:
            return plain_directory
        offline_script = self.offline_script or self.script.name
        digest = compute_digest(self.identity | {"offline script": offline_script})
        qualified_directory = self.context.directory / f"{prefix}-{digest}"
        if qualified_directory.exists():
            return qualified_directory
        default_script = DEFAULT_PARENT_SCRIPTS.get(self.script.name, self.script.name)
        plain_scripts = read_offline_scripts(self.context, plain_directory) or {default_script}
        return plain_directory if plain_scripts == {offline_script} else qualified_directory

    @property
    def command(self) -> list[str]:
        arguments = [sys.executable, str(self.script.path)]
        for name, value in self.explicit_flags.items():
            arguments += self.script.to_cli_arguments(name, value)
        if self.parent:
            arguments.append(f"--from-offline={self.parent.directory}")
        return [*arguments, f"--run-dir={self.directory}", "--seed", *map(str, self.seeds)]

    def format_shell_lines(self) -> Iterator[str]:
        directory = shlex.quote(str(self.directory))
        for seed, source in self.copy_sources.items():
            copy_command = shlex.join(["cp", "-R", str(source), str(self.get_seed_directory(seed))])
            yield f"mkdir -p {directory} && [ ! -e {directory}/seed-{seed} ] && {copy_command}"
        if self.context.working_directory == Path.cwd():
            yield shlex.join(self.command)
        else:
            yield f"(cd {shlex.quote(str(self.context.working_directory))} && {shlex.join(self.command)})"

    def count_updates(self, with_branching: bool = True) -> int:
        online_count = self.flags.get("online_steps", 0) * self.flags.get("updates_per_step", 1)
        earlier_count = sum(self.flags.get(name, 0) for name in ("offline_steps", "distill_steps", "pretrain_steps"))
        inherited_count = self.parent.flags["offline_steps"] if self.parent and with_branching else 0
        return len(self.seeds) * (earlier_count + online_count - inherited_count)

    def get_seed_directory(self, seed: int) -> Path:
        return self.directory / f"seed-{seed}"

    def read_runs(self) -> Iterator[Run]:
        """Yield the run of each seed that has a readable one."""
        for seed in self.seeds:
            # A run that was extended outside the launcher keeps its result at this budget in a subdirectory.
            archived_directory = self.get_seed_directory(seed) / f"online-{self.flags['online_steps']}"
            try:
                yield read_run(archived_directory if archived_directory.exists() else self.get_seed_directory(seed))
            except UsageError:
                continue  # Missing or damaged. The script creates, repairs or rejects it.

    def read_finished_runs(self) -> list[Run]:
        budget = self.flags["online_steps"]
        runs = [run for run in self.read_runs() if run.config["online_steps"] == budget and not run.error]
        return [run for run in runs if run.last_position == ("online", budget)]

    def find_unfinished_seeds(self) -> set[int]:
        return set(self.seeds) - {run.seed for run in self.read_finished_runs()}


def read_configs(paths: Iterator[Path]) -> Iterator[dict[str, Any]]:
    """Yield the content of each readable config.json among `paths`."""
    for path in paths:
        try:
            yield read_config(path)
        except OSError, ValueError, UsageError:
            continue


@lru_cache(maxsize=4096)
def read_offline_scripts(context: TaskContext, directory: Path) -> set[str]:
    """Return the names of the scripts that ran the offline phases in `directory`. `context` keys the cache."""
    return {get_offline_script(config) for config in read_configs(directory.glob("seed-*/config.json"))}


def get_offline_script(config: dict[str, Any]) -> str:
    if isinstance(config.get("parent"), dict):
        return str(config["parent"].get("script"))
    # Format 1 records only the parent's path.
    match = DIRECTORY_NAME.fullmatch(Path(str(config.get("from_offline"))).name)
    return match["script"] if match else config["script"]


def normalize_number(value: Any) -> Any:
    """Convert 1.0 to 1, so that a directory's name does not depend on which of the two was given."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def compute_digest(identity: Flags) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)
