"""Summaries of a few seeds, after Agarwal et al. 2021, https://arxiv.org/abs/2108.13264."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

RESAMPLES, BAND_RESAMPLES = 10_000, 2_000
PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """A statistic and its 95% interval. One run has no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def mean(values: Array) -> Array:
    return np.asarray(values.mean(axis=-1))


def interquartile_mean(values: Array) -> Array:
    """The mean without the lowest and the highest quarter, each rounded down."""
    count = values.shape[-1]
    return mean(np.sort(values)[..., count // 4 : count - count // 4])


def compute_estimate(scores: ArrayLike, statistic: Callable[[Array], Array]) -> Estimate:
    """The percentile bootstrap. Sorting first makes it independent of the order of the runs."""
    values = np.sort(np.asarray(scores, np.float64))
    if len(values) < 2:
        return Estimate(float(statistic(values)))
    resamples = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    low, high = np.percentile(statistic(resamples), PERCENTILES)
    return Estimate(float(statistic(values)), float(low), float(high))


def compute_mean_band(curves: Array) -> tuple[Array, Array, Array]:
    """The mean of the rows, with its interval. A column counts only the rows that are not NaN in it."""
    means, low, high = np.full((3, curves.shape[1]), np.nan)
    patterns, pattern_of_column = np.unique(~np.isnan(curves), axis=1, return_inverse=True)
    for index, rows in enumerate(patterns.T):
        columns, count = pattern_of_column == index, int(rows.sum())
        values = curves[np.ix_(rows, columns)]
        if count:
            means[columns] = values.mean(axis=0)
        if count > 1:
            weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), BAND_RESAMPLES) / count
            low[columns], high[columns] = np.percentile(weights @ values, PERCENTILES, axis=0)
    return means, low, high
