"""docs/results.md agrees with the metrics in results/runs, whose offline checkpoint can be branched from."""

import json
import re
import runpy
import shutil

import gymnasium
import numpy as np
import pytest
import scipy.stats

import iql_refit
from experiments.results import load_results
from experiments.runs import read_run
from synthetic_runs import get_arm_scores, read_records
from tiny_runs import ROOT

RUNS = ROOT / "results" / "runs"
PAGE = (ROOT / "docs" / "results.md").read_text("utf-8")
CHEETAH_COSINE = "paper-budget/halfcheetah-random-v2/iql_refit-8178c200df"
PUZZLE_COSINE = "paper-budget/puzzle-3x3-play/iql_refit-01d66915df"
SCRIPT_NAMES = {"iql_refit": "IQL"}


def get_arm_name(config):
    """Name an arm from its flags, without the report's code."""
    name = SCRIPT_NAMES[config["script"]]
    if config.get("refit"):
        name += " + REFIT" if config["distill_steps"] else " + Reset"
    if config.get("reset_std"):
        name += " + std reset"
    if config.get("actor_schedule") == "cosine":
        name += ", cosine"
    return name


def get_values(seed_directory, phase, metric="eval/score"):
    return [record[metric] for record in read_records(seed_directory) if record["phase"] == phase and metric in record]


def get_last_value(directory, phase, metric="eval/score"):
    return get_values(RUNS / directory / "seed-0", phase, metric)[-1]


def parse_table(name):
    lines = re.search(rf"<!--table:{name}-->\n\n((?:\|.*\n)+)", PAGE)[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row)) for row in rows]


@pytest.mark.parametrize(
    ("table", "patterns"),
    [("paper-budget", ["full/*", "paper-budget/*-*/*"]), ("short", ["fifth/*", "antmaze/*"])],
)
def test_each_row_has_the_logged_scores_of_the_arm_that_it_names(table, patterns):
    expected = []
    for directory in (directory for pattern in patterns for directory in RUNS.glob(pattern)):
        seed_directories = list(directory.glob("seed-*"))
        config = json.loads((seed_directories[0] / "config.json").read_text())
        row = [config["env"].partition("-singletask")[0], get_arm_name(config), str(len(seed_directories))]
        for phase in "offline", "online":
            scores = [get_values(seed_directory, phase)[-1] for seed_directory in seed_directories]
            row.append(f"{np.mean(scores):.1f}" + (f" ± {np.std(scores, ddof=1):.1f}" if len(scores) > 1 else ""))
        expected.append(row)
    actual = [[row[column] for column in ("Task", "Arm", "Seeds", "Offline", "Final")] for row in parse_table(table)]
    assert sorted(actual) == sorted(expected)


def test_laptop_table_has_paired_intervals_of_the_logged_returns():
    (manifest_path,) = (RUNS / "laptop" / "studies").glob("*.json")
    scores = {}
    for cell in json.loads(manifest_path.read_text())["cells"]:
        directories = [RUNS / "laptop" / cell["folder"] / f"seed-{seed}" for seed in range(5)]
        for phase in "offline", "online":
            returns = np.array([get_values(directory, phase, "eval/return")[-1] for directory in directories])
            scores[cell["task"], cell["arm"], phase] = returns * (100 if cell["task"] == "PointMaze" else 0.1)
    rows = parse_table("laptop")
    assert len(rows) == 22
    for row in rows:
        task, arm = row["Task"], row["Arm"]
        baselines = {"Final − offline": scores[task, arm, "offline"]}
        if " + " in arm:
            baselines["Final − backbone's"] = scores[task, arm.split(" + ")[0], "online"]
        for column, baseline in baselines.items():
            differences = scores[task, arm, "online"] - baseline
            interval = scipy.stats.ttest_1samp(differences, 0).confidence_interval() if differences.any() else (0, 0)
            actual = [float(number) for number in re.findall(r"-?\d+\.\d", row[column])]
            assert actual == pytest.approx([differences.mean(), *interval], abs=0.051)


