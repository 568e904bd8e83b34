"""The settings of the recipes that backpropagate through the physics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from .base import CustomComponent, GridSettings, Kwargs, KwargsSequence, OptimizerSettings, Picture, Target, Targets

# The settings whose defaults come from a `rule` that is an instance.
INHERITED_SETTINGS = ("channels", "torus", "state_noise")
_DEFAULT_POLICY_SETTINGS = {"restart_share", "tolerance", "young_wounds", "switch_probability", "damage_probability"}


@dataclass(frozen=True, kw_only=True)
class TaskBackpropagation(OptimizerSettings, GridSettings):
    """Backpropagation through time, from a pool of states, for any grid env."""

    method = "backpropagation"
    learned_from = "gradients"
    device: str = "auto"
    """A torch device, such as cpu or cuda. auto selects a usable GPU, unless the run has custom code."""
    channels: int = 16
    env_variants: KwargsSequence = ()
    """Env kwargs to train on in turn, each with its own pool, such as grid_size=32 'grid_size=48 fire_rate=1'."""
    wounds: tuple[int, ...] = (1, 1, 2, 3)
    """The number of damage masks applied to a state at once, sampled uniformly from these values."""
    young_wounds: float = 0.0
    """The probability that a fresh state whose rollout ends with a low error is rewound to mid-rollout and damaged."""
    practice_noise: float = 0.0
    """The state noise of every fourth update, even if the env has none. It trains the rule to keep its shape."""
    rule: CustomComponent = "growing"
    """growing, brainca, or module:Class of a custom rule."""
    perception: CustomComponent | None = None
    """The growing rule's: sobel (default), laplacian, learned, isotropic, steerable, patch, or module:function."""
    hidden: int | None = None
    """For the growing rule: the width of its hidden layer. Default: 128."""
    rule_settings: Kwargs = ()
    """Keyword arguments for the rule, such as hidden=64 perception=patch."""
    loss: CustomComponent | None = None
    """module:function that maps the final states and their targets to one loss per sample."""
    loss_count: int = 1
    """The number of evenly spaced steps of a rollout, ending with its last, at which the loss is averaged."""
    replacement: CustomComponent | None = None
    """module:name of a custom policy that decides which states the pool keeps, damages or resets."""
    updates: int = 10_000
    batch_size: int = 4
    pool_size: int = 64
    rollout: tuple[int, int] | None = None
    """The minimum and maximum steps of a rollout. Default: base_rollout, scaled by the target's size."""
    base_rollout: tuple[int, int] = (16, 40)
    """The default rollout for a target of the env's default size. It is scaled in proportion for a larger target."""
    stages: bool = False
    """Train on downscaled copies first if the target is much larger than the env's default. This is much faster."""
    restart_share: float = 0.06
    """The minimum probability that a sampled state is replaced by a fresh initial state."""
    switch_probability: float | None = None
    """The probability that a converged state gets a new target and inputs. Default: 0.5 with goals, and otherwise 0."""
    damage_probability: float = 0.6
    """The probability that a converged state is damaged, unless its target is switched."""
    tolerance: float = 0.0
    """A state that has stopped improving may stay in the pool if its error relative to an empty grid is below this."""
    loss_power: float = 0.75
    """The exponent of each state's squared error. Below 1, the worst state does not dominate the gradient."""
    learning_rate: float = 3e-3

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. A `rule` instance supplies the `INHERITED_SETTINGS` that they omit."""
        if isinstance(changes.get("env_variants"), Mapping):
            changes = {**changes, "env_variants": (changes["env_variants"],)}
        settings = super().changed(changes)
        rule = changes.get("rule")
        if settings.task is not None or isinstance(rule, type) or not hasattr(rule, "with_physics"):
            return settings
        return super().changed(settings._get_inherited_settings() | dict(changes))

    def make_default_loss(self, task: Any) -> Any:
        """Return the recipe's own loss for `task`, which applies unless `loss` is set. None selects `DefaultLoss`."""
        return None

    def _get_inherited_settings(self) -> dict[str, Any]:
        return {"channels": self.rule.record.env_kwargs.get("channels", self.channels)}

    def described(self) -> dict[str, Any]:
        described = super().described()
        # One string per variant, as on the command line.
        variants = (item if isinstance(item, str) else " ".join(item) for item in described["env_variants"])
        return described | {"env_variants": tuple(variants)}

    def check_given(self, names: Collection[str]) -> None:
        super().check_given(names)
        if self.loss is not None and "loss_power" in names:
            raise ValueError(f"`loss_power` must be omitted if `loss` is set, got {self.loss_power!r}")
        if type(self).make_default_loss is not TaskBackpropagation.make_default_loss and "loss_power" in names:
            raise ValueError(
                f"`loss_power` must be omitted, because this recipe has its own loss, got {self.loss_power!r}"
            )
        for name in sorted(_DEFAULT_POLICY_SETTINGS & set(names)) if self.replacement is not None else ():
            raise ValueError(f"`{name}` must be omitted if `replacement` is set, got {getattr(self, name)!r}")
        if self.rollout is not None and "base_rollout" in names:
            raise ValueError(f"`base_rollout` must be omitted if `rollout` is set, got {self.base_rollout!r}")
        for name in ("perception", "hidden"):
            if name in names and self.rule != "growing":
                raise ValueError(f"`{name}` requires `rule` 'growing', got {self.rule!r}; use `rule_settings` instead")


