"""Capture and replay of a function as CUDA graphs, which replace its many kernel launches with one."""

import collections
import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Runs a captured function again, and returns its outputs in the tensors that the next replay overwrites.
Replay = Callable[[], Any]
# Captures a function that has no arguments. It may call the function any number of times.
Capture = Callable[[Callable[[], Any]], Replay]

# The tolerance of a first replay, relative to what the call changed. Atomic sums make even two eager calls differ.
_TOLERANCE = 1e-2
# The most signatures whose calls are counted. Beyond that, the counts restart.
_MAX_COUNTED_SIGNATURES = 1024


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Replay


class GraphedFunction:
    """A function that is replayed from a CUDA graph for each signature that recurs, and is otherwise called eagerly.

    A signature consists of the shapes and dtypes of the tensor arguments, and the values of the other arguments. The
    first replay of each graph is compared with an eager call. If a capture fails or the results differ, one warning
    gives the reason, and all later calls are eager. Either way, a call has the effect of exactly one eager call.

    A replay runs no Python code, so the function must have no effect on the host, must update its state in place, and
    must not depend on Python values other than its arguments. Copies and pickles of this object hold no graphs.

    Args:
        function: takes tensors and hashable values. It returns None, a tensor, or tuples, lists and dicts of them.
            The outputs are not differentiable, but the function may compute gradients itself.
        get_state: returns every tensor that the function modifies, and every other that it reads and that may be
            replaced. It is called at every call, and the graphs are discarded when a tensor has been replaced.
        name: the subject of the warning, such as "The training update".
        generators: the CUDA generators that the function samples from, other than the default one.
        warmup_calls: the number of eager calls with a signature before it is captured.
        max_graphs: the number of signatures to capture at most.

    Attributes:
        failure: why the calls are eager, or None if no capture has failed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        get_state: Callable[[], Iterable[Tensor]] = tuple,
        *,
        name: str,
        generators: Sequence[torch.Generator] = (),
        warmup_calls: int = 1,
        max_graphs: int = 64,
    ) -> None:
        self.function = function
        self.get_state = get_state
        self.name = name
        self.generators = generators
        self.warmup_calls = warmup_calls
        self.max_graphs = max_graphs
        self.failure: str | None = None
        self.clear()

    def clear(self) -> None:
        """Discard the graphs. Call this after changing a Python value that the function reads."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts: collections.Counter[Hashable] = collections.Counter()
        self._state_layout: list[tuple[int, torch.Size]] = []
        self._state: list[Tensor] = []  # While these are referenced, no replacement can have the same address.
        self._capture: Capture | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.clear()

    @property
    def graph_count(self) -> int:
        """The number of signatures that are replayed."""
        return len(self._graphs)

    def __call__(self, *args: Any) -> Any:
        """Return `function(*args)`, in tensors that later calls do not overwrite."""
        state = list(self.get_state())
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        if self.failure is not None or not (state or inputs) or not can_capture(device := (state or inputs)[0].device):
            return self.function(*args)
        layout = [(tensor.data_ptr(), tensor.shape) for tensor in state]
        if layout != self._state_layout:
            self.clear()
            self._state_layout = layout
            self._state = state
        signature = tuple((arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg for arg in args)
        if (graph := self._graphs.get(signature)) is not None:
            return _replay_graph(graph, inputs)
        if len(self._call_counts) > _MAX_COUNTED_SIGNATURES:
            self._call_counts.clear()
        self._call_counts[signature] += 1
        if self._call_counts[signature] <= self.warmup_calls or len(self._graphs) >= self.max_graphs:
            return self.function(*args)
        return self._capture_and_compare(signature, args, state, device)

    def _capture_and_compare(
        self, signature: Hashable, args: Sequence[Any], state: list[Tensor], device: torch.device
    ) -> Any:
        """Capture a graph, and keep it if its replay matches an eager call. Only the eager call takes effect."""
        snapshot = _Snapshot(state, self.generators, device)
        with torch.inference_mode(False):  # Later calls write to these tensors in any mode.
            static_args = [arg.detach().to(device, copy=True) if isinstance(arg, Tensor) else arg for arg in args]
        self._capture = self._capture or make_capture(device, self.generators)
        try:
            replay = self._capture(lambda: self.function(*static_args))
            graph = _Graph([arg for arg in static_args if isinstance(arg, Tensor)], replay)
            snapshot.restore()
            actual_outputs = _replay_graph(graph, [arg for arg in args if isinstance(arg, Tensor)])
            actual_state = [tensor.detach().clone() for tensor in state]
            failure = None
        except Exception as error:  # Custom code can raise anything. If it also does so eagerly, that propagates below.
            reason = str(error).strip().splitlines() or [""]
            failure = f"its capture failed with {type(error).__name__}: {reason[0][:200]}"
        finally:
            snapshot.restore()

        outputs = self.function(*args)
        if failure is None and not (
            all(map(_is_close, actual_state, state, snapshot.values)) and _match_outputs(actual_outputs, outputs)
        ):
            failure = "a replay's results differ from an eager call's"
        if failure is None:
            self._graphs[signature] = graph
        else:
            self.clear()
            self.failure = failure
            message = f"{self.name} runs without a CUDA graph, which is slower, because {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return outputs


def _replay_graph(graph: _Graph, inputs: list[Tensor]) -> Any:
    if inputs:
        with torch.no_grad():
            torch._foreach_copy_(graph.inputs, inputs)
    return _clone_outputs(graph.replay())


def _clone_outputs(value: Any) -> Any:
    """Return `value` with each of its tensors cloned. torch's `tree_map` would take a tenth of an update's time."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _clone_outputs(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_clone_outputs, value))
    return value


class _Snapshot:
    """The values of some tensors, and the states of `generators` and of the device's default generator."""

    def __init__(self, tensors: list[Tensor], generators: Sequence[torch.Generator], device: torch.device) -> None:
        self.tensors = tensors
        self.values = [tensor.detach().clone() for tensor in tensors]
        default = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self.generator_states = [(generator, generator.get_state()) for generator in (default, *generators)]

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values, strict=True):
            # A tensor that is only read may be an expanded view, which cannot be written.
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
        for generator, state in self.generator_states:
            generator.set_state(state)


