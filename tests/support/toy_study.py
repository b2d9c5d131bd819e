"""Launches studies of toy_script.py, and dry-runs studies of the real scripts."""

import json
import shlex
import shutil
import time
from pathlib import Path

import pytest
import tyro

from experiments import launch

STUDY = """
tasks = ["good"]
seeds = 2

[[arms]]
name = "A"
script = "toy.py"

[[arms]]
name = "B"
script = "toy.py"
flags = { variant = 1 }
"""


def run_launcher(*arguments):
    launch.main(tyro.cli(launch.Args, args=list(map(str, arguments))))


def get_dry_run_commands(capsys, *arguments):
    """Return the commands that a launch would run, as argument lists."""
    capsys.readouterr()
    run_launcher(*arguments, "--dry-run")
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines() if not line.startswith("#")]


def get_option_value(option, command):
    return next((argument.partition("=")[2] for argument in command if argument.startswith(f"{option}=")), None)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


class ToyStudy:
    """A study file of two arms that share an offline run. Its directory is not the launcher's working directory."""

    def __init__(self, root):
        self.directory = root / "my study"
        self.file = self.directory / "toy.toml"
        self.runs_dir = root / "my runs"
        self.directory.mkdir()
        shutil.copy(Path(__file__).with_name("toy_script.py"), self.directory / "toy.py")
        self.write(STUDY)

    def write(self, text):
        self.file.write_text(text, encoding="utf-8")

    def build_arguments(self, line=""):
        return [self.file, "--runs-dir", self.runs_dir, *shlex.split(line)]

    def launch(self, line="", worker_count=1):
        """Launch the study, and return the script's calls."""
        self.pop_calls()
        run_launcher(*self.build_arguments(line), "--workers", worker_count)
        return self.pop_calls()

    def pop_calls(self):
        """Return the script's calls since the last `pop_calls`."""
        path = self.directory / "calls"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def wait_for_call(self):
        wait_until((self.directory / "calls").exists)

    def read_manifests(self):
        return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(self.runs_dir.glob("studies/*"))]


def summarize_calls(calls):
    return [(call["env"], call["variant"] if call["online_steps"] else "offline", call["seed"]) for call in calls]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return ToyStudy(tmp_path)
