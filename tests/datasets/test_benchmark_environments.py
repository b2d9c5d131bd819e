"""The environments against the recordings in tests/data: of D4RL on MuJoCo 2.1, and of OGBench on MuJoCo 3.1.6."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.utils.env_checker import check_env
from scipy import stats

import d4rl_lite
from d4rl_lite.physics import step_with_legacy_rk4

ROOT = Path(__file__).parents[2]
PLANAR_TASKS = ["halfcheetah-medium-v2", "hopper-medium-v2", "walker2d-medium-v2"]
MAZE_TASKS = ["antmaze-medium-play-v2", "antmaze-large-play-v2"]
ROBOT_TASKS = [*PLANAR_TASKS, MAZE_TASKS[0]]


def load_recording(name):
    return dict(np.load(ROOT / "tests" / "data" / f"simulator-{name}.npz"))


def replay_steps(env, recorded):
    """Return each recorded step's largest observation error, reward and termination."""
    results = []
    for row, action in enumerate(recorded["actions"]):
        env.reset(seed=0)
        env.set_state(recorded["qpos"][row], recorded["qvel"][row])
        if "goals" in recorded:
            env.target_goal = recorded["goals"][row]
        observation, reward, terminated, _, _ = env.step(action)
        results.append((np.abs(observation - recorded["next_observations"][row]).max(), reward, terminated))
    return map(np.array, zip(*results))


def run_random_steps(env, step_count, seed=0):
    actions = np.random.default_rng(seed).uniform(-1, 1, (step_count, *env.action_space.shape)).astype(np.float32)
    return np.array([np.hstack(env.step(action)[:4]) for action in actions])


@pytest.mark.parametrize("name", PLANAR_TASKS)
def test_locomotion_replays_the_original_simulator(name):
    recorded = load_recording(name)
    errors, rewards, terminals = replay_steps(gymnasium.make(name).unwrapped, recorded)
    assert errors.max() < 1e-6
    np.testing.assert_allclose(rewards, recorded["rewards"], atol=1e-6)
    np.testing.assert_array_equal(terminals, recorded["terminals"])


@pytest.mark.parametrize("name", MAZE_TASKS)
def test_antmaze_replays_the_original_simulator(name):
    recorded = load_recording(name)
    errors, rewards, terminals = replay_steps(gymnasium.make(name).unwrapped, recorded)
    assert errors.max() < 1e-5
    assert terminals.any()
    np.testing.assert_array_equal(rewards, recorded["rewards"])
    np.testing.assert_array_equal(terminals, recorded["terminals"])


@pytest.mark.parametrize("robot", ["antmaze-medium", "antsoccer-arena", "humanoidmaze-medium", "pointmaze-medium"])
def test_ogbench_locomotion_replays_mujoco_3_1_6(robot):
    recorded = dict(np.load(ROOT / "tests" / "data" / f"ogbench-{robot}.npz"))
    task = d4rl_lite.load_task(f"{robot}-navigate", None, with_data=False)
    errors, _, _ = replay_steps(task["make_env"]().unwrapped, recorded)
    assert errors.max() < 1e-5


@pytest.mark.parametrize("name", PLANAR_TASKS + MAZE_TASKS)
def test_resets_and_goals_are_distributed_as_the_original_ones(name):
    recorded = load_recording(name)
    env = gymnasium.make(name)
    actual = np.array([np.append(env.reset(seed=s)[0], getattr(env.unwrapped, "target_goal", [])) for s in range(500)])
    expected = np.hstack([recorded[key] for key in ("reset_observations", "reset_goals") if key in recorded])
    assert stats.ks_2samp(actual, expected).pvalue.min() > 1e-4
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.3)


def test_legacy_rk4_matches_mujoco_without_a_free_joint():
    actual, expected = (gymnasium.make("hopper-medium-v2").unwrapped for _ in range(2))
    for env, step_physics in (actual, step_with_legacy_rk4), (expected, mujoco.mj_step):
        env.reset(seed=0)
        env.data.ctrl[:] = 0.3
        step_physics(env.model, env.data, 100)
    np.testing.assert_allclose(actual.state_vector(), expected.state_vector(), atol=1e-9)
    assert actual.data.time == pytest.approx(expected.data.time)


def test_ant_starts_with_a_unit_quaternion():
    observation, _ = gymnasium.make(MAZE_TASKS[0]).reset(seed=0)
    assert np.linalg.norm(observation[3:7]) == pytest.approx(1.0, abs=1e-12)


