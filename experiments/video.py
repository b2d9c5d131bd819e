"""Record a video through Gymnasium's rendering, without a display. PyAV encodes MP4, and Pillow GIF."""

import contextlib
import dataclasses
import importlib
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import av
import gymnasium
import numpy as np
from PIL import Image
from tqdm import tqdm

from experiments.errors import UsageError, require

MAX_SECONDS = {".mp4": 600, ".gif": 30}  # Pillow holds all of a GIF's frames in memory.
MAX_FRAME_RATE = 30  # A faster environment, such as Hopper at 125 steps a second, is rendered every few steps.
GIF_COLOR_COUNT = 64
DEBIAN_PACKAGES = {"egl": "libegl1 libgl1 libgl1-mesa-dri", "osmesa": "libosmesa6"}

type FrameEncoder = Callable[[Image.Image], None]


@dataclasses.dataclass(frozen=True)
class VideoOptions:
    """The video's path, maximum duration and width, validated on construction."""

    path: Path
    seconds: float | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        require(self.suffix in MAX_SECONDS, f"--video must end in .mp4 or .gif, not {self.path.name!r}.")
        require(self.path.parent.is_dir(), f"--video: there is no directory {self.path.parent}.")
        require(not self.path.is_dir(), f"--video: {self.path} is a directory.")
        limit = MAX_SECONDS[self.suffix]
        require(
            0 < self.max_duration <= limit,
            f"--video-seconds must be above 0 and at most {limit} for a {self.suffix}, not {self.seconds}.",
        )
        is_width_valid = self.width is None or 16 <= self.width <= 1024
        require(is_width_valid, f"--video-width must be from 16 to 1024, not {self.width}.")

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def max_duration(self) -> float:
        return MAX_SECONDS[self.suffix] if self.seconds is None else self.seconds


