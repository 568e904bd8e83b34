"""A rollout's arguments, and its differentiable reference implementation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nca_envs.grid.physics import Physics

# Maps observations (B, C + I, *spatial) and the fire mask to updates.
GridUpdate = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Rollout:
    """The arguments of `Rule.rollout`, which documents them."""

    grid: Tensor
    inputs: Tensor
    steps: int
    physics: Physics
    fire: Tensor | None
    noise: Tensor | None
    generator: torch.Generator | None

    def run_reference(self, update: GridUpdate) -> Tensor:
        """Return the final grid, using `Physics.step`, with no data-dependent shapes or device synchronization."""
        grid = self.grid
        for step in range(self.steps):
            step_slice = slice(step, step + 1)
            fire = self.get_fire_masks(step_slice, grid)[0]
            observation = torch.cat([grid, self.inputs], 1) if self.inputs.shape[1] else grid
            grid = self.physics.step(grid, update(observation, fire)[:, : grid.shape[1]], fire, self.inputs)
            if self.physics.state_noise:
                grid = self.physics.perturb(grid, self.get_noise(step_slice)[0])
        return grid

    def get_fire_masks(self, steps: slice, grid: Tensor) -> Tensor:
        """Return the fire masks (steps, B, 1, *spatial) of `steps`, given the current states `grid`."""
        if self.fire is not None:
            return self.fire[steps].bool().to(grid.device)
        uniforms = self._sample(torch.rand, steps, grid[:, :1].shape)
        return self.physics.fires(uniforms.flatten(0, 1), grid, self.inputs).view(uniforms.shape)

    def get_noise(self, steps: slice) -> Tensor:
        """Return the standard normal samples (steps, B, C, *spatial) for the state noise of `steps`."""
        noise = self._sample(torch.randn, steps, self.grid.shape) if self.noise is None else self.noise[steps]
        return noise.to(self.grid)

    def _sample(self, sampler: Callable[..., Tensor], steps: slice, shape: torch.Size) -> Tensor:
        device = self.grid.device if self.generator is None else self.generator.device
        return sampler((steps.stop - steps.start, *shape), generator=self.generator, device=device).to(self.grid.device)


def to_device_generator(grid: Tensor, generator: torch.Generator | None) -> torch.Generator | None:
    """Return a generator on `grid`'s GPU, seeded from a CPU `generator`, whose state is thus device independent."""
    if generator is None or generator.device.type != "cpu" or grid.device.type not in ("cuda", "mps"):
        return generator
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return torch.Generator(grid.device).manual_seed(seed)
