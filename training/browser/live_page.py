"""A self-contained web page that runs a rule, and lets the user damage its grid and edit its inputs."""

import copy
import math
import string
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from nca_envs.checks import check_choice, check_int
from nca_envs.episode_env import get_time_limit
from nca_envs.frames import WALL_COLOR, render_signed
from nca_envs.grid.env import get_task
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.physics import MAX_STATE, FixedMaskPhysics
from nca_envs.grid.task import Task
from nca_envs.morphogenesis.dynamics import ALPHA, LIFE_THRESHOLD
from nca_envs.morphogenesis.physics import GrowingPhysics, get_built_in_name
from nca_envs.morphogenesis.task import PictureTask
from nca_envs.pattern.task import PatternTask
from nca_envs.storage import write_atomically
from nca_policies.env_config import EnvConfig
from nca_policies.rules.base import Rule

from ..reports import page
from ..runs.run_directory import PathLike
from .cell_programs import check_built_in, compute_patch_indices, serialize_rule
from .packing import JsonValue, encode_floats, encode_integers, pack_json

MAX_CELLS = 512 * 512
_MAX_SETUPS = 16
_SCRIPT_NAMES = ("unpack.js", "program.js", "world.js", "inputs.js", "renderer.js", "pointers.js", "controls.js")
# The state values at which the color map of the hidden channels is sampled.
_COLOR_MAP_VALUES = np.linspace(-1.5, 1.5, 255, dtype=np.float32)


