"""The entry point: parses the command line and reports errors in one line."""

import io
import sys
from typing import Any

import tyro

from .. import user_code
from .base import Command
from .demo import Demo
from .evaluate import Evaluate, Lesion
from .export import Export
from .flags import replace_keywords_with_flags
from .leaderboard import Leaderboard
from .listing import List
from .play import Play
from .substrate import Substrate
from .sweep import Sweep
from .train import Train

_DESCRIPTION = "The Gymnasium suite for neural cellular automata. Example: nca demo"
# Raised for invalid input, a full disk or a failed run. Any other error is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, FloatingPointError, MemoryError)


def parse_command(arguments: list[str]) -> Command:
    commands: Any = Demo | List | Train | Evaluate | Play | Export | Lesion | Substrate | Sweep | Leaderboard
    return tyro.cli(commands, prog="nca", description=_DESCRIPTION, args=arguments)


def get_explicit_options(arguments: list[str]) -> frozenset[str]:
    """Return the field names of the options in `arguments`."""
    options = (argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--"))
    return frozenset(option.removeprefix("no_") for option in options)


def main(arguments: list[str] | None = None) -> None:
    """Run `nca` with `arguments`, which default to `sys.argv[1:]`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows redirects output in a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    user_code.clear_named_modules()
    command = None
    try:
        command = parse_command(arguments)
        command.run(get_explicit_options(arguments))
    except _USER_ERRORS as error:
        if user_code.is_from_user_code(error):
            raise  # Users need the traceback to debug their code.
        message = replace_keywords_with_flags(str(error).strip() or type(error).__name__, command)
        parts = [message, *getattr(error, "__notes__", ())]
        sys.exit("nca: " + " ".join(". ".join(parts).split()))
    except KeyboardInterrupt as interruption:
        print("nca: interrupted.", *getattr(interruption, "__notes__", ()), file=sys.stderr)
        sys.exit(130)
