"""The report's figures, on synthetic runs with known results."""

import contextlib
import itertools

import matplotlib
import numpy as np
import pytest
import scipy.stats
import tyro

from experiments import report
from experiments.errors import UsageError
from experiments.reporting import figures, statistics
from experiments.reporting.catalog import read_catalog
from experiments.reporting.panels import SCALE_BREAK_ID
from experiments.reporting.tables import (
    build_iqm_table,
)
from experiments.studies import FOUR_TASKS
from synthetic_runs import (
    BOAT,
    draw_figure,
    edit_records,
    write_arm,
    write_manifest,
    write_records,
    write_run,
)


def test_many_arms_are_paginated(tmp_path):
    for index in range(11):
        write_run(tmp_path / str(index), 1, freeze_ratio=index / 20)
    (comparison,) = read_catalog(tmp_path).settings
    arms = {figure.name: figure.arms for figure in figures.plan_figures(comparison)}
    assert (len(arms["score"]), arms["score"] + arms["score-2"]) == (8, comparison.arms)


def test_curve_joins_the_phases_at_online_step_zero(tmp_path):
    write_arm(tmp_path, [20, 40], offline_steps=100, distill_steps=10, online_steps=30)
    write_run(tmp_path, 1000, 2, offline_steps=100, distill_steps=10, online_steps=30, record_count=-1)
    (comparison,) = read_catalog(tmp_path).settings
    curve, transition_line = draw_figure(comparison, "score").axes[0].lines[:2]
    assert curve.get_xydata().tolist() == [[-50, 10], [0, 10], [0, 9], [15, 20], [30, 30]]
    assert list(transition_line.get_xdata()) == [0, 0]


def test_fau_is_correlated_with_the_online_gain(tmp_path):
    for seed, (fau, offline, gain) in enumerate([(0.1, 50, 1), (0.2, 0, 3), (0.3, 20, 2)]):
        write_run(tmp_path, offline + gain, seed, refit=False, offline_score=offline, fau=fau)
    (comparison,) = read_catalog(tmp_path).settings
    assert "r = 0.50 over 3 runs" in draw_figure(comparison, "fau-gain", ["IQL"]).axes[0].get_title()


def test_drop_is_the_unfrozen_minus_the_frozen_score(tmp_path):
    write_arm(tmp_path / "free", [10, 20], freeze_ratio=0.3)
    write_arm(tmp_path / "kept", [9, 15], freeze_ratio=0.3, keep_frozen=True)
    (comparison,) = read_catalog(tmp_path).find_builtin_study("figure12")
    (bar,) = draw_figure(comparison, "drop").axes[0].patches
    assert (bar.get_center()[0], bar.get_height()) == (1, 3)


@pytest.mark.parametrize(
    ("phases", "points", "axis"),
    [
        (("offline", "online"), [[-50, 100], [0, 200], [0, 200], [15, 30], [30, 60]], "offline (shaded) // online"),
        (("online",), [[15, 30], [30, 60]], "Online steps"),
        (("distill",), [[5, 10], [10, 20]], "Steps of the distill phase"),
    ],
)
def test_a_key_is_plotted_in_whichever_phases_log_it(tmp_path, phases, points, axis):
    directory = write_run(tmp_path, 1, offline_steps=100, distill_steps=10, online_steps=30)
    edit_records(
        directory,
        lambda records: [row | {"my/key": 2 * row["step"]} if row["phase"] in phases else row for row in records],
    )
    (comparison,) = read_catalog(tmp_path).settings
    (axes,) = draw_figure(comparison, "my/key").axes
    assert axes.lines[0].get_xydata().tolist() == points
    assert axis in axes.get_xlabel() and axes.get_ylabel() == "my/key"


def test_each_metric_gets_a_file_and_an_unknown_metric_is_rejected(tmp_path):
    keys = ("critic/q", "critic-q", "../$Q$")
    edit_records(
        write_run(tmp_path / "runs", 1),
        lambda records: [row | dict.fromkeys(keys, 1) | {"note": "x"} for row in records],
    )
    for key, expected_text in ("critic/qq", "can take: .*critic/q,"), ("note", "no run logs a finite number"):
        with pytest.raises(UsageError, match=expected_text):
            report.main(report.Args(tmp_path / "runs", tmp_path / "out", metrics=(key,)))
    assert not (tmp_path / "out").exists()
    report.main(report.Args(tmp_path / "runs", tmp_path / "out", ("table7",), metrics=keys))
    names = {path.name for path in tmp_path.glob("out/table7-paper/*.png")}
    assert len(names) == len(list(tmp_path.rglob("*.png"))) == 3 and "metric-critic-q.png" in names


@pytest.mark.parametrize("captions", [True, False])
def test_no_captions_omits_the_setting_from_figures_and_tables(tmp_path, captions):
    write_run(tmp_path / "runs", 1)
    report.main(report.Args(tmp_path / "runs", tmp_path / "out", ("figure11",), "svg", captions=captions))
    for name in "figure11.svg", "scores.tex", "scores.md":
        text = (tmp_path / "out" / "figure11-paper" / name).read_text("utf-8")
        assert "IQL + REFIT" in text and ("as in the paper" in text) == captions
    assert "as in the paper" in (tmp_path / "out" / "report.md").read_text("utf-8")


