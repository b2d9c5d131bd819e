"""Launches of a toy script: which jobs the launcher starts, skips, reuses and rejects."""

import hashlib
import importlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from experiments import scripts
from experiments.errors import UsageError
from experiments.launcher import fingerprints, local
from toy_study import STUDY, get_dry_run_commands, get_option_value, run_launcher, summarize_calls, wait_until
from toy_study import toy as toy


@pytest.mark.parametrize("worker_count", [1, 3])
def test_failure_stops_only_dependent_jobs_and_the_same_command_resumes(toy, capsys, worker_count):
    (toy.directory / "bad-is-broken").touch()
    with pytest.raises(UsageError, match=r"did not finish(.|\n)*bad: toy offline to step 10 \(seed 0 1\)\n  bad: A"):
        toy.launch("--tasks bad good", worker_count)
    assert "error: the simulator is broken" in capsys.readouterr().out
    started = {(task, arm) for task, arm, _ in summarize_calls(toy.pop_calls())}
    assert started == {("bad", "offline"), ("good", "offline"), ("good", 0), ("good", 1)}
    (toy.directory / "bad-is-broken").unlink()
    assert summarize_calls(toy.launch("--tasks bad good")) == [
        ("bad", "offline", [0, 1]),
        ("bad", 0, [0, 1]),
        ("bad", 1, [0, 1]),
    ]


def test_only_unfinished_seeds_run_again(toy):
    toy.launch()
    assert toy.launch() == []
    for path in toy.runs_dir.glob("good/*/seed-1/metrics.jsonl"):
        if "offline" not in path.parent.parent.name:
            path.write_text('{"phase": "online", "step": 2, "eval/score": 1}\n')
    assert summarize_calls(toy.launch("--seeds 0 1 2")) == [
        ("good", "offline", [2]),
        ("good", 0, [1, 2]),
        ("good", 1, [1, 2]),
    ]


def test_edited_script_or_dataset_invalidates_finished_runs(toy, tmp_path):
    (data := tmp_path / "data.npz").write_text("first")
    assert {call["dataset"] for call in toy.launch("--dataset data.npz --arms A")} == {str(data)}
    data.write_text("other")
    assert len(toy.launch("--dataset data.npz --arms A")) == 2
    with (toy.directory / "toy.py").open("a") as script:
        script.write("# edited\n")
    with pytest.raises(UsageError, match="toy.py has changed since it wrote"):
        toy.launch("--dataset data.npz")
    data.rename("moved.npz")
    assert toy.launch("--dataset moved.npz --arms A --resume-changed-code") == []


def test_edited_environment_invalidates_arms_and_offline_runs(toy, capsys):
    (robot := toy.directory / "robot.py").write_text("reward = 1")
    toy.launch("--tasks robot:Arm-v0 --arms A")
    assert summarize_calls(toy.launch("--tasks robot:Arm-v0 --arms A")) == [
        ("robot:Arm-v0", "offline", [0])
    ]  # Verification only.
    robot.write_text("reward = 2")
    for arm in "A", "B":
        with pytest.raises(UsageError, match="Nothing was started"):
            toy.launch(f"--tasks robot:Arm-v0 --arms {arm}")
        assert len(toy.pop_calls()) == 1 and "the task's code has changed" in capsys.readouterr().out
    assert toy.launch("--tasks robot:Arm-v0 --arms A --resume-changed-code") == []


def test_minari_dataset_is_verified_by_the_script_since_its_id_can_be_reused(toy):
    toy.write(STUDY.replace('["good"]', '[{ dataset = "minari:toy/boat-v0" }]'))
    assert {(call["env"], call["dataset"]) for call in toy.launch("--arms A")} == {(None, "minari:toy/boat-v0")}
    assert len(toy.launch("--arms A")) == 1


def update_configs(toy, pattern="*/*/seed-*/config.json", **entries):
    for path in toy.runs_dir.glob(pattern):
        path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_task_library_is_rehashed_without_starting_the_script(toy):
    toy.launch("--arms A --seeds 0")
    names = "d4rl_lite", "d4rl_lite.errors", "gymnasium.envs.classic_control.pendulum"
    hashes = {
        name: hashlib.sha256(Path(importlib.import_module(name).__file__).read_bytes()).hexdigest() for name in names
    }
    update_configs(toy, files_sha256=hashes | {"d4rl_lite.removed_module": "0"})
    assert toy.launch("--arms A --seeds 0") == []
    for name in names:
        update_configs(toy, files_sha256=hashes | {name: "0"})
        with pytest.raises(UsageError, match=re.escape(f"{sys.modules[name].__file__} has changed")):
            toy.launch("--arms A")
    assert toy.pop_calls() == []
    assert toy.launch("--arms A --seeds 0 --resume-changed-code") == []


