"""Mid-episode damage: a disc of cells dies during an episode, and later revives with zero state.

The damage is an entry of the observation, so that an algorithm that replays a step also replays its damage. A policy
removes the entry before feature extraction: it is an input of neither the cells nor the critic.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from nca_envs.checks import check_float, check_int

# The key of the damage entry: the row and column of the disc's center, from 0 to 1, and the fraction of dead cells.
DAMAGE_KEY = "tissue_wound"
# The key of the env's observation, if that is not a Dict.
OBSERVATION_KEY = "tissue_senses"
_MAX_PHASE_STEPS = 10**9

Observations = Tensor | dict[str, Tensor]


def has_damage_entry(space: spaces.Space) -> bool:
    """Return whether `space` has the damage entry."""
    return isinstance(space, spaces.Dict) and DAMAGE_KEY in space.spaces


def add_damage_entry(space: spaces.Space) -> spaces.Dict:
    """Return `space` as a Dict with the damage entry."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION_KEY: space}
    return spaces.Dict([*parts.items(), (DAMAGE_KEY, spaces.Box(0, 1, (3,)))])


def remove_damage_entry(space: spaces.Space) -> spaces.Space:
    """Invert `add_damage_entry`. A space without the entry is returned unchanged."""
    if not isinstance(space, spaces.Dict) or DAMAGE_KEY not in space.spaces:
        return space
    if OBSERVATION_KEY in space.spaces:
        return space[OBSERVATION_KEY]
    return spaces.Dict([(key, part) for key, part in space.items() if key != DAMAGE_KEY])


def split_damage(observation: Observations) -> tuple[Observations, Tensor | None]:
    """Return the env's observation and the damage entry, or None if it has none."""
    if not isinstance(observation, dict) or DAMAGE_KEY not in observation:
        return observation, None
    others = {key: part for key, part in observation.items() if key != DAMAGE_KEY}
    return others.get(OBSERVATION_KEY, others), observation[DAMAGE_KEY]


def compute_alive_mask(damage: Tensor, coordinates: Tensor) -> Tensor:
    """Return the alive mask (B, N) under `damage` (B, 3). `coordinates` (N, 2) are zero-based rows and columns."""
    centers = damage[:, None, :2] * (coordinates.amax(0) + 1) - 0.5
    distances = (coordinates - centers).square().sum(-1)
    ranks = distances.argsort(dim=1, stable=True).argsort(1)
    return ranks >= torch.round(damage[:, 2:] * len(coordinates))


class MidFlightDamage(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Damages the policy that acts in an env: healthy phases alternate with phases in which a disc of cells is dead.

    Every episode starts healthy, and each disc has a new center. A dead cell neither sends messages nor votes, and
    revives with zero state. Every BraiNCA policy and `DamageableMlpPolicy` train and act under this wrapper. It has a
    separate random generator, so a seed gives the same episode with and without it.

    Args:
        env: any env.
        share: the fraction of the cells in a disc.
        healthy: the minimum and maximum steps of a healthy phase.
        wounded: the minimum and maximum steps of a damaged phase.
    """

    def __init__(
        self,
        env: gym.Env,
        share: float = 0.25,
        *,
        healthy: tuple[int, int] = (10, 50),
        wounded: tuple[int, int] = (50, 150),
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, share=share, healthy=healthy, wounded=wounded)
        super().__init__(env)
        if has_damage_entry(env.observation_space):
            raise ValueError("`env` is already wrapped in MidFlightDamage, which must be applied only once")
        self.share = check_float("share", share, 0, 1)
        self.healthy = _check_step_range("healthy", healthy)
        self.wounded = _check_step_range("wounded", wounded)
        self.observation_space = add_damage_entry(env.observation_space)
        self._rng = np.random.default_rng()
        self._start_phase(is_damaged=False)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._start_phase(is_damaged=False)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> dict[str, Any]:
        if self._steps_left == 0:
            self._start_phase(is_damaged=not self._is_damaged)
        self._steps_left -= 1
        parts = observation if isinstance(observation, dict) else {OBSERVATION_KEY: observation}
        return {**parts, DAMAGE_KEY: self._damage.copy()}

    def _start_phase(self, *, is_damaged: bool) -> None:
        min_steps, max_steps = self.wounded if is_damaged else self.healthy
        self._is_damaged = is_damaged
        self._steps_left = int(self._rng.integers(min_steps, max_steps, endpoint=True))
        self._damage = np.array([*self._rng.random(2), self.share] if is_damaged else [0, 0, 0], np.float32)


def _check_step_range(name: str, step_range: tuple[int, int]) -> tuple[int, int]:
    if np.shape(step_range) != (2,):
        raise ValueError(f"`{name}` must be (minimum steps, maximum steps), such as (10, 50), got {step_range!r}")
    min_steps = check_int(f"the minimum of {name}", step_range[0], 1, _MAX_PHASE_STEPS)
    return min_steps, check_int(f"the maximum of {name}", step_range[1], min_steps, _MAX_PHASE_STEPS)
