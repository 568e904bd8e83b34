"""The base classes of update rules: torch modules that act in the grid envs and have a differentiable rollout."""

import copy
import inspect
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nca_envs.checks import check_float, check_int
from nca_envs.grid.physics import MAX_STATE, Physics, dilate_mask
from nca_envs.grid.task import MAX_CHANNELS
from nca_envs.interfaces import RecurrentState
from nca_envs.morphogenesis.physics import GrowingPhysics, PhysicsSource, make_physics

from ..kernels.backend import Backend, select_backend
from ..kernels.tables import find_occupied_cells, gather_all_cells, gather_cells, scatter_rows, to_channels_first
from ..record import Record
from . import fixed_mask_rollout, sparse_rollout
from .rollout import Rollout, to_device_generator


class Rule(nn.Module):
    """An update rule. Subclasses define `forward`, from grids (B, channels, *spatial) to every cell's update.

    Args:
        channels: the number of channels that a cell observes: its state, then any inputs from its task.
        max_update: the env's bound on updates, to which `predict` clips.

    Attributes:
        input_channels: the number of trailing channels that are inputs. Updates for them are discarded.
        torus: whether the env has periodic boundaries, in which case a `LocalRule`'s patches wrap around.
        dimensions: the number of spatial dimensions of the env's grids.
        record: the env that the rule was trained on, and its training history.
    """

    input_channels = 0
    torus = False
    dimensions = 2
    _physics: Physics | None = None
    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        rule = super().__new__(cls)
        vars(rule)["_given"] = args, kwargs
        return rule

    def __init_subclass__(cls) -> None:
        # An inherited `settings` would describe the parent's constructor.
        if "__init__" in vars(cls) and "settings" not in vars(cls):
            cls.settings = Rule.settings  # type: ignore[method-assign]

    def __init__(self, channels: int = 16, *, max_update: float = MAX_STATE) -> None:
        super().__init__()
        self.channels = check_int("channels", channels, 1, 2 * MAX_CHANNELS)
        self.max_update = max_update
        self.record = Record()

    def settings(self) -> dict[str, Any]:
        """Return the constructor kwargs that `save` stores. By default, those that the constructor received."""
        args, kwargs = self._given
        return bind_constructor_kwargs(type(self), args, kwargs)

    @property
    def state_channels(self) -> int:
        return self.channels - self.input_channels

    @property
    def max_update(self) -> float:
        """The bound to which `predict` clips updates. Assigning it also sets the bound of `physics`."""
        return vars(self)["max_update"]  # SB3 zips pickle it under this key.

    @max_update.setter
    def max_update(self, max_update: float) -> None:
        vars(self)["max_update"] = check_float("max_update", max_update, 0, 2 * MAX_STATE, above=True)
        if self._physics is not None:
            self._physics = self._physics.with_settings(max_update=max_update)

    @property
    def physics(self) -> Physics:
        """The physics that `rollout` uses by default: that of the rule's env, or else `default_physics()`.

        Assigning a physics also sets `torus` and `max_update`. A class receives the current settings.
        """
        return self.default_physics() if self._physics is None else self._physics.with_settings(torus=self.torus)

    @physics.setter
    def physics(self, source: PhysicsSource) -> None:
        self._physics = physics = self._make_physics(source)
        self.torus = physics.torus
        self.max_update = physics.max_update

    def with_physics(self, physics: PhysicsSource) -> Self:
        """Return this rule under `physics`: a copy that shares its weights, or itself if nothing differs.

        The rule's `max_update` is part of its output, so it is unchanged, and `rollout` clips to the lower of the two
        bounds, as an env does for `predict`. A class receives the settings of the current physics.
        """
        physics = self._make_physics(physics)
        physics = physics.with_settings(max_update=min(physics.max_update, self.max_update))
        if physics.matches(self.physics) and physics.torus == self.torus:
            return self
        rule = copy.copy(self)
        rule._physics = physics
        rule.torus = physics.torus
        return rule

    def default_physics(self) -> Physics:
        """Return the physics of a rule that was never trained for an env, nor assigned one."""
        return GrowingPhysics(max_update=self.max_update, torus=self.torus)

    def _make_physics(self, source: PhysicsSource) -> Physics:
        return source if isinstance(source, Physics) else make_physics(source, **self.physics.get_settings())

    def predict(
        self, observation: Any, state: RecurrentState = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        """Return every cell's update, for one observation or a batch, as SB3's models do. The env samples firing."""
        array = np.require(observation, np.float32, ["C", "W"])
        is_unbatched = array.ndim == self.dimensions + 1
        grids = torch.from_numpy(array[None] if is_unbatched else array).to(next(self.parameters()))
        self._check_shape(grids.shape)
        if self.training:
            self.eval()
        with torch.no_grad():
            updates = self._compute_clipped_updates(grids)[:, : self.state_channels].float().cpu().numpy()
        return updates[0] if is_unbatched else updates, None

    def _compute_clipped_updates(self, grids: Tensor) -> Tensor:
        return self(grids).clip(-self.max_update, self.max_update)

    def rollout(
        self,
        grid: Tensor,
        steps: int,
        *,
        physics: PhysicsSource | None = None,
        inputs: Tensor | None = None,
        fire_rate: float | None = None,
        fire: Tensor | None = None,
        noise: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return `grid` after `steps` steps, differentiably.

        Args:
            grid: the states, (B, C, H, W). Here and below, a 3-D rule has a third spatial axis.
            steps: the number of steps.
            physics: an instance, or a class, which receives the settings of `self.physics`. By default, `self.physics`.
            inputs: the read-only channels (B, I, H, W) that a task supplies.
            fire_rate: a firing probability that overrides the physics' `fire_rate`.
            fire: fixed boolean fire masks, (steps, B, 1, H, W).
            noise: fixed standard normal samples for the physics' state noise, (steps, B, C, H, W).
            generator: samples `fire` and `noise` where they are None. By default, torch's global generator.
        """
        if inputs is None:
            if self.input_channels:
                raise ValueError(f"`input_channels` is {self.input_channels}, so you must give `inputs`, got None")
            inputs = grid[:, :0]
        self._check_shape((*grid.shape[:1], sum(grid.shape[1:2]) + sum(inputs.shape[1:2]), *grid.shape[2:]))
        if inputs.shape[:1] + inputs.shape[2:] != grid.shape[:1] + grid.shape[2:]:
            raise ValueError(
                f"`inputs` must match `grid` {tuple(grid.shape)} but for axis 1, got {tuple(inputs.shape)}"
            )
        check_int("steps", steps, 0, 10**7)
        fire_shape = (steps, grid.shape[0], 1, *grid.shape[2:])
        if fire is not None and fire.shape != fire_shape:
            raise ValueError(f"`fire` must have shape {fire_shape}, got {tuple(fire.shape)}")
        physics = self.physics if physics is None else self._make_physics(physics)
        if fire_rate is not None:
            physics = physics.with_fire_rate(fire_rate)
        if noise is not None and noise.shape != (steps, *grid.shape):
            raise ValueError(f"`noise` must have shape {(steps, *grid.shape)}, got {tuple(noise.shape)}")
        if noise is not None and not physics.state_noise:
            raise ValueError("`noise` requires a physics with `state_noise` above 0, got 0")
        generator = to_device_generator(grid, generator)
        return self._run_rollout(Rollout(grid, inputs, steps, physics, fire, noise, generator))

    def _run_rollout(self, rollout: Rollout) -> Tensor:
        return rollout.run_reference(lambda observation, fire: self(observation))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) < self.dimensions + 2 or shape[1] != self.channels:
            axes = ", ".join("DHW"[-self.dimensions :])
            raise ValueError(f"`grid` must have shape (B, {self.channels}, {axes}), got {tuple(shape)}")


class LocalRule(Rule):
    """A rule that reads only a cell's 3×3 patch, so it can skip empty cells. Subclasses define `update`."""

    def update(self, states: Tensor, patches: Tensor) -> Tensor:
        """Return the updates (N, C) of N cells.

        `states[patches]` is (N, 9, C): each cell's patch, row by row. In three dimensions it is (N, 27, C).
        """
        raise NotImplementedError

    def forward(self, grid: Tensor, where: Tensor | None = None) -> Tensor:
        """Return every cell's update. With a mask `where` (B, 1, H, W), the update is zero outside the mask."""
        if where is None or not self._can_skip_cells(grid):
            _, states, patches = gather_all_cells(grid, torus=self.torus)
            updates = to_channels_first(self.update(states, patches).reshape(grid.shape[0], *grid.shape[2:], -1))
            return updates if where is None else updates * where
        cells, states, patches = gather_cells(grid, where, torus=self.torus)
        rows = self.update(states, patches)
        return scatter_rows(rows, cells, rows.new_zeros(1, rows.shape[1]), _get_output_shape(grid, rows.shape[1]))

    def _can_skip_cells(self, grids: Tensor) -> bool:
        return select_backend(grids) is Backend.NUMBA

    def _compute_clipped_updates(self, grids: Tensor) -> Tensor:
        if not self._can_skip_cells(grids):
            return super()._compute_clipped_updates(grids)
        # All cells with an empty patch have the same update, so one extra patch of zeros represents them.
        cells, states, patches = gather_cells(grids, find_occupied_cells(grids, torus=self.torus), torus=self.torus)
        rows = self.update(states, F.pad(patches, (0, 0, 0, 1))).clip(-self.max_update, self.max_update)
        return scatter_rows(rows[:-1], cells, rows[-1:], _get_output_shape(grids, rows.shape[1]))

    def _run_rollout(self, rollout: Rollout) -> Tensor:
        if rollout.physics.torus != self.torus:
            raise ValueError(
                f"`physics.torus` must equal the rule's torus={self.torus}, got {rollout.physics.torus}; "
                "call rule.with_physics(physics).rollout(...), or set the rule's `torus`"
            )
        return self._run_local_rollout(rollout)

    def _run_local_rollout(self, rollout: Rollout) -> Tensor:
        if sparse_rollout.can_run(rollout):
            return sparse_rollout.run(self.update, rollout)
        if type(self).forward is LocalRule.forward and fixed_mask_rollout.can_run(rollout):
            return fixed_mask_rollout.run(self.update, rollout)

        def update_where_needed(observation: Tensor, fire: Tensor) -> Tensor:
            if rollout.physics.has_kernels and self._can_skip_cells(observation):
                # A dead cell's update is discarded, but its alpha decides whether a living neighbor survives.
                alive = rollout.physics.alive(observation, rollout.inputs)
                fire = fire & dilate_mask(alive, self.dimensions, torus=self.torus)
            return self(observation, fire)

        return rollout.run_reference(update_where_needed)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        super()._check_shape(shape)
        if len(shape) != self.dimensions + 2:
            raise ValueError(f"`grid` must have {self.dimensions} spatial dimensions, got shape {tuple(shape)}")


def _get_output_shape(grids: Tensor, channels: int) -> torch.Size:
    return torch.Size([len(grids), channels, *grids.shape[2:]])


def bind_constructor_kwargs(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments by name. Scalar defaults are included, since the class may be edited later."""
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    bound = signature.bind(None, *args, **kwargs).arguments
    arguments: dict[str, Any] = {}
    for name, parameter in list(signature.parameters.items())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= bound.get(name, {})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            # `*args` is forwarded to the parent, whose first parameter is `channels`.
            arguments |= bind_constructor_kwargs(cls.__mro__[1], bound[name], {}) if name in bound else {}
        elif name in bound:
            arguments[name] = bound[name]
        elif isinstance(parameter.default, bool | int | float | str | None):
            arguments[name] = parameter.default
    return arguments
