"""A run that is stopped, killed or extended gives the results of an uninterrupted run, bit for bit."""

import os
import shutil
import signal

import gymnasium
import numpy as np
import pytest

from faulty_envs import Unseeded
from tiny_runs import (
    SCRIPTS,
    TWO_SEEDS,
    advance_clock_at_step,
    assert_all_phases_ran,
    assert_runs_close,
    assert_same_run,
    call_at_step,
    find_episode_boundaries,
    get_cli_error,
    make_toy_task,
    patch_environment,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    run_script,
    run_subprocess_until_signal,
    run_until_crash,
    run_until_signal,
)

# (phase, step) in execution order, by method. The steps of CPR's revivals are numbered consecutively.
INTERRUPT_POINTS = {
    "refit": [("offline", 6), ("offline", 13), ("distill", 6), ("online", 10), ("online", 23)],
    "opt": [("offline", 6), ("online", 1), ("online", 10), ("pretrain", 6), ("online", 15)],
    "pars": [("offline", 6), ("online", 11), ("online", 20)],
    "wsrl": [("offline", 6), ("online", 5), ("online", 10), ("online", 20)],
    "cpr": [("offline", 6), ("online", 10), ("revival", 5), ("online", 15), ("revival", 10), ("online", 21)],
}


def get_interrupt_points(script):
    return INTERRUPT_POINTS[script.split("_")[1]]


def assert_mid_episode_checkpoint_resumes(script, directory, expected_directory, seeds):
    saved_step = read_checkpoint(directory)["step"]
    assert read_metrics(directory)[-1]["step"] > saved_step  # The resume must not duplicate these records.
    assert not find_episode_boundaries(read_checkpoint(expected_directory))[saved_step - 1]
    assert_same_run(run_script(script, directory, seed=seeds), expected_directory, seeds)


@pytest.mark.parametrize("script", SCRIPTS)
def test_sigterm_in_any_phase_resumes_bit_for_bit(script, reference_run, tmp_path):
    for phase, step in get_interrupt_points(script):
        run_until_signal(script, tmp_path, phase, step)
        assert read_checkpoint(tmp_path)["step"] >= step
    assert_same_run(run_script(script, tmp_path), reference_run(script))


@pytest.mark.parametrize("script", SCRIPTS)
def test_crash_in_any_phase_resumes_bit_for_bit(script, reference_run, tmp_path):
    for phase, step in get_interrupt_points(script):
        run_until_crash(script, tmp_path, phase, step)
    assert_same_run(run_script(script, tmp_path), reference_run(script))


@pytest.mark.parametrize("script", SCRIPTS)
def test_crash_after_mid_episode_checkpoint_resumes_bit_for_bit(script, reference_run, tmp_path):
    run_until_signal(script, tmp_path, "online", 10)
    run_until_crash(script, tmp_path, "online", 20)
    assert_mid_episode_checkpoint_resumes(script, tmp_path, reference_run(script), seeds=(0,))


def test_sigkill_after_mid_episode_checkpoint_resumes_bit_for_bit(reference_run, tmp_path):
    expected = reference_run("iql_refit", seed=TWO_SEEDS)
    run_until_signal("iql_refit", tmp_path, "online", 10, seed=TWO_SEEDS)
    result = run_subprocess_until_signal("iql_refit", tmp_path, "online", 20, signal.SIGKILL, seed=TWO_SEEDS)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert_mid_episode_checkpoint_resumes("iql_refit", tmp_path, expected, TWO_SEEDS)


def test_two_seeds_resume_bit_for_bit_after_sigterm_and_crash_in_each_phase(reference_run, tmp_path):
    for phase, signal_step, crash_step in ("offline", 1, 12), ("distill", 1, 9), ("online", 10, 20):
        run_until_signal("iql_refit", tmp_path, phase, signal_step, seed=TWO_SEEDS)
        run_until_crash("iql_refit", tmp_path, phase, crash_step, seed=TWO_SEEDS)
    expected = reference_run("iql_refit", seed=TWO_SEEDS)
    assert_same_run(run_script("iql_refit", tmp_path, seed=TWO_SEEDS), expected, TWO_SEEDS)


