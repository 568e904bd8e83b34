"""The settings of the recipe that learns from the env's reward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from .base import CustomComponent, OptimizerSettings, Picture

# A trained rule continues on harder states, with smaller steps.
_SECOND_STAGE_DEFAULTS = {
    "steps": 1_200_000,
    "extend_probability": 0.85,
    "visible_noise": 0.008,
    "hidden_noise": 0.015,
    "clip_ratio": 3.0,
    "learning_rate": 4e-4,
}


@dataclass(frozen=True, kw_only=True)
class Twins(OptimizerSettings, Picture):
    """The policy gradient on twin grids."""

    method: ClassVar[str] = "REINFORCE"
    steps: int = 3_200_000
    """The total number of twin grid steps, rounded up to whole rounds."""
    rule: CustomComponent | None = None
    """module:name of a trained CellRule to continue from. It selects the defaults of the second stage."""
    grids: int = 4
    """The number of independent grids in a round."""
    twins: int = 8
    """The number of simultaneous copies of each grid, including the control."""
    horizon: int = 4
    """The number of steps in a round. No action is credited with rewards after its round."""
    discount: float = 1.0
    """The discount factor per step."""
    extend_probability: float = 0.0
    """The probability that an episode with a low error is damaged again and extended at its time limit."""
    active_channels: int | None = None
    """The number of leading channels that the rule uses. Default: the visible channels and four hidden ones."""
    widths: tuple[int, ...] = (128,)
    """The widths of the rule's hidden layers."""
    visible_noise: float = 0.015
    """The magnitude of a twin's perturbation of each visible action channel."""
    hidden_noise: float = 0.03
    """The magnitude of a twin's perturbation of each hidden action channel."""
    clip_ratio: float | None = None
    """The bound on each action's estimated gradient, as a multiple of the round's root mean square."""
    learning_rate: float = 1.5e-3

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. Setting `rule` supplies the `_SECOND_STAGE_DEFAULTS` that they omit."""
        if self.rule is None and changes.get("rule") is not None:
            changes = {**_SECOND_STAGE_DEFAULTS, **changes}
        return super().changed(changes)
