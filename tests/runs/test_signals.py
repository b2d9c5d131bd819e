"""A run saves on a signal, also when its terminal or the reader of its output has closed."""

import contextlib
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gymnasium
import pytest

import iql_refit
from tiny_runs import (
    ROOT,
    assert_same_run,
    build_cli_arguments,
    call_at_step,
    call_in_env_step,
    exclude_check_envs,
    make_toy_task,
    read_checkpoint,
    read_metrics,
    run_script,
    run_subprocess_until_signal,
    run_until_signal,
)

NO_RECORDS = {"log_every": 1000, "offline_eval_every": 1000, "eval_every": 1000, "final_episodes": 0}


def test_command_saves_on_sigterm_and_prints_how_to_resume(tmp_path):
    result = run_subprocess_until_signal("iql_refit", tmp_path, "offline", 5, signal.SIGTERM, run_dir="my run")
    assert result.returncode == 143
    assert read_checkpoint(tmp_path / "my run")["step"] == 5
    assert "Stopped at offline step 5. To resume, give --run-dir 'my run'" in result.stderr
    assert "Traceback" not in result.stderr


def test_sigint_saves_and_restores_callers_handlers(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    run_until_signal("iql_refit", tmp_path, "offline", 5, signal.SIGINT)
    assert read_checkpoint(tmp_path)["step"] == 5
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


@pytest.mark.parametrize(("steps_per_second", "signal_step"), [(1, 11), (4, 3), (4, 11)])
def test_signal_in_online_loop_saves_within_one_second_of_steps(steps_per_second, signal_step, reference_run, tmp_path):
    """The clock is simulated: each environment step advances it, and no logging interval ends the compiled loop."""
    completed_steps = []
    clock_reads = itertools.count()

    def read_clock():
        return len(completed_steps) / steps_per_second + 1e-6 * next(clock_reads)

    def count_step(env):
        completed_steps.append(env)
        if len(completed_steps) == signal_step:
            os.kill(os.getpid(), signal.SIGTERM)

    patched_clock = mock.patch.object(time, "perf_counter", read_clock)
    with patched_clock, call_in_env_step(count_step), pytest.raises(SystemExit, match="143"):
        run_script("iql_refit", tmp_path, **NO_RECORDS)
    assert signal_step <= read_checkpoint(tmp_path)["step"] == len(completed_steps) <= signal_step + steps_per_second
    assert_same_run(run_script("iql_refit", tmp_path, **NO_RECORDS), reference_run("iql_refit", **NO_RECORDS))


def test_signal_interrupts_evaluation_and_resume_repeats_it(tmp_path):
    created_envs = []

    def count_evaluation_steps():
        return sum(len(env.log) for env in exclude_check_envs(created_envs))

    def signal_at_first_step(reward):
        if count_evaluation_steps() == 1:
            signal.raise_signal(signal.SIGTERM)
        return reward

    task = make_toy_task(lambda env: gymnasium.wrappers.TransformReward(env, signal_at_first_step), created_envs)
    with pytest.raises(SystemExit, match="143"):
        run_script("iql_refit", tmp_path / "interrupted", task)
    assert count_evaluation_steps() == 1
    assert not any("eval/score" in record for record in read_metrics(tmp_path / "interrupted"))
    resumed = run_script("iql_refit", tmp_path / "interrupted", make_toy_task())
    assert_same_run(resumed, run_script("iql_refit", tmp_path / "uninterrupted", make_toy_task()))


def test_sigint_with_closed_pipe_saves_and_exits_with_130(tmp_path):
    arguments = [sys.executable, ROOT / "iql_refit.py", *build_cli_arguments(offline_steps=10**8)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "support")}
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, **options) as process:
        try:
            metrics_path = tmp_path / "seed-0" / "metrics.jsonl"
            while process.poll() is None and not (metrics_path.exists() and metrics_path.stat().st_size):
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            process.stdout.close()  # Ctrl-C also terminates `tee`.
            assert process.wait(300) == 130
        finally:
            process.kill()
    assert read_checkpoint(tmp_path)["step"] >= read_metrics(tmp_path)[-1]["step"] >= 5


def test_sigint_with_closed_pipe_saves_although_environment_prints(tmp_path):
    reader, writer = os.pipe()

    def print_step(env):
        print("step", flush=True)
        if len(env.log) == 3:  # The compiled loop runs further steps before it returns.
            os.kill(os.getpid(), signal.SIGINT)
            os.close(reader)

    with (
        io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe,
        contextlib.redirect_stdout(pipe),
        call_in_env_step(print_step),
        pytest.raises(SystemExit, match="130"),
    ):
        run_script("iql_refit", tmp_path, **NO_RECORDS)
    assert len(read_checkpoint(tmp_path)["rewards"]) >= 3


def test_command_needs_neither_stdout_nor_stderr(reference_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["iql_refit.py", *build_cli_arguments()])
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):  # as Python sets them after `>&- 2>&-`
        iql_refit.cli()
    assert_same_run(tmp_path, reference_run("iql_refit"))


def test_main_runs_outside_main_thread(reference_run, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert_same_run(pool.submit(run_script, "iql_refit", tmp_path).result(), reference_run("iql_refit"))


@pytest.fixture
def set_sighup_handler():
    previous_handler = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous_handler)


def test_sighup_saves(set_sighup_handler, tmp_path):
    set_sighup_handler(lambda *_: pytest.fail("SIGHUP would have killed the run."))
    run_until_signal("iql_refit", tmp_path, "offline", 5, signal.SIGHUP)
    assert read_checkpoint(tmp_path)["step"] == 5


def test_sighup_is_ignored_under_nohup(set_sighup_handler, reference_run, tmp_path):
    set_sighup_handler(signal.SIG_IGN)
    with call_at_step("offline", 5, lambda: signal.raise_signal(signal.SIGHUP)):
        assert_same_run(run_script("iql_refit", tmp_path), reference_run("iql_refit"))
