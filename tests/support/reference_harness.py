"""Tiny agents, and assertions that compare their updates with `reference`.

Updates run without jit. All tests use the same shapes, so each operation compiles once, whatever the flags.
"""

import contextlib
import functools
import types
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from reference import flatten_tree, to_float64

OBSERVATION_SIZE, ACTION_SIZE, HIDDEN_SIZE, BATCH_SIZE = 3, 2, 8, 16
OFFLINE_COUNT, ONLINE_COUNT = 40, 20
FLAGS = {"hidden_size": HIDDEN_SIZE, "batch_size": BATCH_SIZE, "online_steps": ONLINE_COUNT, "discount": 0.9}
# The learning rates differ, so that using the wrong one fails a test.
FLAGS |= {"actor_lr": 0.01, "online_actor_lr": 0.02, "critic_lr": 0.03, "target_rate": 0.1}
# `q_network_count` is not a flag: `make_state` sets the script's Q_NETWORK_COUNT to it.
LARGER_NETWORKS = {"actor_layers": 3, "actor_layer_norm": True, "q_network_count": 3}
KEY = jax.random.key(0)
SAMPLER_NAMES = "sample_offline", "sample_online", "sample_all", "sample_mixed"


def get_module_name(module):
    return module.__name__


class ReachEnv(gymnasium.Env):
    """The optimal action is (goal, 0.5). Its cost is the next step's reward, so a learner has to bootstrap."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (OBSERVATION_SIZE,))
    action_space = gymnasium.spaces.Box(-1.0, 1.0, (ACTION_SIZE,))

    def sample_observation(self, cost):
        self.goal, self.cost = self.np_random.uniform(-0.7, 0.7), cost
        return np.float32([self.goal, cost, self.np_random.uniform(-1, 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(0.0), {}

    def step(self, action):
        reward = -self.cost
        return self.sample_observation(abs(action[0] - self.goal) + abs(action[1] - 0.5)), reward, False, False, {}


def make_env(max_episode_steps=6):
    return gymnasium.wrappers.TimeLimit(ReachEnv(), max_episode_steps)


def make_random_data(transition_count=OFFLINE_COUNT, seed=0, **columns):
    """Noise in the layout of `Task.data`: episodes of ten transitions, every second one of which terminates."""
    rng, indices = np.random.default_rng(seed), np.arange(transition_count)
    return {
        "observations": rng.normal(size=(transition_count, OBSERVATION_SIZE)),
        "actions": rng.uniform(-1, 1, (transition_count, ACTION_SIZE)),
        "rewards": rng.normal(size=transition_count),
        "next_observations": rng.normal(size=(transition_count, OBSERVATION_SIZE)),
        "terminals": indices % 20 == 9,
        "episode_ends": indices % 10 == 9,
    } | columns


def resolve_task(module, data=None, name="custom", **flags):
    """Return the resolved flags, and the offline transitions in the learner's units."""
    task = module.Task(make_env, data or make_random_data(), name=name)
    with mock.patch.object(module, "compute_fingerprints", return_value={}):  # It hashes every imported file.
        args, task, _ = module.resolve_task(module.Args(**flags), task)
    env = module.LearnerEnv(args, make_env, *module.get_observation_statistics(args, task.data["observations"], {}))
    run_without_seeds = types.SimpleNamespace(args=args, task=task, envs=[env], directories=[])
    with mock.patch.object(module, "stack_seeds", return_value=module.ReplayBuffer({}, {}, None)):
        _, replay = module.restore_group(run_without_seeds)
    return args, jax.device_put(jax.device_get(replay.offline))  # without the sharding


def make_replay(module, **flags):
    """Return the flags that `train` receives, and a replay buffer whose online episodes have all ended."""
    offline_data = make_random_data(terminals=np.arange(OFFLINE_COUNT) % 3 == 0)
    args, offline = resolve_task(module, offline_data, **FLAGS | flags)
    _, online = resolve_task(module, make_random_data(ONLINE_COUNT, seed=1))
    return module.get_training_args(args), module.ReplayBuffer(offline, online, jnp.int32(ONLINE_COUNT))


def init_state(module, args, data, q_network_count=None):
    """The script's `init_state` without jit, which would compile it again for each value of `args`."""
    with mock.patch.object(module, "Q_NETWORK_COUNT", q_network_count) if q_network_count else contextlib.nullcontext():
        return module.init_state.__wrapped__(args, KEY, data)


