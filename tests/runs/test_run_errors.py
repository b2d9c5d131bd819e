"""Invalid flags, environments and data end the command with a short message, before any training."""

import dataclasses
import importlib
import socket
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import iql_refit
from d4rl_lite.cache import downloads
from tiny_runs import (
    SCRIPTS,
    get_cli_error,
    make_toy_task,
    run_script,
)
from toy_robot import Slider

COLUMNS = "observations", "actions", "rewards", "next_observations", "terminals"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"freeze_ratio": 1.5}, "--freeze-ratio must be from 0 to 1, not 1.5"),
        ({"freeze_ratio": float("nan")}, "--freeze-ratio"),
        ({"offline_steps": -1}, "--offline-steps"),
        ({"snapshot_every": 0}, "--snapshot-every"),
        ({"batch_size": 0}, "--batch-size"),
        ({"log_every": 0}, "--log-every"),
        ({"final_episodes": -1}, "--final-episodes"),
        ({"discount": 1.0}, "--discount"),
        ({"actor_lr": float("inf")}, "--actor-lr"),
        ({"reward_scale": 0.0}, "--reward-scale"),
        ({"seed": (1, 1)}, "--seed takes distinct integers"),
        ({"seed": ()}, "--seed"),
        ({"seed": -1}, "--seed"),
        ({"seed": 2**32}, "--seed"),
        ({"env_kwargs": "low=2"}, "--env-kwargs must be a JSON object"),
        ({"env_kwargs": "[2]"}, "--env-kwargs must be a JSON object"),
        ({"env_kwargs": '{"lwo": 2}'}, "unexpected keyword argument 'lwo'"),
        ({"dataset": ""}, "cannot be empty"),
        ({"dataset": None}, "has no dataset of its own. Give --dataset"),
        ({"dataset": "absent.hdf5"}, "absent.hdf5"),
        ({"dataset": "Random"}, "Random"),
        ({"from_offline": "absent"}, "There is no directory absent"),
        ({"env": "hopper-medum-v2"}, "the nearest name is hopper-medium-v2"),
        ({"env": "pendulum-v1"}, "the nearest name is Pendulum-v1"),
        ({"env": "cube-singel-play"}, "the nearest name is cube-single-play"),
        ({"env": "absent_module:Robot-v0"}, "absent_module"),
        ({"env": "toy_robot:Absent-v0"}, "Absent"),
        ({"env": "CartPole-v1"}, "flat float Box of the actions' range, within 1e8, not Discrete"),
    ],
)
def test_invalid_flag_is_named_and_nothing_is_written(flags, message, tmp_path):
    assert message in get_cli_error("iql_refit", tmp_path, **flags)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_numeric_flag_has_bounds(script, tmp_path):
    module = importlib.import_module(script)
    for field in dataclasses.fields(module.Args):
        if field.name not in ("seed", "action_size") and ("int" in str(field.type) or "float" in str(field.type)):
            expected_error = f"--{field.name.replace('_', '-')} must be"
            if field.name in ("collect_steps", "reset_every") and script.endswith("cpr"):
                expected_error += "|--collect-steps cannot exceed --reset-every"
            if field.name in ("num_critics", "num_target_critics", "actor_batches", "critic_updates"):
                expected_error += "|--num-target-critics cannot exceed|--actor-batches cannot exceed"
            for value in -1e39, 1e39, float("nan"):
                with pytest.raises(module.RunError, match=expected_error):
                    run_script(script, tmp_path, **{field.name: value})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"observation_space": spaces.Discrete(3)}, "Try FlattenObservation on Discrete"),
        ({"observation_space": spaces.Dict(x=spaces.Box(0, 255, (8, 8, 3), np.uint8))}, "not images"),
        ({"action_space": spaces.Dict(x=spaces.Box(0, 1))}, "within 1e8, not Dict"),
        ({"observation_space": spaces.Box(0, 255, (8, 8, 3), np.uint8)}, "Box(0, 255, (8, 8, 3), uint8)"),
        ({"action_space": spaces.Box(-np.inf, np.inf, (1,))}, "not Box(-inf, inf"),
        ({"action_space": spaces.Box(0, 5, (1,), int)}, "flat float Box"),
        ({}, "No episode is truncated in 10,000 random steps. Give --max-episode-steps"),
    ],
)
def test_unusable_environment_is_rejected(attributes, message, tmp_path, monkeypatch):
    def make_env():
        env = Slider()
        vars(env).update(attributes)
        return env

    monkeypatch.setitem(gymnasium.registry, "Unusable-v0", gymnasium.envs.registration.EnvSpec("Unusable-v0", make_env))
    assert message in get_cli_error("iql_refit", tmp_path, env="Unusable-v0", max_episode_steps=None)


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        (
            lambda data: data.update(actions=np.tile(data["actions"], 2)),
            "'actions' has shape (60, 2), but",
        ),
        (lambda data: data["actions"].__setitem__(17, 0.5), "'actions' has [0.5] in row 17, outside the bounds"),
        (lambda data: data["rewards"].__setitem__(17, np.nan), "row 17"),
        (lambda data: data.pop("rewards"), "'rewards'"),
    ],
)
def test_file_that_does_not_fit_environment_is_rejected(modify_data, message, tmp_path):
    data = make_toy_task().data
    modify_data(data)
    np.savez(tmp_path / "data.npz", **data)
    assert message in get_cli_error("iql_refit", tmp_path, dataset="data.npz")


