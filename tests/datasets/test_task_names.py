"""Resolution of task names and environment arguments."""

import pytest

from d4rl_lite import DatasetError, get_full_name, get_time_limit, load_task


@pytest.mark.parametrize("dataset", [None, "random"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maze2d-medium-v1", "not supported.*minari download D4RL/pointmaze/medium-v2"),
        ("maze2d-umaze-dense-v1", "not supported.*minari:D4RL/pointmaze/umaze-dense-v2"),
        ("pen-human-v1", "not supported.*minari:D4RL/pen/human-v2"),
        ("kitchen-mixed-v0", "not supported.*minari:D4RL/kitchen/mixed-v2"),
        ("ant-medium-v2", "ant tasks are not supported"),
        ("antmaze-umaze-v0", "not supported.*antmaze-umaze-v2"),
        ("hoper-medium-v2", "nearest name is hopper-medium-v2"),
        ("cube-singel-play", "nearest name is cube-single-play"),
        ("Pendulm-v1", "nearest name is Pendulum-v1"),
    ],
)
def test_unsupported_name_gives_an_alternative(name, message, dataset):
    with pytest.raises(DatasetError, match=message):
        load_task(name, dataset)


def test_invalid_env_kwargs_are_named_without_a_name_suggestion():
    with pytest.raises(DatasetError, match="^Cannot make --env Pendulum-v1: .*gravity"):
        load_task("Pendulum-v1", "random", env_kwargs={"gravity": 1})
    with pytest.raises(DatasetError, match="Pendulum-v1 has no dataset of its own"):
        load_task("Pendulum-v1")


def test_task_without_data_reads_no_file_and_keeps_its_arguments():
    task = load_task("Pendulum-v1", "absent.npz", env_kwargs={"g": 1.6}, max_episode_steps=3, with_data=False)
    env = task["make_env"]()
    assert (task["data"], env.unwrapped.g, env.spec.max_episode_steps) == ({}, 1.6, 3)
    assert load_task("hopper-medium-v2", with_data=False)["score"](3234.3, {}) == pytest.approx(100)


def test_names_and_time_limits():
    assert get_full_name("scene-play") == "scene-play-singletask-task1-v0"
    for name in "scene-play-singletask-task2-v0", "antmaze-medium-play-v2", "boat:Boat-v0":
        assert get_full_name(name) == name
    names = "cube-single-play", "scene-play-singletask-task2-v0", "antmaze-umaze-v2", "Pendulum-v1", "cube-none-play"
    assert list(map(get_time_limit, names)) == [200, 750, 700, None, None]
