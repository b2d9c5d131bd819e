"""Settings for every test. They are environment variables, so subprocesses and pytest-xdist's workers inherit them."""

import contextlib
import functools
import gc
import itertools
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("tiny_runs")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
TEST_COUNTER = itertools.count()
# These files use every script's reference run. On one worker, each script is traced and compiled once.
EVERY_SCRIPT_FILES = {
    "test_branching",
    "test_cpr_policy",
    "test_experiments_evaluate",
    "test_old_formats",
    "test_resume",
    "test_run_directory",
    "test_smoke",
}
# These files run updates without jit, and share the compiled operations.
EAGER_FILES = {
    "test_calql",
    "test_cpr",
    "test_iql",
    "test_networks",
    "test_opt",
    "test_pars",
    "test_refit",
    "test_wsrl",
}
# The longest groups start first, so that no worker runs one alone at the end.
LONGEST_GROUPS = "every_script", "eager", "test_learning", "test_settings", "test_device", "test_packaging"


def pytest_configure(config):
    gc.set_threshold(100_000, 20, 100)  # JAX tracing allocates many objects, so default collections are slow.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # Background jobs ignore SIGINT; subprocesses inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        return
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    temporary_directory = tempfile.TemporaryDirectory(prefix="refit-tests-", ignore_cleanup_errors=True)
    cache_directory = Path(stack.enter_context(temporary_directory))
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Many tests compare bit for bit, which a GPU does not guarantee.
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU defaults to reduced precision.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share the GPU's memory.
    configure_fast_compilation(cache_directory)
    block_network(cache_directory, stack.enter_context(socket.socket()))


def get_group_name(item):
    name = item.path.stem
    return "every_script" if name in EVERY_SCRIPT_FILES else "eager" if name in EAGER_FILES else name


def pytest_collection_modifyitems(items):
    """Assign the tests that share compiled code to one worker, and order the groups."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_group_name(item)))
    ranks = {name: rank for rank, name in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(get_group_name(item), len(ranks)))


def configure_fast_compilation(cache_directory):
    """Compilation dominates a tiny run. Set JAX_COMPILATION_CACHE_DIR to keep the cache between test sessions."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    flags.append("--xla_cpu_parallel_codegen_split_count=1")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_directory / "jax"))
    os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="-1")


def block_network(cache_directory, closed_socket):
    """Proxy non-loopback requests to a port that accepts no connections, and redirect the user's download caches."""
    closed_socket.bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
    for name, value in {"http": proxy, "https": proxy, "all": proxy, "no": "127.0.0.1,localhost"}.items():
        os.environ[f"{name}_proxy"] = os.environ[f"{name.upper()}_PROXY"] = value
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", PIP_NO_INDEX="1")
    for name in "D4RL_DATASET_DIR", "XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        os.environ[name] = str(cache_directory / name.lower())


@pytest.fixture(autouse=True)
def clear_jax_caches():
    """Each compiled kernel adds memory mappings, and XLA aborts at Linux's limit of 65,530 per process."""
    yield
    maps_path = Path("/proc/self/maps")
    if "jax" not in sys.modules or next(TEST_COUNTER) % 5 != 0 or not maps_path.exists():
        return
    if maps_path.read_bytes().count(b"\n") > 40_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """`reference_run(script, **flags)` returns the cached directory of an uninterrupted tiny run. Do not modify it."""
    from tiny_runs import run_script

    return functools.cache(lambda script, **flags: run_script(script, tmp_path_factory.mktemp(script), **flags))


@pytest.fixture(scope="session")
def maze_file(tmp_path_factory):
    from ogbench_files import record_ogbench_file

    path = tmp_path_factory.mktemp("ogbench") / "maze.npz"
    record_ogbench_file(path, "antmaze-medium-singletask-task1-v0")
    return path
