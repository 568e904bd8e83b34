import copy

import numpy as np
import pytest
import torch
from scipy import stats

from nca_envs import Substrate
from tests.oracles import substrate as oracle
from tests.outside import DATA, needs_data

RULES = [
    {},
    {"budget": 7, "threshold": 0, "hidden_activation": "tanh"},
    {"budget": 8, "board_activation": "sigmoid", "inherit_prob": 0.5, "mutate_prob": 0.3},
]
WIDER = [
    {"hidden": 5, "channels": 3, "mutation_size": 0.3, "mutate_prob": 0.3, "budget": 9},
    {"hidden": 1, "channels": 1, "hidden_activation": "tanh"},
]


def get_arrays(world):
    return world.state, world.genomes, world.age


def assert_same(first, second):
    for a, b in zip(get_arrays(first), get_arrays(second), strict=True):
        np.testing.assert_array_equal(a, b)


def make_grown_world(generations=25, **settings):
    world = Substrate(17, 23, **{"founders": 0.3, "seed": 1, "inherit_prob": 0.3} | settings)
    world.step(generations)
    assert world.alive.any()
    return world


def get_rule_kwargs(world):
    """Return the oracle's kwargs. It infers the network's shape from the arrays."""
    return {
        key: value for key, value in world.settings.items() if key not in ("seed", "founders", "hidden", "channels")
    }


def make_immortal_genomes(count=1):
    """Return `count` distinct genomes whose alpha is tanh(3) for any input."""
    genomes = np.zeros((count, 44), np.float32)
    genomes[:, 42], genomes[:, 0] = 3, np.arange(count)
    return genomes


@needs_data
@pytest.mark.parametrize(
    "name", ["sigmoid-threshold05-nobudget", "tanh-threshold0-budget8", "tanh-threshold05-budget4"]
)
def test_step_reproduces_authors_transitions(name):
    saved = np.load(DATA / "substrate" / f"{name}.npz")
    rule = {
        "threshold": float(saved["threshold"]),
        "budget": int(saved["budget"]) or None,
        "board_activation": str(saved["board_activation"]),
    }
    for frame in range(5):
        world = Substrate.from_arrays(
            *(saved[key][frame] for key in ("state", "genomes", "age")), inherit_prob=0, **rule
        )
        world.step()
        np.testing.assert_allclose(world.state, saved["state"][frame + 1], rtol=0, atol=1e-6)
        np.testing.assert_array_equal(world.genomes, saved["genomes"][frame + 1])
        np.testing.assert_array_equal(world.age, saved["age"][frame + 1])


@pytest.mark.parametrize("rule", [*RULES, *WIDER])
def test_step_without_inheritance_matches_oracle(rule):
    world = make_grown_world(**rule)
    world.inherit_prob = 0
    for _ in range(2):
        state, genomes, age = oracle.step_generation(
            *get_arrays(world), np.random.default_rng(0), **get_rule_kwargs(world)
        )
        world.step()
        np.testing.assert_allclose(world.state, state, rtol=0, atol=2e-6)
        np.testing.assert_array_equal(world.genomes, genomes)
        np.testing.assert_array_equal(world.age, age)


def test_inheritance_and_mutation_match_oracle_statistics():
    start = make_grown_world(budget=4, mutate_prob=0.05)
    before, rule = get_arrays(start), get_rule_kwargs(start)
    known = {genome.tobytes() for genome in start.genomes[start.alive]}

    def count_events(genomes):
        had, has = before[1].any(-1), genomes.any(-1)
        replaced = had & has & (genomes != before[1]).any(-1)
        return (has & ~had).sum(), replaced.sum(), sum(g.tobytes() not in known for g in genomes[has & ~had])

    actual, expected = [], []
    for seed in range(60):
        world = Substrate.from_arrays(*before, seed=seed, **rule)
        world.step()
        actual.append(count_events(world.genomes))
        expected.append(count_events(oracle.step_generation(*before, np.random.default_rng(seed), **rule)[1]))
    assert np.mean(expected, 0).min() > 3
    assert stats.ttest_ind(actual, expected).pvalue.min() > 0.005


def test_donors_and_mutations_are_uniform():
    # In each 4×4 tile, the cell at (1, 1) has three living neighbors.
    state, genomes = np.zeros((2, 4, 4)), np.zeros((4, 4, 44))
    state[:, [0, 0, 2], [0, 2, 1]], genomes[[0, 0, 2], [0, 2, 1]] = 1, make_immortal_genomes(3)
    genomes[[0, 0, 2], [0, 2, 1], 43] = 1, 2, 3
    tiled = np.tile(state, (1, 50, 50)), np.tile(genomes, (50, 50, 1)), np.zeros((200, 200), int)
    world = Substrate.from_arrays(*tiled, inherit_prob=0.6, mutate_prob=0.25, seed=0)
    world.step()
    children = world.genomes[1::4, 1::4].reshape(-1, 44)
    donors = children[:, 43].astype(int)
    assert stats.chisquare(np.bincount(donors), 2500 * np.array([0.4, 0.2, 0.2, 0.2])).pvalue > 0.005
    changes = (children[donors > 0] - make_immortal_genomes(3)[donors[donors > 0] - 1])[:, oracle.WEIGHTS]
    assert (changes != 0).mean(0) == pytest.approx(np.full(40, 0.25), abs=0.04)
    assert stats.kstest(changes[changes != 0], stats.uniform(-1, 2).cdf).pvalue > 0.005
    assert not world.alive[1::4, 1::4].any()


