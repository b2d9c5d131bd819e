"""Gymnasium-Robotics' tasks train from Minari's recordings of them, with no wrapper and no --env."""

import gymnasium
import numpy as np
import pytest

from recordings import record_with_minari
from tiny_runs import SHALLOW_NETWORKS, assert_all_phases_ran, read_config, read_metrics, read_policy, run_script

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def run_on_dataset(directory, dataset_id):
    flags = {"env": None, "dataset": f"minari:{dataset_id}", "max_episode_steps": None}
    return run_script("iql_refit", directory / "run", **flags, **SHALLOW_NETWORKS)


def get_evaluation_values(directory, key):
    return {record[key] for record in read_metrics(directory) if "eval/score" in record}


def test_point_maze_trains_and_is_evaluated_in_its_evaluation_environment(tmp_path):
    """As in Minari's published mazes, the evaluation has a shorter time limit than the recording."""
    eval_env = gymnasium.make(MAZE, max_episode_steps=4)
    record_with_minari("lab/maze-v0", gymnasium.make(MAZE, max_episode_steps=12), 5, eval_env=eval_env)
    directory = run_on_dataset(tmp_path, "lab/maze-v0")
    assert_all_phases_ran(directory)
    assert get_evaluation_values(directory, "eval/length") == {4} and get_evaluation_values(
        directory, "eval/success"
    ) == {0}
    assert read_policy(directory)["kernel_0"].shape[0] == 8
    assert read_config(directory)["env"] == "minari:lab/maze-v0"
    assert read_config(directory)["origin"]["minari"]["env_spec"]["id"] == "PointMaze_UMaze-v3"


def test_adroit_hand_trains(tmp_path):
    record_with_minari("lab/pen-v0", gymnasium.make("gymnasium_robotics:AdroitHandPen-v1", max_episode_steps=5), 3)
    directory = run_on_dataset(tmp_path, "lab/pen-v0")
    assert_all_phases_ran(directory)
    assert get_evaluation_values(directory, "eval/length") == {5} and get_evaluation_values(
        directory, "eval/success"
    ) <= {0, 0.5, 1}
    assert read_policy(directory)["action_low"].tolist() == [-1] * 24


def test_recorded_environment_takes_random_data_and_another_time_limit(tmp_path):
    eval_env = gymnasium.make(MAZE, max_episode_steps=4)
    record_with_minari("lab/maze-v0", gymnasium.make(MAZE, max_episode_steps=12), 1, eval_env=eval_env)
    directory = run_script(
        "iql_refit",
        tmp_path / "run",
        env="minari:lab/maze-v0",
        dataset="random",
        max_episode_steps=7,
        **SHALLOW_NETWORKS,
    )
    assert get_evaluation_values(directory, "eval/length") == {7}
    assert np.isfinite(read_policy(directory)["kernel_0"]).all()