def randomize_tree(tree, seed):
    """Random weights and biases, at a scale at which every term of a loss is significant."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(np.float32(rng.normal(0, 0.5, x.shape))), tree)


def randomize_agent(agent, seed, data):
    """Each critic network has median 0 on `data`, so that each is the minimum at some transitions."""
    params, target = randomize_tree(agent.params, seed), randomize_tree(agent.target, seed + 1)
    inputs = np.concatenate([data["observations"], data["actions"]], 1)
    for network in *params["critic"].values(), *target.values():
        values = reference.compute_values(to_float64(network), inputs[:, : len(network["Dense_0"]["kernel"])])
        head = network[max(name for name in network if name.startswith("Dense"))]
        head["bias"] -= np.float32(np.median(values))
    return agent._replace(params=params, target=target)


def make_state(module, q_network_count=None, **flags):
    """Return the flags, a state with random networks, different target networks and fresh optimisers, and a buffer."""
    if q_network_count and hasattr(module.Args, "num_critics"):  # calql_wsrl.py has a flag instead of the constant.
        flags["num_critics"], q_network_count = q_network_count, None
    args, replay = make_replay(module, **flags)
    state = init_state(module, args, replay.offline, q_network_count)
    return args, state._replace(agent=randomize_agent(state.agent, 0, replay.offline)), replay


def replace_params(state, **networks):
    return state._replace(agent=state.agent._replace(params=state.agent.params | networks))


class EagerRun:
    """A fake of a script's `Run` and `run_steps`, with which `train` runs one seed without jit or an environment."""

    def __init__(self, module):
        self.module, self.states = module, {}

    def begin_phase(self, name, stop, start=0, **_):
        self.phase, self.steps = name, range(start, stop)
        self.keys = self.module.make_rng_key(0, name)
        self.init_keys = self.module.make_rng_key(0, f"before {name} {start}")
        return True

    def get_next_steps(self, state, replay):
        self.states.setdefault(self.phase, [state, state])[1] = state
        steps, self.steps = self.steps, range(0)
        return steps

    def record_losses(self, losses):
        pass

    def run_steps(self, args, update, state, replay, run, steps):
        for step in steps:
            if self.phase != "online" or step >= args.collect_steps:
                state, _ = update(args, state, replay, jax.random.fold_in(self.keys, step), step)
        return state, replay, {}


@functools.cache
def train_eagerly(module, **flags):
    """Run `train`, by default for two steps per phase. Returns {phase: [its first state, its last state]}."""
    budgets = {name: 2 for name in ("offline_steps", "distill_steps", "online_steps") if hasattr(module.Args, name)}
    args, replay = make_replay(module, **budgets | flags)
    run = EagerRun(module)

    def run_once(args, function, *inputs):
        return function(args, *inputs)

    def run_branch(predicate, true_function, false_function):
        return true_function() if predicate else false_function()

    patched_cond = mock.patch.object(jax.lax, "cond", run_branch)  # It would compile both branches at each call.
    with mock.patch.multiple(module, run_once=run_once, run_steps=run.run_steps), patched_cond:
        module.train(args, init_state(module, args, replay.offline), replay, run)
    return run.states


def list_phases(module, **flags):
    """Return (name, start, stop) of each phase that `train` begins, without running any step."""
    phases = []
    run = mock.Mock(begin_phase=lambda name, stop, start=0, **_: phases.append((name, start, stop)))
    run.get_next_steps.return_value = range(0)
    module.train(module.Args(**flags), mock.Mock(), mock.Mock(), run)
    return phases


@contextlib.contextmanager
def spy(module, name, argument=None):
    """Record the results of the function `name`, or its positional argument at index `argument`."""
    function, recorded = getattr(module, name), []

    def call_and_record(*arguments, **keywords):
        result = function(*arguments, **keywords)
        recorded.append(result if argument is None else arguments[argument])
        return result

    with mock.patch.object(module, name, call_and_record):
        yield recorded


@contextlib.contextmanager
def patch_samplers(module, callback):
    """Call `callback` with each batch that the script samples."""

    def sample_batch(sampler, *arguments, **keywords):
        batch = sampler(*arguments, **keywords)
        callback(batch)
        return batch

    samplers = {name: getattr(module, name) for name in SAMPLER_NAMES if hasattr(module, name)}
    with mock.patch.multiple(module, **{name: functools.partial(sample_batch, x) for name, x in samplers.items()}):
        yield


@contextlib.contextmanager
def spy_batches(module):
    batches = []
    with patch_samplers(module, batches.append):
        yield batches


def find_indices(batch, replay):
    """Return the index in `replay` of each transition of `batch`. Online indices follow the offline ones."""
    stored = np.concatenate([replay.offline["observations"], replay.online["observations"]])
    matches = (np.asarray(batch["observations"])[:, None] == stored).all(2)
    assert (matches.sum(1) == 1).all()
    return matches.argmax(1)


class BatchSampled(Exception):
    """Aborts an update. Its argument is the batch."""


