"""Hooks into ``torch.export``."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._export.verifier import TrainingIRVerifier as TrainingIRVerifier
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_flatten
from torch.utils._thunk import Thunk

from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.sizes import size_hint, size_oblivious


@contextlib.contextmanager
def renaming_outputs_of(program: ExportedProgram) -> Iterator[None]:
    """Keeps the program's signature in step while nodes of its graph are replaced."""
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        yield


def composite_decompositions(needed: Callable[..., bool]) -> dict[Any, Callable[..., Any]]:
    """A table that decomposes a composite op, such as ``linear``, only for arguments that need it."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    def if_needed(decompose: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: decompose(*args, **kwargs) if needed(args, kwargs) else NotImplemented

    return {op: if_needed(_get_decomp_for_cia(op)) for op in _collect_all_valid_cia_ops()}


def remembering_placements() -> contextlib.AbstractContextManager[object]:
    """Memoizes for one trace: DTensor finds the rule for ``linear`` by trying each placement, layer by layer."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    answers: dict[object, Any] = {}

    def propagate(stock: Callable[..., Any], strategy: Any, schema: Any, placements: Any, mesh: Any) -> Any:
        arguments, structure = tree_flatten((schema.args_schema, schema.kwargs_schema))
        if any(isinstance(each, torch.Tensor) for each in arguments):
            return stock(strategy, schema, placements, mesh)
        # A symbolic size has no hash, but its text names it.
        texts = [repr(each.tensor_meta if isinstance(each, DTensorSpec) else each) for each in arguments]
        if (key := (schema.op, structure, *texts, *placements, mesh.device_type)) not in answers:
            try:
                answers[key] = stock(strategy, schema, placements, mesh)
            except RuntimeError as refusal:
                # The exception itself would keep the whole stack alive, and so the model.
                answers[key] = str(refusal)
        if isinstance(answers[key], str):
            raise RuntimeError(answers[key])
        return answers[key]

    return patches.SHARDING_SEARCH.wrapped(propagate)


def export_below_subclasses(
    model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, composites: dict[Any, Callable[..., Any]]
) -> ExportedProgram:
    """Like ``torch.export.export``, but records the ops that tensor subclasses run on their inner tensors."""
    from torch.export._trace import _export
    from torch.export.exported_program import _override_composite_implicit_decomp

    def is_shardable(stock: Callable[..., Any], shape: Any, *args: Any, **kwargs: Any) -> Any:
        return stock([size if (hint := size_hint(size)) is None else hint for size in shape], *args, **kwargs)

    with (
        _override_composite_implicit_decomp(composites),
        size_oblivious(),
        patches.SHARDABLE_TEST.wrapped(is_shardable),
    ):
        program: ExportedProgram = _export(
            model,
            args,
            kwargs,
            dynamic_shapes,
            strict=False,
            pre_dispatch=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    return program


def node_only_if_used(_stock: object, _tracer: object, make_node: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return Thunk(functools.partial(make_node, *args, **kwargs))


def untraced(stock: Callable[..., Any], *args: Any) -> Any:
    """If the graph does need such a size, torch rebuilds it from its formula."""
    with disable_proxy_modes_tracing():
        return stock(*args)


class PythonTraceback:
    """What ``torch.fx.proxy`` uses of ``CapturedTraceback``. A frame's source is read only if the frame is kept."""

    def __init__(self, _stock: object) -> None:
        pass

    def extract(self) -> "PythonTraceback":
        return self

    def summary(self) -> traceback.StackSummary:
        frames = [
            traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False)
            for frame, line in traceback.walk_stack(inspect.currentframe())
        ]
        return traceback.StackSummary(reversed(frames[1:]))
