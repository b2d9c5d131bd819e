"""The compiled loops: retracing, host synchronisation, buffer copies, and the sharding of seeds over devices."""

import contextlib
import dataclasses
import importlib
import json
import os
import re
import shutil
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import calql_refit
import iql_cpr
import iql_opt
import iql_refit
from tiny_runs import (
    ROOT,
    SCRIPTS,
    SHALLOW_NETWORKS,
    assert_runs_close,
    assert_same_policy,
    assert_same_run,
    build_flags,
    make_toy_task,
    run_checked,
    run_script,
    run_until_crash,
)

HOST_OPERATIONS = re.compile(r"callback|debug_print|infeed|outfeed|\bcond\[|\bwhile\[")
ROW_SHAPES = {"observations": (3,), "actions": (1,), "rewards": (), "next_observations": (3,), "masks": ()}


# ------------------------------------------------------------------------------------------------------------ Retracing
@contextlib.contextmanager
def record_traces(script):
    """Collect the names of the script's functions that JAX traces."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        if event.endswith("jaxpr_trace_duration") and fun_name in vars(sys.modules[script]):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_changing_bookkeeping_flags_does_not_retrace_or_change_training(script, tmp_path):
    """Other intervals also split the loops at other steps."""
    first_run = run_script(script, tmp_path / "first")
    flags = {"log_every": 3, "offline_eval_every": 4, "eval_every": 7, "eval_episodes": 2, "snapshot_every": 9}
    with record_traces(script) as traced_names:
        assert_same_policy(run_script(script, tmp_path, run_dir="second", **flags), first_run)
        run_script(script, tmp_path, run_dir="third", seed=(5,), reward_scale=2.0, normalize_observations=True)
    assert traced_names == []


def test_trace_recorder_detects_new_hyperparameter(tmp_path):
    with record_traces("iql_refit") as traced_names:
        run_until_crash("iql_refit", tmp_path, "offline", 1, distill_steps=123)
    assert {"init_state", "run_loop"} <= set(traced_names)


# ---------------------------------------------------------------------------------------------------- The GPU's program
def make_loop_jit(module):
    """Return `run_loop` with a trace cache of its own, so that a patched backend does not affect other tests."""
    return jax.jit(partial(module.run_loop.__wrapped__), static_argnums=(0, 1), donate_argnums=2)


def trace_loop(module, update, envs=None, **flags):
    """Trace `run_loop` for one seed, from shapes alone."""
    args = module.Args(**build_flags(module.__name__, action_size=1, **SHALLOW_NETWORKS, **flags))
    defaults = module.default_flags(args, make_toy_task().data)
    defaults = {name: value for name, value in defaults.items() if getattr(args, name) is None}
    args = module.get_training_args(dataclasses.replace(args, **defaults))
    row_shapes = ROW_SHAPES | ({"returns": ()} if module.BACKBONE.startswith("calql") else {})
    offline = {name: np.zeros((60, *shape), np.float32) for name, shape in row_shapes.items()}
    online = {
        name: jax.ShapeDtypeStruct((1, args.online_steps, *shape), "float32") for name, shape in row_shapes.items()
    }
    keys = jax.random.split(jax.random.key(0), 1)
    state = jax.eval_shape(partial(module.init_state, args), keys[0], offline)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), state)
    carry = state, module.ReplayBuffer({}, online, np.int32([0]))
    return make_loop_jit(module).trace(args, update, carry, offline, (keys, envs, 0, 1000))


def simulate_gpu_backend():
    return mock.patch.object(jax, "default_backend", lambda: "gpu")


def trace_gpu_loop(module, update):
    with simulate_gpu_backend():
        return trace_loop(module, update)


@pytest.mark.parametrize(
    ("module", "update_name"),
    [
        *[(importlib.import_module(script), "update_offline") for script in SCRIPTS],
        (iql_refit, "update_student"),
        (calql_refit, "update_student"),
        (iql_opt, "update_pretrain"),
        (iql_cpr, "update_reinitialized_actor"),
    ],
)
def test_gpu_synchronizes_with_host_only_between_blocks(module, update_name):
    traced = trace_gpu_loop(module, getattr(module, update_name))
    assert HOST_OPERATIONS.findall(str(traced.jaxpr)) == ["while["]  # the loop over blocks
    assert "stablehlo.case" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_synchronization_check_detects_callback_and_data_dependent_loop():
    def update(args, state, replay, key, step):
        jax.debug.print("{}", step)
        return state, {"loss": jax.lax.while_loop(lambda loss: loss < step, lambda loss: loss + 1, jnp.zeros(()))}

    operations = HOST_OPERATIONS.findall(str(trace_gpu_loop(iql_refit, update).jaxpr))
    assert operations.count("while[") == 2 and len(operations) > 2


def test_gpu_blocks_discard_steps_past_their_bound(reference_run, tmp_path, monkeypatch):
    expected = reference_run("iql_refit")
    monkeypatch.setattr(iql_refit, "run_loop", make_loop_jit(iql_refit))
    with simulate_gpu_backend():
        assert_runs_close(run_script("iql_refit", tmp_path), expected)


def test_loop_transfers_only_its_bounds_from_host(tmp_path, monkeypatch):
    run_loop = iql_refit.run_loop
    updates = set()

    def run_guarded_loop(args, update, carry, offline, inputs):
        updates.add(update)
        keys, envs, *bounds = inputs
        if envs:  # The online loop calls the host at every step.
            return run_loop(args, update, carry, offline, inputs)
        inputs = keys, envs, *jax.device_put(bounds)
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            return jax.block_until_ready(run_loop(args, update, carry, offline, inputs))

    monkeypatch.setattr(iql_refit, "run_loop", run_guarded_loop)
    run_script("iql_refit", tmp_path)
    assert updates == {iql_refit.update_offline, iql_refit.update_student, iql_refit.update_online}


@pytest.mark.parametrize("module", [iql_refit, iql_opt, calql_refit])
def test_online_loop_does_not_copy_replay_buffer(module):
    capacity = 10**7
    envs = {"handle": np.float32([0]), "observation": np.zeros((1, 3), np.float32), "seed": np.uint32([0])}
    program = trace_loop(module, module.update_online, envs, online_steps=capacity).lower().compile()
    copied_sizes = [int(size) for size in re.findall(r"\[(?:1,)?(\d+)[\d,]*\]\S* copy\(", program.as_text())]
    assert max(copied_sizes, default=0) < capacity
    assert program.memory_analysis().temp_size_in_bytes < capacity
    if jax.default_backend() == "cpu":  # There, a fusion writes in place only if the write is its last operation.
        assert not re.search(rf"ROOT \S+ = f32\[1,{capacity}[\d,]*\]\S* bitcast\(", program.as_text())


# ------------------------------------------------------------------------------------------------------ Several devices
def run_python(program, directory, **environment):
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")])
    return run_checked(["python", "-c", program], directory, PYTHONPATH=python_path, JAX_PLATFORMS="cpu", **environment)


@pytest.fixture(scope="module", params=[("iql_refit", (0, 1)), ("calql_refit", (0, 1, 2))], ids=["even", "uneven"])
def sharded_runs(request, tmp_path_factory):
    """Runs on two CPU devices: an uninterrupted one, a resumed one, and the latter's copy at its last interruption."""
    script, seeds = request.param
    directory = tmp_path_factory.mktemp("devices")
    program = f"""
import shutil, tiny_runs, {script} as script
from pathlib import Path
restore_group = script.restore_group
def restore_and_check(run):
    state, replay = restore_group(run)
    assert len(replay.online["rewards"].devices()) == 2
    shards = replay.offline["observations"].addressable_shards
    assert len({{shard.data.unsafe_buffer_pointer() for shard in shards}}) == 1
    return state, replay
script.restore_group = restore_and_check
tiny_runs.run_script({script!r}, Path("uninterrupted").absolute(), seed={seeds})
tiny_runs.run_until_signal({script!r}, Path("resumed").absolute(), "offline", 5, seed={seeds})
tiny_runs.run_until_signal({script!r}, Path("resumed").absolute(), "online", 15, seed={seeds})
shutil.copytree("resumed", "interrupted")
tiny_runs.run_script({script!r}, Path("resumed").absolute(), seed={seeds})
"""
    run_python(program, directory, JAX_NUM_CPU_DEVICES=2)
    return script, seeds, directory


