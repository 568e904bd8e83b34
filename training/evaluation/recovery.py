"""Recovery from each damage family of a grid task."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nca_envs.episode_env import Info, get_time_limit
from nca_envs.frames import Frame
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.objective import FAILURE_RESIDUAL
from nca_envs.grid.task import DamageType, Task, get_damage_name
from nca_envs.interfaces import Grids
from nca_envs.morphogenesis.damage import UndrawableDamageError
from nca_policies.rules.base import Rule

from . import FAILURE_STEPS, OVERGROWTH_THRESHOLD
from .agents import ResolvedAgent
from .long_horizon import advance_episodes, measure_overgrowth
from .player import Player
from .returns import compute_finite_mean, get_final_metrics, has_own_failure_test, summarize_metrics
from .score_curve import render_first_grid, sample_steps
from .summary import HELD_OUT, Summary, get_family_role, summarize_long_horizon, summarize_recovery

# If the env has no damage, the growth phase and the recovery phase each last at most this many steps.
_GROWTH_STEPS = 128
# A batch of grids with more elements would not fit in the CPU cache.
_MAX_BATCH_ELEMENTS = 400_000
_ENV_DAMAGE = "env damage"
# The maximum number of points of a recovery curve.
_CURVE_POINTS = 257
# The same for a hidden-state curve. Each point stores a control batch, within a total of `_MAX_CONTROL_ELEMENTS`.
_HIDDEN_CURVE_POINTS = 25
_MAX_CONTROL_ELEMENTS = 2**26
_FILM_FRAME_COUNT = 64

GridPlayer = Player[GridEpisodes]
Damages = Mapping[str, Sequence[DamageType]]


def record_errors(player: GridPlayer, steps: Sequence[int]) -> np.ndarray:
    """Return the errors (B, len(steps)) at each of `steps`, which are counted from now."""
    return np.stack([player.episodes.errors for _ in _iter_steps(player, steps)], 1)


def _iter_steps(player: GridPlayer, steps: Sequence[int]) -> Iterator[int]:
    """Play up to each of `steps`, which are counted from now, and yield it."""
    for step, step_count in zip(steps, np.diff(steps, prepend=0).tolist(), strict=True):
        _play(player, step_count)
        yield step


def _play(player: GridPlayer, step_count: int) -> None:
    # A leaderboard's locality check must see the steps that are scored, so only a bare rule may use its rollout.
    if step_count > 1 and player.episodes.task.physics.has_fixed_mask and isinstance(player.agent, Rule):
        advance_episodes(player, step_count)
    else:
        player.play(step_count)


def _branch_player(player: GridPlayer, damage: Sequence[DamageType], *, visible_only: bool = False) -> GridPlayer:
    branch = Player.on_grids(player.agent, player.episodes.branch(damage, visible_only=visible_only))
    branch.memory = copy.deepcopy(player.memory)
    return branch


def compute_residuals(player: GridPlayer) -> np.ndarray:
    return player.episodes.errors / player.episodes.empty_errors


def _compute_hidden_distances(episodes: GridEpisodes, control_grids: Grids) -> np.ndarray:
    visible_channels = episodes.targets.shape[1]
    squares = np.square(episodes.grids[:, visible_channels:] - control_grids[:, visible_channels:])
    return squares.sum(tuple(range(1, squares.ndim)), np.float64)


class _Measurement(NamedTuple):
    """A batch's array arguments of `summarize_recovery` and `summarize_long_horizon`, and its final metrics."""

    errors: np.ndarray
    scores: np.ndarray
    hidden: np.ndarray
    residuals: np.ndarray
    overgrowth: np.ndarray
    failed: np.ndarray
    metrics: list[Info]


