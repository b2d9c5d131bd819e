"""The launcher on Slurm, with stubs for Slurm's commands."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.errors import UsageError
from experiments.launcher import slurm, slurm_job
from toy_study import summarize_calls
from toy_study import toy as toy


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Stubs for Slurm's commands. Submitted jobs stay in `queue`, and their scripts in `job-N`."""
    (directory := tmp_path / "bin").mkdir()
    (directory / "queue").touch()
    sbatch = """n=$(($(wc -l < queue) + 1)); cp "$1" job-$n; echo "Submitted batch job $n"
        echo "$n $(sed -n 's/^#SBATCH --job-name=//p' "$1")" >> queue"""
    srun = 'cd "$OLDPWD"; shift 3; "$@"'
    commands = {"sbatch": sbatch, "squeue": "cat queue", "srun": srun, "scontrol": 'echo "$@" > controls'}
    for name, body in commands.items():
        (directory / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{body}\n')
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory


def test_slurm_jobs_wait_for_their_offline_run_and_are_never_queued_twice(toy, cluster):
    toy.launch("--slurm --sbatch gres=gpu:1 exclusive --minutes 30")
    toy.launch("--slurm --seeds 1 2")
    jobs = [path.read_text() for path in sorted(cluster.glob("job-*"))]
    assert [re.findall("--dependency=(.*)", job) for job in jobs] == [
        *([], ["afterok:1"], ["afterok:1"]),
        *([], ["afterok:4"], ["afterok:4"]),
    ]
    seeds = [name.rpartition(":")[2] for name in (cluster / "queue").read_text().split()[1::2]]
    assert seeds == ["0,1"] * 3 + ["2"] * 3
    for option in "requeue", "kill-on-invalid-dep=yes", "gres=gpu:1", "exclusive", "time=30", "signal=USR2@90":
        assert f"#SBATCH --{option}\n" in jobs[1]


def test_slurm_job_runs_its_command_with_no_pickle(toy, cluster):
    toy.launch('--slurm --tasks "it\'s good"')
    subprocess.run(["bash", cluster / "job-1"], check=True)
    calls = toy.pop_calls()
    assert summarize_calls(calls) == [("it's good", "offline", [0, 1])] and calls[0]["working_directory"] == str(
        toy.directory
    )
    assert {path.suffix for path in toy.runs_dir.glob("slurm/*")} == {".sh"}


def test_only_public_submitit_calls_are_used():
    assert re.findall(r"\._(?!_|asdict)\w+", Path(slurm.__file__).read_text(encoding="utf-8")) == []


def test_seed_that_diverges_offline_does_not_cancel_the_dependent_jobs(toy, cluster, monkeypatch):
    (toy.directory / "seed-0-diverges-offline").touch()
    exit_statuses = []

    def run_queue(job_ids):
        exit_statuses.extend(
            subprocess.run(["bash", cluster / f"job-{job_id}"]).returncode for job_id in sorted(job_ids)
        )

    monkeypatch.setattr(slurm, "wait_for_jobs", run_queue)
    with pytest.raises(UsageError, match=r"good: A \(seed 0\)\n  Seed 0 diverged, in .*toy-offline"):
        toy.launch("--slurm --wait --arms A")
    assert exit_statuses == [0, 0]
    assert summarize_calls(toy.pop_calls()) == [("good", "offline", [0, 1]), ("good", 0, [1])]


def test_offline_job_fails_if_a_seed_is_neither_finished_nor_diverged(tmp_path, monkeypatch):
    for seed, error in enumerate(["the loss is NaN", None]):
        (tmp_path / f"seed-{seed}").mkdir()
        (tmp_path / f"seed-{seed}" / "config.json").write_text(json.dumps({"error": error, "online_steps": 0}))
    monkeypatch.setattr(slurm_job, "run_command", lambda command: 1)
    spec = slurm_job.JobSpec([], [0, 1], str(tmp_path), None, is_arm=False)
    assert slurm_job.run_job(spec) == 1
    (tmp_path / "seed-1" / "metrics.jsonl").write_text('{"phase": "online", "step": 0}\n')
    assert [slurm_job.run_job(spec), slurm_job.run_job(spec._replace(is_arm=True))] == [0, 1]


def test_rejected_submission_is_a_short_error(toy, cluster):
    (cluster / "sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2; exit 1")
    with pytest.raises(UsageError, match="(?s)Slurm rejected good: toy offline.*invalid partition"):
        toy.launch("--slurm")


def test_slurm_job_fails_with_its_script(toy, cluster):
    (toy.directory / "good-is-broken").touch()
    toy.launch("--slurm")
    assert subprocess.run(["bash", cluster / "job-1"]).returncode == 1
    assert not (cluster / "controls").exists()


@pytest.mark.parametrize(("restarts", "controls"), [(0, "requeue 12\n"), (slurm_job.MAX_RESTARTS, "")])
def test_at_its_time_limit_a_slurm_job_saves_and_is_requeued(toy, cluster, restarts, controls):
    (cluster / "controls").touch()
    command = [sys.executable, str(toy.directory / "toy.py"), "--env=endless", f"--run-dir={toy.runs_dir}", "--seed"]
    spec = slurm_job.JobSpec(command, [0], str(toy.runs_dir), None, is_arm=False)
    arguments = [sys.executable, slurm_job.__file__, json.dumps(spec._asdict())]
    environment = os.environ | {"SLURM_JOB_ID": "12", "SLURM_RESTART_COUNT": str(restarts)}
    with subprocess.Popen(arguments, env=environment, start_new_session=True) as process:
        toy.wait_for_call()
        os.killpg(process.pid, signal.SIGUSR2)  # As Slurm does: to the job and to the script under it.
    assert process.returncode == 143 and (toy.directory / "saved").exists()
    assert (cluster / "controls").read_text() == controls


@pytest.mark.parametrize(("option", "keys"), [("mem=1G", []), ("wckey=lab", ["lab"]), ("wckey=", ["''"])])
def test_job_has_no_wckey_unless_one_is_asked_for(toy, cluster, option, keys):
    toy.launch(f"--slurm --sbatch {option}")
    assert re.findall("--wckey=?(.*)", (cluster / "job-1").read_text()) == keys


@pytest.mark.parametrize("cores", ["4", None])
def test_srun_gets_the_core_count(toy, cluster, monkeypatch, cores):
    toy.launch("--slurm")
    for name in "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK":
        monkeypatch.delenv(name, raising=False)
    if cores:
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", cores)  # sbatch sets it only for --cpus-per-task.
    subprocess.run(["bash", cluster / "job-1"], check=True)
    assert [call["SRUN_CPUS_PER_TASK"] for call in toy.pop_calls()] == [cores]
