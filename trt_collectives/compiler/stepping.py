"""Has Torch-TensorRT build modules for a loop that calls them over and over, and puts our ``Engine``s into them."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.graphs import recompile_now
from trt_collectives.integrations.torch.sizes import remembering_arithmetic
from trt_collectives.integrations.torch.tensors import remove_pre_hooks
from trt_collectives.ops.input_checks import CHECK_INPUTS
from trt_collectives.runtime.executable import Bindings, Engine


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Inside, Torch-TensorRT neither allocates an example of each input nor loads the engines that it builds."""

    def is_true(record: logging.LogRecord) -> bool:
        # That an engine will take no size below 2 is untrue where profiles are given, and no weight is copied.
        return not any(text in str(record.msg) for text in ("0/1 specialization", "offload_module_to_cpu"))

    logger = logging.getLogger("torch_tensorrt.dynamo._compiler")
    logger.addFilter(is_true)
    try:
        with patches.SERVING.entered(), remembering_arithmetic():
            yield
    finally:
        logger.removeFilter(is_true)


def with_own_engines(module: fx.GraphModule) -> fx.GraphModule:
    """Changes a compiled or loaded module in place, so that it keeps its guard and its buffers.

    It then takes its inputs in a row and returns a tuple. It no longer checks their sizes, which the engines do.
    """
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())
    for node in list(graph.nodes):
        if node.target is CHECK_INPUTS or node.target == "_guards_fn":
            graph.erase_node(node)
        elif node.op == "call_module" and hasattr(child := queries.attribute(node), "serialized_engine"):
            bindings = Bindings(
                child.input_binding_names,
                child.output_binding_names,
                child.requires_native_multidevice,
                child.requires_output_allocator,
            )
            setattr(module, str(node.target), Engine(bytes(child.serialized_engine), bindings))
            _unpack_lone_output(node)
        elif queries.name_of(node) == "tensorrt::execute_engine":
            _take_loaded_engine(module, node)
    queries.set_outputs(graph, queries.outputs(graph))
    remove_pre_hooks(module, keep=lambda hook: getattr(hook, "__self__", None) is module.forward)
    recompile_now(module)
    return module


def engines_in(module: torch.nn.Module) -> list[Engine]:
    return [each for each in module.modules() if isinstance(each, Engine)]


def why_no_cuda_graph() -> str | None:
    """Why a CUDA graph must not be captured around an engine."""
    if swaps_kernels():
        return "TensorRT-RTX swaps kernels while it runs; torch_tensorrt.runtime.set_cudagraphs_mode(True) uses its own"
    return None


def swaps_kernels() -> bool:
    return tensorrt.is_rtx()


def skip(*_: object) -> None:
    return None


def example_without_memory(stock: Callable[..., torch.Tensor], spec: Any, field: str | None = None) -> torch.Tensor:
    shape = spec.shape if field is None else spec.shape[field]
    return torch.zeros((), dtype=spec.dtype.to(torch.dtype, use_default=True)).expand(tuple(shape))


def examples_on_device_only_to_run(stock: Callable[..., Any], specs: Any, device: object) -> Any:
    """Moving them would make them dense. ``truncate_double`` runs on them only if one is of float64."""
    examples = stock(specs, torch.device("cpu"))
    return stock(specs, device) if any(each.dtype == torch.float64 for each in examples) else examples


def _unpack_lone_output(call: fx.Node) -> None:
    if users := [user for user in call.users if user.target is not operator.getitem]:
        with call.graph.inserting_after(call):
            first = call.graph.call_function(operator.getitem, (call, 0))
        for user in users:
            user.replace_input_with(call, first)


def _take_loaded_engine(module: fx.GraphModule, call: fx.Node) -> None:
    inputs, holder = call.args
    assert isinstance(inputs, list) and isinstance(holder, fx.Node)
    plan, bindings = upstream.contents_of(queries.attribute(holder))
    name = f"_run_on_acc_{len(engines_in(module))}"
    module.add_module(name, Engine(plan, Bindings(*bindings)))
    with module.graph.inserting_before(call):
        call.replace_all_uses_with(module.graph.call_module(name, tuple(inputs)))
    module.graph.erase_node(call)
    module.graph.erase_node(holder)
    path, _, attribute = str(holder.target).rpartition(".")
    delattr(module.get_submodule(path), attribute)
