"""Activation functions on vectors."""

import math

import numpy as np
from numpy.typing import NDArray

from . import helper, simd
from .simd import AVX512, TABLE_SIZE, Vector, clamp_max, clamp_min


@helper
def exp(x: Vector) -> Vector:
    """Return e^x = 2^n e^r, |r| ≤ ln(2) / 2, with a relative error of 1e-6. `x` is clamped to ±60."""
    x = clamp_max(clamp_min(x, -60.0), 60.0)
    n = simd.round_nearest(x * 1.4426950408889634)
    r = x - n * 0.6931471805599453
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return simd.exp2(n) * series


@helper
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@helper
def tanh(x: Vector) -> Vector:
    return 2 * sigmoid(2 * x) - 1


# The normal tail beyond a is p(a)^-16 / 2, to 2e-7: Abramowitz and Stegun's formula 26.2.19.
_P1, _P2, _P3, _P4, _P5, _P6 = 0.0498673470, 0.0211410061, 0.0032776263, 0.0000380036, 0.0000488906, 0.0000053830


@helper
def _compute_gelu_by_formula(x: Vector) -> tuple[Vector, Vector]:
    a = clamp_max(simd.absolute(x), 7.0)
    inverse = 1 / (1 + a * (_P1 + a * (_P2 + a * (_P3 + a * (_P4 + a * (_P5 + a * _P6))))))
    power = inverse * inverse
    power = power * power
    power = power * power
    tail = (0.5 * power) * power
    derivative = 16 * _P1 + a * (32 * _P2 + a * (48 * _P3 + a * (64 * _P4 + a * (80 * _P5 + a * (96 * _P6)))))
    left_slope = tail - (a * tail) * (derivative * inverse)
    return clamp_min(x, 0.0) - a * tail, simd.select_if_positive(x, 1 - left_slope, left_slope)


_PIECES_PER_UNIT = 2.75
_MIDDLE_PIECE = TABLE_SIZE // 2
# Adding this to a float32 rounds it, and leaves the integer in the lowest bits of the mantissa.
_ROUNDING_OFFSET = 2.0**23


def _fit_gelu_pieces() -> NDArray[np.float32]:
    """Fit `TABLE_SIZE` quartics to GELU. Row k holds the coefficients of x^k. The outermost pieces are 0 and x."""
    # The Chebyshev points include both ends and the midpoint, so that the pieces are continuous and gelu(0) is 0.
    offsets = np.polynomial.chebyshev.chebpts2(5).round(12) / 2
    coefficients = np.zeros((len(offsets), TABLE_SIZE))
    coefficients[1, -1] = 1
    for piece in range(1, TABLE_SIZE - 1):
        points = (piece - _MIDDLE_PIECE + offsets) / _PIECES_PER_UNIT
        values = [x * math.erfc(-x / math.sqrt(2)) / 2 for x in points]
        coefficients[:, piece] = np.linalg.solve(np.vander(points, increasing=True), values)
    return coefficients.round(12).astype(np.float32)


_constant, _linear, _quadratic, _cubic, _quartic = map(simd.make_lookup, _fit_gelu_pieces().tolist())


@helper
def _compute_gelu_by_table(x: Vector) -> tuple[Vector, Vector]:
    piece = x * _PIECES_PER_UNIT + (_ROUNDING_OFFSET + _MIDDLE_PIECE)
    piece = clamp_max(clamp_min(piece, _ROUNDING_OFFSET), _ROUNDING_OFFSET + TABLE_SIZE - 1)
    # Horner's rule. Its partial sums are the coefficients of a second Horner evaluation, for the derivative.
    fourth = _quartic(piece)
    third = fourth * x + _cubic(piece)
    second = third * x + _quadratic(piece)
    first = second * x + _linear(piece)
    return first * x + _constant(piece), ((fourth * x + third) * x + second) * x + first


# The exact (erf) GELU, within 2e-6, and its derivative, within 3e-5. LLVM eliminates an unused derivative.
gelu = _compute_gelu_by_table if AVX512 else _compute_gelu_by_formula
