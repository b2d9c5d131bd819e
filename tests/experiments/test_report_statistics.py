"""The report's statistics, against enumeration and SciPy's independent implementations."""

import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.reporting import statistics
from experiments.reporting.catalog import read_catalog
from experiments.reporting.tables import build_improvement_table
from synthetic_runs import write_arm

SCORES = st.lists(st.integers(-3, 3), min_size=1, max_size=5)


def test_iqm_ignores_the_outer_quartiles():
    assert statistics.compute_iqm([[-100, 2, 3, 4], [5, 6, 7, 1000]])[0] == 4.5


def test_bootstrap_resamples_within_tasks():
    assert statistics.compute_iqm([[0] * 4, [100] * 4]) == (50, 50, 50)


def test_bootstrap_interval_matches_the_enumerated_one():
    tasks = [[1, 2, 7], [3, 5, 11]]
    draws = itertools.product(*(itertools.product(scores, repeat=3) for scores in tasks))
    means = [np.mean(sorted(first + second)[1:-1]) for first, second in draws]
    _, low, high = statistics.compute_iqm(tasks)
    assert np.percentile(means, 2) <= low <= np.percentile(means, 3)
    assert np.percentile(means, 97) <= high <= np.percentile(means, 98)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-100, 100), min_size=2, max_size=4), min_size=1, max_size=3))
def test_iqm_and_its_interval_are_equivariant_under_affine_maps(tasks):
    changed = statistics.compute_iqm([[3 * score + 7 for score in scores] for scores in tasks])
    assert changed == pytest.approx([3 * value + 7 for value in statistics.compute_iqm(tasks)])


@given(st.lists(st.integers(-(10**6), 10**6), unique=True, max_size=6), st.integers(0, 7))
def test_distinct_means_are_formatted_distinctly(integers, shift):
    means = [integer / 10**shift for integer in integers]
    assert len({f"{mean:z.{statistics.choose_decimals(means)}f}" for mean in means}) == len(means)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=3))
def test_improvement_probability_is_the_mean_normalized_mann_whitney_statistic(pairs):
    expected = np.mean([scipy.stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in pairs])
    scores, baselines = zip(*pairs)
    assert statistics.compute_improvement_probability(scores, baselines).value == pytest.approx(expected)
    assert statistics.compute_improvement_probability(baselines, scores).value == pytest.approx(1 - expected)


def test_improvement_interval_matches_the_enumerated_one():
    pairs = [([1, 4, 6], [2, 4, 5]), ([10, 30, 50], [0, 20, 25])]
    distributions = []
    for x, y in pairs:
        resamples = itertools.product(itertools.product(x, repeat=3), itertools.product(y, repeat=3))
        distributions.append([np.mean([(a > b) + (a == b) / 2 for a in xs for b in ys]) for xs, ys in resamples])
    probabilities = np.add.outer(*distributions) / 2
    _, low, high = statistics.compute_improvement_probability(*zip(*pairs))
    assert np.percentile(probabilities, 1.5) - 1e-9 <= low <= np.percentile(probabilities, 3.5) + 1e-9
    assert np.percentile(probabilities, 96.5) - 1e-9 <= high <= np.percentile(probabilities, 98.5) + 1e-9


def test_improvement_table_averages_over_the_tasks_that_both_arms_have(tmp_path):
    write_arm(tmp_path / "a", [1, 3], env="A-v0", refit=False)
    write_arm(tmp_path / "b", [2, 3, 4], env="A-v0")  # 4 wins and a tie in 6 pairs.
    write_arm(tmp_path / "c", [1000, 2000], env="B-v0", refit=False)
    write_arm(tmp_path / "d", [0, 1500], env="B-v0")  # 1 win in 4 pairs.
    write_arm(tmp_path / "e", [9, 9], env="C-v0")
    table = build_improvement_table(read_catalog(tmp_path).settings[0])
    (row,) = table.records
    assert (row["arm"], row["baseline"], row["tasks"]) == ("IQL + REFIT", "IQL", 2)
    assert row["probability"] == pytest.approx((4.5 / 6 + 1 / 4) / 2)
    assert table.lines[1][:3] == ["IQL + REFIT", "IQL", "0.50"] and row["low"] < 0.5 < row["high"]
