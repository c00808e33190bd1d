"""Mends or refuses what Torch-TensorRT's runtime does wrong with a compiled module of ours."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils.dlpack import from_dlpack

from trt_collectives.graph.state import compiled_state
from trt_collectives.graph.stock import has_collectives
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.cache import KEEP_STATE
from trt_collectives.ops.ordering import FINISH
from trt_collectives.schedule import compiled_schedule

_has_met_one = False
# While the package is enabled: what waits for the first module, and then holds its patches.
_waiting: list[contextlib.ExitStack] = []
# For each of Torch-TensorRT's wrappers that captures a whole module of ours: those of its last call.
_last_shapes = weakref.WeakKeyDictionary[Any, object]()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Inside, the patches of the runtime are applied as soon as the process has had a module of ours."""
    with contextlib.ExitStack() as stack:
        _waiting.append(stack)
        stack.callback(_waiting.clear)
        if _has_met_one:
            note_one_of_ours()
        yield


def note_one_of_ours() -> None:
    global _has_met_one
    _has_met_one = True
    if _waiting:
        _waiting.pop().enter_context(patches.ENGINES.entered())


def is_ours(module: fx.GraphModule) -> bool:
    return any(module.graph.find_nodes(op="call_function", target=op) for op in (FINISH, KEEP_STATE))


def communicates(module: Any) -> bool:
    """For a module or a program, compiled or not."""
    graph = _graph_module_of(module)
    return graph is not None and (has_collectives(graph) or compiled_schedule(graph) is not None)


def written_by(module: Any) -> list[str]:
    """The names of the state of a module that we compiled."""
    graph = _graph_module_of(module)
    return [] if graph is None else [state.name for state in compiled_state(graph.graph)]


def _graph_module_of(module: Any) -> fx.GraphModule | None:
    module = module.graph_module if isinstance(module, ExportedProgram) else getattr(module, "compiled_module", module)
    return module if isinstance(module, fx.GraphModule) else None


def outputs_in_place(stock: Callable[..., list[torch.Tensor]], engine: Any) -> list[torch.Tensor]:
    """It clones an output that has an input's storage. So each gets another storage, of the same memory."""
    pairs = zip(engine.out_binding_names, stock(engine), strict=True)
    return [from_dlpack(each.detach()) if name in engine.aliased_io else each for name, each in pairs]


def use_allocator(stock: Callable[..., None], module: Any, enable: bool) -> None:
    if enable and module.aliased_io:
        raise ValueError(
            "enable_output_allocator cannot be used with this module: an allocator would give a cache that is written "
            "in place another address; leave it out, or compile with skip_passes=['cache_writes']"
        )
    stock(module, enable)


def capture_whole_module(stock: Callable[..., None], wrapper: Any, compiled_module: Any) -> None:
    if written := written_by(compiled_module):
        raise ValueError(
            "enable_cudagraphs cannot be used with this module: as part of it runs in PyTorch, Torch-TensorRT "
            f"would run it on examples and then on copies of the inputs, but it writes to {written[0]}. "
            "Use set_cudagraphs_mode(True), or torch.cuda.graph"
        )
    stock(wrapper, compiled_module)
    if communicates(compiled_module):
        _last_shapes[wrapper] = None


def capture_only_a_repeat(stock: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TensorRT cannot be captured in its first run with new shapes."""
    shapes = [getattr(leaf, "shape", None) for leaf in tree_leaves((args, kwargs))]
    if _last_shapes.get(wrapper, shapes) == shapes:
        return stock(wrapper, *args, **kwargs)
    # So that it captures anew, also if it comes back to the shapes of its graph.
    wrapper.shape_key = _last_shapes[wrapper] = None
    result = wrapper.compiled_module(*args, **kwargs)
    _last_shapes[wrapper] = shapes
    return result


def decide_on_refit(stock: Callable[..., None], mutable_module: Any) -> None:
    if communicates(mutable_module.gm) or written_by(mutable_module.gm):
        mutable_module.run_info = None
    stock(mutable_module)
