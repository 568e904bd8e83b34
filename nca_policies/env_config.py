"""`EnvConfig`: the one description of an env, from which every entry point constructs it."""

import copy
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from nca_envs.episode_env import EpisodeEnv
from nca_envs.grid.env import get_task
from nca_envs.grid.physics import Physics
from nca_envs.grid.task import Task

from .dependencies import explain_missing_dependency
from .wrappers import HideObservations

# `seed_cell` indexes the recorded target and grid, so it is dropped when one of these kwargs is overridden.
_GEOMETRY_KWARGS = {"target", "target_size", "grid_size"}


@dataclass(frozen=True, eq=False)
class EnvConfig:
    """An immutable description of an env.

    Attributes:
        env_id: the registered id, the name of a custom task, or None if the env is unknown.
        env_kwargs: the kwargs for `gym.make`.
        hidden_entries: indices of the observation entries that are zeroed.
        wrapper_names: other wrappers around the env. They are never reconstructed.
        missing_kwargs: kwargs that were custom code or absolute paths, which an agent file does not store.
        template_env: an env that cannot be reconstructed from its spec. `make_env` returns deep copies of it.
    """

    env_id: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    hidden_entries: tuple[int, ...] = ()
    wrapper_names: tuple[str, ...] = ()
    missing_kwargs: tuple[str, ...] = ()
    template_env: gym.Env | None = None

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy in which `overrides` replace or supply kwargs."""
        if not overrides:
            return self
        env_kwargs = {**self.env_kwargs, **overrides}
        if "seed_cell" not in overrides and overrides.keys() & _GEOMETRY_KWARGS:
            env_kwargs.pop("seed_cell", None)
        missing_kwargs = tuple(name for name in self.missing_kwargs if name not in overrides)
        return replace(self, env_kwargs=env_kwargs, missing_kwargs=missing_kwargs)

    def with_fallback_damage(self) -> Self:
        """Return a config in which the id's registered damage replaces a missing custom damage function.

        This is only for callers whose result does not depend on the env's damage.
        """
        if "damage" not in self.missing_kwargs:
            return self
        return replace(self, missing_kwargs=tuple(name for name in self.missing_kwargs if name != "damage"))

    @property
    def is_constructible(self) -> bool:
        """Whether the config describes an env completely, apart from its damage."""
        return self.env_id is not None and not self.wrapper_names and not set(self.missing_kwargs) - {"damage"}

    @functools.cached_property
    def reference_env(self) -> gym.Env:
        """A shared instance for reading spaces and attributes. Never reset or step it."""
        return self.with_fallback_damage().make_env()

    @property
    def task(self) -> Task | None:
        """The task of `reference_env`, or None if the env is not a grid of cells."""
        return get_task(self.reference_env)

    @property
    def physics(self) -> Physics | None:
        """The physics of `task`, if there is one."""
        return None if self.task is None else self.task.physics

    def get_spec(self) -> EnvSpec:
        """Return the env's registered spec, or that of its custom task."""
        if self.env_id is None:
            raise ValueError("the agent records no env; pass one as `env`, such as env='NCA/Regenerate-v0'")
        if "task" in self.env_kwargs:
            return self.env_kwargs["task"].spec()
        # `gym.make` would import a module that the id names, so look the id up in the registry.
        return gym.spec(self.env_id)

    def make_env(self, **overrides: Any) -> gym.Env:
        """Return a new env, with `overrides` replacing kwargs.

        Raises:
            ValueError: if the env had wrappers or custom code that this config lacks.
        """
        if overrides:
            return self.with_overrides(**overrides).make_env()
        if self.template_env is not None:
            return self._copy_template_env(self.template_env)
        self._check_complete()
        try:
            spec = self.get_spec()
            with explain_missing_dependency(spec.id), warnings.catch_warnings():
                # A recorded target is always channels first, even if its last axis has size 3 or 4.
                warnings.filterwarnings("ignore", "a float32 target of shape .* is ambiguous")
                env = gym.make(spec, **self.env_kwargs)
        except gym.error.Error as error:
            raise ValueError(f"cannot make the env {self.env_id!r}: {error}") from error
        if isinstance(env.unwrapped, EpisodeEnv) and env.spec and env.spec.max_episode_steps:
            env.unwrapped.time_limit = None  # An explicit `max_episode_steps` may also lengthen the episode.
        return HideObservations(env, list(self.hidden_entries)) if self.hidden_entries else env

    def _copy_template_env(self, env: gym.Env) -> gym.Env:
        for name, value in self.env_kwargs.items():
            if getattr(env, name, None) != value:
                raise ValueError(f"`env` can only be copied, so it must be constructed with {name}={value!r}")
        return copy.deepcopy(env)

    def _check_complete(self) -> None:
        if self.wrapper_names:
            raise ValueError(
                f"the agent's env was wrapped in {', '.join(self.wrapper_names)}, which a file cannot rebuild; "
                "pass the wrapped env as `env`"
            )
        if self.missing_kwargs:
            example = "" if "task" in self.missing_kwargs else f"{self.missing_kwargs[0]}=..., or "
            raise ValueError(
                f"the agent's env had a custom {' and '.join(self.missing_kwargs)}, which a file cannot store; "
                f"pass {example}the task or the env as `env`"
            )
