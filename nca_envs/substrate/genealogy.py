"""The exact ancestry of a substrate's genomes."""

from collections.abc import Iterable
from typing import Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..jit import compiled
from .genome import Int32Array
from .kernel import NO_INDEX

Nodes = NDArray[np.int64]

# The columns of a node. PARENT is a position in the table; GENOTYPE and FOUNDER are ids, which pruning never changes.
ID, PARENT, GENERATION, FLAT_INDEX, GENOTYPE, FOUNDER, DEPTH = range(7)
COLUMNS = ("id", "parent", "generation", "place", "genotype", "founder", "depth")


class GenealogyArrays(TypedDict):
    """A genealogy as stored in a world file."""

    nodes: Nodes
    cells: Int32Array
    next_id: int


@compiled
def _record_births(
    nodes: Nodes, count: int, next_id: int, cells: Int32Array,
    rows: Int32Array, donors: Int32Array, births: Int32Array, first_mutant: int, generation: int,
) -> Int32Array:  # fmt: skip
    """Add a node for each birth, from position `count` on, and return each cell's node."""
    height, width = rows.shape
    old_nodes = cells.ravel()
    new_nodes = np.empty_like(cells)
    for row in range(height):
        for col in range(width):
            source = row * width + col if donors[row, col] == NO_INDEX else donors[row, col]
            new_nodes[row, col] = old_nodes[source] if rows[row, col] else NO_INDEX
        for col in births[row, : births[row, width]]:
            parent = new_nodes[row, col]
            nodes[count, ID] = next_id
            nodes[count, PARENT] = parent
            nodes[count, GENERATION] = generation
            nodes[count, FLAT_INDEX] = row * width + col
            nodes[count, GENOTYPE] = next_id if rows[row, col] >= first_mutant else nodes[parent, GENOTYPE]
            nodes[count, FOUNDER] = nodes[parent, FOUNDER]
            nodes[count, DEPTH] = nodes[parent, DEPTH] + 1
            new_nodes[row, col] = count
            count += 1
            next_id += 1
    return new_nodes


@compiled
def _add_ancestors(parents: Nodes, kept: NDArray[np.bool_]) -> None:
    for node in range(len(parents) - 1, -1, -1):
        if kept[node] and parents[node] != NO_INDEX:
            kept[parents[node]] = True


