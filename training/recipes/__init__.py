"""The recipes that `train` accepts by name."""

import shlex
from dataclasses import replace
from typing import Any, NamedTuple

from . import backpropagation
from .backpropagation import Pattern
from .base import Settings
from .cells import REGENERATE_PPO, REGROW_PPO, PatternPPO, PicturePPO
from .control import BLIGHT_STEWARD, SURGEON, Control
from .evolution import GROW_ES
from .maze import MAZE
from .texture import TEXTURE
from .twins import Twins


class Recipe(NamedTuple):
    """A recipe's description and default settings."""

    description: str
    settings: Settings


_SCATTERED_SENSORS = Control(sensors="scattered", region_size=2, channels=16)
_GROW_PPO = PicturePPO(env="NCA/Grow-v0", damage=(), steps=12_000_000, episode_steps=64)
_STEWARD = Control(
    env="NCA/Substrate-v0",
    region_size=2,
    steps=153_600,
    n_steps=64,
    gamma=0.9,
    final_gamma=0.9,
    gae_lambda=0.9,
    log_std=-1,
    entropy=0,
    learning_rate=1.5e-3,
)

RECIPES = {
    "regenerate": Recipe("a rule that regenerates an image", backpropagation.REGENERATE),
    "regrow": Recipe("a rule that grows a larger image from one cell and regenerates it", backpropagation.REGROW),
    "grow": Recipe("a rule that grows an image from one cell", backpropagation.GROW),
    "persist": Recipe("a rule that grows an image and keeps it stable", backpropagation.PERSIST),
    "morph": Recipe("a rule that switches between several images on command", backpropagation.MORPH),
    "isotropic": Recipe("an isotropic rule, whose seed determines the orientation", backpropagation.ISOTROPIC),
    "regenerate3d": Recipe("a rule that regenerates a 3D voxel model", backpropagation.REGENERATE_3D),
    "maze": Recipe("a rule that marks the path through a maze of any size", MAZE),
    "texture": Recipe("a rule that produces a texture from noise and repairs it", TEXTURE),
    "regenerate-ppo": Recipe("a rule that regenerates an image, by PPO", REGENERATE_PPO),
    "regenerate-env-reward": Recipe("a rule that regenerates an image, from the env's reward", Twins()),
    "regrow-ppo": Recipe("a rule that grows a larger image and regenerates it, by PPO", REGROW_PPO),
    "grow-es": Recipe("a rule that grows an image from one cell, by an evolution strategy", GROW_ES),
    "grow-ppo": Recipe("a rule that grows an image from one cell, by PPO", _GROW_PPO),
    "grow-morphogen-ppo": Recipe(
        "a rule that grows an image from coordinates, by PPO", replace(_GROW_PPO, morphogen=True, learning_rate=3e-3)
    ),
    "persist-ppo": Recipe(
        "a rule that grows an image and keeps it stable, by PPO",
        replace(_GROW_PPO, env="NCA/Persist-v0", steps=16_000_000, episode_steps=128),
    ),
    "pattern-ppo": Recipe(
        "a rule that sorts noise into cell types, by PPO", PatternPPO(steps=12_000_000, episode_steps=35)
    ),
    "pattern": Recipe("BraiNCA's cell to sort noise into a pattern of cell types", Pattern()),
    "lander": Recipe("a BraiNCA tissue in quadrants to land the lunar lander", Control()),
    "lander-long-range": Recipe("the lander's quadrants with long-range wiring", Control(long_range="patch")),
    "lander-t": Recipe("the lander's T-shaped tissue", Control(layout="t")),
    "lander-t-long-range": Recipe("the T with long-range wiring", Control(layout="t", long_range="patch")),
    "lander-recurrent": Recipe(
        "a lander tissue with recurrent state",
        # RecurrentPPO unrolls a sequence step by step, so many short ones cost far less than a few long ones.
        Control(policy="recurrent", region_size=2, envs=128, n_steps=32, batch_size=512),
    ),
    "lander-senses": Recipe("a lander tissue in which each cell receives one observation entry", _SCATTERED_SENSORS),
    "lander-wounded": Recipe(
        "a lander tissue with scattered sensors, under temporary lesions",
        replace(_SCATTERED_SENSORS, layout="interleaved", region_size=3, wound_share=0.25),
    ),
    "lander-mlp": Recipe("an MLP on the lander, for comparison", Control(policy="mlp", learning_rate=4e-3)),
    "steward-ppo": Recipe("a BraiNCA tissue to keep the substrate diverse", _STEWARD),
    "steward-v1-ppo": Recipe("a zone policy to keep the substrate diverse, and to stop its blights", BLIGHT_STEWARD),
    "surgeon-ppo": Recipe("a zone policy to remove overgrowth from an organism", SURGEON),
    "attack-ppo": Recipe(
        "an MLP to drive the substrate extinct",
        replace(
            _STEWARD,
            env="NCA/SubstrateAttack-v0",
            policy="mlp",
            steps=256_000,
            episode_steps=16,  # Spending the damage budget at once is optimal, and later actions have no effect.
            gae_lambda=0.7,
            entropy=0.01,
            learning_rate=3e-3,
        ),
    ),
    "cartpole-hidden": Recipe(
        "a recurrent tissue to balance a pole without observing velocities",
        Control(
            env="CartPole-v1",
            hide=(1, 3),
            policy="recurrent",
            region_size=2,
            steps=409_600,
            envs=32,
            n_steps=32,
            batch_size=512,
            gamma=0.99,
            gae_lambda=0.92,
            entropy=0,
            learning_rate=1e-3,
        ),
    ),
}


def format_command_line(stored_settings: dict[str, Any]) -> str | None:
    """Return the shortest `nca train` command that reproduces the `stored_settings` of an agent's record."""
    if stored_settings.get("name") not in RECIPES:
        return None
    arguments = ["nca", "train", stored_settings["name"]]
    settings = RECIPES[stored_settings["name"]].settings
    trained_settings = type(settings)().described() | stored_settings  # As in `restore_settings`.
    for name, default in settings.described().items():
        value = trained_settings[name]
        value = tuple(value) if isinstance(value, list) else value
        if value == default or (name == "base_rollout" and trained_settings["rollout"] is not None):
            continue
        option = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{option}" if value else f"--no-{option}")
        else:
            arguments += [f"--{option}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(arguments)
