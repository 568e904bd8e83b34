"""A policy and a rollout buffer for `BlueprintVecEnv` that evaluate and store each cell's patch once for all its tries.

With d action channels, the env gives each cell d + 1 slots: try t of cell i is in slot t · cells + i.
"""

import math
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import RolloutBufferSamples
from torch import Tensor


def sample_simplex_noise(cell_count: int, channels: int) -> Tensor:
    """Return noise (channels + 1, cell_count, channels). Each vector is standard normal, and a cell's sum to zero.

    A cell's vectors are the vertices of a regular simplex, with a uniform orientation and a chi-distributed radius.
    They cover all directions equally, so the rewards determine a gradient that independent samples only estimate.
    """
    vertices = torch.randn(channels + 1, channels)
    basis, triangular = torch.linalg.qr(vertices - vertices.mean(0))
    # Without the signs, QR's convention would bias the orientation.
    unit_vertices = basis * triangular.diagonal().sign() * math.sqrt(1 + 1 / channels)
    normals = torch.randn(cell_count, channels)
    # Cells share the orientation. A sign per cell cancels the error that the reward's curvature would give them all.
    radii = normals.norm(dim=1, keepdim=True).copysign(normals[:, :1])
    return unit_vertices[:, None] * radii


class SimplexPolicy(ActorCriticPolicy):
    """An `MlpPolicy` for `BlueprintVecEnv(tries=None)`, whose tries form a regular simplex around the mean action.

    Each action is Gaussian, as in `MlpPolicy`. It takes the same arguments, and is saved as the same rule.
    """

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        channels = len(self.log_std)
        cell_count, remainder = divmod(len(obs), channels + 1)
        patches = obs[:cell_count]
        if remainder or not torch.equal(patches, obs[-cell_count:]):
            raise ValueError(
                f"SimplexPolicy requires {channels + 1} slots per cell, as BlueprintVecEnv(tries=None) has; "
                f"got {len(obs)} slots in another layout"
            )
        means, values = self._compute_means_and_values(patches)
        noise = sample_simplex_noise(cell_count, channels).to(means)
        actions = means + noise * (0 if deterministic else self.log_std.exp())
        return actions.flatten(0, 1), values.repeat(channels + 1, 1), self._compute_log_probs(means, actions)

    def evaluate_actions(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """Return each action's value, log probability and entropy. `obs` has one patch per action, or one per cell."""
        means, values = self._compute_means_and_values(obs)
        by_try = actions.unflatten(0, (-1, len(obs)))
        entropy = (self.log_std + math.log(2 * math.pi * math.e) / 2).sum()
        return values.repeat(len(by_try), 1), self._compute_log_probs(means, by_try), entropy.expand(len(actions))

    def _compute_means_and_values(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        actor_latent, critic_latent = self.mlp_extractor(self.extract_features(patches))
        return self.action_net(actor_latent), self.value_net(critic_latent)

    def _compute_log_probs(self, means: Tensor, actions: Tensor) -> Tensor:
        """Return the log probability of each slot, for `actions` (tries, cells, channels)."""
        squares = (actions - means).square().flatten(0, 1) @ (-2 * self.log_std).exp()
        return -squares / 2 - (self.log_std + math.log(2 * math.pi) / 2).sum()


class SimplexBuffer(RolloutBuffer):
    """A rollout buffer for `SimplexPolicy`. It stores one patch per cell, and each minibatch is one step of the env."""

    def __init__(self, buffer_size: int, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(buffer_size, spaces.Box(0, 0, (0,)), *args, **kwargs)

    def reset(self) -> None:
        super().reset()
        self._patches: list[np.ndarray] = []

    def add(self, obs: np.ndarray, *args: Any, **kwargs: Any) -> None:
        self._patches.append(obs[: len(obs) // (self.action_dim + 1)].copy())
        super().add(np.empty((len(obs), 0)), *args, **kwargs)

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples]:
        if batch_size != self.n_envs:
            raise ValueError(f"`batch_size` must equal the number of slots ({self.n_envs}), got {batch_size}")
        arrays = self._patches, self.actions, self.values, self.log_probs, self.advantages, self.returns
        for step in range(self.buffer_size):
            yield RolloutBufferSamples(*(self.to_torch(array[step], copy=False) for array in arrays))
