"""Translation between Python keywords and command-line flags."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tyro.conf import Positional

from ..recipes.base import as_keywords

# A string's repr, which is matched so that it is skipped, or a `keyword`. An apostrophe starts no string.
_STRING_OR_KEYWORD = re.compile(r"""(?<![\w`)])(['"])(?:\\.|(?!\1)[^\\])*\1|`(?P<keyword>\w+)`""")


def replace_keywords_with_flags(message: str, command: object) -> str:
    """Replace each `keyword` in `message` that is an option of `command` by its --flag, except in quoted values."""
    flags = {name: f"--{name.replace('_', '-')}" for name in _iter_option_names(command)}
    return _STRING_OR_KEYWORD.sub(lambda match: flags.get(match["keyword"], match[0]), message)


def parse_env_kwargs(assignments: Sequence[str], option_names: Collection[str]) -> dict[str, Any]:
    """Return the kwargs of --env-kwargs, none of which may be among the command's own `option_names`."""
    env_kwargs = as_keywords(assignments)
    for name in sorted(env_kwargs.keys() & option_names):
        raise ValueError(f"`{name}` is an option of this command, so it must not be in `env_kwargs`")
    return env_kwargs


def _iter_option_names(command: object) -> Iterator[str]:
    for field in dataclasses.fields(command) if dataclasses.is_dataclass(command) else ():
        if dataclasses.is_dataclass(value := getattr(command, field.name)):
            yield from _iter_option_names(value)
        elif Positional not in getattr(field.type, "__metadata__", ()):
            yield field.name
