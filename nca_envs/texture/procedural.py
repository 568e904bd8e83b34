"""The built-in textures. Each is drawn from a fixed seed, and tiles without a seam."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from ..interfaces import Float64Array

SIDE = 128


@functools.cache
def draw_texture(name: str) -> NDArray[np.uint8]:
    """Return the built-in texture `name` as a read-only RGB array, (`SIDE`, `SIDE`, 3)."""
    pixels = TEXTURES[name](np.random.default_rng(0)).round().clip(0, 255).astype(np.uint8)
    pixels.flags.writeable = False
    return pixels


def _draw_mosaic(rng: Generator) -> Float64Array:
    """Voronoi cells in shades of blue and green, with light borders."""
    points = _sample_poisson_disc(rng, min_distance=9)
    distances = _compute_distances(points)
    nearest, second = np.partition(distances, 1, axis=-1)[..., :2].transpose(2, 0, 1)
    colors = _blend_colors((20, 70, 150), (40, 175, 165), rng.random(len(points)))
    return _blend_colors((240, 232, 210), colors[distances.argmin(-1)], (second - nearest - 0.8) / 1.6)


def _draw_spots(rng: Generator) -> Float64Array:
    """A leopard's rosettes: brown discs in broken dark rings."""
    distances = _compute_distances(_sample_poisson_disc(rng, min_distance=11)).min(-1)
    distances += 0.4 * _sample_band_noise(rng, wavelength=9)
    ground = _blend_colors((185, 110, 40), (235, 190, 110), distances - 3)
    half_widths = 1.1 + 0.45 * _sample_band_noise(rng, wavelength=7)
    return _blend_colors((40, 25, 20), ground, abs(distances - 3.4) - half_widths + 0.5)


def _draw_stripes(rng: Generator) -> Float64Array:
    """Wavy diagonal stripes that branch."""
    field = _sample_band_noise(rng, wavelength=9, direction=np.pi / 6)
    return _blend_colors((35, 25, 70), (250, 200, 120), 0.5 + 1.2 * field)


def _draw_weave(rng: Generator) -> Float64Array:
    """A plain weave of red and cream threads, each 8 pixels wide."""
    rows, columns = np.indices((SIDE, SIDE))
    is_warp = (rows // 8 + columns // 8) % 2 == 0
    across, along = (
        np.sin(np.pi * (np.where(is_warp, a, b) % 8 + 0.5) / 8) for a, b in [(columns, rows), (rows, columns)]
    )
    brightness = across**0.8 * (0.7 + 0.3 * along) * (1 + 0.04 * _sample_band_noise(rng, wavelength=12))
    return _blend_colors((235, 215, 170), (200, 55, 45), is_warp) * brightness[..., None]


def _sample_poisson_disc(rng: Generator, min_distance: float) -> Float64Array:
    """Return points (N, 2) on the torus that are at least `min_distance` apart, by rejection sampling."""
    candidates = rng.random((3000, 2)) * SIDE
    points = []
    while len(candidates):
        points.append(candidates[0])
        candidates = candidates[np.hypot(*_wrap_offsets(candidates - candidates[0]).T) >= min_distance]
    return np.array(points)


def _compute_distances(points: Float64Array) -> Float64Array:
    """Return the distance on the torus from each pixel to each point, (`SIDE`, `SIDE`, N)."""
    row_squares, column_squares = _wrap_offsets(np.arange(SIDE)[:, None] - points.T[:, None]) ** 2
    return np.sqrt(row_squares[:, None] + column_squares)


def _wrap_offsets(offsets: Float64Array) -> Float64Array:
    return (offsets + SIDE / 2) % SIDE - SIDE / 2


def _sample_band_noise(rng: Generator, wavelength: float, direction: float | None = None) -> Float64Array:
    """Return noise of unit variance whose spectrum is near `wavelength` and, if given, the angle `direction`."""
    frequencies = np.fft.fftfreq(SIDE) + 1j * np.fft.fftfreq(SIDE)[:, None]
    log_gains = -20 * (abs(frequencies) * wavelength - 1) ** 2
    if direction is not None:
        log_gains -= 5 * np.sin(np.angle(frequencies) - direction) ** 2
    noise = np.fft.ifft2(np.fft.fft2(rng.random((SIDE, SIDE)) - 0.5) * np.exp(log_gains)).real
    return noise / noise.std()


def _blend_colors(first: ArrayLike, second: ArrayLike, weights: ArrayLike) -> Float64Array:
    """Return `first` where `weights` is at most 0, `second` where it is at least 1, and their mix in between."""
    fractions = np.asarray(weights, np.float64).clip(0, 1)[..., None]
    return np.multiply(first, 1 - fractions) + np.multiply(second, fractions)


TEXTURES: dict[str, Callable[[Generator], Float64Array]] = {
    "mosaic": _draw_mosaic,
    "spots": _draw_spots,
    "stripes": _draw_stripes,
    "weave": _draw_weave,
}
