"""CPR: its online updates, the revival of the actor, and the choice among archived actors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calql_cpr
import iql_cpr
import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, OFFLINE_COUNT, are_equal, get_module_name, spy, spy_batches

REFERENCE_ACTORS = {iql_cpr: reference.apply_iql_actor, calql_cpr: reference.apply_calql_actor}
parametrize_backbones = pytest.mark.parametrize("module", REFERENCE_ACTORS, ids=get_module_name)


def compute_actor_update(module, args, agent, batch):
    """The reference's loss and gradient for the actor."""
    actor, critic = to_float64(agent.params["actor"]), to_float64(agent.params["critic"])

    def compute_q_values(actor):
        actions = reference.apply_calql_actor(actor, batch["observations"])[2]
        return actions, reference.compute_values(critic["q1"], batch["observations"], actions)

    def compute_loss(params):
        if module is iql_cpr:
            advantages = reference.compute_advantages(critic, to_float64(agent.target), batch)
            return reference.compute_iql_actor_loss(params, advantages, batch, args)
        actions, values = compute_q_values(params)
        scale = np.abs(compute_q_values(actor)[1]).mean()  # It has no gradient.
        return np.mean((actions - batch["actions"]) ** 2) - 2.5 * values.mean() / scale

    return compute_loss(actor), reference.estimate_gradient(compute_loss, actor)


def make_online_state(module):
    """Every test of `run_online_update` uses these flags, so that it compiles once per script."""
    flags = {"lagrange": True} if module is calql_cpr else {}
    return harness.make_state(module, warmup_steps=4, **flags, **harness.LARGER_NETWORKS)


@partial(jax.jit, static_argnums=(0, 1))
def run_online_update(module, args, state, replay, step):
    """The new state, the losses, and the batch with any sampled actions."""
    with spy(module, "sample_online" if module is iql_cpr else "add_sampled_actions") as batches:
        return *module.update_online(args, state, replay, KEY, step), batches[0]


@parametrize_backbones
def test_online_update_matches_the_reference_losses_and_gradients(module):
    args, state, replay = make_online_state(module)
    after, losses, batch = run_online_update(module, args, state, replay, 15)
    agent, batch = state.agent, to_float64(batch)
    if module is iql_cpr:
        expected, gradient, _ = harness.compute_iql_critic_update(agent, batch, args)
        gradients = {"critic": gradient}
    else:
        params, target = to_float64(agent.params), to_float64(agent.target)
        expected, gradients = reference.compute_calql_critic_update(params, target, batch, args)
        assert not losses.pop("is_discarded")
    expected["actor/loss"], gradients["actor"] = compute_actor_update(module, args, agent, batch)
    harness.assert_losses(losses, expected)
    learning_rates = {"actor": args.online_actor_lr, "critic": args.critic_lr, "log_multiplier": args.critic_lr}
    harness.assert_step(agent, after.agent, gradients, learning_rates, args.target_rate)


@parametrize_backbones
def test_actor_is_updated_every_second_step_after_the_warm_up(module):
    args, state, replay = make_online_state(module)
    update_steps = []
    for step in range(10):
        after, *_ = run_online_update(module, args, state, replay, step)
        assert not are_equal(after.agent.params["critic"], state.agent.params["critic"])
        if not are_equal(after.agent.params["actor"], state.agent.params["actor"]):
            update_steps.append(step)
    assert update_steps == [5, 7, 9]


def test_calql_makes_no_update_until_an_episode_has_finished():
    args, state, replay = make_online_state(calql_cpr)
    after, losses, _ = run_online_update(calql_cpr, args, state, replay._replace(episode_start=jnp.int32(0)), 9)
    assert are_equal(after, state) and losses["is_discarded"]


@pytest.mark.parametrize(
    ("module", "update", "online_count"),
    [
        (iql_cpr, "update_online", 13),
        (calql_cpr, "update_online", 7),
        (iql_cpr, "update_reinitialized_actor", 10),
        (calql_cpr, "update_reinitialized_actor", 10),
    ],
)
def test_batches_hold_online_transitions_only(module, update, online_count):
    args, state, replay = harness.make_state(module, batch_size=4000, reset_every=5)
    state, replay = state._replace(revivals=jnp.int32(2)), replay._replace(episode_start=jnp.int32(7))
    indices = harness.get_sampled_indices(module, getattr(module, update), args, state, replay, step=12)
    harness.assert_uniform(indices, OFFLINE_COUNT, OFFLINE_COUNT + online_count)


