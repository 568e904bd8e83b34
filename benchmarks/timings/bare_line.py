"""Times `PPO(BraiNCAPolicy, "LunarLander-v3")` with default settings: python -m benchmarks.timings.bare_line

Run it on an otherwise idle machine.
"""

import functools
import time

from stable_baselines3 import PPO

from benchmarks.timings.speed import measure_seconds
from nca_policies import BraiNCAPolicy

ENV_ID = "LunarLander-v3"
STEP_COUNT = 3 * 2048

if __name__ == "__main__":
    PPO(BraiNCAPolicy, ENV_ID, n_steps=64, n_epochs=1).learn(64)  # Compiles the kernels.
    model = PPO(BraiNCAPolicy, ENV_ID, seed=0)
    start_time = time.perf_counter()
    model.learn(STEP_COUNT)
    print(f"training: {STEP_COUNT / (time.perf_counter() - start_time):.0f} env steps per second")
    predict = functools.partial(model.predict, model.observation_space.high / 10, deterministic=True)
    print(f"`predict` on one observation: {1e6 * measure_seconds(predict):.0f} µs")
