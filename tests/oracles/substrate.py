"""Reference implementations of the substrate's rule and metrics: cell by cell, and vectorized in NumPy."""

from collections import Counter

import numpy as np

ACTIVATIONS = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh}
WEIGHTS = [gene for gene in range(44) if gene not in (36, 37, 42, 43)]


def list_neighbors(row, col, shape):
    return [((row + r) % shape[0], (col + c) % shape[1]) for r in (-1, 0, 1) for c in (-1, 0, 1)]


def get_alive_mask(state, genomes, threshold):
    return (np.round(state[0].astype(float), 1) > threshold) & genomes.any(-1)


def split_genome(genome, channels):
    """Return W1, b1, W2 and b2, as views."""
    hidden = (len(genome) - channels) // (10 * channels + 1)
    w1, b1, w2, b2 = np.split(genome, np.cumsum([hidden * 9 * channels, hidden, channels * hidden]))
    return w1.reshape(hidden, -1), b1, w2.reshape(channels, -1), b2


def compute_preactivations(state, genome, position):
    inputs = [plane[other] for plane in state for other in list_neighbors(*position, state.shape[1:])]
    w1, b1, _, _ = split_genome(genome, len(state))
    return w1.astype(float) @ inputs + b1


def step_generation(
    state,
    genomes,
    age,
    rng,
    *,
    inherit_prob,
    mutate_prob,
    budget,
    threshold,
    hidden_activation,
    board_activation,
    mutation_size=1,
):
    alive = get_alive_mask(state, genomes, threshold)
    new_state, new_genomes, new_age = np.zeros_like(state), np.zeros_like(genomes), np.zeros_like(age)
    for position in np.ndindex(age.shape):
        donors = [other for other in list_neighbors(*position, age.shape) if alive[other]]
        if not donors:
            continue
        genome, output, born = genomes[position], np.zeros(len(state)), False
        if genome.any():
            hidden = ACTIVATIONS[hidden_activation](compute_preactivations(state, genome, position))
            _, _, w2, b2 = split_genome(genome, len(state))
            output = ACTIVATIONS[board_activation](w2 @ hidden + b2)
        if rng.random() < inherit_prob:
            born, genome = not genome.any(), genomes[donors[rng.integers(len(donors))]].copy()
            if born:
                for weights in split_genome(genome, len(state))[::2]:
                    changes = rng.uniform(-mutation_size, mutation_size, weights.shape)
                    weights += (rng.random(weights.shape) < mutate_prob) * changes
        lives = round(output[0], 1) > threshold and (budget is None or age[position] + 1 < budget)
        if lives:
            new_state[:, *position], new_age[position] = output, age[position] + 1
        if lives or born:
            new_genomes[position] = genome
    return new_state, new_genomes, new_age


def compute_diversity(state, genomes, threshold, loci):
    alive = get_alive_mask(state, genomes, threshold)
    labels = np.round(state[0].astype(float), 1) * alive
    counts = Counter(labels.ravel().tolist())
    fractions = np.array(list(counts.values())) / labels.size
    min_count, max_count = min(counts.values()), max(counts.values())
    scaled = np.vectorize(lambda label: (counts[label] - min_count) / max(max_count - min_count, 1))(labels)
    return {
        "alive": alive.sum(),
        "gep": -(fractions * np.log(fractions)).sum() / np.log({0.5: 6, 0: 11}[threshold]),
        "gcvp": np.sqrt(np.mean(labels != np.quantile(labels, 0.5, method="lower"))),
        "clogv": np.std(
            [
                np.std([scaled[other] for other in list_neighbors(*position, labels.shape)])
                for position in np.ndindex(labels.shape)
            ]
        ),
        "ghc": len({tuple(genome) for genome in genomes[alive]}),
        "rwsp": len({tuple(np.round(genome[loci].astype(float), 1)) for genome in genomes[alive]}),
    }, dict(counts)


def step_generation_vectorized(state, genomes, age, rng, budget):
    """Step the default rule in vectorized NumPy, as the baseline of the speed benchmark."""
    shifts = np.array([(r, c) for r in (-1, 0, 1) for c in (-1, 0, 1)])
    inputs = np.concatenate(np.stack([np.roll(state, -shift, (1, 2)) for shift in shifts], -1), -1)
    donors = inputs[..., :9] > 0.55
    near_life, had_genome = donors.any(-1), genomes.any(-1)
    first = np.einsum("hwui,hwi->hwu", genomes[..., :36].reshape(*age.shape, 2, 18), inputs) + genomes[..., 36:38]
    second = np.einsum("hwou,hwu->ohw", genomes[..., 38:42].reshape(*age.shape, 2, 2), ACTIVATIONS["sigmoid"](first))
    output = np.tanh(second + genomes[..., 42:].transpose(2, 0, 1))
    recipients = np.argwhere(near_life & (rng.random(age.shape) < 0.1))
    sources = (recipients + shifts[(rng.random((len(recipients), 9)) * donors[*recipients.T]).argmax(1)]) % age.shape
    genomes[*recipients.T] = genomes[*sources.T]
    born = recipients[~had_genome[*recipients.T]].T[..., None]
    genomes[*born, WEIGHTS] += (rng.random((born.shape[1], 40)) < 0.02) * rng.uniform(-1, 1, (born.shape[1], 40))
    lives = near_life & (output[0] > 0.55) & (age + 1 < (budget or np.inf))
    cleared = ~lives
    cleared[*born] = False
    genomes[cleared] = 0
    return output * lives, genomes, (age + 1) * lives
