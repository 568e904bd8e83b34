"""A training env that estimates each action's local effect on the env's reward from twin rollouts."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from ..checks import check_array, check_float, check_int
from ..episode_env import Info
from ..grid.episodes import GridEpisodes
from ..grid.physics import dilate_mask
from ..grid.task import stack_setups
from ..interfaces import BoolArray, Grids, IndexArray
from ..jit import compiled
from ..jit.simd import LANES, load, load_partial, store, store_partial
from .batch import MAX_ELEMENTS, Batch, EnvSource
from .cells import Cells, require_grid_task
from .sb3 import TrainingVecEnv

Float32Array = NDArray[np.float32]

HIDDEN_CHANNELS = 4  # The default number of active hidden channels. Each adds variance to the others' credit.
# An episode is not extended if its error exceeds this fraction of an empty grid's: its remains would regrow at an
# offset, which no local rule can correct.
_MAX_EXTENDED_ERROR = 0.4
# The number of damage masks that start an extension is sampled uniformly from these values.
_MASK_COUNTS = (1, 1, 2, 3)
# The probability that an extension draws a training start instead. Recovery from large damage requires growth.
_GROWTH_START_PROBABILITY = 0.15
# The range of an extension's length, as fractions of the steps that the env's episode has after its damage.
_EXTENSION_FRACTIONS = (0.4, 0.9)


class _RoundStep(NamedTuple):
    """The data of one step that `TwinVecEnv.credits` needs."""

    cell_indices: IndexArray  # Each filled slot's flat index in `reward_differences`.
    reward_differences: Float32Array  # (twins, worlds, *spatial_shape): each cell's reward minus the control's.


class TwinVecEnv(TrainingVecEnv):
    """A vector env with `CellVecEnv`'s spaces, whose slots are reassigned at each step to the firing cells of twins.

    Each world is simulated `twins` times with common random numbers: the same state, fire mask and damage. Only the
    actions differ, so they cause any difference between the twins' rewards. The first twin is the control.

    `step` returns each cell's reward minus that of the same cell in the control. After a round of `horizon` steps,
    `credits()` adds each action's later effect on nearby cells. Every twin is then set to the control's state, and the
    next group of worlds runs a round.

    The first `filled` slots hold the control's living, firing cells, then the same cells of each other twin. The rest
    hold zeros, and their actions are ignored. `dones` is always False; the first infos report finished episodes.

    Args:
        env_id: the id of a grid env, or a `Task`.
        n_grids: the number of worlds in a round.
        twins: the number of copies of each world, including the control.
        horizon: the number of steps in a round.
        groups: the number of sets of `n_grids` worlds that alternate, to decorrelate successive rounds.
        discount: the discount factor per step.
        extend_probability: the probability that an episode with a low error is damaged again and extended at its time
            limit, which gives older and more damaged states. With 0, the episodes are exactly the env's.
        active_channels: the number of leading channels that a cell observes and updates; by default, visible + 4.
        capacity: the maximum number of firing cells per twin and step, over all `n_grids` worlds. Excess cells do not
            fire. The default suffices for fully alive grids.
        **kwargs: passed to `gym.make`.

    Attributes:
        filled: the number of slots in use in the latest observation.
        visible_channels: the number of leading channels that the reward depends on.
    """

    def __init__(
        self,
        env_id: EnvSource,
        n_grids: int = 4,
        *,
        twins: int = 8,
        horizon: int = 4,
        groups: int = 16,
        discount: float = 1.0,
        extend_probability: float = 0.0,
        active_channels: int | None = None,
        capacity: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_grids = check_int("n_grids", n_grids, 1, 256)
        self.twins = check_int("twins", twins, 2, 256)
        self.horizon = check_int("horizon", horizon, 1, 256)
        self.discount = check_float("discount", discount, 0, 1)
        self.extend_probability = check_float("extend_probability", extend_probability, 0, 1)
        batch = Batch[GridEpisodes].make(env_id, self.twins * self.n_grids, **kwargs)
        self.task = require_grid_task(batch)
        max_groups = max(1, MAX_ELEMENTS // (batch.count * batch.env.footprint))
        groups = check_int("groups", groups, 1, max_groups)
        # In each group, twin t of world w is episode `t * n_grids + w`.
        self._groups = deque(Batch(batch.env, batch.count, batch.limit, batch.spec) for _ in range(groups))

        self.visible_channels = len(self.task.draw(np.random.default_rng(0))[1])
        if active_channels is None:
            active_channels = min(self.task.shape[0], self.visible_channels + HIDDEN_CHANNELS)
        self.cells = Cells(batch, active_channels=active_channels)
        cell_count = self.n_grids * self.cells.cells_per_grid
        if capacity is None:
            # The number of firing cells has a standard deviation of at most sqrt(cell_count) / 2.
            capacity = min(cell_count, math.ceil(self.task.physics.fire_rate * cell_count + 2 * math.sqrt(cell_count)))
        self.capacity = check_int("capacity", capacity, 1, cell_count)

        self.filled = 0
        self._updates = np.zeros((batch.count, *self.task.shape), np.float32)
        self._round: list[_RoundStep] = []
        super().__init__(batch, self.twins * self.capacity, self.cells.observation_space, self.cells.action_space)

    def reset(self) -> np.ndarray:
        if any(self._options):
            raise ValueError(f"reset `options` must be empty for TwinVecEnv, got {set().union(*self._options)}")
        self._rng = np.random.default_rng(self._seeds[0])
        self._reset_seeds()
        for group in self._groups:
            # Equal seeds give a world's twins the same initial states and damage, in all episodes.
            seeds = self._rng.integers(2**62, size=self.n_grids)
            group.reset(np.tile(seeds, self.twins).tolist())
            # Stagger the first episodes' time limits, so that the worlds cover all stages of an episode.
            group.time_limits[: self.n_grids] = self._rng.integers(1, group.limit, self.n_grids, endpoint=True)
        self._round = []
        self._rotate_groups()
        return self._pad(self._observe())

    def step_wait(self) -> VecEnvStepReturn:
        actions = np.asarray(self._actions)
        if actions.shape != (self.num_envs, self.cells.active_channels):
            raise ValueError(
                f"the actions must have shape {(self.num_envs, self.cells.active_channels)}, got {actions.shape}"
            )
        observations, rewards, infos = self.step_filled(actions[: self.filled])
        infos += [{}] * (self.num_envs - len(infos))  # For speed, the other slots share one empty dict.
        return self._pad(observations), self._pad(rewards), np.zeros(self.num_envs, bool), infos[: self.num_envs]

    def step_filled(self, actions: Float32Array) -> tuple[Grids, Float32Array, list[Info]]:
        """Do what `step` does, without the cost of the empty slots. `actions` is (`filled`, channels).

        Returns the next step's filled observations, the reward of each action, and the finished episodes' infos.
        """
        episodes = self.batch.episodes
        actions = check_array("the actions", actions, (self.filled, self.cells.active_channels))
        _scatter_actions(actions, self._acting, self._updates.reshape(*self._updates.shape[:2], -1))
        self.batch.record_rewards(episodes.step(self._updates, np.concatenate([self._firing] * self.twins)))

        cell_rewards = self._split_twins(episodes.cell_rewards)
        reward_differences = (cell_rewards - cell_rewards[0]).astype(np.float32)
        rewards = reward_differences.take(self._acting)
        if len(self._round) == self.horizon:
            self._round = []
        self._round.append(_RoundStep(self._acting, reward_differences))

        # A world is reset with its twins when its control is done. Only the controls' infos are reported.
        terminated, truncated = (mask[: self.n_grids] for mask in self.batch.get_done_masks())
        done = terminated | truncated
        if self.extend_probability:
            for world in np.flatnonzero(truncated & ~terminated).tolist():
                done[world] = not self._try_extend_episode(world)
        infos = self._autoreset(np.tile(done, self.twins))[: done.sum()] if done.any() else []
        if len(self._round) == self.horizon:
            self._sync_twins()
            self._rotate_groups()
        return self._observe(), rewards, infos

    def _try_extend_episode(self, world: int) -> bool:
        """Sample whether to extend the episode of `world`. If so, damage its twins, raise its limit and return True."""
        episodes, task, rng = self.batch.episodes, self.task, self._rng
        if episodes.steps[world] < self.batch.limit:  # `reset` has lowered this limit to stagger the worlds.
            return False
        relative_error = episodes.errors[world] / episodes.empty_errors[world]
        if relative_error > _MAX_EXTENDED_ERROR or rng.random() >= self.extend_probability:
            return False
        twin_indices = slice(world, None, self.n_grids)
        has_damage = bool(task.damage) and task.wound_step < self.batch.limit
        recovery_steps = self.batch.limit - task.wound_step * has_damage
        extra_steps = math.ceil(rng.uniform(*_EXTENSION_FRACTIONS) * recovery_steps)
        if has_damage and (start := self._sample_growth_start(world)) is not None:
            episodes.overwrite(start, twin_indices)
            extra_steps = self.batch.limit
        elif has_damage:
            for _ in range(rng.choice(_MASK_COUNTS)):
                episodes.wound(task.draw_wound(task.damage, episodes.targets[world], rng), twin_indices)
        self.batch.time_limits[world] += extra_steps
        return True

    def _sample_growth_start(self, world: int) -> Grids | None:
        """Occasionally return a training start, such as a seed, from which the target of `world` has to be grown."""
        if self._rng.random() >= _GROWTH_START_PROBABILITY:
            return None
        episodes = self.batch.episodes
        grids, targets, inputs = stack_setups(self.task, [self.task.draw_for_training(self._rng)])
        is_same_goal = (targets[0] == episodes.targets[world]).all() and (inputs[0] == episodes.inputs[world]).all()
        error = self.task.objective.error_shares(grids, targets).sum()
        return grids[0] if is_same_goal and error > _MAX_EXTENDED_ERROR * episodes.empty_errors[world] else None

    def _pad(self, by_filled_slot: Float32Array) -> Float32Array:
        """Return `by_filled_slot` with zeros appended for the empty slots."""
        by_slot = np.zeros((self.num_envs, *by_filled_slot.shape[1:]), np.float32)
        by_slot[: len(by_filled_slot)] = by_filled_slot
        return by_slot

    @property
    def mid_round(self) -> bool:
        """Whether a round has begun and not ended."""
        return 0 < len(self._round) < self.horizon

    def credits(self) -> Float32Array:
        """Return each action's credit in the finished round, (horizon, slots). Raise a ValueError if it is unfinished.

        The credit is the cell's reward in that step plus the discounted rewards of its patch for the rest of the round,
        each minus the control's. More distant cells would add more variance than signal.
        """
        if len(self._round) != self.horizon:
            raise ValueError(f"`credits` requires a whole round of {self.horizon} steps, got {len(self._round)}")
        credits = np.zeros((self.horizon, self.num_envs), np.float32)
        future = np.zeros_like(self._round[0].reward_differences)
        for step in reversed(range(self.horizon)):
            cell_indices, reward_differences = self._round[step]
            totals = reward_differences + _sum_patches(future, torus=self.task.physics.torus)
            credits[step, : len(cell_indices)] = totals.take(cell_indices)
            future = self.discount * (reward_differences + future)
        return credits

    def _split_twins(self, by_episode: np.ndarray) -> np.ndarray:
        """Return a view (twins, worlds, ...)."""
        return by_episode.reshape(self.twins, self.n_grids, *by_episode.shape[1:])

    def _rotate_groups(self) -> None:
        """Make the next group of worlds the current batch."""
        self._groups.rotate()
        self.batch = self.cells.batch = self._groups[0]

    def _observe(self) -> Grids:
        """Sample the fire mask, and return the firing cells' patches."""
        episodes = self.batch.episodes
        controls = slice(self.n_grids)
        random_values = self._rng.random((self.n_grids, 1, *self.task.shape[1:]), np.float32)
        firing = self.task.physics.fires(random_values, episodes.grids[controls], episodes.inputs[controls])[:, 0]
        firing = firing & self._split_twins(episodes.alive()).any(0)
        excess = np.count_nonzero(firing) - self.capacity
        if excess > 0:
            firing.flat[self._rng.choice(np.flatnonzero(firing), excess, replace=False)] = False
        self._firing = firing
        self._acting = (firing.size * np.arange(self.twins)[:, None] + np.flatnonzero(firing)).ravel()
        self.filled = len(self._acting)

        if firing.ndim != 3 or self.task.physics.torus:
            return self.cells.observe(self._acting)
        patch_shape = self.cells.observation_space.shape
        patches = np.empty((self.filled, math.prod(patch_shape)), np.float32)
        _fill_patches(episodes.grids, episodes.inputs, firing, dilate_mask(firing), patches)
        return patches.reshape(self.filled, *patch_shape)

    def _sync_twins(self) -> None:
        """Copy each control's state to its twins."""
        episodes = self.batch.episodes
        controls = episodes.grids[: self.n_grids]
        episodes.overwrite(np.concatenate([controls] * (self.twins - 1)), slice(self.n_grids, None))


