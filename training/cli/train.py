"""`nca train`: a subcommand for each recipe, whose options are the recipe's settings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Union

import tyro

from ..recipes import RECIPES, Recipe
from .base import Command
from .output_directory import add_resume_hint, open_output_directory


@dataclass(frozen=True, kw_only=True)
class _Job(Command):
    recipe: ClassVar[str]
    out: Path | None = None
    """A new or empty directory for the agent and the TensorBoard log. Default: a new one under runs/."""
    resume: Path | None = None
    """The directory of an interrupted run to resume. Its settings need not be repeated."""
    checkpoint_seconds: float = 10

    def run(self, explicit_options: frozenset[str]) -> None:
        from ..api import train
        from ..runs.checkpoint import CHECKPOINT_FILE
        from .announcing import RunAnnouncer

        # Only explicit options are passed, so that a resumed run can distinguish them from defaults.
        kwargs = {name: value for name, value in vars(vars(self)["settings"]).items() if name in explicit_options}
        kwargs |= {"resume": self.resume, "checkpoint_seconds": self.checkpoint_seconds}
        with (
            open_output_directory(self.out or self.resume, self.recipe) as directory,
            add_resume_hint(directory, f"nca train {self.recipe}", CHECKPOINT_FILE),
        ):
            train(self.recipe, out=directory, callbacks=[RunAnnouncer()], **kwargs)


def _make_subcommand(name: str, recipe: Recipe) -> Any:
    settings = ("settings", Annotated[type(recipe.settings), tyro.conf.arg(name="")], recipe.settings)
    job = dataclasses.make_dataclass("Job", [settings], bases=(_Job,), namespace={"recipe": name}, frozen=True)
    description = f"Train {recipe.description}. Example: nca train {name} --out runs/first"
    return Annotated[job, tyro.conf.subcommand(name, description=description)]


_JOBS: Any = Union[tuple(_make_subcommand(name, recipe) for name, recipe in RECIPES.items())]  # noqa: UP007


@dataclass(frozen=True)
class Train(Command):
    """Train an agent from a recipe. Example: nca train regenerate --target my.png"""

    job: Annotated[_JOBS, tyro.conf.arg(name="")]
    """The recipe to train."""

    def run(self, explicit_options: frozenset[str]) -> None:
        self.job.run(explicit_options)
