"""The task of growing, maintaining or repairing an image."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from ..checks import check_choice, check_float, check_int
from ..errors import ArgumentTypeError
from ..frames import Frame
from ..grid.objective import Objective
from ..grid.task import MAX_CHANNELS, Setup, Task, check_shape, check_states
from ..interfaces import BoolArray, Grids, IndexArray
from . import seeding
from .damage import FAMILIES, Damage, TargetGeometry, check_damage, draw_family
from .dynamics import HEADING, VISIBLE
from .physics import GrowingPhysics, PhysicsSource, check_settings_match, make_physics
from .rendering import render_on_white
from .rotation import AnyRotation, check_rotation_fits, rotate_image, rotate_offsets
from .target import MAX_GRID_SIZE, center_in_grid, load_target

# "target", "seed", a grid (C, H, W), or a function from the target and a generator to a grid.
Start = str | Grids | Callable[[Grids, Generator], Grids]

# Automatic seed points lie within this fraction of `target_size` from the seed cell.
_SEED_SPREAD = 0.3

# The defaults of `PictureTask` for the settings of its physics.
DEFAULT_PHYSICS_SETTINGS: dict[str, Any] = {"fire_rate": 0.5, "max_update": 1.0, "torus": False, "state_noise": 0}


class PictureTask(Task):
    """Grow, maintain or repair an image. The morphogenesis ids accept these arguments as kwargs.

    Args:
        target: a source for `load_target`.
        target_size: the image's longer side, in cells.
        grid_size: the grid's side in cells, or its rows and its columns.
        channels: RGBA and the hidden channels, at least 4.
        start: "target", with hidden channels 0; "seed", one cell with 1 in alpha and the hidden channels; a grid
            (C, H, W); or a function `(target, rng) -> grid`.
        seed_cell: the seed's row and column. By default the center, or the image's cell nearest to it.
        seed_points: the number of seed points, spread over the image, or their offsets from `seed_cell`. Each sets
            different hidden channels, so two points define a direction, and three a chirality.
        angle: the rotation of the image and the seed about `seed_cell`, in degrees counterclockwise. With "random",
            each episode samples an angle.
        seed_heading: store `angle` in the seed's first hidden channel, which steerable perception reads.
        damage: None, a damage family, a function `(target, rng) -> mask`, or a list, of which each episode samples one.
        wound_step: the step at whose end the damage zeroes all channels under its mask.
        fire_rate: the probability that a cell applies its update in a step.
        max_update: the bound to which updates are clipped.
        torus: wrap around the edges. Damage masks do not wrap.
        state_noise: the standard deviation of the Gaussian noise that each step adds to every nonzero cell.
        physics: "growing" for `GrowingPhysics`, "always-alive" for `Physics`, or a class; each receives the four
            arguments above. An instance keeps its own settings, which those arguments must not contradict.
        objective: an `Objective` that replaces the squared RGBA error, or "any-rotation" for `AnyRotation`.
        morphogen: add two input channels with each cell's row and column, scaled to [−1, 1].

    Attributes:
        picture: the target image, (4, target_size, target_size).
        target: that image centered in the grid.
    """

    wound_families = tuple(FAMILIES)
    dimensions = 2

    def __init__(
        self,
        *,
        target: Any = "gecko",
        target_size: int = 24,
        grid_size: int | Sequence[int] = 32,
        channels: int = 16,
        start: Start = "target",
        seed_cell: Sequence[int] | None = None,
        seed_points: int | Sequence[Sequence[int]] = 1,
        angle: float | str = 0,
        seed_heading: bool = False,
        damage: Damage = "disc",
        wound_step: int = 16,
        fire_rate: float = 0.5,
        max_update: float = 1.0,
        torus: bool = False,
        state_noise: float = 0,
        physics: PhysicsSource = "growing",
        objective: Objective | str | None = None,
        morphogen: bool = False,
    ) -> None:
        spatial_shape = self._check_grid_size(grid_size)
        self.target_size = check_int("target_size", target_size, 1, max(spatial_shape))
        self.shape = check_shape((check_int("channels", channels, VISIBLE, MAX_CHANNELS), *spatial_shape))
        self.start = self._check_start(start)
        if seed_cell is not None:
            self.seed_cell = self._check_seed_cell(seed_cell)
        self.damage = check_damage(damage)
        self.wound_step = check_int("wound_step", wound_step, 1, 10**9)

        settings = {"fire_rate": fire_rate, "max_update": max_update, "torus": torus, "state_noise": state_noise}
        self.physics = make_physics(physics, **settings)
        if self.physics is physics:
            overrides = {name: value for name, value in settings.items() if value != DEFAULT_PHYSICS_SETTINGS[name]}
            check_settings_match(self.physics, overrides)

        self.inputs = _make_coordinates(spatial_shape) if check_choice("morphogen", morphogen, (False, True)) else None
        self.input_channels = 0 if self.inputs is None else len(self.inputs)
        self.picture = self._load_one(target)
        self.target = center_in_grid(self.picture, spatial_shape)
        self.anatomy = TargetGeometry(self.target, self.target_size)

        self.seed_points = self._check_seed_points(seed_points)
        self.seed_heading = check_choice("seed_heading", seed_heading, (False, True))
        if self.seed_heading:
            check_int("`channels`, with `seed_heading`,", channels, HEADING + 1, MAX_CHANNELS)
        self.angle = self._check_angle(angle)
        if objective is not None:
            self.objective = self._check_objective(objective)

    def load(self, source: Any, size: int | None = None, *, background: str | None = None) -> Any:
        """Load `source` as arrays that this task class accepts as `target`. `size` defaults to `target_size`."""
        return load_target(source, self.target_size if size is None else size, background=background)

    def _load_one(self, source: Any) -> Grids:
        return load_target(source, self.target_size)

    @property
    def portable_target(self) -> Any:
        """The `target` that recreates this task without its source files."""
        return self.picture

    def _check_grid_size(self, size: int | Sequence[int]) -> list[int]:
        if np.shape(size) not in ((), (self.dimensions,)):
            raise ValueError(f"`grid_size` must be an integer or {self.dimensions} integers, got {size!r}")
        spatial_shape: Any = size if np.ndim(size) else [size] * self.dimensions
        return [check_int("grid_size", side, 3, MAX_GRID_SIZE) for side in spatial_shape]

    def _check_start(self, start: Start) -> Start:
        if isinstance(start, str):
            return check_choice("start", start, ("target", "seed"))
        return start if callable(start) else check_states("start", start, self.shape).copy()

    def _check_seed_cell(self, cell: Sequence[int]) -> tuple[int, ...]:
        if np.shape(cell) != (self.dimensions,):
            axes = "(row, column)" if self.dimensions == 2 else "(x, y, z)"
            raise ValueError(f"`seed_cell` must be {axes}, got {cell!r}")
        pairs = zip(cell, self.shape[1:], strict=True)
        return tuple(check_int("each index of `seed_cell`", index, 0, side - 1) for index, side in pairs)

    def _check_seed_points(self, points: int | Sequence[Sequence[int]]) -> IndexArray:
        max_count = max(1, self.shape[0] - VISIBLE)
        name = "the number of `seed_points`, which is limited by the hidden channels,"
        if np.ndim(points) == 0:
            count = check_int(name, points, 1, max_count)
            if count == 1:
                return np.zeros((1, self.dimensions), np.intp)
            return seeding.select_seed_points(self.target, self.seed_cell, count, _SEED_SPREAD * self.target_size)
        offsets = np.array(points)
        if offsets.dtype.kind not in "iu" or offsets.shape[1:] != (self.dimensions,):
            raise ValueError(f"`seed_points` must be a count or offsets of {self.dimensions} integers, got {points!r}")
        check_int(name, len(offsets), 1, max_count)
        seeding.make_seed_grid(self.shape, offsets + self.seed_cell)  # Raises for a point outside the grid.
        return offsets

    def _check_angle(self, angle: float | str) -> float | str:
        if isinstance(angle, str):
            check_choice("`angle`, if it is a string,", angle, ("random",))
        elif check_float("angle", angle, -360, 360) == 0:
            return 0
        self._check_rotatable()
        return angle

    def _check_objective(self, objective: Objective | str) -> Objective:
        if isinstance(objective, str):
            check_choice("`objective`, if it is a string,", objective, ("any-rotation",))
            self._check_rotatable()
            return AnyRotation(self.seed_cell)
        if not isinstance(objective, Objective):
            raise ArgumentTypeError(f"`objective` must be an Objective instance or 'any-rotation', got {objective!r}")
        return objective

    def _check_rotatable(self) -> None:
        if self.dimensions != 2:
            raise ValueError(f"`angle` and 'any-rotation' require two dimensions, got {self.dimensions}")
        check_rotation_fits(self.target, self.seed_cell)

    @functools.cached_property
    def seed_cell(self) -> tuple[int, ...]:
        """The grid index of the seed."""
        return seeding.find_seed_cell(self.target)

    def start_grid(self, start: str = "target", angle: float = 0) -> Grids:
        """Return the grid (C, H, W) for `start`, which is "target" or "seed", rotated by `angle`."""
        if start == "target":
            return self._as_state(self._rotate_target(angle))
        offsets = rotate_offsets(self.seed_points.T.astype(float), angle).T if angle else self.seed_points
        grid = seeding.make_seed_grid(self.shape, offsets + self.seed_cell)
        if self.seed_heading:
            heading = (angle / 180 + 1) % 2 - 1
            grid[HEADING] = heading * grid.any(0)
        return grid

    def _as_state(self, target: Grids) -> Grids:
        grid = np.zeros(self.shape, np.float32)
        grid[:VISIBLE] = target
        return grid

    def _rotate_target(self, angle: float) -> Grids:
        return rotate_image(self.target, angle, self.seed_cell) if angle else self.target

    def draw(self, rng: Generator) -> Setup:
        angle = rng.uniform(0, 360) if isinstance(self.angle, str) else self.angle
        target = self._rotate_target(angle)
        return Setup(self.draw_start(target, rng, angle), target, self.inputs)

    def draw_start(self, target: Grids, rng: Generator, angle: float = 0) -> Grids:
        """Return the initial grid of an episode with `target`."""
        if isinstance(self.start, str):
            return self._as_state(target) if self.start == "target" else self.start_grid("seed", angle)
        return self.start(target.copy(), rng) if callable(self.start) else self.start

    def draw_for_training(self, rng: Generator) -> Setup:
        setup = self.draw(rng)
        # Recovery from large damage requires growth, so half of the setups start from a seed even if episodes do not.
        if isinstance(self.start, str) and rng.integers(2) and setup.target is self.target:
            return setup._replace(grid=self.start_grid("seed"))
        return setup

    def draw_named_wound(self, name: str, target: Grids, rng: Generator) -> BoolArray:
        # A subclass can draw targets other than `self.target`.
        if np.array_equal(target, self.target):
            return draw_family(name, self.anatomy, rng)
        return draw_family(name, _get_geometry(target.tobytes(), target.dtype, target.shape, self.target_size), rng)

    def frames(self, grids: Grids, targets: Grids) -> Frame:
        return render_on_white(grids)

    def check_trainable(self) -> None:
        for target in [goal.target for goal in self.goals] or [self.target]:
            if isinstance(self.start, str) and type(self.physics) is GrowingPhysics and not self.physics.torus:
                seeding.check_growable(target)
            for damage_type in self.damage:
                self.draw_wound([damage_type], target, np.random.default_rng(0))


@functools.lru_cache(8)
def _get_geometry(target_bytes: bytes, dtype: np.dtype, shape: tuple[int, ...], size: int) -> TargetGeometry:
    """Return the geometry of a target, such as a goal's. Computing it takes longer than sampling a mask."""
    return TargetGeometry(np.frombuffer(target_bytes, dtype).reshape(shape), size)


def _make_coordinates(spatial_shape: Sequence[int]) -> Grids:
    axes = [np.linspace(-1, 1, side, dtype=np.float32) for side in spatial_shape]
    return np.stack(np.meshgrid(*axes, indexing="ij"))
