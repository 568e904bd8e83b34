"""The charts of a run's genealogy: the Muller plot, the tree and the map of founders."""

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from nca_envs import Substrate
from nca_envs.substrate.clades import Band, require_genealogy, sample_living_nodes
from nca_envs.substrate.kernel import NO_INDEX

from .charts import PAGE_WIDTH, get_column, plot_class_map, use_integer_ticks
from .row import Row

Color = tuple[float, float, float]

_GRAY = to_rgb("0.8")
# Stepping through a colormap by this fraction gives adjacent clades distinct colors.
_GOLDEN_STEP = 0.382
# A clade is labeled if its fraction of the living cells reaches this.
_MIN_LABELED_FRACTION = 0.03
_LABEL_SIZE = (0.05, 0.045)  # As fractions of the plot's width and height.
TREE_CELLS = 300
_NAMED_FOUNDERS = 10


def _assign_clade_colors(bands: list[Band]) -> dict[int, Color]:
    clades = dict.fromkeys(clade for clade, _ in bands)
    colors = {clade: to_rgb(colormaps["turbo"](order * _GOLDEN_STEP % 1)) for order, clade in enumerate(clades)}
    return colors | {NO_INDEX: _GRAY}


def plot_muller(rows: list[Row], bands: list[Band]) -> Figure:
    """Draw each clade's fraction of the living cells, nested in its ancestor's, labeled where it is widest."""
    figure = Figure((PAGE_WIDTH, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="generation", ylabel="fraction of living cells", ylim=(0, 1), xmargin=0)
    use_integer_ticks(axes.xaxis)
    colors = _assign_clade_colors(bands)
    generations = get_column(rows, "generation")
    widths = np.array([fractions for _, fractions in bands])
    axes.stackplot(generations, widths, colors=[colors[clade] for clade, _ in bands], lw=0)
    for clade, (time, height) in _find_label_positions(bands).items():
        outline = withStroke(linewidth=2, foreground="white")
        axes.text(generations[time], height, f"n{clade}", size=8, ha="center", va="center", path_effects=[outline])
    key = Patch(color=_GRAY, label="clades too small to show")
    axes.legend(handles=[key], fontsize=8, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _find_label_positions(bands: list[Band]) -> dict[int, tuple[int, float]]:
    """Return the census index and height of each large clade's label, omitting labels that would overlap."""
    widths = np.array([fractions for _, fractions in bands])
    middles = widths.cumsum(0) - widths / 2
    censuses = widths.shape[1]
    margin = int(censuses * _LABEL_SIZE[0] / 2)
    times = margin + widths[:, margin : censuses - margin].argmax(1)
    positions: dict[int, tuple[int, float]] = {}
    for band in np.argsort(-widths.max(1), kind="stable"):
        clade, time = bands[band][0], int(times[band])
        height = float(middles[band, time].clip(_LABEL_SIZE[1] / 2, 1 - _LABEL_SIZE[1] / 2))
        overlaps = any(
            abs(time - other_time) < _LABEL_SIZE[0] * censuses and abs(height - other_height) < _LABEL_SIZE[1]
            for other_time, other_height in positions.values()
        )
        # A clade has two bands, each of half its fraction.
        if (
            clade != NO_INDEX
            and clade not in positions
            and 2 * widths[band, time] >= _MIN_LABELED_FRACTION
            and not overlaps
        ):
            positions[clade] = time, height
    return positions


def plot_tree(world: Substrate, bands: list[Band]) -> Figure:
    """Draw the collapsed ancestry of evenly spaced living cells, in the Muller plot's colors."""
    genealogy = require_genealogy(world)
    living = np.unique(sample_living_nodes(world, TREE_CELLS))
    nodes, parents = genealogy.forks(living)
    heights = _compute_heights(nodes.tolist(), parents.tolist())
    colors = _assign_clade_colors(bands)
    heads = genealogy.nearest(np.isin(genealogy["id"], list(colors)))
    birth_generations = genealogy["generation"]
    forks = set(parents.tolist())

    lines = []
    line_colors = []
    for node, parent in zip(nodes.tolist(), parents.tolist(), strict=True):
        start = birth_generations[0] if parent == NO_INDEX else birth_generations[parent]
        end = birth_generations[node] if node in forks else world.generation
        lines.append([(start, heights.get(parent, heights[node])), (start, heights[node]), (end, heights[node])])
        line_colors.append(colors[NO_INDEX if heads[node] == NO_INDEX else genealogy["id"][heads[node]]])
    figure = Figure((PAGE_WIDTH, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="generation", ylabel=f"{len(living)} living lineages", yticks=[])
    use_integer_ticks(axes.xaxis)
    axes.add_collection(LineCollection(lines, colors=line_colors, linewidths=0.9))
    axes.margins(0.01)
    axes.autoscale_view()
    return figure


def _compute_heights(nodes: list[int], parents: list[int]) -> dict[int, float]:
    """Return y coordinates: a separate one per tip, and the midpoint of its tips per fork. Parents must come first."""
    tips = dict.fromkeys([NO_INDEX, *nodes], 0)
    for node, parent in zip(nodes[::-1], parents[::-1], strict=True):
        tips[node] = max(tips[node], 1)
        tips[parent] += tips[node]
    next_free = {NO_INDEX: 0}
    heights = {}
    for node, parent in zip(nodes, parents, strict=True):
        next_free[node] = next_free[parent]
        next_free[parent] += tips[node]
        heights[node] = next_free[node] + tips[node] / 2
    return heights


def plot_founders(world: Substrate) -> Figure:
    """Draw each living cell in its founder's color, and mark the positions of the founders with most descendants."""
    genealogy = require_genealogy(world)
    alive = world.alive
    founders = genealogy["founder"][genealogy.cells[alive]]
    ids, inverse, counts = np.unique(founders, return_inverse=True, return_counts=True)
    ranked = np.argsort(-counts, kind="stable")
    named, others = ranked[:_NAMED_FOUNDERS], ranked[_NAMED_FOUNDERS:]
    palette = np.empty((len(ids), 3))
    palette[named] = colormaps["tab20"]([0, 2, 4, 6, 8, 10, 12, 16, 18, 3])[: len(named), :3]
    palette[others] = (0.35 + 0.5 * (np.arange(len(others)) * _GOLDEN_STEP % 1))[:, None]

    key = {f"n{ids[index]}: {counts[index] / counts.sum():.1%}": palette[index] for index in named}
    if len(others):
        key[f"{len(others):,} others, in gray: {counts[others].sum() / counts.sum():.1%}"] = np.full(3, 0.6)
    classes = np.full(world.shape, -1)
    classes[alive] = inverse
    figure = plot_class_map(classes, palette, key, "founder: fraction of living cells")
    rows, cols = np.divmod(genealogy["place"][genealogy.positions(ids[named])], world.shape[1])
    figure.axes[0].scatter(cols + 0.5, rows + 0.5, s=120, c=palette[named], marker="*", edgecolors="white")
    return figure
