"""The confidence-weighted mean of each region's cells."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nca_envs.interfaces import BoolArray
from nca_envs.jit import compiled

from .blocks import Float32Array
from .dispatch import allocate, check_indices, check_shapes, with_kernel

Int64Array = NDArray[np.int64]


@compiled
def _forward_samples(
    logits: Float32Array, voters: Int64Array, active: BoolArray, votes: Float32Array, vote_weights: Float32Array
) -> None:
    for sample in range(len(logits)):
        noop = logits[sample, :, 0]
        fire = logits[sample, :, 1]
        for region in range(len(voters)):
            # Every weight is divided by exp(max_log), so that the largest cannot underflow.
            max_log = np.float32(-np.inf)
            for slot, cell in enumerate(voters[region]):
                if active[region, slot]:
                    max_log = max(max_log, min(fire[cell] - noop[cell], np.float32(0)))
            floor = np.exp(max_log)
            weights = vote_weights[sample, region]
            norm = 0.0
            weighted = 0.0
            for slot, cell in enumerate(voters[region]):
                weights[slot] = 1 / (floor + np.exp(max_log + noop[cell] - fire[cell])) if active[region, slot] else 0
                norm += weights[slot]
                weighted += weights[slot] * fire[cell]
            if norm != 0:
                weights /= np.float32(norm)
                weighted /= norm
            votes[sample, region] = weighted


@compiled
def _backward_samples(
    dvotes: Float32Array, logits: Float32Array, voters: Int64Array, votes: Float32Array, vote_weights: Float32Array,
    dlogits: Float32Array,
) -> None:  # fmt: skip
    for sample in range(len(logits)):
        for region in range(len(voters)):
            for slot, cell in enumerate(voters[region]):
                noop = logits[sample, cell, 0]
                fire = logits[sample, cell, 1]
                direct = dvotes[sample, region] * vote_weights[sample, region, slot]
                through_weight = direct * (fire - votes[sample, region]) / (1 + np.exp(fire - noop))
                dlogits[sample, cell, 0] -= through_weight
                dlogits[sample, cell, 1] += direct + through_weight


def _forward(
    logits: Float32Array, voters: Int64Array, active: BoolArray
) -> tuple[Float32Array, Float32Array, Float32Array]:
    check_shapes(logits=(logits, (*logits.shape[:2], 2)), active=(active, voters.shape))
    check_indices("voters", voters, 0, logits.shape[1] - 1)
    votes = allocate(len(logits), len(voters))
    vote_weights = allocate(len(logits), *voters.shape)
    _forward_samples(logits, voters, active, votes, vote_weights)
    return votes, votes.copy(), vote_weights


def _backward(
    dvotes: Float32Array, logits: Float32Array, voters: Int64Array, active: BoolArray, votes: Float32Array,
    vote_weights: Float32Array,
) -> tuple[Float32Array, None, None]:  # fmt: skip
    dlogits = np.zeros_like(logits)
    _backward_samples(dvotes, logits, voters, votes, vote_weights, dlogits)
    return dlogits, None, None


@with_kernel(_forward, _backward)
def compute_regional_vote(logits: Tensor, voters: Tensor, active: Tensor) -> Tensor:
    """Return Σ w·fire ÷ Σ w per region, (B, R), from (noop, fire) `logits` (B, N, 2); w = softmax(noop, fire)[fire].

    Row r of `voters` (R, K) lists region r's cells, and `active` marks those that count. With none, its vote is 0.
    w ÷ Σ w is taken as a softmax of log w, so a region whose every w underflows still has a vote.
    """
    noop, fire = logits[:, voters].unbind(-1)
    vote_weights = F.logsigmoid(fire - noop).masked_fill(~active, torch.finfo(logits.dtype).min).softmax(-1)
    return (vote_weights * active * fire).sum(-1)
