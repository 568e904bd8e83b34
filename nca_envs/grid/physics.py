"""Grid physics: the fire mask, the alive mask and the state bounds.

Grids are (B, C, *spatial_shape) and masks (B, 1, *spatial_shape). The code runs on NumPy arrays in envs and on torch
tensors under backpropagation, so it uses only operations that both support.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..checks import check_choice, check_float
from ..interfaces import Array, BoolArray, Grids, Metrics

MAX_STATE = 32.0
# The methods of `Physics` that the fixed-mask rollout reimplements or assumes.
_STEP_METHODS = ("alive", "fires", "step", "perturb", "advance", "extinct")


def dilate_mask(mask: Array, dimensions: int = 2, *, torus: bool = False) -> Array:
    """Dilate `mask` by one cell, diagonals included. With `torus`, the dilation wraps around the edges."""
    for axis in range(dimensions):
        trailing = (slice(None),) * axis
        earlier = (..., slice(None, -1), *trailing)
        later = (..., slice(1, None), *trailing)
        dilated = mask | mask  # Copies both arrays and tensors.
        dilated[later] |= mask[earlier]
        dilated[earlier] |= mask[later]
        if torus:
            dilated[..., 0, *trailing] |= mask[..., -1, *trailing]
            dilated[..., -1, *trailing] |= mask[..., 0, *trailing]
        mask = dilated
    return mask


def add_update(states: Array, update: Array, max_update: float) -> Array:
    """Add `update`, clipped to ±`max_update`, to `states`, and clip the sum to ±`MAX_STATE`."""
    return (states + update.clip(-max_update, max_update)).clip(-MAX_STATE, MAX_STATE)


def step_living(grid: Array, update: Array, fire: Array, alive: Callable[[Array], Array], max_update: float) -> Array:
    """Add `update` where `fire` is set, and clear the cells that are not `alive` both before and after."""
    changed = add_update(grid, update * fire, max_update)
    return changed * (alive(grid) & alive(changed))


class Physics:
    """Every cell is alive, and fires at random. Subclass it and override `alive`, `fires` or `step` to change that.

    Args:
        fire_rate: the probability that a cell applies its update in a step.
        max_update: the bound to which updates are clipped. States are clamped to ±32.
        torus: wrap around the edges. Otherwise the grid is zero-padded.
        state_noise: the standard deviation of the Gaussian noise that each step adds to every nonzero cell.
    """

    def __init__(
        self, *, fire_rate: float = 0.5, max_update: float = MAX_STATE, torus: bool = False, state_noise: float = 0
    ) -> None:
        self.torus = bool(check_choice("torus", torus, (False, True)))
        self.state_noise = check_float("state_noise", state_noise, 0, MAX_STATE)
        self.fire_rate = check_float("fire_rate", fire_rate, 0, 1, above=True)
        self.max_update = check_float("max_update", max_update, 0, 2 * MAX_STATE, above=True)

    def alive(self, grids: Array, inputs: Array) -> Array:
        """Return the mask of the cells that may be nonzero. `inputs` (B, I, *spatial_shape) are the task's inputs."""
        return abs(grids[:, :1]) >= 0

    def fires(self, chances: Array, grids: Array, inputs: Array) -> Array:
        """Return the fire mask. `chances` (B, 1, *spatial_shape) holds one uniform sample per cell."""
        return chances < self.fire_rate

    def step(self, grids: Array, updates: Array, fire: Array, inputs: Array) -> Array:
        """Return the next grids. This is the reference implementation, and is differentiable on tensors."""
        return step_living(grids, updates, fire, lambda states: self.alive(states, inputs), self.max_update)

    def perturb(self, grids: Array, normals: Array) -> Array:
        """Return `grids` plus state noise, from the standard normal samples `normals`. Called after each step."""
        nonzero = (grids != 0).any(1)[:, None]
        return (grids + self.state_noise * normals * nonzero).clip(-MAX_STATE, MAX_STATE)

    def advance(self, grids: Grids, updates: Grids, fire: BoolArray, inputs: Grids) -> None:
        """Apply `step` in place. Envs call this."""
        grids[:] = self.step(grids, updates, fire, inputs)

    def extinct(self, grids: Grids) -> BoolArray:
        """Return the mask (B,) of the grids that can never change again, whose episodes terminate."""
        return np.zeros(len(grids), bool)

    def figures(self, grids: Grids) -> Metrics:
        """Return extra metrics for `info`."""
        return {}

    @property
    def has_kernels(self) -> bool:
        """Whether this is exactly `GrowingPhysics`, which has its own kernels."""
        return False

    @property
    def has_fixed_mask(self) -> bool:
        """Whether this is the step of `Physics` under an alive mask that ignores the states, which has a fast path."""
        base = FixedMaskPhysics if isinstance(self, FixedMaskPhysics) else Physics
        return all(getattr(type(self), name) is getattr(base, name) for name in _STEP_METHODS)

    def get_settings(self) -> dict[str, Any]:
        """Return `fire_rate`, `max_update`, `torus` and `state_noise`, by name."""
        return {name: getattr(self, name) for name in ("fire_rate", "max_update", "torus", "state_noise")}

    def with_settings(self, **settings: Any) -> Self:
        """Return this physics with some of its four settings replaced: a copy, or itself if none differs."""
        changes = {name: value for name, value in settings.items() if value != getattr(self, name)}
        if not changes:
            return self
        validated = Physics(**changes)
        changed = copy.copy(self)
        for name in changes:
            setattr(changed, name, getattr(validated, name))
        return changed

    def matches(self, other: object) -> bool:
        """Return whether `other` has the same class and attributes. Attributes other than scalars must be identical."""
        if type(other) is not type(self) or vars(other).keys() != vars(self).keys():
            return False
        pairs = ((value, vars(other)[name]) for name, value in vars(self).items())
        return all(a is b or (np.isscalar(a) and np.isscalar(b) and a == b) for a, b in pairs)

    def with_fire_rate(self, fire_rate: float) -> Self:
        """Return a copy with a different `fire_rate`."""
        changed = copy.copy(self)
        changed.fire_rate = check_float("fire_rate", fire_rate, 0, 1)
        return changed

    def with_state_noise(self, state_noise: float) -> Self:
        """Return a copy with a different `state_noise`."""
        changed = copy.copy(self)
        changed.state_noise = check_float("state_noise", state_noise, 0, MAX_STATE)
        return changed


class FixedMaskPhysics(Physics):
    """The task's inputs decide which cells are alive, such as a maze's open cells. Rollouts skip the other cells.

    It takes the arguments of `Physics`. A subclass keeps the fast path if it overrides only `get_alive_mask`.
    """

    def get_alive_mask(self, inputs: Array) -> Array:
        """Return the alive mask (B, 1, *spatial_shape). By default, a cell is alive if its first input is positive."""
        if not inputs.shape[1]:
            raise ValueError("FixedMaskPhysics reads its mask from the first input channel, got input_channels=0")
        return inputs[:, :1] > 0

    def alive(self, grids: Array, inputs: Array) -> Array:
        return self.get_alive_mask(inputs)
