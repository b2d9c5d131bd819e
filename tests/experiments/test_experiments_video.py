"""Videos of a saved policy: their frames, headless rendering, and independence from the evaluation."""

import os
import sys

import av
import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import d4rl_lite
from experiments import video
from experiments.errors import UsageError
from experiments.saved import load_agent
from tiny_runs import ROOT, SHALLOW_NETWORKS, make_toy_task, read_metrics, run_command


def read_mp4(path):
    with av.open(path) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return np.array(frames, float), file.streams.video[0].average_rate


class StepCounter(gymnasium.Wrapper):
    """Its frames have odd dimensions, and each pixel is twice the step count. An episode has 100 steps at 125 Hz."""

    metadata = {"render_fps": 125}
    actions = []

    def __init__(self, env):
        super().__init__(env.unwrapped)

    def reset(self, **options):
        self.step_count, StepCounter.actions = 0, []
        return self.env.reset(**options)

    def step(self, action):
        self.step_count += 1
        StepCounter.actions.append(action)
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, self.step_count == 100, False, info

    def render(self):
        self.unwrapped.np_random.random()  # Rendering changes the episode's random numbers.
        return np.full((21, 31, 3), 2 * self.step_count, np.uint8)


@pytest.fixture(scope="module")
def agent(reference_run):
    agent = load_agent(reference_run("iql_refit"), task=make_toy_task(StepCounter))
    agent.args = type(agent.args)(**vars(agent.args) | {"max_episode_steps": None})
    return agent


def test_video_runs_in_real_time_and_changes_no_score(agent, tmp_path):
    before = agent.evaluate(1)
    first_action = StepCounter.actions[0]
    assert agent.film(tmp_path / "a: 100%d.mp4") == 21 / 25
    assert StepCounter.actions[0] == pytest.approx(first_action)
    frames, rate = read_mp4(str(tmp_path / "a: 100%d.mp4"))
    assert (frames.shape, rate) == ((21, 22, 32, 3), 25)
    assert frames.mean((1, 2, 3)) == pytest.approx(10 * np.arange(21), abs=3)
    assert agent.evaluate(1) == before and os.listdir(tmp_path) == ["a: 100%d.mp4"]


def test_gif_is_truncated_and_scaled(agent, tmp_path):
    agent.film(tmp_path / "a.GIF", seconds=0.4, width=62)
    with Image.open(tmp_path / "a.GIF") as gif:
        frames = [
            (frame.convert("L").getpixel((0, 0)), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
        ]
        assert gif.size == (62, 42)
    assert frames == [(10 * index, 40) for index in range(10)] and len(StepCounter.actions) < 50


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.npz", {}, "must end in .mp4 or .gif"),
        ("absent/a.mp4", {}, "no directory"),
        ("a.gif", {"seconds": 31}, "at most 30"),
        ("a.mp4", {"seconds": float("nan")}, "above 0"),
        ("a.mp4", {"width": 0}, "from 16 to 1024"),
    ],
)
def test_invalid_video_option_is_rejected(name, options, message, agent, tmp_path):
    with pytest.raises(UsageError, match=message):
        agent.film(tmp_path / name, **options)


def test_failure_preserves_the_existing_video(agent, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_text("earlier")
    render = StepCounter.render
    monkeypatch.setattr(StepCounter, "render", lambda self: render(self) if self.step_count < 50 else None)
    with pytest.raises(UsageError, match="did not return a uint8 array"):
        agent.film(tmp_path / "a.mp4")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.mp4": "earlier"}


def test_environment_without_render_mode_is_rejected(reference_run, tmp_path):
    with pytest.raises(UsageError, match='takes render_mode="rgb_array"'):
        load_agent(reference_run("iql_refit"), env="toy_robot:Slider-v0").film(tmp_path / "a.mp4")


@pytest.fixture
def no_display(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL":
        monkeypatch.delenv(name, raising=False)


def record_two_frames(name, path, move=lambda robot: None):
    """Return the first two frames of a benchmark, and the frame rate."""
    with video.run_headless():
        env = d4rl_lite.load_task(name, env_kwargs={"render_mode": "rgb_array"}, with_data=False)["make_env"]()
        with env, video.record_video(env, video.VideoOptions(path)) as recorder:
            recorder.reset(seed=0)
            move(env.unwrapped)
            recorder.step(np.ones(env.action_space.shape, np.float32))
    return read_mp4(path)


def test_camera_tracks_the_robot(no_display, tmp_path):
    def move_forward(robot):
        robot.data.qpos[0] += 20

    frames, rate = record_two_frames("halfcheetah-random-v2", tmp_path / "a.mp4", move_forward)
    orange = (frames[..., 0] > frames[..., 2] + 40).sum((1, 2))
    assert rate == 20 and orange[0] > 1000 and orange[1] == pytest.approx(orange[0], rel=0.3)
    assert "MUJOCO_GL" not in os.environ


def test_ant_is_visible_at_the_start_and_the_goal(no_display, tmp_path):
    def move_to_goal(robot):
        robot.data.qpos[:2] = robot.target_goal

    frames, _ = record_two_frames("antmaze-large-play-v2", tmp_path / "a.mp4", move_to_goal)
    change = frames[1, ..., 0] - frames[0, ..., 0]
    assert (change > 60).sum() > 10 and (change < -60).sum() > 10


def test_ogbench_renders_although_mujoco_was_imported_first(no_display, tmp_path):
    frames, rate = record_two_frames("cube-single-play", tmp_path / "a.mp4")
    red = frames[..., 0] > frames[..., 1] + 100
    assert rate == 20 and red[0].sum() > 10 and np.abs(frames[1] - frames[0]).max() > 50


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems include OpenGL.")
def test_cli_renders_mujoco_or_names_the_missing_package(reference_run, no_display, tmp_path):
    directory = reference_run("iql_refit", env="hopper-medium-v2", dataset="random", **SHALLOW_NETWORKS)
    arguments = ["python", "-m", "experiments.evaluate", directory, "--video", "hop.mp4"]
    # With no list of drivers, EGL is as if Mesa were not installed.
    failed = run_command(arguments, tmp_path, PYTHONPATH=ROOT, __EGL_VENDOR_LIBRARY_DIRS=tmp_path)
    assert failed.returncode == 1 and "apt install libegl1" in failed.stderr and "Traceback" not in failed.stderr
    assert os.listdir(tmp_path) == []

    result = run_command(arguments, tmp_path, PYTHONPATH=ROOT)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"score {read_metrics(directory)[-1]['eval/score']:.6g} ±" in result.stdout
    assert read_mp4(tmp_path / "hop.mp4")[0].shape == (3, 480, 480, 3)  # steps 0, 5 and 7
