"""A saved run's actor and critics, with observations and actions in the environment's units."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from threadpoolctl import threadpool_limits

from experiments import video
from experiments.errors import UsageError, require
from experiments.script_interface import ScriptInterface, convert_run_errors

MAX_EPISODE_COUNT = 10**6
DEFAULT_EPISODE_COUNT = 10  # for a run with --final-episodes 0


@dataclasses.dataclass(eq=False, repr=False)
class SavedAgent:
    """One seed's networks, as returned by `experiments.saved.load_agent`.

    The methods take one observation, or an array of them with any leading axes. For a Dict space, that is a
    dictionary of such arrays.
    """

    module: ScriptInterface
    args: Any
    state: Any
    seed: int
    task: Any
    make_rendering_task: Callable[[], Any]
    learner_env: Any  # a closed LearnerEnv, for its spaces and its normalisation
    is_offline: bool
    logged_record: dict[str, Any]  # the run's metrics record for these weights, or {}
    call_counter: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of "actor" and "critic", as the script's functions take them."""
        return self.state.agent.params

    def make_env(self) -> gymnasium.Env:
        """Return a new environment, with raw observations."""
        return self.task.make_env()

    def act(self, observations: Any, explore: bool = False) -> np.ndarray:
        """Return the evaluation policy's actions, or with `explore` samples of the training policy."""
        inputs, batch_shape = self.normalize_observations(observations)
        seed, call_index = np.uint32(self.seed), next(self.call_counter)
        actions = self.module.select_seeded_actions(self.args, self.state, inputs, seed, call_index, bool(explore))
        box = self.learner_env.action_space
        raw_actions = self.learner_env.center + self.learner_env.radius * np.asarray(actions)
        return raw_actions.astype(box.dtype).clip(box.low, box.high).reshape(*batch_shape, *box.shape)

    def q_values(self, observations: Any, actions: Any, new_critic: bool = False) -> np.ndarray:
        """Return each Q network's values, along a new first axis. `new_critic` selects OPT's online critic."""
        batch, batch_shape = self.make_batch(observations, actions)
        critic = self.get_critic(new_critic)
        values = self.module.compute_q_values(self.args, critic, batch["observations"], batch["actions"])
        return np.array(values).reshape(len(values), *batch_shape)

    def state_values(self, observations: Any, new_critic: bool = False) -> np.ndarray:
        compute_state_values: Any = getattr(self.module, "compute_state_values", None)
        require(compute_state_values, "This script has no V network: it does not define compute_state_values.")
        inputs, batch_shape = self.normalize_observations(observations)
        return np.array(compute_state_values(self.args, self.get_critic(new_critic), inputs)).reshape(batch_shape)

    def diagnostics(self, observations: Any, actions: Any) -> dict[str, float]:
        """Return the plasticity metrics, such as "critic/dormant", on this batch."""
        batch, _ = self.make_batch(observations, actions)
        batch_size = len(batch["actions"])
        require(batch_size >= 10, f"Diagnostics need at least 10 observations, not {batch_size}. A run uses 2,560.")
        with threadpool_limits(1):  # as in a run
            return self.module.compute_diagnostics(self.args, self.params, batch)

    def evaluate(self, episodes: int | None = None, episode_seed: int | None = None) -> dict[str, float]:
        """Return the "eval/" metrics. The default episodes are those of the run's final evaluation."""
        episode_count = self.resolve_episode_count(episodes)
        # The same number of environments as in the run: the batch size affects rounding, and CPR's sampling.
        env_count = min(self.task.abreast, max(episode_count, self.args.final_episodes))
        with convert_run_errors(self.module), contextlib.ExitStack() as stack:
            envs = [stack.enter_context(self.make_evaluation_env(self.task)) for _ in range(env_count)]
            return self.run_episodes(envs, episode_count, episode_seed)

    def film(
        self, path: str | Path, seconds: float | None = None, width: int | None = None, episode_seed: int | None = None
    ) -> float:
        """Record one episode in a separate environment. Returns the video's duration in seconds."""
        options = video.VideoOptions(Path(path).expanduser(), seconds, width)
        with video.run_headless():
            try:
                env = self.make_evaluation_env(self.make_rendering_task())
            except self.module.RunError as error:
                raise UsageError(f'A video needs an environment that takes render_mode="rgb_array". {error}') from error
            with env, video.record_video(env.env, options) as recorder:
                env.env = recorder
                self.run_episodes([env], 1, episode_seed)
        return recorder.duration

    def save_policy(self, path: str | Path) -> None:
        """Write these networks to `path` in the format of policy.npz."""
        env = self.learner_env
        # `export_policy` verifies the file on these observations.
        observations = env.mean + env.std * np.random.default_rng(0).normal(size=(128, env.mean.size))
        arrays = self.module.export_policy(env, self.state, observations)
        require(arrays, "policy.npz cannot describe this policy: it holds only Dense layers with ReLUs.")
        with video.write_atomically(Path(path).expanduser()) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def get_critic(self, new_critic: bool) -> dict[str, Any]:
        if not new_critic:
            return self.params["critic"]
        has_new_critic = hasattr(self.state, "new") and not self.is_offline
        require(has_new_critic, "new_critic=True needs a checkpoint of OPT from after its offline phase.")
        return self.state.new.params["critic"]

    def resolve_episode_count(self, episodes: int | None) -> int:
        if episodes is None:
            episodes = self.args.final_episodes or DEFAULT_EPISODE_COUNT
        is_valid = 1 <= episodes <= MAX_EPISODE_COUNT
        require(is_valid, f"--episodes must be from 1 to {MAX_EPISODE_COUNT:,}, not {episodes}.")
        return episodes

    def make_evaluation_env(self, task: Any) -> Any:
        make_env = task.make_eval_env or task.make_env
        return self.module.LearnerEnv(self.args, make_env, self.learner_env.mean, self.learner_env.std)

    def run_episodes(self, envs: list[Any], episode_count: int, episode_seed: int | None) -> dict[str, float]:
        seed = self.seed if episode_seed is None else episode_seed
        require(0 <= seed < 2**32, f"--episode-seed must be from 0 to {2**32 - 1}, not {seed}.")
        try:
            metrics = self.module.evaluate_policy(self.args, self.state, seed, envs, self.task.score, episode_count, [])
        except UsageError, OSError:
            raise
        except Exception as error:  # The environment of a run without a simulator cannot be stepped.
            raise UsageError(f"Evaluation in {self.args.env} raised {error!r}.") from error
        return {name: np.asarray(value).item() for name, value in metrics.items()}

    def normalize_observations(self, observations: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the networks' inputs, one row per observation, and the leading axes of `observations`."""
        matrix, batch_shape = flatten_to_matrix("observations", self.learner_env.original_space, observations)
        return self.learner_env.normalize_observations(matrix), batch_shape

    def make_batch(self, observations: Any, actions: Any) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
        env = self.learner_env
        inputs, batch_shape = self.normalize_observations(observations)
        actions, action_batch_shape = flatten_to_matrix("actions", env.action_space, actions)
        require(
            batch_shape == action_batch_shape,
            f"Each observation needs one action, but their leading axes are {batch_shape} and {action_batch_shape}.",
        )
        return {"observations": inputs, "actions": np.float32((actions - env.center) / env.radius)}, batch_shape


def flatten_to_matrix(name: str, space: Any, values: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """Flatten each element of `space` in `values` to one row. Also returns the leading axes of `values`."""
    if isinstance(space, gymnasium.spaces.Dict):
        has_keys = isinstance(values, Mapping) and all(key in values for key in space)
        require(has_keys, f"The {name} must be a dictionary with the keys {list(space)}.")
        parts = [flatten_to_matrix(f"{name}[{key!r}]", subspace, values[key]) for key, subspace in space.items()]
        matrices, batch_shapes = zip(*parts)
        require(len(set(batch_shapes)) == 1, f"The entries of the {name} differ in their leading axes: {batch_shapes}.")
        return np.concatenate(matrices, axis=1), batch_shapes[0]

    require(space.shape is not None, f"The {name} are in a {type(space).__name__} space, which has no array shape.")
    array = np.asarray(values)
    batch_shape = array.shape[: array.ndim - len(space.shape)]
    is_valid = array.shape == batch_shape + space.shape and array.dtype.kind in "biuf"
    require(is_valid, f"The {name} must be numbers whose shape ends in {space.shape}, not {array.dtype} {array.shape}.")
    elements = array.reshape(math.prod(batch_shape), *space.shape)
    if not isinstance(space, gymnasium.spaces.Box):
        require(all(element in space for element in elements), f"The {name} must be in {space}.")
        elements = np.array([gymnasium.spaces.flatten(space, element) for element in elements])
    return elements.reshape(len(elements), gymnasium.spaces.flatdim(space)), batch_shape
