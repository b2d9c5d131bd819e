"""Draw one panel of a figure: curves, bars or a scatter plot for one task, or the aggregate curve over tasks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from experiments.reporting import aggregates, paper, statistics
from experiments.reporting.comparisons import Comparison
from experiments.reporting.labels import format_count
from experiments.reporting.statistics import Band, Estimate
from experiments.runs import CurvePoint, Run

METRIC_LABELS = {
    "eval/score": "Score",
    "actor/fau": "Actor FAU",
    "actor/srank": "Actor SRank",
    "actor/weight_norm": "Actor weight norm",
}
PAPER_LABEL = "The paper"
UNFINISHED_SUFFIX = " (unfinished)"
SCALE_BREAK_ID = "scale-break"


@dataclass(frozen=True)
class Panel:
    """The axes to draw on, and what to draw."""

    axes: Axes
    comparison: Comparison
    task: str
    colors: dict[str, Any]
    """By arm, in drawing order."""
    band: Band
    online_only: bool


Plotter = Callable[[Panel], None]


def get_metric_label(panel: Panel, metric: str) -> str:
    runs = [run for arm in panel.colors for run in panel.comparison.get_runs(panel.task, arm)]
    if metric == "eval/score" and runs and all(map(aggregates.has_benchmark_score, runs)):
        return "Success rate (%)" if aggregates.is_ogbench(runs[0]) else "Normalised score"
    return METRIC_LABELS.get(metric, metric)


def align_curves(curves: list[dict]) -> tuple[list, np.ndarray]:
    """Return the points that all curves have, so that no seed drops out along the axis, and a (point, curve) array."""
    curves = [curve for curve in curves if curve]
    points = sorted(set.intersection(*map(set, curves))) if curves else []
    return points, np.array([[curve[point] for curve in curves] for point in points], float)


def plot_estimate(panel: Panel, arm: str, points: list, estimate: Estimate, is_finished: bool = True) -> None:
    steps = np.array([step for step, _ in points], float)
    panel.axes.plot(
        steps,
        estimate.value,
        color=panel.colors[arm],
        label=arm if is_finished else arm + UNFINISHED_SUFFIX,
        linewidth=1.4,
        linestyle="-" if is_finished else ":",
        marker="o" if len(steps) < 10 else "",
        markersize=3,
        # Arms share their offline curve. The first arm, usually the baseline, is drawn on top.
        zorder=3 - list(panel.colors).index(arm) / 1000,
    )
    if np.isfinite(estimate.low).all():
        panel.axes.fill_between(steps, estimate.low, estimate.high, color=panel.colors[arm], alpha=0.13, linewidth=0)


def plot_curves(metric: str, panel: Panel, online_only: bool = False) -> None:
    comparison, task = panel.comparison, panel.task
    runs_by_arm = {
        arm: comparison.get_finished_runs(task, arm) or comparison.get_runs(task, arm) for arm in panel.colors
    }
    all_runs = [run for runs in runs_by_arm.values() for run in runs]
    phases = {phase for run in all_runs for phase in run.last_records if run.get_series(metric, phase)}
    # A metric that only distillation or another intermediate phase logs is drawn over that phase's steps.
    intermediate_phase = None if phases & {"offline", "online"} else min(phases, default=None)
    online_only = online_only or panel.online_only or "offline" not in phases

    def get_curve(run: Run) -> dict[CurvePoint, float]:
        if intermediate_phase:
            return {(step, True): value for step, value in run.get_series(metric, intermediate_phase).items()}
        return {point: value for point, value in run.get_curve(metric).items() if point[1] or not online_only}

    budgets = set()
    for arm, runs in runs_by_arm.items():
        points, values = align_curves([get_curve(run) for run in runs])
        if not points:
            continue
        budget = (0 if online_only else runs[0].config["offline_steps"], runs[0].config["online_steps"])
        if intermediate_phase or any(budget):
            budgets.add(budget)
            plot_estimate(panel, arm, points, statistics.compute_band(values, panel.band), runs[0].is_finished)
    panel.axes.set_ylabel(get_metric_label(panel, metric))
    if budgets:
        format_step_axis(panel.axes, budgets)
    if intermediate_phase:
        panel.axes.set_xlabel(f"Steps of the {intermediate_phase} phase")


def convert_to_percent(curve: dict[CurvePoint, float], budget: tuple[int, int]) -> dict[tuple[Fraction, bool], float]:
    """Replace each step by its exact percentage of its phase's budget."""
    offline_steps, online_steps = budget
    return {
        (Fraction(100 * step, (online_steps if is_online else offline_steps) or 1), is_online): value
        for (step, is_online), value in curve.items()
    }


