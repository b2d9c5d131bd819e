"""The tables of a comparison. Each column has one precision."""

import itertools
import math
from typing import Any

from experiments.reporting import aggregates, paper, statistics
from experiments.reporting.comparisons import Comparison, Measure, filter_finite
from experiments.reporting.entries import group_by
from experiments.reporting.formats import Table
from experiments.studies import STUDIES

Row = dict[str, Any]  # A row of a table's CSV file.
MEASURE_PREFIXES: dict[Measure, str] = {"score": "", "online_mean": "online_"}
ONLINE_MEAN_CAPTION = "Online mean: the area under the online curve, divided by its steps."
SEED_COUNT_CAPTION = "The number of seeds is in brackets."


def format_number(value: float, decimals: int) -> str:
    return "" if math.isnan(value) else f"{value:z.{decimals}f}"


def format_mean_and_std(row: Row, prefix: str, decimals: int) -> str:
    parts = [format_number(row[f"{prefix}mean"], decimals), format_number(row[f"{prefix}std"], decimals)]
    return " ± ".join(filter(None, parts))


def format_interval(low: float, high: float, decimals: int) -> str:
    return "" if math.isnan(low) else f"{format_number(low, decimals)} to {format_number(high, decimals)}"


def choose_column_decimals(rows: list[Row], prefix: str) -> int:
    """Return the most decimals that any task needs. Only means of the same task must stay distinct."""
    decimals = [1]
    for group in group_by(rows, lambda row: row["task"]):
        means, stds = [row[f"{prefix}mean"] for row in group], [row[f"{prefix}std"] for row in group]
        decimals.append(statistics.choose_decimals(means, stds))
    return max(decimals)


def drop_empty_columns(lines: list[list[str]]) -> list[list[str]]:
    return [list(line) for line in zip(*(column for column in zip(*lines) if any(column[1:])))]


def describe_diverged_seeds(comparison: Comparison) -> str:
    descriptions = []
    for task, arm in itertools.product(comparison.tasks, comparison.arms):
        if seeds := comparison.get_diverged_seeds(task, arm):
            descriptions.append(f"{arm} on {task}, seed {', '.join(map(str, seeds))}")
    return f"Diverged and excluded: {'; '.join(descriptions)}." if descriptions else ""


def build_score_row(comparison: Comparison, name: str, arm: str, summed_tasks: list[str] | None = None) -> Row:
    """Return the scores on the task `name`, or their total over `summed_tasks`, which is NaN if one has no result."""
    row: Row = {"setting": comparison.label, "task": name, "arm": arm}
    for measure, prefix in MEASURE_PREFIXES.items():
        scores = [comparison.get_scores(task, arm, measure) for task in summed_tasks or [name]]
        row[f"{prefix}mean"] = sum(statistics.compute_mean_and_std(task_scores)[0] for task_scores in scores)
        row[f"{prefix}std"] = math.nan if summed_tasks else statistics.compute_mean_and_std(scores[0])[1]
        row[f"{prefix}seeds"] = None if summed_tasks else len(scores[0])
    row["diverged"] = sum(len(comparison.get_diverged_seeds(task, arm)) for task in summed_tasks or [name])
    study = comparison.builtin_study if summed_tasks else None
    row["paper_mean"], row["paper_std"] = paper.get_comparable_score(comparison, name, arm, study)
    return row


def build_score_caption(comparison: Comparison, rows: list[Row]) -> str:
    episode_counts = set(filter_finite(run.get_final_value("online", "eval/episodes") for run in comparison.all_runs))
    caption = "Final score: mean ± standard deviation over finished seeds"
    if episode_counts:
        caption += f", from {' or '.join(format_number(count, 0) for count in sorted(episode_counts))} episodes each"
    if not comparison.has_paper_setting and filter_finite(row["paper_mean"] for row in rows):
        caption += ". The paper's scores are for its own data and settings"
    return f"{caption}."


def build_study_rows(comparison: Comparison) -> list[Row]:
    """Return a row per arm for the study's tasks, then for the totals that some arm has, then for other tasks."""
    study = STUDIES[str(comparison.builtin_study)]
    names: dict[str, list[str] | None] = {task: None for task in comparison.tasks if task in study.tasks}
    if len(names) > 1:
        names |= study.subtotals | {"Total": study.tasks}
    names |= {task: None for task in comparison.tasks if task not in study.tasks}
    rows = []
    for name, summed_tasks in names.items():
        arm_rows = [build_score_row(comparison, name, arm, summed_tasks) for arm in comparison.arms]
        if summed_tasks is None or filter_finite(row["mean"] for row in arm_rows):
            rows += arm_rows
    return rows


def format_study_cell(row: Row, prefix: str, decimals: int) -> str:
    notes = [str(row[f"{prefix}seeds"])] if row[f"{prefix}seeds"] else []
    if row["diverged"]:
        notes.append(f"{row['diverged']} diverged")
    scores = format_mean_and_std(row, prefix, decimals)
    return f"{scores} ({'; '.join(notes)})".lstrip() if notes else scores


