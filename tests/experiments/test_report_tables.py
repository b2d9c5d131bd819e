"""The report's grouping and tables, on synthetic runs with known results."""

import itertools
import math
import re
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments import report
from experiments.errors import UsageError
from experiments.reporting import figures, formats, paper
from experiments.reporting.builtin_studies import explain_missing_arms
from experiments.reporting.catalog import read_catalog
from experiments.reporting.labels import format_count
from experiments.reporting.tables import (
    build_iqm_table,
    build_paired_table,
    build_phase_table,
    build_study_table,
    build_tables,
)
from experiments.runs import Run, build_metrics_table, find_runs
from experiments.studies import ARMS, BUDGETS, FOUR_TASKS, STUDIES
from synthetic_runs import (
    CHEETAH,
    draw_figure,
    edit_records,
    get_arm_scores,
    get_cell_scores,
    make_report,
    read_csv,
    write_arm,
    write_manifest,
    write_run,
)


@pytest.mark.parametrize("name", [name for name, section in paper.SECTIONS.items() if "Total" in section["scores"]])
def test_paper_scores_sum_to_paper_totals(name):
    study = STUDIES[name]
    for arm, (row, tasks) in itertools.product(study.arms, (study.subtotals | {"Total": study.tasks}).items()):
        total = sum(paper.get_score(arm.name, task, name)[0] for task in tasks)
        # The paper rounds two of its totals from unrounded scores.
        assert total == pytest.approx(paper.get_score(arm.name, row, name)[0], abs=0.101)


def test_paper_tables_match_their_studies_and_each_other():
    for name, section in paper.SECTIONS.items():
        assert section["arms"] == [arm.name for arm in STUDIES[name].arms]
        for arm, task in itertools.product(section["arms"], STUDIES[name].tasks):
            assert paper.get_score(arm, task, name)[0] == paper.get_score(arm, task)[0]


def test_arm_names_are_consistent_across_studies():
    assert all(arm == ARMS[arm.name] for study in STUDIES.values() for arm in study.arms)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 10**5), st.integers(0, 4))
def test_step_count_label_is_exact(digits, zeros):
    label = format_count(digits * 10**zeros)
    assert round(float(label.replace("k", "e3").replace("M", "e6"))) == digits * 10**zeros


def test_cell_has_mean_sample_deviation_seed_count_and_paper_score(tmp_path):
    write_arm(tmp_path / "a", [40, 42, 47])
    (comparison,) = read_catalog(tmp_path).settings
    assert comparison.has_paper_setting
    # The online curves join 9 at the start, (10 + final) / 2 half-way and the final score: 24.75, 25.75 and 28.25.
    line = [CHEETAH, "IQL + REFIT", "10.0 ± 0.0", "9.0 ± 0.0", "43.0 ± 3.6", "26.2 ± 1.8", "3", "46.3 ± 1.4", "1,400"]
    assert build_phase_table(comparison).lines[1:] == [line]


def test_differences_pair_only_runs_with_the_same_offline_result(tmp_path):
    for seed, (baseline, refit) in enumerate([(10, 11), (50, 52), (90, 96), (0, 500)]):
        write_run(tmp_path / "iql", baseline, seed, refit=False)
        write_run(tmp_path / "refit", refit, seed, offline_score=10.0 + (seed == 3))
    (record,) = build_paired_table(read_catalog(tmp_path).settings[0]).records
    margin = 4.302653 * math.sqrt(7 / 3)  # Student's t with two degrees of freedom, from a printed table.
    assert (record["arm"], record["minus"], record["pairs"], record["higher"]) == ("IQL + REFIT", "IQL", 3, 3)
    assert [record[key] for key in ("difference", "low", "high")] == pytest.approx([3, 3 - margin, 3 + margin])


