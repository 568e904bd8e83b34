"""`run_substrate` and `run_study`, and the validation of their command's options."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nca_envs import Substrate
from nca_training import run_study, run_substrate
from nca_training.runs.results import read_json
from nca_training.substrate import charts

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"height": 12, "founders": 0.3, "generations": 30, "progress": False}


def make_stepped_world(generations, **settings):
    world = Substrate(12, 12, **{"founders": 0.3, "seed": 0} | settings)
    world.step(generations)
    return world


def test_run_without_out_writes_and_prints_nothing(nca, capsys):
    generations = []
    report = run_substrate(**SMALL, budget=None, on_generation=lambda world, row: generations.append(row["generation"]))
    np.testing.assert_array_equal(report.world.genomes, make_stepped_world(30).genomes)
    assert generations == [row["generation"] for row in report.history] == list(range(31))
    assert report.result["settings"]["founders"] == 0.3

    later = run_substrate(resume=report.world, compare=make_stepped_world(35), generations=5, progress=False)
    assert later.result["comparison"]["same_label"] == 1
    assert report.world.generation == 30
    assert not list(Path().iterdir())
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_run_and_study_import_no_torch_or_cli(tmp_path):
    code = (
        "import sys; from nca_training import run_study, run_substrate;"
        "run_substrate(height=6, generations=1, out='run'); run_study('long-runs', height=6, generations=1, seeds=1);"
        "print({'torch', 'tyro', 'nca_training.cli'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).stdout.strip() == b"set()"


def test_budget_none_disables_age_limit(nca):
    nca("substrate --height 12 --founders 0.3 --generations 30 --budget None --out run")
    result = json.loads(Path("run/result.json").read_text())
    assert result["settings"]["budget"] is None
    assert (
        result["final"]["alive"] == make_stepped_world(30).alive.sum() != make_stepped_world(30, budget=4).alive.sum()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seeds 5", "--seeds"),
        ("--workers 2", "--workers"),
        ("--mutate-prob None", "cannot be none"),
        ("--study trade-off --wound 0.15", "--wound"),
        ("--study trade-off --no-genealogy", "--genealogy"),
        ("--study trade-off --checkpoint-seconds 10", "--checkpoint-seconds"),
        ("--study trade-off --mutate-prob 0.1", "varies it"),
        ("--study trade-off --founders 2", "founders"),
        ("--study long-runs --budget None", "--budget"),
        ("--resume x --budget None", "keeps its settings"),
    ],
)
def test_inapplicable_option_is_rejected(nca, options, message):
    with pytest.raises(SystemExit, match=message):
        nca(f"substrate {options}")
    assert not Path("runs").exists()


def test_resume_rejects_changed_settings(nca):
    def interrupt_run(world, row):
        if world.generation == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_substrate(**SMALL, wound=0, genealogy=False, out="cut", on_generation=interrupt_run, checkpoint_seconds=0)
    for options, message in {
        "--wound 0.15": "began with --wound 0",
        "--genealogy": "began with --genealogy False",
        "--generations 1000": "began with --generations 30",
        "--out other": "own directory",
    }.items():
        with pytest.raises(SystemExit, match=message):
            nca(f"substrate --resume cut {options}")
    nca("substrate --resume cut --wound 0 --no-genealogy --generations 30")
    np.testing.assert_array_equal(
        Substrate.load("cut/world.safetensors").genomes, make_stepped_world(30, budget=4).genomes
    )
    with pytest.raises(SystemExit, match="were not recorded"):
        nca("substrate --resume cut --genealogy")


def test_founders_setting_is_stored_from_version_2():
    for version, founders in {1: None, 2: 0.3}.items():
        report = run_substrate(resume=FIXTURES / f"substrate-v{version}.safetensors", generations=1, progress=False)
        assert report.result["settings"]["founders"] == founders
        stored = read_json(FIXTURES / f"substrate-run-v{version}.json", "nca-substrate-run")
        assert stored["settings"].get("founders") == founders


def test_study_rows_match_single_worlds():
    study = run_study("trade-off", **SMALL, seed=4, seeds=2)
    world = make_stepped_world(30, budget=8, mutate_prob=0.8, seed=5)
    last = study.rows[-1]
    assert len(study.rows) == 16
    assert last.items() >= world.settings.items()
    assert (last["alive"], last["gep"]) == (world.alive.sum(), world.diversity()["gep"])
    assert last["predicted_sd"] == pytest.approx((6 * 0.8 * 0.1 * 30) ** 0.5)


def test_report_expands_every_abbreviation():
    run = run_substrate(**SMALL, budget=None)
    study = run_study("trade-off", **SMALL, seeds=1)
    figures = [
        charts.plot_diversity(run.history),
        charts.plot_saturation(run.history, run.world),
        charts.plot_recovery(run.result["wound"]["series"]),
        study.plot(),
    ]
    texts = [text.get_text() for figure in figures for text in figure.findobj(lambda part: hasattr(part, "get_text"))]
    displayed_text = re.sub(r'src="[^"]*"', "", " ".join([*texts, run._repr_html_(), study._repr_html_()]))
    assert "phenotype entropy (GEP)" in displayed_text
    assert not re.findall(r"(?<!\()\b(?:gep|gcvp|clogv|ghc|rwsp|cnwa|ctfp|ppp|ip)\b", displayed_text, re.IGNORECASE)


def test_genome_width_study_varies_hidden_and_channels(nca):
    nca("substrate --study genome-width --height 8 --generations 3 --seeds 1 --mutation-size 0.5 --out study")
    last = list(csv.DictReader(Path("study/runs.csv").read_text("utf-8-sig").splitlines()))[-1]
    world = Substrate(8, 8, founders=0.08, budget=8, hidden=32, channels=8, mutation_size=0.5, seed=0)
    world.step(3)
    assert (last["hidden"], last["channels"], int(last["alive"])) == ("32", "8", world.alive.sum())
    assert Path("study/genome-width.png").is_file()


def test_resume_requires_same_custom_rules(nca):
    def survive_randomly(world, rng):
        return np.full(world.shape, 0.97)

    def interrupt_run(world, row):
        if world.generation == 5:
            raise KeyboardInterrupt

    settings = {"budget": None, "hidden": 3, "survival": survive_randomly}
    with pytest.raises(KeyboardInterrupt):
        run_substrate(**SMALL, **settings, wound=0, out="cut", on_generation=interrupt_run, checkpoint_seconds=0)
    with pytest.raises(ValueError, match="custom survival rule"):
        run_substrate(resume="cut")
    with pytest.raises(ValueError, match="began without"):
        run_substrate(resume="cut", survival=survive_randomly, inheritance=survive_randomly)
    report = run_substrate(resume="cut", survival=survive_randomly, progress=False)
    np.testing.assert_array_equal(report.world.genomes, make_stepped_world(30, **settings).genomes)
    assert [histogram.generation for histogram in report.histograms] == list(range(31))
    assert json.loads(Path("cut/result.json").read_text())["own_rules"] == ["survival"]
    assert Path("cut/genealogy.nwk").read_text() == report.world.genealogy.newick(collapse=True)


def test_genealogy_charts_match_world():
    report = run_substrate(**SMALL, budget=8, inherit_prob=0.4, wound=0)
    figures = report.charts()
    world, tree = report.world, report.world.genealogy
    nodes = tree.cells[world.alive]

    counts = np.bincount(tree["founder"][nodes])
    leader = f"n{counts.argmax()}: {counts.max() / len(nodes):.1%}"
    assert figures["founders"].legends[0].get_texts()[0].get_text() == leader

    lines = np.array(figures["tree"].axes[0].collections[0].get_segments())
    tips = lines[:, 2, 0] == 30
    assert len(set(lines[tips, 2, 1])) == tips.sum() > len(lines) / 2

    labels = {text.get_text() for text in figures["muller"].axes[0].texts}
    assert len(labels) > 3
    assert labels <= {f"n{clade}" for clade, _ in report.bands}

    extinct = run_substrate(**SMALL, budget=1)
    assert not extinct.world.alive.any()
    assert "tree" not in extinct.charts()
