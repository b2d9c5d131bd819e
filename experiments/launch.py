"""Runs a study, locally or on Slurm: `python -m experiments.launch STUDY`."""

import dataclasses
import shlex
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import tyro

from d4rl_lite import DatasetError
from experiments.errors import UsageError, require
from experiments.launcher import fingerprints, local, reuse, slurm, sweeps
from experiments.launcher.cells import (
    Cell,
    Options,
    check_names,
    describe_unused_flags,
    is_dataset_missing,
    make_cells,
    select_tasks,
)
from experiments.launcher.jobs import Job
from experiments.launcher.machine import detect_machine
from experiments.launcher.manifest import select_whole_study, write_manifest
from experiments.launcher.messages import WarningPrinter, format_job_list
from experiments.launcher.planning import plan_cells
from experiments.launcher.study_file import MAX_SEED, MAX_SEED_COUNT, read_study, resolve_dataset
from experiments.studies import STUDIES, Study

# At a multiple of this, the main budgets are integers, so the report can recover the scale from a run.
SCALE_STEP = Fraction(1, 100_000)
MAX_SCALE = 50
MAX_WORKERS = 1024


@dataclasses.dataclass(frozen=True)
class Args:
    """Run the commands behind a table or figure. Finished runs are skipped, and interrupted ones resume."""

    studies: tyro.conf.Positional[tuple[str, ...]]
    """one or more studies: built-in ones by name, your own as FILE.toml"""
    runs_dir: Path = Path("runs")
    """the output directory; studies in the same one share their common runs"""
    tasks: tuple[str, ...] = ()
    """run these tasks instead of the study's"""
    arms: tuple[str, ...] = ()
    """only these of the study's arms, by name"""
    seeds: tuple[int, ...] = ()
    """run these seeds instead of the study's"""
    scale: float = 1.0
    """factor on every budget, schedule and logging interval, to five decimals"""
    dataset: str | None = None
    """`random`, or for a single task a file or `minari:ID`"""
    set: tuple[str, ...] = ()
    """FLAG=VALUE pairs for every script that has the flag, such as hidden-size=64; actor-lr=1e-4,1e-3 is a sweep"""
    seeds_per_job: int = 5
    """seeds that one command trains together"""
    resume_changed_code: bool = False
    """keep and resume runs whose script, modules or environment have changed since"""
    dry_run: bool = False
    """print the commands and their cost, and run nothing"""
    workers: int | None = None
    """commands to run at once on this machine; by default one for each GPU, or else for each core"""
    slurm: bool = False
    """submit to Slurm"""
    sbatch: tuple[str, ...] = ()
    """OPTION=VALUE pairs for sbatch, such as partition=gpu gres=gpu:1 mem=16G"""
    minutes: int = 720
    """a Slurm job's time limit, at which it saves and is requeued"""
    wait: bool = False
    """wait until the Slurm jobs have ended, and report those that failed"""


def load_studies(arguments: tuple[str, ...]) -> dict[str, Study]:
    choices = f"Give a .toml file, or one of: {', '.join(STUDIES)}."
    require(arguments, f"Name a study. {choices}")
    studies: dict[str, Study] = {}
    for argument in arguments:
        if argument.lower().endswith(".toml"):
            name, study = Path(argument).stem, read_study(Path(argument))
        else:
            require(argument in STUDIES, f"There is no study called {argument!r}. {choices}")
            name, study = argument, STUDIES[argument]
        require(studies.setdefault(name, study) == study, f"Two studies are called {name}. Rename {argument}.")
    return studies


