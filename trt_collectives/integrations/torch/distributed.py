"""Process groups, their store, and the calls of ``torch.distributed`` in a trace."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch._C._distributed_c10d import FileStore, _resolve_process_group
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.distributed import distributed_c10d

from trt_collectives.integrations import patches


def default_store() -> Store:
    return distributed_c10d._get_default_store()


def is_in_a_file(store: Store) -> bool:
    return isinstance(getattr(store, "_underlying_non_prefix_store", store), FileStore)


def default_group() -> dist.ProcessGroup:
    return distributed_c10d._get_default_group()


def nccl_communicator_of_world() -> int | None:
    """The communicator's address on the current device; 0 if not made yet, None if NCCL is not the backend."""
    world = default_group()
    backend: Any = world._get_backend(torch.device("cuda")) if "cuda" in device_types(world) else None
    return int(backend._comm_ptr()) if hasattr(backend, "_comm_ptr") else None


def process_groups() -> Mapping[dist.ProcessGroup, Mapping[int, int]]:
    """This rank's live groups in the order of their creation, each with its global ranks as keys."""
    world = distributed_c10d._world
    return {group: ranks for group, ranks in world.pg_group_ranks.items() if group in world.pg_map}


def process_group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(cast(Any, name))


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def seeing_c10d_calls(see: Callable[[str], None]) -> contextlib.AbstractContextManager[object]:
    """Reports each function of ``torch.distributed`` by name, as it begins by finding that this rank is a member."""

    def reporting(is_outsider: Callable[[Any], bool], group: Any) -> bool:
        if is_outsider(group):
            return True
        see(sys._getframe(2).f_code.co_name)
        return False

    return patches.MEMBERSHIP_TEST.wrapped(reporting)


@contextlib.contextmanager
def allowing_autograd_collectives() -> Iterator[None]:
    def all_to_all(group: Any, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dist.all_to_all(outputs, list(inputs), group=group)
        return tuple(outputs)

    with (
        patches.AUTOGRAD_REFUSAL.wrapped(lambda *_, **__: None),
        patches.AUTOGRAD_ALL_TO_ALL.replaced(lambda _: all_to_all),
    ):
        yield


def enclosing_batch() -> object | None:
    """Stands for the call of ``batch_isend_irecv`` that this thread is in, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is dist.batch_isend_irecv.__code__), None)


def batches_without_coalescing(work_for: Callable[[object], object]) -> contextlib.AbstractContextManager[object]:
    """Under NCCL, ``batch_isend_irecv`` returns the backend's work for the batch. Here it returns ours."""

    def manager(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (batch := enclosing_batch()) is None:
            return stock(*args, **kwargs)
        return contextlib.nullcontext(SimpleNamespace(works=[work_for(batch)]))

    return patches.COALESCING.wrapped(manager)


def is_in_wait_for_tracing() -> bool:
    """In a trace, torch waits for each functional collective at once, where eager PyTorch waits at the first use."""
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    frames = {frame.f_code: frame for frame, _ in traceback.walk_stack(sys._getframe())}
    # Unless it is asked not to, DTensor waits at once in eager PyTorch too.
    if (redistribution := frames.get(redistribute_local_tensor.__code__)) and not redistribution.f_locals["async_op"]:
        return False
    return torch.distributed._functional_collectives._maybe_wrap_tensor.__code__ in frames
