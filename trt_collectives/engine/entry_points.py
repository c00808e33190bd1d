"""Torch-TensorRT's entry points other than ``compile``, where collectives need them mended or refused."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives import torch_internals
from trt_collectives.engine import bare_engine, upstream
from trt_collectives.graph import queries
from trt_collectives.graph.state import compiled_state
from trt_collectives.graph.stock import has_collectives
from trt_collectives.ops.input_checks import CHECK_CONSTANT
from trt_collectives.schedule import compiled_schedule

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
        raise ValueError(
            f"output_format={format!r} cannot be used with collectives: such a file keeps neither their order nor "
            "what connect needs to know of them; use 'exported_program'"
        )
    if format != "exported_program" and (written := _written_by(module)):
        raise ValueError(
            f"output_format={format!r} cannot hold the module's writes to {written}; use 'exported_program', or "
            "compile after trt_collectives.disable()"
        )
    is_ours = isinstance(module, fx.GraphModule) and (_communicates(module) or _written_by(module))
    if is_ours and not kwargs.get("retrace", True):
        # It declares every input and output a tensor, and the file would not load.
        if not all(isinstance(output, fx.Node) for output in queries.outputs(module.graph)):
            raise ValueError("retrace=False cannot save a module that returns None or a number; use retrace=True")
        if module.graph.find_nodes(op="call_function", target=CHECK_CONSTANT):
            raise ValueError("retrace=False cannot save a module that takes None or a number; use torch.save")
    stock(module, *args, **kwargs)


def _program_without_retracing(stock: Callable[..., ExportedProgram], **parts: Any) -> ExportedProgram:
    """By default a program may not write in place, but the outer graph ends with the model's writes."""
    if compiled_state(parts["graph"]) or (_communicates(parts["root"]) and queries.write_backs(parts["graph"])):
        parts["verifiers"] = [torch_internals.TrainingIRVerifier]
    return stock(**parts)


def _verify_refit(stock: Callable[..., bool], new_module: fx.GraphModule, *args: Any, **kwargs: Any) -> bool:
    if _communicates(new_module):
        raise ValueError(
            "verify_output cannot be used with collectives: it runs them, though a rank may refit alone. "
            "Refit without it, connect the result, and compare the outputs on all ranks together"
        )
    if written := _written_by(kwargs["refitted_module"]):
        raise ValueError(f"verify_output would run the module, and so change {written}; refit without it")
    return stock(new_module, *args, **kwargs)


def _whole_module_cuda_graph(stock: Callable[..., None], wrapper: Any, compiled_module: Any) -> None:
    if written := _written_by(compiled_module):
        raise ValueError(
            "enable_cudagraphs cannot be used with this module: as part of it runs in PyTorch, Torch-TensorRT "
            f"would run it on examples and then on copies of the inputs, but it writes to {written[0]}. "
            "Use set_cudagraphs_mode(True), or torch.cuda.graph"
        )
    stock(wrapper, compiled_module)


def _decide_on_refit(stock: Callable[..., None], mutable_module: Any) -> None:
    """A ``MutableTorchTensorRTModule`` repeats its last call in PyTorch, though the rank may be alone or the call may write."""
    if _communicates(mutable_module.gm) or _written_by(mutable_module.gm):
        mutable_module.run_info = None
    stock(mutable_module)


def _compile_torchscript(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if found := _COLLECTIVE_IN_TORCHSCRIPT.search(str(getattr(module, "inlined_graph", ""))):
        raise ValueError(f"the TorchScript frontend cannot compile the collective {found[0]}; use ir='dynamo'")
    return stock(module, *args, **kwargs)
