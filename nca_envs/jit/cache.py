"""The on-disk cache of compiled kernels.

Numba's cache watches only the file that defines a kernel, numbers its entries through an index that concurrent writers
corrupt, and raises on a truncated file or without a writable directory. Here each entry is one file, named by the hash
of its key, replaced atomically and verified by a checksum. Other Numba functions keep Numba's cache.
"""

import hashlib
import os
import pickle
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from numba import types
from numba.core import serialize, sigutils
from numba.core.base import BaseContext
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher

from .fingerprint import compute_fingerprint

# The limit for the kernels of one package. Above it, the least recently used entries are deleted.
MAX_DIRECTORY_BYTES = 128 * 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(NullCache):
    """The cache entries of one kernel. An entry that is missing, damaged or unreadable is a cache miss."""

    def __init__(self, kernel: Dispatcher) -> None:
        self._kernel = kernel

    def load_overload(self, signature: tuple, context: BaseContext) -> CompileResult | None:
        """Return the cached compilation for `signature`, or None."""
        try:
            path = self._get_entry_path(signature)
            content = path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(path, payload):
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction is in order of modification time.
        context.refresh()
        return self._serializer.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: tuple, result: CompileResult) -> None:
        """Store the compilation for `signature`, if the file system permits."""
        with suppress(OSError):
            path = self._get_entry_path(signature)
            if self._serializer.check_cachable(result):
                payload = serialize.dumps(self._serializer.reduce(result))
                _write_atomically(path, _compute_checksum(path, payload) + payload)
                _evict_entries(path.parent)

    @cached_property
    def _serializer(self) -> CompileResultCacheImpl:
        try:
            return CompileResultCacheImpl(self._kernel.py_func)
        except RuntimeError as error:
            raise OSError("Numba found no writable cache directory") from error

    @cached_property
    def _fingerprint(self) -> str:
        """Computed at the kernel's first call, when the globals that it uses are defined."""
        return compute_fingerprint(self._kernel)

    def _get_entry_path(self, signature: tuple) -> Path:
        argument_types, return_type = sigutils.normalize_signature(signature)
        target = self._kernel.targetctx.codegen().magic_tuple()  # The CPU's features determine the vector width.
        key = (self._fingerprint, target, [_describe_type(item) for item in (*argument_types, return_type)])
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        name = self._kernel.py_func.__qualname__.rpartition(".")[2].strip("<>")
        return Path(self._serializer.locator.get_cache_path(), "kernels", f"{name}-{key_hash}.bin")


def _describe_type(numba_type: types.Type | None) -> object:
    """Return the type's name, with the class and field order of named tuples, which their names omit."""
    if isinstance(numba_type, types.BaseNamedTuple):
        return numba_type.instance_class, numba_type.fields, [_describe_type(item) for item in numba_type]
    if isinstance(numba_type, types.BaseTuple):
        return [_describe_type(item) for item in numba_type]
    return str(numba_type)


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used files in `directory` until the rest fit in `MAX_DIRECTORY_BYTES`."""
    stats = {path: path.stat() for path in directory.iterdir()}
    total_bytes = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_DIRECTORY_BYTES:
            path.unlink(missing_ok=True)
