"""A callback for custom Stable-Baselines3 scripts."""

from .trainers.sb3_callback import TensorBoardCallback

__all__ = ["TensorBoardCallback"]
