"""The private names of Torch-TensorRT that the package calls, and what it knows of the two runtimes' engines."""

import base64
import copy
import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device
from trt_collectives.integrations.patching import Symbol

_CONVERSION = "torch_tensorrt.dynamo.conversion"
_PARTITIONING = "torch_tensorrt.dynamo.partitioning"
_DISTRIBUTED = "torch_tensorrt.distributed"

FEATURES = Symbol("torch_tensorrt:ENABLED_FEATURES")
DTYPE = Symbol("torch_tensorrt:dtype")
LOGGER = Symbol("torch_tensorrt.logging:TRT_LOGGER")
OUTPUTS_ARE_EQUAL = Symbol("torch_tensorrt.dynamo.utils:check_output_equal")
REGISTER_CONVERTER = Symbol(f"{_CONVERSION}:dynamo_tensorrt_converter")
CONVERTERS = Symbol(f"{_CONVERSION}._ConverterRegistry:DYNAMO_CONVERTERS")
CONVERTER_TABLE = Symbol(f"{_CONVERSION}._ConverterRegistry:DYNAMO_ATEN_CONVERTERS")
TO_TRT_TENSOR = Symbol(f"{_CONVERSION}.converter_utils:get_trt_tensor")
EMIT_MATMUL = Symbol(f"{_CONVERSION}.impl.matmul:matrix_multiply")
EMIT_CACHE_UPDATE = Symbol(f"{_CONVERSION}.impl.slice_scatter:emit_kv_cache_update_layer")
OPERATOR_SUPPORT = Symbol(f"{_PARTITIONING}._adjacency_partitioner:OpSupportTester")
NEEDS_OUTPUT_ALLOCATOR = Symbol(
    f"{_PARTITIONING}._global_partitioner:TorchTensorRTOperatorSupport._requires_output_allocator"
)
LOAD_TORCHS_NCCL = Symbol(f"{_DISTRIBUTED}._nccl_utils:setup_nccl_for_torch_tensorrt")
CREATE_TORCHS_COMMUNICATOR = Symbol(f"{_DISTRIBUTED}._nccl_utils:initialize_nccl_comm")
CONTEXT_STATE = Symbol(f"{_DISTRIBUTED}._distributed:_state")
FIELDS_OF_AN_ENGINE = Symbol("torch_tensorrt.dynamo.runtime._serialized_engine_layout:SerializedInfoIndex")
ENGINES_REPLAY_GRAPHS = Symbol("torch_tensorrt.runtime._cudagraphs:get_cudagraphs_mode")
SET_ENGINES_REPLAY_GRAPHS = Symbol("torch_tensorrt.runtime._cudagraphs:set_cudagraphs_mode")
SYMBOLS = [value for value in list(globals().values()) if isinstance(value, Symbol)]

# The attributes of a module, and the name of one that holds an engine. Refit puts a new engine there.
Place = tuple[dict[str, Any], str]

# In a node's meta: its converter must not write to the first operand in place.
NO_ALIAS = "_trt_no_kv_alias"
# In a module's meta: the outputs that its lowering has turned into pairs of real numbers.
COMPLEX_OUTPUTS = "complex_output_indices"
# The function that the pickle of a saved engine calls with its fields.
ENGINE_IN_A_PICKLE = ("torch_tensorrt.dynamo.runtime._TRTEngine", "_reconstruct_trt_engine")


def operator_support(settings: Any) -> Any:
    """The partitioner's own test of a node."""
    return OPERATOR_SUPPORT.get()(torch_executed_ops=settings.torch_executed_ops)


def disown_outputs(compiled: torch.nn.Module) -> None:
    """With pre-allocated outputs, an engine that has several would write each call's results over the last one's."""
    for child in compiled.children():
        if (disown := getattr(child, "set_output_tensors_as_unowned", None)) is not None:
            disown(True)


def group_of_distributed_context() -> Any:
    """None outside one. It runs on each call, also where a module without engines needs no Torch-TensorRT."""
    module, _, name = CONTEXT_STATE.path.partition(":")
    return getattr(getattr(sys.modules.get(module), name, None), "pg", None)


def _is_pythons(engine: Any) -> bool:
    """Torch-TensorRT has a runtime in C++, and one in Python for where that is not built."""
    return not isinstance(engine, torch.ScriptObject) and hasattr(engine, "_nccl_comm")


def engine_places(module: torch.nn.Module) -> list[Place]:
    """A compiled module holds its engines in its children, and a loaded one itself."""
    return [
        (vars(each), name)
        for each in module.modules()
        for name, value in vars(each).items()
        if hasattr(value if isinstance(value, torch.ScriptObject) else type(value), "reset_captured_graph")
    ]


def wrap_contexts(engine: Any, wrap: Callable[[Any], object]) -> bool:
    """Has an engine of the Python runtime use ``wrap(context)`` for each context. False for one of the C++ runtime."""
    if not _is_pythons(engine):
        return False
    if "_create_execution_context" not in vars(engine):
        # Weak, so that an engine that is dropped frees its context at once.
        create = weakref.WeakMethod(engine._create_execution_context)
        engine._create_execution_context = lambda: wrap(create()())  # type: ignore[misc]
        if engine.has_context():
            engine._context = wrap(engine._context)
    return True


def log_errors_in_cpp() -> None:
    """Undoes a level of logging that would hide TensorRT's errors."""
    errors = 1
    if torch.ops.tensorrt.get_logging_level() < errors:
        torch.ops.tensorrt.set_logging_level(errors)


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


def drop_context(stock: Callable[[Any], None], engine: Any) -> None:
    stock(engine)
    engine._nccl_comm = None


def change_context_setting(stock: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(module.engine, "requires_native_multidevice", False) and has_communicator(module.engine):
        take_communicator(module.engine)
    stock(module, *args, **kwargs)


def registered_native_engines() -> list[Any]:
    """This thread's in the C++ runtime. It binds them as it makes them, and keeps them after their modules are gone."""
    return list(getattr(CONTEXT_STATE.get(), "md_engines", None) or ())


class DistWithoutBarrier:
    def __init__(self, dist: object) -> None:
        self._dist = dist

    def __getattr__(self, name: str) -> Any:
        return (lambda: None) if name == "barrier" else getattr(self._dist, name)


def create_torchs_communicator() -> None:
    """torch makes it on first use, but a native engine binds whatever is there when it first runs."""
    LOAD_TORCHS_NCCL.get()()
    CREATE_TORCHS_COMMUNICATOR.get()()
