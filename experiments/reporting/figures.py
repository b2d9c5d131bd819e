"""Choose a comparison's figures, and lay out their panels, legend and caption."""

import dataclasses
import io
import itertools
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from experiments.reporting import aggregates
from experiments.reporting.comparisons import Comparison
from experiments.reporting.entries import group_by
from experiments.reporting.labels import join_labels, make_file_name
from experiments.reporting.panels import KINDS, PAPER_LABEL, UNFINISHED_SUFFIX, Panel, Plotter, make_metric_plotters
from experiments.reporting.statistics import BAND_DESCRIPTIONS, Band
from experiments.studies import STUDIES

STYLE: Any = {
    "text.parse_math": False,  # A $ in a name is text.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # Otherwise each panel's ticks are measured to position its title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
}
DEFAULT_KINDS = ("score", "plasticity", "wall-clock")
ARMS_PER_FIGURE = 8
# These six are from Okabe and Ito's colour-blind-safe palette.
BLUE, RED, GREEN, PINK, ORANGE, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
PALETTE = [GREEN, PINK, "0.25", SKY, ORANGE, BLUE, RED, "indigo", "olive", "saddlebrown", "0.6", "maroon", "tan"]
FIXED_COLORS = {"IQL": BLUE, "IQL + REFIT": RED, "IQL + OPT": GREEN, "IQL + Reset": PINK}
FIXED_COLORS |= {"Cal-QL": SKY, "Cal-QL + REFIT": ORANGE, "WSRL": "indigo", "WSRL + REFIT": "olive", "RLPD": "0.25"}
SWEEP_COLORMAPS = {"IQL": "Blues", "IQL + REFIT": "Oranges"}
# Margins around a panel, in inches. Matplotlib's automatic layout would take most of the report's time.
Y_LABEL_WIDTH, DIGIT_WIDTH, RIGHT_MARGIN = 0.4, 0.085, 0.2
TOP_MARGIN, BOTTOM_MARGIN, LINE_HEIGHT = 0.12, 0.5, 0.19


class FigureSpec(NamedTuple):
    name: str
    plotters: list[Plotter]
    comparison: Comparison
    arms: list[str]
    is_sweep: bool = False
    """Whether the variants of a method are ordered, and drawn as shades of one colour."""


@dataclasses.dataclass(frozen=True)
class FigureOptions:
    band: Band = "std"
    online_only: bool = False
    has_caption: bool = True


DEFAULT_OPTIONS = FigureOptions()


def get_metric_figure_name(metric: str) -> str:
    if re.fullmatch(r"[a-z0-9_/]{1,80}", metric):
        return f"metric-{metric.replace('/', '-')}"
    return make_file_name(f"metric {metric}", metric)


def plan_figures(comparison: Comparison, metrics: tuple[str, ...] = ()) -> Iterator[FigureSpec]:
    plotters_by_name = {}
    if comparison.builtin_study:
        for figure in STUDIES[comparison.builtin_study].figures:
            arms = [arm.name for arm in figure.arms] if figure.arms else comparison.arms
            yield FigureSpec(figure.name, KINDS[figure.kind], comparison, arms, figure.sweep)
    else:
        plotters_by_name = {name: KINDS[name] for name in DEFAULT_KINDS}
    if len(aggregates.get_normalized_tasks(comparison)) > 1:
        plotters_by_name["aggregate"] = KINDS["aggregate"]
    plotters_by_name |= {get_metric_figure_name(metric): make_metric_plotters(metric) for metric in metrics}
    for page, arms_on_page in enumerate(itertools.batched(comparison.arms, ARMS_PER_FIGURE, strict=False), 1):
        for name, plotters in plotters_by_name.items():
            yield FigureSpec(name if page == 1 else f"{name}-{page}", plotters, comparison, list(arms_on_page))


def choose_colors(spec: FigureSpec) -> dict[str, Any]:
    """Assign colours over all the comparison's arms where the palette allows, so that an arm keeps its colour."""
    arms = spec.comparison.arms if len(spec.comparison.arms) <= len(PALETTE) else spec.arms
    reserved_colors = [FIXED_COLORS.get(arm) for arm in arms]
    free_colors = itertools.cycle(color for color in PALETTE if color not in reserved_colors)
    colors: dict[str, Any] = {arm: FIXED_COLORS.get(arm) or next(free_colors) for arm in arms}
    for variants in group_by(arms if spec.is_sweep else [], lambda arm: arm.partition(",")[0]):
        if colormap := SWEEP_COLORMAPS.get(variants[0].partition(",")[0]):
            colors |= dict(zip(variants, matplotlib.colormaps[colormap](np.linspace(0.38, 0.92, len(variants)))))
    return {arm: colors[arm] for arm in spec.arms}


def get_legend_label(comparison: Comparison, tasks: list[str], name: str, is_aggregate: bool) -> str:
    """Append the number of finished seeds, as a range if it differs by task, and the number of diverged runs."""
    arm = name if name in comparison.arms else name.removesuffix(UNFINISHED_SUFFIX)
    seed_counts = sorted({len(comparison.get_finished_runs(task, name)) for task in tasks} - {0})
    notes = []
    if len(seed_counts) > 1 and not is_aggregate:
        notes.append(f"{seed_counts[0]} to {seed_counts[-1]} seeds")
    elif seed_counts:
        notes.append("1 seed" if seed_counts[0] == 1 else f"{seed_counts[0]} seeds")
    if diverged_count := sum(len(comparison.get_diverged_seeds(task, arm)) for task in tasks):
        notes.append(f"{diverged_count} diverged")
    return f"{name} ({', '.join(notes)})" if notes else name


