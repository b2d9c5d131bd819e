"""Environments in worker processes: their results, their errors and their lifetime."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from d4rl_lite import load_task
from d4rl_lite.workers import start_workers

ROOT = Path(__file__).parents[2]


def get_factory(name="hopper-medium-v2"):
    return load_task(name, None, with_data=False, max_episode_steps=4)["make_env"]


@contextlib.contextmanager
def open_remote_envs(make_env, env_count, process_count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(make()) for make in start_workers(make_env, env_count, process_count)]


@pytest.mark.parametrize(("name", "process_count"), [("hopper-medium-v2", 2), ("cube-single-play", 1)])
def test_remote_episodes_equal_local_ones_while_some_environments_are_idle(name, process_count):
    make_env = get_factory(name)
    with open_remote_envs(make_env, 3, process_count) as remote_envs:
        active_envs = {seed: (remote_envs[seed], make_env()) for seed in (0, 2)}
        for seed, (remote, local) in active_envs.items():
            local.action_space.seed(seed)
            np.random.seed(seed)
            np.testing.assert_array_equal(remote.reset(seed=seed)[0], local.reset(seed=seed)[0])
        for step in range(1, 5):
            actions = {seed: local.action_space.sample() for seed, (_, local) in active_envs.items()}
            for seed, action in actions.items():
                remote_envs[seed].prefetch_step(action)
            for seed, (remote, local) in active_envs.items():
                *actual, info = remote.step(actions[seed])
                *expected, expected_info = local.step(actions[seed])
                np.testing.assert_equal(actual, expected)
                np.testing.assert_equal(info, expected_info if step == 4 else {})
    assert all(env.worker.process.returncode is not None for env in remote_envs)


def test_worker_reports_errors_survives_sigterm_and_names_its_exit():
    with open_remote_envs(get_factory(), 1, 1) as (env,):
        env.reset(seed=0)
        with pytest.raises(ValueError, match="none of them NaN"):
            env.step(np.full(3, np.nan))
        env.worker.process.terminate()
        assert env.step(np.zeros(3))[0].shape == (11,)
        env.worker.process.kill()
        env.worker.process.wait()
        with pytest.raises(ChildProcessError, match=f"exited with status {-signal.SIGKILL}"):
            env.step(np.zeros(3))


def test_workers_exit_silently_when_their_caller_is_killed(tmp_path):
    """The program has no `if __name__ == "__main__"` guard, which workers that imported it would need."""
    (tmp_path / "program.py").write_text("""
import sys, numpy, d4rl_lite.workers
make_env = d4rl_lite.load_task("hopper-medium-v2", None, with_data=False)["make_env"]
envs = [make() for make in d4rl_lite.workers.start_workers(make_env, 2, 2)]
envs[0].reset(seed=0)
envs[0].prefetch_step(numpy.zeros(3))
print("started", flush=True)
sys.stdin.read()
""")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, tmp_path / "program.py"], env=environment, text=True, **pipes) as caller:
        assert caller.stdout.readline() == "started\n"
        assert len(psutil.Process(caller.pid).children()) == 2
        caller.kill()
        # The workers share the caller's stderr, so that pipe closes only when both have exited.
        assert caller.communicate(timeout=60) == ("", "")
