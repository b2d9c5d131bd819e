"""Cal-QL + CPR (continual policy revitalization): offline-to-online reinforcement learning in one file.

CPR fine-tunes on online data alone. It periodically archives the actor and fits a reinitialised one to that data (a
revival), which restores plasticity. It samples among the current and the archived actors' actions by their Q values.
Its authors' code covers TD3+BC only, so the actor's online loss is our choice: see docs/algorithms.md.

CPR: Kong et al., 2024. Cal-QL: Nakamoto et al., arXiv 2303.05479.
The comments cite equations of the REFIT paper (arXiv 2609.33127), which compares with CPR in its Appendix D.

    python calql_cpr.py --env antmaze-medium-play-v2

The method comes first, and ends in `train`. The bookkeeping follows: tasks, rollouts, logging, checkpoints and `main`.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import math
import numbers
import os
import queue
import random
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import distributions
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import filelock
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import platformdirs
import psutil
import tyro
from gymnasium.spaces import Box, Dict
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from threadpoolctl import threadpool_limits
from tqdm import tqdm

type Params = dict[str, Any]
type Batch = dict[str, Any]  # arrays whose first axis indexes transitions
type Metrics = dict[str, Any]


# ---------------------------------------------------------------------------------------------------------------- Flags
class Range(NamedTuple):
    """Annotation: the inclusive bounds of a flag."""

    low: float
    high: float


class Needs(NamedTuple):
    """Annotation: the flag has an effect only if `condition(args)` is true."""

    condition: Callable[[Args], Any]


class Later(Needs):
    """Annotation: if `condition(args)` is true, the offline phase ignores the flag, so --from-offline may change it."""


class Free:
    """Annotation: a resumed run may change the flag."""


COUNT, SIZE, SHARE = Range(0, 10**8), Range(1, 10**8), Range(0, 1)
RATE, POSITIVE, NUMBER = Range(0, 1e38), Range(1e-38, 1e38), Range(-1e38, 1e38)
LATER, FREE = Later(lambda args: True), Free()


@dataclasses.dataclass(frozen=True)
class RunArgs:
    """The bookkeeping's flags. `train` receives them as None, so that changing one recompiles nothing."""

    env: str | None = None
    """a D4RL or OGBench name, a Gymnasium id or `module:Id`; if None, a Minari dataset's, or antmaze-medium-play-v2"""
    env_kwargs: str | None = None
    """keyword arguments of the environment, as a JSON object"""
    dataset: Annotated[str | None, FREE] = None  # A resume compares the data's hash instead.
    """an .hdf5, .h5 or .npz file, `minari:ID`, or `random` (uniform actions); if None, the task's own"""
    dataset_size: Annotated[int, SIZE, FREE, Needs(lambda args: args.dataset == "random")] = 1_000_000
    """transitions that `--dataset random` collects"""
    max_episode_steps: Annotated[int | None, SIZE] = None
    """the time limit of an episode; if None, the environment's own"""
    reward_scale: Annotated[float | None, POSITIVE] = None
    """factor on offline and online rewards; by task"""
    reward_shift: Annotated[float | None, NUMBER] = None
    """added to offline and online rewards, after the factor; by task"""
    normalize_observations: bool = False
    """standardise observations by the offline data's mean and standard deviation"""
    seed: Annotated[tuple[int, ...], Range(0, 2**32 - 1), FREE] = (0,)
    """one seed, or several to train together"""

    log_every: Annotated[int, SIZE, LATER] = 5_000
    """steps between records of losses and plasticity metrics"""
    offline_eval_every: Annotated[int, SIZE, LATER] = 100_000
    """updates between evaluations in every phase but the online one"""
    eval_every: Annotated[int, SIZE, LATER] = 25_000
    """online steps between evaluations"""
    eval_episodes: Annotated[int, COUNT, LATER, Needs(lambda args: args.final_episodes)] = 10
    """episodes per point of the learning curve"""
    final_episodes: Annotated[int, COUNT, LATER] = 100
    """episodes in the evaluation that ends each phase; 0 disables all evaluation"""
    snapshot_every: Annotated[int | None, SIZE, FREE] = None
    """steps between snapshots of the networks; if None, no snapshots"""
    track: Annotated[bool, FREE] = False
    """also log to Weights & Biases"""

    run_dir: Annotated[str | None, FREE] = None
    """the run directory; if None, one under runs/, which is new each time unless the task is built in"""
    from_offline: Annotated[str | None, FREE] = None
    """branch: start from the offline checkpoint in this run directory"""
    resume_changed_code: Annotated[bool, FREE] = False
    """resume although this script, a module that it imports or the environment has changed"""


@dataclasses.dataclass(frozen=True)
class Args(RunArgs):
    """Pre-train Cal-QL offline, and fine-tune online with CPR.

    "By task" means that `get_task_defaults` in this script sets the default. A run prints the resolved values.
    """

    offline_steps: Annotated[int, COUNT, LATER] = 1_000_000
    """offline updates (N_off)"""
    online_steps: Annotated[int, COUNT, FREE] = 300_000
    """steps in the environment (N_on)"""
    collect_steps: Annotated[int, COUNT, LATER] = 0
    """online steps before the first update"""
    updates_per_step: Annotated[int, Range(1, 1000), LATER] = 1
    """updates after each further online step"""

    action_size: Annotated[int, FREE, tyro.conf.Suppress] = 0  # not a flag: read from the environment
    batch_size: Annotated[int, Range(1, 65_536)] = 256
    """transitions per update"""
    hidden_size: Annotated[int, Range(1, 8192)] = 256
    """units in each hidden layer"""
    actor_layers: Annotated[int, Range(1, 32)] = 2
    """hidden layers in the actor"""
    actor_layer_norm: bool = False
    """put LayerNorm before each of the actor's ReLUs"""
    critic_layers: Annotated[int | None, Range(1, 32)] = None
    """hidden layers in each Q network; by task"""
    critic_layer_norm: bool = False
    """put LayerNorm before each of the critics' ReLUs"""
    discount: Annotated[float, Range(0, 0.99999)] = 0.99
    """discount factor (gamma)"""
    target_rate: Annotated[float, SHARE] = 0.005
    """Polyak averaging coefficient of the target networks"""
    critic_lr: Annotated[float, RATE] = 3e-4
    """the critics' learning rate"""
    actor_lr: Annotated[float, RATE] = 1e-4
    """the actor's learning rate"""
    online_actor_lr: Annotated[float | None, RATE, LATER] = None
    """a constant learning rate that replaces the actor's in the online phase"""
    reset_std: Annotated[bool, LATER] = False
    """reset the actor's log-std before the online phase"""
    alpha_lr: Annotated[float, RATE] = 1e-4
    """learning rate of the entropy temperature (alpha)"""
    sampled_actions: Annotated[int, Range(1, 1000)] = 10
    """actions per state from each distribution that the backup and the penalty sample"""
    penalty_weight: Annotated[float, RATE] = 5.0
    """weight of the conservative penalty"""
    lagrange: bool | None = None
    """also weight the penalty by a learned Lagrange multiplier (alpha'); by task"""
    target_gap: Annotated[float, NUMBER, Needs(lambda args: args.lagrange)] = 0.8
    """the multiplier rises while the conservative gap exceeds this value"""
    repeat_last_reward: bool | None = None
    """in every truncated episode's return-to-go, a negative last reward repeats forever; by task"""

    warmup_steps: Annotated[int, COUNT, LATER] = 10_000
    """the first online steps, in which only the critics are updated"""
    actor_every: Annotated[int, SIZE, LATER] = 2
    """online steps between updates of the actor"""
    reset_every: Annotated[int, SIZE, LATER] = 10_000
    """online steps between revivals of the actor"""
    revival_passes: Annotated[int, COUNT, LATER] = 32
    """epochs over the online transitions that fit a reinitialised actor"""
    archive_size: Annotated[int, Range(2, 100), LATER] = 5
    """number of earlier actors in the archive"""
    temperature: Annotated[float, POSITIVE, LATER] = 1.0
    """softmax temperature of the choice among the actors' actions (eta)"""
    value_weight: Annotated[float, RATE, LATER] = 2.5
    """weight of the Q value against behaviour cloning in the actor's online loss"""

    def __post_init__(self) -> None:
        require(self.collect_steps <= self.reset_every, "--collect-steps cannot exceed --reset-every.")


BACKBONE = "calql"  # Scripts with the same backbone can branch from each other's offline checkpoints.
LOCOMOTION = ("halfcheetah", "hopper", "walker2d")


def get_task_family(args: Args) -> str:
    """One of LOCOMOTION, "antmaze", "cube-single", "ogbench" (its other tasks), or "other" if not a benchmark."""
    name = args.env or ""
    ogbench = r"(scene|cube|puzzle|\w+maze|\w+soccer)(-\w+)?-(play|noisy|navigate|stitch|explore)(-singletask.*)?"
    if re.fullmatch(ogbench, name):
        return "cube-single" if name.startswith("cube-single-") else "ogbench"
    d4rl = re.fullmatch(r"(halfcheetah|hopper|walker2d|antmaze)-[a-z-]+-v2", name)
    return d4rl[1] if d4rl else "other"


def get_task_defaults(args: Args, data: Batch | None) -> dict[str, Any]:
    """The values of the flags that are left at None. Without `data`, those that depend on it stay None."""
    family = get_task_family(args)
    defaults: dict[str, Any] = {"critic_layers": 2, "lagrange": False, "reward_scale": 1.0, "reward_shift": 0.0}
    if family == "antmaze":
        defaults |= {"critic_layers": 4, "lagrange": True, "reward_scale": 10.0, "reward_shift": -5.0}
    elif family in ("cube-single", "ogbench"):
        defaults |= {"critic_layers": 4, "reward_scale": 10.0}
    defaults["repeat_last_reward"] = family in ("cube-single", "ogbench")
    defaults["online_actor_lr"] = args.actor_lr
    return defaults


def find_flag_conflicts(args: Args) -> Iterator[str]:
    if 0 < args.online_steps <= args.collect_steps:
        yield f"No online update is made: --online-steps does not exceed --collect-steps, {args.collect_steps}."
    if 0 < args.online_steps <= min(args.warmup_steps, args.reset_every):
        yield f"The actor is not updated online: --online-steps does not exceed --warmup-steps, {args.warmup_steps}."


# ------------------------------------------------------------------------------------------------------------- Networks
HIDDEN_INIT = nn.initializers.orthogonal(2**0.5)
HEAD_INIT = nn.initializers.orthogonal(0.01)
Q_NETWORK_COUNT = 2


def apply_hidden_layers(network: nn.Module, x: jax.Array, layer_count: Any, layer_norm: bool) -> jax.Array:
    for _ in range(layer_count):
        x = nn.Dense(network.args.hidden_size, kernel_init=HIDDEN_INIT)(x)
        if layer_norm:
            x = nn.LayerNorm()(x)
        x = nn.relu(x)
        network.sow("intermediates", "hidden", x)  # for the plasticity metrics
    return x


class Gaussian(NamedTuple):
    mean: jax.Array  # (batch, action size), like the other two
    log_std: jax.Array
    mean_action: jax.Array  # the deterministic action: tanh(mean)


class Actor(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, observations: jax.Array) -> Gaussian:
        x = apply_hidden_layers(self, observations, self.args.actor_layers, self.args.actor_layer_norm)
        outputs = nn.Dense(2 * self.args.action_size, kernel_init=HEAD_INIT)(x)
        mean, raw_log_std = jnp.split(outputs, 2, -1)
        scale, offset = self.param("log_std", lambda key: jnp.array([1.0, -1.0]))  # an affine map, not the log-std
        return Gaussian(mean, (scale * raw_log_std + offset).clip(-20.0, 2.0), mean_action=jnp.tanh(mean))


class Critic(nn.Module):
    args: Args

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        x = apply_hidden_layers(self, jnp.concatenate(inputs, -1), self.args.critic_layers, self.args.critic_layer_norm)
        return nn.Dense(1, kernel_init=HEAD_INIT)(x)[..., 0]


def init_params(args: Args, key: jax.Array, data: Batch) -> Params:
    observations, actions = data["observations"][:1], data["actions"][:1]
    actor = Actor(args).init(jax.random.fold_in(key, 0), observations)["params"]
    critic = {}
    for number in range(1, Q_NETWORK_COUNT + 1):
        critic[f"q{number}"] = Critic(args).init(jax.random.fold_in(key, number), observations, actions)["params"]
    return {"actor": actor, "critic": critic, "log_alpha": jnp.zeros(()), "log_multiplier": jnp.ones(())}


def get_q_networks(critic: Params) -> Params:
    return {name: network for name, network in critic.items() if name.startswith("q")}


def apply_actor(args: Args, actor: Params, observations: jax.Array) -> Any:
    return Actor(args).apply({"params": actor}, observations)


