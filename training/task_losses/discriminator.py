"""The adversarial term of the texture loss: a small convolutional discriminator that is trained beside the rule."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Three convolutions with their biases, and a 1×1 output for each of the last two. They see 11 and 19 cells across.
_WEIGHT_SHAPES = ((24, 3, 5, 5), (24,), (48, 24, 4, 4), (48,), (48, 48, 3, 3), (48,), (1, 48, 1, 1), (1, 48, 1, 1))
_CROP_SIZE = 36
_LEAKY_SLOPE = 0.2
# AdamW without momentum.
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.1
_SQUARE_DECAY = 0.99


class PatchDiscriminator(nn.Module):
    """Learns to tell crops of `image` (3, H, W) from grids. Each call is one training step.

    The weights and the optimizer's state are buffers that change in place, so that a CUDA graph can replay a step.
    """

    image: Tensor
    mean: Tensor
    weights: Tensor
    mean_squares: Tensor
    step_count: Tensor

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.std = float(image.std((1, 2)).mean())
        self.register_buffer("image", image, persistent=False)
        self.register_buffer("mean", image.mean((1, 2), keepdim=True), persistent=False)
        weights = [torch.randn(shape) * (len(shape) > 1) / math.prod(shape[1:]) ** 0.5 for shape in _WEIGHT_SHAPES]
        self.register_buffer("weights", nn.utils.parameters_to_vector(weights))
        self.register_buffer("mean_squares", torch.zeros_like(self.weights))
        self.register_buffer("step_count", torch.zeros(()))

    def forward(self, colors: Tensor) -> Tensor:
        """Return zeros (B,) whose gradient makes `colors` (B, 3, H, W) harder to tell from the image.

        Each grid's gradient has the norm of that of a root mean square error in units of the image's standard
        deviation, so this term's weight does not depend on the discriminator's confidence.
        """
        with torch.enable_grad():
            generated = colors.detach().nan_to_num(0, 0, 0).requires_grad_()
            weights = self.weights.detach().requires_grad_()
            crops = self._sample_crops(len(colors))
            logits = *self._compute_logits(generated, weights), *(-x for x in self._compute_logits(crops, weights))
            cross_entropy = torch.stack([F.softplus(x).mean() for x in logits]).sum()
            color_gradient, weight_gradient = torch.autograd.grad(cross_entropy, [generated, weights])
        self._step_optimizer(weight_gradient)
        direction = F.normalize(color_gradient.flatten(1))
        return ((colors.detach() - colors).flatten(1) * direction).sum(1) / (self.std * direction.shape[1] ** 0.5)

    def _sample_crops(self, count: int) -> Tensor:
        offsets = torch.arange(_CROP_SIZE, device=self.image.device)
        top, left = (
            torch.randint(side - _CROP_SIZE + 1, (count, 1, 1), device=offsets.device) for side in self.image.shape[1:]
        )
        return self.image[:, top + offsets[:, None], left + offsets].transpose(0, 1)

    def _compute_logits(self, colors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        chunks = weights.split([math.prod(shape) for shape in _WEIGHT_SHAPES])
        w1, b1, w2, b2, w3, b3, fine_output, coarse_output = map(Tensor.view, chunks, _WEIGHT_SHAPES)
        standardized = ((colors - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        features = F.leaky_relu(F.conv2d(standardized, w1, b1), _LEAKY_SLOPE)
        fine = F.leaky_relu(F.conv2d(features, w2, b2, stride=2), _LEAKY_SLOPE)
        coarse = F.leaky_relu(F.conv2d(fine, w3, b3, stride=2), _LEAKY_SLOPE)
        return F.conv2d(fine, fine_output), F.conv2d(coarse, coarse_output)

    def _step_optimizer(self, gradient: Tensor) -> None:
        self.step_count += 1
        self.mean_squares.lerp_(gradient.square(), 1 - _SQUARE_DECAY)
        scales = (self.mean_squares / (1 - _SQUARE_DECAY**self.step_count)).sqrt() + 1e-8
        self.weights.mul_(1 - _LEARNING_RATE * _WEIGHT_DECAY).addcdiv_(gradient, scales, value=-_LEARNING_RATE)
