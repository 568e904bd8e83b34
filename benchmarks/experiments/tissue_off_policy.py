"""The tissue under SAC, TD3 and DQN: python -m benchmarks.experiments.tissue_off_policy {SAC,TD3,DQN} [--seeds 0 1 2]

It prints a line for each seed: the return of `evaluate`'s episodes once training has ended, intact and with every edge
cut, and the CPU time.
"""

import argparse
import time

import numpy as np
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule

from nca_policies.brainca.off_policy import BraiNCADQNPolicy, BraiNCASACPolicy, BraiNCATD3Policy
from nca_training import evaluate
from nca_training.evaluation import EVALUATION_SEED

TISSUE = {"region_size": 2, "sensors": "scattered"}
PENDULUM = {"learning_rate": 1e-3, "batch_size": 64, "gamma": 0.98, "tau": 0.02}
CARTPOLE = {
    "learning_rate": LinearSchedule(1e-3, 0, 1),
    "batch_size": 64,
    "n_steps": 10,
    "learning_starts": 1000,
    "train_freq": 1,
    "target_update_interval": 800,
    "exploration_fraction": 0.3,
    "exploration_final_eps": 0.1,
}
RUNS = {
    "SAC": (SAC, BraiNCASACPolicy, "Pendulum-v1", 5000, PENDULUM),
    "TD3": (TD3, BraiNCATD3Policy, "Pendulum-v1", 6000, PENDULUM),
    "DQN": (DQN, BraiNCADQNPolicy, "CartPole-v1", 60_000, CARTPOLE),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=RUNS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--first-episode", type=int, default=EVALUATION_SEED)
    options = parser.parse_args()
    algorithm, policy, env_id, steps, settings = RUNS[options.algorithm]
    for seed in options.seeds:
        noise = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.2))} if algorithm is TD3 else {}
        env = make_vec_env(env_id, 8 if algorithm is DQN else 1)
        model = algorithm(policy, env, policy_kwargs=dict(TISSUE), seed=seed, **settings, **noise)
        start = time.process_time()
        model.learn(steps)
        seconds = time.process_time() - start
        result = evaluate(model, seed=options.first_episode, progress=False).result
        returns = f"{result['mean_return']:.1f}, with every edge cut {result['edges_cut']['mean_return']:.1f}"
        print(f"{options.algorithm} on {env_id}, seed {seed}, {steps:,} steps: {returns}; {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
