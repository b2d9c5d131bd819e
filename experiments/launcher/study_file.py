"""Reads a study from a TOML file. It imports no script: flags are validated when the study is planned."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from experiments import scripts
from experiments.errors import UsageError, prefix_errors, require
from experiments.scripts import Flags
from experiments.studies import DEFAULT_PARENT_SCRIPTS, Arm, Study, Task

MAX_FILE_BYTES = 2**20
MAX_SEED_COUNT = 10_000
MAX_SEED = 2**32 - 1
# The flags that the launcher sets itself.
RESERVED_FLAGS = ("env", "dataset", "seed", "run_dir", "from_offline", "resume_changed_code")


def validate_line(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError("not one line of text")
    return text


def validate_ascending(returns: list[float]) -> list[float]:
    if not returns[0] < returns[1]:
        raise ValueError("not ascending")
    return returns


Line = Annotated[str, AfterValidator(validate_line)]
SeedCount = Annotated[int, Field(ge=1, le=MAX_SEED_COUNT)]
SeedList = Annotated[list[Annotated[int, Field(ge=0, le=MAX_SEED)]], Field(min_length=1, max_length=MAX_SEED_COUNT)]
ReturnPair = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2), AfterValidator(validate_ascending)]
# A field's description completes the error message "`key` takes ...".
LINE = "one line of text in quotes"
SEEDS = f"a count from 1 to {MAX_SEED_COUNT:,}, or a list of as many integers from 0 to 2**32 - 1"


class Table(BaseModel):
    """The keys that the study, a task and an arm all have."""

    model_config = ConfigDict(strict=True, extra="forbid")

    seeds: SeedCount | SeedList | None = Field(None, description=SEEDS)
    flags: dict[str, Any] = Field({}, description="a table, as in { key = 1 }")

    def get_seeds(self) -> tuple[int, ...]:
        return tuple(range(self.seeds) if isinstance(self.seeds, int) else dict.fromkeys(self.seeds or ()))

    def get_flags(self) -> Flags:
        """Return `flags`, keyed by the field names of a script's Args."""
        flags: Flags = {}
        for key, value in self.flags.items():
            name = key.removeprefix("--").replace("-", "_")
            require(name not in flags, f"the flag {scripts.to_kebab_case(name)} is given twice.")
            require(name not in RESERVED_FLAGS, f"`flags` cannot contain {key}, which the launcher sets.")
            try:
                json.dumps(value)
            except TypeError:
                raise UsageError(f"{key} contains a date or a time. Put it in quotes.") from None
            flags[name] = value
        return flags


class StudyTable(Table):
    title: Line | None = Field(None, description=LINE)
    dataset: Line | None = Field(None, description=LINE)
    tasks: list[Any] = Field(min_length=1, description="a list of names, or [[tasks]] tables")
    arms: list[Any] = Field(min_length=1, description="[[arms]] tables")


class TaskTable(Table):
    env: Line | None = Field(None, description=LINE)
    name: Line | None = Field(None, description=LINE)
    dataset: Line | None = Field(None, description=LINE)
    generate: bool = Field(False, description="true or false")
    reference_returns: ReturnPair | None = Field(None, description="[random, expert]: two numbers, the lower first")


class ArmTable(Table):
    name: Line = Field(description=LINE)
    script: Line = Field(description=LINE)
    offline: Line | bool = Field(True, description="a script's name, or false")
    tasks: list[str] = Field([], min_length=1, description="a list of one or more task names")


def validate_table[T: Table](model: type[T], table: Any) -> T:
    """Validate `table`, and report one error in a sentence that names its key."""
    keys = ", ".join(model.model_fields)
    require(isinstance(table, dict), f"expected a table with keys among {keys}, not {table!r}.")
    try:
        return model.model_validate(table)
    except ValidationError as validation_error:
        # A misspelt key is both unknown and missing. The unknown one is the cause.
        error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        hint = scripts.suggest_name(key, model.model_fields).replace("-", "_") or " A script's flags go under `flags`."
        raise UsageError(f"unknown key `{key}`. The keys are {keys}.{hint}")
    description = model.model_fields[key].description
    require(key in table, f"`{key}` is missing. It takes {description}.")
    raise UsageError(f"`{key}` takes {description}, not {table[key]!r:.200}.")