def check_args(args: Args) -> None:
    require(SCALE_STEP <= args.scale <= MAX_SCALE, f"--scale must be from {float(SCALE_STEP):f} to {MAX_SCALE}.")
    require(args.seeds_per_job > 0, "--seeds-per-job must be at least 1.")
    if args.workers is not None:
        require(0 < args.workers <= MAX_WORKERS, f"--workers must be at least 1, and at most {MAX_WORKERS}.")
    require(all(args.tasks) and args.dataset != "", "--tasks and --dataset cannot be empty.")
    require(len(args.seeds) <= MAX_SEED_COUNT, f"--seeds takes at most {MAX_SEED_COUNT:,} seeds.")
    for seed in args.seeds:
        require(0 <= seed <= MAX_SEED, f"--seeds takes integers from 0 to 2**32 - 1, not {seed}.")
    require(args.minutes >= 5, "--minutes must be at least 5: a job stops to save 90 to 150 seconds before its limit.")
    require(args.slurm or not (args.sbatch or args.wait), "--sbatch and --wait need --slurm.")
    slurm.parse_sbatch_options(args.sbatch)
    require(args.dry_run or not args.slurm or shutil.which("sbatch"), "--slurm needs sbatch, which is not on the PATH.")


def make_options(args: Args, studies: list[Study]) -> Options:
    options = Options(
        runs_dir=args.runs_dir.expanduser().resolve(),
        tasks=args.tasks,
        seeds=tuple(dict.fromkeys(args.seeds)),
        seeds_per_job=args.seeds_per_job,
        scale=round(args.scale / SCALE_STEP) * SCALE_STEP,
        settings=sweeps.parse_settings(args.set),
        dataset=resolve_dataset(args.dataset, Path.cwd()),
        arms=args.arms,
        resume_changed_code=args.resume_changed_code,
    )
    if args.dataset not in (None, "random"):
        envs = {task.env for study in studies for task in select_tasks(study, options)}
        require(len(envs) == 1, f"{args.dataset} is the dataset of one task: name that task with --tasks.")
    return options


def collect_cells(studies: list[Study], options: Options) -> list[Cell]:
    cells = [cell for study in studies for cell in make_cells(study, options)]
    require(cells, "None of these arms runs on any of these tasks.")
    return cells


def make_generate_commands(cells: list[Cell]) -> list[list[str]]:
    """Return the commands that generate the missing datasets."""
    commands = {}
    for task in (cell.task for cell in cells if is_dataset_missing(cell.task)):
        require(task.generate, f"The dataset {task.dataset} of {task.name} is not a file.")
        dataset_name = str(task.env).partition("-singletask")[0]  # An OGBench task is named after its dataset.
        commands[task.dataset] = [sys.executable, "-m", "d4rl_lite", "generate", dataset_name, str(task.dataset)]
    return list(commands.values())


def generate_dataset(command: list[str]) -> None:
    print(f"# {shlex.join(command)}", flush=True)
    Path(command[-1]).parent.mkdir(parents=True, exist_ok=True)
    require(subprocess.run(command).returncode == 0, f"{command[-1]} was not generated.")


def describe_cost(jobs: list[Job]) -> str:
    total = sum(job.count_updates() for job in jobs)
    unbranched = sum(job.count_updates(with_branching=False) for job in jobs if job.is_arm)
    savings = f"Branching saves {unbranched - total:,} of {unbranched:,}."
    return f"{len(jobs):,} commands and {total:,} updates in all. {savings}"


def find_pending_jobs(jobs: list[Job], options: Options) -> tuple[list[Job], list[Job]]:
    """Return the jobs that verify finished runs, and the jobs that have unfinished seeds."""
    for job in jobs:
        if job.is_arm:
            reuse.reuse_compatible_runs(job)
    verification_jobs = []
    if not options.resume_changed_code:
        jobs_and_parents = list(dict.fromkeys([*jobs, *(job.parent for job in jobs if job.parent)]))
        fingerprints.check_sources(jobs_and_parents)
        verification_jobs = fingerprints.make_verification_jobs(jobs_and_parents)
    return verification_jobs, reuse.drop_finished_seeds(jobs)


def run_locally(args: Args, jobs: list[Job], log_directory: Path, printer: WarningPrinter) -> list[Job]:
    """Run `jobs` on this machine, and return the unfinished ones."""
    if not jobs:
        return []
    machine = detect_machine()
    return local.run_jobs(jobs, log_directory, machine, args.workers or machine.max_workers, printer.print_new_warnings)


