"""Data like D4RL's Kitchen, without `next_observations`: an arm that always moves, and objects that rarely do."""

import numpy as np
import pytest

from d4rl_lite import qlearning_dataset

LENGTH = 280


def make_kitchen_dataset(episode_count, noise, move_step_count):
    """Each of six objects crosses its range within `move_step_count` steps, in a third of the episodes."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (episode_count, LENGTH, 3))
    arm = (0.004 + 0.02 * actions).cumsum(axis=1)
    move_start = rng.integers(20, LENGTH - 20, (episode_count, 1, 6))
    distance = rng.uniform(0.5, 1, move_start.shape) * (rng.random(move_start.shape) < 1 / 3)
    objects = distance * ((np.arange(LENGTH)[:, None] - move_start) / move_step_count).clip(0, 1)
    observations = np.concatenate([arm, objects], axis=2).reshape(-1, 9)
    row_count = len(observations)
    return {
        "observations": np.float32(observations + rng.uniform(-noise, noise, observations.shape)),
        "actions": actions.reshape(-1, 3),
        "rewards": (objects > 0.4).sum(axis=2).ravel(),
        "terminals": np.zeros(row_count, bool),
        "timeouts": np.arange(row_count) % LENGTH == LENGTH - 1,
    }


@pytest.mark.parametrize("episode_count", [6, 60])
@pytest.mark.parametrize("noise", [0, 1e-7, 5e-4])
@pytest.mark.parametrize("move_step_count", [1, 2, 4])
def test_only_an_unflagged_reset_gives_a_warning(episode_count, noise, move_step_count, capsys):
    raw = make_kitchen_dataset(episode_count, noise, move_step_count)
    qlearning_dataset(raw)
    assert capsys.readouterr().err == ""
    raw["timeouts"][3 * LENGTH - 1] = False
    qlearning_dataset(raw)
    stderr = capsys.readouterr().err
    assert stderr.startswith("warning: 1 transitions") and f"first index: {3 * LENGTH - 1}," in stderr


def test_object_that_creeps_before_it_moves_gives_no_warning(capsys):
    raw = make_kitchen_dataset(60, 0, 1)
    raw["observations"][:, 3:] += 1e-5 * (np.arange(60 * LENGTH) % LENGTH)[:, None]
    qlearning_dataset(raw)
    assert capsys.readouterr().err == ""