def build_study_table(comparison: Comparison) -> Table:
    """Return the paper's layout: a column per arm, with the paper's scores under each task's."""
    rows = build_study_rows(comparison)
    decimals = choose_column_decimals(rows, "")
    lines = [["Task", "Source", *comparison.arms]]
    for group in group_by(rows, lambda row: row["task"]):
        lines.append([group[0]["task"], "ours", *(format_study_cell(row, "", decimals) for row in group)])
        paper_cells = [format_mean_and_std(row, "paper_", 1) for row in group]
        if any(paper_cells):
            lines.append(["", "paper", *paper_cells])
    caption = f"{build_score_caption(comparison, rows)} {SEED_COUNT_CAPTION}"
    if all(line[1] != "paper" for line in lines):
        return Table("", caption, [[task, *cells] for task, _, *cells in lines], rows, 1)
    return Table("", caption, lines, rows)


def build_study_online_table(comparison: Comparison) -> Table:
    rows = build_study_rows(comparison)
    decimals = choose_column_decimals(rows, "online_")
    columns = ("setting", "task", "arm", "online_mean", "online_std", "online_seeds", "diverged")
    lines, online_rows = [["Task", *comparison.arms]], []
    for group in group_by(rows, lambda row: row["task"]):
        if filter_finite(row["online_mean"] for row in group):
            lines.append([group[0]["task"], *(format_study_cell(row, "online_", decimals) for row in group)])
            online_rows += [{name: row[name] for name in columns} for row in group]
    return Table("-online", f"{ONLINE_MEAN_CAPTION} {SEED_COUNT_CAPTION}", lines, online_rows, 1)


def build_phase_row(comparison: Comparison, task: str, arm: str) -> Row:
    runs, finished_runs = comparison.get_runs(task, arm), comparison.get_finished_runs(task, arm)
    row = build_score_row(comparison, task, arm)
    seeds = {run.seed for run in runs} | comparison.planned_seeds.get((task, arm), set())
    seeds.update(comparison.get_diverged_seeds(task, arm))
    row |= {"finished": len(finished_runs), "unfinished": len(seeds) - len(finished_runs)}
    for phase in ("offline", "distill"):
        scores = filter_finite(run.get_final_value(phase) for run in finished_runs or runs)
        row[f"{phase}_mean"], row[f"{phase}_std"] = statistics.compute_mean_and_std(scores)
    durations = [run.get_final_value("online", "time/elapsed") for run in finished_runs]
    row["seconds"] = statistics.compute_mean_and_std(durations)[0]
    return row


def build_phase_table(comparison: Comparison) -> Table:
    """Return a row per task and arm, with the score after each phase."""
    cells = itertools.product(comparison.tasks, comparison.arms)
    known_cells = comparison.cells.keys() | comparison.planned_seeds.keys()
    rows = [build_phase_row(comparison, *cell) for cell in cells if cell in known_cells]
    decimals = {prefix: choose_column_decimals(rows, prefix) for prefix in ("offline_", "distill_", "", "online_")}
    lines = [["Task", "Arm", "Offline", "Distilled", "Final", "Online mean", "Seeds", "Paper", "Seconds"]]
    for row in rows:
        scores = [format_mean_and_std(row, prefix, decimals[prefix]) for prefix in decimals]
        included_count, total_count = row["seeds"] or row["finished"], row["finished"] + row["unfinished"]
        seeds = str(total_count) if included_count == total_count else f"{included_count} of {total_count}"
        if row["diverged"]:
            seeds += f" ({row['diverged']} diverged)"
        if 0 < row["online_seeds"] < included_count:
            scores[-1] += f" ({row['online_seeds']})"
        seconds = "" if math.isnan(row["seconds"]) else f"{row['seconds']:,.0f}"
        lines.append([row["task"], row["arm"], *scores, seeds, format_mean_and_std(row, "paper_", 1), seconds])
    lines = drop_empty_columns(lines)
    caption = build_score_caption(comparison, rows)
    if lines and "Online mean" in lines[0]:
        caption += f" {ONLINE_MEAN_CAPTION}"
    return Table("", caption, lines, rows)


def describe_iqm_exclusions(comparison: Comparison) -> str:
    scored_tasks = aggregates.get_scored_tasks(comparison)
    normalized_tasks = aggregates.get_normalized_tasks(comparison)
    excluded_tasks = [task for task in scored_tasks if task not in normalized_tasks]
    if len(scored_tasks) < 2 or not excluded_tasks:
        return ""
    return (
        f"The IQM excludes {'; '.join(excluded_tasks)}. It pools only tasks with one code version and a normalised "
        "score, which a study file's reference_returns can supply."
    )


