"""The texture statistics of one window, from SciPy's correlation in float64."""

import numpy as np
from scipy.signal import correlate2d


def apply_filter(image, kernel):
    return np.array([correlate2d(channel, kernel, "valid") for channel in image])


def compute_statistics(window):
    image = window.astype(np.float64)
    red, green, blue = image
    axes = red, green, blue, (red - green) / 2, (green - blue) / 2, (blue - red) / 2
    groups = [[quartile.mean() / 0.02 for axis in axes for quartile in np.split(np.sort(axis, None), 4)]]
    amplitudes = []
    for spacing in (1, 2, 4, 8):
        magnitudes, root_mean_squares, skews = [], [], []
        for taps in ((-0.5, 0, 0.5), (-0.5, 1, -0.5)):
            for row, column in ((0, 1), (1, 1), (1, 0), (1, -1)):
                kernel = np.zeros((2 * spacing + 1,) * 2)
                for step, tap in zip((-1, 0, 1), taps, strict=True):
                    kernel[spacing * (1 + step * row), spacing * (1 + step * column)] = tap
                response = apply_filter(image, kernel)
                magnitude = np.sqrt((response**2).mean(0))
                magnitudes.append(magnitude.mean() + 0.005)
                root_mean_squares.append(np.sqrt((response**2).mean()) + 0.005)
                skews.append((magnitude * response.mean(0)).mean() / root_mean_squares[-1] ** 2 / 0.05)
        amplitudes.append(np.log(magnitudes) / 0.05)
        groups.append([*amplitudes[-1], *np.log(np.divide(root_mean_squares, magnitudes)) / 0.02, *skews[4:]])
        blur = np.zeros(2 * spacing + 1)
        blur[::spacing] = 0.25, 0.5, 0.25
        image = apply_filter(image, np.outer(blur, blur))
    for scale in range(3):
        groups[1 + scale].extend(amplitudes[scale] - amplitudes[scale + 1])
    return groups
