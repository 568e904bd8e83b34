"""Conversion of errors to scores. Every argument has one entry per grid."""

import numpy as np

from ..interfaces import Float64Array
from ..jit import compiled

# An error of at most this fraction of an empty grid's counts as zero.
NEGLIGIBLE = 0.01


def compute_gain(errors: Float64Array, reference: Float64Array) -> Float64Array:
    """Return 1 − `errors` ÷ `reference`. Where `reference` is 0, return 0 for an error of 0, and otherwise −1."""
    return 1 - np.divide(errors, reference, out=1.0 + (errors > 0), where=reference != 0)


@compiled
def compute_score(
    errors: Float64Array, idle_errors: Float64Array, final_idle_errors: Float64Array, empty_errors: Float64Array
) -> Float64Array:
    """Return scores: 0 for zero actions, 1 for zero error, and at least −1.

    `idle_errors` and `final_idle_errors` are the errors under zero actions, which differ while damage is pending.
    """
    scores = np.empty(len(errors))
    for i in range(len(errors)):
        # Emptying the grid scores at most 0, even if its error is below the idle error.
        baseline = min(idle_errors[i], empty_errors[i])
        improvement = max(baseline - errors[i], 0.0)
        regression = max(errors[i] - idle_errors[i], 0.0)
        scale = min(max(idle_errors[i], final_idle_errors[i]), empty_errors[i])
        scores[i] = max((improvement - regression) / scale, -1.0)
    return scores