@pytest.mark.parametrize("kind", ["score", "plasticity", "bars"])
def test_no_panel_legend_or_caption_overlaps_another_or_leaves_the_figure(tmp_path, kind):
    """The margins are fixed, so this uses wide tick labels and long names."""
    tasks = [*FOUR_TASKS[:1], "a_package.with_a_long_name:AndALongEnvironmentName-v0"]
    for index, task in enumerate(tasks):
        write_arm(tmp_path / f"a{index}", [-250_000, -150_000], env=task, dataset="a_file_with_a_long_name" * 4)
        flags = {"actor_lr": 0.00012, "keep_frozen": True, "critic_layer_norm": True, "updates_per_step": 4}
        write_arm(
            tmp_path / f"b{index}",
            [1, 2],
            env=task,
            dataset="a_file_with_a_long_name" * 4,
            **flags if kind != "bars" else {"copy_std": True},
        )
    (comparison,) = read_catalog(tmp_path).settings
    with matplotlib.rc_context(figures.STYLE):
        figure = draw_figure(comparison, kind)
        boxes = [part.get_tightbbox() for part in (*figure.axes, *figure.legends, *figure.texts)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


STEPS = {"offline": [50, 100], "distill": [10], "online": [10, 20, 30]}
# Each plotted x, with the phase and step that it shows. The last one is evaluated with more episodes.
CURVE_POSITIONS = [(-50, "offline", 50), (0, "offline", 100), (0, "distill", 10)]
CURVE_POSITIONS += [(step, "online", step) for step in STEPS["online"]]
METRICS = ("eval/score", "actor/fau", "actor/srank", "actor/weight_norm")


@pytest.fixture(scope="module")
def noisy_study(tmp_path_factory):
    """Return a study of 2 tasks, 2 arms and 4 seeds, and its logged values by task, arm, metric, phase and step."""
    root, generator = tmp_path_factory.mktemp("noisy"), np.random.default_rng(0)
    cells = {(task, arm): f"{task}-{arm}" for task in ("Boat", "Raft") for arm in ("Plain", "Mine")}
    write_manifest(root, {cell: {"folder": name, "reference_returns": [-10, 40]} for cell, name in cells.items()})
    logged = {}
    for (task, arm), name in cells.items():
        for directory in write_arm(root / name, [0] * 4, distill_steps=10, **BOAT | {"env": task}):
            records = []
            for phase, step in ((phase, step) for phase, steps in STEPS.items() for step in steps):
                is_final = step == STEPS[phase][-1]
                values = dict(zip(METRICS, generator.normal(5, 1 if is_final else 8, len(METRICS))))
                records.append({"phase": phase, "step": step, "eval/episodes": 100 if is_final else 10} | values)
                for metric, value in values.items():
                    logged.setdefault((task, arm, metric, phase, step), []).append(value)
            write_records(directory, records)
    return read_catalog(root).custom_studies[0], logged


def get_band_edges(collection, point_count):
    """Return the x, lower edge and upper edge of a band. Its polygon goes along the lower edge, and back."""
    vertices = collection.get_paths()[0].vertices
    lower, upper = vertices[1 : point_count + 1], vertices[point_count + 2 : -1][::-1]
    assert lower[:, 0].tolist() == upper[:, 0].tolist()
    return lower[:, 0], lower[:, 1], upper[:, 1]


def assert_band_matches(values, band, mean, low, high):
    assert mean == pytest.approx(np.mean(values))
    if band == "bootstrap":
        means = [np.mean(resample) for resample in itertools.product(values, repeat=len(values))]
        assert np.percentile(means, 1) - 1e-9 <= low <= np.percentile(means, 4) + 1e-9
        assert np.percentile(means, 96) - 1e-9 <= high <= np.percentile(means, 99) + 1e-9
    else:
        margin = scipy.stats.tstd(values) if band == "std" else scipy.stats.sem(values)
        assert (low, high) == pytest.approx((mean - margin, mean + margin))


@pytest.mark.parametrize("band", ["std", "sem", "bootstrap"])
@pytest.mark.parametrize(("kind", "online_only"), [("score", False), ("score", True), ("plasticity", False)])
def test_every_band_matches_the_logged_metrics(noisy_study, kind, online_only, band):
    comparison, logged = noisy_study
    figure = draw_figure(comparison, kind, band=band, online_only=online_only)
    positions = CURVE_POSITIONS[2:] if online_only else CURVE_POSITIONS
    panels = itertools.product(comparison.tasks, METRICS[:1] if kind == "score" else METRICS[1:])
    for axes, (task, metric) in zip(figure.axes, panels, strict=True):
        for arm, collection, line in zip(comparison.arms, axes.collections, axes.lines[:2], strict=True):
            x, lows, highs = get_band_edges(collection, len(positions))
            assert x.tolist() == line.get_xdata().tolist() == [position[0] for position in positions]
            for (_, phase, step), mean, low, high in zip(positions, line.get_ydata(), lows, highs, strict=True):
                assert_band_matches(logged[task, arm, metric, phase, step], band, mean, low, high)
    assert statistics.BAND_DESCRIPTIONS[band] in figure.get_suptitle().replace("\n", " ")


@pytest.mark.parametrize("band", ["std", "sem", "bootstrap"])
def test_every_error_bar_matches_the_final_scores(noisy_study, band):
    comparison, logged = noisy_study
    for task, axes in zip(comparison.tasks, draw_figure(comparison, "bars", band=band).axes, strict=True):
        for arm, bar, error_bar in zip(comparison.arms, axes.patches, axes.collections, strict=True):
            ((_, low), (_, high)) = error_bar.get_segments()[0]
            assert_band_matches(logged[task, arm, "eval/score", "online", 30], band, bar.get_height(), low, high)


def test_aggregate_curve_is_the_iqm_of_normalized_scores_with_a_stratified_interval(noisy_study):
    comparison, logged = noisy_study
    assert "aggregate" in [spec.name for spec in figures.plan_figures(comparison)]
    (axes,) = draw_figure(comparison, "aggregate").axes
    table_rows = build_iqm_table(comparison).records
    for arm, collection, line, row in zip(comparison.arms, axes.collections, axes.lines[:2], table_rows, strict=True):
        _, lows, highs = get_band_edges(collection, len(CURVE_POSITIONS))
        for (_, phase, step), iqm, low, high in zip(CURVE_POSITIONS, line.get_ydata(), lows, highs, strict=True):
            scores = [2 * np.array(logged[task, arm, "eval/score", phase, step]) + 20 for task in comparison.tasks]
            assert iqm == pytest.approx(np.sort(np.concatenate(scores))[2:6].mean())
            first, second = (np.array(list(itertools.product(task_scores, repeat=4))) for task_scores in scores)
            resamples = np.hstack([np.repeat(first, len(second), 0), np.tile(second, (len(first), 1))])
            bounds = np.percentile(np.sort(resamples)[:, 2:6].mean(1), [1.5, 3.5, 96.5, 98.5])
            assert bounds[0] - 1e-9 <= low <= bounds[1] + 1e-9 and bounds[2] - 1e-9 <= high <= bounds[3] + 1e-9
        assert row["iqm"] == pytest.approx(line.get_ydata()[-1])


def test_aggregate_curve_aligns_different_budgets_by_percent(tmp_path):
    write_manifest(tmp_path, {("A", "Mine"): "a", ("B", "Mine"): {"folder": "b", "online_steps": 90}})
    write_arm(tmp_path / "a", [20, 20], refit=False, offline_steps=100, online_steps=30)
    write_arm(tmp_path / "b", [40, 40], refit=False, offline_steps=8, online_steps=90, env="hopper-medium-v2")
    (comparison,) = read_catalog(tmp_path).custom_studies
    (axes,) = draw_figure(comparison, "aggregate").axes
    assert axes.lines[0].get_xydata().tolist() == [[-50, 10], [0, 10], [0, 10], [50, 20], [100, 30]]
    (axes,) = draw_figure(comparison, "aggregate", online_only=True).axes
    assert axes.lines[0].get_xdata().tolist() == [0, 50, 100] and "Percent" in axes.get_xlabel()


def test_single_seed_has_no_band(tmp_path):
    write_run(tmp_path, 20)
    for band in statistics.BAND_DESCRIPTIONS:
        assert not draw_figure(read_catalog(tmp_path).settings[0], "score", band=band).axes[0].collections


@pytest.mark.parametrize(("online_steps", "online_only"), [(30, False), (100, False), (30, True)])
def test_axis_has_a_break_marker_exactly_where_its_scale_changes(tmp_path, online_steps, online_only):
    write_run(tmp_path, 20, offline_steps=100, online_steps=online_steps)
    (axes,) = draw_figure(read_catalog(tmp_path).settings[0], "score", online_only=online_only).axes
    left, centre, right = axes.transData.transform([(-1, 0), (0, 0), (1, 0)])[:, 0]
    scale_changes = centre - left != pytest.approx(right - centre)
    assert scale_changes == (online_steps == 30 and not online_only)
    markers = [line.get_window_extent() for line in axes.lines if line.get_gid() == SCALE_BREAK_ID]
    assert bool(markers) == ("rescaled" in axes.get_xlabel()) == scale_changes
    assert not markers or markers[0].x0 < centre < markers[1].x1


def test_command_line_options_reach_the_figures(tmp_path):
    write_arm(tmp_path / "runs", [20, 30], refit=False)
    arguments = [
        "runs",
        "--out",
        "out",
        "--study",
        "table2",
        "--figure-format",
        "svg",
        "--band",
        "sem",
        "--online-only",
    ]
    with contextlib.chdir(tmp_path):
        report.main(tyro.cli(report.Args, args=arguments))
    image = (tmp_path / "out" / "table2-paper" / "figure10.svg").read_text("utf-8")
    assert "standard error" in image and "Online steps" in image and "shaded" not in image
