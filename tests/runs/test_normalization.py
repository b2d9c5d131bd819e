"""With --normalize-observations, a run does not depend on the units of its observations."""

import shutil
import tarfile

import gymnasium
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from experiments.saved import load_agent
from tiny_runs import ROOT, assert_runs_close, make_toy_task, read_checkpoint, read_metrics, run_script

OBSERVATION_KEYS = "observations", "next_observations"
SPACE = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)


def make_transformed_task(transform, env_transform=None):
    """Apply `transform` to the data's observations, and `env_transform`, or else `transform`, to the environment's."""
    task = make_toy_task(lambda env: gymnasium.wrappers.TransformObservation(env, env_transform or transform, SPACE))
    return task._replace(data=task.data | {key: transform(task.data[key]) for key in OBSERVATION_KEYS})


def read_statistics(directory):
    with np.load(directory / "seed-0" / "checkpoint.npz") as file:
        return file["observation_mean"], file["observation_std"]


@pytest.fixture(scope="module")
def control_run(tmp_path_factory):
    return run_script("iql_refit", tmp_path_factory.mktemp("control"), make_toy_task(), normalize_observations=True)


@settings(max_examples=6)
@given(shifts=st.tuples(*[st.floats(-5e6, 5e6)] * 3), exponents=st.tuples(*[st.floats(-9, 9)] * 3))
@example(shifts=(0, 0, 0), exponents=(-6, -6, -6))
@example(shifts=(5e6, 5e6, 5e6), exponents=(0, 0, 0))
def test_shifting_and_scaling_columns_leaves_the_run_unchanged(shifts, exponents, control_run, tmp_path_factory):
    task = make_transformed_task(lambda observations: (observations + np.float64(shifts)) * 10 ** np.float64(exponents))
    directory = run_script("iql_refit", tmp_path_factory.mktemp("transformed"), task, normalize_observations=True)
    assert_runs_close(directory, control_run)

    control_task = make_toy_task()
    expected = load_agent(control_run, task=control_task).act(control_task.data["observations"])
    np.testing.assert_allclose(load_agent(directory, task=task).act(task.data["observations"]), expected, atol=1e-4)
    with np.load(directory / "seed-0" / "policy.npz") as policy:
        x = task.data["observations"]
        for layer in range(3):
            x = (np.maximum(x, 0) if layer else x) @ policy[f"kernel_{layer}"] + policy[f"bias_{layer}"]
    np.testing.assert_allclose(3 + 2 * np.tanh(x), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("level", [0.0, 0.1, 1.0])
def test_column_that_is_constant_in_the_data_is_centered_but_not_scaled(level, dtype, tmp_path):
    def set_last_column(value):
        return lambda observations: np.where([False, False, True], dtype(value), observations).astype(dtype)

    task = make_transformed_task(set_last_column(level), env_transform=set_last_column(level - 0.05))
    run_script("iql_refit", tmp_path, task, normalize_observations=True)
    np.testing.assert_allclose(read_statistics(tmp_path)[1], [*task.data["observations"][:, :2].std(0), 1], rtol=1e-5)
    np.testing.assert_allclose(read_checkpoint(tmp_path)["observations"][:, 2], -0.05, rtol=1e-5)


def test_resumed_and_branched_runs_keep_the_stored_statistics(reference_run, tmp_path):
    """Release 0.2.0 added 0.001 to the standard deviation, so recomputed statistics would differ from the stored."""
    with tarfile.open(ROOT / "tests" / "data" / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, (member for member in archive if "iql_refit-normalized/online/" in member.name))
    parent = tmp_path / "iql_refit-normalized" / "online"
    stored = read_statistics(parent)
    recomputed = read_statistics(reference_run("iql_refit", normalize_observations=True))
    np.testing.assert_allclose(stored[1] - recomputed[1], 1e-3, rtol=1e-3)

    resumed = shutil.copytree(parent, tmp_path / "resumed")
    run_script("iql_refit", resumed, normalize_observations=True, resume_changed_code=True)
    branch = run_script("iql_refit", tmp_path / "branch", normalize_observations=True, from_offline=parent)
    for directory in resumed, branch:
        assert read_metrics(directory)[-1]["step"] == 23
        np.testing.assert_array_equal(read_statistics(directory), stored)