@parametrize_backbones
def test_revival_updates_the_actor_and_not_the_critics(module):
    args, state, replay = harness.make_state(module, reset_every=20)
    with spy_batches(module) as batches:
        after, losses = module.update_reinitialized_actor(args, state._replace(revivals=jnp.int32(1)), replay, KEY, 0)
    loss, gradient = compute_actor_update(module, args, state.agent, to_float64(batches[0]))
    harness.assert_losses(losses, {"actor/loss": loss})
    harness.assert_step(state.agent, after.agent, {"actor": gradient}, {"actor": args.online_actor_lr}, 0.0)


def test_archive_keeps_the_latest_five_and_each_revival_reinitialises_the_actor():
    args, state, replay = harness.make_state(iql_cpr)
    state, _ = iql_cpr.update_offline(args, state, replay, KEY, 0)
    offline_agent, actors = state.agent, []
    for revival in range(7):
        actors.insert(0, state.agent.params["actor"])
        state = iql_cpr.archive_actor(args, state, replay, jax.random.fold_in(KEY, revival))
        harness.assert_initial(state.agent.params["actor"], [3, 8, 8, 2], 2**0.5)
        assert not are_equal(state.agent.params["actor"], actors[0])
    assert are_equal(state.archive, jax.tree.map(lambda *leaves: np.stack(leaves), *actors[:5]))
    assert (state.revivals, state.agent.adam["actor"].count) == (7, 0)
    before, after = ((x.params["critic"], x.adam["critic"], x.target) for x in (offline_agent, state.agent))
    assert are_equal(before, after)


def count_choices(module, revivals, explore, **flags):
    """Select 4,000 actions in one state. Returns the count and the Q value of each actor's mean action."""
    args, state, _ = harness.make_state(module, temperature=0.5, **flags)
    state = state._replace(archive=harness.randomize_tree(state.archive, 3), revivals=jnp.int32(revivals))
    observations = np.full((4000, 3), 0.5, np.float32)
    archive = [reference.tree_map(lambda x, i=index: x[i], to_float64(state.archive)) for index in range(5)]
    actors = [to_float64(state.agent.params["actor"]), *archive]
    means = np.array([REFERENCE_ACTORS[module](actor, observations[0])[2] for actor in actors])
    actions = np.asarray(module.select_actions(args, state, observations, KEY, explore))
    counts = (np.abs(actions[:, None] - means).max(2) < 1e-5).sum(0)
    return counts, reference.compute_min_q(to_float64(state.agent.params["critic"]), observations[:6], means)


@parametrize_backbones
@pytest.mark.parametrize(
    ("revivals", "actor_count", "flags"),
    [(0, 1, {}), (1, 1, {}), (2, 3, {}), (9, 6, {}), (9, 6, harness.LARGER_NETWORKS)],
)
def test_actions_are_sampled_by_softmax_of_value_once_the_archive_holds_two(module, revivals, actor_count, flags):
    counts, values = count_choices(module, revivals, explore=False, **flags)
    weights = np.exp(values / 0.5) * (np.arange(6) < actor_count)
    assert counts.sum() == 4000
    harness.assert_frequencies(counts, weights / weights.sum())


@parametrize_backbones
def test_only_the_current_actor_adds_noise_when_exploring(module):
    counts, _ = count_choices(module, 5, explore=True)
    assert counts[0] == 0 and counts[1:].all() and counts.sum() < 4000


@parametrize_backbones
def test_revivals_alternate_with_online_segments_and_last_32_epochs(module):
    phases = harness.list_phases(module, online_steps=30_000)
    lengths = [(name, stop - start) for name, start, stop in phases[1:]]
    segment = ("online", 10_000)
    assert lengths == [segment, ("revival", 32 * 40), segment, ("revival", 32 * 79), segment]
    assert [start for name, start, _ in phases if name == "online"] == [0, 10_000, 20_000]


def test_a_revival_begins_by_archiving_the_current_actor():
    states = harness.train_eagerly(iql_cpr, reset_every=1, revival_passes=1, online_steps=3)
    offline, (first, last) = states["offline"][1].agent.params["actor"], states["revival"]
    assert (first.revivals, last.revivals) == (1, 2)
    assert are_equal(jax.tree.map(lambda x: x[0], first.archive), offline)
    assert are_equal(jax.tree.map(lambda x: x[1], last.archive), offline)
    harness.assert_initial(first.agent.params["actor"], [3, 8, 8, 2], 2**0.5)


@parametrize_backbones
def test_online_phase_starts_with_a_fresh_optimiser(module):
    states = harness.train_eagerly(module, online_steps=0)
    assert [state.agent.adam["actor"].count for state in (states["offline"][1], states["online"][0])] == [2, 0]