def test_sharded_run_resumes_bit_for_bit_and_stores_offline_data_once(sharded_runs):
    _, seeds, directory = sharded_runs
    assert_same_run(directory / "resumed", directory / "uninterrupted", seeds)


def test_each_sharded_seed_matches_single_seed_run_and_resumes_on_one_device(sharded_runs, reference_run, tmp_path):
    script, seeds, directory = sharded_runs
    shutil.copytree(directory / "interrupted", tmp_path, dirs_exist_ok=True)
    for seed in seeds:
        assert_runs_close(directory / "uninterrupted", reference_run(script, seed=(seed,)), seed)
        assert_runs_close(run_script(script, tmp_path, seed=(seed,)), directory / "uninterrupted", seed)


CONFIGURE_JAX = """
import json, os, jax, iql_refit
from unittest import mock

def get_device_count(configured=-1, core_count=8, flags={}, **environment):
    jax.config.update("jax_num_cpu_devices", configured)
    with mock.patch.dict(os.environ, environment), mock.patch("os.process_cpu_count", lambda: core_count):
        iql_refit.configure_jax(iql_refit.Args(**{"seed": (0, 1, 2, 3, 4)} | flags))
    return jax.config.jax_num_cpu_devices

def get_cache_settings():
    iql_refit.configure_jax(iql_refit.Args())
    return jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size

results = {"own cache": get_cache_settings()}
jax.config.update("jax_compilation_cache_dir", None)
results["own size"] = get_cache_settings()
del os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"]
jax.config.update("jax_compilation_cache_dir", None)
results["default cache"] = get_cache_settings()
results["devices"] = {
    "default": get_device_count(),
    "one seed": get_device_count(flags={"seed": (0,)}),
    "small networks": get_device_count(flags={"hidden_size": 16}),
    "Slurm without binding": get_device_count(SLURM_CPUS_PER_TASK="2"),
    "Slurm with binding": get_device_count(core_count=2, SLURM_CPUS_PER_TASK="2"),
    "configured": get_device_count(configured=3),
    "XLA flag": get_device_count(XLA_FLAGS="--xla_force_host_platform_device_count=4"),
}
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def jax_settings(tmp_path_factory):
    environment = {"JAX_COMPILATION_CACHE_DIR": "own-cache", "JAX_COMPILATION_CACHE_MAX_SIZE": 12345}
    return json.loads(run_python(CONFIGURE_JAX, tmp_path_factory.mktemp("settings"), **environment))


def test_each_seed_gets_cpu_device_unless_user_configured_devices(jax_settings):
    assert jax_settings["devices"] == {
        "default": 5,
        "one seed": 1,
        "small networks": -1,
        "Slurm without binding": 2,
        "Slurm with binding": 5,
        "configured": 3,
        "XLA flag": -1,
    }


def test_users_compilation_cache_settings_are_preserved(jax_settings):
    default_directory, default_size = jax_settings["default cache"]
    assert default_directory.endswith(os.path.join("refit-rl", "jax")) and default_size == 2**30
    assert jax_settings["own cache"] == ["own-cache", 12345]
    assert jax_settings["own size"] == [default_directory, 12345]
