"""--track, with the real wandb client in its offline mode."""

import json
import shutil
import signal
import struct
import sys
from unittest import mock

import numpy as np
import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

import iql_refit
from doc_examples import PAGES, get_code_blocks
from tiny_runs import (
    TWO_SEEDS,
    assert_same_run,
    build_cli_arguments,
    get_cli_error,
    read_config,
    read_untimed_metrics,
    run_script,
    run_until_crash,
    run_until_signal,
)

BLOCK_SIZE, HEADER_SIZE = 32768, 7


def read_wandb_records(path):
    """Read a .wandb file: a LevelDB log of protocol buffers, after a header of seven bytes."""
    data = path.read_bytes()
    position = HEADER_SIZE
    pending = b""
    while position + HEADER_SIZE <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER_SIZE : position + HEADER_SIZE + length]
        position += HEADER_SIZE + length
        if -position % BLOCK_SIZE < HEADER_SIZE:
            position += -position % BLOCK_SIZE
        if kind in (1, 4):  # a complete record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def read_uploads(directory, kind, seed=0):
    """Return the records of type `kind` that the client has written for `seed`."""
    paths = sorted((directory / f"seed-{seed}").rglob("offline-run-*/*.wandb"))
    return [getattr(record, kind) for path in paths for record in read_wandb_records(path) if record.HasField(kind)]


def read_tracked_run(directory, seed=0):
    """Return the run ids, the config and the history that W&B has received for `seed`."""
    runs = read_uploads(directory, "run", seed)
    history = []
    settings = {item.key: json.loads(item.value_json) for run in runs for item in run.config.update}
    for record in read_uploads(directory, "history", seed):
        metrics = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.item}
        history.append({key: value for key, value in metrics.items() if not key.startswith(("_", "time/"))})
    return {run.run_id for run in runs}, settings, sorted(history, key=lambda metrics: metrics["total_step"])


def read_run_names(directory, seed=0):
    return {(run.project, run.run_group, run.display_name) for run in read_uploads(directory, "run", seed)}


def test_resumed_run_keeps_its_id_and_uploads_each_record_once(reference_run, tmp_path):
    run_until_signal("iql_refit", tmp_path, "offline", 10, track=True)
    run_until_crash("iql_refit", tmp_path, "online", 20, track=True)  # after records that the resume writes again
    assert_same_run(run_script("iql_refit", tmp_path, track=True), reference_run("iql_refit"))
    ids, settings, history = read_tracked_run(tmp_path)
    assert len(ids) == 1 and settings["freeze_ratio"] == 0.5
    assert history == read_untimed_metrics(tmp_path)


def test_finished_seeds_can_be_uploaded_later_as_one_run_each(reference_run, tmp_path):
    shutil.copytree(reference_run("iql_refit", seed=TWO_SEEDS), tmp_path, dirs_exist_ok=True)
    run_script("iql_refit", tmp_path, seed=(1,), track=True)
    assert not list((tmp_path / "seed-0").glob("wandb*"))
    run_script("iql_refit", tmp_path, seed=TWO_SEEDS, track=True)
    for seed in TWO_SEEDS:
        _, settings, history = read_tracked_run(tmp_path, seed)
        assert settings["seed"] == seed and history == read_untimed_metrics(tmp_path, seed)
        assert read_run_names(tmp_path, seed) == {("refit-rl", tmp_path.name, f"{tmp_path.name}-seed-{seed}")}
    assert read_tracked_run(tmp_path, 0)[0].isdisjoint(read_tracked_run(tmp_path, 1)[0])


@pytest.mark.parametrize(
    ("run_to_exit", "failed", "preempted"),
    [
        (lambda directory: run_script("iql_refit", directory, track=True), False, False),
        (lambda directory: run_until_crash("iql_refit", directory, "offline", 5, track=True), True, False),
        (
            lambda directory: run_until_signal("iql_refit", directory, "offline", 5, signal.SIGINT, track=True),
            True,
            False,
        ),
        (
            lambda directory: run_until_signal("iql_refit", directory, "online", 23, signal.SIGTERM, track=True),
            True,
            True,
        ),
    ],
    ids=["finished", "error", "Ctrl-C", "SIGTERM before the last evaluation"],
)
def test_only_finished_run_is_reported_as_finished(run_to_exit, failed, preempted, tmp_path):
    run_to_exit(tmp_path)
    assert [record.exit_code != 0 for record in read_uploads(tmp_path, "exit")] == [failed]
    assert bool(read_uploads(tmp_path, "preempting")) == preempted


