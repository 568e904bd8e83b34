"""Property tests on seeded random inputs."""

import concurrent.futures
import multiprocessing

import gymnasium as gym
import numpy as np
import pytest
import torch

from nca_envs import ENV_IDS, Substrate
from nca_envs.grid.lattice import get_lattice
from nca_envs.jit.threads import choose_thread_count
from nca_envs.morphogenesis import dynamics, kernel
from nca_envs.morphogenesis.damage import FAMILIES, UndrawableDamageError
from nca_envs.morphogenesis.target import BUILT_IN
from nca_envs.morphogenesis.task import PictureTask
from nca_policies import BraiNCARule, CellRule, GrowingRule, PatternRule, load, save
from nca_policies.brainca.tissue import Tissue
from nca_policies.brainca.vote import compute_vote
from nca_training.runs.checkpoint import Checkpoints, read_checkpoint
from tests.oracles.morphogenesis import step_cell_by_cell


@pytest.fixture(params=range(12))
def rng(request):
    torch.manual_seed(request.param)
    return np.random.default_rng(request.param)


def step_with_kernel(grids, updates, fire, limit):
    kernel.advance(grids := grids.copy(), updates, fire, np.float32(limit), get_lattice(1, grids.shape[2:], False))
    return grids


def test_step_kernel_matches_oracle_and_is_bounded_local_and_isotropic(rng):
    shape, limit = (2, rng.integers(4, 8), *rng.integers(1, 12, 2)), rng.choice([0.25, 1, 32])
    grids = (rng.normal(0, rng.choice([0.1, 20]), shape) * (rng.random(shape) < 0.4)).clip(-32, 32).astype(np.float32)
    updates, fire = rng.normal(0, rng.choice([0.1, 30]), shape).astype(np.float32), rng.random((2, *shape[2:])) < 0.5
    after = step_with_kernel(grids, updates, fire, limit)
    np.testing.assert_array_equal(after[1], step_cell_by_cell(grids[1], updates[1], fire[1], limit))
    np.testing.assert_array_equal(after, dynamics.step(grids, updates, fire[:, None], max_update=float(limit)))
    assert np.abs(after).max() <= 32
    assert not (after * ~dynamics.get_alive_mask(grids)).any()
    rotated = [np.rot90(array, axes=(-2, -1)).copy() for array in (grids, updates, fire, after)]
    np.testing.assert_array_equal(step_with_kernel(*rotated[:3], limit), rotated[3])
    grids[..., 2:] = 1
    np.testing.assert_array_equal(step_with_kernel(grids, updates, fire, limit)[..., 0], after[..., 0])


def test_rewards_sum_to_error_decrease(rng):
    env = gym.make("NCA/Grow-v0", target=rng.choice(BUILT_IN), target_size=9, grid_size=rng.integers(9, 15))
    first, target = env.reset(seed=0)[0], env.unwrapped.task.target
    steps = [env.step(rng.normal(0.1, 0.3, first.shape)) for _ in range(12)]
    before, after = (np.square(grid[:4] - target).sum(dtype=float) for grid in (first, steps[-1][0]))
    assert sum(step[1] for step in steps) == pytest.approx((before - after) / np.square(target).sum(), abs=1e-4)


def test_damage_removes_accepted_fraction_or_raises(rng):
    size = int(rng.integers(6, 40))
    pixels = rng.integers(256, size=(*rng.integers(2, 9, 2), 4))
    task = PictureTask(target=pixels, target_size=size, grid_size=size + 3)
    drawn_count = 0
    for family in FAMILIES:
        try:
            mask = task.draw_wound([family], task.target, rng)
        except UndrawableDamageError:
            continue
        drawn_count += 1
        assert 0.0499 <= np.square(task.target * mask).sum() / np.square(task.target).sum() <= 0.8001
    assert drawn_count >= 4


def test_vote_is_bounded_and_ignores_cell_order_and_lesioned_cells(rng):
    layout = rng.permutation(np.arange(30) % 3).reshape(5, 6)
    regions, lesion = layout.ravel(), rng.choice(30, 5, replace=False)
    tissue, logits = Tissue(layout, lesion=lesion), torch.randn(4, 30, 2) * rng.choice([0.1, 300])
    votes, shuffled = compute_vote(logits, tissue), logits.clone()
    for region in range(3):
        voters = np.setdiff1d(np.flatnonzero(regions == region), lesion)
        low, high = logits[:, voters, 1].aminmax(dim=1)
        assert ((low - 1e-3 <= votes[:, region]) & (votes[:, region] <= high + 1e-3)).all()
        shuffled[:, voters] = logits[:, rng.permutation(voters)]
    shuffled[:, lesion] = 99
    torch.testing.assert_close(compute_vote(shuffled, tissue), votes)
    torch.testing.assert_close(compute_vote(logits + 1, tissue), votes + 1, atol=0.01, rtol=1e-4)


