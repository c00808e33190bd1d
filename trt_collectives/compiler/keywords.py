"""Lets ``torch_tensorrt.compile`` take constants among ``kwarg_inputs``. It makes tensors of them, or drops them."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives.compiler.exporting import export_with
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations.patching import set_to
from trt_collectives.integrations.torch.tensors import tree_leaves, tree_map
from trt_collectives.passes.context import logger

# The user's own ``kwarg_inputs``, during that call.
_given = contextvars.ContextVar[Mapping[str, Any]]("kwarg_inputs")


def without_constants(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT sees only the other keywords, and ``export`` puts these back."""
    given = kwargs.get("kwarg_inputs") or {}
    others = {name: value for name, value in given.items() if not _is_constant(value)}
    with set_to(_given, given):
        return stock(*args, **kwargs | ({"kwarg_inputs": others} if given else {}))


def export(
    stock: Callable[..., ExportedProgram],
    model: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **how: Any,
) -> ExportedProgram:
    """A lone number stays a tensor, which may change between calls, unless the model needs its value."""
    given = _given.get({})

    def export_fixing(is_fixed: Callable[[Any], bool]) -> ExportedProgram:
        fixed = {name: value for name, value in given.items() if is_fixed(value)}
        if not fixed:
            return export_with(stock, model, args, kwargs, dynamic_shapes, **how)
        keywords = {name: fixed[name] if name in fixed else kwargs[name] for name in given}
        shapes = dynamic_shapes | tree_map(lambda _: None, fixed)
        return export_with(stock, model, args, keywords, shapes, **how)

    try:
        return export_fixing(_is_constant)
    except Exception:
        if not any(map(_is_number, given.values())):
            raise
        logger.debug("the model takes no tensor for a number among its keywords", exc_info=True)
    return export_fixing(lambda value: _is_constant(value) or _is_number(value))


def are_fixed_in(module: fx.GraphModule) -> bool:
    """Whether this call has made constants of keywords, which Torch-TensorRT's own module would not check."""
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    return bool(_given.get({})) and any(isinstance(value, int | float | str | None) for value in values)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_constant(value: Any) -> bool:
    is_plain = all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(value))
    return is_plain and not _is_number(value)
