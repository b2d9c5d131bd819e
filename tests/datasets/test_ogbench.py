"""OGBench tasks: their files, rewards and seeding."""

import json
import subprocess
import sys

import gymnasium
import mujoco
import numpy as np
import ogbench
import pytest

from d4rl_lite import DatasetError, get_dataset, load_task
from d4rl_lite.summary import summarize_dataset
from ogbench_files import record_ogbench_file
from recordings import drop_keys, save_arrays
from tiny_runs import (
    ROOT,
    SHALLOW_NETWORKS,
    assert_all_phases_ran,
    assert_same_run,
    find_episode_boundaries,
    get_default_run_directory,
    read_checkpoint,
    read_config,
    run_script,
    run_until_signal,
)

MAZE, MAZE_ID = "antmaze-medium-navigate", "antmaze-medium-singletask-task1-v0"


def move_to_goal(env, episode, step):
    """Move the agent or the cube to the goal for one step of every second episode."""
    if episode % 2 and step in (4, 5):
        if hasattr(env, "cur_goal_xy"):
            env.set_xy(np.add(env.cur_goal_xy, 0 if step == 4 else -4))
        else:
            env.data.joint("object_joint_0").qpos[:3] = env.data.mocap_pos[0] + [0, 0 if step == 4 else 0.2, 0]
            mujoco.mj_forward(env.model, env.data)
            env.post_step()


@pytest.mark.parametrize(("env", "env_id"), [(MAZE, MAZE_ID), ("cube-single-play", "cube-single-singletask-task1-v0")])
def test_file_and_environment_give_the_reward_at_the_same_step(env, env_id, tmp_path):
    rewards, terminated = record_ogbench_file(tmp_path / "data.npz", env_id, episode_count=2, before_step=move_to_goal)
    task = load_task(env, str(tmp_path / "data.npz"))
    assert np.flatnonzero(rewards == 0).tolist() == [14]
    np.testing.assert_array_equal(task["data"]["rewards"], rewards)
    np.testing.assert_array_equal(task["data"]["terminals"], terminated)
    assert np.flatnonzero(task["data"]["episode_ends"]).tolist() == [9, 19]
    assert [task["score"](-5.0, {"success": success}) for success in (False, True)] == [0, 100]


def test_cube_task_runs_and_resumes_in_mid_episode(tmp_path):
    record_ogbench_file(tmp_path / "cube.npz", "cube-single-singletask-task1-v0", episode_count=1)
    flags = {"env": "cube-single-play", "dataset": "cube.npz", "final_episodes": 1} | SHALLOW_NETWORKS
    run_until_signal("iql_refit", tmp_path, "online", 10, **flags)
    assert_all_phases_ran(run_script("iql_refit", tmp_path, **flags))
    assert read_config(tmp_path)["env"] == "cube-single-play-singletask-task1-v0"
    assert read_config(tmp_path)["warnings"] == []
    assert np.flatnonzero(find_episode_boundaries(read_checkpoint(tmp_path))).tolist() == [6, 13, 20]


def test_seed_determines_the_maze_start(maze_file, reference_run, tmp_path):
    flags = {"env": MAZE, "dataset": str(maze_file)} | SHALLOW_NETWORKS
    run_until_signal("iql_refit", tmp_path, "online", 10, **flags)
    assert_same_run(run_script("iql_refit", tmp_path, **flags), reference_run("iql_refit", **flags))


@pytest.mark.parametrize("env", [MAZE, "cube-single-play"])
def test_random_data_is_deterministic_so_the_same_command_resumes(env, tmp_path):
    assert len({get_default_run_directory("iql_refit", tmp_path, env=env, dataset_size=15) for _ in range(2)}) == 1


@pytest.fixture
def maze(maze_file):
    with np.load(maze_file) as file:
        return dict(file)


@pytest.mark.parametrize("name", ["puzzle-3x3-play-singletask-task2-v0", "scene-play-singletask-task1-v0"])
def test_file_matches_ogbench_loader_and_creates_one_environment(name, tmp_path, monkeypatch):
    created_envs = []
    make = gymnasium.make
    monkeypatch.setattr(
        gymnasium, "make", lambda *args, **kwargs: created_envs.append(make(*args, **kwargs)) or created_envs[-1]
    )
    size, joints, buttons = (55, 23, 9) if "puzzle" in name else (40, 25, 2)
    generator = np.random.default_rng(0)
    path = save_arrays(
        tmp_path,
        {
            "observations": generator.normal(size=(40, size)),
            "actions": generator.uniform(-1, 1, (40, 5)),
            "terminals": np.arange(40) % 10 == 9,
            "qpos": generator.uniform(-0.1, 0.1, (40, joints)),
            "button_states": generator.integers(2, size=(40, buttons)),
        },
    )
    task = load_task(name, path)
    env = task["make_env"]()
    assert len(created_envs) == 1 and task["abreast"] == 2

    expected = ogbench.load_dataset(path, add_info=True)
    ogbench.relabel_utils.relabel_dataset(env.spec.id, env, expected)
    assert np.ptp(expected["rewards"]) > 0
    expected |= {"terminals": expected["masks"] == 0, "episode_ends": expected["terminals"] == 1}
    for key in "observations", "next_observations":  # OGBench's loader casts to float32.
        np.testing.assert_array_equal(np.float32(task["data"][key]), expected[key], strict=True)
    for key in "actions", "rewards", "terminals", "episode_ends":
        np.testing.assert_array_equal(task["data"][key], expected[key], strict=True)


