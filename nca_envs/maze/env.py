"""The env class of NCA/Maze-v0."""

from typing import Any

from ..checks import check_kwargs
from ..grid.env import GridEnv
from .task import MazeTask


class MazeEnv(GridEnv):
    """Mark the path between two endpoints of a generated maze. Only open cells hold a state.

    ## Action Space
    float32 (C, H, W), where H = W = `maze_size` + 2: each cell's update, clipped to ±32. An open cell adds its update
    with probability `fire_rate`, and states are clamped to ±32. Walls stay at 0.

    ## Observation Space
    float32 (C + 2, H, W): the states, then `is_open` and `is_endpoint`, which are 0 or 1. A positive channel 0 marks
    a cell as part of the path, which includes both endpoints.

    ## Rewards
    The decrease in the mean of max(0, 1 − y × channel 0)² over the open cells, where y is 1 on the path and −1
    elsewhere. The increases that damage and a moved endpoint cause are excluded. `info` has:

    - `solved`: whether exactly the path is marked. An episode that ends unsolved counts as a failure.
    - `score`: the marked fraction of the path, minus the marked fraction of the other open cells. It is 0 for marking
      no cell or every cell, and 1 only if `solved`.
    - `wrong_cells`, `error` and, with `damage`, `damaged` and `recovery`.

    ## Starting State
    Zero states, or the reset option `grid`, in a new perfect maze from a randomized depth-first search. The endpoints
    are two different open cells, sampled uniformly.

    ## Episode End
    Truncation after `episode_steps`, which follows the size: 200 steps at 9, 2,050 at 59 and 14,120 at 201. Episodes
    never terminate.

    ## Arguments
    The arguments of `MazeTask`, and `render_mode`.
    """

    task: MazeTask

    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        check_kwargs("a keyword of this env", settings, MazeTask)
        super().__init__(MazeTask(**settings), render_mode=render_mode)
        self.time_limit = self.task.episode_steps
