"""Rendering of emoji with a system color font."""

import unicodedata

from PIL import Image, ImageDraw, ImageFont

from ..errors import MissingDependencyError

# Color fonts contain bitmaps of fixed sizes, and fail to open at any other size.
_FONT_SIZES = {"NotoColorEmoji.ttf": 109, "Apple Color Emoji.ttc": 160, "seguiemj.ttf": 160}
# Symbols, and the skin tones, joiners and selectors that combine them. Newer emoji are unassigned to Python.
_CATEGORIES = ("So", "Sk", "Cf", "Mn", "Cn")


def is_emoji(text: str) -> bool:
    """Whether `text` consists of the characters that emoji are made of."""
    return bool(text) and all(unicodedata.category(c) in _CATEGORIES and not c.isascii() for c in text)


def render_emoji(text: str) -> Image.Image:
    """Render `text` with the first installed color font, as an RGBA image without margins."""
    for name, size in _FONT_SIZES.items():
        try:
            font = ImageFont.truetype(name, size)
        except OSError:
            continue
        _, _, right, bottom = font.getbbox(text, mode="RGBA")
        canvas = Image.new("RGBA", (max(int(right), 1), max(int(bottom), 1)))
        ImageDraw.Draw(canvas).text((0, 0), text, font=font, embedded_color=True)
        if canvas.getbbox() is None:
            raise ValueError(f"`target` must be an emoji that the font {name} contains, got {text!r}")
        return canvas.crop(canvas.getbbox())
    raise MissingDependencyError(f"the emoji `target` {text!r} requires one of the fonts {', '.join(_FONT_SIZES)}")
