"""What each dtype can do. A collective of one that is not listed runs between engines.

Three traits have a counterpart in C++. NCCL needs a member of ``DType`` in csrc/core/collective.h, with its name and
size in collective.cpp and its NCCL type in communicator.cpp. PLUGIN needs a case in csrc/plugins/base.cpp, and FLOAT
one wherever csrc/kernels names ``DType::BFloat16``.
"""

import enum

import torch


class Trait(enum.Flag):
    # Our communicator reduces it.
    NCCL = enum.auto()
    # Each emitter's layer takes it. What the native one takes, any TensorRT layer can compute on.
    PLUGIN = enum.auto()
    NATIVE = enum.auto()
    # An engine can make the placeholder that stands for a received tensor.
    P2P = enum.auto()
    # Every TensorRT takes a constant of it.
    CONSTANT = enum.auto()
    # Models compute in it, and so do our kernels and NCCL's symmetric ones.
    FLOAT = enum.auto()
    # In an engine's collectives it travels as int32.
    WIDENED = enum.auto()
    # It travels as int32 in the native all-to-all and broadcast, which the builder otherwise fails on.
    WIDENED_IN_NATIVE = enum.auto()
    # TensorRT only reshapes, joins or dequantizes it.
    STORAGE_ONLY = enum.auto()
    # TensorRT allows it only in an engine's own inputs and outputs.
    ONLY_AT_EDGES = enum.auto()
    # Torch-TensorRT's C++ runtime cannot bind it.
    NOT_IN_CPP_RUNTIME = enum.auto()


_IN_ENGINES = Trait.NCCL | Trait.PLUGIN | Trait.NATIVE
_ORDINARY = _IN_ENGINES | Trait.P2P | Trait.CONSTANT
_TRAITS = {
    torch.float32: _ORDINARY | Trait.FLOAT,
    torch.float16: _ORDINARY | Trait.FLOAT,
    torch.bfloat16: _ORDINARY | Trait.FLOAT,
    torch.float64: Trait.NCCL,
    torch.float8_e4m3fn: Trait.NCCL | Trait.PLUGIN | Trait.STORAGE_ONLY | Trait.NOT_IN_CPP_RUNTIME,
    torch.float8_e5m2: Trait.NCCL,
    torch.int8: _IN_ENGINES | Trait.P2P | Trait.WIDENED_IN_NATIVE,
    torch.int32: _ORDINARY,
    torch.int64: _ORDINARY | Trait.WIDENED_IN_NATIVE,
    torch.uint8: _IN_ENGINES | Trait.WIDENED | Trait.ONLY_AT_EDGES | Trait.NOT_IN_CPP_RUNTIME,
    torch.uint32: Trait.NCCL,
    torch.uint64: Trait.NCCL,
    torch.bool: _ORDINARY | Trait.WIDENED,
}


def dtypes_with(trait: Trait) -> tuple[torch.dtype, ...]:
    """The dtypes that have the trait, or any of several."""
    return tuple(dtype for dtype, traits in _TRAITS.items() if traits & trait)


FP8 = torch.float8_e4m3fn
FLOATS = dtypes_with(Trait.FLOAT)
WIDENED = dtypes_with(Trait.WIDENED)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
