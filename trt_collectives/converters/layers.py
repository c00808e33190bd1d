"""The ordinary TensorRT layers that the converters are made of."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trt_collectives.graph.shapes import dtype_of
from trt_collectives.integrations import tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.ops.dtypes import Trait, dtypes_with

trt = tensorrt.bindings()
# A tensorrt.ITensor.
Tensor = Any


class Layers:
    """Adds the layers of one node. Their names are stable, since refit finds weights by name."""

    def __init__(self, ctx: Any, name: str) -> None:
        self.ctx, self.network = ctx, ctx.net
        self._names = (f"{name}_{index}" for index in itertools.count())

    def named(self, layer: Any) -> Any:
        if layer is None:
            raise RuntimeError(f"TensorRT refused layer {next(self._names)}; its log has the reason")
        layer.name = f"[{layer.type.name}]-[trt_collectives]-[{next(self._names)}]"
        return layer

    def output(self, layer: Any) -> Tensor:
        return self.named(layer).get_output(0)

    def tensor(self, value: Any) -> Tensor:
        """A network tensor, from one or from a weight."""
        return upstream.TO_TRT_TENSOR.get()(self.ctx, value, next(self._names))

    def as_traced(self, value: Any, node: object) -> Any:
        """Converters may give another dtype than the trace has, such as int32 for the indices of ``argmax``."""
        if isinstance(value, list | tuple) and isinstance(node, list | tuple):
            return [self.as_traced(*pair) for pair in zip(value, node, strict=True)]
        # Torch-TensorRT truncates what TensorRT has no dtype for.
        if (dtype := dtype_of(node)) not in dtypes_with(Trait.NATIVE):
            return value
        if isinstance(value, trt.ITensor):
            return self.cast(value, upstream.DTYPE.get().try_from(dtype).to(trt.DataType))
        with unset_fake_temporarily():
            constant = torch.as_tensor(value, device=getattr(value, "device", "cpu"))
            return value if constant.dtype == dtype else constant.to(dtype)

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The layers that Torch-TensorRT makes of an aten op."""
        convert = upstream.CONVERTER_TABLE.get()[op][0].converter_implementation
        return convert(self.ctx, op, args, kwargs, next(self._names))

    def shape(self, tensor: Tensor) -> list[Any]:
        """Numbers for the static sizes, and tensors for the others."""
        size_of = torch.ops.aten.sym_size.int
        return [size if size >= 0 else self.call(size_of, tensor, dim) for dim, size in enumerate(tensor.shape)]

    def constant(self, value: float, dtype: torch.dtype, rank: int) -> Tensor:
        with unset_fake_temporarily():
            return self.tensor(torch.full((1,) * rank, value, dtype=dtype, device="cpu"))

    def scalar_like(self, tensor: Tensor, value: float) -> Tensor:
        return self.cast(self.constant(value, torch.float32, len(tensor.shape)), tensor.dtype)

    def size(self, size: Tensor | int) -> Tensor:
        """As one int32."""
        if isinstance(size, int):
            return self.constant(size, torch.int32, 1)
        return self.reshape(self.cast(size, trt.int32), (1,))

    def zeros(self, sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """``sizes`` are numbers, or tensors of one element."""
        if dtype == torch.int8:
            # Some releases of TensorRT take an int8 constant for quantized, and allow it only before a few layers.
            return self.cast(self.zeros(sizes, torch.int32), trt.int8)
        rank = len(sizes)
        zero = self.constant(0, dtype, rank)
        if rank == 0:
            return zero
        layer = self.named(self.network.add_slice(zero, (0,) * rank, (1,) * rank, (0,) * rank))
        if all(isinstance(size, int) for size in sizes):
            layer.shape = sizes
        else:
            layer.set_input(2, self.output(self.network.add_concatenation(list(map(self.size, sizes)))))
        return layer.get_output(0)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        # uint8 converts only to and from floats.
        if trt.uint8 in (tensor.dtype, dtype) and trt.float32 not in (tensor.dtype, dtype):
            tensor = self.cast(tensor, trt.float32)
        return self.output(self.network.add_cast(tensor, dtype))

    def reshape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        layer = self.named(self.network.add_shuffle(tensor))
        layer.reshape_dims = shape
        return layer.get_output(0)

    def elementwise(self, operation: str, first: Tensor, second: Tensor) -> Tensor:
        return self.output(self.network.add_elementwise(first, second, getattr(trt.ElementWiseOperation, operation)))

    def select(self, condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return self.output(self.network.add_select(condition, first, second))

    def reduce(self, operation: str, tensor: Tensor, *, axis: int, keep: bool = True) -> Tensor:
        return self.output(self.network.add_reduce(tensor, getattr(trt.ReduceOperation, operation), 1 << axis, keep))

    def matmul(self, first: Tensor, second: Tensor, *, transpose_second: bool = False) -> Tensor:
        """As Torch-TensorRT makes one, so that it accumulates as the others do."""
        operations = trt.MatrixOperation.NONE, getattr(trt.MatrixOperation, "TRANSPOSE" if transpose_second else "NONE")
        return upstream.EMIT_MATMUL.get()(self.ctx, "matmul", None, next(self._names), first, second, *operations)

    def token_after(self, tensor: Tensor) -> Tensor:
        """One float that cannot be computed before the tensor is: its first element, or 0 if it has none."""
        rank = len(tensor.shape)
        tensor = self.cast(tensor, trt.float32)
        if rank > 0:
            first = self.named(self.network.add_slice(tensor, (0,) * rank, (1,) * rank, (1,) * rank))
            first.mode = trt.SampleMode.FILL
            tensor = first.get_output(0)
        return self.reshape(tensor, (1,))

    def tie(self, tensor: Tensor, token: Tensor) -> Tensor:
        """The tensor's exact values, computed after the token, whatever that holds."""
        zero = self.constant(0, torch.float32, 1)
        # Always false, even for NaN; but unlike a select between equals, not an identity that a compiler removes.
        never = self.elementwise("AND", self.elementwise("GREATER", token, zero), self.elementwise("LESS", token, zero))
        arithmetic = trt.int32 if tensor.dtype in (trt.bool, trt.int8, trt.uint8) else tensor.dtype
        offset = self.reshape(self.cast(never, arithmetic), (1,) * len(tensor.shape))
        # Subtracting zero keeps the sign of -0.0, which adding would not.
        return self.cast(self.elementwise("SUB", self.cast(tensor, arithmetic), offset), tensor.dtype)
