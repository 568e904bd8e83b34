"""Saving and loading agents. SB3 is imported only for SB3 policies, so a rule loads without it."""

import contextlib
import dataclasses
import os
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import gymnasium as gym
import numpy as np
import safetensors
import torch

from nca_envs.errors import MissingFileError
from nca_envs.grid.env import get_task
from nca_envs.interfaces import Agent
from nca_envs.storage import read_document, write_document

from ..record import Record
from ..rules.base import Rule
from ..rules.custom import RuleSource, unwrap_compiled
from ..rules.growing import GrowingRule
from . import migration, rule_settings
from .class_registry import CUSTOM_POLICY, POLICIES
from .foreign_files import check_not_foreign_file, check_not_state_dict

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

FORMAT = "nca-agent"
VERSION = 3
AGENT_FILE = "agent.safetensors"
_PRETRAINED = Path(__file__).parents[1] / "pretrained"
# `load` and its callers treat these suffixes as other formats.
_OTHER_FORMATS = {".npz": "NumPy archives", ".zip": "SB3's model.save"}


class LoadedPolicy(Agent, Protocol):
    """An SB3 policy that `load` built, with the record of its file."""

    record: Record
    observation_space: gym.Space
    action_space: gym.Space


type LoadedAgent = Rule | LoadedPolicy


def list_pretrained() -> dict[str, Path]:
    """Return the pretrained agents' files, by name. Unlike a name, such a path never refers to a user's file."""
    return {path.stem: path for path in sorted(_PRETRAINED.glob("*.safetensors"))}


def save(agent: Any, path: str | os.PathLike[str], *, env: "gym.Env | VecEnv | str | None" = None) -> None:
    """Write an agent file, replacing any file at `path` atomically.

    A `GridPolicy`, or an MLP trained on a cell view, is written as a rule for the whole-grid env at any size.
    A policy trained under `VecNormalize` is written with the statistics, and takes raw observations once loaded.
    One trained under `MidFlightDamage` is written for the env without that wrapper.

    Args:
        agent: a rule, an SB3 policy or an SB3 model, compiled or not.
        path: the file, usually named *.safetensors.
        env: the env to record, as an id, an env or a vector env. By default the agent's, or else the model's. A rule
            is written with that env's physics.

    Raises:
        ValueError: if the loaded agent would act differently, or if `path` has the suffix of another format.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"`path` must not end in {path.suffix}, which is for {_OTHER_FORMATS[path.suffix.lower()]}; "
            f"name it {path.with_suffix('.safetensors').name}"
        )
    module, record = as_agent(agent, env)
    if isinstance(module, Rule):
        document = rule_settings.describe(module)
    else:
        from . import sb3_settings

        document = sb3_settings.describe(module)
    weights = {_strip_compile_prefix(key): tensor.detach().cpu().numpy() for key, tensor in module.state_dict().items()}
    write_document(path, FORMAT, VERSION, document | {"weights": weights, "record": record.as_document()})


def as_agent(agent: Any, env: "gym.Env | VecEnv | str | None" = None) -> tuple[Any, Record]:
    """Return the module that `save` writes, which acts in the recorded env without wrappers, and its record.

    The arguments are `save`'s, and are not modified. The module may share their weights.
    """
    agent = unwrap_compiled(agent)
    if isinstance(env, str):
        env = Record(env).make_env()
    if isinstance(agent, Rule) and env is None:
        return agent, agent.record
    if isinstance(agent, Rule) and isinstance(env, gym.Env):
        return _apply_env_physics(agent, env), agent.record.on_env(Record.of(env))

    from . import sb3_agents, vec_envs

    if env is None or isinstance(env, gym.Env):
        module, record = sb3_agents.as_agent(agent, None if env is None else Record.of(env), None)
    else:
        module, record = sb3_agents.as_agent(agent, vec_envs.get_record(env), env)
    if not isinstance(module, Rule):
        return module, record
    if not isinstance(env, gym.Env):
        # A record that cannot rebuild its env leaves the physics unchanged.
        with contextlib.suppress(ValueError):
            env = dataclasses.replace(record, wrappers=[]).env_config.reference_env
    return _apply_env_physics(module, env) if isinstance(env, gym.Env) else module, record


def _apply_env_physics(rule: Rule, env: gym.Env) -> Rule:
    task = get_task(env)
    return rule if task is None else rule.with_physics(task.physics)


def load(source: str | os.PathLike[str], *, rule: RuleSource | None = None, device: str = "cpu") -> LoadedAgent:
    """Return a rule or an SB3 policy, with SB3's `predict` and a `record`.

    Args:
        source: a pretrained name, an agent file, a run directory, or an .npz of `GrowingRule.from_arrays`'s arguments.
            A path that exists takes precedence over a pretrained name.
        rule: the class of a custom rule or policy, which receives the saved arguments. If some of those were code, a
            `functools.partial` that supplies them, or a rule instance, which is copied. For a tissue with a custom
            cell, the cell's class.
        device: the device of the weights.

    Raises:
        MissingFileError: if `source` does not exist.
        ValueError: if it is not an agent file, or requires code that `rule` does not supply.
    """
    check_not_state_dict(source)
    path = find_agent_file(source)
    check_not_foreign_file(path)
    if rule is not None and is_archive(path):
        raise ValueError(f"`rule` requires an agent file as `source`, got the archive {str(path)!r}")
    # Constructing a model samples initial weights, which must not change the caller's random state.
    with torch.random.fork_rng(devices=[]):
        agent = _load_arrays(path) if is_archive(path) else _load_document(path, rule)
    return agent.to(device).eval()


def read_record(source: str | os.PathLike[str]) -> Record:
    """Return an agent file's record, without building the agent."""
    return Record(**_read_upgraded(find_agent_file(source))["record"])


