"""The contents of a run directory, and which commands may use it."""

import dataclasses
import errno
import hashlib
import json
import shutil
import sys
from unittest import mock

import filelock
import numpy as np
import pytest

import iql_refit
from faulty_envs import Unseeded
from tiny_runs import (
    ROOT,
    SCRIPTS,
    TWO_SEEDS,
    assert_same_run,
    build_cli_arguments,
    call_at_step,
    get_cli_error,
    get_default_run_directory,
    make_toy_task,
    patch_environment,
    read_arrays,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    run_command,
    run_script,
    run_until_crash,
    run_until_signal,
)
from toy_robot import Slider

PLASTICITY_KEYS = {
    f"{network}/{name}" for network in ("actor", "critic") for name in ("fau", "dormant", "srank", "weight_norm")
}


@pytest.fixture
def finished_run(reference_run, tmp_path):
    return shutil.copytree(reference_run("iql_refit"), tmp_path / "finished")


# ------------------------------------------------------------------------------------------------------------- Contents
def test_directory_holds_five_files_without_pickles_or_offline_data(reference_run):
    paths = read_files(reference_run("iql_refit") / "seed-0")
    names = {"config.json", "metrics.jsonl", "policy.npz", "checkpoint.npz", "offline.npz"}
    assert {path.name for path in paths} == names
    for path in (path for path in paths if path.suffix == ".npz"):
        with np.load(path, allow_pickle=False) as file:
            assert not any(60 in array.shape for array in file.values())


def test_config_has_every_resolved_flag_and_provenance(reference_run):
    config = read_config(reference_run("iql_refit", seed=TWO_SEEDS), seed=1)
    unset_flags = {field.name for field in dataclasses.fields(iql_refit.Args) if config[field.name] is None}
    assert unset_flags == {"from_offline", "env_kwargs", "offline_share", "snapshot_every"}
    assert (config["format"], config["script"], config["seed"], config["data_source"]) == (3, "iql_refit", 1, "random")
    assert config["script_sha256"] == hashlib.sha256((ROOT / "iql_refit.py").read_bytes()).hexdigest()
    assert config["versions"]["numpy"] == np.__version__ and config["device"]
    assert (config["warnings"], config["error"], config["parent"]) == ([], None, None)
    assert config["data_fingerprint"] == read_config(reference_run("iql_refit"))["data_fingerprint"]


def test_warnings_are_stored_once_and_survive_resume(tmp_path):
    def make_task(*warnings):
        return make_toy_task()._replace(origin={"warnings": list(warnings)})

    run_until_signal("iql_refit", tmp_path, "offline", 5, task=make_task("first", "repeated"))
    assert read_config(tmp_path)["warnings"] == ["first", "repeated"]
    run_script("iql_refit", tmp_path, make_task("repeated", "last"))
    assert read_config(tmp_path)["warnings"] == ["first", "repeated", "last"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_budgets_run_exactly_and_each_record_is_written_once(script, reference_run):
    segments = [("offline", [5, 6, 10, 12, 13])]
    if script.endswith("refit"):
        segments.append(("distill", [5, 6, 9]))
    segments.append(("online", [5, 10]))
    if script == "iql_opt":
        segments.append(("pretrain", [5, 6, 7]))
    segments.append(("online", [15, 20, 23]))
    records = read_metrics(reference_run(script))
    expected = [(phase, step) for phase, steps in segments for step in steps]
    assert [(record["phase"], record["step"]) for record in records] == expected

    step_counts = {}
    for record in records:
        step_counts[record["phase"]] = record["step"]
        assert record["total_step"] == sum(step_counts.values())
    checkpoint = read_checkpoint(reference_run(script))
    assert len(checkpoint["rewards"]) == 23
    config = read_config(reference_run(script))
    if script != "calql_cpr":  # Its critics are not updated until an episode has ended.
        assert checkpoint["updates"] == 13 + (23 - config["collect_steps"]) * config.get("critic_updates", 1)


def test_records_hold_metrics_that_are_due_at_their_step(reference_run):
    keys = {(record["phase"], record["step"]): set(record) for record in read_metrics(reference_run("iql_refit"))}
    common = {"phase", "step", "total_step", "time/elapsed"}
    evaluated = {"eval/return", "eval/score", "eval/score_std", "eval/length", "eval/episodes", "eval/info/position"}
    evaluated |= {"time/evaluation"}
    logged = PLASTICITY_KEYS | {"time/updates_per_second", "actor/loss", "critic/loss", "value/loss"}
    logged |= {"actor/std", "critic/q"}
    assert keys["offline", 10] == common | logged
    assert keys["offline", 6] == common | evaluated
    assert keys["offline", 13] == common | logged | evaluated
    assert keys["online", 10] == common | logged | evaluated  # No episode has ended since step 5.
    assert keys["online", 15] == common | logged | {"online/return", "online/episodes"}


def test_phases_of_zero_steps_write_records_without_throughput_or_losses(tmp_path):
    records = read_metrics(run_script("iql_refit", tmp_path, offline_steps=0, distill_steps=0, online_steps=0))
    assert [(record["phase"], record["step"]) for record in records] == [("offline", 0), ("distill", 0), ("online", 0)]
    for record in records:
        assert set(record) >= PLASTICITY_KEYS | {"eval/score"}
        assert not any(key.endswith(("loss", "per_second")) for key in record)


# ------------------------------------------------------------------------------------------------------------ Snapshots
def read_snapshots(directory):
    """Return each snapshot's arrays, without `progress`, which holds timings."""
    snapshots = {}
    for path in (directory / "seed-0" / "snapshots").iterdir():
        snapshots[path.stem] = {name: x.tobytes() for name, x in read_arrays(path).items() if name != "progress"}
    return snapshots


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ("iql_refit", "offline-5 offline-10 distill-5 online-5 online-10 online-15 online-20"),
        ("iql_opt", "offline-5 offline-10 online-5 online-10 pretrain-5 online-15 online-20"),
        ("iql_cpr", "offline-5 offline-10 online-5 online-10 online-15 online-20"),
    ],
)
def test_snapshots_are_written_at_each_multiple_and_do_not_change_results(script, names, reference_run):
    directory = reference_run(script, snapshot_every=5)
    assert read_snapshots(directory).keys() == set(names.split())
    assert_same_run(directory, reference_run(script))


