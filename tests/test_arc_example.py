"""examples/arc.py, on generated files."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import arc


def make_shift_pair(rng, height=1):
    """A bar of a random color moves one cell to the right."""
    grid = np.zeros((height, rng.integers(6, 9)), int)
    start = rng.integers(3)
    grid[rng.integers(height), start : start + rng.integers(1, 4)] = rng.integers(1, 10)
    return {"input": grid.tolist(), "output": np.roll(grid, 1, 1).tolist()}


def make_recolor_file(rng):
    """Each file has its own colors for bars of length 1 and of length 2."""
    color, *new_colors = rng.choice(np.arange(1, 10), 3, replace=False).tolist()
    pairs = []
    for _ in range(4):
        lengths = rng.permutation([1, 2, rng.integers(1, 3)])
        output = [cell for length in lengths for cell in [0, *[new_colors[length - 1]] * length]]
        pairs.append({"input": [[color if cell else 0 for cell in output]], "output": [output]})
    return {"train": pairs[:3], "test": pairs[3:]}


def make_shift_file(rng, height=1, train_count=3):
    return {"train": [make_shift_pair(rng, height) for _ in range(train_count)], "test": [make_shift_pair(rng, height)]}


def write_files(directory, files):
    directory.mkdir(exist_ok=True)
    for index, file in enumerate(files):
        (directory / f"{index}.json").write_text(json.dumps(file), "utf-8")


def make_file(train, test):
    return arc.ArcFile(*([arc.Pair(*pair) for pair in pairs] for pairs in (train, test)))


class IdentityRule:
    def rollout(self, states, steps, inputs):
        return states


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_example_imports_only_public_names():
    tree = ast.parse(Path(arc.__file__).read_text("utf-8"))
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("nca_")} == {"nca_envs", "nca_training"}


@pytest.mark.slow
def test_main_solves_types_in_subdirectories(tmp_path, rng, capsys):
    write_files(tmp_path / "recolor", [make_recolor_file(rng) for _ in range(8)])
    write_files(tmp_path / "shift", [make_shift_file(rng) for _ in range(8)])
    arc.main([str(tmp_path), "--rounds", "3"])
    assert re.findall(r"(\w+): test (\S+),", capsys.readouterr().out) == [("recolor", "8/8"), ("shift", "8/8")]


@pytest.mark.slow
def test_main_solves_flat_directory_of_2d_grids(tmp_path, rng, capsys):
    write_files(tmp_path, [make_shift_file(rng, height=3, train_count=12)])
    arc.main([str(tmp_path), "--rounds", "2"])
    assert "0.json: test 1/1" in capsys.readouterr().out


def test_read_groups_pools_subdirectories_only(tmp_path, rng):
    for directory in (tmp_path, tmp_path / "shift"):
        write_files(directory, [make_shift_file(rng), make_shift_file(rng)])
    (tmp_path / "._0.json").write_bytes(b"\0")
    sizes = [{name: len(group) for name, group in arc.read_groups(tmp_path, pool).items()} for pool in (False, True)]
    assert sizes == [{"0.json": 1, "1.json": 1, "shift": 2}, {".": 2, "shift": 2}]


def test_task_ignores_test_outputs():
    train = [([[0, 2, 2]], [[0, 5, 5]])]
    tasks = [arc.ArcTask([make_file(train, [([[3, 0]], output)])]) for output in ([[5, 0]], [[7, 8, 9, 1]] * 2)]
    assert vars(tasks[0]) == vars(tasks[1])


def test_palette_lists_fixed_then_new_then_ranked_colors():
    file = make_file([([[9, 2, 0]], [[9, 5, 0]]), ([[9, 3]], [[9, 5]])], [([[4, 7, 7, 1, 9]], [[0]])])
    assert arc.ArcTask([file]).get_palette(0, file.test[0].input) == [0, 9, 5, 7, 4, 1]


def test_align_new_colors_follows_rule_outputs():
    class SwappedRule:
        def rollout(self, states, steps, inputs):
            states = torch.zeros_like(states)
            states[:, 2, :2] = states[:, 3, 2:] = 1  # Classes 0 and 1 are the fixed colors 0 and 4.
            return states

    task = arc.ArcTask([make_file([([[4] * 5], [output])], []) for output in ([6, 6, 7, 7, 7], [8] * 5)])
    task.align_new_colors(SwappedRule())
    assert task.new_colors == [[6, 7], [arc.UNUSED, 8]]


def test_count_solved_requires_exact_output():
    grid = [[0, 2], [3, 3]]
    file = make_file([(grid, grid), ([[1] * 3] * 3,) * 2, (grid, [[0, 2], [3, 2]]), (grid, grid[:1])], [])
    task = arc.ArcTask([file])
    assert [task.count_solved(IdentityRule(), [item]) for item in task.pairs] == [1, 1, 0, 0]


def test_main_validate_holds_out_last_train_pair(tmp_path, rng, monkeypatch):
    file = make_shift_file(rng)
    write_files(tmp_path, [file])
    calls = []
    monkeypatch.setattr(arc, "solve_files", lambda files, *_: calls.append(files) or (0, ""))
    arc.main([str(tmp_path), "--validate"])
    pairs = [arc.Pair(**pair) for pair in file["train"]]
    assert calls == [[arc.ArcFile(pairs[:2], pairs[2:])]]


def test_main_counts_other_output_shape_as_unsolved(tmp_path, capsys):
    pairs = [{"input": [[1, 2]], "output": [[1]]}]
    write_files(tmp_path, [{"train": pairs, "test": pairs}])
    arc.main([str(tmp_path)])
    assert re.search(r"0\.json: counted as unsolved.*shape\n.*\nSolved exactly: 0/1", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ({"input": [[10]], "output": [[1]]}, r"<= 9.*test\[0\].input"),
        ({"input": [[1.5]], "output": [[1]]}, "Expected `int`"),
        ({"input": [[1], [1, 2]], "output": [[1]]}, r"equal lengths.*test\[0\]"),
        ({"input": [[]], "output": [[1]]}, "length >= 1"),
        ({"input": [[1]]}, "missing required field `output`"),
    ],
)
def test_main_invalid_file_exits_with_location(tmp_path, rng, pair, message):
    write_files(tmp_path, [make_shift_file(rng) | {"test": [pair]}])
    with pytest.raises(SystemExit, match=rf"0\.json.*{message}"):
        arc.main([str(tmp_path)])


def test_main_directory_without_files_exits(tmp_path):
    with pytest.raises(SystemExit, match=r"contains \.json files"):
        arc.main([str(tmp_path / "missing")])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_groups_accepts_byte_order_mark_and_whole_floats(tmp_path, encoding):
    pairs = [{"input": [[0.0, 2.0]], "output": [[2, 0]]}]
    (tmp_path / "a.JSON").write_text(json.dumps({"train": pairs, "test": pairs}), encoding)
    assert arc.read_groups(tmp_path, False)["a.JSON"][tmp_path / "a.JSON"].train == [arc.Pair([[0, 2]], [[2, 0]])]
