"""The examples that drive `evaluate_population` from other libraries, and the comparison of learning methods."""

import json
import runpy
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.experiments import learning_methods

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_cma_example_learns():
    assert runpy.run_path(str(EXAMPLES / "cma_es.py"))["report"].result["score"] > 0.5


@pytest.mark.slow
def test_quality_diversity_example_fills_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = runpy.run_path(str(EXAMPLES / "quality_diversity.py"))["archive"]
    assert len(archive) > 100
    assert archive.stats.obj_max > 0.5
    assert Image.open("archive.png").format == "PNG"


def test_learning_methods_runs_only_uncached_seeds(tmp_path, monkeypatch):
    directory = tmp_path / "size-6-seconds-1"
    directory.mkdir()
    (directory / "es.json").write_text("2")
    monkeypatch.setattr(learning_methods, "SEEDS", (0,))
    learning_methods.compare_methods(["es"], 1, 6, tmp_path)
    first_run = (directory / "es-0.json").read_text()
    monkeypatch.setattr(learning_methods, "SEEDS", (0, 1))
    figure_path = learning_methods.compare_methods(["es"], 1, 6, tmp_path)
    assert (directory / "es-0.json").read_text() == first_run  # A second run would have other times.
    assert json.loads((directory / "es-1.json").read_text())["env_steps"] == 2 * 132 * 64
    assert Image.open(figure_path).format == "PNG"
