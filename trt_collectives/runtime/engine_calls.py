"""Runs a module's engines under Torch-TensorRT's runtimes, so that none is refused or replayed wrongly unnoticed."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.errors import CollectiveError
from trt_collectives.graph import queries
from trt_collectives.graph.data_sizes import is_routed
from trt_collectives.graph.sites import sites
from trt_collectives.graph.state import compiled_state
from trt_collectives.integrations import device
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import is_tracing
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.cache import KEEP_STATE
from trt_collectives.runtime.core import cpp

_CURE = (
    "Its log has the reason. With several profiles, select one that holds the shape, as with "
    "torch_tensorrt.runtime.optimization_profile(module, index)"
)
# By the id of an engine, which copies of a module may share: what its last call had that a graph would depend on.
_last_calls: dict[int, object] = {}
# Held while a call has switched off Torch-TensorRT's graphs, which is for the whole process.
_mode_lock = threading.RLock()


class CheckedContext:
    """An execution context that raises where TensorRT's returns false. Torch-TensorRT would go on."""

    def __init__(self, context: Any) -> None:
        vars(self)["_context"] = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._context, name, value)

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        is_taken = bool(self._context.set_input_shape(name, shape))
        # A trace only asks for the shapes of the outputs, also with shapes that no call would have.
        if not is_taken and not is_tracing():
            raise CollectiveError(f"TensorRT refused to take the shape {list(shape)} for {name}. {_CURE}")
        return is_taken

    def set_tensor_address(self, name: str, address: int) -> bool:
        if not self._context.set_tensor_address(name, address):
            raise CollectiveError(f"TensorRT refused to take the address of {name}. Its log has the reason")
        return True

    def execute_async_v3(self, stream: int) -> bool:
        if not self._context.execute_async_v3(stream):
            raise CollectiveError(f"TensorRT refused to run an engine. {_CURE}")
        return True


class EngineCalls:
    """For one module. It leaves out our own ``Engine``s, which check for themselves."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._places = upstream.engine_places(module)
        self._graphs_are_on = upstream.ENGINES_REPLAY_GRAPHS.get() if self._places else bool
        self._cache_bytes = {state.bytes for state in compiled_state(module.graph) if state.is_aliased}
        keeps = module.graph.find_nodes(op="call_function", target=KEEP_STATE)
        self._buffers = [node for keep in keeps for node in keep.all_input_nodes if node.op == "get_attr"]
        # An engine's shapes may then change, on some ranks, though the module's inputs repeat.
        self._has_sizes_from_data = any(map(is_routed, sites(module.graph)))
        weakref.finalize(self, _forget, list(map(id, self._engines())))

    def replay_graphs(self) -> bool:
        """Whether each engine is to replay a CUDA graph of its own."""
        with _mode_lock:
            return bool(self._graphs_are_on())

    @contextlib.contextmanager
    def call(self, inputs: object) -> Iterator[None]:
        engines = self._engines()
        in_cpp = [engine for engine in engines if not upstream.wrap_contexts(engine, CheckedContext)]
        with (
            self._replaying_only_a_repeat(engines, inputs) if self.replay_graphs() else contextlib.nullcontext(),
            # Innermost, so that a refused call does not count as one to repeat.
            raising_logged_errors() if in_cpp else contextlib.nullcontext(),
        ):
            yield

    def _engines(self) -> list[Any]:
        return [attributes[name] for attributes, name in self._places]

    @contextlib.contextmanager
    def _replaying_only_a_repeat(self, engines: Sequence[Any], inputs: object) -> Iterator[None]:
        """An engine keeps its graph when a cache moves, when a size that it takes as a number changes, and when the
        capture failed. One call without graphs makes it capture anew, and is the first run that TensorRT needs.
        """
        this_call = list(map(self._as_captured, [*tree_leaves(inputs), *map(queries.attribute, self._buffers)]))
        last_calls = [_last_calls.pop(id(engine), None) for engine in engines]
        is_repeat = not self._has_sizes_from_data and all(each == this_call for each in last_calls)
        with contextlib.nullcontext() if is_repeat else _without_graphs():
            yield
        _last_calls.update(dict.fromkeys(map(id, engines), this_call))

    def _as_captured(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, int) else None
        if value.dim() != 4 or value.nbytes not in self._cache_bytes:
            return value.shape
        if not (value.is_contiguous() and device.holds(value)):
            # The engine gets a new copy of it each time.
            return object()
        # A new tensor may have an old address on only some ranks, and all must capture together.
        return value.shape, value.data_ptr(), weakref.ref(value.untyped_storage())


def _forget(engine_ids: Sequence[int]) -> None:
    for each in engine_ids:
        _last_calls.pop(each, None)


@contextlib.contextmanager
def _without_graphs() -> Iterator[None]:
    with _mode_lock:
        upstream.SET_ENGINES_REPLAY_GRAPHS.get()(False)
        try:
            yield
        finally:
            upstream.SET_ENGINES_REPLAY_GRAPHS.get()(True)


@contextlib.contextmanager
def raising_logged_errors() -> Iterator[None]:
    """The C++ runtime raises on a refused shape or address, but of a refused run there is only TensorRT's log."""
    upstream.log_errors_in_cpp()
    cpp.listen_to_engine_log()
    try:
        yield
    finally:
        if (error := cpp.stop_listening_to_engine_log()) is not None:
            raise CollectiveError(error) from sys.exception()
