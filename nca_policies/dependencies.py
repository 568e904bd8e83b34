"""Error messages for an env whose dependency is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from gymnasium.error import DependencyNotInstalled

from nca_envs.errors import MissingDependencyError

# Gymnasium advises `gymnasium[box2d]`, which cannot be built on Python 3.14. Uninstalling another distribution of the
# `Box2D` package deletes the files of ours but leaves its metadata, so a plain `pip install` would do nothing.
BOX2D_ADVICE = "it needs Box2D, which cannot be imported. Run `pip install --force-reinstall ufal.pybox2d==2.3.10.5`"


@contextmanager
def explain_missing_dependency(env_id: str) -> Iterator[None]:
    """Convert Gymnasium's `DependencyNotInstalled` for `env_id` to a `MissingDependencyError` with working advice."""
    try:
        yield
    except DependencyNotInstalled as error:
        advice = BOX2D_ADVICE if "Box2D" in str(error) else str(error)
        raise MissingDependencyError(f"cannot make {env_id}: {advice}") from error
