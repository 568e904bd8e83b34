import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from nca_policies import BraiNCARule, GrowingRule, PatternRule
from tests.oracles import brainca
from tests.oracles.morphogenesis import compute_dense_update, run_dense_rollout


def make_random_rule(channels=16, scale=0.1, **kwargs):
    """Return a rule under which cells are born and die at every step."""
    torch.manual_seed(0)
    rule = GrowingRule(channels, **kwargs)
    for parameter in (rule.hidden.bias, rule.out.weight, rule.out.bias):
        torch.nn.init.normal_(parameter, std=scale)
    return rule


def make_sparse_grid(channels=16, density=0.06):
    grid = torch.randn(3, channels, 13, 18) * 0.3
    grid[:, 3] = (torch.rand(3, 13, 18) < density) * 0.15
    return grid


@pytest.mark.parametrize(
    ("channels", "scale", "max_update", "density", "dtype"),
    [
        (16, 0.1, 32, 0.06, torch.float32),
        (16, 0.1, 0.2, 0.06, torch.float32),
        (16, 0.1, 32, 1, torch.float32),
        (5, 3, 32, 0.06, torch.float32),  # States radius the clamp.
        (16, 0.1, 0.2, 0.06, torch.float64),  # The path that every other device takes.
    ],
)
def test_rollout_matches_dense_oracle(channels, scale, max_update, density, dtype):
    rule = make_random_rule(channels, scale, max_update=max_update).to(dtype)
    grid = make_sparse_grid(channels, density).to(dtype).requires_grad_()
    fire, weights = torch.rand(3 if scale > 1 else 8, 3, 1, 13, 18) < 0.5, torch.randn_like(grid)
    fast = rule.rollout(grid, len(fire), fire=fire)
    dense = run_dense_rollout(functools.partial(compute_dense_update, rule), grid, fire, max_update)
    assert fast.any()
    assert scale < 1 or fast.abs().max() == 32
    inputs = [grid, *rule.parameters()]
    results = ([out, *torch.autograd.grad(out, inputs, weights)] for out in (fast, dense))
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert torch.equal(rule.rollout(grid.detach(), len(fire), fire=fire), fast)


def test_rollout_dead_cell_update_keeps_neighbor_alive():
    # The mature cell turns itself off, while every empty cell proposes alpha 1.
    w1, w2 = np.zeros((12, 1)), np.zeros((1, 4))
    w1[3, 0], w2[0, 3] = 1, -2
    rule = GrowingRule.from_arrays(w1, [0], w2, [1, 0, 0, 1])
    grid, fire = torch.zeros(1, 4, 1, 4), torch.tensor([True, False, True, False]).view(1, 1, 1, 1, 4)
    grid[0, 3, 0, 0], grid[0, 0, 0, 1] = 1, 0.5
    assert rule.rollout(grid, 1, fire=fire)[0, 0, 0].tolist() == [0, 0.5, 0, 0]


