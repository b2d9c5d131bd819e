"""XLA's threads step the environments. That must work for ones that use global state, or that call JAX themselves."""

import os
import sys

import numpy as np
import pytest

from tiny_runs import ROOT, TWO_SEEDS, assert_runs_close, read_checkpoint, read_config, read_metrics, run_checked

PROGRAM = f"""
import pathlib, jax, faulty_envs, tiny_runs, toy_robot

assert jax.device_count() == 2
for env_class in toy_robot.Slider, faulty_envs.JittedStep, faulty_envs.GlobalGenerator:
    with tiny_runs.patch_environment(env_class):
        directory = pathlib.Path(env_class.__name__).absolute()
        tiny_runs.run_script("iql_refit", directory, seed={TWO_SEEDS}, offline_steps=0, distill_steps=0)
"""


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Two seeds on two CPU devices, whose threads call back concurrently."""
    directory = tmp_path_factory.mktemp("callbacks")
    environment = {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support'}",
        "JAX_NUM_CPU_DEVICES": 2,
        "JAX_PLATFORMS": "cpu",
    }
    run_checked([sys.executable, "-c", PROGRAM], directory, **environment)
    return directory


def test_environment_that_calls_jitted_functions_gives_the_same_run(runs_directory):
    assert read_config(runs_directory / "JittedStep")["files_sha256"]["faulty_envs"]
    for seed in TWO_SEEDS:
        assert read_metrics(runs_directory / "JittedStep", seed)[-1]["step"] == 23
        assert_runs_close(runs_directory / "JittedStep", runs_directory / "Slider", seed)


def test_environments_that_share_the_global_generator_are_stepped_one_at_a_time(runs_directory):
    """`GlobalGenerator.step` raises if another instance draws while it runs. Its reward is its draw."""
    rewards = np.array([read_checkpoint(runs_directory / "GlobalGenerator", seed)["rewards"] for seed in TWO_SEEDS])
    assert rewards.shape == (2, 23) and len(np.unique(rewards)) == rewards.size
