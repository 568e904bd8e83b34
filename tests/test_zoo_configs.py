"""The RL Zoo configs, built as the Zoo builds them. `rl_zoo3` itself is not a dependency."""

import copy
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import yaml
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import Normal, kl_divergence

import nca_envs  # noqa: F401
from nca_training.shipped import ZOO

ALGORITHMS = {"ppo": PPO, "ppo_lstm": RecurrentPPO, "sac": SAC, "dqn": DQN}
CONFIGS = {
    (path.stem, env_id): config
    for path in sorted(ZOO.glob("*.yml"))
    for env_id, config in yaml.safe_load(path.read_text(encoding="utf-8")).items()
}
# For a KL, this is twice the default `max_kl` of GridPolicy. For an action value, it is twice a step's largest reward.
MAX_UPDATE_SIZE = 2
ZOO_EVALUATION_INTERVAL = 25_000


def make_model(algorithm, env_id, **overrides):
    kwargs = copy.deepcopy(CONFIGS[algorithm, env_id]) | overrides
    del kwargs["n_timesteps"]
    env = make_vec_env(env_id, kwargs.pop("n_envs", 1), env_kwargs=kwargs.pop("env_kwargs", {}))
    if "normalize" in kwargs:
        env = VecNormalize(env, gamma=kwargs["gamma"], **eval(kwargs.pop("normalize")))
    if "." in kwargs["policy"]:
        kwargs["policy"] = pkgutil.resolve_name(kwargs["policy"])
    kwargs["policy_kwargs"] = eval(kwargs.get("policy_kwargs", "{}"), {"nn": torch.nn})
    kwargs["learning_rate"] = float(str(kwargs["learning_rate"]).removeprefix("lin_"))
    return ALGORITHMS[algorithm](env=env, seed=0, device="cpu", **kwargs)


def measure_first_update(model):
    """Return PPO's `approx_kl`, the KL of SAC's actor, or the largest change in DQN's action values."""
    if not isinstance(model, SAC | DQN):
        return model.learn(1).logger.name_to_value["train/approx_kl"]
    model.learn(96)  # Below `learning_starts`, so this only fills the replay buffer.
    observations = model.replay_buffer.sample(64).observations

    @torch.no_grad()
    def compute_outputs():
        if isinstance(model, DQN):
            return model.q_net(observations)
        mean, log_std, _ = model.actor.get_action_dist_params(observations)
        return Normal(mean, log_std.exp())

    before = compute_outputs()
    model.train(1, model.batch_size)
    after = compute_outputs()
    return float((after - before).abs().max() if isinstance(model, DQN) else kl_divergence(before, after).sum(1).mean())


@pytest.mark.parametrize(("algorithm", "env_id"), CONFIGS)
def test_zoo_config_first_update_is_bounded(algorithm, env_id):
    # `approx_kl` is measured before each optimizer step, so it is 0 for an update of a single step.
    assert 1e-7 < measure_first_update(make_model(algorithm, env_id)) < MAX_UPDATE_SIZE


@pytest.mark.parametrize(
    ("algorithm", "env_id", "overrides"),
    [
        ("ppo", "NCA/Morph-v0", {"policy_kwargs": "dict(max_kl=float('inf'))"}),
        ("sac", "NCA/Substrate-v0", {"learning_rate": 0.1}),
        ("dqn", "NCA/Surgeon-v0", {"learning_rate": 0.1}),
    ],
)
def test_first_update_measure_detects_exploding_update(algorithm, env_id, overrides):
    assert measure_first_update(make_model(algorithm, env_id, **overrides)) > MAX_UPDATE_SIZE


def test_zoo_config_with_smaller_grid_ends_before_zoo_evaluation():
    """The Zoo's evaluation env has the registered shape, which the model would reject."""
    step_counts = [config["n_timesteps"] for config in CONFIGS.values() if "grid_size" in config.get("env_kwargs", {})]
    assert max(step_counts) < ZOO_EVALUATION_INTERVAL


def test_zoo_results_page_has_full_run_of_each_config():
    page = (Path(__file__).parents[1] / "docs/results/rl-zoo.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \| \d+ \| ([\d,]+) \|", page, re.M)
    actual = {(algorithm, env_id): int(steps.replace(",", "")) for algorithm, env_id, steps in rows}
    assert actual == {key: config["n_timesteps"] for key, config in CONFIGS.items()}
