"""Expands a study and the launcher's options into cells: one for each task, arm and combination of swept values."""

import dataclasses
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from experiments import scripts
from experiments.errors import UsageError, prefix_errors, require
from experiments.launcher import sweeps
from experiments.launcher.fingerprints import hash_file
from experiments.launcher.jobs import DATA_FLAGS, LOG_FLAGS, NON_IDENTITY_FLAGS, Job, TaskContext, sanitize_file_name
from experiments.launcher.study_file import RESERVED_FLAGS, is_dataset_file
from experiments.scripts import Flags, Script, to_kebab_case
from experiments.studies import Arm, Study, Task

# An arm's own flags define the arm, so --set does not override them, except for the online budget and logging.
OVERRIDABLE_FLAGS = ("online_steps", *LOG_FLAGS)
REQUIRED_FLAGS = ("env", "seed", "run_dir", "offline_steps", "online_steps")


@dataclasses.dataclass(frozen=True)
class Options:
    """The command-line options that apply to every study of a launch."""

    runs_dir: Path
    tasks: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()
    seeds_per_job: int = 5
    scale: Fraction = Fraction(1)
    settings: dict[str, list[sweeps.Value]] = dataclasses.field(default_factory=dict)
    """The values of --set."""
    dataset: str | None = None
    arms: tuple[str, ...] = ()
    resume_changed_code: bool = False


@dataclasses.dataclass(frozen=True)
class Cell:
    """One cell of a study's table."""

    task: Task
    arm: Arm
    job: Job
    """Has all seeds of the cell. Its `arm` is the arm's name followed by the swept values."""


def select_tasks(study: Study, options: Options) -> list[Task]:
    """--tasks selects the study's tasks by name or by environment. Any other value is an environment id."""
    study_tasks = [study.get_task(name) for name in study.tasks]
    tasks: dict[str, Task] = {}
    for name in options.tasks or study.tasks:
        name_matches = [task for task in study_tasks if task.name == name]
        env_matches = [task for task in study_tasks if task.env == name]
        tasks |= {task.name: task for task in name_matches or env_matches or [Task(name, name, study.dataset)]}
    if options.dataset:
        return [dataclasses.replace(task, dataset=options.dataset, generate=False) for task in tasks.values()]
    return list(tasks.values())


def is_dataset_missing(task: Task) -> bool:
    return is_dataset_file(task.dataset) and not Path(str(task.dataset)).exists()


def make_task_context(study: Study, task: Task, options: Options) -> TaskContext:
    dataset_id, dataset_path = task.dataset, Path(str(task.dataset))
    if is_dataset_file(task.dataset) and dataset_path.is_file():
        dataset_id = hash_file(dataset_path)
    directory = options.runs_dir / sanitize_file_name(task.env or str(task.dataset))
    return TaskContext(directory, dataset_id, study.file.parent if study.file else Path.cwd())


def load_launchable_script(name: str) -> Script:
    script = scripts.load_script(name)
    for flag in REQUIRED_FLAGS:
        require(flag in script.fields, f"{script.path} has no flag {to_kebab_case(flag)}, which the launcher needs.")
    return script


def parse_shared_flags(script: Script, flags: Flags) -> Flags:
    """Parse those of `flags` that `script` defines. The others are meant for other arms."""
    return {name: script.parse_value(name, value) for name, value in flags.items() if name in script.fields}


def make_arm_job(study: Study, task: Task, arm: Arm, context: TaskContext, options: Options, setting: Flags) -> Job:
    """Return an arm's job. `setting` has one value for each flag of --set."""
    script = load_launchable_script(arm.script)
    with prefix_errors("the study's flags"):
        study_flags = parse_shared_flags(script, study.flags)
    with prefix_errors(f"the flags of the task {task.name}"):
        study_flags |= parse_shared_flags(script, task.flags)
    study_flags |= {name: script.parse_value(name, value) for name, value in arm.flags.items()}
    with prefix_errors("--set"):
        set_flags = parse_shared_flags(script, setting)
    require(task.dataset is None or "dataset" in script.fields, f"{script.path} has no flag dataset.")
    launcher_flags = {"env": task.env, "dataset": task.dataset, "resume_changed_code": options.resume_changed_code}
    study_flags |= {name: value for name, value in launcher_flags.items() if name in script.fields}

    defaults = script.get_defaults(study_flags | set_flags)
    default_step_counts = {name: defaults[name] for name in scripts.SCALED_FLAGS if name in defaults}
    requested_flags = scripts.scale_step_counts(default_step_counts | study_flags, options.scale) | set_flags
    script.check_flags(requested_flags)
    seeds = options.seeds or arm.seeds or task.seeds or study.seeds
    job = Job(script, requested_flags, context, arm.name, tuple(range(seeds)) if isinstance(seeds, int) else seeds)
    parent = make_offline_job(job, load_launchable_script(arm.offline)) if arm.offline else None
    return dataclasses.replace(job, parent=parent, offline_script=parent.script.name if parent else None)


