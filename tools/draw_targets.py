"""Draws the built-in targets: `python tools/draw_targets.py DIRECTORY`.

The stored PNGs are what the env ids use. Redrawing one differently would change an id's results, so add a name instead.
Coordinates run from 0 to 100, x to the right and y down.
"""

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageColor, ImageDraw
from scipy.interpolate import make_interp_spline

SCALE = 10
Point = tuple[float, float, float]  # x, y, radius


class Canvas:
    def __init__(self) -> None:
        self.image = Image.new("RGBA", (100 * SCALE, 100 * SCALE))

    def draw_stroke(self, points: Sequence[Point], *colors: str, inside: bool = False) -> None:
        """Draw a spline through `points` with a gradient of `colors`. `inside` clips it to the existing shape."""
        path = np.array(points, float)
        positions = np.linspace(0, 1, 300 if len(path) > 1 else 1)
        if len(path) > 1:
            path = make_interp_spline(np.linspace(0, 1, len(path)), path, k=min(2, len(path) - 1))(positions)
        stops = np.array([ImageColor.getrgb(color) for color in colors])
        shades = np.stack([np.interp(positions, np.linspace(0, 1, len(stops)), channel) for channel in stops.T], 1)
        layer = Image.new("RGBA", self.image.size)
        drawer = ImageDraw.Draw(layer)
        for (x, y, radius), shade in zip(path * SCALE, shades.astype(int).tolist(), strict=True):
            drawer.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(shade))
        if inside:
            layer.putalpha(ImageChops.darker(layer.getchannel("A"), self.image.getchannel("A")))
        self.image.alpha_composite(layer)

    def draw_dots(self, color: str, *points: Point) -> None:
        for point in points:
            self.draw_stroke([point], color)

    def draw_eye(self, x: float, y: float, radius: float) -> None:
        self.draw_dots("#ffffff", (x, y, radius))
        self.draw_dots("#1b1b2f", (x + radius * 0.15, y, radius * 0.65))

    def draw_fan(self, x: float, y: float, angles: Sequence[float], length: float, radius: float, *colors: str) -> None:
        for angle in map(math.radians, angles):
            self.draw_stroke(
                [(x, y, radius), (x + length * math.cos(angle), y + length * math.sin(angle), radius)], *colors
            )

    def to_image(self) -> Image.Image:
        drawing = self.image.crop(self.image.getbbox())
        drawing.thumbnail((128, 128), Image.Resampling.LANCZOS)
        return drawing


def draw_gecko(canvas: Canvas) -> None:
    legs = [
        ([(56, 33, 4.5), (42, 27, 3.6), (36, 16, 3)], 250),
        ([(60, 38, 4.5), (72, 47, 3.6), (84, 43, 3)], 345),
        ([(44, 56, 5), (29, 50, 3.8), (18, 55, 3)], 170),
        ([(46, 62, 5), (60, 67, 3.8), (67, 77, 3)], 40),
    ]
    for leg, heading in legs:
        canvas.draw_stroke(leg, "#1f9d55", "#58c145")
        canvas.draw_fan(*leg[-1][:2], [heading - 60, heading, heading + 60], 7, 2.3, "#58c145", "#ffb020")
    tail = [(44, 60, 8), (38, 75, 6), (42, 89, 4.6), (31, 95, 3.6), (18, 88, 2.8), (14, 77, 2)]
    canvas.draw_stroke(tail, "#14a085", "#1e88e5", "#7e57c2")
    canvas.draw_stroke([(44, 61, 8.5), (50, 48, 11), (58, 35, 8.5), (64, 26, 7)], "#14a085", "#2eb84b", "#6fcf3c")
    canvas.draw_stroke([(65, 23, 8), (69, 16, 9.5), (75, 8, 5)], "#6fcf3c", "#b4e03a")
    canvas.draw_dots("#ff6f3c", (57, 36, 3.4), (51, 46, 4), (46, 57, 3.6), (39, 71, 2.6))
    canvas.draw_eye(62, 12, 3.8)
    canvas.draw_eye(77, 20, 3.8)


def draw_planarian(canvas: Canvas) -> None:
    spine = [(10, 92, 2), (26, 83, 8), (38, 65, 13), (52, 48, 13), (64, 34, 9.5), (73, 24, 10)]
    canvas.draw_stroke(spine, "#5e35b1", "#c2408a", "#f2704b", "#f9a03f")
    for tip in [(56, 14, 2.5), (88, 37, 2.5), (90, 6, 3)]:
        canvas.draw_stroke([(74, 22, 11), tip], "#f9a03f", "#ffd166")
    canvas.draw_stroke([(22, 86, 1.2), (37, 67, 3), (51, 49, 3), (64, 34, 1.5)], "#ffc2d9", "#fff1c1")
    for x, y, heading in [(32, 74, -55), (41, 61, -52), (50, 50, -48), (58, 41, -48)]:
        canvas.draw_fan(x, y, [heading - 70, heading + 70], 6.5, 1.3, "#ffd9d0")
    canvas.draw_eye(71, 17, 4.4)
    canvas.draw_eye(80, 25, 4.4)


