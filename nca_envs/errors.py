"""Specific error types. Each is also a `ValueError`, which is what the manual promises for all invalid input."""


class ArgumentTypeError(TypeError, ValueError):
    """An argument has the wrong type."""


class MissingFileError(FileNotFoundError, ValueError):
    """A file or directory does not exist."""


class MissingDependencyError(ImportError, ValueError):
    """A required package is not installed."""


class DirectoryLockedError(ValueError):
    """Another process holds the lock on a directory."""
