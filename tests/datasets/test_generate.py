"""`python -m d4rl_lite generate`: its episodes against OGBench's script, its file, and the command."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import ogbench
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ogbench.manipspace.oracles.plan import button_plan, cube_plan, drawer_plan, window_plan

from d4rl_lite import DatasetError, load_task
from d4rl_lite.__main__ import main
from d4rl_lite.cache import downloads
from d4rl_lite.ogbench import generate, oracles

CUBE, SCENE, PUZZLE = NAMES = "cube-single-play", "scene-play", "puzzle-3x3-play"
DRAWER_AND_WINDOW_LOCKS = {"drawer": 0, "window": 1}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "OGBENCH_CACHE_DIRECTORY", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def get_generated_file(tmp_path_factory):
    """`get_generated_file(name)` is a file of two episodes, generated in this process."""

    def generate_in_process(name, episode_count, seed, worker_count):
        return (oracles.generate_episode(name, seed, index) for index in range(episode_count))

    @functools.cache
    def get_generated_file(name):
        path = tmp_path_factory.mktemp("generated") / "data.npz"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(generate, "generate_in_parallel", generate_in_process)
            generate.generate_dataset(name, path, episode_count=2)
        return path

    return get_generated_file


def start_generate(directory, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "d4rl_lite", "generate", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for_worker(process):
    """Wait until a worker has spent 0.2 s on its imports."""
    while process.poll() is None:
        for child in psutil.Process(process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # An import may start a short-lived child.
                if "spawn_main" in str(child.cmdline()) and child.cpu_times().user > 0.2:
                    return child
        time.sleep(0.02)
    pytest.fail(process.stderr.read())


def run_reference_scene_episode(env_seed, oracle_seed):
    """Run OGBench's loop on an unpatched environment. Return its columns, and (kind, locked, solved) per subtask."""
    env = gymnasium.make("scene-v0", mode="data_collection", terminate_at_goal=False, max_episode_steps=1001)
    settings = {"env": env, "noise": 0.1, "noise_smoothing": 0.5}
    oracle_by_task = {
        "cube": cube_plan.CubePlanOracle(**settings),
        "button": button_plan.ButtonPlanOracle(**settings),
        "drawer": drawer_plan.DrawerPlanOracle(**settings),
        "window": window_plan.WindowPlanOracle(**settings),
    }
    np.random.seed(oracle_seed)
    observation, info = env.reset(seed=env_seed)
    oracle = oracle_by_task[info["privileged/target_task"]]
    oracle.reset(observation, info)
    rows, subtasks, truncated = [], [], False
    while not truncated:
        action = np.clip(oracle.select_action(observation, info), -1, 1)
        next_observation, _, _, truncated, info = env.step(action)
        if oracle.done:
            kind = info["privileged/target_task"]
            locked = kind in DRAWER_AND_WINDOW_LOCKS and not info["button_states"][DRAWER_AND_WINDOW_LOCKS[kind]]
            subtasks.append((kind, locked, info["success"]))
            target_observation, target_info = env.unwrapped.set_new_target(p_stack=0.5)
            oracle = oracle_by_task[target_info["privileged/target_task"]]
            oracle.reset(target_observation, target_info)
        rows.append((observation, action, truncated, info["prev_qpos"], info["prev_qvel"], info["prev_button_states"]))
        observation = next_observation
    return dict(zip(("observations", "actions", "terminals", "qpos", "qvel", "button_states"), zip(*rows))), subtasks


def test_reused_environment_matches_ogbench_script_bit_for_bit(get_generated_file):
    get_generated_file(SCENE)
    episode = oracles.run_oracles(SCENE, 1, 2)
    expected, subtasks = run_reference_scene_episode(1, 2)
    kinds, locked, solved = map(np.array, zip(*subtasks))
    assert set(kinds) == {"cube", "button", "drawer", "window"}
    assert episode.solved == solved.tolist()
    assert solved[~locked].mean() > 0.85 and not solved[locked].any()
    assert list(episode.columns) == list(expected)
    for key, values in episode.columns.items():
        dtype = {"terminals": bool, "button_states": np.int64}.get(key, np.float32)
        np.testing.assert_array_equal(values, np.array(expected[key], dtype), strict=True)


# The authors' own script solves 85% in the scene, where a tenth of the subtasks ask it to move something locked.
@pytest.mark.parametrize(
    ("name", "subtasks", "min_solved_fraction"), [(CUBE, 22, 0.95), (SCENE, 40, 0.75), (PUZZLE, 60, 0.95)]
)
def test_oracles_solve_their_subtasks(get_generated_file, name, subtasks, min_solved_fraction):
    metadata = json.loads(np.load(get_generated_file(name))["generated"].item())
    assert (metadata["name"], metadata["episodes"], metadata["seed"]) == (name, 2, 0)
    assert metadata["subtasks"] == pytest.approx(subtasks, rel=0.2)
    assert metadata["solved"] >= min_solved_fraction * metadata["subtasks"]


@pytest.mark.parametrize(("name", "size"), [(CUBE, 28), (SCENE, 40), (PUZZLE, 55)])
def test_file_loads_in_ogbench_loader(get_generated_file, name, size):
    data = ogbench.load_dataset(get_generated_file(name), add_info=True)
    assert data["observations"].shape == data["next_observations"].shape == (2000, size)
    assert np.flatnonzero(data["terminals"]).tolist() == [999, 1999]
    assert ("button_states" in data) == (name != CUBE)
    np.testing.assert_array_equal(data["qpos"][:, :6], data["observations"][:, :6])  # both from before the step
    assert not np.array_equal(data["actions"][:1000], data["actions"][1000:])


def test_puzzle_gripper_stays_closed(get_generated_file):
    closure = np.load(get_generated_file(PUZZLE))["observations"][20:1001, 17] / 3
    assert closure.min() > 0.5


