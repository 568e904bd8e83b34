"""The locality test, which checks that an agent is a local rule and does not simply write the target.

A rule is local if a cell's update depends only on that cell's inputs. The inputs and updates of some cells are sampled
from every scored call. The inputs are later inserted at other positions, in grids that contain nothing else from the
episode, and a copy of the agent made before scoring must return the same updates. Detecting these grids does not help
an agent, because it has to reproduce the updates that earned its score.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nca_envs.checks import check_array, check_int
from nca_envs.grid.task import Task
from nca_envs.interfaces import Agent, Grids, IndexArray, RecurrentState

MAX_RADIUS = 3
MAX_LONG_RANGE_INPUTS = 8
# One cell is sampled per grid in a call's batch, but at least this many.
_MIN_SAMPLES_PER_CALL = 8
# The samples are checked whenever this many have accumulated.
_SAMPLE_BUFFER_SIZE = 2048
# The number of random positions tried for a sample before a new grid is started.
_PLACEMENT_ATTEMPTS = 12
# A different summation order changes the rounding.
_TOLERANCE = 1e-4

_STATE_FAULT = "it keeps a state outside the grid"
_POSITION_FAULT = "two cells with the same inputs make different updates"
_NONLOCAL_FAULT = "a cell's update depends on cells outside its receptive field, on other grids, or on the call order"


def get_declared_receptive_field(agent: Agent) -> tuple[int, list[list[int]]]:
    """Return the agent's `radius` and its `long_range_pairs` of (target, source) flat cell indices."""
    pairs = np.asarray(getattr(agent, "long_range_pairs", ()), np.int64).reshape(-1, 2)
    return getattr(agent, "radius", 1), pairs.tolist()


class ReceptiveFields:
    """The cells that each cell of a grid may perceive, as row-major flat indices.

    Attributes:
        inputs: for each cell, the cells of its patch followed by its long-range sources.
        equivalent_cells: for each cell, those with the same patch clipping at the edges and as many sources.
    """

    def __init__(
        self, spatial_shape: Sequence[int], radius: int, sources: Sequence[Sequence[int]], *, torus: bool = False
    ) -> None:
        offsets = np.array(list(np.ndindex(*[2 * radius + 1] * len(spatial_shape)))) - radius
        self.inputs: list[IndexArray] = []
        self.equivalent_cells: list[list[int]] = []
        cells_by_signature: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        for cell, position in enumerate(np.ndindex(*spatial_shape)):
            neighbors = (offsets + position) % spatial_shape if torus else offsets + position
            inside = ((neighbors >= 0) & (neighbors < spatial_shape)).all(1)
            patch = np.ravel_multi_index(tuple(neighbors[inside].T), spatial_shape)
            self.inputs.append(np.array([*patch, *sources[cell]], np.intp))
            equivalent_cells = cells_by_signature[inside.tobytes(), len(sources[cell])]
            equivalent_cells.append(cell)
            self.equivalent_cells.append(equivalent_cells)


class _Sample(NamedTuple):
    """One cell's inputs in a scored call, of shape (channels, inputs), and its update."""

    cell: int
    perceived: np.ndarray
    update: np.ndarray


