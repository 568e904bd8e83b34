"""TensorBoard logs, written with TensorBoard's own classes: torch's writer would need torch, and moviepy for a GIF."""

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from nca_envs.frames import Frame

from ..reports.frames import encode_gif, encode_png
from ..reports.spreadsheet import format_setting


def make_image_summary(tag: str, frames: Sequence[Frame]) -> Summary:
    """Encode one frame as a PNG summary, or several as a GIF summary."""
    height, width, _ = frames[0].shape
    encoded = encode_png(frames[0]) if len(frames) == 1 else encode_gif(frames)
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=encoded)
    return Summary(value=[Summary.Value(tag=tag, image=image)])


class EventLog(AbstractContextManager["EventLog"]):
    """Writes unbuffered on the caller's thread, so that a full disk raises an OSError in the caller.

    `first_step` makes TensorBoard discard what an interrupted run logged from that step on.
    """

    def __init__(self, directory: Path, *, first_step: int | None = None) -> None:
        name = f"events.out.tfevents.{int(time.time()):010d}.nca.{uuid.uuid4().hex[:8]}"
        self._writer = RecordWriter((directory / name).open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        if first_step is not None:
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Log scalars under tags such as "train/loss"."""
        values = [Summary.Value(tag=tag, simple_value=float(value)) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def add_image(self, tag: str, frames: Sequence[Frame], step: int) -> None:
        """Log one frame as an image, or several as an animation."""
        self._write(step=step, summary=make_image_summary(tag, frames))

    def add_hyperparameters(self, settings: Mapping[str, object], step: int) -> None:
        """Log `settings` for the HParams dashboard, which shows them beside the last value of each scalar."""
        values = {
            name: value if isinstance(value, bool | int | float) else format_setting(value)
            for name, value in settings.items()
        }
        self._write(step=step, summary=hparams_pb(values))
