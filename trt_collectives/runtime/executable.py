"""A TensorRT engine as a module, for a loop that calls it over and over.

Torch-TensorRT's module has one execution context, so it can keep neither two profiles ready nor a CUDA graph for each
batch size. It also binds every input anew in each call, and ignores a call that TensorRT refuses.
"""

import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import cuda

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.runtime import connection

# What TensorRT asks of each address.
_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True)
class Bindings:
    """Saved models hold Bindings as JSON: only add fields, with defaults."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    has_native_collectives: bool
    # Whether the shape of some output depends on data.
    needs_allocator: bool


class Engine(torch.nn.Module):
    """Returns all the engine's outputs. The next call overwrites them."""

    def __init__(self, plan: bytes, bindings: Bindings) -> None:
        super().__init__()
        self.plan, self.bindings = plan, bindings
        self.cuda_engine: Any = None
        self._contexts: dict[Hashable, _Context] = {}
        self._selected: Hashable = None
        self._outputs: dict[str, torch.Tensor] = {}

    def load(self, device: torch.device) -> None:
        trt = tensorrt.bindings()
        self.device, self._stream = device, cuda.Stream(device)
        self._runtime = trt.Runtime(upstream.LOGGER.get())
        self.cuda_engine = engine = self._runtime.deserialize_cuda_engine(self.plan)
        if engine is None:
            raise CollectiveError(
                "TensorRT cannot load the plan; its log has the reason. A plan needs the version of TensorRT and the "
                "kind of GPU that built it, so compile again on this machine"
            )
        if engine.streamable_weights_size > 0:
            engine.weight_streaming_budget_v2 = engine.get_weight_streaming_automatic_budget()
        self._config = engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if tensorrt.is_rtx():
            # TensorRT-RTX compiles kernels as it runs. The contexts share them.
            self._kernels = self._config.create_runtime_cache()
            self._config.set_runtime_cache(self._kernels)

    def select(self, key: Hashable, profile: int, activations: torch.Tensor) -> None:
        """Later calls run in the context of that key, which keeps the profile and the memory that it is first given."""
        if key not in self._contexts:
            self._contexts[key] = _Context(self, self._new_context(profile, activations))
        self._selected = key

    def drop_contexts(self) -> None:
        if self._contexts:
            torch.get_device_module(self.device).synchronize(self.device)
            self._contexts.clear()

    def forward(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        context, caller = self._contexts[self._selected], cuda.current_stream(self.device)
        context.bind(inputs)
        if caller != cuda.default_stream(self.device):
            return context.run(caller)
        # On the default stream, TensorRT would synchronize.
        self._stream.wait_stream(caller)
        try:
            return context.run(self._stream)
        finally:
            caller.wait_stream(self._stream)

    def dtype_of(self, name: str) -> torch.dtype:
        dtype: torch.dtype = upstream.DTYPE.get().try_from(self.cuda_engine.get_tensor_dtype(name)).to(torch.dtype)
        return dtype

    def memory_for(self, output: str, elements: int) -> torch.Tensor:
        """Shared among the contexts. A context with an older, smaller buffer keeps it, as its CUDA graph may need."""
        if output not in self._outputs or len(self._outputs[output]) < elements:
            # An empty output needs an address too.
            size = 1 << max(elements - 1, 0).bit_length()
            self._outputs[output] = torch.empty(size, dtype=self.dtype_of(output), device=self.device)
        return self._outputs[output]

    def _new_context(self, profile: int, activations: torch.Tensor) -> Any:
        if tensorrt.is_rtx() and upstream.ENGINES_REPLAY_GRAPHS.get()():
            self._config.cuda_graph_strategy = tensorrt.bindings().CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        context = self.cuda_engine.create_execution_context(self._config)
        _require(context is not None, "make an execution context")
        # An engine between two ops in PyTorch may have only static inputs, and so one profile.
        profile = min(profile, self.cuda_engine.num_optimization_profiles - 1)
        if profile != context.active_optimization_profile:
            _require(context.set_optimization_profile_async(profile, self._stream.cuda_stream), "select a profile")
            self._stream.synchronize()
        context.set_device_memory(activations.data_ptr(), activations.nbytes)
        if self.bindings.has_native_collectives:
            _require(connection.current().native.give_to(context, self), "take the NCCL communicator")
        return context


class _Context:
    """An execution context, and what is bound to it. Only what has changed is bound again."""

    def __init__(self, owner: Engine, context: Any) -> None:
        # No reference to the owner, so that dropping a model frees its contexts at once.
        self._context, self._engine, self._bindings = context, owner.cuda_engine, owner.bindings
        self._owner = cast(Engine, weakref.proxy(owner))
        self._tensors: dict[str, torch.Tensor] = {}
        self._allocator = _allocator_for(self._owner) if owner.bindings.needs_allocator else None
        self._aliases = {name: self._engine.get_aliased_input_tensor(name) for name in owner.bindings.outputs}

    def bind(self, inputs: Sequence[Any]) -> None:
        changed = [
            (name, value)
            for name, value in zip(self._bindings.inputs, inputs, strict=True)
            if not _is_same(value, self._tensors.get(name))
        ]
        for name, value in changed:
            self._bind_input(name, value)
        if changed:
            for name in self._bindings.outputs:
                self._bind_output(name)

    def run(self, stream: Any) -> tuple[torch.Tensor, ...]:
        _require(self._context.execute_async_v3(stream.cuda_stream), "run the engine")
        made = self._tensors if self._allocator is None else self._allocator.results
        return tuple(made[name] for name in self._bindings.outputs)

    def _bind_input(self, name: str, value: Any) -> None:
        self._tensors.pop(name, None)
        is_size = self._engine.is_shape_inference_io(name)
        dtype, device = self._owner.dtype_of(name), torch.device("cpu") if is_size else self._owner.device
        if is_size or not isinstance(value, torch.Tensor):
            # Between engines a size or a number may come as either.
            built_shape = tuple(self._engine.get_tensor_shape(name))
            value = torch.as_tensor(value).to(device, dtype, copy=True).reshape(built_shape)
        if value.dtype != dtype:
            raise CollectiveError(f"the engine's input {name} is of {dtype}, not {value.dtype}")
        if value.device != device or not value.is_contiguous() or value.storage_offset() * value.itemsize % _ALIGNMENT:
            value = value.to(device, memory_format=torch.contiguous_format, copy=True)
        shape = tuple(value.shape)
        _require(self._context.set_input_shape(name, shape), f"take the shape {list(shape)} for {name}")
        _require(self._context.set_tensor_address(name, value.data_ptr()), f"take the address of {name}")
        self._tensors[name] = value

    def _bind_output(self, name: str) -> None:
        if self._allocator is not None:
            _require(self._context.set_output_allocator(name, self._allocator), f"take an allocator for {name}")
            return
        if source := self._aliases[name]:
            self._tensors[name] = memory = self._tensors[source]
        else:
            shape = tuple(self._context.get_tensor_shape(name))
            memory = self._owner.memory_for(name, math.prod(shape))
            self._tensors[name] = memory[: math.prod(shape)].view(shape)
        _require(self._context.set_tensor_address(name, memory.data_ptr()), f"take the address of {name}")


def _is_same(value: Any, bound: torch.Tensor | None) -> bool:
    if value is bound:
        return True
    if bound is None or not isinstance(value, torch.Tensor):
        return False
    return (value.data_ptr(), value.shape, value.stride()) == (bound.data_ptr(), bound.shape, bound.stride())


def _allocator_for(owner: Engine) -> Any:
    class Allocator(tensorrt.bindings().IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.results: dict[str, torch.Tensor] = {}

        def reallocate_output_async(self, name: str, _memory: int, size: int, _alignment: int, _stream: int) -> int:
            self.results[name] = owner.memory_for(name, -(-size // owner.dtype_of(name).itemsize))
            return self.results[name].data_ptr()

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.results[name] = owner.memory_for(name, 0)[: math.prod(shape)].view(tuple(shape))

    return Allocator()


def _require(has_succeeded: bool, what: str) -> None:
    if not has_succeeded:
        raise CollectiveError(f"TensorRT refused to {what}; its log has the reason")
