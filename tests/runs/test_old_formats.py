"""Run directories that releases 0.1.0 and 0.2.0 wrote still resume, extend, branch and report.

tests/experiments/test_experiments_evaluate.py evaluates them.
"""

import shutil
import tarfile

import numpy as np
import pytest

from experiments import report
from faulty_envs import Unseeded
from synthetic_runs import read_csv
from tiny_runs import (
    ROOT,
    TWO_SEEDS,
    assert_all_phases_ran,
    find_episode_boundaries,
    get_cli_error,
    patch_environment,
    read_arrays,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    read_policy,
    read_untimed_metrics,
    run_script,
)

INTERRUPTED_RUNS = {
    "iql_refit": ("offline", "distill", "online"),
    "calql_refit": ("offline", "distill", "online"),
    "iql_opt": ("offline", "collect", "pretrain", "online"),
    "calql_pars": ("offline", "online"),
    "iql_cpr": ("offline", "online", "revival"),
    "calql_cpr": ("offline", "online", "revival"),
}
RELEASED_SCRIPTS = tuple(INTERRUPTED_RUNS)
VARIANTS = {"format-1": "format-1/{}", "format-2": "format-2/{}", "format-2-normalized": "format-2/{}-normalized"}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_format = pytest.mark.parametrize("variant", ["format-1", "format-2"])
# Normalisation is bookkeeping, which test_copies.py holds identical, so one script of each backbone is tested with it.
CASES = [(script, variant) for script in RELEASED_SCRIPTS for variant in ("format-1", "format-2")]
CASES += [("iql_refit", "format-2-normalized"), ("calql_refit", "format-2-normalized")]
every_case = pytest.mark.parametrize(("script", "variant"), CASES)


@pytest.fixture(scope="module")
def archive_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("old-formats")
    for name in "format-1", "format-2":
        with tarfile.open(ROOT / "tests" / "data" / f"{name}.tar.xz") as archive:
            archive.extractall(root / name, filter="data")
    return root


@pytest.fixture
def get_old_run(archive_root, variant):
    """`get_old_run(script, name)` returns a directory from the archives. Do not modify it."""
    return lambda script, name: archive_root / VARIANTS[variant].format(script) / name


def resume_run(old_run, directory, **flags):
    shutil.copytree(old_run, directory, dirs_exist_ok=True)
    config = read_config(old_run)
    flags |= {"normalize_observations": config["normalize_observations"], "resume_changed_code": True}
    return run_script(config["script"], directory, **flags)


def read_old_transitions(directory, seed=0):
    arrays = read_arrays(directory / f"seed-{seed}" / "checkpoint.npz")
    prefix = "1/" if read_config(directory, seed)["format"] == 1 else "online/"
    return {name.removeprefix(prefix): column for name, column in arrays.items() if name.startswith(prefix)}


def assert_transitions_preserved(directory, old_run, seed=0):
    checkpoint = read_checkpoint(directory, seed)
    for name, column in read_old_transitions(old_run, seed).items():
        if name != "returns":
            np.testing.assert_array_equal(checkpoint[name][: len(column)], column)


