"""The genealogy, and the measurements made on a substrate."""

import copy
import re

import numpy as np
import pytest

from nca_envs import Substrate
from nca_envs.substrate import measurements
from nca_envs.substrate.clades import compute_muller_bands, take_census
from nca_envs.substrate.genealogy import Genealogy
from nca_envs.substrate.rendering import render_views
from tests.oracles import substrate as oracle


def make_world(generations=0, **settings):
    world = Substrate(
        16, 20, **{"founders": 0.3, "budget": 5, "inherit_prob": 0.3, "seed": 2, "genealogy": True} | settings
    )
    world.step(generations)
    return world


def make_two_clones(left, right, **settings):
    """Return two adjacent immortal clones. `left` and `right` are each one's (first gene, alpha bias)."""
    genomes = np.zeros((10, 10, 44))
    genomes[:, :5, [0, 42]], genomes[:, 5:, [0, 42]] = left, right
    return Substrate.from_arrays(np.ones((2, 10, 10)), genomes, np.zeros((10, 10)), **{"seed": 0} | settings)


def test_genealogy_parent_is_living_neighbor():
    world, births = make_world(), 0
    tree = world.genealogy
    for _ in range(40):
        genomes, alive, cells, count = world.genomes, world.alive, tree.cells, tree.count
        world.step()
        born = np.argwhere(~genomes.any(-1) & world.genomes.any(-1))
        assert tree["place"][count:].tolist() == [row * 20 + col for row, col in born]
        for node, position in enumerate(map(tuple, born), count):
            parent = tree["parent"][node]
            donor = next(
                other
                for other in oracle.list_neighbors(*position, world.shape)
                if alive[other] and cells[other] == parent
            )
            changed = (genomes[donor] != world.genomes[position]).sum()
            assert changed < 10
            assert (tree["genotype"][node] == tree["genotype"][parent]) == (changed == 0)
            assert (tree["founder"][node], tree["depth"][node]) == (tree["founder"][parent], tree["depth"][parent] + 1)
        births += len(born)
    has_genome = world.genomes.any(-1)
    pairs = set(
        zip(tree["genotype"][tree.cells[has_genome]].tolist(), map(bytes, world.genomes[has_genome]), strict=True)
    )
    assert births > 500
    assert len(pairs) == len(dict(pairs)) == len({genome for _, genome in pairs})


def test_prune_drops_only_extinct_branches():
    world = make_world(60)
    pruned = copy.deepcopy(world)
    pruned.genealogy.prune()
    assert pruned.genealogy.count < world.genealogy.count / 2
    assert pruned.genealogy.newick(extinct=True) == world.genealogy.newick()
    for twin in (world, pruned):
        twin.step(20)
    assert pruned.genealogy.newick() == world.genealogy.newick()


def make_small_tree():
    # id, parent, generation, place, genotype, founder, depth
    nodes = [
        [0, -1, 0, 0, 0, 0, 0],
        [1, -1, 0, 1, 1, 1, 0],
        [2, 0, 3, 2, 2, 0, 1],
        [3, 0, 4, 1, 0, 0, 1],
        [4, 2, 9, 0, 2, 0, 2],
    ]
    return Genealogy(np.array(nodes), np.array([[4, 3, -1]], np.int32), 5)


def test_newick_matches_expected_text():
    assert make_small_tree().newick() == "(((n4:6)n2:3,n3:4)n0:0)root;"
    assert make_small_tree().newick(extinct=True) == "(((n4:6)n2:3,n3:4)n0:0,n1:0)root;"
    assert max(map(len, re.findall(r"\(+", make_world(4000, mutate_prob=0).genealogy.newick()))) > 100


def test_muller_bands_nest_descendants_in_ancestors():
    censuses = [
        take_census(make_world())._replace(ids=np.array(ids)) for ids in ([0, 0, 0, 1], [0, 3, 2, 2], [4, 4, 2, 3])
    ]
    bands = [
        (clade, (2 * fractions).tolist())
        for clade, fractions in compute_muller_bands(make_small_tree(), censuses, clades=3)
    ]
    inward = [(-1, [0.25, 0, 0]), (0, [0.75, 0.5, 0.25]), (2, [0, 0.5, 0.75])]
    assert bands == inward + inward[::-1]


def test_saturation_matches_reference():
    world = make_world(80, mutate_prob=0.5)
    genomes = world.genomes[world.alive]
    inputs = np.array(
        [oracle.compute_preactivations(world.state, world.genomes[*p], p) for p in np.argwhere(world.alive)]
    )
    assert measurements.saturation(world) == pytest.approx(
        {
            "weight_rms": np.sqrt(np.mean(genomes[:, oracle.WEIGHTS] ** 2)),
            "unit_sd": np.sqrt(18 * np.mean(genomes[:, :36] ** 2)),
            "preactivation_sd": inputs.std(),
            "saturated": np.mean(np.abs(inputs) > 3.64),
        },
        rel=1e-5,
    )


def test_cnwa_and_colors_separate_two_clones():
    world = make_two_clones((0, 3), (5, 3), genealogy=True)
    world.loci = np.array([1, 2, 3])  # These exclude the gene in which the clones differ.
    world.wound(0, 0, 0)
    clusters = measurements.cnwa(world)
    assert clusters[0, 0] == -1
    assert {*clusters[1:, :5].ravel()} == {1 - clusters[0, 5]}
    assert clusters[:, 5:].std() == 0
    scores = measurements.score_colours(world)
    assert (scores["GHC"]["classes"], scores["GHC"]["same_genotype"]) == (2, 1)
    assert (scores["RWSP"]["classes"], scores["RWSP"]["same_genotype"]) == (1, (49 * 48 + 50 * 49) / (99 * 98))
    colors = {name: len(np.unique(frame.reshape(-1, 3), axis=0)) for name, frame in render_views(world).items()}
    assert colors == {"phenotype": 2, "ghc": 3, "rwsp": 2}


def test_wound_recovery_refills_one_ring_per_two_generations():
    world = make_two_clones((0, 3), (5, 3), inherit_prob=1, mutate_prob=0)
    result = measurements.wound_recovery(world, 4, 4, 1.5, 5)
    assert result["series"]["hole alive"] == {"wounded": pytest.approx([0, 0, 8 / 9, 8 / 9, 1, 1]), "control": [1] * 6}
    assert result["recovery_time"]["hole alive"] == result["recovery_time"]["world alive"] == 4
    assert (result["refill"]["cells"], result["refill"]["new_genotypes_share"]) == (9, 0)
    assert world.generation == 0
    assert world.alive.all()
    world.inherit_prob = 0
    assert measurements.wound_recovery(world, 4, 4, 1.5, 5)["recovery_time"]["hole alive"] is None


def test_compare_separates_phenotype_from_genotype():
    worlds = [
        make_two_clones((0, 3), (2, 3), inherit_prob=0),
        make_two_clones((2, 3), (8, 3), inherit_prob=0),
        make_two_clones((0, 3), (0, 1), inherit_prob=0),
    ]
    for world in worlds:
        world.step()
    assert measurements.compare(*worlds[:2]) == pytest.approx(
        {"phenotype_overlap": 1, "living_phenotype_overlap": 1, "same_label": 1}
        | {"shared_genomes": 1 / 3, "genome_distance": 4, "genome_spread": 5**0.5}
    )
    assert measurements.compare(worlds[0], worlds[2])["phenotype_overlap"] == 0.5