def build_iqm_table(comparison: Comparison) -> Table:
    tasks = aggregates.get_scored_tasks(comparison)
    normalized_tasks = aggregates.get_normalized_tasks(comparison)
    if len(tasks) > 1:
        tasks = normalized_tasks
    rows: list[Row] = []
    for arm in comparison.arms:
        curves_by_task = aggregates.get_balanced_curves(comparison, tasks, arm)
        scores = [[curve[max(curve)] for curve in curves] for curves in curves_by_task]
        if sum(map(len, scores)) > 1:
            iqm, low, high = map(float, statistics.compute_iqm(scores))
            row: Row = {"setting": comparison.label, "arm": arm, "iqm": iqm, "low": low, "high": high}
            rows.append(row | {"tasks": len(tasks), "seeds": len(scores[0])})
    decimals = statistics.choose_decimals([row["iqm"] for row in rows], [row["high"] - row["low"] for row in rows])
    lines = [["Arm", "IQM", "95% interval", "Seeds per task"]]
    for row in rows:
        interval = format_interval(row["low"], row["high"], decimals)
        lines.append([row["arm"], format_number(row["iqm"], decimals), interval, str(row["seeds"])])
    scope = tasks[0] if len(tasks) == 1 else f"{len(tasks)} tasks, for the arms that have results on all of them"
    score_name = "normalised score" if normalized_tasks else "score"
    caption = f"Interquartile mean (IQM) of the final {score_name} on {scope}, with a stratified bootstrap interval."
    return Table("-iqm", caption, drop_empty_columns(lines), rows, 1)


def build_improvement_table(comparison: Comparison) -> Table:
    lines = [["Arm", "Baseline", "Probability", "95% interval", "Tasks"]]
    rows = []
    for baseline, arm in itertools.combinations(comparison.arms, 2):
        pairs = [(comparison.get_scores(task, arm), comparison.get_scores(task, baseline)) for task in comparison.tasks]
        scores = [arm_scores for arm_scores, baseline_scores in pairs if arm_scores and baseline_scores]
        baselines = [baseline_scores for arm_scores, baseline_scores in pairs if arm_scores and baseline_scores]
        if sum(map(len, scores)) > 1 and sum(map(len, baselines)) > 1:
            probability, low, high = map(float, statistics.compute_improvement_probability(scores, baselines))
            lines.append(
                [arm, baseline, format_number(probability, 2), format_interval(low, high, 2), str(len(scores))]
            )
            row = {"setting": comparison.label, "arm": arm, "baseline": baseline, "probability": probability}
            rows.append(row | {"low": low, "high": high, "tasks": len(scores)})
    caption = (
        "Probability of improvement: the chance that a seed of the arm has a higher final score than a seed of the "
        "baseline, averaged over the tasks that both have, with a stratified bootstrap interval."
    )
    return Table("-improvement", caption, drop_empty_columns(lines), rows)


def summarize_differences(differences: list[float], prefix: str) -> Row:
    if not differences:
        return {}
    mean, low, high = statistics.compute_t_interval(differences)
    positive_count = sum(difference > 0 for difference in differences)
    summary = {"difference": mean, "low": low, "high": high, "higher": positive_count, "pairs": len(differences)}
    return {prefix + name: value for name, value in summary.items()}


def format_differences(rows: list[Row], prefix: str) -> list[list[str]]:
    """Return each row's mean difference, interval and count of positive differences."""
    decimals = 1
    for group in group_by([row for row in rows if f"{prefix}pairs" in row], lambda row: row["task"]):
        largest_difference = max(abs(row[f"{prefix}difference"]) for row in group)
        widths = [row[f"{prefix}high"] - row[f"{prefix}low"] for row in group]
        decimals = max(decimals, statistics.choose_decimals([largest_difference], widths))
    cells = []
    for row in rows:
        if f"{prefix}pairs" not in row:
            cells.append(["", "", ""])
            continue
        difference = format_number(row[f"{prefix}difference"], decimals)
        interval = format_interval(row[f"{prefix}low"], row[f"{prefix}high"], decimals)
        cells.append([difference, interval, f"{row[f'{prefix}higher']} of {row[f'{prefix}pairs']}"])
    return cells


def build_paired_table(comparison: Comparison) -> Table:
    rows = []
    for task, (baseline, arm) in itertools.product(comparison.tasks, itertools.combinations(comparison.arms, 2)):
        row: Row = {"setting": comparison.label, "task": task, "arm": arm, "minus": baseline}
        for measure, prefix in MEASURE_PREFIXES.items():
            row |= summarize_differences(comparison.get_paired_differences(task, arm, baseline, measure), prefix)
        if "pairs" in row:
            rows.append(row)
    lines = [["Task", "Arm", "Minus", "Final", "95% interval", "Higher in", "Online mean", "95% interval", "Higher in"]]
    for row, final_cells, online_cells in zip(rows, format_differences(rows, ""), format_differences(rows, "online_")):
        lines.append([row["task"], row["arm"], row["minus"], *final_cells, *online_cells])
    caption = "Differences in score between runs that share an offline result, with Student's interval."
    return Table("-paired", caption, drop_empty_columns(lines), rows, 3)


def build_tables(comparison: Comparison) -> list[Table]:
    """Return the tables that have rows."""
    builders = [build_study_table, build_study_online_table] if comparison.builtin_study else [build_phase_table]
    builders += [build_iqm_table, build_improvement_table, build_paired_table]
    tables = [build(comparison) for build in builders]
    return [table for table in tables if table.records]
