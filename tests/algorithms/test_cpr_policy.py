"""CPR's policy.npz, read by the NumPy code in docs/algorithms.md, against the script's `select_actions`."""

import importlib

import jax.numpy as jnp
import numpy as np
import pytest

import doc_examples
import reference_harness as harness
import tiny_runs
from reference_harness import KEY
from toy_robot import make_slider

SAMPLE_COUNT = 4000
OBSERVATION = np.float32([0.5, 2.5, -1.0])
DEFAULT_NETWORKS = {"temperature": 0.1}
# LayerNorm reduces the spread of the Q values, so the temperature is lower.
LARGER_NETWORKS = {"critic_layer_norm": True, "critic_layers": 3, "actor_layers": 3, "temperature": 0.01}
parametrize_scripts = pytest.mark.parametrize("script", ["iql_cpr", "calql_cpr"])


@pytest.fixture(scope="module")
def documented_functions():
    (code,) = doc_examples.get_code_blocks("docs/algorithms.md", "python")
    namespace = {}
    exec(code, namespace)
    return namespace


def make_learner_env(module, **flags):
    """Return the toy robot in the learner's units, and its raw data."""
    args = module.Args(**tiny_runs.build_flags(module.__name__, **flags))
    args, task, _ = module.resolve_task(args, tiny_runs.make_toy_task())
    statistics = module.get_observation_statistics(args, task.data["observations"], {})
    return module.LearnerEnv(args, make_slider, *statistics), task.data


def assert_sampled_from(samples, actions, probabilities):
    distances = np.abs(samples - actions[:, 0])
    assert distances.min(1).max() < 2e-5
    harness.assert_frequencies(np.bincount(distances.argmin(1), minlength=len(actions)), probabilities)


def assert_policy_matches_script(functions, policy, module, env, state):
    """Returns the action and the probability of each actor."""
    observations = np.tile(env.normalize_observations(OBSERVATION), (SAMPLE_COUNT, 1))
    normalized_actions = np.asarray(module.select_actions(env.args, state, observations, KEY, explore=False))
    actions, probabilities = functions["compute_candidates"](policy, OBSERVATION)
    assert_sampled_from(3 + 2 * normalized_actions, actions, probabilities)  # The action bounds are [1, 5].
    return actions, probabilities


@parametrize_scripts
@pytest.mark.parametrize(("revivals", "actor_count"), [(1, 1), (2, 3), (9, 6)])
@pytest.mark.parametrize(("flags", "q_network_count"), [(DEFAULT_NETWORKS, 2), (LARGER_NETWORKS, 3)])
def test_documented_code_samples_from_the_scripts_distribution(
    documented_functions, script, revivals, actor_count, flags, q_network_count
):
    module = importlib.import_module(script)
    env, raw_data = make_learner_env(module, hidden_size=harness.HIDDEN_SIZE, normalize_observations=True, **flags)
    data = {"observations": env.normalize_observations(raw_data["observations"])}
    data["actions"] = (raw_data["actions"] - env.center) / env.radius
    state = harness.init_state(module, env.args, data, q_network_count)
    agent = harness.randomize_agent(state.agent, 0, data)
    state = module.State(agent, harness.randomize_tree(state.archive, 3), jnp.int32(revivals))
    policy = module.export_policy(env, state, raw_data["observations"])
    assert ("q3_kernel_0" in policy) == (q_network_count == 3)
    actions, probabilities = assert_policy_matches_script(documented_functions, policy, module, env, state)
    assert len(probabilities) == actor_count
    assert actor_count == 1 or probabilities.max() > 1.3 * probabilities.min()  # The critics affect the result.
    if flags is DEFAULT_NETWORKS:  # `select_action` depends on the networks only through `compute_candidates`.
        rng = np.random.default_rng(0)
        samples = np.array([documented_functions["select_action"](policy, OBSERVATION, rng) for _ in range(300)])
        assert_sampled_from(samples, actions, probabilities)


@parametrize_scripts
def test_policy_file_matches_the_last_checkpoint(documented_functions, script, reference_run):
    module, run_directory = importlib.import_module(script), reference_run(script)
    env, data = make_learner_env(module)
    checkpoint = module.read_checkpoint(run_directory / "seed-0" / "checkpoint.npz")
    state = module.load_state(env.args, 0, data, checkpoint)
    policy = tiny_runs.read_policy(run_directory)
    actions, _ = assert_policy_matches_script(documented_functions, policy, module, env, state)
    assert len(actions) == 3
