"""The scores printed in the paper, read from paper.toml."""

import math
import tomllib
from pathlib import Path

from experiments.reporting.comparisons import Comparison
from experiments.studies import ARMS, BUDGETS

SECTIONS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CAPTIONS: dict[str, str] = SECTIONS.pop("captions")


def get_score(arm: str, row: str, study: str | None = None) -> tuple[float, float]:
    """Return the paper's mean and standard deviation, NaN where it gives none.

    `row` is a task, or one of the totals of `study`. If `study` is None, every table is searched.
    """
    for name, section in SECTIONS.items():
        if study in (None, name) and arm in section["arms"] and row in section["scores"]:
            mean, _, std = section["scores"][row][section["arms"].index(arm)].partition(" ± ")
            return float(mean), float(std or "nan")
    return math.nan, math.nan


def has_paper_budgets(comparison: Comparison, task: str = "", arm: str = "") -> bool:
    """Return whether the cell has runs, all with the paper's step counts. A built-in study is judged as a whole."""
    cells = comparison.cells if comparison.builtin_study else {(task, arm): comparison.get_runs(task, arm)}
    for (_, arm_name), runs in cells.items():
        expected = BUDGETS | (ARMS[arm_name].flags if arm_name in ARMS else {})
        for run in runs:
            used_names = (BUDGETS.keys() & run.config.keys()) - set(run.config["unused_flags"])
            if any(run.config[name] != expected[name] for name in used_names):
                return False
    return any(cells.values())


def get_comparable_score(comparison: Comparison, row: str, arm: str, study: str | None = None) -> tuple[float, float]:
    """Return `get_score` if the runs have the paper's budgets, and otherwise NaN."""
    return get_score(arm, row, study) if has_paper_budgets(comparison, row, arm) else (math.nan, math.nan)
