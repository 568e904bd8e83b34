"""The env class of NCA/Pattern-v0."""

from typing import Any

from ..checks import check_kwargs
from ..grid.env import GridEnv
from .task import PatternTask


class PatternEnv(GridEnv):
    """Starting from noise, bring every cell to its target type. Every cell is alive and fires at every step.

    ## Action Space
    float32 (C, H, W): each cell's update, clipped to ±32. A rule that replaces its state outputs the difference.

    ## Observation Space
    float32 (C, H, W): one logit per cell type, then the hidden channels.

    ## Rewards
    The decrease in mean cross-entropy, in nats. `info` has the cross-entropy as `error`, `accuracy`, and `score`: the
    accuracy rescaled so that predicting the most frequent type everywhere gives 0.

    ## Starting State
    Gaussian noise of variance 0.1, or the reset option `grid`.

    ## Episode End
    Truncation at the time limit. Episodes never terminate.

    ## Arguments
    The arguments of `PatternTask`, and `render_mode`.
    """

    task: PatternTask

    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        check_kwargs("a keyword of this env", settings, PatternTask)
        super().__init__(PatternTask(**settings), render_mode=render_mode)

    @property
    def portable_kwargs(self) -> dict[str, object]:
        return {"target": self.task.labels}
