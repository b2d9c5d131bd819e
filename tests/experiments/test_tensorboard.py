"""TensorBoard's own reader finds the runs' metrics in the exported event files."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import filelock
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

from experiments.errors import UsageError
from experiments.tensorboard import Args, export_runs, main
from synthetic_runs import read_records, write_manifest, write_records, write_run
from tiny_runs import ROOT


def read_curves(directory, reader=None):
    """Return (step, value) pairs by run and tag. A `reader` that is reused acts as a running TensorBoard."""
    reader = reader or EventMultiplexer(tensor_size_guidance={"scalars": 0})
    reader.AddRunsFromDirectory(str(directory)).Reload()
    curves = {}
    for run, tags in reader.Runs().items():
        for tag in tags["tensors"]:
            curves[run, tag] = [
                (event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(run, tag)
            ]
    return curves


def test_every_metric_of_a_real_run_is_exported(reference_run, tmp_path):
    run_directory = reference_run("iql_refit")
    main(Args(run_directory, tmp_path, once=True))
    expected = {}
    for record in read_records(run_directory / "seed-0"):
        for key in record.keys() - {"phase", "step", "total_step"}:
            expected.setdefault(("seed-0", key), []).append(
                (record["total_step"], pytest.approx(record[key], rel=1e-6))
            )
    assert read_curves(tmp_path) == expected and len(expected) > 15


def test_launched_runs_are_named_after_their_arms_and_archived_results_are_skipped(tmp_path):
    runs = tmp_path / "runs"
    write_manifest(runs, {("Boat", "IQL + ../REFIT"): "boat/iql_refit-1a2b"})
    directory = write_run(runs / "boat" / "iql_refit-1a2b", 1)
    write_run(tmp_path, 1).rename(directory / "online-30")
    write_run(runs / "manual", 1)
    main(Args(runs, tmp_path / "out", once=True))
    names = {run for run, _ in read_curves(tmp_path / "out")}
    assert names == {"boat/iql_refit-1a2b (IQL + .._REFIT)/seed-0", "manual/seed-0"}


# The number of records that a resume keeps, the number that it appends, and whether the exporter restarts.
UPDATES = st.tuples(st.integers(0, 8), st.integers(0, 4), st.booleans())


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(UPDATES, min_size=1, max_size=5))
def test_events_equal_the_records_after_any_appends_resumes_and_restarts(updates):
    with tempfile.TemporaryDirectory() as name:
        args = Args(Path(name, "runs"), Path(name, "out"))
        directory = write_run(args.runs_dir, 1, record_count=0)
        exporters, records, live_reader = {}, [], EventMultiplexer(tensor_size_guidance={"scalars": 0})
        for version, (kept_count, appended_count, restarts) in enumerate(updates):
            records = records[:kept_count]
            for index in range(len(records), len(records) + appended_count):
                # Two records share each total step, as the end of a phase and step 0 of the next can.
                records.append({"phase": "online", "step": index, "total_step": index // 2, "y": 100 * version + index})
            write_records(args.out.parent, records)
            (args.out.parent / "metrics.jsonl").replace(directory / "metrics.jsonl")
            exporters = {} if restarts else exporters
            export_runs(args, exporters)
            expected = [(record["total_step"], record["y"]) for record in records]
            for reader in live_reader, None:
                assert read_curves(args.out, reader).get(("seed-0", "y"), []) == expected


def test_exporting_again_writes_nothing_unless_the_events_or_the_state_are_lost(tmp_path):
    write_run(tmp_path / "runs", 1)
    args = Args(tmp_path / "runs", tmp_path / "out", once=True)
    main(args)
    (event_path,) = args.out.rglob("events.*")
    content, curves = event_path.read_bytes(), read_curves(args.out)
    main(args)
    assert [path.read_bytes() for path in args.out.rglob("events.*")] == [content]
    for path in event_path, event_path.with_name("exported.json"):
        path.unlink()
        main(args)
        assert read_curves(args.out) == curves


def test_damaged_run_is_reported_once_and_the_others_are_exported(tmp_path, capsys):
    (write_run(tmp_path / "runs", 1, 0) / "metrics.jsonl").write_text("garbage\n{}\n")
    with (write_run(tmp_path / "runs", 1, 1) / "metrics.jsonl").open("a") as file:
        file.write('{"phase": "onl')
    args, exporters = Args(tmp_path / "runs", tmp_path / "out"), {}
    export_runs(args, exporters)
    export_runs(args, exporters)
    assert capsys.readouterr().err.count("seed-0: line 1 of metrics.jsonl is not JSON") == 1
    assert len(read_curves(args.out)["seed-1", "eval/score"]) == 6


def test_invalid_arguments_a_second_exporter_and_a_missing_library_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="is not a directory"):
        main(Args(tmp_path / "absent", tmp_path))
    with pytest.raises(UsageError, match="--interval must be positive"):
        main(Args(tmp_path, tmp_path, interval=0))
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another process"):
        main(Args(tmp_path, tmp_path, once=True))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UsageError, match="extra"):
        main(Args(tmp_path, tmp_path, once=True))


def test_command_follows_a_run_that_starts_later_and_stops_on_sigint(tmp_path):
    (runs := tmp_path / "runs").mkdir()

    def wait_for_scores(expected_count):
        deadline = time.monotonic() + 120
        while len(read_curves(tmp_path / "out").get(("seed-0", "eval/score"), [])) != expected_count:
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.1)

    command = [sys.executable, "-m", "experiments.tensorboard", runs, "--out", tmp_path / "out", "--interval", "0.1"]
    # A shell's background job ignores SIGINT, and a child inherits that unless its parent has a handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, previous_handler)
    with process:
        try:
            assert process.stdout.readline().startswith("Exported 0 runs.")
            directory = write_run(runs, 1, record_count=2)
            wait_for_scores(2)
            with (directory / "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"phase": "online", "step": 1, "eval/score": 5}) + "\n")
            wait_for_scores(3)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()
