"""Scoring of one run of an entry, for both `add` and `verify`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..evaluation import EVALUATION_SEED
from ..evaluation.agents import resolve_agent
from . import protocol
from .entries import Entry
from .locality import LocalityChecker
from .submissions import Submission


def score_run(
    submission: Submission, entry: Entry, pairs: Sequence[Sequence[int]], **options: bool
) -> tuple[dict[str, Any], str | None]:
    """Return the metrics of `submission` on the board of `entry`, and its locality violation or None.

    `options` are the keyword arguments of `protocol.measure`.
    """
    env_config = protocol.make_env_config(entry["env"], morphogen=entry["morphogen"])
    resolved = resolve_agent(submission.source, env=env_config, seed=EVALUATION_SEED)
    # The entry may declare the damage types of an agent whose file does not state them.
    damage_types = None if entry["trained_on"] is None else tuple(entry["trained_on"])
    resolved = replace(resolved, metadata=replace(resolved.metadata, damage_types=damage_types))
    if env_config.task is None or submission.agent is None:
        return protocol.measure(resolved, **options), None
    if entry["locality"] is None:
        raise ValueError("the record's `locality` must have a radius for an agent on a grid env, got null")
    checker = LocalityChecker(resolved.policy, env_config.task, entry["locality"]["radius"], pairs)
    metrics = protocol.measure(replace(resolved, policy=checker), **options)
    return metrics, checker.find_fault()
