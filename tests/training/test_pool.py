"""The pool's storage, its replacement policies, and training on tasks other than images."""

import functools

import numpy as np
import pytest
import torch

from nca_envs import Objective, Physics, Setup, Task
from nca_envs.grid.objective import CrossEntropy
from nca_envs.morphogenesis.task import PictureTask
from nca_policies import GrowingRule
from nca_training import Callback, DefaultLoss, train
from nca_training.trainers.assessment import LossAssessor, ObjectiveAssessor
from nca_training.trainers.pool import Pool
from nca_training.trainers.replacement import UNIFORM_COUNT, DefaultReplacement, Replacement, RolloutOutcome
from nca_training.trainers.replacement_bank import BankSettings
from nca_training.trainers.rollback import DivergenceRollback

SMALL = {"rollout": (4, 6), "pool_size": 8, "hidden": 16, "progress": False}


def erase_where_target_is_positive(target, rng):
    return target[0] > 0


def erase_channel_one(target, rng):
    mask = np.zeros((3, *target.shape[1:]), bool)
    mask[1] = True
    return mask


class Copy(Task):
    """Output the input, which is new noise in every episode."""

    input_channels = 1
    damage = (erase_where_target_is_positive,)

    def __init__(self, size=4):
        self.shape = (3, size, size)

    def draw(self, rng):
        target = rng.uniform(-1, 1, (1, *self.shape[1:])).astype(np.float32)
        return Setup(np.zeros(self.shape, np.float32), target, target)


class MeanDistance(Objective):
    """A whole-grid error whose minimum is most of an empty grid's."""

    def errors(self, grids, targets):
        return 1 + (grids[:, 0].mean((1, 2)) - 0.5) ** 2

    def figures(self, grids, targets):
        return {"brightness": grids[:, 0].mean((1, 2))}


class FromNoise(Copy):
    objective = MeanDistance()
    input_channels = 0

    def draw(self, rng):
        return Setup(rng.normal(0, 0.3, self.shape).astype(np.float32), super().draw(rng).target)


def compute_mean_loss(states, targets, scale=1, offset=0):
    return offset + scale * (states[:, 0].mean((1, 2)) - 0.5).square()


def make_pool(task, size=4, mask_counts=(1,)):
    return Pool(task, size, BankSettings((0,), mask_counts, True), np.random.default_rng(0), torch.device("cpu"))


def commit(pool, update, final, midpoint=None, **decisions):
    """Commit `final` as the rollouts of all the pool's states. Each of `decisions` is a list of booleans."""
    pool.bank.replenish()
    indices = np.arange(pool.size)
    masks = [torch.tensor(decisions.get(name, [False] * pool.size)) for name in Replacement._fields]
    midpoint = final if midpoint is None else midpoint
    is_converged = torch.ones(pool.size, dtype=torch.bool)
    is_used = pool.commit(pool.gather(torch.from_numpy(indices)), midpoint, final, masks, is_converged)
    pool.bank.record_use(update, indices, is_used.numpy())


def make_outcome(count, error, **changes):
    errors, false = torch.full([count], error), torch.zeros(count, dtype=torch.bool)
    uniforms = torch.rand(UNIFORM_COUNT, count, generator=torch.Generator().manual_seed(0))
    return RolloutOutcome(None, None, errors, errors + 1, errors, errors, false, false, uniforms)._replace(**changes)


def get_column(run, key):
    return [row[key] for row in run.history if key in row]


class CountStages(Callback):
    def __init__(self):
        self.stages = []

    def on_progress(self, run, status):
        self.stages += run.trainer.pool.stages


def test_pool_commit_applies_each_decision():
    pool = make_pool(Copy(), 5)
    old_targets = pool.targets.clone()
    final = torch.ones(5, 3, 4, 4)
    decisions = {name: [index == row for index in range(5)] for row, name in enumerate(Replacement._fields)}
    commit(pool, 1, final, final / 2, **decisions)
    assert pool.stages == ["fresh", "partly grown", "changing", "wounded", "mature"]
    expected = torch.stack([0 * final[0], final[0] / 2, final[0], final[0] * (old_targets[3] <= 0), final[0]])
    assert torch.equal(pool.grids, expected)
    assert (pool.targets != old_targets).flatten(1).any(1).tolist() == [True, False, True, False, False]
    assert torch.equal(pool.inputs, pool.targets)


