"""`add`, which scores agents and writes their entry to a board."""

import os
import shutil
import tempfile
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nca_envs.checks import check_choice, check_float, check_int
from nca_policies.env_config import EnvConfig
from nca_policies.record import strip_directories
from nca_policies.serialization.agent_file import find_agent_file, is_archive, list_pretrained, load, read_record, save

from .. import user_code
from ..evaluation.agents import BASELINES, AgentSource, get_agent_name, is_code, resolve_agent
from ..recipes import format_command_line
from ..runs import provenance
from ..runs.cost import COST_KEYS, get_total_cost
from ..runs.run_directory import PathLike
from . import building, locality, paths, protocol
from .choices import DEFAULT_DIRECTORY, LearnedFrom
from .entries import Entry, Locality, ScoredRun, encode_entry, get_fault, read_entry
from .scoring import score_run
from .submissions import Submission, find_problems, get_claims

_MAX_RADIUS = 1024
_MAX_COST = 10**18


@dataclass(frozen=True)
class Added:
    """The result of `add`.

    Attributes:
        path: the path of the JSON record.
        entry: the content of the record.
    """

    path: Path
    entry: Entry

    @property
    def fault(self) -> str | None:
        """The locality violation for which the entry is not ranked, or None if it is ranked."""
        return get_fault(self.entry)


def add(
    agents: AgentSource | Sequence[AgentSource],
    *,
    name: str | None = None,
    env: str | None = None,
    method: str | None = None,
    learned_from: LearnedFrom | None = None,
    notes: str = "",
    morphogen: bool = False,
    radius: int | None = None,
    rule: str | None = None,
    trained_on: Sequence[str] | None = None,
    command: str | None = None,
    env_steps: int | None = None,
    seconds: float | None = None,
    hardware: str | None = None,
    commit: str | None = None,
    replace: bool = False,
    folder: PathLike = DEFAULT_DIRECTORY,
    on_score: Callable[[str, float], object] = lambda agent, score: None,
) -> Added:
    """Score agents, write their record and weight files, and rebuild the tables.

    Args:
        agents: one agent, or a list with one for each training seed. Each is a run, an object that `save` takes, a
            file, a run directory, a shipped agent's name, a baseline, or module:object.
        name: the entry's name. By default, the recipe's.
        env: the board's id. By default, the one that the agents record.
        method: the training method, such as "PPO". By default, the recipe's.
        learned_from: "gradients", "shaped-reward", "env-reward" or "nothing", if the agent files do not record it.
        notes: text for the table.
        morphogen: whether the agents observe coordinates, if not recorded. Such agents are ranked separately.
        radius: the perception radius in cells. By default the agent's `radius`, or 1.
        rule: module:Class, if the agents are custom rules.
        trained_on: the damage families used in training, if not recorded.
        command: the command that trains one run. By default the recipe's, or None for a warm start.
        env_steps: the env steps of one training run, including its parents', if not recorded.
        seconds: the duration of one training run, including its parents', if not recorded.
        hardware: the training hardware. By default, the recorded value.
        commit: the commit of the training code. By default, the recorded value.
        replace: overwrite an entry of the same name.
        folder: the leaderboards directory, which is created if missing.
        on_score: called with each agent's name and score as soon as it is scored.

    Returns:
        The entry and its path. An agent that is not a local rule is listed, but not ranked.

    Raises:
        ValueError: if an agent was trained on another env, the agents are not distinct seeds of one method, an
            argument contradicts their files, or the name is taken. The directory is then unchanged.
    """
    runs: Sequence[Any] = agents if isinstance(agents, list | tuple) else [agents]
    if not runs:
        raise ValueError("`agents` must have one agent for each training seed, got none")
    if rule is not None and not user_code.is_reference(rule):
        raise ValueError(f"`rule` must be module:Class, so that others can replay the entry, got {rule!r}")
    check_choice("learned_from", learned_from or None, (*typing.get_args(LearnedFrom), None))
    directory = paths.resolve_output_directory(folder)
    run_metadata = {
        "env_steps": None if env_steps is None else check_int("env_steps", env_steps, 0, _MAX_COST),
        "seconds": None if seconds is None else check_float("seconds", seconds, 0, _MAX_COST),
        "hardware": hardware,
        "commit": commit,
        "command": command,
    }

    # Score copies, so that the metrics match the stored weights even if training continues.
    with tempfile.TemporaryDirectory() as temp_directory:
        sources = [_stage_agent(agent, Path(temp_directory) / str(index), rule) for index, agent in enumerate(runs)]
        submissions = [Submission.load(get_agent_name(agent), sources[index], rule) for index, agent in enumerate(runs)]
        first = submissions[0]
        env_id = _select_board(submissions, env)
        entry: Entry = {
            "protocol": protocol.PROTOCOL,
            "env": env_id,
            "name": name or first.recipe.get("name") or Path(first.name).stem,
            "method": method or first.method,
            "learned_from": learned_from or first.learned_from,
            "notes": notes,
            "morphogen": morphogen or bool(first.metadata.env_config.env_kwargs.get("morphogen")),
            "rule": rule,
            "trained_on": _get_damage_types(submissions, trained_on),
            "locality": _get_locality(submissions, env_id, radius),
            "scored_with": provenance.get_provenance(),
            "runs": [_make_unscored_run(submission, run_metadata) for submission in submissions],
        }
        claims = [get_claims(entry, run) for run in entry["runs"]]
        for problem in find_problems(submissions, env_id, claims):
            raise ValueError(problem)

        path = paths.get_board_directory(directory, env_id) / f"{paths.make_slug(entry['name'])}.json"
        weights = {}
        for index, (run, source) in enumerate(zip(entry["runs"], sources, strict=True)):
            if Path(source).parent == Path(temp_directory):
                run["agent"] = f"{path.stem}.{index}.{'npz' if is_archive(Path(source)) else 'safetensors'}"
                weights[path.with_name(run["agent"])] = Path(source).read_bytes()
        _plan_changes(path, entry, weights, replace)  # Fail before scoring, which takes minutes.
        _score_entry(entry, submissions, on_score)

    with paths.create_directory(directory), paths.lock_leaderboards(directory):
        paths.apply_changes(_plan_changes(path, entry, weights, replace))
    return Added(path, read_entry(path))


