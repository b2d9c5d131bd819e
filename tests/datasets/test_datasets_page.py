"""The examples of docs/datasets.md. Each conversion runs on a file whose rejection names it."""

import re
import shlex
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
from dataset_fixtures import RandomObservationEnv, make_box, stack_dict_rows
from gymnasium import spaces
from point_env import DICT_POINT, EPISODE_COUNT, HORIZON, POINT, assert_same_transitions, record_point

from d4rl_lite import DatasetError, load_task
from d4rl_lite.__main__ import main, make_parser
from recordings import collect_rows, record_arrays, save_arrays, stack_rows

PAGE = (Path(__file__).parents[2] / "docs" / "datasets.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_example(preceding_text):
    """Return the first Python block after `preceding_text`."""
    return PAGE[PAGE.index(preceding_text) :].split("```python\n")[1].split("```")[0]


def get_conversion(name):
    return get_example(f"**{name}**")


def run_conversion(code, env_name=POINT):
    names = {}
    exec(get_example("### Conversions") + code, names)
    np.savez("converted.npz", **names["data"])
    task = load_task(env_name, "converted.npz")
    assert "origin" not in task  # no warnings
    return task["data"]


def assert_rejected(source, conversion_name):
    with pytest.raises(DatasetError, match=f'See "{conversion_name}" in docs/datasets.md#conversions'):
        load_task(POINT, str(source))


def test_commands_parse():
    commands = re.findall(r"^(?:\$ )?python -m d4rl_lite (.*)", PAGE, re.MULTILINE)
    parsed_commands = [make_parser().parse_args(shlex.split(command)).command for command in commands]
    assert parsed_commands == ["generate", "fetch", "check"]


def test_check_prints_the_documented_summary(capsys):
    exec(get_example("## Dataset files"), {})
    command, expected = re.search(r"\$ python -m d4rl_lite (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()
    main(shlex.split(command))
    assert capsys.readouterr() == (expected, "")


def test_recording_loop_handles_a_reused_array_and_a_dict():
    loop = get_example("## Dataset files")
    exec(loop.replace("Pendulum-v1", "ArrayReusing-v0"), {})
    expected = record_arrays("ArrayReusing-v0", 5)["observations"]
    np.testing.assert_array_equal(load_task("ArrayReusing-v0", "pendulum.npz")["data"]["observations"], expected)
    exec(loop.replace("Pendulum-v1", DICT_POINT) + get_example("For `Dict` observations"), {})
    expected = stack_dict_rows(collect_rows(gymnasium.make(DICT_POINT), 5))["observations/velocity"]
    np.testing.assert_array_equal(load_task(DICT_POINT, "goals.npz")["data"]["observations"]["velocity"], expected)


def add_dummy_rows(raw, index):
    """Return T + 1 rows for each episode of T steps, with the dummy action and reward at `index`, 0 or -1."""
    ends = np.flatnonzero(raw["terminals"] | raw["timeouts"])
    starts = np.append(0, ends[:-1] + 1)
    arrays = {"observations": np.insert(raw["observations"], ends + 1, raw["next_observations"][ends], axis=0)}
    for key in "actions", "rewards":
        arrays[key] = np.insert(raw[key], starts if index == 0 else ends + 1, 0, axis=0)
    return arrays | {key: np.insert(raw[key], starts, False) for key in ("terminals", "timeouts")}


@pytest.mark.parametrize("goal_radius", [0.0, 0.6])
def test_dummy_first_row(goal_radius, tmp_path):
    raw = record_point(goal_radius=goal_radius)
    assert_rejected(save_arrays(tmp_path, add_dummy_rows(raw, 0)), "Dummy first row")
    assert_same_transitions(run_conversion(get_conversion("Dummy first row")), raw)


@pytest.mark.parametrize("env_name", ["halfcheetah-medium-v2", "Pendulum-v1"])
def test_dummy_first_row_is_detected_under_nonlinear_dynamics(env_name, tmp_path):
    raw = record_arrays(env_name, 4, max_episode_steps=50)
    with pytest.raises(DatasetError, match="one row late"):
        load_task(env_name, save_arrays(tmp_path, add_dummy_rows(raw, 0)))


def test_dummy_last_row(tmp_path):
    raw = record_point(goal_radius=0.6)
    assert_rejected(save_arrays(tmp_path, add_dummy_rows(raw, -1)), "Dummy last row")
    assert_same_transitions(run_conversion(get_conversion("Dummy first row") + get_conversion("Dummy last row")), raw)


def test_dummy_last_row_after_a_timeout_needs_no_conversion(tmp_path):
    raw = record_point()
    assert_same_transitions(load_task(POINT, save_arrays(tmp_path, add_dummy_rows(raw, -1)))["data"], raw)


@pytest.mark.parametrize("env_count", [1, 3])
def test_environment_axis(env_count, tmp_path):
    raw = record_point()
    buffer = {key: np.stack(np.split(values, env_count), axis=1) for key, values in raw.items()}
    assert_rejected(save_arrays(tmp_path, buffer), "Environment axis")
    assert_same_transitions(run_conversion(get_conversion("Environment axis")), raw)


def test_robomimic():
    raw = stack_dict_rows(collect_rows(gymnasium.make(DICT_POINT), 3))
    raw["rewards"][HORIZON - 1] = 1
    with h5py.File("data.hdf5", "w") as file:
        for key, values in raw.items():
            path = key.replace("observations", "obs").replace("timeouts", "dones")
            file.update({f"data/demo_{index}/{path}": rows for index, rows in enumerate(np.split(values, 3))})
    assert_rejected("data.hdf5", "robomimic")
    data = run_conversion(get_conversion("robomimic"), DICT_POINT)
    for key in "observations", "next_observations":
        np.testing.assert_array_equal(data[key]["position"], raw[f"{key}/position"])
    np.testing.assert_array_equal(data["actions"], raw["actions"])
    np.testing.assert_array_equal(data["episode_ends"], raw["timeouts"])
    assert np.flatnonzero(data["terminals"]).tolist() == [HORIZON - 1]


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_parquet_and_csv(file_format, monkeypatch):
    raw = record_point()
    table = pd.DataFrame({"next.reward": raw["rewards"], "next.success": raw["terminals"]})
    table["episode_index"] = np.arange(EPISODE_COUNT).repeat(HORIZON)
    code = get_conversion("Parquet and CSV")
    if file_format == "csv":
        table[["observation.state.0", "observation.state.1"]] = raw["observations"]
        table[["action.0", "action.1"]] = raw["actions"]
        table.to_csv("data.csv")
        assert_rejected("data.csv", "Parquet and CSV")
        code = code.replace('pd.read_parquet("dataset/data")  # or ', "")
    else:
        table["observation.state"] = list(raw["observations"])
        table["action"] = list(raw["actions"])
        for path in Path("dataset/meta/info.json"), Path("dataset/data/file-000.parquet"):
            path.parent.mkdir(parents=True)
            path.touch()
        assert_rejected("dataset", "Parquet and CSV")
        assert_rejected("dataset/data/file-000.parquet", "Parquet and CSV")
        monkeypatch.setattr(pd, "read_parquet", lambda path: table)  # pyarrow is not a dependency.
    data = run_conversion(code)
    for key in "observations", "actions", "rewards", "next_observations":
        np.testing.assert_allclose(data[key], raw[key][~raw["timeouts"]], rtol=1e-6)
    assert data["episode_ends"].sum() == EPISODE_COUNT


@pytest.mark.parametrize("space", [spaces.Tuple((make_box(2), spaces.Discrete(2))), make_box(2, 2)])
def test_flatten_observation_is_the_remedy_for_other_spaces(space, tmp_path, monkeypatch):
    def make_flat_env():
        return gymnasium.wrappers.FlattenObservation(RandomObservationEnv(space))

    spec = gymnasium.envs.registration.EnvSpec("Flat-v0", make_flat_env, max_episode_steps=4)
    monkeypatch.setitem(gymnasium.registry, "Flat-v0", spec)
    raw = stack_rows(collect_rows(gymnasium.make("Flat-v0"), 2))
    with pytest.raises(DatasetError, match="Wrap the environment in `gymnasium.wrappers.FlattenObservation`"):
        load_task("RandomObservation-v0", save_arrays(tmp_path, raw), env_kwargs={"space": space})
    assert_same_transitions(load_task("Flat-v0", save_arrays(tmp_path, raw))["data"], raw)