def test_task_library_beside_the_script_takes_precedence(tmp_path):
    (tmp_path / "d4rl_lite").mkdir()
    for name in "__init__.py", "errors.py":
        (tmp_path / "d4rl_lite" / name).touch()
    assert fingerprints.find_module_source("d4rl_lite.errors", tmp_path) == tmp_path / "d4rl_lite" / "errors.py"


@pytest.mark.parametrize(
    "entries",
    [
        {"is_builtin": False},
        {"files_sha256": {"my_losses": "0"}},
        {"files_sha256": {"file:reward.json": "0"}},
        {"task_sha256": "0"},
    ],
    ids=str,
)
def test_run_with_user_inputs_is_verified_by_the_script(toy, capsys, entries):
    toy.write(STUDY + "offline = false\n")
    (call,) = toy.launch("--arms B --seeds 0")
    assert get_dry_run_commands(capsys, *toy.build_arguments("--arms B --seeds 0")) == []
    update_configs(toy, **entries)
    (command,) = get_dry_run_commands(capsys, *toy.build_arguments("--arms B --seeds 0"))
    assert f"--run-dir={call['run_dir']}" in command and command[-2:] == ["||", "exit"]


@pytest.fixture
def toy_with_base(toy):
    (toy.directory / "toy.py").copy(toy.directory / "base.py")
    toy.write(STUDY + 'offline = "base.py"\n')
    return toy


def test_changing_the_offline_script_gives_a_new_run(toy_with_base):
    toy = toy_with_base
    _, branched = toy.launch("--arms B")
    toy.write(STUDY + "offline = false\n")
    (standalone,) = toy.launch("--arms B")
    assert standalone["run_dir"] != branched["run_dir"] and standalone["from_offline"] is None
    assert (
        toy.read_manifests()[0]["cells"][1]["folder"]
        == Path(standalone["run_dir"]).relative_to(toy.runs_dir).as_posix()
    )
    toy.write(STUDY + 'offline = "base.py"\n')
    assert toy.launch("--arms B") == []
    (extended,) = toy.launch("--arms B --set online-steps=9")
    assert extended["from_offline"] == branched["from_offline"]
    assert json.loads(Path(extended["run_dir"], "seed-0", "config.json").read_text())["parent"]["script"] == "base"


def test_arms_that_differ_only_in_their_offline_script_are_separate_runs(toy_with_base):
    toy_with_base.write(STUDY.replace("flags = { variant = 1 }", 'offline = "base.py"'))
    calls = toy_with_base.launch()
    assert [call["script"] for call in calls] == ["toy", "base", "toy", "toy"]
    assert len({call["run_dir"] for call in calls}) == 4


@pytest.mark.parametrize("entries", [{}, {"format": 1, "parent": None}], ids=["parent", "from_offline"])
def test_directory_named_without_its_offline_script_belongs_to_the_recorded_one(toy_with_base, capsys, entries):
    """Release 0.2.0 gave an arm the same directory whatever its `offline` key was."""
    toy = toy_with_base
    _, branched = toy.launch("--arms B")
    update_configs(toy, "*/toy-*/seed-*/config.json", **entries)
    toy.write(STUDY + "offline = false\n")
    (command,) = get_dry_run_commands(capsys, *toy.build_arguments("--arms B"))
    plain_directory = get_option_value("--run-dir", command)
    Path(branched["run_dir"]).rename(plain_directory)
    (standalone,) = toy.launch("--arms B")
    assert standalone["run_dir"] != plain_directory and standalone["saved_budgets"] == [None, None]
    assert toy.launch("--arms B") == []
    toy.write(STUDY + 'offline = "base.py"\n')
    assert toy.launch("--arms B") == []


def test_edited_offline_script_invalidates_its_branches_after_its_own_run_is_deleted(toy_with_base):
    offline, _ = toy_with_base.launch("--arms B")
    shutil.rmtree(offline["run_dir"])
    assert toy_with_base.launch("--arms B") == []
    with (toy_with_base.directory / "base.py").open("a") as script:
        script.write("# edited\n")
    with pytest.raises(UsageError, match="base.py has changed"):
        toy_with_base.launch("--arms B")


def test_stored_warnings_are_printed_once_per_task_and_launch(toy, capsys):
    for expected_call_count in 3, 0:
        assert len(toy.launch("--tasks mismatched")) == expected_call_count
        assert capsys.readouterr().err == "Warning for mismatched: the data is from another robot\n"


