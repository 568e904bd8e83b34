"""The hash that ties an entry's run to its weights."""

from pathlib import Path

import numpy as np
import torch

from nca_envs.storage import read_document
from nca_policies.serialization import agent_file

from ..evaluation.agents import is_code
from ..runs.hashing import hash_weights


def hash_agent_weights(source: str, agent: object) -> str | None:
    """Return the SHA-256 of the weights of `agent`, loaded from `source`; None for external code that is no Module."""
    if is_code(source):
        return hash_weights(agent.state_dict()) if isinstance(agent, torch.nn.Module) else None
    return hash_stored_weights(agent_file.find_agent_file(source))


def hash_stored_weights(path: Path) -> str:
    """Return the SHA-256 of a file's weights as they are stored, so that no change to the loader can alter it."""
    if agent_file.is_archive(path):
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return hash_weights(dict(archive))
    return hash_weights(read_document(path, agent_file.FORMAT, agent_file.VERSION)["weights"])
