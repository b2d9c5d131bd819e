"""REFIT on a two-peak bandit: Figure 1 of the paper, and a minimal implementation of the method.

IQL is pre-trained on actions around the low peak, then fine-tuned online in three arms: unchanged, with expert
data added, and after REFIT, which distils the actor into a reinitialised, partly frozen one. Reinitialisation also
restores the large initial standard deviation, so `--controls` adds two arms that separate exploration from plasticity.

REFIT: https://arxiv.org/abs/2609.33127    IQL: https://arxiv.org/abs/2110.06169

    python bandit2d.py --controls
"""

import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import tyro
from filelock import FileLock, Timeout
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Args:
    """Train IQL on a two-peak bandit, fine-tune it with and without REFIT, and plot the paper's Figure 1."""

    seed: tuple[int, ...] = (0,)
    """One seed or several (--seed 0 1 2), trained together."""
    offline_steps: int = 1_000_000
    """Updates on the offline data, shared by all arms."""
    distill_steps: int = 100_000
    """Updates of REFIT's student."""
    online_steps: int = 20_000
    """Environment steps in each arm, with one update after each."""
    freeze_ratio: float = 0.5
    """The fraction of each layer's units that stay at their initial values during distillation (rho)."""
    controls: bool = False
    """Add two arms: IQL with only its log-std reset, and REFIT with the teacher's std copied."""
    run_dir: Path | None = None
    """Output directory. Default: runs/bandit2d-HASH, where HASH covers the settings and this file."""


# The paper gives no constants for its bandit. These were chosen before any experiment was run.
LOW_PEAK, LOW_HEIGHT = (-0.5, -0.5), 0.5
HIGH_PEAK, HIGH_HEIGHT = (0.5, 0.5), 1.0
PEAK_WIDTH = 0.25
OFFLINE_SIZE, EXPERT_SIZE, DATA_STD = 1000, 100, 0.15
STATE = (1.0,)  # Not zero: with zero biases every pre-activation would be zero, and no hidden unit could learn.
ACTOR_WIDTH, CRITIC_WIDTH, BATCH_SIZE = 64, 32, 64
ADAM, TARGET_RATE = optax.adam(learning_rate=3e-4), 0.005
EXPECTILE, TEMPERATURE, MAX_WEIGHT = 0.9, 10.0, 100.0
CURVE_POINT_COUNT = 100

Params = dict[str, Any]


# The bandit


class Batch(NamedTuple):
    actions: Array  # (batch, 2), in [-1, 1]
    rewards: Array  # (batch,)


def compute_reward(actions: Array) -> Array:
    """The maximum of two Gaussian functions: (..., 2) -> (...)."""

    def compute_gaussian(peak: tuple[float, float]) -> Array:
        return jnp.exp(-jnp.square(actions - jnp.array(peak)).sum(-1) / (2 * PEAK_WIDTH**2))

    return jnp.maximum(LOW_HEIGHT * compute_gaussian(LOW_PEAK), HIGH_HEIGHT * compute_gaussian(HIGH_PEAK))


def make_data() -> Batch:
    """Return the offline samples followed by the expert samples. Both are independent of the seed."""
    peaks = np.repeat([LOW_PEAK, HIGH_PEAK], [OFFLINE_SIZE, EXPERT_SIZE], axis=0)
    actions = jnp.clip(peaks + DATA_STD * jax.random.normal(jax.random.key(0), peaks.shape), -1, 1)
    return Batch(actions, compute_reward(actions))


# Networks. There is one state, so the actor and V run once per batch, not once per sample.


class MLP(nn.Module):
    width: int
    output_size: int

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """Return the output, and the fraction of active hidden units (FAU, Eq. 1)."""
        dense = partial(nn.Dense, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))
        first_preactivation = dense(self.width)(inputs)
        second_preactivation = dense(self.width)(nn.relu(first_preactivation))
        fau = (jnp.stack([first_preactivation, second_preactivation]) > 0).mean()
        return dense(self.output_size)(nn.relu(second_preactivation)), fau


def init_layers(network: MLP, key: Array, input_size: int) -> Params:
    """Initialise one seed at a time even under vmap: batched QR factorisations can deadlock XLA's CPU threads."""
    return jax.custom_batching.sequential_vmap(lambda key: network.init(key, jnp.zeros(input_size))["params"])(key)


def init_actor(key: Array) -> Params:
    return {"layers": init_layers(MLP(ACTOR_WIDTH, 2), key, len(STATE)), "log_std": jnp.zeros(2)}


