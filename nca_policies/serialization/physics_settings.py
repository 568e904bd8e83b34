"""A rule's physics in its file. Built-in physics are stored as data; a custom one is only named."""

from typing import Any, NoReturn

from nca_envs.grid.physics import Physics
from nca_envs.interfaces import Array
from nca_envs.morphogenesis.physics import get_built_in_name, make_physics

from ..rules.base import Rule


class MissingPhysics(Physics):
    """The `settings` of a custom physics whose code a file could not store. Running it raises a ValueError.

    `class_name` is the name of the custom class, or None if the file does not record it.
    """

    def __init__(self, class_name: str | None, **settings: Any) -> None:
        super().__init__(**settings)
        self.class_name = class_name

    def alive(self, grids: Array, inputs: Array) -> Array:
        self.raise_error()

    def fires(self, chances: Array, grids: Array, inputs: Array) -> Array:
        self.raise_error()

    def raise_error(self) -> NoReturn:
        """Raise the ValueError that asks for the physics."""
        origin = f"the custom physics {self.class_name}" if self.class_name else "a custom physics or task"
        raise ValueError(
            f"this rule was trained under {origin}, whose code its file does not store; "
            "pass the physics as `physics`, or use rule.with_physics(physics)"
        )


def describe(rule: Rule) -> dict[str, Any] | None:
    """Return the `physics` entry of a rule's document. It is None for a custom `default_physics()`."""
    physics = rule.physics
    name = get_built_in_name(physics)
    if name is not None:
        return {"name": name, "settings": physics.get_settings()}
    if physics.matches(rule.default_physics()):
        return None
    class_name = physics.class_name if isinstance(physics, MissingPhysics) else type(physics).__name__
    return {"class": class_name, "settings": physics.get_settings()}


def build(entry: dict[str, Any]) -> Physics:
    """Return the physics that the `physics` entry of a document describes."""
    if "name" in entry:
        return make_physics(entry["name"], **entry["settings"])
    return MissingPhysics(entry["class"], **entry["settings"])