def test_numbers_in_the_text_match_the_metrics():
    def format_gain(directory, baseline, baseline_phase="online"):
        return f"{get_last_value(directory, 'online') - get_last_value(baseline, baseline_phase):.1f}"

    def format_norm(directory):
        return f"{get_last_value(directory, 'offline', 'actor/weight_norm'):.0f}"

    puzzle_scores = get_values(RUNS / PUZZLE_COSINE / "seed-0", "online")
    for expected in [
        f"REFIT gains {format_gain(CHEETAH_COSINE, CHEETAH_COSINE, 'offline')}.",
        f"it gains {format_gain('full/refit', 'full/iql')},",
        f"Reset alone gains {format_gain('full/reset', 'full/iql')}.",
        f"ends at {format_norm(CHEETAH_COSINE)} with the schedule and {format_norm('full/iql')} without",
        f"starts at {get_last_value(PUZZLE_COSINE, 'distill'):.1f} ",
        f"between {min(puzzle_scores):.0f} and {max(puzzle_scores):.0f}.",
        f"weight norm ends at {format_norm(PUZZLE_COSINE)};",
    ]:
        assert expected in " ".join(PAGE.split())


def test_rebuild_regenerates_the_tables_and_the_figure(tmp_path):
    script = shutil.copytree(ROOT / "results", tmp_path / "results") / "rebuild.py"
    (tmp_path / "docs" / "figures").mkdir(parents=True)
    page = tmp_path / "docs" / "results.md"
    page.write_text(re.sub(r"(?m)^\|.*", "| stale |", PAGE), encoding="utf-8")
    runpy.run_path(script, run_name="__main__")
    assert page.read_text(encoding="utf-8") == PAGE
    assert (tmp_path / "docs" / "figures" / "results.png").read_bytes().startswith(b"\x89PNG")


def test_report_names_the_committed_arms():
    scores = get_arm_scores(RUNS / "full")
    for arm, directory in {"IQL": "iql", "IQL + Reset": "reset", "IQL + REFIT": "refit"}.items():
        assert scores[arm] == [get_last_value(f"full/{directory}", "online")]
    assert load_results(RUNS)["is_final"].sum() == len(list(RUNS.rglob("config.json")))


def test_committed_offline_checkpoint_is_restored_completely(tmp_path):
    """The checkpoint is of format 1, and must stay so when the format changes."""
    parent = shutil.copytree(RUNS / "full" / "iql", tmp_path / "parent")
    parent_run = read_run(parent / "seed-0")
    flags = {name: value for name, value in parent_run.config.items() if name in vars(iql_refit.Args())}
    flags |= {"seed": (0,), "online_steps": 0, "final_episodes": 0}
    # Collecting the real data takes minutes, so the copy is given the fingerprint of a few transitions.
    observations = np.random.default_rng(0).normal(size=(9, 17))
    data = {"observations": observations[:-1], "next_observations": observations[1:], "actions": np.zeros((8, 6))}
    data |= {"rewards": np.zeros(8), "terminals": np.zeros(8, bool)}
    task = iql_refit.Task(lambda: gymnasium.make("HalfCheetah-v5"), data)
    args = iql_refit.Args(**flags | {"from_offline": str(parent), "run_dir": str(tmp_path / "branch")})
    _, _, config = iql_refit.resolve_task(args, task)
    config_path = parent / "seed-0" / "config.json"
    config_path.write_text(
        config_path.read_text().replace(parent_run.config["data_fingerprint"], config["data_fingerprint"])
    )

    branch = read_run(iql_refit.main(args, task) / "seed-0")

    for metric in "actor/weight_norm", "critic/weight_norm":
        expected = parent_run.get_final_value("offline", metric)
        assert branch.get_final_value("online", metric) == pytest.approx(expected, rel=1e-4)
    with np.load(parent / "seed-0" / "offline.npz") as old, np.load(branch.directory / "offline.npz") as new:
        assert new["state/agent/adam/critic/count"] == 1_000_000
        names = [name for name in old if name.startswith("0/agent/")]
        assert names
        for name in names:
            np.testing.assert_array_equal(new[name.replace("0/", "state/", 1)], old[name])
