"""Construction of a recipe's grid task, and the logging and checks that all grid trainers share."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.errors import ArgumentTypeError
from nca_envs.frames import enlarge_frame
from nca_envs.grid.env import get_task
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.physics import Physics
from nca_envs.grid.task import Task, get_damage_name, stack_setups
from nca_envs.morphogenesis.damage import check_damage
from nca_envs.morphogenesis.dynamics import ALPHA
from nca_envs.morphogenesis.rendering import render_on_checkerboard
from nca_envs.morphogenesis.sizing import keywords_for_size
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.record import Record

from .. import user_code
from ..evaluation import TUNING_SEED
from ..evaluation.films import record_preview_film
from ..evaluation.player import Player
from ..recipes.base import GridSettings, Picture
from ..reports.frames import tile_frames
from ..runs.callbacks import TARGET_TAG
from ..runs.run import Run, TrainingFailedError

# `check_alive` runs this many undamaged episodes, for at most this many steps.
_TRIAL_EPISODES = 4
_TRIAL_STEPS = 64
# The ratio of an image's diagonal to its side, plus a margin for an off-center seed.
_ROTATION_MARGIN = 1.5


def make_task(
    settings: GridSettings, variant: Mapping[str, Any] | None = None, /, **env_kwargs: Any
) -> tuple[Task, Record]:
    """Return the task, with the training damage, and its env's record.

    `env_kwargs` apply unless `task` is set. The settings take precedence over them, and the env kwargs `variant` over
    the settings.
    """
    variant = dict(variant or {})
    setting_names = [field.name for field in dataclasses.fields(Picture) if hasattr(settings, field.name)]
    settings = settings.changed({name: variant.pop(name) for name in setting_names if name in variant})
    if settings.task is None:
        env_kwargs |= settings.get_env_kwargs() | variant
        if isinstance(settings, Picture) and _has_image_env(settings):
            task, record = _make_image_task(settings, env_kwargs)
        else:
            task, record = _make_env_task(settings, env_kwargs)
    else:
        task = user_code.resolve_instance(settings.task)
        if not isinstance(task, Task):
            raise ArgumentTypeError(f"`task` must be a subclass or instance of nca_envs.Task, got {settings.task!r}")
        record = Record.of(gym.make(task.spec()))
    task.check_trainable()
    record.trained_on = [get_damage_name(damage_type) for damage_type in task.damage]
    return task, record


def compute_size_ratio(settings: GridSettings, task: Task) -> float:
    """Return the task's target size divided by that of the registered env, and at least 1."""
    if not isinstance(task, PictureTask) or not isinstance(settings, Picture):
        return 1
    return max(1, task.target_size / _get_registered_task(settings).target_size)


def _has_image_env(settings: Picture) -> bool:
    """Return whether the image settings apply. If they do not, none may differ from its default."""
    if not settings.accepts_any_grid_env or isinstance(get_task(Record(settings.env).make_env()), PictureTask):
        return True
    actual, defaults = settings.described(), type(settings)().described()
    for name in (field.name for field in dataclasses.fields(Picture) if not hasattr(GridSettings, field.name)):
        if actual[name] != defaults[name]:
            raise ValueError(f"`{name}` must be omitted, because `env` {settings.env!r} has no target image")
    return False


def _make_env_task(settings: GridSettings, env_kwargs: dict[str, Any]) -> tuple[Task, Record]:
    if settings.fire_rate is not None:
        env_kwargs["fire_rate"] = settings.fire_rate
    channels = env_kwargs.pop("channels", None)
    env = Record(settings.env, env_kwargs).make_env()
    task = get_task(env)
    if task is None:
        raise ValueError(f"`env` must be the id of a grid env, got {settings.env!r}")
    if channels not in (None, task.shape[0]):  # An env whose channel count is fixed does not have this keyword.
        env = Record(settings.env, env_kwargs | {"channels": channels}).make_env()
    return env.get_wrapper_attr("task"), Record.of(env)


def _get_registered_task(settings: Picture) -> PictureTask:
    task = get_task(Record(settings.env).make_env())
    if not isinstance(task, PictureTask):
        raise ValueError(f"`env` must be the id of an env that grows or regenerates an image, got {settings.env!r}")
    return task