def test_missing_cells_stay_empty_and_totals_over_them_are_not_shown(tmp_path):
    for index, task in enumerate(FOUR_TASKS):
        write_arm(tmp_path / task / "refit", [index, index + 2, *[900] * (index == 0)], env=task)
        write_run(tmp_path / task / "copy", 5, env=task, copy_std=True, record_count=-1 if index == 3 else None)
    (comparison,) = read_catalog(tmp_path).find_builtin_study("table7")
    lines = build_study_table(comparison).lines
    assert lines[-4] == [FOUR_TASKS[3], "ours", "4.0 ± 1.4 (2)", ""]
    assert lines[-2:] == [["Total", "ours", "309.7", ""], ["", "paper", "272.1 ± 2.8", "267.7 ± 2.3"]]
    (record,) = build_iqm_table(comparison).records
    assert (record["arm"], record["seeds"], record["iqm"]) == ("IQL + REFIT", 2, 2.5)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ({"dataset": "random"}, "1M random steps"),
        ({"dataset": "/home/me/maze.hdf5"}, "data from maze.hdf5"),
        ({"dataset": "minari:mujoco/x-v0"}, "minari:mujoco/x-v0"),
        ({"data_source": "caller", "data_fingerprint": "mine"}, "the caller's data"),
        ({"data_fingerprint": "abcdef0123"}, "abcdef01"),
        ({"offline_steps": 200_000}, "200k offline"),
        ({"online_steps": 300_001}, "300001 online"),
        ({"distill_steps": 20_000}, "distill = 20k"),
        ({"distill_steps": 0}, "IQL + Reset"),
        ({"hidden_size": 64}, "hidden_size = 64"),
        ({"freeze_ratio": 0.35}, "ρ = 0.35"),
        ({"actor_lr": 0.001}, "IQL + REFIT, actor_lr = 0.001"),
        ({"refit": False, "online_actor_lr": 0.0}, "IQL, online actor rate 0"),
        ({"expectile": 0.55}, "expectile = 0.55"),
        ({"max_episode_steps": 50}, "max_episode_steps = 50"),
        ({"env_kwargs": '{"g": 1.6}'}, '{"g": 1.6}'),
        ({"collect_steps": 5000}, "IQL + REFIT, collect_steps = 5k"),
        ({"script_sha256": "f" * 64}, "code = ffffffff"),
        ({"format": 2, "task_sha256": "e" * 64}, f"{CHEETAH}, code eeeeeeee"),
        ({"earlier_code": [{"task_sha256": "d" * 64}]}, f"{CHEETAH}, code dddddddd then"),
        ({"origin": {"generated": {}}, "data_fingerprint": "made"}, "generated data"),
    ],
)
def test_runs_that_differ_are_labelled_and_never_averaged(tmp_path, flags, expected_text):
    write_run(tmp_path / "usual", 1)
    write_run(tmp_path / "other", 2, seed=1, **flags)
    labels = {tuple(scores): " ".join(key) for key, scores in get_cell_scores(tmp_path).items()}
    assert labels.keys() == {(1,), (2,)}
    assert expected_text in labels[2,] and expected_text not in labels[1,]
    for name in STUDIES:
        assert all(
            len(runs) == 1 for study in read_catalog(tmp_path).find_builtin_study(name) for runs in study.cells.values()
        )


def test_reset_keeps_its_name_beside_distilled_arms(tmp_path):
    write_run(tmp_path / "refit", 1, distill_steps=20_000)
    write_run(tmp_path / "reset", 2, distill_steps=0)
    assert read_catalog(tmp_path).settings[0].arms == ["IQL + Reset", "IQL + REFIT"]


@pytest.mark.parametrize(
    "flags",
    [
        {"dataset": "random"},
        {"distill_steps": 5},
        {"batch_size": 8},
        {"env_kwargs": "{}"},
        {"origin": {"generated": {}}},
    ],
)
def test_changed_setting_is_labelled_not_as_in_the_paper(tmp_path, flags):
    write_run(tmp_path, 1, **flags)
    assert read_catalog(tmp_path).settings[0].label.endswith("(not as in the paper)")


