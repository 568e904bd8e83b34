"""What the entries of earlier releases need in order to open and to be replayed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nca_policies.serialization.agent_file import list_pretrained

from .choices import LearnedFrom

# The recipes of the release that wrote version 1. This table never follows the code.
_VERSION_1_RECIPES: dict[LearnedFrom, str] = {
    "gradients": "regenerate regrow grow persist pattern",
    "shaped-reward": "regenerate-ppo regrow-ppo grow-ppo grow-morphogen-ppo persist-ppo pattern-ppo",
    "env-reward": "lander lander-long-range lander-t lander-t-long-range lander-recurrent lander-mlp steward-ppo "
    "attack-ppo cartpole-hidden",
}
_VERSION_1_BASELINES = {"do-nothing", "random"}


def upgrade_entry(document: dict[str, Any]) -> dict[str, Any]:
    """Return a record of any version with the keys of the current one. Its `version` is unchanged."""
    if document["version"] > 1:
        return document
    try:
        learned_from = _infer_learned_from(document["runs"])
    except (KeyError, TypeError):
        learned_from = None  # The record is malformed, which validation reports.
    return document | {"learned_from": learned_from}


def select_recorded_claims(entry: Mapping[str, Any], claims: dict[str, Any]) -> dict[str, Any]:
    """Return the `claims` that the entry's file makes. In version 1, `learned_from` is only inferred."""
    return {name: claim for name, claim in claims.items() if name != "learned_from" or entry.get("version") != 1}


def locate_shipped_weights(entry: Mapping[str, Any], run: Mapping[str, Any]) -> Path:
    """Return the file of the shipped agent that `run` names, with the weights of the release that wrote `entry`.

    The directory of a release has the agents that the next release retrained. Only runs since 0.3 have a hash.
    """
    path = list_pretrained()[run["agent"]]
    if "weights_sha256" in run:
        return path
    releases = ("0.1", "0.2") if entry.get("version") == 1 else ("0.2",)
    return next(filter(Path.exists, (path.parent / release / path.name for release in releases)), path)


def _infer_learned_from(runs: list[dict[str, Any]]) -> LearnedFrom | None:
    """Version 1 has no `learned_from`, but each run's command names its recipe."""
    if all(run["agent"] in _VERSION_1_BASELINES for run in runs):
        return "nothing"
    matches = [re.match(r"nca train (\S+)", run["command"] or "") for run in runs]
    recipes = {match[1] if match else None for match in matches}
    for learned_from, names in _VERSION_1_RECIPES.items():
        if recipes <= set(names.split()):
            return learned_from
    return None
