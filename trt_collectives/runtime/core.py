"""The C++ core, as the eager ops and the engine side see it."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.kinds import EXCHANGE, REDUCTIONS, Collective
from trt_collectives.runtime import device

if TYPE_CHECKING:
    from trt_collectives import _cpp as cpp
else:

    class _LoadOnUse:
        """Lowering and the eager ops on gloo work even where the C++ module does not load."""

        def __getattr__(self, name):
            return getattr(_load(), name)

    cpp = _LoadOnUse()

__all__ = ["EagerCore", "cpp", "nccl_version", "plugin_headers_version"]

_NCCL_DTYPES = {
    getattr(torch, name): name
    for name in [
        "bool",
        "int8",
        "uint8",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
    ]
}


@functools.cache
def _load() -> object:
    try:
        return importlib.import_module("trt_collectives._cpp")
    except ImportError as error:
        raise CollectiveError(f"the C++ module does not load ({error}); reinstall trt_collectives") from error


def _version(code: int) -> tuple[int, int, int]:
    return code // 10000, code // 100 % 100, code % 100


def nccl_version() -> tuple[int, int, int]:
    return _version(cpp.nccl_version())


def plugin_headers_version() -> tuple[int, int, int] | None:
    """The TensorRT that the plugins were built for; None if they were not built."""
    code = cpp.tensorrt_version()
    return _version(code) if code else None


class EagerCore:
    """Runs the eager ops of a connected group on our communicator."""

    def takes(self, call: Collective, inputs: Sequence[torch.Tensor]) -> bool:
        # From the arguments alone, so that all ranks choose alike.
        is_known = not call.kind.reduces or (
            call.reduction in REDUCTIONS and all(x.dtype in _NCCL_DTYPES for x in inputs)
        )
        is_connected = call.kind is not EXCHANGE or cpp.carries_exchanges()
        return is_known and is_connected and all(map(device.holds, inputs))

    def run(
        self, call: Collective, inputs: Sequence[torch.Tensor], extras: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        if any(extra.device != inputs[0].device for extra in extras):
            raise CollectiveError(f"the tensors of an epilogue must be on the sum's device, {inputs[0].device}")
        # A wait needs only the shapes of its inputs, and a start has no results.
        sources = inputs if call.phase == "wait" else list(map(_in_plain_memory, inputs))
        extras = list(map(_in_plain_memory, extras))
        results = [inputs[i].new_empty(call.result_shape(inputs[i].shape)) for i in call.result_sources(len(inputs))]
        addresses = [result.data_ptr() for result in results]
        # Those without a result come first.
        addresses = [0] * (len(inputs) - len(addresses)) + addresses
        operands = []
        for source, address in zip(sources, addresses[: len(inputs)], strict=True):
            rows, *row_shape = source.shape or (1,)
            dtype, width = (_NCCL_DTYPES[source.dtype], 1) if call.kind.reduces else ("uint8", source.dtype.itemsize)
            operands.append((source.data_ptr(), address, dtype, rows, math.prod(row_shape) * width))
        cpp.launch(
            operands,
            device.stream_for(inputs[0]),
            width=inputs[0].shape[-1] if inputs[0].dim() else 1,
            extras=[(x.data_ptr(), str(x.dtype).removeprefix("torch."), x.numel()) for x in extras],
            kept=addresses[len(inputs) :],
            **call.fields(),
        )
        return results


def _in_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()