def _match_outputs(actual: Any, expected: Any) -> bool:
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    return len(actual) == len(expected) and all(
        _is_close(first, second, torch.zeros_like(second)) if isinstance(second, Tensor) else first == second
        for first, second in zip(actual, expected, strict=True)
    )


@torch.no_grad()
def _is_close(actual: Tensor, expected: Tensor, initial: Tensor) -> bool:
    """Return whether `actual` equals `expected`, within a fraction of the distance from `initial` to `expected`."""
    if actual.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(actual, expected)
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    error, change = ((expected.double() - other).nan_to_num(0, 0, 0).norm() for other in (actual, initial))
    return bool(error <= _TOLERANCE * change)


def can_capture(device: torch.device) -> bool:
    """Return whether a graph can be captured or replayed on `device` now. Graphs do not nest."""
    return device.type == "cuda" and not _active_captures and not torch.cuda.is_current_stream_capturing()


def make_capture(device: torch.device, generators: Sequence[torch.Generator]) -> Capture:
    """Return a function that captures CUDA graphs. They share their memory, since only one runs at a time."""
    stream = torch.cuda.Stream(device)
    pool = torch.cuda.graph_pool_handle()

    def capture(function: Callable[[], Any]) -> Replay:
        with _use_capture_stream(stream):
            # This creates the stream's cuBLAS workspace. It also finds most synchronizations before a capture does.
            with _forbid_synchronization():
                function()
            graph = _begin_capture(pool, generators)
            try:
                outputs = function()
            finally:
                _end_capture(graph, pool, generators)

        def replay() -> Any:
            graph.replay()
            return outputs

        return replay

    return capture


# The streams of the captures in progress, including their warm-up calls.
_active_captures: list[torch.cuda.Stream] = []


@contextlib.contextmanager
def _use_capture_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    torch.cuda.synchronize(stream.device)
    _active_captures.append(stream)
    was_collecting = gc.isenabled()
    gc.disable()  # Destroying another graph would invalidate the capture.
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    finally:
        _active_captures.remove(stream)
        if was_collecting:
            gc.enable()
        torch.cuda.synchronize(stream.device)


@contextlib.contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode does not detect every synchronization.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _begin_capture(pool: Any, generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        if generator.device.type == "cuda":
            graph.register_generator_state(generator)
    graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # After an invalid capture, torch leaves the allocator and the generators in capture mode.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with warnings.catch_warnings(action="ignore"):  # The graph is empty.
            _begin_capture(None, generators).capture_end()
        raise