@pytest.mark.parametrize("decision", ["reset", "switch"])
def test_pool_never_reuses_setup_and_damages_current_target(decision):
    pool, final, targets = make_pool(Copy()), torch.ones(4, 3, 4, 4), []
    for update in range(1, 21, 2):
        commit(pool, update, final, **{decision: [True] * 4})
        targets.append(pool.targets.clone())
        commit(pool, update + 1, final, damage=[True] * 4)
        assert torch.equal(pool.grids, final * (pool.targets <= 0))
    assert len(torch.cat(targets).unique(dim=0)) == 40


def test_pool_switch_samples_training_distribution():
    class HeldOut(Copy):
        def draw_for_training(self, rng):
            return super().draw(rng)._replace(target=np.full((1, 4, 4), 7, np.float32))

    pool = make_pool(HeldOut())
    commit(pool, 1, torch.ones(4, 3, 4, 4), switch=[True] * 4)
    assert (pool.targets == 7).all()


@pytest.mark.parametrize("method", ["draw_switch", "draw_switch_for_training"])
def test_pool_switch_uses_custom_method(method):
    task = Copy()
    setattr(task, method, lambda target, inputs, rng: (-target, inputs))
    pool = make_pool(task)
    expected = -pool.targets
    commit(pool, 1, torch.ones(4, 3, 4, 4), switch=[True] * 4)
    assert torch.equal(pool.targets, expected)


def test_pool_damage_erases_chosen_channels():
    task = Copy()
    task.damage = (erase_channel_one,)
    pool = make_pool(task)
    commit(pool, 1, torch.ones(4, 3, 4, 4), damage=[True, True, True, False])
    assert pool.grids.mean((2, 3)).tolist() == [[1, 0, 1]] * 3 + [[1, 1, 1]]


def test_pool_damage_leaves_a_cell_alive():
    halves = iter([slice(0, 6), slice(6, 12)] * 4)

    def erase_next_half(target, rng):
        mask = np.zeros((12, 12), bool)
        mask[next(halves)] = True
        return mask

    pool = make_pool(PictureTask(target_size=8, grid_size=12, damage=erase_next_half), mask_counts=(2,))
    commit(pool, 1, torch.ones(4, 16, 12, 12), damage=[True] * 4)
    assert pool.grids.mean((0, 1, 3)).tolist() == [0] * 6 + [1] * 6


def test_pool_sample_indices_are_distinct_within_two_windows():
    pool = make_pool(Copy(), 12)
    batches = [pool.sample_indices(3, update // 2) for update in range(20)]
    assert all(len(set(np.concatenate(batches[start : start + 4]))) == 12 for start in range(0, 18, 2))


def test_default_replacement_matches_its_probabilities():
    policy = DefaultReplacement(restart_share=0.2, switch_probability=0.25, damage_probability=0.4)
    fractions = [mask.float().mean() for mask in policy(make_outcome(20_000, 0.01))]
    assert fractions == pytest.approx([0.2, 0.1, 0.25, 0.75 * 0.4], abs=0.01)


@pytest.mark.parametrize(("tolerance", "expected"), [(0, 1), (0.5, 0.3)])
def test_default_replacement_resets_stalled_state_without_damage(tolerance, expected):
    outcome = make_outcome(20_000, 0.25, is_stalled=torch.ones(20_000, dtype=torch.bool))
    replacement = DefaultReplacement(restart_share=0, tolerance=tolerance)(outcome)
    assert replacement.reset.float().mean() == pytest.approx(expected, abs=0.01)
    assert not replacement.damage.any()


def test_objective_assessor_finds_stalled_and_diverged_states():
    pool = make_pool(Copy())
    sample = pool.gather(torch.arange(4))
    final = sample.targets * torch.tensor([1, 0.5, 0.1, 4]).view(4, 1, 1, 1)
    assessment = ObjectiveAssessor(Copy.objective, pool.grids, pool.targets)(sample, final, final, None)
    assert assessment.errors.tolist() == pytest.approx([0, 0.25, 0.81, 9])
    assert assessment.is_stalled.tolist() == [False, False, True, True]
    assert assessment.is_diverged.tolist() == [False, False, False, True]


def test_objective_assessor_accepts_noise_worse_than_empty_grid():
    pool = make_pool(Copy())
    pool.grids[:] = 10
    sample = pool.gather(torch.arange(4))
    assessor = ObjectiveAssessor(Copy.objective, pool.grids, pool.targets)
    assert not assessor(sample, sample.grids, sample.grids, None).is_diverged.any()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e6, 0), (1e-6, 0), (1, 100), (1, -100)])