def make_offline_job(job: Job, parent_script: Script) -> Job | None:
    """Return the job to branch from: `parent_script`'s if it pre-trains as `job` does, else one of `job`'s script."""
    parent_backbone, backbone = (getattr(script.module, "BACKBONE", None) for script in (parent_script, job.script))
    require(
        parent_backbone == backbone,
        f"it cannot branch from {parent_script.path.name}, whose BACKBONE is {parent_backbone}, not {backbone}.",
    )
    rule_script = job.script if job.script.can_branch else parent_script
    if not rule_script.can_branch:
        return None
    offline_names = rule_script.get_offline_flags(job.requested_flags)
    offline_flags = {name: value for name, value in job.flags.items() if name in offline_names}
    passed_names = {*offline_flags, "offline_steps", *DATA_FLAGS, *LOG_FLAGS, *NON_IDENTITY_FLAGS}

    def make_candidate(script: Script, refit: bool | None) -> Job:
        flags = {name: value for name, value in job.requested_flags.items() if name in passed_names}
        flags["online_steps"] = 0
        if refit is not None:
            flags["refit"] = refit
        flags = {name: value for name, value in flags.items() if name in script.fields}
        return Job(script, flags, job.context, job.arm, is_arm=False)

    defaults = job.script.get_defaults(job.requested_flags)
    for candidate in make_candidate(parent_script, refit=False), make_candidate(job.script, refit=False):
        if all(candidate.flags.get(name, defaults[name]) == value for name, value in offline_flags.items()):
            return candidate
    return make_candidate(job.script, job.flags.get("refit"))


def make_swept_jobs(study: Study, task: Task, arm: Arm, context: TaskContext, options: Options) -> Iterator[Job]:
    """Yield a job for each combination of the values of --set that apply to `arm` and have an effect on it."""
    fixed_names = arm.flags.keys() - set(OVERRIDABLE_FLAGS)
    settable_names = load_launchable_script(arm.script).fields.keys() - fixed_names
    settings = {name: values for name, values in options.settings.items() if name in settable_names}
    arm_names = set()
    for values in itertools.product(*settings.values()):
        setting = dict(zip(settings, values))
        job = make_arm_job(study, task, arm, context, options, setting)
        swept_names = [name for name in settings if len(settings[name]) > 1 and name in job.flags]
        job.arm = ", ".join([arm.name, *(sweeps.format_setting(name, setting[name]) for name in swept_names)])
        if job.arm not in arm_names:
            arm_names.add(job.arm)
            yield job


def make_cells(study: Study, options: Options) -> list[Cell]:
    """Return the cells of the selected tasks and arms, with every flag validated."""
    selected_arms = [arm for arm in study.arms if not options.arms or arm.name in options.arms]
    cells = []
    for task in select_tasks(study, options):
        arms = [arm for arm in selected_arms if not arm.tasks or task.name in arm.tasks]
        if not arms:
            continue
        context = make_task_context(study, task, options)
        for arm in arms:
            with prefix_errors(f"{study.file}: arm {arm.name!r}" if study.file else f"Arm {arm.name!r}"):
                cells += [Cell(task, arm, job) for job in make_swept_jobs(study, task, arm, context, options)]
    return cells


def check_names(studies: list[Study], options: Options) -> None:
    """Reject unknown arm and flag names. A shared flag goes only to scripts that define it, so a typo would be lost."""
    arm_names = list(dict.fromkeys(arm.name for study in studies for arm in study.arms))
    choices = ", ".join(map(repr, arm_names))
    for name in options.arms:
        require(name in arm_names, f"There is no arm called {name!r}. Choose from: {choices}.")
    all_flag_names: set[str] = set()
    for study in studies:
        with prefix_errors(study.file or study.title):
            flag_names = {name for arm in study.arms for name in load_launchable_script(arm.script).fields}
            for flags in study.flags, *(task.flags for task in study.task_definitions.values()):
                require_known_flags(flags, flag_names)
        all_flag_names |= flag_names
    with prefix_errors("--set"):
        require_known_flags(options.settings, all_flag_names)


def require_known_flags(flags: Flags, known_names: set[str]) -> None:
    for name in flags:
        if name not in known_names:
            hint = scripts.suggest_name(name, known_names - set(RESERVED_FLAGS))
            raise UsageError(f"no script of the study has the flag {to_kebab_case(name)}.{hint}")


def describe_unused_flags(cells: list[Cell], options: Options) -> list[str]:
    """Return a line for each given flag that has no effect. The commands omit such flags, so no script can warn."""
    lines = []
    for name in options.settings:
        applicable_cells = [cell for cell in cells if name in OVERRIDABLE_FLAGS or name not in cell.arm.flags]
        if not any(name in cell.job.flags for cell in applicable_cells):
            lines.append(f"--set {to_kebab_case(name)} has no effect on any of these arms.")
    for cell in cells:
        for name in cell.arm.flags.keys() - cell.job.flags.keys():
            lines.append(f"{to_kebab_case(name)} has no effect on the arm {cell.arm.name!r}.")
    return list(dict.fromkeys(lines))
