"""PARS: LayerNorm in the critics, and the penalty on infeasible actions."""

import numpy as np
import pytest

import calql_pars
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, spy, spy_batches


@pytest.mark.parametrize(
    ("phase", "weight", "distance", "network_flags"),
    [("offline", 0.3, 1000, {}), ("online", 0.7, 100, harness.LARGER_NETWORKS)],
)
def test_update_is_calqls_plus_the_penalty_on_infeasible_actions(phase, weight, distance, network_flags):
    flags = {"pars_weight": 0.3, "online_pars_weight": 0.7, "q_min": -4.0, "lagrange": True, "alpha_lr": 0.04}
    args, state, replay = harness.make_state(calql_pars, **flags, **network_flags)
    with spy(calql_pars, "sample_infeasible_actions") as samples, spy_batches(calql_pars) as batches:
        after, losses, expected, gradients = harness.run_calql_update(calql_pars, phase, args, state, replay)
    observations, actions = to_float64(batches[0]["observations"]), to_float64(samples[0])
    assert actions.shape == (harness.BATCH_SIZE, harness.ACTION_SIZE)
    assert distance <= np.abs(actions).min() < np.abs(actions).max() <= 2 * distance

    def compute_penalty(critic):
        return sum(
            np.mean((reference.compute_values(network, observations, actions) + 4) ** 2) for network in critic.values()
        )

    critic = to_float64(state.agent.params["critic"])
    harness.assert_losses(losses, expected | {"critic/pars_loss": compute_penalty(critic)})
    pars_gradient = reference.estimate_gradient(compute_penalty, critic)
    gradients["critic"] = reference.tree_map(
        lambda calql, pars: calql + weight * pars, gradients["critic"], pars_gradient
    )
    harness.assert_step(
        state.agent, after.agent, gradients, harness.get_calql_learning_rates(args, phase), args.target_rate
    )


def test_infeasible_coordinates_are_independent_and_uniform_with_either_sign():
    actions = np.asarray(calql_pars.sample_infeasible_actions(KEY, (4000, 2), 100.0))
    counts = np.histogram2d(*actions.T, bins=8, range=[(-200, 200)] * 2)[0]
    probabilities = np.array([1, 1, 0, 0, 0, 0, 1, 1]) / 4
    assert counts.sum() == 4000
    harness.assert_frequencies(counts, np.outer(probabilities, probabilities))


def test_only_the_critics_hidden_layers_have_layer_norm():
    args, replay = harness.make_replay(calql_pars, critic_layers=4)
    params = calql_pars.init_params(args, KEY, replay.offline)
    assert not [name for name in params["actor"] if "LayerNorm" in name]
    for network in params["critic"].values():
        assert sorted(name for name in network if "LayerNorm" in name) == [f"LayerNorm_{i}" for i in range(4)]
        harness.assert_initial(network, [5, 8, 8, 8, 8, 1], head_scale=0.01)


@pytest.mark.parametrize(
    ("name", "min_reward", "flags", "expected"),
    [
        ("halfcheetah-medium-v2", -2, {}, -1000),
        ("hopper-medium-v2", 0.5, {}, 0),
        ("antmaze-umaze-v2", 0, {}, -500),
        ("scene-play", -5, {}, -5000),
        ("custom", -2, {"reward_scale": 3.0, "reward_shift": 1.0, "discount": 0.9}, -50),
        ("antmaze-umaze-v2", 0, {"reward_shift": 0.0}, 0),
    ],
)
def test_q_min_is_the_discounted_sum_of_the_minimum_scaled_reward_and_at_most_zero(name, min_reward, flags, expected):
    data = harness.make_random_data(rewards=np.linspace(1, min_reward, harness.OFFLINE_COUNT))
    assert harness.resolve_task(calql_pars, data, name, **flags)[0].q_min == pytest.approx(expected)