@given(y=st.floats(-0.375, 0.375, width=32), z=st.floats(0, 0.125, width=32), row=st.integers(0, 2))
def test_one_row_with_a_hidden_cube_fails_the_scene_filter(y, z, row):
    qpos = np.zeros((3, 25))
    qpos[row, 15:17] = y, z
    is_hidden = y >= 0.29 or (y <= -0.3 and (z < 0.06 or z > 0.08))
    assert oracles.is_cube_always_visible(qpos) != is_hidden


def test_filtered_episode_is_regenerated_with_new_seeds(monkeypatch):
    seeds = []

    def hide_cube_in_alternate_calls(name, *pair):
        seeds.extend(pair)
        return oracles.Episode({"qpos": np.full((1, 25), 0.3 if len(seeds) % 4 else 0.0)}, [])

    monkeypatch.setattr(oracles, "run_oracles", hide_cube_in_alternate_calls)
    for seed, index in (0, 0), (0, 1), (1, 0):
        assert not oracles.generate_episode(SCENE, seed, index).columns["qpos"].any()
    assert len(set(seeds)) == len(seeds) == 12


def test_two_workers_write_the_same_file_as_one_process(get_generated_file, tmp_path):
    process = start_generate(tmp_path, CUBE, "new directory/cube.npz", "--episodes", "2", "--workers", "2")
    stdout, stderr = process.communicate(timeout=300)
    assert stdout.startswith("Wrote new directory/cube.npz. The oracles solved ")
    assert "2/2" in stderr and "Warn" not in stderr
    assert os.listdir(tmp_path / "new directory") == ["cube.npz"]
    assert (tmp_path / "new directory" / "cube.npz").read_bytes() == get_generated_file(CUBE).read_bytes()


def test_missing_ogbench_names_the_install_command(tmp_path):
    (tmp_path / "ogbench.py").write_text("raise ImportError('absent')")
    process = start_generate(tmp_path, CUBE, "cube.npz", "--workers", "1")
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "pip install" in message and "Traceback" not in message
    assert not (tmp_path / "cube.npz").exists()


def test_worker_count_defaults_to_the_available_cores(tmp_path, monkeypatch):
    calls = []

    def collect_episodes(name, episode_count, seed, worker_count):
        calls.append((name, episode_count, seed, worker_count))
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "process_cpu_count", lambda: 7)
    monkeypatch.setattr(generate, "collect_episodes", collect_episodes)
    with pytest.raises(SystemExit, match="130"):
        main(["generate", "scene-play-v0", str(tmp_path / "data.npz"), "--seed", "3"])
    assert calls == [(SCENE, 1000, 3, 7)]


@pytest.mark.parametrize("interruption", ["Ctrl-C", "kill the command", "kill its worker"])
def test_interrupted_command_leaves_no_file_and_no_worker(tmp_path, interruption):
    with start_generate(tmp_path, CUBE, "cube.npz", "--workers", "1") as process:
        worker = wait_for_worker(process)
        if interruption == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        elif interruption == "kill the command":
            process.kill()
        else:
            worker.kill()
        message = process.communicate(timeout=60)[1]  # The pipes close only when the worker has ended too.
    assert (
        process.returncode == {"Ctrl-C": 130, "kill the command": -signal.SIGKILL, "kill its worker": 1}[interruption]
    )
    assert "Traceback" not in message
    assert ("fewer --workers" in message) == (interruption == "kill its worker")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cube-double-play", "new.npz"], "The names are cube-single-play"),
        (["hopper-medium-v2", "new.npz"], "The names are cube-single-play"),
        ([CUBE, "new.hdf5"], "must end in .npz"),
        ([CUBE, "mine.npz"], "mine.npz exists"),
        ([CUBE, "mine.npz/new.npz"], "Cannot write mine.npz/new.npz"),
        ([CUBE, "cache/cube-single-play-v0.npz"], "would be mistaken for OGBench's published file"),
        ([CUBE, "link/cube-single-play-v0-val.npz"], "would be mistaken for OGBench's published file"),
        ([CUBE, "new.npz", "--episodes", "0"], "--episodes must be from 1 to 10,000"),
        ([CUBE, "new.npz", "--episodes", "10001"], "--episodes must be from 1 to 10,000"),
        ([CUBE, "new.npz", "--seed", "-1"], "--seed must be from 0"),
        ([CUBE, "new.npz", "--workers", "0"], "--workers must be at least 1"),
    ],
)
def test_invalid_argument_is_rejected_before_any_episode(arguments, message, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(generate, "collect_episodes")
    Path("mine.npz").write_bytes(b"user data")
    Path("link").symlink_to(cache)
    with pytest.raises(SystemExit, match=message):
        main(["generate", *arguments])
    assert sorted(os.listdir()) == ["link", "mine.npz"]
    assert Path("mine.npz").read_bytes() == b"user data"


def test_generated_file_in_the_cache_is_rejected(get_generated_file, cache):
    cache.mkdir()
    shutil.copy(get_generated_file(CUBE), cache / "cube-single-play-v0.npz")
    with pytest.raises(DatasetError, match="not the published file.*generate.*--dataset"):
        downloads.fetch_dataset(CUBE)


def test_generated_data_is_identified_without_a_warning(get_generated_file, capsys):
    task = load_task(CUBE, str(get_generated_file(CUBE)))
    assert len(task["data"]["rewards"]) == 2000
    assert task["origin"]["generated"]["name"] == CUBE
    assert "warnings" not in task["origin"]
    capsys.readouterr()
    main(["check", str(get_generated_file(CUBE))])
    assert "generated" in "".join(capsys.readouterr()).replace(str(get_generated_file(CUBE)), "").lower()