def is_dataset_file(dataset: str | None) -> bool:
    return dataset is not None and dataset != "random" and not dataset.startswith("minari:")


def resolve_dataset(dataset: str | None, base_directory: Path) -> str | None:
    return str(base_directory / Path(dataset).expanduser()) if dataset and is_dataset_file(dataset) else dataset


def resolve_script(script: str, base_directory: Path) -> str:
    if script.endswith(".py"):
        return str((base_directory / Path(script).expanduser()).resolve())
    choices = ", ".join(scripts.PROJECT)
    require(script in scripts.PROJECT, f"{script!r} is not one of {choices}. A script of your own ends in .py.")
    return script


def build_task(entry: Any, default_dataset: str | None, base_directory: Path) -> Task:
    table = validate_table(TaskTable, {"env": entry} if isinstance(entry, str) else entry)
    dataset = table.dataset or default_dataset
    is_minari = (dataset or "").startswith("minari:")
    require(table.env or is_minari, "`env` is missing. Only a `minari:ID` dataset specifies its own environment.")
    require(is_dataset_file(dataset) or not table.generate, "`generate` needs `dataset`, the file to write.")
    returns = table.reference_returns
    return Task(
        name=table.name or table.env or str(dataset),
        env=table.env,
        dataset=resolve_dataset(dataset, base_directory),
        flags=table.get_flags(),
        seeds=table.get_seeds(),
        generate=table.generate,
        reference_returns=(returns[0], returns[1]) if returns else None,
    )


def build_arm(entry: Any, tasks: dict[str, Task], base_directory: Path) -> Arm:
    table = validate_table(ArmTable, entry)
    for task in table.tasks:
        require(task in tasks, f"{task!r} is not a task of the study: {', '.join(tasks)}.")
    script = resolve_script(table.script, base_directory)
    offline = None
    if isinstance(table.offline, str):
        offline = resolve_script(table.offline, base_directory)
    elif table.offline:
        offline = DEFAULT_PARENT_SCRIPTS.get(script, script)  # A user's script may have changed offline training.
    return Arm(table.name, script, table.get_flags(), offline, tuple(table.tasks), table.get_seeds())


def build_study(document: dict[str, Any], path: Path) -> Study:
    table = validate_table(StudyTable, document)
    tasks: dict[str, Task] = {}
    for number, entry in enumerate(table.tasks, 1):
        with prefix_errors(f"task {number}"):
            task = build_task(entry, table.dataset, path.parent)
            require(task.name not in tasks, f"another task is called {task.name!r}. Give each its own `name`.")
        tasks[task.name] = task
    arms: list[Arm] = []
    for number, entry in enumerate(table.arms, 1):
        with prefix_errors(f"arm {number}"):
            arm = build_arm(entry, tasks, path.parent)
            used_tasks = {name for other in arms if other.name == arm.name for name in other.tasks or tasks}
            require(used_tasks.isdisjoint(arm.tasks or tasks), f"another arm on the same task is called {arm.name!r}.")
        arms.append(arm)
    return Study(
        title=table.title or path.stem,
        tasks=list(tasks),
        arms=arms,
        seeds=table.get_seeds() or Study.seeds,
        task_definitions=tasks,
        dataset=resolve_dataset(table.dataset, path.parent),
        flags=table.get_flags(),
        file=path,
    )


def read_study(path: Path) -> Study:
    """Read a study file. Relative paths in it are resolved against its directory."""
    path = path.expanduser().absolute()
    require(path.is_file(), f"There is no study file {path}.")
    with prefix_errors(path):
        require(path.stat().st_size <= MAX_FILE_BYTES, f"a study file holds at most {MAX_FILE_BYTES // 2**20} MiB.")
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise UsageError("this is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"this is not TOML: {error}") from error
        return build_study(document, path)
