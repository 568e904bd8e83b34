"""The Growing NCA rollout written by hand in JAX, as a peer for the `gpu` and `fixed_mask` timings."""

import os

import jax
import jax.numpy as jnp
import numpy as np

# By default JAX reserves 75% of the GPU's memory on first use, and torch shares this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def perceive(grid):
    """Return the channels of `grid` (B, H, W, C) and their Sobel gradients, from slices that XLA can fuse."""
    padded = jnp.pad(grid, ((0, 0), (1, 1), (1, 1), (0, 0)))
    dx = padded[:, :, 2:] - padded[:, :, :-2]
    dy = padded[:, 2:] - padded[:, :-2]
    sobel_x = (dx[:, :-2] + 2 * dx[:, 1:-1] + dx[:, 2:]) / 8
    sobel_y = (dy[:, :, :-2] + 2 * dy[:, :, 1:-1] + dy[:, :, 2:]) / 8
    return jnp.concatenate([grid, sobel_x, sobel_y], -1)


def get_alive_mask(grid):
    alpha = jax.lax.stop_gradient(grid[..., 3:4])
    return jax.lax.reduce_window(alpha, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME") > 0.1


def compute_loss(parameters, grid, fire, has_alive_mask=True):
    hidden_weight, hidden_bias, out_weight, out_bias = parameters

    def step(grid, fire_mask):
        update = jax.nn.relu(perceive(grid) @ hidden_weight.T + hidden_bias) @ out_weight.T + out_bias
        updated = grid + update * fire_mask
        if has_alive_mask:
            updated *= get_alive_mask(grid) & get_alive_mask(updated)
        return updated, None

    return jnp.mean(jax.lax.scan(step, grid, fire)[0] ** 2)


def convert_to_jax(rule, grid):
    parameters = [jnp.asarray(parameter.detach().cpu().numpy()) for parameter in rule.parameters()]
    return parameters, jnp.asarray(grid.movedim(1, -1).cpu().numpy())


def compute_gradients(rule, grid, fire):
    """Return the gradients of `rule`'s parameters for the fire masks (steps, B, 1, H, W)."""
    masks = jnp.asarray(fire.movedim(2, -1).cpu().numpy())
    return [np.array(gradient) for gradient in jax.jit(jax.grad(compute_loss))(*convert_to_jax(rule, grid), masks)]


def make_job(rule, grid, steps, has_alive_mask=True):
    """Return a function that samples fire masks and computes the gradients, as one compiled program."""

    @jax.jit
    def sample_gradients(parameters, grid, key):
        fire = jax.random.bernoulli(key, 0.5, (steps, *grid.shape[:-1], 1))
        return jax.grad(compute_loss)(parameters, grid, fire, has_alive_mask)

    arguments = *convert_to_jax(rule, grid), jax.random.key(0)
    return lambda: jax.block_until_ready(sample_gradients(*arguments))
