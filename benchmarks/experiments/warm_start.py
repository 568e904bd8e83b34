"""Fine-tunes a trained rule with stock PPO: python -m benchmarks.experiments.warm_start [--max-kl inf] [--updates 4]"""

import argparse
import time

import numpy as np
from stable_baselines3 import PPO
from torch.nn.utils import parameters_to_vector

from nca_envs import BatchVecEnv
from nca_policies import GridPolicy, load

ENV_ID = "NCA/Regenerate-v0"
TUNING_SEED = 500_000
EPISODES = 64


def compute_mean_score(rule):
    envs = BatchVecEnv(ENV_ID, EPISODES)
    envs.seed(TUNING_SEED)
    grids = envs.reset()
    scores = {}
    while len(scores) < EPISODES:
        grids, _, done, infos = envs.step(rule.predict(grids)[0])
        for episode in np.flatnonzero(done):
            scores.setdefault(episode, infos[episode]["score"])
    return np.mean(list(scores.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--max-kl", type=float)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    start = load("regenerate-bptt")
    model = PPO(GridPolicy, ENV_ID, policy_kwargs={"rule": start, "max_kl": options.max_kl}, seed=options.seed)
    print(f"before: score {compute_mean_score(start):.4f}", flush=True)
    for update in range(1, options.updates + 1):
        start_time = time.process_time()
        model.learn(1, reset_num_timesteps=False)
        seconds = time.process_time() - start_time
        logged = model.logger.name_to_value
        rule = model.policy.rule
        distance = (parameters_to_vector(rule.parameters()) - parameters_to_vector(start.parameters())).norm().item()
        print(
            f"update {update}: approx_kl {logged['train/approx_kl']:.3g}, clipped {logged['train/clip_fraction']:.0%}, "
            f"weights moved {distance:.2g}, score {compute_mean_score(rule):.4f}, {seconds:.0f} s of CPU",
            flush=True,
        )
