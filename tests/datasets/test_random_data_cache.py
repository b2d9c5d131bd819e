"""A benchmark's random data is collected once, and never wrongly reused."""

import gymnasium
import numpy as np
import pytest

from d4rl_lite import load_task
from d4rl_lite.cache import random_data
from recordings import collect_rows, stack_rows

HOPPER = "hopper-random-v2"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    return tmp_path / "random"


def load_random_data(name=HOPPER, **options):
    """Return the data, and whether it had to be collected."""
    calls = []

    def collect(make_env):
        calls.append(name)
        return stack_rows(collect_rows(make_env(), 1))

    options = {"recipe": "one episode", "max_episode_steps": 5} | options
    return load_task(name, "random", collect=collect, **options)["data"], bool(calls)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)


@pytest.mark.parametrize("name", [HOPPER, "pointmaze-medium-navigate"])
def test_second_call_reads_the_same_data_from_disk(name, cache):
    (first, collected), (second, collected_again) = load_random_data(name), load_random_data(name)
    assert (collected, collected_again) == (True, False)
    assert_same_arrays(second, first)
    assert [path.suffix for path in cache.iterdir()] == [".npz"]


def test_tasks_of_one_robot_share_their_random_data(cache):
    load_random_data()
    assert not load_random_data("hopper-medium-v2")[1]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"name": "walker2d-random-v2"}),
        ({}, {"recipe": "two episodes"}),
        ({}, {"max_episode_steps": 6}),
        ({"name": "antmaze-medium-play-v2"}, {"name": "antmaze-large-play-v2"}),
        ({"name": "pointmaze-medium-navigate"}, {"name": "pointmaze-medium-navigate-singletask-task2-v0"}),
    ],
)
def test_other_settings_collect_again(before, after, cache):
    load_random_data(**before)
    assert load_random_data(**after)[1]


def test_another_mujoco_version_collects_again(cache, monkeypatch):
    load_random_data()
    version = random_data.version
    monkeypatch.setattr(random_data, "version", lambda name: "0.1" if name == "mujoco" else version(name))
    assert load_random_data()[1]


def test_edited_benchmark_collects_again(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(random_data, "SOURCE_PATHS", [path.copy_into(tmp_path) for path in random_data.SOURCE_PATHS])
    load_random_data()
    (tmp_path / "environments.py").write_text("alive_bonus = 2.0")
    assert load_random_data()[1]


@pytest.mark.parametrize("options", [{"name": "Pendulum-v1"}, {"env_kwargs": {"width": 64}}, {"recipe": ""}])
def test_data_that_the_key_does_not_cover_is_not_cached(options, cache):
    assert load_random_data(**options)[1] and not cache.exists()


def test_user_environment_under_a_benchmark_name_is_not_cached(cache, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, HOPPER, gymnasium.spec("Pendulum-v1"))
    assert load_random_data()[1] and not cache.exists()


def test_corrupt_file_is_collected_again_and_replaced(cache, capsys):
    expected, _ = load_random_data()
    [path] = cache.iterdir()
    content = path.read_bytes()
    indices = np.random.default_rng(0).choice(len(content), 10)
    flipped = [content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :] for index in indices]
    for corrupt in b"", content[:-1], content.replace(b"(5, 11)", b"(4, 11)"), *flipped:
        [path] = cache.iterdir()
        path.write_bytes(corrupt)
        data, collected = load_random_data()
        assert collected and "is corrupt" in capsys.readouterr().err
        assert_same_arrays(data, expected)
    assert not load_random_data()[1]


def test_interrupted_write_leaves_no_file(cache, monkeypatch):
    def interrupt(path, **arrays):
        path.write_bytes(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_random_data()
    assert list(cache.iterdir()) == []


def test_unwritable_cache_only_prints_a_message(cache, capsys):
    cache.touch()
    assert len(load_random_data()[0]["rewards"]) == 5
    assert "Cannot cache the random data" in capsys.readouterr().err
