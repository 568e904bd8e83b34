"""95% Student's t confidence intervals of a mean, and of a difference between means."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_UPPER_QUANTILE = 0.975


class Estimate(NamedTuple):
    """A mean over runs, and the bounds of its 95% confidence interval, which are NaN for a single run."""

    mean: float
    low: float
    high: float


def estimate_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the mean of `values` with its interval."""
    if len(values) < 2:
        return Estimate(float(np.mean(values)) if len(values) else math.nan, math.nan, math.nan)
    return _make_estimate(float(np.mean(values)), _compute_variance_of_mean(values), len(values) - 1)


def estimate_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the mean of `first` minus that of `second`, with Welch's interval. Each needs at least two values."""
    difference = float(np.mean(first) - np.mean(second))
    first_variance, second_variance = map(_compute_variance_of_mean, (first, second))
    variance = first_variance + second_variance
    if variance == 0:
        return Estimate(difference, difference, difference)
    first_fraction = first_variance / variance
    degrees_of_freedom = 1 / (first_fraction**2 / (len(first) - 1) + (1 - first_fraction) ** 2 / (len(second) - 1))
    return _make_estimate(difference, variance, degrees_of_freedom)


def _compute_variance_of_mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.var(values, ddof=1)) / len(values)


def _make_estimate(mean: float, variance: float, degrees_of_freedom: float) -> Estimate:
    margin = float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE)) * math.sqrt(variance)
    return Estimate(mean, mean - margin, mean + margin)
