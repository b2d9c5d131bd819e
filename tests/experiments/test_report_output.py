"""The report's notes, runs.csv, and its handling of an earlier report's files."""

import hashlib
import json
import shutil

import pandas as pd
import pytest

from experiments.reporting import output
from experiments.reporting.catalog import read_catalog
from synthetic_runs import BOAT, CHEETAH, draw_figure, make_report, read_csv, write_arm, write_manifest, write_run

OFFLINE_ONLY = {"refit": False, "online_steps": 0}
ERROR = "critic/loss is nan at online step 16."


def test_stored_warnings_are_listed_once_with_their_directories(tmp_path):
    warning = "The data's transitions do not match halfcheetah's dynamics."
    write_arm(tmp_path / "runs" / "a", [1, 2], warnings=[warning])
    write_arm(tmp_path / "runs" / "b", [1, 2], refit=False, warnings=[warning, f"{tmp_path}/runs/c has <b>."])
    write_arm(tmp_path / "runs" / "c", [1, 2], copy_std=True)
    assert f"## Warnings\n\n- a, b: {warning}\n- b: c has \\<b\\>.\n\n" in make_report(tmp_path)
    assert f"## Warnings\n\n- a: {warning}\n\n" in make_report(tmp_path, study=("table7",))


def test_diverged_seed_is_named_wherever_its_arm_is_scored(tmp_path, capsys):
    write_arm(tmp_path / "runs" / "a", [20, 40])
    write_run(tmp_path / "runs" / "a", 0, 2, record_count=-1, error=ERROR)
    text = make_report(tmp_path)
    assert f"## Diverged seeds\n\n- a/seed-2 diverged: {ERROR}" in text and ERROR in capsys.readouterr().err
    assert "| 30.0 ± 14.1 | 19.8 ± 7.1 | 2 of 3 (1 diverged) |" in text
    for name in "scores.tex", "scores-iqm.md":
        assert f"IQL + REFIT on {CHEETAH}, seed 2" in (tmp_path / "out" / "all-paper" / name).read_text("utf-8")
    assert [row["diverged"] for row in read_csv(tmp_path / "out" / "runs.csv")] == ["False", "False", "True"]
    (legend,) = draw_figure(read_catalog(tmp_path).settings[0], "score").legends
    assert legend.get_texts()[0].get_text() == "IQL + REFIT (2 seeds, 1 diverged)"
    make_report(tmp_path, study=("table7",), captions=False)
    assert "30.0 ± 14.1 (2; 1 diverged)" in (tmp_path / "out" / "table7-paper" / "scores.md").read_text("utf-8")


@pytest.mark.parametrize("is_builtin", [False, True])
def test_seed_whose_parent_diverged_is_counted_in_each_arm(tmp_path, is_builtin):
    runs = tmp_path / "runs"
    cell = {"folder": "arm", "parent_folder": "parent", "online_steps": 300_000}
    write_manifest(runs, {(CHEETAH, "IQL + REFIT"): cell}, name="table7", built_in=is_builtin)
    write_arm(runs / "parent", [0, 0], **OFFLINE_ONLY)
    write_run(runs / "parent", 0, 2, record_count=1, error=ERROR, **OFFLINE_ONLY)
    write_arm(runs / "arm", [20, 40])
    text = make_report(tmp_path)
    assert "parent/seed-2 diverged" in text and "| 2 of 3 (1 diverged) |" in text and " 0 online" not in text
    assert f"IQL + REFIT on {CHEETAH}, seed 2" in make_report(tmp_path, study=("table7",))


def test_grouping_runs_csv_by_task_and_arm_gives_the_scores(tmp_path):
    runs = tmp_path / "runs"
    cells = {("Boat", "IQL"): "a", ("Boat", "Mine"): "b"}
    write_manifest(runs, {cell: {"folder": name, "parent_folder": "parent"} for cell, name in cells.items()})
    write_arm(runs / "parent", [0, 0, 0], **BOAT | OFFLINE_ONLY)  # No arm has branched from seed 2 yet.
    write_arm(runs / "a", [3, 5], refit=False, **BOAT)
    write_arm(runs / "b", [7, 9], **BOAT)
    shutil.copytree(runs / "b" / "seed-0", runs / "copy")
    make_report(tmp_path)
    table = pd.read_csv(tmp_path / "out" / "runs.csv")
    assert table.groupby(["task", "arm"])["score"].mean().to_dict() == {("Boat", "IQL"): 4, ("Boat", "Mine"): 8}
    assert table["role"].value_counts().to_dict() == {"arm": 4, "parent": 3, "duplicate": 1}
    assert set(table["offline_score"]) == {10}
    assert [path.name for path in tmp_path.glob("out/*/")] == ["mine"]


def test_report_deletes_its_own_stale_files_and_no_others(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    write_arm(runs / "a", [1, 2])
    write_arm(runs / "b", [3, 4], refit=False)
    write_arm(runs / "c", [5, 6], **BOAT)
    make_report(tmp_path)
    assert len(list(out.glob("*/"))) == 2 and (out / "all-paper" / "scores-paired.md").exists()
    user_files = [out / "notes.md", out / "all-paper" / "scores-mine.md", out / "all-paper" / "scores-paired.tex"]
    for path in user_files:
        path.write_text("The user's text.")
    shutil.rmtree(runs / "b")
    shutil.rmtree(runs / "c")
    make_report(tmp_path)
    kept_paths = set(out.rglob("*"))
    assert all(path.read_text() == "The user's text." for path in user_files)
    shutil.rmtree(out)
    make_report(tmp_path)
    assert kept_paths == {*out.rglob("*"), *user_files}


def test_edited_index_deletes_nothing_outside_the_output_directory(tmp_path):
    (outside := tmp_path / "outside.txt").write_bytes(b"text")
    (out := tmp_path / "out").mkdir()
    (out / "link").symlink_to(tmp_path)
    index = dict.fromkeys(["../outside.txt", str(outside), "link/outside.txt"], hashlib.sha256(b"text").hexdigest())
    for content in json.dumps(index), "[1]", "{":
        (out / output.INDEX_NAME).write_text(content)
        output.write_files(out, {"report.md": b"new"})
        assert outside.exists() and (out / "report.md").read_bytes() == b"new"
