"""The settings of the texture recipe."""

from dataclasses import dataclass
from typing import Any

from .backpropagation import TaskBackpropagation
from .base import Target


@dataclass(frozen=True, kw_only=True)
class Texture(TaskBackpropagation):
    """Backpropagation through time for a texture, from a pool of states. The default loss is `TextureLoss`."""

    env: str = "NCA/Texture-v0"
    target: Target = "mosaic"
    """mosaic, spots, stripes, weave, or an image file."""
    target_size: int | None = None
    """The image's shorter side in cells, which sets the texture's scale. Default: its own, from 64 to 192."""
    grid_size: int | tuple[int, int] | None = None
    """The grid's side length, or its rows and columns. Default: the env's. The rule also runs on other sizes."""

    def get_env_kwargs(self) -> dict[str, Any]:
        kwargs = {"target": self.target, "target_size": self.target_size, "grid_size": self.grid_size}
        return {name: value for name, value in kwargs.items() if value is not None}

    def make_default_loss(self, task: Any) -> Any:
        from nca_envs.texture.task import TextureTask

        from ..task_losses.texture import TextureLoss

        if not isinstance(task, TextureTask):
            raise ValueError(f"`loss` must be set unless the task is a TextureTask, got {type(task).__name__}")
        return TextureLoss(task.image)


TEXTURE = Texture(
    perception="laplacian",
    hidden=64,
    updates=2600,
    batch_size=2,
    pool_size=32,
    rollout=(16, 32),
    wounds=(1,),
    damage_probability=0.15,
    restart_share=0.08,
    tolerance=4,
    learning_rate=7e-3,
)
