"""A training env that rewards each firing cell for approaching a blueprint: its target color and position code."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from ..checks import check_array, check_choice, check_float, check_int
from ..episode_env import Info
from ..grid.episodes import GridEpisodes
from ..grid.physics import add_update
from ..grid.task import Task
from ..interfaces import BoolArray, Grids, IndexArray
from ..morphogenesis.dynamics import ALPHA, LIFE_THRESHOLD
from ..morphogenesis.task import PictureTask
from .batch import Batch, EnvSource
from .cells import Cells, require_grid_task
from .sb3 import TrainingVecEnv

# At 0.5, one update within ±1 can turn any position code into any other.
_AMPLITUDE = 0.5
_SHORTEST_PERIOD = 4
# The ratio of the longest nested period to the image's size. The gap keeps a stray cell beyond one edge of the image
# from having the code of the opposite edge, from which a second organism would grow.
_PERIOD_MARGIN = 1.2
# A grid is reset once its solid cells outside the target exceed this fraction of the target's area. Cells with a wrong
# position code are indistinguishable from correct ones, and would train the rule to blur its output.
_MAX_STRAY_FRACTION = 0.06
_SOLID_ALPHA = 0.3
# Enough to make an empty cell mature, but not solid.
_STRAY_ALPHA = 0.2
_CELLS_PER_STEP = 512
# Added to each sampling weight, so that a cell whose patch equals the blueprint can still act.
_MIN_WEIGHT = 1e-3


def encode_positions(spatial_shape: Sequence[int], periods: Sequence[float]) -> Grids:
    """Return, for each period and then each axis, the cosine and sine of every cell's offset from the center."""
    offsets = [index - side // 2 for index, side in zip(np.indices(spatial_shape), spatial_shape, strict=True)]
    waves = [wave(2 * np.pi * axis / period) for period in periods for axis in offsets for wave in (np.cos, np.sin)]
    return (_AMPLITUDE * np.reshape(waves, (-1, *spatial_shape))).astype(np.float32)


def compute_nested_periods(size: int) -> tuple[int, int, int]:
    """Return three periods for an image of `size` cells. Each is a multiple of the next, and the first exceeds `size`.

    They work like the digits of a number: each period only has to tell apart a few repetitions of the next. Different
    positions therefore have distant codes, and a small error in a code does not turn it into that of another position.
    """
    repetitions = max(4, math.ceil(_PERIOD_MARGIN * size / _SHORTEST_PERIOD))
    middle_factor = math.isqrt(repetitions)
    middle_period = middle_factor * _SHORTEST_PERIOD
    return math.ceil(repetitions / middle_factor) * middle_period, middle_period, _SHORTEST_PERIOD


class BlueprintVecEnv(TrainingVecEnv):
    """A vector env with `CellVecEnv`'s spaces, whose slots are reassigned to firing cells at each step. Use `gamma=0`.

    A cell observes only its patch, but the reward also requires a position code in its first hidden channels. The rule
    learns to infer the code from the neighbors, and the color from the code.

    Each living cell that fires occupies `tries` slots. An action's reward is the mean distance to the blueprint over
    the cell's actions, minus its own distance, so no critic is needed. The mean action is applied. The grids step once
    all their firing cells have acted.

    Args:
        env_id: a morphogenesis or pattern id, or a `Task`.
        n_grids: the number of grids.
        slots: the number of env slots, a multiple of `tries`. By default, 2,048, or those of 512 cells if `tries` is
            None.
        tries: the number of actions sampled per cell. None is one more than an action has channels, which
            `SimplexPolicy` requires.
        periods: the position code's periods, in cells. Each takes two hidden channels per axis. By default, 3/4 and
            3/16 of the grid's side, or none if the task has input channels other than a goal.
        nested_periods: make `compute_nested_periods` the default of `periods`, if the task has enough channels.
        wound_every: the steps between repeated damage; 0 for only the env's own damage.
        acting_fraction: the fraction of the firing cells that act. They are sampled in proportion to the largest
            distance to the blueprint in their patch, so fewer slots go to finished regions. The others do not change.
        stray_probability: on an image task, the probability that an applied update also adds 0.2 to alpha. The cells
            beyond the outline then come alive, and the rule learns to keep them empty.
        **kwargs: passed to `gym.make`.

    Attributes:
        coaching: the probability that a cell's update is replaced by the blueprint's (teacher forcing). Early in
            training, this keeps the grids in informative states.
        update_noise: the standard deviation of the Gaussian noise that is added to each applied update.
        max_distance: an update is moved toward the blueprint's until the new state is within this distance of it.
        grid_steps: the total number of steps over all grids.
    """

    def __init__(
        self,
        env_id: EnvSource,
        n_grids: int = 24,
        *,
        slots: int | None = None,
        tries: int | None = 4,
        periods: Sequence[float] | None = None,
        nested_periods: bool = False,
        wound_every: int = 0,
        acting_fraction: float = 1,
        stray_probability: float = 0,
        **kwargs: Any,
    ) -> None:
        batch = Batch[GridEpisodes].make(env_id, n_grids, **kwargs)
        self.task = require_grid_task(batch)
        channels, *spatial_shape = self.task.shape
        visible_channels = len(self.task.draw(np.random.default_rng(0))[1])
        check_choice("nested_periods", nested_periods, (False, True))
        if periods is None:
            periods = _compute_default_periods(self.task, channels - visible_channels, nested=nested_periods)
        code = encode_positions(spatial_shape, [check_float("each of periods", period, 2, 10**4) for period in periods])
        self._code_by_cell = code.reshape(len(code), math.prod(spatial_shape)).T.copy()
        required_channels = visible_channels + len(code)
        if required_channels > channels:
            raise ValueError(f"`periods`={periods} requires {required_channels} channels, got {channels}")
        self.cells = Cells(batch, active_channels=required_channels)

        if slots is None:
            slots = 2048 if tries is not None else _CELLS_PER_STEP * (required_channels + 1)
        self.tries = tries = required_channels + 1 if tries is None else check_int("tries", tries, 2, 1024)
        if check_int("slots", slots, tries, 65_536) % tries:
            raise ValueError(f"`slots` must be a multiple of `tries` ({tries}), got {slots}")
        self._cells_per_step = slots // tries
        self.wound_every = check_int("wound_every", wound_every, 0, 10**9)
        self.acting_fraction = check_float("acting_fraction", acting_fraction, 0, 1, above=True)
        self.stray_probability = check_float("stray_probability", stray_probability, 0, 1)
        self.coaching = 0.0
        self.update_noise = 0.0
        self.max_distance = math.inf
        self.grid_steps = 0
        # Allocating these at every step would trigger the garbage collector, which then takes a third of the time.
        self._empty_infos: list[Info] = [{} for _ in range(slots)]
        super().__init__(batch, slots, self.cells.observation_space, self.cells.action_space)

    def reset(self) -> np.ndarray:
        self._reset_batch()
        self._rng = self.batch.rngs[0].spawn(1)[0]
        # Stagger the first episodes' time limits, so that the grids cover all stages of an episode.
        self.batch.time_limits[:] = np.ceil(np.linspace(0, self.batch.limit, self.batch.count + 1)[1:])
        self._queue_firing_cells()
        return self._observe()

    def _queue_firing_cells(self) -> None:
        """Queue the living cells that fire, repeating some to fill the last step's slots."""
        episodes = self.batch.episodes
        self._fire = episodes.draw_fire()
        self._updates = np.zeros_like(episodes.grids)
        alive = episodes.alive()
        firing = np.flatnonzero(self._fire & alive)
        if self.acting_fraction < 1:
            firing = self._sample_acting_cells(firing, np.flatnonzero(alive))
        firing = self._rng.permutation(firing if len(firing) else [0])
        step_count = math.ceil(len(firing) / self._cells_per_step)
        self._queue = np.resize(firing, step_count * self._cells_per_step)

    def _sample_acting_cells(self, firing: IndexArray, living: IndexArray) -> IndexArray:
        """Sample `acting_fraction` of `firing` without replacement, rounded up to fill the last step's slots."""
        count = math.ceil(self.acting_fraction * len(firing) / self._cells_per_step) * self._cells_per_step
        if count >= len(firing):
            return firing
        grid_indices, flat_indices = np.divmod(living, self.cells.cells_per_grid)
        states = _flatten_spatial(self.batch.episodes.grids)[grid_indices, : self.cells.active_channels, flat_indices]
        distances = np.zeros((self.batch.count, self.cells.cells_per_grid), np.float32)
        distances.flat[living] = _compute_norms(states - self._get_blueprint(grid_indices, flat_indices))
        weights = self.cells.compute_patch_maxima(distances, firing) + _MIN_WEIGHT
        # The smallest keys are a weighted sample without replacement (Efraimidis and Spirakis, 2006).
        keys = self._rng.standard_exponential(len(firing)) / weights
        return firing[np.argpartition(keys, count)[:count]]

    def _get_blueprint(self, grid_indices: IndexArray, flat_indices: IndexArray) -> Grids:
        colors = _flatten_spatial(self.batch.episodes.targets)[grid_indices, :, flat_indices]
        return np.hstack([colors, self._code_by_cell[flat_indices]])

    def _observe(self) -> Grids:
        patches = self.cells.observe(self._queue[: self._cells_per_step])
        by_neighbor = patches.reshape(len(patches), -1, patches.shape[-1])
        self._states = by_neighbor[:, by_neighbor.shape[1] // 2, : self.cells.active_channels]
        return np.concatenate([patches] * self.tries)

    def step_wait(self) -> VecEnvStepReturn:
        used = self.cells.active_channels
        tries = check_array("the actions", self._actions, (self.num_envs, used)).reshape(self.tries, -1, used)
        cell_indices, self._queue = np.split(self._queue, [self._cells_per_step])
        grid_indices, flat_indices = np.divmod(cell_indices, self.cells.cells_per_grid)
        goals = self._get_blueprint(grid_indices, flat_indices)

        distances = _compute_norms(add_update(self._states, tries, self.task.physics.max_update) - goals)
        rewards = (distances.mean(0) - distances).ravel()

        updates = self._compute_applied_updates(tries.mean(0), goals - self._states)
        _flatten_spatial(self._updates)[grid_indices, :used, flat_indices] = updates
        infos = self._empty_infos.copy()
        if not len(self._queue):
            self._step_grids(infos)
        return self._observe(), rewards, np.zeros(self.num_envs, bool), infos

    def _compute_applied_updates(self, updates: Grids, blueprint_updates: Grids) -> Grids:
        """Return `updates` (cells, channels) after `max_distance`, `coaching`, `update_noise` and strays."""
        if self.max_distance < math.inf:
            errors = updates - blueprint_updates
            scales = self.max_distance / np.maximum(_compute_norms(errors), self.max_distance)
            updates = blueprint_updates + scales[:, None] * errors
        coached = self._rng.random((len(updates), 1)) < self.coaching
        updates = np.where(coached, blueprint_updates, updates)
        if self.update_noise:
            updates += self.update_noise * self._rng.standard_normal(updates.shape, np.float32)
        if self.stray_probability and isinstance(self.task, PictureTask):
            updates[self._rng.random(len(updates)) < self.stray_probability, ALPHA] += _STRAY_ALPHA
        return updates

    def _step_grids(self, infos: list[Info]) -> None:
        """Step the grids, and write the final infos of finished episodes to the first entries of `infos`."""
        self.batch.record_rewards(self.batch.episodes.step(self._updates, self._fire))
        self.grid_steps += self.batch.count
        done = np.logical_or(*self.batch.get_done_masks())
        if isinstance(self.task, PictureTask):  # Only an image target has an outline to overgrow.
            done |= self._get_overgrown_mask()
        if self.task.damage and self.wound_every:
            self._repeat_damage(~done)
        if done.any():
            final_infos = self._autoreset(done)[: len(infos)]
            infos[: len(final_infos)] = final_infos
        self._queue_firing_cells()

    def _get_overgrown_mask(self) -> BoolArray:
        episodes = self.batch.episodes
        body = _flatten_spatial(episodes.targets)[:, ALPHA] > LIFE_THRESHOLD / 2
        strays = (_flatten_spatial(episodes.grids)[:, ALPHA] > _SOLID_ALPHA) & ~body
        return strays.sum(1) > _MAX_STRAY_FRACTION * body.sum(1)

    def _repeat_damage(self, is_running: BoolArray) -> None:
        episodes = self.batch.episodes
        elapsed = episodes.steps - self.task.wound_step
        for env_index in np.flatnonzero(is_running & (elapsed > 0) & (elapsed % self.wound_every == 0)):
            damage_mask = self.task.draw_wound(self.task.damage, episodes.targets[env_index], self._rng)
            episodes.wound(damage_mask, np.array([env_index]))


def _compute_default_periods(task: Task, hidden_channels: int, *, nested: bool) -> Sequence[float]:
    if task.input_channels > len(task.goals):  # The inputs give the position.
        return ()
    grid_size = max(task.shape[1:])
    nested_periods = compute_nested_periods(task.target_size if isinstance(task, PictureTask) else grid_size)
    if nested and 2 * len(task.shape[1:]) * len(nested_periods) <= hidden_channels:
        return nested_periods
    return [max(_SHORTEST_PERIOD, scale * grid_size) for scale in (3 / 4, 3 / 16)]


def _flatten_spatial(grids: Grids) -> Grids:
    """Return a view (B, C, cells)."""
    return grids.reshape(*grids.shape[:2], -1)


def _compute_norms(vectors: Grids) -> Grids:
    """Return the Euclidean norms along the last axis."""
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors))
