"""After an edit to a task's code or data files, no command returns the old result or mixes it with new ones."""

import contextlib
import importlib
import inspect
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest

import d4rl_lite
from tiny_runs import (
    ROOT,
    assert_same_run,
    find_episode_boundaries,
    get_default_run_directory,
    make_toy_task,
    read_checkpoint,
    read_config,
    read_files,
    read_metrics,
    run_checked,
    run_script,
    run_until_signal,
)

# No episode reaches the goal bonus, so neither the behaviour hash nor the data reveals an edit to it.
PROJECT_FILES = {
    "boat.py": """
import json
import gymnasium
import toy_robot
from harbor.rewards import compute_docking_bonus

class Boat(toy_robot.Slider):
    def __init__(self):
        super().__init__()
        with open("reward.json") as file:
            self.bonus = json.load(file)["bonus"]

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if observation[0] > 50:
            reward += 100 + self.bonus + compute_docking_bonus()
        return observation, reward, terminated, truncated, info

gymnasium.register("Boat-v0", Boat, max_episode_steps=7)
""",
    "reward.json": '{"bonus": 100}',
    "harbor/__init__.py": "FEE = 100",
    "harbor/rewards.py": "from . import FEE\ndef compute_docking_bonus(): return 100 - FEE",
    "unused.py": "UNUSED = 100",
    "wrappers.py": """
import gymnasium
class ClipReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return max(reward, -100)
""",
    "scores.py": "def clip_score(episode_return): return min(episode_return, 100)",
    "program.py": """
import gymnasium, iql_refit, tiny_runs
from boat import Boat
from scores import clip_score
from wrappers import ClipReward

REWARD_SCALE = 1.0
SCORE_OFFSET = 0.0

def make_env():
    env = gymnasium.wrappers.TransformReward(ClipReward(Boat()), lambda reward: REWARD_SCALE * reward)
    return gymnasium.wrappers.TimeLimit(env, 7)

def compute_score(episode_return, last_info):
    return clip_score(episode_return) + SCORE_OFFSET

task = iql_refit.Task(make_env, tiny_runs.make_toy_task().data, compute_score)
flags = tiny_runs.build_flags("iql_refit", seed=(0,), online_steps=23, run_dir="run")
run_directory = iql_refit.main(iql_refit.Args(**flags), task)
""",
}
PROJECT_MODULES = {name.split("/")[0].removesuffix(".py") for name in PROJECT_FILES} | {"my_losses", "my_method"}
FINISHED_MESSAGE = "nothing was trained"


def write_project(directory):
    for name, source in PROJECT_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    return directory


def edit_file(path, old="100", new="101"):
    source = path.read_text("utf-8")
    assert source.count(old) == 1
    path.write_text(source.replace(old, new), "utf-8")


