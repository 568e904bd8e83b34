"""CMA-ES from the `cma` package evolves a small rule that grows a starfish.

Run it with `python examples/cma_es.py`, after `pip install cma`.
"""

import cma
import gymnasium as gym
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nca_policies import GrowingRule
from nca_training import evaluate, evaluate_population

env = gym.make("NCA/Grow-v0", target="starfish", target_size=8, grid_size=12, channels=5, max_episode_steps=16)
torch.manual_seed(0)
rule = GrowingRule(5, hidden=8, perception="laplacian")  # A full covariance matrix suits a few hundred parameters.

mean = parameters_to_vector(rule.parameters()).tolist()
strategy = cma.CMAEvolutionStrategy(mean, 0.05, {"popsize": 128, "seed": 1, "verbose": -1})
for generation in range(150):
    vectors = strategy.ask()
    # New fire masks in each generation, so that the rule does not overfit one episode.
    scores = evaluate_population(rule, vectors, env=env, seed=generation)
    strategy.tell(vectors, (-scores).tolist())  # `cma` minimizes.
    if generation % 25 == 0:
        print(f"generation {generation}: mean score {scores.mean():.2f}")

vector_to_parameters(torch.tensor(strategy.mean, dtype=torch.float32), rule.parameters())
report = evaluate(rule, env=env, families=(), progress=False)
print(f"The evolved rule scores {report.result['score']:.2f}.")