def test_loss_assessor_errors_ignore_scale_and_offset(scale, offset):
    pool = make_pool(Copy(), 8)
    loss = functools.partial(compute_mean_loss, scale=scale, offset=offset)
    assessor = LossAssessor(loss, pool.grids, pool.targets, 8, 8)
    commit(pool, 1, pool.grids.clone())
    # An initial state's loss is 0.25, and the lower quartile of these is 0.05.
    losses = offset + scale * torch.tensor([0.01, 0.04, 0.05, 0.06, 0.1, 0.15, 0.2, 0.25])
    first, second = (assessor(pool.gather(torch.arange(8)), None, None, losses) for _ in range(2))
    assert second.errors.tolist() == pytest.approx([0, 0, 0, 0.05, 0.25, 0.5, 0.75, 1], abs=1e-3)
    assert not first.is_stalled.any()
    assert second.is_stalled.tolist() == [False] * 7 + [True]


def test_loss_assessor_measures_from_ideal_target():
    pool = make_pool(Copy())
    assessor = LossAssessor(Copy.objective.errors, pool.grids, pool.targets, 4, 4, is_target_ideal=True)
    losses = pool.targets.square().mean((1, 2, 3)).max() * torch.tensor([0.4, 0.6, 0.8, 1])
    assessment = assessor(pool.gather(torch.arange(4)), None, None, losses)
    assert assessment.errors.tolist() == pytest.approx([0.4, 0.6, 0.8, 1], abs=1e-3)


def test_loss_assessor_finds_diverged_states():
    pool = make_pool(Copy())
    assessor = LossAssessor(compute_mean_loss, pool.grids, pool.targets, 4, 4)
    assessment = assessor(pool.gather(torch.arange(4)), None, None, torch.tensor([0.1, 0.9, 1.1, torch.nan]))
    assert assessment.is_diverged.tolist() == [False, False, True, True]


def test_rollback_waits_while_deferred():
    rule = GrowingRule()
    rollback = DivergenceRollback(rule, torch.optim.SGD(rule.parameters()))
    for _ in range(2 * DivergenceRollback.MAX_CONSECUTIVE_FAILURES):
        assert not rollback.record_update(failed=True, defer=True)
    assert rollback.record_update(failed=True)


def test_rollback_restores_weights_after_consecutive_failures():
    rule, pool = GrowingRule(), make_pool(PictureTask(target_size=8, grid_size=12))
    rollback = DivergenceRollback(rule, torch.optim.SGD(rule.parameters()), pool)
    torch.nn.init.constant_(rule.out.bias, -1)
    pool.grids[:] = 0
    for _ in range(DivergenceRollback.MAX_CONSECUTIVE_FAILURES):
        rollback.record_update(failed=True)
    assert not rule.out.bias.any()
    assert rollback.rate_factor == 0.5
    assert pool.grids.flatten(1).any(1).all()
    with pytest.raises(FloatingPointError, match="died or exploded"):
        for _ in range(DivergenceRollback.MAX_CONSECUTIVE_FAILURES * DivergenceRollback.MAX_ROLLBACKS):
            rollback.record_update(failed=True)


@pytest.mark.parametrize(
    "settings", [{"loss": functools.partial(compute_mean_loss, scale=1e4, offset=-50)}, {}], ids=["loss", "objective"]
)
def test_train_statistical_goal_keeps_and_damages_states(settings):
    counter = CountStages()
    run = train("grow", task=FromNoise, restart_share=0.05, updates=150, callbacks=[counter], **SMALL, **settings)
    assert np.mean(get_column(run, "reset_fraction")) < 0.25
    assert counter.stages.count("wounded") > 0.15 * len(counter.stages)
    # An initial state's brightness is 0.
    assert (run.trainer.pool.grids[:, 0].mean((1, 2)) - 0.5).abs().median() < 0.2
    assert [row["step"] for row in run.history if "brightness" in row] == [100, 150]
    assert ("residual" in run.history[-1]) == ("loss" not in settings)