def plot_aggregate(panel: Panel) -> None:
    """Plot the IQM over tasks and seeds. Its band is always the stratified bootstrap interval."""
    comparison = panel.comparison
    tasks = aggregates.get_normalized_tasks(comparison)
    curves_by_arm = {arm: aggregates.get_balanced_curves(comparison, tasks, arm) for arm in panel.colors}
    budgets_by_arm = {}
    for arm in (arm for arm, curves in curves_by_arm.items() if curves):
        configs = [comparison.get_finished_runs(task, arm)[0].config for task in tasks]
        budgets_by_arm[arm] = [
            (0 if panel.online_only else config["offline_steps"], config["online_steps"]) for config in configs
        ]
    uses_percent = any(len(set(budgets)) > 1 for budgets in budgets_by_arm.values())
    for arm, budgets in budgets_by_arm.items():
        curves: list[dict] = []
        for task_curves, budget in zip(curves_by_arm[arm], budgets):
            for curve in task_curves:
                curve = {point: value for point, value in curve.items() if point[1] or not panel.online_only}
                curves.append(convert_to_percent(curve, budget) if uses_percent else curve)
        points, values = align_curves(curves)
        if points:
            estimate = statistics.compute_iqm(np.split(values, len(tasks), axis=1), statistics.REPEATED_RESAMPLE_COUNT)
            plot_estimate(panel, arm, points, estimate)
    panel.axes.set_ylabel("IQM of the normalised score")
    if uses_percent and panel.online_only:
        panel.axes.set_xlabel("Percent of each task's online budget")
    elif uses_percent:
        panel.axes.axvline(0, color="0.3", linestyle="--", linewidth=0.9, zorder=1)
        panel.axes.set_xlabel("Percent of each task's budget: offline (negative), then online")
    elif budgets_by_arm:
        format_step_axis(panel.axes, {budgets[0] for budgets in budgets_by_arm.values()})


def mark_scale_break(axes: Axes) -> None:
    """Draw // across the x axis at the offline-to-online transition."""
    for offset in (-0.012, 0.012):  # The transition is at the centre of the axis.
        x, y = 0.5 + offset + np.array([-0.01, 0.01]), [-0.025, 0.025]
        axes.plot(x, y, color="black", linewidth=1, transform=axes.transAxes, clip_on=False, gid=SCALE_BREAK_ID)


def format_step_axis(axes: Axes, budgets: set[tuple[int, int]]) -> None:
    """`budgets` holds the offline and online steps of each curve. The curves' x is 0 where online training starts."""
    offline_steps, online_steps = max(budgets)
    if offline_steps:
        axes.axvline(0, color="0.3", linestyle="--", linewidth=0.9, zorder=1)
    if len(budgets) > 1 or not offline_steps or not online_steps:
        origin = offline_steps if len(budgets) == 1 else 0
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: format_count(origin + step)))
        axes.set_xlabel(
            "Offline steps" if origin else "Online steps (negative: offline)" if offline_steps else "Online steps"
        )
        return

    def stretch_online_steps(factor: float, steps: np.ndarray) -> np.ndarray:
        return np.where(steps > 0, steps * factor, steps)

    # Each phase gets half of the width, as in the paper.
    factor = offline_steps / online_steps
    transforms = partial(stretch_online_steps, factor), partial(stretch_online_steps, 1 / factor)
    axes.set_xscale("function", functions=transforms)
    ticks = [-offline_steps, -(offline_steps // 2), 0, online_steps // 2, online_steps]
    axes.set_xticks(ticks, [format_count(offline_steps + tick) for tick in ticks])
    axes.set_xlim(-1.03 * offline_steps, 1.03 * online_steps)
    axes.axvspan(-1.03 * offline_steps, 0, color="0.96", linewidth=0, zorder=0)
    if offline_steps == online_steps:
        axes.set_xlabel("Steps: offline (shaded), then online")
    else:
        mark_scale_break(axes)
        axes.set_xlabel("Steps: offline (shaded) // online, rescaled")


def get_elapsed_seconds(run: Run) -> dict[float, float]:
    """Return `time/elapsed` by `total_step`."""
    return dict(run.metrics.reindex(columns=["total_step", "time/elapsed"]).dropna().to_numpy().tolist())


def plot_wall_clock(panel: Panel) -> None:
    axes = panel.axes
    totals: list[float] = []
    for arm, color in panel.colors.items():
        runs = panel.comparison.get_finished_runs(panel.task, arm)
        steps, values = align_curves([get_elapsed_seconds(run) for run in runs])
        if len(steps) < 2:
            continue
        seconds = values.mean(-1)
        axes.plot(steps, seconds, color=color, label=arm, linewidth=1.4, zorder=3 - len(totals) / 1000)
        start, stop = (runs[0].get_final_value(phase, "total_step") for phase in ("offline", "distill"))
        is_distilling = [start <= step <= stop for step in steps]
        axes.plot(np.compress(is_distilling, steps), seconds[is_distilling], color=color, linewidth=5, alpha=0.4)
        change = f" ({seconds[-1] / totals[0] - 1:+.1%})" if totals and totals[0] else ""
        position = (0.03, 0.97 - 0.065 * len(totals))
        axes.annotate(f"{seconds[-1]:,.1f} s{change}", position, xycoords="axes fraction", color=color, va="top")
        totals.append(seconds[-1])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: format_count(step)))
    axes.set(xlabel="Steps of all phases (thick: distillation)", ylabel="Wall-clock seconds", xlim=0, ylim=0)


