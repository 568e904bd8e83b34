"""Import layering, and which modules may use the terminal."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = {"nca_envs": "nca_envs", "nca_policies": "nca_policies", "nca_training": "training"}
TREES = {
    ".".join([package, *path.relative_to(ROOT / directory).with_suffix("").parts]): ast.parse(path.read_bytes())
    for package, directory in PACKAGE_DIRECTORIES.items()
    for path in (ROOT / directory).rglob("*.py")
}


def iter_imports(module):
    """Yield every module that `module` imports, including imports inside functions."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                names = f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", f"{source}.__init__"
                yield next((name for name in names if name in TREES), source)


IMPORTS = {module: set(iter_imports(module)) for module in TREES}


def get_imported_libraries(prefix):
    return {name.partition(".")[0] for module, names in IMPORTS.items() if module.startswith(prefix) for name in names}


def test_imports_run_one_way():
    assert "numpy" in get_imported_libraries("nca_envs")
    assert not get_imported_libraries("nca_envs") & {"nca_policies", "nca_training", "torch"}
    assert "nca_training" not in get_imported_libraries("nca_policies")


@pytest.mark.parametrize("depth", [2, 9], ids=["packages", "modules"])
def test_imports_have_no_cycle(depth):
    def get_unit(module):
        return ".".join(module.split(".")[:depth])

    graph = {}
    for module, names in IMPORTS.items():
        graph.setdefault(get_unit(module), set()).update(
            {get_unit(name) for name in names if name in TREES} - {get_unit(module)}
        )
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_only_cli_parses_or_prints():
    def has_print_call(module):
        calls = (node.func for node in ast.walk(TREES[module]) if isinstance(node, ast.Call))
        return any(getattr(call, "id", getattr(call, "attr", None)) == "print" for call in calls)

    def uses_terminal(module):
        return any(name.startswith(("tyro", "rich", "nca_training.cli")) for name in IMPORTS[module])

    terminal_modules = {module for module in TREES if has_print_call(module) or uses_terminal(module)}
    assert {module for module in terminal_modules if not module.startswith("nca_training.cli")} == {
        "nca_training.__main__"
    }