def reparameterize(gaussian: Gaussian, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Tanh-squashed actions and their log-densities, from standard normal `noise`."""
    unsquashed = gaussian.mean + jnp.exp(gaussian.log_std) * noise
    log_jacobian = 2 * (jnp.log(2.0) - unsquashed - nn.softplus(-2 * unsquashed))  # log(1 - tanh^2), without overflow
    return jnp.tanh(unsquashed), (jax.scipy.stats.norm.logpdf(noise) - gaussian.log_std - log_jacobian).sum(-1)


def sample_actions(gaussian: Gaussian, key: jax.Array) -> jax.Array:
    actions, _ = reparameterize(gaussian, jax.random.normal(key, gaussian.mean.shape))
    return actions


def reset_log_std(actor: Params, fresh_actor: Params) -> Params:
    """Take from `fresh_actor` the second half of the head's outputs, and their scale and offset."""
    head_name = f"Dense_{sum(name.startswith('Dense_') for name in actor) - 1}"
    output_count = actor[head_name]["bias"].size
    is_mean = jnp.arange(output_count) < output_count // 2
    head = jax.tree.map(partial(jnp.where, is_mean), actor[head_name], fresh_actor[head_name])
    return actor | {head_name: head, "log_std": fresh_actor["log_std"]}


def compute_q_values(args: Args, critic: Params, observations: jax.Array, actions: jax.Array) -> jax.Array:
    """Returns (Q networks, batch)."""
    networks = get_q_networks(critic).values()
    return jnp.array([Critic(args).apply({"params": network}, observations, actions) for network in networks])


def compute_q_values_for_samples(args: Args, critic: Params, observations: jax.Array, actions: jax.Array) -> jax.Array:
    """`actions` is (batch, samples, action size). Returns (Q networks, batch, samples), from one forward pass."""
    batch_size, sample_count, action_size = actions.shape
    values = compute_q_values(args, critic, observations.repeat(sample_count, 0), actions.reshape(-1, action_size))
    return values.reshape(-1, batch_size, sample_count)


# -------------------------------------------------------------------------------------------------------- Replay buffer
class ReplayBuffer(NamedTuple):
    """The columns are observations, actions in [-1, 1], rewards, next_observations, masks (0 if terminated), and
    returns (the return-to-go, which an online transition receives when its episode ends).
    """

    offline: Batch  # shared by all seeds
    online: Batch  # preallocated: index t is the transition of online step t
    episode_start: Any  # index of the current online episode's first transition


def gather_transitions(replay: ReplayBuffer, indices: jax.Array) -> Batch:
    """`indices` number the offline transitions first, and then the online ones."""
    offline_count = len(replay.offline["rewards"])

    def gather_column(offline: jax.Array, online: jax.Array) -> jax.Array:
        is_offline = jnp.expand_dims(indices < offline_count, range(1, offline.ndim))
        online_values = online.take(indices - offline_count, 0, mode="clip")
        return jnp.where(is_offline, offline.take(indices, 0, mode="clip"), online_values)

    return jax.tree.map(gather_column, replay.offline, replay.online)


def sample_offline(key: jax.Array, replay: ReplayBuffer, size: int) -> Batch:
    indices = jax.random.randint(key, (size,), 0, len(replay.offline["rewards"]))
    return {name: column.take(indices, 0, mode="clip") for name, column in replay.offline.items()}


def sample_online(key: jax.Array, replay: ReplayBuffer, size: int, online_count: Any) -> Batch:
    """Sample uniformly from the first `online_count` online transitions."""
    indices = jax.random.randint(key, (size,), 0, online_count)
    return {name: column.take(indices, 0, mode="clip") for name, column in replay.online.items()}


def sample_all(key: jax.Array, replay: ReplayBuffer, size: int, online_count: Any) -> Batch:
    """Sample uniformly from the offline transitions and the first `online_count` online ones together."""
    indices = jax.random.randint(key, (size,), 0, len(replay.offline["rewards"]) + online_count)
    return gather_transitions(replay, indices)


def sample_mixed(key: jax.Array, replay: ReplayBuffer, size: int, online_count: Any, offline_share: float) -> Batch:
    """Sample `offline_share` of the batch offline, and the rest from the first `online_count` online transitions."""
    offline_count = len(replay.offline["rewards"])
    offline_indices = jax.random.randint(key, (size,), 0, offline_count)  # One key suffices: an element uses one draw.
    online_indices = jax.random.randint(key, (size,), offline_count, offline_count + online_count)
    is_online = (jnp.arange(size) >= round(offline_share * size)) & (online_count > 0)
    return gather_transitions(replay, jnp.where(is_online, online_indices, offline_indices))


def compute_tail_returns(args: Args, last_rewards: Any, has_constant_reward: Any) -> Any:
    """The return-to-go after a truncated episode's last step. As in the authors' code, it is 0 for dense rewards, and
    a sparse episode that never succeeds repeats its negative reward forever.
    """
    is_repeated = (has_constant_reward | args.repeat_last_reward) & (last_rewards < 0)
    return is_repeated * last_rewards / (1 - args.discount)


def compute_returns(args: Args, rewards: np.ndarray, masks: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """The return-to-go, G = r + discount * mask * G', of consecutive episodes."""
    last_indices = np.flatnonzero(np.append(episode_ends[:-1], True))
    first_indices = np.append(0, last_indices[:-1] + 1)
    has_constant_reward = np.minimum.reduceat(rewards, first_indices) == np.maximum.reduceat(rewards, first_indices)
    returns, discounts = rewards.astype(np.float64), args.discount * masks.astype(np.float64)
    tail_returns = compute_tail_returns(args, returns[last_indices], has_constant_reward)
    returns[last_indices] += discounts[last_indices] * tail_returns
    discounts[last_indices] = 0.0
    horizon = 1
    while discounts.any():  # A parallel scan: each pass doubles the number of rewards that a return includes.
        returns[:-horizon] += discounts[:-horizon] * returns[horizon:]
        discounts[:-horizon] *= discounts[horizon:]
        horizon *= 2
    return returns.astype(np.float32)


# --------------------------------------------------------------------------------------------------------------- Cal-QL
ADAM = optax.scale_by_adam()  # `apply_gradients` multiplies by the learning rates.


class Agent(NamedTuple):
    params: Params  # "actor"; "critic", which holds "q1" and "q2"; "log_alpha" and "log_multiplier"
    adam: dict[str, Any]  # the optimiser state of each entry of `params`
    target: Params  # Polyak averages of the Q networks


class State(NamedTuple):
    agent: Agent
    archive: Params  # CPR: earlier actors, stacked with the latest first
    revivals: jax.Array  # CPR: the number of revivals so far


def make_agent(params: Params) -> Agent:
    adam = {name: ADAM.init(network) for name, network in params.items()}
    return Agent(params, adam, target=get_q_networks(params["critic"]))


def replace_networks(agent: Agent, networks: Params) -> Agent:
    """Replace `networks` and reset their optimisers. A replaced critic is also copied to the target networks."""
    fresh = make_agent(agent.params | networks)
    adam = agent.adam | {name: fresh.adam[name] for name in networks}
    return Agent(fresh.params, adam, fresh.target if "critic" in networks else agent.target)


@jax.jit(static_argnames="args")
def init_state(args: Args, key: jax.Array, data: Batch) -> State:
    params_key, _ = jax.random.split(key)  # as in the backbone's script, so that the offline phases are equal
    agent = make_agent(init_params(args, params_key, data))
    archive = jax.tree.map(lambda x: jnp.zeros((args.archive_size, *x.shape)), agent.params["actor"])
    return State(agent, archive, revivals=jnp.zeros((), int))


def apply_gradients(args: Args, agent: Agent, grads: Params, actor_lr: Any) -> Agent:
    """One Adam step on each entry of `agent.params` that is in `grads`."""
    learning_rates = {"actor": actor_lr, "log_alpha": args.alpha_lr}
    learning_rates |= {"critic": args.critic_lr, "log_multiplier": args.critic_lr}
    params, adam = dict(agent.params), dict(agent.adam)
    for name in grads:
        direction, adam[name] = ADAM.update(grads[name], adam[name])
        params[name] = optax.tree.add_scale(params[name], -learning_rates[name], direction)
    return Agent(params, adam, agent.target)


def update_target_networks(args: Args, agent: Agent) -> Agent:
    target: Any = optax.incremental_update(get_q_networks(agent.params["critic"]), agent.target, args.target_rate)
    return agent._replace(target=target)


def add_sampled_actions(args: Args, actor: Params, batch: Batch, key: jax.Array) -> Batch:
    """Add the columns that the critics' loss needs, each with the axes (batch, samples, ...)."""
    normal_key, uniform_key = jax.random.split(key)
    shape = (args.sampled_actions, len(batch["actions"]), args.action_size)
    current_noise, next_noise, backup_noise = jax.random.normal(normal_key, (3, *shape))
    current_policy = apply_actor(args, actor, batch["observations"])
    next_policy = apply_actor(args, actor, batch["next_observations"])

    uniform_actions = jax.random.uniform(uniform_key, shape, minval=-1.0)
    uniform_log_densities = jnp.full(shape[:2], args.action_size * jnp.log(0.5))
    current_actions, current_log_densities = reparameterize(current_policy, current_noise)
    next_actions, next_log_densities = reparameterize(next_policy, next_noise)
    backup_actions, _ = reparameterize(next_policy, backup_noise)
    samples = {
        "penalty_actions": jnp.concatenate([uniform_actions, current_actions, next_actions]),
        "log_densities": jnp.concatenate([uniform_log_densities, current_log_densities, next_log_densities]),
        "backup_actions": backup_actions,
    }
    return batch | {name: values.swapaxes(0, 1) for name, values in samples.items()}


def compute_critic_loss(params: Params, args: Args, target: Params, batch: Batch) -> tuple[jax.Array, Metrics]:
    """TD learning with the calibrated conservative penalty, and the loss of the penalty's Lagrange multiplier."""
    # The backup takes the minimum over the target networks, then the maximum over the sampled actions.
    next_values = compute_q_values_for_samples(args, target, batch["next_observations"], batch["backup_actions"])
    backup = batch["rewards"] + args.discount * batch["masks"] * next_values.min(0).max(-1)
    actions = jnp.concatenate([batch["actions"][:, None], batch["penalty_actions"]], 1)
    values = compute_q_values_for_samples(args, params["critic"], batch["observations"], actions)
    data_values, uniform_values, policy_values = jnp.split(values, [1, 1 + args.sampled_actions], -1)
    td_loss = ((data_values[..., 0] - backup) ** 2).sum(0).mean()

    # Calibration: the penalty does not lower the values of the policy's actions below the return-to-go.
    calibrated_values = jnp.concatenate([uniform_values, jnp.maximum(policy_values, batch["returns"][:, None])], -1)
    # The conservative gap of each Q network: an importance-sampled log-sum-exp over actions, minus the data's value.
    gaps = (nn.logsumexp(calibrated_values - batch["log_densities"], -1) - data_values[..., 0]).mean(-1)
    metrics = {"critic/td_loss": td_loss, "critic/gap": gaps.mean(), "critic/q": data_values.mean()}
    if args.lagrange:
        multiplier = jnp.exp(params["log_multiplier"]).clip(0.0, 1e6)
        violations = args.penalty_weight * (gaps - args.target_gap)
        penalty = jax.lax.stop_gradient(multiplier) * violations.sum()
        multiplier_loss = -multiplier * jax.lax.stop_gradient(violations.mean())
        metrics |= {"multiplier/value": multiplier, "multiplier/loss": multiplier_loss}
    else:
        penalty = args.penalty_weight * gaps.sum()
        multiplier_loss = jnp.zeros(())
    return td_loss + penalty + multiplier_loss, metrics | {"critic/loss": td_loss + penalty}


def compute_critic_gradients(args: Args, agent: Agent, batch: Batch) -> tuple[Params, Metrics]:
    """On a CPU, the gradients are accumulated over micro-batches, whose activations fit in its cache."""
    params = {name: agent.params[name] for name in ("critic", "log_multiplier")}
    compute_batch_gradients = partial(jax.grad(compute_critic_loss, has_aux=True), params, args, agent.target)
    micro_batch_size = max(size for size in range(1, 33) if args.batch_size % size == 0)
    micro_batch_count = args.batch_size // micro_batch_size
    if jax.default_backend() != "cpu" or micro_batch_count == 1:
        return compute_batch_gradients(batch)

    def accumulate(total: Any, micro_batch: Batch) -> tuple[Any, None]:
        return optax.tree.add_scale(total, 1 / micro_batch_count, compute_batch_gradients(micro_batch)), None

    micro_batches = jax.tree.map(lambda x: x.reshape(micro_batch_count, micro_batch_size, *x.shape[1:]), batch)
    zeros = optax.tree.zeros_like(jax.eval_shape(compute_batch_gradients, batch))
    total, _ = jax.lax.scan(accumulate, zeros, micro_batches)
    return total


def compute_actor_loss(params: Params, args: Args, critic: Params, batch: Batch, noise: Any) -> tuple[Any, Metrics]:
    """SAC's losses for the actor and for the entropy temperature."""
    actions, log_densities = reparameterize(apply_actor(args, params["actor"], batch["observations"]), noise)
    alpha = jax.lax.stop_gradient(jnp.exp(params["log_alpha"]))
    loss = (alpha * log_densities - compute_q_values(args, critic, batch["observations"], actions).min(0)).mean()
    target_entropy = -args.action_size
    alpha_loss = -params["log_alpha"] * jax.lax.stop_gradient(log_densities.mean() + target_entropy)
    return loss + alpha_loss, {"actor/loss": loss, "alpha/value": alpha, "alpha/loss": alpha_loss}


def compute_gradients(args: Args, agent: Agent, batch: Batch, key: jax.Array) -> tuple[Params, Metrics]:
    """All gradients are taken at the same parameters."""
    critic_key, actor_key = jax.random.split(key)
    actor, critic = agent.params["actor"], agent.params["critic"]
    grads, losses = compute_critic_gradients(args, agent, add_sampled_actions(args, actor, batch, critic_key))

    params = {"actor": actor, "log_alpha": agent.params["log_alpha"]}
    noise = jax.random.normal(actor_key, batch["actions"].shape)
    actor_grads, actor_losses = jax.grad(compute_actor_loss, has_aux=True)(params, args, critic, batch, noise)
    return grads | actor_grads, losses | actor_losses


def update_offline(args: Args, state: State, replay: ReplayBuffer, key: jax.Array, step: Any) -> tuple[State, Metrics]:
    batch_key, noise_key = jax.random.split(key)
    batch = sample_offline(batch_key, replay, args.batch_size)
    grads, losses = compute_gradients(args, state.agent, batch, noise_key)
    agent = apply_gradients(args, state.agent, grads, args.actor_lr)
    return state._replace(agent=update_target_networks(args, agent)), losses


def start_online_phase(args: Args, state: State, replay: ReplayBuffer, key: jax.Array) -> State:
    """The actor's optimiser is reset, as in every other script."""
    networks = {"actor": state.agent.params["actor"]}
    fresh_actor = init_params(args, key, replay.offline)["actor"]
    if args.reset_std:
        networks["actor"] = reset_log_std(networks["actor"], fresh_actor)
    return state._replace(agent=replace_networks(state.agent, networks))


# ------------------------------------------------------------------------------------------------------------------ CPR
def compute_online_actor_loss(actor: Params, args: Args, agent: Agent, batch: Batch) -> jax.Array:
    """TD3+BC's loss: behaviour cloning, minus the first Q network's normalised value. The std is not trained."""
    actions = apply_actor(args, actor, batch["observations"]).mean_action
    values = compute_q_values(args, agent.params["critic"], batch["observations"], actions)[0]
    scale = jax.lax.stop_gradient(jnp.abs(values).mean())
    return ((actions - batch["actions"]) ** 2).mean() - args.value_weight * values.mean() / scale


def update_actor(args: Args, state: State, batch: Batch) -> tuple[Agent, jax.Array]:
    loss, grads = jax.value_and_grad(compute_online_actor_loss)(state.agent.params["actor"], args, state.agent, batch)
    return apply_gradients(args, state.agent, {"actor": grads}, args.online_actor_lr), loss


def update_actor_if_due(args: Args, state: State, batch: Batch, step: Any) -> tuple[Agent, jax.Array]:
    """After the warm-up, the actor is updated every --actor-every steps. Its loss is returned at every step."""

    def skip_update() -> tuple[Agent, jax.Array]:
        return state.agent, compute_online_actor_loss(state.agent.params["actor"], args, state.agent, batch)

    is_due = (step >= args.warmup_steps) & ((step + 1) % args.actor_every == 0)
    return jax.lax.cond(is_due, lambda: update_actor(args, state, batch), skip_update)


def update_online(args: Args, state: State, replay: ReplayBuffer, key: jax.Array, step: Any) -> tuple[State, Metrics]:
    """The critics are updated at every step, on online transitions alone."""
    batch_key, noise_key = jax.random.split(key)
    online_count = replay.episode_start  # Only finished episodes have a return-to-go.
    batch = sample_mixed(batch_key, replay, args.batch_size, online_count, offline_share=0.0)
    batch = add_sampled_actions(args, state.agent.params["actor"], batch, noise_key)
    grads, losses = compute_critic_gradients(args, state.agent, batch)
    agent, losses["actor/loss"] = update_actor_if_due(args, state, batch, step)
    agent = update_target_networks(args, apply_gradients(args, agent, grads, actor_lr=None))
    losses["is_discarded"] = online_count == 0  # There is no valid batch until an episode has ended.
    return state._replace(agent=optax.tree.where(losses["is_discarded"], state.agent, agent)), losses


def archive_actor(args: Args, state: State, replay: ReplayBuffer, key: jax.Array) -> State:
    """Add the actor to the archive, which drops its oldest entry, and reinitialise it."""
    actor = state.agent.params["actor"]
    archive = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), actor, state.archive)
    fresh_actor = init_params(args, key, replay.offline)["actor"]
    return State(replace_networks(state.agent, {"actor": fresh_actor}), archive, state.revivals + 1)


