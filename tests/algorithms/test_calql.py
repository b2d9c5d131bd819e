"""Cal-QL's networks, losses and batches."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import calql_cpr
import calql_refit
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, OFFLINE_COUNT, assert_close, spy


@pytest.mark.parametrize(
    ("module", "phase", "flags"),
    [
        pytest.param(calql_refit, "offline", {}, id="offline"),
        pytest.param(calql_refit, "offline", {"lagrange": True, "critic_layers": 4}, id="antmaze"),
        pytest.param(calql_refit, "offline", {"lagrange": True, "batch_size": 96}, id="micro-batches"),
        pytest.param(calql_refit, "online", {"lagrange": True, "penalty_weight": 2.0, "target_gap": 9.0}, id="online"),
        pytest.param(calql_refit, "online", {"critic_layer_norm": True, "offline_share": 0.0}, id="online data only"),
        pytest.param(calql_refit, "online", {"lagrange": True, **harness.LARGER_NETWORKS}, id="larger networks"),
        pytest.param(calql_cpr, "offline", {"lagrange": True, **harness.LARGER_NETWORKS}, id="cpr"),
    ],
)
def test_update_matches_the_reference_losses_and_gradients(module, phase, flags):
    args, state, replay = harness.make_state(module, alpha_lr=0.04, **flags)
    after, losses, expected, gradients = harness.run_calql_update(module, phase, args, state, replay)
    assert not losses.pop("is_discarded", False)
    harness.assert_losses(losses, expected)
    learning_rates = harness.get_calql_learning_rates(args, phase)
    harness.assert_step(state.agent, after.agent, gradients, learning_rates, args.target_rate)


def compute_critic_gradient(**flags):
    args, state, replay = harness.make_state(calql_refit, **flags)
    after, _ = calql_refit.update_offline(args, state, replay, KEY, 0)
    return reference.flatten_tree(harness.get_applied_gradient(after.agent, "critic"))


def test_conservative_penalty_changes_the_critic_in_proportion_to_its_weight():
    unpenalized, single, double = (compute_critic_gradient(penalty_weight=weight) for weight in (0.0, 5.0, 10.0))
    assert np.linalg.norm(single - unpenalized) > 0.1 * np.linalg.norm(unpenalized)
    assert_close(double - single, single - unpenalized)


def test_penalty_does_not_lower_policy_values_that_are_below_the_return_to_go():
    args, state, replay = harness.make_state(calql_refit)
    batch = calql_refit.sample_offline(KEY, replay, harness.BATCH_SIZE)
    inputs = to_float64(batch["observations"]), to_float64(batch["actions"])

    def sum_data_values(critic):
        return sum(reference.compute_values(network, *inputs).mean() for network in critic.values())

    def compute_penalty_gradient(returns):
        sampled_batch = calql_refit.add_sampled_actions(args, state.agent.params["actor"], batch, KEY)
        sampled_batch["returns"] = jnp.full(harness.BATCH_SIZE, returns, "float32")
        args_pair = args, dataclasses.replace(args, penalty_weight=0.0)
        full_gradient, td_gradient = (
            calql_refit.compute_critic_gradients(flags, state.agent, sampled_batch)[0]["critic"] for flags in args_pair
        )
        return reference.flatten_tree(to_float64(full_gradient)) - reference.flatten_tree(to_float64(td_gradient))

    data_gradient = reference.estimate_gradient(sum_data_values, state.agent.params["critic"])
    data_term_gradient = -args.penalty_weight * reference.flatten_tree(data_gradient)
    assert_close(compute_penalty_gradient(100.0), data_term_gradient)
    assert np.abs(compute_penalty_gradient(-100.0) - data_term_gradient).max() > 1


def test_multiplier_rises_above_the_target_gap_and_falls_below_it():
    for target_gap, direction in (-50.0, 1), (50.0, -1):
        args, state, replay = harness.make_state(calql_refit, lagrange=True, target_gap=target_gap)
        after, _ = calql_refit.update_offline(args, state, replay, KEY, 0)
        assert np.sign(after.agent.params["log_multiplier"] - state.agent.params["log_multiplier"]) == direction


def test_multiplier_is_clipped_at_a_million():
    args, state, replay = harness.make_state(calql_refit, lagrange=True)
    state = harness.replace_params(state, log_multiplier=jnp.float32(20))
    after, losses = calql_refit.update_offline(args, state, replay, KEY, 0)
    assert (losses["multiplier/value"], after.agent.params["log_multiplier"]) == (1e6, 20)


def test_sampled_actions_have_the_expected_distributions_and_log_densities():
    args, state, replay = harness.make_state(calql_refit)
    actor = state.agent.params["actor"] | {"log_std": jnp.array([0.2, -1.5])}
    batch = calql_refit.sample_offline(KEY, replay, harness.BATCH_SIZE)
    keys = [calql_refit.make_rng_key(seed, "test") for seed in range(10)]
    samples = [to_float64(calql_refit.add_sampled_actions(args, actor, batch, key)) for key in keys]
    assert samples[0]["penalty_actions"].shape == (harness.BATCH_SIZE, 30, 2)
    assert samples[0]["backup_actions"].shape == (harness.BATCH_SIZE, 10, 2)

    def concatenate_samples(name, part=slice(None)):
        return np.concatenate([sample[name][:, part] for sample in samples], 1)

    uniform = concatenate_samples("penalty_actions", slice(10))
    harness.assert_uniform(np.floor(4 * (uniform.ravel() + 1)).astype(int), 0, 8)
    np.testing.assert_allclose(concatenate_samples("log_densities", slice(10)), np.log(1 / 4), rtol=1e-6)
    noises = []
    for name, part, column in [
        ("penalty_actions", slice(10, 20), "observations"),
        ("penalty_actions", slice(20, 30), "next_observations"),
        ("backup_actions", slice(10), "next_observations"),
    ]:
        mean, log_std, _ = reference.apply_calql_actor(to_float64(actor), to_float64(batch[column])[:, None])
        unsquashed = np.arctanh(concatenate_samples(name, part))
        noises.append(np.ravel((unsquashed - mean) / np.exp(log_std)))
        if name == "penalty_actions":
            expected = reference.compute_squashed_log_density(unsquashed, mean, log_std)
            assert_close(concatenate_samples("log_densities", part), expected, 2e-3)
    np.testing.assert_allclose(np.mean(noises, 1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(noises), np.eye(3), atol=0.1)


def test_actor_loss_uses_standard_normal_noise():
    args, state, replay = harness.make_state(calql_refit)
    with spy(calql_refit, "compute_actor_loss", argument=-1) as noises:
        for seed in range(4):
            calql_refit.update_offline(args, state, replay, calql_refit.make_rng_key(seed, "test"), 0)
    assert len(np.unique(noises)) == 4 * harness.BATCH_SIZE * harness.ACTION_SIZE
    assert (np.mean(noises), np.std(noises)) == pytest.approx((0, 1), abs=0.3)


def test_log_density_stays_exact_where_tanh_saturates():
    mean, log_std = np.float32([[30.0, -12.0]]), np.float32([[-1.0, 0.5]])
    noise = np.float32([[0.5, -1.0]])
    _, log_density = calql_refit.reparameterize(calql_refit.Gaussian(mean, log_std, np.tanh(mean)), noise)
    unsquashed = np.float64(mean) + np.exp(np.float64(log_std)) * noise
    assert_close(log_density, reference.compute_squashed_log_density(unsquashed, mean, log_std))


@pytest.mark.parametrize(("offset", "bound"), [(-99.0, -20), (99.0, 2)])
def test_log_std_is_clipped(offset, bound):
    args, state, replay = harness.make_state(calql_refit)
    actor = state.agent.params["actor"] | {"log_std": jnp.array([1.0, offset])}
    assert (calql_refit.apply_actor(args, actor, replay.offline["observations"]).log_std == bound).all()


def test_evaluation_takes_the_mean_and_exploration_squashes_gaussian_noise():
    args, state, _ = harness.make_state(calql_refit)
    observations = np.full((4000, 3), 0.1, np.float32)
    state = harness.replace_params(state, actor=state.agent.params["actor"] | {"log_std": jnp.array([0.2, -1.0])})
    mean, log_std, action = reference.apply_calql_actor(to_float64(state.agent.params["actor"]), observations)
    assert_close(calql_refit.select_actions(args, state, observations, KEY, explore=False), action)
    actions = to_float64(calql_refit.select_actions(args, state, observations, KEY, explore=True))
    noise = (np.arctanh(actions) - mean) / np.exp(log_std)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.05)


def test_networks_start_with_small_heads_and_the_original_scalars():
    args, replay = harness.make_replay(calql_refit, critic_layers=4)
    params = harness.init_state(calql_refit, args, replay.offline).agent.params
    harness.assert_initial(params["actor"], [3, 8, 8, 4], head_scale=0.01)
    for name in "q1", "q2":
        harness.assert_initial(params["critic"][name], [5, 8, 8, 8, 8, 1], head_scale=0.01)
    assert not harness.are_equal(params["critic"]["q1"], params["critic"]["q2"])
    assert (params["actor"]["log_std"].tolist(), params["log_alpha"], params["log_multiplier"]) == ([1, -1], 0, 1)


@pytest.mark.parametrize(("flags", "offline_count"), [({}, 2000), ({"offline_share": 0.25}, 1000)])
def test_online_batch_is_part_offline_and_part_finished_episodes(flags, offline_count):
    args, state, replay = harness.make_state(calql_refit, batch_size=4000, **flags)
    replay = replay._replace(episode_start=jnp.int32(7))
    indices = harness.get_sampled_indices(calql_refit, calql_refit.update_online, args, state, replay, step=12)
    assert (indices < OFFLINE_COUNT).sum() == offline_count
    harness.assert_uniform(indices[indices < OFFLINE_COUNT], 0, OFFLINE_COUNT)
    harness.assert_uniform(indices[indices >= OFFLINE_COUNT], OFFLINE_COUNT, OFFLINE_COUNT + 7)


def test_online_batch_is_all_offline_until_an_episode_has_finished():
    args, state, replay = harness.make_state(calql_refit, batch_size=4000)
    replay = replay._replace(episode_start=jnp.int32(0))
    indices = harness.get_sampled_indices(calql_refit, calql_refit.update_online, args, state, replay, step=12)
    harness.assert_uniform(indices, 0, OFFLINE_COUNT)


def test_cpr_trains_offline_exactly_as_plain_calql():
    expected = harness.train_eagerly(calql_refit, refit=False)["offline"][1]
    assert harness.are_equal(harness.train_eagerly(calql_cpr, online_steps=0)["offline"][1].agent[:], expected.agent[:])