def assert_results_close(directory, expected_directory, seed=0):
    """Releases round differently, and an older release's record has fewer keys."""
    records = read_untimed_metrics(directory, seed)
    for record, expected in zip(records, read_untimed_metrics(expected_directory, seed), strict=True):
        assert record.pop("phase") == expected.pop("phase")
        keys = min(record, expected, key=len)
        assert {key: record[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, 1e-3, 1e-5)
    for name, array in read_policy(expected_directory, seed).items():
        np.testing.assert_allclose(read_policy(directory, seed)[name], array, atol=2e-5)


def assert_returns_correct(directory):
    """Check each finished episode. The toy robot's rewards are dense, so nothing is added after a truncation."""
    online = read_checkpoint(directory)
    last_indices = np.flatnonzero(find_episode_boundaries(online))
    assert len(last_indices) >= 3
    discount = read_config(directory)["discount"]
    for start, last in zip([0, *last_indices + 1], last_indices):
        for index in range(start, last + 1):
            rewards = online["rewards"][index : last + 1]
            assert online["returns"][index] == pytest.approx(rewards @ discount ** np.arange(len(rewards)), rel=1e-5)


def assert_run_continued(directory, old_run, reference_run):
    """The result equals the old release's uninterrupted run, except for format 1's Cal-QL, which had wrong returns."""
    old_config = read_config(old_run)
    script = old_config["script"]
    old_finished_run = old_run.parent / "finished"
    assert_transitions_preserved(directory, old_run)
    config = read_config(directory)
    assert (config["format"], config["warnings"]) == (3, [])
    assert [hashes["script_sha256"] for hashes in config["earlier_code"]] == [old_config["script_sha256"]]
    if script.startswith("calql"):
        assert_returns_correct(directory)
    if script.startswith("iql") or old_config["format"] == 2:
        assert_results_close(directory, old_finished_run)
    elif len(read_old_transitions(old_run).get("rewards", ())) == 0:
        assert_results_close(directory, reference_run(script))
    else:  # Some updates used the wrong returns, so only the schedule is comparable.
        total_steps = [record["total_step"] for record in read_metrics(directory)]
        assert total_steps == [record["total_step"] for record in read_metrics(old_finished_run)]
        assert read_checkpoint(directory)["updates"] == read_checkpoint(reference_run(script))["updates"]


@pytest.mark.parametrize(
    ("script", "variant", "name"),
    [(script, variant, name) for script, variant in CASES for name in INTERRUPTED_RUNS[script]],
)
def test_run_stopped_in_any_phase_resumes(get_old_run, script, name, reference_run, tmp_path):
    old_run = get_old_run(script, name)
    assert_run_continued(resume_run(old_run, tmp_path), old_run, reference_run)
    assert read_metrics(tmp_path)[: len(read_metrics(old_run))] == read_metrics(old_run)


@every_format
def test_killed_run_rewrites_records_after_its_checkpoint(get_old_run, reference_run, tmp_path):
    old_run = get_old_run("iql_refit", "killed")
    assert_run_continued(resume_run(old_run, tmp_path), old_run, reference_run)
    assert read_metrics(tmp_path)[:8] == read_metrics(old_run)[:8]
    assert read_metrics(tmp_path)[8]["time/elapsed"] != read_metrics(old_run)[8]["time/elapsed"]


@every_format
def test_two_seeds_resume_together(get_old_run, tmp_path):
    resume_run(get_old_run("iql_refit", "two-seeds"), tmp_path, seed=TWO_SEEDS, refit=False)
    for seed in TWO_SEEDS:
        assert_transitions_preserved(tmp_path, get_old_run("iql_refit", "two-seeds"), seed)
        assert_results_close(tmp_path, get_old_run("iql_refit", "two-seeds-finished"), seed)


@every_format
def test_resume_requires_resume_changed_code(get_old_run, tmp_path):
    files = read_files(shutil.copytree(get_old_run("iql_refit", "online"), tmp_path, dirs_exist_ok=True))
    assert "--resume-changed-code" in get_cli_error("iql_refit", tmp_path)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("variant", ["format-2"])
def test_stored_random_npz_serves_as_dataset_file(get_old_run, tmp_path):
    old_run = get_old_run("iql_refit", "unseeded")
    with patch_environment(Unseeded):
        assert_all_phases_ran(resume_run(old_run, tmp_path, dataset="random.npz"))
    assert read_metrics(tmp_path)[: len(read_metrics(old_run))] == read_metrics(old_run)


@every_format
@pytest.mark.parametrize("script", ["calql_refit", "calql_pars", "calql_cpr"])
def test_archived_calql_returns_need_recomputing(get_old_run, script):
    """Otherwise `assert_returns_correct` could not detect a missing recomputation."""
    online = read_old_transitions(get_old_run(script, "online"))
    last_indices = np.flatnonzero(find_episode_boundaries(online))
    assert not np.allclose(online["returns"][last_indices], online["rewards"][last_indices])


@every_case
def test_finished_run_extends_and_keeps_its_result(get_old_run, script, reference_run, tmp_path):
    old_run = get_old_run(script, "shorter")
    assert_run_continued(resume_run(old_run, tmp_path), old_run, reference_run)
    earlier_records = read_metrics(old_run)[:-1]
    assert read_metrics(tmp_path)[: len(earlier_records)] == earlier_records
    for name in "config.json", "metrics.jsonl", "policy.npz", "checkpoint.npz":
        assert (tmp_path / "seed-0" / "online-17" / name).read_bytes() == (old_run / "seed-0" / name).read_bytes()


@every_case
def test_finished_run_prints_result_and_is_unchanged(get_old_run, script, tmp_path, capsys):
    old_run = get_old_run(script, "finished")
    resume_run(old_run, tmp_path)
    stdout = capsys.readouterr().out
    assert "nothing was trained" in stdout
    assert f"online: {read_metrics(old_run)[-1]['eval/score']:.1f}" in stdout
    assert read_files(tmp_path) == {tmp_path / path.relative_to(old_run): x for path, x in read_files(old_run).items()}


@pytest.mark.parametrize(("parent_script", "variant"), CASES)
def test_branch_starts_from_old_offline_checkpoint(get_old_run, variant, parent_script, reference_run, tmp_path):
    script = "calql_pars" if parent_script == "calql_pars" else parent_script.split("_")[0] + "_refit"
    parent = shutil.copytree(get_old_run(parent_script, "online"), tmp_path / "parent")
    parent_files = read_files(parent)
    is_normalized = variant.endswith("normalized")
    branch = run_script(script, tmp_path / "branch", from_offline="../parent", normalize_observations=is_normalized)
    offline_records = [record for record in read_metrics(parent) if record["phase"] == "offline"]
    assert read_metrics(branch)[: len(offline_records)] == offline_records
    assert read_files(parent) == parent_files
    assert read_config(branch)["parent"].items() >= {"script": parent_script, "other_code": True}.items()
    has_wrong_returns = variant == "format-1" and script.startswith("calql")
    assert_results_close(branch, reference_run(script) if has_wrong_returns else get_old_run(script, "finished"))


def write_report(directory, **options):
    """Return the rows of runs.csv by run directory, and the text of report.md."""
    report.main(report.Args(directory / "runs", directory / "report", figure_format="svg", **options))
    rows = {row["folder"]: row for row in read_csv(directory / "report" / "runs.csv")}
    return rows, (directory / "report" / "report.md").read_text(encoding="utf-8")


@every_variant
def test_report_reads_finished_runs(get_old_run, tmp_path):
    for script in RELEASED_SCRIPTS:
        shutil.copytree(get_old_run(script, "finished"), tmp_path / "runs" / script)
    rows, text = write_report(tmp_path)
    for script in RELEASED_SCRIPTS:
        expected_score = read_metrics(get_old_run(script, "finished"))[-1]["eval/score"]
        assert float(rows[f"{script}/seed-0"]["score"]) == expected_score
    for arm in "IQL + REFIT", "IQL + OPT", "IQL + CPR", "Cal-QL + REFIT", "Cal-QL + PARS", "Cal-QL + CPR":
        assert f"| {arm}" in text


@every_format
def test_report_reads_unfinished_run_and_extended_run_with_records_of_two_formats(get_old_run, tmp_path):
    old_run = get_old_run("iql_refit", "shorter")
    extended_run = resume_run(old_run, tmp_path / "runs" / "extended")
    shutil.copytree(get_old_run("iql_refit", "two-seeds"), tmp_path / "runs" / "stopped")
    rows, text = write_report(tmp_path, metrics=("actor/std",))
    assert float(rows["extended/seed-0"]["score"]) == read_metrics(extended_run)[-1]["eval/score"]
    assert float(rows["extended/seed-0/online-17"]["score"]) == read_metrics(old_run)[-1]["eval/score"]
    assert "stopped/seed-1 has no final score" in text
    assert list(tmp_path.glob("report/*/metric-actor-std.svg"))
