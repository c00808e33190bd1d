"""Traces ``DistributedDataParallel`` as what it does in inference: at most, it broadcasts rank 0's buffers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trt_collectives.errors import CaptureError
from trt_collectives.integrations.patching import temporarily
from trt_collectives.integrations.torch.tensors import version_of


def is_wrapper(module: torch.nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) and type(module).forward is DistributedDataParallel.forward


@contextlib.contextmanager
def unwrapped(model: torch.nn.Module) -> Iterator[None]:
    """Each wrapper gets a forward that can be traced, with the signature of the one that it wraps."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if is_wrapper(module):
                stack.enter_context(temporarily(module, "forward", _forward_of(module)))
        yield


def _forward_of(wrapper: Any) -> Callable[..., Any]:
    # DDP broadcasts buffers until its first no-grad forward.
    broadcasts_buffers = wrapper.will_sync_module_buffers()
    if wrapper.mixed_precision is not None or (broadcasts_buffers and hasattr(wrapper, "buffer_hook")):
        raise CaptureError(
            "DistributedDataParallel with mixed_precision or a buffer hook cannot be captured; capture its .module"
        )
    names = [name for name, _ in wrapper.module.named_buffers() if name not in wrapper.parameters_to_ignore]

    @functools.wraps(wrapper.module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not broadcasts_buffers:
            return wrapper.module(*args, **kwargs)
        # Broadcast clones, so that a buffer which the model only reads stays a weight.
        shared = {name: wrapper.module.get_buffer(name).clone() for name in names}
        for copy in shared.values():
            dist.broadcast(copy, group=wrapper.process_group, group_src=0)
        before = {name: (copy, version_of(copy)) for name, copy in shared.items()}
        outputs = torch.func.functional_call(wrapper.module, shared, args, kwargs)
        # Batch norm updates its statistics without raising their version.
        is_training = any(module.training for module in wrapper.module.modules())
        for name, (copy, version) in before.items():
            if is_training or shared[name] is not copy or version_of(copy) != version:
                wrapper.module.get_buffer(name).copy_(shared[name])
        return outputs

    return forward
