import hashlib

import numpy as np
import png
import pytest
from PIL import Image

from nca_envs import load_target
from nca_envs.morphogenesis.target import BUILT_IN
from tests.outside import DATA, needs_data


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_target_is_colorful_and_asymmetric(name):
    target = load_target(name)
    assert target.shape == (4, 40, 40)
    assert target.dtype == np.float32
    assert target.min() >= 0
    assert target.max() <= 1
    assert (target[:3] <= target[3]).all()
    assert target[:3, target[3] > 0.9].std(1).max() > 0.1
    for mirrored in (target[:, ::-1], target[:, :, ::-1], target.transpose(0, 2, 1)):
        assert np.abs(target - mirrored).mean() > 0.03


def test_default_target_pixels_are_frozen():
    assert hashlib.sha256((load_target("gecko", 24) * 255).round().astype(np.uint8)).hexdigest()[:12] == "433c08e3d2dc"


def test_load_target_keeps_aspect_ratio_and_premultiplies_once(tmp_path):
    Image.new("RGBA", (200, 100), (255, 0, 102, 153)).save(tmp_path / "wide.png")
    expected = np.zeros((4, 10, 10))
    expected[:, 2:7] = np.reshape([0.6, 0, 0.24, 0.6], (4, 1, 1))
    np.testing.assert_allclose(load_target(tmp_path / "wide.png", 10), expected, atol=0.005)


def test_load_target_ignores_color_under_zero_alpha():
    pixels = np.random.default_rng(0).integers(256, size=(50, 50, 4))
    pixels[:, :20, 3] = 0
    np.testing.assert_array_equal(load_target(pixels, 20), load_target(pixels * (pixels[..., 3:] > 0), 20))


def test_load_target_without_alpha_is_opaque(tmp_path):
    Image.new("RGB", (30, 30), "white").save(tmp_path / "a b.jpg")
    assert (load_target(str(tmp_path / "a b.jpg")) == 1).all()


def test_load_target_reloads_its_output():
    target = load_target("gecko", 40)
    np.testing.assert_array_equal(load_target(target, 40), target)
    translucent = np.broadcast_to(np.float32([0.4, 0.2, 0, 0.5])[:, None, None], (4, 40, 40))
    np.testing.assert_allclose(load_target(translucent, 24), translucent[:, :24, :24], atol=0.005)


def test_load_target_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10), "red").save(tmp_path / "turned.jpg", exif=exif)
    assert load_target(tmp_path / "turned.jpg", 20)[3].any(0).sum() == 10


@pytest.mark.parametrize("depth", [2, 4, 8, 16])
def test_load_target_reads_gray_png_with_transparent_level(tmp_path, depth):
    max_level = 2**depth - 1
    with (tmp_path / "grey.png").open("wb") as file:
        png.Writer(2, 2, greyscale=True, bitdepth=depth, transparent=max_level).write(
            file, [[0, max_level // 3], [max_level, max_level]]
        )
    target = load_target(tmp_path / "grey.png", 2)
    np.testing.assert_allclose(target[[0, 3]], [[[0, 1 / 3], [0, 0]], [[1, 1], [0, 0]]], atol=0.003)


def test_load_target_renders_emoji_in_color():
    try:
        heart = load_target("💚")
    except ValueError as error:
        assert "requires one of the fonts" in str(error)
        pytest.skip("no color emoji font is installed")
    red, green, _, alpha = heart[:, 20, 20]
    assert alpha == 1
    assert green > red
    assert heart[3, -1, 0] == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("geko", "one of axolotl"),
        ("missing.png", "existing file"),
        (__file__, "cannot read the image"),
        (np.zeros((8, 8, 4)), "empty"),
        (np.zeros((8, 8)), "shape"),
        (np.full((8, 8, 3), 2.0), "from 0 to 1"),
        (np.full((8, 8, 3), np.nan), "nan"),
        (np.stack([np.ones((8, 8))] * 3 + [np.full((8, 8), 0.5)]), "premultiplied"),
        (None, "must be a name"),
    ],
)
def test_load_target_error_names_cause(source, message):
    with pytest.raises(ValueError, match=message):
        load_target(source)