def test_substrate_spreads_locally_keeps_budget_and_round_trips(rng, tmp_path):
    probabilities = dict(zip(("founders", "inherit_prob", "mutate_prob"), rng.random(3), strict=True))
    budget, threshold = int(rng.integers(2, 9)), rng.choice([0, 0.5])
    world = Substrate(
        *rng.integers(3, 25, 2), **probabilities, budget=budget, threshold=threshold, seed=1, genealogy=True
    )
    for _ in range(8):
        neighborhood = np.any([np.roll(world.alive, (row - 1, col - 1), (0, 1)) for row, col in np.ndindex(3, 3)], 0)
        world.step()
        assert not (world.genomes.any(2) & ~neighborhood).any()
        assert not world.state[:, ~world.alive].any()
        assert world.age.max() < budget
        assert (world.state[0][world.alive] > threshold).all()
        metrics = world.diversity()
        assert metrics["rwsp"] <= metrics["ghc"] <= metrics["alive"]
        assert sum(metrics["ctfp"].values()) == world.size
    world.save(tmp_path / "world")
    restored = Substrate.load(tmp_path / "world")
    world.step(3), restored.step(3)
    assert np.array_equal(world.genomes, restored.genomes)
    assert world.genealogy.newick() == restored.genealogy.newick()


def test_rule_round_trips_through_file(rng, tmp_path):
    channels, width = int(rng.integers(5, 20)), int(rng.integers(1, 40))
    grid = rng.normal(size=(channels, 5, 7))
    for rule in (
        GrowingRule(channels, hidden=width, max_update=rng.uniform(0.1, 3)),
        BraiNCARule(channels, compass=bool(width % 2)),
        PatternRule(channels, shape=(5, 7), long_range=bool(width % 2)),
        CellRule(channels, active_channels=3, widths=[width] * (width % 3), input_channels=width % 2),
    ):
        for weights in rule.parameters():
            torch.nn.init.normal_(weights, std=0.3)
        save(rule, tmp_path / "rule")
        np.testing.assert_array_equal(load(tmp_path / "rule").predict(grid)[0], rule.predict(grid)[0])
        content = (tmp_path / "rule").read_bytes()
        (tmp_path / "rule").write_bytes(content[: rng.integers(len(content))])
        with pytest.raises(ValueError, match="cannot read"):
            load(tmp_path / "rule")


def test_rollout_matches_reference_and_torus_is_shift_equivariant(rng):
    spatial_shape = tuple(rng.integers(3, 7, rng.choice([2, 3])).tolist())
    perception = str(rng.choice(["sobel", "isotropic", "patch"]))
    rule = GrowingRule(int(rng.integers(4, 9)), hidden=5, perception=perception, dimensions=len(spatial_shape))
    rule.torus = bool(rng.integers(2))
    torch.nn.init.normal_(rule.out.weight, std=0.1)
    grid = torch.rand(2, rule.channels, *spatial_shape) * (torch.rand(2, 1, *spatial_shape) < 0.2)
    fire = torch.rand(3, 2, 1, *spatial_shape) < 0.5
    after = rule.rollout(grid, 3, fire=fire)
    if rule.torus:
        torch.testing.assert_close(rule.rollout(grid.roll(2, -1), 3, fire=fire.roll(2, -1)), after.roll(2, -1))
    torch.testing.assert_close(rule.double().rollout(grid.double(), 3, fire=fire).float(), after)


def test_nested_state_round_trips_through_checkpoint(rng, tmp_path):
    def make_nested_value(depth):
        if not depth:
            return [None, "tensor", -1.5e-300, 2**100, True, torch.randn(2, 3), torch.randn(3, 2).T][rng.integers(7)]
        items = [make_nested_value(rng.integers(depth)) for _ in range(rng.integers(4))]
        return [items, tuple(items), dict(enumerate(items)), {"$array": items}][rng.integers(4)]

    state = {"parts": [make_nested_value(4) for _ in range(5)], "arrays": [np.arange(2), np.ones((2, 2)), np.array(3)]}
    Checkpoints(tmp_path, 0).write("any", state)
    assert repr(read_checkpoint(tmp_path, "any")) == repr(state)


def play_episode(env_id):
    env = gym.make(f"nca_envs:{env_id}")
    env.reset(seed=0), env.action_space.seed(0)
    return [env.step(env.action_space.sample())[1] for _ in range(3)], choose_thread_count(10**6, 10**6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["threads", *multiprocessing.get_all_start_methods()[:2]])
def test_workers_give_same_rewards_and_processes_use_one_thread(method):
    expected = [play_episode(env_id)[0] for env_id in ENV_IDS]
    if method == "threads":
        pool = concurrent.futures.ThreadPoolExecutor(4)
    else:
        pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context(method))
    with pool:
        rewards, threads = zip(*pool.map(play_episode, ENV_IDS * 2), strict=True)
    assert list(rewards) == expected * 2
    if method != "threads":
        assert set(threads) == {1}
