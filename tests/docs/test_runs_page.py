"""The examples, tables and recoveries of docs/runs.md, on tiny budgets."""

import dataclasses
import re
import shutil

import pytest

import iql_refit
from doc_examples import find_script_commands, get_code_blocks, read_page
from tiny_runs import (
    assert_all_phases_ran,
    assert_same_run,
    build_flags,
    read_config,
    read_metrics,
    run_script,
    run_until_signal,
)

PAGE = "docs/runs.md"


def test_examples_extend_branch_and_add_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, arguments in find_script_commands("".join(get_code_blocks(PAGE, "sh"))):
        args = iql_refit.parse_flags(arguments)
        online_steps = {100_000: 20, 300_000: 23}[args.online_steps]
        flags = build_flags("iql_refit", run_dir=args.run_dir, online_steps=online_steps)
        iql_refit.main(dataclasses.replace(args, **flags))

    parent, branch = tmp_path / "runs" / "refit", tmp_path / "runs" / "plain"
    assert_all_phases_ran(parent)
    assert (parent / "seed-0" / "online-20" / "policy.npz").exists()
    assert [read_metrics(parent, seed)[-1]["step"] for seed in range(3)] == [23] * 3
    assert read_metrics(branch)[:5] == read_metrics(parent)[:5]
    assert {record["phase"] for record in read_metrics(branch)} == {"offline", "online"}


def test_every_file_key_and_metric_is_documented(reference_run):
    directory = reference_run("iql_refit")
    config_keys = read_config(directory).keys() - vars(iql_refit.Args()).keys()
    file_names = {path.name for path in (directory / "seed-0").iterdir()}
    assert [name for name in config_keys | file_names if f"`{name}`" not in read_page(PAGE)] == []
    metrics = {key for record in read_metrics(directory) for key in record if not key.startswith("distill/error_")}
    metrics = {re.sub("(?<=eval/info/).*", "KEY", key) for key in metrics}
    manual = read_page(PAGE) + read_page("docs/refit.md") + read_page("docs/algorithms.md")
    assert [key for key in metrics if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("file_name", ["checkpoint.npz", "config.json"])
def test_recovery_from_a_damaged_file_equals_an_uninterrupted_run(file_name, reference_run, tmp_path):
    damaged, reference = tmp_path / "damaged", reference_run("iql_refit")
    run_until_signal("iql_refit", damaged, "online", 10)
    (damaged / "seed-0" / file_name).write_text("{")
    with pytest.raises(iql_refit.RunError, match=f"Cannot read .*{file_name}"):
        run_script("iql_refit", damaged)

    if file_name == "config.json":
        other_seed = run_script("iql_refit", tmp_path / "other", seed=(1,)) / "seed-1"
        shutil.copy(other_seed / file_name, damaged / "seed-0")
        recovered = run_script("iql_refit", damaged)
    else:
        recovered = run_script("iql_refit", tmp_path / "new", from_offline=damaged)
    assert_same_run(recovered, reference)
    assert read_config(recovered)["seed"] == 0
