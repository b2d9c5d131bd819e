"""Flag parsing: booleans, --help, --env-kwargs, flags that have no effect, and flags that conflict."""

import dataclasses
import importlib
import re

import numpy as np
import pytest

from tiny_runs import (
    SCRIPTS,
    assert_same_run,
    get_cli_error,
    get_default_run_directory,
    make_toy_task,
    patch_environment,
    read_config,
    read_metrics,
    read_policy,
    run_script,
)
from toy_robot import Slider


@pytest.mark.parametrize("script", ["iql_refit", "calql_refit"])
def test_every_boolean_accepts_true_and_false_as_sweep_passes_them(script):
    module = importlib.import_module(script)
    names = [field.name for field in dataclasses.fields(module.Args) if "bool" in str(field.type)]
    assert len(names) >= 5
    for value in True, False:
        args = module.parse_flags([f"--{name}={value}" for name in names])
        assert [getattr(args, name) for name in names] == [value] * len(names)
        args = module.parse_flags([f"--{name.replace('_', '-')}={value}" for name in names])
        assert [getattr(args, name) for name in names] == [value] * len(names)


def test_boolean_accepts_no_other_value_and_other_flags_keep_theirs():
    module = importlib.import_module("iql_refit")
    assert module.parse_flags(["--run-dir=False", "--dataset=my_data=true"]).run_dir == "False"
    with pytest.raises(SystemExit, match="2"):
        module.parse_flags(["--refit=0.5"])


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_describes_each_flag_once(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    module = importlib.import_module(script)
    with pytest.raises(SystemExit, match="0"):
        module.parse_flags(["--help"])
    stdout = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    listed_flags = re.findall(r"^\W{0,4}--(\w[\w-]*)", stdout, re.MULTILINE)
    flags = [field.name.replace("_", "-") for field in dataclasses.fields(module.Args) if field.name != "action_size"]
    assert listed_flags == flags
    assert "get_task_defaults" in stdout


def test_env_kwargs_apply_to_random_data_and_every_environment(tmp_path):
    directory = run_script("iql_refit", tmp_path / "flag", env_kwargs='{"low": -2, "high": 0.5}')
    with patch_environment(lambda: Slider(low=-2, high=0.5)):
        assert_same_run(directory, run_script("iql_refit", tmp_path / "built in"))
    assert (read_policy(directory)["action_low"], read_policy(directory)["action_high"]) == (-2, 0.5)
    assert "env_kwargs is" in get_cli_error("iql_refit", directory, env_kwargs='{"low": -2, "high": 1}')


def test_env_kwargs_apply_to_environment_of_dataset_file(tmp_path):
    np.savez(tmp_path / "data.npz", **make_toy_task().data)
    assert "outside the bounds" in get_cli_error("iql_refit", tmp_path, dataset="data.npz", env_kwargs='{"high": 2}')


def test_env_kwargs_are_compared_by_value(tmp_path, capsys):
    run_script("iql_refit", tmp_path / "bounds", env_kwargs='{"low": 0, "high": 2}')
    run_script("iql_refit", tmp_path / "bounds", env_kwargs='{"high":2,"low":0}')
    run_script("iql_refit", tmp_path / "empty", env_kwargs="{}")
    run_script("iql_refit", tmp_path / "empty", env_kwargs=None)
    assert capsys.readouterr().out.count("nothing was trained") == 2


@pytest.mark.parametrize(
    ("script", "flags", "expected_flags"),
    [
        ("iql_refit", {}, []),
        ("iql_opt", {"freeze_ratio": 0.3, "distill_steps": None}, ["--freeze-ratio"]),
        ("iql_opt", {"freeze_ratio": 0.5, "distill_steps": None}, ["--freeze-ratio"]),  # the task's default
        ("iql_opt", {"freeze_ratio": 0.3, "refit": True}, []),
        ("iql_refit", {"refit": False, "keep_frozen": True}, ["--distill-steps", "--keep-frozen"]),
        ("iql_refit", {"distill_target": "critic", "copy_std": True}, ["--copy-std"]),
        ("iql_refit", {"dataset": "data.npz"}, ["--dataset-size"]),
        ("calql_refit", {"target_gap": 2.0}, ["--target-gap"]),
    ],
)
def test_one_line_names_flags_that_have_no_effect(script, flags, expected_flags, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **make_toy_task().data)
    get_default_run_directory(script, tmp_path, **flags)
    lines = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert lines == (
        [f"These flags have no effect in this run: {', '.join(expected_flags)}."] if expected_flags else []
    )


def test_unused_flags_are_not_recorded_as_settings(reference_run):
    config = read_config(reference_run("iql_opt"))  # TINY_FLAGS sets --distill-steps, but not --refit.
    assert config["distill_steps"] == 9 and "distill_steps" in config["unused_flags"]
    assert "distill_steps" not in config["changed_flags"] | config["identity"]
    assert config["changed_flags"]["pretrain_steps"] == 7


@pytest.mark.parametrize(
    ("script", "flags", "expected_flags"),
    [
        ("iql_opt", {"online_steps": 10}, ["--online-steps", "--collect-steps"]),
        ("iql_opt", {"online_steps": 11}, []),
        ("iql_opt", {"online_steps": 0}, []),
        ("calql_refit", {"collect_steps": 23}, ["--online-steps", "--collect-steps"]),
        ("iql_cpr", {"online_steps": 4}, ["--online-steps", "--warmup-steps"]),
        ("iql_refit", {"actor_schedule": "cosine", "distill_steps": 13}, ["--distill-steps", "--offline-steps"]),
        ("iql_refit", {"actor_schedule": "cosine", "distill_steps": 12}, []),
        ("iql_refit", {"actor_schedule": "cosine", "distill_steps": 13, "online_actor_lr": 0.001}, []),
        ("iql_refit", {"distill_steps": 13}, []),
    ],
)
def test_flags_that_prevent_online_updates_are_named_before_training(script, flags, expected_flags, tmp_path, capsys):
    get_default_run_directory(script, tmp_path, **flags)
    lines = [line for line in capsys.readouterr().err.splitlines() if "no effect" not in line]
    assert re.findall(r"--[a-z-]+", "\n".join(lines)) == expected_flags


def test_run_without_online_updates_stores_warning_and_logs_no_throughput(reference_run):
    directory = reference_run("iql_opt", online_steps=10)
    (warning,) = read_config(directory)["warnings"]
    assert "--online-steps" in warning and "--collect-steps" in warning
    for record in read_metrics(directory):
        if "actor/fau" in record:
            assert ("time/updates_per_second" in record) == ("critic/loss" in record) == (record["phase"] == "offline")
