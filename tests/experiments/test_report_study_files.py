"""A study file's runs are reported under its own names, from the launcher's manifest."""

import re
import shutil

import pytest

from experiments.errors import UsageError
from experiments.reporting import figures
from experiments.reporting.catalog import read_catalog
from synthetic_runs import (
    BOAT,
    CHEETAH,
    edit_records,
    make_report,
    read_csv,
    write_arm,
    write_manifest,
    write_run,
)


def read_means(directory):
    return [(row["task"], row["arm"], row["mean"]) for row in read_csv(directory / "scores.csv")]


def test_a_study_keeps_its_names_and_order_from_its_first_run_to_its_last(tmp_path):
    runs = tmp_path / "runs" / "deep"
    write_manifest(runs, {("Boat", "Plain"): "a", ("Boat", "Mine"): "b"})
    write_run(runs / "offline", 0, refit=False, record_count=1, **BOAT | {"online_steps": 0})
    text = make_report(tmp_path)
    assert "| Boat | Plain | 0 of 3 |\n| Boat | Mine | 0 of 3 |" in text and "it reached offline step 50" in text

    shutil.rmtree(runs / "offline")
    write_arm(runs / "offline", [0, 0, 0], refit=False, **BOAT | {"online_steps": 0})
    write_arm(runs / "a", [20, 22], refit=False, **BOAT)
    write_run(runs / "a", 99, 2, refit=False, record_count=-1, **BOAT)
    text = make_report(tmp_path)
    assert "| Boat | Plain | 10.0 ± 0.0 | 21.0 ± 1.4 | 15.5 ± 0.7 | 2 of 3 |" in text and "| 0 of 3 |" in text
    assert "refit = False" not in text

    write_arm(runs / "b", [25, 29, 30], script="my_method", shrink=0.8, **BOAT)
    text = make_report(tmp_path)
    assert read_means(tmp_path / "out" / "mine") == [("Boat", "Plain", "21.0"), ("Boat", "Mine", "28.0")]
    assert "## mine: My idea. Setting: data from boat.npz; 100 offline, 30 online" in text
    assert "| Boat | Mine | Plain | 6.0 |" in text and "All runs" not in text


def test_tasks_with_their_own_data_and_arms_with_their_own_budgets_share_a_table(tmp_path):
    runs = tmp_path / "runs"
    write_manifest(
        runs,
        {("Boat", "Offline"): {"folder": "a", "online_steps": 0}, ("Boat", "Online"): "b", ("Calm", "Online"): "c"},
    )
    write_run(runs / "a", 10, refit=False, actor_lr=0.01, **BOAT | {"online_steps": 0})
    write_run(runs / "b", 20, actor_lr=0.01, **BOAT)
    write_run(runs / "c", 30, actor_lr=0.01, **BOAT | {"dataset": "calm.npz", "origin": {"generated": {}}})
    text = make_report(tmp_path)
    expected_rows = [("Boat", "Offline", "10.0"), ("Boat", "Online", "20.0"), ("Calm", "Online", "30.0")]
    assert read_means(tmp_path / "out" / "mine") == expected_rows
    assert "boat.npz or generated data; 100 offline, 0 online or 100 offline, 30 online; actor_lr = 0.01\n" in text


@pytest.mark.parametrize(
    ("flags", "expected_rows"),
    [
        ({"task_sha256": "b"}, [("Boat, code a", "Mine", "1.0"), ("Boat, code b", "Mine", "2.0")]),
        ({"script_sha256": "1"}, [("Boat", "Mine, code = 00000000", "1.0"), ("Boat", "Mine, code = 1", "2.0")]),
        ({"batch_size": 8}, [("Boat", "Mine, batch_size = 256", "1.0"), ("Boat", "Mine, batch_size = 8", "2.0")]),
    ],
)
def test_differing_seeds_in_one_job_directory_are_not_pooled(tmp_path, flags, expected_rows):
    write_manifest(tmp_path / "runs", {("Boat", "Mine"): "a"})
    write_run(tmp_path / "runs" / "a", 1, 0, **BOAT | {"task_sha256": "a"})
    write_run(tmp_path / "runs" / "a", 2, 1, **BOAT | {"task_sha256": "a"} | flags)
    make_report(tmp_path)
    assert read_means(tmp_path / "out" / "mine") == expected_rows


