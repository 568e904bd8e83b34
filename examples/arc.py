"""Solve tasks in ARC's JSON format with local rules: `python examples/arc.py DIRECTORY`.

The files of each subdirectory are one task type, and share a rule. Each file directly in DIRECTORY gets a separate
rule. Rules see color classes, not colors. docs/results/arc.md has the protocol and the results on 1D-ARC.
"""

import argparse
import itertools
import json
import math
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import torch

from nca_envs import FixedMaskPhysics, Setup, Task
from nca_training import train

MIN_HIDDEN_CHANNELS = 8
UNUSED = -1  # A palette's entry for a class that has no color.
FIRST_ROUND_UPDATES = 100  # Each further round of training is twice as long as the last.
SETTINGS = {"batch_size": 8, "pool_size": 8, "restart_share": 1, "progress": False}

Row = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=9)]], msgspec.Meta(min_length=1)]
Grid = Annotated[list[Row], msgspec.Meta(min_length=1)]


class Pair(msgspec.Struct):
    input: Grid
    output: Grid

    def __post_init__(self):
        if len({len(row) for row in self.input}) > 1 or len({len(row) for row in self.output}) > 1:
            raise ValueError("the rows of a grid must have equal lengths")


class ArcFile(msgspec.Struct):
    train: Annotated[list[Pair], msgspec.Meta(min_length=1)]
    test: Annotated[list[Pair], msgspec.Meta(min_length=1)]


def rank_colors(grid):
    """Return the colors of `grid` by decreasing count. Ties keep the order of first occurrence."""
    return [color for color, _ in Counter(itertools.chain(*grid)).most_common()]


def pad_colors(colors, length):
    return [*colors, *[UNUSED] * (length - len(colors))]


class ArcTask(Task):
    """The train pairs of `files`. A grid's palette maps each class, which is a state channel, to a color.

    A palette lists the colors that every train input has, then the colors that its file's train outputs introduce,
    and then the grid's other colors by count. Of the test pairs, only the inputs are read.
    """

    physics = FixedMaskPhysics(fire_rate=1)  # Padding is dead.

    def __init__(self, files):
        self.pairs = [(index, pair) for index, file in enumerate(files) for pair in file.train]
        common_colors = set.intersection(*(set(rank_colors(pair.input)) for _, pair in self.pairs))
        self.fixed_colors = sorted(common_colors | {0})
        new_colors = [Counter() for _ in files]
        for index, pair in self.pairs:
            known_colors = {*self.fixed_colors, *rank_colors(pair.input)}
            new_colors[index].update(color for color in itertools.chain(*pair.output) if color not in known_colors)
        new_count = max(map(len, new_colors))
        self.new_colors = [pad_colors(rank_colors([counts.elements()]), new_count) for counts in new_colors]

        grids = [(index, pair.input) for index, file in enumerate(files) for pair in file.train + file.test]
        self.class_count = max(len(self.get_palette(*item)) for item in grids)
        self.size = np.max([np.shape(grid) for _, grid in grids], 0).tolist()
        channels = 8 * math.ceil((self.class_count + MIN_HIDDEN_CHANNELS) / 8)  # The kernels favor multiples of 8.
        self.shape = (channels, *(self.size[1:] if self.size[0] == 1 else self.size))
        self.input_channels = 1 + self.class_count  # The alive mask, and the one-hot input.
        self.episode_steps = max(*self.size, 8)

    def get_palette(self, index, grid):
        palette = [*self.fixed_colors, *self.new_colors[index]]
        return palette + [color for color in rank_colors(grid) if color not in palette]

    def make_setup(self, index, input_grid, output_grid=None):
        """Return the episode of a grid of file `index`. The state starts as the one-hot input."""
        palette = self.get_palette(index, input_grid)
        height, width = np.shape(input_grid)
        state, target = np.zeros((2, self.shape[0], *self.size), np.float32)
        state[: len(palette), :height, :width] = np.equal.outer(palette, input_grid)
        target[: len(palette), :height, :width] = np.equal.outer(palette, output_grid or input_grid)
        state, target = state.reshape(self.shape), target.reshape(self.shape)
        inputs = np.concatenate([state.sum(0, keepdims=True), state[: self.class_count]])
        return Setup(state, target[: self.class_count], inputs)

    def draw(self, rng):
        index, pair = self.pairs[rng.integers(len(self.pairs))]
        return self.make_setup(index, pair.input, pair.output)

    @torch.no_grad()
    def compute_states(self, rule, pairs):
        """Return the final state (channels, height, width) for the input of each (index, pair)."""
        setups = [self.make_setup(index, pair.input) for index, pair in pairs]
        states, _, inputs = (torch.tensor(np.stack(arrays)) for arrays in zip(*setups, strict=True))
        finals = rule.rollout(states, self.episode_steps, inputs=inputs).reshape(len(pairs), -1, *self.size).numpy()
        return [
            final[:, : len(pair.input), : len(pair.input[0])] for final, (_, pair) in zip(finals, pairs, strict=True)
        ]

    def align_new_colors(self, rule):
        """Reorder each file's new colors to best match the classes that `rule` outputs on that file's train pairs."""
        new_classes = len(self.fixed_colors) + np.arange(len(self.new_colors[0]))
        scores = np.zeros((len(self.new_colors), 11, len(new_classes)))  # By file, color (UNUSED is last) and class.
        for (index, pair), state in zip(self.pairs, self.compute_states(rule, self.pairs), strict=True):
            np.add.at(scores[index], np.array(pair.output), state[new_classes].transpose(1, 2, 0))
        for index, colors in enumerate(self.new_colors):
            orders = np.array(list(itertools.permutations(colors)), int)
            self.new_colors[index] = orders[scores[index, orders, range(len(colors))].sum(1).argmax()].tolist()

    def count_solved(self, rule, pairs):
        solved_count = 0
        for (index, pair), state in zip(pairs, self.compute_states(rule, pairs), strict=True):
            palette = np.array(self.get_palette(index, pair.input))
            solved_count += palette[state[: len(palette)].argmax(0)].tolist() == pair.output
        return solved_count


