"""The report's statistics. Each is NaN where there are too few runs to compute it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike

SCORE_RESAMPLE_COUNT = 10_000
# For statistics that are computed at every point of a curve, or for every pair of arms. This is rliable's default.
REPEATED_RESAMPLE_COUNT = 2_000
MAX_DECIMALS = 8

Band = Literal["std", "sem", "bootstrap"]
BAND_DESCRIPTIONS: dict[Band, str] = {
    "std": "mean ± standard deviation over seeds",
    "sem": "mean ± standard error over seeds",
    "bootstrap": "mean and 95% bootstrap interval over seeds",
}


class Estimate(NamedTuple):
    """A statistic and its interval. Each field is a float, or an array with one value per point of a curve."""

    value: Any
    low: Any
    high: Any


def compute_mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the sample standard deviation."""
    mean = float(np.mean(values)) if values else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def compute_t_interval(values: Sequence[float]) -> Estimate:
    """Return the mean and Student's 95% interval."""
    mean, std = compute_mean_and_std(values)
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1)) * std / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def bootstrap(samples: Sequence[ArrayLike], statistic: Callable[..., Any], resample_count: int) -> Estimate:
    """Return `statistic(*samples)` and its 95% percentile interval. Each sample is resampled along its last axis.

    SciPy resamples the samples independently, which is the stratified bootstrap if each is one task's seeds.
    """
    arrays = [np.asarray(sample, float) for sample in samples]
    value = statistic(*arrays, axis=-1)
    if min(array.shape[-1] for array in arrays) < 2:
        return Estimate(value, value * math.nan, value * math.nan)
    result = scipy.stats.bootstrap(
        arrays, statistic, n_resamples=resample_count, batch=1_000, vectorized=True, axis=-1, method="percentile", rng=0
    )
    return Estimate(value, *result.confidence_interval)


def compute_band(values: ArrayLike, band: Band) -> Estimate:
    """Return the mean and the band's edges over the last axis of `values`, which indexes seeds."""
    values = np.asarray(values, float)
    seed_count = values.shape[-1]
    if band == "bootstrap" or seed_count < 2:
        return bootstrap([values], np.mean, REPEATED_RESAMPLE_COUNT)
    mean, margin = values.mean(-1), values.std(-1, ddof=1)
    if band == "sem":
        margin /= math.sqrt(seed_count)
    return Estimate(mean, mean - margin, mean + margin)


def compute_iqm(scores_by_task: Sequence[ArrayLike], resample_count: int = SCORE_RESAMPLE_COUNT) -> Estimate:
    """Return the interquartile mean of all tasks' scores (Agarwal et al., 2021, arXiv 2108.13264)."""

    def compute_statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    return bootstrap(scores_by_task, compute_statistic, resample_count)


def compute_improvement_probability(scores: Sequence[ArrayLike], baseline_scores: Sequence[ArrayLike]) -> Estimate:
    """Return the mean over tasks of P(score > baseline score), where a tie counts half (Agarwal et al., 2021).

    Both arguments hold one sequence of seeds' scores per task.
    """
    task_count = len(scores)

    def compute_statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        probabilities = []
        for arm_sample, baseline_sample in zip(samples[:task_count], samples[task_count:], strict=True):
            signs = np.sign(arm_sample[..., :, None] - baseline_sample[..., None, :])  # SciPy always passes axis=-1.
            probabilities.append((signs.mean((-2, -1)) + 1) / 2)
        return np.mean(probabilities, 0)

    return bootstrap([*scores, *baseline_scores], compute_statistic, REPEATED_RESAMPLE_COUNT)


def compute_correlation(x: Sequence[float], y: Sequence[float]) -> float:
    """Return Pearson's r."""
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 2 and np.ptp(x) and np.ptp(y) else math.nan


def choose_decimals(means: Sequence[float], spreads: Sequence[float] = ()) -> int:
    """Return the fewest decimals, at least one, that do not misrepresent the values.

    The largest mean gets two significant digits, distinct means stay distinct, and no spread rounds to zero.
    """
    distinct_means = {round(mean, MAX_DECIMALS) for mean in means if math.isfinite(mean)}
    largest_mean = max(map(abs, distinct_means), default=0)
    # Anything smaller is floating-point error.
    nonzero_spreads = [spread for spread in spreads if math.isfinite(spread) and round(spread, MAX_DECIMALS)]
    for decimals in range(1, MAX_DECIMALS):
        are_distinct = len({round(mean, decimals) for mean in distinct_means}) == len(distinct_means)
        has_two_digits = largest_mean == 0 or round(largest_mean * 10**decimals) >= 10
        if are_distinct and has_two_digits and all(round(spread, decimals) for spread in nonzero_spreads):
            return decimals
    return MAX_DECIMALS
