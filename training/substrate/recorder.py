"""The incremental outputs of a substrate run: generations.csv, the TensorBoard log and checkpoints."""

import contextlib
import csv
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..runs.checkpoint import Checkpoints
from ..runs.event_log import EventLog
from .evolution import Evolution
from .row import Row, measure_world, tag_metrics

CHECKPOINT_KIND = "substrate"
# The number of animation frames per image logged to TensorBoard.
_IMAGE_LOG_INTERVAL = 6


@contextlib.contextmanager
def open_recorder(evolution: Evolution, directory: Path, checkpoints: Checkpoints) -> Iterator[Callable[[Row], None]]:
    """Yield a function that records each row from `evolution.advance` in `directory`."""
    checkpoints.write(CHECKPOINT_KIND, evolution.to_checkpoint())
    first_step = evolution.world.generation + (1 if evolution.logged else 0)
    with (
        (directory / "generations.csv").open("a", newline="", encoding="utf-8") as file,
        EventLog(directory, first_step=first_step) as events,
    ):
        file.truncate(evolution.log_size)  # Rows written after the checkpoint will be written again.
        writer = csv.DictWriter(file, [*measure_world(evolution.world), *evolution.measure_names])
        if not evolution.logged:
            writer.writeheader()

        def record(row: Row) -> None:
            writer.writerow({key: f"{value:.6g}" if isinstance(value, float) else value for key, value in row.items()})
            _log_samples(evolution, row, events)
            if checkpoints.is_due():
                file.flush()
                os.fsync(file.fileno())
                evolution.log_size = os.fstat(file.fileno()).st_size
                checkpoints.write(CHECKPOINT_KIND, evolution.to_checkpoint())

        yield record


def _log_samples(evolution: Evolution, row: Row, events: EventLog) -> None:
    generation = evolution.world.generation
    if evolution.rows[-1]["generation"] == generation:
        events.add_scalars(tag_metrics(row), generation)
    sample = evolution.sights[-1]
    if sample.generation == generation and (evolution.over or len(evolution.sights) % _IMAGE_LOG_INTERVAL == 1):
        events.add_image("views", [sample.render(is_extinct=not row["alive"])], generation)
