"""Generate undirected data for Gymnasium-Robotics' point mazes, in D4RL's layout.

As in D4RL's Maze2D (Fu et al., 2020), a noisy PD controller drives to one random cell after another. It does not see
the episode's goal, so it reaches the goal only by chance, and a policy must combine parts of several episodes.
"""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from d4rl_lite.errors import DatasetError
from d4rl_lite.generation import check_episodes_and_seed, create_output_file

type Cell = tuple[int, int]  # (row, column)

MAZE_NAMES = tuple(f"gymnasium_robotics:PointMaze_{size}-v3" for size in ("UMaze", "Medium", "Large"))
DEFAULT_EPISODE_COUNT = 20
POSITION_GAIN, VELOCITY_GAIN, ACTION_NOISE = 10.0, 1.0, 0.5


def generate_dataset(name: str, path: str | Path, episode_count: int = DEFAULT_EPISODE_COUNT, seed: int = 0) -> int:
    """Write a new .npz file for the maze with `continuing_task=False`. Returns the number of successful episodes."""
    check_episodes_and_seed(episode_count, seed)
    try:
        env = gymnasium.make(name, continuing_task=False)
    except ImportError as error:
        raise DatasetError(f"{name} needs `pip install gymnasium-robotics` ({error}).") from error
    rng, columns = np.random.default_rng(seed), collections.defaultdict(list)
    with env, create_output_file(path) as file:
        for _ in range(episode_count):
            for transition in generate_episode(env, rng):
                for key, value in transition.items():
                    columns[key].append(value)
        arrays: dict[str, Any] = {key: np.array(values, np.float32) for key, values in columns.items()}
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return sum(columns["terminals"])


def generate_episode(env: gymnasium.Env, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    maze = env.get_wrapper_attr("maze")
    free_cells = [(i, j) for i, row in enumerate(maze.maze_map) for j, value in enumerate(row) if value != 1]
    observation, _ = env.reset(seed=int(rng.integers(2**32)))
    next_cells: dict[Cell, Cell] = {}
    terminated = truncated = False
    while not (terminated or truncated):
        position, velocity = np.split(observation["observation"], 2)
        row, column = maze.cell_xy_to_rowcol(position)
        cell = int(row), int(column)
        while cell not in next_cells:  # The destination has been reached.
            next_cells = find_next_cells(free_cells, destination=free_cells[rng.integers(len(free_cells))])
        waypoint = maze.cell_rowcol_to_xy(np.array(next_cells[cell]))
        control = (POSITION_GAIN * (waypoint - position) - VELOCITY_GAIN * velocity).clip(-1, 1)
        action = np.float32(control + rng.normal(0, ACTION_NOISE, 2)).clip(-1, 1)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transition = {"actions": action, "rewards": reward, "terminals": terminated, "timeouts": truncated}
        transition |= {f"observations/{key}": value for key, value in observation.items()}
        yield transition | {f"next_observations/{key}": value for key, value in next_observation.items()}
        observation = next_observation


def find_next_cells(free_cells: list[Cell], destination: Cell) -> dict[Cell, Cell]:
    """For each cell but `destination`, its neighbour on a shortest path there, by breadth-first search."""
    next_cells: dict[Cell, Cell] = {}
    queue = collections.deque([destination])
    while queue:
        row, column = cell = queue.popleft()
        for neighbor in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
            if neighbor in free_cells and neighbor != destination and neighbor not in next_cells:
                next_cells[neighbor] = cell
                queue.append(neighbor)
    return next_cells
