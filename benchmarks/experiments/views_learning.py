"""Trains stock PPO on NCA/Regenerate-v0 through each view: python -m benchmarks.experiments.views_learning [NAME...]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import ReLU

from nca_envs import BatchVecEnv, CellVecEnv
from nca_policies import GridPolicy, load, save
from nca_policies.soap import Soap
from nca_training.evaluation import EVALUATION_SEED
from nca_training.evaluation.returns import play_episodes

ENV_ID, SEED = "NCA/Regenerate-v0", 0


def make_cell_model(seed):
    return PPO("MlpPolicy", CellVecEnv(ENV_ID, n_grids=1), n_steps=64, batch_size=1024, gamma=0.5, seed=seed), 1_000_000


def make_low_noise_model(seed, n_grids=8, **kwargs):
    env = VecNormalize(
        CellVecEnv(ENV_ID, n_grids, active_channels=4, **kwargs), norm_obs=False, clip_reward=np.inf, gamma=0.8
    )
    settings = {"n_steps": 16, "batch_size": 4096, "n_epochs": 1, "gamma": 0.8, "gae_lambda": 0.5, "seed": seed}
    policy = {"log_std_init": -3.5, "activation_fn": ReLU, "optimizer_class": Soap}
    return PPO(
        "MlpPolicy", env, lambda progress_remaining: 1e-3 * progress_remaining, policy_kwargs=policy, **settings
    ), 16_000_000


def get_grid_model_factory(size):
    def make_model(seed):
        env = BatchVecEnv(ENV_ID, 16, target_size=size, grid_size=size + 2, channels=4)
        settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 2, "gamma": 0.5, "gae_lambda": 0.5}
        kwargs = {"optimizer_class": Soap, "max_kl": np.inf}
        return PPO(GridPolicy, env, **settings, learning_rate=1e-3, policy_kwargs=kwargs, seed=seed), 400_000

    return make_model


def make_small_low_noise_model(seed):
    return make_low_noise_model(seed, 128, target_size=6, grid_size=8, channels=4)


VIEWS = {"cells": make_cell_model, "quiet-cells": make_low_noise_model, "quiet-cells-6": make_small_low_noise_model}
VIEWS |= {f"grid-{size}": get_grid_model_factory(size) for size in (6, 8, 10, 16, 24)}

if __name__ == "__main__":
    for name in sys.argv[1:] or VIEWS:
        (model, steps), start_time = VIEWS[name](SEED), time.perf_counter()
        model.learn(steps)
        seconds = time.perf_counter() - start_time
        with tempfile.TemporaryDirectory() as directory:
            save(model, Path(directory, "agent"))
            agent = load(Path(directory, "agent"))
        scores = play_episodes(agent, agent.record, range(EVALUATION_SEED, EVALUATION_SEED + 100))["score"]
        interval = 1.96 * np.std(scores, ddof=1) / 10
        print(f"{name}: {np.mean(scores):.2f} ± {interval:.2f} after {steps:,} steps, in {seconds:.0f} s", flush=True)
