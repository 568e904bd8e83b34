"""`nca export`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from .base import Command
from .flags import parse_env_kwargs


@dataclass(frozen=True)
class Export(Command):
    """Write a live web page or an ONNX model. Example: nca export regenerate-bptt --out page.html"""

    agent: Positional[str]
    """A pretrained name, agent file, run directory, .npz of Growing NCA arrays, or module:object."""
    out: Path
    """A path that ends in .html or .onnx. An existing file is overwritten."""
    env: str | None = None
    """An env id. Default: the one that the agent was trained on."""
    env_kwargs: tuple[str, ...] = ()
    """Override the env's kwargs, such as maze_size=31 or grid_size=96 torus=True."""
    rule: str | None = None
    """module:Class, if the file contains a custom rule or policy."""
    title: str | None = None
    """The page's heading. Default: the agent's name."""
    notes: str = ""
    """Text to show on the page."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from ..exports.exporting import export

        kwargs = {name: value for name, value in vars(self).items() if name != "env_kwargs"}
        print(export(**kwargs, **parse_env_kwargs(self.env_kwargs, kwargs)))
