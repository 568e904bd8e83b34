"""Training speed of the BraiNCA policies on a GPU and on the CPU: python -m benchmarks.timings.gpu_policies [CASE ...]

SB3's `device="auto"` selects the GPU, so a ratio below 1 is a case in which to pass `device="cpu"`.
"""

import sys
import time

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC

from nca_policies import BraiNCADQNPolicy, BraiNCAPolicy, BraiNCASACPolicy, RecurrentBraiNCAPolicy


class CustomPolicy(BraiNCAPolicy):
    """A subclass, of which only the controller is replayed."""


# The algorithm, the policy, the env id, the algorithm's kwargs, and the number of env steps to time.
CASES = {
    "ppo": (PPO, BraiNCAPolicy, "LunarLander-v3", {"n_steps": 256}, 256),
    "subclass": (PPO, CustomPolicy, "LunarLander-v3", {"n_steps": 256}, 256),
    "recurrent": (RecurrentPPO, RecurrentBraiNCAPolicy, "LunarLander-v3", {}, 128),
    "dqn": (DQN, BraiNCADQNPolicy, "LunarLander-v3", {"learning_starts": 32}, 200),
    "sac": (SAC, BraiNCASACPolicy, "Pendulum-v1", {"learning_starts": 8}, 30),
}
REGION_SIZES = (8, 4, 2)


def make_models(case, region_size):
    """Return a model on the GPU and one on the CPU, which have compiled their kernels and captured their graphs."""
    algorithm, policy, env_id, kwargs, step_count = CASES[case]
    models = (
        algorithm(policy, env_id, **kwargs, policy_kwargs={"region_size": region_size}, seed=0, device=device)
        for device in ("cuda", "cpu")
    )
    return [model.learn(2 * step_count) for model in models]


def measure_steps_per_second(model, step_count):
    start_time = time.perf_counter()
    model.learn(step_count, reset_num_timesteps=False)
    torch.cuda.synchronize()
    return step_count / (time.perf_counter() - start_time)


def print_row(case, models):
    on_gpu, on_cpu = (measure_steps_per_second(model, CASES[case][-1]) for model in models)
    cell_count = models[0].policy.tissue.cells
    print(f"| {case} | {cell_count} | {on_gpu:,.0f} | {on_cpu:,.0f} | {on_gpu / on_cpu:.2f} |", flush=True)


if __name__ == "__main__":
    print("| case | cells | env steps per second on the GPU | on the CPU | ratio |\n|" + " --- |" * 5)
    for case in sys.argv[1:] or CASES:
        for region_size in REGION_SIZES:
            print_row(case, make_models(case, region_size))
