import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from PIL import Image
from stable_baselines3 import PPO

from nca_envs.storage import read_document, write_document
from nca_policies import (
    BraiNCAPolicy,
    BraiNCARule,
    GrowingRule,
    PatternRule,
    Record,
    RecurrentBraiNCAPolicy,
    load,
    save,
)
from tests.policies.toys import make_lander_policy


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


@pytest.mark.parametrize(
    ("make_agent", "shape"),
    [
        (lambda: GrowingRule(8, hidden=20, max_update=0.5), (8, 6, 6)),
        (BraiNCARule, (16, 6, 6)),
        (lambda: PatternRule(shape=(4, 6), neighbourhood=5, long_range=True), (16, 4, 6)),
        (lambda: make_lander_policy(layout=np.array([[0, 1], [2, 3]]), long_range=[(0, 3)], lesion=range(1)), (8,)),
        (lambda: make_lander_policy(actions=spaces.Box(-2, 2, (2,)), long_range=True, sensors=0.5, net_arch=[7]), (8,)),
        (lambda: make_lander_policy(RecurrentBraiNCAPolicy, spaces.MultiDiscrete([2, 3], start=[4, 0])), (8,)),
        (lambda: PPO("MlpPolicy", "LunarLander-v3", device="cpu").policy, (8,)),
    ],
)
def test_load_predicts_as_saved_agent(make_agent, shape, path):
    agent, observations = make_agent(), np.random.default_rng(0).normal(size=(30, *shape)).astype(np.float32)
    with torch.no_grad():
        for parameter in agent.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    save(agent, path)
    random_state, loaded = torch.get_rng_state(), load(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(loaded) is type(agent)
    np.testing.assert_array_equal(*(a.predict(observations, deterministic=True)[0] for a in (loaded, agent)))


@pytest.mark.slow
def test_load_in_new_process_gives_same_logits(path):
    model = PPO(BraiNCAPolicy, gym.make("LunarLander-v3", gravity=-5.0), n_steps=64, policy_kwargs={"long_range": True})
    save(model.learn(64), path)
    code = "import sys, numpy, nca_policies; print(nca_policies.load(sys.argv[1]).cell_logits(numpy.ones(8)).tolist())"
    stdout = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert stdout.strip() == str(model.policy.cpu().cell_logits(np.ones(8)).tolist())
    assert load(path).record.make_env().unwrapped.gravity == -5


def test_save_keeps_target_after_image_is_deleted(path, tmp_path):
    Image.new("RGB", (9, 5), "red").save(tmp_path / "red.png")
    env = gym.make("NCA/Regenerate-v0", target=tmp_path / "red.png", target_size=12, max_episode_steps=99)
    save(GrowingRule(), path, env=env)
    (tmp_path / "red.png").unlink()
    save(load(path), path)
    rebuilt_env = load(path).record.make_env()
    np.testing.assert_array_equal(rebuilt_env.unwrapped.task.target, env.unwrapped.task.target)
    assert rebuilt_env.spec.max_episode_steps == 99


def test_load_never_imports_named_code(path):
    save(GrowingRule(), path, env="NCA/Grow-v0")
    document = read_document(path, "nca-agent", 3)
    write_document(path, "nca-agent", 3, document | {"record": {"env_id": "this:CartPole-v1"}})
    with pytest.raises(ValueError, match="cannot make the env"):
        load(path).record.make_env()
    write_document(path, "nca-agent", 3, document | {"kind": "this.s"})
    with pytest.raises(ValueError, match="are inconsistent"):
        load(path)
    assert "this" not in sys.modules


def test_save_with_unreconstructible_wrapper_raises(path):
    model = PPO(BraiNCAPolicy, gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))
    with pytest.raises(ValueError, match="trained under NormalizeObservation"):
        save(model, path, env="CartPole-v1")
    save(model, path)
    with pytest.raises(ValueError, match="wrapped in NormalizeObservation"):
        load(path).record.make_env()


def test_load_invalid_file_raises(path, tmp_path):
    save(GrowingRule(), path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    safetensors.numpy.save_file({"w": np.zeros(1)}, tmp_path / "foreign")
    write_document(tmp_path / "newer", "nca-agent", 4, {})
    PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "model.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:99])
    np.savez(tmp_path / "pickle.npz", w1=np.array([print]))
    expected_messages = {
        "cut.zip": "cannot read the archive",
        "pickle.npz": "cannot read the archive",
        "cut": "cannot read",
        "foreign": "format is None",
        "newer": "version 4",
        "model.zip": "trust",
        "no": "no file",
    }
    for name, message in expected_messages.items():
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name)


def test_load_weights_containing_zip_signature(path):
    rule = GrowingRule()
    rule.out.weight.data[:] = np.frombuffer(b"PK\x05\x06", np.float32).item()
    save(rule, path)
    assert torch.equal(load(path).out.weight, rule.out.weight)


def test_save_failure_keeps_existing_file(path):
    rule = GrowingRule()
    save(rule, path)
    before, rule.record.training = path.read_bytes(), {"callback": print}
    with pytest.raises(ValueError, match="cannot store"):
        save(rule, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["agent.npz", "agent.ZIP"])
def test_save_suffix_of_other_format_raises(name, tmp_path):
    with pytest.raises(ValueError, match=r"name it agent\.safetensors"):
        save(GrowingRule(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_save_strips_absolute_paths(path, tmp_path):
    rule = GrowingRule()
    recipe = {
        "target": str(tmp_path / "a.png"),
        "more": (tmp_path / "b.png", r"C:\Users\me\c.png"),
        "env": "NCA/Grow-v0",
    }
    rule.record = Record("NCA/Grow-v0", {"target": tmp_path / "gecko"}, training={"recipe": recipe})
    save(rule, path)
    assert tmp_path.name.encode() not in path.read_bytes()
    assert b"Users" not in path.read_bytes()
    record = load(path).record
    assert record.training == {"recipe": {"target": "a.png", "more": ["b.png", "c.png"], "env": "NCA/Grow-v0"}}
    assert record.env_kwargs == {"target": "gecko"}
    assert rule.record.env_kwargs == {"target": tmp_path / "gecko"}
    with pytest.raises(ValueError, match="custom target"):  # It is not the built-in gecko.
        record.make_env()


@pytest.mark.slow
def test_load_and_save_rule_without_sb3_or_scipy(path):
    code = """
import sys
from nca_policies import load, save
save(load(sys.argv[1]), sys.argv[2])
assert not {"stable_baselines3", "scipy.ndimage"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, "grow-bptt", path], check=True)
