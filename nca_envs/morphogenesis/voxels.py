"""The task of growing, maintaining or repairing a voxel model."""

from collections.abc import Sequence
from typing import Any

from ..checks import check_kwargs
from ..frames import Frame
from ..interfaces import Grids
from .rendering import render_cubes
from .task import PictureTask
from .voxel_targets import VoxelSource, load_voxels

# The number of empty cells on each side of the model.
MARGIN = 3


class VoxelTask(PictureTask):
    """`PictureTask` in three dimensions. Grids are (C, X, Y, Z) with z upward, and a neighborhood is 3×3×3.

    The damage families keep their names: a disc is a ball, a band a slab, and a half-plane a half-space.

    Args:
        target: a source for `load_voxels`.
        target_size: the target's longest side, in cells. By default the model is not resampled.
        grid_size: the grid's side, or its three sides. By default, the target plus a margin of three cells.
        settings: the other arguments of `PictureTask`.

    Attributes:
        picture: the voxel target without the margin, (4, X, Y, Z).
    """

    dimensions = 3

    def __init__(
        self,
        *,
        target: VoxelSource = "turtle",
        target_size: int | None = None,
        grid_size: int | Sequence[int] | None = None,
        **settings: Any,
    ) -> None:
        check_kwargs("a keyword of this env", settings, PictureTask)
        volume = self.load(target, target_size)
        if grid_size is None:
            grid_size = [side + 2 * MARGIN for side in volume.shape[1:]]
        super().__init__(target=volume, target_size=max(volume.shape[1:]), grid_size=grid_size, **settings)

    def load(self, source: Any, size: int | None = None, *, background: str | None = None) -> Grids:
        if background is not None:
            raise ValueError(f"`background` must be None for a voxel model, got {background!r}")
        return load_voxels(source, size)

    def _load_one(self, source: Any) -> Grids:
        return source  # The constructor has loaded it.

    def frames(self, grids: Grids, targets: Grids) -> Frame:
        return render_cubes(grids)
