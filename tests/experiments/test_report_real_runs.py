"""The report on what the launcher plans and the scripts write."""

import shutil
from fractions import Fraction

import pytest

from experiments import report, scripts
from experiments.launcher.cells import Options
from experiments.launcher.planning import plan_studies
from experiments.reporting import figures
from experiments.reporting.catalog import read_catalog
from experiments.runs import read_run
from experiments.studies import RLPD_FLAGS, STUDIES
from synthetic_runs import (
    CHEETAH,
    draw_figure,
    get_arm_scores,
    get_cell_scores,
    make_records,
    read_csv,
    write_directory,
)
from tiny_runs import build_flags, run_script


@pytest.mark.parametrize("name", STUDIES)
def test_report_finds_each_arm_that_the_launcher_plans(tmp_path, name):
    """In format 1, so that the scripts' own defaults determine the changed flags."""
    study = STUDIES[name]
    jobs = plan_studies([study], Options(tmp_path, tasks=(CHEETAH,), seeds=(0,), scale=Fraction(1237, 100_000)))
    for score, job in enumerate(job for job in jobs if job.is_arm):
        config = job.script.get_defaults(job.flags) | job.flags | {"format": 1, "script": job.script.name, "seed": 0}
        write_directory(job.directory / "seed-0", config, make_records(config, score))
    (comparison,) = read_catalog(tmp_path).find_builtin_study(name)
    scores = [comparison.get_scores(CHEETAH, arm.name) for arm in study.arms]
    assert scores == [[score] for score in range(len(study.arms))]
    assert comparison.label == "the task's own data; budgets ×0.01237 (not as in the paper)"
    for spec in figures.plan_figures(comparison):
        assert figures.draw_figure(spec)


@pytest.mark.parametrize(("script", "name"), [("iql_refit", "IQL + REFIT"), ("iql_opt", "IQL + OPT")])
def test_a_run_is_named_by_the_flags_that_were_given(reference_run, script, name):
    directory = reference_run(script)
    assert get_arm_scores(directory) == {name: [read_run(directory / "seed-0").score]}


def test_separately_trained_seeds_are_pooled(reference_run, tmp_path):
    """Fails if config.json gains an entry that differs by seed and is treated as a flag."""
    shutil.copytree(reference_run("iql_refit"), tmp_path / "first")
    run_script("iql_refit", tmp_path / "second", seed=(1,))
    assert {arm: len(scores) for arm, scores in get_arm_scores(tmp_path).items()} == {"IQL + REFIT": 2}


def test_an_extended_run_is_reported_at_both_budgets(reference_run, tmp_path):
    directory = shutil.copytree(reference_run("iql_refit", online_steps=20), tmp_path / "run")
    before = get_cell_scores(directory)
    run_script("iql_refit", directory)
    after = get_cell_scores(directory)
    assert before.items() < after.items()
    ((label, _, _),) = after.keys() - before.keys()
    assert "13 offline, 23 online" in label


@pytest.fixture(scope="module")
def edited_script_run(tmp_path_factory):
    """A user's copy with a new metric, run with no evaluation and a flag that has no effect, and its report."""
    root = tmp_path_factory.mktemp("edited_script_run")
    source = scripts.resolve_path("iql_refit").read_text("utf-8")
    assert source.count('"critic/q":') == 1
    (root / "mine.py").write_text(source.replace('"critic/q":', '"mine/answer": 42.0, "critic/q":'), "utf-8")
    mine = scripts.load_script(root / "mine.py").module
    flags = build_flags("iql_refit", refit=False, freeze_ratio=0.371, final_episodes=0, run_dir=str(root / "runs"))
    mine.main(mine.Args(**flags))
    report.main(report.Args(root / "runs", root / "out", metrics=("mine/answer", "critic/dormant")))
    return root


def test_run_without_evaluation_is_finished_and_its_unused_flag_is_hidden(edited_script_run):
    text = (edited_script_run / "out" / "report.md").read_text("utf-8")
    assert "| mine, refit = False | 1 |" in text and "Excluded from" not in text and "0.371" not in text
    assert "freeze_ratio" not in read_csv(edited_script_run / "out" / "runs.csv")[0]


def test_a_metric_that_a_user_adds_to_a_script_is_plotted(edited_script_run):
    assert {path.stem for path in edited_script_run.glob("out/*/metric-*")} == {
        "metric-mine-answer",
        "metric-critic-dormant",
    }
    (comparison,) = read_catalog(edited_script_run / "runs").settings
    curve = draw_figure(comparison, "mine/answer").axes[0].lines[0]
    assert set(curve.get_ydata()) == {42} and len(curve.get_ydata()) > 5


def test_wsrl_and_rlpd_runs_are_named_by_their_flags(tmp_path):
    script = scripts.load_script("calql_wsrl")
    for score, arm_flags in enumerate([{}, {"refit": True}, RLPD_FLAGS]):
        flags = {"env": CHEETAH} | arm_flags
        config = script.get_defaults(flags) | flags | {"format": 1, "script": script.name, "seed": 0}
        write_directory(tmp_path / str(score) / "seed-0", config, make_records(config, score))
    assert get_arm_scores(tmp_path) == {"WSRL": [0], "WSRL + REFIT": [1], "RLPD": [2]}