def run_on_slurm(args: Args, jobs: list[Job], log_directory: Path, printer: WarningPrinter) -> list[Job]:
    """Submit `jobs`. With --wait, return those that are unfinished when the Slurm jobs have ended."""
    job_ids = slurm.submit_jobs(jobs, log_directory, args.minutes, slurm.parse_sbatch_options(args.sbatch))
    if not args.wait:
        return []
    slurm.wait_for_jobs(job_ids)
    printer.print_new_warnings(jobs)
    narrowed_jobs = [dataclasses.replace(job, seeds=tuple(sorted(job.find_unfinished_seeds()))) for job in jobs]
    return [job for job in narrowed_jobs if job.seeds]


def verify_finished_runs(args: Args, jobs: list[Job], log_directory: Path, printer: WarningPrinter) -> None:
    if jobs:
        print("# Checking that the finished runs match your current code and data.", flush=True)
    failed_jobs = run_locally(args, jobs, log_directory, printer)
    require(
        not failed_jobs,
        "Nothing was started, because these finished runs could not be verified. If your code or data has changed, "
        f"give a new --runs-dir. To keep the runs anyway, give --resume-changed-code.{format_job_list(failed_jobs)}",
    )


def print_commands(generate_commands: list[list[str]], verification_jobs: list[Job], jobs: list[Job]) -> None:
    if generate_commands:
        print("# A directory's name depends on its dataset, so the commands that need these files are not listed.")
    for command in generate_commands:
        print(shlex.join(["mkdir", "-p", str(Path(command[-1]).parent)]), "&&", shlex.join(command))
    if verification_jobs:
        print("# These have finished. They fail if your code or data has changed since.")
    for job in verification_jobs:
        print(*job.format_shell_lines(), "|| exit")
    for job in jobs:
        print(*job.format_shell_lines(), sep="\n")


def main(args: Args) -> None:
    studies_by_name = load_studies(args.studies)
    studies = list(studies_by_name.values())
    check_args(args)
    options = make_options(args, studies)
    check_names(studies, options)
    for study in studies:
        make_cells(study, select_whole_study(study, options))  # Validates the parts that were not selected, too.
    cells = collect_cells(studies, options)
    for line in describe_unused_flags(cells, options):
        print(line, file=sys.stderr)
    generate_commands = make_generate_commands(cells)
    if generate_commands and not args.dry_run:
        for command in generate_commands:
            generate_dataset(command)
        cells = collect_cells(studies, options)

    jobs = plan_cells([cell for cell in cells if not is_dataset_missing(cell.task)], options.seeds_per_job)
    cost = describe_cost(jobs)
    printer = WarningPrinter()
    printer.print_new_warnings(jobs)
    verification_jobs, jobs = find_pending_jobs(jobs, options)
    print(f"# {cost} {len(jobs):,} commands have work left.", flush=True)
    if args.dry_run:
        print_commands(generate_commands, verification_jobs, jobs)
        return

    verify_finished_runs(args, verification_jobs, options.runs_dir / "logs", printer)
    for name, study in studies_by_name.items():
        write_manifest(name, study, options)
    for job in jobs:
        reuse.copy_shorter_runs(job)
    log_directory = options.runs_dir / ("slurm" if args.slurm else "logs")
    run_jobs = run_on_slurm if args.slurm else run_locally
    failed_jobs = run_jobs(args, jobs, log_directory, printer)
    require(
        not failed_jobs,
        f"These did not finish; the same command resumes them. Logs are in {log_directory}."
        f"{format_job_list(failed_jobs)}",
    )
    report_command = ["python", "-m", "experiments.report", str(args.runs_dir), "--out", "report"]
    print(f"For the tables and figures: {shlex.join(report_command)}")


if __name__ == "__main__":
    try:
        description = f"{Args.__doc__}\n\nStudies: {', '.join(STUDIES)}."
        main(tyro.cli(Args, prog="python -m experiments.launch", description=description))
    except (UsageError, DatasetError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
