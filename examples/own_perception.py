"""A custom perception: cells perceive gradients along the two diagonals, and the Laplacian.

Run it with `python examples/own_perception.py`.
"""

import torch

from nca_policies import GrowingRule
from nca_training import evaluate, train

# Each row is a 3×3 filter, row by row.
FILTERS = torch.tensor(
    [
        [0, 0, 0, 0, 1, 0, 0, 0, 0],  # The cell itself.
        [-1 / 4, -1 / 8, 0, -1 / 8, 0, 1 / 8, 0, 1 / 8, 1 / 4],  # Down and to the right.
        [0, -1 / 8, -1 / 4, 1 / 8, 0, -1 / 8, 1 / 4, 1 / 8, 0],  # Down and to the left.
        [1 / 16, 1 / 8, 1 / 16, 1 / 8, -3 / 4, 1 / 8, 1 / 16, 1 / 8, 1 / 16],  # The Laplacian.
    ]
)


def perceive_diagonals(states, patches):
    """`states[patches]` is (N, 9, C): the patch of each of N cells. Return their features, (N, F)."""
    return (FILTERS.to(states) @ states[patches]).flatten(1)


class DiagonalRule(GrowingRule):
    """Its arguments are saved with it, and `load(path, rule=DiagonalRule)` builds it again."""

    def __init__(self, channels, hidden=128):
        super().__init__(channels, hidden=hidden, perception=perceive_diagonals)


run = train(
    "regenerate", target="starfish", target_size=12, rule=DiagonalRule, rule_settings={"hidden": 64}, updates=800
)

report = evaluate(run.agent, probes=False, failure_steps=0)
for row in report.rows:
    print(f"{row['family']:>12}: {row['score']:.2f}")
