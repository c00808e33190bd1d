"""Lets a model whose weights are tensor subclasses, as torchao's are, be exported with the plain tensors inside."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trt_collectives.integrations.torch.tensors import around_calls, tensor_tables


def is_wrapper(tensor: object) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, DTensor)


@contextlib.contextmanager
def with_inner_tensors(model: torch.nn.Module) -> Iterator[None]:
    """Export sees ``weight_qdata`` and ``weight_scale``, say, and forward sees a ``weight`` around them."""
    builders: list[tuple[dict[str, Any], str, Callable[[], torch.Tensor]]] = []

    @contextlib.contextmanager
    def rebuilt() -> Iterator[None]:
        for table, name, build in builders:
            table[name] = build()
        try:
            yield
        finally:
            for table, name, _ in builders:
                table[name] = None

    with contextlib.ExitStack() as stack:
        for table in (table for module in model.modules() for table in tensor_tables(module)):
            for name, value in [item for item in table.items() if is_wrapper(item[1])]:
                stack.callback(table.__setitem__, name, value)
                builders.append((table, name, _flatten(value, table, name, stack)))
                table[name] = None
        stack.enter_context(around_calls(model, rebuilt) if builders else contextlib.nullcontext())
        yield


def _flatten(wrapper: Any, table: dict[str, Any], name: str, stack: contextlib.ExitStack) -> Callable[[], torch.Tensor]:
    """Puts the inner tensors into the table. Returns what builds the wrapper from whatever is there by then."""
    attributes, context = wrapper.__tensor_flatten__()
    parts: dict[str, Callable[[], torch.Tensor]] = {}
    for attribute in attributes:
        inner, key = getattr(wrapper, attribute), f"{name}_{attribute}"
        if is_wrapper(inner):
            parts[attribute] = _flatten(inner, table, key, stack)
        else:
            table[key] = torch.nn.Parameter(inner.detach(), requires_grad=False)
            stack.callback(table.pop, key)
            parts[attribute] = functools.partial(table.__getitem__, key)

    def build() -> torch.Tensor:
        inner = {attribute: part() for attribute, part in parts.items()}
        built: torch.Tensor = type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
        return built

    return build