def test_warning_is_printed_while_the_run_is_in_progress(toy, monkeypatch):
    monkeypatch.setattr(local, "MONITOR_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    outputs = []

    def interrupt_after_warning():
        wait_until(stderr.getvalue)
        outputs.append(stderr.getvalue())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_after_warning).start()
    with pytest.raises(UsageError, match="did not finish"):
        toy.launch("--tasks mismatched-endless")
    assert outputs == ["Warning for mismatched-endless: the data is from another robot\n"]


def test_seed_that_diverges_offline_is_named_and_blocks_no_other_seed(toy):
    toy.write(STUDY.replace("variant = 1", "variant = 1, offline-steps = 20"))
    (marker := toy.directory / "seed-1-diverges-offline").touch()
    with pytest.raises(UsageError, match=r"good: B \(seed 1\)\n  Seed 1 diverged, in .*toy-offline.*: the loss is NaN"):
        toy.launch("--seeds 0 1 2")
    calls = toy.pop_calls()
    assert summarize_calls(calls) == [
        ("good", "offline", [0, 1, 2]),
        *(("good", arm, [0, 2]) for arm in ("offline", 0, 1)),
    ]
    assert toy.runs_dir / toy.read_manifests()[0]["cells"][0]["parent_folder"] == Path(calls[0]["run_dir"])
    marker.unlink()
    assert [call["seed"] for call in toy.launch("--seeds 0 1 2")] == [[1]] * 4


def test_seed_that_diverges_online_is_named_at_every_launch(toy):
    (toy.directory / "seed-0-diverges-online").touch()
    for expected_seeds in [0, 1], [0]:
        with pytest.raises(UsageError, match=r"\n  good: A \(seed 0\)\n  Seed 0 diverged, in .*NaN at online step 1$"):
            toy.launch("--arms A")
        assert toy.pop_calls()[-1]["seed"] == expected_seeds


def test_extended_copy_keeps_snapshots_but_not_archived_results(toy):
    _, arm = toy.launch("--arms A --seeds 0")
    for name in "snapshots/online-2.npz", "online-1/policy.npz":
        path = Path(arm["run_dir"], "seed-0", name)
        path.parent.mkdir()
        path.touch()
    (extended,) = toy.launch("--arms A --seeds 0 --set online-steps=9")
    assert [path.name for path in Path(extended["run_dir"]).rglob("*.npz")] == ["online-2.npz"]


def test_longer_online_budget_extends_a_copy_of_each_finished_run(toy):
    toy.write(STUDY.replace("variant = 1", "variant = 1, online-steps = 5"))
    toy.launch("--seeds 0")
    before = {path: path.read_bytes() for path in toy.runs_dir.glob("good/*/*/*")}
    calls = toy.launch("--set online-steps=9")
    assert summarize_calls(calls) == [("good", "offline", [1]), ("good", 0, [0, 1]), ("good", 1, [0, 1])]
    assert [(call["online_steps"], call["saved_budgets"]) for call in calls[1:]] == [(9, [3, None]), (9, [5, None])]
    assert all(path.read_bytes() == content for path, content in before.items())
    assert toy.launch("--seeds 0") == []
    assert [call["saved_budgets"] for call in toy.launch("--seeds 0 --set online-steps=4")] == [[3], [None]]


def test_longer_evaluation_branches_from_the_offline_run_that_exists(toy):
    offline, *_ = toy.launch("--arms A")
    (arm,) = toy.launch("--arms A --set final-episodes=50")
    assert (arm["final_episodes"], arm["from_offline"], arm["saved_budgets"]) == (50, offline["run_dir"], [None, None])
    assert len(toy.launch("--arms A --set final-episodes=50 rate=0.3")) == 2  # This one does pre-train differently.


def test_arm_with_no_parent_branches_from_its_own_earlier_run(toy):
    toy.write(STUDY + "offline = false\n")
    (first,) = toy.launch("--arms B")
    (second,) = toy.launch("--arms B --set final-episodes=50")
    assert (first["from_offline"], second["from_offline"]) == (None, first["run_dir"])


def test_run_extended_outside_the_launcher_still_counts_as_finished(toy):
    _, arm = toy.launch("--arms A --seeds 0")
    directory = toy.runs_dir / arm["run_dir"] / "seed-0"
    directory.copy(toy.runs_dir / "archived").rename(directory / "online-3")
    (directory / "metrics.jsonl").write_text('{"phase": "online", "step": 7}\n')
    assert toy.launch("--arms A --seeds 0") == []


