"""Everything that runs torch, on a device other than the CPU: a GPU if there is one, and else a simulated one.

The `meta` device has shapes but no numbers, so whatever runs there is data independent and never synchronizes.
"""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from nca_envs import CellVecEnv, GrowingPhysics
from nca_policies import BraiNCAPolicy, GridPolicy, GrowingRule, RecurrentBraiNCAPolicy, load, save
from nca_training import Callback, evaluate, train
from tests.simulated_device import simulated_device

SMALL = {"target_size": 6, "rollout": (4, 6), "batch_size": 2, "pool_size": 4}


@pytest.fixture
def device():
    with contextlib.nullcontext("cuda") if torch.cuda.is_available() else simulated_device() as name:
        yield name


@pytest.mark.parametrize("physics", [GrowingPhysics(), GrowingPhysics(torus=True, state_noise=0.1)])
def test_rollout_and_gradient_run_on_meta_device(physics):
    rule = GrowingRule(7, hidden=9).to("meta")
    rule.input_channels, rule.torus = 2, physics.torus
    grid = torch.empty(2, 5, 6, 11, device="meta", requires_grad=True)
    rule.rollout(grid, 3, physics=physics, inputs=torch.empty(2, 2, 6, 11, device="meta")).sum().backward()
    assert grid.grad.shape == grid.shape
    assert rule.hidden.weight.grad.is_meta


class Interrupt(Callback):
    def on_progress(self, run, status):
        if run.done == 2:
            raise KeyboardInterrupt


class DeviceRecorder(Callback):
    def __init__(self):
        self.device_types = set()

    def on_progress(self, run, status):
        self.device_types.add(next(run.trainer.agent.parameters()).device.type)


def get_weights(agent):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in agent.parameters()])


def run_until_interrupt(directory, **settings):
    with pytest.raises(KeyboardInterrupt):
        train("regenerate", **settings, out=directory, callbacks=[Interrupt()], checkpoint_seconds=0)
    return directory


@pytest.mark.slow
def test_resume_is_exact_on_same_device_and_works_across_devices(device, tmp_path):
    settings = {**SMALL, "updates": 4, "progress": False}
    recorder = DeviceRecorder()
    uninterrupted = train("regenerate", **settings, device=device, out=tmp_path / "whole", callbacks=[recorder])
    assert recorder.device_types == {device}
    assert torch.equal(get_weights(load(tmp_path / "whole")), get_weights(uninterrupted.agent))

    resumed = train(
        "regenerate", resume=run_until_interrupt(tmp_path / "same", **settings, device=device), device=device
    )
    assert torch.equal(get_weights(resumed.agent), get_weights(uninterrupted.agent))

    for first, second in [(device, "cpu"), ("cpu", device)]:
        recorder = DeviceRecorder()
        directory = run_until_interrupt(tmp_path / first, **settings, device=first)
        moved = train("regenerate", resume=directory, device=second, callbacks=[recorder])
        assert moved.done == 4
        assert recorder.device_types == {second}


@pytest.mark.slow
def test_evaluate_on_device_matches_cpu(device):
    options = {"env": gym.make("NCA/Grow-v0", max_episode_steps=12), "episodes": 2, "families": (), "progress": False}
    on_cpu, on_device = (evaluate("grow-bptt", device=name, **options) for name in ("cpu", device))
    assert on_device.result["mean_score"] == pytest.approx(on_cpu.result["mean_score"], abs=0.01)
    assert on_cpu.result["mean_score"] > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("pattern", {"episodes": 2}),
        ("lander", {"steps": 16, "envs": 2, "n_steps": 8, "batch_size": 16, "epochs": 1}),
        ("regenerate-env-reward", {"target_size": 6, "steps": 256}),
    ],
)
def test_trainer_runs_on_device(device, tmp_path, recipe, settings):
    recorder = DeviceRecorder()
    train(recipe, **settings, device=device, out=tmp_path / "run", callbacks=[recorder], progress=False)
    assert recorder.device_types == {device}
    assert get_weights(load(tmp_path / "run")).isfinite().all()


def test_device_tensor_rejects_cpu_operand(device):
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        torch.ones(2, device=device).numpy()


def make_grid_env():
    return gym.make("NCA/Regenerate-v0", target_size=6, wound_step=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "policy", "make_env"),
    [
        (PPO, GridPolicy, make_grid_env),
        (PPO, "MlpPolicy", lambda: CellVecEnv("NCA/Regenerate-v0", 1, target_size=6, wound_step=1)),
        (PPO, BraiNCAPolicy, lambda: gym.make("CartPole-v1")),
        (PPO, BraiNCAPolicy, lambda: gym.make("Pendulum-v1")),
        (RecurrentPPO, RecurrentBraiNCAPolicy, lambda: gym.make("CartPole-v1")),
    ],
)
def test_policy_trained_on_device_matches_cpu(device, tmp_path, algorithm, policy, make_env):
    env = make_env()
    model = algorithm(policy, env, n_steps=4, batch_size=4 * getattr(env, "num_envs", 1), n_epochs=1, device=device)
    before = get_weights(model.policy)
    model.learn(4)
    assert not torch.equal(get_weights(model.policy), before)
    save(model, tmp_path / "agent.safetensors")
    assert get_weights(load(tmp_path / "agent.safetensors")).isfinite().all()
    assert next(model.policy.parameters()).device.type == device

    observation = model.get_env().reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        on_device, _ = model.predict(observation, deterministic=True)
    on_cpu, _ = model.policy.cpu().predict(observation, deterministic=True)
    np.testing.assert_allclose(on_cpu, on_device, atol=1e-4)
