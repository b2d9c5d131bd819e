"""calql_wsrl.py's updates against the NumPy reference, with WSRL's flags and with RLPD's."""

import contextlib
import itertools
from unittest import mock

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import calql_wsrl
import reference
import reference_harness as harness
import reference_wsrl
from reference import flatten_tree, to_float64
from reference_harness import BATCH_SIZE, KEY, OFFLINE_COUNT, assert_close, assert_losses
from tiny_runs import run_script

FLAGS = {"num_critics": 3, "critic_updates": 2, "sampled_actions": 2, "alpha_lr": 0.04, "collect_steps": 0}
RLPD = {"offline_share": 0.5, "actor_layer_norm": False, "actor_batches": 1, "actor_q": "mean"}
RLPD |= {"backup_entropy": True, "target_entropy_scale": 0.5}
FROZEN = {"refit": True, "distill_target": "full", "keep_frozen": True}
STEP = 5


def scan_eagerly(function, carry, inputs):
    """`jax.lax.scan` as a Python loop, so that a spy can record each iteration's arrays."""
    outputs = []
    for element in inputs:
        carry, output = function(carry, element)
        outputs.append(output)
    return carry, jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *outputs)


def record_update(update, args, state, replay, **spies):
    """Return the new agent, the losses, and the records of each spy, given as `key=(function name, argument index)`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(jax.lax, "scan", scan_eagerly))
        records = {key: stack.enter_context(harness.spy(calql_wsrl, *spy)) for key, spy in spies.items()}
        new_state, losses = update(args, state, replay, KEY, STEP)
    return jax.device_get((new_state.agent, losses, records))


def apply_masks(gradients, frozen):
    masks = {name: jax.device_get(frozen[name]) for name in gradients if name in frozen}
    return gradients | {name: reference.tree_map(lambda g, m: g * ~m, gradients[name], masks[name]) for name in masks}


@pytest.mark.parametrize("lagrange", [False, True])
def test_offline_update_matches_reference(lagrange):
    args, state, replay = harness.make_state(calql_wsrl, **FLAGS, lagrange=lagrange)
    spies = {"batches": ("add_sampled_actions",), "indices": ("sample_q_indices",)}
    spies["noises"] = "compute_actor_loss", -1
    after, losses, records = record_update(calql_wsrl.update_offline, args, state, replay, **spies)

    params, target, batch = map(to_float64, (state.agent.params, state.agent.target, records["batches"][0]))
    penalty_indices, target_indices = records["indices"]
    critic_losses, critic_gradients = reference_wsrl.compute_offline_critic_update(
        params, target, batch, target_indices, penalty_indices, args
    )
    actor_losses, actor_gradients = reference_wsrl.compute_actor_update(
        params, batch["observations"], records["noises"][0], args
    )
    assert_losses(losses, critic_losses | actor_losses)
    learning_rates = harness.get_calql_learning_rates(args, "offline")
    harness.assert_step(state.agent, after, critic_gradients | actor_gradients, learning_rates, args.target_rate)


@pytest.mark.parametrize(
    "flags",
    [{}, RLPD, FROZEN | {"backup_actions": 3}, RLPD | {"backup_entropy": False, "num_target_critics": 1}],
    ids=["wsrl", "rlpd", "wsrl-max-backup-keep-frozen", "rlpd-antmaze"],
)
def test_online_update_matches_reference(flags):
    args, state, replay = harness.make_state(calql_wsrl, **FLAGS | flags)
    spies = {"batches": ("sample_mixed",), "indices": ("sample_q_indices",), "noises": ("compute_sac_backup", -1)}
    spies |= {"agents": ("update_target_networks",), "actor_noises": ("compute_actor_loss", -1)}
    spies["penalty_samples"] = ("add_sampled_actions",)
    after, losses, records = record_update(calql_wsrl.update_online, args, state, replay, **spies)
    assert records["penalty_samples"] == []
    assert [noise.shape for noise in records["noises"]] == [(flags.get("backup_actions", 1), BATCH_SIZE, 2)] * 2
    assert not harness.are_equal(*records["batches"]) and not harness.are_equal(*records["noises"])

    agents, critic_losses, applied_gradients = [state.agent, *records["agents"]], [], []
    initial_critic = flatten_tree(to_float64(state.agent.params["critic"]))
    for index, (old, new) in enumerate(itertools.pairwise(agents)):
        batch, target_indices, noises = (records[key][index] for key in ("batches", "indices", "noises"))
        replay_indices = harness.find_indices(batch, replay)
        assert (replay_indices < OFFLINE_COUNT).mean() == flags.get("offline_share", 0)
        assert replay_indices.max() <= OFFLINE_COUNT + STEP
        assert len(set(target_indices)) == flags.get("num_target_critics", 2)

        step_losses, gradients = reference_wsrl.compute_online_critic_update(
            *map(to_float64, (old.params, old.target, batch)), target_indices, noises, args
        )
        critic_losses.append(step_losses)
        old_moment, new_moment = (flatten_tree(to_float64(agent.adam["critic"].mu)) for agent in (old, new))
        applied_gradients.append((new_moment - 0.9 * old_moment) / 0.1)
        assert_close(applied_gradients[-1], apply_masks(gradients, state.frozen)["critic"])
        critic = reference.apply_adam(initial_critic, applied_gradients, args.critic_lr)
        assert_close(new.params["critic"], critic, 1e-5)
        old_target = flatten_tree(to_float64(old.target))
        assert_close(new.target, old_target + args.target_rate * (critic - old_target), 1e-5)
        assert harness.are_equal(new.params | {"critic": 0}, old.params | {"critic": 0})

    actor_batches = records["batches"][-flags.get("actor_batches", 2) :]
    observations = np.concatenate([batch["observations"] for batch in actor_batches])
    (noise,) = records["actor_noises"]
    expected, gradients = reference_wsrl.compute_actor_update(to_float64(agents[-1].params), observations, noise, args)
    expected |= {name: np.mean([entry[name] for entry in critic_losses]) for name in critic_losses[0]}
    assert_losses(losses, expected)
    learning_rates = harness.get_calql_learning_rates(args, "online")
    harness.assert_step(agents[-1], after, apply_masks(gradients, state.frozen), learning_rates, target_rate=0.0)


def test_q_network_subsets_are_uniform_without_replacement():
    args = calql_wsrl.Args(num_critics=4)
    indices = np.array(jax.vmap(lambda key: calql_wsrl.sample_q_indices(args, key))(jax.random.split(KEY, 2000)))
    counts = np.bincount(4 * indices[:, 0] + indices[:, 1], minlength=16)
    harness.assert_frequencies(counts, (1 - np.eye(4)).ravel() / 12)


def test_refit_freezes_dense_layers_but_not_layer_norm():
    _, state, _ = harness.make_state(calql_wsrl, **FLAGS | FROZEN)
    masks = flatten_dict(state.frozen, sep="/")
    assert "actor/LayerNorm_1/scale" in masks and "critic/q3/LayerNorm_0/bias" in masks
    assert not any(np.any(mask) for name, mask in masks.items() if "LayerNorm" in name)
    assert all(np.mean(mask) == 0.5 for name, mask in masks.items() if name.startswith("actor/Dense"))


def test_default_actor_gets_no_policy_file(tmp_path):
    flags = {"actor_layer_norm": calql_wsrl.Args.actor_layer_norm}  # `run_script` would turn it off.
    directory = run_script("calql_wsrl", tmp_path, offline_steps=0, online_steps=0, final_episodes=0, **flags)
    assert (directory / "seed-0" / "checkpoint.npz").exists()
    assert not (directory / "seed-0" / "policy.npz").exists()
