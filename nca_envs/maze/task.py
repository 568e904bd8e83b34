"""The maze task: the open cells must mark the path between two endpoints."""

import numpy as np
from numpy.random import Generator

from ..checks import check_choice, check_int
from ..grid.physics import FixedMaskPhysics
from ..grid.task import MAX_CHANNELS, InputLayer, Setup, Task, check_shape
from ..interfaces import BoolArray, Grids
from ..morphogenesis.damage import FAMILIES, Damage, TargetGeometry, check_damage
from ..morphogenesis.dynamics import VISIBLE
from .layout import find_path, generate_maze
from .objective import PathObjective

MIN_MAZE_SIZE = 3
MAX_MAZE_SIZE = 501
ENDPOINT_COLOR = (20, 170, 90)
# The indices of the input channels.
IS_OPEN = 0
IS_ENDPOINT = 1

# In training, this fraction of the mazes has extra junctions, and this fraction has distant endpoints.
_BRANCHED_FRACTION = 0.5
_DISTANT_FRACTION = 0.6
_BRANCH_PROBABILITY = 0.5
_DISTANT_CANDIDATE_COUNT = 8


def compute_solution_steps(maze_size: int) -> int:
    """Return the number of steps that an episode allows for solving a maze.

    A signal advances by at most one cell per update, so 0.8 cells per step. The longest path of a generated maze has
    up to about 50 cells at size 9, 1,200 at 59 and 8,600 at 201, for which this returns 200, 2,050 and 14,120.
    """
    return maze_size * (maze_size + 80) // 4


class MazeTask(Task):
    """Mark the path between two endpoints of a perfect maze, in which one path joins any two open cells.

    Args:
        maze_size: the maze's side in cells, an odd number from 3 to 501. The grid adds a ring of walls.
        channels: the size of a cell's state: the path's channel, then the hidden channels.
        damage: None, a damage family, a function `(target, rng) -> mask`, or a list, of which each episode samples one.
            It erases states halfway through the episode. The families are placed on the path, and walls remain.
        move_endpoint: move one endpoint to another open cell halfway through the episode.
        fire_rate: the probability that a cell applies its update in a step.
        state_noise: the standard deviation of the Gaussian noise that each step adds to every nonzero cell.
        episode_steps: the time limit. By default `maze_size` × (`maze_size` + 80) ÷ 4, rounded down, and twice that
            with `damage` or `move_endpoint`.
    """

    input_channels = 2
    input_layers = (InputLayer("Walls", IS_OPEN), InputLayer("Endpoints", IS_ENDPOINT, "move", ENDPOINT_COLOR))
    objective = PathObjective()

    def __init__(
        self,
        *,
        maze_size: int = 9,
        channels: int = 8,
        damage: Damage = None,
        move_endpoint: bool = False,
        fire_rate: float = 0.8,
        state_noise: float = 0,
        episode_steps: int | None = None,
    ) -> None:
        self.maze_size = check_int("maze_size", maze_size, MIN_MAZE_SIZE, MAX_MAZE_SIZE)
        if self.maze_size % 2 == 0:
            raise ValueError(f"`maze_size` must be odd, because corridors and walls alternate, got {maze_size}")
        side = self.maze_size + 2
        self.shape = check_shape((check_int("channels", channels, 1, MAX_CHANNELS), side, side))
        self.physics = FixedMaskPhysics(fire_rate=fire_rate, state_noise=state_noise)
        self.damage = check_damage(damage)
        move_endpoint = check_choice("move_endpoint", move_endpoint, (False, True))
        phase_count = 2 if self.damage or move_endpoint else 1
        if episode_steps is None:
            episode_steps = phase_count * compute_solution_steps(self.maze_size)
        self.episode_steps = check_int("episode_steps", episode_steps, phase_count, 10**7)
        self.wound_step = self.episode_steps // 2
        self.switch_step = self.episode_steps // 2 if move_endpoint else None

    def draw(self, rng: Generator) -> Setup:
        return self._draw_setup(generate_maze(self.maze_size, rng), rng, candidate_count=1)

    def draw_for_training(self, rng: Generator) -> Setup:
        """Oversample long paths and junctions, which are rare in a small maze and certain in a large one."""
        branch_probability = _BRANCH_PROBABILITY if rng.random() < _BRANCHED_FRACTION else 0
        candidate_count = _DISTANT_CANDIDATE_COUNT if rng.random() < _DISTANT_FRACTION else 1
        is_open = generate_maze(self.maze_size, rng, branch_probability=branch_probability)
        return self._draw_setup(is_open, rng, candidate_count)

    def _draw_setup(self, is_open: BoolArray, rng: Generator, candidate_count: int) -> Setup:
        """Return the setup with the longest path among `candidate_count` uniformly sampled pairs of endpoints."""
        open_cells = np.flatnonzero(is_open)
        pairs = [rng.choice(open_cells, 2, replace=False).tolist() for _ in range(candidate_count)]
        path = max((find_path(is_open, *pair) for pair in pairs), key=len)
        return Setup(np.zeros(self.shape, np.float32), *_encode_maze(is_open, path))

    def draw_switch(self, target: Grids, inputs: Grids, rng: Generator) -> tuple[Grids, Grids]:
        """Move one of the endpoints to an open cell that is not an endpoint."""
        is_open, is_endpoint = inputs[IS_OPEN] > 0, inputs[IS_ENDPOINT] > 0
        kept_endpoint = _sample_cell(is_endpoint, rng)
        new_endpoint = _sample_cell(is_open & ~is_endpoint, rng)
        return _encode_maze(is_open, find_path(is_open, kept_endpoint, new_endpoint))

    def draw_named_wound(self, name: str, target: Grids, rng: Generator) -> BoolArray:
        path_image = (target > 0).astype(np.float32).repeat(VISIBLE, 0)
        return FAMILIES[name](TargetGeometry(path_image, self.maze_size), rng)


def _sample_cell(mask: BoolArray, rng: Generator) -> int:
    return int(rng.choice(np.flatnonzero(mask)))


def _encode_maze(is_open: BoolArray, path: list[int]) -> tuple[Grids, Grids]:
    """Return the target (1, H, W) and the inputs (2, H, W) of a maze whose solution is `path`."""
    target = np.where(is_open, np.float32(-1), np.float32(0))
    target.flat[path] = 1
    is_endpoint = np.zeros_like(is_open)
    is_endpoint.flat[[path[0], path[-1]]] = True
    return target[None], np.array([is_open, is_endpoint], np.float32)
