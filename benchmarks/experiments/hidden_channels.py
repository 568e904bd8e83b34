"""Ablates and plots a rule's hidden channels.

python -m benchmarks.experiments.hidden_channels [AGENT] [IMAGE.png]
"""

import sys

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from nca_policies import load
from nca_training import film
from nca_training.evaluation import EVALUATION_SEED

ENV_ID = "NCA/Regenerate-v0"
EPISODES = 128
STEPS = (0, 15, 16, 22, 30, 44, 64)
VISIBLE = 4


def compute_mean_score(rule, *, hidden=True):
    """Return the mean score on discs. If `hidden` is False, observations have their hidden channels zeroed."""
    envs = gym.make_vec(ENV_ID, EPISODES)
    observations, _ = envs.reset(seed=EVALUATION_SEED)
    scores = np.full(EPISODES, np.nan)
    while np.isnan(scores).any():
        observations[:, VISIBLE:] *= hidden
        actions = rule.predict(observations)[0]
        observations, _, terminated, truncated, info = envs.step(actions)
        done = (terminated | truncated) & np.isnan(scores)
        scores[done] = info["score"][done]
    return scores.mean()


def plot_channels(rule, path):
    states = film(rule, seed=EVALUATION_SEED).states
    hidden = range(VISIBLE, rule.active)
    figure = Figure(figsize=(1.2 * len(STEPS) + 1, 1.2 * (1 + len(hidden)) + 0.3), layout="constrained")
    axes = figure.subplots(1 + len(hidden), len(STEPS), subplot_kw={"xticks": [], "yticks": []})
    for column, step in zip(axes.T, STEPS, strict=True):
        state = states[step]
        column[0].set_title(f"step {step}")
        column[0].imshow((1 - state[3].clip(0, 1) + state[:3]).clip(0, 1).transpose(1, 2, 0))
        for axis, channel in zip(column[1:], hidden, strict=True):
            image = axis.imshow(state[channel], cmap="RdBu_r", vmin=-1, vmax=1)
    for axis, name in zip(axes[:, 0], ["RGBA", *(f"channel {channel}" for channel in hidden)], strict=True):
        axis.set_ylabel(name)
    figure.colorbar(image, ax=axes[1:], shrink=0.6)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    rule = load(sys.argv[1] if len(sys.argv) > 1 else "regenerate-env-reward")
    print(f"as trained: {compute_mean_score(rule):.3f}")
    print(f"hidden channels zeroed at every step: {compute_mean_score(rule, hidden=False):.3f}")
    if len(sys.argv) > 2:
        plot_channels(rule, sys.argv[2])
