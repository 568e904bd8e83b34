"""Support for files that earlier releases stored."""

import sys

import nca_policies


def register_pickled_modules() -> None:
    """Resolve `nca_training.soap:Soap`, which SB3 zips of release 0.1 pickle, without importing torch until then."""
    sys.modules["nca_training.soap"] = nca_policies
