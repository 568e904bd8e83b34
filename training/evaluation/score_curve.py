"""The score of a grid env's episodes against steps, and a film of the first episode."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nca_envs.frames import Frame
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.task import Task

_POINT_COUNT = 65


def sample_steps(step_count: int, max_points: int) -> list[int]:
    """Return at most `max_points` evenly spaced steps from 0 to `step_count`, both included."""
    return np.unique(np.linspace(0, step_count, min(step_count + 1, max_points)).round().astype(int)).tolist()


def render_first_grid(episodes: GridEpisodes) -> Frame:
    return episodes.task.render(episodes.grids[:1], episodes.targets[:1], episodes.inputs[:1])[0]


class ScoreRecorder:
    """Collects the scores of episodes of at most `time_limit` steps, batch after batch.

    Attributes:
        steps: the steps to record: evenly spaced ones, and those of the task's damage and switch.
        frames: the first episode's frame at each of `steps`.
    """

    def __init__(self, task: Task, time_limit: int) -> None:
        events = {"damage": task.wound_step if task.damage else None, "switch": task.switch_step}
        self._events = {name: step for name, step in events.items() if step and step <= time_limit}
        self.steps = sorted({*sample_steps(time_limit, _POINT_COUNT), *self._events.values()})
        self.frames: list[Frame] = []
        self._scores_by_step: dict[int, list[float]] = defaultdict(list)

    def record(self, step: int, scores: Sequence[float], first_episodes: GridEpisodes) -> None:
        """Record a batch's `scores` at `step`. The batch's first episode is the first of `first_episodes`."""
        self._scores_by_step[step] += scores
        if len(self.frames) < len(self.steps):
            self.frames.append(render_first_grid(first_episodes))

    def summarize(self) -> dict[str, Any]:
        """Return the `score_curve` entry of a result: the mean, and the 10th and 90th percentiles."""
        scores = np.array([self._scores_by_step[step] for step in self.steps])
        low, high = np.quantile(scores, [0.1, 0.9], axis=1).tolist()
        curves = {"steps": self.steps, "mean": scores.mean(1).tolist(), "low": low, "high": high}
        return curves | {"episodes": scores.shape[1], "events": self._events}
