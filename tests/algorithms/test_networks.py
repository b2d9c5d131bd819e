"""--actor-layers, --actor-layer-norm and Q_NETWORK_COUNT in every script.

Each method's own test file compares its losses and gradients with the reference under `harness.LARGER_NETWORKS`.
"""

import importlib
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import reference
import reference_harness as harness
from reference import to_float64
from reference_harness import KEY, are_equal
from tiny_runs import SCRIPTS

MODULES = [importlib.import_module(script) for script in SCRIPTS]
REFIT_MODULES = [module for module in MODULES if hasattr(module, "freeze_mask")]
parametrize_scripts = pytest.mark.parametrize("module", MODULES, ids=harness.get_module_name)


def is_iql(module):
    return module.BACKBONE == "iql"


@parametrize_scripts
@pytest.mark.parametrize(("layer_count", "has_layer_norm"), [(1, False), (3, True)])
def test_actor_flags_change_the_actor_and_not_the_critics(module, layer_count, has_layer_norm):
    args, replay = harness.make_replay(module, actor_layers=layer_count, actor_layer_norm=has_layer_norm)
    params = module.init_params(args, KEY, replay.offline)
    head_size, head_scale = (2, 2**0.5) if is_iql(module) else (4, 0.01)
    harness.assert_initial(params["actor"], [3, *[8] * layer_count, head_size], head_scale)
    expected_names = [f"LayerNorm_{index}" for index in range(layer_count) if has_layer_norm]
    assert sorted(name for name in params["actor"] if name.startswith("LayerNorm")) == expected_names
    default_args, _ = harness.make_replay(module)
    assert are_equal(params["critic"], module.init_params(default_args, KEY, replay.offline)["critic"])

    actor, observations = harness.randomize_tree(params["actor"], 0), replay.offline["observations"]
    apply_reference = reference.apply_iql_actor if is_iql(module) else reference.apply_calql_actor
    expected_outputs = apply_reference(to_float64(actor), to_float64(observations))
    for actual, expected in zip(module.apply_actor(args, actor, observations), expected_outputs, strict=True):
        harness.assert_close(actual, expected)


@parametrize_scripts
def test_branch_cannot_change_the_actor_flags(module):
    assert {"actor_layers", "actor_layer_norm"} <= module.offline_flags(module.Args())


@pytest.mark.parametrize("module", REFIT_MODULES, ids=harness.get_module_name)
def test_refit_does_not_freeze_layer_norm_even_at_a_ratio_of_one(module):
    args, state, replay = harness.make_state(module, refit=True, freeze_ratio=1.0, **harness.LARGER_NETWORKS)
    state = module.init_student(args, state, replay, KEY)
    after, _ = module.update_student(args, state, replay, KEY, 0)
    fresh, distilled = state.agent.params["actor"], after.agent.params["actor"]
    for index in range(4):
        assert are_equal(fresh[f"Dense_{index}"], distilled[f"Dense_{index}"])
    for index, name in itertools.product(range(3), ("scale", "bias")):
        assert not np.any(state.frozen["actor"][f"LayerNorm_{index}"][name])
        assert not are_equal(fresh[f"LayerNorm_{index}"][name], distilled[f"LayerNorm_{index}"][name])


@parametrize_scripts
def test_reset_std_finds_the_head_of_a_deeper_actor(module):
    args, state, replay = harness.make_state(module, reset_std=True, **harness.LARGER_NETWORKS)
    states = state, module.start_online_phase(args, state, replay, KEY)
    before, after = (module.apply_actor(args, x.agent.params["actor"], replay.offline["observations"]) for x in states)
    initial_log_std = 0 if is_iql(module) else -1
    np.testing.assert_array_equal(after.mean, before.mean)
    assert np.abs(after.log_std - initial_log_std).max() < 0.1 < np.abs(before.log_std - initial_log_std).max()


@pytest.mark.parametrize("module", [x for x in MODULES if hasattr(x, "Q_NETWORK_COUNT")], ids=harness.get_module_name)
def test_q_network_count_sets_the_number_of_distinct_networks_targets_and_values(module):
    args, replay = harness.make_replay(module)
    state = harness.init_state(module, args, replay.offline, q_network_count=3)
    for agent in [state.agent, state.new] if hasattr(state, "new") else [state.agent]:
        critic = agent.params["critic"]
        assert sorted(critic) == ["q1", "q2", "q3", *(["v"] if is_iql(module) else [])]
        assert are_equal(agent.target, reference.get_q_networks(critic))
        assert len({np.asarray(network["Dense_1"]["kernel"]).tobytes() for network in critic.values()}) == len(critic)
        inputs = replay.offline["observations"], replay.offline["actions"]
        expected = [reference.compute_values(to_float64(critic[name]), *inputs) for name in ("q1", "q2", "q3")]
        harness.assert_close(module.compute_q_values(args, critic, *inputs), np.array(expected))


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_third_network_of_the_test_agents_is_the_minimum_for_some_transitions(script):
    """Otherwise the comparisons under `LARGER_NETWORKS` would pass with a minimum over two networks."""
    module = importlib.import_module(script)
    args, state, replay = harness.make_state(module, **harness.LARGER_NETWORKS)
    for critic in state.agent.params["critic"], state.agent.target:
        values = module.compute_q_values(args, critic, replay.offline["observations"], replay.offline["actions"])
        assert (jnp.argmin(values, 0) == 2).mean() > 0.1