def update_reinitialized_actor(args: Args, state: State, replay: ReplayBuffer, key: jax.Array, step: Any) -> tuple:
    """Fit the actor to the online transitions. The critics are not updated."""
    batch = sample_online(key, replay, args.batch_size, online_count=state.revivals * args.reset_every)
    agent, loss = update_actor(args, state, batch)
    return state._replace(agent=agent), {"actor/loss": loss}


def count_archived_actors(args: Args, state: State) -> jax.Array:
    """As in the authors' code, the archive is used only once it holds two actors."""
    return jnp.where(state.revivals >= 2, jnp.minimum(state.revivals, args.archive_size), 0)


def select_actions(args: Args, state: State, observations: jax.Array, key: jax.Array, explore: bool) -> jax.Array:
    """Sample among the current and the archived actors' actions by softmax(Q / eta), in evaluation too."""
    action_key, choice_key = jax.random.split(key)
    gaussian = apply_actor(args, state.agent.params["actor"], observations)
    current_actions = sample_actions(gaussian, action_key) if explore else gaussian.mean_action
    archived_actions = jax.vmap(lambda actor: apply_actor(args, actor, observations).mean_action)(state.archive)
    actions = jnp.concatenate([current_actions[None], archived_actions])  # (actors, batch, action size)
    compute_values = partial(compute_q_values, args, state.agent.params["critic"], observations)
    values = jax.vmap(compute_values)(actions).min(1)  # (actors, batch)

    is_used = jnp.arange(len(actions))[:, None] <= count_archived_actors(args, state)
    choices = jax.random.categorical(choice_key, jnp.where(is_used, values / args.temperature, -jnp.inf), axis=0)
    return actions[choices, jnp.arange(len(observations))]


# --------------------------------------------------------------------------------------------------- Plasticity metrics
def compute_srank(activations: np.ndarray, batch_count: int = 10) -> float:
    """Eq. 5: how many singular values hold 99% of their sum, averaged over batches of a (rows, units) matrix."""
    batches = np.array_split(activations[:, activations.any(0)].astype(np.float64), batch_count)
    features = np.stack([np.pad(batch, [(0, len(batches[0]) - len(batch)), (0, 0)]) for batch in batches])
    # The smaller Gram matrix gives the same singular values as an SVD, in a third of the time.
    gram = features @ features.mT if features.shape[1] < features.shape[2] else features.mT @ features
    partial_sums = np.sqrt(np.linalg.eigvalsh(gram).clip(0))[:, ::-1].cumsum(1)
    ranks = (partial_sums < 0.99 * partial_sums[:, -1:]).sum(1) + 1
    return np.where(partial_sums.any(1), ranks, 0).mean()  # 0 if no unit is active


@jax.jit(static_argnames="args")
def compute_activations(args: Args, params: Params, batch: Batch) -> tuple[dict[str, list[jax.Array]], Metrics]:
    """The hidden activations of the actor and the Q networks, (batch, units) each, and metrics of their outputs."""
    observations, actions = batch["observations"], batch["actions"]
    gaussian, actor_layers = Actor(args).apply({"params": params["actor"]}, observations, mutable="intermediates")
    apply_critic = partial(Critic(args).apply, mutable="intermediates")
    outputs = [apply_critic({"params": q}, observations, actions) for q in get_q_networks(params["critic"]).values()]
    q_values, critic_layers = zip(*outputs)
    metrics = {"actor/std": jnp.exp(gaussian.log_std).mean(), "critic/q": jnp.array(q_values).mean()}
    return {"actor": jax.tree.leaves(actor_layers), "critic": jax.tree.leaves(critic_layers)}, metrics


def compute_diagnostics(args: Args, params: Params, batch: Batch) -> Metrics:
    activations, metrics = jax.device_get(compute_activations(args, params, batch))
    weights = {"actor": params["actor"], "critic": get_q_networks(params["critic"])}
    with ThreadPoolExecutor() as pool:
        sranks = {name: pool.map(compute_srank, layers) for name, layers in activations.items()}
    for name, layers in activations.items():
        metrics[f"{name}/fau"] = np.mean([(layer > 0).mean() for layer in layers])  # Eq. 1: fraction of active units
        unit_means = [np.abs(layer).mean(0) for layer in layers]  # for ReDo's dormant ratio, arXiv 2302.12902
        metrics[f"{name}/dormant"] = np.concatenate([means <= 0.1 * means.mean() for means in unit_means]).mean()
        metrics[f"{name}/srank"] = np.mean(list(sranks[name]))
        squared_norms = [np.square(leaf).sum() for leaf in jax.tree.leaves(weights[name])]
        metrics[f"{name}/weight_norm"] = np.sqrt(sum(squared_norms))  # Eq. 4
    return {name: float(value) for name, value in metrics.items()}


# ------------------------------------------------------------------------------------------------------- Compiled loops
# The functions above take one seed. In the loops, every array but `replay.offline` has a leading axis of seeds.
# `map_devices` splits that axis over the devices, and `map_seeds` maps a function over one device's seeds.
GPU_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}  # No single kernel of an update saturates a GPU.


@jax.jit(static_argnames=("args", "function"))
def run_once(args: Args, function: Callable, state: State, replay: ReplayBuffer, keys: jax.Array) -> State:
    """Call `function(args, state, replay, key)` for each seed."""
    # Under vmap, the QR factorisations that initialise networks deadlock XLA's CPU threads.
    return map_devices(partial(map_seeds, partial(function, args), use_vmap=False), state, replay, keys)


@jax.jit(static_argnames=("args", "explore"))
def select_seeded_actions(args: Args, state: State, observations: Any, seed: Any, step: Any, explore: bool) -> Any:
    key = jax.random.fold_in(make_rng_key(seed, "explore" if explore else "evaluate"), step)
    return select_actions(args, state, observations, key, explore)


def store_returns(args: Args, replay: ReplayBuffer, episode_stop: jax.Array) -> ReplayBuffer:
    """Write the return-to-go of each seed's transitions from `replay.episode_start` to `episode_stop`, last first.

    That range is empty unless the seed's episode has just ended.
    """
    rewards, masks = replay.online["rewards"], replay.online["masks"]
    seeds, lengths = jnp.arange(len(episode_stop)), episode_stop - replay.episode_start
    last_rewards = rewards[seeds, episode_stop - 1]

    def update_is_constant(offset: Any, is_constant: jax.Array) -> jax.Array:
        return is_constant & ((offset >= lengths) | (rewards[seeds, episode_stop - 1 - offset] == last_rewards))

    def store_return(offset: Any, carry: tuple) -> tuple:
        column, next_returns = carry
        indices = jnp.where(offset < lengths, episode_stop - 1 - offset, column.shape[1])  # else out of bounds
        returns = rewards[seeds, indices] + args.discount * masks[seeds, indices] * next_returns
        return column.at[seeds, indices].set(returns, mode="drop"), returns

    has_constant_reward = jax.lax.fori_loop(0, lengths.max(), update_is_constant, jnp.ones(len(seeds), bool))
    tail_returns = compute_tail_returns(args, last_rewards, has_constant_reward)
    column, _ = jax.lax.fori_loop(0, lengths.max(), store_return, (replay.online["returns"], tail_returns))
    return ReplayBuffer(replay.offline, replay.online | {"returns": column}, episode_stop)


def run_step(args: Args, update: Any, keys: Any, state: State, replay: ReplayBuffer, env_states: Any, step: Any) -> Any:
    """One step for a device's seeds. `env_states` is None unless online. `update` is None during --collect-steps."""
    update_count = args.updates_per_step if env_states else 1

    def select_exploration_action(state: State, replay: ReplayBuffer, env_state: Batch) -> jax.Array:
        observations = env_state["observation"][None]
        return select_seeded_actions(args, state, observations, env_state["seed"], step, explore=True)[0]

    def update_seed(state: State, replay: ReplayBuffer, key: jax.Array) -> tuple[State, Metrics]:
        step_key = jax.random.fold_in(key, step)
        update_keys = jax.random.split(step_key, update_count) if update_count > 1 else step_key[None]
        state, history = jax.lax.scan(lambda state, key: update(args, state, replay, key, step), state, update_keys)
        return state, {name: values[-1] for name, values in history.items()}

    if env_states:  # Select an action, step the environment, store the transition, update.
        actions = map_seeds(select_exploration_action, state, replay, env_states)
        env_states, transitions, is_done = step_envs(env_states, actions)
        columns = {name: replay.online[name].at[:, step].set(values) for name, values in transitions.items()}
        new_episode_start = jnp.where(is_done, step + 1, replay.episode_start)
        replay = store_returns(args, replay._replace(online=replay.online | columns), episode_stop=new_episode_start)
    state, losses = map_seeds(update_seed, state, replay, keys) if update else (state, {})
    return state, replay, env_states, losses


def run_steps(args: Args, update: Callable, state: State, replay: ReplayBuffer, run: Run, steps: range) -> tuple:
    """Call `run_step` for each of `steps`, in one compiled loop. Returns the state, the buffer and the last losses."""
    env_states = run.get_env_states() if run.phase == "online" else None
    is_collecting = env_states and steps.start < args.collect_steps
    carry, inputs = (state, replay._replace(offline={})), (run.keys, env_states, steps.start, steps.stop)
    state, new_replay, losses = run_loop(args, None if is_collecting else update, carry, replay.offline, inputs)
    return jax.block_until_ready(state), new_replay._replace(offline=replay.offline), losses


# ------------------------------------------------------------------------------------------------------------- Training
def fine_tune(args: Args, state: State, replay: ReplayBuffer, run: Run) -> tuple[State, ReplayBuffer]:
    """Take the online steps of the current segment."""
    while steps := run.get_next_steps(state, replay):
        state, replay, losses = run_steps(args, update_online, state, replay, run, steps)
        run.record_losses(losses)
    return state, replay


def train(args: Args, state: State, replay: ReplayBuffer, run: Run) -> None:
    """Train offline, then alternate between online segments and revivals.

    `run.begin_phase` is true only on first entering a phase, so a resumed run does not repeat its initialisation.
    A phase may have segments: `start` is a segment's first step, and only the final one ends in a full evaluation.
    `run.get_next_steps` saves, logs and evaluates if that is due, and returns the next range of steps (about 1 s).
    """
    # Offline pre-training
    run.begin_phase("offline", args.offline_steps)
    while steps := run.get_next_steps(state, replay):
        state, replay, losses = run_steps(args, update_offline, state, replay, run, steps)
        run.record_losses(losses)

    # The first online segment, with the offline actor
    stop = min(args.reset_every, args.online_steps)
    if run.begin_phase("online", stop, is_final=stop == args.online_steps):
        state = run_once(args, start_online_phase, state, replay, run.init_keys)
    state, replay = fine_tune(args, state, replay, run)

    revival_start = 0  # The revivals' updates are numbered consecutively, so that each has its own PRNG key.
    for start in range(args.reset_every, args.online_steps, args.reset_every):
        # A revival: archive the actor, and fit a reinitialised one to the online transitions so far.
        revival_stop = revival_start + args.revival_passes * math.ceil(start / args.batch_size)
        if run.begin_phase("revival", revival_stop, start=revival_start, is_logged=False):
            state = run_once(args, archive_actor, state, replay, run.init_keys)
        while steps := run.get_next_steps(state, replay):
            state, replay, losses = run_steps(args, update_reinitialized_actor, state, replay, run, steps)
            run.record_losses(losses)
        revival_start = revival_stop

        # The next online segment
        stop = min(start + args.reset_every, args.online_steps)
        run.begin_phase("online", stop, start=start, is_final=stop == args.online_steps)
        state, replay = fine_tune(args, state, replay, run)