@compiled
def _fill_patches(grids: Grids, inputs: Grids, firing: BoolArray, patch_mask: BoolArray, patches: Float32Array) -> None:
    """Write what `Cells.observe` would return for the firing cells of every twin into the first rows of `patches`.

    The cells in `patch_mask` are first copied to a channels-last buffer, where a patch is three contiguous runs.
    """
    worlds, height, width = firing.shape
    depth = patches.shape[1] // 9
    channel_count = depth - inputs.shape[1]
    run_length = 3 * depth
    remainder = run_length % LANES
    whole_length = run_length - remainder
    padded = np.zeros((height + 2, (width + 2) * depth), np.float32)
    to_copy = [np.argwhere(plane).astype(np.uintp) for plane in patch_mask]
    to_fill = [np.argwhere(plane) for plane in firing]
    slot = 0
    for grid in range(len(grids)):
        copied = to_copy[grid % worlds]
        for cell in range(len(copied)):
            # Unsigned indices avoid Numba's check for negative indices.
            y = copied[cell, 0]
            x = copied[cell, 1]
            row = y + np.uintp(1)
            start = (np.intp(x) + 1) * depth
            for channel in range(channel_count):
                padded[row, np.uintp(start + channel)] = grids[grid, channel, y, x]
            for channel in range(channel_count, depth):
                padded[row, np.uintp(start + channel)] = inputs[grid, channel - channel_count, y, x]
        filled = to_fill[grid % worlds]
        for cell in range(len(filled)):
            top = filled[cell, 0]
            left = filled[cell, 1] * depth
            for down in range(3):
                # A masked store is several times slower on AMD processors, so only a run's remainder uses one.
                for offset in range(0, whole_length, LANES):
                    store(patches, slot, down * run_length + offset, load(padded, top + down, left + offset))
                if remainder:
                    values = load_partial(padded, top + down, left + whole_length, remainder)
                    store_partial(patches, slot, down * run_length + whole_length, remainder, values)
            slot += 1


@compiled
def _scatter_actions(actions: Float32Array, cells: IndexArray, updates: Float32Array) -> None:
    """Write `actions` (N, channels) into `updates` (B, C, cells)."""
    for slot, cell in enumerate(cells):
        grid, flat_index = divmod(cell, updates.shape[2])
        for channel in range(actions.shape[1]):
            updates[np.uintp(grid), channel, np.uintp(flat_index)] = actions[slot, channel]


def _sum_patches(by_cell: Float32Array, *, torus: bool) -> Float32Array:
    """Return the sum over each cell's patch, for `by_cell` (twins, worlds, *spatial_shape)."""
    for axis in range(2, by_cell.ndim):
        lines = by_cell.swapaxes(0, axis)
        sums = lines.copy("K")
        sums[1:] += lines[:-1]
        sums[:-1] += lines[1:]
        if torus:
            sums[0] += lines[-1]
            sums[-1] += lines[0]
        by_cell = sums.swapaxes(0, axis)
    return by_cell