class LocalityChecker:
    """An agent wrapper that forwards calls unchanged and tests them for locality. Score it, then call `find_fault`.

    Args:
        agent: the agent, before its first call.
        task: the task on which it is scored.
        radius: its declared perception radius.
        pairs: its long-range connections, as (target, source) flat cell indices.
    """

    def __init__(self, agent: Agent, task: Task, radius: int, pairs: Sequence[Sequence[int]]) -> None:
        self.unchecked_agent = agent
        self._agent_copy = _copy_if_possible(agent)
        self._update_shape = tuple(task.shape)
        self._spatial_shape = self._update_shape[1:]
        self._samples: list[_Sample] = []
        self._fault: str | None = None
        # Unseeded, or an agent could be local in only the sampled cells. No metric depends on this generator.
        self._rng = np.random.default_rng()

        sources = _list_sources_by_cell(pairs, math.prod(self._spatial_shape))
        if not 0 <= radius <= MAX_RADIUS or max(map(len, sources)) > MAX_LONG_RANGE_INPUTS:
            self._fault = f"it exceeds a radius of {MAX_RADIUS} or {MAX_LONG_RANGE_INPUTS} long-range inputs per cell"
        else:
            self._receptive_fields = ReceptiveFields(self._spatial_shape, radius, sources, torus=task.physics.torus)

    def predict(
        self, observation: Any, state: RecurrentState = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the wrapped agent's action for a batch of grids."""
        row = self._rng.integers(len(observation))
        grid = observation[row].copy()  # The agent may write into its argument.
        action, next_state = self.unchecked_agent.predict(
            observation, state, episode_start, deterministic=deterministic
        )
        updates = check_array("the agent's action", action, (len(observation), *self._update_shape))
        if self._fault is None and next_state is not None:
            self._fault = _STATE_FAULT
        if self._fault is None:
            self._record_samples(grid, updates[row], max(len(observation), _MIN_SAMPLES_PER_CALL))
        if len(self._samples) >= _SAMPLE_BUFFER_SIZE:
            self._check_samples()
        return updates, next_state

    def find_fault(self) -> str | None:
        """Return how the calls so far violate locality with the declared receptive field, or None."""
        self._check_samples()
        return self._fault

    def _record_samples(self, grid: Grids, update: Grids, count: int) -> None:
        perceived = grid.reshape(len(grid), -1)
        updates = update.reshape(len(update), -1)
        # Equal probability mass goes to all cells, to nonzero cells, and to cells in proportion to their update.
        probabilities = np.ones(perceived.shape[1]) / perceived.shape[1]
        for weights in (perceived[: len(updates)].any(0), np.abs(updates).max(0)):
            if weights.any():
                probabilities += weights / weights.sum(dtype=np.float64)
        for cell in self._rng.choice(len(probabilities), count, p=probabilities / probabilities.sum()).tolist():
            self._samples.append(
                _Sample(cell, perceived[:, self._receptive_fields.inputs[cell]], updates[:, cell].copy())
            )

    def _check_samples(self) -> None:
        # Shuffle, so that the copy cannot infer the episode step from the order.
        pending = [self._samples[index] for index in self._rng.permutation(len(self._samples))]
        self._samples = []
        while pending and self._fault is None:
            grid, samples_by_cell = self._fill_grid(pending)
            replayed = self._predict_with_copy(grid)[:, list(samples_by_cell)].T
            samples = list(samples_by_cell.values())
            matches = _compare_updates(replayed, np.stack([sample.update for sample in samples]))
            if not matches.all():
                first = int(matches.argmin())
                self._fault = self._classify_fault(samples[first], list(samples_by_cell)[first])

    def _fill_grid(self, pending: list[_Sample]) -> tuple[np.ndarray, dict[int, _Sample]]:
        """Move samples from `pending` into a grid (channels, cells). Return it and the samples by their new cell."""
        shape = (len(pending[-1].perceived), len(self._receptive_fields.inputs))
        # A rule that uses a global statistic fails on the random or on the zero background.
        grid = self._rng.random(shape, np.float32) if self._rng.integers(2) else np.zeros(shape, np.float32)
        occupied = np.zeros(shape[1], bool)
        samples_by_cell: dict[int, _Sample] = {}
        while pending:
            sample = pending[-1]
            new_cell = self._insert_sample(sample, grid, occupied, allow_original_cell=not samples_by_cell)
            if new_cell is None:
                break
            samples_by_cell[new_cell] = pending.pop()
        return grid, samples_by_cell

    def _insert_sample(
        self, sample: _Sample, grid: np.ndarray, occupied: np.ndarray, *, allow_original_cell: bool
    ) -> int | None:
        """Write the inputs of `sample` around an unoccupied equivalent cell. Return that cell, or None."""
        equivalent_cells = self._receptive_fields.equivalent_cells[sample.cell]
        candidates = [
            equivalent_cells[int(fraction * len(equivalent_cells))]
            for fraction in self._rng.random(_PLACEMENT_ATTEMPTS).tolist()
        ]
        if allow_original_cell:
            candidates.append(sample.cell)
        for new_cell in candidates:
            inputs = self._receptive_fields.inputs[new_cell]
            if not occupied[inputs].any():
                grid[:, inputs] = sample.perceived
                # A source may be inside the patch, and one cell cannot hold two values.
                if np.array_equal(grid[:, inputs], sample.perceived):
                    occupied[inputs] = True
                    return new_cell
        return None

    def _predict_with_copy(self, grid: np.ndarray) -> np.ndarray:
        """Return the copy's updates (channels, cells) for one grid (channels, cells)."""
        batch = grid.reshape(1, len(grid), *self._spatial_shape)
        action, _ = self._agent_copy.predict(batch, None, np.zeros(1, bool), deterministic=True)
        return np.reshape(action, (self._update_shape[0], -1))

    def _classify_fault(self, sample: _Sample, new_cell: int) -> str:
        """Return why `sample` got another update at `new_cell`, by replaying it alone there and at its own cell."""
        replayed = []
        for cell in (sample.cell, new_cell):
            grid = np.zeros((len(sample.perceived), len(self._receptive_fields.inputs)), np.float32)
            grid[:, self._receptive_fields.inputs[cell]] = sample.perceived
            replayed.append(self._predict_with_copy(grid)[:, cell])
        original, moved = replayed
        return (
            _POSITION_FAULT
            if _compare_updates(original, sample.update) and not _compare_updates(moved, original)
            else _NONLOCAL_FAULT
        )


def _compare_updates(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the updates along the last axis are equal within `_TOLERANCE`."""
    return np.asarray(np.isclose(first, second, rtol=_TOLERANCE, atol=_TOLERANCE).all(-1))


def _list_sources_by_cell(pairs: Sequence[Sequence[int]], cell_count: int) -> list[list[int]]:
    sources: list[list[int]] = [[] for _ in range(cell_count)]
    for pair in pairs:
        if len(pair) != 2:
            raise ValueError(f"a long-range pair must be (target, source), got {pair!r}")
        target, source = (check_int("each cell of a long-range pair", cell, 0, cell_count - 1) for cell in pair)
        sources[target].append(source)
    return sources


def _copy_if_possible(agent: Agent) -> Agent:
    """Return a deep copy, or `agent` itself if it cannot be copied, as with a compiled model or a connection."""
    try:
        return copy.deepcopy(agent)
    except (TypeError, ValueError, RuntimeError, copy.Error):
        return agent
