"""`Record`: the env and the training history that an agent file stores."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from nca_envs.episode_env import EpisodeEnv

from .env_config import EnvConfig
from .training_metadata import TrainingMetadata
from .wrappers import HideObservations

# These leave observations unchanged.
_TRANSPARENT_WRAPPERS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering")
# An agent trained under these wrappers runs without them.
_TRAINING_WRAPPERS = ("MidFlightDamage",)


@dataclass
class Record:
    """An agent's env and training history. It is available as `agent.record`, and `save` stores it.

    Attributes:
        env_id: the env's id, or the name of a custom task.
        env_kwargs: the kwargs for `gym.make`. A target is stored as pixels, so its file is not needed.
        hidden: indices of the observation entries that were zeroed.
        wrappers: names of other wrappers around the env. They are never rebuilt from the file.
        trained_on: the damage families seen in training, or None if that is unknown.
        training: the recipe's settings, and the cost of training.
        missing: names of the env's kwargs that were custom code or absolute paths, which a file never stores.
    """

    env_id: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    hidden: list[int] = field(default_factory=list)
    wrappers: list[str] = field(default_factory=list)
    trained_on: list[str] | None = None
    training: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, env: gym.Env) -> Self:
        """Return the record of an env that `gym.make` made."""
        unwrapped = env.unwrapped
        return cls.from_spec(env.spec, unwrapped.portable_kwargs if isinstance(unwrapped, EpisodeEnv) else {})

    @classmethod
    def from_spec(cls, spec: EnvSpec | None, overrides: Mapping[str, object]) -> Self:
        """Return the record of the env that `spec` describes, with `overrides` replacing kwargs."""
        if spec is None:
            return cls()
        env_kwargs = {key: value for key, value in spec.kwargs.items() if key != "render_mode"}
        # To `gym.make`, None would mean the registered limit, and −1 means none.
        env_kwargs["max_episode_steps"] = spec.max_episode_steps or -1
        record = cls(spec.id, env_kwargs | dict(overrides))
        for wrapper in spec.additional_wrappers:
            if wrapper.name == HideObservations.__name__ and wrapper.kwargs:
                record.hidden += wrapper.kwargs["entries"]
            elif wrapper.name not in _TRANSPARENT_WRAPPERS + _TRAINING_WRAPPERS:
                record.wrappers.append(wrapper.name)
        return record

    def on_env(self, other: "Record | None") -> "Record":
        """Return this training history with the env of `other`, or this record if `other` is None."""
        return self if other is None else replace(other, trained_on=self.trained_on, training=self.training)

    def as_document(self) -> dict[str, Any]:
        """Return the record as a file stores it: without code, and with only the last component of absolute paths."""
        serializable = {key: value for key, value in self.env_kwargs.items() if is_serializable(value)}
        dropped = [key for key in self.env_kwargs if key not in serializable]
        # A bare file name could resolve to another file, so these kwargs count as missing.
        shortened = [key for key, value in serializable.items() if any(map(is_absolute_path, walk_nested(value)))]
        missing = list(dict.fromkeys([*self.missing, *dropped, *shortened]))
        return strip_directories(vars(self) | {"env_kwargs": serializable, "missing": missing})

    @property
    def env_config(self) -> EnvConfig:
        """An immutable snapshot of the recorded env."""
        return EnvConfig(
            self.env_id, dict(self.env_kwargs), tuple(self.hidden), tuple(self.wrappers), tuple(self.missing)
        )

    @property
    def metadata(self) -> TrainingMetadata:
        """An immutable snapshot of the training history."""
        return TrainingMetadata(
            self.env_config,
            dict(self.training.get("recipe", {})),
            None if self.trained_on is None else tuple(self.trained_on),
            **{key: self.training.get(key) for key in ("env_steps", "seconds", "hardware", "commit")},
        )

    def spec(self) -> EnvSpec:
        """Return the spec of the recorded env, as it is registered."""
        return self.env_config.get_spec()

    def make_env(self, **overrides: Any) -> gym.Env:
        """Return the recorded env, with `overrides` replacing kwargs.

        Raises:
            ValueError: if the env had wrappers or custom code that the record lacks.
        """
        return self.env_config.make_env(**overrides)


def walk_nested(value: object) -> Iterator[object]:
    """Yield `value` and everything in its nested lists, tuples and dicts. A dict's entries are (key, item) tuples."""
    yield value
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from walk_nested(item)


def is_serializable(value: object) -> bool:
    """Return whether a file can store `value`: numbers, strings, paths and arrays, in lists and dicts."""
    types = list | tuple | int | float | str | os.PathLike | np.ndarray | np.generic | None
    return all(
        all(isinstance(key, str) for key in item) if isinstance(item, dict) else isinstance(item, types)
        for item in walk_nested(value)
    )


def is_absolute_path(value: object) -> bool:
    """Return whether `value` is a path or a string that starts at a root or a drive, on any system."""
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fspath(value)
    return text.startswith("/") or PureWindowsPath(text).is_absolute()


def strip_directories(value: Any) -> Any:
    """Return `value` with every absolute path in it reduced to its last component."""
    if isinstance(value, dict):
        return {strip_directories(key): strip_directories(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strip_directories(item) for item in value]
    # PureWindowsPath splits at both slashes and backslashes.
    return PureWindowsPath(value).name if is_absolute_path(value) else value
