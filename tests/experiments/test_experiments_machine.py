"""The launcher's allocation of cores and GPUs. A stub of JAX reports the GPUs."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments import scripts
from experiments.launcher import local, machine
from experiments.launcher.machine import Machine, detect_machine
from toy_study import STUDY, run_launcher
from toy_study import toy as toy

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
CONCURRENT_STUDY = STUDY.replace('"good"', '"concurrent"').replace('"toy.py"', '"toy.py"\noffline = false')
JAX_STUB = """
import os, types
def local_devices():
    client = types.SimpleNamespace(platform_version=os.environ["PLATFORM_VERSION"])
    count = len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(","))
    return [types.SimpleNamespace(platform="gpu", client=client, local_hardware_id=n) for n in range(count)]
"""


@pytest.fixture(autouse=True)
def remove_resource_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16, 32)), raising=False)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    (tmp_path / "stubs").mkdir()
    (tmp_path / "stubs" / "jax.py").write_text(JAX_STUB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "stubs"))
    monkeypatch.setenv("PLATFORM_VERSION", "PJRT C API\ncuda 12090")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")


@pytest.fixture
def two_cores():
    if len(CORES) < 2:
        pytest.skip("needs two cores that can be pinned")
    os.sched_setaffinity(0, CORES[-2:])
    yield CORES[-2:]
    os.sched_setaffinity(0, CORES)


def test_by_default_each_core_gets_a_command_of_its_own(toy, two_cores):
    toy.write(CONCURRENT_STUDY)
    run_launcher(*toy.build_arguments())
    assert sorted(call["cores"] for call in toy.pop_calls()) == [[core] for core in two_cores]
    assert sorted(os.sched_getaffinity(0)) == two_cores


def test_command_that_runs_alone_gets_every_core_that_the_user_allows(toy, two_cores):
    run_launcher(*toy.build_arguments())
    assert [len(call["cores"]) for call in toy.pop_calls()] == [2, 1, 1]
    os.sched_setaffinity(0, two_cores[1:])
    assert [call["cores"] for call in toy.launch("--seeds 5", worker_count=2)] == [two_cores[1:]] * 3


def test_each_command_gets_one_of_the_visible_gpus(toy, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab12")
    toy.write(CONCURRENT_STUDY)
    run_launcher(*toy.build_arguments())
    assert sorted(call["CUDA_VISIBLE_DEVICES"] for call in toy.pop_calls()) == ["5", "GPU-ab12"]


def test_command_that_runs_alone_gets_a_gpu_for_each_seed(toy, gpus):
    run_launcher(*toy.build_arguments("--arms A"))
    assert toy.pop_calls()[0]["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_another_accelerator_goes_to_one_command_at_a_time(gpus, sixteen_cores, monkeypatch):
    monkeypatch.setenv("PLATFORM_VERSION", "rocm 60400")
    assert (detect_machine().gpus, detect_machine().max_workers) == ((), 1)


def test_launcher_itself_never_starts_a_jax_backend(tmp_path):
    code = """if True:
        from pathlib import Path
        from experiments import launch
        from experiments.launcher import machine
        launch.main(launch.Args(("table1", "table5"), Path("runs"), ("hopper-medium-v2",), dry_run=True))
        assert machine.detect_machine().cores
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
    """
    environment = os.environ | {"PYTHONPATH": str(scripts.ROOT), "JAX_PLATFORMS": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("variables", "files", "cores", "workers"),
    [
        ({}, {"cpu.max": "max 100000", "memory.max": "max"}, range(16, 32), 16),
        ({"SLURM_CPUS_PER_TASK": "16"}, {}, range(16, 32), 16),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}, {}, range(4), 4),
        ({"SLURM_CPUS_ON_NODE": "8"}, {}, range(8), 8),
        ({"SLURM_MEM_PER_NODE": "8192"}, {}, range(16, 32), 3),
        ({"SLURM_MEM_PER_CPU": "1024"}, {}, range(16, 32), 6),
        ({}, {"cpu.max": "250000 100000"}, range(3), 3),
        ({}, {"memory.max": str(2**30)}, range(16, 32), 1),
    ],
)
def test_allocations_and_quotas_are_respected(tmp_path, monkeypatch, sixteen_cores, variables, files, cores, workers):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert detect_machine() == Machine(tuple(cores), len(cores) == 16, (), workers)


def test_workers_that_cannot_be_pinned_get_their_core_count(toy, two_cores, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    for call in toy.launch("--arms A"):
        assert (call["cores"], call["PYTHON_CPU_COUNT"], call["SLURM_CPUS_PER_TASK"]) == (two_cores, "1", "1")


@given(st.integers(1, 20), st.integers(0, 8), st.lists(st.integers(1, 5), min_size=1, max_size=24))
def test_allocations_are_never_empty_and_overlap_only_if_oversubscribed(core_count, gpu_count, seed_counts):
    all_cores, job_count = set(range(core_count)), len(seed_counts)
    slots = Machine(tuple(all_cores), True, tuple(map(str, range(gpu_count))), 1).make_slots(job_count)
    allocations = local.allocate_slots(slots, [SimpleNamespace(seeds=range(count)) for count in seed_counts])
    cores_by_job = [{core for slot in allocation for core in slot.cores} for allocation in allocations]
    used_cores = set().union(*cores_by_job)
    assert all(cores_by_job) and used_cores <= all_cores
    if max(job_count, gpu_count) <= core_count:
        assert sum(map(len, cores_by_job)) == len(used_cores)
    if not gpu_count:
        assert used_cores == all_cores
    elif job_count <= gpu_count:
        used_gpus = [slot.gpu for allocation in allocations for slot in allocation]
        assert len(used_gpus) == len(set(used_gpus))
