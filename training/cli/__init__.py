"""The `nca` command: argument parsing and terminal output only."""

from .commands import main

__all__ = ["main"]
