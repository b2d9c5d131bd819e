"""Launches of the real scripts: extending a study, and detecting edits to what its finished runs depend on."""

import json
import shutil

import pytest

from experiments import scripts
from experiments.errors import UsageError
from toy_study import run_launcher

# The sizes are those of other tiny runs, whose compiled code is then in the persistent cache.
STUDY = """
seeds = 1
tasks = [{ env = "my_pendulum:Mine-v0", dataset = "random" }]
arms = [{ name = "Mine", script = "my_method.py", offline = false }]

[flags]
dataset-size = 60
hidden-size = 16
batch-size = 8
offline-steps = 6
distill-steps = 0
online-steps = 20
log-every = 5
eval-episodes = 0
final-episodes = 0
"""
ENVIRONMENT = """
import json
import pathlib

import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

class Mine(PendulumEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        # No test episode earns the bonus, so only the file's hash can reveal a change to it.
        bonus = json.loads(pathlib.Path("reward.json").read_text()) * (abs(action[0]) > 9)
        return observation, reward + bonus, *rest

gymnasium.register("Mine-v0", Mine, max_episode_steps=20)
"""


def launch_study(directory, *arguments):
    run_launcher(directory / "study.toml", "--runs-dir", directory / "runs", *arguments)


def read_metrics(directory):
    return {path: path.read_text().splitlines() for path in directory.glob("runs/*/*/seed-*/metrics.jsonl")}


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A directory with a study, the script's copy and the modules that it imports, and one finished seed."""
    directory = tmp_path_factory.mktemp("study")
    source = scripts.resolve_path("iql_refit").read_text(encoding="utf-8")
    imports = "\nimport tyro\nimport my_losses\nimport d4rl_lite.environments\n"
    (directory / "my_method.py").write_text(source.replace("\nimport tyro\n", imports), encoding="utf-8")
    shutil.copytree(scripts.ROOT / "d4rl_lite", directory / "d4rl_lite", ignore=shutil.ignore_patterns("__pycache__"))
    files = {"study.toml": STUDY, "my_pendulum.py": ENVIRONMENT, "my_losses.py": "SIGN = 1\n", "reward.json": "10"}
    for name, text in files.items():
        (directory / name).write_text(text)
    launch_study(directory)
    return directory


def test_unchanged_study_is_verified_and_extended_from_its_last_step(finished_study, capsys):
    before = read_metrics(finished_study)
    launch_study(finished_study, "--set", "online-steps=23")
    assert "Checking that the finished runs match" in capsys.readouterr().out
    after = read_metrics(finished_study)
    (shorter,) = before.values()
    (longer,) = [lines for path, lines in after.items() if path not in before]
    assert after.items() >= before.items()
    assert longer[: len(shorter) - 1] == shorter[:-1]  # Including their timings, so these steps were not repeated.
    assert [record["step"] for record in map(json.loads, longer) if record["phase"] == "online"] == [5, 10, 15, 20, 23]


@pytest.mark.parametrize(
    ("name", "appended_text", "expected_name"),
    [
        ("reward.json", "00", "reward.json"),
        ("my_losses.py", "SIGN = -1\n", "my_losses"),
        ("d4rl_lite/environments.py", "# edited\n", "environments.py has changed"),
    ],
    ids=["data-file", "imported-module", "task-library"],
)
def test_edit_is_rejected_before_a_new_seed_joins_the_finished_one(
    finished_study, capsys, name, appended_text, expected_name
):
    path, before = finished_study / name, read_metrics(finished_study)
    original = path.read_bytes()
    path.write_bytes(original + appended_text.encode())
    try:
        with pytest.raises(UsageError, match="give --resume-changed-code") as error:
            launch_study(finished_study, "--seeds", 0, 1)
    finally:
        path.write_bytes(original)
    assert expected_name in capsys.readouterr().out + str(error.value)
    assert read_metrics(finished_study) == before
