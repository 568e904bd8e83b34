"""The agents of an entry: their recorded metadata, and the checks that they form a valid entry."""

import hashlib
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nca_envs.interfaces import Agent
from nca_policies.record import Record
from nca_policies.training_metadata import TrainingMetadata

from ..evaluation.agents import BASELINES, ResolvedAgent, resolve_agent
from ..recipes import RECIPES
from ..runs.cost import COST_KEYS, Parent, get_min_cost, get_parents, get_total_cost
from ..runs.hashing import hash_weights
from . import env_differences
from .entries import Entry, ScoredRun
from .weights import hash_agent_weights

# Runs of one method may differ in these settings. Targets are compared by pixels, not by file name.
_PER_RUN_SETTINGS = {"seed", "target"}
# A single training command that names no external code, and so cannot load trained weights.
_FROM_SCRATCH_COMMAND = re.compile(r"nca train (?!.*(?<![\w.])(?!nca_)[\w.]+:\w)[^&;|\n]*")


@dataclass(frozen=True)
class Submission:
    """One run of an entry.

    Attributes:
        name: its name in messages.
        source: the argument for `resolve_agent`: a resolved agent, or the name of a baseline, which is
            constructed from the board's env.
        weights_sha256: the hash of its weights, if it has any.
    """

    name: str
    source: ResolvedAgent | str
    weights_sha256: str | None

    @classmethod
    def load(cls, name: str, source: str, rule: str | None) -> "Submission":
        """Load `source`, which is any name or path that `evaluate` accepts."""
        if source in BASELINES:
            return cls(name, source, None)
        resolved = resolve_agent(source, rule=rule)
        return cls(name, resolved, hash_agent_weights(source, resolved.policy))

    @property
    def agent(self) -> Agent | None:
        """The policy, or None for a baseline."""
        return None if isinstance(self.source, str) else self.source.policy

    @property
    def metadata(self) -> TrainingMetadata:
        """The training env and method."""
        return TrainingMetadata(damage_types=()) if isinstance(self.source, str) else self.source.metadata

    @property
    def training(self) -> dict[str, Any]:
        """The agent's `record.training`, which also has the parents, the thread count and the versions."""
        record = getattr(self.agent, "record", None)
        # The rule inside an SB3 model keeps the record that it had before that model trained it.
        is_current = isinstance(record, Record) and record.metadata.recipe == self.metadata.recipe
        return record.training if record and is_current else {}

    @property
    def recipe(self) -> dict[str, Any]:
        """The name and settings of the recipe that trained it, if one did."""
        return dict(self.metadata.recipe)

    @property
    def parents(self) -> list[Parent]:
        """The trained networks that its run started from."""
        return get_parents(self.training)

    @property
    def method(self) -> str:
        """The training method, or "" if it is not recorded."""
        recipe = RECIPES.get(self.recipe.get("name", ""))
        return "baseline" if self.agent is None else recipe.settings.method if recipe else ""

    @property
    def learned_from(self) -> Any:
        """One of `LearnedFrom`, or None if it is not recorded."""
        recipe = RECIPES.get(self.recipe.get("name", ""))
        return "nothing" if self.agent is None else recipe.settings.learned_from if recipe else None

    def get_method_properties(self) -> dict[str, Any]:
        """Return the properties that all seeds of one method have in common."""
        properties: dict[str, Any] = {"recipe": self.recipe.get("name")}
        properties["class"] = self.name if self.agent is None else type(self.agent).__name__
        if isinstance(self.agent, torch.nn.Module):
            properties["number of weights"] = sum(weights.numel() for weights in self.agent.parameters())
        if self.metadata.damage_types is not None:
            properties["trained_on"] = sorted(self.metadata.damage_types)
        if self.recipe:
            properties["parents"] = [parent["recipe"] for parent in self.parents]
        return properties | {name: value for name, value in self.recipe.items() if name not in _PER_RUN_SETTINGS}

    def compute_fingerprint(self) -> object:
        """Return a value that is equal for two copies of one run, regardless of their metadata."""
        if self.agent is None:
            return self.name
        if isinstance(self.agent, torch.nn.Module) and (weights := self.agent.state_dict()):
            return hash_weights(weights)
        try:
            return hashlib.sha256(pickle.dumps(self.agent)).digest()  # It is only hashed, and never loaded.
        except (pickle.PicklingError, TypeError, AttributeError):
            return id(self.agent)