def add_legend(figure: Figure, spec: FigureSpec, tasks: list[str]) -> float:
    """Return the legend's height in inches, or 0 if no arm was drawn."""
    artists: list[Any] = [artist for axes in figure.axes for artist in (*axes.lines, *axes.containers)]
    artists_by_label = {artist.get_label(): artist for artist in artists}
    names = [*(name for arm in spec.arms for name in (arm, arm + UNFINISHED_SUFFIX)), PAPER_LABEL]
    names = [name for name in names if name in artists_by_label]
    if not names:
        return 0
    width = figure.get_figwidth()
    is_aggregate = spec.plotters == KINDS["aggregate"]
    labels = [get_legend_label(spec.comparison, tasks, name, is_aggregate) for name in names]
    labels = [textwrap.fill(label, int(width * 11)) for label in labels]
    max_column_count = max(1, min(len(names), int(width / (0.062 * max(map(len, labels)) + 0.65))))
    row_count = math.ceil(len(names) / max_column_count)
    handles = [artists_by_label[name] for name in names]
    column_count = math.ceil(len(names) / row_count)
    legend = figure.legend(handles, labels, loc="lower center", ncols=column_count, borderaxespad=0.2)
    return legend.get_window_extent().height / figure.dpi + 0.05


def arrange_panels(figure: Figure, row_count: int, column_count: int, top: float, bottom: float) -> None:
    """Size the figure and position its panels, leaving `top` and `bottom` inches free."""
    above = TOP_MARGIN + LINE_HEIGHT * max(axes.get_title().count("\n") + 1 for axes in figure.axes)
    below = BOTTOM_MARGIN
    if rotated_labels := [label for label in figure.axes[0].get_xticklabels() if label.get_rotation()]:
        below = 0.15 + max(label.get_window_extent().height for label in rotated_labels) / figure.dpi
    panel_height = 2.7 if len(figure.axes) == 1 else 2.0
    width = figure.get_figwidth()
    height = top + row_count * (above + panel_height + below) + bottom
    figure.set_figheight(height)
    hspace = (above + below) / panel_height
    figure.subplots_adjust(top=1 - (top + above) / height, bottom=(bottom + below) / height, hspace=hspace)
    # A panel's ticks depend on its height, so they are known only now.
    digit_count = max(len(label.get_text()) for axes in figure.axes for label in axes.get_yticklabels())
    left = Y_LABEL_WIDTH + DIGIT_WIDTH * digit_count
    wspace = (left + RIGHT_MARGIN) / (width / column_count - left - RIGHT_MARGIN)
    figure.subplots_adjust(left=left / width, right=1 - RIGHT_MARGIN / width, wspace=wspace)


def draw_figure(spec: FigureSpec, options: FigureOptions = DEFAULT_OPTIONS) -> Figure | None:
    """Return None if the runs have no data for this figure."""
    comparison, colors = spec.comparison, choose_colors(spec)
    if spec.plotters == KINDS["aggregate"]:
        tasks = aggregates.get_normalized_tasks(comparison)
        titles = [f"Aggregate over {len(tasks)} tasks"]
        band_description = "IQM and 95% stratified bootstrap interval"
    else:
        tasks = [task for task in comparison.tasks if any(comparison.get_runs(task, arm) for arm in spec.arms)]
        titles = tasks
        band_description = BAND_DESCRIPTIONS[options.band]
    panels = list(itertools.product(titles, spec.plotters))
    if not panels:
        return None
    column_count = 3 if len(spec.plotters) > 1 or len(panels) in (5, 6, 9) else min(len(panels), 4)
    row_count = math.ceil(len(panels) / column_count)
    width = max(6.8, 3.5 * column_count)
    figure = Figure((width, 1))
    grid = figure.add_gridspec(row_count, column_count)
    for index, (title, plot) in enumerate(panels):
        axes = figure.add_subplot(grid[index], title=textwrap.fill(title, int((width / column_count - 0.9) * 11.5)))
        plot(Panel(axes, comparison, title, colors, options.band, options.online_only))
    legend_height = add_legend(figure, spec, tasks)
    if not legend_height:
        return None
    has_bands = any(axes.collections for axes in figure.axes)
    caption = join_labels(comparison.label, band_description if has_bands else "")
    caption_lines = textwrap.wrap(caption, int(width * 13)) if options.has_caption else []
    arrange_panels(figure, row_count, column_count, LINE_HEIGHT * len(caption_lines), legend_height)
    if caption_lines:
        figure.suptitle("\n".join(caption_lines), y=1 - 0.06 / figure.get_figheight(), fontsize=9, color="0.25")
    return figure


def render_figure(spec: FigureSpec, file_format: str, options: FigureOptions = DEFAULT_OPTIONS) -> bytes | None:
    """Return the image file's content, or None if the runs have no data for this figure."""
    with matplotlib.rc_context(STYLE):
        figure = draw_figure(spec, options)
        if figure is None:
            return None
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format)
    return buffer.getvalue()
