"""The settings of the maze recipe."""

from dataclasses import dataclass
from typing import Any

from .backpropagation import TaskBackpropagation


@dataclass(frozen=True, kw_only=True)
class Maze(TaskBackpropagation):
    """Backpropagation through time on generated mazes, from a pool of states."""

    env: str = "NCA/Maze-v0"
    maze_size: int = 9
    """The odd side of the training mazes. The rule also solves larger ones."""

    def get_env_kwargs(self) -> dict[str, Any]:
        return {"maze_size": self.maze_size}

    def make_default_loss(self, task: Any) -> Any:
        from ..task_losses.maze import compute_path_loss

        return compute_path_loss


MAZE = Maze(
    channels=8,
    perception="learned",
    hidden=16,
    # Without noise, false paths keep appearing in the long dead ends of a large maze.
    env_variants=("damage=disc state_noise=0.1",),
    practice_noise=0.2,
    wounds=(1,),
    damage_probability=0.2,
    switch_probability=0.3,
    restart_share=0.2,
    tolerance=4,
    loss_count=2,
    updates=4000,
    batch_size=16,
    pool_size=128,
    rollout=(32, 56),
    learning_rate=1e-2,
    optimizer_settings=("weight_decay=0.05",),  # It makes divergence rarer.
)
