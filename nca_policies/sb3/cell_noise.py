"""The distribution of a whole grid's action, in which only some cells act."""

import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import Tensor

from ..kernels.tables import scatter_rows


class CellNoise(DiagGaussianDistribution):
    """Gaussian noise around the updates of the cells that act. Every other cell's action is 0.

    Args:
        means: the updates (N, C) of those cells.
        log_std: the log σ of each channel, (C,).
        cells: their flat indices, as in a `CellTable`.
        where: their mask, (B, 1, *spatial_shape).
    """

    def __init__(self, means: Tensor, log_std: Tensor, cells: Tensor, where: Tensor) -> None:
        self.shape = torch.Size([len(where), len(log_std), *where.shape[2:]])
        super().__init__(self.shape[1:].numel())
        self.distribution = torch.distributions.Normal(means, log_std.exp(), validate_args=False)
        self.means = means
        self.log_std = log_std
        self.cells = cells
        self.where = where
        cells_per_grid = self.shape[2:].numel()
        self._grid_indices = cells // cells_per_grid
        self._cell_indices = cells % cells_per_grid

    def _as_grids(self, rows: Tensor) -> Tensor:
        return scatter_rows(rows, self.cells, rows.new_zeros(1, len(self.log_std)), self.shape)

    def mode(self) -> Tensor:
        return self._as_grids(self.means)

    def sample(self) -> Tensor:
        return self._as_grids(self.distribution.sample())

    def log_prob(self, actions: Tensor) -> Tensor:
        cell_actions = actions.reshape(*self.shape[:2], -1)[self._grid_indices, :, self._cell_indices]
        squares = (cell_actions - self.means).square() @ (-2 * self.log_std).exp()
        # Per cell, log density = −entropy − (sum of squared z-scores − C) / 2.
        excess = squares.new_zeros(self.shape[0]).index_add(0, self._grid_indices, squares - len(self.log_std))
        return -self.entropy() - excess / 2

    def entropy(self) -> Tensor:
        return self.where.flatten(1).sum(1) * torch.distributions.Normal(0, self.log_std.exp()).entropy().sum()

    def detach(self) -> "CellNoise":
        """Return a copy that is unaffected by later changes to the weights."""
        return CellNoise(self.means.detach().clone(), self.log_std.detach().clone(), self.cells, self.where)

    def compute_mean_kl(self, other: "CellNoise") -> float:
        """Return the KL of a grid's action from this distribution to another on the same cells, averaged over grids."""
        mean_term = ((other.means - self.means).square() @ (-2 * other.log_std).exp()).sum() / 2
        log_std_ratio = self.log_std - other.log_std
        # expm1 avoids a rounding error that the number of cells would multiply.
        std_term = len(self.cells) * ((2 * log_std_ratio).expm1() / 2 - log_std_ratio).sum()
        return float(mean_term + std_term) / self.shape[0]
