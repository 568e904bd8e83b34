"""Heuristic policies for the substrate and surgeon envs: the "script" baseline."""

from typing import NamedTuple

import numpy as np

from nca_envs.grid.physics import dilate_mask
from nca_envs.morphogenesis.dynamics import get_mature_mask
from nca_envs.substrate.env import AttackEnv, StewardEnv
from nca_envs.surgeon.env import SurgeonEnv

from .baselines import StatelessAgent

# The rule clears pixels below this intensity without a cut.
_MIN_STRAY_INTENSITY = 20


class HeuristicParameters(NamedTuple):
    """The parameters of `StewardScript`. All but the last are in action units.

    Attributes:
        mutation, inheritance: the mutation rate and the inheritance rate.
        blight_radius: the damage radius for a blighted zone.
        stale_radius: the damage radius for the zone with the most living cells relative to its genome count.
        alive_threshold: the fraction of living cells above which that zone is damaged.
    """

    mutation: float
    inheritance: float
    blight_radius: float
    stale_radius: float
    alive_threshold: float


# `python -m benchmarks.experiments.outside_agents scripts` found these, on the tuning seeds.
DEFAULT_PARAMETERS = HeuristicParameters(
    mutation=0.25, inheritance=0.04, blight_radius=0, stale_radius=0.51, alive_threshold=0.75
)
BLIGHT_PARAMETERS = HeuristicParameters(
    mutation=0.21, inheritance=0.34, blight_radius=0.71, stale_radius=0.64, alive_threshold=0.82
)


def _get_zone_maps(observations: np.ndarray, map_count: int, zones: int) -> np.ndarray:
    """Return the zone maps (map_count, B, zones²) at the end of a substrate's observations."""
    return observations[:, -map_count * zones**2 :].reshape(-1, map_count, zones**2).swapaxes(0, 1)


class StewardScript(StatelessAgent):
    """Uses constant rates. Damages the most blighted zone or, in a crowded world, the least diverse zone."""

    def __init__(self, env: StewardEnv, parameters: HeuristicParameters | None = None) -> None:
        _check_observation(env)
        self.zones = env.zones
        self.has_blight = bool(env.blight_rate)
        self.parameters = parameters or (BLIGHT_PARAMETERS if self.has_blight else DEFAULT_PARAMETERS)

    def select_actions(self, observations: np.ndarray) -> np.ndarray:
        parameters = self.parameters
        alive_map, genome_map, *blight_maps = _get_zone_maps(observations, 3 if self.has_blight else 2, self.zones)
        zones = (alive_map - 2 * genome_map).argmax(1)
        radii = np.where(observations[:, 0] > parameters.alive_threshold, parameters.stale_radius, 0)
        for blight_map in blight_maps:
            zones = np.where(blight_map.any(1), blight_map.argmax(1), zones)
            radii = np.where(blight_map.any(1), parameters.blight_radius, radii)
        rows, cols = ((2 * index + 1) / self.zones - 1 for index in np.divmod(zones, self.zones))
        return np.stack(np.broadcast_arrays(parameters.mutation, parameters.inheritance, rows, cols, radii), 1)


class AttackScript(StatelessAgent):
    """Damages the zone with the most living cells."""

    def __init__(self, env: AttackEnv) -> None:
        _check_observation(env)
        self.zones = env.zones

    def select_actions(self, observations: np.ndarray) -> np.ndarray:
        alive_map, _ = _get_zone_maps(observations, 2, self.zones)
        return 1 + alive_map.argmax(1)


class SurgeonScript(StatelessAgent):
    """Selects the cut that removes the most cells outside the target. Ties go to the fewest removed inside it."""

    def __init__(self, env: SurgeonEnv) -> None:
        cuts = env.operation.cuts
        self.target_mask = dilate_mask(dilate_mask(get_mature_mask(env.operation.task.target))).ravel()
        self.cuts = cuts.reshape(len(cuts), -1).T.astype(np.float64)
        self.cut_costs = self.target_mask @ self.cuts / (1 + self.target_mask.sum())  # Below 1, so it only breaks ties.

    def select_actions(self, observations: np.ndarray) -> np.ndarray:
        stray_mask = (observations.reshape(len(observations), -1) > _MIN_STRAY_INTENSITY) & ~self.target_mask
        return (stray_mask @ self.cuts - self.cut_costs).argmax(1)


def _check_observation(env: StewardEnv | AttackEnv) -> None:
    if env.observation != "figures":
        raise ValueError(f"the 'script' baseline requires observation='figures', got {env.observation!r}")
