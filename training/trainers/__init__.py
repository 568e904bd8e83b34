"""The trainers. Each is built from its settings, and has the interface of `runs.run.Trainer`."""

import pkgutil

from ..recipes.backpropagation import Pattern, TaskBackpropagation
from ..recipes.base import Settings
from ..recipes.cells import PatternPPO, PicturePPO
from ..recipes.control import Control
from ..recipes.evolution import Evolution
from ..recipes.twins import Twins
from ..runs.run import Trainer

# Trainers are imported lazily, so that backpropagation does not pay for importing Stable-Baselines3.
TRAINERS: dict[type[Settings], str] = {
    TaskBackpropagation: "backpropagation:PoolTrainer",
    Pattern: "pattern:PatternTrainer",
    PicturePPO: "cells:CellTrainer",
    PatternPPO: "cells:CellTrainer",
    Evolution: "evolution:EvolutionTrainer",
    Twins: "twins:TwinTrainer",
    Control: "control:ControlTrainer",
}


def make_trainer(settings: Settings) -> Trainer:
    """Construct the trainer for `settings`, which validates them."""
    name = next(TRAINERS[cls] for cls in type(settings).__mro__ if cls in TRAINERS)
    return pkgutil.resolve_name(f"{__name__}.{name}")(settings)