@contextlib.contextmanager
def run_headless() -> Iterator[None]:
    """Select pygame's dummy drivers, unless the user has set others. `os.environ` is restored on exit."""
    dummy_drivers = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    with mock.patch.dict(os.environ, dummy_drivers | dict(os.environ)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not in the possible render_modes")  # OGBench's arms declare none.
        yield


def configure_opengl() -> None:
    """On Linux, default MUJOCO_GL to EGL, and require that the backend can create a context."""
    if sys.platform != "linux":
        return
    backend = os.environ.setdefault("MUJOCO_GL", "egl")
    if backend not in DEBIAN_PACKAGES:
        return
    try:
        context = importlib.import_module(f"mujoco.{backend}").GLContext
        context(1, 1).free()
    except Exception as error:  # Without its library, PyOpenGL raises AttributeError among others.
        raise UsageError(
            f"MuJoCo cannot render with {backend} ({error}). On Debian: apt install {DEBIAN_PACKAGES[backend]}"
        ) from error
    # Gymnasium reads MUJOCO_GL when it renders. `mujoco.Renderer`, which OGBench uses, read it on import.
    vars(importlib.import_module("mujoco.rendering.classic.gl_context"))["GLContext"] = context


def configure_scene(env: Any) -> None:
    """Set a MuJoCo environment's lighting and camera. The physics is unchanged."""
    model = env.model
    # Without a GPU, shadows and reflections take two thirds of a frame's time.
    model.light_castshadow[:], model.mat_reflectance[:] = 0, 0
    renderer = getattr(env, "mujoco_renderer", None)
    if renderer is None or renderer.camera_id != -1:
        return
    cameras = [model.camera(index).name for index in range(model.ncam)]
    if isinstance(getattr(env, "maze", None), str):  # D4RL's mazes, from above
        wall_positions = model.geom_pos[model.geom_bodyid == 0]
        center, span = (wall_positions.min(0) + wall_positions.max(0)) / 2, np.ptp(wall_positions, axis=0).max()
        floor = model.geom("floor")
        floor.matid, floor.rgba = -1, (0.1, 0.15, 0.25, 1.0)  # The ant is hard to see on a chequered floor.
        renderer.default_cam_config = {"lookat": center, "distance": 1.4 * span, "elevation": -90.0}
    elif "track" in cameras:  # Gymnasium's default camera is fixed, so a running robot leaves its view.
        renderer.camera_id = cameras.index("track")


def get_step_rate(env: Any) -> float:
    if env.has_wrapper_attr("control_timestep"):  # OGBench's arms
        return 1 / env.get_wrapper_attr("control_timestep")()
    return env.metadata.get("render_fps") or MAX_FRAME_RATE


class VideoRecorder(gymnasium.Wrapper):
    """Renders one episode, and truncates it at `options.max_duration`."""

    def __init__(self, env: gymnasium.Env, options: VideoOptions, path: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(env)
        self.options, self.path, self.stack = options, path, stack
        self.step_count = self.frame_count = 0

    @property
    def duration(self) -> float:
        return float(self.frame_count / self.frame_rate)

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        if type(getattr(self.unwrapped, "model", None)).__name__ == "MjModel":  # OGBench compiles it on reset.
            configure_opengl()
            configure_scene(self.unwrapped)
        step_rate = get_step_rate(self.env)
        self.stride = math.ceil(step_rate / MAX_FRAME_RATE)
        self.frame_rate = Fraction(step_rate / self.stride).limit_denominator(1000)
        first_frame = self.render_frame()
        width = self.options.width or first_frame.width
        # H.264 needs an even width and height.
        self.size = 2 * math.ceil(width / 2), 2 * math.ceil(width * first_frame.height / first_frame.width / 2)
        open_encoder = open_gif_encoder if self.options.suffix == ".gif" else open_mp4_encoder
        self.encode = self.stack.enter_context(open_encoder(self.path, self.frame_rate, self.size))
        self.progress_bar = self.stack.enter_context(tqdm(desc="video", unit=" frames", leave=False, disable=None))
        self.write_frame(first_frame)
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_count += 1
        is_complete = self.duration >= self.options.max_duration
        if not is_complete and (self.step_count % self.stride == 0 or terminated or truncated):
            self.write_frame(self.render_frame())
        return observation, reward, terminated, truncated or is_complete, info

    def render_frame(self) -> Image.Image:
        requirement = 'A video needs an environment that is made with render_mode="rgb_array" and renders RGB frames'
        try:
            frame = self.env.render()
        except Exception as error:  # A user's environment can raise anything.
            raise UsageError(f"{requirement}. Its `render` raised {error!r}.") from error
        is_rgb = isinstance(frame, np.ndarray) and frame.shape[2:] == (3,) and frame.dtype == np.uint8
        require(is_rgb, f"{requirement}. Its `render` did not return a uint8 array of shape (height, width, 3).")
        return Image.fromarray(frame)

    def write_frame(self, image: Image.Image) -> None:
        self.encode(image.resize(self.size, Image.Resampling.BOX))
        self.frame_count += 1
        self.progress_bar.update()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, which it replaces if the block succeeds."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as directory:
        temporary_path = Path(directory).absolute() / f"output{path.suffix.lower()}"
        yield temporary_path
        temporary_path.replace(path)


@contextlib.contextmanager
def record_video(env: gymnasium.Env, options: VideoOptions) -> Iterator[VideoRecorder]:
    """Wrap `env` in a recorder. An existing file is replaced only by a complete video."""
    with write_atomically(options.path) as temporary_path, contextlib.ExitStack() as stack:
        yield VideoRecorder(env, options, temporary_path, stack)


@contextlib.contextmanager
def open_mp4_encoder(path: Path, rate: Fraction, size: tuple[int, int]) -> Iterator[FrameEncoder]:
    with av.open(path, "w") as file:
        stream = file.add_stream("h264", rate, width=size[0], height=size[1])
        yield lambda image: file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())


@contextlib.contextmanager
def open_gif_encoder(path: Path, rate: Fraction, size: tuple[int, int]) -> Iterator[FrameEncoder]:
    frames: list[Image.Image] = []
    yield lambda image: frames.append(image.quantize(GIF_COLOR_COUNT))
    # GIF durations are multiples of 10 ms. Rounding the end times, not the durations, preserves the mean rate.
    end_times = [10 * round(100 * index / rate) for index in range(len(frames) + 1)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=np.diff(end_times).tolist(), loop=0)
