"""The settings of the recipes in which each cell is an agent of PPO."""

from dataclasses import dataclass, replace

from .base import OptimizerSettings, Picture, Target


@dataclass(frozen=True, kw_only=True)
class CellPPO(OptimizerSettings):
    """SB3's PPO with one agent per cell, and rewards shaped by a blueprint."""

    learned_from = "shaped-reward"
    steps: int = 30_000_000
    """The total number of sampled cell actions, rounded up to whole rollouts."""
    grids: int = 24
    episode_steps: int = 52
    """The length of a training episode."""
    tries: int | None = 4
    """The number of independent actions sampled per cell, or None for the vertices of a simplex."""
    acting_fraction: float = 1
    """The fraction of the firing cells that act. Those near an error are preferred."""
    periods: tuple[float, ...] | None = None
    """The periods of the positional encoding in the hidden channels. Default: derived from the task's size."""
    nested_periods: bool = False
    """Derive three periods that are multiples of each other, instead of two, if the task has enough channels."""
    widths: tuple[int, ...] = (128, 128)
    """The widths of the rule's hidden layers."""
    noise: tuple[float, float] = (0.22, 0.03)
    """The actions' standard deviation at the start and at the end."""
    update_noise: tuple[float, ...] = ()
    """The standard deviation of further noise on the applied updates, at the start and the end. Empty for none."""
    max_distance: tuple[float, ...] = ()
    """The limit on an updated state's distance to the blueprint, at the start and the end. Empty for none."""
    stray_probability: float = 0
    """The probability that an update also raises a cell's alpha, which creates stray cells around an image."""
    coaching: float = 0.3
    """The initial fraction of cells that apply the blueprint's update. It decays to 0 early in the run."""
    learning_rate: float = 1e-3


@dataclass(frozen=True, kw_only=True)
class PicturePPO(CellPPO, Picture):
    morphogen: bool = False
    """Add each cell's coordinates to its observation."""
    wound_step: int = 14
    """The step of the first damage in a training episode."""
    wound_every: int = 18
    """The number of steps between later damage events."""


@dataclass(frozen=True, kw_only=True)
class PatternPPO(CellPPO):
    env: str = "NCA/Pattern-v0"
    target: Target = "smiley"
    """smiley, or an image with one pixel per cell and one color per cell type."""


REGENERATE_PPO = PicturePPO(
    steps=30_000_000,
    grids=32,
    tries=None,
    acting_fraction=0.4,
    nested_periods=True,
    noise=(0.04, 0.01),
    update_noise=(0.06, 0.02),
    max_distance=(0.15, 2),
    learning_rate=4e-3,
    wound_every=12,
)
REGROW_PPO = replace(
    REGENERATE_PPO,
    env="NCA/Regrow-v0",
    steps=40_000_000,
    grids=24,
    episode_steps=100,
    acting_fraction=0.3,
    update_noise=(0.06, 0.03),
    stray_probability=0.06,
    wound_step=45,
)
