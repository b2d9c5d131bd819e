"""Tables and figures from a directory of runs: `python -m experiments.report RUNS_DIR --out DIR`."""

import dataclasses
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import tyro

from experiments.errors import UsageError, require
from experiments.reporting import figures, formats, output, paper, tables
from experiments.reporting.builtin_studies import explain_missing_arms, find_missing_arms
from experiments.reporting.catalog import Assignment, Catalog, get_all_runs, read_catalog
from experiments.reporting.comparisons import Comparison
from experiments.reporting.entries import DEFAULT_DATA
from experiments.reporting.labels import join_labels, make_file_name, shorten_task_name
from experiments.reporting.statistics import BAND_DESCRIPTIONS, Band
from experiments.results import build_results_table
from experiments.runs import Run
from experiments.studies import STUDIES

# These can hold absolute paths, which a published report should not.
PATH_KEYS = ("run_dir", "from_offline", "dataset", "data_source", "warnings", "error")


@dataclasses.dataclass(frozen=True)
class Args:
    """Turn a directory of runs into tables and figures. Start reading at report.md."""

    runs_dir: tyro.conf.Positional[Path]
    """the directory to search for runs, at any depth"""
    out: Path = Path("report")
    """the output directory; an earlier report's stale files in it are deleted"""
    study: tuple[str, ...] = ()
    """report only these studies, built in or your own, however incomplete"""
    figure_format: Literal["png", "pdf", "svg"] = "png"
    """the figures' file type"""
    pool_versions: bool = False
    """pool seeds that different versions of a script or of d4rl_lite produced"""
    metrics: tuple[str, ...] = ()
    """also plot these keys of metrics.jsonl, such as critic/dormant"""
    captions: bool = True
    """state the setting in each figure and each table's file; --no-captions leaves that to your paper"""
    online_only: bool = False
    """plot curves over the online phase alone"""
    band: Band = "std"
    """bands and error bars over seeds: the standard deviation, the standard error, or a 95% bootstrap interval"""


def get_directory_name(comparison: Comparison) -> str:
    name, variant = comparison.name, comparison.variant
    if not variant and re.fullmatch(r"[a-z0-9_-]{1,80}", name):
        return name
    if variant and comparison.has_paper_setting and not comparison.job_directories:
        return f"{name}-paper"
    short_variant = variant.replace(DEFAULT_DATA, "own data").removeprefix("data from")
    return make_file_name(f"{name} {short_variant}", f"{name} {variant}")


def build_section(comparison: Comparison, args: Args) -> tuple[list[str], dict[str, bytes]]:
    """Return a comparison's paragraphs of report.md, and its files by relative path."""
    directory = get_directory_name(comparison)
    divergence_note = tables.describe_diverged_seeds(comparison)
    notes = [divergence_note, tables.describe_iqm_exclusions(comparison)]
    if comparison.conflicts:
        notes.append(f"Runs are separated by code version, because these differ: {', '.join(comparison.conflicts)}.")
    paragraphs = [f"## {formats.escape_markdown(f'{comparison.title}. Setting: {comparison.label}')}\n"]
    paragraphs += [f"{formats.escape_markdown(note)}\n" for note in notes if note]
    files = {}
    for table in tables.build_tables(comparison):
        # A table that is copied out of its directory keeps its setting.
        caption = join_labels(table.caption, divergence_note, f"Setting: {comparison.label}.", separator=" ")
        standalone_table = dataclasses.replace(table, caption=caption if args.captions else "")
        stem = f"{directory}/scores{table.suffix}"
        files[f"{stem}.md"] = formats.format_markdown(standalone_table).encode()
        files[f"{stem}.tex"] = formats.format_latex(standalone_table).encode()
        files[f"{stem}.csv"] = formats.format_csv(table.records).encode()
        paragraphs.append(formats.format_markdown(table))
    options = figures.FigureOptions(args.band, args.online_only, args.captions)
    for spec in figures.plan_figures(comparison, args.metrics):
        if image := figures.render_figure(spec, args.figure_format, options):
            path = f"{directory}/{spec.name}.{args.figure_format}"
            files[path] = image
            link = f"{'' if args.figure_format == 'pdf' else '!'}[{spec.name}]({path})"
            paper_caption = paper.CAPTIONS.get(spec.name, "") if paper.has_paper_budgets(comparison) else ""
            paragraphs.append(f"{link}\n{paper_caption}".strip() + "\n")
    return paragraphs, files


def list_warnings(catalog: Catalog, runs: list[Run]) -> list[str]:
    """Return each distinct stored warning once, with the directories of the commands that stored it."""
    directories_by_warning = defaultdict(list)
    for run in runs:
        for warning in run.warnings:
            directory = Path(catalog.get_relative_path(run))
            is_seed_directory = run.directory.name.startswith("seed-") and directory.parent.name
            directories_by_warning[warning].append((directory.parent if is_seed_directory else directory).as_posix())
    return [f"{join_labels(*paths, separator=', ')}: {warning}" for warning, paths in directories_by_warning.items()]