def test_checkpoint_is_written_after_one_minute(tmp_path):
    with advance_clock_at_step("offline", 5, seconds=61):
        run_until_crash("iql_refit", tmp_path, "offline", 10)
    assert read_checkpoint(tmp_path)["step"] >= 5


def test_incomplete_files_of_killed_run_are_ignored(reference_run, tmp_path):
    run_until_crash("iql_refit", tmp_path, "online", 15)
    with (tmp_path / "seed-0" / "metrics.jsonl").open("a") as file:
        file.write('{"phase": "onl')
    (tmp_path / "seed-0" / "checkpoint.npz.partial").write_bytes(b"PK")
    assert_same_run(run_script("iql_refit", tmp_path), reference_run("iql_refit"))
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_error_names_path_and_preserves_every_seeds_checkpoint(reference_run, tmp_path):
    earlier_files = {}

    def fill_disk():
        """Only the second seed's write fails."""
        earlier_files.update({path: data for path, data in read_files(tmp_path).items() if path.suffix == ".npz"})
        (tmp_path / "seed-1" / "checkpoint.npz.partial").symlink_to("/dev/full")

    with call_at_step("distill", 9, fill_disk):
        message = get_cli_error("iql_refit", tmp_path, seed=TWO_SEEDS)
    assert "seed-1/checkpoint.npz" in message and "No space left" in message
    assert not list(tmp_path.rglob("*.partial"))
    assert len(earlier_files) == 6 and earlier_files.items() <= read_files(tmp_path).items()
    expected = reference_run("iql_refit", seed=TWO_SEEDS)
    assert_same_run(run_script("iql_refit", tmp_path, seed=TWO_SEEDS), expected, TWO_SEEDS)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_error_names_metrics_file(tmp_path):
    def fill_disk():
        (tmp_path / "seed-0" / "metrics.jsonl").unlink()
        (tmp_path / "seed-0" / "metrics.jsonl").symlink_to("/dev/full")

    with call_at_step("offline", 5, fill_disk):
        message = get_cli_error("iql_refit", tmp_path)
    assert "seed-0/metrics.jsonl" in message and "No space left" in message


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_episode_that_cannot_be_replayed_is_truncated_with_stored_warning(script, tmp_path, capsys):
    def make_shifted_task(offset):
        return make_toy_task(lambda env: gymnasium.wrappers.TransformObservation(env, lambda x: x + offset, None))

    run_until_signal(script, tmp_path, "online", 10, task=make_shifted_task(0.0))
    assert_all_phases_ran(run_script(script, tmp_path, make_shifted_task(0.5), resume_changed_code=True))
    (warning,) = read_config(tmp_path)["warnings"]
    assert "is not deterministic: an episode is truncated" in warning
    assert f"Seed 0: {warning}" in capsys.readouterr().err
    online = read_checkpoint(tmp_path)
    assert online["masks"][9] == 1 and find_episode_boundaries(online)[9]
    if script == "calql_refit":
        assert online["returns"][9] == pytest.approx(online["rewards"][9])


# At step 20 a revival of CPR is due, and at step 10 OPT's collection ends. test_old_formats.py extends every script.
@pytest.mark.parametrize(("script", "steps"), [("iql_refit", 20), ("iql_cpr", 20), ("iql_opt", 10)])
def test_larger_online_budget_extends_finished_run(script, steps, reference_run, tmp_path):
    shutil.copytree(reference_run(script, online_steps=steps), tmp_path, dirs_exist_ok=True)
    earlier_records = read_metrics(tmp_path)[:-1]
    assert_same_run(run_script(script, tmp_path), reference_run(script))
    assert read_metrics(tmp_path)[: len(earlier_records)] == earlier_records  # Equal timings: they were not rerun.
    assert read_config(tmp_path)["online_steps"] == 23


