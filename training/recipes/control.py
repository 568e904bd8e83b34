"""The settings of the recipes in which one policy controls the whole env."""

from dataclasses import dataclass, replace
from typing import Literal

from .base import CustomComponent, Kwargs, OptimizerSettings


@dataclass(frozen=True, kw_only=True)
class Control(OptimizerSettings):
    """SB3's PPO on a control task, or on an env that intervenes in a substrate."""

    env: str = "LunarLander-v3"
    hide: tuple[int, ...] = ()
    """The indices of observation entries to set to zero."""
    policy: CustomComponent = "brainca"
    """brainca, mlp, steward or surgeon under PPO, recurrent under RecurrentPPO, or module:Class of a custom policy."""
    policy_settings: Kwargs = ()
    """Additional keyword arguments for the policy, such as channels=16 inner_steps=4."""
    layout: Literal["grid", "t", "interleaved", "far"] = "grid"
    region_size: int = 8
    """The side length of each action's square region of cells."""
    small_size: int = 2
    """The initial region size, which doubles up to region_size. Ignored with scattered sensors or learned wiring."""
    small_share: float = 0.8
    """The fraction of the steps taken below the full region size."""
    neighbourhood: Literal[3, 5] = 3
    long_range: Literal["none", "patch", "scale-free", "random", "learned"] = "none"
    edges: int | None = None
    """The maximum number of long-range edges per cell. Default: the policy's."""
    sensors: float | Literal["scattered"] = 1.0
    """The fraction of cells that receive the observation, or scattered to assign each cell one entry of it."""
    channels: int | None = None
    """The size of a cell's state. Default: the policy's."""
    inner_steps: int | None = None
    """Cell updates per env step. Default: the policy's."""
    wound_share: float = 0.0
    """The fraction of cells (a disc), or of an MLP's hidden units, that is temporarily lesioned during an episode."""
    steps: int = 499_712
    """Env steps, rounded up to whole rollouts."""
    episode_steps: int | None = None
    """A shorter time limit for training."""
    envs: int = 16
    n_steps: int = 256
    batch_size: int = 256
    epochs: int = 4
    gamma: float = 0.999
    final_gamma: float = 0.99
    """Gamma decays linearly to this: a long horizon finds the landing, and a short one then makes it faster."""
    gae_lambda: float = 0.97
    log_std: float = 0.0
    """The initial log standard deviation of continuous actions."""
    entropy: float = 0.01
    """The initial entropy coefficient. Like the learning rate, it decays linearly to 0."""
    learning_rate: float = 8e-4


BLIGHT_STEWARD = Control(
    env="NCA/Substrate-v1",
    policy="steward",
    policy_settings=("net_arch=[32,32]",),
    steps=143_360,
    envs=32,
    n_steps=64,
    epochs=3,
    # Stopping a blight pays within a few steps. A high mutation rate costs diversity only tens of steps later.
    gamma=0.95,
    final_gamma=0.98,
    gae_lambda=0.8,
    log_std=-1,
    entropy=0,
    learning_rate=3e-3,
)
SURGEON = replace(
    BLIGHT_STEWARD,
    env="NCA/Surgeon-v0",
    policy="surgeon",
    steps=51_200,
    episode_steps=300,
    envs=16,
    final_gamma=0.95,
    gae_lambda=0.7,
    entropy=0.01,
)
