"""The table of everything that differs between families of envs. A new family is one package and one row.

Classes are given by name, as in Gymnasium's registry, so a row imports its scene or script only when it is used.
"""

import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym

from nca_envs.grid.env import get_task
from nca_envs.interfaces import Agent

_SUBSTRATE = "nca_envs.substrate.world:Substrate"


@dataclass(frozen=True)
class EnvFamily:
    """One row of the table.

    Attributes:
        base_class: module:name of the base class of the family's tasks or, for envs without a task, of its envs.
        scene_class: the class in `play.scenes` for the interactive window. It is constructed from a `ResolvedAgent`.
        script_class: the class in `scripted_baselines`, if there is one. It is constructed from the unwrapped env.
        protocol: how `evaluate` and the leaderboards score an agent. "recovery" replays each episode under each of
            the task's damage families, if it has any. "episodes" plays the env as it is.
        kwargs_class: module:name of a class to which the env forwards its unknown kwargs.
    """

    base_class: str
    scene_class: str
    script_class: str | None = None
    protocol: Literal["recovery", "episodes"] = "episodes"
    kwargs_class: str | None = None

    @property
    def has_outside_agent(self) -> bool:
        """Whether the agent acts on a grid from outside. Exactly these envs have a script and a `horizon` kwarg."""
        return self.script_class is not None

    def make_script(self, env: gym.Env) -> Agent:
        """Return the scripted baseline for `env`."""
        if self.script_class is None:
            raise ValueError(f"'script' requires a substrate or surgeon env, got {type(env.unwrapped).__name__}")
        return pkgutil.resolve_name(f"{__package__}.scripted_baselines:{self.script_class}")(env.unwrapped)


# The first row that matches applies.
ENV_FAMILIES = (
    EnvFamily("nca_envs.grid.task:Task", "GridScene", protocol="recovery"),
    EnvFamily("nca_envs.substrate.env:StewardEnv", "SubstrateAgentScene", "StewardScript", kwargs_class=_SUBSTRATE),
    EnvFamily("nca_envs.substrate.env:AttackEnv", "SubstrateAgentScene", "AttackScript", kwargs_class=_SUBSTRATE),
    EnvFamily("nca_envs.surgeon.env:SurgeonEnv", "SurgeonScene", "SurgeonScript"),
    EnvFamily("gymnasium:Env", "ControlScene"),
)


def get_env_family(env: gym.Env) -> EnvFamily:
    """Return the row for `env`."""
    subject = get_task(env) or env.unwrapped
    return next(family for family in ENV_FAMILIES if isinstance(subject, pkgutil.resolve_name(family.base_class)))


def get_default_kwargs(env: gym.Env) -> dict[str, Any]:
    """Return the default of each kwarg that the class of `env` takes or forwards."""
    classes: list[type] = [type(env.unwrapped)]
    if (task := get_task(env)) is not None:
        classes += reversed(type(task).__mro__)  # A task forwards kwargs to its base class.
    if (kwargs_class := get_env_family(env).kwargs_class) is not None:
        classes.append(pkgutil.resolve_name(kwargs_class))
    return {
        name: parameter.default
        for cls in classes
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is not parameter.empty
    }