def test_train_custom_replacement_decides_resets():
    def reset_first(outcome):
        return Replacement(reset=torch.arange(4) == 0, switch=torch.arange(4) > 0)

    run = train("grow", task=Copy, replacement=reset_first, updates=3, **SMALL)
    assert get_column(run, "reset_fraction") == [0.25] * 3
    assert set(run.trainer.pool.stages) == {"fresh", "changing"}


def test_train_resets_diverged_states_under_any_policy():
    rule = GrowingRule(4)
    torch.nn.init.constant_(rule.out.bias, 5)
    settings = {"rollout": (8, 8), "updates": 1, "progress": False}
    run = train("grow", task=Copy, rule=rule, replacement=lambda outcome: Replacement(), **settings)
    assert get_column(run, "reset_fraction") == [1]


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"replacement": lambda outcome: None}, "must return an nca_training.Replacement"),
        ({"replacement": lambda outcome: Replacement(damage=outcome.errors)}, "Replacement.damage` must be a boolean"),
        ({"replacement": DefaultReplacement(), "tolerance": 1}, "`tolerance` must be omitted"),
        ({"replacement": 3}, "`replacement` must be a callable"),
        ({"loss_count": 5}, "loss_count"),
        ({"switch_probability": 2}, "switch_probability"),
        ({"env_variants": ["channels=8"]}, "must have channels=16, got 8"),
        ({"env_variants": [3]}, "each of `env_variants`"),
        ({"task": Copy, "env_variants": ["grid_size=9"]}, "`env_variants` must be omitted"),
        ({"task": [Copy, FromNoise]}, "must have input_channels=1, got 0"),
        ({"task": []}, "length of `task`"),
    ],
)
def test_train_invalid_pool_setting_raises(settings, pattern):
    with pytest.raises(ValueError, match=pattern):
        train("grow", updates=1, **SMALL, **settings)


def test_train_loss_count_averages_evenly_spaced_steps():
    class Counting(Copy):
        physics = Physics(fire_rate=1)

    def get_brightness(states, targets):
        return states.mean((1, 2, 3))

    rule = GrowingRule(4)
    torch.nn.init.constant_(rule.out.bias, 1)
    settings = {"rollout": (9, 9), "loss_count": 3, "updates": 1, "progress": False}
    run = train("grow", task=Counting, rule=rule, loss=get_brightness, **settings)
    assert run.history[0]["loss"] == pytest.approx((3 + 6 + 9) / 3)


@pytest.mark.parametrize(
    ("settings", "expected_sizes"),
    [
        (
            {"target_size": 6, "grid_size": 8, "env_variants": [{"grid_size": 10}, "grid_size=(12, 9) angle=0"]},
            [10, 12],
        ),
        ({"task": [Copy(5), Copy(7)]}, [5, 7]),
    ],
)
def test_train_variants_take_turns_and_resume_exactly(tmp_path, settings, expected_sizes):
    class Interrupt(Callback):
        def on_progress(self, run, status):
            if run.done == 5:
                raise KeyboardInterrupt

    loss = f"{__name__}:compute_mean_loss"
    settings = SMALL | settings | {"updates": 12, "loss": loss, "switch_probability": 0.3}
    whole = train("grow", **settings)
    assert [pool.grids.shape[2] for pool in whole.trainer.pools] == expected_sizes
    assert all(set(pool.stages) != {"fresh"} for pool in whole.trainer.pools)
    with pytest.raises(KeyboardInterrupt):
        train("grow", **settings, out=tmp_path, checkpoint_seconds=0, callbacks=[Interrupt()])
    code = {name: settings[name] for name in ("task", "loss") if name in settings}
    resumed = train("grow", resume=tmp_path, progress=False, **code)
    torch.testing.assert_close(resumed.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)


def test_default_loss_is_finite_for_empty_target():
    states = torch.full((1, 2, 3), 0.5)
    assert DefaultLoss(power=1)(states, torch.zeros(1, 1, 3)).item() == pytest.approx(0.251)


def test_default_loss_does_not_penalize_large_target():
    states = torch.full((1, 2, 3), 5.0)
    assert DefaultLoss(power=1)(states, states[:, :1]).item() == pytest.approx(1e-3)


def test_default_loss_penalizes_hidden_channels_but_not_logits():
    states, targets = torch.tensor([20.0, -20, 4]).view(1, 3, 1), torch.tensor([1.0, 0]).view(1, 2, 1)
    assert DefaultLoss(CrossEntropy(), power=1)(states, targets).item() == pytest.approx(1e-3 + 1 / np.log(2))
