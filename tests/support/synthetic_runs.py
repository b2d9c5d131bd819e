"""Run directories and study manifests with known results, written without training."""

import csv
import json
from unittest import mock

from experiments import report
from experiments.reporting import figures
from experiments.reporting.catalog import read_catalog
from experiments.reporting.panels import KINDS, make_metric_plotters

CHEETAH = "halfcheetah-random-v2"
BOAT = {"env": "toy:Boat-v0", "dataset": "boat.npz", "offline_steps": 100, "online_steps": 30}
COMMON_FLAGS = {"offline_steps": 1_000_000, "online_steps": 300_000, "hidden_size": 256, "batch_size": 256}
COMMON_FLAGS |= {"actor_lr": 3e-4, "collect_steps": 0, "eval_every": 25_000, "final_episodes": 100}
COMMON_FLAGS |= {"dataset_size": 10**6}
REFIT_FLAGS = {"distill_steps": 100_000, "freeze_ratio": 0.5, "keep_frozen": False, "copy_std": False}
OPT_FLAGS = {"collect_steps": 25_000, "pretrain_steps": 50_000, "kappa_steps": 150_000}
DEFAULTS = {
    "iql_refit": COMMON_FLAGS | REFIT_FLAGS | {"refit": True},
    "iql_opt": COMMON_FLAGS | REFIT_FLAGS | OPT_FLAGS | {"refit": False},
    "iql_cpr": COMMON_FLAGS | {"warmup_steps": 10_000, "reset_every": 10_000},
}
NON_FLAG_KEYS = {
    *("format", "dataset", "data_source", "data_fingerprint", "origin", "parent", "earlier_code", "warnings", "error"),
    *("script_sha256", "task_sha256", "files_sha256", "behavior_sha256"),
}


def write_records(directory, records):
    (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def read_records(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def edit_records(directory, transform):
    """Replace the run's list of records by `transform(records)`."""
    write_records(directory, transform(read_records(directory)))


def write_directory(directory, config, records):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    write_records(directory, records)
    return directory


def make_records(config, score, offline_score=10.0, fau=0.3):
    """The online score is linear from `offline_score` to `score`. The distilled score is `offline_score` - 1."""
    has_distillation = config.get("refit") and not config.get("freeze_offline")
    records, phase_offset = [], 0
    for phase in ["offline", "distill", "online"] if has_distillation else ["offline", "online"]:
        budget = config[f"{phase}_steps"]
        for step in sorted({budget // 2, budget}):
            total_step = phase_offset + step
            record = {"phase": phase, "step": step, "total_step": total_step, "time/elapsed": total_step / 1000}
            record |= {"actor/fau": 0.5 if phase == "distill" else fau, "actor/srank": 200, "actor/weight_norm": 50}
            if episode_count := config.get("final_episodes", 100):
                record |= {"eval/score": offline_score - 1 if phase == "distill" else offline_score}
                record |= {"eval/episodes": episode_count if step == budget else 10}
                if phase == "online" and budget:
                    record["eval/score"] += (score - offline_score) * step / budget
            records.append(record)
        phase_offset += budget
    return records


def write_run(
    directory, score, seed=0, script="iql_refit", env=CHEETAH, offline_score=10.0, fau=0.3, record_count=None, **flags
):
    """Write a run of format 3. `record_count` truncates its records, as the end of a slice does."""
    defaults = DEFAULTS.get(script, COMMON_FLAGS)
    config = defaults | {"format": 3, "script": script, "script_sha256": "0" * 64, "env": env, "seed": seed}
    config |= {"files_sha256": {}, "behavior_sha256": None, "warnings": [], "error": None}
    config |= {"data_source": flags.get("dataset") or env, "data_fingerprint": flags.get("dataset") or env} | flags
    config["unused_flags"] = list(REFIT_FLAGS) if config.get("refit") is False else []
    changed_names = flags.keys() - NON_FLAG_KEYS - set(config["unused_flags"])
    config["changed_flags"] = {name: flags[name] for name in changed_names if flags[name] != defaults.get(name)}
    records = make_records(config, score, offline_score, fau)[:record_count]
    return write_directory(directory / f"seed-{seed}", config, records)


def write_arm(directory, scores, **flags):
    return [write_run(directory, score, seed, **flags) for seed, score in enumerate(scores)]


def write_manifest(root, cells, **fields):
    """`cells` maps a task and an arm to a directory's name, or to a dict of the cell's keys."""
    manifest_cells = []
    for (task, arm), cell in cells.items():
        keys = {"folder": cell} if isinstance(cell, str) else cell
        manifest_cells.append({"task": task, "arm": arm, "seeds": [0, 1, 2], "online_steps": 30} | keys)
    tasks, arms = (list(dict.fromkeys(names)) for names in zip(*cells))
    manifest = {"format": 1, "name": "mine", "title": "My idea", "built_in": False, "setting": ""} | fields
    path = root / "studies" / f"{len(list(root.glob('studies/*')))}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest | {"tasks": tasks, "arms": arms, "cells": manifest_cells}))
    return path


def get_cell_scores(root, **options):
    """Return the final scores by setting, task and arm."""
    return {
        (comparison.label, task, arm): comparison.get_scores(task, arm)
        for comparison in read_catalog(root, **options).settings
        for task, arm in comparison.cells
    }


def get_arm_scores(root):
    return {arm: scores for (_, _, arm), scores in get_cell_scores(root).items()}


def draw_figure(comparison, kind_or_metric, arms=None, **options):
    plotters = KINDS.get(kind_or_metric) or make_metric_plotters(kind_or_metric)
    spec = figures.FigureSpec("", plotters, comparison, arms or comparison.arms)
    return figures.draw_figure(spec, figures.FigureOptions(**options))


def make_report(directory, **options):
    """Report `directory`/runs into `directory`/out, without the figures, and return report.md."""
    with mock.patch.object(figures, "render_figure", return_value=None):
        report.main(report.Args(directory / "runs", directory / "out", **options))
    return (directory / "out" / "report.md").read_text("utf-8")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
