"""Environments that run in worker processes, so that several can be stepped at once.

Gymnasium's `AsyncVectorEnv` needs a process for each environment, and each process imports the caller's main module.
Here a process holds several environments, and imports neither the caller nor JAX. It exits when its input pipe closes,
so it does not outlive a killed caller. Only these private pipes carry pickles.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

type MakeEnv = Callable[[], gymnasium.Env]


def start_workers(make_env: MakeEnv, env_count: int, process_count: int) -> list[MakeEnv]:
    """Start up to `process_count` processes, and return a factory for each of `env_count` environments in them.

    Call each factory once, and use the environments from one thread at a time. A process ends with its last one.
    """
    env_counts = [len(part) for part in np.array_split(range(env_count), min(process_count, env_count))]
    workers = [Worker(make_env, count) for count in env_counts]
    return [partial(RemoteEnv, worker, index, workers) for worker in workers for index in range(worker.env_count)]


class Worker:
    """A process and its pipes. Requests and results are sent in batches, keyed by the environment's index."""

    def __init__(self, make_env: MakeEnv, env_count: int) -> None:
        command = [sys.executable, "-c", "from d4rl_lite.workers import serve_requests; serve_requests()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        self.env_count = self.open_count = env_count
        self.requests: dict[int, tuple] = {}
        self.results: dict[int, Any] = {}
        for index in range(env_count):
            self.submit(index, "create", make_env)

    def submit(self, index: int, *request: Any) -> None:
        self.requests[index] = request
        if len(self.requests) == self.env_count:
            self.send_requests()

    def send_requests(self) -> None:
        if self.requests:
            with contextlib.suppress(BrokenPipeError):  # `receive_result` reports that the process has exited.
                pickle.dump(self.requests, self.process.stdin)
                self.process.stdin.flush()
            self.requests = {}

    def receive_result(self, index: int) -> Any:
        while index not in self.results:
            try:
                self.results |= pickle.load(self.process.stdout)
            except EOFError:
                raise ChildProcessError(f"A simulator's process exited with status {self.process.wait()}.") from None
        result = self.results.pop(index)
        if isinstance(result, Exception):
            raise result
        return result

    def release(self) -> None:
        self.open_count -= 1
        if self.open_count == 0:
            self.process.kill()
            with contextlib.suppress(BrokenPipeError), self.process:  # Closes the pipes, and waits.
                pass


class RemoteEnv(gymnasium.Env):
    """An environment with array observations in a `Worker`. `step` returns `info` only when an episode ends.

    To step several concurrently, call `prefetch_step` on each, and then `step` on each with the same action.
    """

    def __init__(self, worker: Worker, index: int, all_workers: list[Worker]) -> None:
        self.worker, self.index, self.all_workers = worker, index, all_workers
        self.is_prefetched = self.is_closed = False
        self.observation_space, self.action_space, self._max_episode_steps = self.receive_result()

    def receive_result(self) -> Any:
        if self.index not in self.worker.results:
            for worker in self.all_workers:
                worker.send_requests()
        return self.worker.receive_result(self.index)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        """`seed` also seeds the action space and NumPy's global generator, from which OGBench's resets sample."""
        self.worker.submit(self.index, "reset", seed, options)
        return self.receive_result()

    def prefetch_step(self, action: np.ndarray) -> None:
        self.worker.submit(self.index, "step", action.tobytes(), action.dtype.char)
        self.is_prefetched = True

    def step(self, action: np.ndarray) -> Any:
        if not self.is_prefetched:
            self.prefetch_step(action)
        self.is_prefetched = False
        buffer, dtype, reward, terminated, truncated, info = self.receive_result()
        return np.frombuffer(buffer, dtype), reward, terminated, truncated, info

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.worker.release()


class HostedEnv:
    """The worker's side of a `RemoteEnv`. Arrays are sent as bytes, which is faster than pickling them."""

    def create(self, make_env: MakeEnv) -> tuple:
        self.env = make_env()
        return self.env.observation_space, self.env.action_space, self.env.get_wrapper_attr("_max_episode_steps")

    def reset(self, seed: int | None, options: dict | None) -> tuple:
        self.env.action_space.seed(seed)
        np.random.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, buffer: bytes, dtype: str) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(np.frombuffer(buffer, dtype).copy())
        last_info = info if terminated or truncated else {}
        return (
            observation.tobytes(),
            observation.dtype.char,
            float(reward),
            bool(terminated),
            bool(truncated),
            last_info,
        )


def serve_requests() -> None:
    """The worker's main loop."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the caller needs time to save.
    envs: dict[int, HostedEnv] = {}
    with contextlib.suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # An environment's output must not enter the pipe.
        while True:
            results = {}
            for index, (method, *arguments) in pickle.load(sys.stdin.buffer).items():
                try:
                    results[index] = getattr(envs.setdefault(index, HostedEnv()), method)(*arguments)
                except Exception as error:
                    results[index] = error
            pickle.dump(results, output)
            output.flush()