def pop_modules(packages):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@contextlib.contextmanager
def isolate_imports(directory, packages=PROJECT_MODULES):
    """Import `packages` anew from `directory`, as a new process would, and restore the modules and the registry."""
    importlib.invalidate_caches()
    original_modules = pop_modules(packages)
    with (
        contextlib.chdir(directory),
        mock.patch.object(sys, "path", [str(directory), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        mock.patch.dict(gymnasium.registry),
    ):
        try:
            yield
        finally:
            pop_modules(packages)
            sys.modules.update(original_modules)


def run_with_flags(directory, **changes):
    with isolate_imports(directory):
        return run_script("iql_refit", directory, **{"env": "boat:Boat-v0", "run_dir": "run"} | changes)


def run_program(directory):
    with isolate_imports(directory):
        return directory / runpy.run_path("program.py", run_name="__main__")["run_directory"]


@pytest.fixture(scope="module")
def finished_projects(tmp_path_factory):
    """A project with a finished run, for each way to start one."""
    projects = {start: write_project(tmp_path_factory.mktemp("project")) for start in (run_with_flags, run_program)}
    for start, directory in projects.items():
        start(directory)
    return projects


@pytest.fixture
def flags_project(finished_projects, tmp_path):
    return shutil.copytree(finished_projects[run_with_flags], tmp_path / "moved")


@pytest.fixture
def program_project(finished_projects, tmp_path):
    return shutil.copytree(finished_projects[run_program], tmp_path / "moved")


def assert_rejected(start, directory, changed_name, **changes):
    files = read_files(directory)
    with pytest.raises(Exception, match="Changed since .* --resume-changed-code") as raised:
        start(directory, **changes)
    assert raised.typename == "RunError"  # A copy of a script defines its own.
    assert changed_name in str(raised.value)
    assert read_files(directory) == files


# ------------------------------------------------------------------------------------------------------- With --run-dir
@pytest.mark.parametrize("name", ["boat.py", "reward.json", "harbor/__init__.py", "harbor/rewards.py"])
def test_edited_file_of_an_environment_is_rejected_by_name(name, flags_project):
    edit_file(flags_project / name)
    for changes in {}, {"seed": (0, 1)}, {"seed": (1,)}, {"online_steps": 30}:
        assert_rejected(run_with_flags, flags_project, name, **changes)


@pytest.mark.parametrize("name", ["boat.py", "reward.json", "wrappers.py", "scores.py"])
def test_edited_file_of_a_callers_task_is_rejected_by_name(name, program_project):
    edit_file(program_project / name)
    assert_rejected(run_program, program_project, name)


@pytest.mark.parametrize("assignment", ["REWARD_SCALE = 1.", "SCORE_OFFSET = 0."])
def test_edit_in_the_calling_program_is_detected_by_behavior(assignment, program_project):
    edit_file(program_project / "program.py", assignment, f"{assignment}5")
    assert_rejected(run_program, program_project, "the environment's behaviour")


def test_installed_environment_is_hashed_but_its_libraries_are_not(tmp_path, capsys):
    directory = write_project(tmp_path / "site-packages")
    run_with_flags(directory)
    edit_file(directory / "harbor" / "rewards.py")
    run_with_flags(directory)
    assert FINISHED_MESSAGE in capsys.readouterr().out
    edit_file(directory / "boat.py")
    assert_rejected(run_with_flags, directory, "boat.py")


def test_resume_changed_code_overrides_the_check_and_records_the_old_hashes(flags_project):
    old_hashes = read_config(flags_project / "run")["files_sha256"]
    edit_file(flags_project / "reward.json")
    directory = run_with_flags(flags_project, online_steps=30, resume_changed_code=True)
    (earlier_code,) = read_config(directory)["earlier_code"]
    assert earlier_code["files_sha256"] == old_hashes
    assert read_config(directory)["files_sha256"]["file:reward.json"] != old_hashes["file:reward.json"]
    assert read_metrics(directory)[-1]["step"] == 30


def test_branch_on_an_edited_task_warns_and_records_the_parents_hashes(flags_project, capsys):
    assert not read_config(run_with_flags(flags_project, from_offline="run", run_dir="same"))["parent"]["other_code"]
    edit_file(flags_project / "reward.json")
    config = read_config(run_with_flags(flags_project, from_offline="run", run_dir="edited"))
    (warning,) = config["warnings"]
    assert "Other code wrote the parent" in warning and "reward.json" in warning
    assert capsys.readouterr().err.count("Other code wrote the parent") == 1
    assert config["parent"]["other_code"]
    assert config["parent"]["files_sha256"] == read_config(flags_project / "run")["files_sha256"]


def test_forced_resume_truncates_an_episode_whose_rewards_have_changed(tmp_path, capsys):
    message, task = "The environment has changed or is not deterministic", make_toy_task()
    run_until_signal("iql_refit", tmp_path, "online", 20, task=task)
    stored = read_checkpoint(tmp_path)
    unedited = read_checkpoint(run_script("iql_refit", shutil.copytree(tmp_path, tmp_path / "unedited"), task))
    assert not find_episode_boundaries(unedited)[stored["step"] - 1]
    assert message not in capsys.readouterr().err

    edited_task = make_toy_task(lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1000))
    resumed = read_checkpoint(run_script("iql_refit", tmp_path, edited_task, resume_changed_code=True))
    assert message in capsys.readouterr().err
    assert find_episode_boundaries(resumed)[stored["step"] - 1]
    np.testing.assert_array_equal(resumed["rewards"][: stored["step"]], stored["rewards"])


# ---------------------------------------------------------------------------------------------------- Without --run-dir
def test_repeated_command_trains_on_the_edited_data_file_in_a_new_directory(tmp_path):
    """The bonus is paid at every step here, and the offline data is a file, so only the online rewards change."""
    edit_file(write_project(tmp_path) / "boat.py", "observation[0] > 50", "True")
    data = make_toy_task().data
    np.savez(tmp_path / "data.npz", **data, timeouts=data["episode_ends"] & ~data["terminals"])
    old_directory = run_with_flags(tmp_path, run_dir=None, dataset="data.npz")
    old_files = read_files(old_directory)
    edit_file(tmp_path / "reward.json", "100", "1100")
    new_directory = run_with_flags(tmp_path, run_dir=None, dataset="data.npz")
    assert read_checkpoint(old_directory)["rewards"].max() <= 200
    assert read_checkpoint(new_directory)["rewards"].min() > 1100
    assert read_files(old_directory) == old_files


def test_callers_task_gets_a_new_directory_after_an_edit_that_no_fingerprint_detects(tmp_path):
    edit_file(write_project(tmp_path) / "program.py", 'run_dir="run"', "run_dir=None")
    old_directory = run_program(tmp_path)
    edit_file(tmp_path / "program.py", "REWARD_SCALE * reward", "reward if reward < 100 else 0")
    new_directory = run_program(tmp_path)
    assert read_config(new_directory)["behavior_sha256"] == read_config(old_directory)["behavior_sha256"]
    assert new_directory != old_directory


@pytest.mark.parametrize(
    ("flags", "is_builtin"),
    [
        ({"env": "Pendulum-v1"}, True),
        ({"env": "Pendulum-v1", "env_kwargs": '{"g": 9.0}'}, False),
        ({"env": "toy_robot:Slider-v0"}, False),
        ({"env": "Slider-v0"}, False),
    ],
)
def test_only_a_builtin_task_reuses_its_default_directory(flags, is_builtin, tmp_path):
    first, second = (get_default_run_directory("iql_refit", tmp_path, **flags) for _ in range(2))
    assert (first == second) == is_builtin


# ------------------------------------------------------------------------------------------------------- Built-in tasks
NO_TRAINING = {"offline_steps": 0, "online_steps": 0, "refit": False, "final_episodes": 0}


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_edited_module_that_a_script_imports_is_rejected(run_dir, tmp_path):
    (tmp_path / "my_losses.py").write_text("def apply_sign(loss): return loss")
    shutil.copy(ROOT / "iql_refit.py", tmp_path / "my_method.py")
    edit_file(tmp_path / "my_method.py", "import tyro\n", "import tyro\nimport my_losses\n")
    edit_file(
        tmp_path / "my_method.py", "return value_loss + q_loss", "return my_losses.apply_sign(value_loss + q_loss)"
    )

    def run_copy(directory, **changes):
        with isolate_imports(directory):
            return run_script("my_method", directory, env="Pendulum-v1", run_dir=run_dir, **NO_TRAINING, **changes)

    run_copy(tmp_path)
    edit_file(tmp_path / "my_losses.py", "return loss", "return -loss")
    assert_rejected(run_copy, tmp_path, "my_losses.py", seed=(0, 1))


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("run_dir", [None, "run"])
def test_edited_benchmark_environment_is_rejected(run_dir, tmp_path):
    with d4rl_lite.load_task("hopper-medium-v2", with_data=False)["make_env"]() as env:
        env_class = type(env.unwrapped)
    shutil.copytree(ROOT / "d4rl_lite", tmp_path / "d4rl_lite", ignore=shutil.ignore_patterns("__pycache__"))
    relative_path = Path(inspect.getfile(env_class)).relative_to(ROOT)

    def run_benchmark(directory, **changes):
        with isolate_imports(directory, {"d4rl_lite"}):
            return run_script("iql_refit", directory, env="hopper-medium-v2", run_dir=run_dir, **NO_TRAINING, **changes)

    run_benchmark(tmp_path)
    with open(tmp_path / relative_path, "a") as file:
        file.write(f"""
def step_with_bonus(self, action, step={env_class.__name__}.step):
    observation, reward, *rest = step(self, action)
    return observation, reward + 10 * (self.data.qpos[0] > 5), *rest
{env_class.__name__}.step = step_with_bonus
""")
    assert_rejected(run_benchmark, tmp_path, str(relative_path), seed=(0, 1))


# ------------------------------------------------------------------------------------------- Edits that change nothing
def test_files_that_the_run_does_not_load_are_ignored(flags_project, capsys):
    for name in "unused.py", "program.py":
        (flags_project / name).write_text("EDITED = 1")
    run_with_flags(flags_project)
    assert FINISHED_MESSAGE in capsys.readouterr().out


def test_program_matches_its_run_when_executed_without_a_file(program_project, capsys):
    with isolate_imports(program_project):
        exec(PROJECT_FILES["program.py"], {"__name__": "__main__"})  # as in a notebook
    assert FINISHED_MESSAGE in capsys.readouterr().out


def test_program_matches_its_run_in_another_process(program_project):
    python_path = f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support'}"
    output = run_checked([sys.executable, "program.py"], program_project, PYTHONPATH=python_path, PYTHONHASHSEED=1)
    assert FINISHED_MESSAGE in output


def test_seed_and_budget_may_be_edited_in_the_calling_program(finished_projects, program_project):
    edit_file(program_project / "program.py", "seed=(0,)", "seed=(1,)")
    run_program(program_project)
    edit_file(program_project / "program.py", "online_steps=23", "online_steps=30")
    directory = run_program(program_project)
    assert read_metrics(directory, seed=1)[-1]["step"] == 30 and (directory / "seed-1" / "online-23").is_dir()
    assert_same_run(directory, finished_projects[run_program] / "run")


def test_noise_from_the_global_generators_does_not_change_the_behavior_hash(tmp_path, capsys):
    noise = "import numpy, random\n        reward += numpy.random.rand() + random.random()\n        return observation"
    edit_file(write_project(tmp_path) / "boat.py", "return observation", noise)
    assert read_config(run_with_flags(tmp_path))["behavior_sha256"]
    run_with_flags(tmp_path)
    assert FINISHED_MESSAGE in capsys.readouterr().out
