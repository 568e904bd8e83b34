"""Registration of the env ids. An id is frozen: any change to its results under these kwargs needs a new version."""

import os

import gymnasium

_MORPHOGENESIS = "nca_envs.morphogenesis.env:MorphogenesisEnv"
_MORPH = "nca_envs.morphogenesis.env:MorphEnv"
_VOXEL = "nca_envs.morphogenesis.env:VoxelEnv"
_STEWARD = "nca_envs.substrate.env:StewardEnv"
_ARTICLE_SCALE = {"target_size": 40, "grid_size": 72, "max_update": 32.0}
# Each id's entry point, `max_episode_steps` and kwargs. Without a limit, the env sets its own `time_limit`.
_REGISTRY: dict[str, tuple[str, int | None, dict[str, object]]] = {
    "NCA/Regenerate-v0": (_MORPHOGENESIS, 64, {"start": "target", "damage": "disc", "wound_step": 16}),
    "NCA/Grow-v0": (_MORPHOGENESIS, 64, {"start": "seed", "damage": None}),
    "NCA/Persist-v0": (_MORPHOGENESIS, 512, {"start": "seed", "damage": None}),
    "NCA/Regrow-v0": (_MORPHOGENESIS, 256, {"start": "seed", "damage": "disc", "wound_step": 128, **_ARTICLE_SCALE}),
    "NCA/Morph-v0": (_MORPH, 192, {"start": "seed", "switch_step": 64, "wound_step": 128}),
    "NCA/Regenerate3D-v0": (_VOXEL, 64, {"start": "target", "damage": "disc", "wound_step": 16}),
    "NCA/Pattern-v0": ("nca_envs.pattern.env:PatternEnv", 35, {}),
    "NCA/Maze-v0": ("nca_envs.maze.env:MazeEnv", None, {}),
    "NCA/Texture-v0": ("nca_envs.texture.env:TextureEnv", 128, {}),
    "NCA/Substrate-v0": (_STEWARD, 100, {}),
    "NCA/Substrate-v1": (
        _STEWARD,
        100,
        {"size": 48, "founders": 0.5, "budgets": [6, 12, 24, None], "blight_rate": 0.15},
    ),
    "NCA/SubstrateAttack-v0": ("nca_envs.substrate.env:AttackEnv", 100, {}),
    "NCA/Surgeon-v0": ("nca_envs.surgeon.env:SurgeonEnv", 100, {}),
}
ENV_IDS = tuple(_REGISTRY)
# By the name of each vector class in `vector.native`, the entry point of its single env.
VECTOR_CLASSES = {f"Vector{entry_point.partition(':')[2]}": entry_point for entry_point, *_ in _REGISTRY.values()}
# The attacker is an agent in the steward's parallel env, the surgeon is a single agent, and a texture has no reward for
# each cell.
_SINGLE_AGENT_IDS = ("NCA/SubstrateAttack-v0", "NCA/Surgeon-v0", "NCA/Texture-v0")
PARALLEL_IDS = tuple(env_id for env_id in ENV_IDS if env_id not in _SINGLE_AGENT_IDS)


def register_all() -> None:
    """Register the ids with Gymnasium and PettingZoo."""
    for env_id, (entry_point, step_limit, kwargs) in _REGISTRY.items():
        vector = f"nca_envs.vector.native:Vector{entry_point.partition(':')[2]}"
        gymnasium.register(env_id, entry_point, max_episode_steps=step_limit, kwargs=kwargs, vector_entry_point=vector)

    # Importing PettingZoo sets SDL_AUDIODRIVER, so restore the previous value.
    audio_driver = os.environ.get("SDL_AUDIODRIVER")
    import pettingzoo

    if audio_driver is None:
        os.environ.pop("SDL_AUDIODRIVER", None)
    else:
        os.environ["SDL_AUDIODRIVER"] = audio_driver

    for env_id in PARALLEL_IDS:
        pettingzoo.register("parallel", env_id, "nca_envs.vector.parallel:parallel_env", kwargs={"env_id": env_id})
