"""One episode of OGBench's "play" data, as in its `data_gen_scripts/generate_manipspace.py` at 1d41409."""

import functools
from typing import Any, NamedTuple

import numpy as np

from d4rl_lite.ogbench.tasks import make_ogbench_env

EPISODE_LENGTH = 1001
ORACLE_NOISE = {"noise": 0.1, "noise_smoothing": 0.5}


class Episode(NamedTuple):
    columns: dict[str, np.ndarray]
    solved: list[bool]  # for each subtask that an oracle finished


def generate_episode(name: str, seed: int, index: int) -> Episode:
    """The episode depends only on the arguments, not on the episodes that this process generated before."""
    seed_generator = np.random.default_rng([seed, index])
    while True:
        env_seed, oracle_seed = seed_generator.integers(2**32, size=2).tolist()
        episode = run_oracles(name, env_seed, oracle_seed)
        if name != "scene-play" or is_cube_always_visible(episode.columns["qpos"]):
            return episode


def run_oracles(name: str, env_seed: int, oracle_seed: int) -> Episode:
    """Roll out the scripted oracles on a sequence of random subtasks."""
    env = get_collection_env(name)
    np.random.seed(oracle_seed)  # The oracles draw from NumPy's global generator.
    observation, info = env.reset(seed=env_seed)
    oracle = create_oracle(name, env, observation, info)
    rows, solved = [], []
    for _ in range(EPISODE_LENGTH):
        action = oracle.select_action(observation, info).clip(-1, 1)
        next_observation, _, _, _, info = env.step(action)
        rows.append((observation, action, info))
        observation = next_observation
        if oracle.done:
            solved.append(bool(info["success"]))
            env.compute_ob_info.cache_clear()
            # OGBench's `p_stack` is omitted: it needs two cubes to have an effect.
            oracle = create_oracle(name, env, *env.set_new_target())

    observations, actions, infos = zip(*rows)
    columns = {
        "observations": np.array(observations, np.float32),
        "actions": np.array(actions, np.float32),
        "terminals": np.arange(EPISODE_LENGTH) == EPISODE_LENGTH - 1,
        "qpos": np.array([info["prev_qpos"] for info in infos], np.float32),
        "qvel": np.array([info["prev_qvel"] for info in infos], np.float32),
    }
    if "prev_button_states" in info:
        columns["button_states"] = np.array([info["prev_button_states"] for info in infos], np.int64)
    return Episode(columns, solved)


@functools.cache
def get_collection_env(name: str) -> Any:
    """Return the environment, patched to call `compute_ob_info` once per step instead of three times (10% faster).

    Call `compute_ob_info.cache_clear()` before changing the state other than by a step or a reset.
    """
    env: Any = make_ogbench_env(name.replace("-play", "-v0"), mode="data_collection", terminate_at_goal=False).unwrapped
    env.compute_ob_info = functools.cache(env.compute_ob_info)
    post_step = env.post_step

    def post_step_and_clear_cache() -> None:
        post_step()
        env.compute_ob_info.cache_clear()

    env.post_step = post_step_and_clear_cache
    return env


def create_oracle(name: str, env: Any, observation: np.ndarray, info: dict[str, Any]) -> Any:
    """Return an oracle with a plan for the environment's current subtask."""
    from ogbench.manipspace.oracles.plan import button_plan, cube_plan, drawer_plan, window_plan

    oracles = {
        "cube": cube_plan.CubePlanOracle,
        "button": functools.partial(button_plan.ButtonPlanOracle, gripper_always_closed=name.startswith("puzzle")),
        "drawer": drawer_plan.DrawerPlanOracle,
        "window": window_plan.WindowPlanOracle,
    }
    oracle = oracles[info["privileged/target_task"]](env=env, **ORACLE_NOISE)
    oracle.reset(observation, info)
    return oracle


def is_cube_always_visible(qpos: np.ndarray) -> bool:
    """The scene's filter: the cube never goes too far right, nor too far left unless it is in the drawer."""
    _, y, z = qpos[:, 14:17].T
    is_in_drawer = (z >= 0.06) & (z <= 0.08)
    return bool(np.all((y < 0.29) & ((y > -0.3) | is_in_drawer)))
