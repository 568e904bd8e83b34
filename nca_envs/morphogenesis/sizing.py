"""Env kwargs for another target size. Signals travel one cell per step, so a larger target needs more steps."""

from typing import Any

import gymnasium as gym

from ..checks import check_int
from .rotation import AnyRotation
from .target import MAX_GRID_SIZE
from .task import PictureTask


def keywords_for_size(env_id: str, target_size: int) -> dict[str, Any]:
    """Return the kwargs for `gym.make` that scale the task of `env_id` to `target_size`.

    The grid keeps its margin. If `target_size` exceeds the id's default, the time limit, `wound_step` and
    `switch_step` scale in proportion.

    For example: `gym.make("NCA/Regrow-v0", **keywords_for_size("NCA/Regrow-v0", 96))`.
    """
    size = check_int("target_size", target_size, 1, MAX_GRID_SIZE)
    env = gym.make(env_id)
    task = getattr(env.unwrapped, "task", None)
    if not isinstance(task, PictureTask) or env.spec is None:
        raise ValueError(f"`env_id` must be the id of a morphogenesis env, got {env_id!r}")
    kwargs = {"target_size": size}
    if task.dimensions == 2:  # `VoxelTask` derives its grid size from the target.
        kwargs["grid_size"] = size + task.shape[1] - task.target_size
    if size > task.target_size:
        step_counts = {"max_episode_steps": env.spec.max_episode_steps, "switch_step": task.switch_step}
        if task.damage:
            step_counts["wound_step"] = task.wound_step
        kwargs |= {name: round(steps * size / task.target_size) for name, steps in step_counts.items() if steps}
    return kwargs


def get_transfer_kwargs(task: PictureTask, env_id: str) -> dict[str, Any]:
    """Return the kwargs that give `env_id` the target and size of `task`, and keep its own start and damage.

    The result is empty if the id's task has a different class, such as `MorphTask` or `VoxelTask`.
    """
    if type(getattr(gym.make(env_id).unwrapped, "task", None)) is not type(task):
        return {}
    kwargs = keywords_for_size(env_id, task.target_size) | {
        "target": task.portable_target,
        "grid_size": task.shape[1] if len(set(task.shape[1:])) == 1 else task.shape[1:],
        "channels": task.shape[0],
        "seed_cell": task.seed_cell,
        "morphogen": task.inputs is not None,
    }
    if len(task.seed_points) > 1:
        kwargs["seed_points"] = task.seed_points.tolist()
    if task.angle or task.seed_heading:
        kwargs |= {"angle": task.angle, "seed_heading": task.seed_heading}
    if isinstance(task.objective, AnyRotation):
        kwargs["objective"] = "any-rotation"
    return kwargs
