"""Puts the executor under Torch-TensorRT, whose own module, engine class, save, load and refit then run on a CPU."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import types
from pathlib import Path
from unittest import mock

import torch

from tests.support import cuda_graphs, fake_gpu, plan_trailer, torch_nccl
from tests.support.description import Reader, Recorder
from tests.support.launch import PROGRESS_VARIABLE
from tests.support.layers import trt
from tests.support.trt_runtime import CudaEngine, Refitter, Runtime
from trt_collectives.integrations import patches
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.runtime import executable

# The least that has fp8.
GPU = types.SimpleNamespace(major=8, minor=9, name="network executor")
FLOATS = ("FLOAT", "HALF", "BF16")
REFIT_FLAGS = (trt.BuilderFlag.REFIT, trt.BuilderFlag.REFIT_IDENTICAL)


class _TorchOnTheFake:
    """``torch`` as Torch-TensorRT's runtime sees it: one device, whose memory is the host's, and one stream."""

    _stream = types.SimpleNamespace(cuda_stream=0, wait_stream=lambda _: None, synchronize=fake_gpu.synchronize)
    cuda = types.SimpleNamespace(
        current_device=lambda: torch.device("cpu"),
        get_device_properties=lambda _: GPU,
        stream=contextlib.nullcontext,
        CUDAGraph=cuda_graphs.CUDAGraph,
        graph=cuda_graphs.graph,
        synchronize=fake_gpu.synchronize,
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), lambda _, stream=_stream: stream),
    )

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *args, **kwargs):
        tensor = torch.empty(*args, **kwargs)
        if graph := fake_gpu.Graph.capturing:
            graph.pool.append(tensor)
        return tensor


def _import_with_the_python_runtime():
    """The C++ runtime calls TensorRT directly. Torch-TensorRT does without it where its libraries are absent."""

    def is_file(path, stock=os.path.isfile):
        return not os.path.basename(os.fsdecode(path)).startswith("libtorchtrt") and stock(path)

    with mock.patch("os.path.isfile", is_file):
        features = importlib.import_module("torch_tensorrt").ENABLED_FEATURES
    assert not features.torch_tensorrt_runtime, "torch_tensorrt was imported before the executor could stand in"


def _profiles(interpreter):
    def shapes(profile, tensor):
        three = profile.get_shape(tensor.name) if -1 in tuple(tensor.shape) else [tensor.shape] * 3
        return [tuple(shape) for shape in three]

    inputs = list(map(interpreter.ctx.net.get_input, range(interpreter.ctx.net.num_inputs)))
    return [{x.name: shapes(profile, x) for x in inputs} for profile in interpreter.optimization_profiles or [None]]


def _is_first_to_build(description, *more):
    """Only the trailer of a plan runs. So a job needs the builder's verdict on a network once, whatever its weights."""
    if PROGRESS_VARIABLE not in os.environ:
        return True
    texts = [
        json.dumps(each | {"name": ""}, default=len if each["dtypes"][0] in FLOATS else bytes.hex)
        for each in description["layers"]
    ]
    name = hashlib.sha256(json.dumps([description["inputs"], description["outputs"], texts, more]).encode()).hexdigest()
    try:
        Path(os.environ[PROGRESS_VARIABLE], f"network-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def _building():
    """The real builder builds each new network, and the plan gets a trailer that describes the network."""
    recorder, real_build, current = Recorder(), trt.Builder.build_serialized_network, types.SimpleNamespace()

    def construct(stock, interpreter):
        # Refit constructs networks that are never built.
        recorder.take()
        current.interpreter = interpreter
        return stock(interpreter)

    def build(builder, definition, config):
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{GPU.major}{GPU.minor}"), 0)
        is_refittable = any(map(config.get_flag, REFIT_FLAGS))
        # The real builder needs a driver for these.
        for flag in REFIT_FLAGS:
            config.clear_flag(flag)
        # torch.compile builds under a fake mode.
        with unset_fake_temporarily():
            reader = Reader(definition, *recorder.take())
            # The interpreter holds the model's weights.
            profiles = _profiles(vars(current).pop("interpreter"))
            is_new = _is_first_to_build(reader.description, profiles, config.flags)
            if (plan := real_build(builder, definition, config) if is_new else b"built before") is None:
                return None
            reader.build_plugins()
        return plan_trailer.pack(
            memoryview(plan), reader.description | {"profiles": profiles, "is_refittable": is_refittable}
        )

    with (
        recorder.installed(),
        patches.CONSTRUCT_NETWORK.wrapped(construct),
        mock.patch.object(trt.Builder, "build_serialized_network", build),
        patches.TORCH_DEVICE.wrapped(lambda *_: torch.device("cpu")),
        # Torch-TensorRT collects garbage after each build, which takes longer than a small build does.
        mock.patch("gc.collect"),
        # And it checks its whole table of converters at each lookup.
        mock.patch.object(upstream.CONVERTERS.get(), "validate_invariants", lambda: None),
    ):
        yield


@contextlib.contextmanager
def _running():
    engines, modules, layout = (
        importlib.import_module(f"torch_tensorrt.dynamo.runtime.{name}")
        for name in ("_TRTEngine", "_TorchTensorRTModule", "_serialized_engine_layout")
    )
    executor = property(lambda module: module.engine.cuda_engine.executor)
    with (
        mock.patch.multiple(trt, Runtime=Runtime, Refitter=Refitter),
        mock.patch.object(engines, "torch", _TorchOnTheFake()),
        mock.patch.object(layout, "torch", _TorchOnTheFake()),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        mock.patch.object(modules.logger, "filters", [lambda record: "not on a CUDA device" not in record.msg]),
        # The default cache of compiled kernels is a file that real engines read.
        mock.patch.object(modules, "RuntimeSettings", functools.partial(modules.RuntimeSettings, runtime_cache=None)),
        mock.patch.object(modules.TorchTensorRTModule, "executor", executor, create=True),
        mock.patch.object(executable.Engine, "executor", property(lambda own: own.cuda_engine.executor), create=True),
        # The native layers run over gloo here, but only with a live communicator.
        torch_nccl.standing_in(),
        cuda_graphs.standing_in(),
        upstream.LOAD_TORCHS_NCCL.wrapped(lambda _: None),
    ):
        yield


@contextlib.contextmanager
def with_dtypes_of_the_cpp_runtime():
    """Inside ``executing``. On loading, that runtime looks up each binding's dtype in a table in trt_util.cpp."""
    table = (trt.float32, trt.float16, trt.int32, trt.int64, trt.int8, trt.bool, trt.bfloat16)

    def load(engine, *args, stock=CudaEngine.__init__):
        stock(engine, *args)
        for dtype in map(engine.get_tensor_dtype, engine.inputs | engine.outputs):
            if dtype not in table:
                raise RuntimeError(f"Unsupported TensorRT data type {dtype}")

    features = upstream.FEATURES.get()._replace(torch_tensorrt_runtime=True)
    with upstream.FEATURES.replaced(features), mock.patch.object(CudaEngine, "__init__", load):
        yield


def with_graphs_as_under_full_tensorrt():
    """Inside ``executing``. The runtime then captures an engine itself, which it would leave to TensorRT-RTX."""
    engines = importlib.import_module("torch_tensorrt.dynamo.runtime._TRTEngine")
    return mock.patch.object(engines, "ENABLED_FEATURES", engines.ENABLED_FEATURES._replace(tensorrt_rtx=False))


@contextlib.contextmanager
def executing():
    """Inside, Torch-TensorRT builds real engines with no GPU, and the executor runs their networks."""
    with mock.patch.multiple(
        torch.cuda,
        get_device_capability=lambda *_, **__: (GPU.major, GPU.minor),
        current_device=lambda: 0,
        mem_get_info=lambda *_, **__: (80 << 30, 80 << 30),
    ):
        _import_with_the_python_runtime()
        with _building(), _running():
            yield
