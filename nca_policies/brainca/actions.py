"""Action heads, which map the regions' votes to the parameters of an action distribution."""

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

MAX_REGIONS = 256
# The logit of an option whose region has no cells left.
_EMPTY_REGION_LOGIT = -1e4
# The logit of an option that `action_masks` forbids. It must be below _EMPTY_REGION_LOGIT.
_MASKED_LOGIT = -1e8


class DiscreteActionHead(nn.Module):
    """Discrete and MultiDiscrete: one region per option, and one softmax per action dimension.

    Args:
        sizes, start: the option count and the lowest action value of each dimension.
        shape: the shape of one action.

    Attributes:
        regions: the number of regions that the tissue needs.
        feedback: the length of an action after `encode`.
    """

    start: Tensor
    sizes: Tensor
    offsets: Tensor

    def __init__(self, sizes: np.ndarray, start: np.ndarray, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.regions = int(sizes.sum())
        self.feedback = self.regions
        for name, values in {"start": start, "sizes": sizes, "offsets": sizes.cumsum() - sizes}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def decode_votes(self, votes: Tensor, is_empty: Tensor | None) -> Tensor:
        """Return the distribution's logits for `votes` (B, R). `is_empty` marks the regions with no cells left."""
        return votes if is_empty is None else votes.masked_fill(is_empty, _EMPTY_REGION_LOGIT)

    def apply_mask(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """Return `logits` (B, R) with the options excluded for which `allowed` is False."""
        if allowed.numel() != logits.numel():
            raise ValueError(f"`action_masks` must have shape {tuple(logits.shape)}, got {tuple(allowed.shape)}")
        return logits.masked_fill(allowed.reshape(logits.shape) == 0, _MASKED_LOGIT)

    def to_env(self, sample: Tensor) -> Tensor:
        """Convert a sample of the distribution to env actions."""
        return (sample.view(-1, len(self.start)) + self.start).view(-1, *self.shape)

    def from_env(self, actions: Tensor) -> Tensor:
        """Convert env actions to a sample of the distribution."""
        # RecurrentPPO pads with zeros, which can lie outside a space with a nonzero `start`.
        options = (actions.reshape(len(actions), -1).long() - self.start).clamp(min=0).minimum(self.sizes - 1)
        return options.view(-1, *self.shape)

    def encode(self, sample: Tensor) -> Tensor:
        """Encode a sample as an input of the cells: 1 for each selected region."""
        return F.one_hot(sample.view(-1, len(self.offsets)) + self.offsets, self.regions).sum(1).float()


class ContinuousActionHead(nn.Module):
    """Box: two regions per action dimension. The mean is the first region's vote minus the second's.

    Its attributes and methods are those of `DiscreteActionHead`.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.feedback = int(np.prod(shape))
        self.regions = 2 * self.feedback

    def decode_votes(self, votes: Tensor, is_empty: Tensor | None) -> Tensor:
        votes = votes if is_empty is None else votes.masked_fill(is_empty, 0)
        return votes[:, 0::2] - votes[:, 1::2]

    def apply_mask(self, logits: Tensor, allowed: Tensor) -> Tensor:
        raise ValueError("`action_masks` requires a Discrete or MultiDiscrete action space, got a Box")

    def to_env(self, sample: Tensor) -> Tensor:
        return sample.view(-1, *self.shape)

    def from_env(self, actions: Tensor) -> Tensor:
        return actions.reshape(len(actions), -1)

    def encode(self, sample: Tensor) -> Tensor:
        return sample


def make_action_head(space: spaces.Space) -> DiscreteActionHead | ContinuousActionHead:
    """Return the head for `space`. Raise a ValueError if it is unsupported or needs over MAX_REGIONS regions."""
    head: DiscreteActionHead | ContinuousActionHead
    if isinstance(space, spaces.Discrete):
        head = DiscreteActionHead(np.array([space.n]), np.array([space.start]), ())
    elif isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        head = DiscreteActionHead(space.nvec.astype(np.int64), space.start.astype(np.int64), space.shape)
    elif isinstance(space, spaces.Box):
        head = ContinuousActionHead(space.shape)
    else:
        raise ValueError(f"`action_space` must be Discrete, flat MultiDiscrete or Box for BraiNCA, got {space}")
    if head.regions > MAX_REGIONS:
        raise ValueError(
            f"`action_space` must need at most {MAX_REGIONS} voting regions, got {head.regions:,}; "
            "on a grid env, use GridPolicy with rule='brainca', or CellVecEnv"
        )
    return head
