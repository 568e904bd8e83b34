"""Gymnasium envs in which an external agent acts on a substrate, whose cells follow their own rule."""

from collections.abc import Sequence
from typing import Unpack

import gymnasium as gym
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from ..checks import check_choice, check_float, check_int, check_kwarg_names
from ..episode_env import EpisodeEnv
from ..frames import Frame, enlarge_frame
from ..interfaces import BoolArray, Float64Array, Metrics
from .episodes import SubstrateEpisodes, make_observation_space
from .rendering import concatenate_frames, render_views
from .settings import RuleSettings
from .world import Substrate

_BLIGHT_COLOR = (110, 20, 20)


class BaseSubstrateEnv(EpisodeEnv[SubstrateEpisodes]):
    """The base of both substrate envs. It implements `Game`, except for `apply_action` and `compute_rewards`."""

    metadata = EpisodeEnv.metadata | {"render_fps": 10}
    wounds = 0
    head_start = 0
    blight_rate = 0.0
    blight_speeds = (0.0, 0.0)
    _action_settings: tuple[str, ...] = ()  # The `RuleSettings` keys that the action sets, which are not kwargs.

    def __init__(
        self, size: int, generations: int, horizon: int, zones: int, observation: str, settings: RuleSettings,
        render_mode: str | None,
    ) -> None:  # fmt: skip
        super().__init__(render_mode)
        accepted = [name for name in RuleSettings.__annotations__ if name not in self._action_settings]
        description = "a keyword of this env's world"
        if self._action_settings:
            description = f"the action sets {' and '.join(self._action_settings)}; {description}"
        check_kwarg_names(description, settings, accepted, type(self).__name__)
        self.size = check_int("size", size, 4, 2048)
        self.settings = settings
        self.generations = check_int("generations", generations, 1, 10**6)
        self.horizon = check_int("horizon", horizon, 1, 10**9)
        self.zones = check_int("zones", zones, 1, min(size, 32))
        self.observation = check_choice("observation", observation, ("figures", "image"))
        genes = Substrate(size, size, **settings).layout.genes  # This also validates `settings`.
        self.observation_space = make_observation_space(self)
        # An estimate: most cells share a genome with other cells.
        self.footprint = (5 + genes // 4) * size**2

    @property
    def world(self) -> Substrate:
        """The world of the current episode."""
        return self.episodes.worlds[0]

    def sample_world(self, rng: Generator) -> Substrate:
        """Return the world of a new episode."""
        return Substrate(self.size, self.size, seed=int(rng.integers(2**63)), **self._sample_settings(rng))

    def _sample_settings(self, rng: Generator) -> RuleSettings:
        return self.settings

    def make_episodes(self, rngs: Sequence[Generator], start: None) -> SubstrateEpisodes:
        return SubstrateEpisodes(self, rngs)

    def render_episodes(self, episodes: SubstrateEpisodes) -> list[Frame]:
        images = []
        for env_index, world in enumerate(episodes.worlds):
            frames = render_views(world).values()
            if episodes.blights:
                for frame in frames:
                    frame[episodes.blights[env_index].covered] = _BLIGHT_COLOR
            images.append(concatenate_frames([enlarge_frame(frame) for frame in frames]))
        return images

    def apply_action(self, episodes: SubstrateEpisodes, env_index: int, action: ArrayLike) -> None:
        raise NotImplementedError

    def compute_rewards(self, metrics: Metrics, steps: NDArray[np.int64]) -> Float64Array:
        raise NotImplementedError


class StewardEnv(BaseSubstrateEnv):
    """Keep a substrate diverse in both phenotype and genotype.

    An open-loop policy can solve NCA/Substrate-v0. In NCA/Substrate-v1 each world has an unobserved age budget, and
    blights start at random positions and times. A blight is a lethal disc that grows at an unobserved speed until the
    agent's damage covers its center.

    ## Action Space
    Five values, clipped to [−1, 1]: the mutation rate (0.001 to 1) and the inheritance rate (0.01 to 1), both on a log
    scale; then the row, column and radius of a damage disc. A radius of 1 is `size` / 4, and one ≤ 0 does no damage.

    ## Observation Space
    float32 in [0, 1], in this order:

    - `alive`, `ghc`, `rwsp`: the counts of living cells, distinct genome hashes and distinct weight triples, over
      `size`².
    - `gep`, `gcvp`, `clogv`: the phenotypes' entropy, their spread, and the spread of their local variety.
    - The elapsed fraction of `horizon`.
    - Two `zones` × `zones` maps: the counts of living cells and of distinct genomes, over the zone's area.
    - If `blight_rate` > 0, a third map: the square root of the blighted fraction of each zone.

    With `observation="image"`, uint8 (planes, size, size). The planes are each cell's label; how many of its four
    neighbors are alive with a different genome; the blight mask, if `blight_rate` > 0; and the time, as a uniform gray.

    ## Rewards
    √(`gep` · `ghc` / `size`²). The info holds the diversity metrics and `score`, the return divided by `horizon`.

    ## Starting State
    A new world that contains only its random founders.

    ## Episode End
    The episode terminates on extinction, and is truncated at the time limit.

    ## Arguments
    - `size`: the world's side length. `generations`: the generations per step. `zones`: the maps' side length.
    - `horizon`: the step count that normalizes the time and the score. Change it together with `max_episode_steps`.
    - `observation`: "figures" for the vector, or "image".
    - `budgets`: a list from which each episode samples its `budget`, with None for no limit.
    - `blight_rate`: the probability per step that a blight starts.
    - `blight_speeds`: the range from which each world samples its blights' growth, in cells per step.
    - The kwargs of `Substrate`, except `inherit_prob`, `mutate_prob`, `seed` and `genealogy`.
    """

    _action_settings = ("inherit_prob", "mutate_prob")

    def __init__(
        self,
        *,
        size: int = 64,
        generations: int = 4,
        horizon: int = 100,
        zones: int = 4,
        observation: str = "figures",
        budgets: Sequence[int | None] | None = None,
        blight_rate: float = 0.0,
        blight_speeds: Sequence[float] = (2.0, 4.0),
        render_mode: str | None = None,
        **settings: Unpack[RuleSettings],
    ) -> None:
        if budgets is not None and "budget" in settings:
            raise ValueError(f"`budget` requires budgets=None, got budgets={budgets!r}")
        self.budgets = _check_budgets(budgets)
        self.blight_rate = check_float("blight_rate", blight_rate, 0, 1)
        self.blight_speeds = _check_speeds(blight_speeds)
        super().__init__(size, generations, horizon, zones, observation, settings, render_mode)
        self.action_space = gym.spaces.Box(-1, 1, (5,))

    def _sample_settings(self, rng: Generator) -> RuleSettings:
        if not self.budgets:
            return self.settings
        return {**self.settings, "budget": self.budgets[rng.integers(len(self.budgets))]}

    def check_actions(self, actions: ArrayLike, batch_shape: tuple[int, ...]) -> np.ndarray:
        return super().check_actions(actions, batch_shape).clip(-1, 1)

    def apply_action(self, episodes: SubstrateEpisodes, env_index: int, action: ArrayLike) -> None:
        mutation, inheritance, row, col, radius = np.asarray(action).tolist()
        world = episodes.worlds[env_index]
        world.mutate_prob = 1000 ** ((mutation - 1) / 2)
        world.inherit_prob = 100 ** ((inheritance - 1) / 2)
        if radius > 0:
            episodes.wound(env_index, (row + 1) / 2 * self.size, (col + 1) / 2 * self.size, radius * self.size / 4)

    def compute_rewards(self, metrics: Metrics, steps: NDArray[np.int64]) -> Float64Array:
        return np.sqrt(metrics["gep"] * metrics["ghc"] / self.size**2)


def _check_budgets(budgets: Sequence[int | None] | None) -> list[int | None]:
    if budgets is None:
        return []
    if not isinstance(budgets, list | tuple | range) or not budgets:
        raise ValueError(f"`budgets` must be a non-empty list of ages, such as [4, 8, None], got {budgets!r}")
    return [None if budget is None else check_int("each of budgets", budget, 1, 10**9) for budget in budgets]


def _check_speeds(speeds: Sequence[float]) -> tuple[float, float]:
    if np.shape(speeds) != (2,):
        raise ValueError(f"`blight_speeds` must be a pair (minimum, maximum), got {speeds!r}")
    min_speed = check_float("blight_speeds[0]", speeds[0], 0, 10**4)
    return min_speed, check_float("blight_speeds[1]", speeds[1], min_speed, 10**4)


class AttackEnv(BaseSubstrateEnv):
    """Minimize the number of living cells in a substrate, with a limited number of damage actions.

    ## Action Space
    0 does nothing. 1 + a zone's row-major index erases the smallest disc that covers the zone. After `wounds` such
    actions, every action does nothing. `action_masks()` returns the actions that would have an effect.

    ## Observation Space
    As in `StewardEnv` without blights. The remaining fraction of `wounds` follows the elapsed time.

    ## Rewards
    The fraction of dead cells. Extinction also earns 1 for each remaining step. The info is as in `StewardEnv`.

    ## Starting State
    A new world after `head_start` generations.

    ## Episode End
    The episode terminates on extinction, and is truncated at the time limit.

    ## Arguments
    - `wounds`: the number of damage actions per episode. `head_start`: the generations before the first step.
    - `size`, `generations`, `zones`, `horizon`, `observation`: as in `StewardEnv`.
    - The kwargs of `Substrate`, except `seed` and `genealogy`.
    """

    def __init__(
        self,
        *,
        size: int = 64,
        generations: int = 2,
        horizon: int = 100,
        zones: int = 4,
        wounds: int = 12,
        head_start: int = 8,
        observation: str = "figures",
        render_mode: str | None = None,
        **settings: Unpack[RuleSettings],
    ) -> None:
        self.wounds = check_int("wounds", wounds, 1, 10**9)
        self.head_start = check_int("head_start", head_start, 0, 10**6)
        self._disc_cells: list[NDArray[np.intp]] = []  # The flat indices of each zone's disc, computed on first use.
        super().__init__(size, generations, horizon, zones, observation, settings, render_mode)
        self.action_space = gym.spaces.Discrete(1 + zones**2)

    def apply_action(self, episodes: SubstrateEpisodes, env_index: int, action: ArrayLike) -> None:
        choice = np.asarray(action).item()
        if choice and episodes.wounds_remaining[env_index]:
            episodes.wounds_remaining[env_index] -= 1
            episodes.wound(env_index, *self._get_disc(choice - 1))

    def _get_disc(self, zone: int) -> tuple[float, float, float]:
        """Return the row, column and radius of the damage disc of `zone`."""
        side = self.size / self.zones
        row, col = ((index + 0.5) * side - 0.5 for index in divmod(zone, self.zones))
        return row, col, side / 2**0.5

    def action_masks(self) -> BoolArray:
        """Return the mask of valid actions, for sb3-contrib's MaskablePPO.

        Action 0 is always valid. A damage action is valid while any of `wounds` remain and its disc contains a genome.
        """
        return self.compute_action_masks(self.episodes)[0]

    def compute_action_masks(self, episodes: SubstrateEpisodes) -> BoolArray:
        """Return (B, actions): the `action_masks` of each episode."""
        masks = np.zeros((len(episodes.worlds), 1 + self.zones**2), bool)
        masks[:, 0] = True
        for env_index in np.flatnonzero(episodes.wounds_remaining):
            world = episodes.worlds[env_index]
            if not self._disc_cells:
                self._disc_cells = [np.flatnonzero(world.disc(*self._get_disc(zone))) for zone in range(self.zones**2)]
            masks[env_index, 1:] = [world.cells.rows.take(cells).any() for cells in self._disc_cells]
        return masks

    def compute_rewards(self, metrics: Metrics, steps: NDArray[np.int64]) -> Float64Array:
        remaining = np.maximum(self.horizon - steps, 0)
        return 1 - metrics["alive"] / self.size**2 + remaining * (metrics["alive"] == 0)