@pytest.mark.parametrize("name", ["cube-single", "puzzle-3x3", "scene"])
def test_copied_arm_environments_match_a_new_one_and_are_independent(name):
    make_env = load_task(f"{name}-play", max_episode_steps=30, with_data=False)["make_env"]
    other_env = make_env()
    other_env.reset(seed=9)

    def run_episodes(env):
        results = []
        for seed in range(2):
            env.action_space.seed(seed)
            results.append(env.reset(seed=seed)[0])
            for action in np.random.default_rng(seed).uniform(-1, 1, (30, 5)) - [0, 0, 0.5, 0, 0]:
                other_env.step(-action)
                results.append(env.step(action)[:4])
        return results

    np.testing.assert_equal(
        run_episodes(make_env()), run_episodes(gymnasium.make(f"{name}-singletask-task1-v0", max_episode_steps=30))
    )


def test_file_that_ends_in_mid_episode_gives_its_transitions(maze, maze_file, tmp_path):
    complete = load_task(MAZE, str(maze_file))["data"]
    partial = load_task(MAZE, save_arrays(tmp_path, {key: values[:26] for key, values in maze.items()}))["data"]
    assert np.flatnonzero(partial.pop("episode_ends")).tolist() == [9, 19, 22]
    for key, values in partial.items():
        np.testing.assert_array_equal(values, complete[key][:23])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: drop_keys(arrays, "qpos"), "Missing key 'qpos'"),
        (lambda arrays: arrays | {"qpos": arrays["qpos"] * np.nan}, "'qpos' has NaN"),
        (lambda arrays: arrays | {"qpos": arrays["qpos"][:, :1]}, "'qpos' has 1 columns, but antmaze.* needs 15"),
        (lambda arrays: arrays | {"qpos": arrays["qpos"][1:]}, "Unequal lengths"),
        (lambda arrays: arrays | {"actions": arrays["actions"].astype(object)}, "pickled"),
        (lambda arrays: arrays | {"observations": arrays["observations"][:, :1]}, "'observations' has shape"),
        (lambda arrays: arrays | {"terminals": np.ones(66)}, "No transitions"),
        (lambda arrays: arrays | {"generated": np.arange(3)}, "'generated' is not the JSON object"),
    ],
)
def test_invalid_file_is_rejected(change, message, maze, tmp_path):
    with pytest.raises(DatasetError, match=f"data.npz: .*{message}"):
        load_task(MAZE, save_arrays(tmp_path, change(maze)))


def test_output_of_ogbench_loader_is_rejected_with_the_cause(maze_file, tmp_path):
    labelled = ogbench.load_dataset(maze_file, add_info=True)
    ogbench.relabel_utils.relabel_dataset(MAZE_ID, gymnasium.make(MAZE_ID), labelled)
    assert len(load_task(MAZE, save_arrays(tmp_path, labelled))["data"]["rewards"]) == 54  # The error's remedy.
    path = save_arrays(tmp_path, drop_keys(labelled, "qpos", "qvel"))
    with pytest.raises(DatasetError, match="has rewards of an unknown task.*add_info=True"):
        load_task(MAZE, path)
    with pytest.raises(DatasetError, match="'terminals' marks every episode's end"):
        get_dataset(path)


def test_file_without_a_task_has_no_rewards(maze_file):
    assert summarize_dataset(str(maze_file))["rewards"].endswith("give --env")
    assert summarize_dataset(str(maze_file), MAZE)["returns"] == "min -10, mean -10, max -10"
    with pytest.raises(DatasetError, match="--env was not given.*OGBench's layout"):
        load_task(None, str(maze_file))
    with pytest.raises(DatasetError, match="OGBench's layout"):
        get_dataset(maze_file)
    with pytest.raises(DatasetError, match="is an OGBench task.*Give it to --env"):  # before any download
        load_task(None, MAZE)


def test_generated_data_is_recorded_and_printed(maze, maze_file, tmp_path, capsys):
    assert "generated" not in load_task(MAZE, str(maze_file))["origin"]
    metadata = {"name": MAZE, "seed": 3}
    assert (
        load_task(MAZE, save_arrays(tmp_path, maze | {"generated": json.dumps(metadata)}))["origin"]["generated"]
        == metadata
    )
    assert capsys.readouterr().err.count("is generated data, not OGBench's published file") == 1


WITHOUT_PACKAGES = """
import sys
sys.modules.update(ogbench=None, dm_control=None)
import d4rl_lite
print(d4rl_lite.get_full_name("scene-play"), "mujoco" in sys.modules)
for _ in range(2):
    try:
        d4rl_lite.load_task("scene-play")
    except d4rl_lite.DatasetError as error:
        print(error)
    del sys.modules["ogbench"]
"""


def test_missing_ogbench_or_dm_control_names_the_install_command():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_PACKAGES], cwd=ROOT, text=True)
    assert output.startswith("scene-play-singletask-task1-v0 False")
    assert output.count("`uv run`") == output.count("pip install --no-deps dm_control ogbench") == 2
