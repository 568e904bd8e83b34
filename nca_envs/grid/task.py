"""A task defines an episode's initial state, target, inputs and damage."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.random import Generator

from ..checks import check_array, check_choice, check_int
from ..frames import WALL_COLOR, Frame, render_labels, render_rgb, render_signed, tile_layers
from ..interfaces import BoolArray, Grids
from .objective import Objective, SquaredError
from .physics import MAX_STATE, Physics

MAX_CHANNELS = 256
MAX_STATES = 2**26

# The name of one of the task's damage families, or a function `(target, rng) -> mask`. The mask selects the cells to
# erase, (*spatial_shape), or their channels, (C, *spatial_shape).
DamageType = str | Callable[[Grids, Generator], BoolArray]


class Setup(NamedTuple):
    """The initial conditions of one episode.

    Attributes:
        grid: the cells' states, (C, *spatial_shape).
        target: the objective's target, (T, *spatial_shape).
        inputs: read-only channels (I, *spatial_shape) that follow the state in the observation, or None.
    """

    grid: Grids
    target: Grids
    inputs: Grids | None = None


class Goal(NamedTuple):
    """One of the targets of a goal-conditioned task.

    Attributes:
        name: the name that selects it in reset options and `set_goal`.
        target: the objective's target, (T, *spatial_shape).
        inputs: all input channels under this goal, (I, *spatial_shape).
    """

    name: str
    target: Grids
    inputs: Grids


class InputLayer(NamedTuple):
    """An input channel of zeros and ones, which pictures show and which the visitor of a live page can edit.

    Attributes:
        name: the label of its button.
        channel: its index among the inputs.
        edit: "paint" toggles the cells under the pointer. "move" drags the nearest cell that is 1 to a living cell.
        color: the RGB bytes of the cells that are 1, or None to leave them as they are.
    """

    name: str
    channel: int
    edit: Literal["paint", "move"] = "paint"
    color: tuple[int, int, int] | None = None


class Task:
    """The definition of a grid env. Subclass it, set `shape` and any other attributes, and define `draw`.

    `gym.make(task.spec())` creates its env. The vector envs accept it instead of an id, and `train` as `task`.

    Attributes:
        shape: the state's shape, (C, *spatial_shape).
        input_channels: the number of read-only channels that `draw` supplies.
        physics: the fire mask, alive mask and state bounds. A class is instantiated with its defaults.
        objective: the error function.
        episode_steps: the time limit.
        damage: the damage types, of which each episode samples one.
        wound_step: the step at whose end the damage zeroes the states under its mask.
        wound_families: the names of the damage families with which evaluation tests recovery.
        goals: the goals of a goal-conditioned task. Each episode samples one.
        switch_step: the step at whose end the goal changes or, without goals, `draw_switch` applies. None disables it.
        color_mode: "auto" colors a cell by the sign of its only target channel, or by the argmax of several. "rgb"
            shows the first three channels as they are, from 0 to 1.
        input_layers: the input channels that pictures show, and that a live page lets its visitor edit.
    """

    shape: tuple[int, ...]
    input_channels: int = 0
    physics: Physics = Physics()
    objective: Objective = SquaredError()
    episode_steps: int = 64
    damage: Sequence[DamageType] = ()
    wound_step: int = 16
    wound_families: Sequence[str] = ()
    goals: Sequence[Goal] = ()
    switch_step: int | None = None
    color_mode: Literal["auto", "rgb"] = "auto"
    input_layers: Sequence[InputLayer] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.physics, type):
            cls.physics = cls.physics()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value() if name == "physics" and isinstance(value, type) else value)

    def draw(self, rng: Generator) -> Setup:
        """Return the setup of a new episode. Take all randomness from `rng`."""
        raise NotImplementedError

    def draw_with_goal(self, goal: Goal, rng: Generator) -> Setup:
        """Return the setup of a new episode for `goal`, which is one of `goals`."""
        return Setup(self.draw(rng)[0], goal.target, goal.inputs)

    def draw_switch(self, target: Grids, inputs: Grids, rng: Generator) -> tuple[Grids, Grids | None] | None:
        """Return the target and inputs that replace an episode's at `switch_step`, or None for a new episode's."""
        return None

    def goal_number(self, goal: object) -> int:
        """Return the index in `goals` of `goal`, which is a name or an index."""
        names = [item.name for item in self.goals]
        if not names:
            raise ValueError(f"`goal` requires a task with several goals, but this one has one target, got {goal!r}")
        choice = check_choice("goal", goal, [*names, *range(len(names))])
        return names.index(choice) if isinstance(choice, str) else int(choice)

    def draw_for_training(self, rng: Generator) -> Setup:
        """Return a setup for a trainer's pool. Override it to train on a different distribution than the env's."""
        return self.draw(rng)

    def draw_switch_for_training(self, target: Grids, inputs: Grids, rng: Generator) -> tuple[Grids, Grids | None]:
        """Return a switch for a trainer's pool: that of `draw_switch`, or else that of a new `draw_for_training`."""
        return self.draw_switch(target, inputs, rng) or Setup(*self.draw_for_training(rng))[1:]

    def draw_seeds(self, rng: Generator) -> Sequence[int]:
        """Return separate seeds for an episode's fire masks and damage, so that damage does not affect firing."""
        return rng.integers(2**63, size=2).tolist()

    def draw_wound(self, damage: Sequence[DamageType], target: Grids, rng: Generator) -> BoolArray:
        """Sample a damage type uniformly from `damage`, and return a mask of that type."""
        damage_type = damage[int(rng.integers(len(damage)))]
        if isinstance(damage_type, str):
            return self.draw_named_wound(damage_type, target, rng)
        mask = np.array(damage_type(target.copy(), rng))
        if mask.dtype != bool or mask.shape not in (target.shape[1:], tuple(self.shape)):
            raise ValueError(
                f"`damage(target, rng)` must return booleans of shape {target.shape[1:]}, or {tuple(self.shape)} to "
                f"select channels, got {mask.dtype} of shape {mask.shape}"
            )
        return mask

    def draw_named_wound(self, name: str, target: Grids, rng: Generator) -> BoolArray:
        """Return a damage mask of the family `name`, which is one of `wound_families`."""
        raise ValueError(f"`damage` of {type(self).__name__} must be a function (target, rng) -> mask, got {name!r}")

    def render(self, grids: Grids, targets: Grids, inputs: Grids) -> Frame:
        """Render a batch as (B, H, W, 3). By default: `frames`, the cells that `inputs` keep dead, `input_layers`."""
        frames = self.frames(grids, targets)
        overlays = [(inputs[:, layer.channel, None] > 0, layer.color) for layer in self.input_layers if layer.color]
        if self.input_channels and type(self).frames is Task.frames:
            overlays.insert(0, (~self.physics.alive(np.ones_like(grids), inputs), WALL_COLOR))
        for mask, color in overlays:
            frames = np.where(_flatten_to_plane(mask)[:, 0, ..., None], np.array(color, np.uint8), frames)
        return frames

    def frames(self, grids: Grids, targets: Grids) -> Frame:
        """Return the colors of the cells' states, (B, H, W, 3), according to `color_mode`."""
        if check_choice("color_mode", self.color_mode, ("auto", "rgb")) == "rgb":
            check_int('the channel count under color_mode="rgb"', grids.shape[1], 3, MAX_CHANNELS)
            return render_rgb(_flatten_to_plane(grids[:, :3]))
        visible = _flatten_to_plane(grids[:, : targets.shape[1]])
        if visible.shape[1] == 1:
            return render_signed(visible[:, 0])
        return np.where(np.expand_dims(visible.any(1), -1), render_labels(visible.argmax(1) + 1), np.uint8(255))

    def check_trainable(self) -> None:
        """Raise a ValueError if no rule could learn this task. Trainers call it before they start."""

    def spec(self) -> EnvSpec:
        """Return an `EnvSpec`, which `gym.make` and `gym.make_vec` accept instead of an id."""
        return EnvSpec(
            re.sub(r"\W", "", type(self).__name__),
            "nca_envs.grid.env:GridEnv",
            max_episode_steps=self.episode_steps,
            kwargs={"task": self},
            vector_entry_point="nca_envs.vector.native:VectorGridEnv",
        )