def find_agent_file(source: str | os.PathLike[str]) -> Path:
    """Return the file for `source`: a pretrained name, a run directory or a file's path.

    An existing path takes precedence over a pretrained name. `list_pretrained()[name]` is always the pretrained agent.
    """
    pretrained = list_pretrained()
    path = Path(source).expanduser()
    is_pretrained_name = isinstance(source, str) and source in pretrained
    if is_pretrained_name and not os.path.lexists(path):
        return pretrained[os.fspath(source)]
    if path.is_dir():
        path /= AGENT_FILE
    if is_pretrained_name and not path.is_file():
        raise MissingFileError(
            f"{source!r} is both a pretrained agent and a path, but {str(path)!r} is not a file; "
            f"rename the path, or pass {str(pretrained[os.fspath(source)])!r} for the pretrained agent"
        )
    if not path.is_file():
        raise MissingFileError(f"{str(path)!r} is no file and none of the pretrained agents {', '.join(pretrained)}")
    return path


def is_archive(path: Path) -> bool:
    """Return whether `path` starts as a zip. `zipfile.is_zipfile` searches the end, where weights can match."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _strip_compile_prefix(key: str) -> str:
    """Return a state_dict key without the prefixes that `torch.compile` inserts."""
    return key.replace("_orig_mod.", "")


def _read_upgraded(path: Path) -> dict[str, Any]:
    """Return a file's document, in the current version."""
    document = read_document(path, FORMAT, VERSION)
    with safetensors.safe_open(path, "numpy") as file:
        version = int(file.metadata()["version"])
    try:
        return migration.upgrade_document(document, version)
    except (AttributeError, KeyError, TypeError) as error:
        raise _make_mismatch_error(path, error) from error


def _load_document(path: Path, rule: RuleSource | None) -> Any:
    document = _read_upgraded(path)
    try:
        agent: Any
        if document["kind"] in (*POLICIES, CUSTOM_POLICY):
            from . import sb3_settings

            agent = sb3_settings.build(document, rule)
        else:
            agent = rule_settings.build(document, rule)
        keys = {_strip_compile_prefix(key): key for key in agent.state_dict()}
        weights = {_strip_compile_prefix(key): torch.from_numpy(array) for key, array in document["weights"].items()}
        agent.load_state_dict({keys.get(key, key): tensor for key, tensor in weights.items()})
        agent.record = Record(**document["record"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise _make_mismatch_error(path, error) from error
    return agent


def _make_mismatch_error(path: Path, error: Exception) -> ValueError:
    return ValueError(f"the contents of {str(path)!r} are inconsistent, or do not match the class: {error!r}")


def _load_arrays(path: Path) -> GrowingRule:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            names = set(archive)
            arrays = [archive[name] for name in ("w1", "b1", "w2", "b2") if name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"cannot read the archive {str(path)!r}: {error}") from error
    if "policy.pth" in names:
        raise ValueError(
            f"{str(path)!r} is an SB3 zip, and opening one can run any code. If you trust it, convert it with "
            "nca_policies.save(PPO.load(path), 'agent.safetensors', env=...)"
        )
    if len(arrays) < 4:
        raise ValueError(f"{str(path)!r} must contain the arrays w1, b1, w2 and b2, got {sorted(names)}")
    return GrowingRule.from_arrays(*arrays)
