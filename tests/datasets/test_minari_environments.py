"""Recordings by Minari's own collector: how they are named, and the environments that they record."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict

from d4rl_lite import DatasetError, get_dataset, load_task
from d4rl_lite.summary import summarize_dataset
from d4rl_lite.trees import flatten_tree
from recordings import record_with_minari

MOON, MAZE, KITCHEN = "lab/moon-v0", "lab/maze-v0", "lab/kitchen-v0"
MAZE_ID = "gymnasium_robotics:PointMaze_UMaze-v3"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(directory := tmp_path_factory.mktemp("minari")))
        yield directory


@pytest.fixture(scope="module")
def moon(root):
    return record_with_minari(MOON, gymnasium.make("Pendulum-v1", g=1.6, max_episode_steps=5), 2)


@pytest.fixture(scope="module")
def maze(root):
    eval_env = gymnasium.make(MAZE_ID, max_episode_steps=4, continuing_task=False)
    return record_with_minari(MAZE, gymnasium.make(MAZE_ID, max_episode_steps=6), 3, eval_env=eval_env)


@pytest.fixture
def edit_moon(moon, root, tmp_path):
    def edit_dataset(change, **metadata):
        directory = shutil.copytree(root / MOON, tmp_path / "copy")
        path = directory / "data" / "metadata.json"
        actual = json.loads(path.read_text())
        actual |= {"env_spec": json.dumps(json.loads(actual["env_spec"]) | change)} | metadata
        path.write_text(json.dumps({key: value for key, value in actual.items() if value is not None}))
        return str(directory)

    return edit_dataset


def assert_data_matches(data, rows):
    for key, index in ("observations", 0), ("actions", 1), ("rewards", 2), ("next_observations", 3):
        actual = flatten_tree(key, data[key])
        assert actual.keys() == flatten_tree(key, rows[0][index]).keys()
        for path, values in actual.items():
            expected = np.array([flatten_tree(key, row[index])[path] for row in rows])
            np.testing.assert_array_equal(values, expected if "observations" in key else np.float32(expected))


@pytest.mark.parametrize(
    "source", ["minari:{id}", "{id}", "{root}/{id}", "{root}/{id}/data/", "{root}/{id}/data/main_data.hdf5"]
)
def test_every_form_of_source_gives_the_recorded_environment(source, moon, root, capsys):
    task = load_task(None, source.format(root=root, id=MOON))
    assert_data_matches(task["data"], moon)
    env = task["make_env"]()
    assert (task["name"], env.unwrapped.g, env.spec.max_episode_steps) == (f"minari:{MOON}", 1.6, 5)
    assert "make_eval_env" not in task
    assert capsys.readouterr().err == ""


def test_incomplete_source_gives_the_remedy(moon, root, tmp_path):
    with pytest.raises(DatasetError, match="`minari download D4RL/pen/human-v2`, and give minari:D4RL/pen/human-v2"):
        get_dataset("D4RL/pen/human-v2")
    with pytest.raises(DatasetError, match="without the metadata.json.*minari:ID"):
        get_dataset(shutil.copy(root / MOON / "data" / "main_data.hdf5", tmp_path))


@pytest.mark.parametrize(
    ("env", "kwargs", "warning"),
    [
        (
            "Pendulum-v1",
            {},
            "does not come from Pendulum-v1 as configured: it was recorded with g=1.6, not 10.0.",
        ),
        (None, {"g": 3.7}, "it was recorded with g=1.6, not 3.7."),
        ("Pendulum-v1", {"g": 1.6, "render_mode": "rgb_array"}, None),
    ],
)
def test_different_environment_gives_a_warning(env, kwargs, warning, moon, capsys):
    task = load_task(env, f"minari:{MOON}", env_kwargs=kwargs)
    assert task["make_env"]().unwrapped.g == kwargs.get("g", 10.0)
    stderr = capsys.readouterr().err
    assert warning in stderr if warning else stderr == ""


def test_explicit_default_kwarg_gives_no_warning(edit_moon, capsys):
    load_task("Pendulum-v1", edit_moon({"kwargs": {"g": 10}}))
    assert capsys.readouterr().err == ""


def test_maze_has_dict_observations_and_an_evaluation_environment(maze):
    task = load_task(None, f"minari:{MAZE}", env_kwargs={"reward_type": "dense"})
    assert_data_matches(task["data"], maze)
    envs = task["make_env"](), task["make_eval_env"]()
    actual = [(env.spec.max_episode_steps, env.unwrapped.continuing_task, env.unwrapped.reward_type) for env in envs]
    assert actual == [(6, True, "dense"), (4, False, "dense")]
    assert (
        summarize_dataset(f"minari:{MAZE}")["observation size"] == "8 (achieved_goal 2, desired_goal 2, observation 4)"
    )


class Kitchen(gymnasium.Env):
    """Observes as Gymnasium-Robotics' kitchen does, with a goal for each appliance."""

    goals = {"microwave": Box(0, 1, (1,)), "kettle": Box(0, 1, (7,))}
    observation_space = Dict(observation=Box(0, 1, (4,)), desired_goal=Dict(goals), achieved_goal=Dict(goals))
    action_space = Box(-1, 1, (2,))

    def __init__(self, broken=False):
        if broken:
            raise AssertionError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_nested_observations_are_read_and_an_empty_error_is_located(root):
    spec = EnvSpec("Kitchen-v0", f"{__name__}:Kitchen", max_episode_steps=3)
    rows = record_with_minari(KITCHEN, gymnasium.make(spec), 2)
    assert_data_matches(load_task(None, f"minari:{KITCHEN}")["data"], rows)
    with pytest.raises(
        DatasetError, match=f"environment of minari:{KITCHEN}: AssertionError in .*test_minari_environments.py"
    ):
        load_task(None, f"minari:{KITCHEN}", env_kwargs={"broken": True})