def apply_actor(actor: Params) -> tuple[Array, Array, Array]:
    """Return the Gaussian's mean (2,) and standard deviation (2,), and the actor's FAU."""
    output, fau = MLP(ACTOR_WIDTH, 2).apply({"params": actor["layers"]}, jnp.array(STATE))
    return jnp.tanh(output), jnp.exp(jnp.clip(actor["log_std"], -5, 2)), jnp.asarray(fau)


def apply_critic(layers: Params, inputs: Array) -> Array:
    return MLP(CRITIC_WIDTH, 1).apply({"params": layers}, inputs)[0][..., 0]


def compute_q_values(q_params: list[Params], actions: Array) -> Array:
    """Return both Q networks' values: (batch, 2) -> (2, batch)."""
    inputs = jnp.concatenate([jnp.tile(jnp.array(STATE), (len(actions), 1)), actions], axis=1)
    return jnp.stack([apply_critic(layers, inputs) for layers in q_params])


# IQL


class Agent(NamedTuple):
    actor: Params
    critics: Params  # "q": the two Q networks; "value": V
    target_q: list[Params]
    actor_optimizer_state: optax.OptState
    critic_optimizer_state: optax.OptState
    buffer: Batch
    buffer_size: Array  # Only indices below `buffer_size` are sampled.


def init_agent(key: Array, buffer: Batch) -> Agent:
    actor_key, value_key, *q_keys = jax.random.split(key, 4)
    actor = init_actor(actor_key)
    network = MLP(CRITIC_WIDTH, 1)
    q_params = [init_layers(network, q_key, len(STATE) + 2) for q_key in q_keys]
    critics = {"q": q_params, "value": init_layers(network, value_key, len(STATE))}
    return Agent(actor, critics, q_params, ADAM.init(actor), ADAM.init(critics), buffer, jnp.int32(OFFLINE_SIZE))


def compute_iql_loss(actor: Params, critics: Params, target_q: list[Params], batch: Batch) -> Array:
    """Return the sum of the losses of V, Q and the actor. Each has a gradient for its own network only."""
    advantages = compute_q_values(target_q, batch.actions).min(0) - apply_critic(critics["value"], jnp.array(STATE))
    value_loss = (jnp.where(advantages > 0, EXPECTILE, 1 - EXPECTILE) * advantages**2).mean()
    # An episode is one action, so Q's target is the reward, with nothing to bootstrap from.
    q_loss = jnp.square(compute_q_values(critics["q"], batch.actions) - batch.rewards).sum(0).mean()
    mean, std, _ = apply_actor(actor)
    weights = jax.lax.stop_gradient(jnp.minimum(jnp.exp(TEMPERATURE * advantages), MAX_WEIGHT))
    actor_loss = -(weights * jax.scipy.stats.norm.logpdf(batch.actions, mean, std).sum(-1)).mean()
    return value_loss + q_loss + actor_loss