def get_sampled_indices(module, update, args, state, replay, step):
    """Return the indices of the first batch that `update` samples. It is aborted there, so the batch may be large."""

    def abort_update(batch):
        raise BatchSampled(batch)

    with patch_samplers(module, abort_update), pytest.raises(BatchSampled) as raised:
        update(args, state, replay, KEY, step)
    return find_indices(raised.value.args[0], replay)


def are_equal(first_tree, second_tree):
    return jax.tree.all(jax.tree.map(np.array_equal, first_tree, second_tree))


def assert_close(actual, expected, tolerance=5e-5):
    """Two trees agree within `tolerance`, relative to the largest entry of `expected`."""
    actual, expected = flatten_tree(to_float64(actual)), flatten_tree(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_losses(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=5e-5, atol=1e-6, err_msg=name)


def get_applied_gradient(agent, name):
    """After one step from a fresh state, Adam's first moment is a tenth of the gradient."""
    return reference.tree_map(lambda moment: 10 * moment, to_float64(agent.adam[name].mu))


def assert_step(before, after, gradients, learning_rates, target_rate):
    """The networks in `gradients` took one Adam step, the target networks were averaged, and nothing else changed."""
    for name, network in before.params.items():
        if name not in gradients:
            assert are_equal((network, before.adam[name]), (after.params[name], after.adam[name])), name
            continue
        gradient = get_applied_gradient(after, name)
        assert_close(gradient, gradients[name])
        params = flatten_tree(to_float64(network))
        assert_close(
            after.params[name], reference.apply_adam(params, [flatten_tree(gradient)], learning_rates[name]), 1e-5
        )
    assert after.target.keys() == reference.get_q_networks(after.params["critic"]).keys()
    for name, network in before.target.items():
        old_target, params = (flatten_tree(to_float64(tree)) for tree in (network, after.params["critic"][name]))
        assert_close(after.target[name], old_target + target_rate * (params - old_target), 1e-6)


def assert_frequencies(counts, probabilities):
    """Every count is within five standard deviations of its expectation, and so is 0 where its probability is 0."""
    total = counts.sum()
    assert (np.abs(counts - total * probabilities) <= 5 * np.sqrt(total * probabilities * (1 - probabilities))).all()


def assert_uniform(indices, start, stop):
    assert np.unique(indices).tolist() == list(range(start, stop))
    assert_frequencies(np.bincount(indices)[start:], 1 / (stop - start))


def assert_initial(network, sizes, head_scale):
    """The Dense layers have `sizes`, zero biases and orthogonal kernels: scale sqrt(2), or `head_scale` in the head."""
    layers = [network[name] for name in sorted(network) if name.startswith("Dense")]
    assert [layer["kernel"].shape for layer in layers] == list(zip(sizes, sizes[1:]))
    for layer in layers:
        singular_values = np.linalg.svd(np.asarray(layer["kernel"]), compute_uv=False)
        np.testing.assert_allclose(singular_values, head_scale if layer is layers[-1] else 2**0.5, rtol=1e-5)
        assert not np.any(np.asarray(layer["bias"]))


def compute_iql_critic_update(agent, batch, args):
    """Return the reference's losses, gradient and advantages for the critic of `agent`."""
    critic, target = to_float64(agent.params["critic"]), to_float64(agent.target)
    inputs = critic, critic, target, batch, args
    advantages = reference.compute_advantages(critic, target, batch)
    return reference.compute_iql_critic_losses(*inputs), reference.compute_iql_critic_gradient(*inputs), advantages


def run_calql_update(module, phase, args, state, replay):
    """Return one update's state and losses, then the reference's losses and gradients on the same random samples."""

    def run_update(state, replay):
        with spy(module, "add_sampled_actions") as batches, spy(module, "compute_actor_loss", argument=-1) as noises:
            return *getattr(module, f"update_{phase}")(args, state, replay, KEY, 5), batches, noises

    if args.batch_size != BATCH_SIZE:  # For new shapes, one compilation is faster than one per operation.
        run_update = jax.jit(run_update)
    after, losses, batches, noises = run_update(state, replay)
    params, target, batch, noise = map(to_float64, (state.agent.params, state.agent.target, batches[0], noises[0]))
    critic_losses, critic_gradients = reference.compute_calql_critic_update(params, target, batch, args)
    actor_losses, actor_gradients = reference.compute_calql_actor_update(params, batch["observations"], noise)
    return after, losses, critic_losses | actor_losses, critic_gradients | actor_gradients


def get_calql_learning_rates(args, phase):
    actor_lr = args.actor_lr if phase == "offline" else args.online_actor_lr
    return {"actor": actor_lr, "log_alpha": args.alpha_lr, "critic": args.critic_lr, "log_multiplier": args.critic_lr}
