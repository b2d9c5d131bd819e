"""Datasets with `Dict` observations."""

import copy

import gymnasium
import h5py
import numpy as np
import pytest
from dataset_fixtures import GOAL_SPACE, make_box, stack_dict_rows
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from d4rl_lite import DatasetError, get_dataset, load_task, qlearning_dataset
from d4rl_lite.trees import map_leaves
from recordings import KEYS, check_arrays, collect_rows, drop_keys, save_arrays, stack_rows

LEAF_SPACES = st.sampled_from(
    [make_box(), make_box(1), make_box(3), make_box(2, 2), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]
)


DICT_KEYS = st.sampled_from(["goal", "arm", "arm angle", "Z"])


def generate_dict_spaces(subspaces):
    return st.dictionaries(DICT_KEYS, subspaces, min_size=1, max_size=3).map(
        lambda items: spaces.Dict(list(items.items()))
    )


@settings(max_examples=25)
@given(generate_dict_spaces(LEAF_SPACES | generate_dict_spaces(LEAF_SPACES)), st.sampled_from([".npz", ".h5"]))
def test_dict_data_flattens_as_the_environments_observations_do(tmp_path_factory, inner, suffix):
    space = copy.deepcopy(spaces.Dict([("noise", make_box(1)), *inner.items()]))
    rows = collect_rows(gymnasium.make("RandomObservation-v0", space=space, disable_env_checker=True), 2)
    path = tmp_path_factory.mktemp("dict") / f"data{suffix}"
    if suffix == ".npz":
        np.savez(path, **stack_dict_rows(rows))
    else:
        with h5py.File(path, "w") as file:
            file.update(stack_dict_rows(rows))
    data = load_task("RandomObservation-v0", str(path), env_kwargs={"space": space})["data"]
    for key in "observations", "next_observations":
        for index, row in enumerate(rows):
            observation = map_leaves(lambda values, index=index: values[index], data[key])
            np.testing.assert_array_equal(
                spaces.flatten(space, observation), spaces.flatten(space, row[KEYS.index(key)])
            )
    assert np.flatnonzero(data["episode_ends"]).tolist() == [3, 7]


@pytest.fixture
def goal_rows():
    return collect_rows(gymnasium.make("RandomObservation-v0"), 2)


def test_dict_observations_are_paired_without_next_observations(goal_rows, tmp_path):
    arrays = stack_dict_rows(goal_rows)
    data = qlearning_dataset(
        get_dataset(save_arrays(tmp_path, drop_keys(arrays, "next_observations/goal", "next_observations/position")))
    )
    np.testing.assert_array_equal(
        data["next_observations"]["goal"], arrays["next_observations/goal"][[0, 1, 2, 4, 5, 6]]
    )
    assert check_arrays(tmp_path, arrays)["observation size"] == "4 (goal 2, position 2)"


def stack_flattened_rows(rows):
    flatten = gymnasium.spaces.flatten
    return stack_rows([(flatten(GOAL_SPACE, row[0]), *row[1:3], flatten(GOAL_SPACE, row[3]), *row[4:]) for row in rows])


def test_flat_data_is_rejected_for_a_dict_environment(goal_rows, tmp_path):
    with pytest.raises(
        DatasetError, match="key of each column is unknown.*'observations/goal', 'observations/position'"
    ):
        check_arrays(tmp_path, stack_flattened_rows(goal_rows), "RandomObservation-v0")


def test_flattening_wrapper_prints_its_key_order(goal_rows, tmp_path, capsys):
    check_arrays(tmp_path, stack_flattened_rows(goal_rows), "Flattened-v0")
    assert "in the order position, goal" in capsys.readouterr().err
    with pytest.raises(DatasetError, match="If a wrapper flattens its observations, remove that wrapper"):
        check_arrays(tmp_path, stack_dict_rows(goal_rows), "Flattened-v0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: {key.replace("goal", "aim"): x for key, x in arrays.items()}, "has 'observations/aim'.*needs"),
        (lambda arrays: drop_keys(arrays, "next_observations/goal"), "differ in keys"),
        (lambda arrays: arrays | {"observations/goal": np.zeros((7, 2))}, "Unequal lengths"),
        (
            lambda arrays: arrays | {"observations/goal": np.full((8, 2), np.nan)},
            "'observations/goal' has NaN in row 0",
        ),
        (lambda arrays: arrays | {"observations/goal": np.zeros((8, 4, 4, 3))}, "no image"),
        (lambda arrays: arrays | {"observations/goal/x/y": np.zeros(8)}, "inside a key that is an array"),
        (
            lambda arrays: arrays | {"observations": np.array([{}] * 8)},
            "one array for each key, named 'observations/KEY'",
        ),
        (
            lambda arrays: {key: x[:, :1] if "goal" in key else x for key, x in arrays.items()},
            r"'observations/goal' has shape \(8, 1\), but RandomObservation-v0 needs \(8, 2\)",
        ),
    ],
)
def test_invalid_dict_data_is_rejected(change, message, goal_rows, tmp_path):
    with pytest.raises(DatasetError, match=message):
        check_arrays(tmp_path, change(stack_dict_rows(goal_rows)), "RandomObservation-v0")


def test_discrete_leaf_out_of_range_is_rejected(tmp_path):
    kwargs = {"space": spaces.Dict(gear=spaces.Discrete(3), noise=make_box(1))}
    arrays = stack_dict_rows(collect_rows(gymnasium.make("RandomObservation-v0", **kwargs), 2))
    arrays["observations/gear"][5] = -1
    with pytest.raises(DatasetError, match="'observations/gear' has -1.0 in row 5"):
        load_task("RandomObservation-v0", save_arrays(tmp_path, arrays), env_kwargs=kwargs)