@dataclass(repr=False)
class LivePage:
    """A page that runs a rule. A notebook displays it inline.

    Attributes:
        title: the page's heading.
        html: the complete HTML document.
    """

    title: str
    html: str

    def save(self, path: PathLike) -> Path:
        """Write the page, replacing any file at `path`. Return the path."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.html.encode())
        return path

    def __repr__(self) -> str:
        return f"<LivePage of {self.title}>"

    def _repr_html_(self) -> str:
        return page.render_iframe(self.html, self.title)


def make_live_page(rule: object, env_config: EnvConfig, *, title: str, notes: str = "") -> LivePage:
    """Return the page of a rule on the env of `env_config`.

    Raises:
        ValueError: if the page does not support the rule, the task or its physics.
    """
    cpu_rule = copy.deepcopy(check_built_in(rule)).to("cpu", torch.float32)
    env = env_config.make_env()
    task = _get_supported_task(env, env_config.env_id)
    files = resources.files(__package__) / "page"
    html = string.Template((files / "page.html").read_text("utf-8")).substitute(
        title=escape(title),
        notes=escape(notes),
        data=pack_json(_serialize_world(cpu_rule, task, _get_loop_steps(env, task))),
        script="\n".join((files / name).read_text("utf-8") for name in _SCRIPT_NAMES),
    )
    return LivePage(title, html)


def _get_supported_task(env: gym.Env, env_id: str | None) -> Task:
    task = get_task(env)
    if task is None:
        raise ValueError(f"a live page requires a grid task, got {env_id}")
    if len(task.shape) != 3:
        raise ValueError(f"a live page requires a 2-D grid, got a {len(task.shape) - 1}-D grid from {env_id}")
    if get_built_in_name(task.physics) is None:
        raise ValueError(f"a live page requires built-in physics, got {type(task.physics).__name__}")
    check_int("the cell count of a live page", task.shape[1] * task.shape[2], 1, MAX_CELLS)
    for layer in task.input_layers:
        check_int("the `channel` of an InputLayer", layer.channel, 0, task.input_channels - 1)
        check_choice("the `edit` of an InputLayer", layer.edit, ("paint", "move"))
    return task


def _get_loop_steps(env: gym.Env, task: Task) -> int | None:
    """Return the step count after which the page restarts the episode, or None if it runs indefinitely."""
    if not isinstance(task, PatternTask):
        return None
    # The pattern task scores only the end of its episode, so a rule need not be stable after that.
    return get_time_limit(env) or task.episode_steps


def _draw_episodes(task: Task) -> GridEpisodes:
    """Return the episodes that the page offers, from seed 0: several if they differ in their inputs, else one."""
    task = copy.copy(task)
    task.damage = ()
    count = 1 if task.goals or not task.input_channels else min(_MAX_SETUPS, MAX_CELLS // math.prod(task.shape[1:]))
    episodes = GridEpisodes(task, [np.random.default_rng(seed) for seed in range(count)])
    if count > 1 and (episodes.inputs == episodes.inputs[0]).all():
        return GridEpisodes(task, [np.random.default_rng(0)])
    return episodes


def _serialize_world(rule: Rule, task: Task, loop_steps: int | None) -> JsonValue:
    """Return the data from which page/world.js constructs its World."""
    channels, height, width = task.shape
    if rule.channels != channels + task.input_channels:
        raise ValueError(f"rule.channels must equal the env's {channels + task.input_channels}, got {rule.channels}")
    episodes = _draw_episodes(task)
    return {
        "height": height,
        "width": width,
        "channels": channels,
        "inputChannels": task.input_channels,
        "setups": [
            {"grid": encode_floats(grid), "inputs": encode_floats(planes)}
            for grid, planes in zip(episodes.grids, episodes.inputs, strict=True)
        ],
        "goals": [{"name": goal.name, "inputs": encode_floats(goal.inputs)} for goal in task.goals],
        "initialGoalIndex": int(episodes.goals[0]),
        "inputLayers": [layer._asdict() for layer in task.input_layers],
        "loopSteps": loop_steps,
        "seeds": _serialize_seeds(task) if isinstance(task, PictureTask) else [],
        "physics": _serialize_physics(rule, task),
        "rule": serialize_rule(rule, height, width),
        "alphaChannel": ALPHA,
        **_serialize_colors(task, episodes.targets.shape[1]),
    }


def _serialize_colors(task: Task, target_channels: int) -> dict[str, JsonValue]:
    """Return the data with which page/renderer.js reproduces `Task.render`."""
    color_mode: str = task.color_mode
    if isinstance(task, PictureTask):
        color_mode = "rgba"
    elif color_mode == "auto":
        color_mode = "signed" if target_channels == 1 else "labels"
    # The colors of an empty cell, and then of a cell in which each channel is the largest.
    states = np.eye(target_channels + 1, task.shape[0], -1, np.float32).T[None, :, None]
    label_colors = Task.frames(task, states, states[:, :target_channels])[0, 0] if color_mode == "labels" else []
    if isinstance(task, PatternTask):
        label_colors = task.frames(states, states)[0, 0]
    return {
        "colorMode": color_mode,
        "visibleChannels": 3 if color_mode == "rgb" else target_channels,
        "labelColors": np.asarray(label_colors).tolist(),
        "wallColor": WALL_COLOR,
        "colorMap": {"limit": float(_COLOR_MAP_VALUES[-1]), "colors": render_signed(_COLOR_MAP_VALUES).tolist()},
    }


def _serialize_physics(rule: Rule, task: Task) -> JsonValue:
    physics = task.physics
    return {
        "fireRate": physics.fire_rate,
        "maxUpdate": min(physics.max_update, rule.max_update),
        "maxState": MAX_STATE,
        "stateNoise": physics.state_noise,
        "torus": physics.torus,
        "lifeThreshold": float(np.float32(LIFE_THRESHOLD)) if isinstance(physics, GrowingPhysics) else None,
        "hasInputMask": isinstance(physics, FixedMaskPhysics),
        "patchIndices": encode_integers(compute_patch_indices(*task.shape[1:], torus=physics.torus)),
    }


def _serialize_seeds(task: PictureTask) -> JsonValue:
    """Return the seeds from which a click samples: the task's seed, at eight angles if `task.angle` is random."""
    angles = range(0, 360, 45) if isinstance(task.angle, str) else [task.angle]
    return [_serialize_seed(task, angle) for angle in angles]


def _serialize_seed(task: PictureTask, angle: float) -> JsonValue:
    """Return the cells of the seed rotated by `angle`, with their offsets from `task.seed_cell`."""
    grid = task.start_grid("seed", angle)
    row, column = task.seed_cell
    return [
        {"rowOffset": y - row, "columnOffset": x - column, "state": encode_floats(grid[:, y, x])}
        for y, x in np.argwhere(grid.any(0)).tolist()
    ]
