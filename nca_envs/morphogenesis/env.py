"""The env classes of the Regenerate, Grow, Persist, Regrow, Morph and Regenerate3D ids."""

from typing import Any

from ..checks import check_kwargs
from ..grid.env import GridEnv
from .morph import MorphTask
from .physics import check_settings_match, get_built_in_name
from .task import PictureTask
from .voxels import VoxelTask


class MorphogenesisEnv(GridEnv):
    """Grow, maintain or repair an RGBA image on a grid of cells. The agent is the cells' update rule.

    ## Action Space
    float32 (C, H, W): each cell's update, clipped to ±`max_update`. A cell adds its update with probability
    `fire_rate`, and states are clamped to ±32. A cell is zeroed unless its 3×3 neighborhood has an alpha above 0.1
    both before and after the update.

    ## Observation Space
    float32 (C, H, W): premultiplied RGBA, then the hidden channels. `morphogen=True` appends two coordinate channels.

    ## Rewards
    The decrease in mean squared RGBA error, divided by an empty grid's error. The increase that damage causes is
    excluded. `info` has `error`, `alive`, `score` and, with `damage`, `damaged` and `recovery` (0 before the damage).

    ## Starting State
    Set by `start`: the target with hidden channels 0, a seed cell with 1 in alpha and the hidden channels, or a custom
    grid. The reset option `grid` overrides it.

    ## Episode End
    Termination when the grid is empty. Truncation at the time limit.

    ## Arguments
    The arguments of `PictureTask`, and `render_mode`.
    """

    task: PictureTask
    task_class: type[PictureTask] = PictureTask

    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        check_kwargs("a keyword of this env", settings, self.task_class)
        super().__init__(self.task_class(**settings), render_mode=render_mode)
        self._has_physics_kwarg = "physics" in settings
        if settings.get("physics") is self.task.physics:
            # The task cannot tell a default from the same value that was passed explicitly.
            check_settings_match(self.task.physics, settings)

    @property
    def portable_kwargs(self) -> dict[str, object]:
        kwargs: dict[str, object] = {"target": self.task.portable_target}
        name = get_built_in_name(self.task.physics)
        if self._has_physics_kwarg and name is not None:
            kwargs |= {"physics": name, **self.task.physics.get_settings()}
        return kwargs


class MorphEnv(MorphogenesisEnv):
    """Grow one of several images, change it into another, and repair that. The physics is `MorphogenesisEnv`'s.

    ## Observation Space
    float32 (C + goals, H, W): the states, then a one-hot encoding of the current goal, then any coordinates.

    ## Rewards
    The decrease in mean squared RGBA error from the current goal, divided by an empty grid's error. The increases
    that damage and a goal switch cause are excluded. `info` also has `goal`, the current goal's index.

    ## Starting State
    A seed cell and a random goal, which changes to another at `switch_step`. The reset options `goal` and `next_goal`
    set them, by name or index. `env.unwrapped.set_goal` changes the goal at any time.

    ## Arguments
    The arguments of `MorphTask`, and `render_mode`.
    """

    task_class = MorphTask


class VoxelEnv(MorphogenesisEnv):
    """Grow, maintain or repair a voxel model: `MorphogenesisEnv` in three dimensions.

    ## Action Space
    float32 (C, X, Y, Z), with z upward: each cell's update, applied as in two dimensions with a 3×3×3 neighborhood.

    ## Observation Space
    float32 (C, X, Y, Z): premultiplied RGBA, then the hidden channels. `morphogen=True` appends three coordinates.

    ## Arguments
    The arguments of `VoxelTask`, and `render_mode`.
    """

    task_class = VoxelTask
