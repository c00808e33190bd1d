"""TensorRT's runtime, engine, execution context and refitter, as NvInferRuntime.h describes them, over the executor."""

import ctypes
import functools
import logging
import math
import operator
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support import fake_gpu, plan_trailer, torch_nccl
from tests.support.collective_layers import spoil
from tests.support.executor import Executor, on_stream
from tests.support.layers import DTYPES, trt
from tests.support.network import Network
from tests.support.weights import content_of

logger = logging.getLogger("tensorrt")


def _tensor_at(address, shape, dtype):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)


def _refuse(reason):
    """TensorRT logs a misuse and returns false."""
    logger.error(reason)
    return False


class Runtime:
    """Loads the plans that were built on the fakes, by any process."""

    def __init__(self, _logger):
        pass

    def deserialize_cuda_engine(self, plan):
        parts = plan_trailer.unpack(plan := bytes(plan))
        return parts and CudaEngine(plan, *parts)


class CudaEngine:
    streamable_weights_size = 0
    device_memory_size_v2 = 1024

    def __init__(self, plan, real_plan, description):
        self._plan, self.real_plan, self.description = plan, real_plan, description
        self.inputs, self.outputs = ({x["name"]: x for x in description[side]} for side in ("inputs", "outputs"))
        self._tensors = self.inputs | self.outputs
        inputs, outputs = ({x["tensor"]: name for name, x in side.items()} for side in (self.inputs, self.outputs))
        # The input whose memory each such output must share.
        updates = [layer for layer in description["layers"] if layer["kind"] == "KV_CACHE_UPDATE"]
        self.aliases = {outputs[layer["outputs"][0]]: inputs[layer["inputs"][0]] for layer in updates}

    @functools.cached_property
    def executor(self):
        return Executor(Network(self.description), is_refittable=self.description["is_refittable"])

    def replace_weights(self, weights):
        self.executor.network.replace_weights(weights)
        self._plan = None

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, self._tensors[name]["dtype"])

    def get_tensor_shape(self, name):
        return tuple(self._tensors[name]["shape"])

    @property
    def num_optimization_profiles(self):
        return len(self.description["profiles"])

    def get_tensor_profile_shape(self, name, index):
        return list(map(tuple, self.description["profiles"][index][name]))

    def is_shape_inference_io(self, name):
        return name in self.inputs and self.inputs[name]["is_shape_tensor"]

    def get_aliased_input_tensor(self, name):
        return self.aliases.get(name)

    def create_runtime_config(self):
        return mock.Mock()

    def create_serialization_config(self):
        return mock.Mock()

    def create_execution_context(self, config):
        self.executor.rebuild_context()
        user_managed = mock.call(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        is_user_managed = config.set_execution_context_allocation_strategy.call_args == user_managed
        return ExecutionContext(self, None if is_user_managed else torch.empty(0, dtype=torch.uint8))

    def serialize(self):
        return self._plan or plan_trailer.pack(self.real_plan, self.description)

    def serialize_with_config(self, _config):
        return self.serialize()


class ExecutionContext:
    profiler = None

    def __init__(self, engine, activations):
        self._engine, self._communicator, self._activations = engine, None, activations
        # Counts those of profile and shape. A graph is valid only for the state in which it was captured.
        self.changes, self._changes_at_last_run = 0, None
        self._begin_profile(0)
        self._addresses, self._shape_values, self._allocators, self._inferred = {}, {}, {}, {}

    def set_optimization_profile_async(self, index, _stream):
        self._begin_profile(index)
        return True

    def _begin_profile(self, index):
        """Dynamic shapes must be set again after it."""
        shapes = {name: self._engine.get_tensor_shape(name) for name in self._engine.inputs}
        self._shapes = {name: shape for name, shape in shapes.items() if -1 not in shape}
        self.active_optimization_profile, self.changes = index, self.changes + 1

    def set_input_shape(self, name, shape):
        least, _, greatest = self._engine.get_tensor_profile_shape(name, self.active_optimization_profile)
        shape = tuple(map(operator.index, shape))
        self.changes += shape != self._shapes.get(name)
        if len(shape) != len(least) or not all(map(operator.le, (*least, *shape), (*shape, *greatest))):
            self._shapes.pop(name, None)
            return _refuse(f"the shape {shape} of {name} is not between {least} and {greatest}")
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        if self._engine.is_shape_inference_io(name):
            # Torch-TensorRT frees this memory before it enqueues.
            self._shape_values[name] = self._bound(name, self._shapes[name]).clone()
        return True

    def set_device_memory(self, address, size):
        if size < self._engine.device_memory_size_v2:
            _refuse(f"{size} bytes are too few for the engine's activations")
        else:
            self._activations = _tensor_at(address, (size,), torch.uint8)

    def set_communicator(self, capsule):
        if self._communicator is not None:
            return _refuse("the context has a communicator already")
        self._communicator = torch_nccl.communicator_in(capsule)
        self._communicator.contexts.add(self)
        return True

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def infer_shapes(self):
        return [name for name in self._engine.inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        declared = self._engine.get_tensor_shape(name)
        if name in self._engine.inputs or -1 not in declared or self.infer_shapes():
            return self._shapes.get(name, declared)
        # Export asks under a fake mode.
        with _disable_current_modes():
            key = repr((self._shapes, self._shape_values))
            if key not in self._inferred:
                inputs = self._inputs(lambda name, shape: torch.zeros(shape, dtype=self._dtype(name)))
                shapes = self._engine.executor.output_shapes(inputs)
                self._inferred[key] = dict(zip(self._engine.outputs, shapes, strict=True))
        return self._inferred[key][name]

    def execute_async_v3(self, stream):
        if unknown := self.infer_shapes():
            return self._leave_unwritten(f"the shapes of {unknown} are not set")
        if self._activations is None:
            return self._leave_unwritten("the context was made without device memory, and has been given none")
        if self._communicator is None and any(step.kind == "DIST_COLLECTIVE" for step in self._engine.executor.steps):
            return self._leave_unwritten("the engine has collective layers, but the context has no communicator")
        for name, allocator in self._allocators.items():
            shape = self.get_tensor_shape(name)
            size = max(1, math.prod(shape)) * self._dtype(name).itemsize
            self._addresses[name] = allocator.reallocate_output_async(name, 0, size, 256, stream)
            allocator.notify_shape(name, shape)
        # Even an empty output needs an address.
        if unbound := [name for name in self._engine.outputs if not self._addresses.get(name)]:
            return self._leave_unwritten(f"neither an address nor an allocator is set for the outputs {unbound}")
        for output, source in self._engine.aliases.items():
            if self._addresses[output] != self._addresses[source]:
                return self._leave_unwritten(f"the output {output} does not have the address of the cache {source}")

        if graph := fake_gpu.Graph.capturing:
            assert self._changes_at_last_run == self.changes, "TensorRT needs a run with these shapes before a capture"
            graph.conditions.append(lambda changes=self.changes: self.changes == changes)
        self._changes_at_last_run = self.changes

        has_succeeded, results = self._engine.executor.run(self._inputs(self._bound))
        for name, result in zip(self._engine.outputs, results, strict=True):
            output = self._bound(name, self.get_tensor_shape(name))
            assert output.shape == result.shape, f"TensorRT and the executor differ in the shape of {name}"
            if name not in self._engine.aliases:
                on_stream(functools.partial(output.copy_, result))
        return has_succeeded

    def _leave_unwritten(self, reason):
        """Fresh memory may hold the right values by chance."""
        inputs = {self._addresses.get(name) for name in self._engine.inputs}
        for name in self._engine.outputs:
            if self._addresses.get(name) not in {None, 0, *inputs} and -1 not in self.get_tensor_shape(name):
                spoil(self._bound(name, self.get_tensor_shape(name)))
        return _refuse(reason)

    def _inputs(self, make):
        return [
            self._shape_values[name] if name in self._shape_values else make(name, self._shapes[name])
            for name in self._engine.inputs
        ]

    def _dtype(self, name):
        return DTYPES[self._engine.get_tensor_dtype(name)]

    def _bound(self, name, shape):
        return _tensor_at(self._addresses[name], shape, self._dtype(name))


class Refitter:
    def __init__(self, engine, _logger):
        assert engine.description["is_refittable"], "the engine was built without a refit flag"
        self._engine, self._given = engine, {}
        self._present = {step.weights_name: step.function() for step in engine.executor.refittable}

    def get_all_weights(self):
        return list(self._present)

    def set_named_weights(self, name, weights, _location):
        present = self._present.get(name)
        if present is None or (present.dtype, present.numel()) != (DTYPES[weights.dtype], weights.size):
            return _refuse(f"the engine has no weights named {name} of this type and count")
        self._given[name] = content_of(weights)
        return True

    def refit_cuda_engine(self):
        self._engine.replace_weights(self._given)
        return True
