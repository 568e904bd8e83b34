"""Files that the release 2df546c wrote, with the results that it computed from them.

Never regenerate the archive. Its zips and `.pth` files pickle module paths, class names and attribute names, and its
weights are keyed by attribute names, so these tests fail on a rename that would break users' files.

| directory | content |
| --- | --- |
| `zips/` | `model.save`, named `<algorithm>-<variant>.zip` |
| `policies/` | `policy.save`, named `<policy class>-<variant>.pth` |
| `agents/`, `checkpoints/`, `sweep/`, `leaderboards/` | our own formats |
| `expected/` | inputs and results, named `<directory>+<file>.npz` |

The agents' weights repeat with a period of 23, so that the archive is small.
"""

import csv
import shutil
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

import nca_policies
from nca_envs import Substrate, TwinVecEnv
from nca_policies import TwinGradient, load, save
from nca_training import run_substrate, run_sweep, train
from nca_training.leaderboard import verify
from tests.policies.test_custom_code_in_files import Convolution, Shifted
from tests.training.own_parts import Patch

ARCHIVE = Path(__file__).parent / "fixtures" / "release-2df546c.tar.xz"
ALGORITHMS = {cls.__name__: cls for cls in (A2C, DQN, PPO, SAC, TD3, RecurrentPPO, TwinGradient)}
CUSTOM_CLASSES = {
    "custom-cell.safetensors": torch.nn.GRUCell,
    "custom-module.safetensors": Convolution,
    "custom-policy.safetensors": Shifted,
    "custom-rule.safetensors": Patch,
}


