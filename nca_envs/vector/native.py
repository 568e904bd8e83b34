"""Gymnasium's vector envs over a batch: what `gym.make_vec` returns."""

import pkgutil
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ..checks import check_choice
from ..episode_env import EpisodeEnv, Info, Options
from ..grid.env import GridEnv
from ..interfaces import BoolArray, Float64Array
from ..registration import VECTOR_CLASSES
from ..substrate.env import AttackEnv
from .batch import Batch, Seeds

_MODES = {mode.value: mode for mode in AutoresetMode}


class NativeVectorEnv(VectorEnv):
    """`num_envs` episodes stepped together. `kwargs` are passed to the single env.

    In the default mode, "NextStep", the step after an episode ends ignores its action and returns the new episode's
    first observation with a reward of 0. In "SameStep", the info holds `final_obs` and `final_info`. In "Disabled",
    call `reset(options={"reset_mask": ...})`.
    """

    env_class: type[EpisodeEnv]

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **kwargs: Any,
    ) -> None:
        mode_name = check_choice("autoreset_mode", getattr(autoreset_mode, "value", autoreset_mode), _MODES)
        self.autoreset_mode = _MODES[mode_name]
        env = self.env_class(**kwargs)
        self.batch = Batch(env, num_envs, max_episode_steps)
        self.num_envs = num_envs
        self.render_mode = env.render_mode
        self.metadata = env.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self._done = np.zeros(num_envs, bool)

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[np.ndarray, Info]:
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        self.batch.reset(seed, options, mask)
        super().reset(seed=seed if isinstance(seed, int) else None)
        reset_mask = np.ones(self.num_envs, bool) if mask is None else np.asarray(mask)
        self._done = self._done & ~reset_mask
        return self.batch.episodes.observe(), self._build_info(reset_mask)

    def step(self, actions: Any) -> tuple[np.ndarray, Float64Array, BoolArray, BoolArray, Info]:
        if self.autoreset_mode is AutoresetMode.DISABLED and self._done.any():
            raise ValueError(f"envs {np.flatnonzero(self._done).tolist()} have ended: reset them with `reset_mask`")
        rewards = self.batch.step(actions)
        # Reset the episodes that ended in the previous step.
        self.batch.restart(self._done)
        rewards[self._done] = 0
        terminated, truncated = (mask & ~self._done for mask in self.batch.get_done_masks())
        self._done = terminated | truncated
        is_same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        final_entries = self._autoreset_same_step() if is_same_step and self._done.any() else {}
        info = self._build_info(np.ones(self.num_envs, bool))
        return self.batch.episodes.observe(), rewards, terminated, truncated, info | final_entries

    def _autoreset_same_step(self) -> Info:
        """Reset the episodes that ended in this step, and return their final observations and infos."""
        done = self._done
        final_obs = np.full(self.num_envs, None, object)
        for env_index, observation in zip(np.flatnonzero(done), self.batch.episodes.observe()[done], strict=True):
            final_obs[env_index] = observation
        final_info = self._build_info(done)
        self.batch.restart(done)
        self._done = np.zeros_like(done)
        return {"final_obs": final_obs, "_final_obs": done, "final_info": final_info, "_final_info": done.copy()}

    def _build_info(self, env_mask: BoolArray) -> Info:
        """Return Gymnasium's layout: an array per key, zero outside `env_mask`, and that mask under `_key`."""
        info: Info = {}
        for key, values in self.batch.episodes.info().items():
            info[key] = np.where(env_mask, values, values.dtype.type(0))
            info[f"_{key}"] = env_mask.copy()
        return info

    def render(self) -> Any:
        return tuple(self.batch.render())


class VectorGridEnv(NativeVectorEnv):
    env_class = GridEnv


class VectorAttackEnv(NativeVectorEnv):
    env_class = AttackEnv

    def action_masks(self) -> BoolArray:
        """Return (num_envs, actions): each episode's `AttackEnv.action_masks`."""
        return cast(AttackEnv, self.batch.env).compute_action_masks(self.batch.episodes)


def __getattr__(name: str) -> type[NativeVectorEnv]:
    """Define the vector class that the registry names for an env class, such as `VectorPatternEnv`, on first use."""
    entry_point = VECTOR_CLASSES.get(name)
    if entry_point is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    attributes = {"env_class": pkgutil.resolve_name(entry_point), "__module__": __name__}
    return globals().setdefault(name, type(name, (NativeVectorEnv,), attributes))
