"""Runs jobs on the local machine."""

import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from experiments.launcher.jobs import Job
from experiments.launcher.machine import Machine, Slot

LOG_TAIL_BYTES = 2**14
SIGNAL_POLL_SECONDS = 0.2
MONITOR_INTERVAL_SECONDS = 5.0


class Worker(NamedTuple):
    job: Job
    slots: list[Slot]
    process: subprocess.Popen
    log_path: Path


class Schedule:
    """Tracks which jobs can start. A seed that a job leaves unfinished is skipped in the jobs that branch from it."""

    def __init__(self, jobs: list[Job]) -> None:
        self.waiting_jobs = list(jobs)
        self.unfinished_seeds = {job: set(job.seeds) for job in jobs}
        self.open_jobs = set(jobs)  # Waiting or running.

    def get_runnable_seeds(self, job: Job) -> tuple[int, ...]:
        blocked_seeds = self.unfinished_seeds.get(job.parent, set()) if job.parent else set()
        return tuple(seed for seed in job.seeds if seed not in blocked_seeds)

    def get_ready_jobs(self) -> list[Job]:
        return [job for job in self.waiting_jobs if job.parent not in self.open_jobs and self.get_runnable_seeds(job)]

    def record_exit(self, job: Job, exit_status: int) -> None:
        attempted_seeds = set(self.get_runnable_seeds(job))
        failed_seeds = set[int]()
        if exit_status != 0:
            # If all seeds are finished, the script rejected them, as in a failed verification.
            failed_seeds = (job.find_unfinished_seeds() & attempted_seeds) or attempted_seeds
        self.unfinished_seeds[job] -= attempted_seeds - failed_seeds
        self.open_jobs.remove(job)

    def get_unfinished_jobs(self) -> list[Job]:
        return [replace(job, seeds=tuple(sorted(seeds))) for job, seeds in self.unfinished_seeds.items() if seeds]


def read_log_tail(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        lines = log.read().decode(errors="replace").strip().splitlines()
    return "".join(f"\n    {line}" for line in lines[-2:])


def get_stop_signals() -> list[signal.Signals]:
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stop_signals.append(signal.SIGHUP)
    return stop_signals


def allocate_slots(free_slots: list[Slot], jobs: list[Job]) -> list[list[Slot]]:
    """Remove each job's slots from `free_slots`. Each job gets at least one if there are no more jobs than slots."""
    allocations = []
    for index, job in enumerate(jobs):
        slot_count = len(free_slots) // (len(jobs) - index)
        if free_slots[0].gpu is not None:
            slot_count = min(slot_count, len(job.seeds))  # One seed can use a second core, but not a second GPU.
        allocations.append([free_slots.pop(0) for _ in range(slot_count)])
    return allocations


def start_worker(job: Job, seeds: tuple[int, ...], slots: list[Slot], machine: Machine, log_directory: Path) -> Worker:
    command, log_path = replace(job, seeds=seeds).command, log_directory / f"{job.name}.log"
    with log_path.open("a") as log, machine.restrict_to(slots) as environment:
        # In its own session a script does not receive the terminal's SIGINT, so it gets one signal, from the launcher.
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=job.context.working_directory, env=environment, start_new_session=True
        )
    return Worker(job, slots, process, log_path)


def run_jobs(
    jobs: list[Job], log_directory: Path, machine: Machine, worker_count: int, monitor: Callable[[Iterable[Job]], None]
) -> list[Job]:
    """Run each job after its parent, and return the unfinished ones, narrowed to their unfinished seeds.

    `monitor` is called with the running jobs periodically, and whenever one exits. A signal stops all of them at a
    checkpoint.
    """
    log_directory.mkdir(parents=True, exist_ok=True)
    schedule, free_slots = Schedule(jobs), machine.make_slots(worker_count)
    workers: dict[Future[int], Worker] = {}
    received_signals: list[int] = []

    def start_ready_jobs() -> None:
        ready_jobs = schedule.get_ready_jobs()[: min(worker_count - len(workers), len(free_slots))]
        for job, slots in zip(ready_jobs, allocate_slots(free_slots, ready_jobs)):
            if received_signals:
                return
            schedule.waiting_jobs.remove(job)
            seeds = schedule.get_runnable_seeds(job)
            print(f"[{len(jobs) - len(schedule.waiting_jobs)}/{len(jobs)}] {replace(job, seeds=seeds)}", flush=True)
            worker = start_worker(job, seeds, slots, machine, log_directory)
            workers[pool.submit(worker.process.wait)] = worker

    def record_signal(number: int, frame: object) -> None:
        received_signals.append(number)

    previous_handlers = {number: signal.signal(number, record_signal) for number in get_stop_signals()}
    pool = ThreadPoolExecutor(worker_count)
    try:
        start_ready_jobs()
        next_monitor_time = 0.0
        while workers and not received_signals:
            exited, _ = wait(workers, timeout=SIGNAL_POLL_SECONDS, return_when=FIRST_COMPLETED)
            if exited or time.monotonic() >= next_monitor_time:
                monitor(worker.job for worker in workers.values())
                next_monitor_time = time.monotonic() + MONITOR_INTERVAL_SECONDS
            for future in exited:
                job, slots, process, log_path = workers.pop(future)
                free_slots += slots
                schedule.record_exit(job, process.returncode)
                if process.returncode != 0:
                    log_tail = read_log_tail(log_path)
                    print(f"Failed with status {process.returncode}. The end of {log_path}:{log_tail}", flush=True)
            if exited:
                start_ready_jobs()
    finally:
        # No script is left running, even if the launcher itself fails, as on a closed terminal.
        for worker in workers.values():
            worker.process.terminate()
        pool.shutdown()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    for worker in workers.values():
        schedule.record_exit(worker.job, worker.process.returncode)
    return schedule.get_unfinished_jobs()