def _stage_agent(agent: AgentSource, staged_path: Path, rule: str | None) -> str:
    """Return the source to load `agent` from: its name if that is portable, otherwise a copy at `staged_path`."""
    if isinstance(agent, str) and (
        agent in BASELINES or is_code(agent) or find_agent_file(agent) == list_pretrained().get(agent)
    ):
        return agent
    if not isinstance(agent, str | os.PathLike):
        save(agent if hasattr(agent, "predict") else resolve_agent(agent).policy, staged_path)
        return str(staged_path)
    shutil.copyfile(find_agent_file(agent), staged_path)
    loaded = load(agent, rule=user_code.resolve(rule))  # Load the original path, so that an error names it.
    # Files from earlier releases may contain absolute paths, which `save` strips.
    if not is_archive(staged_path) and strip_directories(training := read_record(staged_path).training) != training:
        save(loaded, staged_path)
    return str(staged_path)


def _select_board(submissions: Sequence[Submission], env: str | None) -> str:
    recorded = {submission.metadata.env_config.env_id for submission in submissions}
    if env is None and (None in recorded or len(recorded) > 1):
        raise ValueError(f"`env` is required unless the agents record exactly one env, got {list(recorded)}")
    return check_choice("env", env or recorded.pop(), protocol.BOARDS)


def _get_damage_types(submissions: Sequence[Submission], declared: Sequence[str] | None) -> list[str] | None:
    candidates = [[declared] if isinstance(declared, str) else declared]
    candidates += [submission.metadata.damage_types for submission in submissions]
    return next((list(dict.fromkeys(damage_types)) for damage_types in candidates if damage_types is not None), None)


def _get_locality(submissions: Sequence[Submission], env_id: str, radius: int | None) -> Locality | None:
    """Return the radius that the entry declares, or None for a baseline or a board without cells."""
    rules = [submission.agent for submission in submissions if submission.agent is not None]
    if not rules or EnvConfig(env_id).task is None:
        return None
    if radius is None:
        radius = max(locality.get_declared_receptive_field(rule)[0] for rule in rules)
    return {"radius": check_int("radius", radius, 0, _MAX_RADIUS), "fault": None}


def _make_unscored_run(submission: Submission, overrides: dict[str, Any]) -> ScoredRun:
    """Return a run with the metadata in the file of `submission`, overridden by the values in `overrides`."""
    training = strip_directories(submission.training)
    recipe = training.get("recipe", {})
    recorded = training | {key: get_total_cost(training, key) for key in COST_KEYS}
    # The recipe's command would train from random weights.
    recorded["command"] = None if submission.parents else format_command_line(recipe)
    run_metadata = recorded | {key: value for key, value in overrides.items() if value is not None}
    run: dict[str, Any] = {"agent": submission.name, "weights_sha256": submission.weights_sha256}
    run["parents"] = submission.parents
    run |= {key: run_metadata.get(key) for key in ("env_steps", "seconds", "threads", "hardware", "versions", "commit")}
    run |= {"seed": recipe.get("seed"), "command": run_metadata["command"]}
    return typing.cast(ScoredRun, run | {"score": 0.0, "episodes": [0.0], "long_range": []})


def _score_entry(entry: Entry, submissions: Sequence[Submission], on_score: Callable[[str, float], object]) -> None:
    """Score each submission, and store its metrics, long-range pairs and any locality fault in `entry`."""
    entry_locality = entry["locality"]
    for run, submission in zip(entry["runs"], submissions, strict=True):
        if entry_locality and submission.agent is not None:
            _, run["long_range"] = locality.get_declared_receptive_field(submission.agent)
        metrics, fault = score_run(submission, entry, run["long_range"])
        run.update(typing.cast(ScoredRun, metrics))
        if entry_locality and fault:
            entry_locality["fault"] = fault
        on_score(submission.name, run["score"])


def _plan_changes(path: Path, entry: Entry, weights: dict[Path, bytes], replace: bool) -> dict[Path, bytes | None]:
    """Return the new content of each file that adding `entry` changes, or None to delete it. Nothing is written."""
    if path.exists() and not replace:
        raise ValueError(f"{str(path)!r} already holds an entry: pass another `name`, or set `replace`")
    record = encode_entry(entry)
    directory = path.parents[1]
    entries = {other: read_entry(other) for other in paths.find_records(directory) if other != path}
    pages = building.render_page_files(directory, entries | {path: entry})
    old_weights = path.parent.glob(f"{path.stem}.[0-9]*") if replace else ()
    stale_weights = [old for old in old_weights if old not in weights and old.suffix in (".npz", ".safetensors")]
    return {**weights, path: record, **pages, **dict.fromkeys(stale_weights)}
