"""Torch's communicator, which the native emitter's engines use: made once, bound by name, and released in time."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import torch_nccl
from tests.support.compiler import Compiler, engines_of, needs_fake_gpu
from tests.support.programs import Program, all_reduce, assert_same, data, group_of, rank
from trt_collectives import CollectiveError
from trt_collectives.runtime import connection, native_communicator
from trt_collectives.runtime.core import cpp

pytestmark = [pytest.mark.ranks(2), needs_fake_gpu]
MODEL = Program(lambda x: all_reduce(x * 2) + 1)


def communicators():
    return torch_nccl.backend_of(dist.group.WORLD).communicators


@pytest.fixture
def native():
    return Compiler(backend="native")


@pytest.mark.quick
def test_it_is_made_once(native):
    compiled = native.compile(MODEL, [data(4)], connect=False)
    assert not communicators()
    trt_collectives.connect(compiled)
    assert len(communicators()) == 1
    trt_collectives.connect(compiled, native.check(MODEL, data(4)))
    native.compare(compiled, MODEL, data(4), orders=1)
    assert len(communicators()) == 1


def test_an_engine_that_was_never_connected_binds_at_its_first_call(native):
    compiled = native.check(MODEL, data(4), connect=False)
    trt_collectives.disable()
    native.rebuild_context(compiled)
    native.compare(compiled, MODEL, data(4), orders=1)


def test_disconnect_releases_the_contexts(native):
    compiled = native.check(MODEL, data(4))
    [communicator] = communicators()
    assert len(communicator.contexts) == 1
    trt_collectives.disconnect()
    assert not communicator.contexts
    native.compare(compiled, MODEL, data(4), orders=1)


def test_disconnect_stops_the_watchdog(native):
    native.check(MODEL, data(4))
    with mock.patch.object(cpp, "disconnect", wraps=cpp.disconnect) as close_core:
        trt_collectives.disconnect()
    close_core.assert_called_once()


def test_the_end_of_the_world_releases_them_first(native):
    """The fake fails in ``shutdown`` if a context is left. Its gloo group must live on for the other tests."""
    with mock.patch.object(torch_nccl, "_shut_down_gloo") as shut_down:
        compiled = native.check(MODEL, data(4))
        dist.group.WORLD.shutdown()
    assert shut_down.call_count == 1 and compiled is not None


def test_a_context_of_another_group_is_refused(native):
    from torch_tensorrt.distributed import distributed_context

    compiled, backwards = native.compile(MODEL, [data(4)]), group_of(1, 0)
    with distributed_context(backwards), pytest.raises(CollectiveError, match=r"chose the group \[1, 0\].*leave that"):
        compiled(data(4))
    assert_same(compiled(data(4)), MODEL(data(4)))


def test_a_context_that_a_setting_replaces_is_bound_again(native):
    compiled = native.check(MODEL, data(4))
    [engine] = engines_of(compiled)
    engine.use_dynamically_allocated_resources(True)
    engine.use_dynamically_allocated_resources(False)
    engine.engine.invalidate_context()
    engine.enable_profiling()
    native.compare(compiled, MODEL, data(4), orders=1)


@pytest.mark.parametrize("in_place", [False, True])
def test_one_rank_refits_alone(native, in_place):
    import torch_tensorrt

    def model(seed):
        return Program(lambda x, weight: all_reduce(x @ weight), data(4, 4, seed=seed))

    compiled = native.check(model(0), data(2, 4), settings={"immutable_weights": False})
    if rank():
        program = trt_collectives.export(model(1), (data(2, 4),))
        compiled = torch_tensorrt.dynamo.refit_module_weights(compiled, program, in_place=in_place)
    native.compare(compiled, model(rank()), data(2, 4), orders=1)
    trt_collectives.disconnect()
    assert not communicators()[0].contexts


def test_a_world_without_nccl_is_named(native):
    with (
        mock.patch.object(torch_nccl, "backend_of", lambda group: group._get_backend(torch.device("cpu"))),
        pytest.raises(CollectiveError, match="needs NCCL for CUDA tensors, but the default process group has gloo"),
    ):
        native.compile(MODEL, [data(4)])


class CppEngine:
    """The C++ runtime's engine, after ``TRTEngine::bind_nccl_comm``: with no name it binds nothing among two groups."""

    requires_native_multidevice, nccl_initialized, group_name = True, False, ""

    def set_group_name(self, name):
        self.nccl_initialized &= name == self.group_name
        self.group_name = name

    def bind_nccl_comm(self):
        assert not self.nccl_initialized, "a context takes a communicator only once"
        self.nccl_initialized = self.group_name == dist.group.WORLD.group_name and bool(communicators())

    def release_nccl_comm(self):
        self.nccl_initialized = False

    def reset_captured_graph(self):
        self.has_graph = False

    def disable_profiling(self):
        """It drops the context, and leaves ``nccl_initialized``."""


def test_a_loaded_engine_of_the_cpp_runtime_is_told_its_group():
    loaded = torch.nn.Module()
    loaded.engine = CppEngine()
    for _ in range(2):
        connection.current().native.bind(loaded, native_communicator.places_in(loaded))
        assert loaded.engine.nccl_initialized
    loaded.engine.has_graph = True
    trt_collectives.disconnect()
    assert not loaded.engine.nccl_initialized and not loaded.engine.has_graph


def test_an_engine_of_the_cpp_runtime_that_loses_its_context_is_bound_again():
    from torch_tensorrt.dynamo.runtime import TorchTensorRTModule

    module = TorchTensorRTModule()
    module.engine = CppEngine()
    connection.current().native.bind(module, native_communicator.places_in(module))
    module.disable_profiling()
    assert not module.engine.nccl_initialized


def test_engines_that_never_ran_are_released_too(native):
    """The C++ runtime binds an engine as it makes it, and keeps it in a list."""
    from torch_tensorrt.distributed import _distributed

    compiled = native.compile(MODEL, [data(4)])
    compiled.spare, orphan = CppEngine(), CppEngine()
    compiled.spare.nccl_initialized = orphan.nccl_initialized = True
    with mock.patch.object(_distributed._state, "md_engines", [orphan], create=True):
        trt_collectives.disconnect()
    assert not compiled.spare.nccl_initialized and not orphan.nccl_initialized
