"""Process groups, their store, and the calls of ``torch.distributed`` in a trace."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import _dump_fr_trace, _resolve_process_group  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d


def default_store() -> Store:
    return distributed_c10d._get_default_store()


def collectives_issued() -> int:
    """On the default group, by ``torch.distributed``. Always 0 on a backend that does not count them."""
    world: Any = default_group()
    if world._get_backend_name() == "gloo":
        # Its sequence number includes sends and receives, in which ranks differ. Its flight recorder leaves them out.
        recorded = pickle.loads(_dump_fr_trace(includeStackTraces=False)).get("entries", [])
        counts = [entry["collective_seq_id"] for entry in recorded if entry["process_group"][0] == world.group_name]
        may_have_forgotten = bool(recorded) and recorded[0]["record_id"] > 0
        if counts or not may_have_forgotten:
            return int(counts[-1]) if counts else 0
    with contextlib.suppress(RuntimeError):
        return int(world._get_sequence_number_for_group())
    return 0


def default_group() -> dist.ProcessGroup:
    return distributed_c10d._get_default_group()


def nccl_communicator_of_world() -> int | None:
    """Its address on the current device; 0 if torch has not made it yet, and None if NCCL is not the backend."""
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
    is_outsider = distributed_c10d._rank_not_in_group

    def reporting(group: Any) -> bool:
        if is_outsider(group):
            return True
        see(sys._getframe(1).f_code.co_name)
        return False

    return mock.patch.object(distributed_c10d, "_rank_not_in_group", reporting)


@contextlib.contextmanager
def allowing_autograd_collectives() -> Iterator[None]:
    """``torch.distributed.nn.functional`` refuses any trace, though it only wraps calls of ``torch.distributed``."""
    from torch.distributed.nn import functional

    # For gloo, torch spells this one as scatters.
    def all_to_all(group: Any, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dist.all_to_all(outputs, list(inputs), group=group)
        return tuple(outputs)

    with (
        mock.patch.object(functional, "_not_supported_under_compile", lambda *_, **__: None),
        mock.patch.object(functional._AlltoAll, "apply", all_to_all),
    ):
        yield


def enclosing_batch() -> object | None:
    """Stands for the call of ``batch_isend_irecv`` that this thread is in, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is dist.batch_isend_irecv.__code__), None)


def batches_without_coalescing(work_for: Callable[[object], object]) -> contextlib.AbstractContextManager[object]:
    """Under NCCL, ``batch_isend_irecv`` returns the backend's work for the batch. In this, it returns ours."""
    stock = distributed_c10d._coalescing_manager

    def manager(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[object]:
        if (batch := enclosing_batch()) is None:
            return stock(*args, **kwargs)
        return contextlib.nullcontext(SimpleNamespace(works=[work_for(batch)]))

    return mock.patch.object(distributed_c10d, "_coalescing_manager", manager)


def is_in_wait_for_tracing() -> bool:
    """In a trace, torch waits for each functional collective at once, where eager PyTorch waits at the first use."""
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    frames = {frame.f_code: frame for frame, _ in traceback.walk_stack(sys._getframe())}
    # Unless it is asked not to, DTensor waits at once in eager PyTorch too.
    if (redistribution := frames.get(redistribute_local_tensor.__code__)) and not redistribution.f_locals["async_op"]:
        return False
    return torch.distributed._functional_collectives._maybe_wrap_tensor.__code__ in frames
