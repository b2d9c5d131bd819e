"""Load the metrics of a directory of runs as one pandas table."""

import os
import warnings
from pathlib import Path

import pandas as pd

from experiments.reporting.catalog import Assignment, read_catalog
from experiments.runs import Run

LABEL_COLUMNS = ("task", "arm", "seed", "phase", "step", "total_step", "run_directory", "is_final")
RUN_COLUMNS = ("task", "arm", "seed", "run_directory", "is_final")


def tabulate_run(run: Run, assignment: Assignment) -> pd.DataFrame:
    table = run.metrics.rename(columns={name: f"metric/{name}" for name in RUN_COLUMNS})
    is_last_step = (table["phase"] == "online") & (table["step"] == run.config["online_steps"])
    return table.assign(
        task=assignment.task,
        arm=assignment.arm,
        seed=run.seed,
        run_directory=str(run.directory),
        is_final=is_last_step & run.is_finished,
    )


def build_results_table(assignments: dict[Run, Assignment]) -> pd.DataFrame:
    tables = [tabulate_run(run, assignment) for run, assignment in assignments.items() if not run.metrics.empty]
    if not tables:
        return pd.DataFrame(columns=LABEL_COLUMNS).astype({"is_final": bool})
    table = pd.concat(tables, ignore_index=True)
    return table[[*LABEL_COLUMNS, *sorted(set(table.columns) - set(LABEL_COLUMNS))]]


def load_results(
    runs_directory: str | os.PathLike[str], study: str | None = None, pool_versions: bool = False
) -> pd.DataFrame:
    """Return one row per metrics record of every arm's runs under `runs_directory`.

    The columns are LABEL_COLUMNS and one per metric. `is_final` marks the last online record of a finished run.
    Runs share a `task` and an `arm` only if the report pools them. `study` selects one study's runs and names, and
    `pool_versions` is the report's --pool-versions. Unreadable runs and diverged seeds each cause a warning.
    """
    catalog = read_catalog(Path(runs_directory).expanduser(), pool_versions)
    assignments = catalog.assign_runs((study,) if study else ())
    divergences = [
        f"{run.directory} diverged, and has no final score: {run.error}" for run in catalog.runs if run.error
    ]
    for message in catalog.errors + divergences:
        warnings.warn(message, stacklevel=2)
    return build_results_table(assignments)
