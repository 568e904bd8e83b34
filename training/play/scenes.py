"""The simulations of the interactive window. A scene is independent of pygame, and uses frame pixel coordinates."""

import copy
import math
import pkgutil
from typing import Any

import numpy as np

from nca_envs.frames import Frame, render_signed
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.task import Task
from nca_envs.interfaces import Agent
from nca_envs.morphogenesis.rendering import project_cube_centers
from nca_envs.morphogenesis.voxels import VoxelTask
from nca_envs.substrate.rendering import VIEWS, render_views
from nca_envs.substrate.world import Substrate
from nca_envs.surgeon.episodes import SurgeonEpisodes

from ..evaluation.agents import ResolvedAgent, resolve_agent
from ..evaluation.player import Player
from ..reports.frames import tile_frames
from ..reports.tissue import VIEWS as TISSUE_VIEWS
from ..reports.tissue import append_tissue_panel, find_cells_in_disc
from ..substrate.names import expand_abbreviations
from ..substrate.settings import get_world_kwargs


class Scene:
    """The window scales `render_frame()` to its size. `view` indexes `views`, and `goal` indexes `goals`."""

    views: tuple[str, ...]
    view = 0
    goals: tuple[str, ...] = ()
    goal = 0
    drag_label = "damage"
    steps_per_second = 30.0

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def apply_damage(self, row: float, col: float, radius: float) -> None:
        raise NotImplementedError

    def set_goal(self, goal: int) -> None:
        raise NotImplementedError

    def render_frame(self) -> Frame:
        raise NotImplementedError

    def get_status(self) -> str:
        raise NotImplementedError


class GridScene(Scene):
    """A rule on a grid, without a time limit. Only the user applies damage or changes the goal."""

    def __init__(self, resolved: ResolvedAgent) -> None:
        self.agent = resolved.policy
        self.task = copy.copy(resolved.env_config.reference_env.get_wrapper_attr("task"))
        self.task.damage = ()
        self.task.switch_step = None
        self.goals = tuple(goal.name for goal in self.task.goals)
        self.is_3d = len(self.task.shape) == 4
        self.views = ("image",) if self.is_3d else ("image", "hidden channels")

    def reset(self, seed: int) -> None:
        self.episodes = GridEpisodes(self.task, [np.random.default_rng(seed)])
        self.player = Player.on_grids(self.agent, self.episodes)
        self.goal = int(self.episodes.goals[0])

    def step(self) -> None:
        self.player.step()

    def set_goal(self, goal: int) -> None:
        self.goal = goal
        self.episodes.set_goals(np.array([goal]))

    def apply_damage(self, row: float, col: float, radius: float) -> None:
        if self.is_3d:  # The damage passes through the volume, along the line of sight.
            rows, cols = _project_cells(self.task)
            self.episodes.wound(np.hypot(rows - row, cols - col) <= radius)
            return
        height, width = self.task.shape[1:]
        if self.view:  # Every tile is the same grid.
            row = (row + 0.5) % (height + 1) - 0.5
            col = (col + 0.5) % (width + 1) - 0.5
        _damage_disc(self.episodes, row, col, radius)

    def render_frame(self) -> Frame:
        image = self.episodes.frames()[0]
        if not self.view:
            return image
        hidden = self.episodes.grids[0, self.episodes.targets.shape[1] :]
        images = (image, *render_signed(hidden))
        tiles = [np.pad(tile, ((0, 1), (0, 1), (0, 0)), constant_values=200) for tile in images]
        return tile_frames(tiles, math.ceil(math.sqrt(len(tiles))))

    def get_status(self) -> str:
        goal = f", goal {self.goals[self.goal]}" if self.goals else ""
        return f"step {self.episodes.steps[0]:,}{goal}, error {self.episodes.errors[0]:.1e}"


def _damage_disc(episodes: GridEpisodes, row: float, col: float, radius: float) -> None:
    rows, cols = np.indices(episodes.task.shape[1:])
    episodes.wound(np.hypot(rows - row, cols - col) <= max(radius, 0.7))


def _project_cells(task: Task) -> Any:
    """Return each 3-D cell's row and column in the frame. Except in a `VoxelTask`, the layers lie side by side."""
    if isinstance(task, VoxelTask):
        return project_cube_centers(task.shape[1:])
    x, y, z = np.indices(task.shape[1:])
    return x, z * task.shape[2] + y


