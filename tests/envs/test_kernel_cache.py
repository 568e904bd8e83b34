import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary

from nca_envs.jit import cache, compiled
from nca_envs.jit.fingerprint import compute_fingerprint

SOURCES = {
    "toy_constants": """
import collections, enum
import numpy as np
Pair = collections.namedtuple("Pair", "first second")
GAIN = 2
OFFSET = 100
START = 1000
TABLE = np.zeros(2000)
TABLE[1000] = 10_000
UNUSED = 5
class Level(enum.IntEnum):
    HIGH = 200_000
""",
    "toy_intrinsics": """
import operator
from numba import types
from numba.extending import intrinsic
from toy_constants import START
@intrinsic
def start(_):
    return types.int64(), lambda context, builder, signature, args: context.get_constant(types.int64, START)
REGISTERED = operator.add
""",
    "toy_helpers": """
import toy_constants
from nca_envs.jit import helper
from toy_constants import GAIN, OFFSET, Level
from toy_intrinsics import start
@helper
def inner(x, offset=OFFSET):
    return x * GAIN + offset
@helper
def outer(x):
    return inner(x) + start() + toy_constants.TABLE[1000] + Level.HIGH.value
""",
    "toy_unrelated": """
from nca_envs.jit import compiled
@compiled
def get_seven():
    return 7
""",
    "toy_kernels": """
from nca_envs.jit import compiled
from nca_envs.jit.threads import threaded
from toy_helpers import outer
from toy_unrelated import get_seven
@compiled
def kernel(x):
    return outer(x) + DEFINED_LATER
@threaded
def fill(part, parts, out):
    out[part] = outer(part)
@compiled
def get_first(pair):
    return pair.first
@compiled
def get_corner(matrix):
    return matrix[0, 1]
def make_scaler(factor):
    return compiled(lambda x: x * factor)
DEFINED_LATER = 0
""",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that writes the toy modules, with an optional edit, and reimports them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def install(old="", new=""):
        assert not old or sum(source.count(old) for source in SOURCES.values()) == 1
        for name, source in SOURCES.items():
            path = tmp_path / f"{name}.py"
            edited = source.replace(old, new)
            if not path.exists() or path.read_text() != edited:
                path.write_text(edited)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("toy_kernels")

    yield install
    for name in SOURCES:
        sys.modules.pop(name, None)


def list_entries(directory):
    return sorted(directory.rglob("kernels/*"))


def run_python(script, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=os.environ | environment, text=True
    ).split()


def test_kernel_follows_constant_in_indirectly_imported_file(install):
    assert install().kernel(1) == 211_102
    assert install("GAIN = 2", "GAIN = 3").kernel(1) == 211_103
    kernel = install().kernel
    assert kernel(1) == 211_102
    assert not kernel.stats.cache_misses


@pytest.mark.parametrize(
    ("old", "new", "invalidates"),
    [
        ("GAIN = 2", "GAIN = 2.0", True),
        ("OFFSET = 100", "OFFSET = 101", True),
        ("START = 1000", "START = 1001", True),
        ("= 10_000", "= 10_001", True),
        ("HIGH = 200_000", "HIGH = 200_001", True),
        ("x * GAIN", "x + GAIN", True),
        ("@helper\ndef inner", "import numba\n@numba.njit(fastmath=True)\ndef inner", True),
        ("operator.add", "operator.sub", True),
        ("DEFINED_LATER = 0", "DEFINED_LATER = 1", True),
        ("UNUSED = 5", "UNUSED = 6", False),
        ("return 7", "return 8", False),
    ],
)
def test_fingerprint_changes_only_with_dependencies(install, old, new, invalidates):
    original = compute_fingerprint(install().kernel)
    assert (compute_fingerprint(install(old, new).kernel) != original) == invalidates


def test_fingerprint_depends_on_options(install):
    kernel = install().kernel
    original = compute_fingerprint(kernel)
    kernel.targetoptions["fastmath"] = True
    assert compute_fingerprint(kernel) != original


def test_cache_separates_closures_of_one_factory(install):
    make_scaler = install().make_scaler
    assert [make_scaler(factor)(5) for factor in (2, 3, 2, 3)] == [10, 15, 10, 15]


def test_cache_follows_field_order_of_named_tuple_argument(install):
    assert install().get_first(sys.modules["toy_constants"].Pair(1, 2)) == 1
    assert install("first second", "second first").get_first(sys.modules["toy_constants"].Pair(1, 2)) == 2


@pytest.mark.parametrize("replacement", ["x - GAIN", "x * * GAIN"], ids=["valid", "syntax_error"])
def test_cache_stores_nothing_when_source_changed_after_import(install, tmp_path, replacement):
    kernel = install().kernel
    (tmp_path / "toy_helpers.py").write_text(SOURCES["toy_helpers"].replace("x * GAIN", replacement))
    assert kernel(1) == 211_102
    assert not list_entries(tmp_path)


def test_threaded_kernel_is_cached_and_follows_constants(install, tmp_path):
    def run_fill(*edit):
        out = np.zeros(2)
        install(*edit).fill(2, out)
        return out.tolist(), [path.stat().st_ino for path in tmp_path.rglob("fill_threads*.bin")]

    values, inodes = run_fill()
    assert values == [211_100, 211_102]
    assert len(inodes) == 1
    assert run_fill() == (values, inodes)
    assert run_fill("GAIN = 2", "GAIN = 3")[0] == [211_100, 211_103]


def test_cache_keeps_signatures_apart_when_writers_interleave(install, monkeypatch):
    row_major = np.arange(6.0).reshape(2, 3)
    column_major = np.asfortranarray(row_major)
    module = install()
    replace = os.replace

    def replace_after_second_writer(source, destination):
        monkeypatch.setattr(os, "replace", replace)
        compiled(module.get_corner.py_func)(column_major)
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_after_second_writer)
    module.get_corner(row_major)
    kernel = install().get_corner
    assert [kernel(row_major), kernel(column_major)] == [1, 1]
    assert len(kernel.stats.cache_hits) == 2


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:-100], lambda content: content[:500] + bytes(99) + content[599:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_cache_replaces_corrupt_entry(install, tmp_path, corrupt):
    assert install().make_scaler(2)(5) == 10
    (path,) = list_entries(tmp_path)
    path.write_bytes(corrupt(path.read_bytes()))
    recompiled, reloaded = install().make_scaler(2), install().make_scaler(2)
    assert [recompiled(5), reloaded(5)] == [10, 10]
    assert recompiled.stats.cache_misses
    assert reloaded.stats.cache_hits


def test_cache_evicts_least_recently_used_entry(install, tmp_path, monkeypatch):
    make_scaler = install().make_scaler
    make_scaler(2)(1)
    (reused_path,) = list_entries(tmp_path)
    make_scaler(3)(1)
    (stale_path,) = set(list_entries(tmp_path)) - {reused_path}
    os.utime(reused_path, (1, 1))
    os.utime(stale_path, (2, 2))
    make_scaler(2)(1)
    monkeypatch.setattr(cache, "MAX_DIRECTORY_BYTES", 2.5 * reused_path.stat().st_size)
    make_scaler(4)(1)
    assert reused_path.exists()
    assert not stale_path.exists()
    assert len(list_entries(tmp_path)) == 2


@pytest.mark.parametrize("failing_function", ["numba.core.caching._CacheLocator.ensure_cache_path", "os.replace"])
def test_kernel_runs_without_writable_cache(install, tmp_path, monkeypatch, failing_function):
    def raise_os_error(*_):
        raise OSError("read-only or full")

    monkeypatch.setattr(failing_function, raise_os_error)
    assert install().kernel(1) == 211_102
    assert not list_entries(tmp_path)


def test_user_function_keeps_numba_cache():
    assert type(numba.njit(cache=True)(lambda: 1)._cache) is caching.FunctionCache


PRINT_FINGERPRINTS = """
import gc, importlib, pathlib
from nca_envs.jit.cache import KernelCache
from nca_envs.jit.fingerprint import compute_fingerprint
for path in pathlib.Path().glob("nca_[ep]*/**/[a-z]*.py"):
    if "\\n@compiled" in (source := path.read_text("utf-8")) or "\\n@threaded" in source:
        importlib.import_module(".".join(path.with_suffix("").parts))
kernels = [cache._kernel for cache in gc.get_objects() if type(cache) is KernelCache]
print(*sorted(f"{kernel.py_func.__qualname__}:{compute_fingerprint(kernel)}" for kernel in kernels))
"""


@pytest.mark.slow
def test_fingerprints_are_equal_across_processes():
    first, second = (run_python(PRINT_FINGERPRINTS, PYTHONHASHSEED=seed) for seed in "12")
    assert len(first) > 20
    assert first == second


RUN_GELU_ON_AVX512_HOST = """
from llvmlite import binding
host_features = binding.get_host_cpu_features
binding.get_host_cpu_features = lambda: binding.FeatureMap(host_features(), avx512f=True)
import numba, numpy as np
from nca_envs.jit import simd
from nca_envs.jit.activations import gelu
values = np.ones((1, 16), np.float32)
numba.njit(lambda values: simd.store(values, 0, 0, gelu(simd.load(values, 0, 0))[0]))(values)
print(simd.LANES, f"{values[0, 0]:.4f}")
"""


@pytest.mark.slow
def test_vector_width_follows_numba_target():
    assert run_python(RUN_GELU_ON_AVX512_HOST, NUMBA_ENABLE_AVX="0") == ["8", "0.8413"]


PRINT_OBSERVATION_HASHES = """
import hashlib, gymnasium as gym, numba, nca_envs
for env_id in ("NCA/Grow-v0", "NCA/Substrate-v0"):
    env = gym.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    observation = gym.spaces.flatten(env.observation_space, env.step(env.action_space.sample())[0])
    print(hashlib.sha256(observation.tobytes()).hexdigest())
print(type(numba.njit(lambda: 1)).__name__)
"""


@pytest.mark.slow
def test_envs_give_same_observations_with_jit_disabled(tmp_path):
    *hashes, user_function_type = run_python(
        PRINT_OBSERVATION_HASHES, NUMBA_DISABLE_JIT="1", NUMBA_CACHE_DIR=str(tmp_path)
    )
    assert user_function_type == "function"
    assert hashes == run_python(PRINT_OBSERVATION_HASHES)[:-1]


RUN_THREADED_KERNEL = """
import numpy as np
from nca_envs.jit.threads import threaded
@threaded
def fill(part, parts, out):
    out[part] = np.ones(part + 1).sum()
out = np.zeros(2)
fill(2, out)
print(*out)
"""


@pytest.mark.slow
def test_threaded_kernel_runs_with_jit_disabled():
    assert run_python(RUN_THREADED_KERNEL, NUMBA_DISABLE_JIT="1") == ["1.0", "2.0"]


def test_interrupt_in_llvm_callback_is_not_lost(monkeypatch):
    notify = JITCodeLibrary._object_compiled_hook
    notified_modules = []

    def notify_with_interrupt(module, buffer):
        if not notified_modules:
            notified_modules.append(module)
            signal.raise_signal(signal.SIGINT)
        notify(module, buffer)

    @compiled
    def increment(number):
        return number + 1

    monkeypatch.setattr(increment.targetctx.codegen()._engine._ee, "_object_cache_notify", notify_with_interrupt)
    monkeypatch.setattr(increment, "_cache", NullCache())
    with pytest.raises(KeyboardInterrupt):
        increment(1)
    assert notified_modules
    assert increment(1) == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
