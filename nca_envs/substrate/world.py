"""The `Substrate` class: a world's state, stepping and serialization."""

import os
from pathlib import Path
from typing import NamedTuple, NotRequired, Self, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..checks import check_array, check_choice, check_float, check_int
from ..jit.threads import choose_thread_count
from ..storage import read_document, write_document
from . import diversity, kernel, selection
from .diversity import Diversity
from .genealogy import Genealogy, GenealogyArrays
from .genome import MAX_CHANNELS, MAX_HIDDEN, Float32Array, Int32Array, Labels, Layout, infer_hidden_units
from .selection import CUSTOM_RULES, CustomRule, MutationOperator, check_custom_rule
from .settings import WorldSettings
from .table import compact, mutate

FORMAT = "nca-substrate"
# Version 2 adds `founders` to the settings. Version 3 adds `hidden`, `channels`, `mutation_size` and `own_rules`. An
# older file lacks them and gets the defaults.
VERSION = 3
MAX_CELLS = 25_000_000
# The gene count of the largest world at the default network size.
MAX_GENES = 44 * MAX_CELLS
_MAX_MUTATION_SIZE = 1000
_ACTIVATIONS = ("sigmoid", "tanh")
_NO_BUDGET = 2**31 - 1
_NO_CHOICES = np.empty((0, 0), np.int8)
_WORK_PER_GENE = 3
# The work of about 50 ms.
_WORK_PER_CALL = 10**9


class WorldDocument(TypedDict):
    """A world as JSON values and arrays, as stored in its file."""

    settings: WorldSettings
    state: Float32Array
    rows: Int32Array
    age: Int32Array
    table: Float32Array
    generation: int
    key: int
    loci: NDArray[np.int64]
    genealogy: GenealogyArrays | None
    own_rules: NotRequired[list[str]]


class Cells(NamedTuple):
    """One generation's cells."""

    state: Float32Array  # (C, H, W)
    rows: Int32Array  # (H, W): each cell's row in the genome table, or 0 for none.
    age: Int32Array
    labels: Labels  # round(10 · alpha) for living cells, and 0 for dead ones.

    @classmethod
    def allocate(cls, channels: int, height: int, width: int) -> Self:
        shape = height, width
        rows, age = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        return cls(np.zeros((channels, *shape), np.float32), rows, age, np.zeros(shape, np.uint8))


def _make_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


