"""Regenerate the tables and the figures of docs/results.md from results/runs: `python results/rebuild.py`."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

import numpy as np

from experiments.reporting import figures, formats, paper, statistics
from experiments.reporting.catalog import read_catalog
from experiments.reporting.comparisons import Comparison
from experiments.reporting.labels import format_count
from experiments.reporting.panels import KINDS
from experiments.runs import Run, find_runs

RUNS = Path(__file__).parent / "runs"
DOCS = Path(__file__).parent.parent / "docs"
# HalfCheetah's runs at a constant learning rate, in RUNS/full. The study's own run of an arm takes precedence.
CONSTANT_RATE_ARMS = {"IQL": "iql", "IQL + REFIT": "refit", "IQL + Reset": "reset", "IQL + std reset": "reset-std"}
# The paper does not state its learning rate schedule, so the cosine arm is compared with its REFIT too.
PAPER_ARM_NAMES = {"IQL + REFIT, cosine": "IQL + REFIT"}
# The arms below the paper's budget, by directory in RUNS.
SHORT_ARMS = {
    "fifth/iql": "IQL",
    "fifth/refit": "IQL + REFIT",
    "antmaze/iql": "IQL",
    "antmaze/refit": "IQL + REFIT",
}


def get_backbone(arm: str) -> str:
    return arm.partition(" + ")[0]


def format_interval(differences: list[float]) -> str:
    return "{:+.1f} [{:.1f}, {:.1f}]".format(*statistics.compute_t_interval(differences)) if differences else ""


def get_scores_by_seed(study: Comparison, task: str, arm: str, phase: str) -> dict[int, float]:
    """The final return of `phase`, as a percentage of the highest possible one."""
    _, highest_return = study.reference_returns[task]
    return {run.seed: 100 * run.get_final_value(phase) / highest_return for run in study.get_finished_runs(task, arm)}


def build_laptop_table(study: Comparison) -> formats.Table:
    lines = [["Task", "Arm", "Offline", "Final", "Final − offline", "Final − backbone's"]]
    for task, arm in itertools.product(study.tasks, study.arms):
        offline, final = (get_scores_by_seed(study, task, arm, phase) for phase in ("offline", "online"))
        if not final:
            continue
        backbone = get_scores_by_seed(study, task, get_backbone(arm), "online") if arm != get_backbone(arm) else {}
        means = [f"{np.mean(list(scores.values())):.1f}" for scores in (offline, final)]
        gains = [final[seed] - offline[seed] for seed in final]
        differences = [final[seed] - backbone[seed] for seed in final if seed in backbone]
        lines.append([task, arm, *means, format_interval(gains), format_interval(differences)])
    return formats.Table("", "", lines, [])


def split_by_backbone(study: Comparison) -> Comparison:
    """Give each backbone's arms their own panel of each task. RLPD shares that of WSRL."""
    cells = {}
    for (task, arm), runs in study.cells.items():
        backbone = get_backbone(arm) if arm.startswith(("IQL", "Cal-QL")) else "WSRL and RLPD"
        cells[f"{task}: {backbone}", arm] = runs
    return dataclasses.replace(study, tasks=list(dict.fromkeys(panel for panel, _ in cells)), cells=cells)


def read_paper_budget_study() -> Comparison:
    (study,) = read_catalog(RUNS / "paper-budget").custom_studies
    cells = dict(study.cells)
    for arm, directory in CONSTANT_RATE_ARMS.items():
        cells.setdefault(("halfcheetah-random-v2", arm), find_runs(RUNS / "full" / directory)[0])
    return dataclasses.replace(study, arms=list(dict.fromkeys([*study.arms, *CONSTANT_RATE_ARMS])), cells=cells)


def format_score(mean: float, std: float) -> str:
    return " ± ".join(f"{value:.1f}" for value in (mean, std) if math.isfinite(value))


def format_phase_score(runs: list[Run], phase: str) -> str:
    return format_score(*statistics.compute_mean_and_std([run.get_final_value(phase) for run in runs]))


def build_paper_budget_table(study: Comparison) -> formats.Table:
    lines = [["Task", "Arm", "Seeds", "Offline", "Online mean", "Final", "Paper"]]
    for task in study.tasks:
        for arm in study.arms:
            if runs := study.get_finished_runs(task, arm):
                online_mean = format_score(*statistics.compute_mean_and_std(study.get_scores(task, arm, "online_mean")))
                scores = format_phase_score(runs, "offline"), online_mean, format_phase_score(runs, "online")
                paper_score = format_score(*paper.get_score(PAPER_ARM_NAMES.get(arm, arm), task))
                lines.append([task, arm, str(len(runs)), *scores, paper_score])
    return formats.Table("", "", lines, [])


def build_short_runs_table() -> formats.Table:
    lines = [["Task", "Arm", "Steps", "Seeds", "Offline", "Distilled", "Final"]]
    for directory, arm in SHORT_ARMS.items():
        runs, _ = find_runs(RUNS / directory)
        phases = [phase for phase in ("offline", "distill", "online") if runs[0].get_final_record(phase)]
        steps = "/".join(format_count(runs[0].config[f"{phase}_steps"]) for phase in phases)
        scores = [format_phase_score(runs, phase) for phase in ("offline", "distill", "online")]
        lines.append([runs[0].config["env"], arm, steps, str(len(runs)), *scores])
    return formats.Table("", "", lines, [])


def replace_table(text: str, name: str, table: formats.Table) -> str:
    """Replace the Markdown table that follows the line `<!--table:NAME-->`."""
    pattern = rf"(<!--table:{name}-->\n\n)(?:\|.*\n)+"
    text, count = re.subn(pattern, lambda match: match[1] + formats.format_markdown(table), text)
    if count != 1:
        raise ValueError(f"Expected one table after <!--table:{name}-->, found {count}.")
    return text


def write_figure(name: str, study: Comparison, options: figures.FigureOptions) -> None:
    spec = figures.FigureSpec(name, KINDS["score"], study, study.arms)
    if image := figures.render_figure(spec, "png", options):
        (DOCS / "figures" / f"{name}.png").write_bytes(image)


def rebuild_docs() -> None:
    (laptop_study,) = read_catalog(RUNS / "laptop").custom_studies
    paper_study, page = read_paper_budget_study(), DOCS / "results.md"
    text = replace_table(page.read_text(encoding="utf-8"), "laptop", build_laptop_table(laptop_study))
    text = replace_table(text, "paper-budget", build_paper_budget_table(paper_study))
    page.write_text(replace_table(text, "short", build_short_runs_table()), encoding="utf-8")
    write_figure(
        "laptop", split_by_backbone(laptop_study), figures.FigureOptions("sem", online_only=True, has_caption=False)
    )
    write_figure("results", paper_study, figures.FigureOptions(has_caption=False))


if __name__ == "__main__":
    rebuild_docs()
