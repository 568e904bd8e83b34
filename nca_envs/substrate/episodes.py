"""A batch of substrate episodes. A `Game` defines the actions and the rewards."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from ..interfaces import BoolArray, Float64Array, IndexArray, Metrics
from ..jit.threads import run_parallel
from .blights import Blights
from .observations import CELL_MAP_COUNT, WHITE, Images, compute_cell_planes, compute_zone_fractions, compute_zone_maps
from .world import Substrate

_MetricName = Literal["alive", "ghc", "rwsp", "gep", "gcvp", "clogv"]
METRIC_NAMES: tuple[_MetricName, ...] = ("alive", "ghc", "rwsp", "gep", "gcvp", "clogv")
_COUNT_METRICS = 3  # The first metrics are counts, and are observed divided by the world's area.


class Game(Protocol):
    """The parameters, actions and rewards of a substrate env. `StewardEnv` and `AttackEnv` document the attributes."""

    size: int
    head_start: int
    generations: int
    horizon: int
    zones: int
    wounds: int  # 0 if the number of damage actions is unlimited.
    blight_rate: float
    blight_speeds: tuple[float, float]
    observation: str

    def sample_world(self, rng: Generator) -> Substrate:
        """Return the world of a new episode."""

    def apply_action(self, episodes: "SubstrateEpisodes", env_index: int, action: ArrayLike) -> None:
        """Apply `action` to the episode at `env_index`."""

    def compute_rewards(self, metrics: Metrics, steps: NDArray[np.int64]) -> Float64Array:
        """Return each episode's reward, given its `METRIC_NAMES` after a step and its step count."""


def make_observation_space(game: Game) -> Box:
    """Return the observation space of `game`."""
    counters = 2 if game.wounds else 1
    maps = CELL_MAP_COUNT + (1 if game.blight_rate else 0)
    if game.observation == "image":
        return Box(0, WHITE, (maps + counters, game.size, game.size), np.uint8)
    return Box(0, 1, (len(METRIC_NAMES) + counters + maps * game.zones**2,))


class SubstrateEpisodes:
    """A batch with one episode of `game` per generator in `rngs`."""

    def __init__(self, game: Game, rngs: Sequence[Generator]) -> None:
        count = len(rngs)
        self.game = game
        self.worlds = [game.sample_world(rng) for rng in rngs]
        self.blights: dict[int, Blights] = {}  # By env index; empty if `game.blight_rate` is 0.
        self.steps = np.zeros(count, np.int64)
        self.wounds_remaining = np.zeros(count, np.int64)  # Unused if `game.wounds` is 0.
        self._returns = np.zeros(count)
        self._metrics = np.zeros((count, len(METRIC_NAMES)))
        self._initialize(np.arange(count), rngs)

    def restart(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        """Reset the episodes at `env_indices`, using `rngs[i]` for `env_indices[i]`."""
        for env_index, rng in zip(env_indices, rngs, strict=True):
            self.worlds[env_index] = self.game.sample_world(rng)
        self._initialize(env_indices, rngs)

    def _initialize(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        game = self.game
        if game.blight_rate:
            for env_index, rng in zip(env_indices.tolist(), rngs, strict=True):
                speed = rng.uniform(*game.blight_speeds)
                blight_rng = np.random.default_rng(rng.integers(2**63))
                self.blights[env_index] = Blights(self.worlds[env_index], game.blight_rate, speed, blight_rng)
        self._advance(env_indices.tolist(), game.head_start, step_blights=False)
        self.steps[env_indices] = 0
        self._returns[env_indices] = 0
        self.wounds_remaining[env_indices] = game.wounds

    def _advance(self, env_indices: Sequence[int], generations: int, *, step_blights: bool) -> None:
        """Advance the worlds at `env_indices` by `generations` and update their metrics, in parallel across worlds."""

        def advance_world(job_index: int) -> None:
            env_index = env_indices[job_index]
            world = self.worlds[env_index]
            world.step(generations)
            if step_blights:
                self.blights[env_index].step()
            metrics = world.diversity()
            self._metrics[env_index] = [metrics[key] for key in METRIC_NAMES]

        example = self.worlds[0]
        # A custom rule may be stateful, so it is never called from two threads.
        has_custom_rules = any(world.own_rules for world in self.worlds)
        work = 0 if has_custom_rules else generations * example.size * example.work_per_cell
        run_parallel(advance_world, len(env_indices), work)

    def wound(self, env_index: int, row: float, col: float, radius: float) -> None:
        """Erase a disc of the world at `env_index`, and stop each blight whose source lies in the disc."""
        world = self.worlds[env_index]
        damage_mask = world.disc(row, col, radius)
        world.erase(damage_mask)
        if self.blights:
            self.blights[env_index].stop_in_mask(damage_mask)

    def step(self, actions: np.ndarray) -> Float64Array:
        """Apply `actions`, advance each world by `game.generations`, and return the rewards."""
        for env_index, action in enumerate(actions):
            self.game.apply_action(self, env_index, action)
        self._advance(range(len(self.worlds)), self.game.generations, step_blights=bool(self.blights))
        self.steps += 1
        rewards = self.game.compute_rewards(dict(zip(METRIC_NAMES, self._metrics.T, strict=True)), self.steps)
        self._returns += rewards
        return rewards

    def observe(self, game: Game | None = None) -> np.ndarray:
        """Return each world's observation in the format of `game`, which defaults to `self.game`."""
        game = game or self.game
        counters = [np.minimum(self.steps / game.horizon, 1)]
        if game.wounds:
            counters.append(self.wounds_remaining / game.wounds)
        return self._make_images(game, counters) if game.observation == "image" else self._make_vectors(game, counters)

    def _make_vectors(self, game: Game, counters: list[Float64Array]) -> NDArray[np.float32]:
        parts: list[np.ndarray] = [
            self._metrics[:, :_COUNT_METRICS] / game.size**2,
            self._metrics[:, _COUNT_METRICS:],
            *counters,
        ]
        parts.append(compute_zone_maps(self.worlds, game.zones))
        if game.blight_rate:
            parts.append(np.sqrt(compute_zone_fractions(self._get_blight_masks(), game.zones)))
        return np.concatenate([part.reshape(len(self.worlds), -1) for part in parts], 1, dtype=np.float32)

    def _make_images(self, game: Game, counters: list[Float64Array]) -> Images:
        planes = [compute_cell_planes(self.worlds)]
        if game.blight_rate:
            planes.append(self._get_blight_masks()[:, None] * np.uint8(WHITE))
        for counter in counters:
            grays = np.rint(WHITE * counter).astype(np.uint8)
            planes.append(np.broadcast_to(grays[:, None, None, None], (len(grays), 1, game.size, game.size)))
        return np.concatenate(planes, 1)

    def _get_blight_masks(self) -> BoolArray:
        return np.stack([blights.covered for blights in self.blights.values()])

    def get_done_mask(self) -> BoolArray:
        """Return the mask of extinct worlds."""
        return self._metrics[:, 0] == 0

    def info(self) -> Metrics:
        """Return the diversity metrics and `score`, the return divided by the horizon."""
        counts = self._metrics[:, :_COUNT_METRICS].T.astype(np.int64)
        ratios = self._metrics[:, _COUNT_METRICS:].T.copy()
        metrics: Metrics = dict(zip(METRIC_NAMES, [*counts, *ratios], strict=True))
        metrics["score"] = self._returns / self.game.horizon
        return metrics