def test_dry_run_prints_an_equivalent_shell_script(toy, capsys):
    (toy.directory / "robot.py").touch()
    toy.launch("--tasks 'robot:it'\"'\"'s $HOME' --arms A --seeds 0")
    line = "--tasks 'robot:it'\"'\"'s $HOME' --arms A --seeds 0 --set online-steps=9"
    capsys.readouterr()
    run_launcher(*toy.build_arguments(line), "--dry-run")
    subprocess.run(["bash", "-ec", capsys.readouterr().out], check=True)
    verification, arm = toy.pop_calls()
    assert (arm["env"], arm["saved_budgets"], arm["working_directory"]) == ("robot:it's $HOME", [3], str(toy.directory))
    assert summarize_calls(toy.launch(line)) == summarize_calls([verification])


def test_script_with_only_args_runs_each_arm_from_the_start(toy):
    source = (toy.directory / "toy.py").read_text()
    (toy.directory / "toy.py").write_text(source.replace("_flags(args)", "_unknown(args)"))
    assert [(call["variant"], call["from_offline"]) for call in toy.launch()] == [(0, None), (1, None)]


def test_ctrl_c_lets_the_script_save_and_starts_nothing_more(toy):
    threading.Thread(target=lambda: toy.wait_for_call() or os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(UsageError, match="the same command resumes"):
        toy.launch("--tasks endless good")
    assert (toy.directory / "saved").exists() and len(toy.pop_calls()) == 1


def test_sighup_is_ignored_under_nohup(toy):
    def send_sighup():
        toy.wait_for_call()
        os.kill(os.getpid(), signal.SIGHUP)
        with (toy.directory / "calls").open("a") as calls:
            calls.write("{}\n")  # The call that the script waits for.

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        threading.Thread(target=send_sighup).start()
        assert len(toy.launch("--tasks concurrent --arms A")) == 3
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_launcher_runs_on_a_system_without_unix_signals_or_affinity(toy):
    code = """if True:
        import os, runpy, signal
        del signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGCONT, os.sched_getaffinity, os.sched_setaffinity
        os.process_cpu_count = lambda: 2
        runpy.run_module("experiments.launch", run_name="__main__")
    """
    environment = os.environ | {"PYTHONPATH": str(scripts.ROOT)}
    subprocess.run([sys.executable, "-c", code, *toy.build_arguments("--arms A")], env=environment, check=True)
    assert [call["PYTHON_CPU_COUNT"] for call in toy.pop_calls()] == ["2", "2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("table4", "no study called 'table4'"),
        ("absent.toml", "no study file"),
        ("table7 --scale 0", "--scale must be"),
        ("table7 --scale nan", "--scale must be"),
        ("table7 --seeds -1", "from 0 to 2"),
        ("table7 --workers 0", "at least 1"),
        ("table7 --arms REFIT", "no arm called 'REFIT'. Choose from: 'IQL . REFIT'"),
        ("table7 --dataset a.npz", "the dataset of one task"),
        ("table7 --dataset absent.npz --tasks x", "is not a file"),
        ("table7 --set hidden-size", "FLAG=VALUE"),
        ("table7 --set hiden-size=3", "has the flag hiden-size. Did you mean hidden-size"),
        ("table7 --set seed=3", "cannot change seed"),
        ("table7 --set eval-every=often", "an integer"),
        ("table7 --set reset-std=no", "true or false"),
        ("table7 --set distill-loss=kl", "one of mse"),
        ("table7 --set discount=0.9,2", "--discount must be"),
        ("table7 --set hidden-size=[64,64]", "an integer"),
        ("table7 --set actor-lr=1e-4,", "empty value"),
        ("table7 --set offline-steps=1,000,000", "thousands separator"),
        ("table7 --set online-steps=37,500", "thousands separator"),
        ("table7 --set actor-lr=0,001", "decimal comma"),
        ("table7 --set actor-lr=1e-4,0,003", "decimal comma"),
        ("table7 --set batch-size=1,024", "thousands separator"),
        ("table7 --set actor-lr=1]", "unmatched ]"),
        ("table7 --slurm --sbatch dependency=3", "cannot set dependency"),
        ("table7 --set actor-lr=[1", "closing ]"),
        ("table7 --set env-kwargs={g:1}", "not JSON"),
        ("table7 --set actor-lr=1 actor-lr=2", "twice"),
        ("table7 --set " + " ".join(f"{name}=1,2,3,4,5,6" for name in "abcd"), "1,296 combinations"),
        ("table7 --sbatch mem=1G", "need --slurm"),
        ("table7 --slurm --sbatch 'comment=a\necho b'", "OPTION=VALUE"),
        ("table7 --slurm --sbatch time=1:00:00", "--minutes"),
    ],
)
def test_invalid_options_are_rejected_before_anything_runs(tmp_path, line, message):
    with pytest.raises(UsageError, match=message):
        run_launcher(*shlex.split(line), "--runs-dir", tmp_path, "--dry-run")
