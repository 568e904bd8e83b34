"""A custom loss: grow and regenerate an image, with extra weight on its outline.

Run it with `python examples/own_loss.py`.
"""

import torch.nn.functional as F

from nca_training import evaluate, train


def compute_outline_loss(states, targets):
    """States are (B, C, H, W) and targets (B, 4, H, W). Return one loss per sample."""
    alpha = targets[:, 3:]
    # The outline is where alpha varies within a cell's 3×3 patch.
    outline = F.max_pool2d(alpha, 3, 1, 1) + F.max_pool2d(-alpha, 3, 1, 1)
    errors = (states[:, :4] - targets).square() * (1 + 3 * outline)
    # Penalizing states beyond ±1 keeps the rule stable past the training rollouts.
    overflow = (states.abs() - 1).relu()
    return errors.mean((1, 2, 3)) + overflow.mean((1, 2, 3))


run = train("regenerate", target="starfish", target_size=12, loss=compute_outline_loss, updates=800)
print(f"The loss fell from {run.history[0]['loss']:.4f} to {run.history[-1]['loss']:.4f}.")

report = evaluate(run.agent, probes=False, failure_steps=0)
for row in report.rows:
    print(f"{row['family']:>12}: {row['score']:.2f}")
