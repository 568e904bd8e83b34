"""Summary metrics of damaged episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nca_envs.grid import scoring
from nca_envs.morphogenesis.damage import DISCS, FAMILIES

from . import OVERGROWTH_THRESHOLD

HELD_OUT = "held out"

Summary = dict[str, Any]


def summarize_recovery(
    errors: np.ndarray, scores: np.ndarray, hidden: np.ndarray, empty_error: float, steps: Sequence[int] | None = None
) -> Summary:
    """Return the recovery metrics of one damage family.

    Args:
        errors: (episodes, points), at each of `steps`.
        scores: each episode's final score.
        hidden: (episodes, any number of points), the hidden channels' squared distance from an undamaged control, from
            the damage step to the last step.
        empty_error: the error of an empty grid.
        steps: the steps after damage at which `errors` were measured. By default, every step from 0.
    """
    curve_steps = np.arange(errors.shape[1]) if steps is None else np.array(steps)
    hidden_curve = (1 - hidden.sum(0) / hidden[:, 0].sum()).tolist() if hidden[:, 0].any() else None
    recovery = scoring.compute_gain(errors, errors[:, :1])
    summary = {
        "episodes": len(scores),
        "score": float(scores.mean()),
        "recovery": float(recovery[:, -1].mean()),
        "peak_error": float(errors.max(1).mean()),
        "minimum_error": float(errors.min(1).mean()),
        "final_error": float(errors[:, -1].mean()),
        "residual": float(errors[:, -1].mean() / empty_error),
        "hidden_recovery": hidden_curve[-1] if hidden_curve else None,
    }
    recovery_times: Summary = {}
    for level in (50, 90):
        reached = recovery >= level / 100
        first_steps = np.where(reached.any(1), curve_steps[reached.argmax(1)], np.inf)
        median = np.quantile(first_steps, 0.5, method="higher")
        recovery_times[f"steps_to_{level}"] = int(median) if np.isfinite(median) else "never"
        recovery_times[f"share_reaching_{level}"] = float(reached.any(1).mean())
    low, median_curve, high = np.quantile(recovery, [0.1, 0.5, 0.9], axis=0).tolist()
    curves = {"curve": recovery.mean(0).tolist(), "curve_median": median_curve, "curve_low": low, "curve_high": high}
    curves |= {"curve_steps": curve_steps.tolist(), "hidden_curve": hidden_curve or []}
    return summary | recovery_times | curves | {"scores": scores.tolist(), "final_errors": errors[:, -1].tolist()}


def summarize_long_horizon(residuals: np.ndarray, overgrowth: np.ndarray, failed: np.ndarray) -> Summary:
    """Return the long-horizon metrics of one damage family.

    Args:
        residuals: each episode's error divided by an empty grid's.
        overgrowth: each episode's ratio of stray cells to target cells, or NaN if the task has no outline.
        failed: the objective's failure mask.
    """
    has_outline = not np.isnan(overgrowth).any()
    return {
        "failures": float(failed.mean()),
        "late_residual": float(np.median(residuals)),
        "worst_late_residual": float(residuals.max()),
        "overgrown": float((overgrowth > OVERGROWTH_THRESHOLD).mean()) if has_outline else None,
        "late_residuals": residuals.tolist(),
        "overgrowths": overgrowth.tolist() if has_outline else [],
    }


def get_family_role(family: str, trained_on: Sequence[str] | None) -> str:
    """Return how the damage family `family` relates to the training damage types `trained_on`."""
    if trained_on is not None and family in trained_on:
        return "trained"
    if family in DISCS[1:] or (family in DISCS and set(DISCS) & set(trained_on or ())):
        return "a kind of disc"
    # A custom damage function may resemble any family.
    if trained_on is None or not {family, *trained_on} <= set(FAMILIES):
        return "unknown"
    return HELD_OUT