class Substrate:
    """A toroidal grid of cells. Each has its own small network, its genome, which persists only by being copied.

    Args:
        height, width: the grid's size, each at least 3.
        founders: the fraction of cells that start alive, with random genomes.
        inherit_prob: the probability that a cell with a living neighbor copies such a neighbor's genome. Writable.
        mutate_prob: the probability that each weight of a newborn mutates. Writable.
        mutation_size: a mutation adds U(−mutation_size, mutation_size). Writable.
        budget: the age at which a cell dies, or None for no limit.
        threshold: a cell is alive if its alpha, rounded to one decimal, exceeds this.
        hidden_activation, board_activation: "sigmoid" or "tanh", for the network's hidden and output layers.
        hidden: the number of hidden units.
        channels: the number of state channels. The first is alpha, and the rest are the cell's chemistry.
        survival: a function `(world, rng) -> (H, W)`, called after each generation. It returns each living cell's
            survival probability, or booleans. Cells that do not survive are erased.
        inheritance: a function `(world, rng) -> weights`, called before each generation. A cell samples its donor among
            its living neighbors in proportion to `weights`: (H, W) per donor, or (9, H, W) per recipient and row-major
            neighbor. If all are 0, it copies no genome.
        mutation: a function `(world, genomes, rng) -> genomes` that replaces the built-in mutation. In each generation
            with births, it receives a copy of the newborns' inherited genomes (N, G), and returns their own. `world`
            is still at the previous generation.
        seed: determines the trajectory, independently of the thread count and of how steps are split into calls.
        genealogy: record the parent of every birth in `self.genealogy`.

    `state`, `genomes`, `age` and `alive` are read-only snapshots; `from_arrays` makes a world from edited copies.
    """

    def __init__(
        self,
        height: int,
        width: int,
        *,
        founders: float = 0.02,
        inherit_prob: float = 0.1,
        mutate_prob: float = 0.02,
        mutation_size: float = 1.0,
        budget: int | None = None,
        threshold: float = 0.5,
        hidden_activation: str = "sigmoid",
        board_activation: str = "tanh",
        hidden: int = 2,
        channels: int = 2,
        survival: CustomRule | None = None,
        inheritance: CustomRule | None = None,
        mutation: MutationOperator | None = None,
        seed: int | None = None,
        genealogy: bool = False,
    ) -> None:
        self.shape = check_int("height", height, 3, MAX_CELLS), check_int("width", width, 3, MAX_CELLS)
        self.size = check_int("height × width", self.shape[0] * self.shape[1], 9, MAX_CELLS)
        hidden = check_int("hidden", hidden, 1, MAX_HIDDEN)
        self.layout = Layout(hidden, check_int("channels", channels, 1, MAX_CHANNELS))
        check_int("height × width × the genome's length", self.size * self.layout.genes, 1, MAX_GENES)
        self.survival = check_custom_rule("survival", survival)
        self.inheritance = check_custom_rule("inheritance", inheritance)
        self.mutation = check_custom_rule("mutation", mutation)
        self._required_rules: list[str] = []  # The custom rules that the world had when it was saved.
        self.inherit_prob = inherit_prob
        self.mutate_prob = mutate_prob
        self.mutation_size = mutation_size
        self._check_rates()
        self._founders: float | None = check_float("founders", founders, 0, 1)
        self._budget = None if budget is None else check_int("budget", budget, 1, _NO_BUDGET)
        self._threshold = check_float("threshold", threshold, 0, 0.99)
        self._hidden_activation = check_choice("hidden_activation", hidden_activation, _ACTIVATIONS)
        self._board_activation = check_choice("board_activation", board_activation, _ACTIVATIONS)
        self._seed = int(np.random.default_rng().integers(2**63)) if seed is None else check_int("seed", seed, 0, 2**64)
        self.lowest_label = next(tenths for tenths in range(11) if tenths / 10 > threshold)
        self.generation = 0
        rng = np.random.default_rng(self._seed)
        self._key = int(rng.integers(2**63))
        self.loci = np.sort(rng.choice(self.layout.weights, 3, replace=False))

        self.cells = Cells.allocate(self.layout.channels, *self.shape)
        # The kernel's output buffers.
        self._next = Cells.allocate(self.layout.channels, *self.shape)
        self._donors = np.empty(self.shape, np.int32)
        self._births = np.empty((height, width + 1), np.int32)

        # Rounded first, so that 0.29 of 100 cells is 29 and not the 28.999… of floating point.
        count = int(round(self.size * self._founders, 6))
        flat_indices = rng.choice(self.size, count, replace=False)
        self.cells.state.reshape(-1, self.size)[:, flat_indices] = 1
        self.cells.rows.ravel()[flat_indices] = np.arange(1, count + 1)
        self._set_table(self.layout.make_founder_table(count, rng), genealogy=genealogy)

    def _set_table(self, table: Float32Array, *, genealogy: bool) -> None:
        """Set the genome table that `cells.rows` indexes, and initialize the labels and the genealogy."""
        self.table = np.array(table, np.float32)
        self._n_rows = len(table)
        kernel.fill_labels(self.cells.labels, self.cells.state[0], self.cells.rows, self.lowest_label)
        self.genealogy = Genealogy.founded(self.cells.rows, self.generation) if genealogy else None

    @classmethod
    def from_arrays(
        cls, state: ArrayLike, genomes: ArrayLike, age: ArrayLike, **settings: Unpack[WorldSettings]
    ) -> Self:
        """Make a world from custom cell arrays.

        Args:
            state: (C, H, W), from −1 to 1: alpha, then chemistry.
            genomes: (H, W, G), with all zeros for none. C and G decide `channels` and `hidden`: for 2 and 2, G is 44.
            age: (H, W), integers.
            **settings: the constructor's. `founders` has no effect, and is omitted from the world's `settings`.

        Raises:
            ValueError: if a shape or a value is not as above.
        """
        state = np.asarray(state, np.float32)
        genomes = np.asarray(genomes, np.float32)
        age = np.asarray(age)
        if age.ndim != 2 or state.shape[1:] != age.shape or genomes.shape[:-1] != age.shape:
            shapes = state.shape, genomes.shape, age.shape
            raise ValueError(f"`state`, `genomes`, `age` must have shapes (C, H, W), (H, W, G), (H, W), got {shapes}")
        channels = len(state)
        genes = genomes.shape[-1]
        hidden = infer_hidden_units(genes, channels)
        if hidden is None or (settings.get("hidden", hidden), settings.get("channels", channels)) != (hidden, channels):
            raise ValueError(
                "`genomes` must have 10·channels·hidden + hidden + channels genes for a `state` of `channels` planes, "
                f"got shapes {genomes.shape} and {state.shape}, with the settings {settings}"
            )
        settings = {**settings, "hidden": hidden, "channels": channels}
        # Adding zero turns −0.0 into 0.0, so that equal genomes have equal bytes, and the empty one sorts first.
        all_genomes = np.vstack([np.zeros(genes, np.float32), genomes.reshape(-1, genes) + np.float32(0)])
        distinct, rows = np.unique(all_genomes.view(f"V{4 * genes}")[:, 0], return_inverse=True)
        table = distinct.view(np.float32).reshape(-1, genes)
        return cls._from_table(state, rows[1:].reshape(age.shape), age, table, settings)

    @classmethod
    def _from_table(
        cls, state: Float32Array, rows: np.ndarray, age: np.ndarray, table: Float32Array, settings: WorldSettings
    ) -> Self:
        if not np.isfinite(table).all():
            raise ValueError("`genomes` must be finite, got NaN or infinity")
        if not np.abs(state).max(initial=0) <= 1:
            raise ValueError(f"`state` must be from −1 to 1, got {state.min()} to {state.max()}")
        if not ((age >= 0) & (age < _NO_BUDGET) & (age % 1 == 0)).all():
            raise ValueError(f"`age` must be non-negative integers, got {age.min()} to {age.max()}")
        height, width = age.shape
        empty: WorldSettings = {**settings, "founders": 0}
        world = cls(height, width, **empty)
        if table.shape[1:] != (world.layout.genes,) or not 0 <= rows.min() <= rows.max() < len(table):
            raise ValueError(f"`rows` must index a `table` of shape (N, {world.layout.genes}), got shape {table.shape}")
        world._founders = None
        world.cells.state[:] = state
        world.cells.rows[:] = rows
        world.cells.age[:] = age
        world._set_table(table, genealogy=world.genealogy is not None)
        return world

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the world and any genealogy to `path`. The loaded world continues bit-identically."""
        write_document(Path(path), FORMAT, VERSION, dict(self.document()))

    def document(self) -> WorldDocument:
        """Return the input of `from_document`. Its arrays are not copies, so use it before the next step."""
        self._n_rows = compact(self.cells.rows, self.table, self._n_rows)
        return {
            "settings": self.settings,
            "state": self.cells.state,
            "rows": self.cells.rows,
            "age": self.cells.age,
            "table": self.table[: self._n_rows],
            "generation": self.generation,
            "key": self._key,
            "loci": self.loci,
            "genealogy": self.genealogy.arrays() if self.genealogy else None,
            "own_rules": self.own_rules,
        }

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        survival: CustomRule | None = None,
        inheritance: CustomRule | None = None,
        mutation: MutationOperator | None = None,
    ) -> Self:
        """Return the world that `save` wrote.

        Files store no code. A world saved with custom rules can be measured without them, but `step` requires them:
        pass them here or set the attributes.

        Raises:
            ValueError: if the file is missing, corrupt or not a world.
        """
        saved = read_document(Path(path), FORMAT, VERSION)
        try:
            world = cls.from_document(cast(WorldDocument, saved))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the contents of {str(path)!r} are inconsistent: {error!r}") from error
        world.survival = check_custom_rule("survival", survival)
        world.inheritance = check_custom_rule("inheritance", inheritance)
        world.mutation = check_custom_rule("mutation", mutation)
        return world

    @classmethod
    def from_document(cls, saved: WorldDocument) -> Self:
        """Return a new world from `saved`, the result of `document`."""
        world = cls._from_table(saved["state"], saved["rows"], saved["age"], saved["table"], saved["settings"])
        world._founders = saved["settings"].get("founders")
        world.generation = saved["generation"]
        world._key = saved["key"]
        world.loci = np.array(saved["loci"], np.int64)
        if world.loci.shape != (3,) or not np.isin(world.loci, world.layout.weights).all():
            raise ValueError(f"`loci` must be the indices of three weights of a genome, got {world.loci}")
        world._required_rules = [check_choice("own_rules", name, CUSTOM_RULES) for name in saved.get("own_rules", [])]
        world.genealogy = Genealogy.from_arrays(saved["genealogy"], world.shape) if saved["genealogy"] else None
        return world

    @property
    def own_rules(self) -> list[str]:
        """The names of the custom rules in use, out of "survival", "inheritance" and "mutation"."""
        return [name for name in CUSTOM_RULES if getattr(self, name) is not None or name in self._required_rules]

    @property
    def settings(self) -> WorldSettings:
        """The constructor's kwargs as JSON values, without the functions, which `own_rules` lists.

        A world from `from_arrays` or from a version 1 file has no `founders`.
        """
        settings: WorldSettings = {
            "inherit_prob": self.inherit_prob,
            "mutate_prob": self.mutate_prob,
            "mutation_size": self.mutation_size,
            "budget": self._budget,
            "threshold": self._threshold,
            "hidden_activation": self._hidden_activation,
            "board_activation": self._board_activation,
            "hidden": self.layout.hidden,
            "channels": self.layout.channels,
            "seed": self._seed,
        }
        return settings if self._founders is None else {"founders": self._founders, **settings}

    @property
    def state(self) -> Float32Array:
        """(C, H, W): alpha, then chemistry."""
        return _make_read_only(self.cells.state.copy())

    @property
    def genomes(self) -> Float32Array:
        """(H, W, G): each cell's network, with all zeros for none."""
        return _make_read_only(self.table[self.cells.rows])

    @property
    def age(self) -> Int32Array:
        """(H, W): how many generations each cell has lived."""
        return _make_read_only(self.cells.age.copy())

    @property
    def alive(self) -> NDArray[np.bool_]:
        """(H, W): the alive mask."""
        return _make_read_only(self.cells.labels != 0)

    def _check_rates(self) -> None:
        self.inherit_prob = check_float("inherit_prob", self.inherit_prob, 0, 1)
        self.mutate_prob = check_float("mutate_prob", self.mutate_prob, 0, 1)
        self.mutation_size = check_float("mutation_size", self.mutation_size, 0, _MAX_MUTATION_SIZE)

    def step(self, n: int = 1) -> None:
        """Advance `n` generations. Raise a ValueError if a custom rule that the saved world used is not set."""
        generations = check_int("n", n, 0, 10**12)
        self._check_rates()
        for name in self._required_rules:
            if getattr(self, name) is None:
                raise ValueError(f"this world was saved with a custom {name} rule: `{name}` must be set, got None")
        height, width = self.shape
        threads = choose_thread_count(height, width * self.work_per_cell)
        if threads > 1 or self.genealogy or self.own_rules:
            for _ in range(generations):
                self._step_generation(threads)
            return
        # A kernel call cannot be interrupted, so a long run is split into chunks.
        chunk_size = 1 + _WORK_PER_CALL // (self.size * self.work_per_cell)
        for done in range(0, generations, chunk_size):
            self._step_in_kernel(min(chunk_size, generations - done))

    @property
    def work_per_cell(self) -> int:
        """The cost of one cell update in multiply-adds, the unit of `choose_thread_count`."""
        return _WORK_PER_GENE * self.layout.genes

    @property
    def _rule_args(self) -> tuple[int, float, int, int, bool, bool]:
        """The settings that `kernel.advance` takes."""
        hidden_tanh = self._hidden_activation == "tanh"
        board_tanh = self._board_activation == "tanh"
        budget = self._budget or _NO_BUDGET
        return self.layout.hidden, self.inherit_prob, budget, self.lowest_label, hidden_tanh, board_tanh

    @property
    def _mutation_args(self) -> tuple[int, int, float, float]:
        """The settings that `mutate` takes."""
        return self.layout.hidden, self.layout.channels, self.mutate_prob, self.mutation_size

    def _step_generation(self, threads: int) -> None:
        choices = _NO_CHOICES
        if self.inheritance is not None:
            rng = self._make_rule_rng("inheritance")
            choices = selection.sample_donors(self.inheritance(self, rng), self.alive, rng)

        old, new = self.cells, self._next
        key = (self._key, self.generation)  # Determines the generation's random numbers.
        kernel.advance(threads, *old, *new, self.table, self._donors, self._births, choices, *self._rule_args, *key)
        if self.mutation is None:
            first_mutant = self._mutate_weights(self._mutation_args)
        else:
            first_mutant = self._apply_mutation_operator(self.mutation)
        self.cells, self._next = new, old
        self.generation += 1
        if self.genealogy:
            self.genealogy.record(new.rows, self._donors, self._births, first_mutant, self.generation)

        if self.survival is not None:
            rng = self._make_rule_rng("survival")
            self.erase(selection.sample_deaths(self.survival(self, rng), self.alive, rng))

    def _mutate_weights(self, mutation_args: tuple[int, int, float, float]) -> int:
        """Apply the built-in mutation to the next generation's newborns, and return the first new row of `table`."""
        arrays = (self._next.rows, self._births, self.table, self._n_rows)
        self.table, first_mutant, self._n_rows = mutate(*arrays, *mutation_args, self._key, self.generation)
        return first_mutant

    def _apply_mutation_operator(self, operator: MutationOperator) -> int:
        """Apply `operator` to the next generation's newborns, and return the first new row of `table`."""
        rows, birth_indices = np.nonzero(np.arange(self.shape[1]) < self._births[:, -1:])
        if not len(rows):
            return self._n_rows
        cols = self._births[rows, birth_indices]
        inherited = self.table[self._next.rows[rows, cols]]
        output = operator(self, inherited.copy(), self._make_rule_rng("mutation"))
        # Adding zero turns −0.0 into 0.0, so that equal genomes have equal hashes.
        genomes = check_array("the mutation operator's output", output, inherited.shape) + np.float32(0)
        is_mutant = (genomes != inherited).any(1)

        # At probability 0, the built-in mutation only reserves a row for each newborn.
        first_mutant = self._mutate_weights((self.layout.hidden, self.layout.channels, 0.0, 0.0))
        self._n_rows += int(is_mutant.sum())
        self.table[first_mutant : self._n_rows] = genomes[is_mutant]
        self._next.rows[rows[is_mutant], cols[is_mutant]] = np.arange(first_mutant, self._n_rows)
        return first_mutant

    def _step_in_kernel(self, count: int) -> None:
        """Advance `count` generations in one kernel call, which releases the GIL and runs no Python callback."""
        arrays = (tuple(self.cells), tuple(self._next), self.table, self._n_rows, self._donors, self._births)
        settings = (self._rule_args, self._mutation_args, self._key, self.generation)
        self.table, self._n_rows = kernel.run(count, *arrays, *settings)
        if count % 2:
            self.cells, self._next = self._next, self.cells
        self.generation += count

    def _make_rule_rng(self, rule: str) -> np.random.Generator:
        """Return a generator for `rule` that, like the kernel's, depends only on the seed and the generation."""
        return np.random.default_rng([self._key, self.generation, CUSTOM_RULES.index(rule)])

    def disc(self, row: float, col: float, radius: float) -> NDArray[np.bool_]:
        """Return the mask (H, W) of the cells within `radius` of (row, col), on the torus."""
        return self.distances(row, col) <= check_float("radius", radius, 0, MAX_CELLS)

    def distances(self, row: float, col: float) -> NDArray[np.float64]:
        """Return (H, W): each cell's distance from (row, col), on the torus."""
        center = check_float("row", row, -MAX_CELLS, MAX_CELLS), check_float("col", col, -MAX_CELLS, MAX_CELLS)
        return kernel.compute_distances(*self.shape, *center)

    def wound(self, row: float, col: float, radius: float) -> None:
        """Erase the state, genome and age of a disc of cells."""
        self.erase(self.disc(row, col, radius))

    def erase(self, where: ArrayLike) -> None:
        """Erase the state, genome and age of the cells in the boolean mask `where` (H, W)."""
        mask = np.array(where, order="C")
        if mask.shape != self.shape or mask.dtype != bool:
            raise ValueError(f"`where` must be booleans of shape {self.shape}, got {mask.dtype} of shape {mask.shape}")
        kernel.erase(mask, *self.cells)
        if self.genealogy:
            self.genealogy.cells[mask] = kernel.NO_INDEX

    def diversity(self) -> Diversity:
        """Return the paper's phenotype and genotype diversity metrics, which `Diversity` lists."""
        return diversity.measure_diversity(self.cells.labels, self.cells.rows, self.table, self.loci, self.lowest_label)

    def living_genomes(self) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """Return the rows of `table` that living cells reference, and the number of cells for each."""
        counts = diversity.count_cells_per_genome(self.cells.rows, self.cells.labels, self._n_rows)
        rows = np.flatnonzero(counts)
        return rows, counts[rows]