class RecoveryEvaluator:
    """Measures recovery by replaying the env's episodes from the same seeds under each damage family.

    Args:
        resolved: the agent and its env.
        failure_steps: the number of steps after damage at which failure is measured, or the end of the env's episode
            if that is later. 0 disables the measurement.

    Attributes:
        films: the first episode's frames after each measured damage. `record_worst_and_typical` adds two more.
    """

    def __init__(self, resolved: ResolvedAgent, failure_steps: int = FAILURE_STEPS) -> None:
        env = resolved.env_config.reference_env
        self.agent = resolved.policy
        self.env_config = resolved.env_config.with_fallback_damage()
        self.is_env_damage_known = "damage" not in resolved.env_config.missing_kwargs
        self.trained_on = resolved.metadata.damage_types
        self.task: Task = env.get_wrapper_attr("task")
        self.episode_steps = episode_steps = get_time_limit(env) or self.task.episode_steps
        if self.task.damage:
            self.damage_step = self.task.wound_step
            self.recovery_steps = self.episode_steps - self.damage_step
        else:
            self.damage_step = self.recovery_steps = min(self.episode_steps, _GROWTH_STEPS)
        if self.recovery_steps < 1:
            raise ValueError(f"`max_episode_steps` must exceed damage step {self.damage_step}, got {episode_steps}")
        self.failure_steps = failure_steps and max(failure_steps, self.recovery_steps)
        self.films: dict[str, list[Frame]] = {}
        self._curve_steps = sample_steps(self.recovery_steps, _CURVE_POINTS)
        hidden_points = max(2, min(_HIDDEN_CURVE_POINTS, _MAX_CONTROL_ELEMENTS // math.prod(self.task.shape)))
        self._hidden_steps = [self._curve_steps[i] for i in sample_steps(len(self._curve_steps) - 1, hidden_points)]
        self._damage_by_name: dict[str, DamageType] = {}

    def make_players(self, seeds: range, task: Task | None = None) -> list[GridPlayer]:
        """Return players of undamaged episodes, in cache-sized batches. `task` replaces the env's task."""
        undamaged_task = copy.copy(task or self.task)
        undamaged_task.damage = ()
        batch_size = max(1, _MAX_BATCH_ELEMENTS // math.prod(undamaged_task.shape))
        rngs = [np.random.default_rng(seed) for seed in seeds]
        batches = (rngs[first : first + batch_size] for first in range(0, len(rngs), batch_size))
        return [Player.on_grids(self.agent, GridEpisodes(undamaged_task, batch)) for batch in batches]

    def measure_damages(
        self,
        players: list[GridPlayer],
        damages: Damages,
        *,
        visible_only: bool = False,
        damage_step: int | None = None,
        on_progress: Callable[[int], object] = lambda episodes: None,
    ) -> dict[str, Summary]:
        """Return the metrics of each damage that fits the target. `damage_step` overrides the default step."""
        batches_by_name: dict[str, list[_Measurement]] = defaultdict(list)
        for player in players:
            _play(player, self.damage_step if damage_step is None else damage_step)
            for name, batch in self._measure_batch(player, damages, visible_only).items():
                batches_by_name[name].append(batch)
            on_progress(len(player.returns))
        summaries = {}
        for name, batches in batches_by_name.items():
            if len(batches) == len(players):
                errors, scores, hidden, *long_horizon_arrays, infos = map(np.concatenate, zip(*batches, strict=True))
                summary = summarize_recovery(errors, scores, hidden, _compute_empty_error(players), self._curve_steps)
                summary["hidden_curve_steps"] = self._hidden_steps
                summary["metrics"] = {key: compute_finite_mean(info[key] for info in infos) for key in infos[0]}
                summaries[name] = summary | (summarize_long_horizon(*long_horizon_arrays) if self.failure_steps else {})
        return summaries

    def _measure_batch(self, player: GridPlayer, damages: Damages, visible_only: bool) -> dict[str, _Measurement]:
        # Hidden states are compared with those of an undamaged control that has the same fire masks.
        control = _branch_player(player, ())
        control_grids = {step: control.episodes.grids.copy() for step in _iter_steps(control, self._hidden_steps)}
        batches_by_name = {}
        for name, damage in damages.items():
            try:
                damaged = _branch_player(player, damage, visible_only=visible_only)
            except UndrawableDamageError:
                continue
            episodes = damaged.episodes
            film = None if name in self.films else self.films.setdefault(name, [])
            errors, hidden = [], []
            for step in _iter_steps(damaged, self._curve_steps):
                errors.append(episodes.errors)
                if step in control_grids:
                    hidden.append(_compute_hidden_distances(episodes, control_grids[step]))
                if film is not None:
                    film.append(render_first_grid(episodes))
            scores, metrics = episodes.info()["score"], get_final_metrics(episodes)
            if self.failure_steps:
                advance_episodes(damaged, self.failure_steps - self.recovery_steps)
            failed = episodes.task.objective.get_failure_mask(episodes.grids, episodes.targets)
            long_horizon_arrays = compute_residuals(damaged), measure_overgrowth(episodes), failed
            batches_by_name[name] = _Measurement(
                np.stack(errors, 1), scores, np.stack(hidden, 1), *long_horizon_arrays, metrics
            )
        return batches_by_name

    def record_worst_and_typical(self, families: Mapping[str, Summary], seeds: range) -> dict[str, Any]:
        """Record the worst and the median episode in `films`. Return their families, seeds and recorded steps."""
        ranked = sorted(
            (residual, family, seed)
            for family, summary in families.items()
            for seed, residual in zip(seeds, summary["late_residuals"], strict=True)
        )
        # Quadratic spacing puts the most frames just after the damage.
        steps = np.unique((np.linspace(0, 1, _FILM_FRAME_COUNT) ** 2 * self.failure_steps).round().astype(int))
        filmed: dict[str, Any] = {"steps": steps.tolist()}
        for name, (residual, family, seed) in {"worst": ranked[-1], "typical": ranked[len(ranked) // 2]}.items():
            (player,) = self.make_players(range(seed, seed + 1))
            _play(player, self.damage_step)
            damaged = _branch_player(player, (self._damage_by_name[family],))
            self.films[name] = [render_first_grid(damaged.episodes) for _ in _iter_steps(damaged, steps.tolist())]
            filmed[name] = {"family": family, "seed": seed, "late_residual": residual}
        return filmed

    def measure_undamaged_scores(self, seeds: range) -> list[float]:
        scores = []
        for player in self.make_players(seeds):
            _play(player, self.episode_steps)
            scores += player.episodes.info()["score"].tolist()
        return scores

    def get_own_damage_types(self) -> list[DamageType]:
        """Return the env's damage types that are not among its task's `wound_families`."""
        return [item for item in self.task.damage if self.is_env_damage_known and item not in self.task.wound_families]

    def measure_own_damage(self, seeds: range) -> dict[str, Any]:
        """Return the recovery metrics of each of `get_own_damage_types`, for an env that has no families."""
        damages = {name: (value,) for name, value in _name_damage_types(self.get_own_damage_types()).items()}
        players = self.make_players(seeds)
        return self._describe_own_damage(self.measure_damages(players, damages), players)

    def _describe_own_damage(self, summaries: Mapping[str, Summary], players: list[GridPlayer]) -> dict[str, Any]:
        """Return the `env_damage` entry of a result, and the conditions of all its recovery measurements."""
        return {
            "env_damage": {name: {"role": "env", **summary} for name, summary in summaries.items()},
            "steps_before_wound": self.damage_step,
            "steps_to_heal": self.recovery_steps,
            "failure_steps": self.failure_steps,
            "failure_residual": None if has_own_failure_test(self.task.objective) else FAILURE_RESIDUAL,
            "overgrown_above": OVERGROWTH_THRESHOLD,
            "empty_error": _compute_empty_error(players),
        }

    def measure(
        self, seeds: range, families: Sequence[DamageType], on_progress: Callable[[int], object] = lambda episodes: None
    ) -> dict[str, Any]:
        """Return the metrics of each family, their means, and the scores of the env's own episodes.

        `score` is the mean over `families`. `env_score` is None if the env's custom damage function is missing.
        """
        own_types = self.get_own_damage_types()
        self._damage_by_name = _name_damage_types([*families, *own_types])
        damages: dict[str, Sequence[DamageType]] = {name: (value,) for name, value in self._damage_by_name.items()}
        family_names = [name for name, value in self._damage_by_name.items() if value in families]
        env_damage = next((name for name in damages if damages[name] == tuple(self.task.damage)), _ENV_DAMAGE)
        if self.task.damage and self.is_env_damage_known:
            damages[env_damage] = self.task.damage
        players = self.make_players(seeds)
        summaries = self.measure_damages(players, damages, on_progress=on_progress)
        env_scores: list[float] = []
        if self.is_env_damage_known and not self.task.damage:
            env_scores = self.measure_undamaged_scores(seeds)
        elif self.is_env_damage_known and env_damage in summaries:
            env_scores = summaries[env_damage]["scores"]

        trained_on = None if self.trained_on is None else list(self.trained_on)
        roles = {
            name: get_family_role(get_damage_name(self._damage_by_name[name]), trained_on)
            for name in family_names
            if name in summaries
        }
        rows = {name: {"role": role, **summaries[name]} for name, role in roles.items()}
        held_out = [summary for summary in rows.values() if summary["role"] == HELD_OUT]
        score = _compute_mean([summary["score"] for summary in rows.values()])
        own_names = [name for name in self._damage_by_name if name not in family_names and name in summaries]
        metric_names = next(iter(rows.values()))["metrics"] if rows else ()
        means = {name: compute_finite_mean(row["metrics"][name] for row in rows.values()) for name in metric_names}
        return summarize_metrics(means) | {
            "score": score,
            "scores": np.mean([summary["scores"] for summary in rows.values()], 0).tolist() if rows else [],
            "mean_score": score,
            "env_score": _compute_mean(env_scores),
            "env_scores": env_scores,
            "held_out_score": _compute_mean([summary["score"] for summary in held_out]),
            "mean_final_error": _compute_mean([summary["final_error"] for summary in rows.values()]),
            "failures": _compute_mean([summary["failures"] for summary in rows.values() if self.failure_steps]),
            "trained_on": trained_on,
            "families": rows,
            **self._describe_own_damage({name: summaries[name] for name in own_names}, players),
            "undrawable": [name for name in family_names if name not in rows],
        }


def _name_damage_types(damage_types: Sequence[DamageType]) -> dict[str, DamageType]:
    """Return the distinct `damage_types` by their names without a module. Equal names are numbered."""
    by_name: dict[str, DamageType] = {}
    for damage_type in damage_types:
        if damage_type not in by_name.values():
            name = re.split("[:.]", get_damage_name(damage_type))[-1] if callable(damage_type) else damage_type
            is_taken = name in (*by_name, _ENV_DAMAGE, "worst", "typical")
            by_name[f"{name} {len(by_name) + 1}" if is_taken else name] = damage_type
    return by_name


def _compute_empty_error(players: list[GridPlayer]) -> float:
    return float(np.concatenate([player.episodes.empty_errors for player in players]).mean())


def _compute_mean(values: Sequence[float]) -> float | None:
    """Return the mean, or None without values. Unlike `compute_finite_mean`, it keeps a NaN from raising a score."""
    return float(np.mean(values)) if values else None
