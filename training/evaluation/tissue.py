"""The mean attention of a BraiNCA policy, for the report of `evaluate`."""

import numpy as np

from nca_envs.frames import Frame
from nca_policies.brainca.base import TissuePolicy
from nca_policies.env_config import EnvConfig

from ..reports.attention import render_attention
from .player import Player

_ATTENTION_STEPS = 48
_ATTENTION_INTERVAL = 8


def render_mean_attention(policy: TissuePolicy, env_config: EnvConfig, seed: int) -> Frame:
    """Draw the attention of the last inner step, averaged over the beginning of an episode."""
    env = env_config.make_env()
    player = Player.on_envs(policy, [env], [seed])
    weights = []
    for step in range(_ATTENTION_STEPS):
        if step % _ATTENTION_INTERVAL == 0:
            weights.append(policy.attention(player.episodes.observe(), player.memory).weights[0, -1].cpu().numpy())
        player.step()
        if player.episodes.get_done_mask()[0]:
            break
    env.close()
    return render_attention(policy.tissue, np.mean(weights, 0))