def test_snapshot_holds_state_at_its_step_without_online_transitions(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path, "online", 15)
    checkpoint = read_arrays(tmp_path / "seed-0" / "checkpoint.npz")
    names = [name for name in checkpoint if name.startswith(("state/", "observation_"))]
    snapshot = read_snapshots(reference_run("iql_refit", snapshot_every=5))["online-15"]
    assert snapshot == {name: checkpoint[name].tobytes() for name in names}


def test_snapshots_are_identical_after_interruptions(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path, "offline", 5, snapshot_every=5)
    run_until_crash("iql_refit", tmp_path, "online", 15, snapshot_every=5)
    run_script("iql_refit", tmp_path, snapshot_every=5)
    assert read_snapshots(tmp_path) == read_snapshots(reference_run("iql_refit", snapshot_every=5))


def test_resume_may_enable_snapshots_between_logged_steps(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path, "online", 10)
    assert_same_run(run_script("iql_refit", tmp_path, snapshot_every=7), reference_run("iql_refit"))
    assert read_snapshots(tmp_path).keys() == {"online-14", "online-21"}


# ------------------------------------------------------------------------------------------------------------- Identity
def test_finished_run_prints_result_and_changes_nothing(finished_run, capsys):
    files = read_files(finished_run)
    run_script("iql_refit", finished_run)
    stdout = capsys.readouterr().out
    assert "nothing was trained" in stdout and f"online: {read_metrics(finished_run)[-1]['eval/score']:.1f}" in stdout
    assert read_files(finished_run) == files


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("iql_refit", {"freeze_ratio": 0.25}, "freeze_ratio is 0.5 there and 0.25 here"),
        ("iql_refit", {"refit": False}, "refit is True there and False here"),
        ("iql_refit", {"offline_steps": 14}, "offline_steps is 13 there and 14 here"),
        ("iql_refit", {"eval_every": 3}, "eval_every"),
        ("iql_refit", {"dataset_size": 59}, "data_fingerprint"),
        ("iql_refit", {"seed": 7, "beta": 1.0}, "beta"),
        ("iql_refit", {"online_steps": 20}, "already run 23 online steps"),
        ("iql_cpr", {}, "script is iql_refit there and iql_cpr here"),
    ],
)
def test_other_identity_is_rejected_with_difference_named(script, flags, message, finished_run):
    files = read_files(finished_run)
    assert message in get_cli_error(script, finished_run, **flags)
    assert read_files(finished_run) == files


def test_default_directory_of_builtin_task_depends_only_on_identity(tmp_path):
    def get_name(**flags):
        return get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1", **flags)

    name = get_name()
    assert name.startswith("runs/iql_refit-Pendulum-v1-")
    free_flags = {"seed": (3, 4), "online_steps": 99, "track": True, "from_offline": ".", "snapshot_every": 2}
    assert get_name(**free_flags) == get_name(resume_changed_code=True, freeze_ratio=0.5) == name
    assert get_name(refit=False) == get_name(refit=False, freeze_ratio=0.1, distill_steps=1, copy_std=True)
    identity_flags = {"refit": False, "freeze_ratio": 0.1, "dataset_size": 59, "offline_steps": 1, "final_episodes": 3}
    names = {name, *(get_name(**{flag: value}) for flag, value in identity_flags.items())}
    assert len(names) == 1 + len(identity_flags)


