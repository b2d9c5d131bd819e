"""Read a run directory's `config.json` and `metrics.jsonl`. No other file is opened, and no code is imported."""

import hashlib
import json
import math
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.errors import UsageError, require

MAX_FILE_BYTES = 2**28
FORMAT_1_KEYS = {"script": str, "env": str, "seed": int, "offline_steps": int, "online_steps": int}
FORMAT_2_KEYS = FORMAT_1_KEYS | {"changed_flags": dict, "unused_flags": list}
REQUIRED_KEYS: dict[int, dict[str, type]] = {1: FORMAT_1_KEYS, 2: FORMAT_2_KEYS, 3: FORMAT_2_KEYS}
OPTIONAL_KEYS = {"files_sha256": dict, "warnings": list, "earlier_code": list, "parent": dict}
POSITION_KEYS = ("phase", "step", "total_step")

Record = dict[str, Any]  # One line of metrics.jsonl.
CurvePoint = tuple[int, bool]  # The step relative to the offline-to-online transition, and whether it is online.


@dataclass(frozen=True, eq=False)
class Run:
    """One seed of one command."""

    directory: Path
    config: dict[str, Any]
    metrics: pd.DataFrame
    """One row per record: POSITION_KEYS, and a float column per other key with NaN for any non-finite value."""
    offline_id: str | None
    """Equal for runs that start online training from the same offline result. None until that result exists."""

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def error(self) -> str | None:
        """The message of the NaN or infinity that stopped this seed."""
        return str(self.config["error"]) if self.config.get("error") else None

    @property
    def warnings(self) -> list[str]:
        return [str(warning) for warning in self.config.get("warnings") or []]

    @property
    def last_position(self) -> tuple[str, int] | None:
        """The phase and step of the last record."""
        if self.metrics.empty:
            return None
        return self.metrics["phase"].iloc[-1], int(self.metrics["step"].iloc[-1])

    @cached_property
    def last_records(self) -> dict[str, Record]:
        """The last record of each phase, without its NaN values."""
        last_indices = {phase: index for index, phase in enumerate(self.metrics["phase"].tolist())}
        return {phase: self.metrics.iloc[index].dropna().to_dict() for phase, index in last_indices.items()}

    def get_final_record(self, phase: str) -> Record:
        """Return the record of the phase's final step, or {} if the run has not reached it."""
        record = self.last_records.get(phase, {})
        return record if record.get("step") == self.config.get(f"{phase}_steps") else {}

    def get_final_value(self, phase: str, metric: str = "eval/score") -> float:
        """Return `metric` at the phase's final step, or NaN if the run has not reached it."""
        return self.get_final_record(phase).get(metric, math.nan)

    @property
    def score(self) -> float:
        return math.nan if self.error else self.get_final_value("online")

    @property
    def is_finished(self) -> bool:
        if self.config.get("final_episodes") == 0:
            return not self.error and bool(self.get_final_record("online"))
        return math.isfinite(self.score)

    def get_series(self, metric: str, phase: str) -> dict[int, float]:
        """Return the finite values of `metric` in `phase`, by step."""
        if metric not in self.metrics:
            return {}
        values = self.metrics[metric].to_numpy()
        mask = (self.metrics["phase"].to_numpy() == phase) & np.isfinite(values)
        return dict(zip(self.metrics["step"].to_numpy()[mask].tolist(), values[mask].tolist()))

    def get_curve(self, metric: str) -> dict[CurvePoint, float]:
        """Return `metric` over the offline and online phases.

        As in the paper, distillation has zero length on this axis: its final value is the one at online step 0.
        """
        offline_steps = self.config["offline_steps"]
        curve = {(step - offline_steps, False): value for step, value in self.get_series(metric, "offline").items()}
        curve |= {(step, True): value for step, value in self.get_series(metric, "online").items()}
        distilled_value = self.get_final_value("distill", metric)
        if math.isfinite(distilled_value):
            curve.setdefault((0, True), distilled_value)
        elif (0, False) in curve:
            curve.setdefault((0, True), curve[0, False])
        return curve

    @cached_property
    def online_mean(self) -> float:
        """The trapezoidal integral of the online scores, divided by the steps that they span.

        NaN if the run is unfinished, or has no evaluation between the first and the final online step.
        """
        scores = {step: score for (step, is_online), score in self.get_curve("eval/score").items() if is_online}
        steps = sorted(scores)
        if not self.is_finished or not any(0 < step < self.config["online_steps"] for step in steps[:-1]):
            return math.nan
        return float(np.trapezoid([scores[step] for step in steps], steps)) / (steps[-1] - steps[0])

    @property
    def is_offline_only(self) -> bool:
        return not self.config["online_steps"] and "distill" not in self.last_records

    @property
    def is_archived(self) -> bool:
        """Whether this is `seed-N/online-STEPS/`, the result that a run had before it was extended."""
        return bool(re.fullmatch(r"online-\d+", self.directory.name))

    @property
    def seed_directory(self) -> Path:
        return self.directory.parent if self.is_archived else self.directory

    @property
    def progress(self) -> str:
        if self.last_position is None:
            return "the start"
        phase, step = self.last_position
        return f"{phase} step {step:,}"


