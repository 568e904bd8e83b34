"""The examples run as they are, and learn."""

import ast
import json
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from tools import make_notebook

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "min_value"),
    [("own_loss", "mean_score", 0.8), ("own_perception", "mean_score", 0.7), ("own_task", "mean_accuracy", 0.9)],
)
def test_example_is_short_public_and_learns(name, metric, min_value):
    source = (EXAMPLES / f"{name}.py").read_text("utf-8")
    modules = {node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)}
    assert len(source.splitlines()) <= 60
    assert not any(re.match(r"nca_\w+\.", module) for module in modules)
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["report"].result[metric] >= min_value


@pytest.mark.slow
def test_notebook_matches_tutorial_and_learns(tmp_path):
    assert json.loads(make_notebook.NOTEBOOK.read_text("utf-8")) == make_notebook.build_notebook()
    notebook = nbformat.read(make_notebook.NOTEBOOK, 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    scores = re.findall(r"(-?\d\.\d\d)  held out", "".join(output.get("text", "") for output in outputs))
    assert len(scores) == 4
    assert np.mean(np.float32(scores)) > 0.75
    assert sum("text/html" in output.get("data", ()) for output in outputs) == 2  # The run and the film.
    assert (tmp_path / "mushroom.png").exists()
    assert (tmp_path / "mushroom.gif").exists()
