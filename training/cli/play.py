"""`nca play`."""

from dataclasses import dataclass

from tyro.conf import Positional

from .base import Command


@dataclass(frozen=True)
class Play(Command):
    """Apply damage or lesions with the mouse, in a window. Example: nca play regenerate-bptt"""

    agent: Positional[str] = "regenerate-bptt"
    """substrate, or any agent that `nca evaluate` accepts: a rule, a tissue such as brainca-lander, or a steward."""
    env: str | None = None
    """Override the env: an id, or module:name of a custom Task."""
    rule: str | None = None
    """module:Class, if the file contains a custom rule."""
    preset: str | None = None
    """The substrate preset. Default: no-budget."""
    seed: int = 0
    seconds: float | None = None
    """Close the window after this many seconds."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from nca_envs.checks import MAX_SEED, check_int

        from ..play.scenes import make_scene
        from ..play.window import Window, open_display

        check_int("seed", self.seed, 0, MAX_SEED)
        try:
            open_display()
        except ValueError as error:
            raise ValueError(f"{error}; `nca demo`, `nca evaluate` and `nca substrate` write GIFs instead") from error
        scene = make_scene(self.agent, preset=self.preset, env=self.env, rule=self.rule)
        frame_rate = Window(scene, self.agent, self.seed).run(self.seconds)
        print(f"{frame_rate:.0f} frames per second")
