"""Tensors and modules, and the structures that hold them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map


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


def around_calls(
    module: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> contextlib.AbstractContextManager[None]:
    """Runs each call of the module, hooks included, in a context. While exporting, no hook runs after an exception."""

    def in_context(call: Callable[[], Any]) -> Any:
        with context():
            return call()

    return wrapping_calls(module, in_context)


@contextlib.contextmanager
def wrapping_calls(module: torch.nn.Module, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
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


def assert_without_waiting(condition: torch.Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, which a CUDA graph can hold."""
    # The assert kernel takes a message of under 255 bytes, and refuses a longer one even if the condition holds.
    torch._assert_async(condition, message.encode()[:254].decode(errors="ignore"))


def remove_pre_hooks(module: torch.nn.Module, *, keep: Callable[[Any], bool]) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if not keep(hook)]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)
