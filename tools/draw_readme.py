"""Draws the README's animation of the three systems: python tools/draw_readme.py"""

from pathlib import Path

import numpy as np
from PIL import Image

from nca_envs import Substrate
from nca_envs.frames import Frame
from nca_envs.substrate.rendering import VIEWS, render_views
from nca_training import film
from nca_training.reports.frames import add_caption, encode_gif

FRAMES = 64
HEIGHT = 192


def make_panel(frame: Frame, caption: str, resampling: Image.Resampling) -> Frame:
    width = round(frame.shape[1] * HEIGHT / frame.shape[0])
    image = np.asarray(Image.fromarray(frame).resize((width, HEIGHT), resampling))
    return np.pad(add_caption(image, caption), ((0, 0), (4, 4), (0, 0)), constant_values=255)


def main() -> None:
    gecko = film("regenerate-bptt", seed=0).animation()
    flight = film("brainca-lander-senses", seed=0, every=4, tissue=True).frames
    world = Substrate(48, 48, seed=0)
    frames = []
    for index in range(FRAMES):
        world.step(2)
        panels = [
            make_panel(gecko[index], "a rule heals a gecko", Image.Resampling.NEAREST),
            make_panel(
                flight[min(index, len(flight) - 1)], "a tissue of 16 cells flies the lander", Image.Resampling.BOX
            ),
            make_panel(render_views(world)[VIEWS[1]], "a substrate evolves", Image.Resampling.NEAREST),
        ]
        frames.append(np.concatenate(panels, 1))
    (Path(__file__).parents[1] / "docs" / "three-systems.gif").write_bytes(encode_gif(frames, 12))


if __name__ == "__main__":
    main()
