"""Reading an image as upright 8-bit RGBA with straight alpha."""

import io
import warnings
import zlib
from pathlib import Path

import numpy as np
import png
from PIL import Image, ImageOps, UnidentifiedImageError

from ..checks import check_int
from ..errors import MissingFileError

MAX_PIXELS = 120_000_000
MAX_USEFUL_SIDE = 2048  # In pixels: twice the largest grid.

_WHITE_LEVELS = {"I": 65_535, "F": 1}
_VECTOR_ADVICE = "it is a vector drawing. Export it as a PNG with a transparent background, as Inkscape can"
_HEIC_ADVICE = "Pillow does not read HEIC. Export it as a PNG or JPEG, for example with heif-convert"
_ADVICE = {".svg": _VECTOR_ADVICE, ".svgz": _VECTOR_ADVICE, ".heic": _HEIC_ADVICE, ".heif": _HEIC_ADVICE}
_GENERAL_ADVICE = "its format is not one that Pillow reads. Export it as a PNG"


def read_image(path: Path, *, apply_profile: bool = False, as_labels: bool = False) -> Image.Image:
    """Read the first frame of an image file with `as_rgba`. A very large JPEG is decoded at a reduced size.

    Raises a ValueError if the file is missing, corrupt, too large or of an unknown format.
    """
    prefix = f"cannot read the image {str(path)!r}"
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            check_pixel_count(*image.size)
            image.draft(None, (MAX_USEFUL_SIDE, MAX_USEFUL_SIDE))
            return as_rgba(_read_color_key_png(path, image) or image, apply_profile=apply_profile, as_labels=as_labels)
    except FileNotFoundError as error:
        raise MissingFileError(f"{prefix}: it does not exist") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{prefix}: {_ADVICE.get(path.suffix.lower(), _GENERAL_ADVICE)}") from error
    except (OSError, ValueError, SyntaxError, png.Error, zlib.error, Image.DecompressionBombError) as error:
        raise ValueError(f"{prefix}: {error}") from error


def check_pixel_count(width: int, height: int) -> None:
    """Raise a ValueError if an image of this size has more than `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"the image is {width}×{height}, and the limit is {MAX_PIXELS:,} pixels")


def as_rgba(image: Image.Image, *, apply_profile: bool = False, as_labels: bool = False) -> Image.Image:
    """Convert a Pillow image of any mode to a new RGBA image, with its EXIF orientation applied.

    Args:
        image: Any image of at most `MAX_PIXELS` pixels.
        apply_profile: Convert from the embedded color profile, if any, to sRGB. This can merge out-of-gamut colors,
            so leave it off if colors are labels.
        as_labels: Replace the levels of a 16-bit or float gray image by their ranks, since scaling would merge some.
    """
    check_pixel_count(*image.size)
    _load_tiff(image)
    profile = image.info.get("icc_profile")
    image = _convert_gray_to_8_bit(ImageOps.exif_transpose(image), as_labels)
    return _convert_to_srgb(image, profile) if apply_profile and profile else image.convert("RGBA")


def _load_tiff(image: Image.Image) -> None:
    """Load a TIFF without its filename, with which Pillow memory-maps it and corrupts rotated images."""
    from PIL.TiffImagePlugin import TiffImageFile

    if isinstance(image, TiffImageFile):
        name = image.filename
        image.filename = ""
        try:
            image.load()
        finally:
            image.filename = name


def _convert_gray_to_8_bit(image: Image.Image, as_labels: bool) -> Image.Image:
    """Scale 16-bit and float grays, which Pillow's own conversion would clip."""
    white = _WHITE_LEVELS.get(image.mode.partition(";")[0])
    if white is None:
        return image
    levels = np.asarray(image, np.float32)
    if as_labels:
        unique_levels, labels = np.unique(levels, return_inverse=True)
        check_int("the number of gray levels in a label image", len(unique_levels), 1, 256)
        return Image.fromarray(labels.astype(np.uint8))
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"gray levels must be from 0 to {white:,}, got {levels.min():g} to {levels.max():g}")
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))


def _convert_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Return RGBA in sRGB. A corrupt profile, or one for another color space, is ignored with a warning."""
    from PIL import ImageCms

    rgba = image.convert("RGBA")
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if image.mode == "CMYK":
            source = image
        elif profile.profile.xcolor_space == "GRAY" and np.ptp(np.asarray(rgba)[..., :3], axis=2).max() == 0:
            source = rgba.convert("L")
        else:
            source = rgba.convert("RGB")
        converted = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), source.mode, "RGB").apply(source)
    except (OSError, ImageCms.PyCMSError) as error:
        warnings.warn(f"the image's color profile is unusable ({error}), so it is read as sRGB", stacklevel=2)
        return rgba
    converted.putalpha(rgba.getchannel("A"))
    return converted


def _read_color_key_png(path: Path, image: Image.Image) -> Image.Image | None:
    """Decode a PNG with a transparent color and a depth other than 8, which Pillow misreads, with slower pypng."""
    if image.format != "PNG" or image.mode == "P" or "transparency" not in image.info:
        return None
    width, height, rows, info = png.Reader(bytes=path.read_bytes()).asRGBA()
    if info["bitdepth"] == 8:
        return None
    pixels = np.array(list(rows), np.float32).reshape(height, width, 4) * (255 / (2 ** info["bitdepth"] - 1))
    decoded = Image.fromarray(pixels.round().astype(np.uint8))
    decoded.info["exif"] = image.getexif().tobytes()
    decoded.info["icc_profile"] = image.info.get("icc_profile")
    return decoded
