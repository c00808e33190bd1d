"""Mends ``torch_tensorrt.save`` and ``load`` for our modules, and refuses the formats that would lose something."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture.interception import users_line
from trt_collectives.compiler.modules import communicates, written_by
from trt_collectives.formats import archives
from trt_collectives.graph import queries
from trt_collectives.graph.data_sizes import is_routed
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.state import compiled_state
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import set_to
from trt_collectives.integrations.torch.export import TrainingIRVerifier
from trt_collectives.integrations.torch.sizes import ranges_from_data
from trt_collectives.ops.input_checks import CHECK_CONSTANT

_is_checked = contextvars.ContextVar("is_checked", default=False)


def save(stock: Callable[..., None], /, module: Any, file_path: Any = "", **kwargs: Any) -> None:
    if (format := kwargs.get("output_format", "exported_program")) != "exported_program":
        _require_only_engines(format, module)
    is_ours = communicates(module) or bool(written_by(module))
    is_our_graph = is_ours and isinstance(module, fx.GraphModule)
    if is_our_graph and any(is_routed(Site.of(node)) for node in filter(is_site, queries.all_nodes(module))):
        # A trace cannot pass an engine a size that comes from the data.
        kwargs["retrace"] = False
    if is_our_graph and not kwargs.get("retrace", True):
        # It declares every input and output a tensor, and the file would not load.
        if not all(isinstance(output, fx.Node) for output in queries.outputs(module.graph)):
            raise ValueError("retrace=False cannot save a module that returns None or a number; use retrace=True")
        if module.graph.find_nodes(op="call_function", target=CHECK_CONSTANT):
            raise ValueError("retrace=False cannot save a module that takes None or a number; use torch.save")
    draft = archives.replacing(file_path) if is_ours and file_path else contextlib.nullcontext(file_path)
    with patches.COMPILE.entered(), patches.GRAPH_EDIT.entered(), draft as destination:
        stock(module, destination, **kwargs)


def load(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For ``torch_tensorrt.load``, and for ``torch.export.load``, which it calls."""
    file = args[0] if args else kwargs.get("file_path", kwargs.get("f"))
    if not _is_checked.get():
        archives.require_whole_if_ours(file)
    with set_to(_is_checked, True):
        return stock(*args, **kwargs)


def _require_only_engines(format: str, module: Any) -> None:
    """Other formats keep the engines, and neither the guard nor the effects of the outer graph."""
    refusal, line = f"output_format={format!r} cannot", users_line()
    if communicates(module):
        raise ValueError(
            f"{refusal} be used with collectives: such a file keeps no guard, so nothing would verify the ranks' "
            f"files, check the inputs or raise a failure. At {line}, use 'exported_program', or build a bare engine"
        )
    if written := written_by(module):
        raise ValueError(
            f"{refusal} hold the module's writes to {written}. At {line}, use 'exported_program', or compile after "
            "trt_collectives.disable()"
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
