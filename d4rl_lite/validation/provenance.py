"""Find evidence that data comes from another environment. Each `find_` function returns its reasons as phrases."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from d4rl_lite.formats.d4rl import OBSERVATION_KEYS
from d4rl_lite.formats.minari_specs import compare_spec
from d4rl_lite.indexing import sample_indices
from d4rl_lite.trees import Arrays, flatten_tree
from d4rl_lite.validation.spaces import find_rows_out_of_bounds

MAX_OUT_OF_BOUNDS_FRACTION = 0.2
REPLAY_COUNT = 60
MAX_REPLAY_MISMATCH_FRACTION = 0.15
# The error of a replayed step: far above that of rounding, and below that of another version of the robot.
REPLAY_TOLERANCE = 3e-3
FLOAT16_REPLAY_TOLERANCE = 0.2


def find_spec_mismatches(minari_metadata: Mapping[str, Any], env: Any) -> list[str]:
    """`env` may match either the recording environment or the evaluation environment."""
    keys = [key for key in ("env_spec", "eval_env_spec") if key in minari_metadata]
    differences = [compare_spec(minari_metadata[key], env) for key in keys]
    return differences[0] if differences and all(differences) else []


def find_bound_violations(data: Arrays, env: Any) -> list[str]:
    indices = sample_indices(np.arange(len(data["rewards"])))
    observations = flatten_tree("observations", data["observations"])
    reasons = []
    for path, space in flatten_tree("observations", env.observation_space).items():
        if isinstance(space, spaces.Box):
            fraction = find_rows_out_of_bounds(observations[path][indices], space).mean()
            if fraction > MAX_OUT_OF_BOUNDS_FRACTION:
                reasons.append(f"{fraction:.0%} of the rows of '{path}' are outside its bounds")
    return reasons


def find_dynamics_mismatches(data: Arrays, env: Any) -> list[str]:
    """Replay sampled transitions in a D4RL environment, whose observation determines its dynamics."""
    robot = env.unwrapped
    if robot.maze:
        # The data's goals are unknown, but the reward of a non-terminal transition is always 0.
        robot.target_goal = np.full(2, np.inf)
    observations = data["observations"]
    indices = sample_indices(np.flatnonzero(~data["terminals"]))
    # A clipped velocity cannot be recovered, and MuJoCo writes a log file if a state is extremely large.
    velocities = observations[indices, -robot.model.nv :]
    indices = indices[(np.abs(velocities) != getattr(robot, "velocity_clip", np.inf)).all(axis=1)]
    indices = sample_indices(indices[np.abs(observations[indices]).max(axis=1) < 1e3], REPLAY_COUNT)
    if len(indices) == 0:
        return []
    errors = np.array([compute_replay_errors(robot, data, index) for index in indices])
    is_float16 = any(np.array_equal(np.float16(data[key][indices]), data[key][indices]) for key in OBSERVATION_KEYS)
    tolerance = FLOAT16_REPLAY_TOLERANCE if is_float16 else REPLAY_TOLERANCE
    for quantity, quantity_errors in zip(("next observation", "reward"), errors.T):
        large_errors = quantity_errors[quantity_errors > tolerance]
        if len(large_errors) > MAX_REPLAY_MISMATCH_FRACTION * len(indices):
            return [
                f"{len(large_errors)} of {len(indices)} replayed transitions give a different {quantity} "
                f"(median error: {np.median(large_errors):.2g})"
            ]
    return []


def compute_replay_errors(robot: Any, data: Arrays, index: int) -> tuple[float, float]:
    """Return the largest error in the next observation, and the error in the reward."""
    model = robot.model
    observation = data["observations"][index]
    state = np.zeros(model.nq + model.nv)
    state[-len(observation) :] = observation  # The planar robots do not observe their x position.
    robot.set_state(state[: model.nq], state[model.nq :])
    next_observation, reward, *_ = robot.step(data["actions"][index])
    return np.abs(next_observation - data["next_observations"][index]).max(), abs(reward - data["rewards"][index])
