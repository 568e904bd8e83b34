"""A pattern's target: the type of each cell."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from ..morphogenesis.image_reader import as_rgba, read_image

LabelSource = str | os.PathLike[str] | Image.Image | ArrayLike

_SMILEY = """
................
.....oooooo.....
...oooooooooo...
..oooooooooooo..
..ooo##oo##ooo..
.oooo##oo##oooo.
.oooo##oo##oooo.
.oooooooooooooo.
.oooooooooooooo.
.oo##oooooo##oo.
.ooo##oooo##ooo.
..ooo######ooo..
..oooo####oooo..
...oooooooooo...
.....oooooo.....
................
"""


def load_labels(source: LabelSource) -> NDArray[np.int64]:
    """Return cell types (H, W), numbered from 0, from "smiley", an array of integers, or an image.

    An image has a pixel for each cell and a color for each type, numbered in the order they first appear.
    """
    if isinstance(source, str) and source == "smiley":
        return np.array([[".o#".index(cell) for cell in row] for row in _SMILEY.split()])
    if isinstance(source, str | os.PathLike):
        source = read_image(Path(source).expanduser(), as_labels=True)
    if isinstance(source, Image.Image):
        # Premultiplied, so that all transparent pixels are one color.
        colors = np.array(as_rgba(source, as_labels=True).convert("RGBa")).view(np.uint32)[..., 0]
        _, first_indices, types = np.unique(colors, return_index=True, return_inverse=True)
        return first_indices.argsort().argsort()[types]
    labels = np.asarray(source)
    if labels.ndim != 2 or labels.dtype.kind not in "iub":
        raise ValueError(f"`target` must be a 2-D array of integer labels, got {labels.dtype} of shape {labels.shape}")
    return np.unique(labels, return_inverse=True)[1]