def train_rule(task, max_rounds, seed):
    """Return a rule for `task`, and its update count. Training stops when two rounds in a row solve all train pairs."""
    rule_settings = {"hidden": 64, "perception": "patch"}
    rollout = (task.episode_steps, task.episode_steps + 4)
    update_count = solved_streak = 0
    for round_index in range(max_rounds):
        updates = FIRST_ROUND_UPDATES * 2**round_index
        round_settings = {"updates": updates, "rollout": rollout, "seed": 10 * seed + round_index}
        rule = train("grow", task=task, **SETTINGS, **round_settings, **rule_settings).agent
        rule_settings = {"rule": rule}  # The next round is a warm start.
        update_count += updates
        task.align_new_colors(rule)
        solved_streak = solved_streak + 1 if task.count_solved(rule, task.pairs) == len(task.pairs) else 0
        if solved_streak == 2:
            break
    return rule, update_count


def solve_files(files, max_rounds, seed):
    """Train one rule on the train pairs of `files`. Return the number of test pairs that it solves, and a summary."""
    start_time = time.process_time()
    task = ArcTask(files)
    rule, update_count = train_rule(task, max_rounds, seed)
    test_pairs = [(index, pair) for index, file in enumerate(files) for pair in file.test]
    summary = f"train {task.count_solved(rule, task.pairs)}/{len(task.pairs)}, {update_count} updates"
    return task.count_solved(rule, test_pairs), f"{summary}, {time.process_time() - start_time:.0f} CPU s"


def read_groups(directory, pool):
    """Return the files that share a rule, as {group name: {path: file}}."""
    groups = defaultdict(dict)
    for path in sorted(directory.rglob("[!.]*.json", case_sensitive=False, recurse_symlinks=True)):
        try:
            file = msgspec.convert(json.loads(path.read_bytes()), ArcFile, strict=False)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise SystemExit(f"cannot read {path} in ARC's JSON format: {error}") from error
        is_pooled = pool or path.parent != directory
        groups[(path.parent if is_pooled else path).relative_to(directory).as_posix()][path] = file
    if not groups:
        raise SystemExit(f"{directory} must be a directory that contains .json files")
    return groups


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--pool", action="store_true", help="the files directly in the directory share a rule too")
    parser.add_argument("--validate", action="store_true", help="score each file's last train pair, not its test pairs")
    parser.add_argument("--rounds", type=int, choices=range(1, 11), default=6, help="the maximum number of rounds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    total_solved = total_count = 0
    for name, group in read_groups(options.directory, options.pool).items():
        files, test_count = [], 0
        for path, file in group.items():
            if options.validate:
                file = ArcFile(file.train[:-1], file.train[-1:])
            test_count += len(file.test)
            if not file.train:
                print(f"{path}: counted as unsolved, because --validate requires two train pairs")
            elif any(np.shape(pair.input) != np.shape(pair.output) for pair in file.train):
                print(f"{path}: counted as unsolved, because a rule's output must have its input's shape")
            else:
                files.append(file)
        test_solved, summary = solve_files(files, options.rounds, options.seed) if files else (0, "not trained")
        print(f"{name}: test {test_solved}/{test_count}, {summary}", flush=True)
        total_solved += test_solved
        total_count += test_count
    print(f"Solved exactly: {total_solved}/{total_count} ({total_solved / total_count:.1%})")


if __name__ == "__main__":
    main()
