"""The wrappers of Torch-TensorRT's entry points. Each applies the other patches for the length of its call."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import fx

from trt_collectives.capture import log_sum_exp
from trt_collectives.compiler import front_end, keywords, modes, modules
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.dynamo import writes_to_its_inputs
from trt_collectives.runtime.engine_guard import guarded

_COLLECTIVE_IN_TORCHSCRIPT = re.compile(r"\b(\w*c10d\w*::|trt_collectives::|tensorrt::fused_nccl_)\w+")


def _compile_as(kind: type[modes.Mode], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with kind.entered(kwargs):
        return stock(*args, **kwargs)


compile_ahead_of_time = functools.partial(_compile_as, modes.Mode)
compile_bare_engine = functools.partial(_compile_as, modes.BareEngine)


def compile_model(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return compile_ahead_of_time(functools.partial(keywords.without_constants, stock), *args, **kwargs)


def compile_as_backend(stock: Callable[..., Any], /, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    settings = kwargs.get("options", kwargs)
    if writes_to_its_inputs(module.graph):
        # Its other way of tracing sends the writes to clones.
        kwargs = {"options": {**settings, "use_distributed_mode_trace": True}}
    with (
        front_end.refusing_assignments_to_data(module),
        log_sum_exp.spelled_out(module),
        modes.TorchCompile.entered(settings),
    ):
        return stock(module, *args, **kwargs)


def export_for_engine(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patches.COMPILE.entered(), patches.GRAPH_EDIT.entered():
        return stock(*args, **kwargs)


def load_module(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    module = stock(*args, **kwargs)
    if modules.is_ours(module):
        modules.note_one_of_ours()
    return guarded(module)


def compile_torchscript(stock: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
    if found := _COLLECTIVE_IN_TORCHSCRIPT.search(str(getattr(module, "inlined_graph", ""))):
        raise ValueError(f"the TorchScript frontend cannot compile the collective {found[0]}; use ir='dynamo'")
    return stock(module, *args, **kwargs)
