"""Cal-QL's return-to-go: `compute_returns` for the offline data, and `store_returns` in the online loop."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calql_cpr
import calql_pars
import calql_refit
import d4rl_lite
import reference
import reference_harness as harness

SEED_COUNT, STEP_COUNT = 3, 24
# Few distinct values make constant episodes, and episodes that differ in only one reward, frequent.
REWARDS = st.sampled_from([-1.0, -1.0, -1.0, -5.0, 0.0, 2.0]) | st.floats(-10, 10, width=32, allow_subnormal=False)
TRANSITIONS = st.tuples(REWARDS, st.sampled_from([1, 1, 1, 0]), st.sampled_from([0, 0, 0, 1]))  # reward, mask, is_done
store_returns = jax.jit(calql_refit.store_returns, static_argnames="args")
EXAMPLES = pytest.mark.parametrize(
    ("rewards", "terminals", "episode_ends", "repeat_last_reward", "expected"),
    [
        pytest.param([1, 2, 4, 8], [0, 1, 0, 1], [0, 1, 0, 1], False, [2, 2, 8, 8], id="termination"),
        pytest.param([1, 2, 4, 8], [0, 0, 0, 0], [0, 1, 0, 1], False, [2, 2, 8, 8], id="truncation"),
        pytest.param([4, -1], [0, 0], [0, 1], False, [3.5, -1], id="dense rewards add nothing"),
        pytest.param([-2, -1, -1], [0, 0, 0], [0, 0, 1], False, [-2.75, -1.5, -1], id="the first reward differs"),
        pytest.param([-1, -2, -1], [0, 0, 0], [0, 0, 1], False, [-2.25, -2.5, -1], id="a middle reward differs"),
        pytest.param([-1, -1, -1], [0, 0, 0], [0, 0, 1], False, [-2, -2, -2], id="a constant cost repeats"),
        pytest.param([4, -1, -1], [0, 0, 0], [1, 0, 1], False, [4, -2, -2], id="episodes are independent"),
        pytest.param([1, 1], [0, 0], [0, 1], True, [1.5, 1], id="a positive reward never repeats"),
        pytest.param([-1, -1, -1], [0, 0, 1], [0, 0, 1], True, [-1.75, -1.5, -1], id="a terminal cost never repeats"),
        pytest.param([4, -1], [0, 0], [0, 1], True, [3, -2], id="repeat_last_reward"),
        pytest.param([-1, 0, -1, -1], [0, 1, 0, 0], [0, 0, 0, 1], True, [-1, 0, -2, -2], id="mid-episode success"),
    ],
)


def compute_offline_returns(rewards, terminals, episode_ends, module=calql_refit, **flags):
    columns = {"rewards": np.array(rewards), "terminals": np.array(terminals), "episode_ends": np.array(episode_ends)}
    _, offline = harness.resolve_task(module, harness.make_random_data(len(rewards), **columns), **flags)
    return np.asarray(offline["returns"])


def compute_online_returns(args, rewards, masks, episode_ends):
    """Call `store_returns` after every step, as `run_step` does. Arrays are (seeds, steps). NaN means unwritten."""
    online = {"rewards": np.float32(rewards), "masks": np.float32(masks), "returns": np.full_like(rewards, np.nan, "f")}
    replay = calql_refit.ReplayBuffer({}, online, np.zeros(len(rewards), np.int32))
    for step, is_done in enumerate(np.transpose(episode_ends)):
        episode_stop = np.where(is_done, np.int32(step + 1), replay.episode_start)
        replay = store_returns(args, replay, episode_stop)
        np.testing.assert_array_equal(replay.episode_start, episode_stop)
    return np.asarray(replay.online["returns"])


@EXAMPLES
def test_offline_returns_match_examples(rewards, terminals, episode_ends, repeat_last_reward, expected):
    flags = {"discount": 0.5, "repeat_last_reward": repeat_last_reward}
    assert compute_offline_returns(rewards, terminals, episode_ends, **flags).tolist() == expected


@EXAMPLES
def test_online_returns_match_examples(rewards, terminals, episode_ends, repeat_last_reward, expected):
    args = calql_refit.Args(discount=0.5, repeat_last_reward=repeat_last_reward)
    rewards, terminals, episode_ends = (np.pad(x, (0, 4 - len(x)))[None] for x in (rewards, terminals, episode_ends))
    (returns,) = compute_online_returns(args, rewards, 1 - terminals, episode_ends)
    assert returns[: len(expected)].tolist() == expected


@given(st.lists(TRANSITIONS, min_size=1, max_size=80), st.sampled_from([0.0, 0.5, 0.99]), st.booleans())
def test_offline_returns_match_the_reference(transitions, discount, repeat_last_reward):
    rewards, masks, episode_ends = np.float32(transitions).T
    args = calql_refit.Args(discount=discount, repeat_last_reward=repeat_last_reward)
    expected = reference.compute_returns(rewards, masks, episode_ends, discount, repeat_last_reward)
    np.testing.assert_allclose(
        calql_refit.compute_returns(args, rewards, masks, episode_ends > 0), expected, 1e-5, 1e-5
    )


@given(st.lists(TRANSITIONS, min_size=SEED_COUNT * STEP_COUNT, max_size=SEED_COUNT * STEP_COUNT), st.booleans())
def test_online_returns_of_each_seed_match_the_reference_once_its_episode_ends(transitions, repeat_last_reward):
    rewards, masks, episode_ends = np.float32(transitions).T.reshape(3, SEED_COUNT, STEP_COUNT)
    args = calql_refit.Args(discount=0.9, repeat_last_reward=repeat_last_reward)
    returns = compute_online_returns(args, rewards, masks, episode_ends)
    for seed in range(SEED_COUNT):
        expected = reference.compute_returns(rewards[seed], masks[seed], episode_ends[seed], 0.9, repeat_last_reward)
        expected[np.flatnonzero(episode_ends[seed]).max(initial=-1) + 1 :] = np.nan  # the unfinished episode
        np.testing.assert_allclose(returns[seed], expected, 1e-5, 1e-4)


def test_long_episodes_sum_all_their_rewards():
    inputs = np.float32(np.random.default_rng(0).uniform(0, 5, 2500)), np.ones(2500), np.arange(2500) % 1025 == 1024
    args = calql_refit.Args(discount=0.999, repeat_last_reward=False)
    np.testing.assert_allclose(
        calql_refit.compute_returns(args, *inputs), reference.compute_returns(*inputs, 0.999), 1e-6
    )


@pytest.mark.parametrize("module", [calql_refit, calql_pars, calql_cpr], ids=harness.get_module_name)
@pytest.mark.parametrize(
    ("name", "last_return"),
    [("custom", -1.33), ("halfcheetah-medium-v2", -1.33), ("antmaze-umaze-v2", -1.33), ("scene-play", -133)],
)
def test_last_of_varying_rewards_repeats_by_default_only_on_ogbench(module, name, last_return):
    flags = {"name": name, "reward_scale": 1.0, "reward_shift": 0.0}
    returns = compute_offline_returns([2, -1.33], [0, 0], [0, 1], module, **flags)
    np.testing.assert_allclose(returns, [2 + 0.99 * last_return, last_return], rtol=1e-5)


def test_antmaze_returns_are_of_the_scaled_and_shifted_rewards():
    returns = compute_offline_returns([0, 0, 0, 0, 1], [0, 0, 0, 0, 1], [0, 1, 0, 0, 1], name="antmaze-umaze-v2")
    failure, success = [-5 / 0.01] * 2, [-5 - 0.99 * 5 + 0.99**2 * 5, -5 + 0.99 * 5, 5]
    np.testing.assert_allclose(returns, failure + success, rtol=1e-5)


def test_last_transition_ends_an_episode_without_a_flag():
    assert compute_offline_returns([-1, -1], [0, 0], [0, 0], discount=0.5).tolist() == [-2, -2]


def test_return_restarts_at_an_unflagged_discontinuity():
    raw = harness.make_random_data(8, rewards=np.ones(8), terminals=np.zeros(8))
    del raw["episode_ends"]
    raw["next_observations"] = np.roll(raw["observations"], -1, 0)
    raw["next_observations"][4] += 1
    _, offline = harness.resolve_task(calql_refit, d4rl_lite.qlearning_dataset(raw), discount=0.5)
    assert offline["returns"].tolist() == [1.9375, 1.875, 1.75, 1.5, 1, 1.75, 1.5, 1]
