"""The statistics that the texture score compares: colors, and responses to fixed filters at four scales."""

import numpy as np

from ..interfaces import Float64Array, Grids
from ..jit import compiled, helper

WINDOW_SIZE = 48
_SCALE_COUNT = 4
# The offsets (row, column) of a filter's taps at the finest scale, one for each orientation.
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
# Red, green, blue, and the differences between them.
_COLOR_AXES = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0.5, -0.5, 0], [0, 0.5, -0.5], [-0.5, 0, 0.5]], np.float32)
# Added to amplitudes before their logarithm, so that variation below about one 8-bit level is ignored.
_AMPLITUDE_FLOOR = 0.005
# The smallest differences that count, even if the target's crops agree exactly. Each statistic is divided by its unit.
_COLOR_UNIT = 0.02
_LOG_AMPLITUDE_UNIT = 0.05
_LOG_SPARSITY_UNIT = 0.02
_SKEW_UNIT = 0.05


def compute_statistics(windows: Grids) -> list[Float64Array]:
    """Return five groups of statistics, each (N, count), of RGB `windows` (N, 3, 48, 48) with values from 0 to 1.

    The first group is the mean of each quartile along six color axes. Each other group describes one scale, with a
    first and a second difference in each of four directions. For each of these filters it has the logarithms of the
    mean response magnitude, of the root mean square over that mean (sparsity), and of that mean over the next scale's.
    It also has the skew of each second difference, which tells light lines from dark ones.
    """
    count = len(windows)
    colors = np.sort(_COLOR_AXES @ windows.reshape(count, 3, -1))
    groups = [colors.reshape(count, 4 * len(_COLOR_AXES), -1).mean(2, np.float64) / _COLOR_UNIT]

    magnitudes, squares, signed_squares = _compute_response_moments(windows)
    log_amplitudes = np.log(magnitudes + _AMPLITUDE_FLOOR)
    root_mean_squares = np.sqrt(squares) + _AMPLITUDE_FLOOR
    amplitudes = log_amplitudes / _LOG_AMPLITUDE_UNIT
    sparsities = (np.log(root_mean_squares) - log_amplitudes) / _LOG_SPARSITY_UNIT
    skews = (signed_squares / root_mean_squares**2)[..., len(_DIRECTIONS) :] / _SKEW_UNIT
    slopes = amplitudes[:-1] - amplitudes[1:]
    for scale in range(_SCALE_COUNT):
        groups.append(np.hstack([amplitudes[scale], sparsities[scale], skews[scale], *slopes[scale : scale + 1]]))
    return groups


@compiled
def _compute_response_moments(windows: Grids) -> Float64Array:
    """Return the means of |r|, |r|² and |r| · gray(r), as (3, scales, N, filters), where r is an RGB response.

    Each scale doubles the distance between taps, and first blurs the image. No filter crosses the window's border, so
    that a crop of a photograph has no seam.
    """
    direction_count = len(_DIRECTIONS)
    moments = np.zeros((3, _SCALE_COUNT, len(windows), 2 * direction_count))
    for n in range(len(windows)):
        image = windows[n]
        for scale in range(_SCALE_COUNT):
            spacing = 1 << scale
            side = image.shape[1] - 2 * spacing
            for direction in range(direction_count):
                row_offset = _DIRECTIONS[direction][0] * spacing
                column_offset = _DIRECTIONS[direction][1] * spacing
                for order in range(2):
                    sums = _sum_responses(image, spacing, row_offset, column_offset, order)
                    for moment in range(3):
                        moments[moment, scale, n, order * direction_count + direction] = sums[moment] / side**2
            image = _blur_image(image, spacing)
    return moments


@helper
def _sum_responses(
    image: Grids, margin: int, row_offset: int, column_offset: int, order: int
) -> tuple[float, float, float]:
    """Sum the moments of the filter [−½, 0, ½] if `order` is 0, or else [−½, 1, −½], inside `margin`."""
    center_weight = np.float32(order)
    forward_weight = np.float32(0.5 - order)
    side = image.shape[1] - 2 * margin
    response = np.empty((3, side), np.float32)
    # One sum per column, so that the loops are vectorized.
    sums = np.zeros((3, side), np.float32)
    for row in range(margin, margin + side):
        for channel in range(3):
            center = image[channel, row, margin:]
            forward = image[channel, row + row_offset, margin + column_offset :]
            backward = image[channel, row - row_offset, margin - column_offset :]
            for i in range(side):
                response[channel, i] = (
                    center_weight * center[i] + forward_weight * forward[i] - np.float32(0.5) * backward[i]
                )
        for i in range(side):
            red, green, blue = response[0, i], response[1, i], response[2, i]
            square = (red * red + green * green + blue * blue) * np.float32(1 / 3)
            magnitude = np.sqrt(square)
            sums[0, i] += magnitude
            sums[1, i] += square
            sums[2, i] += magnitude * (red + green + blue)
    return sums[0].sum(), sums[1].sum(), sums[2].sum() / np.float32(3)


@helper
def _blur_image(image: Grids, spacing: int) -> Grids:
    """Apply [1, 2, 1] ÷ 4, with taps `spacing` apart, along both axes. Each side shrinks by 2 · `spacing`."""
    side = image.shape[1] - 2 * spacing
    blurred = np.empty((3, side, side), np.float32)
    line = np.empty(image.shape[1], np.float32)
    center, right = line[spacing:], line[2 * spacing :]
    for channel in range(3):
        for row in range(side):
            top, middle, bottom = image[channel, row], image[channel, row + spacing], image[channel, row + 2 * spacing]
            for i in range(len(line)):
                line[i] = top[i] + np.float32(2) * middle[i] + bottom[i]
            for i in range(side):
                blurred[channel, row, i] = (line[i] + np.float32(2) * center[i] + right[i]) * np.float32(1 / 16)
    return blurred