@settings(max_examples=25)
@given(st.sampled_from(COLUMNS), st.integers(0, 59), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_non_finite_value_in_callers_data_is_named_by_key_and_row(key, row, value):
    task = make_toy_task()
    task.data[key] = task.data[key].astype(float)
    task.data[key][row] = value
    with pytest.raises(iql_refit.RunError, match=f"'{key}' has NaN or infinity in row {row}\\."):
        iql_refit.main(iql_refit.Args(), task)


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        (lambda data: {key: x for key, x in data.items() if key != "terminals"}, "needs 'terminals'"),
        (lambda data: {key: x[:0] for key, x in data.items()}, r"'observations' has shape \(0, 3\)"),
        (
            lambda data: data | {"observations": data["observations"][1:]},
            r"has shape \(60, 1\), but the expected shape is \(59, 1\)",
        ),
    ],
)
def test_incomplete_callers_data_is_rejected(modify_data, message, tmp_path):
    task = make_toy_task()
    with pytest.raises(iql_refit.RunError, match=message):
        run_script("iql_refit", tmp_path, task._replace(data=modify_data(task.data)))


def test_make_env_must_return_new_environment(tmp_path):
    env = make_toy_task().make_env()
    with pytest.raises(iql_refit.RunError, match="must be a new environment"):
        run_script("iql_refit", tmp_path, make_toy_task()._replace(make_env=lambda: env))


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script.startswith("calql")])
def test_calql_rejects_shuffled_file(script, tmp_path):
    order = np.random.default_rng(0).permutation(60)
    np.savez(tmp_path / "data.npz", **{key: column[order] for key, column in make_toy_task().data.items()})
    assert "shuffled" in get_cli_error(script, tmp_path, dataset="data.npz")


def test_download_error_says_how_to_get_file(tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "cache"))
    name = "Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5"
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        hosts = [f"http://127.0.0.1:{closed_socket.getsockname()[1]}/{host}" for host in ("origin", "mirror")]
        monkeypatch.setattr(downloads, "D4RL_URLS", [f"{host}/{{file_name}}" for host in hosts])
        message = get_cli_error("iql_refit", tmp_path, env="antmaze-medium-play-v2", freeze_ratio=0.5, dataset=None)
    for part in *(f"{host}/{name}" for host in hosts), str(tmp_path / "cache" / name), "--dataset":
        assert part in message


@pytest.mark.parametrize("flags", [{"env": "hopper-medium-v2"}, {"dataset": "data.npz"}])
def test_error_says_how_to_install_missing_d4rl_lite(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "d4rl_lite", None)
    assert "pip install" in get_cli_error("iql_refit", tmp_path, **flags)


def test_run_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "notes.txt" in get_cli_error("iql_refit", tmp_path, run_dir="notes.txt")
