"""A batch of episodes of a task. The single env steps one; the vector envs and evaluation step many."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from ..frames import Frame
from ..interfaces import BoolArray, Float64Array, Grids, IndexArray, Metrics
from . import scoring
from .task import DamageType, Setup, Task, stack_setups


class GoalOverrides(NamedTuple):
    """Each episode's goal index before and after `switch_step`. None samples it at random."""

    first: IndexArray | None = None
    second: IndexArray | None = None


_RANDOM_GOALS = GoalOverrides()
# The measurements in `GridEpisodes.info` that are not specific to a task's objective.
GENERIC_METRICS = ("error", "score", "alive", "recovery")


class GridEpisodes:
    """One episode per generator in `rngs`, starting from `task.draw` or from `grids`.

    Attributes:
        grids: the cells' states, (B, C, *spatial_shape).
        targets: the target of each grid, (B, T, *spatial_shape).
        inputs: the read-only input channels, (B, I, *spatial_shape).
        goals: the index of each episode's current goal, if the task has goals.
        steps: each episode's step count.
        empty_errors: each episode's error for an empty grid.
        cell_rewards: each cell's term of the last step's reward, (B, *spatial_shape), if the objective has cell errors.
    """

    def __init__(
        self, task: Task, rngs: Sequence[Generator], grids: Grids | None = None, goals: GoalOverrides = _RANDOM_GOALS
    ) -> None:
        count = len(rngs)
        spatial_shape = task.shape[1:]
        self.task = task
        self.goals = np.zeros(count, np.intp)
        self._next_goals = np.zeros(count, np.intp)
        self.grids, self.targets, self.inputs = self._draw_setups(np.arange(count), rngs, goals)
        if grids is not None:
            self.grids[:] = grids
        self.steps = np.zeros(count, np.int64)
        self.empty_errors = np.zeros(count)
        self._reward_scales = np.zeros((count, *[1] * len(spatial_shape)))
        self._error_terms = np.zeros(
            (count, *spatial_shape) if task.objective.has_cell_errors else self._reward_scales.shape
        )
        self.cell_rewards = np.zeros_like(self._error_terms)

        self._fire_rngs: dict[int, Generator] = {}
        self._damage_seeds = np.zeros(count, np.int64)
        # Axis 1 grows to the channel count when a damage type selects channels.
        self._damage_masks = np.zeros((count, 1, *spatial_shape), bool)
        self._damage_pending = np.zeros(count, bool)
        self._errors_at_damage = np.zeros(count)
        # The idle baseline: the grids that zero actions lead to, and their errors before and after the damage.
        self._idle_grids = np.zeros_like(self.grids)
        self._idle_errors = np.zeros(count)
        self._final_idle_errors = np.zeros(count)
        self._init_episodes(np.arange(count), rngs)

    def restart(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        """Reset the episodes at `env_indices`, using `rngs[i]` for `env_indices[i]`."""
        setups = self._draw_setups(env_indices, rngs, _RANDOM_GOALS)
        self.grids[env_indices], self.targets[env_indices], self.inputs[env_indices] = setups
        self._init_episodes(env_indices, rngs)

    def _draw_setups(self, indices: IndexArray, rngs: Sequence[Generator], goals: GoalOverrides) -> tuple[Grids, ...]:
        task = self.task
        if not task.goals:
            return stack_setups(task, [task.draw(rng) for rng in rngs])
        goal_count = len(task.goals)
        setups: list[Setup] = []
        for env_index, rng in zip(indices.tolist(), rngs, strict=True):
            # Both are always sampled, so that overriding a goal leaves the rest of a seed's episode unchanged.
            first, offset = rng.integers([0, 1], [goal_count, max(goal_count, 2)])
            goal = first if goals.first is None else goals.first[env_index]
            next_goal = (goal + offset) % goal_count if goals.second is None else goals.second[env_index]
            self.goals[env_index], self._next_goals[env_index] = goal, next_goal
            setups.append(task.draw_with_goal(task.goals[goal], rng))
        return stack_setups(task, setups)

    def _init_episodes(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        for env_index, rng in zip(env_indices.tolist(), rngs, strict=True):
            fire_seed, self._damage_seeds[env_index] = self.task.draw_seeds(rng)
            self._fire_rngs[env_index] = np.random.default_rng(fire_seed)
        self.steps[env_indices] = 0
        self._errors_at_damage[env_indices] = np.nan
        self._idle_grids[env_indices] = self._clear_dead_cells(self.grids[env_indices], env_indices)
        self._update_errors(env_indices)
        self._draw_damage_masks(env_indices, self.task.damage)

    def _update_errors(self, env_indices: IndexArray) -> None:
        """Recompute the errors and reward scales, which depend on the targets."""
        objective = self.task.objective
        grids = self.grids[env_indices]
        targets = self.targets[env_indices]
        self._error_terms[env_indices] = objective.error_shares(grids, targets)
        empty_errors = _sum_cells(objective.error_shares(np.zeros(grids.shape, np.float32), targets))
        if not (empty_errors > 0).all():
            raise ValueError(f"the target must give an empty grid a positive error, got {empty_errors.min()}")
        self.empty_errors[env_indices] = empty_errors
        self._reward_scales.flat[env_indices] = 1 / objective.reward_units(empty_errors)
        self._idle_errors[env_indices] = _sum_cells(objective.error_shares(self._idle_grids[env_indices], targets))

    def _clear_dead_cells(self, grids: Grids, env_indices: IndexArray) -> Grids:
        """Return the result of a zero update: `grids` with the dead cells cleared."""
        return grids * self.task.physics.alive(grids, self.inputs[env_indices])

    def _draw_damage_masks(self, env_indices: IndexArray, damage: Sequence[DamageType]) -> None:
        self._damage_pending[env_indices] = bool(damage)
        self._damage_masks[env_indices] = False
        if damage:
            for env_index in env_indices:
                rng = np.random.default_rng(self._damage_seeds[env_index])
                mask = self.task.draw_wound(damage, self.targets[env_index], rng)
                if np.size(mask) > self._damage_masks[0].size:
                    self._damage_masks = self._damage_masks.repeat(self.task.shape[0], 1)
                self._damage_masks[env_index] = mask
        self._update_final_idle_errors(env_indices)

    def _update_final_idle_errors(self, env_indices: IndexArray) -> None:
        self._final_idle_errors[env_indices] = self._idle_errors[env_indices]
        if self._damage_masks[env_indices].any():
            damaged = self._idle_grids[env_indices] * ~self._damage_masks[env_indices]
            damaged = self._clear_dead_cells(damaged, env_indices)
            error_terms = self.task.objective.error_shares(damaged, self.targets[env_indices])
            self._final_idle_errors[env_indices] = _sum_cells(error_terms)

        # If the idle error is negligible, the score's baseline is the empty grid.
        unchanged = self._final_idle_errors[env_indices] == self._idle_errors[env_indices]
        perfect = self._idle_errors[env_indices] <= scoring.NEGLIGIBLE * self.empty_errors[env_indices]
        trivial_indices = env_indices[unchanged & perfect]
        self._final_idle_errors[trivial_indices] = self.empty_errors[trivial_indices]

    def set_goals(self, goals: IndexArray, env_indices: IndexArray | None = None) -> None:
        """Set the goal indices of the episodes at `env_indices` (default: all), and redraw any pending damage."""
        env_indices = np.arange(len(self.grids)) if env_indices is None else env_indices
        self.goals[env_indices] = goals
        for env_index in env_indices:
            _, self.targets[env_index], self.inputs[env_index] = self.task.goals[self.goals[env_index]]
        self._apply_new_targets(env_indices)

    def _switch_targets(self, env_indices: IndexArray) -> None:
        """Apply the change that is due at `switch_step`."""
        if self.task.goals:
            self.set_goals(self._next_goals[env_indices], env_indices)
            return
        setups = []
        for index in env_indices:
            rng = np.random.default_rng([self._damage_seeds[index], 1])
            switch = self.task.draw_switch(self.targets[index].copy(), self.inputs[index].copy(), rng)
            setups.append(Setup(self.grids[index], *(switch or Setup(*self.task.draw(rng))[1:])))
        _, self.targets[env_indices], self.inputs[env_indices] = stack_setups(self.task, setups)
        self._apply_new_targets(env_indices)

    def _apply_new_targets(self, env_indices: IndexArray) -> None:
        self._errors_at_damage[env_indices] = np.nan
        self._update_errors(env_indices)
        self._draw_damage_masks(env_indices[self._damage_pending[env_indices]], self.task.damage)
        self._update_final_idle_errors(env_indices)

    def branch(self, damage: Sequence[DamageType], *, visible_only: bool = False) -> Self:
        """Return a copy with the same fire masks, damaged now with the masks that `task.damage = damage` would give.

        `visible_only` leaves the channels without a target intact. The episodes must not have been damaged yet.
        """
        clone = copy.deepcopy(self, {id(self.task): self.task})
        clone._draw_damage_masks(np.arange(len(self.grids)), damage)
        if damage:
            masks = np.broadcast_to(clone._damage_masks, self.grids.shape).copy()
            if visible_only:
                masks[:, self.targets.shape[1] :] = False
            clone.wound(masks)
        clone._damage_pending[:] = False
        return clone

    def draw_fire(self) -> BoolArray:
        """Sample the next step's fire mask, (B, *spatial_shape). `step` calls this if `fire` is None."""
        uniforms = np.empty((len(self.grids), 1, *self.grids.shape[2:]), np.float32)
        for env_index, rng in self._fire_rngs.items():
            rng.random(dtype=np.float32, out=uniforms[env_index])
        return self.task.physics.fires(uniforms, self.grids, self.inputs)[:, 0]

    def step(self, updates: Grids, fire: BoolArray | None = None) -> Float64Array:
        """Apply `updates` (B, C, *spatial_shape) and any scheduled goal switch or damage, and return the rewards."""
        task = self.task
        if fire is None:
            fire = self.draw_fire()
        task.physics.advance(self.grids, updates, fire[:, None], self.inputs)
        if task.physics.state_noise:
            self._add_noise()
        return self._finish_steps(1)

    def count_steps_to_event(self, max_steps: int) -> int:
        """Return the number of steps, up to `max_steps`, after which the next switch or damage is applied."""
        gaps = [self.task.wound_step - self.steps[self._damage_pending]]
        if self.task.switch_step is not None:
            gaps.append(self.task.switch_step - self.steps)
        all_gaps = np.concatenate(gaps)
        return int(all_gaps[all_gaps > 0].min(initial=max_steps))

    def skip_steps(self, grids: Grids, step_count: int) -> Float64Array:
        """Adopt `grids` as the result of `step_count` steps, at most `count_steps_to_event`. Return their rewards."""
        self.grids[:] = grids
        return self._finish_steps(step_count)

    def _finish_steps(self, step_count: int) -> Float64Array:
        task = self.task
        self.steps += step_count
        self.cell_rewards = self._error_terms
        self._error_terms = task.objective.error_shares(self.grids, self.targets)
        self.cell_rewards -= self._error_terms
        self.cell_rewards *= self._reward_scales

        if task.switch_step is not None:
            (due,) = np.nonzero(self.steps == task.switch_step)
            if len(due):
                self._switch_targets(due)
        if task.damage:
            (due,) = np.nonzero(self._damage_pending & (self.steps == task.wound_step))
            if len(due):
                self.wound(self._damage_masks[due], due)
                self._damage_pending[due] = False
        return _sum_cells(self.cell_rewards)

    def _add_noise(self) -> None:
        physics = self.task.physics
        for env_index, rng in self._fire_rngs.items():
            grid = self.grids[env_index]
            if physics.has_kernels:
                # This physics adds no noise to empty cells, and sampling for them would dominate the step time.
                nonzero = grid.any(0)
                states = grid[:, nonzero][None]
                grid[:, nonzero] = physics.perturb(states, rng.standard_normal(states.shape, np.float32))[0]
            else:
                grid[:] = physics.perturb(grid[None], rng.standard_normal((1, *grid.shape), np.float32))[0]

    def wound(self, masks: BoolArray, env_indices: IndexArray | slice = slice(None)) -> None:
        """Zero the states under `masks`, (B, 1 or C, *spatial_shape). The new error is the baseline of `recovery`."""
        self.overwrite(np.where(masks, np.float32(0), self.grids[env_indices]), env_indices)
        self._errors_at_damage[env_indices] = self.errors[env_indices]

    def overwrite(self, grids: Grids, env_indices: IndexArray | slice = slice(None)) -> None:
        """Replace the states at `env_indices`. The next reward is relative to the new states."""
        self.grids[env_indices] = grids
        targets = self.targets[env_indices]
        self._error_terms[env_indices] = self.task.objective.error_shares(self.grids[env_indices], targets)

    @property
    def errors(self) -> Float64Array:
        """Each grid's error."""
        return _sum_cells(self._error_terms)

    def alive(self) -> BoolArray:
        """Return the alive mask, (B, *spatial_shape)."""
        return self.task.physics.alive(self.grids, self.inputs)[:, 0]

    def observe(self) -> Grids:
        """Return the states concatenated with the inputs."""
        return np.concatenate([self.grids, self.inputs], 1) if self.task.input_channels else self.grids.copy()

    def get_done_mask(self) -> BoolArray:
        return self.task.physics.extinct(self.grids)

    def frames(self) -> Frame:
        """Render the grids as (B, H, W, 3), with one pixel per cell in two dimensions."""
        return self.task.render(self.grids, self.targets, self.inputs)

    def info(self) -> Metrics:
        errors = self.errors
        metrics: Metrics = {"error": errors}
        metrics |= self.task.physics.figures(self.grids)
        for name, values in self.task.objective.figures(self.grids, self.targets).items():
            metrics[name] = np.asarray(values)
            if metrics[name].shape != errors.shape:
                raise ValueError(f"`figures` must return shape {errors.shape} for {name!r}, got {metrics[name].shape}")
        if "score" not in metrics:
            metrics["score"] = self._compute_scores(errors)
        if self.task.damage:
            # Recovery is 0 before the damage, not NaN, which would fail the determinism test of Gymnasium's checker.
            damaged = ~np.isnan(self._errors_at_damage)
            metrics["recovery"] = np.where(damaged, scoring.compute_gain(errors, self._errors_at_damage), 0.0)
            metrics["damaged"] = damaged
        if self.task.goals:
            metrics["goal"] = self.goals.copy()
        return metrics

    def _compute_scores(self, errors: Float64Array) -> Float64Array:
        idle_errors = self._final_idle_errors
        if self._damage_pending.any():
            # An extinct grid cannot recover, so it is scored as if the pending damage had been applied.
            pending = self._damage_pending & ~self.get_done_mask()
            idle_errors = np.where(pending, self._idle_errors, self._final_idle_errors)
        return scoring.compute_score(errors, idle_errors, self._final_idle_errors, self.empty_errors)


def _sum_cells(cell_values: Float64Array) -> Float64Array:
    return cell_values.reshape(len(cell_values), -1).sum(1)
