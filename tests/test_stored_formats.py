"""Files as released versions wrote them. Never regenerate one: add a file for each new version of a format."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from nca_envs import Substrate
from nca_policies import load
from nca_training.cli import main
from nca_training.runs.results import read_json
from tests.training.own_parts import Patch

FIXTURES = Path(__file__).parent / "fixtures"


def test_agent_version_1():
    rule = load(FIXTURES / "agent-v1.safetensors")
    assert rule.predict(np.zeros((4, 3, 3)))[0][:, 1, 1].tolist() == [0.5, 1, 1.5, 3]
    assert rule.record.trained_on == ["disc"]
    assert rule.record.make_env().unwrapped.task.target.sum() == 16


def test_sb3_zip_with_first_release_module_paths():
    model = PPO.load(FIXTURES / "grid-policy-0.1.zip")
    update = model.predict(np.full((4, 3, 3), 0.5, np.float32), deterministic=True)[0]
    assert update[:, 0, 0] == pytest.approx([0.095351, -0.288707, -0.055362, -0.562637], abs=1e-5)


def test_substrate_version_1():
    world = Substrate.load(FIXTURES / "substrate-v1.safetensors")
    assert (world.generation, world.alive.sum(), world.age.sum(), world.genealogy.count) == (3, 12, 21, 31)
    assert world.genomes.sum() == pytest.approx(10.8415, abs=1e-3)
    world.step(2)
    assert world.alive.sum() == 25
    assert world.genealogy.count == 39


@pytest.mark.slow
def test_checkpoints_version_1(tmp_path):
    rule, world = (shutil.copytree(FIXTURES / f"checkpoint-v1-{name}", tmp_path / name) for name in ("rule", "world"))
    main(["train", "grow", "--rule", "tests.training.own_parts:Patch", "--resume", str(rule)])
    assert load(rule, rule=Patch).weight.sum().item() == pytest.approx(0.6237, abs=1e-3)
    main(["substrate", "--resume", str(world)])
    expected = Substrate(6, 6, founders=0.5, seed=0)
    expected.step(8)
    np.testing.assert_array_equal(Substrate.load(world / "world.safetensors").genomes, expected.genomes)
    assert (world / "generations.csv").read_text().count("\n") == 10


def test_checkpoint_version_2(tmp_path):
    directory = shutil.copytree(FIXTURES / "checkpoint-v2-rule", tmp_path / "rule")
    main(["train", "grow", "--rule", "tests.training.own_parts:Patch", "--resume", str(directory)])
    assert load(directory, rule=Patch).weight.sum().item() == pytest.approx(0.1405, abs=1e-3)  # As if uninterrupted.


@pytest.mark.slow
def test_sweep_version_1(tmp_path):
    directory = shutil.copytree(FIXTURES / "sweep-v1", tmp_path / "sweep")
    main(["sweep", "--resume", str(directory)])
    assert [line.split(",")[:4] for line in (directory / "runs.csv").read_text().splitlines()] == [
        ["run", "height", "generations", "founders"],
        ["0", "6", "3", "0.3"],
        ["1", "6", "3", "0.6"],
    ]
    assert (directory / "finished.jsonl").read_text().count("\n") == 2


def test_leaderboard_entry_version_1(capsys):
    main(["leaderboard", "verify", str(FIXTURES / "leaderboard-entry-v1.json")])
    assert capsys.readouterr().out.startswith("ok")


@pytest.mark.parametrize(
    ("format_name", "key"), [("evaluation", "per_episode"), ("lesions", "curves"), ("substrate-run", "final")]
)
def test_results_version_1(format_name, key):
    assert read_json(FIXTURES / f"{format_name}-v1.json", f"nca-{format_name}")[key]