def test_interrupted_extension_preserves_finished_result(reference_run, tmp_path, capsys):
    shorter_run = reference_run("iql_refit", online_steps=20)
    shutil.copytree(shorter_run, tmp_path, dirs_exist_ok=True)
    run_until_signal("iql_refit", tmp_path, "online", 23, signal.SIGINT)
    assert "extending the finished run. Its result is in seed-0/online-20" in capsys.readouterr().err
    for name in "config.json", "metrics.jsonl", "policy.npz", "checkpoint.npz":
        assert (tmp_path / "seed-0" / "online-20" / name).read_bytes() == (shorter_run / "seed-0" / name).read_bytes()

    files = read_files(tmp_path)
    run_script("iql_refit", tmp_path, online_steps=20)
    stdout = capsys.readouterr().out
    assert "seed-0/online-20: nothing was trained" in stdout
    assert stdout.endswith(f"online: {read_metrics(shorter_run)[-1]['eval/score']:.1f}\n")
    assert read_files(tmp_path) == files
    assert_same_run(run_script("iql_refit", tmp_path), reference_run("iql_refit"))


@pytest.mark.parametrize(("script", "steps"), [("iql_refit", 20), ("iql_opt", 10)])
def test_unfinished_run_accepts_smaller_budget(script, steps, reference_run, tmp_path):
    run_until_signal(script, tmp_path, "online", steps - 5)
    assert_same_run(run_script(script, tmp_path, online_steps=steps), reference_run(script, online_steps=steps))


def test_environment_that_ignores_its_seed_trains_but_resumes_only_from_dataset_file(tmp_path):
    np.savez(tmp_path / "data.npz", **make_toy_task().data)
    with patch_environment(Unseeded):
        run_until_signal("iql_refit", tmp_path, "distill", 5, run_dir="random")
        assert "data_fingerprint" in get_cli_error("iql_refit", tmp_path, run_dir="random")
        run_until_signal("iql_refit", tmp_path, "distill", 5, run_dir="file", dataset="data.npz")
        earlier_records = read_metrics(tmp_path / "file")
        assert_all_phases_ran(run_script("iql_refit", tmp_path, run_dir="file", dataset="data.npz"))
    assert read_metrics(tmp_path / "file")[: len(earlier_records)] == earlier_records


def test_same_command_resumes_builtin_task_without_run_dir(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path, "distill", 5, env="Pendulum-v1", run_dir=None)
    (directory,) = (tmp_path / "runs").iterdir()
    earlier_records = read_metrics(directory)
    assert run_script("iql_refit", tmp_path, env="Pendulum-v1", run_dir=None) == directory
    assert read_metrics(directory)[: len(earlier_records)] == earlier_records
    assert_same_run(directory, reference_run("iql_refit", env="Pendulum-v1"))


def test_training_seeds_together_changes_results_only_by_rounding(reference_run):
    directory = reference_run("iql_refit", seed=TWO_SEEDS)
    assert_runs_close(directory, reference_run("iql_refit"))
    assert read_metrics(directory, 0)[-1]["actor/weight_norm"] != read_metrics(directory, 1)[-1]["actor/weight_norm"]


def test_seeds_can_be_added_and_resumed_from_different_steps(reference_run, tmp_path):
    shutil.copytree(reference_run("iql_refit"), tmp_path, dirs_exist_ok=True)
    finished_files = read_files(tmp_path / "seed-0")
    run_until_signal("iql_refit", tmp_path, "distill", 5, seed=(0, 1))
    run_script("iql_refit", tmp_path, seed=(2, 1, 0))
    assert read_files(tmp_path / "seed-0") == finished_files
    for seed in 1, 2:
        assert_same_run(tmp_path, reference_run("iql_refit", seed=(seed,)), [seed])
    assert (np.diff([record["time/elapsed"] for record in read_metrics(tmp_path, 1)]) > 0).all()