def read_text(path: Path) -> str:
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path.name} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return path.read_text(encoding="utf-8-sig")


def read_config(path: Path) -> dict[str, Any]:
    config = json.loads(read_text(path))
    is_supported = isinstance(config, dict) and config.get("format") in list(REQUIRED_KEYS)
    require(is_supported, "config.json is not of format 1, 2 or 3")
    required_keys = REQUIRED_KEYS[config["format"]]
    # A hand-written script of format 1 may use the optional keys' names for flags of its own.
    optional_keys = OPTIONAL_KEYS if config["format"] > 1 else {}
    present_keys = {key: key_type for key, key_type in optional_keys.items() if config.get(key) is not None}
    for key, key_type in (required_keys | present_keys).items():
        require(isinstance(config.get(key), key_type), f"config.json has no {key_type.__name__} under '{key}'")
    return config


def read_records(path: Path) -> list[Record]:
    lines = read_text(path).split("\n") if path.exists() else []
    records = {}
    for line_number, line in enumerate(lines, 1):
        location = f"line {line_number} of metrics.jsonl"
        try:
            record = json.loads(line)
        except ValueError:
            # A run that is still writing, or was killed, can leave its last line incomplete.
            require(line_number == len(lines) or not line.strip(), f"{location} is not JSON")
            continue
        has_phase = isinstance(record, dict) and isinstance(record.get("phase"), str)
        require(has_phase and isinstance(record.get("step"), int), f"{location} has no phase and step")
        position = record["phase"], record["step"]
        require(position not in records, f"{location} repeats a phase and step")
        records[position] = record
    return list(records.values())


def to_finite_float(value: Any) -> float:
    is_finite = isinstance(value, (int, float)) and abs(value) <= sys.float_info.max
    return float(value) if is_finite else math.nan


def get_total_steps(records: list[Record]) -> list[int]:
    """Return each record's `total_step`. Where a script logs none, it is `step` plus the earlier phases' steps."""
    total_steps: list[int] = []
    phase_offsets: dict[str, int] = {}
    for record in records:
        offset = phase_offsets.setdefault(record["phase"], total_steps[-1] if total_steps else 0)
        is_logged = isinstance(record.get("total_step"), int)
        total_steps.append(record["total_step"] if is_logged else offset + record["step"])
    return total_steps


def build_metrics_table(records: list[Record]) -> pd.DataFrame:
    keys = dict.fromkeys(key for record in records for key in record if key not in POSITION_KEYS)
    columns = {
        "phase": pd.array([record["phase"] for record in records], "str"),
        "step": np.array([record["step"] for record in records], np.int64),
        "total_step": np.array(get_total_steps(records), np.int64),
    }
    columns |= {key: np.array([to_finite_float(record.get(key)) for record in records]) for key in keys}
    return pd.DataFrame(columns)


def compute_offline_id(config: dict[str, Any], records: list[Record]) -> str | None:
    offline_records = [record for record in records if record["phase"] == "offline"]
    if not offline_records or offline_records[-1]["step"] != config["offline_steps"]:
        return None
    # Branching copies these records, and equal settings reproduce them except for the timings. The last record is a
    # proxy for the weights. For a script that logs few keys, the scores make an accidental match unlikely.
    last_record = {key: value for key, value in offline_records[-1].items() if not key.startswith("time/")}
    scores = [record.get("eval/score") for record in offline_records]
    task = [config.get(key) for key in ("env", "seed", "data_fingerprint")]
    return hashlib.sha256(json.dumps([task, last_record, scores], sort_keys=True).encode()).hexdigest()


def read_run(directory: Path) -> Run:
    try:
        config = read_config(directory / "config.json")
        records = read_records(directory / "metrics.jsonl")
        return Run(directory, config, build_metrics_table(records), compute_offline_id(config, records))
    except (OSError, ValueError, OverflowError, UsageError) as error:
        raise UsageError(f"Cannot read {directory}: {error}") from error


def find_run_directories(root: Path) -> list[Path]:
    """Return the directory of every run at any depth under `root`."""
    directories = []
    for path in sorted(root.rglob("config.json")):
        if path.parent != root and path.parent.name.startswith("."):
            continue  # An incomplete copy, or an editor's backup.
        if path.parent.name.startswith("seed-") or path.with_name("metrics.jsonl").exists():
            directories.append(path.parent)
    return directories


def find_runs(root: Path) -> tuple[list[Run], list[str]]:
    """Return every readable run under `root`, and an error message for each unreadable one."""
    require(root.is_dir(), f"{root} is not a directory.")
    runs, errors = [], []
    for directory in find_run_directories(root):
        try:
            runs.append(read_run(directory))
        except UsageError as error:
            errors.append(str(error))
    require(runs, "\n".join([*errors, f"{root} contains no runs: directories with config.json and metrics.jsonl."]))
    return runs, errors
