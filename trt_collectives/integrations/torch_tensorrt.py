"""Every private name of Torch-TensorRT that the package uses."""

from __future__ import annotations

import base64
import contextlib
import copy
import ctypes
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.runtime import device


class Name(NamedTuple):
    """A name in a module of ``torch_tensorrt``, or in a class there."""

    module: str
    path: str

    def get(self) -> Any:
        return getattr(*self._locate())

    def wrapped(self, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        """For a while, calls go to ``wrapper(original, *args, **kwargs)``."""
        original = self.get()

        @functools.wraps(original, updated=())
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return self.replaced(replacement)

    def replaced(self, value: object) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(*self._locate(), value)

    def _locate(self) -> tuple[object, str]:
        *parents, leaf = self.path.split(".")
        try:
            module = importlib.import_module(f".{self.module}", "torch_tensorrt")
            owner = functools.reduce(getattr, parents, module)
            getattr(owner, leaf)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"this Torch-TensorRT has no torch_tensorrt.{self.module}.{self.path}, which trt_collectives needs; "
                "install Torch-TensorRT 2.14"
            ) from error
        return owner, leaf


# Hooks. Each module imports these functions by name, so each has its own.
EXPORT = Name("dynamo._tracer", "export")
PRE_LOWERING = Name("dynamo._compiler", "pre_export_lowering")
POST_LOWERING = Name("dynamo._compiler", "post_lowering")
COMPILE_MODULE = Name("dynamo._compiler", "compile_module")
BACKEND_POST_LOWERING = Name("dynamo.backend.backends", "post_lowering")
BACKEND_COMPILE_MODULE = Name("dynamo.backend.backends", "compile_module")
REFIT_PRE_LOWERING = Name("dynamo._refit", "pre_export_lowering")
REFIT_POST_LOWERING = Name("dynamo._refit", "post_lowering")

# On the way from a model to its graph.
EXAMPLE_INPUTS = Name("dynamo._tracer", "get_torch_inputs")
DYNAMIC_SHAPES_OF_ARGS = Name("dynamo._tracer", "get_dynamic_shapes_args")
DYNAMIC_SHAPES_OF_INPUT = Name("dynamo._tracer", "get_dynamic_shapes")
BACKEND = Name("dynamo.backend.backends", "aot_torch_tensorrt_aten_backend")
BACKENDS_AUTOGRAD = Name("dynamo.backend.backends", "aot_autograd")
CLONE_INPUTS = Name("dynamo.backend.backends", "repair_input_aliasing")
OPS_THAT_BACKEND_DROPS = Name("dynamo.lowering.passes.fold_get_attr_item_calls", "_IDENTITY_FUNCTIONS")
LIFT_BUFFERS = Name("dynamo._compiler", "lift_mutated_buffers")
OFFLOAD = Name("dynamo._compiler", "deallocate_module")
CLASSIFY_FOR_AUTOCAST = Name("dynamo.lowering.passes.nodeclassifier", "NodeClassifier.run")

# Other entry points.
FEATURES = Name("", "ENABLED_FEATURES")
SAVE = Name("", "save")
PROGRAM_WITHOUT_RETRACING = Name("dynamo._exporter", "ExportedProgram")
VERIFY_REFIT = Name("dynamo._refit", "check_module_output")
COPYING_IN_REFIT = Name("dynamo._refit", "copy")
OUTPUTS_ARE_EQUAL = Name("dynamo.utils", "check_output_equal")
WHOLE_MODULE_CUDA_GRAPH = Name(
    "dynamo.runtime._CudaGraphsTorchTensorRTModule", "CudaGraphsTorchTensorRTModule.__init__"
)
DECIDE_ON_REFIT = Name("", "MutableTorchTensorRTModule.update_refit_condition")
BUILD_BARE_ENGINE = Name("dynamo._compiler", "interpret_module_to_result")
CONVERT_TO_ENGINE = (
    Name("dynamo", "convert_exported_program_to_serialized_trt_engine"),
    Name("_compile", "dynamo_convert_exported_program_to_serialized_trt_engine"),
)
# Only where FEATURES has that frontend.
TORCHSCRIPT_COMPILERS = (
    Name("ts", "compile"),
    Name("ts", "convert_method_to_trt_engine"),
    Name("_compile", "torchscript_compile"),
    Name("_compile", "ts_convert_method_to_trt_engine"),
)

