"""IQL's networks, losses and batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import iql_cpr
import iql_opt
import iql_refit
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, OFFLINE_COUNT, assert_close, spy_batches


@pytest.mark.parametrize(
    ("module", "phase", "flags"),
    [
        (iql_refit, "offline", {}),
        (iql_refit, "online", {}),
        (iql_refit, "online", {"critic_layers": 1, "critic_layer_norm": True, "offline_share": 0.5}),
        (iql_refit, "online", harness.LARGER_NETWORKS),
        (iql_opt, "offline", harness.LARGER_NETWORKS),
        (iql_cpr, "offline", harness.LARGER_NETWORKS),
    ],
)
def test_update_matches_the_reference_losses_and_gradients(module, phase, flags):
    args, state, replay = harness.make_state(module, expectile=0.8, beta=2.0, max_weight=1.5, **flags)
    with spy_batches(module) as batches:
        after, losses = getattr(module, f"update_{phase}")(args, state, replay, KEY, 5)
    params, target, batch = to_float64(state.agent.params), to_float64(state.agent.target), to_float64(batches[0])
    advantages = reference.compute_advantages(params["critic"], target, batch)
    assert advantages.min() < 0 and np.exp(args.beta * advantages.max()) > args.max_weight
    assert set(batch["masks"]) == {0, 1}

    def compute_critic_losses(critic):
        return reference.compute_iql_critic_losses(critic, params["critic"], target, batch, args)

    def compute_actor_loss(actor):
        return reference.compute_iql_actor_loss(actor, advantages, batch, args)

    harness.assert_losses(
        losses, compute_critic_losses(params["critic"]) | {"actor/loss": compute_actor_loss(params["actor"])}
    )
    gradients = {
        "critic": reference.estimate_gradient(
            lambda critic: sum(compute_critic_losses(critic).values()), params["critic"]
        ),
        "actor": reference.estimate_gradient(compute_actor_loss, params["actor"]),
    }
    learning_rates = {"critic": args.critic_lr, "actor": args.actor_lr if phase == "offline" else args.online_actor_lr}
    harness.assert_step(state.agent, after.agent, gradients, learning_rates, args.target_rate)


def test_advantage_that_overflows_gets_the_capped_weight():
    args, state, replay = harness.make_state(iql_refit)
    actor, batch = state.agent.params["actor"], iql_refit.sample_offline(KEY, replay, harness.BATCH_SIZE)
    loss, gradient = jax.value_and_grad(iql_refit.compute_actor_loss)(
        actor, args, batch, jnp.full(harness.BATCH_SIZE, 1e4)
    )

    def compute_expected_loss(actor):
        return 100 * reference.compute_iql_actor_loss(actor, 0.0, to_float64(batch), args)

    assert_close(loss, compute_expected_loss(to_float64(actor)))
    assert_close(gradient, reference.estimate_gradient(compute_expected_loss, actor))


def test_successive_steps_are_adam_at_a_constant_learning_rate_without_clipping():
    args, state, _ = harness.make_state(iql_refit)
    agent = state.agent
    initial_params = reference.flatten_tree(to_float64(agent.params["actor"]))
    gradients = [harness.randomize_tree(agent.params["actor"], seed) for seed in range(4)]
    gradients[2] = jax.tree.map(lambda x: 1e3 * x, gradients[2])
    for gradient in gradients:
        agent = iql_refit.apply_gradients(args, agent, {"actor": gradient}, actor_lr=0.1)
    assert_close(
        agent.params["actor"],
        reference.apply_adam(initial_params, [reference.flatten_tree(to_float64(x)) for x in gradients], 0.1),
    )


def test_networks_start_orthogonal_with_zero_biases_and_unit_std():
    args, replay = harness.make_replay(iql_refit)
    agent = harness.init_state(iql_refit, args, replay.offline).agent
    networks = {"actor": agent.params["actor"], **agent.params["critic"]}
    for name, input_size, output_size in ("actor", 3, 2), ("q1", 5, 1), ("q2", 5, 1), ("v", 3, 1):
        harness.assert_initial(networks[name], [input_size, 8, 8, output_size], head_scale=2**0.5)
    assert networks["actor"]["log_std"].tolist() == [0, 0]
    assert not harness.are_equal(networks["q1"], networks["q2"])
    assert harness.are_equal(agent.target, {"q1": networks["q1"], "q2": networks["q2"]})


def test_log_std_is_clipped():
    args, state, replay = harness.make_state(iql_refit)
    actor = state.agent.params["actor"] | {"log_std": jnp.array([-9.0, 9.0])}
    assert (iql_refit.apply_actor(args, actor, replay.offline["observations"]).log_std == np.array([-5, 2])).all()


def test_evaluation_takes_the_mean_and_exploration_adds_clipped_gaussian_noise():
    args, state, _ = harness.make_state(iql_refit)
    state = harness.replace_params(state, actor=state.agent.params["actor"] | {"log_std": jnp.array([-4.0, 1.0])})
    observations = np.full((4000, 3), 0.1, np.float32)
    mean = reference.apply_iql_actor(to_float64(state.agent.params["actor"]), observations)[0]
    assert_close(iql_refit.select_actions(args, state, observations, KEY, explore=False), mean)
    low_std_actions, high_std_actions = np.asarray(
        iql_refit.select_actions(args, state, observations, KEY, explore=True)
    ).T
    noise = (low_std_actions - mean[:, 0]) / np.exp(-4)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.06)
    assert (high_std_actions.min(), high_std_actions.max()) == (-1, 1)


@pytest.mark.parametrize(
    ("update", "transition_count"),
    [("update_offline", OFFLINE_COUNT), ("update_online", OFFLINE_COUNT + 6), ("update_student", OFFLINE_COUNT)],
)
def test_batches_are_uniform_over_the_transitions_of_the_phase(update, transition_count):
    args, state, replay = harness.make_state(iql_refit, batch_size=4000)
    indices = harness.get_sampled_indices(iql_refit, getattr(iql_refit, update), args, state, replay, step=5)
    harness.assert_uniform(indices, 0, transition_count)


def test_all_columns_of_a_batch_use_the_same_indices():
    _, replay = harness.make_replay(iql_refit)
    batch = iql_refit.sample_all(KEY, replay, harness.BATCH_SIZE, harness.ONLINE_COUNT)
    indices = harness.find_indices(batch, replay)
    assert indices.min() < OFFLINE_COUNT <= indices.max()
    for name, values in batch.items():
        np.testing.assert_array_equal(values, np.concatenate([replay.offline[name], replay.online[name]])[indices])


@pytest.mark.parametrize(
    ("module", "flags"), [(iql_opt, {"collect_steps": harness.ONLINE_COUNT}), (iql_cpr, {"online_steps": 0})]
)
def test_opt_and_cpr_train_offline_exactly_as_plain_iql(module, flags):
    expected = harness.train_eagerly(iql_refit, refit=False)["offline"][1]
    assert harness.are_equal(harness.train_eagerly(module, **flags)["offline"][1].agent[:], expected.agent[:])
