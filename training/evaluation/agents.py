"""`resolve_agent`: convert any supported agent argument to a typed description of the agent and its env.

This is the only code that inspects the type of an agent argument. Every entry point calls it once.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import gymnasium as gym
from torch import nn

from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.task import Task
from nca_envs.interfaces import Agent
from nca_envs.morphogenesis.sizing import get_transfer_kwargs
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.brainca.wounds import has_damage_entry
from nca_policies.copying import copy_module
from nca_policies.env_config import EnvConfig
from nca_policies.record import Record, is_absolute_path
from nca_policies.rules.base import Rule
from nca_policies.serialization.agent_file import AGENT_FILE, as_agent, load
from nca_policies.serialization.foreign_files import check_not_state_dict
from nca_policies.training_metadata import TrainingMetadata

from .. import user_code
from ..runs.devices import resolve_device
from .baselines import BASELINES, make_baseline
from .env_families import EnvFamily, get_env_family


class AgentHolder(Protocol):
    """An object that holds an agent, such as a `Run`."""

    @property
    def agent(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class ResolvedAgent:
    """An agent together with the env that it is to play.

    Attributes:
        policy: an object with SB3's `predict`. A rule has the physics of `env_config`.
        env_config: the env to play: the one of training, with any overrides.
        metadata: how the agent was trained.
        name: the agent's name in reports. It is never an absolute path.
    """

    policy: Agent
    env_config: EnvConfig
    metadata: TrainingMetadata
    name: str

    @property
    def env_family(self) -> EnvFamily:
        """The row of the env family table that applies to `env_config`."""
        return get_env_family(self.env_config.reference_env)

    def with_device(self, device: str) -> Self:
        """Return a copy whose policy is a copy on the torch device `device`."""
        return replace(self, policy=copy_to_device(self.policy, device))


# A string is a shipped name, an agent file, a run directory, module:object, or one of `BASELINES`.
type AgentSource = Agent | AgentHolder | ResolvedAgent | str | os.PathLike[str]
# A string is an id, or module:name for a task or an env.
type EnvSource = str | Task | type[Task] | gym.Env | EnvConfig


def resolve_agent(
    source: AgentSource, *, env: EnvSource | None = None, rule: Any = None, seed: int = 0, **env_kwargs: Any
) -> ResolvedAgent:
    """Return the agent that `source` specifies, adapted to its env. `source` is not modified.

    If the agent's own env cannot be reconstructed and `env` is None, the agent is returned as it is, and
    `env_config.make_env` raises an error that names what is missing.

    Args:
        source: anything that `evaluate` takes as an agent, or the result of an earlier call.
        env: an id, a `Task`, a Gymnasium env or an `EnvConfig`, in place of the env of training.
        rule: the class, if the file holds a custom rule or policy.
        seed: the seed of the "random" baseline.
        **env_kwargs: overrides of the env's kwargs.

    Raises:
        ValueError: if the agent cannot be loaded, or its spaces differ from the env's.
    """
    if isinstance(source, str) and source in BASELINES:
        env_config = _resolve_env_config(EnvConfig(), env, env_kwargs)
        baseline = make_baseline(source, env_config.make_env(), seed)
        return ResolvedAgent(baseline, env_config, TrainingMetadata(damage_types=()), source)
    if not isinstance(source, ResolvedAgent):
        policy, record = _load_policy(source, rule)
        source = ResolvedAgent(policy, record.env_config, record.metadata, get_agent_name(source))
    env_config = _resolve_env_config(source.env_config, env, env_kwargs)
    policy = _adapt_policy(source.policy, env_config) if env_config.is_constructible else source.policy
    return replace(source, policy=policy, env_config=env_config)


def is_code(name: str) -> bool:
    """Return whether `name` has the form module:object and is not an existing path."""
    return user_code.is_reference(name) and not Path(name).exists()


def get_agent_name(source: AgentSource) -> str:
    """Return an agent's name in reports. Of an absolute path, that is the name of the file or the run directory."""
    if isinstance(source, ResolvedAgent):
        return source.name
    if not isinstance(source, str | os.PathLike):
        return type(getattr(source, "agent", source)).__name__
    if not is_absolute_path(source):
        return os.fspath(source)
    path = Path(source)
    return path.parent.name if path.name == AGENT_FILE else path.name


