"""Tensors and modules, and the structures that hold them."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_with_path as tree_map_with_path

Table = TypeVar("Table", bound=dict[str, Any])


def local_tensor(distributed: Any) -> torch.Tensor:
    return cast(torch.Tensor, distributed._local_tensor)


def with_local_tensor(distributed: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor laid out like ``distributed``."""
    return cast(torch.Tensor, type(distributed)(local, distributed._spec, requires_grad=False))


def set_local_tensor(distributed: Any, local: torch.Tensor) -> None:
    """Replaces a DTensor's shard in place, even by one on another device."""
    distributed.data = with_local_tensor(distributed, local)
    distributed._local_tensor = local


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, module.__dict__]


def table_with(module: torch.nn.Module, name: str) -> dict[str, Any]:
    return next((table for table in (module._modules, *tensor_tables(module)) if name in table), vars(module))


def replace_buffers(module: torch.nn.Module, kind: Callable[[dict[str, Any]], Table]) -> Table:
    """Gives the module another kind of table for the same buffers."""
    vars(module)["_buffers"] = table = kind(dict(module._buffers.items()))
    return table


def around_calls(
    module: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> contextlib.AbstractContextManager[None]:
    """Runs each call of the module, hooks included, in a context. While exporting, no hook runs after an exception."""

    def in_context(call: Callable[[], Any]) -> Any:
        with context():
            return call()

    return wrapping_calls(module, in_context)


@contextlib.contextmanager
def wrapping_calls(module: torch.nn.Module, wrapper: Callable[[functools.partial[Any]], Any]) -> Iterator[None]:
    """Each call of the module goes to ``wrapper``, which gets a function that makes it."""
    outer = vars(module).get("_call_impl")
    call: Callable[..., Any] = module._call_impl
    vars(module)["_call_impl"] = lambda *args, **kwargs: wrapper(functools.partial(call, *args, **kwargs))
    try:
        yield
    finally:
        del vars(module)["_call_impl"]
        if outer is not None:
            vars(module)["_call_impl"] = outer


def version_of(tensor: torch.Tensor) -> int:
    """The version counter, which each in-place write increments."""
    return tensor._version


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.untyped_storage()._cdata == second.untyped_storage()._cdata)


def storage_of(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor, for as long as one lives."""
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def is_contiguous_as_traced(tensor: torch.Tensor) -> bool:
    """For the example's sizes, with no guard on them."""
    sizes, strides = (
        [x.node.hint if isinstance(x, torch.SymInt) else x for x in xs] for xs in (tensor.shape, tensor.stride())
    )
    steps = (math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
    return 0 in sizes or all(
        size == 1 or stride == step for size, stride, step in zip(sizes, strides, steps, strict=True)
    )


def holders_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Counts that rise when anyone else takes the tensor or a view of it."""
    return sys.getrefcount(tensor), cast(Any, tensor)._use_count(), torch._C._storage_Use_Count(storage_of(tensor))


def is_being_captured(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is recording what the current stream does with it."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def assert_without_waiting(condition: torch.Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, which a CUDA graph can hold."""
    # The assert kernel takes a message of under 255 bytes, and refuses a longer one even if the condition holds.
    torch._assert_async(condition, message.encode()[:254].decode(errors="ignore"))


def remove_pre_hooks(module: torch.nn.Module, *, keep: Callable[[Any], bool]) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if not keep(hook)]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)
