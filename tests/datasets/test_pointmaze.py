"""`python -m d4rl_lite generate` for Gymnasium-Robotics' point mazes."""

import gymnasium
import numpy as np
import pytest
import scipy.sparse.csgraph
from hypothesis import given, settings
from hypothesis import strategies as st

from d4rl_lite import load_task
from d4rl_lite.__main__ import main
from d4rl_lite.pointmaze import find_next_cells

MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"


@pytest.fixture(scope="module")
def generated_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pointmaze") / "data" / "maze.npz"
    main(["generate", MAZE, str(path), "--episodes", "6"])
    return path


def test_generated_file_loads_without_warnings_and_rewards_only_the_goal(generated_file):
    task = load_task(MAZE, str(generated_file), env_kwargs={"continuing_task": False})
    data, next_observations = task["data"], task["data"]["next_observations"]
    assert "warnings" not in task.get("origin", {})
    is_at_goal = np.linalg.norm(next_observations["achieved_goal"] - next_observations["desired_goal"], axis=1) <= 0.45
    np.testing.assert_array_equal(data["rewards"], is_at_goal)
    np.testing.assert_array_equal(data["terminals"], is_at_goal)
    assert data["episode_ends"].sum() == 6 and is_at_goal.any()


def test_generated_transitions_replay_in_the_simulator(generated_file):
    with np.load(generated_file) as file, gymnasium.make(MAZE) as env:
        point = env.unwrapped.point_env
        for index in range(20):
            point.set_state(*np.split(np.float64(file["observations/observation"][index]), 2))
            observation = point.step(file["actions"][index])[0]
            np.testing.assert_allclose(observation, file["next_observations/observation"][index], atol=1e-3)


def test_seed_determines_the_file_and_an_existing_file_is_kept(generated_file, tmp_path):
    for seed in "01":
        main(["generate", MAZE, str(tmp_path / f"{seed}.npz"), "--episodes", "6", "--seed", seed])
    first, same, other = (np.load(path)["actions"] for path in (generated_file, tmp_path / "0.npz", tmp_path / "1.npz"))
    assert np.array_equal(first, same) and not np.array_equal(first, other)
    with pytest.raises(SystemExit, match="exists"):
        main(["generate", MAZE, str(tmp_path / "1.npz"), "--episodes", "1"])
    np.testing.assert_array_equal(np.load(tmp_path / "1.npz")["actions"], other)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=6, unique=True))
def test_next_cell_is_one_step_closer_to_the_destination(cells):
    is_adjacent = np.abs(np.array(cells)[:, None] - cells).sum(-1) == 1
    distances = dict(zip(cells, scipy.sparse.csgraph.shortest_path(np.float64(is_adjacent), indices=0)))
    next_cells = find_next_cells(cells, destination=cells[0])
    assert set(next_cells) == {cell for cell in cells if 0 < distances[cell] < np.inf}
    for cell, next_cell in next_cells.items():
        assert distances[next_cell] == distances[cell] - 1 and is_adjacent[cells.index(cell), cells.index(next_cell)]