def list_files(directory):
    with tarfile.open(ARCHIVE) as archive:
        return [path.name for path in map(Path, archive.getnames()) if path.parent == Path(directory)]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The directory of the extracted archive."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_expected(release, name):
    with np.load(release / "expected" / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_predictions_match(agent, expected):
    """Compare the second of two steps, so that a recurrent policy's state counts."""
    prefix = "observation."
    dict_observation = {key.removeprefix(prefix): value for key, value in expected.items() if key.startswith(prefix)}
    observation = dict_observation or expected["observation"]
    _, state = agent.predict(observation, deterministic=True)
    np.testing.assert_allclose(agent.predict(observation, state, deterministic=True)[0], expected["action"], atol=1e-4)
    if "cell_logits" in expected:
        np.testing.assert_allclose(agent.cell_logits(observation, state), expected["cell_logits"], rtol=1e-4, atol=1e-4)
    if "logits" in expected:
        logits = agent.get_distribution(agent.obs_to_tensor(observation)[0]).distribution.logits
        np.testing.assert_allclose(logits.detach(), expected["logits"], atol=1e-4)


def load_zip(release, name, **kwargs):
    return ALGORITHMS[name.partition("-")[0]].load(release / "zips" / name, device="cpu", **kwargs)


@pytest.mark.parametrize("name", list_files("zips"))
def test_sb3_zip_predicts_as_released(name, release):
    assert_predictions_match(load_zip(release, name).policy, read_expected(release, f"zips+{name}"))


@pytest.mark.parametrize(
    ("name", "make_env"),
    [
        ("PPO-custom-cell.zip", lambda: gym.make("CartPole-v1")),
        ("SAC-custom-cell.zip", lambda: gym.make("Pendulum-v1")),
        (
            "TwinGradient-twins.zip",
            lambda: TwinVecEnv("NCA/Grow-v0", 1, twins=3, target_size=3, grid_size=5, channels=4),
        ),
    ],
)
def test_sb3_zip_with_optimizer_state_continues_training(name, make_env, release):
    model = load_zip(release, name, env=make_env())
    initial_weights = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    model.learn(8, reset_num_timesteps=False)
    weights = torch.nn.utils.parameters_to_vector(model.policy.parameters())
    assert weights.isfinite().all()
    assert not torch.equal(weights, initial_weights)


@pytest.mark.parametrize("name", ["PPO-cell-view", "PPO-grid-growing-rule", "PPO-lesions", "SAC-continuous"])
def test_sb3_zip_converts_to_same_agent_as_released(name, release, tmp_path):
    released_agent = f"{name.lower()}.safetensors"
    env = load(release / "agents" / released_agent).record.make_env()
    save(load_zip(release, f"{name}.zip"), tmp_path / "agent.safetensors", env=env)
    assert_predictions_match(load(tmp_path / "agent.safetensors"), read_expected(release, f"agents+{released_agent}"))


@pytest.mark.parametrize("name", list_files("policies"))
def test_policy_file_predicts_as_released(name, release):
    policy = getattr(nca_policies, name.partition("-")[0]).load(release / "policies" / name, device="cpu")
    assert_predictions_match(policy, read_expected(release, f"policies+{name}"))


@pytest.mark.parametrize("name", list_files("agents"))
def test_agent_file_predicts_as_released_and_after_resaving(name, release, tmp_path):
    expected = read_expected(release, f"agents+{name}")
    agent = load(release / "agents" / name, rule=CUSTOM_CLASSES.get(name))
    assert_predictions_match(agent, expected)
    save(agent, tmp_path / name)
    assert_predictions_match(load(tmp_path / name, rule=CUSTOM_CLASSES.get(name)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("regenerate", {}),
        ("pattern", {}),
        ("grow-ppo", {}),
        ("lander", {"policy_settings": ("net_arch=[3]", "cell=torch.nn:GRUCell")}),
        ("regenerate-env-reward", {}),
    ],
)
def test_training_checkpoint_resumes_as_released(recipe, settings, release, tmp_path):
    directory = shutil.copytree(release / "checkpoints" / recipe, tmp_path / "run")
    expected = read_expected(release, f"checkpoints+{recipe}")
    run = train(recipe, resume=directory, progress=False, **settings)
    assert [row["step"] for row in run.history] == expected["steps"].tolist()
    weights = torch.nn.utils.parameters_to_vector(run.agent.parameters()).detach()
    np.testing.assert_allclose(weights, expected["weights"], atol=1e-3)


@pytest.mark.slow
def test_substrate_checkpoint_resumes_as_released(release, tmp_path):
    directory = shutil.copytree(release / "checkpoints" / "substrate", tmp_path / "run")
    expected = read_expected(release, "checkpoints+substrate")
    world = run_substrate(resume=directory, progress=False).world
    np.testing.assert_array_equal(world.alive, expected["alive"])
    np.testing.assert_allclose(world.genomes, expected["genomes"], atol=1e-5)


def test_substrate_version_3_steps_as_released(release):
    expected = read_expected(release, "world")
    world = Substrate.load(release / "world.safetensors")
    world.step(2)
    np.testing.assert_array_equal(world.alive, expected["alive"])
    np.testing.assert_array_equal(world.age, expected["age"])
    np.testing.assert_allclose(world.genomes, expected["genomes"], atol=1e-5)
    assert world.genealogy.count == expected["genealogy_count"]


@pytest.mark.slow
def test_training_sweep_keeps_finished_run_and_repeats_missing_one(release, tmp_path):
    directory = shutil.copytree(release / "sweep", tmp_path / "sweep")
    with (directory / "runs.csv").open(newline="") as file:
        expected_scores = [float(row["score"]) for row in csv.DictReader(file)]
    results_file = directory / "finished.jsonl"
    first_line = results_file.read_text().splitlines(keepends=True)[0]
    results_file.write_text(first_line)
    rows = run_sweep(resume=directory, workers=0, progress=False).rows
    assert results_file.read_text().startswith(first_line)
    assert [row["score"] for row in rows] == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.slow
def test_leaderboard_entry_version_2_verifies(release):
    (verdict,) = verify(release / "leaderboards" / "grow-v0" / "mine.json").verdicts
    assert not verdict.problems
