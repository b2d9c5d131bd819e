"""`load_results`, and the examples of docs/report.md."""

import contextlib
import re
import shlex
import shutil

import pandas as pd
import pytest
import tyro

from doc_examples import FENCE
from experiments import report, tensorboard
from experiments.errors import UsageError
from experiments.results import load_results
from synthetic_runs import (
    BOAT,
    edit_records,
    make_report,
    read_records,
    write_arm,
    write_directory,
    write_manifest,
    write_run,
)
from tiny_runs import ROOT

PAGE_BLOCKS = FENCE.findall((ROOT / "docs" / "report.md").read_text("utf-8"))


@pytest.fixture
def runs(tmp_path):
    """A study of two tasks and two arms, with a parent, an unfinished seed and a duplicate."""
    root = tmp_path / "runs"
    cells = {(task, arm): f"{task}/{arm}" for task in ("Boat", "Raft") for arm in ("Plain", "Mine")}
    write_manifest(root, cells, name="my_study")
    for index, ((task, arm), name) in enumerate(cells.items()):
        flags = BOAT | {"env": task, "refit": arm == "Mine"}
        write_arm(root / name, [index, 3 * index + 1], **flags)
        write_run(root / name, 1000, 2, record_count=-1 if index else None, **flags)
    write_arm(root / "parent", [0, 0], refit=False, **BOAT | {"env": "Boat", "online_steps": 0})
    shutil.copytree(root / "Boat" / "Mine" / "seed-0", root / "copy")
    return root


def get_final_means(results):
    return results[results["is_final"]].groupby(["task", "arm"])["eval/score"].mean().to_dict()


def test_documented_group_by_gives_the_report_table(runs, tmp_path):
    (example,) = (block for language, block in PAGE_BLOCKS if language == "python")
    namespace = {}
    with contextlib.chdir(tmp_path):
        exec(example, namespace)
    make_report(tmp_path)
    expected = pd.read_csv(tmp_path / "out" / "my_study" / "scores.csv", index_col=["task", "arm"]).sort_index()
    expected = expected[["mean", "std", "seeds"]].rename(columns={"seeds": "count"})
    pd.testing.assert_frame_equal(namespace["table"], expected)
    assert expected["count"].tolist() == [2, 3, 2, 2]


def test_documented_commands_run(runs, tmp_path, monkeypatch):
    for directory in runs.glob("*/*/seed-*"):
        edit_records(directory, lambda records: [record | {"critic/dormant": 0.5} for record in records])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report.figures, "render_figure", lambda *arguments: b"image")
    shell_text = "".join(block for language, block in PAGE_BLOCKS if language == "sh").replace("\\\n", " ")
    for name, line in re.findall(r"^python -m experiments\.(\w+) (.*)", shell_text, re.MULTILINE):
        module, extra_arguments = (report, []) if name == "report" else (tensorboard, ["--once"])
        module.main(tyro.cli(module.Args, args=shlex.split(line, comments=True) + extra_arguments))
    assert (tmp_path / "report" / "report.md").exists() and list(tmp_path.glob("tensorboard-logs/**/events.*"))
    assert (tmp_path / "paper" / "my_study" / "metric-critic-dormant.pdf").exists()


def test_table_has_every_record_of_each_arm_once(runs):
    results = load_results(str(runs))
    assert list(results)[:7] == ["task", "arm", "seed", "phase", "step", "total_step", "run_directory"]
    assert set(results["run_directory"]) == set(map(str, runs.glob("*/*/seed-*")))
    for directory, rows in results.groupby("run_directory"):
        records = read_records(runs / directory)
        assert rows[list(records[0])].to_dict("records") == records
        assert {f"{row.task}/{row.arm}/seed-{row.seed}" for row in rows.itertuples()} == {
            directory.removeprefix(f"{runs}/")
        }


def test_report_writes_the_table_with_relative_paths(runs, tmp_path):
    make_report(tmp_path)
    expected = load_results(runs)
    expected["run_directory"] = expected["run_directory"].str.removeprefix(f"{runs}/")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out" / "results.csv"), expected)


def test_runs_that_the_report_separates_never_share_a_task_and_arm(tmp_path):
    write_manifest(tmp_path, {("Boat", "IQL"): "a"}, name="first")
    for name, (score, flags) in {"a": (1, {}), "b": (2, {"online_steps": 60}), "c": (3, {"batch_size": 8})}.items():
        write_arm(tmp_path / name, [score, score], refit=False, **BOAT | {"env": "Boat"} | flags)
    means = get_final_means(load_results(tmp_path))
    assert sorted(means.values()) == [1, 2, 3] and means["Boat", "IQL"] == 1
    assert means["Boat", "IQL [data from boat.npz; 100 offline, 60 online]"] == 2

    write_manifest(tmp_path, {("Boat", "IQL"): "c", ("Boat", "Shared"): "a"}, name="second")
    assert get_final_means(load_results(tmp_path)).items() >= {
        (("Boat", "IQL [first]"), 1),
        (("Boat", "IQL [second]"), 3),
    }
    assert get_final_means(load_results(tmp_path, study="second")) == {("Boat", "IQL"): 3, ("Boat", "Shared"): 1}
    with pytest.raises(UsageError, match="Choose from: first, second"):
        load_results(tmp_path, study="third")


def test_diverged_and_unreadable_runs_cause_warnings(tmp_path):
    write_run(tmp_path, 1, 0)
    write_run(tmp_path, 2, 1, record_count=-1, error="critic/loss is nan")
    (write_run(tmp_path, 3, 2) / "config.json").write_text("{")
    with pytest.warns(UserWarning) as caught:
        results = load_results(tmp_path)
    unreadable, diverged = (str(warning.message) for warning in caught)
    assert "seed-2" in unreadable and "seed-1 diverged" in diverged and "critic/loss is nan" in diverged
    assert results.groupby("seed")["is_final"].sum().to_dict() == {0: 1, 1: 0}


def test_custom_script_with_unusual_keys_loads_and_is_escaped_in_the_csv(tmp_path):
    config = {"format": 1, "script": "=mine", "env": "Mine-v0", "seed": 7, "offline_steps": 4, "online_steps": 3}
    records = [{"phase": "offline", "step": 4, "seed": 1, "=huge": 10**400, "note": "text"}]
    records.append({"phase": "online", "step": 3, "eval/score": -2})
    write_directory(tmp_path / "runs" / "seed-7", config, records)
    results = load_results(tmp_path / "runs")
    assert results[["seed", "total_step"]].to_numpy().tolist() == [[7, 4], [7, 7]] and results["metric/seed"][0] == 1
    assert results[["=huge", "note"]].isna().all(axis=None)
    make_report(tmp_path)
    table = pd.read_csv(tmp_path / "out" / "results.csv")
    assert set(table["arm"]) == {"'=mine"} and "'=huge" in table and table["eval/score"][1] == -2


def test_runs_without_records_give_an_empty_table(tmp_path):
    write_run(tmp_path, 1, record_count=0)
    results = load_results(tmp_path)
    assert results[results["is_final"]].empty and "run_directory" in results
