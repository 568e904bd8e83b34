"""Removal of an image's uniform background and wide transparent margins."""

import numpy as np
from PIL import Image, ImageColor

from .dynamics import LIFE_THRESHOLD
from .image_reader import MAX_USEFUL_SIDE

_TOLERANCE = 32  # Per channel, out of 255. It covers paper texture and JPEG ringing.
# If the subject spans at least this fraction of the image, the margins count as intentional, as in emoji.
_MIN_UNCROPPED_SPAN = 2 / 3


def remove_background(image: Image.Image, color: str) -> Image.Image:
    """Return a copy of the RGBA `image` in which regions of `color` that touch the border are transparent.

    Enclosed regions, such as eyes, are kept. An image far larger than any grid is downscaled.
    """
    from scipy import ndimage

    try:
        rgb = np.array(ImageColor.getrgb(color)[:3], np.int16)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"`background` must be a color name or #rrggbb, got {color!r}") from error
    pixels = np.array(image.reduce(max(1, max(image.size) // MAX_USEFUL_SIDE)))
    transparent = pixels[..., 3] == 0
    matching = (np.abs(pixels[..., :3] - rgb).max(2) <= _TOLERANCE) & ~transparent
    # The padding joins all regions that touch the border into one component.
    components, _ = ndimage.label(np.pad(matching | transparent, 1, constant_values=True))
    background = matching & (components == components[0, 0])[1:-1, 1:-1]
    if not (pixels[background, 3] > _TOLERANCE).any():  # Nearly transparent pixels can be of any color.
        corner = bytes(pixels[0, 0, :3]).hex()
        raise ValueError(f"`background` must occur on the image's border, whose corner is #{corner}, got {color!r}")
    pixels[background] = 0
    return Image.fromarray(pixels)


def crop_margins(image: Image.Image) -> Image.Image:
    """Crop the RGBA `image` to its pixels with alpha above `LIFE_THRESHOLD`, if they span under 2/3 of it."""
    box = image.getchannel("A").point(lambda alpha: alpha > 255 * LIFE_THRESHOLD).getbbox()
    if box is None or max(box[2] - box[0], box[3] - box[1]) >= _MIN_UNCROPPED_SPAN * max(image.size):
        return image
    return image.crop(box)