# The ways into the compiler. The first calls the next two, and is itself bypassed if it was imported before ``enable``.
COMPILE = Name("", "compile")
TRACE_IN_COMPILE = Name("_compile", "dynamo_trace")
DYNAMO_COMPILE_IN_COMPILE = Name("_compile", "dynamo_compile")
DYNAMO_COMPILE = Name("dynamo", "compile")

# Conversion.
REGISTER_CONVERTER = Name("dynamo.conversion._ConverterRegistry", "dynamo_tensorrt_converter")
CONVERTERS = Name("dynamo.conversion._ConverterRegistry", "DYNAMO_CONVERTERS")
HAS_CONVERTER = Name("dynamo.conversion._ConverterRegistry", "ConverterRegistry.__contains__")
CONVERTER_TABLE = Name("dynamo.conversion._ConverterRegistry", "DYNAMO_ATEN_CONVERTERS")
OPERATOR_SUPPORT = Name("dynamo.partitioning._adjacency_partitioner", "OpSupportTester")
DTYPE = Name("", "dtype")
TO_TRT_TENSOR = Name("dynamo.conversion.converter_utils", "get_trt_tensor")
EMIT_MATMUL = Name("dynamo.conversion.impl.matmul", "matrix_multiply")
EMIT_CACHE_UPDATE = Name("dynamo.conversion.impl.slice_scatter", "emit_kv_cache_update_layer")
NEEDS_OUTPUT_ALLOCATOR = Name(
    "dynamo.partitioning._global_partitioner", "TorchTensorRTOperatorSupport._requires_output_allocator"
)
LOAD_TORCHS_NCCL = Name("distributed._nccl_utils", "setup_nccl_for_torch_tensorrt")
CREATE_TORCHS_COMMUNICATOR = Name("distributed._nccl_utils", "initialize_nccl_comm")

RANGES_OF_INPUTS = Name("dynamo._compiler", "_build_user_symbol_bounds")
EXAMPLES_TO_TRUNCATE = Name("dynamo.conversion.truncate_double", "get_torch_inputs")
EXAMPLE_OF_INPUT = Name("_Input", "Input.example_tensor")
CONSTRUCT_NETWORK = Name("dynamo.conversion._TRTInterpreter", "TRTInterpreter._construct_trt_network_def")
MARK_OUTPUTS = Name("dynamo.conversion._TRTInterpreter", "TRTInterpreter.output")

# The runtime.
LOGGER = Name("logging", "TRT_LOGGER")
FIELDS_OF_AN_ENGINE = Name("dynamo.runtime._serialized_engine_layout", "SerializedInfoIndex")
CONTEXT_STATE = Name("distributed._distributed", "_state")
ENGINES_REPLAY_GRAPHS = Name("runtime._cudagraphs", "get_cudagraphs_mode")
PYTHON_ENGINES_OUTPUTS = Name("dynamo.runtime._TRTEngine", "TRTEngine.create_output_tensors")
USE_ALLOCATOR = Name("dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.set_use_output_allocator")
DROP_PYTHONS_CONTEXT = Name("dynamo.runtime._TRTEngine", "TRTEngine.invalidate_context")
DISABLE_PROFILING = Name("dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.disable_profiling")
ALLOCATE_DYNAMICALLY = Name(
    "dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.use_dynamically_allocated_resources"
)
PYTHON_ENGINES_DIST = Name("dynamo.runtime._TRTEngine", "dist")

# What touches the driver while compiling.
DEVICE_TO = Name("_Device", "Device.to")
BUILDER_CONFIG = Name("dynamo.conversion._TRTInterpreter", "TRTInterpreter._populate_trt_builder_config")
TRT_RUNTIME = Name("dynamo.conversion._TRTInterpreter", "trt.Runtime")
SET_UP_ENGINE = Name("dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.setup_engine")
DISOWN_OUTPUTS = Name("dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.set_output_tensors_as_unowned")

# In a node's meta: its converter must not write to the first operand in place.
NO_ALIAS = "_trt_no_kv_alias"

NAMES = [value for value in list(globals().values()) if isinstance(value, Name)]


def operator_support(settings: Any) -> Any:
    """The partitioner's own test of a node."""
    tester = OPERATOR_SUPPORT.get()
    # From 2.15, it takes torch_executed_modules too.
    names = {"torch_executed_ops", "torch_executed_modules"} & inspect.signature(tester).parameters.keys()
    return tester(**{name: getattr(settings, name) for name in names})


def disown_outputs(compiled: torch.nn.Module) -> None:
    """With pre-allocated outputs, an engine that has several would write each call's results over the last one's."""
    for child in compiled.children():
        if (disown := getattr(child, "set_output_tensors_as_unowned", None)) is not None:
            disown(True)


