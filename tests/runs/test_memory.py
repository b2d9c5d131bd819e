"""Sizes that exceed the memory are rejected by name, and the online buffer is stored once."""

import re
from pathlib import Path

import psutil
import pytest

from tiny_runs import SHALLOW_NETWORKS, get_cli_error, run_until_signal

ROW_BYTES = 4 * (3 + 1 + 1 + 3 + 1)  # observation, action, reward, next observation and mask


@pytest.fixture
def limit_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=10**9, available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"online_steps": 10**8}, "100,000,000 --online-steps of each seed, needs 4.0 GB, but the memory holds 1.0 GB"),
        ({"online_steps": 10**7, "seed": (0, 1, 2)}, "10,000,000 --online-steps of each seed, needs 1.2 GB"),
        ({"dataset_size": 10**8}, "--dataset-size 100000000 needs"),
    ],
)
def test_size_beyond_memory_is_named_and_nothing_is_written(flags, message, limit_memory, tmp_path):
    assert message in get_cli_error("iql_refit", tmp_path, **flags)
    assert list(tmp_path.iterdir()) == []


def read_memory_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's record of the peak memory")
def test_online_buffer_is_stored_once(reference_run, tmp_path):
    reference_run("iql_refit")  # loads the compiler
    steps = 25_000_000
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM to VmRSS
    initial_bytes = read_memory_bytes("VmRSS")
    run_until_signal("iql_refit", tmp_path, "online", 10, online_steps=steps, **SHALLOW_NETWORKS)
    assert read_memory_bytes("VmHWM") - initial_bytes < 1.5 * steps * ROW_BYTES
