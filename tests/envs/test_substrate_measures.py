"""Diversity measures as a coarse-graining and a functional, and custom mutation operators."""

import math
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats

from nca_envs import Substrate
from nca_envs.substrate.measurements import PAPER_MEASURES, DiversityMeasure, HillNumber, hash_genomes

SETTINGS = {"founders": 0.3, "inherit_prob": 0.4, "mutate_prob": 0.05, "budget": 8, "seed": 1}


def make_world(generations=30, **settings):
    world = Substrate(17, 24, **SETTINGS | settings)
    world.step(generations)
    return world


def count_genomes(world):
    return list(Counter(genome.tobytes() for genome in world.genomes[world.alive]).values())


def add_noise(world, genomes, rng):
    return genomes + rng.normal(0, 0.1, genomes.shape) * (rng.random((len(genomes), 1)) < 0.5)


@pytest.mark.parametrize("generations", [0, 3, 40])
@pytest.mark.parametrize("settings", [{}, {"threshold": 0}, {"budget": None}, {"founders": 0}, {"founders": 1}])
def test_paper_measures_equal_diversity_kernel(settings, generations):
    world = make_world(generations, **settings)
    expected = {name: world.diversity()[name] for name in ("gep", "gcvp", "clogv", "ghc", "rwsp")}
    assert {name: measure(world) for name, measure in PAPER_MEASURES.items()} == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("order", [0, 0.5, 1 - 1e-12, 2, 7.5, 5000])
def test_hill_number_matches_definition_in_high_precision(order):
    world = make_world()
    counts = count_genomes(world)
    power_sum = sum((Decimal(count) / sum(counts)) ** Decimal(order) for count in counts)
    expected = float(power_sum ** (1 / (1 - Decimal(order))))
    assert DiversityMeasure(lambda world: world.genomes, HillNumber(order))(world) == pytest.approx(expected, rel=1e-9)


def test_hill_number_limits():
    world = make_world()
    counts = count_genomes(world)
    actual = [DiversityMeasure(hash_genomes, HillNumber(order))(world) for order in (1, math.inf)]
    assert len(set(counts)) > 2
    assert actual == pytest.approx([math.exp(stats.entropy(counts)), sum(counts) / max(counts)])


@pytest.mark.parametrize("order", [0, 1, 2, math.inf])
def test_hill_number_of_extinct_world_is_zero(order):
    assert DiversityMeasure(lambda world: world.genomes, HillNumber(order))(make_world(founders=0)) == 0


@pytest.mark.parametrize("order", [-1, math.nan, "2"])
def test_hill_number_rejects_invalid_order(order):
    with pytest.raises(ValueError, match="order"):
        HillNumber(order)


def test_diversity_measure_ignores_labels_of_dead_cells():
    world = make_world()
    assert DiversityMeasure(lambda world: np.where(world.alive, 0, np.nan), HillNumber(0))(world) == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.zeros((24, 17)), r"got float64 of shape \(24, 17\)"), (np.full((17, 24), np.nan), "NaN"), (None, "object")],
)
def test_diversity_measure_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        DiversityMeasure(lambda world: labels, HillNumber(1))(make_world())


def test_diversity_measure_rejects_order_as_functional():
    with pytest.raises(TypeError, match=r"HillNumber\(1\), got 2"):
        DiversityMeasure(hash_genomes, 2)


def test_identity_mutation_equals_zero_mutate_prob():
    world = make_world(mutation=lambda world, genomes, rng: genomes, genealogy=True)
    expected = make_world(mutate_prob=0, genealogy=True)
    assert expected.alive.any()
    np.testing.assert_array_equal(world.genomes, expected.genomes)
    np.testing.assert_array_equal(world.genealogy["genotype"], expected.genealogy["genotype"])


def test_mutation_applies_once_per_birth():
    def count_births_in_bias(world, genomes, rng):
        genomes[:, world.layout.b1] += 2**-10
        return genomes

    world = make_world(80, mutation=count_births_in_bias, genealogy=True)
    tree = world.genealogy
    depths = tree["depth"][tree.cells[world.alive]]
    assert depths.max() > 5
    np.testing.assert_array_equal(world.genomes[world.alive][:, world.layout.b1] * 2**10, depths)


def test_mutation_gives_new_genotype_only_to_changed_genomes():
    world = make_world(mutation=add_noise, genealogy=True)
    tree = world.genealogy
    assert len(set(tree["genotype"][tree.cells[world.alive]])) == len(count_genomes(world))


def test_saved_world_requires_mutation_and_continues_exactly(tmp_path):
    path = tmp_path / "world.safetensors"
    make_world(12, mutation=add_noise).save(path)
    assert Substrate.load(path).own_rules == ["mutation"]
    with pytest.raises(ValueError, match="`mutation` must be set"):
        Substrate.load(path).step()
    world = Substrate.load(path, mutation=add_noise)
    world.step(18)
    np.testing.assert_array_equal(world.genomes, make_world(30, mutation=add_noise).genomes)


@pytest.mark.parametrize(
    ("mutation", "message"),
    [(lambda world, genomes, rng: genomes[:, :3], "shape"), (lambda world, genomes, rng: genomes * np.nan, "NaN")],
)
def test_invalid_mutation_output_leaves_world_unchanged(mutation, message):
    world = make_world(10)
    world.mutation = mutation
    with pytest.raises(ValueError, match=f"mutation operator's output.*{message}"):
        world.step()
    world.mutation = None
    world.step(20)
    np.testing.assert_array_equal(world.genomes, make_world(30).genomes)
