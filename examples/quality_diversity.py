"""A quality-diversity archive from the `ribs` package: the best rule for each growth speed and stability.

Run it with `python examples/quality_diversity.py`, after `pip install "ribs[visualize]"`. It writes archive.png.
"""

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from ribs.archives import GridArchive
from ribs.emitters import IsoLineEmitter
from ribs.schedulers import Scheduler
from ribs.visualize import grid_archive_heatmap
from torch.nn.utils import parameters_to_vector

from nca_policies import GrowingRule
from nca_training import evaluate_population

# The objective is the score at step 16. The two measures are the scores of the same episode at steps 6 and 32.
kwargs = {"target": "starfish", "target_size": 8, "grid_size": 12, "channels": 5}
envs = [gym.make("NCA/Grow-v0", max_episode_steps=steps, **kwargs) for steps in (16, 6, 32)]
torch.manual_seed(0)
rule = GrowingRule(5, hidden=8, perception="laplacian")

mean = parameters_to_vector(rule.parameters()).detach().numpy()
archive = GridArchive(solution_dim=len(mean), dims=(20, 20), ranges=[(0, 0.3), (-1, 0.8)], seed=0)
scheduler = Scheduler(archive, [IsoLineEmitter(archive, x0=mean, iso_sigma=0.02, batch_size=128, seed=0)])
for _ in range(100):
    vectors = scheduler.ask()
    # The archive compares scores between generations, so all of them play the same episode.
    objectives, *measures = (evaluate_population(rule, vectors, env=env) for env in envs)
    scheduler.tell(objectives, np.column_stack(measures))
print(f"The archive has {len(archive)} rules, and the best scores {archive.stats.obj_max:.2f}.")

figure = Figure(layout="constrained")
axes = figure.subplots()
grid_archive_heatmap(archive, axes, vmin=0, cbar_kwargs={"label": "score at step 16"})
axes.set(xlabel="speed: score at step 6", ylabel="stability: score at step 32")
figure.savefig("archive.png")
