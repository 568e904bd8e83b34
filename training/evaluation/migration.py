"""Migration of stored evaluation results to the current version of `nca-evaluation`."""

from typing import Any

import numpy as np


def migrate_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 result as version 2, and any other result unchanged."""
    if result.get("version") != 1:
        return result
    migrated: dict[str, Any] = result | {"version": 2, "env_kwargs": {}, "training_differences": None}
    if "mean_score" in result:
        migrated["score"] = result["mean_score"]
    if "families" in result:
        # In version 1, `score` and `scores` were those of the env's own episodes.
        scores = [summary["scores"] for summary in result["families"].values()]
        migrated |= {"env_score": result["score"], "env_scores": result["scores"]}
        migrated["scores"] = np.mean(scores, 0).tolist() if scores else []
    return migrated