def test_rollout_firing_is_unbiased_independent_and_seeded():
    rule = GrowingRule.from_arrays(np.zeros((12, 1)), [0], np.zeros((1, 4)), [1, 0, 0, 0])
    grid = torch.ones(4, 4, 64, 64)
    first, again, other = (rule.rollout(grid, 20, fire_rate=0.3, generator=torch.manual_seed(s)) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    counts = first[:, 0].detach() - 1
    assert (counts.mean().item(), counts.var().item()) == pytest.approx((20 * 0.3, 20 * 0.3 * 0.7), rel=0.04)
    for axis in range(3):
        assert abs(np.corrcoef(counts.flatten(), counts.roll(1, axis).flatten())[0, 1]) < 0.03


def test_rollout_is_identity_for_new_rule_or_empty_grid():
    grid = make_sparse_grid(density=1)
    assert torch.equal(GrowingRule().rollout(grid, 5), grid)
    for rule in (make_random_rule(), BraiNCARule()):
        empty = rule.rollout(grid * 0, 3)
        empty.sum().backward()
        assert not empty.any()


def test_predict_matches_clipped_oracle():
    rule, grid = make_random_rule(max_update=0.3), make_sparse_grid()
    grid[:, :, 5:] = 0
    expected = compute_dense_update(rule, grid).clamp(-0.3, 0.3).detach().numpy()
    np.testing.assert_allclose(rule.predict(grid.numpy())[0], expected, atol=1e-5)
    np.testing.assert_allclose(rule.predict(grid[0].numpy())[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("make_rule", "env_id", "kwargs"),
    [
        (lambda: make_random_rule(max_update=1), "NCA/Grow-v0", {"fire_rate": 1}),
        (lambda: BraiNCARule(max_update=1), "NCA/Regenerate-v0", {"fire_rate": 1}),
        (lambda: PatternRule(long_range=True), "NCA/Pattern-v0", {}),
    ],
)
def test_rollout_matches_env_steps(make_rule, env_id, kwargs):
    rule, env = make_rule(), gym.make(env_id, **kwargs)
    observation, _ = env.reset(seed=0)
    expected = rule.rollout(torch.from_numpy(observation)[None], 6, fire_rate=1)[0].detach()
    for _ in range(6):
        observation = env.step(rule.predict(observation)[0])[0]
    np.testing.assert_allclose(observation, expected, atol=1e-4)
    assert np.isfinite(evaluate_policy(rule, Monitor(env), 1)[0])


@pytest.mark.parametrize(
    ("make_rule", "radius"),
    [
        (BraiNCARule, 1),
        (lambda: PatternRule(shape=(4, 5)), 1),
        (lambda: PatternRule(shape=(4, 5), neighbourhood=5, long_range=True), 2),
    ],
)
def test_brainca_rules_match_oracle(make_rule, radius):
    rule, grid = make_rule(), torch.randn(1, 16, 4, 5)
    positions = list(np.ndindex(4, 5))
    states = {position: grid[0, :, *position] for position in positions}
    edges = brainca.get_long_range_sources(rule.tissue, positions) if isinstance(rule, PatternRule) else None
    refined = brainca.update_per_cell(
        rule.cell, states, dict.fromkeys(positions, torch.zeros(0)), radius=radius, edges=edges
    )
    expected = torch.stack(list(refined.values()), 1).view_as(grid)
    torch.testing.assert_close(grid + rule(grid), expected, rtol=0, atol=2e-5)
    if isinstance(rule, PatternRule):
        torch.testing.assert_close(
            rule.rollout(grid, 3), brainca.run_pattern_on_arrays(rule, grid, 3), rtol=0, atol=5e-5
        )


def test_rule_invalid_shape_raises():
    with pytest.raises(ValueError, match=r"\(B, 16, H, W\), got \(1, 18, 8, 8\)"):
        GrowingRule().predict(np.zeros((18, 8, 8)))
    with pytest.raises(ValueError, match="`fire` must have shape"):
        GrowingRule().rollout(make_sparse_grid(), 2, fire=torch.ones(2))
    with pytest.raises(ValueError, match=r"\(3C, H\)"):
        GrowingRule.from_arrays(np.zeros((128, 48)), np.zeros(128), np.zeros((16, 128)), np.zeros(16))


@pytest.mark.parametrize("compass", [False, True])
def test_pattern_rule_is_equivariant_only_without_compass(compass):
    rule, grid = PatternRule(shape=(6, 6), compass=compass), torch.randn(1, 16, 6, 6)
    for transform in (lambda x: x.flip(2), lambda x: x.mT):
        assert torch.allclose(rule(transform(grid)), transform(rule(grid)), atol=1e-5) != compass


def test_pattern_rule_follows_fire_mask():
    rule, grid = PatternRule(shape=(4, 5)), torch.randn(1, 16, 4, 5)
    fire = torch.rand(1, 1, 1, 4, 5) < 0.5
    torch.testing.assert_close(rule.rollout(grid, 1, fire=fire), grid + rule(grid) * fire[0])
    assert torch.equal(rule.rollout(grid, 3, fire_rate=0), grid)
    torch.testing.assert_close(rule.rollout(grid, 2), rule.rollout(grid, 2, fire=torch.ones(2, 1, 1, 4, 5)))


def test_growing_rule_uses_custom_perception():
    def perceive_right_neighbor(states, patches):
        return states[patches[:, 5]]

    rule = GrowingRule(4, hidden=4, perception=perceive_right_neighbor)
    with torch.no_grad():
        rule.hidden.weight[:] = rule.out.weight[:] = torch.eye(4)
    grid = torch.rand(1, 4, 3, 5) + 0.2
    expected = grid + torch.nn.functional.pad(grid[..., 1:], (0, 1))
    torch.testing.assert_close(rule.rollout(grid, 1, fire_rate=1), expected)
    assert GrowingRule(4, perception="patch").hidden.in_features == 36