def apply_gradients(params: Params, gradient: Params, optimizer_state: optax.OptState) -> tuple[Any, optax.OptState]:
    updates, optimizer_state = ADAM.update(gradient, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state


def update_agent(agent: Agent, key: Array) -> Agent:
    indices = jax.random.randint(key, (BATCH_SIZE,), 0, agent.buffer_size)
    batch = Batch(agent.buffer.actions[indices], agent.buffer.rewards[indices])
    actor_gradient, critic_gradient = jax.grad(compute_iql_loss, (0, 1))(
        agent.actor, agent.critics, agent.target_q, batch
    )
    actor, actor_optimizer_state = apply_gradients(agent.actor, actor_gradient, agent.actor_optimizer_state)
    critics, critic_optimizer_state = apply_gradients(agent.critics, critic_gradient, agent.critic_optimizer_state)
    target_q: Any = optax.incremental_update(critics["q"], agent.target_q, TARGET_RATE)
    return Agent(
        actor, critics, target_q, actor_optimizer_state, critic_optimizer_state, agent.buffer, agent.buffer_size
    )


def run_online_step(agent: Agent, key: Array) -> Agent:
    action_key, batch_key = jax.random.split(key)
    mean, std, _ = apply_actor(agent.actor)
    action = jnp.clip(mean + std * jax.random.normal(action_key, (2,)), -1, 1)
    actions, rewards = agent.buffer
    buffer = Batch(actions.at[agent.buffer_size].set(action), rewards.at[agent.buffer_size].set(compute_reward(action)))
    return update_agent(agent._replace(buffer=buffer, buffer_size=agent.buffer_size + 1), batch_key)


# REFIT


def make_freeze_mask(key: Array, actor: Params, ratio: float) -> Params:
    """True for the kernel columns and biases of floor(ratio * unit_count) random units per layer (Appendix B.2)."""
    layers = {}
    for index, (name, layer) in enumerate(sorted(actor["layers"].items())):
        unit_count = layer["bias"].size
        frozen_count = math.floor(round(ratio * unit_count, 9))  # Unrounded, 0.29 * 100 is 28.999...
        frozen = jax.random.permutation(jax.random.fold_in(key, index), unit_count) < frozen_count
        layers[name] = {"kernel": jnp.broadcast_to(frozen, layer["kernel"].shape), "bias": frozen}
    return {"layers": layers, "log_std": jnp.zeros(2, bool)}


def distill_actor(teacher: Params, key: Array, ratio: float, steps: int) -> Params:
    """Distil the teacher's mean action into a reinitialised, partly frozen student (Eq. 3). log_std is not trained."""
    student_key, mask_key = jax.random.split(key)
    student = init_actor(student_key)
    freeze_mask = make_freeze_mask(mask_key, student, ratio)
    teacher_action = apply_actor(teacher)[0]

    def update_student(_: Array, state: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        student, optimizer_state = state
        gradient = jax.grad(lambda student: jnp.square(apply_actor(student)[0] - teacher_action).sum())(student)
        gradient = jax.tree.map(lambda frozen, leaf: jnp.where(frozen, 0, leaf), freeze_mask, gradient)
        return apply_gradients(student, gradient, optimizer_state)

    return jax.lax.fori_loop(0, steps, update_student, (student, ADAM.init(student)))[0]


def init_online_agents(agent: Agent, student: Params) -> dict[str, Agent]:
    """Return each arm's initial online state. All keep the critics and reset the actor's optimiser."""
    agent = agent._replace(actor_optimizer_state=ADAM.init(agent.actor))
    return {
        "IQL": agent,
        # The expert samples follow the offline samples in the buffer. The other arms overwrite them before sampling.
        "IQL + expert data": agent._replace(buffer_size=agent.buffer_size + EXPERT_SIZE),
        "IQL + REFIT": agent._replace(actor=student),
        "IQL + std reset": agent._replace(actor=agent.actor | {"log_std": student["log_std"]}),
        "IQL + REFIT with teacher's std": agent._replace(actor=student | {"log_std": agent.actor["log_std"]}),
    }


# The three phases. From here on, agents and keys have a leading axis of seeds.

StepFunction = Callable[[Agent, Array], Agent]


@partial(jax.jit, static_argnums=0)
def run_steps(step_function: StepFunction, agents: Agent, keys: Array, start: int, stop: int) -> Agent:
    def run_seed(agent: Agent, key: Array) -> Agent:
        def run_step(step: Array, agent: Agent) -> Agent:
            return step_function(agent, jax.random.fold_in(key, step))

        return jax.lax.fori_loop(start, stop, run_step, agent)

    return jax.vmap(run_seed)(agents, keys)


@jax.jit
@jax.vmap
def compute_metrics(actor: Params) -> dict[str, Array]:
    mean, std, fau = apply_actor(actor)
    return {"return": compute_reward(mean), "fau": fau, "std": std.mean(), "action_x": mean[0], "action_y": mean[1]}


def run_phase(
    name: str, step_function: StepFunction, steps: int, agents: Agent, keys: Array, args: Args
) -> tuple[Agent, pd.DataFrame]:
    """Run exactly `steps` steps. Record the actor's metrics at step 0 and at equal intervals up to `steps`."""
    curve = []
    start = 0
    with tqdm(desc=name, total=steps, disable=None) as progress:
        for stop in sorted({steps * point // CURVE_POINT_COUNT for point in range(CURVE_POINT_COUNT + 1)}):
            agents = run_steps(step_function, agents, keys, start, stop)
            metrics = jax.device_get(compute_metrics(agents.actor))
            curve.append(pd.DataFrame({"arm": name, "seed": args.seed, "step": stop, **metrics}))
            progress.update(stop - start)
            start = stop
    return agents, pd.concat(curve)


def train(args: Args) -> pd.DataFrame:
    """Algorithm 1. Returns a row per arm, seed and measured step; the shared first phase is the arm "offline"."""
    keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), 4))(np.array(args.seed, np.uint32))
    init_keys, offline_keys, refit_keys, online_keys = keys.T
    data = make_data()
    padding = (0, args.online_steps)  # Capacity for the online samples.
    buffer = Batch(jnp.pad(data.actions, (padding, (0, 0))), jnp.pad(data.rewards, padding))
    agents = jax.jit(jax.vmap(init_agent, (0, None)))(init_keys, buffer)

    agents, curve = run_phase("offline", update_agent, args.offline_steps, agents, offline_keys, args)
    distill = partial(distill_actor, ratio=args.freeze_ratio, steps=args.distill_steps)
    students = jax.jit(jax.vmap(distill))(agents.actor, refit_keys)
    arms = jax.vmap(init_online_agents)(agents, students)
    curves = [curve]
    arm_names = list(ARM_STYLES) if args.controls else list(ARM_STYLES)[:3]
    for name in arm_names:
        # All arms use the same RNG keys (common random numbers), which reduces the variance of their differences.
        _, curve = run_phase(name, run_online_step, args.online_steps, arms[name], online_keys, args)
        curves.append(curve)
    return pd.concat(curves, ignore_index=True)


# Results

# Okabe and Ito's colour-blind-safe palette, and a line style and marker for each arm. The controls come last.
ARM_STYLES: dict[str, dict[str, Any]] = {
    "IQL": {"color": "#0072B2", "linestyle": "-", "marker": "s"},
    "IQL + expert data": {"color": "#E69F00", "linestyle": "-.", "marker": "^"},
    "IQL + REFIT": {"color": "#009E73", "linestyle": "-", "marker": "o"},
    "IQL + std reset": {"color": "#000000", "linestyle": "--", "marker": "x"},
    "IQL + REFIT with teacher's std": {"color": "#CC79A7", "linestyle": ":", "marker": "+"},
}


def summarize_curves(curves: pd.DataFrame) -> pd.DataFrame:
    """Return a row per arm and seed. "before" is the end of the offline phase, and "after" is online step 0."""
    before = curves[curves.arm == "offline"].groupby("seed").last()
    online = curves[curves.arm != "offline"]
    on_peak = np.hypot(online.action_x - HIGH_PEAK[0], online.action_y - HIGH_PEAK[1]) < PEAK_WIDTH
    runs = online.assign(on_peak=on_peak, peak_step=online.step.where(on_peak)).groupby(["arm", "seed"], sort=False)
    results = pd.DataFrame({"high_peak": runs.on_peak.last(), "steps_to_peak": runs.peak_step.min()})
    for metric in ("return", "fau", "std"):
        results[f"{metric}_before"] = before[metric].reindex(results.index, level="seed")
        results[f"{metric}_after"] = runs[metric].first(skipna=False)
        results[f"{metric}_final"] = runs[metric].last(skipna=False)
    return results


def format_table(results: pd.DataFrame) -> str:
    """Format each arm's mean over seeds, with the sample standard deviation if there are several."""

    def format_mean_and_std(values: pd.Series, digits: int = 3) -> str:
        return " +- ".join(f"{part:.{digits}f}" for part in (values.mean(), values.std()) if pd.notna(part)) or "-"

    arms = results.groupby("arm", sort=False)
    table = arms[["return_final", "fau_before", "fau_after", "fau_final"]].agg(format_mean_and_std)
    table.insert(1, "high_peak", arms.high_peak.agg(lambda on_peak: f"{on_peak.sum()}/{len(on_peak)}"))
    table.insert(2, "steps_to_peak", arms.steps_to_peak.agg(format_mean_and_std, digits=0))
    return table.to_string(index_names=False)


def plot_figure(curves: pd.DataFrame, args: Args) -> Figure:
    figure = Figure(figsize=(12, 4.2), dpi=130, layout="constrained")
    action_axes, fau_axes, return_axes = figure.subplots(1, 3)
    grid = np.linspace(-1, 1, 201)
    grid_rewards = compute_reward(jnp.stack(np.meshgrid(grid, grid), axis=-1))
    contours = action_axes.contourf(grid, grid, grid_rewards, np.linspace(0, 1, 11), cmap="Greys", vmax=1.8)
    figure.colorbar(contours, label="reward", shrink=0.8)
    action_axes.scatter(*make_data().actions[:OFFLINE_SIZE].T, s=3, color="#56B4E9", alpha=0.5, label="offline data")
    action_axes.set(title=f"(a) Mean action's path, seed {args.seed[0]}", xlabel="action x", ylabel="action y")

    for index, (name, curve) in enumerate(curves.groupby("arm", sort=False)):
        style = ARM_STYLES.get(name, {"color": "0.45"})
        for axes, metric in ((fau_axes, "fau"), (return_axes, "return")):
            band = curve.groupby("step")[metric].agg(["mean", "min", "max"])
            # Each phase gets half of the axis: on one scale the online phase would be 2% of it.
            position = band.index / max(band.index[-1], 1)
            if name == "offline":
                position -= 1
            axes.plot(position, band["mean"], markevery=(4 * index, 20), **style)  # Staggered, as curves coincide.
            axes.fill_between(position, band["min"], band["max"], color=style["color"], alpha=0.12, linewidth=0)
        if name != "offline":
            path = curve[curve.seed == args.seed[0]]
            action_axes.plot(path.action_x, path.action_y, markevery=[-1], markersize=13 - index, label=name, **style)

    title_suffix = f", mean and range of {len(args.seed)} seeds" if len(args.seed) > 1 else ""
    fau_axes.set(title=f"(b) Actor FAU{title_suffix}", ylabel="fraction of active units", ylim=(-0.01, None))
    return_axes.set(title=f"(c) Return{title_suffix}", ylabel="reward of the mean action", ylim=(0, 1.05))
    for axes in (fau_axes, return_axes):
        axes.axvline(0, color="0.3", linestyle="--", linewidth=0.8)
        axes.text(0.49, 0.97, "online phase starts", transform=axes.transAxes, ha="right", va="top", color="0.3")
        axes.set(xlabel="offline updates  |  online steps", xlim=(-1, 1))
        axes.set_xticks([-1, 0, 1], ["0", f"{args.offline_steps:,}", f"+{args.online_steps:,}"])
    figure.legend(loc="outside lower center", ncols=6, frameon=False, handlelength=3)
    return figure


# The run directory


class UsageError(Exception):
    """Invalid settings, which `cli` reports without a traceback."""


def check_args(args: Args) -> None:
    if not 1 <= len(args.seed) <= 100 or len(set(args.seed)) < len(args.seed):
        raise UsageError("--seed takes 1 to 100 distinct seeds")
    limits = dict(seed=2**32 - 1, offline_steps=10**7, distill_steps=10**7, online_steps=200_000, freeze_ratio=1)
    for name, limit in limits.items():
        for value in args.seed if name == "seed" else [getattr(args, name)]:
            if not 0 <= value <= limit:
                raise UsageError(f"--{name.replace('_', '-')} must be from 0 to {limit:,}, not {value}")


def prepare_run_directory(args: Args) -> Path:
    """Create the run directory, or check that its config.json matches `args` and the hash of this file."""
    config = dataclasses.asdict(args) | {"seed": list(args.seed), "freeze_ratio": float(args.freeze_ratio)}
    config["script_sha256"] = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    del config["run_dir"]
    config_text = json.dumps(config, indent=2) + "\n"
    config_hash = hashlib.sha256(config_text.encode()).hexdigest()[:12]
    run_directory = Path(args.run_dir or f"runs/bandit2d-{config_hash}")
    run_directory.mkdir(parents=True, exist_ok=True)
    if not any(run_directory.iterdir()):
        with open(run_directory / "config.json", "x") as file:  # "x": exclusive creation, for concurrent runs.
            file.write(config_text)
    try:
        stored = dict(json.loads((run_directory / "config.json").read_bytes()))
    except FileNotFoundError, TypeError, ValueError:
        message = f"{run_directory} is not empty and has no readable config.json; choose another --run-dir"
        raise UsageError(message) from None
    changes = [f"{name} was {stored.get(name)}, now {new}" for name, new in config.items() if stored.get(name) != new]
    if changes:
        raise UsageError(
            f"{run_directory} contains a run with other settings ({'; '.join(changes)}); choose another --run-dir"
        )
    return run_directory


def main(args: Args) -> Path:
    """Train unless curves.csv exists, then write the results. Return the run directory."""
    check_args(args)
    run_directory = prepare_run_directory(args)
    with FileLock(run_directory / ".lock", blocking=False):
        if not (run_directory / "curves.csv").exists():
            train(args).to_csv(run_directory / "curves.partial", index=False)
            (run_directory / "curves.partial").replace(run_directory / "curves.csv")
        curves = pd.read_csv(run_directory / "curves.csv")
        results = summarize_curves(curves)
        results.to_csv(run_directory / "results.csv", float_format="%.6g")
        plot_figure(curves, args).savefig(run_directory / "figure1.png")
    print(f"{format_table(results)}\n\nThe figure and CSV files are in {run_directory}")
    return run_directory


def cli() -> None:
    try:
        main(tyro.cli(Args))
    except Timeout as error:
        sys.exit(f"error: another run is still writing to {Path(error.lock_file).parent}")
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    cli()
