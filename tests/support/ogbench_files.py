"""Tiny files in OGBench's layout, recorded from its real environments."""

import gymnasium
import numpy as np
import ogbench  # noqa: F401  (registers its environments)


def record_ogbench_file(path, env_id, episode_count=6, length=11, before_step=lambda env, episode, step: None):
    """Write the file, and return the environment's rewards and terminations for its transitions.

    As in OGBench's own files, an episode has a fixed length, and its last row holds only the last observation.
    """
    rows, step_results = [], []
    generator = np.random.default_rng(0)
    with gymnasium.make(env_id) as env:
        simulator = env.unwrapped
        for episode in range(episode_count):
            env.reset(seed=episode)
            for step in range(length):
                before_step(simulator, episode, step)
                observation = simulator.get_ob() if "maze" in env_id else simulator.compute_observation()
                action = generator.uniform(-1, 1, env.action_space.shape).astype(np.float32)
                is_last = step == length - 1
                rows.append((observation, action, is_last, simulator.data.qpos.copy(), simulator.data.qvel.copy()))
                if not is_last:
                    step_results.append(env.step(action)[1:3])
    np.savez(path, **dict(zip(("observations", "actions", "terminals", "qpos", "qvel"), zip(*rows))))
    return map(np.array, zip(*step_results))
