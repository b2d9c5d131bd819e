"""D4RL's environments: observations, rewards, resets and terminations.

A copy or a pickle of an environment holds its complete state, and continues the original's episode.
"""

import copy
import math
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.spaces import Box

from d4rl_lite.physics import build_model, find_cell_centers, step_with_legacy_rk4

StepResult = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]


class D4RLEnv(MujocoEnv):
    """The base class. Keyword arguments are those of `MujocoEnv`, such as `render_mode`."""

    # A class attribute, since `gymnasium.make` reads it before it builds an environment.
    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"]}
    xml_name: str
    frame_skip: int
    reset_noise: float
    gaussian_reset_velocity: bool
    maze: str | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(self.xml_name, self.frame_skip, observation_space=None, **kwargs)
        self.observation_space = Box(-np.inf, np.inf, self._get_obs().shape, np.float64)

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = copy.copy(build_model(self.xml_name, self.maze))
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.height)
        self.metadata = self.metadata | {"render_fps": round(1 / (model.opt.timestep * self.frame_skip))}
        return model, mujoco.MjData(model)

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.data.qpos, self.data.qvel])

    def reset_model(self) -> np.ndarray:
        noise = self.reset_noise
        positions = self.init_qpos + self.np_random.uniform(-noise, noise, self.model.nq)
        if self.gaussian_reset_velocity:
            velocities = noise * self.np_random.standard_normal(self.model.nv)
        else:
            velocities = self.np_random.uniform(-noise, noise, self.model.nv)
        # MuJoCo 2.1 normalised the ant's noisy quaternion before it was observed. Current versions do not.
        mujoco.mj_normalizeQuat(self.model, positions)
        self.set_state(positions, velocities)
        return self._get_obs()

    def _step_physics(self) -> None:
        # Not `do_simulation`, which also computes contact forces that no task here reads.
        mujoco.mj_step(self.model, self.data, self.frame_skip)

    def _apply_action(self, action: np.ndarray) -> np.ndarray:
        """Clip `action` to [-1, 1] as D4RL does, simulate one step, and return the clipped action."""
        clipped_action = np.asarray(action, np.float64).clip(-1.0, 1.0)
        # On a NaN, MuJoCo would zero the action, write a log file into the current directory and continue.
        if clipped_action.shape != self.action_space.shape or math.isnan(clipped_action.sum()):
            raise ValueError(f"An action must be {self.model.nu} numbers, none of them NaN, not {action!r}.")
        self.data.ctrl[:] = clipped_action
        self._step_physics()
        if self.render_mode == "human":
            self.render()
        return clipped_action


class PlanarLocomotionEnv(D4RLEnv):
    """A planar robot that is rewarded for its forward velocity, as in Gymnasium's v4 tasks."""

    # The defaults are those that Hopper and Walker2d share.
    frame_skip = 4
    reset_noise = 5e-3
    gaussian_reset_velocity = False
    control_cost = 1e-3
    alive_bonus = 1.0
    velocity_clip = 10.0

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[1:], self.data.qvel.clip(-self.velocity_clip, self.velocity_clip)])

    def _is_terminated(self) -> bool:
        return False

    def step(self, action: np.ndarray) -> StepResult:
        x_before = self.data.qpos[0]
        clipped_action = self._apply_action(action)
        x_after = self.data.qpos[0]
        velocity = (x_after - x_before) / self.dt
        reward = velocity + self.alive_bonus - self.control_cost * clipped_action.dot(clipped_action)
        return self._get_obs(), reward, self._is_terminated(), False, {"x_position": x_after, "x_velocity": velocity}


class HalfCheetah(PlanarLocomotionEnv):
    xml_name = "half_cheetah.xml"
    frame_skip = 5
    reset_noise = 0.1
    gaussian_reset_velocity = True
    control_cost = 0.1
    alive_bonus = 0.0
    velocity_clip = math.inf


class Hopper(PlanarLocomotionEnv):
    xml_name = "hopper.xml"

    def _is_terminated(self) -> bool:
        _, height, angle, *joints = self.data.qpos.tolist()
        max_magnitude = max(map(abs, joints + self.data.qvel.tolist()))
        return not (height > 0.7 and abs(angle) < 0.2 and max_magnitude < 100.0)


class Walker2d(PlanarLocomotionEnv):
    xml_name = "walker2d.xml"

    def _is_terminated(self) -> bool:
        height, angle = self.data.qpos[1:3].tolist()
        return not (0.8 < height < 2.0 and abs(angle) < 1.0)


class AntMaze(D4RLEnv):
    """Within 0.5 of `target_goal`, the reward is 1 and the episode terminates. Falling does not terminate it."""

    xml_name = "ant.xml"
    frame_skip = 5
    reset_noise = 0.1
    gaussian_reset_velocity = True

    def __init__(self, maze: str, **kwargs: Any) -> None:
        self.maze = maze
        self.goal_cell = np.array(find_cell_centers(maze, "G")[0])
        self.target_goal = self.goal_cell.copy()
        super().__init__(**kwargs)

    def reset_model(self) -> np.ndarray:
        self.target_goal = self.goal_cell + self.np_random.uniform(0.0, 1.0, 2) + self.np_random.uniform(0.0, 0.5, 2)
        return super().reset_model()

    def _step_physics(self) -> None:
        step_with_legacy_rk4(self.model, self.data, self.frame_skip)

    def step(self, action: np.ndarray) -> StepResult:
        self._apply_action(action)
        observation = self._get_obs()
        is_at_goal = math.dist(observation[:2], self.target_goal) <= 0.5
        return observation, float(is_at_goal), is_at_goal, False, {}
