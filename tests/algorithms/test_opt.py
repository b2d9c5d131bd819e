"""OPT: pre-training of the online critic, the weighted advantage, and balanced replay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import iql_opt
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, OFFLINE_COUNT, are_equal, assert_close, spy, spy_batches

COLLECT_STEPS = 4


def make_state(**flags):
    args, state, replay = harness.make_state(iql_opt, collect_steps=COLLECT_STEPS, ratio_lr=0.04, **flags)
    return args, state._replace(new=harness.randomize_agent(state.new, 2, replay.offline)), replay


def compute_ratios(network, batch):
    return np.log1p(np.exp(reference.compute_values(network, batch["observations"], batch["actions"])))


@pytest.mark.parametrize(("online_is_larger", "q_network_count"), [(False, 2), (True, 3)])
def test_pretraining_differentiates_through_the_inner_step(online_is_larger, q_network_count):
    args, state, replay = make_state(inner_lr=0.02, q_network_count=q_network_count)
    source = "online" if online_is_larger else "offline"
    columns = getattr(replay, source)
    replay = replay._replace(**{source: columns | {"rewards": columns["rewards"] + 3}})
    with spy_batches(iql_opt) as batches:
        after, losses = iql_opt.update_pretrain(args, state, replay, KEY, 0)
    initial_critic, target = to_float64(state.new.params["critic"]), to_float64(state.new.target)
    offline, online = map(to_float64, batches)

    def adapt_critic(critic):
        gradients = reference.compute_iql_critic_gradient(critic, initial_critic, target, offline, args)
        return reference.tree_map(lambda weight, gradient: weight - args.inner_lr * gradient, critic, gradients)

    adapted = adapt_critic(initial_critic)

    def compute_offline_loss(critic):
        return sum(reference.compute_iql_critic_losses(critic, initial_critic, target, offline, args).values())

    def compute_online_loss(critic):
        return sum(reference.compute_iql_critic_losses(critic, adapted, target, online, args).values())

    expected = {
        "pretrain/offline_loss": compute_offline_loss(initial_critic),
        "pretrain/online_loss": compute_online_loss(adapted),
    }
    harness.assert_losses(losses, expected)
    weight = min(expected.values()) / compute_online_loss(adapted)
    assert (weight < 1) == online_is_larger
    gradient = reference.estimate_gradient(
        lambda critic: compute_offline_loss(critic) + weight * compute_online_loss(adapt_critic(critic)), initial_critic
    )
    harness.assert_step(state.new, after.new, {"critic": gradient}, {"critic": args.critic_lr}, args.target_rate)
    assert are_equal(after.agent, state.agent)

    offline_gradient = reference.compute_iql_critic_gradient(initial_critic, initial_critic, target, offline, args)
    online_gradient = reference.compute_iql_critic_gradient(adapted, adapted, target, online, args)
    first_order = reference.flatten_tree(offline_gradient) + weight * reference.flatten_tree(online_gradient)
    assert np.abs(first_order - reference.flatten_tree(gradient)).max() > 0.01 * np.abs(first_order).max()


def test_pretraining_samples_one_offline_batch_and_one_of_the_collected_transitions():
    args, state, replay = make_state()
    with spy_batches(iql_opt) as batches:
        iql_opt.update_pretrain(args, state, replay, KEY, 15)
    offline, online = (harness.find_indices(batch, replay) for batch in batches)
    assert offline.max() < OFFLINE_COUNT
    harness.assert_uniform(online, OFFLINE_COUNT, OFFLINE_COUNT + COLLECT_STEPS)


@pytest.mark.parametrize("flags", [{}, harness.LARGER_NETWORKS], ids=["default", "larger networks"])
def test_online_update_matches_the_reference_for_both_critics_the_actor_and_the_density_ratio(flags):
    args, state, replay = make_state(kappa_start=0.2, kappa_end=0.8, kappa_steps=COLLECT_STEPS + 4, **flags)
    step, kappa = COLLECT_STEPS + 1, 0.35
    with spy(iql_opt, "sample_indices") as samples, spy_batches(iql_opt) as batches:
        after, losses = iql_opt.update_online(args, state, replay, KEY, step)
    indices, (offline, online) = np.asarray(samples[0]), map(to_float64, batches)
    assert harness.find_indices(offline, replay).max() < OFFLINE_COUNT
    assert set(harness.find_indices(online, replay)) <= set(range(OFFLINE_COUNT, OFFLINE_COUNT + step + 1))
    batch = {name: np.concatenate([replay.offline[name], replay.online[name]])[indices] for name in offline}
    batch = to_float64(batch)
    offline_losses, offline_gradient, offline_advantages = harness.compute_iql_critic_update(state.agent, batch, args)
    online_losses, online_gradient, online_advantages = harness.compute_iql_critic_update(state.new, batch, args)
    actor, ratio = to_float64(state.agent.params["actor"]), to_float64(state.new.params["ratio"])

    def compute_actor_loss(actor):
        advantages = (1 - kappa) * offline_advantages + kappa * online_advantages
        return reference.compute_iql_actor_loss(actor, advantages, batch, args)

    def compute_ratio_loss(ratio):
        w_offline, w_online = compute_ratios(ratio, offline), compute_ratios(ratio, online)
        return np.mean(np.log((1 + w_offline) / 2)) - np.mean(np.log(2 * w_online / (1 + w_online)))

    expected = {"actor/loss": compute_actor_loss(actor), "ratio/loss": compute_ratio_loss(ratio), "actor/kappa": kappa}
    harness.assert_losses(losses, expected | offline_losses | {f"new_{name}": x for name, x in online_losses.items()})
    learning_rates = {"actor": args.online_actor_lr, "critic": args.critic_lr, "ratio": args.ratio_lr}
    gradients = {"critic": offline_gradient, "actor": reference.estimate_gradient(compute_actor_loss, actor)}
    harness.assert_step(state.agent, after.agent, gradients, learning_rates, args.target_rate)
    gradients = {"critic": online_gradient, "ratio": reference.estimate_gradient(compute_ratio_loss, ratio)}
    harness.assert_step(state.new, after.new, gradients, learning_rates, args.target_rate)

    priorities = np.zeros(len(state.priorities.levels[0]))
    priorities[: OFFLINE_COUNT + COLLECT_STEPS] = priorities[OFFLINE_COUNT + step] = 1
    priorities[indices] = compute_ratios(ratio, batch) ** 0.2 / np.mean(compute_ratios(ratio, offline) ** 0.2)
    assert_close(after.priorities.levels[0], priorities)
    assert_close(after.priorities.highest, priorities.max())


def test_new_transition_gets_the_maximum_priority_and_can_be_sampled_immediately():
    args, state, replay = make_state()
    state = state._replace(priorities=state.priorities._replace(highest=jnp.float32(1e9)))
    with spy(iql_opt, "sample_indices") as samples:
        iql_opt.update_online(args, state, replay, KEY, COLLECT_STEPS)
    assert (samples[0] == OFFLINE_COUNT + COLLECT_STEPS).all()


def test_priorities_are_clipped():
    args, _, _ = make_state(priority_power=1.0)
    layers = enumerate([(2, 8), (8, 8), (8, 1)])
    ratio = {f"Dense_{index}": {"kernel": jnp.ones(shape), "bias": jnp.zeros(shape[1])} for index, shape in layers}
    ratio["Dense_2"]["bias"] -= 30  # Where no unit is active, the ratio is then tiny.
    batch, offline = ({"observations": jnp.array(x), "actions": jnp.array(x)} for x in ([[-1e4], [1e4]], [[0.25]] * 2))
    assert iql_opt.compute_priorities(args, ratio, batch, offline).tolist() == pytest.approx([1e-3, 1e3])


def test_indices_are_sampled_in_proportion_to_priority_before_and_after_changes():
    rng, sample_indices = np.random.default_rng(0), jax.jit(iql_opt.sample_indices, static_argnums=2)
    priorities = np.zeros(5000, np.float32)
    nonzero_indices = np.append(rng.choice(4999, 60, replace=False), 4999)
    priorities[nonzero_indices] = rng.uniform(1, 10, len(nonzero_indices))
    tree = jax.jit(iql_opt.make_sum_tree)(priorities)
    counts = np.bincount(sample_indices(KEY, tree, 20_000), minlength=5000)
    harness.assert_frequencies(counts, priorities / priorities.sum())

    indices, values = np.array([0, 1, 1, 17, *nonzero_indices[:2]]), np.float32([40, 20, 20, 5, 0, 100])
    priorities[indices] = values
    tree = jax.jit(iql_opt.set_priorities)(tree, indices, values)
    counts = np.bincount(sample_indices(KEY, tree, 20_000), minlength=5000)
    harness.assert_frequencies(counts, priorities / priorities.sum())


def test_kappa_rises_linearly_from_the_end_of_collection_and_is_then_constant():
    args, _ = harness.resolve_task(iql_opt, name="hopper-medium-replay-v2")
    kappas = [float(iql_opt.compute_kappa(args, step)) for step in (25_000, 87_500, 150_000, 300_000)]
    assert kappas == pytest.approx([0.1, 0.5, 0.9, 0.9])


@pytest.mark.parametrize(
    ("online_steps", "expected"),
    [
        (300_000, [("online", 0, 25_000), ("pretrain", 0, 50_000), ("online", 25_000, 300_000)]),
        (25_000, [("online", 0, 25_000)]),
        (10, [("online", 0, 10)]),
    ],
)
def test_collection_is_part_of_the_online_budget_and_pretraining_needs_steps_after_it(online_steps, expected):
    assert harness.list_phases(iql_opt, online_steps=online_steps)[1:] == expected


def test_collection_starts_with_a_fresh_actor_optimiser_and_a_fresh_online_critic():
    states = harness.train_eagerly(iql_opt, collect_steps=harness.ONLINE_COUNT)
    assert states["online"][1].agent.adam["actor"].count == 0
    initial, end = states["offline"][0], states["online"][1]
    harness.assert_initial(end.new.params["critic"]["q1"], [5, 8, 8, 1], 2**0.5)
    assert not are_equal(end.new.params["critic"]["q1"], initial.agent.params["critic"]["q1"])
    assert not are_equal(end.new.params["critic"]["q1"], end.new.params["ratio"])


def test_with_refit_the_student_collects():
    states = harness.train_eagerly(iql_opt, collect_steps=harness.ONLINE_COUNT, refit=True)
    student = states["distill"][1].agent.params["actor"]
    assert are_equal(states["online"][1].agent.params["actor"], student)
    assert states["online"][1].agent.adam["actor"].count == 0
    assert not are_equal(student, states["offline"][1].agent.params["actor"])


def test_keep_frozen_masks_the_actors_online_gradient():
    args, state, replay = make_state(refit=True, keep_frozen=True)
    after, _ = iql_opt.update_online(args, state, replay, KEY, COLLECT_STEPS)
    gradient, mask = (layers["Dense_0"] for layers in (after.agent.adam["actor"].mu, state.frozen["actor"]))
    assert (np.asarray(gradient["kernel"]) == 0).all(0).tolist() == mask["kernel"].tolist()