# -------------------------------------------------------------------------------------------------- Bookkeeping: errors
class RunError(Exception):
    """An error that the user can correct, printed without a traceback."""


class DivergenceError(RunError):
    def __init__(self, name: str, seed: int) -> None:
        super().__init__(f"{name} became NaN or infinite")
        self.seed = seed


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def require_finite(values: dict[str, Any], seed: int) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise DivergenceError(name, seed)


@contextlib.contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(error if isinstance(error, RunError) else f"{prefix}: {str(error) or repr(error)}") from error


# --------------------------------------------------------------------------------------------- Seeds, devices and loops
def make_rng_key(seed: Any, name: str) -> jax.Array:
    """The PRNG key of `seed` for one purpose. It depends on no other key and on no step budget."""
    return jax.random.fold_in(jax.random.key(jnp.uint32(seed)), np.uint32(zlib.crc32(name.encode())))


def make_mesh(seed_count: int) -> jax.sharding.Mesh:
    seeds_per_device = math.ceil(seed_count / jax.local_device_count())
    return jax.sharding.Mesh(jax.local_devices()[: math.ceil(seed_count / seeds_per_device)], "seeds")


def stack_seeds(trees: list[Any], padding: Any = None) -> Any:
    """Stack one tree per seed, and shard the result. `padding`, or else the last tree, fills the last device."""
    sharding = jax.NamedSharding(make_mesh(len(trees)), jax.P("seeds"))
    trees = trees + [padding or trees[-1]] * (-len(trees) % sharding.num_devices)
    return jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves), sharding, may_alias=False), *trees)


