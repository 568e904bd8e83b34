"""`nca evaluate` and `nca lesion`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ..evaluation import EVALUATION_SEED, FAILURE_STEPS, LESION_FRACTIONS, STABILITY_STEPS
from .base import Command
from .flags import parse_env_kwargs
from .output_directory import open_output_directory


@dataclass(frozen=True)
class Evaluate(Command):
    """Evaluate an agent on the env that it was trained on. Example: nca evaluate regenerate-bptt"""

    agent: Positional[str]
    """A pretrained name, agent file, run directory, .npz of Growing NCA arrays, module:object, do-nothing or random."""
    env: str | None = None
    """Override the env: an id, or module:name of a custom Task or env."""
    target: str | None = None
    """Override the target of a grid env."""
    env_kwargs: tuple[str, ...] = ()
    """Override the env's kwargs, such as maze_size=59 or grid_size=96 torus=True."""
    rule: str | None = None
    """module:Class, if the file contains a custom rule or policy."""
    episodes: int | None = None
    """Default: 32 per damage family, and 100 on other envs."""
    seed: int = EVALUATION_SEED
    """Episode i is reset with this seed plus i."""
    families: tuple[str, ...] = ()
    """The damage families to evaluate. Default: all eight."""
    probes: bool = True
    """Also test other fire rates, state noise, a larger grid, damage during growth, other damage, and stability."""
    stability_steps: int = STABILITY_STEPS
    failure_steps: int = FAILURE_STEPS
    """The number of steps after damage at which an episode is checked for failure. 0 disables the check."""
    device: str | None = None
    """A torch device for the agent, such as cuda."""
    json: bool = False
    """Print the result as JSON. Files are then written only if --out is given."""
    out: Path | None = None
    """A new or empty directory for result.json and report.html. Default: a new one under runs/."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from ..evaluation.report import evaluate
        from ..runs.results import to_json
        from ..runs.run_directory import check_unused
        from .terminal import print_note, print_table

        check_unused(self.out)
        kwargs = {
            name: value for name, value in vars(self).items() if name not in ("agent", "json", "out", "env_kwargs")
        }
        kwargs["families"] = self.families or None
        report = evaluate(self.agent, **kwargs, **parse_env_kwargs(self.env_kwargs, kwargs))
        if self.json:
            print(to_json(report.result))
        else:
            print(f"{report.title}: {report.method}\n", flush=True)
            for table in report.tables:
                print_table(table)
        if self.out is not None or not self.json:
            with open_output_directory(self.out, "evaluate") as directory:
                print_note(f"Report: {report.save(directory)}")


@dataclass(frozen=True)
class Lesion(Command):
    """Plot return against damage to a tissue or an MLP. Example: nca lesion brainca-lander mlp-lander"""

    agents: Positional[tuple[str, ...]]
    """Pretrained names, agent files or run directories."""
    shares: tuple[float, ...] = LESION_FRACTIONS
    """The fractions of cells, units or edges to remove."""
    only: tuple[str, ...] = ()
    """The lesion types to evaluate, such as edges or 'a disc of cells'. Default: all."""
    lesions: int = 8
    """The number of random lesions per fraction."""
    episodes: int = 8
    """The number of episodes per lesion."""
    seed: int = EVALUATION_SEED
    out: Path | None = None
    """A new or empty directory for result.json and lesions.png. Default: a new one under runs/."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from ..evaluation.lesions import PLOT_FILE, compare_lesions
        from .terminal import print_note, print_table

        with open_output_directory(self.out, "lesion") as directory:
            kwargs = {name: value for name, value in vars(self).items() if name != "out"}
            report = compare_lesions(**kwargs, out=directory)
        print_table(report.table)
        print_note(f"Plot: {directory / PLOT_FILE}")
