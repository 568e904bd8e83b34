"""`film`: one episode of an agent, as states and frames."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.checks import MAX_SEED, check_choice, check_float, check_int
from nca_envs.episode_env import Info, get_time_limit
from nca_envs.frames import Frame
from nca_envs.grid.env import get_task
from nca_envs.interfaces import Agent
from nca_envs.storage import write_atomically
from nca_policies.record import Record

from ..reports import page
from ..reports.frames import add_caption, encode_gif, encode_mp4
from ..reports.tissue import append_tissue_panel
from ..runs.run_directory import PathLike
from . import agents
from .player import GymEpisodes, Player

_ENCODERS = {".gif": encode_gif, ".mp4": encode_mp4}
_PREVIEW_FRAME_COUNT = 64
# An animation repeats the first frame after damage this many times.
_DAMAGE_FRAME_REPEATS = 10


@dataclass(repr=False)
class Film:
    """The recording of one complete episode. A notebook displays it inline.

    Attributes:
        states: the cell states (T, C, H, W) or, for an env without a grid, the observations.
        frames: the image of each state, (T, height, width, 3) uint8.
        infos: the env's info at each state.
        fps: the frame rate of the saved animation.
    """

    states: np.ndarray
    frames: Frame
    infos: list[Info]
    fps: float

    def animation(self) -> list[Frame]:
        """Return the frames of the saved animation, in which the first frame after damage is repeated."""
        frames = list(self.frames)
        damage_index = next((i for i, info in enumerate(self.infos) if info.get("damaged")), None)
        if damage_index is not None:
            frames[damage_index : damage_index + 1] *= _DAMAGE_FRAME_REPEATS
        return frames

    def save(self, path: PathLike, *, fps: float | None = None) -> Path:
        """Write a .gif or an .mp4, replacing any file at `path`. Return the path."""
        path = Path(path).expanduser()
        encode = _ENCODERS[check_choice("the suffix of `path`", path.suffix.lower(), _ENCODERS)]
        content = encode(self.animation(), check_float("fps", self.fps if fps is None else fps, 0, 100, above=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        return path

    def __repr__(self) -> str:
        return f"<Film of {len(self.frames)} frames>"

    def _repr_html_(self) -> str:
        return page.render_image("gif", encode_gif(self.animation(), self.fps), "One episode")


def film(
    agent: agents.AgentSource,
    *,
    seed: int = 0,
    env: agents.EnvSource | None = None,
    target: Any = None,
    rule: Any = None,
    every: int = 1,
    captions: bool | str = False,
    tissue: bool = False,
    **env_kwargs: Any,
) -> Film:
    """Play one episode with deterministic actions, and record its states and frames.

    Args:
        agent: anything that `evaluate` takes.
        seed: the episode's seed.
        env: another id, a `Task`, or a Gymnasium env.
        target: another target, for a grid id.
        rule: the class, if the file holds a custom rule or policy.
        every: the interval between recorded steps. The damage step and the last step are always recorded.
        captions: draw the step and the score under each frame. A string is added as a label.
        tissue: draw a BraiNCA tissue's fire map beside the env.
        **env_kwargs: overrides of the env's kwargs, such as `damage="edge"` or `max_episode_steps=500`.
    """
    check_int("seed", seed, 0, MAX_SEED)
    resolved = agents.resolve_agent(agent, env=env, rule=rule, seed=seed, target=target, **env_kwargs)
    if tissue and not hasattr(resolved.policy, "tissue"):
        raise ValueError(f"tissue=True requires a BraiNCA policy, got {type(resolved.policy).__name__}")
    render_env = resolved.env_config.make_env(render_mode="rgb_array")
    return _record_film(resolved.policy, render_env, seed, check_int("every", every, 1, 10**9), captions, tissue)


def record_preview_film(agent: Agent, record: Record, seed: int, label: str) -> Film:
    """Return a captioned film of about 64 frames at most, for a training log."""
    env = record.make_env(render_mode="rgb_array")
    steps = get_time_limit(env)
    if not steps:
        steps = _PREVIEW_FRAME_COUNT
        env = gym.wrappers.TimeLimit(env, steps)
    return _record_film(agent, env, seed, math.ceil(steps / _PREVIEW_FRAME_COUNT), label, with_tissue=False)


def _record_film(agent: Agent, env: gym.Env, seed: int, interval: int, captions: bool | str, with_tissue: bool) -> Film:
    """Record one episode of `env` every `interval` steps, and close `env`."""
    states: list[np.ndarray] = []
    frames: list[Frame] = []
    infos: list[Info] = []

    def record_step(player: Player[GymEpisodes]) -> None:
        episodes = player.episodes
        info = episodes.infos[0]
        is_damage_step = info.get("damaged") and not (infos and infos[-1].get("damaged"))
        if episodes.steps[0] % interval == 0 or is_damage_step or episodes.get_done_mask()[0]:
            batch = episodes.observe()
            is_dict = isinstance(batch, dict)
            states.append(np.concatenate([array[0].ravel() for array in batch.values()]) if is_dict else batch[0])
            frames.append(_render_frame(player, captions, with_tissue))
            infos.append(info)

    Player.on_envs(agent, [env], [seed]).play(observers=[record_step])
    fps = env.metadata.get("render_fps", 20)
    env.close()
    if (task := get_task(env)) is None:
        return Film(np.stack(states), np.stack(frames), infos, fps / interval)  # Real-time playback.
    return Film(np.stack(states)[:, : task.shape[0]], np.stack(frames), infos, fps)


def _render_frame(player: Player[GymEpisodes], captions: bool | str, with_tissue: bool) -> Frame:
    env, info = player.episodes.envs[0], player.episodes.infos[0]
    frame = np.asarray(env.render())
    if with_tissue:
        frame = append_tissue_panel(frame, player.agent, env, player.episodes.observe(), player.memory)
    if isinstance(captions, str):
        frame = add_caption(frame, captions)
    if captions is False:
        return frame
    key = "recovery" if info.get("damaged") else "score"
    metric_text = f"{key} {info[key]:z.2f}" if key in info else f"return {player.returns[0]:.0f}"
    return add_caption(frame, f"step {player.episodes.steps[0]}, {metric_text}")
