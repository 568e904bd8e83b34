"""Probes: recovery from disc damage under conditions outside training, and stability without damage."""

import copy
import math
from typing import Any

import numpy as np

from nca_envs.grid.task import Task
from nca_envs.morphogenesis.task import PictureTask

from ..runs.progress import make_progress_bar
from .recovery import RecoveryEvaluator, compute_residuals, record_errors

_DISC = ("disc",)
_DAMAGE_REPEATS = 5
_FIRE_RATES = (0.25, 1.0)
_NOISE_LEVELS = (0.01, 0.03)
# Damage during growth occurs at this multiple of `task.target_size` steps.
_GROWTH_STEPS_PER_CELL = 1 / 3
# No two angles differ by a multiple of 90 degrees, under which the grid is symmetric.
_ANGLES = range(0, 400, 50)
# The stress conditions use every seed. The other probes and the stability run use only this many.
_PROBE_EPISODES = 8
_STABILITY_EPISODES = 4
_STABILITY_POINTS = 120
_VISIBLE_ONLY = "visible channels only"


def run_probes(evaluator: RecoveryEvaluator, seeds: range, stability_steps: int, *, progress: bool) -> dict[str, Any]:
    """Return the `probes`, `repeated_wound_errors`, `stability` and any `turned_seeds` of a result."""
    probe_seeds = seeds[:_PROBE_EPISODES]
    conditions = _make_conditions(evaluator)
    stress_conditions = _make_stress_conditions(evaluator.task)
    probes: dict[str, Any] = {}
    with make_progress_bar("probes", len(conditions) + len(stress_conditions) + 2, shown=progress) as bar:
        for name, task in conditions.items():
            players = evaluator.make_players(probe_seeds, task)
            probes |= evaluator.measure_damages(players, {name: _DISC}, visible_only=name == _VISIBLE_ONLY)
            bar.update()
        for name, (task, damage_step) in stress_conditions.items():
            players = evaluator.make_players(seeds, task)
            probes |= evaluator.measure_damages(players, {name: _DISC}, damage_step=damage_step)
            bar.update()
        repeated_errors = _measure_repeated_damage(evaluator, probe_seeds) if probes else []
        bar.update()
        stability = _measure_stability(evaluator, seeds[:_STABILITY_EPISODES], stability_steps)
        bar.update()
    result = {"probes": probes, "repeated_wound_errors": repeated_errors, "stability": stability}
    if isinstance(evaluator.task, PictureTask) and evaluator.task.angle == "random":
        result["turned_seeds"] = _measure_rotated_seeds(evaluator, probe_seeds)
    return result


def _make_conditions(evaluator: RecoveryEvaluator) -> dict[str, Task]:
    task = evaluator.task
    conditions = {"as trained": task, _VISIBLE_ONLY: task}
    for rate in _FIRE_RATES:
        conditions[f"fire rate {rate:g}"] = _replace_attributes(task, physics=task.physics.with_fire_rate(rate))

    # An agent that declares a space, as SB3's policies do, has a fixed grid size. So does a custom task or start.
    resizable = not hasattr(evaluator.agent, "observation_space") and "task" not in evaluator.env_config.env_kwargs
    if resizable and isinstance(task, PictureTask) and isinstance(task.start, str):
        margins = np.array(task.shape[1:]) // 4
        spatial_shape = (task.shape[1:] + 2 * margins).tolist()
        seed_cell = (task.seed_cell + margins).tolist()
        larger_env = evaluator.env_config.make_env(grid_size=spatial_shape, seed_cell=seed_cell)
        size = spatial_shape[0] if len(set(spatial_shape)) == 1 else "×".join(map(str, spatial_shape))
        conditions[f"grid size {size}"] = larger_env.get_wrapper_attr("task")
    return conditions


def _make_stress_conditions(task: Task) -> dict[str, tuple[Task, int | None]]:
    """Return tasks in which rules often fail, each with its damage step, or None for the default."""
    conditions: dict[str, tuple[Task, int | None]] = {}
    if isinstance(task, PictureTask) and isinstance(task.start, str):
        damage_step = math.ceil(_GROWTH_STEPS_PER_CELL * task.target_size)
        conditions["during growth"] = _replace_attributes(task, start="seed"), damage_step
    for level in _NOISE_LEVELS:
        physics = task.physics.with_state_noise(level)
        conditions[f"state noise {level:g}"] = _replace_attributes(task, physics=physics), None
    return conditions


def _replace_attributes(task: Task, **attributes: object) -> Task:
    task_copy = copy.copy(task)
    vars(task_copy).update(attributes)
    return task_copy


def _measure_rotated_seeds(evaluator: RecoveryEvaluator, seeds: range) -> dict[str, Any]:
    """Return each undamaged episode's final residual, with the seed and the target rotated by each angle."""
    residuals_by_angle = []
    for angle in _ANGLES:
        residuals = []
        for player in evaluator.make_players(seeds, _replace_attributes(evaluator.task, angle=angle)):
            player.play(evaluator.episode_steps)
            residuals += compute_residuals(player).tolist()
        residuals_by_angle.append(residuals)
    return {"angles": list(_ANGLES), "residuals": residuals_by_angle}


def _measure_repeated_damage(evaluator: RecoveryEvaluator, seeds: range) -> list[float]:
    """Return the mean error after recovery from each of `_DAMAGE_REPEATS` consecutive disc damages."""
    all_rngs = (np.random.default_rng([seed, 1]) for seed in seeds)
    batch_errors = []
    for player in evaluator.make_players(seeds):
        episodes = player.episodes
        targets_and_rngs = [(target, next(all_rngs)) for target in episodes.targets]
        player.play(evaluator.damage_step)
        errors = []
        for _ in range(_DAMAGE_REPEATS):
            masks = [evaluator.task.draw_wound(_DISC, target, rng) for target, rng in targets_and_rngs]
            episodes.wound(np.stack(masks)[:, None])
            player.play(evaluator.recovery_steps)
            errors.append(episodes.errors)
        batch_errors.append(np.stack(errors, 1))
    return np.concatenate(batch_errors).mean(0).tolist()


def _measure_stability(evaluator: RecoveryEvaluator, seeds: range, steps: int) -> dict[str, Any]:
    sampled_steps = np.unique(np.geomspace(1, steps, _STABILITY_POINTS).round().astype(int)).tolist()
    errors = np.concatenate([record_errors(player, sampled_steps) for player in evaluator.make_players(seeds)])
    final_error = float(errors[:, -1].mean())
    return {"steps": sampled_steps, "errors": errors.tolist(), "final_error": final_error}