def draw_clownfish(canvas: Canvas) -> None:
    canvas.draw_fan(24, 54, [140, 160, 180, 200, 220], 17, 5, "#ff7a1a", "#ffb03a", "#3b2a4d")
    for x in range(42, 66, 4):
        canvas.draw_stroke([(x, 40, 4), (x - 7, 21 + abs(x - 56) * 0.5, 3.4)], "#ff7a1a", "#ffb03a", "#3b2a4d")
    canvas.draw_fan(50, 64, [105, 125], 18, 4.5, "#ff7a1a", "#ffb03a", "#3b2a4d")
    canvas.draw_stroke([(25, 54, 6), (42, 52, 16), (62, 50, 21), (82, 52, 13)], "#f4511e", "#ff7a1a", "#ffa726")
    for x, radius in [(30, 2.6), (50, 4), (71, 3.4)]:
        band = [(x + 2, 24), (x - 2, 50), (x + 3, 78)]
        for color, extra in [("#3b2a4d", 1.7), ("#eaf6ff", 0)]:
            canvas.draw_stroke([(*point, radius + extra) for point in band], color, inside=True)
    canvas.draw_eye(83, 47, 4.2)
    canvas.draw_stroke([(88, 58, 1), (94, 56, 1)], "#b3300f", inside=True)


def draw_axolotl(canvas: Canvas) -> None:
    canvas.draw_stroke([(44, 62, 12), (27, 74, 11), (13, 66, 8), (9, 48, 3)], "#c9a7f5", "#7fd6f0")
    for leg in [[(58, 55, 4), (68, 65, 3.2), (78, 66, 3)], [(42, 68, 4), (48, 80, 3.2), (55, 88, 3)]]:
        canvas.draw_stroke(leg, "#f58fb4", "#ffb3c9")
    canvas.draw_stroke([(50, 48, 4), (39, 43, 3.2), (31, 46, 3)], "#f58fb4", "#ffb3c9")
    canvas.draw_stroke(
        [(10, 52, 2), (15, 67, 4), (29, 73, 7.5), (46, 59, 11), (60, 42, 11)], "#9575e0", "#f58fb4", "#ff9fbd"
    )
    canvas.draw_fan(55, 26, [185, 225, 265], 19, 3, "#ff9fbd", "#e0246a")
    canvas.draw_fan(75, 36, [-50, -10, 30], 19, 3, "#ff9fbd", "#e0246a")
    canvas.draw_stroke([(60, 29, 13), (70, 34, 13)], "#ffb3c9", "#ffc9d6")
    canvas.draw_dots("#2b2140", (57, 26, 3), (74, 34, 3))
    canvas.draw_stroke([(58, 35, 1.1), (62, 39.5, 1.1), (68, 40, 1.1)], "#b0245a")


def draw_jellyfish(canvas: Canvas) -> None:
    canvas.draw_stroke([(34, 38, 3), (23, 54, 2.8), (20, 69, 2.5), (8, 80, 2)], "#7e57c2", "#26c6da")
    canvas.draw_stroke([(72, 50, 3), (72, 65, 2.8), (79, 78, 2.5), (75, 91, 2)], "#7e57c2", "#26c6da")
    canvas.draw_stroke([(48, 42, 6), (42, 59, 5), (39, 75, 4), (28, 92, 2.4)], "#ec407a", "#ffb74d")
    canvas.draw_stroke([(59, 46, 6), (56, 62, 4.6), (59, 77, 3.6), (51, 95, 2.4)], "#d81b8c", "#ff8a65")
    canvas.draw_stroke([(42, 30, 15), (60, 25, 20), (72, 39, 14)], "#3f8cf2", "#7c6cf0", "#b45ce8")
    canvas.draw_dots("#5e35b1", *((30 + 10 * i, 39 + 2.9 * i, 5.6) for i in range(6)))
    canvas.draw_stroke([(42, 23, 2), (51, 14, 3), (62, 11, 2)], "#d9f2ff")
    canvas.draw_dots("#ffe082", (52, 30, 3.6), (64, 26, 3.2), (70, 37, 3.6))


def draw_starfish(canvas: Canvas) -> None:
    arms = [((49, 26), (58, 5)), ((73, 41), (95, 45)), ((66, 70), (68, 92)), ((35, 70), (15, 83)), ((27, 43), (9, 27))]
    tips = ["#ffd54f", "#ff9d3c", "#ab47bc", "#ec407a", "#ff7043"]
    for (bend, tip), color in zip(arms, tips, strict=True):
        canvas.draw_stroke([(50, 50, 15), (*bend, 8), (*tip, 3)], "#e53945", "#f4604a", color)
    for (x, y), _ in arms:
        canvas.draw_dots("#fff3d6", (x, y, 2.6), ((x + 50) / 2, (y + 50) / 2, 2.9))
    canvas.draw_dots("#00acc1", (50, 50, 5.5))


DRAWINGS: list[Callable[[Canvas], None]] = [
    draw_gecko,
    draw_planarian,
    draw_clownfish,
    draw_axolotl,
    draw_jellyfish,
    draw_starfish,
]

if __name__ == "__main__":
    for draw in DRAWINGS:
        canvas = Canvas()
        draw(canvas)
        canvas.to_image().save(Path(sys.argv[1]) / f"{draw.__name__.removeprefix('draw_')}.png", optimize=True)
