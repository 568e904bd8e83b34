"""The Gaussian from which an evolution strategy perturbs a weight matrix, and the utilities of its samples."""

import math

import torch
from torch import Tensor, nn

# The decay per update of the log factors, which bounds those of directions that do not affect the score.
_FACTOR_DECAY = 0.001


class MatrixNormal(nn.Module):
    """Perturbations `A @ Z @ B` of a matrix, with standard normal Z and the symmetric factors A = exp(S), B = exp(T).

    This is xNES (Glasmachers et al., 2010) with a Kronecker-factored covariance. It learns from scores which
    combinations of a layer's inputs and outputs are sensitive, with m² + n² parameters instead of (mn)².

    Args:
        shape: the matrix's m rows and n columns.
        std: the initial standard deviation of each entry.
    """

    row_log_factor: Tensor
    column_log_factor: Tensor

    def __init__(self, shape: tuple[int, int], std: float) -> None:
        super().__init__()
        self.shape = shape
        self.std = std
        self.register_buffer("row_log_factor", torch.zeros(shape[0], shape[0]))
        self.register_buffer("column_log_factor", torch.zeros(shape[1], shape[1]))

    def transform(self, normals: Tensor) -> Tensor:
        """Map standard normal samples (..., m, n) to perturbations."""
        return self.std * self.row_log_factor.matrix_exp() @ (normals @ self.column_log_factor.matrix_exp())

    def whiten(self, matrix: Tensor) -> Tensor:
        """The inverse of `transform`."""
        return (-self.row_log_factor).matrix_exp() @ matrix @ (-self.column_log_factor).matrix_exp() / self.std

    def compute_log_gain(self) -> float:
        """Return the log of the geometric mean of the principal standard deviations, divided by `std`."""
        return (self.row_log_factor.diagonal().mean() + self.column_log_factor.diagonal().mean()).item()

    def adapt(self, normals: Tensor, utilities: Tensor, rate: float) -> None:
        """Widen the distribution along the `normals` (N, m, n) whose `utilities` (N,), of mean 0, are positive."""
        weighted = normals * utilities[:, None, None] / len(normals)
        # The divisors give each entry of a gradient the same sampling noise, 1 ÷ √N.
        row_gradient = torch.einsum("kij,klj->il", weighted, normals) / math.sqrt(self.shape[1])
        column_gradient = torch.einsum("kij,kil->jl", weighted, normals) / math.sqrt(self.shape[0])
        for log_factor, gradient in ((self.row_log_factor, row_gradient), (self.column_log_factor, column_gradient)):
            log_factor.mul_(1 - _FACTOR_DECAY).add_(gradient, alpha=rate)


def compute_pair_utilities(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the difference and the sum of each antithetic pair's centered ranks, (groups × pairs,) each.

    `scores` is (groups, 2, pairs), for the perturbations +ε and −ε. Ranks are taken within a group, and ties share one.
    The differences measure the score's slope and the sums its curvature. Each has a root mean square of 1, or is zero.
    """
    flat = scores.flatten(1).contiguous()
    ordered = flat.sort().values
    ranks = torch.searchsorted(ordered, flat) + torch.searchsorted(ordered, flat, right=True) - flat.shape[1]
    positive, negative = ranks.float().view(scores.shape).unbind(1)
    return _normalize(positive - negative), _normalize(positive + negative)


def _normalize(utilities: Tensor) -> Tensor:
    return utilities.flatten() / utilities.square().mean().sqrt().clamp(min=1e-12)