def test_name_and_origin_restore_the_environments_without_the_dataset(maze, monkeypatch, tmp_path):
    first = load_task(None, f"minari:{MAZE}")
    assert_data_matches(load_task(first["name"])["data"], maze)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    origin = json.loads(json.dumps(first["origin"]))
    restored = load_task(first["name"], f"minari:{MAZE}", with_data=False, origin=origin)
    assert restored["make_eval_env"]().spec == first["make_eval_env"]().spec


def test_recorded_wrappers_are_restored_but_not_the_render_mode(root, edit_moon):
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1", max_episode_steps=3), -5.0, 5.0)
    record_with_minari("lab/scaled-v0", env, 1)
    assert load_task(None, "minari:lab/scaled-v0")["make_env"]().action_space.high == [5]
    env = load_task(None, edit_moon({"kwargs": {"render_mode": "human"}, "max_episode_steps": 1e6}))["make_env"]()
    assert (env.render_mode, env.spec.max_episode_steps) == (None, 1_000_000)


@pytest.mark.parametrize("location", ["environment", "wrapper", "spaces"])
def test_dataset_cannot_call_arbitrary_functions(location, edit_moon, tmp_path):
    call = {"entry_point": "os:makedirs", "kwargs": {"name": str(tmp_path / "called")}}
    change = {"additional_wrappers": [call | {"name": "Wrapper"}]} if location == "wrapper" else call
    directory = edit_moon(change, **({"action_space": None} if location == "spaces" else {}))
    with pytest.raises(DatasetError, match="os:makedirs, is not a gymnasium"):
        load_task(None, directory)
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    ("change", "metadata", "message"),
    [
        ({}, {"env_spec": None}, "does not record its environment. Give --env"),
        ({"entry_point": "absent_module:Robot"}, {}, "absent_module.*Install it, or give --env"),
        ({"entry_point": "__main__:Robot"}, {}, "in the recording program itself"),
        ({}, {"minari_version": "0.1.0"}, "does not support"),
        ({}, {"dataset_id": 5}, "metadata.json is not in Minari's format"),
    ],
)
def test_unrecoverable_environment_is_rejected(change, metadata, message, edit_moon):
    with pytest.raises(DatasetError, match=message):
        load_task(None, edit_moon(change, **metadata))


def test_missing_package_is_named(maze, edit_moon, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics.envs.maze.point_maze", None)
    with pytest.raises(DatasetError, match="pip install gymnasium-robotics"):
        load_task(None, f"minari:{MAZE}")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.arrow_storage", raising=False)
    with pytest.raises(DatasetError, match=r"minari\[arrow\]"):
        get_dataset(edit_moon({}, data_format="arrow"))


def test_minari_extra_includes_the_download_dependencies():
    from minari.storage.remotes import get_cloud_storage

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["minari"][0].startswith("minari[hdf5,hf]")
    assert get_cloud_storage().name == "farama-minari"  # This imports its client, and sends no request.
