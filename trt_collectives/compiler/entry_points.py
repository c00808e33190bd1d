"""Torch-TensorRT's entry points other than ``compile``, where collectives need them mended or refused."""

from __future__ import annotations

import contextlib
import copy
import logging
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.compiler import bare_engine
from trt_collectives.graph import queries
from trt_collectives.graph.data_sizes import is_routed
from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.state import compiled_state
from trt_collectives.graph.stock import has_collectives
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.export import TrainingIRVerifier, pickling_constants_of_any_size
from trt_collectives.integrations.torch.sizes import ranges_from_data
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.input_checks import CHECK_CONSTANT
from trt_collectives.schedule import Schedule, compiled_schedule

logger = logging.getLogger("trt_collectives")

_COLLECTIVE_IN_TORCHSCRIPT = re.compile(r"\b(\w*c10d\w*::|trt_collectives::|tensorrt::fused_nccl_)\w+")


def install(stack: contextlib.ExitStack) -> None:
    """Closing the stack restores stock behaviour."""
    wrappers: dict[upstream.Name, Callable[..., Any]] = {
        **dict.fromkeys(upstream.CONVERT_TO_ENGINE, bare_engine.convert),
        upstream.SAVE: _save,
        upstream.PROGRAM_WITHOUT_RETRACING: _program_without_retracing,
        upstream.VERIFY_REFIT: _verify_refit,
        upstream.WHOLE_MODULE_CUDA_GRAPH: _whole_module_cuda_graph,
        upstream.DECIDE_ON_REFIT: _decide_on_refit,
    }
    if upstream.FEATURES.get().torchscript_frontend:
        wrappers |= dict.fromkeys(upstream.TORCHSCRIPT_COMPILERS, _compile_torchscript)
    for name, wrapper in wrappers.items():
        stack.enter_context(name.wrapped(wrapper))
    stack.enter_context(upstream.COPYING_IN_REFIT.replaced(types.SimpleNamespace(deepcopy=_copy_to_refit)))


def _communicates(module: Any) -> bool:
    """For a module or a program, compiled or not."""
    module = module.graph_module if isinstance(module, ExportedProgram) else getattr(module, "compiled_module", module)
    return isinstance(module, fx.GraphModule) and (has_collectives(module) or compiled_schedule(module) is not None)


def _written_by(module: Any) -> list[str]:
    """The names of the state of a module that we compiled."""
    module = module.graph_module if isinstance(module, ExportedProgram) else getattr(module, "compiled_module", module)
    return [state.name for state in compiled_state(module.graph)] if isinstance(module, fx.GraphModule) else []


