"""The texture task, after Self-Organising Textures (Niklasson, Mordvintsev, Randazzo and Levin, Distill 2021)."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from ..checks import check_choice, check_int
from ..grid.physics import Physics
from ..grid.task import MAX_CHANNELS, DamageType, Setup, Task, check_shape
from ..interfaces import BoolArray, Grids
from ..morphogenesis.target import MAX_GRID_SIZE
from .images import TextureSource, load_texture
from .objective import TextureObjective

_MIN_GRID_SIZE = 8
# The range of a damage disc's radius, as a fraction of the grid's shorter side.
_RADIUS_RANGE = (0.2, 0.35)


class TextureTask(Task):
    """Starting from noise on a torus, produce a texture with the statistics of an image, and repair it after damage.

    Args:
        target: "mosaic", "spots", "stripes", "weave", an image file, a Pillow image or an array. See `load_texture`.
        target_size: the image's shorter side in cells, from 64 to 512, which sets the scale of the texture. By default,
            the image's own, clipped to the range 64 to 192.
        grid_size: the grid's side length, or its rows and columns. It does not affect the scale.
        channels: the size of a cell's state: RGB, then the hidden channels.
        fire_rate: the probability that a cell applies its update in a step.
        damage: "disc", a function `(target, rng) -> mask`, a list of those, or None.
        wound_step: the step at whose end the damage is applied.

    Attributes:
        pixels: the resized image as bytes, (H, W, 3).
        image: the same from 0 to 1, (3, H, W).
        target: the image, cropped or tiled to the grid, (3, *spatial_shape). The score uses all of `image` instead.
    """

    episode_steps = 128
    color_mode = "rgb"

    def __init__(
        self,
        *,
        target: TextureSource = "mosaic",
        target_size: int | None = None,
        grid_size: int | Sequence[int] = 48,
        channels: int = 16,
        fire_rate: float = 0.5,
        damage: DamageType | Sequence[DamageType] | None = "disc",
        wound_step: int = 64,
    ) -> None:
        if np.shape(grid_size) not in ((), (2,)):
            raise ValueError(f"`grid_size` must be one side length, or rows and columns, got {grid_size!r}")
        sides = [check_int("grid_size", side, _MIN_GRID_SIZE, MAX_GRID_SIZE) for side in np.broadcast_to(grid_size, 2)]
        self.shape = check_shape((check_int("channels", channels, 3, MAX_CHANNELS), *sides))
        self.physics = Physics(fire_rate=fire_rate, max_update=1, torus=True)
        damage_types = () if damage is None else damage if isinstance(damage, list | tuple) else (damage,)
        self.damage = tuple(item if callable(item) else check_choice("damage", item, ["disc"]) for item in damage_types)
        self.wound_step = check_int("wound_step", wound_step, 1, 10**9)

        self.pixels = load_texture(target, target_size)
        self.image = np.ascontiguousarray(self.pixels.transpose(2, 0, 1) / np.float32(255), np.float32)
        self.target = self.image.take(range(sides[0]), 1, mode="wrap").take(range(sides[1]), 2, mode="wrap")
        self.objective = TextureObjective(self.image)

    def draw(self, rng: Generator) -> Setup:
        grid = np.zeros(self.shape, np.float32)
        rng.random(dtype=np.float32, out=grid[:3])
        return Setup(grid, self.target)

    def draw_named_wound(self, name: str, target: Grids, rng: Generator) -> BoolArray:
        """Return a disc with a uniformly random center, which wraps around the edges."""
        check_choice("damage", name, ["disc"])
        sides = target.shape[1:]
        row_offsets, column_offsets = ((np.arange(side) + rng.uniform(0, side)) % side - side / 2 for side in sides)
        return np.hypot(row_offsets[:, None], column_offsets) <= rng.uniform(*_RADIUS_RANGE) * min(sides)
