"""Runs whose script hash or fingerprints differ are never pooled."""

import itertools
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.reporting.catalog import read_catalog
from experiments.reporting.comparisons import compare_by_setting
from experiments.reporting.entries import describe_runs, separate_versions
from experiments.reporting.tables import build_paired_table
from experiments.runs import Run
from synthetic_runs import BOAT, CHEETAH, get_cell_scores, make_report, read_csv, write_arm, write_manifest, write_run

OLD, NEW = "a" * 64, "b" * 64


def make_hashes(name, digest):
    return {name: digest} if name.endswith("_sha256") else {"files_sha256": {name: digest, "unchanged": OLD}}


@pytest.mark.parametrize(
    ("name", "is_pooled_on_request"),
    [
        ("script_sha256", True),
        ("d4rl_lite.environments", True),
        ("my_losses", False),
        ("file:/home/me/reward.json", False),
        ("behavior_sha256", False),
        ("task_sha256", False),
    ],
)
def test_seeds_with_different_hashes_are_in_no_common_statistic(tmp_path, name, is_pooled_on_request):
    write_manifest(tmp_path / "runs", {(CHEETAH, "Mine"): {"folder": "job", "online_steps": 300_000}})
    write_run(tmp_path / "runs" / "job", 2.2, 0, **make_hashes(name, OLD))
    write_run(tmp_path / "runs" / "job", 18.3, 1, **make_hashes(name, NEW))
    text = make_report(tmp_path)
    assert [row["mean"] for row in read_csv(tmp_path / "out" / "mine" / "scores.csv")] == ["2.2", "18.3"]
    assert not list(tmp_path.glob("out/*/scores-iqm.csv"))
    expected_name = "iql_refit" if name == "script_sha256" else Path(name).name
    assert expected_name in text.partition("because these differ: ")[2].splitlines()[0] and "/home/me" not in text
    assert sorted(get_cell_scores(tmp_path).values()) == [[2.2], [18.3]]
    builtin_studies = read_catalog(tmp_path).find_builtin_study("table7")
    assert [len(runs) for study in builtin_studies for runs in study.cells.values()] == [1, 1]
    assert (len(get_cell_scores(tmp_path, pool_versions=True)) == 1) == is_pooled_on_request


def test_hashes_that_only_one_run_recorded_do_not_separate_it(tmp_path):
    write_run(tmp_path, 1, 0, files_sha256={"common": OLD, "first": OLD}, behavior_sha256=OLD)
    write_run(tmp_path, 2, 1, files_sha256={"common": OLD, "second": NEW}, warnings=["A warning."])
    assert list(get_cell_scores(tmp_path).values()) == [[1, 2]]


def test_module_that_only_one_arm_imports_separates_that_arm_and_keeps_its_baseline(tmp_path):
    write_arm(tmp_path / "plain", [1], refit=False, files_sha256={"toy": OLD}, **BOAT)
    write_arm(tmp_path / "old", [2], files_sha256={"toy": OLD, "my_losses": OLD}, **BOAT)
    write_arm(tmp_path / "new", [4], files_sha256={"toy": OLD, "my_losses": NEW}, **BOAT)
    rows = build_paired_table(read_catalog(tmp_path).settings[0]).records
    differences = {row["arm"]: row["difference"] for row in rows if row["minus"] == "IQL"}
    assert differences == {"IQL + REFIT, code = aaaaaaaa": 1, "IQL + REFIT, code = bbbbbbbb": 3}


@pytest.mark.parametrize("name", ["toy", "file:reward.json", "behavior_sha256"])
def test_arms_on_different_versions_of_a_task_are_not_compared(tmp_path, name):
    write_arm(tmp_path / "runs" / "a", [1, 2], refit=False, **BOAT | make_hashes(name, OLD))
    write_arm(tmp_path / "runs" / "b", [3, 4], **BOAT | make_hashes(name, NEW))
    text = make_report(tmp_path)
    assert "| toy:Boat-v0, code aaaaaaaa | IQL |" in text and "| toy:Boat-v0, code bbbbbbbb | IQL + REFIT |" in text
    assert [path.name for path in tmp_path.glob("out/*/*.csv")] == ["scores.csv"]


@pytest.mark.parametrize("key", ["earlier_code", "parent"])
@pytest.mark.parametrize("name", ["script_sha256", "my_losses", "behavior_sha256"])
def test_seed_resumed_or_branched_across_an_edit_is_separated(tmp_path, key, name):
    current = {"script_sha256": NEW} | make_hashes(name, NEW)
    for seed, earlier in enumerate([current, current | make_hashes(name, OLD)]):
        history = (
            {"earlier_code": [earlier]} if key == "earlier_code" else {"parent": earlier | {"script": "iql_refit"}}
        )
        write_run(tmp_path, seed, seed, **current | history)
    write_run(tmp_path, 2, 2, **current)
    labels = {tuple(scores): " ".join(cell) for cell, scores in get_cell_scores(tmp_path).items()}
    assert labels.keys() == {(0, 2), (1,)} and "aaaaaaaa then bbbbbbbb" in labels[1,]


DIGESTS = st.sampled_from([OLD, NEW])
FINGERPRINTS = st.fixed_dictionaries(
    {
        "script_sha256": DIGESTS,
        "behavior_sha256": st.none() | DIGESTS,
        "files_sha256": st.dictionaries(st.sampled_from(["toy", "my_losses", "file:reward.json"]), DIGESTS),
    }
)


def has_conflict(first, second):
    pairs = [(first[key], second[key]) for key in ("script_sha256", "behavior_sha256")]
    pairs += [(digest, second["files_sha256"].get(name)) for name, digest in first["files_sha256"].items()]
    return any(one and other and one != other for one, other in pairs)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(FINGERPRINTS, min_size=2, max_size=5))
def test_no_cell_has_conflicting_runs_and_runs_without_conflicts_share_a_cell(fingerprints):
    config = BOAT | {"script": "mine", "changed_flags": {}, "unused_flags": []}
    metrics = pd.DataFrame({"phase": []})
    runs = [Run(Path(), config | hashes | {"seed": seed}, metrics, None) for seed, hashes in enumerate(fingerprints)]
    entries = describe_runs(runs)
    separate_versions(entries, pool_versions=False)
    (comparison,) = compare_by_setting(entries)
    for cell_runs in comparison.cells.values():
        assert not any(has_conflict(one.config, other.config) for one, other in itertools.combinations(cell_runs, 2))
    if not any(has_conflict(*pair) for pair in itertools.combinations(fingerprints, 2)):
        assert len(comparison.cells) == 1