@pytest.mark.parametrize(("name", "mass"), list(zip(ROBOT_TASKS, [14.0, 15.265, 22.698, 0.8787])))
def test_robot_masses_match_the_original_simulator(name, mass):
    assert gymnasium.make(name).unwrapped.model.body_mass.sum() == pytest.approx(mass, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "layout", "goal", "step_count"),
    [
        ("antmaze-umaze-v2", "##### #...# ###.# #...# #####", (0, 8), 700),
        (MAZE_TASKS[0], "######## #..##..# #..#...# ##...### #..#...# #.#..#.# #...#..# ########", (20, 20), 1000),
        (
            MAZE_TASKS[1],
            "############ #....#.....# #.##.#.#.#.# #......#...# #.####.###.# #..#.#.....# ##.#.#.#.### "
            "#..#...#...# ############",
            (32, 24),
            1000,
        ),
    ],
)
def test_mazes_have_their_walls_goal_and_time_limit(name, layout, goal, step_count):
    env = gymnasium.make(name)
    maze = env.unwrapped
    env.reset(seed=0)
    for row, line in enumerate(layout.split()):
        for column, cell in enumerate(line):
            maze.set_state(np.r_[4 * column - 4, 4 * row - 4, 1.5, maze.init_qpos[3:]], maze.init_qvel)
            assert (maze.data.ncon > 0) == (cell == "#")
    assert np.all((maze.target_goal > goal) & (maze.target_goal < np.add(goal, 1.5)))
    assert env.spec.max_episode_steps == step_count


def test_fallen_ant_continues_until_the_time_limit():
    env = gymnasium.make("antmaze-umaze-v2", max_episode_steps=20)
    env.reset(seed=0)
    env.unwrapped.data.qpos[2:7] = [0.3, 0, 1, 0, 0]
    rewards, terminated, truncated = run_random_steps(env, 20)[:, -3:].T
    assert not rewards.any() and not terminated.any()
    assert truncated.tolist() == [0] * 19 + [1]


@pytest.mark.parametrize("name", ROBOT_TASKS)
def test_seed_and_actions_determine_the_episode(name):
    fresh, used = gymnasium.make(name), gymnasium.make(name)
    used.reset(seed=1)
    run_random_steps(used, 40, seed=1)
    np.testing.assert_array_equal(fresh.reset(seed=7)[0], used.reset(seed=7)[0])
    np.testing.assert_array_equal(run_random_steps(fresh, 100), run_random_steps(used, 100))


def test_seed_determines_the_goal():
    env = gymnasium.make(MAZE_TASKS[0])
    goals = []
    for seed in 3, 4, 3:
        env.reset(seed=seed)
        goals.append(tuple(env.unwrapped.target_goal))
    assert goals[0] == goals[2] != goals[1]


@pytest.mark.parametrize("name", ROBOT_TASKS)
@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_continues_from_mid_episode(name, copy_env):
    env = gymnasium.make(name)
    env.reset(seed=0)
    run_random_steps(env, 10)
    env_copy = copy_env(env)
    np.testing.assert_array_equal(run_random_steps(env, 20), run_random_steps(env_copy, 20))
    np.testing.assert_array_equal(env.reset()[0], env_copy.reset()[0])


def test_editing_one_model_does_not_affect_other_environments():
    gymnasium.make(PLANAR_TASKS[0]).unwrapped.model.opt.gravity[2] = 0.0
    assert gymnasium.make(PLANAR_TASKS[0]).unwrapped.model.opt.gravity[2] == -9.81


def test_actions_are_clipped_before_the_control_cost():
    env = gymnasium.make(PLANAR_TASKS[0])
    rewards = []
    for size in 1.0, 5.0:
        env.reset(seed=0)
        rewards.append(env.step(np.full(6, size))[1])
    assert rewards[0] == rewards[1]


@pytest.mark.parametrize("action", [np.zeros(1), np.zeros((1, 3)), np.array([0.0, np.nan, 0.0])])
def test_malformed_action_is_rejected(action):
    env = gymnasium.make("hopper-medium-v2")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="3 numbers"):
        env.step(action)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ROBOT_TASKS)
def test_environments_follow_gymnasiums_interface(name):
    env = gymnasium.make(name).unwrapped
    check_env(env, skip_render_check=True)
    assert isinstance(env, MujocoEnv) and isinstance(env.model, mujoco.MjModel)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "fps"), list(zip(ROBOT_TASKS, [20, 125, 125, 10])))
def test_render_mode_is_accepted_and_render_fps_is_real_time(name, fps):
    env = gymnasium.make(name, render_mode="rgb_array")
    assert (env.render_mode, env.metadata["render_fps"]) == ("rgb_array", fps)


def test_every_task_runs_without_warnings_stray_files_or_jax(tmp_path):
    program = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import gymnasium, d4rl_lite
for name in d4rl_lite.TASKS:
    env = gymnasium.make(name)
    env.reset(seed=0)
    env.step(env.action_space.sample())
print(len(d4rl_lite.TASKS), "jax" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("24 False\n", "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "random", "expert"),
    [
        ("halfcheetah-random-v2", -280.178953, 12135.0),
        ("hopper-medium-replay-v2", -20.272305, 3234.3),
        ("walker2d-expert-v2", 1.629008, 4592.3),
        ("antmaze-large-diverse-v2", 0.0, 1.0),
    ],
)
def test_scores_map_random_to_zero_and_expert_to_one(name, random, expert):
    assert d4rl_lite.get_normalized_score(name, [random, expert]).tolist() == [0.0, 1.0]
    halfway = d4rl_lite.get_normalized_score(name, (random + expert) / 2)
    assert isinstance(halfway, float) and halfway == pytest.approx(0.5)


def test_unknown_task_has_no_score():
    with pytest.raises(d4rl_lite.DatasetError, match="Did you mean hopper-medium-v2"):
        d4rl_lite.get_normalized_score("hoper-medium-v2", 1.0)
