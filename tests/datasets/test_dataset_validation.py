"""Validation of a dataset against its environment."""

import dataset_fixtures  # noqa: F401  (registers its environments)
import gymnasium
import numpy as np
import pytest

from d4rl_lite import DatasetError, load_task
from recordings import check_arrays, collect_rows, drop_keys, record_arrays, save_arrays, stack_rows


@pytest.mark.parametrize("new_array", ["never", "each episode", "from reset"])
@pytest.mark.parametrize("variant", ["as recorded", "no next_observations", "observations copied", "next copied"])
def test_recording_of_a_reused_array_is_rejected(variant, new_array, tmp_path):
    env = gymnasium.make("ArrayReusing-v0", new_array=new_array)
    copied, aliased = (
        stack_rows(collect_rows(env, 3)),
        stack_rows(collect_rows(env, 3, copy_observation=lambda observation: observation)),
    )
    raw = {
        "as recorded": aliased,
        "no next_observations": drop_keys(aliased, "next_observations"),
        "observations copied": aliased | {"observations": copied["observations"]},
        "next copied": aliased | {"next_observations": copied["next_observations"]},
    }[variant]
    with pytest.raises(DatasetError, match="No step changes the observation.*deepcopy"):
        check_arrays(tmp_path, raw)
    with pytest.raises(DatasetError, match="No step changes the observation"):
        load_task("ArrayReusing-v0", save_arrays(tmp_path, raw))
    assert check_arrays(tmp_path, copied, "ArrayReusing-v0")["transitions"] == "24"


def test_environment_with_a_constant_observation_is_accepted(tmp_path):
    path = save_arrays(tmp_path, record_arrays("ArrayReusing-v0", 3, speed=0))
    assert len(load_task("ArrayReusing-v0", path, env_kwargs={"speed": 0})["data"]["rewards"]) == 24


@pytest.fixture(scope="module")
def recordings():
    names = "halfcheetah-medium-v2", "hopper-medium-v2", "walker2d-medium-v2", "antmaze-umaze-v2", "HalfCheetah-v5"
    return {name: record_arrays(name, 3, max_episode_steps=30) for name in names}


@pytest.mark.parametrize("precision", [np.float32, np.float16])
@pytest.mark.parametrize(
    "name", ["halfcheetah-medium-v2", "hopper-medium-v2", "walker2d-medium-v2", "antmaze-umaze-v2"]
)
def test_d4rl_recording_gives_no_warning(name, precision, recordings, tmp_path, capsys):
    raw = recordings[name]
    load_task(name, save_arrays(tmp_path, raw | {"observations": precision(raw["observations"])}))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("recorded_in", ["walker2d-medium-v2", "HalfCheetah-v5"])
def test_recording_of_another_robot_gives_a_warning(recorded_in, recordings, tmp_path, capsys):
    task = load_task("halfcheetah-medium-v2", save_arrays(tmp_path, recordings[recorded_in]))
    assert len(task["data"]["rewards"]) == len(recordings[recorded_in]["rewards"])
    [line] = capsys.readouterr().err.splitlines()
    assert "does not come from halfcheetah-medium-v2" in line and "different next observation" in line


@pytest.mark.parametrize("name", ["hopper-medium-v2", "antmaze-umaze-v2"])
def test_shifted_rewards_give_a_warning(name, recordings, tmp_path, capsys):
    check_arrays(tmp_path, recordings[name] | {"rewards": recordings[name]["rewards"] - 1}, name)
    assert "different reward (median error: 1)" in capsys.readouterr().err


def test_observations_out_of_bounds_give_a_warning(tmp_path, capsys):
    raw = record_arrays("Pendulum-v1", 2)
    check_arrays(tmp_path, raw, "Pendulum-v1")
    assert capsys.readouterr().err == ""
    check_arrays(
        tmp_path, raw | {key: raw[key][:, ::-1] for key in ("observations", "next_observations")}, "Pendulum-v1"
    )
    assert "does not come from Pendulum-v1" in capsys.readouterr().err


def test_default_env_is_named_in_errors_and_on_success(recordings, tmp_path, capsys):
    with pytest.raises(DatasetError, match=r"--env was not given.* antmaze-medium-play-v2 needs \(\d+, 29\)"):
        load_task(None, save_arrays(tmp_path, recordings["hopper-medium-v2"]))
    assert load_task(None, save_arrays(tmp_path, recordings["antmaze-umaze-v2"]))["name"] == "antmaze-medium-play-v2"
    assert "--env was not given, so it defaults to antmaze-medium-play-v2" in capsys.readouterr().err


def test_wrong_shape_names_the_file_and_the_environment(tmp_path):
    raw = record_arrays("Pendulum-v1", 1)
    with pytest.raises(
        DatasetError, match=r"data.npz: 'actions' has shape \(200, 2\), but Pendulum-v1 needs \(200, 1\)"
    ):
        check_arrays(tmp_path, raw | {"actions": raw["actions"].repeat(2, axis=1)}, "Pendulum-v1")
    with pytest.raises(DatasetError, match="action space of CartPole-v1 must be a flat Box, not Discrete"):
        check_arrays(tmp_path, raw, "CartPole-v1")


def test_remedy_for_unclipped_actions_works(tmp_path):
    raw = record_arrays("Pendulum-v1", 1)
    raw["actions"][[12, 40]] = 2.5
    with pytest.raises(DatasetError, match=r"\[2.5\] in row 12.* 2 of 200 rows") as raised:
        check_arrays(tmp_path, raw, "Pendulum-v1")
    remedy = str(raised.value).split("`")[1]
    actions = eval(remedy, {"np": np, "actions": raw["actions"], "env": gymnasium.make("Pendulum-v1")})
    assert check_arrays(tmp_path, raw | {"actions": actions}, "Pendulum-v1")["action range"].endswith("to 2")
