"""`TrainingMetadata`: how an agent was trained, and at what cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .env_config import EnvConfig


@dataclass(frozen=True, eq=False)
class TrainingMetadata:
    """An immutable description of an agent's training. A value that is unknown is None.

    Attributes:
        env_config: the env that the agent was trained on.
        recipe: the recipe's `name` and settings. It is empty if no recipe trained the agent.
        damage_types: the damage families seen in training, with module:name for a custom damage function.
        env_steps: the env steps of training, including those of any parent agent.
        seconds: the wall time of training, including that of any parent agent.
        hardware: the processor's name.
        commit: the commit of this library, if it ran from a clone.
    """

    env_config: EnvConfig = field(default_factory=EnvConfig)
    recipe: Mapping[str, Any] = field(default_factory=dict)
    damage_types: tuple[str, ...] | None = None
    env_steps: int | None = None
    seconds: float | None = None
    hardware: str | None = None
    commit: str | None = None
