"""Custom measures and mutation operators in substrate runs and sweeps."""

import csv
from pathlib import Path

import pytest

from nca_envs import Substrate
from nca_envs.substrate.measurements import DiversityMeasure, HillNumber, hash_genomes
from nca_training import run_substrate, run_sweep
from tests.envs.test_substrate_measures import add_noise

SIMPSON = DiversityMeasure(hash_genomes, HillNumber(2))
WORLD = {"height": 12, "generations": 30, "founders": 0.3, "budget": 8, "inherit_prob": 0.4}
RUN = WORLD | {"progress": False, "wound": 0, "genealogy": False}
QUIET = {"workers": 0, "progress": False}


def measure_simpson(generations, **settings):
    world = Substrate(12, 12, founders=0.3, budget=8, inherit_prob=0.4, seed=0, **settings)
    world.step(generations)
    return SIMPSON(world)


def interrupt_run(world, row):
    if world.generation == 10:
        raise KeyboardInterrupt


def test_run_substrate_records_custom_measure():
    report = run_substrate(**RUN, mutation=add_noise, measures={"simpson": SIMPSON})
    assert report.history[10]["simpson"] == measure_simpson(10, mutation=add_noise)
    assert report.result["final"]["simpson"] == measure_simpson(30, mutation=add_noise) != measure_simpson(30)
    charts = report.charts()
    assert charts["measures"].axes[0].get_title() == "simpson"
    assert not any("predicted" in line.get_label() for line in charts["saturation"].axes[0].lines)


@pytest.mark.slow
def test_interrupted_run_requires_its_measures_and_mutation(nca, logged):
    code = {"mutation": add_noise, "measures": {"simpson": SIMPSON}}
    with pytest.raises(KeyboardInterrupt):
        run_substrate(**RUN, **code, out="run", checkpoint_seconds=0, on_generation=interrupt_run)
    with pytest.raises(ValueError, match=r"`measures` \['simpson'\]"):
        run_substrate(resume="run", mutation=add_noise)
    with pytest.raises(ValueError, match="`mutation` must be set"):
        run_substrate(resume="run", measures=code["measures"])
    nca(f"substrate --resume run --mutation {add_noise.__module__}:add_noise --measures simpson={__name__}:SIMPSON")
    rows = list(csv.DictReader(Path("run/generations.csv").read_text().splitlines()))
    assert float(rows[30]["simpson"]) == pytest.approx(measure_simpson(30, mutation=add_noise), rel=1e-5)
    assert "substrate/simpson" in logged("run")


@pytest.mark.parametrize(
    ("measures", "message"),
    [
        ({"gep": SIMPSON}, "differ from the built-in"),
        ({"budget": SIMPSON}, "no other column"),
        ({"=1+1": SIMPSON}, "identifier"),
        ({"simpson": 2}, "function of the world"),
        ({"labels": hash_genomes}, "must return a number"),
        (SIMPSON, "must be a dict"),
    ],
)
def test_run_substrate_rejects_invalid_measures_before_writing(tmp_path, measures, message):
    with pytest.raises(ValueError, match=message):
        run_substrate(**RUN, measures=measures, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_substrate_sweep_keeps_time_series_of_custom_measure():
    grid = WORLD | {"mutation": [None, add_noise], "measures": {"simpson": SIMPSON}, "samples": 4}
    sweep = run_sweep("substrate", grid, measure="simpson", **QUIET)
    assert [row["generation"] for row in sweep.histories[1]] == [0, 7, 15, 22, 30]
    assert sweep.histories[1][2]["simpson"] == measure_simpson(15, mutation=add_noise)
    assert sweep.rows[0]["simpson"] == measure_simpson(30)
    assert sweep.rows[1]["mutation"] == f"{add_noise.__module__}:add_noise"


def test_substrate_sweep_passes_genealogy_to_measures():
    measures = {"node_count": lambda world: world.genealogy.count}
    sweep = run_sweep("substrate", WORLD | {"genealogy": True, "measures": measures}, **QUIET)
    assert sweep.histories[0][0]["node_count"] == 43  # The founders: 30% of 144 cells.


def test_substrate_sweep_resume_requires_unchanged_measures(nca):
    rows = run_sweep("substrate", WORLD | {"measures": {"simpson": SIMPSON}}, out="s", **QUIET).rows
    with pytest.raises(ValueError, match="must include measures again"):
        run_sweep(resume="s", **QUIET)
    with pytest.raises(ValueError, match="order has changed"):
        run_sweep(grid={"measures": {"simpson": DiversityMeasure(hash_genomes, HillNumber(3))}}, resume="s", **QUIET)
    assert run_sweep(grid={"measures": {"simpson": SIMPSON}}, resume="s", **QUIET).rows == rows


@pytest.mark.parametrize("line", ["mutation = 'this:s'", "survival = 'this:s'", "measures = {text = 'this:s'}"])
def test_sweep_file_cannot_name_substrate_code(tmp_path, line):
    (tmp_path / "sweep.toml").write_text(f"run = 'substrate'\n[settings]\n{line}")
    with pytest.raises(ValueError, match="code is imported only"):
        run_sweep(tmp_path / "sweep.toml", **QUIET)