def test_extended_study_has_a_section_per_budget_and_no_exclusions(tmp_path):
    runs = tmp_path / "runs"
    write_manifest(runs, {("Boat", "Mine"): "short"})
    write_manifest(runs, {("Boat", "Mine"): {"folder": "long", "online_steps": 60}}, setting="online-steps = 60")
    longer = write_run(runs / "long", 2, **BOAT | {"online_steps": 60})
    shutil.copytree(write_run(runs / "short", 1, **BOAT), longer / "online-30")
    text = make_report(tmp_path)
    assert [read_means(directory) for directory in sorted(tmp_path.glob("out/*/"))] == [
        [("Boat", "Mine", "1.0")],
        [("Boat", "Mine", "2.0")],
    ]
    assert "Excluded from" not in text


def test_study_option_selects_a_study_file_and_lists_it_among_the_choices(tmp_path):
    write_manifest(tmp_path / "runs", {("Boat", "Mine"): "a"}, name="../My $tudy")
    write_run(tmp_path / "runs" / "a", 1, **BOAT)
    write_run(tmp_path / "runs" / "other", 2)
    assert "All runs" in make_report(tmp_path)
    assert "All runs" not in make_report(tmp_path, study=("../My $tudy",))
    assert [read_means(directory) for directory in tmp_path.glob("out/*/")] == [[("Boat", "Mine", "1.0")]]
    with pytest.raises(UsageError, match=r"Choose from: \.\./My \$tudy, table1"):
        make_report(tmp_path, study=("mine",))


@pytest.mark.parametrize("damage", ['{"format": 1', "[]", '{"format": 1, "built_in": false}', '{"format": 9}'])
def test_invalid_manifest_is_named_and_its_runs_are_still_reported(tmp_path, damage):
    write_manifest(tmp_path / "runs", {("Boat", "Mine"): "a"}).write_text(damage)
    write_run(tmp_path / "runs" / "a", 1, **BOAT)
    text = make_report(tmp_path)
    assert "Cannot read studies/0.json" in text and "| toy:Boat-v0 | IQL + REFIT |" in text


def test_study_includes_only_runs_of_its_requested_budget(tmp_path):
    runs = tmp_path / "runs"
    write_manifest(runs, {("Boat", "Manual"): "a", ("Boat", "Waiting"): {"folder": "b", "online_steps": 60}})
    extended = write_run(runs / "a", 2, **BOAT | {"online_steps": 90})
    write_run(runs / "before", 1, **BOAT).rename(extended / "online-30")
    write_run(runs / "b", 3, refit=False, **BOAT)
    text = make_report(tmp_path)
    assert read_means(tmp_path / "out" / "mine") == [("Boat", "Manual", "1.0"), ("Boat", "Waiting", "")]
    assert "All runs. Setting: data from boat.npz; 100 offline, 90 online" in text


def test_study_on_a_custom_task_mentions_neither_the_paper_nor_its_studies(tmp_path):
    """These arms have the flags of the built-in study table7, at a ten-thousandth of its budgets."""
    write_manifest(tmp_path / "runs", {("Boat", "Plain"): "a", ("Boat", "Mine"): "b"})
    write_arm(tmp_path / "runs" / "a", [1, 2, 3], distill_steps=10, **BOAT)
    write_arm(tmp_path / "runs" / "b", [1, 2, 3], distill_steps=10, copy_std=True, **BOAT)
    text = make_report(tmp_path)
    assert re.findall(r"^## (\w+)", text, re.MULTILINE) == ["mine"] and "paper" not in text.lower()
    shutil.rmtree(tmp_path / "runs" / "studies")
    assert "## table7" in make_report(tmp_path)


