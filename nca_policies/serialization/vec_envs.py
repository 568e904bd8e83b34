"""Inspection of an SB3 vector env without side effects: which env it steps, and how it normalizes observations."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from nca_envs.episode_env import EpisodeEnv
from nca_envs.grid.env import GridEnv
from nca_envs.grid.task import get_damage_name
from nca_envs.vector.parallel import CellsEnv

from ..record import Record
from ..sb3.normalisation import Statistics

# These leave observations unchanged, or the saved agent reproduces their effect.
_TRANSPARENT = VecNormalize | VecTransposeImage | vec_env.VecMonitor | vec_env.VecCheckNan | vec_env.VecVideoRecorder
_RECORD_ATTRIBUTE = "_nca_record"


def get_record(env: VecEnv | None) -> Record:
    """Return the record of a vector env. Its `env_id` is None if it cannot be read, as from closed workers."""
    if env is None:
        return Record()
    wrappers, innermost = _split_wrappers(env)
    record = _get_first_env_record(innermost)
    record.wrappers += [type(wrapper).__name__ for wrapper in wrappers if not isinstance(wrapper, _TRANSPARENT)]
    return record


def has_vec_normalize(env: VecEnv | None) -> bool:
    """Return whether a VecNormalize is among the env's wrappers, even one that scales only rewards."""
    return env is not None and any(isinstance(wrapper, VecNormalize) for wrapper in _split_wrappers(env)[0])


def get_untransposed_space(env: VecEnv) -> gym.Space:
    """Return the observation space of `env` before VecTransposeImage makes its images channels first."""
    transposer = vec_env.unwrap_vec_wrapper(env, VecTransposeImage)
    return (env if transposer is None else transposer.venv).observation_space


def get_statistics(env: VecEnv | None) -> Statistics | None:
    """Return the statistics with which `env` normalizes observations, or None if it does not.

    A ValueError is raised if an outer wrapper then changes the observations, so that no policy could apply them.
    """
    statistics = None
    outer_wrapper_name = None
    for wrapper in [] if env is None else _split_wrappers(env)[0]:
        if isinstance(wrapper, VecNormalize) and wrapper.norm_obs:
            if outer_wrapper_name is not None:
                raise ValueError(f"VecNormalize must be the last observation wrapper, got {outer_wrapper_name}")
            statistics = Statistics.of(wrapper)
        elif isinstance(wrapper, _TRANSPARENT):
            continue
        outer_wrapper_name = type(wrapper).__name__
    return statistics


def _split_wrappers(env: VecEnv) -> tuple[list[VecEnvWrapper], VecEnv]:
    """Return the wrappers, outermost first, and the last SB3 env inside them."""
    wrappers = []
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        wrappers.append(env)
        env = env.venv
    return wrappers, env


def _get_first_env_record(env: VecEnv) -> Record:
    if isinstance(env, SubprocVecEnv):
        return _fetch_worker_record(env)
    if isinstance(env, VecEnvWrapper):
        return _get_supersuit_record(env.venv)
    try:
        return _make_record(env.get_attr("spec", 0)[0], env.get_attr("unwrapped", 0)[0])
    except (AttributeError, NotImplementedError):
        return Record()


def _make_record(spec: EnvSpec | None, unwrapped: gym.Env) -> Record:
    record = Record.from_spec(spec, unwrapped.portable_kwargs if isinstance(unwrapped, EpisodeEnv) else {})
    if isinstance(unwrapped, GridEnv) and unwrapped.task.wound_families:
        record.trained_on = list(map(get_damage_name, unwrapped.task.damage))
    return record


def _get_supersuit_record(env: Any) -> Record:
    """SuperSuit's envs have no `get_attr`. Those in this process keep their PettingZoo env as `par_env`."""
    first = getattr(env, "vec_envs", [env])[0]
    par_env = getattr(first, "par_env", None)
    if par_env is None or not isinstance(par_env.unwrapped, CellsEnv):
        return Record()
    batch = par_env.unwrapped.batch
    record = _make_record(batch.spec, batch.env)
    if par_env is not par_env.unwrapped:
        record.wrappers.append(type(par_env).__name__)
    return record


class _RecordProbe:
    """Passed to `env_is_wrapped` as the class, it stores the record of a worker's env as an attribute of that env.

    `get_attr` kills a worker if `pickle` rejects the value, as for an env that has rendered or a spec that holds a
    lambda. So the record is built in the worker and sent by cloudpickle. The `isinstance` call of `env_is_wrapped` is
    the only command of SubprocVecEnv that passes the env to an object of the caller's.
    """

    def __instancecheck__(self, env: gym.Env) -> bool:
        setattr(env, _RECORD_ATTRIBUTE, CloudpickleWrapper(_make_record(env.spec, env.unwrapped)))
        return True


def _fetch_worker_record(env: SubprocVecEnv) -> Record:
    if env.closed or env.waiting or not env.processes[0].is_alive():
        return Record()
    if not env.env_is_wrapped(_RecordProbe(), 0)[0]:  # type: ignore[arg-type]
        return Record()  # The env has no wrapper, so the probe did not run.
    record = env.get_attr(_RECORD_ATTRIBUTE, 0)[0].var
    env.env_method("__delattr__", _RECORD_ATTRIBUTE, indices=0)
    return record