@pytest.mark.parametrize("rule", RULES)
def test_step_preserves_genome_invariants(rule):
    world = make_grown_world(0, **rule)
    genomes = world.genomes.copy()
    genomes[world.alive, 36:38], genomes[world.alive, 42:] = (0.1, -0.2), (0.3, 0.4)
    world = Substrate.from_arrays(world.state, genomes, world.age, **world.settings)
    for _ in range(40):
        before, alive = world.genomes, world.alive
        world.step()
        after = world.genomes
        assert after[world.state.any(0)].any(-1).all()
        assert (world.alive == (world.age > 0)).all()
        assert (after[after.any(-1)][:, [36, 37, 42, 43]] == np.float32([0.1, -0.2, 0.3, 0.4])).all()
        for position in map(tuple, np.argwhere(before.any(-1) & (after != before).any(-1) & after.any(-1))):
            assert any(
                alive[other] and (before[other] == after[position]).all()
                for other in oracle.list_neighbors(*position, world.shape)
            )
    assert world.alive.any()


def test_founders_have_xavier_weights():
    world = Substrate(100, 100, founders=0.29, seed=0)
    genomes = world.genomes[world.alive]
    assert len(genomes) == 2900
    assert (world.state[:, world.alive] == 1).all()
    assert not world.age.any()
    assert np.abs(genomes).max(0) == pytest.approx(np.repeat([0.3**0.5, 0, 1.5**0.5, 0], [36, 2, 4, 2]), abs=0.01)


def test_seed_determines_world_for_any_threads_and_calls():
    def run(threads, splits, **settings):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        world = Substrate(141, 90, budget=6, **{"seed": 5} | settings)
        for n in splits:
            world.step(n)
        torch.set_num_threads(before)
        return world

    assert_same(run(1, [120]), run(2, [1, 0, 70, 49], genealogy=True))
    assert (run(1, [120]).state != run(1, [120], seed=6).state).any()


def test_saved_or_copied_world_continues_identically(tmp_path):
    world = make_grown_world(budget=5, genealogy=True, seed=None, founders=0.9)
    world.save(tmp_path / "world")
    twins = [Substrate.load(tmp_path / "world"), copy.deepcopy(world)]
    world.step(50)
    for twin in twins:
        twin.step(50)
        assert_same(twin, world)
        assert (twin.diversity(), twin.genealogy.newick()) == (world.diversity(), world.genealogy.newick())


def test_genome_table_size_is_bounded():
    world = Substrate(40, 40, founders=0.2, budget=4, inherit_prob=0.3, mutate_prob=0.3, seed=0)
    world.step(3000)
    assert world.alive.sum() > 50
    assert len(world.table) < 2 * world.size


def test_wound_erases_disc_on_torus():
    world = Substrate(5, 6, founders=1, seed=0)
    world.wound(0, 5, 1)
    assert np.argwhere(~world.alive).tolist() == [[0, 0], [0, 4], [0, 5], [1, 5], [4, 5]]
    assert (world.genomes.any(-1) == world.alive).all()
    assert (world.state.all(0) == world.alive).all()


@pytest.mark.parametrize("rule", [*RULES, *WIDER, {"founders": 1, "generations": 0}])
def test_diversity_matches_oracle(rule):
    world = make_grown_world(**rule)
    expected, counts = oracle.compute_diversity(world.state, world.genomes, world.settings["threshold"], world.loci)
    metrics = world.diversity()
    assert {label: count for label, count in metrics.pop("ctfp").items() if count} == counts
    assert metrics == pytest.approx(expected, abs=1e-9)


def test_diversity_counts_any_gene_change_and_is_zero_when_empty():
    genomes = (make_immortal_genomes() + 1e-3 * np.eye(45, 44)).reshape(5, 9, 44)
    assert Substrate.from_arrays(np.ones((2, 5, 9)), genomes, np.ones((5, 9))).diversity()["ghc"] == 45
    empty = Substrate(5, 5, founders=0).diversity()
    assert empty.pop("ctfp")[0] == 25
    assert not any(empty.values())


@pytest.mark.parametrize(
    ("budget", "published"), [(4, [3277, 0.192, 0.286, 0.179]), (None, [39_826, 0.746, 0.777, 0.115])]
)
def test_five_seed_means_match_paper(budget, published):
    metrics = []
    for seed in range(5):
        world = Substrate(200, 200, budget=budget, seed=seed)
        world.step(1000)
        metrics.append([world.diversity()[key] for key in ("alive", "gep", "gcvp", "clogv")])
    assert np.mean(metrics, 0) == pytest.approx(published, rel=0.05)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"height": 2},
        {"width": 10**7},
        {"founders": 2},
        {"inherit_prob": -1},
        {"budget": 0},
        {"threshold": 1},
        {"board_activation": "x"},
        {"hidden": 0},
        {"channels": 33},
        {"mutation_size": -1},
        {"survival": "fittest"},
        {"height": 3000, "width": 3000, "hidden": 64},
    ],
)
def test_invalid_setting_raises(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        Substrate(**{"height": 9, "width": 9} | kwargs)


def test_invalid_arrays_raise_and_snapshots_are_read_only():
    state, genomes, age = get_arrays(world := make_grown_world())
    for invalid_arrays, message in [
        ((state[0], genomes, age), "shapes"),
        ((state * np.nan, genomes, age), "`state` must"),
        ((state, genomes, age - 1), "`age` must"),
    ]:
        with pytest.raises(ValueError, match=message):
            Substrate.from_arrays(*invalid_arrays)
    with pytest.raises(ValueError, match="read-only"):
        world.state[0] = 0