def select_seed(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def map_devices(function: Callable, state: State, replay: ReplayBuffer, inputs: Any) -> Any:
    mesh = make_mesh(len(replay.episode_start))
    split: Any = jax.P("seeds")
    shared: Any = jax.P()
    specs = split, ReplayBuffer(offline=shared, online=split, episode_start=split), split
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(state, replay, inputs)


def map_seeds(function: Callable, state: State, replay: ReplayBuffer, inputs: Any, use_vmap: bool = True) -> Any:
    def run_seed(arguments: tuple) -> Any:
        state, seed_replay, inputs = arguments
        return function(state, seed_replay._replace(offline=replay.offline), inputs)

    arguments = state, replay._replace(offline={}), inputs
    if len(replay.episode_start) == 1:  # On a CPU, one seed is a sixth faster without vmap.
        return jax.tree.map(lambda x: x[None], run_seed(jax.tree.map(lambda x: x[0], arguments)))
    return jax.vmap(run_seed)(arguments) if use_vmap else jax.lax.map(run_seed, arguments)


@jax.jit(static_argnames=("args", "update"), donate_argnames="carry", compiler_options=GPU_OPTIONS)
def run_loop(args: Args, update: Callable | None, carry: tuple, offline: Batch, inputs: tuple) -> tuple:
    """The compiled part of `run_steps`. `carry` is modified in place, so it excludes the offline data."""
    keys, env_states, start, stop = inputs
    # A GPU waits for the host at each iteration of a loop with a dynamic bound. Blocks of steps amortise that.
    block_size = 50 if env_states is None and jax.default_backend() != "cpu" else 1

    def run_device(state: State, replay: ReplayBuffer, seed_inputs: tuple) -> tuple:
        keys, env_states = seed_inputs
        # A single seed's state is carried without its leading axis, since XLA would otherwise copy it at every step.
        drop_axis = partial(jax.tree.map, lambda x: x[0] if len(keys) == 1 else x)
        restore_axis = partial(jax.tree.map, lambda x: x[None] if len(keys) == 1 else x)

        @jax.jit  # traced once for both of its uses
        def step_function(state: State, *inputs: Any) -> tuple:
            state, *outputs = run_step(args, update, keys, restore_axis(state), *inputs)
            return drop_axis(state), *outputs

        def run_iteration(carry: tuple, step: Any) -> tuple:
            state, replay, env_states, losses = carry
            new_state, replay, env_states, new_losses = step_function(state, replay, env_states, step)
            # Keep the first non-finite value of each loss, so that the host detects it after the loop.
            new_losses = jax.tree.map(lambda old, new: jnp.where(jnp.isfinite(old), new, old), losses, new_losses)
            if block_size > 1:  # The last block may run past `stop`.
                new_state, new_losses = optax.tree.where(step < stop, (new_state, new_losses), (state, losses))
            return (new_state, replay, env_states, new_losses), None

        def run_block(index: Any, carry: tuple) -> tuple:
            return jax.lax.scan(run_iteration, carry, start + index * block_size + jnp.arange(block_size))[0]

        state = drop_axis(state)
        *_, losses = jax.eval_shape(step_function, state, replay, env_states, jnp.int32(0))
        carry = state, replay, env_states, optax.tree.zeros_like(losses)
        state, replay, _, losses = jax.lax.fori_loop(0, (stop - start - 1) // block_size + 1, run_block, carry)
        return restore_axis(state), replay._replace(offline={}), losses

    state, replay = carry
    return map_devices(run_device, state, replay._replace(offline=offline), (keys, env_states))


# ---------------------------------------------------------------------------------------------------------------- Tasks
MODULE_ID = "(?!minari:).+:"  # matches `module:Id`


class Task(NamedTuple):
    """An environment and its offline data, both in the environment's own units."""

    make_env: Callable[[], gymnasium.Env]  # returns a new environment on each call
    data: Batch  # observations, actions, rewards, next_observations, terminals, and episode_ends unless shuffled
    score: Callable[[float, dict], float] = lambda episode_return, last_info: episode_return
    name: str = "custom"  # the default of --env
    make_eval_env: Callable[[], gymnasium.Env] | None = None  # if evaluation has a separate environment
    abreast: int = 10  # the number of evaluation environments
    origin: dict[str, Any] = {}  # metadata for config.json


def make_task(args: Args, with_data: bool = True) -> Task:
    """The task that the flags name. Random data for a Gymnasium id is collected later, after `check_env`."""
    name, kwargs = args.env or "", json.loads(args.env_kwargs or "{}")
    if ":" in f"{name}{args.dataset}":  # `module:Id` or a Minari dataset may name a module in the working directory.
        sys.path.append(os.getcwd())
    is_gymnasium_id = name in gymnasium.registry or re.match(MODULE_ID, name)
    if args.dataset == "random" and is_gymnasium_id and get_task_family(args) == "other":
        kwargs = {"max_episode_steps": args.max_episode_steps} | kwargs
        return Task(partial(gymnasium.make, name, **kwargs), data={}, name=name)
    with wrap_errors("Benchmark names and dataset files need d4rl_lite: run `pip install .` in a clone of refit-rl"):
        import d4rl_lite
    sources = [inspect.getsource(x) for x in (FlatEnv, seed_global_generators, generate_transitions, collect_random)]
    options = {"env_kwargs": kwargs, "max_episode_steps": args.max_episode_steps, "with_data": with_data}
    options["recipe"] = repr([args.dataset_size, args.normalize_observations, sources])  # the random data's cache key
    with wrap_errors("Cannot load the task"):
        return Task(**d4rl_lite.load_task(args.env, args.dataset, collect=partial(collect_random, args), **options))


@contextlib.contextmanager
def seed_global_generators(seed: int = 0) -> Iterator[None]:
    """Temporarily seed NumPy's and Python's global generators, which OGBench's mazes and other environments use."""
    with contextlib.ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        np.random.seed(seed)
        random.seed(seed)
        yield


def validate_env(env: gymnasium.Env) -> None:
    space = env.observation_space
    ranks = {np.ndim(part) for part in jax.tree.leaves(space.sample())}
    is_flat = max(ranks) < 3 if isinstance(space, Dict) else isinstance(space, Box) and ranks == {1}
    require(is_flat, f"Observations must be a flat Box or a Dict, not images. Try FlattenObservation on {space}.")
    space = env.action_space
    is_continuous = isinstance(space, Box) and len(space.shape) == 1 and space.dtype.kind == "f"
    bounds = zip(space.low.tolist(), space.high.tolist()) if is_continuous else ()
    is_bounded = is_continuous and all(-1e8 <= low < high <= 1e8 for low, high in bounds)
    require(is_bounded, f"Set the action space to a flat float Box of the actions' range, within 1e8, not {space}.")
    while isinstance(env, gymnasium.Wrapper):
        remedy = f"Replace {type(env).__name__} by --normalize-observations or --reward-scale"
        require(not getattr(env, "update_running_mean", False), f"{remedy}: its running statistics drift.")
        env = env.env


class FlatEnv(gymnasium.Wrapper):
    """A new environment with flat observations and scalar rewards. It records its episode's `rewards` and `info`."""

    def __init__(self, args: Args, make_env: Callable[[], gymnasium.Env]) -> None:
        with wrap_errors(f"Cannot make the environment {args.env}"):
            env = make_env()
            validate_env(env)
        self.original_space = env.observation_space
        self.prefetch_step = getattr(env, "prefetch_step", lambda action: None)  # starts a step in a worker process
        if isinstance(self.original_space, Dict):
            env = gymnasium.wrappers.FlattenObservation(env)
        if args.max_episode_steps:
            env.set_wrapper_attr("_max_episode_steps", args.max_episode_steps, force=False)  # an inner TimeLimit's
            env = gymnasium.wrappers.TimeLimit(env, args.max_episode_steps)
        super().__init__(env)
        self.limit = env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None
        self.column_shapes = {"observations": env.observation_space.shape, "actions": env.action_space.shape}
        self.column_shapes |= {"rewards": (), "next_observations": env.observation_space.shape}
        self.column_shapes |= {"terminals": (), "episode_ends": ()}

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        self.rewards: list[float] = []
        self.action_space.seed(seed)
        with seed_global_generators(seed):
            observation, info = self.env.reset(seed=seed, options=options)
        return np.array(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.rewards.append(float(np.asarray(reward).item()))
        return np.array(observation), self.rewards[-1], bool(terminated), bool(truncated), self.info


def generate_transitions(env: FlatEnv, count: int) -> Iterator[tuple]:
    """Values for `env.column_shapes`, from uniform actions as in D4RL's random datasets. --seed has no effect."""
    box, rng = env.action_space, np.random.default_rng(0)
    observation, _ = env.reset(seed=0)
    for index in range(count):
        action = rng.uniform(box.low, box.high).astype(box.dtype)
        next_observation, reward, terminated, truncated, _ = env.step(action.copy())
        yield observation, action, reward, next_observation, terminated, terminated or truncated
        observation = env.reset(seed=index + 1)[0] if terminated or truncated else next_observation


def require_memory(purpose: str, transition_count: int, env: FlatEnv) -> None:
    """The transitions are held on the host, and then on the devices."""
    required_bytes = 4 * transition_count * sum(map(math.prod, env.column_shapes.values()))
    gpu_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf) * jax.device_count()
    limit = min(psutil.virtual_memory().total, gpu_bytes)
    message = f"{purpose} needs {required_bytes / 1e9:,.1f} GB, but the memory holds {limit / 1e9:,.1f} GB."
    require(required_bytes <= limit, message)


def collect_random(args: Args, make_env: Callable[[], gymnasium.Env]) -> Batch:
    count, float_type = args.dataset_size, np.float64 if args.normalize_observations else np.float32
    with FlatEnv(args, make_env) as env, seed_global_generators():
        require_memory(f"--dataset-size {count}", 2 * count, env)
        dtype = [(name, float_type, shape) for name, shape in env.column_shapes.items()]
        transitions = np.fromiter(tqdm(generate_transitions(env, count), "collect", count), dtype)
    transitions["episode_ends"][-1] = True
    return {name: transitions[name] for name in env.column_shapes}


@seed_global_generators()
def run_test_episode(env: FlatEnv, max_steps: int, score: Callable | None, second_env: Any = None) -> list[float]:
    """One seeded episode's observations, rewards and score. `second_env` is reset and stepped after each step."""
    values, shape = [], env.observation_space.shape
    for observation, _, reward, next_observation, _, is_done in generate_transitions(env, max_steps):
        require(observation.shape == next_observation.shape == shape, f"An observation does not have shape {shape}.")
        values += [*observation, *next_observation, reward]
        if is_done:
            with wrap_errors("The task's `score` failed on a test episode"):
                return [*values, float(score(sum(env.rewards), env.info))] if score else values
        if second_env:
            with seed_global_generators():  # Instances may share the global generators.
                next(generate_transitions(second_env, 1))
    return values


def check_env(args: Args, make_env: Callable[[], gymnasium.Env], score: Callable | None) -> list[float]:
    """Reject an unusable environment. Returns a test episode, or [] if the environment ignores its seed."""
    api = "`reset` must return (observation, info), and `step` (observation, one reward, terminated, truncated, info)"
    prefix = f"{args.env} failed its check. {api}. With no simulator, give --online-steps 0 --final-episodes 0. Cause"
    with FlatEnv(args, make_env) as env, FlatEnv(args, make_env) as second_env, wrap_errors(prefix):
        episode, repeated_episode = (run_test_episode(env, env.limit or 10_000, score) for _ in range(2))
        require(np.isfinite(episode).all(), f"{args.env} returned NaN or infinity in a test episode.")
        is_affected = run_test_episode(env, 10, None) != run_test_episode(env, 10, None, second_env)
        is_shared = env.unwrapped is second_env.unwrapped or (episode == repeated_episode and is_affected)
        require(not is_shared, f"Instances of {args.env} share a simulator. Each must be a new environment.")
        timeouts = (is_done and not terminated for *_, terminated, is_done in generate_transitions(env, 10_000))
        require(env.limit or any(timeouts), "No episode is truncated in 10,000 random steps. Give --max-episode-steps.")
    return episode if episode == repeated_episode else []


def flatten_observations(space: Any, observations: Any) -> np.ndarray:
    """`gymnasium.spaces.flatten`, for a batch."""
    if isinstance(space, Dict):
        return np.concatenate([flatten_observations(part, observations[key]) for key, part in space.items()], 1)
    if isinstance(space, Box):
        return np.reshape(observations, (len(observations), math.prod(space.shape)))
    require(all(value in space for value in observations), f"The data's observations do not fit {space}.")
    return np.array([gymnasium.spaces.flatten(space, value) for value in observations])


def validate_data(args: Args, data: Batch, env: FlatEnv, is_random: bool) -> Batch:
    """Require that `data` fits `env`, and return its columns as flat arrays of floats."""
    columns, box = {}, env.action_space
    for name in env.column_shapes:
        if name == "episode_ends" and name not in data:
            continue
        with wrap_errors(f"The data needs '{name}', as numbers that fit the environment's spaces"):
            is_dict = "observations" in name and isinstance(env.original_space, Dict) and not is_random
            values = flatten_observations(env.original_space, data[name]) if is_dict else np.asarray(data[name])
            keeps_float64 = "observations" in name and args.normalize_observations and values.dtype == np.float64
            columns[name] = column = np.ascontiguousarray(values, np.float64 if keeps_float64 else np.float32)
        shape = (max(len(columns["observations"]), 1), *env.column_shapes[name])
        require(column.shape == shape, f"'{name}' has shape {column.shape}, but the expected shape is {shape}.")
        is_finite = np.isfinite(column).reshape(len(column), -1).all(1)
        require(is_finite.all(), f"'{name}' has NaN or infinity in row {is_finite.argmin()}.")
    distances = abs(columns["actions"] - (box.high + box.low) / 2) / (box.high - box.low)
    is_within_bounds = (distances <= 0.5 + 0.01).all(1)  # The tolerance is 1% of the range.
    index = is_within_bounds.argmin()
    message = f"'actions' has {columns['actions'][index]} in row {index}, outside {box}"
    require(is_within_bounds.all(), f"{message}. If the environment clips its actions, clip the data's likewise.")
    if np.array_equal(columns["observations"], columns["next_observations"]):
        message = "'next_observations' equals 'observations'. Copy arrays as you record them"
        with wrap_errors(message):  # That is valid only if a step does not change the environment's observation.
            observation, _, _, next_observation, *_ = next(generate_transitions(env, 1))
        require(np.array_equal(observation, next_observation), f"{message}.")
    return columns


# ------------------------------------------------------------------------------------------------------------- Rollouts
MIN_WORKER_STEPS = 5_000  # Fewer steps take less time than starting worker processes.


class LearnerEnv(FlatEnv):
    """An environment in the learner's units: standardised observations, actions in [-1, 1], and scaled rewards."""

    def __init__(self, args: Args, make_env: Callable[[], gymnasium.Env], mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__(args, make_env)
        self.args, self.mean, self.std, self.box = args, mean, std, self.action_space
        self.center, self.radius = (self.box.high + self.box.low) / 2, (self.box.high - self.box.low) / 2

    def normalize_observations(self, observations: np.ndarray) -> np.ndarray:
        return ((observations - self.mean) / self.std).astype(np.float32, copy=False)

    def normalize_rewards(self, rewards: Any) -> Any:
        return np.float32(rewards) * np.float32(self.args.reward_scale) + np.float32(self.args.reward_shift)

    def denormalize_actions(self, actions: np.ndarray) -> np.ndarray:
        require_finite({"An action": actions}, self.training_seed)
        return (self.center + self.radius * actions).astype(self.box.dtype).clip(self.box.low, self.box.high)

    def start_episode(self, seed: int, episode_id: int, is_evaluation: bool = False) -> None:
        reset_seed = np.random.SeedSequence([seed, int(is_evaluation), episode_id]).generate_state(1).item()
        self.training_seed = seed
        self.observation = self.normalize_observations(self.reset(seed=reset_seed)[0])

    def apply_action(self, raw_action: np.ndarray) -> tuple[np.float32, bool, bool]:
        """Updates `observation`. Returns the reward, whether the episode terminated, and whether it ended."""
        raw_observation, raw_reward, terminated, truncated, _ = self.step(raw_action)
        self.observation, reward = self.normalize_observations(raw_observation), self.normalize_rewards(raw_reward)
        require_finite({"A reward": reward, "An observation": self.observation}, self.training_seed)
        return reward, terminated, terminated or truncated


class TrainingEnv(LearnerEnv):
    """One seed's exploration. Compiled code finds it by its `handle`, so a new instance recompiles nothing."""

    instances = weakref.WeakValueDictionary[int, Any]()
    handles = itertools.count()
    lock = threading.Lock()  # XLA's threads call back concurrently, and environments may share global state.
    error: BaseException | None = None
    episode_start = 0  # at the checkpoint

    def restore_episode(self, directory: SeedDirectory) -> None:
        """Start the checkpoint's current episode again, and repeat its actions."""
        self.handle = next(self.handles)
        self.instances[self.handle] = self
        self.directory, saved = directory, directory.checkpoint
        self.step_count = directory.progress["online_rows"]
        self.episode_start = int(saved.get("episode_start", 0))
        self.start_episode(directory.seed, self.episode_start)
        for index in range(self.episode_start, self.step_count):
            reward, _, is_done = self.apply_action(self.denormalize_actions(saved["online/actions"][index]))
            expected = np.append(saved["online/next_observations"][index], saved["online/rewards"][index])
            if is_done or not np.allclose(np.append(self.observation, reward), expected, atol=1e-5):
                directory.log_warning("The environment has changed or is not deterministic: an episode is truncated.")
                self.episode_start = self.step_count
                return self.start_episode(directory.seed, self.episode_start)

    @contextlib.contextmanager
    def store_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # XLA would replace it with its own. `Run.record_losses` raises it.
            self.error = error

    def step_and_pack(self, raw_action: np.ndarray) -> np.ndarray:
        """Returns the reward, the mask, whether the episode ended, and the observations before and after any reset."""
        reward, terminated, is_done = self.apply_action(raw_action)
        next_observation = self.observation
        self.step_count += 1
        if is_done:
            self.directory.progress["episodes"].append((self.step_count, sum(self.rewards)))
            self.start_episode(self.training_seed, self.step_count)
        return np.concatenate([np.array([reward, not terminated, is_done]), next_observation, self.observation])


def step_envs(env_states: Batch, actions: jax.Array) -> tuple[Batch, Batch, jax.Array]:
    """Call `TrainingEnv.step_and_pack` from compiled code. One array goes each way, since each adds latency."""
    shape = len(actions), 3 + 2 * env_states["observation"].shape[1]

    def step_on_host(inputs: jax.Array) -> np.ndarray:
        outputs, pending_steps = np.zeros(shape, np.float32), []
        for index, row in enumerate(np.asarray(inputs)):
            env = TrainingEnv.instances.get(int(row[0]))  # A seed that only pads a device has none.
            if env and not env.error:
                with env.store_error():
                    raw_action = env.denormalize_actions(row[1:])
                    env.prefetch_step(raw_action)
                    pending_steps.append((index, env, raw_action))
        for index, env, raw_action in pending_steps:
            with env.store_error(), env.lock:
                outputs[index] = env.step_and_pack(raw_action)
        return outputs

    def step_in_place(context: Any, outputs: Any, inputs: Any) -> None:
        np.asarray(outputs)[:] = step_on_host(inputs)

    inputs = jnp.column_stack([env_states["handle"], actions])
    output_type = jax.ShapeDtypeStruct(shape, np.float32)
    if jax.default_backend() == "cpu":  # This takes microseconds, and `io_callback` a large part of a millisecond.
        outputs = buffer_callback(step_in_place, output_type, has_side_effect=True)(inputs)
    else:
        outputs = io_callback(step_on_host, output_type, inputs)
    rewards, masks, is_done = outputs[:, :3].T
    next_observations, observations = jnp.split(outputs[:, 3:], 2, axis=1)
    transitions = {"observations": env_states["observation"], "actions": actions, "rewards": rewards}
    transitions |= {"next_observations": next_observations, "masks": masks}
    return env_states | {"observation": observations}, transitions, is_done > 0


def count_cores() -> int:
    return min(os.process_cpu_count() or 1, int(os.environ.get("SLURM_CPUS_PER_TASK", sys.maxsize)))


def should_use_workers(config: dict[str, Any], env_step_count: int) -> bool:
    """Only a benchmark's simulators are known to be independent of each other and of this process."""
    is_benchmark = config["is_builtin"] and get_task_family(Args(env=config["env"])) != "other"
    return is_benchmark and count_cores() > 1 and env_step_count >= MIN_WORKER_STEPS


def distribute_envs(make_env: Callable, env_count: int, process_count: int) -> list[Callable]:
    """A factory for each of `env_count` environments. They run in this process if `process_count` is 0."""
    if not process_count:
        return [make_env] * env_count
    from d4rl_lite.workers import start_workers

    return start_workers(make_env, env_count, process_count)


def evaluate_policy(
    args: Args, state: State, seed: int, envs: list[LearnerEnv], score: Callable, episode_count: int, signals: list[int]
) -> Metrics:
    """Run one seed's episodes in `envs`, from the same initial states every time. A signal ends it early."""
    state, pending_episodes, results = jax.device_put(state), list(range(episode_count)), defaultdict(list)
    observations = np.zeros((len(envs), *envs[0].observation_space.shape), np.float32)
    active_envs: dict[int, LearnerEnv] = {}
    for step in itertools.count():
        for index, env in enumerate(envs):
            if pending_episodes and index not in active_envs:
                env.start_episode(seed, pending_episodes.pop(), is_evaluation=True)
                active_envs[index], observations[index] = env, env.observation
        if signals or not active_envs:
            break
        actions = np.asarray(select_seeded_actions(args, state, observations, np.uint32(seed), step, explore=False))
        indices = list(active_envs)
        raw_actions = envs[0].denormalize_actions(actions[indices])
        for index, raw_action in zip(indices, raw_actions):
            envs[index].prefetch_step(raw_action)
        step_results = [envs[index].step(raw_action) for index, raw_action in zip(indices, raw_actions)]
        raw_observations, rewards, terminated, truncated, _ = zip(*step_results)
        observations[indices] = envs[0].normalize_observations(np.array(raw_observations))
        require_finite({"A reward": rewards, "An observation": observations}, seed)
        for index in np.compress(np.logical_or(terminated, truncated), indices):
            for name, value in summarize_episode(active_envs.pop(index), score).items():
                results[name].append(value)
    metrics = {f"eval/{name}": np.mean(values) for name, values in results.items()}
    if "success" in results:  # An episode that does not report it has failed.
        metrics["eval/success"] = np.sum(results["success"]) / episode_count
    return metrics | {"eval/score_std": np.std(results["score"] or 0), "eval/episodes": episode_count}


def summarize_episode(env: FlatEnv, score: Callable) -> Metrics:
    episode_return = sum(env.rewards)
    metrics = {"return": episode_return, "length": len(env.rewards), "score": float(score(episode_return, env.info))}
    scalars = {key: value for key, value in env.info.items() if isinstance(value, numbers.Real | np.bool)}
    metrics |= {f"info/{key}": float(value) for key, value in scalars.items() if math.isfinite(value)}
    success = env.info.get("success", env.info.get("is_success"))
    return metrics if success is None else metrics | {"success": float(np.mean(success))}


# ----------------------------------------------------------------------------------------------- Logging and scheduling
class Run(contextlib.ExitStack):
    """The position of a group of seeds, and the work between steps: checkpoints, metrics, evaluation and signals."""

    def __init__(self, task: Task, envs: list[TrainingEnv], directories: list[SeedDirectory], signals: list) -> None:
        super().__init__()
        self.args, self.task, self.envs, self.directories, self.signals = envs[0].args, task, envs, directories, signals
        self.progress, self.phase_index = directories[0].progress, -1
        self.seeds = stack_seeds([np.uint32(directory.seed) for directory in directories])
        self.metrics_keys = self.make_keys("metrics")
        self.step_counts: dict[str, int] = {}  # completed steps, by the name of each logged phase
        self.eval_env_groups: queue.SimpleQueue[list[LearnerEnv]] = queue.SimpleQueue()  # one for each thread
        self.record_writer = self.enter_context(ThreadPoolExecutor(1))
        self.pending_records: Future | None = None
        for env in envs:
            self.enter_context(env)

    def make_keys(self, name: str) -> jax.Array:
        return jax.device_put(jax.vmap(partial(make_rng_key, name=name))(np.asarray(self.seeds)), self.seeds.sharding)

    def get_env_states(self) -> Batch:
        states = [{"handle": np.float32(env.handle), "observation": env.observation} for env in self.envs]
        return stack_seeds(states, padding=states[-1] | {"handle": np.float32(-1)}) | {"seed": self.seeds}

    def begin_phase(self, name: str, stop: int, start: int = 0, is_final: bool = True, is_logged: bool = True) -> bool:
        """Enter steps `start` to `stop` of phase `name`. Returns False if the checkpoint is in or after them."""
        self.phase, self.phase_index, self.start, self.stop = name, self.phase_index + 1, start, stop
        self.is_final, self.is_logged = is_final and is_logged, is_logged
        is_new, is_past = self.phase_index > self.progress["phase"], self.phase_index < self.progress["phase"]
        if is_new:
            self.set_position(start, [{}] * len(self.directories))
        if is_logged:
            self.step_counts[name] = stop if is_past else self.progress["step"]
        self.keys, self.init_keys = self.make_keys(name), self.make_keys(f"before {name} {start}")
        self.bar = tqdm(desc=name, initial=self.progress["step"], total=stop, leave=self.is_final, disable=is_past)
        self.chunk_size = 0  # the number of steps per compiled call, which is unknown until one is timed
        self.timings: list[tuple[int, float]] = []  # (updates, seconds) of each chunk since the last logged step
        self.next_save_time = 0.0
        return is_new

    def set_position(self, step: int, losses: list[Metrics]) -> None:
        if self.is_logged:
            self.step_counts[self.phase] = step
        for directory, latest in zip(self.directories, losses):
            directory.progress |= {"phase": self.phase_index, "step": step, "rows": len(directory.records)}
            directory.progress |= {"online_rows": self.step_counts.get("online", 0), "latest": latest}

    def get_next_steps(self, state: State, replay: ReplayBuffer) -> range:
        if self.phase_index < self.progress["phase"]:
            return range(0)
        args, step = self.args, self.progress["step"]
        eval_every = args.eval_every if self.phase == "online" else args.offline_eval_every
        intervals = {"log": args.log_every, "eval": eval_every, "snapshot": args.snapshot_every or sys.maxsize}
        due = {name for name, every in intervals.items() if self.is_logged and step > self.start and step % every == 0}
        is_last = self.is_final and step == self.stop
        if is_last or "snapshot" in due or time.monotonic() > self.next_save_time:
            self.save_checkpoints(state, replay, with_snapshot="snapshot" in due)
        episode_count = args.eval_episodes if "eval" in due and args.final_episodes else 0
        if is_last:
            self.write_records(state, replay, args.final_episodes, with_diagnostics=True)
        elif "log" in due or episode_count:
            self.write_records(state, replay, episode_count, with_diagnostics="log" in due)
        is_stopping = bool(self.signals)
        if is_stopping or step == self.stop:
            self.wait_for_records()
        if is_stopping:
            self.save_checkpoints(state, replay)
            root = shlex.quote(str(self.directories[0].path.parent))
            try:
                self.bar.write(f"Stopped at {self.phase} step {step}. To resume, give --run-dir {root}", sys.stderr)
            except OSError:  # The terminal or the pipe has closed.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            raise SystemExit(128 + self.signals[0])
        if step == self.stop:
            self.bar.close()
        if "log" in due:
            self.timings.clear()
        stops = [self.stop, step + max(self.chunk_size, 1), *(step + n - step % n for n in intervals.values())]
        if self.phase == "online" and step < args.collect_steps:
            stops.append(args.collect_steps)
        self.steps, self.chunk_start_time = range(step, min(stops)), time.perf_counter()
        return self.steps

    def record_losses(self, losses: Metrics) -> None:
        """Advance past the steps that `get_next_steps` returned."""
        seed_losses = [jax.tree.map(float, select_seed(losses, index)) for index in range(len(self.directories))]
        seed_losses = [{} if latest.pop("is_discarded", False) else latest for latest in seed_losses]
        seconds = time.perf_counter() - self.chunk_start_time
        self.wait_for_records()
        is_online = self.phase == "online"
        if self.chunk_size:  # A loop's first chunk includes its compilation.
            self.timings.append((len(self.steps) * (self.args.updates_per_step if is_online else 1), seconds))
            update_count, total_seconds = np.sum(self.timings, axis=0)
            for latest in filter(None, seed_losses):
                latest["time/updates_per_second"] = update_count / total_seconds
        self.set_position(self.steps.stop, seed_losses)
        self.chunk_size = min(math.ceil(len(self.steps) / seconds), 8 * max(self.chunk_size, 1))  # about a second
        if is_online and self.steps.stop == self.args.collect_steps:  # The next steps are a new, slower loop.
            self.chunk_size = 0
            self.timings.clear()
        for directory, env in zip(self.directories, self.envs):
            require_finite(directory.progress["latest"], directory.seed)
            if env.error:
                raise env.error
        if not self.signals:  # Ctrl-C may have closed the output pipe.
            self.bar.update(len(self.steps))

    def create_eval_envs(self) -> int:
        """Fill `eval_env_groups`, unless that is done. Returns the number of seeds that can be evaluated at once."""
        args, task, mean, std = self.args, self.task, self.envs[0].mean, self.envs[0].std
        step_count = len(self.envs) * args.final_episodes * (self.envs[0].limit or 0)
        core_count = count_cores() if should_use_workers(self.directories[0].config, step_count) else 0
        group_count = min(len(self.envs), core_count or 1)
        sizes = min(task.abreast, args.final_episodes), core_count // group_count
        missing_groups = range(group_count - self.eval_env_groups.qsize())
        for factories in [distribute_envs(task.make_eval_env or task.make_env, *sizes) for _ in missing_groups]:
            self.eval_env_groups.put([self.enter_context(LearnerEnv(args, make, mean, std)) for make in factories])
        return group_count

    def evaluate_seed(self, episode_count: int, state: State, seed: int) -> Metrics:
        """Returns {} if a signal has interrupted it."""
        args, envs, start_time = get_training_args(self.args), self.eval_env_groups.get(), time.perf_counter()
        try:
            metrics = evaluate_policy(args, state, seed, envs, self.task.score, episode_count, self.signals)
        finally:
            self.eval_env_groups.put(envs)
        return {} if self.signals else metrics | {"time/evaluation": time.perf_counter() - start_time}

    def write_records(self, state: State, replay: ReplayBuffer, episode_count: int, with_diagnostics: bool) -> None:
        """Evaluate each seed whose metrics.jsonl lacks this step, and append its line in the background."""
        step = self.progress["step"]
        indices = [index for index, x in enumerate(self.directories) if not x.has_record(self.phase, step)]
        if self.signals or not indices:
            return
        states = [select_seed(state, index) for index in indices]
        evaluations: list[Metrics] = [{}] * len(indices)
        if episode_count:
            thread_count, seeds = self.create_eval_envs(), [self.directories[index].seed for index in indices]
            with ThreadPoolExecutor(thread_count) as pool:
                map_function: Any = pool.map if thread_count > 1 else map  # A user's environment stays in this thread.
                evaluations = list(map_function(partial(self.evaluate_seed, episode_count), states, seeds))
            if not self.signals:
                self.bar.set_postfix(score=np.mean([evaluation["eval/score"] for evaluation in evaluations]))
        batches = sample_diagnostic_batches(state, replay, self.metrics_keys, self.progress["online_rows"])
        jobs = []
        for index, seed_state, evaluation in zip(indices, states, evaluations):
            directory = self.directories[index]
            record = {"step": step, "total_step": sum(self.step_counts.values())} | evaluation
            if with_diagnostics:
                record |= directory.progress["latest"]
                returns = [episode_return for _, episode_return in directory.get_recent_episodes()]
                if returns and self.phase == "online":
                    record |= {"online/return": np.mean(returns), "online/episodes": len(returns)}
            if evaluation or not episode_count:
                jobs.append((directory, record, seed_state.agent.params, select_seed(batches, index)))
        self.pending_records = self.record_writer.submit(self.append_records, jobs, with_diagnostics)

    @threadpool_limits.wrap(1)  # BLAS threads stall for seconds when another process shares the cores.
    def append_records(self, jobs: list[tuple], with_diagnostics: bool) -> None:
        """Runs while the next steps train. It uses the CPU, since it would wait for those steps on a GPU."""

        def diagnose_seed(job: tuple) -> Metrics:
            *_, params, batch = job
            with jax.default_device("cpu"):
                return compute_diagnostics(get_training_args(self.args), params, batch) if with_diagnostics else {}

        with ThreadPoolExecutor(count_cores()) as pool:
            for (directory, record, *_), diagnostics in zip(jobs, pool.map(diagnose_seed, jobs)):
                record |= {name: x for name, x in diagnostics.items() if name not in record}  # Losses take precedence.
                require_finite(record, directory.seed)
                directory.append_record({"phase": self.phase} | record)

    def wait_for_records(self) -> None:
        if self.pending_records:
            self.pending_records.result()

    def save_checkpoints(self, state: State, replay: ReplayBuffer, with_snapshot: bool = False) -> None:
        """Save all seeds together, so that they stay at one step."""
        files: dict[Path, Any] = {}
        for index, (directory, env) in enumerate(zip(self.directories, self.envs)):
            seed_state, buffer = select_seed((state, replay._replace(offline={})), index)
            require_finite(flatten_tree(seed_state.agent.params), directory.seed)
            path, progress = directory.path, directory.progress
            progress["episodes"] = directory.get_recent_episodes()
            progress["elapsed"] = time.monotonic() - directory.start_time
            arrays = flatten_tree({"state": {"agent": seed_state.agent} if self.phase == "offline" else seed_state})
            arrays |= {"observation_mean": env.mean, "observation_std": env.std, "progress": json.dumps(progress)}
            online = {f"online/{name}": column[: progress["online_rows"]] for name, column in buffer.online.items()}
            if with_snapshot:
                files[path / "snapshots" / f"{self.phase}-{progress['step']}.npz"] = arrays
            files[path / "checkpoint.npz"] = arrays | online | {"episode_start": buffer.episode_start}
            if (self.phase, progress["step"]) == ("offline", self.stop):  # A resume from the checkpoint rewrites it.
                files[path / "offline.npz"] = arrays
            files[path / "policy.npz"] = export_policy(env, seed_state, self.task.data["observations"])
            if not files[path / "policy.npz"]:
                directory.log_warning("No policy.npz is written: it can describe only Dense layers with ReLUs.")
            files[path / "config.json"] = json.dumps(directory.config, indent=2)
        write_files_atomically(files)
        self.next_save_time = time.monotonic() + 60


@jax.jit
def sample_diagnostic_batches(state: State, replay: ReplayBuffer, keys: jax.Array, online_count: Any) -> Batch:
    sample_batches = partial(map_seeds, lambda state, replay, key: sample_all(key, replay, 10 * 256, online_count))
    return map_devices(sample_batches, state, replay, keys)


def export_dense_layers(network: Params, env: LearnerEnv, x: np.ndarray, output_size: int) -> tuple[dict, np.ndarray]:
    """A network's layers for raw observations, and the outputs of a ReLU MLP with them at the normalised `x`."""
    arrays: dict[str, np.ndarray] = {}
    layer_count = sum(name.startswith("Dense_") for name in network)
    for index in range(layer_count):
        outputs = slice(output_size if index == layer_count - 1 else None)
        kernel, bias = (np.array(network[f"Dense_{index}"][name][..., outputs], float) for name in ("kernel", "bias"))
        arrays |= {f"kernel_{index}": kernel, f"bias_{index}": bias}
        x = (np.maximum(x, 0) if index else x) @ kernel + bias
        if f"LayerNorm_{index}" in network and "log_std" not in network:  # a critic's, not an actor's
            norm = network[f"LayerNorm_{index}"]
            arrays |= {f"norm_scale_{index}": norm["scale"], f"norm_bias_{index}": norm["bias"]}
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
            x = x * norm["scale"] + norm["bias"]
    arrays["kernel_0"][: env.std.size] /= env.std[:, None]
    arrays["bias_0"] -= env.mean @ arrays["kernel_0"][: env.std.size]
    dtype = np.float32 if (np.abs(env.mean) < 100 * env.std).all() else np.float64  # A large mean needs the precision.
    return {name: array.astype(dtype) for name, array in arrays.items()}, x


def export_policy(env: LearnerEnv, state: State, observations: np.ndarray) -> dict[str, Any]:
    """The contents of policy.npz. Empty if it does not reproduce the policy on a sample of the raw `observations`."""
    args = get_training_args(env.args)
    inputs = env.normalize_observations(observations[np.linspace(0, len(observations) - 1, 128, dtype=int)])
    inputs = np.concatenate([inputs, 4 * inputs])  # also outside the data's range
    with jax.default_matmul_precision("highest"), contextlib.suppress(LookupError, ValueError):  # if not sequential
        arrays, outputs = export_dense_layers(state.agent.params["actor"], env, inputs, args.action_size)
        arrays |= export_archive_and_critics(env, state, inputs, np.tanh(outputs))
        state = state._replace(revivals=jnp.zeros((), int))  # Compare with the current actor alone.
        expected = np.asarray(select_seeded_actions(args, state, inputs, 0, 0, explore=False))
        if np.allclose(np.tanh(outputs), expected, rtol=0, atol=1e-3 * np.abs(expected).max()):
            return arrays | {"action_low": env.box.low, "action_high": env.box.high}
    return {}


def export_archive_and_critics(env: LearnerEnv, state: State, inputs: np.ndarray, actions: Any) -> dict[str, Any]:
    """Raises ValueError if the exported critics do not reproduce the Q values of `inputs` and `actions`."""
    args, critic, networks = env.args, state.agent.params["critic"], {}
    archived_count = int(count_archived_actors(args, state))
    for index in range(archived_count):
        actor = jax.tree.map(itemgetter(index), state.archive)
        networks[f"archive_{index}"], _ = export_dense_layers(actor, env, inputs, args.action_size)
    q_values = np.asarray(compute_q_values(args, critic, jnp.array(inputs), jnp.array(actions)))
    for (name, network), expected in zip(get_q_networks(critic).items(), q_values):
        networks[name], outputs = export_dense_layers(network, env, np.hstack([inputs, actions]), 1)
        if np.abs(outputs[:, 0] - expected).max() > 1e-3 * np.abs(expected).max():
            raise ValueError(f"The exported layers do not reproduce {name}.")
    arrays = {f"{name}_{key}": array for name, layers in networks.items() for key, array in layers.items()}
    return arrays | {"archived": archived_count, "temperature": args.temperature}


# -------------------------------------------------------------------------------------------------------- Run directory
def flatten_tree(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def write_files_atomically(files: dict[Path, Any]) -> None:
    """Write each string, or dictionary of arrays as .npz, and only then replace the old files. {} deletes one."""
    with contextlib.ExitStack() as stack:
        for path, content in files.items():
            path.parent.mkdir(exist_ok=True)
            stack.callback(Path(f"{path}.partial").unlink, missing_ok=True)
            with wrap_errors(f"Cannot write {path}"), open(f"{path}.partial", "wb") as file:
                if isinstance(content, dict):
                    np.savez(file, **content)
                else:
                    file.write(content.encode())
                file.flush()
                os.fsync(file)
        for path, content in files.items():
            if content == {}:
                path.unlink(missing_ok=True)
            else:
                os.replace(f"{path}.partial", path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with wrap_errors(f"Cannot read {path}"), open(path, "rb") as file:
        saved = dict(np.load(file))
        progress = {"format": 1} | json.loads(saved.pop("progress").item())
        if progress["format"] == 1:  # Its names start with an index.
            saved = {("state", "online", "episode_start")[int(name[0])] + name[1:]: x for name, x in saved.items()}
    return saved | {"progress": progress, "path": path}


def load_state(args: Args, seed: int, data: Batch, checkpoint: dict[str, Any]) -> State:
    """A fresh state, overwritten by `checkpoint`, if any."""
    fresh_state = init_state(get_training_args(args), make_rng_key(seed, "init"), data)
    if not checkpoint:
        return fresh_state
    arrays = flatten_tree({"state": jax.tree.map(np.array, fresh_state)})
    # An offline checkpoint supplies only the agent, so that a branch may use another method or other REFIT flags.
    prefix = "state/agent/" if checkpoint["progress"]["phase"] == 0 else "state/"
    for name in sorted(name for name in arrays | checkpoint if name.startswith(prefix)):
        saved_shape, expected_shape = (getattr(source.get(name), "shape", None) for source in (checkpoint, arrays))
        message = f"{checkpoint['path']} does not fit the networks: {name} has shape {saved_shape}"
        require(saved_shape == expected_shape, f"{message}, but the expected shape is {expected_shape}.")
        arrays[name] = checkpoint[name]
    return jax.tree.unflatten(jax.tree.structure(fresh_state), arrays.values())


def read_records(path: Path) -> list[Metrics]:
    with wrap_errors(f"Cannot read {path}"):  # A killed process can leave the last line incomplete.
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def read_matching_config(directory: Path, key: str, config: dict[str, Any]) -> dict[str, Any]:
    """Read config.json, and require that its `key`, "identity" or "offline_identity", equals that of `config`."""
    with wrap_errors(f"Cannot read {directory / 'config.json'}"):
        saved = json.loads((directory / "config.json").read_bytes())
        require(saved["format"] <= config["format"], f"{directory} has format {saved['format']}, of a later release.")
        # A flag that one side lacks counts as having its default.
        old, new = (saved.get("defaults", {}) | config["defaults"] | source[key] for source in (saved, config))
    names = [name for name in old | new if old.get(name) != new.get(name)]
    differences = [f"{name} is {old.get(name)} there and {new.get(name)} here" for name in names]
    require(not differences, f"{directory} holds a run with other settings: {'; '.join(differences)}.")
    return saved


def describe_code_changes(saved: dict[str, Any], config: dict[str, Any]) -> str:
    """What has different hashes in the two configurations. Empty if nothing does."""

    def get_hashes(source: dict[str, Any]) -> dict[str, Any]:
        hashes = {"the script": source["script_sha256"], "the environment's behaviour": source.get("behavior_sha256")}
        return hashes | source.get("files_sha256", {})

    old, new = get_hashes(saved), get_hashes(config)
    names = [name for name in new if old.get(name) and new[name] and old[name] != new[name]]
    return ", ".join(getattr(sys.modules.get(name), "__file__", name) for name in names)


def get_code_hashes(config: dict[str, Any]) -> dict[str, Any]:
    return {name: config.get(name) for name in ("script_sha256", "files_sha256", "behavior_sha256")}


def require_same_run(root: Path, config: dict[str, Any]) -> None:
    for path in root.glob("seed-*/config.json"):
        changes = describe_code_changes(read_matching_config(path.parent, "identity", config), config)
        remedy = "Give a new --run-dir to start again, or --resume-changed-code to continue"
        require(not changes or config["resume_changed_code"], f"Changed since {path.parent} ran: {changes}. {remedy}.")


def acquire_lock(directory: Path, timeout: float) -> Any:
    with wrap_errors(f"Cannot lock {directory}. If no other run is writing to it, delete {directory / '.lock'}"):
        return filelock.FileLock(directory / ".lock").acquire(timeout)


class SeedDirectory:
    """The files of one seed. None is modified before `begin_writing`, so a rejected command loses nothing."""

    def __init__(self, root: Path, seed: int, config: dict[str, Any]) -> None:
        self.path, self.seed = root / f"seed-{seed}", seed
        self.config: dict[str, Any] = config | {"seed": seed}
        if (self.path / f"online-{config['online_steps']}").is_dir():  # An extension archived this result.
            self.path /= f"online-{config['online_steps']}"
        self.upload_records: Callable[[], None] = lambda: None
        self.read_files()

    def read_files(self) -> None:
        self.records, config = read_records(self.path / "metrics.jsonl"), self.config
        self.saved_online_steps = config["online_steps"]
        self.checkpoint: dict[str, Any] = {}
        if self.records or (self.path / "config.json").exists():
            saved = read_matching_config(self.path, "identity", config)
            earlier_code = saved.get("earlier_code", [])
            if describe_code_changes(saved, config):
                earlier_code.append(get_code_hashes(saved))
            warnings = list(dict.fromkeys(saved.get("warnings", []) + config["warnings"]))
            config |= {"parent": saved.get("parent"), "earlier_code": earlier_code, "warnings": warnings}
            self.saved_online_steps = saved["online_steps"]
        if self.is_finished():
            return
        if any(self.path.glob("*.npz")) or any(record["phase"] != "offline" for record in self.records):
            self.checkpoint = read_checkpoint(self.path / "checkpoint.npz")
        elif config["from_offline"]:
            self.read_parent(Path(config["from_offline"]).expanduser().absolute() / self.path.name)
        # "phase" is an index, "rows" counts the records, "online_rows" the online steps, and "latest" has the losses.
        self.progress: Metrics = {"phase": 0, "step": 0, "online_rows": 0, "rows": 0, "elapsed": 0.0, "latest": {}}
        self.progress |= {"episodes": []} | self.checkpoint.get("progress", {}) | {"format": config["format"]}
        require(len(self.records) >= self.progress["rows"], f"The metrics.jsonl for {self.path} has lost records.")
        step_count, requested = self.progress["online_rows"], config["online_steps"]
        can_continue = requested == self.saved_online_steps or step_count < max(requested, 1)
        require(can_continue, f"{self.path} has already run {step_count} online steps. --online-steps is {requested}.")

    def read_parent(self, parent: Path) -> None:
        require((parent / "offline.npz").exists(), f"--from-offline: {parent} has no finished offline phase.")
        saved = read_matching_config(parent, "offline_identity", self.config)
        changes = describe_code_changes(saved, self.config)
        require(saved["offline_steps"] <= self.config["offline_steps"], f"{parent} ran more --offline-steps than this.")
        self.checkpoint = read_checkpoint(parent / "offline.npz")
        self.records = [record for record in read_records(parent / "metrics.jsonl") if record["phase"] == "offline"]
        self.config["parent"] = {"folder": str(parent), "script": saved["script"], "other_code": bool(changes)}
        self.config["parent"] |= get_code_hashes(saved)
        if changes:
            self.log_warning(f"Other code wrote the parent, {parent}. Changed: {changes}.")

    def begin_writing(self) -> None:
        """Archive a finished result that is being extended, and discard the records after the checkpoint."""
        archive = self.path / f"online-{self.saved_online_steps}"
        if self.has_record("online", self.saved_online_steps) and not archive.exists():
            ignored = shutil.ignore_patterns(".*", "offline.npz", "online-*", "snapshots", "wandb*")
            shutil.copytree(self.path, self.path / ".copy", ignore=ignored, dirs_exist_ok=True).rename(archive)
            print(f"Seed {self.seed}: extending the finished run. Its result is in {archive}.", file=sys.stderr)
        record_count = self.progress["rows"]
        if (self.progress["phase"], self.progress["step"]) == (0, self.config["offline_steps"]):
            record_count += 1  # Keep the final offline record, which is written after its checkpoint.
        self.records = self.records[:record_count]
        self.saved_online_steps = self.config["online_steps"]
        self.start_time = time.monotonic() - max([self.progress["elapsed"], *(x["time/elapsed"] for x in self.records)])
        config, lines = json.dumps(self.config, indent=2), "".join(json.dumps(record) + "\n" for record in self.records)
        write_files_atomically({self.path / "config.json": config, self.path / "metrics.jsonl": lines})

    def has_record(self, phase: str, step: int) -> bool:
        return bool(self.records) and (self.records[-1]["phase"], self.records[-1]["step"]) == (phase, step)

    def is_finished(self) -> bool:
        step_count = self.config["online_steps"]
        return step_count == self.saved_online_steps and self.has_record("online", step_count)

    def get_recent_episodes(self) -> list[tuple[int, float]]:
        """(last step, return) of each online episode since the previous multiple of --log-every."""
        since = (self.progress["online_rows"] - 1) // self.config["log_every"] * self.config["log_every"]
        return [(step, episode_return) for step, episode_return in self.progress["episodes"] if step > since]

    def log_warning(self, message: str) -> None:
        if message not in self.config["warnings"]:
            self.config["warnings"] = [*self.config["warnings"], message]
            tqdm.write(f"Seed {self.seed}: {message}", sys.stderr)

    def append_record(self, record: Metrics) -> None:
        self.records.append(record | {"time/elapsed": time.monotonic() - self.start_time})
        with wrap_errors(f"Cannot write {self.path / 'metrics.jsonl'}"), open(self.path / "metrics.jsonl", "a") as file:
            print(json.dumps(self.records[-1]), file=file, flush=True)
            os.fsync(file)
        self.upload_records()


@contextlib.contextmanager
def track_with_wandb(root: Path, directories: list[SeedDirectory], signals: list[int]) -> Iterator[None]:
    """One W&B run, of a seed or of a sweep's seeds. A text file holds its id, then a line for each uploaded record."""
    import wandb

    first, group = directories[0], root.absolute().name
    if "WANDB_SWEEP_ID" in os.environ:
        run_id, name = os.environ["WANDB_RUN_ID"], group
        config, log_path = first.config | {"seed": [x.seed for x in directories]}, first.path / f"wandb-{run_id}.txt"
    else:
        run_id, name = os.urandom(8).hex(), f"{group}-seed-{first.seed}"
        config, log_path = first.config, first.path / "wandb.txt"
    run_id, *uploaded = log_path.read_text().split() if log_path.exists() else [run_id]
    options: dict[str, Any] = {"project": os.environ.get("WANDB_PROJECT", "refit-rl"), "dir": first.path.absolute()}
    options |= {"group": os.environ.get("WANDB_RUN_GROUP", group), "resume": "allow", "reinit": "create_new"}
    with wrap_errors(f"Cannot start Weights & Biases (if the run {run_id} was deleted there, delete {log_path})"):
        tracker = wandb.init(id=run_id, name=name, config=config, **options)
    tracker.define_metric("*", step_metric="total_step")

    def upload_records() -> None:  # the mean of each record that all the seeds have
        known = set(uploaded)
        for records in zip(*(directory.records for directory in directories)):
            position = f"{records[0]['phase']}/{records[0]['step']}"
            if position not in known:
                keys = {key for record in records for key in record if record[key] != records[0].get(key)}
                tracker.log(records[0] | {key: np.mean([x[key] for x in records if key in x]) for key in keys})
                uploaded.append(position)
        write_files_atomically({log_path: "\n".join([run_id, *uploaded, ""])})

    write_files_atomically({log_path: "\n".join([run_id, *uploaded, ""])})
    for directory in directories:
        directory.upload_records = upload_records
    try:
        yield
        upload_records()
    finally:
        is_finished = all(directory.is_finished() for directory in directories)
        if signal.SIGTERM in signals and not is_finished:
            tracker.mark_preempting()
        tracker.finish(exit_code=0 if is_finished else 1)


# -------------------------------------------------------------------------------------------------- Resolving the flags
def get_annotations(kind: type) -> list[tuple[str, Any]]:
    """(flag name, annotation) for each annotation of type `kind` in `Args`."""
    fields = dataclasses.fields(Args)
    return [(f.name, item) for f in fields for item in getattr(f.type, "__metadata__", ()) if type(item) is kind]


def get_training_args(args: Args) -> Args:
    return dataclasses.replace(args, **dict.fromkeys(vars(RunArgs())))  # type: ignore[arg-type]


def default_flags(args: Args, data: Batch | None = None) -> dict[str, Any]:
    """Each flag's default on this task. The launcher calls this, `used_flags`, `offline_flags` and `check_flags`."""
    return vars(Args()) | get_task_defaults(args, data)


def used_flags(args: Args) -> set[str]:
    """The flags that have an effect."""
    args = dataclasses.replace(args, **{name: x for name, x in default_flags(args).items() if vars(args)[name] is None})
    return set(vars(args)) - {name for name, needs in get_annotations(Needs) if not needs.condition(args)}


def offline_flags(args: Args) -> set[str]:
    """The flags that a branch must share with its parent."""
    later_flags = {name for name, later in get_annotations(Later) if later.condition(args)}
    return used_flags(args) - later_flags - {name for name, _ in get_annotations(Free)}


def check_flags(args: Args) -> Args:
    """Require that the flags are in range. Also converts paths, lists and NumPy scalars from a Python caller."""
    flags = vars(args) | {name: x.item() for name, x in vars(args).items() if isinstance(x, np.generic)}
    flags |= {name: tuple(value) for name, value in flags.items() if isinstance(value, list)}
    flags["seed"] = tuple(np.ravel(args.seed).tolist())
    for name in "env", "dataset", "run_dir", "from_offline":
        require(flags[name] != "", f"--{name.replace('_', '-')} cannot be empty.")
        flags[name] = flags[name] and os.fspath(flags[name])
    with wrap_errors("""--env-kwargs must be a JSON object, such as '{"g": 9.81}'"""):
        kwargs = json.loads(args.env_kwargs) if isinstance(args.env_kwargs, str) else args.env_kwargs
        flags["env_kwargs"] = None if kwargs in (None, {}) else json.dumps({**kwargs}, sort_keys=True)
    for name, (low, high) in get_annotations(Range):
        is_valid = flags[name] is None or all(low <= number <= high for number in np.ravel(flags[name]).tolist())
        require(is_valid, f"--{name.replace('_', '-')} must be from {low} to {high}, not {flags[name]}.")
    require(len(set(flags["seed"])) == len(flags["seed"]) > 0, f"--seed takes distinct integers, not {args.seed}.")
    return dataclasses.replace(args, **flags)


# ----------------------------------------------------------------------------------------------------------------- Main
@cache
def watch_opened_files() -> set[tuple]:
    """A set that receives (path, mode, flags) of every file opened from now on. An audit hook cannot be removed."""
    opened: set[tuple] = set()
    sys.addaudithook(lambda event, details: opened.add(details) if event == "open" else None)
    return opened


def hash_user_files(env: FlatEnv, opened: set[tuple]) -> dict[str, str]:
    """The hashes of the user's imported modules, of `env`'s module, and of the data files that were read."""
    paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    for path, _, flags in list(opened):
        if isinstance(path, str | Path) and not flags & (os.O_WRONLY | os.O_RDWR) and ".py" not in Path(path).suffix:
            paths[f"file:{os.path.relpath(path)}"] = os.path.abspath(path)
    system_paths = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}|.*(site|dist)-packages|/proc/|/sys/")
    names = {name for name, path in paths.items() if isinstance(path, str) and not system_paths.match(path)}
    names = {*names, type(env.unwrapped).__module__} - {"__main__", "__mp_main__", __name__}
    files = {name: Path(paths.get(name) or "") for name in sorted(names)}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items() if path.is_file()}


def compute_fingerprints(args: Args, task: Task, env: FlatEnv, is_custom_task: bool) -> dict[str, Any]:
    """Check the environments, unless a benchmark's, and return the hashes that guard a resume."""
    is_customized = is_custom_task or args.env_kwargs or re.match(MODULE_ID, task.name)
    is_benchmark = get_task_family(args) != "other" and not is_customized
    # The registry does not record who registered an id. Gymnasium's own ids are in the source of `gymnasium.envs`.
    is_from_gymnasium = env.spec and f'"{env.spec.id}"' in inspect.getsource(gymnasium.envs) and not is_customized
    is_builtin = bool(is_benchmark or is_from_gymnasium)
    opened = set() if is_builtin else watch_opened_files()
    opened.clear()
    behavior: list[float] = []
    if not is_benchmark and (args.online_steps or args.final_episodes or not task.data):
        behavior += check_env(args, task.make_env, None if task.make_eval_env else task.score)
        behavior += check_env(args, task.make_eval_env, task.score) if task.make_eval_env else []
    digest = hashlib.sha256(" ".join(f"{value:.4g}" for value in behavior).encode()).hexdigest()
    fingerprints = {"is_builtin": is_builtin, "files_sha256": hash_user_files(env, opened)}
    return fingerprints | {"behavior_sha256": digest if behavior and not is_builtin else None}


def resolve_task(given_args: Args, custom_task: Task | None) -> tuple[Args, Task, dict[str, Any]]:
    """The flags with their defaults filled in, the task with validated data, and the contents of config.json."""
    task = custom_task or make_task(given_args)
    args = dataclasses.replace(given_args, env=(given_args.env or task.name) if custom_task else task.name)
    source = "caller" if custom_task else args.dataset or task.name
    with FlatEnv(args, task.make_env) as env:
        config = compute_fingerprints(args, task, env, is_custom_task=bool(custom_task))
        data = collect_random(args, task.make_env) if source == "random" and not task.data else task.data
        data = validate_data(args, data, env, is_random=source == "random")
    require("episode_ends" in data, "Cal-QL needs returns, but the data is shuffled or has no 'episode_ends'.")
    transition_count = len(data["rewards"]) + len(args.seed) * args.online_steps
    require_memory(f"The replay buffer, for {args.online_steps:,} --online-steps of each seed,", transition_count, env)

    defaults = default_flags(args, data)
    if not args.max_episode_steps and not task.make_eval_env:  # An evaluation environment keeps its own limit.
        defaults["max_episode_steps"] = env.limit
    elif args.max_episode_steps and env.spec and env.spec.id in gymnasium.registry:
        defaults["max_episode_steps"] = gymnasium.registry[env.spec.id].max_episode_steps
    resolved = {name: defaults[name] for name, value in vars(args).items() if value is None}
    args = dataclasses.replace(args, action_size=data["actions"].shape[1], **resolved)
    unused = set(vars(args)) - used_flags(args)
    if custom_task:
        unused |= {"dataset", "dataset_size", "env_kwargs"}
    ignored = [f"--{name.replace('_', '-')}" for name in sorted(unused) if vars(given_args)[name] != vars(Args())[name]]
    if ignored:
        print(f"These flags have no effect in this run: {', '.join(ignored)}.", file=sys.stderr)
    conflicts = list(find_flag_conflicts(args))
    if conflicts:
        print(*conflicts, sep="\n", file=sys.stderr)

    flags, defaults = json.loads(json.dumps([vars(args), defaults], default=str))
    digests = b"".join(hashlib.sha256(column.astype(np.float32, copy=False)).digest() for column in data.values())
    fingerprint, script = {"data_fingerprint": hashlib.sha256(digests).hexdigest()}, Path(__file__)
    identity = {name: flags[name] for name in flags if name not in {*unused, *dict(get_annotations(Free))}}
    offline_identity = {name: flags[name] for name in sorted(identity.keys() & offline_flags(args))}
    settings = sorted({*identity, "online_steps", "dataset_size"} - unused - {"env"})
    config |= flags | fingerprint | {"format": 3, "defaults": defaults, "unused_flags": sorted(unused)}
    config |= {"script": script.stem, "script_sha256": hashlib.sha256(script.read_bytes()).hexdigest()}
    config["changed_flags"] = {name: flags[name] for name in settings if flags[name] != defaults[name]}
    config["identity"] = {"script": script.stem} | identity | fingerprint
    config["offline_identity"] = {"backbone": BACKBONE} | offline_identity | fingerprint
    is_file = not custom_task and source != "random" and os.path.isfile(os.path.expanduser(source))
    config["data_source"] = os.path.abspath(os.path.expanduser(source)) if is_file else source
    packages = "jax", "flax", "optax", "numpy", "gymnasium", "mujoco"
    config["versions"] = {name: package.version for name in packages for package in distributions(name=name)}
    config |= {"origin": task.origin, "warnings": [*task.origin.get("warnings", []), *conflicts], "error": None}
    config |= {"device": jax.devices()[0].device_kind, "parent": None, "earlier_code": []}
    return args, task._replace(data=data), config


def get_observation_statistics(args: Args, observations: np.ndarray, checkpoint: dict[str, Any]) -> tuple:
    """The mean and the standard deviation. A resumed or branched run keeps those that it was trained with."""
    if not args.normalize_observations:
        return np.zeros_like(observations[0]), np.ones_like(observations[0])
    mean, std = observations.mean(0, np.float64), observations.std(0, np.float64)
    if checkpoint:  # Format 1 stored neither, and used this formula.
        return checkpoint.get("observation_mean", mean), checkpoint.get("observation_std", std + 1e-3)
    is_varying = np.ptp(observations, axis=0) > 2 * np.spacing(np.abs(observations[0]))  # by more than rounding
    return mean, np.where(is_varying, std, 1.0)


def restore_group(run: Run) -> tuple[State, ReplayBuffer]:
    """The state and the replay buffer of the run's seeds. Also restores the episodes of `run.envs`."""
    args, data, env = run.args, run.task.data, run.envs[0]
    offline = {name: env.normalize_observations(data[name]) for name in ("observations", "next_observations")}
    offline["actions"] = np.float32(((data["actions"] - env.center) / env.radius).clip(-1 + 1e-5, 1 - 1e-5))
    offline |= {"rewards": env.normalize_rewards(data["rewards"]), "masks": np.float32(data["terminals"] == 0)}
    offline["returns"] = compute_returns(args, offline["rewards"], offline["masks"], data["episode_ends"])
    for name in offline:  # one column at a time, to limit the peak memory
        offline[name] = jax.device_put(offline[name])

    states, buffers = [], []
    for directory, env in zip(run.directories, run.envs):
        count, checkpoint = directory.progress["online_rows"], directory.checkpoint
        online = {name: np.zeros((max(args.online_steps, 1), *x.shape[1:]), x.dtype) for name, x in offline.items()}
        states.append(load_state(args, directory.seed, offline, checkpoint))
        for name in online:
            online[name][:count] = checkpoint[f"online/{name}"] if count else 0
        if args.online_steps:
            env.restore_episode(directory)
        if count:
            recompute_returns(args, online, checkpoint, env.episode_start)
        buffers.append(ReplayBuffer({}, online, np.int32(env.episode_start)))
    replicated = jax.NamedSharding(make_mesh(len(run.envs)), jax.P())
    for name in offline:  # CPU devices share one copy of an aligned NumPy view.
        offline[name] = jax.device_put(np.asarray(offline[name]), replicated, may_alias=True)
    return stack_seeds(states), stack_seeds(buffers)._replace(offline=offline)


def recompute_returns(args: Args, online: Batch, checkpoint: dict[str, Any], stop: int) -> None:
    """Compute the returns of an episode that the resume truncated, and replace those of formats 1 and 2."""
    start = checkpoint["episode_start"] if checkpoint["progress"]["format"] >= 3 else 0
    if start < stop:
        batch = {name: column[start:stop] for name, column in online.items()}
        is_discontinuous = (batch["next_observations"] != np.roll(batch["observations"], -1, axis=0)).any(1)
        batch["returns"][:] = compute_returns(args, batch["rewards"], batch["masks"], is_discontinuous)


def train_next_group(args: Args, task: Task, directories: list[SeedDirectory], signals: list[int]) -> None:
    """Train the first of `directories`, and those at the same step, until they finish or one diverges."""
    keys = [(x.progress["phase"], x.progress["step"], str(x.checkpoint.get("observation_std"))) for x in directories]
    group = [directory for directory, key in zip(directories, keys) if key == keys[0]]
    mean, std = get_observation_statistics(args, task.data["observations"], group[0].checkpoint)
    # A locomotion step takes less time than a message to another process.
    can_overlap = 1 < len(group) <= count_cores() and get_task_family(args) not in LOCOMOTION
    process_count = int(can_overlap and should_use_workers(group[0].config, len(group) * args.online_steps))
    factories = [distribute_envs(task.make_env, 1, process_count)[0] for _ in group]
    with Run(task, [TrainingEnv(args, make_env, mean, std) for make_env in factories], group, signals) as run:
        state, replay = restore_group(run)
        with acquire_lock(group[0].path.parent, timeout=60):  # Another command may have started since `main` checked.
            require_same_run(group[0].path.parent, group[0].config)
            for directory in group:
                directory.begin_writing()
        try:
            train(get_training_args(args), state, replay, run)
        except DivergenceError as error:
            message = f"{error} in phase {run.phase}, by step {run.progress['step']}, seed {error.seed}."
            tqdm.write(message, sys.stderr)
            for directory in group:
                directory.config["error"] = message if directory.seed == error.seed else None
                write_files_atomically({directory.path / "config.json": json.dumps(directory.config, indent=2)})
                directory.read_files()  # The other seeds continue from their checkpoints.


def configure_jax(args: Args) -> None:
    """Cache compiled code between runs, and give each seed a CPU device, unless the user has configured these."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("refit-rl") / "jax"))
        for name, value in ("jax_compilation_cache_max_size", 2**30), ("jax_persistent_cache_min_compile_time_secs", 0):
            jax.config.update(name, getattr(jax.config, name) if name.upper() in os.environ else value)
    is_set = jax.config.jax_num_cpu_devices >= 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_set and args.batch_size * args.hidden_size**2 >= 2**19:  # A smaller update is faster on one device.
        max_devices = count_cores() if count_cores() < (os.process_cpu_count() or 1) else 32  # fewer under Slurm
        with contextlib.suppress(RuntimeError):  # raised if JAX is already initialised
            jax.config.update("jax_num_cpu_devices", min(len(args.seed), max_devices))


@contextlib.contextmanager
def defer_signals(signals: list[int]) -> Iterator[None]:
    """Append terminating signals to `signals`, so that the run can save first."""

    def handle_signal(number: int, frame: Any) -> None:
        signals.append(number)
        stack.enter_context(contextlib.redirect_stdout(None))  # Ctrl-C may have closed a pipe.

    with contextlib.ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield


def main(args: Args, task: Task | None = None) -> Path:
    """Run, resume or extend every seed, on `task` or else the task that the flags name. Returns the run directory."""
    args = check_flags(args)
    configure_jax(args)
    require(Path(args.from_offline or ".").expanduser().is_dir(), f"There is no directory {args.from_offline}.")
    args, task, config = resolve_task(args, task)
    # No check detects every edit to a user's own task, so only a built-in task's default directory is reused.
    key = [config["identity"], config["script_sha256"], None if config["is_builtin"] else os.urandom(16).hex()]
    name = f"{config['script']}-{args.env}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]}"
    root = Path(args.run_dir or "runs/" + re.sub(r"[^\w.-]", "_", name)).expanduser()
    print(" ".join(f"{name}={value}" for name, value in vars(args).items()), f"\nRun directory: {root}", flush=True)
    require_same_run(root, config)

    with contextlib.ExitStack() as stack:
        for seed in args.seed:
            stack.enter_context(acquire_lock(root / f"seed-{seed}", timeout=0))
        directories = [SeedDirectory(root, seed, config) for seed in args.seed]
        signals: list[int] = []
        if args.track:  # A sweep allows one W&B run per command.
            for group in [directories] if "WANDB_SWEEP_ID" in os.environ else [[x] for x in directories]:
                stack.enter_context(track_with_wandb(root, group, signals))
        for directory in filter(SeedDirectory.is_finished, directories):
            print(f"Seed {directory.seed} had already finished, in {directory.path}: nothing was trained.")
        with defer_signals(signals):
            while pending := [x for x in directories if not x.is_finished() and not x.config["error"]]:
                train_next_group(args, task, pending, signals)

    for directory in filter(SeedDirectory.is_finished, directories):
        records = sorted(directory.records, key=lambda record: record["phase"] == "online")  # OPT's phases interleave.
        scores = {x["phase"]: f"{x['phase']}: {x['eval/score']:.1f}" for x in records if "eval/score" in x}
        summary = f", score after {', '.join(scores.values())}" if scores else " was not evaluated."
        print(f"Seed {directory.seed}{summary}")
    errors = [directory.config["error"] for directory in directories if directory.config["error"]]
    require(not errors, " ".join([*errors, "The last checkpoint is intact."]))
    return root


def parse_flags(arguments: list[str]) -> Args:
    """Also accepts a boolean flag as a W&B sweep passes it: --refit=True or --refit=False."""
    flags = "|".join(name.replace("_", "[-_]") for name, value in vars(Args()).items() if isinstance(value, bool))
    arguments = [re.sub(f"(?i)^--({flags})=true$", r"--\1", argument) for argument in arguments]
    arguments = [re.sub(f"(?i)^--({flags})=false$", r"--no-\1", argument) for argument in arguments]
    return tyro.cli(Args, args=arguments)


def cli() -> None:
    sys.stderr = sys.stderr or io.StringIO()  # It is None after `2>&-`, which tqdm does not support.
    try:
        main(parse_flags(sys.argv[1:]))
    except (RunError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    cli()
