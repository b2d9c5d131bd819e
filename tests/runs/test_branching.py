"""--from-offline: a branch gives the results of a complete run."""

import os
import shutil
from unittest import mock

import pytest

from tiny_runs import (
    SCRIPTS,
    TWO_SEEDS,
    assert_runs_close,
    assert_same_run,
    get_cli_error,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    run_script,
    run_until_crash,
    run_until_signal,
    update_config,
)


def get_backbone_script(script):
    return script if script in ("calql_pars", "calql_wsrl") else f"{script.split('_')[0]}_refit"


def read_offline_metrics(directory):
    return [record for record in read_metrics(directory) if record["phase"] == "offline"]


@pytest.fixture
def parent(reference_run, tmp_path):
    """A finished run, which is "../parent" relative to a branch in `tmp_path / "branch"`."""
    return shutil.copytree(reference_run("iql_refit"), tmp_path / "parent")


@pytest.mark.parametrize("script", SCRIPTS)
def test_branch_from_backbone_equals_complete_run(script, reference_run, tmp_path):
    parent = shutil.copytree(reference_run(get_backbone_script(script)), tmp_path / "parent")
    parent_files = read_files(parent)
    branch = run_script(script, tmp_path / "branch", from_offline="../parent")
    assert_same_run(branch, reference_run(script))
    assert read_offline_metrics(branch) == read_offline_metrics(parent)  # Equal timings show that they were copied.
    assert read_files(parent) == parent_files


def test_larger_offline_budget_continues_parent(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path / "parent", "offline", 7, offline_steps=7)  # before its final evaluation
    branch = run_script("iql_refit", tmp_path / "branch", from_offline="../parent")
    assert_same_run(branch, reference_run("iql_refit"))
    assert read_metrics(branch)[:2] == read_metrics(tmp_path / "parent")


def test_interrupted_branch_resumes_without_parent(parent, reference_run, tmp_path):
    run_until_crash("iql_refit", tmp_path / "branch", "distill", 6, from_offline="../parent")
    shutil.rmtree(parent)
    assert_same_run(run_script("iql_refit", tmp_path / "branch"), reference_run("iql_refit"))


@pytest.mark.parametrize("seeds", [(0,), TWO_SEEDS], ids=["one seed", "two seeds"])
def test_branch_resumes_after_kill_at_every_rename_of_first_two_checkpoints(seeds, reference_run, tmp_path):
    """A copy made just before a rename equals what SIGKILL leaves at that point, temporary files included."""
    flags = {"seed": seeds, "log_every": 12, "final_episodes": 0}  # Records take most of a tiny run's time.
    expected = shutil.copytree(reference_run("iql_refit", **flags), tmp_path / "parent")
    replace = os.replace
    killed_directories = []
    renamed_names = []

    def copy_and_replace(source, destination):
        if str(destination).startswith("seed-"):
            copy = shutil.copytree(tmp_path / "branch", tmp_path / f"killed-{len(killed_directories)}")
            killed_directories.append(copy)
            renamed_names.append(os.path.basename(destination))
        replace(source, destination)

    with mock.patch.object(os, "replace", copy_and_replace):
        run_until_crash("iql_refit", tmp_path / "branch", "distill", 1, from_offline="../parent", **flags)
    assert renamed_names.count("checkpoint.npz") == 2 * len(seeds)
    assert renamed_names.count("offline.npz") == len(seeds)

    for directory in killed_directories:
        run_script("iql_refit", directory, from_offline="../parent", **flags)
        assert not list(directory.rglob("*.partial"))
        if len(seeds) == 1:
            assert_same_run(directory, expected)
        for seed in seeds:  # Seeds at different steps resume separately, which changes the rounding.
            assert_runs_close(directory, expected, seed)
            assert (directory / f"seed-{seed}" / "offline.npz").exists()
            assert read_config(directory, seed)["parent"]["script"] == "iql_refit"


def test_parent_written_by_other_code_is_accepted_and_recorded(parent, reference_run, tmp_path, capsys):
    update_config(parent, script_sha256="other")
    branch = run_script("iql_refit", tmp_path / "branch", from_offline="../parent")
    assert_same_run(branch, reference_run("iql_refit"))
    (warning,) = read_config(branch)["warnings"]
    assert "Other code wrote the parent" in warning
    assert warning in capsys.readouterr().err
    assert read_config(branch)["parent"].items() >= {"script_sha256": "other", "other_code": True}.items()


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("iql_refit", {"env": "Pendulum-v1"}, "env is toy_robot:Slider-v0 there and Pendulum-v1 here"),
        ("iql_refit", {"dataset_size": 61}, "data_fingerprint"),
        ("iql_refit", {"hidden_size": 32}, "hidden_size is 16 there and 32 here"),
        ("iql_refit", {"actor_layers": 3}, "actor_layers is 2 there and 3 here"),
        ("iql_refit", {"expectile": 0.8}, "expectile"),
        ("iql_refit", {"reward_shift": 1.0}, "reward_shift"),
        ("iql_refit", {"normalize_observations": True}, "normalize_observations"),
        ("iql_refit", {"freeze_offline": True}, "freeze_offline"),
        ("iql_refit", {"offline_steps": 12}, "ran more --offline-steps"),
        ("iql_refit", {"seed": TWO_SEEDS}, "seed-1 has no finished offline phase"),
        ("iql_opt", {"actor_lr": 0.1}, "actor_lr"),
        ("iql_cpr", {"beta": 1.0}, "beta"),
        ("calql_refit", {}, "backbone is iql there and calql here"),
    ],
)
def test_parent_with_other_offline_settings_is_rejected(script, flags, message, parent, tmp_path):
    assert message in get_cli_error(script, tmp_path / "branch", from_offline=parent, **flags)
    assert read_files(tmp_path / "branch") == {}


def test_pars_cannot_branch_from_plain_calql(reference_run, tmp_path):
    assert "backbone" in get_cli_error("calql_pars", tmp_path, from_offline=reference_run("calql_refit"))


def test_unfinished_offline_phase_is_rejected(tmp_path):
    run_until_signal("iql_refit", tmp_path / "parent", "offline", 5)
    assert read_checkpoint(tmp_path / "parent")["step"] == 5
    assert "no finished offline phase" in get_cli_error("iql_refit", tmp_path / "branch", from_offline="../parent")
