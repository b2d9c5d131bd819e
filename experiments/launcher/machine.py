"""Detects the cores, GPUs and memory available to this process, and partitions them among workers."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from experiments.errors import require

# A run on a million transitions peaks at 1 to 2 GB.
BYTES_PER_WORKER = 5 * 2**29
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # In a container, this is the container's own cgroup.
LIST_DEVICES_CODE = """
import jax, json
print(json.dumps([[device.client.platform_version, device.local_hardware_id] for device in jax.local_devices()
                  if device.platform != "cpu"]))
"""


@dataclass(frozen=True)
class Slot:
    """The smallest unit of allocation to a worker."""

    cores: tuple[int, ...]
    gpu: str | None = None


@dataclass(frozen=True)
class Machine:
    cores: tuple[int, ...]
    can_pin: bool
    """False if only the core count is known, in which case pinning could select cores that other jobs use."""
    gpus: tuple[str, ...]
    """As CUDA_VISIBLE_DEVICES names them."""
    max_workers: int
    """The number of workers that the cores or GPUs, and the memory, can hold at once."""

    def make_slots(self, worker_count: int) -> list[Slot]:
        """Return a slot per GPU, or else per core. If `worker_count` is larger, slots share GPUs or cores."""
        core_count = len(self.cores)
        if not self.gpus:
            return [Slot((self.cores[index % core_count],)) for index in range(max(worker_count, core_count))]
        slot_count = max(worker_count, len(self.gpus))
        slots = []
        for index in range(slot_count):
            start, stop = core_count * index // slot_count, core_count * (index + 1) // slot_count
            slots.append(Slot(self.cores[start : max(stop, start + 1)], self.gpus[index % len(self.gpus)]))
        return slots

    @contextlib.contextmanager
    def restrict_to(self, slots: list[Slot]) -> Iterator[dict[str, str]]:
        """Restrict a process that is started in this block, with the yielded environment, to `slots`."""
        cores = {core for slot in slots for core in slot.cores}
        # JAX otherwise preallocates most of a GPU's memory for the first process.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
        environment.setdefault("NPROC", str(len(cores)))  # XLA's thread count.
        environment["PYTHON_CPU_COUNT"] = str(len(cores))
        if "SLURM_JOB_ID" in environment:
            environment["SLURM_CPUS_PER_TASK"] = str(len(cores))
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(str(slot.gpu) for slot in slots))
            environment.pop("JAX_CUDA_VISIBLE_DEVICES", None)  # Its indices refer to the previously visible GPUs.
        if not self.can_pin:
            yield environment
            return
        # A child inherits this thread's affinity, so it applies before the child starts any thread.
        previous_affinity = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        try:
            yield environment
        finally:
            os.sched_setaffinity(0, previous_affinity)


def read_cgroup_limit(name: str) -> list[int]:
    """Return the integers in the cgroup v2 file `name`, or [] if it sets no limit."""
    path = CGROUP_DIRECTORY / name
    fields = path.read_text().split() if path.exists() else []
    return [int(field) for field in fields] if all(field.isdigit() for field in fields) else []


def get_integer_variable(*names: str) -> int | None:
    """Return the first of the environment variables `names` that is set to an integer."""
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), None)


def count_cores() -> int:
    limits = [os.process_cpu_count(), get_integer_variable("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")]
    if cpu_limit := read_cgroup_limit("cpu.max"):
        quota, period = cpu_limit
        limits.append(math.ceil(quota / period))
    return min(filter(None, limits), default=1)


def get_available_bytes(core_count: int) -> int:
    limits = [psutil.virtual_memory().available, *read_cgroup_limit("memory.max")]
    megabytes_per_core = get_integer_variable("SLURM_MEM_PER_CPU") or 0
    if megabytes := get_integer_variable("SLURM_MEM_PER_NODE") or core_count * megabytes_per_core:
        limits.append(megabytes * 2**20)
    return min(limits)


def list_accelerators() -> list[tuple[str, int]]:
    """Return the platform version and the index of each accelerator that a script would use.

    A subprocess queries JAX, because a process that has initialised the backend holds memory on every GPU.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", LIST_DEVICES_CODE]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    require(result.returncode == 0, f"JAX cannot start: {result.stderr.strip().rpartition('\n')[2]}")
    return json.loads(result.stdout.splitlines()[-1])


def detect_machine() -> Machine:
    core_count = count_cores()
    affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    can_pin = len(affinity) == core_count
    accelerators = list_accelerators()
    gpu_indices = [index for platform, index in accelerators if "cuda" in platform.lower()]
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = tuple(visible_gpus.split(",")[index].strip() if visible_gpus else str(index) for index in gpu_indices)
    # Only CUDA devices can be partitioned. With another accelerator, one command at a time uses all devices.
    device_limit = max(1, len(gpus)) if accelerators else core_count
    memory_limit = max(1, get_available_bytes(core_count) // BYTES_PER_WORKER)
    return Machine(tuple(affinity if can_pin else range(core_count)), can_pin, gpus, min(device_limit, memory_limit))
