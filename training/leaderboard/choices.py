"""Leaderboard constants that the command line needs. This module has no slow imports."""

from pathlib import Path
from typing import Literal

DEFAULT_DIRECTORY = Path("leaderboards")

# The training signal: gradients through the physics, a custom reward, the env's reward, or none.
LearnedFrom = Literal["gradients", "shaped-reward", "env-reward", "nothing"]
