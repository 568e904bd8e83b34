"""Frame utilities: captions, tiling, and PNG, GIF and MP4 encoding."""

import functools
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nca_envs.frames import Frame

type Color = tuple[int, int, int]

TEXT_COLOR = (40, 40, 56)
_CAPTION_HEIGHT = 24


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@functools.lru_cache(4096)
def _render_glyph(character: str, size: int) -> tuple[Image.Image, float]:
    mask = Image.new("L", (2 * size, 2 * size))
    ImageDraw.Draw(mask).text((2, size), character, 255, _load_font(size), anchor="lm")
    return mask, _load_font(size).getlength(character)


def draw_text(
    image: Image.Image, x: float, y: float, text: str, *, align: float = 0, color: Color = TEXT_COLOR, size: int = 14
) -> None:
    """Draw one line of text, centered vertically on `y`. `align` is the fraction of its width left of `x`.

    Glyphs are cached, because rasterizing them would take longer than the rest of a frame.
    """
    glyphs = [_render_glyph(character, size) for character in text]
    x -= align * sum(advance for _, advance in glyphs)
    for mask, advance in glyphs:
        image.paste(color, (round(x) - 2, round(y) - size), mask)
        x += advance


def add_caption(frame: Frame, text: str) -> Frame:
    """Return the frame with a line of text beneath it."""
    caption = Image.new("RGB", (frame.shape[1], _CAPTION_HEIGHT), "white")
    draw_text(caption, frame.shape[1] / 2, _CAPTION_HEIGHT / 2, text, align=0.5)
    return np.vstack([frame, np.asarray(caption)])


def tile_frames(frames: Sequence[Frame] | Frame, column_count: int) -> Frame:
    """Tile equally sized frames in `column_count` columns, padding the last row with white."""
    tiles = [*frames, *[np.full_like(frames[0], 255)] * (-len(frames) % column_count)]
    return np.vstack([np.hstack(tiles[first : first + column_count]) for first in range(0, len(tiles), column_count)])


def encode_png(frame: Frame) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


def encode_mp4(frames: Sequence[Frame], fps: float = 20) -> bytes:
    """Return an H.264 video, which browsers and presentation software support."""
    import imageio_ffmpeg

    # The yuv420p pixel format requires an even height and width.
    margins = [(0, size % 2) for size in frames[0].shape[:2]]
    padded = [np.pad(frame, (*margins, (0, 0)), "edge") for frame in frames]
    height, width, _ = padded[0].shape
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "film.mp4")
        writer = imageio_ffmpeg.write_frames(str(path), (width, height), fps=fps, quality=8, macro_block_size=2)
        writer.send(None)
        for frame in padded:
            writer.send(frame.tobytes())
        writer.close()
        return path.read_bytes()


def encode_gif(frames: Sequence[Frame], fps: float = 20) -> bytes:
    """Return a looping GIF that pauses on its last frame. All frames share one palette, to prevent flicker."""
    samples = [frames[i][::2, ::2] for i in np.linspace(0, len(frames) - 1, 8).astype(int)]
    palette = Image.fromarray(np.vstack(samples)).quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [round(1000 / fps)] * len(rest) + [1000] if rest else 1000
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0, optimize=False)
    return file.getvalue()
