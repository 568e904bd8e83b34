import ast
import importlib.metadata
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from nca_policies.dependencies import explain_missing_dependency
from nca_training import shipped

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SETUPTOOLS = PYPROJECT["tool"]["setuptools"]
REQUIREMENTS = [Requirement(line) for line in PYPROJECT["project"]["dependencies"]]
PACKAGES = ("nca_envs", "nca_policies", "training")


def list_files(*directories):
    paths = (path for directory in directories for path in (ROOT / directory).rglob("*"))
    return {path for path in paths if path.is_file() and "__pycache__" not in path.parts and path.name[0] != "."}


@pytest.mark.slow
def test_wheel_contains_every_module_and_data_file(tmp_path):
    source_files = {path.relative_to(ROOT) for path in list_files(*SETUPTOOLS["package-dir"].values())}
    for path in [*source_files, "pyproject.toml", "README.md", "LICENSE"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

    (wheel_path,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        actual = {Path(name) for name in wheel.namelist() if ".dist-info/" not in name}
    packages = {directory: package for package, directory in SETUPTOOLS["package-dir"].items()}
    assert actual == {Path(*packages[path.parts[0]].split("."), *path.parts[1:]) for path in source_files}


def test_imported_packages_are_declared():
    imported = set()
    for path in list_files(*PACKAGES):
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "nca_envs", "nca_policies", "nca_training"}
    extras = [
        Requirement(line)
        for name, lines in PYPROJECT["project"]["optional-dependencies"].items()
        if name != "dev"
        for line in lines
    ]
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS + extras}
    declared |= {"distributed", "triton"}  # These come with dask[distributed], and with torch's GPU builds.
    providers = importlib.metadata.packages_distributions()
    missing = {name for name in imported if not declared & set(map(canonicalize_name, providers.get(name, [name])))}
    assert "pygame" in imported
    assert not missing


def test_constraints_satisfy_every_requirement():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert [str(each) for each in REQUIREMENTS if versions[each.name] not in each.specifier] == []


def test_numba_requirement_excludes_next_minor_release():
    (requirement,) = (each for each in REQUIREMENTS if each.name == "numba")
    tested = Version(importlib.metadata.version("numba"))
    assert f"{tested.major}.{tested.minor + 1}.0" not in requirement.specifier


def test_box2d_is_provided_by_one_required_distribution():
    providers = importlib.metadata.packages_distributions()["Box2D"]
    assert providers == [each.name for each in REQUIREMENTS if "box2d" in each.name]


def test_missing_box2d_error_names_required_version(monkeypatch):
    (requirement,) = (each for each in REQUIREMENTS if "box2d" in each.name)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with (
        pytest.raises(ValueError, match=f"LunarLander-v3: it needs Box2D.*pip install .*{requirement}"),
        explain_missing_dependency("LunarLander-v3"),
    ):
        gym.make("LunarLander-v3")


def test_shipped_data_is_found_in_clone_and_wheel(tmp_path):
    assert (shipped.ZOO / "ppo.yml").is_file()
    assert (shipped.LEADERBOARDS / "grow-v0" / "README.md").is_file()
    package = tmp_path.resolve() / "nca_training"
    for folder in (package / "zoo", package / "leaderboards", tmp_path / "zoo"):  # The last is someone else's.
        folder.mkdir(parents=True)
    installed = runpy.run_path(shutil.copy(shipped.__file__, package))
    assert (installed["ZOO"], installed["LEADERBOARDS"]) == (package / "zoo", package / "leaderboards")
