"""The env kwargs that an evaluation used, and where they differ from training, as JSON data and as a table."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.grid.env import get_task
from nca_policies.env_config import EnvConfig
from nca_policies.record import Record, strip_directories

from .. import user_code
from ..reports.tables import Table
from .agents import ResolvedAgent
from .env_families import get_default_kwargs

_CUSTOM_CODE = "custom code that the agent file does not store"


def describe_env(resolved: ResolvedAgent) -> dict[str, Any]:
    """Return the `env_kwargs` and `training_differences` entries of a result.

    `training_differences` maps each kwarg that differs to its value in training, and "env" to the id of training if
    that differs. It is None if the env of training is unknown.
    """
    env_config, training_config = resolved.env_config, resolved.metadata.env_config
    env = env_config.reference_env
    env_kwargs = _describe_kwargs(env_config, env)
    if training_config.env_id is None:
        return {"env_kwargs": env_kwargs, "training_differences": None}

    training_env = training_config.reference_env if _is_registered(training_config) else None
    training_kwargs = _describe_kwargs(training_config, training_env)
    defaults = _describe_value(get_default_kwargs(env))
    # A kwarg that only one of the two configs states has its default in the other.
    evaluated, trained = defaults | env_kwargs, defaults | training_kwargs
    differences = {name: trained.get(name) for name in evaluated | trained if evaluated.get(name) != trained.get(name)}
    if env_config.env_id != training_config.env_id:
        differences["env"] = training_config.env_id
    return {"env_kwargs": env_kwargs, "training_differences": differences}


def make_env_table(result: Mapping[str, Any]) -> Table:
    """Return the table of a result's env kwargs, beside their values in training."""
    differences = result["training_differences"]
    values = {"env": result["env"], **result["env_kwargs"]}
    rows = []
    for name in values | (differences or {}):
        in_training = "unknown" if differences is None else str(differences.get(name, "same"))
        rows.append([name, str(values.get(name, "default")), in_training])
    return Table("Env", ["kwarg", "value", "in training"], rows)


def _is_registered(env_config: EnvConfig) -> bool:
    return env_config.is_constructible and env_config.env_id in gym.registry


def _describe_kwargs(env_config: EnvConfig, env: gym.Env | None) -> dict[str, Any]:
    """Return the kwargs as JSON data. Those of `env` include the registered ones, and a target as its pixels."""
    record = Record() if env is None else Record.of(env)
    kwargs = dict(env_config.env_kwargs) | record.env_kwargs | dict.fromkeys(env_config.missing_kwargs, _CUSTOM_CODE)
    if env is not None and "task" not in kwargs and (task := get_task(env)) is not None and hasattr(task, "seed_cell"):
        kwargs["seed_cell"] = task.seed_cell  # Its default depends on the target.
    if hidden_entries := record.hidden or env_config.hidden_entries:
        kwargs["hidden observation entries"] = hidden_entries
    if wrapper_names := record.wrappers or env_config.wrapper_names:
        kwargs["wrappers"] = wrapper_names
    return strip_directories(_describe_value(kwargs))


def _describe_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(value.tobytes()).hexdigest()[:8]
        return f"array {'×'.join(map(str, value.shape))}, SHA-256 {digest}"
    if isinstance(value, np.generic):
        return _describe_value(value.item())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)  # Strict JSON has no infinity.
    return value if isinstance(value, bool | int | float | str | None) else user_code.get_qualified_name(value)
