"""Follow a directory of runs into TensorBoard event files: `python -m experiments.tensorboard RUNS_DIR`."""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import filelock
import tyro

from experiments.errors import UsageError, require
from experiments.reporting.manifests import find_manifests
from experiments.runs import POSITION_KEYS, Record, find_run_directories, get_total_steps, read_records, to_finite_float

STATE_NAME = "exported.json"


@dataclasses.dataclass(frozen=True)
class Args:
    """Copy the runs' metrics to TensorBoard event files, and keep them up to date until Ctrl-C."""

    runs_dir: tyro.conf.Positional[Path]
    """the directory to search for runs, at any depth"""
    out: Path = Path("tensorboard-logs")
    """the directory to write, which is TensorBoard's --logdir"""
    interval: float = 10.0
    """the seconds between checks for new records"""
    once: bool = False
    """export the existing records and exit"""


class RunExporter:
    """Keeps one run's events equal to its metrics.jsonl, which a resume may truncate and rewrite.

    Event files are only appended to, because a running TensorBoard tails them. A `SessionLog.START` event makes
    TensorBoard discard all earlier events from its step on.
    """

    def __init__(self, metrics_path: Path, output_directory: Path) -> None:
        self.metrics_path = metrics_path
        self.output_directory = output_directory
        self.event_path: Path | None = None
        self.file_stamp: tuple[int, ...] | None = None
        self.exported: list[list[Any]] = []  # The total step and the hash of each record in the event files.
        self.start_time: float | None = None
        if any(output_directory.glob("events.out.tfevents.*")):
            with contextlib.suppress(
                OSError, ValueError, TypeError
            ):  # Without the state, everything is exported again.
                self.start_time, self.exported = json.loads((output_directory / STATE_NAME).read_bytes())

    def export_changes(self) -> None:
        try:
            status = self.metrics_path.stat()
            file_stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if file_stamp == self.file_stamp:
                return
            self.file_stamp = file_stamp
            records = read_records(self.metrics_path)
        except FileNotFoundError:
            return
        except (OSError, ValueError, UsageError) as error:
            print(f"Cannot read {self.metrics_path.parent}: {error}", file=sys.stderr)
            return
        total_steps = get_total_steps(records)
        current = [[step, hash_record(record)] for step, record in zip(total_steps, records)]
        if current == self.exported:
            return
        unchanged_count = 0
        for exported_record, current_record in zip(self.exported, current):
            if exported_record != current_record:
                break
            unchanged_count += 1
        first_step = min(step for step, _ in self.exported[unchanged_count:] + current[unchanged_count:])
        if self.start_time is None:
            self.start_time = status.st_mtime - get_elapsed_seconds(records[-1])
        # A new event file also starts with a purge, since its predecessor may hold more than the state records.
        needs_purge = unchanged_count < len(self.exported) or self.event_path is None
        steps_and_records = list(zip(total_steps, records))
        if needs_purge:
            pending = [(step, record) for step, record in steps_and_records if step >= first_step]
            self.append_events(pending, purge_step=first_step)
        else:
            self.append_events(steps_and_records[unchanged_count:], purge_step=None)
        self.exported = current
        (self.output_directory / STATE_NAME).write_text(json.dumps([self.start_time, current]), encoding="utf-8")

    def append_events(self, steps_and_records: list[tuple[int, Record]], purge_step: int | None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        assert self.start_time is not None
        events = []
        if self.event_path is None:
            # TensorBoard reads a directory's event files in the order of their names.
            self.event_path = self.output_directory / f"events.out.tfevents.{time.time_ns()}"
            events.append(Event(wall_time=self.start_time, file_version="brain.Event:2"))
        if purge_step is not None:
            events.append(Event(wall_time=self.start_time, step=purge_step, session_log=SessionLog(status="START")))
        for step, record in steps_and_records:
            scalars = {key: to_finite_float(value) for key, value in record.items() if key not in POSITION_KEYS}
            values = [
                Summary.Value(tag=key, simple_value=value) for key, value in scalars.items() if math.isfinite(value)
            ]
            wall_time = self.start_time + get_elapsed_seconds(record)
            events.append(Event(wall_time=wall_time, step=step, summary=Summary(value=values)))
        self.output_directory.mkdir(parents=True, exist_ok=True)
        with self.event_path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())


def hash_record(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def get_elapsed_seconds(record: Record) -> float:
    seconds = to_finite_float(record.get("time/elapsed"))
    return seconds if math.isfinite(seconds) else 0.0


def get_run_name(run_directory: Path, root: Path, arm: str | None) -> Path:
    """Return the run's relative path, with the name of its arm after the launcher's hashed directory name."""
    path = run_directory.relative_to(root)
    if arm is None:
        return path
    portable_arm = re.sub(r"[^\w +,.=-]", "_", arm)[:60]
    return path.parent.with_name(f"{path.parent.name} ({portable_arm})") / path.name


def export_runs(args: Args, exporters: dict[Path, RunExporter]) -> None:
    """Export what changed since the last call, and add an exporter for each new run to `exporters`."""
    # A directory `online-STEPS` is an archived copy of the first part of its seed's run.
    directories = [path for path in find_run_directories(args.runs_dir) if not re.fullmatch(r"online-\d+", path.name)]
    new_directories = [directory for directory in directories if directory not in exporters]
    if new_directories:
        manifests, _ = find_manifests(args.runs_dir)
        arms = {planned.directory: arm for manifest in manifests for (_, arm), planned in manifest.cells.items()}
        arms.pop(args.runs_dir, None)
        for directory in new_directories:
            name = get_run_name(directory, args.runs_dir, arms.get(directory.parent))
            exporters[directory] = RunExporter(directory / "metrics.jsonl", args.out / name)
    for directory in directories:
        exporters[directory].export_changes()


def main(args: Args) -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise UsageError("This command needs the extra `tensorboard`: run `pip install tensorboard`.") from None
    require(args.runs_dir.is_dir(), f"{args.runs_dir} is not a directory.")
    require(0 < args.interval <= 86_400, f"--interval must be positive and at most 86400, not {args.interval:g}.")
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(args.out / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another process is exporting to {args.out}. Stop it, or give another --out.") from None
    exporters: dict[Path, RunExporter] = {}
    with lock:
        export_runs(args, exporters)
        command = shlex.join(["tensorboard", "--logdir", str(args.out)])
        print(f"Exported {len(exporters)} runs. To view them: {command}", flush=True)
        while not args.once:
            time.sleep(args.interval)
            export_runs(args, exporters)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, prog="python -m experiments.tensorboard"))
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        pass  # Ctrl-C is the normal way to stop.
