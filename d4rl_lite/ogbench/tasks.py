"""OGBench's single tasks: their names and their environments."""

import copy
import functools
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium

from d4rl_lite.errors import DatasetError

PAPER_NAMES = ("cube-single-play", "puzzle-3x3-play", "scene-play")
DEFAULT_TASK_SUFFIX = "-singletask-task1-v0"
NAME_PATTERN = re.compile(
    r"(?P<environment>scene|(?:cube|puzzle)-\w+|\w+(?:maze|soccer)-\w+(?!-play))"
    r"-(?P<dataset>play|noisy|navigate|stitch|explore)"
    r"(?P<task>-singletask(?:-task\d+)?-v0)?"
)
# dm_control requires labmaze, which has no wheel for this Python and which OGBench never imports.
INSTALL_COMMAND = "pip install absl-py dm-env lxml && pip install --no-deps dm_control ogbench"


class OGBenchTask(NamedTuple):
    name: str  # in full, as scene-play-singletask-task1-v0
    short_name: str  # scene-play
    env_id: str  # scene-singletask-task1-v0
    file_name: str  # scene-play-v0.npz

    @property
    def has_arm(self) -> bool:
        return self.name.startswith(("cube", "puzzle", "scene"))


def find_ogbench_task(name: str) -> OGBenchTask | None:
    """Return the task of a short or full `name`, or None if it does not have the form of an OGBench name."""
    match = NAME_PATTERN.fullmatch(name)
    if match is None:
        return None
    short_name = f"{match['environment']}-{match['dataset']}"
    task = match["task"] or DEFAULT_TASK_SUFFIX
    return OGBenchTask(short_name + task, short_name, match["environment"] + task, f"{short_name}-v0.npz")


def import_ogbench() -> ModuleType:
    """Import OGBench, which registers its environments, or raise DatasetError with the command that installs it."""
    # Users cannot act on these warnings, about the arms' own action space and a display that is not needed.
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
    warnings.filterwarnings("ignore", ".*DISPLAY environment variable", module="glfw")
    try:
        import ogbench
    except ImportError as error:
        raise build_install_error(error) from error
    return ogbench


def build_install_error(error: ImportError) -> DatasetError:
    return DatasetError(
        f"This task needs OGBench ({error}). In a clone of refit-rl, `uv run` installs it. With pip, run:\n"
        f"  {INSTALL_COMMAND}"
    )


def make_ogbench_env(env_id: str, **kwargs: Any) -> gymnasium.Env:
    import_ogbench()
    from d4rl_lite.physics import restore_ogbench_physics  # Imported here, so that resolving names needs no MuJoCo.

    try:
        env = gymnasium.make(env_id, **kwargs)
    except ImportError as error:  # OGBench imports dm_control lazily.
        raise build_install_error(error) from error
    restore_ogbench_physics(env)
    return env


def create_env_factory(task: OGBenchTask, **kwargs: Any) -> Callable[[], gymnasium.Env]:
    make_env = functools.partial(make_ogbench_env, task.env_id, **kwargs)
    return ArmEnvFactory(make_env) if task.has_arm else make_env


class ArmEnvFactory:
    """Returns copies of one template environment. The template is never stepped, so all copies start in one state."""

    def __init__(self, make_template: Callable[[], gymnasium.Env]) -> None:
        self.make_template = make_template
        self.get_template = functools.cache(make_template)

    def __call__(self) -> gymnasium.Env:
        return copy_arm_env(self.get_template())

    def __reduce__(self) -> tuple:  # A worker process makes its own template.
        return ArmEnvFactory, (self.make_template,)


def copy_arm_env(env: gymnasium.Env) -> gymnasium.Env:
    """Copying is ten times as fast as `gymnasium.make`. Copies share the XML tree, which only compiles the model."""
    from dm_control import mjcf

    shared_elements = {}
    pending = list(vars(env.unwrapped).values())
    while pending:
        value = pending.pop()
        if isinstance(value, mjcf.Element):
            shared_elements[id(value)] = value
        elif isinstance(value, list):
            pending += value
    return copy.deepcopy(env, memo=shared_elements)


def compute_success_score(episode_return: float, last_info: dict[str, Any]) -> float:
    return 100.0 * last_info["success"]