def _make_image_task(settings: Picture, env_kwargs: dict[str, Any]) -> tuple[Task, Record]:
    registered = _get_registered_task(settings)
    target = registered.load(settings.target, settings.target_size, background=settings.background)
    env_kwargs["target"] = target
    size = max(target.shape[1:]) if registered.dimensions == 3 else settings.target_size or registered.target_size
    if size != registered.target_size:
        env_kwargs |= keywords_for_size(settings.env, size)
    if settings.angle != 0 or settings.objective == "any-rotation":
        env_kwargs["grid_size"] = math.ceil(_ROTATION_MARGIN * size) + 4
    overrides = {
        "grid_size": settings.grid_size,
        "start": user_code.resolve_instance(settings.start),
        "seed_points": None if settings.seed_points == 1 else settings.seed_points,
        "angle": settings.angle or None,
        "fire_rate": settings.fire_rate,
        "torus": settings.torus or None,
        "state_noise": settings.state_noise or None,
        "objective": user_code.resolve_instance(settings.objective),
        "physics": user_code.resolve(settings.physics),
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    physics = overrides.get("physics", env_kwargs.get("physics"))
    if isinstance(physics, Physics):  # Its settings replace the id's, and the env checks them against the overrides.
        env_kwargs |= physics.get_settings()
    env_kwargs |= overrides

    # An env that is registered without damage keeps none, whatever damage the rule is trained on.
    damage = check_damage([user_code.resolve_instance(damage_type) for damage_type in settings.damage])
    if damage and registered.damage:
        env_kwargs["damage"] = list(damage)
    env = Record(settings.env, env_kwargs).make_env()
    task = copy.copy(env.get_wrapper_attr("task"))
    task.damage = damage
    return task, Record.of(env)


def log_target(run: Run) -> None:
    """Log the target of an RGB task, or that of an image task with a note if it has no transparency."""
    task = run.trainer.task
    if task is not None and task.color_mode == "rgb" and run.wants_pictures:
        grids, targets, inputs = stack_setups(task, [task.draw(np.random.default_rng(TUNING_SEED))])
        if targets.shape[1] >= 3:
            grids = np.concatenate([targets, grids[:, targets.shape[1] :]], 1)
            run.show(TARGET_TAG, run.done + 1, [enlarge_frame(task.render(grids, targets, inputs)[0])])
    if not isinstance(task, PictureTask):
        return
    if task.dimensions == 3:
        run.show(TARGET_TAG, run.done + 1, [enlarge_frame(task.frames(task.target[None], task.target[None])[0])])
        return
    images = [goal.target for goal in task.goals] or [task.target]
    frames = enlarge_frame(render_on_checkerboard(np.stack(images)))
    run.show(TARGET_TAG, run.done + 1, [tile_frames(frames, min(len(images), 4))])
    alpha = task.picture[ALPHA]
    cropped_alpha = alpha[alpha.any(1)][:, alpha.any(0)]  # Without the padding that preserves the aspect ratio.
    if max(cropped_alpha.shape) == len(alpha) and (cropped_alpha > 0.98).all():
        run.note("The target is opaque, so every cell of it will be alive. Set `background` to a color to remove.")


def log_episode(run: Run, step: int, label: str) -> None:
    """Log an animation of one episode of the current agent."""
    if run.wants_pictures:
        agent = run.agent
        run.show("episode", step, record_preview_film(agent, agent.record, step, label).animation())


def check_alive(run: Run) -> None:
    """Raise a TrainingFailedError if the run's rule empties every grid, even without damage."""
    if run.trainer.task is None:
        return
    task = copy.copy(run.trainer.task)
    task.damage = ()
    episodes = GridEpisodes(task, [np.random.default_rng(TUNING_SEED + i) for i in range(_TRIAL_EPISODES)])
    Player.on_grids(run.agent, episodes).play(min(task.episode_steps, _TRIAL_STEPS))
    if episodes.get_done_mask().all():
        advice = "try more `updates`, a lower `learning_rate` or a more opaque `target`"
        error = TrainingFailedError(f"training failed: the rule leaves nothing alive; {advice}")
        error.run = run
        raise error