def test_seeds_are_pooled_across_directories_dataset_paths_and_unused_flags(tmp_path):
    write_run(tmp_path / "a", 1, 0, refit=False, dataset="/here/x.npz", data_fingerprint="same", script_sha256="1")
    flags = {"dataset": "/there/y.npz", "data_fingerprint": "same", "freeze_ratio": 0.9, "distill_steps": 7}
    write_run(tmp_path / "deep" / "b", 2, 1, refit=False, eval_every=3, track=True, parent={"folder": "x"}, **flags)
    assert list(get_cell_scores(tmp_path, pool_versions=True).values()) == [[1, 2]]


def test_duplicate_seed_counts_once_and_the_finished_copy_is_preferred(tmp_path):
    write_run(tmp_path / "a", 7, record_count=3)
    shutil.copytree(write_run(tmp_path / "b", 7), tmp_path / "c")
    shutil.copytree(tmp_path / "c", tmp_path / "b" / "seed-0" / ".keeping")
    assert len(find_runs(tmp_path)[0]) == 3
    assert list(get_cell_scores(tmp_path).values()) == [[7]]


def test_an_offline_run_is_listed_only_if_no_arm_branches_from_it(tmp_path):
    write_run(tmp_path / "parent", 10, refit=False, online_steps=0)
    assert list(get_cell_scores(tmp_path).values()) == [[10]]
    write_run(tmp_path / "arm", 30)
    assert list(get_cell_scores(tmp_path).values()) == [[30]]


def test_run_that_ends_after_distillation_is_not_a_parent(tmp_path):
    write_run(tmp_path / "distilled", 10, online_steps=0, distill_steps=50)
    write_run(tmp_path / "arm", 30, refit=False)
    assert get_arm_scores(tmp_path) == {"IQL + REFIT": [10], "IQL": [30]}


def test_manually_scaled_runs_share_a_table_and_a_stable_output_directory(tmp_path):
    fifth = {"dataset": "random", "offline_steps": 200_000, "online_steps": 60_000}
    write_arm(tmp_path / "a", [1, 2, 3], refit=False, **fifth)
    (first,) = read_catalog(tmp_path).settings
    opt = {"script": "iql_opt", "collect_steps": 5000, "pretrain_steps": 10_000, "kappa_steps": 30_000}
    write_run(tmp_path / "b", 4, **opt, **fifth)
    write_run(tmp_path / "c", 5, refit=True, distill_steps=20_000, **opt, **fifth)
    write_run(tmp_path / "d", 6, script="iql_cpr", warmup_steps=2000, reset_every=500, **fifth)
    (comparison,) = read_catalog(tmp_path).settings
    assert comparison.arms == ["IQL", "IQL + OPT", "IQL + CPR", "IQL + OPT + REFIT"]
    assert comparison.label == (
        "data from 1M random steps; 200k offline, 60k online; OPT's collect_steps = 5k, distill = 20k, "
        "kappa_steps = 30k, pretrain_steps = 10k, reset_every = 500, warmup_steps = 2k (not as in the paper)"
    )
    assert report.get_directory_name(comparison) == report.get_directory_name(first)
    (legend,) = draw_figure(comparison, "score", comparison.arms[:2]).legends
    assert [text.get_text() for text in legend.get_texts()] == ["IQL (3 seeds)", "IQL + OPT (1 seed)"]


def test_changed_opt_schedule_is_in_the_arm_name(tmp_path):
    write_run(tmp_path / "own", 1, script="iql_opt", kappa_steps=7)
    write_run(tmp_path / "usual", 2, script="iql_opt")
    assert get_arm_scores(tmp_path) == {"IQL + OPT, kappa_steps = 7": [1], "IQL + OPT": [2]}