def find_problems(submissions: Sequence[Submission], env_id: str, claims: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield each reason why `submissions` cannot form an entry on `env_id`. `claims[i]` is about `submissions[i]`."""
    yield from _find_env_mismatches(submissions, env_id)
    yield from _find_method_mismatches(submissions)
    yield from _find_duplicate_runs(submissions)
    for submission, run_claims in zip(submissions, claims, strict=True):
        yield from _find_contradictions(submission, run_claims)


def _find_duplicate_runs(submissions: Sequence[Submission]) -> Iterator[str]:
    """Yield a problem for each submission that duplicates an earlier training run."""
    first_by_key: dict[object, Submission] = {}
    for submission in submissions:
        keys = [submission.compute_fingerprint()]
        if submission.recipe.get("seed") is not None:
            # The same seed, with the same settings and the same initial weights.
            keys.append(json.dumps([submission.recipe, submission.parents], sort_keys=True))
        if earlier := [first_by_key[key].name for key in keys if key in first_by_key]:
            yield f"runs must be distinct, but one is given twice, as {earlier[0]} and {submission.name}"
        first_by_key = dict.fromkeys(keys, submission) | first_by_key


def _find_method_mismatches(submissions: Sequence[Submission]) -> Iterator[str]:
    """Yield a problem for each submission whose training method differs from the first's."""
    first = submissions[0]
    expected = first.get_method_properties()
    for submission in submissions[1:]:
        # A file from an earlier release lacks the later settings.
        actual = submission.get_method_properties()
        if name := next((name for name, value in actual.items() if expected.get(name, value) != value), None):
            yield (
                f"runs must have one method, but the {name} of {first.name} is {expected[name]!r} "
                f"and that of {submission.name} is {actual[name]!r}: add them as different entries"
            )


def _find_env_mismatches(submissions: Sequence[Submission], env_id: str) -> Iterator[str]:
    """Yield a problem for each submission that was not trained on `env_id` as registered."""
    for submission in submissions:
        if differences := env_differences.find_differences(submission.metadata.env_config, env_id):
            yield (
                f"{submission.name} was trained on another env than the {env_id} board's: {'; '.join(differences)}. "
                "A board ranks only the id as registered; `evaluate` scores an agent on its own env"
            )


def _find_contradictions(submission: Submission, claims: dict[str, Any]) -> Iterator[str]:
    """Yield a problem for each of `claims` that the file of `submission` contradicts."""
    trained_on = submission.metadata.damage_types
    training = submission.training
    recorded = {
        "learned_from": submission.learned_from,
        "trained_on": None if trained_on is None else sorted(set(trained_on)),
        "seed": submission.recipe.get("seed"),
        **{key: get_total_cost(training, key) for key in COST_KEYS},
    }
    for name, value in claims.items():
        claim: Any = sorted(set(value)) if isinstance(value, list) else value
        if recorded.get(name) is not None and recorded[name] != claim:
            yield f"the {name} of {submission.name} is {recorded[name]!r} according to its file, not {claim!r}"
        elif name in COST_KEYS and claim is not None and claim < (min_cost := get_min_cost(training, name)):
            yield f"the {name} of {submission.name} is at least {min_cost!r} according to its file, not {claim!r}"
    # Only a recorded parent counts. One that is inferred from an earlier release's file may not exist.
    if training.get("parents") and _FROM_SCRATCH_COMMAND.fullmatch(claims.get("command") or ""):
        yield (
            f"the command {claims['command']!r} trains from random weights, but {submission.name} is a warm start: "
            "pass a `command` that also trains or loads its parent"
        )


def get_claims(entry: Entry, run: ScoredRun) -> dict[str, Any]:
    """Return what `entry` claims about the training of `run`, for `find_problems`."""
    values: dict[str, Any] = {**run, "learned_from": entry["learned_from"], "trained_on": entry["trained_on"]}
    return {key: values[key] for key in ("learned_from", "trained_on", "seed", "env_steps", "seconds", "command")}
