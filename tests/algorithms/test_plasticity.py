"""The plasticity metrics: FAU, dormant units, SRank, weight norm, the std and the mean Q."""

from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calql_pars
import iql_refit
import reference
import reference_harness as harness
import tiny_runs
from reference import to_float64


def compute_actor_metrics(layers):
    """Return the script's metrics for an actor whose hidden activations are `layers`."""
    layers = [np.repeat(np.float32(layer), 10, 0) for layer in layers]  # SRank needs ten batches.
    with mock.patch.object(iql_refit, "compute_activations", return_value=({"actor": layers}, {})):
        return iql_refit.compute_diagnostics(None, {"actor": {}, "critic": {}}, {})


def test_fau_averages_layers_and_not_units():
    assert compute_actor_metrics([[[1], [2]], [[0, 0, 0, 3], [0, 0, 0, 0]]])["actor/fau"] == (1 + 1 / 8) / 2


@pytest.mark.parametrize(
    ("singular_values", "expected"),
    [([1, 1, 1, 1], 4), ([5, 0, 0, 0], 1), ([98, 1.1, 0.9, 0], 2), ([98, 0.9, 0.6, 0.5], 3), ([0, 0, 0, 0], 0)],
)
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_srank_counts_the_singular_values_that_hold_99_percent_at_any_scale(singular_values, expected, scale):
    left, right = (np.linalg.qr(np.random.default_rng(size).normal(size=(size, 4)))[0] for size in (20, 6))
    assert iql_refit.compute_srank(np.float32(scale * left * singular_values @ right.T), batch_count=1) == expected


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 20), st.floats(-3, 1))
def test_srank_matches_an_svd_with_inactive_units_and_more_units_than_rows(seed, width, input_size, bias):
    rng = np.random.default_rng(seed)
    pre_activations = rng.normal(size=(256, input_size)) @ rng.normal(size=(input_size, width)) / 3 + bias
    features = np.float32(np.maximum(pre_activations, 0))
    assert iql_refit.compute_srank(features, batch_count=1) == reference.compute_srank(features)


@pytest.mark.parametrize("width", [7, 8192])
def test_srank_averages_batches_whose_inactive_units_differ(width):
    rng = np.random.default_rng(0)
    is_active = rng.random((4, 1, width)) < np.array([0, 3 / width, 0.5, 1])[:, None, None]
    batches = np.float32(rng.random((4, 20, width)) * is_active)
    expected = np.mean([reference.compute_srank(features) for features in batches])
    assert iql_refit.compute_srank(np.concatenate(batches), batch_count=4) == expected


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        pytest.param([[[0, 1, 1.25, 37.75]]], 2 / 4, id="at most a tenth of the mean"),
        pytest.param([[[0, 5], [9, 5]]], 0, id="a unit is averaged over the batch"),
        pytest.param([[[1000, 0]], [[1, 1, 1, 1, 1, 1]]], 1 / 8, id="threshold per layer, mean over all units"),
        pytest.param([[[0, 0]], [[1, 1]]], 1 / 2, id="an inactive layer"),
    ],
)
def test_dormant_ratio_matches_examples(layers, expected):
    assert compute_actor_metrics(layers)["actor/dormant"] == expected


def compute_expected_diagnostics(module, params, batch):
    params, batch = to_float64(params), to_float64(batch)
    critics, critic_inputs = reference.get_q_networks(params["critic"]), [batch["observations"], batch["actions"]]
    apply_actor = reference.apply_iql_actor if module.BACKBONE == "iql" else reference.apply_calql_actor
    values = [reference.compute_values(network, *critic_inputs) for network in critics.values()]
    _, log_std, _ = apply_actor(params["actor"], batch["observations"])
    expected = {"actor/std": np.exp(log_std).mean(), "critic/q": np.mean(values)}
    for name, networks, inputs in [
        ("actor", {"actor": params["actor"]}, [batch["observations"]]),
        ("critic", critics, critic_inputs),
    ]:
        layers = [layer for network in networks.values() for layer in reference.compute_layers(network, *inputs)[1:-1]]
        activations = [np.maximum(layer, 0) for layer in layers]
        batches = [features for layer in activations for features in np.array_split(layer, 10)]
        expected[f"{name}/fau"] = np.mean([np.mean(layer > 0) for layer in layers])
        expected[f"{name}/dormant"] = reference.compute_dormant_ratio(activations)
        expected[f"{name}/srank"] = np.mean([reference.compute_srank(features) for features in batches])
        expected[f"{name}/weight_norm"] = np.linalg.norm(reference.flatten_tree(networks))
    return expected


@pytest.mark.parametrize(
    ("module", "batch_size", "flags"),
    [(iql_refit, 2560, {}), (calql_pars, 2560, {}), (iql_refit, 37, harness.LARGER_NETWORKS)],
)
def test_diagnostics_match_their_definitions_on_ten_batches(module, batch_size, flags):
    args, state, replay = harness.make_state(module, **flags)
    indices = np.random.default_rng(0).integers(harness.OFFLINE_COUNT, size=batch_size)
    params = jax.device_get(state.agent.params)
    batch = {name: np.asarray(column)[indices] for name, column in replay.offline.items()}
    expected = compute_expected_diagnostics(module, params, batch)
    assert 0 < expected["actor/dormant"] != expected["critic/dormant"] > 0
    harness.assert_losses(module.compute_diagnostics(args, params, batch), expected)


def test_each_record_measures_that_steps_networks_on_all_transitions_so_far(tmp_path):
    compute_diagnostics, inputs = iql_refit.compute_diagnostics, []

    def record_inputs(args, params, batch):
        inputs.append(jax.tree.map(np.array, (params, batch)))
        return compute_diagnostics(args, params, batch)

    with (
        mock.patch.object(iql_refit, "compute_diagnostics", record_inputs),
        harness.spy(iql_refit, "train", 2) as replays,
    ):
        run_directory = tiny_runs.run_script("iql_refit", tmp_path)
    records = [record for record in tiny_runs.read_metrics(run_directory) if "actor/fau" in record]
    assert [record["step"] for record in records] == [5, 10, 13, 5, 9, 5, 10, 15, 20, 23]
    replay = replays[0]._replace(online=tiny_runs.read_checkpoint(run_directory))
    for record, (params, batch) in zip(records, inputs, strict=True):
        online_count = record["step"] if record["phase"] == "online" else 0
        transition_count = tiny_runs.TINY_FLAGS["dataset_size"] + online_count
        harness.assert_uniform(harness.find_indices(batch, replay), 0, transition_count)
        expected = compute_expected_diagnostics(iql_refit, params, batch)
        harness.assert_losses({name: record[name] for name in expected}, expected)
    last_params, _ = inputs[-1]
    assert harness.are_equal(
        last_params["actor"]["Dense_1"]["kernel"], tiny_runs.read_policy(run_directory)["kernel_1"]
    )
