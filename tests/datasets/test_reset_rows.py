"""Rows that cross a reset, in logs of Gymnasium's real vector environments, and rounding that looks like a reset."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from d4rl_lite import is_shuffled, load_task, qlearning_dataset
from recordings import KEYS, check_arrays, drop_keys, record_arrays, save_arrays, stack_rows


class RandomWalkEnv(gymnasium.Env):
    """Small steps from anywhere on a wide plane. Rewards are sparse, so a reward of 0 does not identify a reset."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.float32(self.np_random.uniform(-10, 10, 2))
        return self.position, {}

    def step(self, action):
        self.position = self.position + 0.1 * action
        success = bool(self.np_random.random() < 0.02)
        return self.position, float(success), success, False, {}


class StepRecorder(gymnasium.Wrapper):
    """Records the environment's real steps."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **kwargs):
        self.observation, info = self.env.reset(**kwargs)
        return self.observation, info

    def step(self, action):
        result = self.env.step(action)
        self.rows.append((self.observation, action, result[1], result[0], *result[2:4]))
        self.observation = result[0]
        return result


ENV_FACTORIES = {
    "dense": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=20),
    "sparse": lambda: gymnasium.wrappers.TimeLimit(RandomWalkEnv(), 20),
}


@functools.cache
def record_vector_env(reward_type, mode=AutoresetMode.NEXT_STEP, env_count=2, step_count=200):
    """Return the log, of shape (step_count, env_count, ...), and the real steps of each sub-environment in turn."""
    envs = SyncVectorEnv([lambda: StepRecorder(ENV_FACTORIES[reward_type]())] * env_count, autoreset_mode=mode)
    envs.action_space.seed(0)
    observations, rows = envs.reset(seed=0)[0], []
    for _ in range(step_count):
        actions = envs.action_space.sample()
        next_observation, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append((observations, actions, rewards, next_observation, terminated, truncated))
        observations = next_observation
    return stack_rows(rows), stack_rows([row for env in envs.envs for row in env.rows])


def concatenate_envs(log):
    return {key: np.concatenate(values.swapaxes(0, 1)) for key, values in log.items()}


def interleave_envs(log):
    return {key: np.concatenate(values) for key, values in log.items()}


def sort_transitions(data):
    return sorted(map(tuple, np.float32(np.column_stack([data[key] for key in KEYS[:5]]))))


@pytest.mark.parametrize("reward_type", ENV_FACTORIES)
def test_vector_environment_log_gives_the_real_steps(reward_type, capsys):
    log, expected = record_vector_env(reward_type)
    data = qlearning_dataset(concatenate_envs(log))
    for key in KEYS[:5]:
        np.testing.assert_array_equal(np.float32(data[key]), np.float32(expected[key]))
    is_discontinuous = np.append((expected["next_observations"][:-1] != expected["observations"][1:]).any(1), True)
    np.testing.assert_array_equal(data["episode_ends"], is_discontinuous)
    assert f"Dropped {400 - len(expected['rewards'])} rows" in capsys.readouterr().err


@pytest.mark.parametrize("reward_type", ENV_FACTORIES)
@settings(max_examples=10)
@given(env_count=st.integers(1, 4), step_count=st.integers(100, 130), order=st.none() | st.integers(0, 99))
def test_reset_rows_are_dropped_in_any_row_order(reward_type, env_count, step_count, order):
    log, expected = record_vector_env(reward_type, env_count=env_count, step_count=step_count)
    raw = interleave_envs(log)
    if order is not None:
        rows = np.random.default_rng(order).permutation(env_count * step_count)
        raw = {key: values[rows] for key, values in raw.items()}
    assert sort_transitions(qlearning_dataset(raw)) == sort_transitions(expected)


def test_reset_rows_are_dropped_after_a_reward_shift():
    log, expected = record_vector_env("sparse")
    raw = concatenate_envs(log)
    data = qlearning_dataset(raw | {"rewards": raw["rewards"] - 1})
    assert sort_transitions(data) == sort_transitions(expected | {"rewards": expected["rewards"] - 1})


@pytest.mark.parametrize("reward_type", ENV_FACTORIES)
def test_without_next_observations_a_reset_row_supplies_the_last_one(reward_type):
    log, expected = record_vector_env(reward_type, env_count=1)
    data = qlearning_dataset(drop_keys(concatenate_envs(log), "next_observations"))
    transition_count = len(data["rewards"])
    assert transition_count >= len(expected["rewards"]) - 1
    np.testing.assert_array_equal(data["observations"], expected["observations"][:transition_count])
    is_nonterminal = ~data["terminals"]
    np.testing.assert_array_equal(
        data["next_observations"][is_nonterminal], expected["next_observations"][:transition_count][is_nonterminal]
    )
    np.testing.assert_array_equal(
        data["episode_ends"][:-1], (expected["terminals"] | expected["timeouts"])[: transition_count - 1]
    )


@pytest.mark.parametrize("arrange", [concatenate_envs, interleave_envs])
@pytest.mark.parametrize("reward_type", ENV_FACTORIES)
def test_timeout_row_with_the_next_initial_observation_is_dropped(reward_type, arrange):
    log, expected = record_vector_env(reward_type, AutoresetMode.SAME_STEP, step_count=205)
    data = qlearning_dataset(arrange(log))
    assert data["terminals"].sum() == expected["terminals"].sum()
    is_inner = ~expected["terminals"] & ~expected["timeouts"]
    assert sort_transitions({key: values[~data["terminals"]] for key, values in data.items()}) == sort_transitions(
        {key: values[is_inner] for key, values in expected.items()}
    )


@pytest.mark.parametrize("with_next", [True, False])
@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_task_that_continues_after_its_flags_loses_no_step(flag, with_next, capsys):
    """As in Minari's PointMaze: a success ends the episode, gives reward 1 and moves the goal, with no reset."""
    path = np.cumsum(np.random.default_rng(0).uniform(-0.1, 0.1, (601, 2)), axis=0)
    ends = np.arange(600) % 50 == 49
    states = np.column_stack([path, (np.arange(601) - 1) // 50 * 7 % 5])
    raw = dict(zip(KEYS, (states[:-1], np.diff(path, axis=0), ends * 1.0, states[1:], ends & False, ends & False)))
    raw[flag] = ends
    data = qlearning_dataset(raw if with_next else drop_keys(raw, "next_observations"))
    assert len(data["rewards"]) == (600 if with_next or flag == "terminals" else 588)
    assert "Dropped" not in capsys.readouterr().err


def test_dropped_rows_are_recorded_as_a_warning(tmp_path):
    log, expected = record_vector_env("dense")
    assert (
        "Dropped 18 rows"
        in load_task("Pendulum-v1", save_arrays(tmp_path, concatenate_envs(log)))["origin"]["warnings"][0]
    )
    assert "origin" not in load_task("Pendulum-v1", save_arrays(tmp_path, expected))


def to_bfloat16(values):
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("round_values", [np.float16, to_bfloat16, lambda values: np.float64(np.float16(values))])
@pytest.mark.parametrize("key", ["observations", "next_observations"])
def test_one_array_in_16_bits_does_not_hide_the_episodes(key, round_values, tmp_path):
    raw = drop_keys(record_arrays("Pendulum-v1", 21, max_episode_steps=10), "timeouts")
    raw[key] = round_values(raw[key])
    assert not is_shuffled(raw)
    task = load_task("Pendulum-v1", save_arrays(tmp_path, raw))
    assert np.flatnonzero(task["data"]["episode_ends"]).tolist() == list(range(9, 210, 10))
    assert "origin" not in task


def test_shuffled_buffer_in_16_bits_is_still_shuffled():
    raw = {key: values[::-1] for key, values in record_arrays("Pendulum-v1", 2).items()}
    assert is_shuffled(raw | {"observations": np.float16(raw["observations"])})


def make_drifting_episodes(episodes, length):
    """Return episodes that each drift 13 m, and then start at the origin again."""
    moves = np.random.default_rng(0).uniform(0, 26 / length, (episodes, length, 2))
    rows = episodes * length
    return {
        "observations": moves.cumsum(axis=1).reshape(rows, 2),
        "actions": moves.reshape(rows, 2),
        "rewards": np.zeros(rows),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % length == length - 1,
    }


@pytest.mark.parametrize("length", [25, 400])
@pytest.mark.parametrize(
    ("flags", "count"),
    [
        (lambda timeouts, length: timeouts, 0),
        (lambda timeouts, length: np.roll(timeouts, 1), 9),
        (lambda timeouts, length: np.arange(len(timeouts)) % (length - 1) == length - 2, 9),
        (lambda timeouts, length: timeouts & (np.arange(len(timeouts)) != 3 * length - 1), 1),
    ],
    ids=["aligned", "one row late", "drifting", "one missing"],
)
def test_unflagged_resets_are_counted(flags, count, length, capsys):
    raw = make_drifting_episodes(10, length)
    qlearning_dataset(raw | {"timeouts": flags(raw["timeouts"], length)})
    stderr = capsys.readouterr().err
    assert (
        stderr.startswith(f"warning: {count} transitions have observation discontinuities") if count else stderr == ""
    )


def test_warning_names_the_first_unflagged_reset(tmp_path, capsys):
    raw = make_drifting_episodes(3, 400)
    gymnasium.register("RandomWalk-v0", RandomWalkEnv)
    load_task("RandomWalk-v0", save_arrays(tmp_path, raw | {"timeouts": raw["terminals"]}))
    assert "discontinuities where 'terminals' and 'timeouts' are false (first index: 399," in (capsys.readouterr().err)


def test_collisions_give_no_warning(tmp_path, capsys):
    check_arrays(tmp_path, drop_keys(record_arrays("Hopper-v5", 40, max_episode_steps=15), "next_observations"))
    check_arrays(tmp_path, drop_keys(record_arrays("HalfCheetah-v5", 5, max_episode_steps=300), "next_observations"))
    assert capsys.readouterr().err == ""
