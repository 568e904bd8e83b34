"""Generation and search of perfect mazes. A maze is a mask (H, W) of its open cells, and a cell is a flat index."""

from collections import deque

import numpy as np
from numpy.random import Generator

from ..interfaces import BoolArray


def generate_maze(size: int, rng: Generator, *, branch_probability: float = 0) -> BoolArray:
    """Return the open cells of a perfect maze of odd side `size`, in a ring of walls: (`size` + 2, `size` + 2).

    A randomized depth-first search connects the nodes, which are the cells whose row and column are odd. With
    `branch_probability`, a step continues from a random node of the stack instead of the top, which adds junctions.
    """
    side = size + 2
    unvisited = {row * side + column for row in range(1, side, 2) for column in range(1, side, 2)}
    # The search visits each node once and pops it once.
    samples = iter(rng.random((2 * len(unvisited), 3)).tolist())
    start_row, start_column = 2 * rng.integers(side // 2, size=2) + 1
    stack = [int(start_row * side + start_column)]
    unvisited.remove(stack[0])
    open_cells = stack.copy()
    while unvisited:
        branch_sample, stack_sample, direction_sample = next(samples)
        index = int(stack_sample * len(stack)) if branch_sample < branch_probability else -1
        node = stack[index]
        offsets = [offset for offset in (-side, -1, 1, side) if node + 2 * offset in unvisited]
        if not offsets:
            del stack[index]
            continue
        offset = offsets[int(direction_sample * len(offsets))]
        stack.append(node + 2 * offset)
        unvisited.remove(stack[-1])
        open_cells += node + offset, stack[-1]
    is_open = np.zeros((side, side), bool)
    is_open.flat[open_cells] = True
    return is_open


def find_path(is_open: BoolArray, start: int, end: int) -> list[int]:
    """Return the cells from `start` to `end`, both included, by a breadth-first search of a maze in a ring of walls."""
    width = is_open.shape[1]
    flat_is_open = is_open.ravel().tolist()
    next_cells = {end: end}
    queue = deque([end])
    while start not in next_cells:
        cell = queue.popleft()
        for neighbor in (cell - width, cell - 1, cell + 1, cell + width):
            if flat_is_open[neighbor] and neighbor not in next_cells:
                next_cells[neighbor] = cell
                queue.append(neighbor)
    path = [start]
    while path[-1] != end:
        path.append(next_cells[path[-1]])
    return path
