"""Imports a training script, and queries its flags, their defaults and its validation rules."""

import contextlib
import dataclasses
import difflib
import enum
import hashlib
import io
import json
import sys
import traceback
import types
from collections.abc import Iterable
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import tyro

import d4rl_lite
from experiments.errors import UsageError, require

Flags = dict[str, Any]  # Keyed by the field names of a script's Args.

ROOT = Path(__file__).resolve().parent.parent
PROJECT = ("iql_refit", "calql_refit", "iql_opt", "calql_pars", "iql_cpr", "calql_cpr", "calql_wsrl")
SCHEDULE_FLAGS = ("distill_steps", "collect_steps", "pretrain_steps", "warmup_steps", "reset_every")
INTERVAL_FLAGS = ("log_every", "offline_eval_every", "eval_every")
# The step counts that --scale multiplies.
SCALED_FLAGS = ("offline_steps", "online_steps", "kappa_steps", "snapshot_every", *SCHEDULE_FLAGS, *INTERVAL_FLAGS)
TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false"}


@dataclasses.dataclass(frozen=True, eq=False)
class Script:
    """An imported script. If it defines only `Args`, all flags are used and have the same defaults on every task."""

    path: Path
    sha256: str
    module: Any

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def fields(self) -> Flags:
        """Each flag's default in `Args`. None means that the default depends on the task."""
        return dataclasses.asdict(self.module.Args())

    @property
    def can_branch(self) -> bool:
        return hasattr(self.module, "offline_flags")

    def make_args(self, flags: Flags) -> Any:
        """Return the script's `Args` for `flags`, ignoring names that `Args` does not define."""
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
        # Without `env`, the id of the Minari dataset stands in, so that no benchmark's defaults apply.
        if task := flags.get("env") or flags.get("dataset"):
            values["env"] = d4rl_lite.get_full_name(task)
        return self.module.Args(**{name: value for name, value in values.items() if name in self.fields})

    def get_defaults(self, flags: Flags) -> Flags:
        """Return each flag's default in a run with `flags`; None if it depends on the dataset or the environment."""
        if not hasattr(self.module, "default_flags"):
            return dict(self.fields)
        return self.fields | self.module.default_flags(self.make_args(flags))

    def get_used_flags(self, flags: Flags) -> set[str]:
        """Return the names of the flags that have an effect in a run with `flags`."""
        if not hasattr(self.module, "used_flags"):
            return set(self.fields)
        return set(self.module.used_flags(self.make_args(flags)))

    def get_offline_flags(self, flags: Flags) -> set[str]:
        """Return the names of the flags that a run with `flags` must share with its parent run."""
        return set(self.module.offline_flags(self.make_args(flags)))

    def check_flags(self, flags: Flags) -> None:
        """Raise UsageError if the script would reject `flags`."""
        if hasattr(self.module, "check_flags"):
            try:
                self.module.check_flags(self.make_args(flags))
            except Exception as error:
                raise UsageError(str(error)) from error

    def to_cli_arguments(self, name: str, value: Any) -> list[str]:
        """Return the command-line arguments that set the flag `name` to `value`."""
        if isinstance(self.fields[name], bool) and isinstance(value, bool):
            return [format_option(name if value else f"no_{name}")]
        if isinstance(value, list | tuple):
            return [format_option(name), *map(format_value, value)]
        return [f"{format_option(name)}={format_value(value)}"]

    def parse_value(self, name: str, value: Any) -> Any:
        """Convert a value from a study file or from --set to the type of the flag `name`."""
        flag = to_kebab_case(name)
        require(name in self.fields, f"{self.path.name} has no flag {flag}.{suggest_name(name, self.fields)}")
        if isinstance(value, str) and value.lower() in ("true", "false") and not isinstance(self.fields[name], str):
            value = value.lower() == "true"
        if isinstance(self.fields[name], bool):
            require(isinstance(value, bool), f"{flag} takes true or false, not {value!r}.")
            return value
        try:
            return getattr(parse_arguments(self, tuple(self.to_cli_arguments(name, value))), name)
        except SystemExit:
            raise UsageError(f"{flag} takes {self.describe_type(name)}, not {value!r}.") from None

    def describe_type(self, name: str) -> str:
        """Describe the type of the flag `name`, for an error message."""
        annotation = next(field.type for field in dataclasses.fields(self.module.Args) if field.name == name)
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        if get_origin(annotation) is Literal:
            return f"one of {', '.join(map(str, get_args(annotation)))}"
        for base_type, description in TYPE_DESCRIPTIONS.items():
            if annotation in (base_type, base_type | None):
                return description
        return f"a value of type {annotation}"


@cache
def parse_arguments(script: Script, arguments: tuple[str, ...]) -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # tyro's message would describe a command that the user never ran.
        return tyro.cli(script.module.Args, args=arguments)


def format_value(value: Any) -> str:
    """Format a flag's value as a command-line argument."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))  # TOML parses 1e6 as a float.
    return str(value)


def to_kebab_case(name: str) -> str:
    return name.replace("_", "-")


def format_option(name: str) -> str:
    return f"--{to_kebab_case(name)}"


def suggest_name(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean NAME?" for the closest of `known_names`, or "" if none is close."""
    matches = difflib.get_close_matches(to_kebab_case(unknown_name), map(to_kebab_case, known_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def resolve_path(script: str | Path) -> Path:
    """Return the script's absolute path. A module name refers to a file beside the `experiments` package."""
    if isinstance(script, str) and script.isidentifier():
        return ROOT / f"{script}.py"
    return Path(script).expanduser().absolute()


def load_script(script: str | Path) -> Script:
    """Import one of PROJECT, or a file that the user named. This executes it: never pass a path from config.json."""
    path = resolve_path(script)
    require(path.is_file(), f"There is no script {path}.")
    return import_source(path, path.read_bytes())


@cache
def import_source(path: Path, source: bytes) -> Script:
    digest = hashlib.sha256(source).hexdigest()
    if path.stem in PROJECT and getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return Script(path, digest, sys.modules[path.stem])
    # Execute the bytes that were hashed. `import` could load a stale .pyc, or a module of the same name in the
    # working directory.
    module = types.ModuleType(f"{path.stem}_{digest[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and tyro look up a class's module.
    sys.path.insert(0, str(path.parent))  # As Python does for a script.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f", at line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"Cannot import {path}{location}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    args_class = getattr(module, "Args", None)
    require(dataclasses.is_dataclass(args_class), f"{path} has no dataclass Args, which a training script must define.")
    script = Script(path, digest, module)
    try:
        script.make_args({})
    except TypeError as error:
        raise UsageError(f"Every flag of {path} needs a default: {error}") from error
    return script


def scale_step_counts(flags: Flags, scale: Fraction) -> Flags:
    """Multiply each step count in `flags` by `scale`. A positive count stays at least 1."""
    return flags | {name: max(1, round(flags[name] * scale)) for name in SCALED_FLAGS if flags.get(name)}