@dataclass(frozen=True, kw_only=True)
class Backpropagation(TaskBackpropagation, Picture):
    """Backpropagation through time for an image, from a pool of states."""

    def _get_inherited_settings(self) -> dict[str, Any]:
        inherited = super()._get_inherited_settings()
        # An instance has its own settings. Importing `Physics` would import NumPy, which slows the command line.
        if hasattr(self.physics, "fire_rate"):
            return inherited
        return inherited | {"torus": self.rule.torus, "state_noise": self.rule.physics.state_noise}


@dataclass(frozen=True, kw_only=True)
class Morph(Backpropagation):
    """Backpropagation for several images in one rule. Pool states switch goals at random."""

    env: str = "NCA/Morph-v0"
    target: Targets = ("gecko", "clownfish", "starfish")  # type: ignore[assignment]
    """Two or more built-in names, image files or emoji."""


@dataclass(frozen=True, kw_only=True)
class Voxels(Backpropagation):
    """Backpropagation for a 3D voxel target."""

    env: str = "NCA/Regenerate3D-v0"
    target: Target = "turtle"
    """turtle, or a MagicaVoxel .vox file."""
    target_size: int | None = None
    """The target's longest side in cells. Default: that of the voxel model."""
    grid_size: int | tuple[int, int, int] | None = None  # type: ignore[assignment]
    """The grid's side length, or its three side lengths. Default: the target plus a margin."""


@dataclass(frozen=True, kw_only=True)
class Pattern(OptimizerSettings):
    """Backpropagation through whole episodes of the pattern task."""

    method = "backpropagation"
    learned_from = "gradients"
    target: Target = "smiley"
    """smiley, or an image with one pixel per cell and one color per cell type."""
    channels: int = 16
    neighbourhood: Literal[3, 5] = 3
    long_range: bool = False
    """Add scale-free long-range wiring."""
    compass: bool = True
    """Let cells distinguish neighbors by offset. The paper's cannot, which limits accuracy without long_range."""
    fixed_start: bool = False
    """Start every episode from the same noise, as the paper's code does."""
    episodes: int = 3000
    """The maximum number of training episodes. Each is one rollout and one update."""
    accuracy: float = 0.98
    """Stop at this accuracy."""
    learning_rate: float = 3e-3


# These keep a regenerated shape stable: multiple and early damage, state noise, and extra rollouts for stalled states.
_ROBUST: dict[str, Any] = {
    "damage": ("disc", "edge"),
    "wounds": (1, 2, 3, 4, 5),
    "young_wounds": 0.6,
    "practice_noise": 0.03,
    "tolerance": 0.5,
    "restart_share": 0.12,
    "stages": True,
}

REGENERATE = Backpropagation(**_ROBUST, updates=16_000, base_rollout=(24, 56))
REGROW = Backpropagation(
    env="NCA/Regrow-v0",
    damage=("disc", "edge"),
    wounds=(1, 2, 3, 4, 5),
    updates=8000,
    base_rollout=(36, 64),
    stages=True,
    tolerance=0.5,
    learning_rate=2e-3,
)
GROW = Backpropagation(env="NCA/Grow-v0", damage=(), updates=4000, restart_share=0.3, stages=True)
PERSIST = Backpropagation(env="NCA/Persist-v0", damage=(), updates=4000, stages=True)
MORPH = Morph(wounds=(1, 2, 3), tolerance=0.5, updates=7000, base_rollout=(28, 56), stages=True)
ISOTROPIC = Backpropagation(
    env="NCA/Grow-v0",
    damage=(),
    perception="isotropic",
    seed_points=3,
    angle="random",
    updates=8000,
    batch_size=2,
    pool_size=32,
    base_rollout=(32, 64),
    learning_rate=2e-3,
    restart_share=0.3,
    stages=True,
    tolerance=0.5,
)
REGENERATE_3D = Voxels(**_ROBUST, updates=6000, batch_size=1, pool_size=16, base_rollout=(16, 40), learning_rate=2e-3)