def test_an_untrained_policy_has_a_score_and_no_curves(tmp_path):
    write_run(tmp_path / "runs", 10, refit=False, offline_steps=0, online_steps=0)
    report.main(report.Args(tmp_path / "runs", tmp_path / "out"))
    assert "| Task | Arm | Offline | Final | Seeds | Seconds |" in (tmp_path / "out" / "report.md").read_text("utf-8")
    assert not list(tmp_path.glob("out/*/*.png"))


def test_byte_order_mark_and_crlf_do_not_change_a_run(tmp_path):
    directory = write_run(tmp_path, 30)
    (clean,), _ = find_runs(tmp_path)
    for path in directory.iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    (run,), _ = find_runs(tmp_path)
    assert run.config == clean.config and run.metrics.equals(clean.metrics)


def test_unfinished_and_damaged_runs_are_named_and_the_rest_reported(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    write_run(runs, 30, 0)
    with (write_run(runs, 99, 1, record_count=-1) / "metrics.jsonl").open("a") as file:
        file.write('{"phase": "onl')
    (write_run(runs, 99, 2) / "metrics.jsonl").write_text("garbage\n{}\n")
    (write_run(runs, 99, 3) / "config.json").write_text('{"format": 9}')
    (write_run(runs, 99, 4) / "metrics.jsonl").unlink()
    write_run(runs, math.nan, 5)
    report.main(report.Args(runs, out))
    text = (out / "report.md").read_text(encoding="utf-8")
    assert "| 30.0 | 19.8 | 1 of 4 |" in text
    for expected_text in (
        "seed-1 has no final score: it reached online step 150,000",
        "seed-2: line 1",
        "seed-3: config.json",
    ):
        assert expected_text in text
    assert str(tmp_path) not in text + (out / "runs.csv").read_text()
    assert read_csv(out / "all-paper" / "scores.csv")[0]["mean"] == "30.0"
    assert {path.stem for path in out.glob("all-paper/*.png")} == {"score", "plasticity", "wall-clock"}


def test_invalid_arguments_are_rejected_before_any_file_is_written(tmp_path):
    write_run(tmp_path / "runs", 1, refit=False)
    (tmp_path / "empty").mkdir()
    cases = [
        ("absent", (), "not a directory"),
        ("empty", (), "contains no runs"),
        ("runs", ("table4",), "Choose from"),
    ]
    for directory, study, expected_text in [*cases, ("runs", ("table7",), "no runs of table7")]:
        with pytest.raises(UsageError, match=expected_text):
            report.main(report.Args(tmp_path / directory, tmp_path / "out", study))
    assert not (tmp_path / "out").exists()


def test_names_are_escaped_in_every_format(tmp_path):
    table = formats.Table("", "50%", [["a", "b"], ["x|y\n<b>", r"\input{_}&ρ"]], [{"a": "=1+1", "b": -1.5}])
    assert formats.format_markdown(table).endswith(r"| x\|y \<b\> | \\input{\_}\&ρ |" + "\n")
    assert r"\textbackslash{}input\{\_\}\&$\rho$ \\" in formats.format_latex(table)
    assert r"\caption{50\%}" in formats.format_latex(table)
    assert formats.format_csv(table.records) == "a,b\n'=1+1,-1.5\n"
    write_run(tmp_path, 1, env=r"$\bad{$", dataset="minari:../../$^$")
    (comparison,) = read_catalog(tmp_path).settings
    assert "/" not in report.get_directory_name(comparison)
    assert figures.render_figure(next(figures.plan_figures(comparison)), "svg")


def test_one_task_under_two_versions_of_its_code_is_never_averaged_or_paired(tmp_path):
    write_run(tmp_path / "old", 2.5, 0, env="toy:Boat-v0", task_sha256="a" * 64)
    write_run(tmp_path / "new", 435.8, 1, env="toy:Boat-v0", task_sha256="b" * 64)
    write_run(tmp_path / "baseline", 400, 0, env="toy:Boat-v0", task_sha256="b" * 64, refit=False)
    (comparison,) = read_catalog(tmp_path, pool_versions=True).settings
    assert {cell: comparison.get_scores(*cell) for cell in comparison.cells} == {
        ("toy:Boat-v0, code aaaaaaaa", "IQL + REFIT"): [2.5],
        ("toy:Boat-v0, code bbbbbbbb", "IQL + REFIT"): [435.8],
        ("toy:Boat-v0, code bbbbbbbb", "IQL"): [400],
    }
    assert not build_paired_table(comparison).records


def test_pooled_versions_stay_apart_where_a_default_changed_between_them(tmp_path):
    write_run(tmp_path / "a", 1, 0)
    config = write_run(tmp_path / "b", 2, 1, script_sha256="1") / "config.json"
    config.write_text(config.read_text().replace("0.0003", "0.01"))
    scores = {arm: scores for (_, _, arm), scores in get_cell_scores(tmp_path, pool_versions=True).items()}
    assert scores == {"IQL + REFIT, actor_lr = 0.0003": [1], "IQL + REFIT, actor_lr = 0.01": [2]}


def test_unused_flag_is_absent_from_the_report(tmp_path):
    write_run(tmp_path / "runs", 20, script="iql_opt", freeze_ratio=0.371, record_count=0)
    report.main(report.Args(tmp_path / "runs", tmp_path / "out"))
    assert "| IQL + OPT |" in (tmp_path / "out" / "report.md").read_text("utf-8")
    assert not [path for path in tmp_path.glob("out/**/*.*") if b"0.371" in path.read_bytes()]


def test_generated_data_label_applies_to_every_run_with_its_fingerprint(tmp_path):
    puzzle = {"env": "puzzle-3x3-play-singletask-task1-v0", "data_fingerprint": "same"}
    write_run(tmp_path / "a", 1, 0, dataset="puzzle.npz", origin={"generated": {"seed": 0}}, **puzzle)
    write_run(tmp_path / "b", 2, 1, **puzzle)
    label = "generated data; 1M offline, 300k online (not as in the paper)"
    assert get_cell_scores(tmp_path) == {(label, "puzzle-3x3-play", "IQL + REFIT"): [1, 2]}
    (study,) = read_catalog(tmp_path).find_builtin_study("table1")
    assert study.label == "generated data; budgets ×1 (not as in the paper)"
    assert "The paper's scores are for its own data" in build_study_table(study).caption


def test_duplicate_seed_with_the_most_final_episodes_is_preferred(tmp_path):
    write_run(tmp_path / "a", 1, final_episodes=10)
    write_run(tmp_path / "b", 2, final_episodes=1000)
    write_run(tmp_path / "c", 3, final_episodes=0)
    assert list(get_cell_scores(tmp_path).values()) == [[2]]


def test_runs_without_evaluation_are_finished_and_have_no_score(tmp_path):
    write_arm(tmp_path / "runs" / "a", [1, 2], final_episodes=0)
    write_run(tmp_path / "runs" / "a", 3, 2, final_episodes=0, record_count=-1)
    write_arm(tmp_path / "runs" / "b", [1, 2], final_episodes=0, copy_std=True)
    report.main(report.Args(tmp_path / "runs", tmp_path / "out"))
    text = (tmp_path / "out" / "report.md").read_text("utf-8")
    assert "| IQL + REFIT | 2 of 3 |" in text and "| IQL + REFIT, std copied | 2 |" in text
    assert text.count("has no final score") == 1 and "nan" not in text and "table7-paper" not in text
    assert {path.stem for path in tmp_path.glob("out/*/*.png")} == {"plasticity", "wall-clock"}


def test_a_seed_without_evaluation_is_not_counted_in_its_arms_score(tmp_path):
    write_arm(tmp_path, [20, 40])
    write_run(tmp_path, 0, 2, final_episodes=0)
    line = dict(zip(*build_phase_table(read_catalog(tmp_path).settings[0]).lines))
    assert (line["Final"], line["Seeds"]) == ("30.0 ± 14.1", "2 of 3")


def make_online_run(scores):
    """A finished run with these scores by online step. That of step 0 is the offline phase's last."""
    records = [{"phase": "online" if step else "offline", "step": step, "eval/score": y} for step, y in scores.items()]
    return Run(None, {"offline_steps": 0, "online_steps": max(scores)}, build_metrics_table(records), None)


@given(st.lists(st.integers(-100, 100), min_size=3, max_size=6), st.sets(st.integers(1, 199), max_size=20))
def test_online_mean_is_the_integral_for_any_evaluation_steps(corners, more):
    steps = 100 * np.arange(len(corners))
    evaluated = sorted({*steps.tolist(), *more})
    run = make_online_run(dict(zip(evaluated, np.interp(evaluated, steps, corners))))
    every_step = np.interp(np.arange(steps[-1]) + 0.5, steps, corners)
    assert run.online_mean == pytest.approx(every_step.mean(), abs=1e-9)


def test_online_mean_needs_an_intermediate_evaluation():
    assert math.isnan(make_online_run({0: 10, 300: 50}).online_mean)
    assert make_online_run({0: 10, 100: 50, 400: 50}).online_mean == 45


def test_online_means_are_paired_and_given_in_the_papers_layout(tmp_path):
    for seed, dip in enumerate([4, 8]):
        write_run(tmp_path / "refit", 30, seed)
        directory = write_run(tmp_path / "copy", 30, seed, copy_std=True)
        edit_records(
            directory, lambda records, dip=dip: [*records[:-2], records[-2] | {"eval/score": 20 - dip}, records[-1]]
        )
    tables = {table.suffix: table for table in build_tables(read_catalog(tmp_path).find_builtin_study("table7")[0])}
    assert tables["-online"].lines[1:] == [[CHEETAH, "19.8 ± 0.0 (2)", "16.8 ± 1.4 (2)"]]
    (record,) = tables["-paired"].records
    assert (record["difference"], record["online_difference"], record["online_higher"]) == (0, -3, 0)


@pytest.mark.parametrize(
    ("baseline", "refit", "shown"),
    [
        ([0.031], [0.034], ["0.031", "0.034", "0.0030"]),
        ([48.12], [48.14], ["48.12", "48.14", "0.020"]),
        ([-0.5, -0.502], [7, 9], ["-0.501 ± 0.001", "8.000 ± 1.414", "8.5"]),
        ([0.1 + 0.2], [0.3], ["0.30", "0.30", "0.0"]),
        ([42.04], [47.31], ["42.0", "47.3", "5.3"]),
    ],
)
def test_small_differences_keep_their_digits(tmp_path, baseline, refit, shown):
    write_arm(tmp_path / "a", baseline, refit=False)
    write_arm(tmp_path / "b", refit)
    (comparison,) = read_catalog(tmp_path).settings
    lines = [*build_phase_table(comparison).lines[1:], *build_paired_table(comparison).lines[1:]]
    assert [lines[0][4], lines[1][4], lines[2][3]] == shown


def test_launched_or_requested_study_is_explained_by_its_missing_arms_or_a_budget(tmp_path):
    write_run(tmp_path / "runs" / "a", 1, record_count=0)
    write_run(tmp_path / "runs" / "b", 1, record_count=0, copy_std=True, distill_steps=5000)
    assert "## Incomplete built-in studies" not in make_report(tmp_path)
    write_manifest(tmp_path / "runs", {(CHEETAH, "IQL + REFIT"): "a"}, name="table6", built_in=True)
    assert "table7 has no runs of" in make_report(tmp_path, study=("table7",))
    text = make_report(tmp_path).partition("## Incomplete built-in studies")[2]
    assert text.count("\n- ") == 1
    assert "table6 has no runs of IQL + REFIT, forward KL; IQL + REFIT, reverse KL." in text
    assert explain_missing_arms(read_catalog(tmp_path).entries, "table7") == (
        "table7 has no runs of IQL + REFIT, std copied. Its most complete setting is: the task's own data; budgets ×1. "
        "A run with the flags of IQL + REFIT, std copied has distill = 5k, where budgets ×1 need distill = 100k."
    )


def test_a_built_in_study_that_was_extended_online_is_still_that_study(tmp_path):
    for name, flags in {"a": {}, "b": {"copy_std": True}}.items():
        write_run(tmp_path / name, 1, offline_steps=100_000, distill_steps=10_000, online_steps=90_000, **flags)
    write_run(tmp_path / "unrelated", 1, online_steps=1_000_000)
    (comparison,) = read_catalog(tmp_path).find_builtin_study("table7")
    assert comparison.setting == "the task's own data; budgets ×0.1; online_steps = 90k"
    assert len(comparison.cells) == 2


@pytest.mark.parametrize(
    "flags",
    [{"offline_steps": 600}, {"online_steps": 600}, {"distill_steps": 600}],
    ids=lambda flags: next(iter(flags)),
)
def test_paper_scores_appear_only_at_the_paper_budgets(tmp_path, flags):
    write_arm(tmp_path / "full" / "runs", [1, 2], env="hopper-medium-v2", dataset="random")
    write_arm(tmp_path / "short" / "runs", [1, 2], env="hopper-medium-v2", dataset="random", **flags)
    for name in "full", "short":
        make_report(tmp_path / name)
        (path,) = tmp_path.glob(f"{name}/out/*/scores.tex")
        assert ("79.8" in path.read_text("utf-8")) == (name == "full")


@pytest.mark.parametrize("scale", [1, 0.1])
def test_builtin_study_has_paper_rows_markers_and_captions_only_at_full_scale(tmp_path, scale):
    budgets = {name: round(steps * scale) for name, steps in BUDGETS.items()}
    write_run(tmp_path / "runs", 1, **budgets)
    (comparison,) = read_catalog(tmp_path).find_builtin_study("figure11")
    assert ("46.3" in str(build_study_table(comparison).lines)) == (scale == 1)
    marker_scores = [line.get_ydata()[0] for line in draw_figure(comparison, "bars").axes[0].lines]
    assert marker_scores == ([46.3] if scale == 1 else [])
    with mock.patch.object(figures, "render_figure", return_value=b"image"):
        report.main(report.Args(tmp_path / "runs", tmp_path / "out", ("table1",)))
    assert ("The paper reports" in (tmp_path / "out" / "report.md").read_text("utf-8")) == (scale == 1)


def test_each_column_has_one_precision(tmp_path):
    """Formatted separately, these differences are -0.45, -0.017 and -2.5."""
    for task, difference in {"A-v0": -0.45, "B-v0": -0.017, "C-v0": -2.5}.items():
        write_arm(tmp_path / task / "a", [5, 7], env=task, refit=False)
        write_arm(tmp_path / task / "b", [5 + 0.5 * difference, 7 + 1.5 * difference], env=task)
    (comparison,) = read_catalog(tmp_path).settings
    assert [line[3] for line in build_paired_table(comparison).lines[1:]] == ["-0.450", "-0.017", "-2.500"]
    for table in build_tables(comparison):
        for column in zip(*table.lines[1:]):
            assert len({len(decimals) for decimals in re.findall(r"\.(\d+)", " ".join(column))}) <= 1, column


def test_default_equal_to_a_builtin_arm_value_does_not_rename_the_run(tmp_path):
    """Hopper's default freeze ratio is that of the arm "IQL + REFIT, ρ = 0.1"."""
    config = write_run(tmp_path, 1) / "config.json"
    config.write_text(config.read_text().replace('"freeze_ratio": 0.5', '"freeze_ratio": 0.1'))
    assert get_arm_scores(tmp_path) == {"IQL + REFIT": [1]}
