"""Backpropagation through time from a sample pool: regenerate, regrow, morph and similar recipes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nca_envs.checks import check_int
from nca_envs.grid.task import Task, stack_setups
from nca_envs.interfaces import IndexArray
from nca_envs.morphogenesis.task import PictureTask
from nca_policies import cuda_graphs
from nca_policies.optimization import compute_lr_factors, step_optimizer

from ..recipes.backpropagation import TaskBackpropagation
from ..runs.devices import copy_to_device, copy_to_host
from ..runs.object_graph import is_array, is_literal, walk_setting
from ..runs.run import Checkpointable, Run
from . import pool_setup
from .assessment import LossAssessor, ObjectiveAssessor
from .losses import DefaultLoss
from .optimizers import make_optimizer
from .pool import Pool
from .pool_update import PoolUpdate, RolloutPlan, UpdateResult, UpdateSummary
from .replacement import UNIFORM_COUNT
from .replacement_bank import RESET, BankSettings
from .rollback import DivergenceRollback
from .stages import Stage, plan_curricula
from .task_setup import log_episode, log_target
from .warm_start import get_inherited_env_kwargs, resolve_starting_rule

_IMAGE_COUNT = 10
# The number of a pool's updates between two logs of the task's own metrics.
_TASK_METRICS_INTERVAL = 100
# The progress bar shows the mean of this many updates.
_STATUS_UPDATES = 20
# One update in this many uses `practice_noise`.
_NOISE_INTERVAL = 4
# The fraction of a run after which the learning rate decays. With stages it is later, so the last stage still learns.
_HOLD_FRACTION = 0.2
_STAGED_HOLD_FRACTION = 0.6
# The number of batches of initial states from which an assessor takes its scale.
_REFERENCE_BATCHES = 4
# The choices for the number of updates in a window. They divide the interval at which `Soap` synchronizes.
_WINDOW_SIZES = (10, 5, 2)
# With graphs, a rollout has one of these evenly spaced lengths, each with its own midpoint. This orders the midpoints.
_GRAPH_MIDPOINT_RANKS = (3, 6, 1, 4, 7, 2, 5, 0)


class _LaunchedUpdate(NamedTuple):
    """An update whose results the host has not read."""

    number: int
    pool: Pool
    indices: IndexArray
    learning_rate: float
    result: UpdateResult


class PoolTrainer:
    """Each update rolls out a batch from a pool, commits the states to the pool, and takes a gradient step.

    The updates are grouped in windows, which have one update unless the device replays graphs. The host launches a
    window's updates, replenishes the pools' banks while the device is busy, and then reads all the results at once.

    Attributes:
        curricula: the stages of each of the `env_variants`, which take turns. Without variants there is one list.
        pools: one pool for each curriculum.
    """

    def __init__(self, settings: TaskBackpropagation) -> None:
        self.settings = settings = resolve_starting_rule(settings)
        self.total = check_int("updates", settings.updates, 1, 10**8)
        rule_kwargs = pool_setup.get_rule_kwargs(settings)
        env_kwargs = {"channels": settings.channels} | get_inherited_env_kwargs(settings, rule_kwargs)
        task, record, self.curricula = plan_curricula(settings, env_kwargs)
        self.task: Task | None = task
        pool_setup.check_settings(settings, [stage for stages in self.curricula for stage in stages])
        self.cost_in_env_steps = _count_env_steps(self.curricula, settings.batch_size)

        self.agent = pool_setup.make_task_rule(settings, rule_kwargs, task)
        last_stages = [stages[-1] for stages in self.curricula]
        self._has_custom_code = pool_setup.has_custom_code(settings, last_stages, self.agent)
        self.device = pool_setup.choose_device(settings, last_stages, self.agent)
        self.agent.to(self.device)
        if self.agent.record.env_id is not None:  # A warm start.
            parent_damage = self.agent.record.trained_on
            all_damage = dict.fromkeys([*(parent_damage or ()), *(record.trained_on or ())])
            record.trained_on = None if parent_damage is None else list(all_damage)
        self.agent.record = record

        self.rng = np.random.default_rng(settings.seed)
        self.fire_generator = torch.Generator().manual_seed(settings.seed)
        self._updates = [self._make_update(index, stages[0].task) for index, stages in enumerate(self.curricula)]
        self.pools = [update.pool for update in self._updates]
        self.optimizer = make_optimizer(settings, self.agent.parameters(), settings.learning_rate)
        self.rollback = DivergenceRollback(self.agent, self.optimizer, *self.pools)
        self.parts: dict[str, Checkpointable] = {
            "rule": self.agent,
            "optimizer": self.optimizer,
            "pool": self.pool,
            **{f"pool {index}": pool for index, pool in enumerate(self.pools) if index},
            "rescue": self.rollback,
            "rng": self.rng,
            "fire": self.fire_generator,
            "assessors": nn.ModuleList(update.assessor for update in self._updates),
            "losses": nn.ModuleList(item.loss for item in self._updates if isinstance(item.loss, nn.Module)),
            "policies": nn.ModuleList(item.policy for item in self._updates if isinstance(item.policy, nn.Module)),
        }

        self._uses_graphs = cuda_graphs.can_capture(self.device)
        sizes = (size for size in _WINDOW_SIZES if 2 * size * settings.batch_size <= settings.pool_size)
        self.window_size = next(sizes, 1) if self._uses_graphs else 1
        self.graphed_update = cuda_graphs.GraphedFunction(
            PoolUpdate.__call__,
            lambda: [tensor for update in self._updates for tensor in update.get_tensors()],
            name="The training update",
            generators=[self.fire_generator],
            max_graphs=2 * len(_GRAPH_MIDPOINT_RANKS) * len(self.pools),
        )
        self._python_state: list[int | str] = []

    @property
    def stages(self) -> list[Stage]:
        """The first curriculum, which is the only one that can have several stages."""
        return self.curricula[0]

    @property
    def pool(self) -> Pool:
        """The first pool."""
        return self.pools[0]

    def _make_update(self, index: int, task: Task) -> PoolUpdate:
        settings = self.settings
        custom_loss, policy = pool_setup.make_custom_loss(settings, task), pool_setup.make_policy(settings, task)
        loss = DefaultLoss(task.objective, settings.loss_power) if custom_loss is None else custom_loss
        for component in (loss, policy):
            if isinstance(component, nn.Module):
                component.to(self.device)
        has_switches = settings.replacement is not None or pool_setup.get_switch_probability(settings, task) > 0
        bank_settings = BankSettings((settings.seed, index), settings.wounds, has_switches)
        pool = Pool(task, settings.pool_size, bank_settings, self.rng, self.device)

        rng = np.random.default_rng(settings.seed)
        setups = [task.draw_for_training(rng) for _ in range(_REFERENCE_BATCHES * settings.batch_size)]
        grids, targets, _ = (copy_to_device(batch, self.device) for batch in stack_setups(task, setups))
        has_default_loss, has_cell_errors = custom_loss is None, task.objective.has_cell_errors
        return PoolUpdate(
            rule=self.agent,
            pool=pool,
            loss=loss,
            loss_count=settings.loss_count,
            assessor=ObjectiveAssessor(task.objective, grids, targets)
            if has_default_loss and has_cell_errors
            else LossAssessor(
                loss, grids, targets, settings.batch_size, settings.pool_size, isinstance(task, PictureTask)
            ),
            policy=policy,
            generator=None if self.device.type == "cuda" else self.fire_generator,
            # A whole-grid objective that only scores need not accept tensors.
            has_residual=has_default_loss or has_cell_errors,
        )

    def train(self, run: Run) -> None:
        log_target(run)
        with torch.random.fork_rng([self.device], enabled=self.device.type == "cuda"):
            launched: list[_LaunchedUpdate] = []
            for number in range(run.done + 1, self.total + 1):
                must_read = run.needs_every_update or self._is_read_due(run, number)
                launched.append(self.launch_update(number, is_first=not launched, is_last=must_read))
                if must_read:
                    self._read_results(run, launched)
                    launched = []
        self.graphed_update.clear()  # The graphs hold the memory of a rollout.
        run.results["env_steps"] = self.cost_in_env_steps

    def _is_read_due(self, run: Run, number: int) -> bool:
        is_stage_end = any(number == stage.end for stage in self.stages)
        return number % self.window_size == 0 or is_stage_end or self._is_image_due(run, number)

    def _is_image_due(self, run: Run, number: int) -> bool:
        is_next_part = number * _IMAGE_COUNT // self.total > (number - 1) * _IMAGE_COUNT // self.total
        return is_next_part and run.wants_pictures

    def launch_update(self, number: int, *, is_first: bool = True, is_last: bool = True) -> _LaunchedUpdate:
        """Run the update `number`, from 1. `is_first` and `is_last` refer to the updates that are read together."""
        settings = self.settings
        turn, index = divmod(number - 1, len(self.pools))
        update = self._updates[index]
        stage = next(stage for stage in self.curricula[index] if number <= stage.end)
        if update.pool.task is not stage.task:
            update.pool.set_task(stage.task)
        if self._uses_graphs and self._has_custom_code and (is_first or not self.graphed_update.graph_count):
            self._discard_outdated_graphs()
        if self.device.type == "cuda":  # A checkpoint thus needs no state of a GPU's generator.
            torch.cuda.default_generators[self.device.index].manual_seed(int(self.rng.integers(2**62)))

        indices = update.pool.sample_indices(settings.batch_size, (number - 1) // self.window_size)
        plan = self._sample_plan(stage, is_noisy=(turn + 1) % _NOISE_INTERVAL == 0)
        uniforms = self.rng.random((UNIFORM_COUNT, settings.batch_size), np.float32)
        self.agent.train()
        result = self.graphed_update(update, plan, *(copy_to_device(x, self.device) for x in (indices, uniforms)))
        if is_last:  # Before the optimizer's step, which may wait for the device.
            for pool in self.pools:
                pool.bank.replenish()

        parameters = (parameter for parameter in self.agent.parameters() if parameter.requires_grad)
        for parameter, gradient in zip(parameters, result.gradients, strict=True):
            parameter.grad = gradient
        hold = _HOLD_FRACTION if len(self.stages) == 1 else _STAGED_HOLD_FRACTION
        factors = compute_lr_factors(number, 1 - (number - 1) / self.total, warmup_updates=50, hold_fraction=hold)
        learning_rate = settings.learning_rate * self.rollback.rate_factor * min(factors)
        step_optimizer(self.optimizer, learning_rate)
        return _LaunchedUpdate(number, update.pool, indices, learning_rate, result)

    def _sample_plan(self, stage: Stage, *, is_noisy: bool) -> RolloutPlan:
        min_steps, max_steps = stage.rollout
        if self._uses_graphs:
            count = len(_GRAPH_MIDPOINT_RANKS)
            choice = int(self.rng.integers(count))
            steps = min_steps + round((max_steps - min_steps) * choice / (count - 1))
            midpoint_step = int(steps * (1 / 6 + (_GRAPH_MIDPOINT_RANKS[choice] + 0.5) / count / 2))
        else:
            steps = int(self.rng.integers(min_steps, max_steps + 1))
            midpoint_step = int(self.rng.integers(steps // 6, steps * 2 // 3))
        state_noise = max(stage.task.physics.state_noise, self.settings.practice_noise if is_noisy else 0)
        return RolloutPlan(steps, midpoint_step, state_noise)

    def _discard_outdated_graphs(self) -> None:
        """Discard the graphs if a Python value in custom code has changed, since a replay would use the old one."""
        components = [(u.loss, u.policy, u.pool.task.physics, u.pool.task.objective) for u in self._updates]
        values = (node.value for node in walk_setting("components", [self.agent, components]))
        leaves = (value for value in values if is_array(value) or is_literal(value))
        python_state = [id(value) if isinstance(value, Tensor) else repr(value) for value in leaves]
        if python_state != self._python_state:
            self.graphed_update.clear()
        self._python_state = python_state

    def _read_results(self, run: Run, launched: list[_LaunchedUpdate]) -> None:
        """Copy the results of `launched` to the host, with one synchronization, and report them to `run`."""
        summaries, use_masks = copy_to_host(
            torch.stack([update.result.summary for update in launched]),
            torch.stack([update.result.is_used for update in launched]),
        )
        is_valid = True
        for update, values, is_used in zip(launched, summaries.tolist(), use_masks > 0, strict=True):
            summary = UpdateSummary(*values)
            if not summary.has_finite_weights:
                run.check_finite()
            update.pool.bank.record_use(update.number, update.indices, is_used)
            is_valid = bool(summary.has_finite_gradients) and summary.usable_count == len(update.indices)
            failed = not (summary.has_finite_gradients and summary.usable_count)
            # Acting only at a window's end makes the run independent of how often the results are read.
            if self.rollback.record_update(failed=failed, defer=update.number % self.window_size != 0):
                run.note("The pool died or exploded: restoring earlier weights and halving the learning rate.")
            metrics = self._compute_task_metrics(update) | {
                "train/loss": summary.loss,
                **({"train/residual": summary.residual} if all(item.has_residual for item in self._updates) else {}),
                "train/reset_fraction": is_used[RESET].mean(),
                "train/learning_rate": update.learning_rate,
                "train/rescues": self.rollback.count,
            }
            run.log(update.number, metrics)

        done = launched[-1].number
        run.results["rescues"] = self.rollback.count
        run.advance(done, _format_status(run.history[-_STATUS_UPDATES:]))
        if self._is_image_due(run, done):
            run.show("pool", done, [self.pool.render()])
            if is_valid:
                log_episode(run, done, f"after {done:,} updates")

    def _compute_task_metrics(self, update: _LaunchedUpdate) -> dict[str, float]:
        """Return the batch means of the objective's metrics, if they are due. Only the last variant has them."""
        turn_count, remainder = divmod(update.number, len(self.pools))
        if remainder or (turn_count % _TASK_METRICS_INTERVAL and turn_count != self.total // len(self.pools)):
            return {}
        final, targets = update.result.final.cpu().numpy(), update.result.targets.cpu().numpy()
        if not np.isfinite(final).all():
            return {}
        metrics = update.pool.task.objective.figures(final, targets)
        return {f"task/{name}": float(np.mean(values)) for name, values in metrics.items()}


def _count_env_steps(curricula: list[list[Stage]], batch_size: int) -> int:
    """Return the expected number of steps of all grids in a run."""
    doubled_steps = sum(
        np.diff([stage.end for stage in stages], prepend=0) @ [sum(stage.rollout) for stage in stages]
        for stages in curricula
    )
    return int(doubled_steps) * batch_size // (2 * len(curricula))


def _format_status(rows: list[dict[str, float]]) -> str:
    if "residual" in rows[-1]:
        return f"residual {np.mean([row.get('residual', np.nan) for row in rows]):.2%}"
    return f"loss {np.mean([row['loss'] for row in rows]):.4g}"
