"""Select and normalise the scores that may be pooled over tasks."""

import d4rl_lite
from experiments.reporting.comparisons import Comparison
from experiments.reporting.entries import VERSION_SEPARATOR
from experiments.runs import CurvePoint, Run
from experiments.studies import OGBENCH


def is_ogbench(run: Run) -> bool:
    return "-singletask-" in run.config["env"] or run.config["env"] in OGBENCH


def has_benchmark_score(run: Run) -> bool:
    """Return whether `eval/score` is D4RL's normalised score or OGBench's success rate, which both span 0 to 100."""
    is_benchmark = run.config["env"] in d4rl_lite.TASKS or is_ogbench(run)
    # A caller's `Task` can have a benchmark's name and no `score`, and then logs its return as the score.
    record = run.get_final_record("online")
    is_raw_return = record.get("eval/return") and record["eval/return"] == record.get("eval/score")
    return is_benchmark and not (is_raw_return and run.config.get("data_source") == "caller")


def get_scored_tasks(comparison: Comparison) -> list[str]:
    return [task for task in comparison.tasks if any(comparison.get_scores(task, arm) for arm in comparison.arms)]


def get_normalized_tasks(comparison: Comparison) -> list[str]:
    """Return the tasks that have normalised scores. Versions of one task are never pooled, so they are excluded."""
    tasks = []
    for task in get_scored_tasks(comparison):
        runs = [run for arm in comparison.arms for run in comparison.get_runs(task, arm)]
        is_normalized = task in comparison.reference_returns or all(map(has_benchmark_score, runs))
        if is_normalized and VERSION_SEPARATOR not in task:
            tasks.append(task)
    return tasks


def get_normalized_curve(comparison: Comparison, task: str, run: Run) -> dict[CurvePoint, float]:
    """Return `eval/score`, or the return rescaled so that the task's `reference_returns` map to 0 and 100."""
    if task not in comparison.reference_returns:
        return run.get_curve("eval/score")
    random_return, expert_return = comparison.reference_returns[task]
    returns = run.get_curve("eval/return") or run.get_curve("eval/score")
    return {point: 100 * (value - random_return) / (expert_return - random_return) for point, value in returns.items()}


def get_balanced_curves(comparison: Comparison, tasks: list[str], arm: str) -> list[list[dict[CurvePoint, float]]]:
    """Return the normalised curves by task and seed, or [] if the arm has no final score on one of `tasks`.

    Every task contributes the same number of seeds, its lowest, so that all tasks have equal weight.
    """
    curves_by_task = []
    for task in tasks:
        curves = []
        for run in comparison.get_finished_runs(task, arm):
            curve = get_normalized_curve(comparison, task, run)
            if (run.config["online_steps"], True) in curve:
                curves.append(curve)
        curves_by_task.append(curves)
    seed_count = min(map(len, curves_by_task), default=0)
    return [curves[:seed_count] for curves in curves_by_task] if seed_count else []
