"""The settings of the recipe that learns from each episode's score alone."""

from dataclasses import dataclass
from typing import Literal

from .base import CustomComponent, DamageTypes, OptimizerSettings, Picture, Target


@dataclass(frozen=True, kw_only=True)
class Evolution(OptimizerSettings, Picture):
    """A natural evolution strategy over the weights of a growing rule, for any grid env."""

    method = "evolution strategy"
    accepts_any_grid_env = True
    env: str = "NCA/Grow-v0"
    """The id of any grid env."""
    target: Target | None = None  # type: ignore[assignment]
    """A built-in name, an image file or an emoji. Default: the env's."""
    damage: DamageTypes = ()
    """Damage families, or module:function of a custom one, that replace the env's. Default: the env's."""
    generations: int = 3000
    population_size: int = 128
    """The number of perturbed rules in a generation, a multiple of group_size."""
    group_size: int = 32
    """The even number of perturbed rules that play the same episodes, and are ranked against each other."""
    episodes: int = 1
    """The number of episodes that each rule plays."""
    active_channels: int | None = None
    """For a built-in image task: the number of leading channels that the rule uses. Default: 8."""
    hidden: int = 32
    """The width of the rule's hidden layer."""
    perception: Literal["laplacian", "sobel"] = "laplacian"
    score_drop: float = 0.1
    """The perturbations are scaled to lower the mean score by this fraction of its distance from 1."""
    covariance_rate: float = 0.04
    """The learning rate of the perturbations' covariance. With 0 they stay isotropic, as in OpenAI-ES."""
    optimizer: CustomComponent = "adam"
    """adam, soap, the name of another class in torch.optim, or module:Class of an optimizer."""
    learning_rate: float = 0.35
    """The optimizer's learning rate, in standard deviations of the perturbations."""


GROW_ES = Evolution()