def group_of_distributed_context() -> Any:
    """None outside one. It runs on each call, also where a module without engines needs no Torch-TensorRT."""
    module = sys.modules.get(f"torch_tensorrt.{CONTEXT_STATE.module}")
    return module and getattr(getattr(module, CONTEXT_STATE.path), "pg", None)


def _is_pythons(engine: Any) -> bool:
    """Torch-TensorRT has a runtime in C++, and one in Python for where that is not built."""
    return not isinstance(engine, torch.ScriptObject) and hasattr(engine, "_nccl_comm")


def unshare_engines(copied: torch.nn.Module) -> None:
    """A deep copy of a module shares its engines, and refit changes those of the Python runtime in place."""
    for child in copied.children():
        if _is_pythons(engine := getattr(child, "engine", None)):
            vars(child)["engine"] = copy.deepcopy(engine)


def has_communicator(engine: Any) -> bool:
    return bool(engine._nccl_comm and engine.has_context() if _is_pythons(engine) else engine.nccl_initialized)


def contents_of(engine: Any) -> tuple[bytes, tuple[list[str], list[str], bool, bool]]:
    """Of a loaded engine: its plan, inputs and outputs, and whether it has native collectives or needs an allocator."""
    fields, index = engine.__getstate__()[0], FIELDS_OF_AN_ENGINE.get()
    inputs, outputs = (fields[x].split("%") for x in (index.INPUT_BINDING_NAMES_IDX, index.OUTPUT_BINDING_NAMES_IDX))
    flags = (index.REQUIRES_NATIVE_MULTIDEVICE_IDX, index.REQUIRES_OUTPUT_ALLOCATOR_IDX)
    is_native, needs_allocator = (bool(int(fields[flag])) for flag in flags)
    return base64.b64decode(fields[index.ENGINE_IDX]), (inputs, outputs, is_native, needs_allocator)


def capsule_of(address: int) -> object:
    """How TensorRT's bindings take a pointer."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(address, None, None)


def give_communicator(engine: Any, group_name: str, address: int) -> None:
    """The Python runtime's own way begins with an all-reduce, which a rank that has recompiled would make alone."""
    if _is_pythons(engine):
        engine._nccl_comm = address if engine.context.set_communicator(capsule_of(address)) else None
    else:
        engine.set_group_name(group_name)
        engine.bind_nccl_comm()
    if not has_communicator(engine):
        raise CollectiveError("TensorRT did not take the NCCL communicator; its log has the reason")


def take_communicator(engine: Any) -> None:
    device.synchronize()
    # It would replay into the old context, and NCCL does not destroy a communicator that a graph holds.
    engine.reset_captured_graph()
    if _is_pythons(engine):
        engine.invalidate_context()
        engine.runtime_states.context_changed = True
        engine._nccl_comm = None
    else:
        engine.release_nccl_comm()


@contextlib.contextmanager
def unbinding_with_contexts() -> Iterator[None]:
    """Some settings give an engine a new context, but leave it believing that it has its communicator."""

    def drop_context(stock: Callable[[Any], None], engine: Any) -> None:
        stock(engine)
        engine._nccl_comm = None

    def change_setting(stock: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(module.engine, "requires_native_multidevice", False) and has_communicator(module.engine):
            take_communicator(module.engine)
        stock(module, *args, **kwargs)

    with (
        DROP_PYTHONS_CONTEXT.wrapped(drop_context),
        DISABLE_PROFILING.wrapped(change_setting),
        ALLOCATE_DYNAMICALLY.wrapped(change_setting),
    ):
        yield


def registered_native_engines() -> list[Any]:
    """This thread's in the C++ runtime. It binds them as it makes them, and keeps them after their modules are gone."""
    return list(getattr(CONTEXT_STATE.get(), "md_engines", None) or ())


def without_barrier_in_engines() -> contextlib.AbstractContextManager[Any]:
    """The Python runtime ends the set-up of a native engine with a barrier, though a rank may refit or load alone."""
    return PYTHON_ENGINES_DIST.replaced(_DistWithoutBarrier())


class _DistWithoutBarrier:
    def __getattr__(self, name: str) -> Any:
        return (lambda: None) if name == "barrier" else getattr(torch.distributed, name)


def create_torchs_communicator() -> None:
    """torch makes it on first use, but a native engine binds whatever is there when it first runs."""
    LOAD_TORCHS_NCCL.get()()
    CREATE_TORCHS_COMMUNICATOR.get()()
