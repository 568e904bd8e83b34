"""The Gymnasium environment in which the agent is the cells' update rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from ..checks import check_choice
from ..episode_env import EpisodeEnv, Options
from ..errors import ArgumentTypeError
from ..frames import Frame, enlarge_frame
from ..interfaces import Grids, IndexArray
from .episodes import GoalOverrides, GridEpisodes
from .physics import MAX_STATE, Physics
from .task import Task, check_shape, check_states

# An SB3 policy receives only the env's spaces, so these properties of the physics are stored on them.
_TORUS_ATTRIBUTE = "torus"
_EMPTY_CELLS_ATTRIBUTE = "updates_empty_cells"


class _ResetOptions(NamedTuple):
    grids: Grids | None
    goals: GoalOverrides


class GridEnv(EpisodeEnv[GridEpisodes]):
    """The env of any `Task`. `gym.make(task.spec())` creates it with the task's time limit.

    ## Action Space
    float32 `task.shape`: each cell's update, clipped to ±`task.physics.max_update`.

    ## Observation Space
    float32, within ±32: each cell's state channels, then its `task.input_channels` read-only inputs.

    ## Rewards
    The decrease in the objective's error, divided by its `reward_units`: by default, the error of an empty grid.

    ## Starting State
    The result of `task.draw`, or the reset option `grid`. If the task has goals, the reset options `goal` and
    `next_goal` set the first goal and the one after `switch_step`, by name or index.

    ## Episode End
    Termination when `task.physics.extinct` is true. Truncation after `task.episode_steps` steps.

    ## Arguments
    `task` and `render_mode`.
    """

    def __init__(self, task: Task, *, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.task = task
        shape = check_shape(task.shape)
        if not isinstance(task.physics, Physics):
            raise ArgumentTypeError(f"`task.physics` must be a Physics subclass or instance, got {task.physics!r}")
        bound = task.physics.max_update
        self.observation_space = gym.spaces.Box(-MAX_STATE, MAX_STATE, (shape[0] + task.input_channels, *shape[1:]))
        self.action_space = gym.spaces.Box(-bound, bound, shape)
        for space in (self.observation_space, self.action_space):
            vars(space)[_TORUS_ATTRIBUTE] = task.physics.torus
            # Only `GrowingPhysics` is known to discard those updates.
            vars(space)[_EMPTY_CELLS_ATTRIBUTE] = not task.physics.has_kernels
        self.footprint = math.prod(self.observation_space.shape or ())

    def set_goal(self, goal: int | str) -> np.ndarray:
        """Switch to `goal`, a name or an index, and return the new observation."""
        self.episodes.set_goals(np.array([self.task.goal_number(goal)]))
        return self.episodes.observe()[0]

    def parse_reset_options(self, options: Options, episode_count: int) -> _ResetOptions | None:
        if not options:
            return None
        for option in options:
            check_choice("a reset option", option, ("grid", "goal", "next_goal") if self.task.goals else ("grid",))
        if "next_goal" in options and self.task.switch_step is None:
            raise ValueError('`options["next_goal"]` requires `task.switch_step`, got None')
        grids = None
        if "grid" in options:
            shape = tuple(self.task.shape)
            is_batched = np.ndim(options["grid"]) > len(shape)
            grids = check_states("options['grid']", options["grid"], (episode_count, *shape) if is_batched else shape)
        goals = (self._parse_goals(options, name, episode_count) for name in ("goal", "next_goal"))
        return _ResetOptions(grids, GoalOverrides(*goals))

    def _parse_goals(self, options: dict[str, object], name: str, episode_count: int) -> IndexArray | None:
        """Return one goal index per episode from `options[name]`, which is a goal or a list of goals."""
        if options.get(name) is None:
            return None
        goals = np.array(options[name], object)
        if goals.shape not in ((), (episode_count,)):
            raise ValueError(f"`options[{name!r}]` must be 1 or {episode_count} goals, got {options[name]!r}")
        return np.array([self.task.goal_number(goal) for goal in np.broadcast_to(goals, episode_count)])

    def make_episodes(self, rngs: Sequence[Generator], start: _ResetOptions | None) -> GridEpisodes:
        return GridEpisodes(self.task, rngs, *(start or ()))

    def render_episodes(self, episodes: GridEpisodes) -> list[Frame]:
        return list(enlarge_frame(episodes.frames()))


def get_torus(*spaces: gym.Space) -> bool | None:
    """Return the `torus` setting of the grid env that created any of `spaces`, or None if no grid env did."""
    return next((vars(space)[_TORUS_ATTRIBUTE] for space in spaces if _TORUS_ATTRIBUTE in vars(space)), None)


def can_update_empty_cells(space: gym.Space) -> bool:
    """Return whether a grid env created `space`, and may apply the update of a cell whose whole patch is zero."""
    return vars(space).get(_EMPTY_CELLS_ATTRIBUTE, False)


def get_task(env: gym.Env) -> Task | None:
    """Return the task of `env`, or None if it is not a `GridEnv`."""
    unwrapped = env.unwrapped
    return unwrapped.task if isinstance(unwrapped, GridEnv) else None
