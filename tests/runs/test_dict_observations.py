"""A task with `Dict` observations trains as it does when it is flattened by `gymnasium.spaces.flatten`."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import flatten
from gymnasium.wrappers import FlattenObservation

import iql_refit
from doc_examples import get_code_blocks
from faulty_envs import DictObservation, make_dict_observation
from tiny_runs import (
    SHALLOW_NETWORKS,
    assert_same_run,
    get_evaluation_envs,
    get_training_env,
    make_toy_task,
    patch_environment,
    read_checkpoint,
    read_config,
    read_policy,
    run_script,
)
from toy_robot import Slider

OBSERVATION_KEYS = "observations", "next_observations"
SPACE = DictObservation(Slider()).observation_space


def run_iql(directory, task=None):
    return run_script("iql_refit", directory, task, **SHALLOW_NETWORKS)


def flatten_states(states):
    return np.array([flatten(SPACE, make_dict_observation(state)) for state in states])


def make_dict_task(created_envs=None):
    task = make_toy_task(DictObservation, created_envs)
    return task._replace(data=task.data | {key: make_dict_observation(task.data[key]) for key in OBSERVATION_KEYS})


@pytest.fixture(scope="module")
def dict_run(tmp_path_factory):
    created_envs = []
    directory = run_iql(tmp_path_factory.mktemp("dict"), make_dict_task(created_envs))
    return SimpleNamespace(directory=directory, envs=created_envs)


def test_callers_dictionaries_give_the_same_run_as_gymnasiums_flattening(dict_run, tmp_path):
    assert list(SPACE) != sorted(SPACE) and list(SPACE) != list(make_dict_task().data["observations"])
    flat_task = make_toy_task(lambda env: FlattenObservation(DictObservation(env)))
    flat_task.data.update({key: flatten_states(flat_task.data[key]) for key in OBSERVATION_KEYS})
    assert_same_run(dict_run.directory, run_iql(tmp_path, flat_task))
    assert read_config(dict_run.directory)["data_fingerprint"] == read_config(tmp_path)["data_fingerprint"]


def test_online_observations_are_flattened_by_gymnasium(dict_run):
    states = [state for state, *_ in get_training_env(dict_run.envs).log]
    np.testing.assert_array_equal(
        read_checkpoint(dict_run.directory)["observations"], flatten_states(states).astype(np.float32)
    )


def test_random_data_of_a_dict_environment_needs_no_wrapper(tmp_path):
    with patch_environment(lambda: DictObservation(Slider())):
        plain = run_iql(tmp_path / "plain")
    with patch_environment(lambda: FlattenObservation(DictObservation(Slider()))):
        assert_same_run(plain, run_iql(tmp_path / "wrapped"))
    assert len(read_policy(plain)["kernel_0"]) == 3 + 4 + 2


def test_manuals_example_acts_on_a_dict_observation(dict_run):
    code = get_code_blocks("docs/custom-tasks.md", "python")
    (definition,) = (block for block in code if "def act(" in block)
    (call,) = (block for block in code if "spaces.flatten" in block)
    env = get_evaluation_envs(dict_run.envs)[0]
    state, action, *_ = env.log[-1]
    names = {
        "gymnasium": gymnasium,
        "env": DictObservation(env),
        "observation": make_dict_observation(state),
        "policy": read_policy(dict_run.directory),
    }
    exec(definition + call, names)
    np.testing.assert_allclose(names["action"] - 3, action - 3, rtol=1e-3, atol=1e-6)  # 3 is the center of the range.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda observations: flatten_states(observations["position"]), "fit the environment's spaces"),
        (lambda observations: {"position": observations["position"]}, "fit the environment's spaces: 'arm'"),
        (
            lambda observations: observations | {"position": observations["position"][:, :2]},
            "fit the environment's spaces",
        ),
        (
            lambda observations: observations | {"position": observations["position"][1:]},
            "fit the environment's spaces",
        ),
        (
            lambda observations: (
                observations | {"arm": observations["arm"] | {"gear": observations["arm"]["gear"] + 1}}
            ),
            "do not fit Discrete",
        ),
        (
            lambda observations: (
                observations | {"arm": observations["arm"] | {"gear": observations["arm"]["gear"] - 1}}
            ),
            "do not fit Discrete",
        ),
    ],
)
def test_data_that_does_not_fit_the_dict_space_is_rejected(change, message, tmp_path):
    task = make_dict_task()
    task.data["observations"] = change(task.data["observations"])
    with pytest.raises(iql_refit.RunError, match=message):
        run_iql(tmp_path, task)
