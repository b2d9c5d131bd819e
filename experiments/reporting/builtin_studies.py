"""Identify the runs of a built-in study by their flags, however they were launched, and explain what is missing."""

from collections import defaultdict
from fractions import Fraction
from functools import cache

from experiments import scripts
from experiments.reporting.comparisons import STEP_COUNT_FLAGS, Cell, Comparison, get_phase_lengths, sort_tasks
from experiments.reporting.entries import DEFAULT_DATA, Entry, get_conflicts
from experiments.reporting.labels import format_flags, join_labels
from experiments.runs import Run
from experiments.scripts import Flags
from experiments.studies import ARMS, BUDGETS, STUDIES, Arm


@cache
def get_arm_flag_names(script: str) -> frozenset[str]:
    """Return the flags by which the script's built-in arms differ, except for step counts."""
    names = frozenset(name for arm in ARMS.values() if arm.script == script for name in arm.flags)
    return names - set(STEP_COUNT_FLAGS)


def has_arm_flags(entry: Entry, arm: Arm) -> bool:
    """Return whether the run is `arm`, ignoring its budgets."""
    if entry.script != arm.script or not entry.flags["online_steps"]:
        return False
    if (entry.flags.get("distill_steps") == 0) != (arm.flags.get("distill_steps") == 0):
        return False
    for name in get_arm_flag_names(arm.script):
        if name in arm.flags and name not in entry.run.config["unused_flags"]:
            if entry.flags.get(name) != arm.flags[name]:
                return False
        elif name in entry.changes:
            return False
    return True


def get_scale(entry: Entry, arm: Arm) -> Fraction:
    """Derive --scale from the offline budget, since the online one can be extended, unless the arm sets the former."""
    budget = "online_steps" if "offline_steps" in arm.flags else "offline_steps"
    return Fraction(entry.flags[budget], (BUDGETS | arm.flags)[budget])


def find_mismatched_budgets(entry: Entry, arm: Arm) -> Flags:
    """Return the arm's budgets at the run's scale, where the run has other values."""
    expected = scripts.scale_step_counts(BUDGETS | arm.flags, get_scale(entry, arm))
    return {name: expected[name] for name in BUDGETS if entry.flags.get(name, expected[name]) != expected[name]}


def find_extra_changes(entry: Entry, arm: Arm) -> Flags:
    """Return the run's changes that neither the arm nor the scale accounts for."""
    changes = {name: value for name, value in entry.changes.items() if name not in arm.flags | BUDGETS}
    changes |= {name: entry.flags[name] for name in find_mismatched_budgets(entry, arm)}
    scale = get_scale(entry, arm)
    lengths = {name: steps for name, steps in get_phase_lengths(entry).items() if name not in BUDGETS}
    if lengths and scale != 1:
        defaults = scripts.load_script(arm.script).get_defaults(entry.run.config)
        expected = scripts.scale_step_counts(defaults | arm.flags, scale)
        changes = {name: value for name, value in changes.items() if name not in lengths}
        changes |= {name: steps for name, steps in lengths.items() if steps != expected.get(name)}
    return entry.setting_changes | changes


def format_scale(scale: Fraction) -> str:
    return f"budgets ×{float(scale):.10g}"


def compare_builtin_study(entries: list[Entry], name: str) -> list[Comparison]:
    """Return one comparison of the study's arms per combination of data, scale and extra changes."""
    study = STUDIES[name]
    settings: dict[tuple, dict[Cell, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for arm in study.arms:
        for entry in entries:
            if has_arm_flags(entry, arm) and find_mismatched_budgets(entry, arm).keys() <= {"online_steps"}:
                setting = entry.data, get_scale(entry, arm), format_flags(find_extra_changes(entry, arm))
                settings[setting][entry.task, arm.name].append(entry.run)
    comparisons, arms = [], [arm.name for arm in study.arms]
    for (data, scale, extra_changes), cells in settings.items():
        tasks = sort_tasks(task for task, _ in cells)
        if set(tasks) & set(study.tasks):
            # Other studies run some of these arms on other tasks, which are not part of this study.
            complete_tasks = [task for task in tasks if all((task, arm) in cells for arm in arms)]
            tasks = list(dict.fromkeys([*study.tasks, *complete_tasks]))
        label = join_labels(data, format_scale(scale), extra_changes)
        comparison = Comparison(
            name=name,
            title=f"{name}: {study.title}",
            setting=label,
            has_paper_setting=data == DEFAULT_DATA and scale == 1 and not extra_changes,
            tasks=tasks,
            arms=arms,
            cells={(task, arm): runs for (task, arm), runs in cells.items() if task in tasks},
            variant=label,
            builtin_study=name,
        )
        comparison.conflicts = get_conflicts(entries, comparison.all_runs)
        # A run of the sweep over offline budgets can look like a single arm of another study, extended online.
        if "online_steps" not in extra_changes or len(find_missing_arms(comparison)) < len(arms) - 1:
            comparisons.append(comparison)
    return comparisons


def find_missing_arms(comparison: Comparison) -> list[str]:
    present_arms = {arm for _, arm in comparison.cells}
    return [arm for arm in comparison.arms if arm not in present_arms]


def explain_missing_arms(entries: list[Entry], name: str) -> str:
    """Name the arms missing from the study's most complete setting, and a run that matches one except for a budget."""
    missing_arms = [arm.name for arm in STUDIES[name].arms]
    explanation = f"There are no runs of {name}, whose arms are {'; '.join(missing_arms)}."
    comparisons = compare_builtin_study(entries, name)
    if comparisons:
        most_complete = min(comparisons, key=lambda comparison: len(find_missing_arms(comparison)))
        missing_arms = find_missing_arms(most_complete)
        explanation = f"{name} has no runs of {'; '.join(missing_arms)}."
        explanation += f" Its most complete setting is: {most_complete.setting}."
    included_runs = {run for comparison in comparisons for run in comparison.all_runs}
    for arm in (ARMS[arm_name] for arm_name in missing_arms):
        for entry in entries:
            if entry.run in included_runs or not has_arm_flags(entry, arm):
                continue
            expected = find_mismatched_budgets(entry, arm)
            expected.pop("online_steps", None)
            if expected:
                actual = format_flags({name: entry.flags[name] for name in expected})
                requirement = f"{format_scale(get_scale(entry, arm))} need {format_flags(expected)}"
                return f"{explanation} A run with the flags of {arm.name} has {actual}, where {requirement}."
    return explanation