def _save(stock: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    if (format := kwargs.get("output_format", "exported_program")) != "exported_program" and _communicates(module):
        _require_no_guard(format, module)
    if format != "exported_program" and (written := _written_by(module)):
        raise ValueError(
            f"output_format={format!r} cannot hold the module's writes to {written}; use 'exported_program', or "
            "compile after trt_collectives.disable()"
        )
    is_ours = isinstance(module, fx.GraphModule) and (_communicates(module) or _written_by(module))
    if is_ours and any(is_routed(Site.of(node)) for node in filter(is_site, queries.all_nodes(module))):
        # A trace cannot pass an engine a size that comes from the data.
        kwargs["retrace"] = False
    if is_ours and not kwargs.get("retrace", True):
        # It declares every input and output a tensor, and the file would not load.
        if not all(isinstance(output, fx.Node) for output in queries.outputs(module.graph)):
            raise ValueError("retrace=False cannot save a module that returns None or a number; use retrace=True")
        if module.graph.find_nodes(op="call_function", target=CHECK_CONSTANT):
            raise ValueError("retrace=False cannot save a module that takes None or a number; use torch.save")
    # An engine is one constant, in base64.
    with pickling_constants_of_any_size():
        stock(module, *args, **kwargs)


def _require_no_guard(format: str, module: Any) -> None:
    """Other formats keep the engines, with the order inside each, and nothing of what surrounds them."""
    schedule = compiled_schedule(module) if isinstance(module, fx.GraphModule) else None
    if schedule is None or _needs_buffers(schedule) or any(c.placement == IN_PYTORCH for c in schedule.collectives):
        raise ValueError(
            f"output_format={format!r} cannot be used with collectives that run in PyTorch or need buffers: such a "
            "file keeps neither their order nor what connect needs to know of them; use 'exported_program'"
        )
    logger.warning(
        "A module saved as %s is neither verified nor guarded: connect its process groups before the first call. "
        "'exported_program' keeps all that",
        format,
    )


def _program_without_retracing(stock: Callable[..., ExportedProgram], **parts: Any) -> ExportedProgram:
    """By default a program may not write in place, but the outer graph ends with the model's writes."""
    if compiled_state(parts["graph"]) or (_communicates(parts["root"]) and queries.write_backs(parts["graph"])):
        parts["verifiers"] = [TrainingIRVerifier]
    # Torch-TensorRT gives only the inputs' sizes a range, and a file that has a size without one does not load.
    values = [node.meta.get("val") for node in parts["graph"].nodes]
    parts["range_constraints"] = ranges_from_data(values) | parts["range_constraints"]
    return stock(**parts)


def _copy_to_refit(original: Any) -> Any:
    copied = copy.deepcopy(original)
    if _communicates(copied) or _written_by(copied):
        upstream.unshare_engines(copied)
    return copied


def _verify_refit(
    stock: Callable[..., bool], new_module: fx.GraphModule, refitted_module: Any, arg_inputs: Any, kwarg_inputs: Any
) -> bool:
    """``new_module`` is lowered: it takes flat inputs, and returns its effects after the model's tensors."""
    state = compiled_state(refitted_module.graph)
    if not _communicates(new_module) and not state:
        return stock(new_module, refitted_module, arg_inputs, kwarg_inputs)
    given = (arg_inputs, kwarg_inputs)
    has_state = len(tree_leaves(given)) != len(new_module.graph.find_nodes(op="placeholder"))
    schedule = compiled_schedule(refitted_module) or Schedule([])
    if has_state or any(each.is_aliased for each in state) or _needs_buffers(schedule):
        raise ValueError(
            "verify_output cannot be used with a model that writes to its buffers or to a cache, or with overlap or "
            "windows. Refit without it, and compare the outputs on all ranks together"
        )
    args, kwargs = copy.deepcopy(given)
    expected = new_module(*tree_leaves(given))
    results = [each for each in tree_leaves(refitted_module(*args, **kwargs)) if torch.is_tensor(each)]
    pairs = zip(map(_as_real, results), map(_as_real, expected), strict=False)
    return all(upstream.OUTPUTS_ARE_EQUAL.get()(*pair) for pair in pairs)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _needs_buffers(schedule: Schedule) -> bool:
    return any(each.slot >= 0 for each in schedule.collectives)


def _whole_module_cuda_graph(stock: Callable[..., None], wrapper: Any, compiled_module: Any) -> None:
    if written := _written_by(compiled_module):
        raise ValueError(
            "enable_cudagraphs cannot be used with this module: as part of it runs in PyTorch, Torch-TensorRT "
            f"would run it on examples and then on copies of the inputs, but it writes to {written[0]}. "
            "Use set_cudagraphs_mode(True), or torch.cuda.graph"
        )
    stock(wrapper, compiled_module)


def _decide_on_refit(stock: Callable[..., None], mutable_module: Any) -> None:
    """A ``MutableTorchTensorRTModule`` repeats its last call in PyTorch, with its collectives and its writes."""
    if _communicates(mutable_module.gm) or _written_by(mutable_module.gm):
        mutable_module.run_info = None
    stock(mutable_module)


def _compile_torchscript(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if found := _COLLECTIVE_IN_TORCHSCRIPT.search(str(getattr(module, "inlined_graph", ""))):
        raise ValueError(f"the TorchScript frontend cannot compile the collective {found[0]}; use ir='dynamo'")
    return stock(module, *args, **kwargs)
