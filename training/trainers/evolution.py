"""A natural evolution strategy that sees only each episode's score: the recipe grow-es."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from nca_envs.checks import check_choice, check_float, check_int
from nca_envs.grid.task import Task, get_damage_name
from nca_envs.morphogenesis.dynamics import VISIBLE
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.env_config import EnvConfig
from nca_policies.optimization import compute_lr_factors, step_optimizer
from nca_policies.rules.custom import make_rule
from nca_policies.rules.growing import GrowingRule

from ..evaluation import TUNING_SEED
from ..evaluation.agents import resolve_agent
from ..evaluation.env_families import get_default_kwargs
from ..evaluation.population import PopulationScorer
from ..recipes.evolution import Evolution
from ..runs.devices import resolve_device
from ..runs.run import Checkpointable, Run
from .optimizers import make_optimizer
from .search_distribution import MatrixNormal, compute_pair_utilities
from .task_setup import log_episode, log_target, make_task

_IMAGE_COUNT = 10
_DEFAULT_ACTIVE_CHANNELS = 8
_MAX_POPULATION_ELEMENTS = 2**28
# The standard deviations of the initial hidden weights, times √features: for a cell's own channels, and for the
# derivatives, which are several times smaller but carry all information about direction.
_INITIAL_STATE_GAIN = 0.5
_INITIAL_DERIVATIVE_GAIN = 2.5
# The initial standard deviations of the perturbations of the hidden layer and the output layer.
_INITIAL_STDS = (0.03, 0.003)
# The largest change per generation of the perturbations' log scale.
_LOG_SCALE_RATE = 0.02
# The bound on the log of the perturbations' size, relative to their initial size. A flat score reaches it.
_MAX_LOG_GAIN = math.log(30)
# The lower bound of a score's distance from 1, so that the perturbations persist once every episode is solved.
_MIN_SCORE_GAP = 0.01
# The progress bar shows the mean score of this many generations.
_SCORE_WINDOW = 20


class EvolutionTrainer:
    """Each generation scores antithetic perturbations of the rule, and updates the rule and their distribution.

    Each layer is one matrix, whose last column is its bias. The search covers only the active channels' entries.
    """

    def __init__(self, settings: Evolution) -> None:
        self.settings = settings
        self.total = check_int("generations", settings.generations, 1, 10**8)
        _check_settings(settings)
        _, record = make_task(_with_env_target(settings))
        task = record.env_config.reference_env.get_wrapper_attr("task")
        if settings.damage and not task.damage:
            raise ValueError(f"`damage` must be omitted, because {settings.env!r} has none, got {settings.damage!r}")
        task.check_trainable()
        record.trained_on = [get_damage_name(damage_type) for damage_type in task.damage]
        self.task: Task | None = task
        self.agent = _make_rule(settings, task)
        self.agent.record = record

        # The population plays in an env without the unused channels, which gives the same scores in less time.
        active_count = _count_active_channels(settings, task)
        env_config = record.env_config
        if active_count < task.shape[0]:
            env_config = env_config.with_overrides(channels=active_count)
        member = _make_rule(settings, env_config.reference_env.get_wrapper_attr("task"))
        self.scorer = PopulationScorer(resolve_agent(member.to(resolve_device(settings.device)), env=env_config))
        element_count = settings.population_size * self.scorer.parameter_count
        check_int("population_size × the rule's parameters", element_count, 1, _MAX_POPULATION_ELEMENTS)
        self.group_count = settings.population_size // settings.group_size
        self._steps_per_generation = (
            (settings.population_size + self.group_count) * settings.episodes * self.scorer.time_limit
        )
        self.cost_in_env_steps = self.total * self._steps_per_generation

        self.generator = torch.Generator().manual_seed(settings.seed)
        self._channels = torch.tensor([*range(active_count), *range(task.shape[0], self.agent.channels)])
        self._features = torch.arange(self.agent.hidden.in_features).view(-1, self.agent.channels)[:, self._channels]
        self._initialize_weights()
        matrices = self._get_matrices()
        self.distributions = [
            MatrixNormal((len(matrix), matrix.shape[1]), std)
            for matrix, std in zip(matrices, _INITIAL_STDS, strict=True)
        ]
        self.scale = {"log_scale": 0.0}
        # The optimizer sees the matrices in coordinates in which the perturbations are standard normal.
        self._whitened = [torch.zeros_like(matrix, requires_grad=True) for matrix in matrices]
        self.optimizer = make_optimizer(settings, self._whitened, settings.learning_rate)
        self.parts: dict[str, Checkpointable] = {
            "rule": self.agent,
            "optimizer": self.optimizer,
            "distributions": nn.ModuleList(self.distributions),
            "scale": self.scale,
            "generator": self.generator,
        }

    def train(self, run: Run) -> None:
        log_target(run)
        for done in range(run.done + 1, self.total + 1):
            metrics = self._run_generation(done)
            run.check_finite()
            run.log(done, metrics)
            run.results["env_steps"] = done * self._steps_per_generation
            run.advance(done, f"score {np.mean([row['score'] for row in run.history[-_SCORE_WINDOW:]]):.3f}")
            if done * _IMAGE_COUNT // self.total > (done - 1) * _IMAGE_COUNT // self.total:
                log_episode(run, done, f"after {done:,} generations")

    @torch.no_grad()
    def _run_generation(self, done: int) -> dict[str, float]:
        """Take one update, and return its metrics."""
        settings = self.settings
        matrices = self._get_matrices()
        scale = math.exp(self.scale["log_scale"])
        normals = [torch.randn(settings.population_size // 2, *m.shape, generator=self.generator) for m in matrices]
        perturbations = [scale * item.transform(z) for item, z in zip(self.distributions, normals, strict=True)]
        scores, rule_score = self._score_perturbations(matrices, perturbations)
        slopes, curvatures = compute_pair_utilities(scores)

        for index, whitened in enumerate(self._whitened):
            whitened.copy_(self.distributions[index].whiten(matrices[index]) / scale)
            whitened.grad = -torch.tensordot(slopes, normals[index], 1) / len(slopes)
        previous = [whitened.clone() for whitened in self._whitened]
        factors = compute_lr_factors(done, 1 - (done - 1) / self.total, warmup_updates=10, hold_fraction=0.25)
        rate = settings.learning_rate * min(factors)
        step_optimizer(self.optimizer, rate)
        for index, distribution in enumerate(self.distributions):
            matrices[index] += scale * distribution.transform(self._whitened[index] - previous[index])
            distribution.adapt(normals[index], curvatures, settings.covariance_rate)
        self._set_matrices(matrices)

        population_score = scores.mean().item()
        drop = (rule_score - population_score) / max(abs(1 - rule_score), _MIN_SCORE_GAP)
        change = _LOG_SCALE_RATE * float(np.clip(1 - drop / settings.score_drop, -1, 1))
        # The covariance contracts throughout a run, and the scale must be free to compensate.
        max_log_scale = _MAX_LOG_GAIN - max(distribution.compute_log_gain() for distribution in self.distributions)
        self.scale["log_scale"] = min(self.scale["log_scale"] + change, max_log_scale)
        return {
            "train/score": rule_score,
            "train/population_score": population_score,
            "train/perturbation_scale": scale,
            "train/learning_rate": rate,
        }

    def _score_perturbations(self, matrices: list[Tensor], perturbations: list[Tensor]) -> tuple[Tensor, float]:
        """Return the scores (groups, 2, pairs) under ± each perturbation, and the unperturbed rule's mean score."""
        settings = self.settings
        columns = []
        for matrix, perturbation in zip(matrices, perturbations, strict=True):
            grouped = perturbation.unflatten(0, (self.group_count, -1))
            members = (matrix + torch.cat([grouped, -grouped, torch.zeros_like(grouped[:, :1])], 1)).flatten(0, 1)
            columns += [members[:, :, :-1].flatten(1), members[:, :, -1]]
        # A group shares its episodes, so its ranks ignore their difficulty. The groups differ, so none is overfitted.
        seeds = torch.randint(TUNING_SEED - settings.episodes, (self.group_count,), generator=self.generator)
        first_seeds = seeds.repeat_interleave(settings.group_size + 1).numpy()
        scores = self.scorer.compute_scores(torch.cat(columns, 1).numpy(), first_seeds, settings.episodes)
        by_group = torch.from_numpy(scores).view(self.group_count, -1)
        return by_group[:, :-1].unflatten(1, (2, -1)), by_group[:, -1].mean().item()

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Sample the hidden weights of the active channels. All other weights are zero, as is the rule's update."""
        gains = torch.full(self._features.shape, _INITIAL_DERIVATIVE_GAIN)
        gains[0] = _INITIAL_STATE_GAIN
        weight = self.agent.hidden.weight.zero_()
        normals = torch.randn(len(weight), gains.numel(), generator=self.generator)
        weight[:, self._features.flatten()] = normals * gains.flatten() / math.sqrt(gains.numel())

    @torch.no_grad()
    def _get_matrices(self) -> list[Tensor]:
        hidden, out = self.agent.hidden, self.agent.out
        return [
            torch.column_stack([hidden.weight[:, self._features.flatten()], hidden.bias]),
            torch.column_stack([out.weight, out.bias])[self._channels],
        ]

    @torch.no_grad()
    def _set_matrices(self, matrices: list[Tensor]) -> None:
        hidden, out = self.agent.hidden, self.agent.out
        hidden.weight[:, self._features.flatten()] = matrices[0][:, :-1]
        hidden.bias[:] = matrices[0][:, -1]
        out.weight[self._channels] = matrices[1][:, :-1]
        out.bias[self._channels] = matrices[1][:, -1]


