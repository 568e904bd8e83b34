"""The env class of NCA/Texture-v0."""

from typing import Any

from ..checks import check_kwargs
from ..grid.env import GridEnv
from .task import TextureTask


class TextureEnv(GridEnv):
    """Starting from noise on a torus, produce a texture with the statistics of an image, and repair it after damage.

    ## Action Space
    float32 (C, H, W): each cell's update, clipped to ±1. A cell adds its update with probability `fire_rate`, and
    states are clamped to ±32. There is no alive mask.

    ## Observation Space
    float32 (C, H, W): RGB, which is shown and scored from 0 to 1, then the hidden channels.

    ## Rewards
    The decrease in the error of `TextureObjective`, divided by an empty grid's error. The increase that damage causes
    is excluded. `info` has `error`, `damaged`, `recovery` and `score`: 0 for the starting noise, and 1 for statistics
    as close to the target's as those of its own crops.

    ## Starting State
    Uniform noise from 0 to 1 in RGB and zeros in the hidden channels, or the reset option `grid`. After `wound_step`
    steps, a disc with a radius of 20% to 35% of the grid's shorter side is set to 0.

    ## Episode End
    Truncation at the time limit. Episodes never terminate.

    ## Arguments
    The arguments of `TextureTask`, and `render_mode`.
    """

    task: TextureTask

    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        check_kwargs("a keyword of this env", settings, TextureTask)
        super().__init__(TextureTask(**settings), render_mode=render_mode)

    @property
    def portable_kwargs(self) -> dict[str, object]:
        return {"target": self.task.pixels}