def copy_to_device(agent: Agent, device: str) -> Agent:
    """Return a copy of a rule or a policy on a torch device."""
    if not isinstance(agent, nn.Module):
        raise ArgumentTypeError(f"`device` requires a rule or a policy, got {type(agent).__name__}")
    return copy_module(agent).to(resolve_device(device))


def _load_policy(source: AgentSource, rule: Any) -> tuple[Agent, Record]:
    check_not_state_dict(source)
    agent: Any
    if isinstance(source, str) and is_code(source):
        agent = user_code.resolve(source)
    elif isinstance(source, str | os.PathLike):
        agent = load(source, rule=user_code.resolve(rule))
    else:
        agent = source if hasattr(source, "predict") else getattr(source, "agent", source)
    if isinstance(agent, type) or not hasattr(agent, "predict"):
        raise ArgumentTypeError(f"`agent` must be an object with SB3's predict method, got {agent!r}")
    if hasattr(agent, "get_env") or hasattr(agent, "obs_to_tensor"):  # An SB3 model, or its policy.
        return as_agent(agent)
    record = getattr(agent, "record", None)
    return agent, record if isinstance(record, Record) else Record()


def _resolve_env_config(recorded: EnvConfig, source: EnvSource | None, overrides: dict[str, Any]) -> EnvConfig:
    config = recorded
    if config.env_kwargs.get("max_episode_steps") == -1:
        # An episode without a time limit might never end, so use the registered limit.
        config = config.with_overrides(max_episode_steps=None)
    if source is not None:
        config = _replace_env(config, source)
    if overrides.get("max_episode_steps") == -1:
        raise ValueError("`max_episode_steps` must be positive so that every episode ends, got -1")
    if overrides.get("target") is None:
        overrides = {name: value for name, value in overrides.items() if name != "target"}
    elif "task" in config.env_kwargs or EnvConfig(config.env_id).task is None:
        raise ValueError(f"`target` applies to the grid ids only, got {config.env_id}")
    return config.with_overrides(**overrides)


def _replace_env(recorded: EnvConfig, source: EnvSource) -> EnvConfig:
    env = user_code.resolve_instance(source)
    if isinstance(env, EnvConfig):
        return env
    if isinstance(env, str):
        return recorded if env == recorded.env_id else _replace_env_id(recorded, env)
    if isinstance(env, Task):
        env = gym.make(env.spec())
    if not isinstance(env, gym.Env):
        raise ArgumentTypeError(f"`env` must be an id, a Task or a Gymnasium env, got {source!r}")
    config = Record.of(env).env_config
    if config.is_constructible and not has_damage_entry(env.observation_space):
        return config
    return EnvConfig(config.env_id or type(env.unwrapped).__name__, template_env=env)


def _replace_env_id(recorded: EnvConfig, env_id: str) -> EnvConfig:
    """Return the config of `env_id`. Between morphogenesis ids, the recorded target and its size are kept."""
    config = EnvConfig(env_id)
    if "target" not in recorded.env_kwargs or not isinstance(config.task, PictureTask):
        return config
    recorded_task = replace(recorded, wrapper_names=(), missing_kwargs=()).task
    if not isinstance(recorded_task, PictureTask):
        return config
    return EnvConfig(env_id, get_transfer_kwargs(recorded_task, env_id))


def _adapt_policy(policy: Agent, env_config: EnvConfig) -> Agent:
    env = env_config.reference_env
    if has_damage_entry(env.observation_space):
        from nca_policies.mid_flight import to_damageable_policy  # It imports SB3, which a rule does not need.

        policy = to_damageable_policy(policy)
    for name in ("observation_space", "action_space"):
        policy_space, env_space = getattr(policy, name, None), getattr(env, name)
        if policy_space is not None and _get_space_signature(policy_space) != _get_space_signature(env_space):
            raise ValueError(f"the agent's {name} must be {env_config.env_id}'s {env_space}, got {policy_space}")
    if isinstance(policy, Rule) and env_config.physics is not None:
        return policy.with_physics(env_config.physics)
    return policy


def _get_space_signature(space: gym.Space) -> object:
    """Return the properties that must be equal for two spaces to be compatible."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _get_space_signature(subspace) for key, subspace in space.items()}
    if isinstance(space, gym.spaces.Box) and space.dtype == "uint8":
        return sorted(space.shape)  # SB3 transposes images to channels first.
    return space.shape, space.n if isinstance(space, gym.spaces.Discrete) else None
