"""A non-finite value stops its own seed, and an environment's exception stops the run. Both keep the checkpoint."""

import traceback

import gymnasium
import numpy as np
import pytest

import iql_refit
from tiny_runs import (
    TWO_SEEDS,
    advance_clock_at_step,
    assert_runs_close,
    assert_same_run,
    call_at_step,
    call_in_env_step,
    exclude_check_envs,
    get_cli_error,
    make_toy_task,
    read_checkpoint,
    read_config,
    read_metrics,
    read_policy,
    run_script,
    run_until_signal,
)


def test_overflowing_loss_stops_run_and_keeps_last_checkpoint(tmp_path):
    task = make_toy_task()
    task.data["rewards"][41] = 1e30
    with pytest.raises(iql_refit.RunError, match=r"loss became NaN or infinite in phase offline, by step \d+, seed 6"):
        run_script("iql_refit", tmp_path, task, seed=(6,))
    assert read_checkpoint(tmp_path, seed=6)["step"] == 0
    assert all(np.isfinite(array).all() for array in read_policy(tmp_path, seed=6).values())
    assert all(np.isfinite(record.get("critic/loss", 0)) for record in read_metrics(tmp_path, seed=6))


def make_nan_task(should_fail, created_envs=None):
    """The reward, the observation or the score is NaN whenever `should_fail` is true for its name."""

    def corrupt_value(name, value):
        return value * np.nan if should_fail(name) else value

    def wrap_env(env):
        env = gymnasium.wrappers.TransformReward(env, lambda reward: corrupt_value("reward", reward))
        return gymnasium.wrappers.TransformObservation(env, lambda x: corrupt_value("observation", x), None)

    return make_toy_task(wrap_env, created_envs)._replace(score=lambda total, info: corrupt_value("eval/score", total))


@pytest.mark.parametrize("name", ["reward", "observation"])
def test_nan_from_training_environment_is_named(name, tmp_path):
    failing_names = []
    task = make_nan_task(lambda name: name in failing_names)
    run_until_signal("iql_refit", tmp_path, "online", 5, task=task)
    policy = read_policy(tmp_path)
    raises_error = pytest.raises(iql_refit.RunError, match=rf"{name} .* phase online, by step \d+, seed 0")
    with raises_error, call_at_step("online", 15, lambda: failing_names.append(name)):
        run_script("iql_refit", tmp_path, task)
    np.testing.assert_equal(read_policy(tmp_path), policy)


@pytest.mark.parametrize("failing_name", ["reward", "observation", "eval/score"])
def test_nan_in_evaluation_stops_run_and_is_never_written(failing_name, tmp_path):
    created_envs = []
    task = make_nan_task(lambda name: name == failing_name and exclude_check_envs(created_envs), created_envs)
    with pytest.raises(iql_refit.RunError, match=f"{failing_name} became NaN or infinite in phase offline.*, seed 0"):
        run_script("iql_refit", tmp_path, task)
    assert [record["step"] for record in read_metrics(tmp_path)] == [5]
    assert "NaN" not in (tmp_path / "seed-0" / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("diverged_seed", "other_seed"), [(0, 1), (1, 0)])
def test_other_seed_finishes_when_one_diverges(diverged_seed, other_seed, reference_run, tmp_path, capsys):
    flags = {"seed": TWO_SEEDS, "final_episodes": 0}
    expected = reference_run("iql_refit", **flags)
    first_observation = read_checkpoint(expected, diverged_seed)["observations"][0]

    def corrupt_state(env):
        if len(env.log) >= 12 and np.array_equal(env.log[0][0], first_observation):
            env.state = env.state * np.nan

    capsys.readouterr()
    with call_in_env_step(corrupt_state):
        message = get_cli_error("iql_refit", tmp_path, **flags)
    error = read_config(tmp_path, diverged_seed)["error"]
    assert "NaN or infinite in phase online" in error and f"seed {diverged_seed}" in error and error in message
    assert read_metrics(tmp_path, diverged_seed)[-1]["step"] < 15
    assert read_config(tmp_path, other_seed)["error"] is None
    assert_runs_close(tmp_path, expected, other_seed)
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"Seed {other_seed} ")

    run_script("iql_refit", tmp_path, **flags)  # without the fault
    assert read_config(tmp_path, diverged_seed)["error"] is None
    assert_runs_close(tmp_path, expected, diverged_seed)


class SimulatorError(Exception):
    pass


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_exception_in_online_loop_reaches_caller_unchanged_and_keeps_checkpoint(script, reference_run, tmp_path, capfd):
    error = SimulatorError("joint 3 overheated")
    failed_steps = []

    def fail_step(env):
        if len(env.log) >= 12:
            failed_steps.append(len(env.log))
            raise error

    save_at_step_10 = advance_clock_at_step("online", 10, seconds=61)
    with save_at_step_10, call_in_env_step(fail_step), pytest.raises(SimulatorError) as raised:
        run_script(script, tmp_path, final_episodes=0)
    assert raised.value is error and error.__context__ is None
    frames = traceback.extract_tb(error.__traceback__)
    assert frames[-1].name == "fail_step" and not any("jax" in frame.filename.split("/") for frame in frames)
    assert "overheated" not in capfd.readouterr().err  # JAX logs an exception that escapes a callback.
    assert failed_steps == [12]
    assert read_checkpoint(tmp_path)["step"] == 10
    assert_same_run(run_script(script, tmp_path, final_episodes=0), reference_run(script, final_episodes=0))