class SubstrateScene(Scene):
    """The substrate without an agent."""

    views = tuple(map(expand_abbreviations, VIEWS))

    def __init__(self, preset: str | None) -> None:
        self.world_kwargs = get_world_kwargs({"preset": preset or "no-budget"})

    def reset(self, seed: int) -> None:
        self.world_kwargs["seed"] = seed
        self.world = Substrate(**self.world_kwargs)

    def step(self) -> None:
        self.world.step()

    def apply_damage(self, row: float, col: float, radius: float) -> None:
        self.world.wound(row, col, radius)

    def render_frame(self) -> Frame:
        return render_views(self.world)[VIEWS[self.view]]

    def get_status(self) -> str:
        return f"generation {self.world.generation:,}, {self.world.alive.sum():,} alive"


class EpisodeScene(Scene):
    """An agent in its env, one episode after another."""

    def __init__(self, resolved: ResolvedAgent) -> None:
        self.agent = resolved.policy
        self.env = resolved.env_config.make_env(render_mode="rgb_array")

    def reset(self, seed: int) -> None:
        self.last_return: float | None = None
        self.start_episode(self.agent, seed)

    def start_episode(self, agent: Agent, seed: int) -> None:
        self.seed = seed
        self.player = Player.on_envs(agent, [self.env], [seed])

    def step(self) -> None:
        self.player.step()
        if self.player.episodes.get_done_mask()[0]:
            self.last_return = self.player.returns[0]
            self.start_episode(self.player.agent, self.seed + 1)


class SubstrateAgentScene(EpisodeScene, SubstrateScene):
    """The substrate under a steward or an attacker."""

    steps_per_second = 10.0

    def start_episode(self, agent: Agent, seed: int) -> None:
        super().start_episode(agent, seed)
        self.world = self.env.get_wrapper_attr("world")


class SurgeonScene(EpisodeScene):
    """An organism with stray cells, and a surgeon agent."""

    views = ("image",)
    steps_per_second = 10.0

    @property
    def episodes(self) -> SurgeonEpisodes:
        """The episode that is being played."""
        return self.env.get_wrapper_attr("episodes")

    def apply_damage(self, row: float, col: float, radius: float) -> None:
        _damage_disc(self.episodes.organisms, row, col, radius)

    def render_frame(self) -> Frame:
        return self.episodes.organisms.frames()[0]

    def get_status(self) -> str:
        info = self.episodes.info()
        return f"health {info['health'][0]:.2f}, {info['strays'][0]} strays, {info['cuts'][0]} cuts"


class ControlScene(EpisodeScene):
    """A control env beside the tissue that controls it. Lesions persist across episodes until a reset."""

    views = TISSUE_VIEWS
    drag_label = "lesion the tissue"
    steps_per_second = 50.0

    def __init__(self, resolved: ResolvedAgent) -> None:
        if not hasattr(resolved.policy, "tissue"):
            raise ValueError(f"`agent` must have a tissue to lesion, as brainca-lander does, got {resolved.name!r}")
        super().__init__(resolved)

    @property
    def policy(self) -> Any:
        """The BraiNCA policy, with its lesions."""
        return self.player.agent

    def apply_damage(self, row: float, col: float, radius: float) -> None:
        lesioned = set(self.policy.settings["lesion"])
        extended = lesioned | set(find_cells_in_disc(self.policy.tissue, row, col - self._env_width, radius).tolist())
        if len(lesioned) < len(extended) < self.policy.tissue.cells:
            self.player.agent = self.policy.rebuilt(lesion=sorted(extended))

    def render_frame(self) -> Frame:
        env_frame = np.asarray(self.env.render())
        self._env_width = env_frame.shape[1]
        observations, view = self.player.episodes.observe(), self.views[self.view]
        return append_tissue_panel(env_frame, self.policy, self.env, observations, self.player.memory, view)

    def get_status(self) -> str:
        suffix = "" if self.last_return is None else f", last return {self.last_return:.0f}"
        return f"return {self.player.returns[0]:.0f}{suffix}, {len(self.policy.settings['lesion'])} cells lesioned"


def make_scene(name: str, *, preset: str | None, env: str | None = None, rule: str | None = None) -> Scene:
    """Return the scene for "substrate", or for an agent as `evaluate` takes it."""
    if name == "substrate":
        return SubstrateScene(preset)
    if preset is not None:
        raise ValueError(f"`preset` applies only to 'substrate', got preset={preset!r} with {name!r}")
    resolved = resolve_agent(name, env=env, rule=rule)
    return pkgutil.resolve_name(f"{__name__}:{resolved.env_family.scene_class}")(resolved)
