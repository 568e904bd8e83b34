"""Target images with margins, pixel art, line drawings, color profiles and EXIF orientations."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from nca_envs import load_target
from nca_envs.morphogenesis import target as target_module
from nca_envs.morphogenesis.image_reader import read_image
from tests.outside import DATA, needs_data

BUILT_IN_FILES = sorted(target_module._TARGET_DIRECTORY.glob("*.png"))
PALETTE = {".": (0, 0, 0, 0), "#": (30, 160, 60, 255), "o": (255, 0, 0, 255)}
ROWS = "..#..#.. ...##... .######. ##o##o## ######## #.#..#.# #.#..#.# ..#..#.."
SPRITE = np.uint8([[PALETTE[mark] for mark in row] for row in ROWS.split()])


def as_bytes(target):
    return (target.transpose(1, 2, 0) * 255).round().astype(np.uint8)


def get_colors(pixels):
    return set(map(tuple, pixels.reshape(-1, 4).tolist()))


def count_components(target):
    return ndimage.label(target[3] > 0.1, np.ones((3, 3)))[1]


def resize_reference(image, size):
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    canvas = Image.new("RGBA", (size, size))
    canvas.paste(image.resize((width, height), Image.Resampling.LANCZOS), ((size - width) // 2, (size - height) // 2))
    pixels = np.array(canvas, np.float32) / 255
    pixels[..., :3] *= pixels[..., 3:]
    return pixels.transpose(2, 0, 1)


def assert_only_resampled(path):
    with Image.open(path) as image:
        for size in (*range(1, 34), 40, 64, 127, 128, 256):
            np.testing.assert_array_equal(load_target(path, size), resize_reference(image, size), err_msg=f"{size} px")


@pytest.mark.parametrize("path", BUILT_IN_FILES, ids=lambda path: path.stem)
def test_built_in_targets_are_only_resampled(path):
    assert_only_resampled(path)


@needs_data
@pytest.mark.parametrize("name", ["butterfly", "eye", "lizard", "smiley"])
def test_article_emoji_are_only_resampled(name):
    assert_only_resampled(DATA / "emoji" / f"{name}.png")


def test_nearly_transparent_margins_are_cropped():
    canvas = Image.new("RGBA", (500, 400), (255, 255, 255, 3))
    canvas.paste(Image.fromarray(SPRITE).resize((80, 80), Image.Resampling.NEAREST), (30, 200))
    np.testing.assert_array_equal(as_bytes(load_target(canvas, 8)), SPRITE)


def test_image_of_target_size_is_not_resampled():
    pixels = np.pad(SPRITE, [(2, 14), (5, 11), (0, 0)])
    np.testing.assert_array_equal(as_bytes(load_target(pixels, 24)), pixels)
    stored = np.zeros((4, 24, 24), np.float32)
    stored[:, 3:6, 4:9] = np.random.default_rng(0).random((3, 5))
    np.testing.assert_array_equal(load_target(stored, 24), stored)


@pytest.mark.parametrize("saved_side", [8, 16, 80, 100, 509])
@pytest.mark.parametrize("factor", [1, 3])
def test_upscaled_pixel_art_is_exact(saved_side, factor):
    saved = Image.fromarray(SPRITE).resize((saved_side, saved_side), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(as_bytes(load_target(saved, 8 * factor)), SPRITE.repeat(factor, 0).repeat(factor, 1))


@pytest.mark.parametrize("size", [12, 13, 20, 21])
def test_pixel_art_keeps_palette_and_symmetry(size):
    pixels = as_bytes(load_target(SPRITE, size))
    assert get_colors(pixels) == get_colors(SPRITE)
    np.testing.assert_array_equal(pixels, pixels[:, ::-1])


@pytest.mark.parametrize("column", range(12, 16))
def test_downscaled_pixel_art_keeps_thin_lines(column):
    pixels = np.zeros((32, 32, 4), np.uint8)
    pixels[:6] = pixels[26:] = PALETTE["#"]
    pixels[6:26, column] = PALETTE["o"]
    target = load_target(pixels, 24)
    assert count_components(target) == 1
    assert get_colors(as_bytes(target)) == get_colors(pixels)


def test_large_flat_drawing_with_speck_is_only_resampled():
    drawing = Image.new("RGBA", (600, 600))
    ImageDraw.Draw(drawing).ellipse((20, 20, 580, 580), "orange")
    drawing.paste("black", (24, 24, 26, 26))
    np.testing.assert_array_equal(load_target(drawing, 24), resize_reference(drawing, 24))


@pytest.mark.parametrize("size", [12, 24, 40])
@pytest.mark.parametrize("width", [1, 3, 6])
def test_line_drawing_stays_alive_connected_and_colored(size, width):
    drawing = Image.new("RGBA", (600, 600))
    draw = ImageDraw.Draw(drawing)
    draw.ellipse((10, 10, 590, 590), outline=(200, 40, 0), width=width)
    draw.line([(300, 10), (300, 300), (100, 510)], (200, 40, 0), width)
    target = load_target(drawing, size)
    rows, columns = np.nonzero(np.asarray(drawing)[..., 3])
    alive = ndimage.maximum_filter(target[3], 3) > 0.1
    assert alive[rows * size // 600, columns * size // 600].all()
    assert count_components(target) == 1
    assert target[3].sum() < 1.6 * 4.1 * size  # The lines are 4.1 sides long.
    solid = target[:, target[3] > 0.3]
    assert solid.size
    assert np.abs(solid[:3] / solid[3] * 255 - [[200], [40], [0]]).max() < 10


def test_short_thin_line_keeps_components_connected():
    rng = np.random.default_rng(0)
    for _ in range(40):
        top, gap, column = rng.integers((100, 10, 100), (300, 120, 500))
        drawing = Image.new("RGBA", (600, 600))
        draw = ImageDraw.Draw(drawing)
        draw.ellipse((column - 90, 0, column + 90, top), "red")
        draw.rectangle((0, top + gap, 600, 600), "green")
        draw.line((column, top, column + rng.integers(-40, 40), top + gap), "black", 1)
        assert count_components(load_target(drawing, 24)) == 1, (top, gap, column)


def test_translucent_image_keeps_alpha():
    drawing = Image.new("RGBA", (600, 600))
    ImageDraw.Draw(drawing).ellipse((10, 10, 590, 590), (0, 0, 255, 51))
    np.testing.assert_array_equal(load_target(drawing, 24), resize_reference(drawing, 24))


def make_icc_profile(space, tags):
    """Return a minimal display profile that contains `tags`."""
    offset = 132 + 12 * len(tags)
    table = b""
    for name, content in tags.items():
        table += name + struct.pack(">II", offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI4s4s4s12x4s", offset, 0x04000000, b"mntr", space, b"XYZ ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I", len(tags)) + table + b"".join(tags.values())


def encode_fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + encode_fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
DISPLAY_P3 = make_icc_profile(
    b"RGB ",
    {
        b"rXYZ": b"XYZ \0\0\0\0" + encode_fixed_point(0.51512, 0.24120, -0.00105),
        b"gXYZ": b"XYZ \0\0\0\0" + encode_fixed_point(0.29198, 0.69225, 0.04189),
        b"bXYZ": b"XYZ \0\0\0\0" + encode_fixed_point(0.15710, 0.06657, 0.78407),
        **dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], SRGB_CURVE),
    },
)
LINEAR_GRAY = make_icc_profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)})


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB"), ("a.tif", "RGB"), ("a.webp", "RGBA")]
)
def test_display_p3_is_converted_to_srgb(tmp_path, name, mode):
    p3_to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    linear = p3_to_srgb @ ((np.array([92, 196, 83]) / 255 + 0.055) / 1.055) ** 2.4
    expected = 1.055 * linear ** (1 / 2.4) - 0.055
    alpha = 0.6 if mode == "RGBA" else 1
    image = Image.new("RGBA", (8, 8), (92, 196, 83, 153))
    image = image.convert("RGB").quantize() if mode == "P" else image.convert(mode)
    image.save(tmp_path / name, icc_profile=DISPLAY_P3, lossless=True)
    with Image.open(tmp_path / name) as opened:
        for source in (tmp_path / name, opened):
            np.testing.assert_allclose(load_target(source, 8)[:, 4, 4] / alpha, [*expected, 1], atol=0.01)


@pytest.mark.parametrize("level", [np.uint8(55), np.uint16(55 * 257)])
def test_gray_profile_is_applied(tmp_path, level):
    Image.fromarray(np.full((4, 4), level)).save(tmp_path / "grey.png", icc_profile=LINEAR_GRAY)
    expected = 1.055 * (55 / 255) ** (1 / 2.4) - 0.055
    np.testing.assert_allclose(load_target(tmp_path / "grey.png", 4)[:3], expected, atol=0.01)


@pytest.mark.parametrize("profile", [b"damaged", LINEAR_GRAY])
def test_unusable_profile_is_ignored_with_warning(tmp_path, profile):
    Image.new("RGB", (4, 4), (92, 196, 83)).save(tmp_path / "a.png", icc_profile=profile)
    with pytest.warns(UserWarning, match="color profile"):
        assert get_colors(as_bytes(load_target(tmp_path / "a.png", 4))) == {(92, 196, 83, 255)}


def test_out_of_gamut_label_colors_stay_distinct(tmp_path):
    Image.fromarray(np.uint8([[[0, 255, 0], [20, 255, 0]]])).save(tmp_path / "labels.png", icc_profile=DISPLAY_P3)
    assert len(get_colors(as_bytes(load_target(tmp_path / "labels.png", 2))[:1])) == 1
    assert len(get_colors(np.asarray(read_image(tmp_path / "labels.png")))) == 2


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["RGBA", "RGB", "L", "P", "CMYK"])
def test_tiff_orientation_is_applied(tmp_path, mode, compression):
    stored = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)).convert(mode)
    pixels = np.asarray(stored.convert("RGBA"))
    transposed = pixels.swapaxes(0, 1)
    upright = [pixels, pixels[:, ::-1], pixels[::-1, ::-1], pixels[::-1]]
    upright += [transposed, transposed[:, ::-1], transposed[::-1, ::-1], transposed[::-1]]
    for orientation, expected in enumerate(upright, 1):
        path = tmp_path / f"{orientation}.tif"
        stored.save(path, compression=compression, tiffinfo={0x0112: orientation})
        np.testing.assert_array_equal(read_image(path), expected)
        with Image.open(path) as opened:
            np.testing.assert_array_equal(load_target(opened, 6), load_target(expected, 6))


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("logo.svg", b"<svg/>", "vector drawing. Export it as a PNG"),
        ("photo.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0heicheix", "HEIC. Export it as a PNG or JPEG"),
        ("notes.pdf", b"%PDF-1.7", "Export it as a PNG"),
    ],
)
def test_unsupported_format_error_suggests_conversion(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=advice):
        load_target(tmp_path / name)