def test_study_files_with_the_same_name_have_separate_sections(tmp_path):
    for directory, score in ("a", 1), ("b", 2):
        write_manifest(tmp_path / "runs", {("Boat", "Mine"): directory}, file=f"../{directory}/mine.toml")
        write_run(tmp_path / "runs" / directory, score, actor_lr=score, **BOAT)
    text = make_report(tmp_path)
    assert [read_means(directory) for directory in sorted(tmp_path.glob("out/*/"))] == [
        [("Boat", "Mine", "1.0")],
        [("Boat", "Mine", "2.0")],
    ]
    assert "../a/mine.toml" in text and "../b/mine.toml" in text


def test_one_study_file_is_one_section_across_runs_directories(tmp_path):
    runs = tmp_path / "runs"
    write_manifest(runs / "a", {("Boat", "Mine"): "job"}, file="../../mine.toml")
    write_manifest(runs / "b" / "c", {("Boat", "Mine"): "job"}, file="../../../mine.toml")
    write_run(runs / "a" / "job", 1, 0, **BOAT)
    write_run(runs / "b" / "c" / "job", 2, 1, **BOAT)
    make_report(tmp_path)
    assert [path.name for path in tmp_path.glob("out/*/")] == ["mine"]
    assert read_means(tmp_path / "out" / "mine") == [("Boat", "Mine", "1.5")]


def write_mixed_study(root, **boat_cell):
    """Write a study of Hopper, which has a normalised score, and Boat, whose score is not its return."""
    write_manifest(root, {("Hopper", "Mine"): "a", ("Boat", "Mine"): {"folder": "b"} | boat_cell})
    write_arm(root / "a", [10, 20], **BOAT | {"env": "hopper-medium-v2"})
    for directory, episode_return in zip(write_arm(root / "b", [-7, -9], **BOAT), [-140, -120]):
        edit_records(directory, lambda records, y=episode_return: [record | {"eval/return": y} for record in records])


def test_iqm_excludes_a_task_without_a_normalized_score(tmp_path):
    write_mixed_study(tmp_path / "runs")
    assert "The IQM excludes Boat." in make_report(tmp_path)
    (row,) = read_csv(tmp_path / "out" / "mine" / "scores-iqm.csv")
    assert (row["iqm"], row["tasks"]) == ("15.0", "1")
    assert "aggregate" not in [spec.name for spec in figures.plan_figures(read_catalog(tmp_path).custom_studies[0])]


def test_reference_returns_normalize_a_task_for_the_iqm(tmp_path):
    write_mixed_study(tmp_path / "runs", reference_returns=[-200, 0])  # Boat's scores become 30 and 40.
    assert "The IQM excludes" not in make_report(tmp_path)
    (row,) = read_csv(tmp_path / "out" / "mine" / "scores-iqm.csv")
    assert (row["iqm"], row["tasks"]) == ("25.0", "2")
    assert read_means(tmp_path / "out" / "mine")[1] == ("Boat", "Mine", "-8.0")


@pytest.mark.parametrize("reference_returns", [[1, 1], [2, 1], [0, float("nan")], [1], "ab", 5])
def test_invalid_reference_returns_are_reported(tmp_path, reference_returns):
    write_mixed_study(tmp_path / "runs", reference_returns=reference_returns)
    assert "Cannot read studies/0.json" in make_report(tmp_path)


@pytest.mark.parametrize("other_task", [{"env": "Other-v0"}, {"env": CHEETAH, "data_source": "caller"}])
def test_raw_returns_of_different_tasks_are_never_pooled(tmp_path, other_task):
    write_manifest(tmp_path / "runs", {("Boat", "Mine"): "a", ("Other", "Mine"): "b"})
    write_arm(tmp_path / "runs" / "a", [1, 2], **BOAT)
    for directory in write_arm(tmp_path / "runs" / "b", [1000, 2000], **BOAT | other_task):
        edit_records(directory, lambda records: [row | {"eval/return": row["eval/score"]} for row in records])
    assert "The IQM excludes Boat; Other." in make_report(tmp_path)
    assert not list(tmp_path.glob("out/*/scores-iqm.*"))