class Genealogy:
    """A node for each founder and each birth, parents first. A cell that takes an exact copy joins its donor's node.

    `tree["parent"]` and the like are arrays with an entry for each node:

    - id: its number in order of birth.
    - parent: its parent's position in these arrays, or −1 for a founder.
    - generation, place: the generation and the flat index (row × width + col) of its birth.
    - genotype: the id of the nearest ancestor, or itself, that mutated or was a founder.
    - founder: the id of its founder.
    - depth: the number of births between its founder and it.

    `cells` (H, W) holds the position of each cell's node, or −1 where there is no genome.
    """

    def __init__(self, nodes: Nodes, cells: Int32Array, next_id: int) -> None:
        self._nodes = nodes  # Rows from `count` on are spare capacity.
        self.count = len(nodes)
        self.cells = cells
        self._next_id = next_id

    @classmethod
    def founded(cls, rows: Int32Array, generation: int) -> Self:
        """Return a genealogy in which every cell with a genome is a founder."""
        flat_indices = np.flatnonzero(rows)
        ids = np.arange(len(flat_indices))
        cells = np.full(rows.shape, NO_INDEX, np.int32)
        cells.ravel()[flat_indices] = ids
        nodes = np.zeros((len(flat_indices), len(COLUMNS)), np.int64)
        nodes[:, ID] = nodes[:, FOUNDER] = ids
        nodes[:, PARENT] = NO_INDEX
        nodes[:, GENERATION] = generation
        nodes[:, FLAT_INDEX] = flat_indices
        _, first, genotypes = np.unique(rows.ravel()[flat_indices], return_index=True, return_inverse=True)
        nodes[:, GENOTYPE] = first[genotypes]
        return cls(nodes, cells, len(flat_indices))

    def arrays(self) -> GenealogyArrays:
        """Return the arguments for `from_arrays`."""
        return {"nodes": self._nodes[: self.count], "cells": self.cells, "next_id": self._next_id}

    @classmethod
    def from_arrays(cls, arrays: GenealogyArrays, shape: tuple[int, int]) -> Self:
        """Return the genealogy of a world of `shape`. Raise a ValueError if `arrays` are inconsistent."""
        nodes = np.array(arrays["nodes"], np.int64)
        cells = np.array(arrays["cells"], np.int32)
        # The kernels have no bounds checks.
        if nodes.shape[1:] != (len(COLUMNS),) or cells.shape != shape:
            expected = f"(N, {len(COLUMNS)}) and {shape}"
            raise ValueError(f"`nodes` and `cells` must have shapes {expected}, got {nodes.shape} and {cells.shape}")
        if not NO_INDEX <= cells.min() <= cells.max() < len(nodes):
            raise ValueError(f"`cells` must be from -1 to {len(nodes) - 1}, got {cells.min()} to {cells.max()}")
        if not ((nodes[:, PARENT] >= NO_INDEX) & (nodes[:, PARENT] < np.arange(len(nodes)))).all():
            raise ValueError("each parent in the genealogy's `nodes` must be -1 or precede its child")
        return cls(nodes, cells, arrays["next_id"])

    def __getitem__(self, column: str) -> Nodes:
        return self._nodes[: self.count, COLUMNS.index(column)]

    def record(
        self, rows: Int32Array, donors: Int32Array, births: Int32Array, first_mutant: int, generation: int
    ) -> None:
        """Record one generation from the kernel's outputs. Table rows from `first_mutant` on are new genomes."""
        birth_count = int(births[:, -1].sum())
        if self.count + birth_count > len(self._nodes):
            larger = np.empty((2 * (self.count + birth_count), len(COLUMNS)), np.int64)
            larger[: self.count] = self._nodes[: self.count]
            self._nodes = larger
        self.cells = _record_births(
            self._nodes, self.count, self._next_id, self.cells, rows, donors, births, first_mutant, generation
        )
        self.count += birth_count
        self._next_id += birth_count

    def positions(self, ids: Nodes) -> NDArray[np.intp]:
        """Return the current array positions of the nodes with `ids`."""
        return np.searchsorted(self["id"], ids)

    def _get_ancestry_mask(self, keep: Iterable[Nodes] = ()) -> NDArray[np.bool_]:
        kept = np.zeros(self.count, bool)
        kept[self.cells[self.cells != NO_INDEX]] = True
        kept[self.positions(np.concatenate([np.zeros(0, np.int64), *keep]))] = True
        _add_ancestors(self["parent"], kept)
        return kept

    def prune(self, keep: Iterable[Nodes] = ()) -> None:
        """Drop extinct branches, except those that lead to any of the arrays of ids in `keep`."""
        kept = self._get_ancestry_mask(keep)
        new_positions = np.append(kept.cumsum() - 1, NO_INDEX)  # Indexing with NO_INDEX (-1) then gives NO_INDEX.
        self._nodes = self._nodes[: self.count][kept]
        self._nodes[:, PARENT] = new_positions[self._nodes[:, PARENT]]
        self.cells = new_positions[self.cells].astype(np.int32)
        self.count = len(self._nodes)

    def nearest(self, marked: NDArray[np.bool_]) -> Nodes:
        """Return, for each node, the position of the nearest `marked` one among itself and its ancestors, or −1."""
        ancestors = np.append(np.where(marked, np.arange(self.count), self["parent"]), NO_INDEX)
        while not np.array_equal(next_ancestors := ancestors[ancestors], ancestors):  # Pointer doubling.
            ancestors = next_ancestors
        return ancestors[:-1]

    def forks(self, positions: Nodes) -> tuple[Nodes, Nodes]:
        """Return the ancestry of the nodes at `positions`, without the nodes that have a single child in it.

        The result is the positions of its tips and forks, parents first, and that of the fork above each, or −1.
        """
        selected = np.zeros(self.count, bool)
        selected[positions] = True
        _add_ancestors(self["parent"], selected)
        children = np.bincount(self["parent"][selected] + 1, minlength=self.count + 1)[1:]
        kept = selected & (children != 1)
        nodes = np.flatnonzero(kept)
        return nodes, np.append(self.nearest(kept), NO_INDEX)[self["parent"][nodes]]

    def newick(self, *, extinct: bool = False, collapse: bool = False) -> str:
        """Return one tree in Newick's notation, whose root joins the founders.

        Nodes are named n<id>, and branch lengths are in generations.

        Args:
            extinct: include extinct branches.
            collapse: omit each node with a single child (most nodes), and add its branch length to the child's.
        """
        selected = np.arange(self.count) if extinct else np.flatnonzero(self._get_ancestry_mask())
        selected, parents = self.forks(selected) if collapse else (selected, self["parent"][selected])
        branch_starts = np.where(parents == NO_INDEX, self.positions(self["founder"][selected]), parents)
        lengths = self["generation"][selected] - self["generation"][branch_starts]
        names = {NO_INDEX: "root;"}
        children: dict[int, list[int]] = {}
        columns = (selected.tolist(), self["id"][selected].tolist(), parents.tolist(), lengths.tolist())
        for node, node_id, parent, length in zip(*columns, strict=True):
            names[node] = f"n{node_id}:{length}"
            children.setdefault(parent, []).append(node)

        # A stack of nodes and finished text, because a lineage can be far deeper than Python's recursion limit.
        stack: list[int | str] = [NO_INDEX]
        text = []
        while stack:
            item = stack.pop()
            if isinstance(item, str):
                text.append(item)
            elif item in children:
                tokens: list[int | str] = [part for child in reversed(children[item]) for part in (child, ",")]
                stack += [")" + names[item], *tokens[:-1], "("]
            else:
                text.append(names[item])
        return "".join(text)