@pytest.fixture
def finished_run(reference_run, tmp_path):
    return shutil.copytree(reference_run("iql_refit"), tmp_path / "finished")


def test_users_project_and_group_are_used(finished_run, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "thesis")
    monkeypatch.setenv("WANDB_RUN_GROUP", "chapter-3")
    run_script("iql_refit", finished_run, track=True)
    assert read_run_names(finished_run) == {("thesis", "chapter-3", "finished-seed-0")}


def test_run_deleted_on_server_is_uploaded_again_under_new_id(finished_run):
    run_script("iql_refit", finished_run, track=True)
    (old_id,) = read_tracked_run(finished_run)[0]
    with mock.patch.object(wandb, "init", side_effect=wandb.errors.CommError("previously created and deleted")):
        message = get_cli_error("iql_refit", finished_run, track=True)
    assert f"if the run {old_id} was deleted there, delete seed-0/wandb.txt" in message

    (finished_run / "seed-0" / "wandb.txt").unlink()
    shutil.rmtree(finished_run / "seed-0" / "wandb")  # the server's copy
    ids, _, history = read_tracked_run(run_script("iql_refit", finished_run, track=True))
    assert old_id not in ids and history == read_untimed_metrics(finished_run)


def test_sigint_ends_command_that_waits_for_login(finished_run):
    def wait_for_login(**options):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The prompt would still be waiting.")

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with mock.patch.object(wandb, "init", wait_for_login), pytest.raises(KeyboardInterrupt):
        run_script("iql_refit", finished_run, track=True)
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def sweep():
    (block,) = (block for page in PAGES for block in get_code_blocks(page, "yaml") if "program:" in block)
    return yaml.safe_load(block)


def build_sweep_command(sweep, values):
    """Build the command as `wandb agent` does, since the agent needs W&B's server."""
    macros = create_sweep_command_args({"args": values}) | {"env": [], "interpreter": [], "program": [sweep["program"]]}
    arguments = []
    for argument in map(str, create_sweep_command(sweep["command"])):
        arguments += macros[argument[2:-1]] if argument.startswith("${") else [argument]
    assert arguments[0] == "iql_refit.py"
    return arguments


def test_documented_sweep_passes_every_value_to_the_script(sweep):
    for name, choices in sweep["parameters"].items():
        for value in choices["values"]:
            _, *arguments = build_sweep_command(sweep, {name: {"value": value}})
            assert getattr(iql_refit.parse_flags(arguments), name) == value


@pytest.mark.parametrize("refit", [True, False])
def test_documented_sweep_runs_each_arm_as_one_run_of_its_seeds(refit, sweep, tmp_path, monkeypatch, request):
    assert refit in sweep["parameters"]["refit"]["values"]
    values = {name: {"value": choices["values"][0]} for name, choices in sweep["parameters"].items()}
    values["refit"] = {"value": refit}
    arguments = build_sweep_command(sweep, values)
    save_config_file_from_dict(str(tmp_path / "config.yaml"), values)
    agent = {"SWEEP_ID": "sweep1", "RUN_ID": "chosen1", "SWEEP_PARAM_PATH": tmp_path / "config.yaml", "DIR": tmp_path}
    for name, value in agent.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb.teardown()  # The client reads the variables once.
    request.addfinalizer(wandb.teardown)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [*arguments, *build_cli_arguments(env=None, dataset=None, run_dir=None)])
    iql_refit.cli()

    (directory,) = (tmp_path / "runs").iterdir()
    ids, settings, history = read_tracked_run(directory)
    assert ids == {"chosen1"} and not read_uploads(directory, "run", seed=1)
    assert (settings["seed"], settings["refit"]) == ([0, 1], refit)
    assert {name: read_config(directory)[name] for name in values} == {name: x["value"] for name, x in values.items()}
    assert ("distill" in {metrics["phase"] for metrics in history}) == refit
    for metrics, *seeds in zip(
        history, read_untimed_metrics(directory, 0), read_untimed_metrics(directory, 1), strict=True
    ):
        for key in metrics.keys() - {"phase"}:
            assert metrics[key] == pytest.approx(
                np.mean([seed_metrics[key] for seed_metrics in seeds if key in seed_metrics])
            )
    assert sweep["metric"]["name"] in history[-1]
