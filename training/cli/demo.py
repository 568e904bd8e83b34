"""`nca demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .base import Command
from .output_directory import open_output_directory


@dataclass(frozen=True)
class Demo(Command):
    """Write GIFs of two pretrained agents, and a live page. Example: nca demo"""

    out: Path | None = None
    """A new or empty output directory. Default: a new one under runs/."""
    seed: int = 0

    def run(self, explicit_options: frozenset[str]) -> None:
        from nca_envs.checks import MAX_SEED, check_int
        from nca_policies.serialization.agent_file import list_pretrained, load

        from ..evaluation.films import film
        from ..exports.exporting import live
        from ..runs.run_directory import create_run_directory

        check_int("seed", self.seed, 0, MAX_SEED)
        paths = list_pretrained()
        with open_output_directory(self.out, "demo") as directory, create_run_directory(directory):
            gecko_film = film(paths["regenerate-bptt"], seed=self.seed, captions="NCA/Regenerate-v0")
            path = gecko_film.save(directory / "regenerate.gif", fps=15)
            print(f"A trained rule regenerates a gecko: {path}", flush=True)
            page = live(paths["regrow-bptt"], title="A gecko that grows and heals").save(directory / "live.html")
            print(f"Open this page in a browser to damage a gecko with the mouse: {page}", flush=True)
            policy: Any = load(paths["brainca-lander"])
            path = film(policy, seed=self.seed, every=2, captions=True, tissue=True).save(directory / "lander.gif")
            print(f"A BraiNCA tissue of {policy.tissue.cells} cells controls the lander: {path}")
