"""Counts episodes to 98% accuracy in the paper's four conditions: python -m benchmarks.experiments.pattern_episodes"""

import itertools

import numpy as np

from nca_envs.pattern.labels import load_labels
from nca_training import evaluate, train

SETUPS = {
    "one fixed start, the paper's cell": {"fixed_start": True, "compass": False, "episodes": 1000},
    "random starts, the paper's cell": {"compass": False, "episodes": 1000},
    "random starts, with a compass": {},
}


def compute_symmetric_bound(labels):
    """Return the highest expected accuracy of a rule that is equivariant to the square's eight symmetries."""
    images = np.stack([np.rot90(image, turns) for image in (labels, labels.T) for turns in range(4)])
    return np.max([(images == label).mean(0) for label in np.unique(labels)], 0).mean()


def train_and_evaluate(**settings):
    rule = train("pattern", progress=False, **settings).agent
    accuracy = evaluate(rule, progress=False).result["mean_accuracy"]
    return rule.record.training["done"] if rule.record.training["reached"] else "never", accuracy


if __name__ == "__main__":
    print(f"Without a compass or long range, random starts allow {compute_symmetric_bound(load_labels('smiley')):.1%}.")
    for (name, setup), side, long_range in itertools.product(SETUPS.items(), (3, 5), (False, True)):
        capped = setup == SETUPS["random starts, the paper's cell"] and not long_range
        counts, accuracy = zip(
            *(
                train_and_evaluate(neighbourhood=side, long_range=long_range, seed=s, **setup)
                for s in range(1 if capped else 5)
            ),
            strict=True,
        )
        print(
            f"{name}, {side}×{side}{', long range' * long_range}: {counts}; fresh starts {np.round(accuracy, 4)}",
            flush=True,
        )