def test_load_target_rejects_truncated_file(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:900])
    with pytest.raises(ValueError, match="truncated"):
        load_target(tmp_path / "cut.png")


@needs_data
def test_load_target_matches_pypng_on_all_png_formats():
    for path in (DATA / "images").glob("*.png"):
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).asRGBA()
        if width == height:
            pixels = np.array(list(rows), float).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
            pixels[..., :3] *= pixels[..., 3:]
            np.testing.assert_allclose(
                load_target(path, width), pixels.transpose(2, 0, 1), atol=0.01, err_msg=path.name
            )


def make_ramp():
    return np.linspace(0, 1, 16)[None].repeat(16, 0)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("deep.png", "I;16"),
        ("deep.tif", "I;16"),
        ("deep.pgm", "I;16"),
        ("float.tiff", "F"),
        ("gray.JPG", "L"),
        ("print.jpg", "CMYK"),
        ("print.tif", "CMYK"),
        ("a.webp", "RGB"),
        ("a.gif", "P"),
        ("gray and alpha.png", "LA"),
        ("-ünï côde [1] 🦎 $x;.png", "P"),
        ("no suffix", "RGBA"),
    ],
)
def test_load_target_reads_gray_ramp_in_any_format(tmp_path, name, mode):
    deep = {"I;16": (make_ramp() * 65535).astype(np.uint16), "F": make_ramp().astype(np.float32)}
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(np.uint8(make_ramp() * 255)).convert(mode)
    save_kwargs = {} if "tif" in name else {"quality": 98}
    image.save(tmp_path / name, None if "." in name else "PNG", **save_kwargs)
    with Image.open(tmp_path / name) as opened:
        for source in (tmp_path / name, opened):
            np.testing.assert_allclose(load_target(source, 16), [*[make_ramp()] * 3, np.ones((16, 16))], atol=0.03)


def test_load_target_reads_first_animation_frame_with_alpha(tmp_path):
    first = Image.new("RGBA", (4, 4))
    first.paste("red", (0, 0, 2, 2)), first.paste("red", (2, 2, 4, 4))
    for name in ("a.gif", "a.webp", "a.png"):
        first.save(tmp_path / name, save_all=True, append_images=[Image.new("RGBA", (4, 4), "blue")], lossless=True)
        assert load_target(tmp_path / name, 4).sum((1, 2)).tolist() == [8, 0, 0, 8]


def test_load_target_accepts_any_size_up_to_pixel_limit(tmp_path):
    Image.new("RGB", (1, 1), "red").save(tmp_path / "dot.png")
    Image.new("RGB", (9000, 4500), "red").save(tmp_path / "photo.jpg")
    Image.new("1", (11_000, 11_000)).save(tmp_path / "poster.png")
    assert [load_target(tmp_path / name, 10)[3].sum() for name in ("dot.png", "photo.jpg")] == [100, 50]
    with pytest.raises(ValueError, match="the limit is 120,000,000"):
        load_target(tmp_path / "poster.png")


def test_load_target_removes_border_connected_background_from_jpeg(tmp_path):
    drawing = Image.new("RGB", (400, 400), (250, 248, 240))
    drawing.paste("green", (100, 100, 300, 300))
    drawing.paste("white", (180, 180, 220, 220))
    drawing.save(tmp_path / "drawing.jpg")
    target = load_target(tmp_path / "drawing.jpg", 40, background="white")
    assert target[3].sum() > 0.95 * 40**2  # The green square is all that is left, so it fills the target.
    assert target[0, 1:-1, 1].max() < 0.1
    assert target[:, 20, 20].min() > 0.95
    for source, color, message in [
        (drawing, "blue", "corner is #faf8f0"),
        (drawing, "whte", "'whte'"),
        (np.ones((5, 5, 3)), "#fff", "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_target(source, background=color)


@needs_data
def test_load_target_orients_rotated_photograph():
    upright, rotated = (load_target(DATA / "images" / f"Landscape_{n}.jpg") for n in (1, 6))
    assert np.abs(upright - rotated).mean() < 0.01