def list_exclusions(catalog: Catalog, runs: list[Run]) -> list[str]:
    """Explain each of `runs` that is in no final score, except for those that diverged."""
    included_runs = set(get_all_runs(catalog.custom_studies + catalog.settings)) | catalog.parents
    notes = []
    for run in runs:
        path = catalog.get_relative_path(run)
        if run not in included_runs:
            if not run.is_archived:  # Extending a study copies its runs, so these duplicates are expected.
                notes.append(f"{path} duplicates another directory's settings and seed.")
        elif not run.is_finished and not run.error:
            notes.append(f"{path} has no final score: it reached {run.progress}.")
    return notes


def list_incomplete_studies(catalog: Catalog, comparisons: list[Comparison], args: Args) -> list[str]:
    """Explain the missing arms of the built-in studies that --study names, or else of those that were launched."""
    if args.study:
        names = {comparison.builtin_study for comparison in comparisons}
    else:
        names = {manifest.name for manifest in catalog.manifests if manifest.is_builtin}
    names -= {comparison.builtin_study for comparison in comparisons if not find_missing_arms(comparison)}
    return [explain_missing_arms(catalog.entries, name) for name in STUDIES if name in names]


def format_list(title: str, notes: list[str], root: Path) -> list[str]:
    """Paths under `root` become relative."""
    items = []
    for note in notes:
        relative_note = note.replace(f"{root.absolute()}/", "").replace(f"Cannot read {root}/", "Cannot read ")
        items.append(f"- {formats.escape_markdown(relative_note)}\n")
    return [f"## {title}\n", "".join(items)] if notes else []


def build_run_row(catalog: Catalog, run: Run, assignment: Assignment | None) -> dict[str, Any]:
    """Return a row of runs.csv. Only a run that counts towards an arm has an `arm`."""
    task, arm, setting = assignment or (shorten_task_name(run.config["env"]), "", "")
    row = {
        "folder": catalog.get_relative_path(run),
        "role": "arm" if assignment else "parent" if run in catalog.parents else "duplicate",
        "task": task,
        "arm": arm,
        "setting": setting,
        "offline_score": run.get_final_value("offline"),
        "score": run.score,
        "online_mean": run.online_mean,
        "reached": run.progress,
        "diverged": bool(run.error),
    }
    hidden_keys = {*row, *PATH_KEYS, "unused_flags", *run.config["unused_flags"], "earlier_code"}
    flags = {key: value for key, value in run.config.items() if key not in hidden_keys and not isinstance(value, dict)}
    return row | flags


def build_csv_files(catalog: Catalog, study_names: tuple[str, ...]) -> dict[str, bytes]:
    assignments = catalog.assign_runs(study_names)
    runs = list(assignments) if study_names else catalog.runs
    run_rows = [build_run_row(catalog, run, assignments.get(run)) for run in runs]
    results = build_results_table(assignments)
    relative_paths = {str(run.directory): catalog.get_relative_path(run) for run in assignments}
    results["run_directory"] = results["run_directory"].map(relative_paths)
    return {
        "runs.csv": formats.format_csv(run_rows).encode(),
        "results.csv": formats.format_data_frame(results).encode(),
    }


def check_metrics(runs: list[Run], metrics: tuple[str, ...]) -> None:
    logged_keys = sorted({key for run in runs for key in run.metrics} - {"phase", "step"})
    for metric in metrics:
        require(metric in logged_keys, f"No run logs {metric!r}. --metrics can take: {', '.join(logged_keys)}.")
        has_values = any(metric in run.metrics and run.metrics[metric].notna().any() for run in runs)
        require(has_values, f"{metric!r} cannot be plotted: no run logs a finite number under it.")


def main(args: Args) -> None:
    catalog = read_catalog(args.runs_dir, args.pool_versions)
    check_metrics(catalog.runs, args.metrics)
    comparisons = catalog.select_studies(args.study) if args.study else catalog.select_default_comparisons()
    runs = list(dict.fromkeys(get_all_runs(comparisons))) if args.study else catalog.runs
    divergences = [f"{catalog.get_relative_path(run)} diverged: {run.error}" for run in catalog.runs if run.error]
    warnings = list_warnings(catalog, runs)
    exclusions = catalog.errors + list_exclusions(catalog, runs)

    paragraphs = ["# Report\n", f"Curves and bars show the {BAND_DESCRIPTIONS[args.band]}.\n"]
    paragraphs += format_list("Diverged seeds", divergences, args.runs_dir)
    paragraphs += format_list("Warnings", warnings, args.runs_dir)
    files = build_csv_files(catalog, args.study)
    for comparison in comparisons:
        section_paragraphs, section_files = build_section(comparison, args)
        paragraphs += section_paragraphs
        files |= section_files
    paragraphs += format_list("Excluded from the scores", exclusions, args.runs_dir)
    incomplete_studies = list_incomplete_studies(catalog, comparisons, args)
    paragraphs += format_list("Incomplete built-in studies", incomplete_studies, args.runs_dir)
    files["report.md"] = "\n".join(paragraphs).encode()
    output.write_files(args.out, files)

    for message in catalog.errors + divergences:
        print(message, file=sys.stderr)
    counts = f"diverged: {len(divergences)}, otherwise excluded: {len(exclusions)}, warnings: {len(warnings)}"
    print(f"Read {len(catalog.runs)} runs ({counts}). See {args.out / 'report.md'}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, prog="python -m experiments.report"))
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