def test_edited_script_never_reuses_result_of_old_code(reference_run, tmp_path, monkeypatch):
    run_until_signal("iql_refit", tmp_path / "run", "distill", 5)
    old_hash = read_config(tmp_path / "run")["script_sha256"]
    old_name = get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1")
    (tmp_path / "iql_refit.py").write_bytes((ROOT / "iql_refit.py").read_bytes() + b"# an edit\n")
    with monkeypatch.context() as patch:
        patch.setattr(iql_refit, "__file__", str(tmp_path / "iql_refit.py"))
        assert get_default_run_directory("iql_refit", tmp_path, env="Pendulum-v1") != old_name
        assert "--resume-changed-code" in get_cli_error("iql_refit", tmp_path / "run")
        run_script("iql_refit", tmp_path / "run", resume_changed_code=True)
    assert_same_run(tmp_path / "run", reference_run("iql_refit"))
    assert [hashes["script_sha256"] for hashes in read_config(tmp_path / "run")["earlier_code"]] == [old_hash]


# -------------------------------------------------------------------------------------------------------------- Locking
def test_second_process_is_rejected_while_first_is_running(reference_run, tmp_path):
    results = []

    def run_second_process():
        arguments = [sys.executable, ROOT / "iql_refit.py", *build_cli_arguments()]
        results.append(run_command(arguments, tmp_path, PYTHONPATH=ROOT / "tests" / "support"))

    with call_at_step("offline", 5, run_second_process):
        run_script("iql_refit", tmp_path)
    assert results[0].returncode == 1 and "Traceback" not in results[0].stderr
    assert results[0].stderr.splitlines()[-1].startswith("error: Cannot lock seed-0.")
    assert_same_run(tmp_path, reference_run("iql_refit"))


@pytest.mark.parametrize(("make_env", "flags"), [(Slider, {"eval_every": 3}), (Unseeded, {})], ids=["flags", "data"])
def test_second_of_two_concurrent_commands_with_different_settings_is_rejected(make_env, flags, tmp_path):
    first_command_files = {}

    def run_first_command_then_lock(*arguments):
        """The second command acquires its first lock after it has found the directory empty."""
        patched_lock.stop()
        run_until_signal("iql_refit", tmp_path, "offline", 5)
        first_command_files.update(read_files(tmp_path))
        return filelock.FileLock(*arguments)

    patched_lock = mock.patch.object(filelock, "FileLock", run_first_command_then_lock)
    with patch_environment(make_env):
        patched_lock.start()
        assert "holds a run with other settings" in get_cli_error("iql_refit", tmp_path, seed=1, **flags)
    assert read_files(tmp_path) == first_command_files


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_stale_lock_of_other_node_is_named_without_flock(finished_run):
    lock_path = finished_run / "seed-0" / ".lock"
    lock_path.write_text("4242\nanother-node\n")
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        assert "delete seed-0/.lock" in get_cli_error("iql_refit", finished_run)
        lock_path.unlink()
        run_script("iql_refit", finished_run)


# -------------------------------------------------------------------------------------------------- Damaged directories
def truncate_file(path):
    path.write_bytes(path.read_bytes()[:500])


def test_run_with_damaged_checkpoint_can_be_branched_from(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path / "damaged", "online", 10)
    truncate_file(tmp_path / "damaged" / "seed-0" / "checkpoint.npz")
    assert_same_run(run_script("iql_refit", tmp_path / "branch", from_offline="../damaged"), reference_run("iql_refit"))


@pytest.mark.parametrize(
    ("name", "damage_file", "message"),
    [
        ("checkpoint.npz", lambda path: path.unlink(), "Cannot read seed-0/checkpoint.npz"),
        ("checkpoint.npz", truncate_file, "Cannot read seed-0/checkpoint.npz"),
        ("metrics.jsonl", lambda path: path.unlink(), "metrics.jsonl for seed-0 has lost records"),
        ("metrics.jsonl", lambda path: path.write_text("{\n"), "Cannot read seed-0/metrics.jsonl"),
        ("config.json", lambda path: path.unlink(), "Cannot read seed-0/config.json"),
        ("config.json", lambda path: path.write_text(""), "Cannot read seed-0/config.json"),
        ("config.json", lambda path: path.write_text(json.dumps({"format": 4})), "format 4"),
    ],
)
def test_damaged_file_is_named_and_directory_is_unchanged(name, damage_file, message, finished_run):
    damage_file(finished_run / "seed-0" / name)
    files = read_files(finished_run)
    assert message in get_cli_error("iql_refit", finished_run, online_steps=30)
    assert read_files(finished_run) == files