def plot_bars(panel: Panel, values_by_arm: dict[str, list[float]], tick_labels: list[str]) -> None:
    axes = panel.axes
    decimals = statistics.choose_decimals([float(np.mean(values)) for values in values_by_arm.values() if values])
    for index, (arm, values) in enumerate(values_by_arm.items()):
        if values:
            mean, low, high = statistics.compute_band(values, panel.band)
            # Rounding can put the bootstrap interval of equal values just beside their mean.
            errors = np.maximum([[mean - low], [high - mean]], 0) if len(values) > 1 else None
            bars = axes.bar(index, mean, yerr=errors, error_kw={"linewidth": 0.8}, color=panel.colors[arm], label=arm)
            axes.bar_label(bars, [f"{mean:z.{decimals}f}"], fontsize=8, padding=2)
    axes.grid(False, axis="x")
    axes.margins(y=0.1)
    rotation: Any = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len(tick_labels) > 2 else {}
    axes.set_xticks(range(len(tick_labels)), tick_labels, **rotation)
    axes.set_xlim(-0.7, len(tick_labels) - 0.3)


def plot_final_scores(panel: Panel) -> None:
    comparison, task = panel.comparison, panel.task
    scores_by_arm = {arm: comparison.get_scores(task, arm) for arm in panel.colors}
    plot_bars(panel, scores_by_arm, [arm.partition(", ")[2] or arm for arm in panel.colors])
    for index, (arm, scores) in enumerate(scores_by_arm.items()):
        paper_score, _ = paper.get_comparable_score(comparison, task, arm, comparison.builtin_study)
        if scores and math.isfinite(paper_score):
            panel.axes.plot(index + 0.28, paper_score, "D", color="black", mfc="white", markersize=4, label=PAPER_LABEL)
    panel.axes.set_ylabel(get_metric_label(panel, "eval/score"))


def plot_score_drop(panel: Panel) -> None:
    """The arms come in pairs: unfrozen online, then kept frozen."""
    arms = list(panel.colors)
    differences = {
        frozen_arm: panel.comparison.get_paired_differences(panel.task, unfrozen_arm, frozen_arm)
        for unfrozen_arm, frozen_arm in zip(arms[::2], arms[1::2])
    }
    plot_bars(panel, differences, [arm.split(", ")[1] for arm in differences])
    panel.axes.axhline(0, color="0.3", linewidth=0.8)
    panel.axes.set_ylabel("Score lost by keeping the mask")


def plot_fau_against_gain(panel: Panel) -> None:
    axes = panel.axes
    faus, gains = [], []
    for arm, color in panel.colors.items():
        for run in panel.comparison.get_finished_runs(panel.task, arm):
            fau = run.get_curve("actor/fau").get((0, True), math.nan)
            gain = run.score - run.get_final_value("offline")
            if math.isfinite(fau + gain):
                axes.plot(fau, gain, "o", color=color, label=arm, markersize=4, alpha=0.8)
                faus.append(fau)
                gains.append(gain)
    correlation = statistics.compute_correlation(faus, gains)
    if math.isfinite(correlation):
        endpoints = [min(faus), max(faus)]
        axes.plot(endpoints, np.polyval(np.polyfit(faus, gains, 1), endpoints), "--", color="0.3", linewidth=0.9)
        axes.set_title(f"{panel.task}: r = {correlation:.2f} over {len(faus)} runs")
    axes.set(xlabel="Actor FAU at online step 0", ylabel="Final minus offline score")


def make_metric_plotters(metric: str, online_only: bool = False) -> list[Plotter]:
    return [partial(plot_curves, metric, online_only=online_only)]


# A kind of figure is the list of panels that it has for each task.
KINDS: dict[str, list[Plotter]] = {
    "score": make_metric_plotters("eval/score"),
    "fau": make_metric_plotters("actor/fau"),
    "srank": make_metric_plotters("actor/srank"),
    "weight-norm": make_metric_plotters("actor/weight_norm"),
    "online-score": make_metric_plotters("eval/score", online_only=True),
    "online-fau": make_metric_plotters("actor/fau", online_only=True),
    "wall-clock": [plot_wall_clock],
    "bars": [plot_final_scores],
    "drop": [plot_score_drop],
    "fau-gain": [plot_fau_against_gain],
    "aggregate": [plot_aggregate],
}
KINDS["plasticity"] = KINDS["fau"] + KINDS["srank"] + KINDS["weight-norm"]
