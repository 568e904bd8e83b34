"""Hashes of weights and of settings, which are equal in every process for equal content."""

import bisect
import dis
import functools
import hashlib
import os
import sys
import types
from collections import deque
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from PIL import Image

from .. import user_code
from .object_graph import NETWORK_SETTINGS, Node, get_training_info, is_array, is_literal, is_torch_module, walk_setting

# A hash for each path within a setting, such as "loss.keywords['price']".
SettingHashes = dict[str, str]

# These depend on the source's line breaks, and on what else was compiled with it.
_IGNORED_OPCODES = {"NOP", "NOT_TAKEN", "PUSH_NULL", "EXTENDED_ARG"}


def hash_weights(weights: Mapping[str, Any]) -> str:
    """Return the SHA-256 of named arrays or tensors: each name, dtype, shape and content, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        # A state dict may also hold a module's extra state, and a lazy module's parameters before their first use.
        if is_array(weights[name]) and not hasattr(weights[name], "materialize"):
            array = _to_numpy(weights[name])
            digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()


def hash_setting(name: str, value: Any, *, ignore_initial_weights: bool = False) -> SettingHashes:
    """Return a hash of each object that a setting refers to. A setting that is plain data has none.

    `ignore_initial_weights` omits the weights of a network with no training history, which a checkpoint replaces.
    """
    nodes = list(walk_setting(name, value))
    if is_literal(nodes[0].value):
        return {}
    ignored = _find_initial_weights(nodes) if ignore_initial_weights and name in NETWORK_SETTINGS else set()
    return {
        node.path: hashlib.sha256(_describe(node.value).encode(errors="backslashreplace")).hexdigest()[:16]
        for node in nodes
        if id(node.value) not in ignored
    }


def find_changed_path(expected: SettingHashes, actual: SettingHashes) -> str | None:
    """Return the first path whose hash differs. An added or removed item changes the hash of its container."""
    return next((path for path, digest in expected.items() if actual.get(path, digest) != digest), None)


def drop_mutated_paths(initial: SettingHashes, current: SettingHashes) -> SettingHashes:
    """Return the hashes that training has not changed. What it changes, such as a call counter, is not a setting."""
    return {path: digest for path, digest in initial.items() if current.get(path) == digest}


def _find_initial_weights(nodes: Sequence[Node]) -> set[int]:
    """Return the ids of the tensors in those modules among the arguments that no trained agent contains."""
    all_ids: set[int] = set()
    trained_ids: set[int] = set()
    for node in nodes:
        if is_torch_module(node.value) and not node.is_captured:
            tensor_ids = set(map(id, node.value.state_dict(keep_vars=True).values()))
            all_ids |= tensor_ids
            if get_training_info(node.value):
                trained_ids |= tensor_ids
    return all_ids - trained_ids


def _to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    tensor = array.detach().cpu().to_dense()
    return (tensor.float() if tensor.dtype == sys.modules["torch"].bfloat16 else tensor).numpy(force=True)


def _describe(value: Any) -> str:
    """Return text that identifies `value` itself, without the objects that `walk_setting` yields after it."""
    if is_literal(value):
        return repr(value)
    if is_array(value):
        return hash_weights({"": value})
    if isinstance(value, Image.Image):
        return hash_weights({value.mode: np.asarray(value), "RGBA": np.asarray(value.convert("RGBA"))})
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, Mapping | Set):
        return repr(sorted(map(_describe, value)))
    if isinstance(value, list | tuple | deque):
        return f"{len(value)} items"
    if isinstance(value, types.CodeType):
        return _describe_code(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, range | slice | np.dtype) or type(value).__module__ in ("decimal", "fractions", "datetime"):
        return repr(value)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].dtype):
        return repr(value)
    return user_code.get_qualified_name(value)


@functools.lru_cache(maxsize=1024)
def _describe_code(code: types.CodeType) -> str:
    """Return the instructions, which comments, docstrings, line numbers and the file's name do not change."""
    instructions = [item for item in dis.get_instructions(code) if item.opname not in _IGNORED_OPCODES]
    offsets = [instruction.offset for instruction in instructions]
    lines = []
    for instruction in instructions:
        is_jump = instruction.opcode in dis.hasjump
        argument = bisect.bisect_left(offsets, instruction.argval) if is_jump else instruction.argval
        lines.append(f"{instruction.opname} {_describe(argument)}")
    return "\n".join(lines)
