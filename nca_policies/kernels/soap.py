"""The arithmetic of one SOAP step as a kernel. `nca_policies.soap` has the reference implementation."""

import numpy as np

from nca_envs.jit import compiled, helper

from .blocks import Float32Array, copy_padded, copy_transposed, make_scratch, matmul


@helper
def _multiply(a: Float32Array, b: Float32Array) -> Float32Array:
    """Return `a @ b` as a scratch matrix. `b` must be a scratch matrix."""
    out = make_scratch(len(a), b.shape[1])
    matmul(out, out, a, b)
    return out


@helper
def _update_moving_average(average: Float32Array, value: Float32Array, weight: float) -> None:
    for row in range(average.shape[0]):
        for col in range(average.shape[1]):
            average[row, col] += np.float32(weight) * (value[row, col] - average[row, col])


@helper
def _rotate(matrix: Float32Array, left: Float32Array, right: Float32Array) -> Float32Array:
    """Return `left.T @ matrix @ right` for scratch matrices `matrix` and `right`. An empty basis is the identity."""
    if len(left):
        matrix = _multiply(left.T, matrix)
    return _multiply(matrix, right) if len(right) else matrix


@compiled
def advance(
    grad: Float32Array, mean: Float32Array, square: Float32Array, left: Float32Array, right: Float32Array,
    left_covariance: Float32Array, right_covariance: Float32Array, step: int, beta1: float, beta2: float, eps: float,
    direction: Float32Array,
) -> None:  # fmt: skip
    """Update the moments and the covariances in place, and fill `direction`."""
    rows, cols = grad.shape
    padded_grad = copy_padded(grad)
    padded_right = copy_padded(right)
    _update_moving_average(mean, grad, 1 - beta1)
    rotated_grad = _rotate(padded_grad, left, padded_right)
    ratio = _rotate(copy_padded(mean), left, padded_right)

    weight = np.float32(1 - beta2)
    mean_correction = np.float32(1 - beta1**step)
    square_correction = np.float32(1 - beta2**step)
    for row in range(rows):
        for col in range(cols):
            square[row, col] += weight * (rotated_grad[row, col] * rotated_grad[row, col] - square[row, col])
            ratio[row, col] /= (np.sqrt(square[row, col] / square_correction) + np.float32(eps)) * mean_correction

    if len(left):
        ratio = _multiply(left, ratio)
        _update_moving_average(left_covariance, _multiply(grad, copy_transposed(grad)), 1 - beta2)
    if len(right):
        ratio = _multiply(ratio, copy_transposed(right))
        _update_moving_average(right_covariance, _multiply(grad.T, padded_grad), 1 - beta2)
    for row in range(rows):
        for col in range(cols):
            direction[row, col] = ratio[row, col]