def _flatten_to_plane(grids: np.ndarray) -> np.ndarray:
    """Return `grids` as (B, C, H, W): a 1-D grid as one row, and a 3-D grid as its layers, side by side."""
    return tile_layers(grids) if grids.ndim == 5 else grids.reshape(*grids.shape[:2], -1, grids.shape[-1])


def get_damage_name(damage_type: DamageType) -> str:
    """Return a family's name, or "module:qualname" for a custom damage function."""
    if isinstance(damage_type, str):
        return damage_type
    definition = damage_type if hasattr(damage_type, "__qualname__") else type(damage_type)
    return f"{definition.__module__}:{definition.__qualname__}"


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a task's shape, if it is within the limits."""
    if len(shape) < 2:
        raise ValueError(f"`task.shape` must be (channels, *spatial_shape), got {shape!r}")
    channels = check_int("channels", shape[0], 1, MAX_CHANNELS)
    spatial_shape = [check_int("a side of the grid", side, 1, MAX_STATES) for side in shape[1:]]
    check_int("channels × cells", channels * int(np.prod(spatial_shape, dtype=object)), 1, MAX_STATES)
    return channels, *spatial_shape


def check_states(name: str, grids: object, shape: tuple[int, ...]) -> Grids:
    """Return `grids` as float32, if they have shape `shape` and lie within ±`MAX_STATE`."""
    states = check_array(name, grids, shape)
    max_magnitude = np.abs(states).max(initial=0)
    if max_magnitude > MAX_STATE:
        raise ValueError(f"{name} must lie within ±{MAX_STATE:g}, got a magnitude of {max_magnitude:g}")
    return states


def stack_setups(task: Task, setups: Sequence[Setup]) -> tuple[Grids, Grids, Grids]:
    """Validate `setups`, and stack them into batches of grids, targets and inputs."""
    count = len(setups)
    channels, *spatial_shape = task.shape
    grids, targets, inputs = zip(*(Setup(*setup) for setup in setups), strict=True)
    if inputs[0] is None:
        inputs = (np.zeros((0, *spatial_shape), np.float32),) * count
    if len(inputs[0]) != task.input_channels:
        raise ValueError(f"`Setup.inputs` must have input_channels={task.input_channels}, got {len(inputs[0])}")
    target_channels = check_int("the channel count of `Setup.target`", len(targets[0]), 1, channels)
    return (
        check_states("the batch of `Setup.grid`", grids, (count, channels, *spatial_shape)),
        check_array("the batch of `Setup.target`", targets, (count, target_channels, *spatial_shape)),
        check_states("the batch of `Setup.inputs`", inputs, (count, task.input_channels, *spatial_shape)),
    )
