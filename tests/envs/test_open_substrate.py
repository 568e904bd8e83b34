"""Substrates with other network sizes, and with custom survival and inheritance rules."""

import copy
import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from nca_envs import Substrate
from nca_envs.substrate import measurements
from nca_envs.substrate.selection import neighbours
from tests.envs.test_genealogy import make_small_tree
from tests.envs.test_substrate import assert_same, get_arrays, get_rule_kwargs, make_grown_world, make_immortal_genomes
from tests.oracles import substrate as oracle


def test_version_2_world_continues_bit_identically():
    world = Substrate.load(Path(__file__).parents[1] / "fixtures" / "substrate-v2-turnover.safetensors")
    world.step(150)
    world.wound(3.3, 35.2, 7.1)
    world.step(150)
    content = (world.state + 0).tobytes() + world.genomes.tobytes() + world.age.tobytes()
    assert hashlib.sha256(content + world.genealogy.newick().encode()).hexdigest()[:16] == "d8d36dc5176d55b1"


@pytest.mark.parametrize("seed", range(12))
def test_random_network_matches_oracle_and_round_trips(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = {"hidden": rng.integers(1, 20), "channels": rng.integers(1, 6)}
    world = Substrate(rng.integers(3, 6), rng.integers(3, 40), founders=rng.uniform(0.2, 1), seed=seed, **shape)
    # Founders have no biases.
    genomes = world.genomes + world.alive[..., None] * rng.normal(0, 0.3, world.genomes.shape)
    world = Substrate.from_arrays(world.state, genomes, world.age, inherit_prob=0, threshold=0)
    assert shape.items() <= world.settings.items()

    preactivations = np.array(
        [oracle.compute_preactivations(world.state, world.genomes[*at], at) for at in np.argwhere(world.alive)]
    )
    first_layers = np.array(
        [oracle.split_genome(genome, shape["channels"])[0] for genome in world.genomes[world.alive]]
    )
    metrics = measurements.saturation(world)
    assert metrics["preactivation_sd"] == pytest.approx(preactivations.std(), rel=1e-4)
    assert metrics["unit_sd"] == pytest.approx(np.sqrt((first_layers**2).sum(2).mean()), rel=1e-5)

    expected = oracle.step_generation(*get_arrays(world), rng, **get_rule_kwargs(world))
    world.step()
    for actual_array, expected_array in zip(get_arrays(world), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=5e-6)

    world.inherit_prob = 0.5
    world.save(tmp_path / "world")
    twin = Substrate.load(tmp_path / "world")
    world.step(9)
    twin.step(9)
    assert_same(world, twin)


def test_mutation_has_mutation_size_and_skips_biases():
    world = Substrate(60, 60, founders=0.1, hidden=3, channels=4, seed=0)
    parent = world.genomes[world.alive][0]
    genomes = world.alive[..., None] * parent
    clones = Substrate.from_arrays(world.state, genomes, world.age, inherit_prob=1, mutate_prob=1, mutation_size=0.25)
    clones.step()
    changes = clones.genomes[clones.genomes.any(-1) & ~world.alive] - parent
    w1, b1, w2, b2 = oracle.split_genome(np.abs(changes).max(0), 4)
    assert not b1.any()
    assert not b2.any()
    assert np.concatenate([w1.ravel(), w2.ravel()]) == pytest.approx(np.full(120, 0.25), abs=0.005)
    drift = measurements.predicted_sd(1, 1, channels=4, mutation_size=0.25)
    assert drift == pytest.approx(np.sqrt(36 * np.mean(changes[:, :108] ** 2)), rel=0.02)
    founders = measurements.saturation(world)["unit_sd"] ** 2
    assert founders == pytest.approx(measurements.founder_variance(3, 4), rel=0.03)


def test_compare_different_widths_share_no_genome():
    metrics = measurements.compare(make_grown_world(3), make_grown_world(3, hidden=3))
    assert (metrics["shared_genomes"], metrics["genome_distance"]) == (0, None)
    assert metrics["living_phenotype_overlap"] > 0


def keep_left_columns(world, rng):
    return np.indices(world.shape)[1] < 12


def weight_by_alpha(world, rng):
    return world.state[0] ** 4 * rng.uniform(0.5, 1, world.shape)


def test_survival_rule_clears_only_rejected_cells():
    world = make_grown_world(survival=keep_left_columns, genealogy=True)
    assert world.generation == 25
    assert world.alive[:, :12].mean() > 0.5
    assert not world.alive[:, 12:].any()
    assert ((world.genealogy.cells >= 0) == world.genomes.any(-1)).all()

    reference = make_grown_world(genealogy=True)
    all_accepted = make_grown_world(survival=lambda world, rng: np.ones(world.shape), genealogy=True)
    assert_same(reference, all_accepted)
    assert reference.genealogy.newick() == all_accepted.genealogy.newick()


def test_survival_rule_accepts_probabilities():
    genomes = make_immortal_genomes(10_000).reshape(100, 100, 44)
    world = Substrate.from_arrays(np.ones((2, 100, 100)), genomes, np.zeros((100, 100)), seed=0)
    world.survival = lambda world, rng: np.full(world.shape, 0.7)
    world.step()
    assert world.alive.mean() == pytest.approx(0.7, abs=0.015)


def test_inheritance_rule_samples_living_donors_by_weight():
    # In each 4×4 tile, the cell at (1, 1) has three living neighbors, whose first genes are 0, 1 and 2.
    state, genomes = np.zeros((2, 4, 4)), np.zeros((4, 4, 44))
    state[:, [0, 0, 2], [0, 2, 1]], genomes[[0, 0, 2], [0, 2, 1]] = 1, make_immortal_genomes(3)
    tiled = np.tile(state, (1, 40, 40)), np.tile(genomes, (40, 40, 1)), np.zeros((160, 160), int)

    def compute_weights(world, rng):
        return 1 + 2 * world.genomes[..., 0]  # Dead cells also have a weight, which must be ignored.

    worlds = [
        Substrate.from_arrays(*tiled, inherit_prob=1, mutate_prob=0, inheritance=rule, seed=0)
        for rule in (compute_weights, lambda world, rng: neighbours(compute_weights(world, rng)))
    ]
    for world in worlds:
        world.step()
    assert_same(*worlds)
    children = worlds[0].genomes[1::4, 1::4].reshape(-1, 44)
    assert children[:, 42].all()
    assert stats.chisquare(np.bincount(children[:, 0].astype(int)), 1600 * np.array([1, 3, 5]) / 9).pvalue > 0.005


def test_genealogy_follows_inheritance_rule():
    def select_upper_neighbor(world, rng):
        return np.broadcast_to(np.eye(9)[1, :, None, None], (9, *world.shape))

    tree = make_grown_world(inheritance=select_upper_neighbor, budget=9, genealogy=True).genealogy
    born = tree["parent"] >= 0
    assert born.sum() > 50
    assert (tree["place"][born] % 23 == tree["place"][tree["parent"][born]] % 23).all()


def test_load_with_custom_rules_continues_identically(tmp_path):
    rules = {"survival": lambda world, rng: np.full(world.shape, 0.95), "inheritance": weight_by_alpha}
    world = make_grown_world(genealogy=True, **rules)
    world.save(tmp_path / "world")
    half_loaded = Substrate.load(tmp_path / "world", survival=rules["survival"])
    assert half_loaded.diversity() == world.diversity()
    assert half_loaded.own_rules == ["survival", "inheritance"]
    with pytest.raises(ValueError, match="custom inheritance rule"):
        half_loaded.step()

    twin = Substrate.load(tmp_path / "world", **rules)
    world.step(20)
    for steps in (7, 13):
        twin.step(steps)
    assert_same(world, twin)
    assert world.genealogy.newick() == twin.genealogy.newick()


@pytest.mark.parametrize(
    ("name", "rule_output", "message"),
    [
        ("survival", np.ones(3), "shape"),
        ("survival", np.full((17, 23), 2), "from 0 to 1"),
        ("survival", None, "survival rule's output"),
        ("inheritance", np.full((17, 23), -1), "at least 0"),
        ("inheritance", np.full((9, 17, 23), np.nan), "NaN"),
        ("inheritance", np.ones((8, 17, 23)), "shape"),
    ],
)
def test_invalid_rule_output_raises_and_preserves_world(name, rule_output, message):
    world = make_grown_world(genealogy=True)
    twin = copy.deepcopy(world)
    setattr(world, name, lambda world, rng: rule_output)
    with pytest.raises(ValueError, match=message):
        world.step()
    setattr(world, name, None)
    world.step(30 - world.generation)
    twin.step(5)
    assert_same(world, twin)


def test_newick_collapse_preserves_tips_and_removes_chains():
    assert make_small_tree().newick(collapse=True) == "((n3:4,n4:9)n0:0)root;"
    assert make_small_tree().newick(extinct=True, collapse=True) == "((n3:4,n4:9)n0:0,n1:0)root;"

    def parse_newick(text):
        open_forks, min_children = [[]], 2
        for token in re.findall(r"\(|\)?n\d+:\d+", text):
            if token == "(":
                open_forks.append([])
                continue
            name, length = token.split(":")
            children = open_forks.pop() if name.startswith(")") else [{name: 0}]
            min_children = min(min_children, len(children)) if name.startswith(")") else min_children
            open_forks[-1].append({tip: age + int(length) for child in children for tip, age in child.items()})
        return {tip: age for child in open_forks[-1] for tip, age in child.items()}, min_children

    tree = make_grown_world(150, budget=5, genealogy=True).genealogy
    whole, chained = parse_newick(tree.newick())
    collapsed, forked = parse_newick(tree.newick(collapse=True))
    assert len(whole) > 20
    assert collapsed == whole
    assert (chained, forked) == (1, 2)


def test_weight_histogram_counts_each_living_cell():
    world = make_grown_world(mutate_prob=0.5, budget=6)
    weights = world.genomes[world.alive][:, oracle.WEIGHTS]
    expected = [(weights < -1).mean(), ((weights >= -1) & (weights < 0.5)).mean(), (weights >= 0.5).mean()]
    assert measurements.weight_histogram(world, np.array([-1.1, -1, 0.5, 0.6])) == pytest.approx(expected)
