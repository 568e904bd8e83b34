"""The state of a substrate run: its world, and a bounded number of samples of its history."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nca_envs import Substrate
from nca_envs.frames import Frame, enlarge_frame
from nca_envs.substrate.clades import Census, take_census
from nca_envs.substrate.measurements import weight_histogram
from nca_envs.substrate.rendering import concatenate_frames, render_views
from nca_envs.substrate.world import WorldDocument

from ..reports.frames import add_caption
from .names import EXTINCT_CAPTION, expand_abbreviations
from .row import Measures, Row, measure_world

# The approximate numbers of animation frames, chart points and histograms per run.
_FRAMES = 50
_POINTS = 400
_HISTOGRAMS = 100
_VIEW_SIZE = 256
# The bins are 0.1 wide near 0 and widen out to ±200, because the range of drift is not known in advance.
WEIGHT_EDGES = np.sinh(np.linspace(-6, 6, 121))


class Histogram(NamedTuple):
    """The fraction of a generation's weights in each bin of `WEIGHT_EDGES`."""

    generation: int
    fractions: NDArray[np.float64]


class ViewSample(NamedTuple):
    """A generation's rendered views, by name."""

    generation: int
    views: dict[str, Frame]

    def render(self, *, is_extinct: bool = False) -> Frame:
        """Return the views side by side, with captions. `is_extinct` adds the reason why they are black."""
        panels = [
            add_caption(enlarge_frame(view, _VIEW_SIZE), expand_abbreviations(name))
            for name, view in self.views.items()
        ]
        caption = f"generation {self.generation:,}"
        return add_caption(concatenate_frames(panels), f"{caption}, {EXTINCT_CAPTION}" if is_extinct else caption)


@dataclass
class Evolution:
    """The resumable state of a run. The field names are checkpoint keys.

    Attributes:
        generations: the run's total number of generations.
        wound: the radius of the damage to a copy of the final world, as a fraction of the shorter side.
        other: the world to compare the final world with.
        measure_names: the names of the run's custom measures.
        logged: the number of generations measured, including the initial state.
        log_size: the size in bytes of their rows in generations.csv.
        prune_at: the node count above which the genealogy's extinct branches are pruned.
        over: whether the last generation has been measured, or the world is extinct.
        rows, censuses, sights, histograms: evenly spaced samples of the run, including its last generation.
    """

    world: Substrate
    generations: int
    wound: float
    other: WorldDocument | None
    measure_names: list[str] = field(default_factory=list)
    logged: int = 0
    log_size: int = 0
    prune_at: int = 10**6
    over: bool = False
    rows: list[Row] = field(default_factory=list)
    censuses: list[Census] = field(default_factory=list)
    sights: list[ViewSample] = field(default_factory=list)
    histograms: list[Histogram] = field(default_factory=list)

    def to_checkpoint(self) -> dict[str, Any]:
        """Return the run's state as JSON values and arrays."""
        state = vars(self) | {"world": self.world.document()}
        state["options"] = {"radius": state.pop("wound"), "other": state.pop("other")}
        return state

    @classmethod
    def from_checkpoint(cls, saved: dict[str, Any]) -> Self:
        """Restore a run from `saved`, the result of `to_checkpoint`."""
        state: dict[str, Any] = saved | {
            "world": Substrate.from_document(saved["world"]),
            "censuses": [Census(*census) for census in saved["censuses"]],
            "sights": [ViewSample(*sight) for sight in saved["sights"]],
            # A checkpoint of release 0.1 has none.
            "histograms": [Histogram(*histogram) for histogram in saved.get("histograms", [])],
        }
        options = state.pop("options")
        return cls(**state, wound=options["radius"], other=options["other"])

    def advance(self, measures: Measures) -> Row:
        """Step one generation and return its metrics. The first call measures the initial state without stepping."""
        if self.logged:
            self.world.step()
        row = measure_world(self.world, measures)
        self.over = self.logged == self.generations or not row["alive"]
        if self._is_due(_POINTS):
            self._record_row(row)
        if self._is_due(_FRAMES):
            stride = math.ceil(max(self.world.shape) / (2 * _VIEW_SIZE))
            self.sights.append(ViewSample(self.world.generation, render_views(self.world, stride)))
        if self._is_due(_HISTOGRAMS):
            self.histograms.append(Histogram(self.world.generation, weight_histogram(self.world, WEIGHT_EDGES)))
        self._prune()
        self.logged += 1
        return row

    def _is_due(self, sample_count: int) -> bool:
        return self.over or self.logged % math.ceil(self.generations / sample_count) == 0

    def _record_row(self, row: Row) -> None:
        tree = self.world.genealogy
        if tree:
            census = take_census(self.world)
            self.censuses.append(census)
            depths = tree["depth"][tree.positions(census.ids)]
            # The stored key "births" holds the mean lineage depth of the living cells.
            row = row | {"births": float(depths.mean()) if len(depths) else math.nan}
        self.rows.append(row)

    def _prune(self) -> None:
        tree = self.world.genealogy
        if tree and tree.count > self.prune_at:
            tree.prune(census.ids for census in self.censuses)
            self.prune_at = max(self.prune_at, 2 * tree.count)
