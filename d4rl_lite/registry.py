"""D4RL's tasks: each one's environment, file and reference returns."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from d4rl_lite.errors import DatasetError

# SHA-256 of each task's file, as TensorFlow Datasets records it.
CHECKSUMS = {
    "antmaze-large-diverse-v2": "84f775eb7956ea9cc766704710dc520a8ab357adc7522ade47f556f0e335e284",
    "antmaze-large-play-v2": "6d353df2457829925d7f9d4b0215587469908bd57478ea76f16417cfa944f471",
    "antmaze-medium-diverse-v2": "ad9dcbac05d1f8744a7a216083f513662f43f64f28a4a5eb225e9811902dfae7",
    "antmaze-medium-play-v2": "c9fec1c1daad97c71d61bd47f4ccc9f74faa855b8a2d2e8107d5378018827e5b",
    "antmaze-umaze-diverse-v2": "c771dd63963cd7d9f55f24a6d809064f6b82250a6aeac4c9d13f9a1d06e8c932",
    "antmaze-umaze-v2": "5ef15257771c50ef4d23c7de001750e96c8bb5d9b6a5e4a821dcfb3065fbd130",
    "halfcheetah-expert-v2": "d9fe53bb994eb1e20a99b4fa3412cd76a1bb7966a7ff55e0fcbdd6081bd2965f",
    "halfcheetah-full-replay-v2": "27fdf7ea86e5a2cbd24d611ae9e703c86ec2e8e52823abc69dd9af6afb3a36c0",
    "halfcheetah-medium-expert-v2": "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06",
    "halfcheetah-medium-replay-v2": "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683",
    "halfcheetah-medium-v2": "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0",
    "halfcheetah-random-v2": "25407aef85b5d16c0f36b4149341edb4acc6a9e88c1db529b2de19e7464874ba",
    "hopper-expert-v2": "01aa219a5f8eea5e639eccdc636ec2bf40e317159a95cf4bf6e985f16909941b",
    "hopper-full-replay-v2": "56baf95963c51c1e964049a974566c50ba80f289390565523e60c0ba83e0982e",
    "hopper-medium-expert-v2": "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26",
    "hopper-medium-replay-v2": "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b",
    "hopper-medium-v2": "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0",
    "hopper-random-v2": "63103ef7059db4c0819bd054f4e83ff339030b50bcdb46bdbe50385f234b5054",
    "walker2d-expert-v2": "2985dc3d436a8baa10e8f43f946fe1d7c6337a4e4fbc65def70618093b18c59a",
    "walker2d-full-replay-v2": "f2720f9d27b2acef6ec9a7d9ad3b80b6c2078ad4467cee668a81e3b3c80bcf2a",
    "walker2d-medium-expert-v2": "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04",
    "walker2d-medium-replay-v2": "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db",
    "walker2d-medium-v2": "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda",
    "walker2d-random-v2": "4e863bb6090cf4a461548bd470564b32f1ae5b32ef3085f816b2ede7f092e7fa",
}

# The environment's class, and the returns of a random and of an expert policy.
ROBOTS = {
    "halfcheetah": ("HalfCheetah", -280.178953, 12135.0),
    "hopper": ("Hopper", -20.272305, 3234.3),
    "walker2d": ("Walker2d", 1.629008, 4592.3),
    "antmaze": ("AntMaze", 0.0, 1.0),
}
MAZE_NAMES_IN_FILES = {"umaze": "u", "medium": "big", "large": "hardest"}

# The first component of each unsupported D4RL name, and a pattern for the rest.
ADROIT_FAMILIES = ("pen", "door", "hammer", "relocate")
UNSUPPORTED_FAMILIES = dict.fromkeys(ADROIT_FAMILIES, "human|cloned|expert") | {
    "maze2d": "(open|umaze|medium|large)(-dense)?",
    "kitchen": "complete|partial|mixed",
    "ant": "(random|medium|expert|full).*",
    "bullet": ".+",
    "carla": "(lane|town).*",
    "flow": "(ring|merge).*",
    "minigrid": "fourrooms(-random)?",
}
MINARI_FAMILIES = {family: family for family in (*ADROIT_FAMILIES, "kitchen")} | {"maze2d": "pointmaze"}


class TaskSpec(NamedTuple):
    entry_point: str
    env_kwargs: dict[str, str]
    max_episode_steps: int
    server_directory: str  # on D4RL's server
    file_name: str
    sha256: str
    random_return: float
    expert_return: float


def build_task_spec(name: str) -> TaskSpec:
    robot, *variant, _version = name.split("-")
    env_class, random_return, expert_return = ROBOTS[robot]
    if robot == "antmaze":
        maze = variant[0]
        env_kwargs = {"maze": maze}
        max_episode_steps = 700 if maze == "umaze" else 1000
        server_directory = "ant_maze_v2"
        file_name = (
            f"Ant_maze_{MAZE_NAMES_IN_FILES[maze]}-maze_noisy_multistart_{variant != ['umaze']}"
            f"_multigoal_{'diverse' in variant}_sparse_fixed.hdf5"
        )
    else:
        env_kwargs = {}
        max_episode_steps = 1000
        server_directory = "gym_mujoco_v2"
        file_name = f"{robot}_{'_'.join(variant)}-v2.hdf5"
    entry_point = f"d4rl_lite.environments:{env_class}"
    return TaskSpec(
        entry_point,
        env_kwargs,
        max_episode_steps,
        server_directory,
        file_name,
        CHECKSUMS[name],
        random_return,
        expert_return,
    )


TASKS: Mapping[str, TaskSpec] = {name: build_task_spec(name) for name in CHECKSUMS}


def get_d4rl_cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets")).absolute()


def check_task_supported(name: str) -> None:
    """Raise for the name of a D4RL task that is not supported, since the nearest name would be another robot's."""
    stem = re.sub(r"-v\d+$", "", name.lower())
    family, _, variant = stem.partition("-")
    if f"{stem}-v2" in TASKS and name.endswith(("-v0", "-v1")):
        raise DatasetError(f"{name} is not supported: its data differs from that of {stem}-v2, which is.")
    if family not in UNSUPPORTED_FAMILIES or not re.fullmatch(UNSUPPORTED_FAMILIES[family], variant):
        return
    message = f"{name}: D4RL's {family} tasks are not supported, only its HalfCheetah, Hopper, Walker2d and AntMaze."
    if family in MINARI_FAMILIES:
        minari_id = f"D4RL/{MINARI_FAMILIES[family]}/{variant}-v2"
        message += (
            f" Minari has a version, on Gymnasium-Robotics' environment: run `minari download {minari_id}`,"
            f" and give --dataset minari:{minari_id} without --env."
        )
    raise DatasetError(message)


def suggest_task(name: str, known_names: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), known_names, n=1)
    return f"Did you mean {matches[0]}?" if matches else "`python -m d4rl_lite fetch --help` lists them."


def get_task_spec(name: str) -> TaskSpec:
    if name not in TASKS:
        check_task_supported(name)
        raise DatasetError(f"{name!r} is not one of d4rl_lite's tasks. {suggest_task(name, TASKS)}")
    return TASKS[name]


def get_normalized_score(name: str, returns: ArrayLike) -> Any:
    """Map a return, or an array of them, to D4RL's scale: 0 for a random policy and 1 for an expert."""
    task = get_task_spec(name)
    return (np.asarray(returns, np.float64) - task.random_return) / (task.expert_return - task.random_return)


def register_environments() -> None:
    for name, task in TASKS.items():
        gymnasium.register(
            name,
            task.entry_point,
            max_episode_steps=task.max_episode_steps,
            disable_env_checker=True,  # The tests run the checker once, so that every `make` need not.
            kwargs=task.env_kwargs,
        )