def _check_settings(settings: Evolution) -> None:
    group_size = check_int("group_size", settings.group_size, 2, 2**16)
    population_size = check_int("population_size", settings.population_size, 2, 2**16)
    if group_size % 2:
        raise ValueError(f"`group_size` must be even, got {group_size}")
    if population_size % group_size:
        raise ValueError(f"`population_size` must be a multiple of group_size={group_size}, got {population_size}")
    check_int("episodes", settings.episodes, 1, 10_000)
    check_choice("perception", settings.perception, ("laplacian", "sobel"))
    check_float("score_drop", settings.score_drop, 0, 10, above=True)
    check_float("covariance_rate", settings.covariance_rate, 0, 1)
    check_float("learning_rate", settings.learning_rate, 0, 100, above=True)


def _with_env_target(settings: Evolution) -> Evolution:
    """Return `settings` with the registered `target` of an image env, unless they have one."""
    if settings.target is not None or settings.task is not None:
        return settings
    env_config = EnvConfig(settings.env)
    if not isinstance(env_config.task, PictureTask):
        return settings
    env_kwargs = get_default_kwargs(env_config.reference_env) | env_config.get_spec().kwargs
    return dataclasses.replace(settings, target=env_kwargs["target"])


def _count_active_channels(settings: Evolution, task: Task) -> int:
    """Return the number of state channels that the rule uses. Custom components and seed points may use them all."""
    if (
        isinstance(task, PictureTask)
        and all(component is None for component in (settings.task, settings.objective, settings.physics))
        and all(isinstance(component, str) for component in (task.start, *task.damage))
        and len(task.seed_points) == 1
    ):
        if settings.active_channels is None:
            return min(_DEFAULT_ACTIVE_CHANNELS, task.shape[0])
        return check_int("active_channels", settings.active_channels, VISIBLE, task.shape[0])
    if settings.active_channels is not None:
        raise ValueError(
            "`active_channels` requires an image env with one seed point and no custom start, damage, objective or "
            f"physics, got {settings.active_channels!r}"
        )
    return task.shape[0]


def _make_rule(settings: Evolution, task: Task) -> GrowingRule:
    channels = task.shape[0] + task.input_channels
    kwargs = {"channels": channels, "hidden": settings.hidden, "perception": settings.perception}
    rule = make_rule(GrowingRule, kwargs, task.physics.max_update, task.input_channels, len(task.shape) - 1)
    assert isinstance(rule, GrowingRule)
    rule.physics = task.physics
    return rule
