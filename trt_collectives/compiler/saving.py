"""Mends ``torch_tensorrt.save`` for our modules, and refuses the formats that would lose something."""

import logging
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives.compiler.modules import communicates, written_by
from trt_collectives.graph import queries
from trt_collectives.graph.data_sizes import is_routed
from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.state import compiled_state
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.export import TrainingIRVerifier
from trt_collectives.integrations.torch.sizes import ranges_from_data
from trt_collectives.ops.input_checks import CHECK_CONSTANT
from trt_collectives.schedule import compiled_schedule

logger = logging.getLogger("trt_collectives")


def save(stock: Callable[..., None], /, module: Any, *args: Any, **kwargs: Any) -> None:
    if (format := kwargs.get("output_format", "exported_program")) != "exported_program" and communicates(module):
        _require_no_guard(format, module)
    if format != "exported_program" and (written := written_by(module)):
        raise ValueError(
            f"output_format={format!r} cannot hold the module's writes to {written}; use 'exported_program', or "
            "compile after trt_collectives.disable()"
        )
    is_ours = isinstance(module, fx.GraphModule) and (communicates(module) or written_by(module))
    if is_ours and any(is_routed(Site.of(node)) for node in filter(is_site, queries.all_nodes(module))):
        # A trace cannot pass an engine a size that comes from the data.
        kwargs["retrace"] = False
    if is_ours and not kwargs.get("retrace", True):
        # It declares every input and output a tensor, and the file would not load.
        if not all(isinstance(output, fx.Node) for output in queries.outputs(module.graph)):
            raise ValueError("retrace=False cannot save a module that returns None or a number; use retrace=True")
        if module.graph.find_nodes(op="call_function", target=CHECK_CONSTANT):
            raise ValueError("retrace=False cannot save a module that takes None or a number; use torch.save")
    with patches.COMPILE.entered(), patches.GRAPH_EDIT.entered():
        stock(module, *args, **kwargs)


def _require_no_guard(format: str, module: Any) -> None:
    """Other formats keep the engines, with the order inside each, and nothing of what surrounds them."""
    schedule = compiled_schedule(module) if isinstance(module, fx.GraphModule) else None
    if schedule is None or schedule.needs_buffers or any(c.placement == IN_PYTORCH for c in schedule.collectives):
        raise ValueError(
            f"output_format={format!r} cannot be used with collectives that run in PyTorch or need buffers: such a "
            "file keeps neither their order nor what connect needs to know of them; use 'exported_program'"
        )
    logger.warning(
        "A module saved as %s is neither verified nor guarded: connect its process groups before the first call. "
        "'exported_program' keeps all that",
        format,
    )


def program_without_retracing(stock: Callable[..., ExportedProgram], **parts: Any) -> ExportedProgram:
    """By default a program may not write in place, but the outer graph ends with the model's writes."""
    if compiled_state(parts["graph"]) or (communicates(parts["root"]) and queries.write_backs(parts["graph"])):
        parts["verifiers"] = [TrainingIRVerifier]
    # Torch-TensorRT gives only the inputs' sizes a range, and a file that has a size without one does not load.
    values = [node.meta.get("val") for node in parts["graph"].nodes]
    parts["range_constraints"] = ranges_from_data(values) | parts["range_constraints"]
    return stock(**parts)


def package_constants(stock: Callable[..., Any], name: str, program: Any, archive: Any, protocol: int) -> Any:
    """An engine is one constant, in base64. For the whole file, protocol 4 would make each load warn."""
    return stock(name, program, archive, max(protocol, 4))
