"""Stock PPO beside TwinGradient on TwinVecEnv: python -m benchmarks.experiments.twins_ppo [CPU_SECONDS]

Both get the same view, network, optimizer, schedule and CPU time, and take one gradient step per round.
"""

import math
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback

from nca_envs import TwinVecEnv
from nca_policies import Soap, TwinGradient
from nca_training import evaluate
from nca_training.evaluation import TUNING_SEED


class CreditBuffer(RolloutBuffer):
    """Takes its advantages from the view."""

    def __init__(self, *args, view, **kwargs):
        super().__init__(*args, **kwargs)
        self.view = view

    def compute_returns_and_advantage(self, last_values, dones):
        self.advantages = self.view.credits()
        self.returns = self.values


def make_stock_ppo(view, learning_rate):
    kwargs = {"net_arch": {"pi": [128], "vf": []}, "activation_fn": torch.nn.ReLU, "optimizer_class": Soap}
    model = PPO(
        "MlpPolicy",
        view,
        learning_rate,
        n_steps=view.horizon,
        batch_size=view.horizon * view.num_envs,
        n_epochs=1,
        rollout_buffer_class=CreditBuffer,
        rollout_buffer_kwargs={"view": view},
        policy_kwargs=kwargs | {"log_std_init": math.log(0.02)},
        seed=0,
    )
    model.policy.log_std.requires_grad_(False)
    return model


def make_twin_gradient(view, learning_rate):
    return TwinGradient("MlpPolicy", view, learning_rate, seed=0)


class TimeBudget(BaseCallback):
    """Stops after `seconds` of CPU time, counted from the second round, when the kernels have been loaded."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds
        self.rounds = 0
        self.start_time = None

    def get_used_fraction(self):
        return 0 if self.start_time is None else (time.process_time() - self.start_time) / self.seconds

    def get_learning_rate(self, _):
        return 1.5e-3 * max(0, min(1, (1 - self.get_used_fraction()) / 0.8))

    def _on_rollout_start(self):
        if self.rounds == 1:
            self.start_time = time.process_time()
        self.rounds += 1

    def _on_step(self):
        return self.get_used_fraction() < 1


if __name__ == "__main__":
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 30
    for make_model in (make_stock_ppo, make_twin_gradient):
        # Empty slots cost PPO time, so the capacity just fits four intact geckos.
        view = TwinVecEnv("NCA/Regenerate-v0", capacity=4 * 200)
        budget = TimeBudget(seconds)
        model = make_model(view, budget.get_learning_rate).learn(10**15, budget)
        report = evaluate(model, seed=TUNING_SEED, families=["disc"], probes=False, progress=False)
        milliseconds = 1000 * seconds / budget.rounds
        print(f"{type(model).__name__}: {milliseconds:.0f} ms a round, score {report.result['score']:.2f}")
