"""The interquartile mean of an entry's runs, and its interval."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import trim_mean

_RESAMPLES = 2000


def compute_iqm(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the interquartile mean along the last axis, trimming a quarter (rounded down) at each end."""
    return trim_mean(scores, 0.25, axis=-1)


def compute_interval(episodes: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return a 95% bootstrap interval of the IQM, resampling runs and the `episodes` within each run."""
    # NumPy guarantees that RandomState's stream never changes, so the tables depend only on the records.
    rng = np.random.RandomState(0)
    resampled_means = np.array([rng.choice(scores, (_RESAMPLES, len(scores))).mean(1) for scores in episodes])
    shape = (_RESAMPLES, len(episodes))
    runs = rng.randint(len(episodes), size=shape)
    resamples = rng.randint(_RESAMPLES, size=shape)
    low, high = np.quantile(compute_iqm(resampled_means[runs, resamples]), [0.025, 0.975])
    return low, high
