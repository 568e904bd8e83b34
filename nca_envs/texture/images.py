"""A texture's target: an RGB image with one pixel per cell."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from ..checks import check_int
from ..errors import MissingFileError
from ..morphogenesis.image_reader import as_rgba, read_image
from ..morphogenesis.target import get_max_level
from .procedural import TEXTURES, draw_texture

TextureSource = str | os.PathLike[str] | Image.Image | ArrayLike

# Bounds on the shorter side, in cells. The minimum leaves room for distinct crops of the size that the score compares.
MIN_SIZE = 64
MAX_SIZE = 512
MAX_DEFAULT_SIZE = 192
_MAX_ASPECT_RATIO = 2


def load_texture(source: TextureSource, size: int | None = None) -> NDArray[np.uint8]:
    """Load an image as the target of a texture.

    The image is oriented by its EXIF tag, converted to sRGB and composited over white. If its aspect ratio exceeds 2,
    only its center is kept.

    Args:
        source: "mosaic", "spots", "stripes", "weave", an image file, a Pillow image, or an array of shape (H, W) or
            (H, W, 3 or 4): floats to 1, uint16, or other integers to 255.
        size: the shorter side in cells, from 64 to 512. By default, the image's own, clipped to the range 64 to 192.

    Returns:
        RGB bytes, (H, W, 3). Loading them again with the same `size` changes nothing.
    """
    image = _read_rgba(source)
    if size is None:
        size = min(max(min(image.size), MIN_SIZE), MAX_DEFAULT_SIZE)
    size = check_int("target_size", size, MIN_SIZE, MAX_SIZE)
    width, height = (min(round(side * size / min(image.size)), _MAX_ASPECT_RATIO * size) for side in image.size)
    image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def _read_rgba(source: TextureSource) -> Image.Image:
    if isinstance(source, str) and source in TEXTURES:
        source = draw_texture(source)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            names = ", ".join(TEXTURES)
            raise MissingFileError(f"`target` must be an existing file or one of {names}, got {str(source)!r}")
        return read_image(path, apply_profile=True)
    return as_rgba(source if isinstance(source, Image.Image) else _to_image(np.asarray(source)), apply_profile=True)


def _to_image(array: np.ndarray) -> Image.Image:
    if array.dtype.kind not in "fiu" or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise ValueError(
            "`target` must be a name, a path, an image, or numbers of shape (H, W) or (H, W, 3 or 4), "
            f"got {array.dtype} of shape {array.shape}"
        )
    max_level = get_max_level(array)
    if not 0 <= array.min() <= array.max() <= max_level:
        raise ValueError(f"a {array.dtype} `target` must be from 0 to {max_level}, got {array.min()} to {array.max()}")
    return Image.fromarray((array * (255 / max_level)).round().astype(np.uint8))
