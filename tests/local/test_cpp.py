"""The C++ tests under mpirun, and the shipped library in TensorRT's real registry."""

import ctypes
import sys

import pytest
import torch

from tests.support.compiler import HAS_GPU, require_plugins, require_room_for
from tests.support.fixtures import stored_fields
from tests.support.launch import CPP_BUILD, ROOT, mpirun_command, run
from tests.support.programs import slow_but_for
from trt_collectives.distributed.launch import SHARED_GPU_SETTINGS
from trt_collectives.integrations import tensorrt
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_TO_ALL, Collective
from trt_collectives.runtime.core import cpp


def run_cpp(program, prefix, ranks, folder):
    lacks_fp8 = program == "gpu_tests" and torch.cuda.get_device_capability() < (9, 0)
    environment = {"TRT_COLLECTIVES_TEST_NO_FP8": "1"} if lacks_fp8 else {}
    if program == "gpu_tests" and ranks > torch.cuda.device_count():
        environment |= SHARED_GPU_SETTINGS
    return run(mpirun_command(ranks, CPP_BUILD / program, folder, prefix), env=environment)


def assert_passes(*arguments):
    result = run_cpp(*arguments)
    assert result.returncode == 0, result.stdout[-4000:]
    if "FALLBACK" in result.stdout:
        assert arguments[0] == "gpu_tests", result.stdout[-4000:]
        probe = run(mpirun_command(arguments[2], sys.executable, "-m", "tests.scenarios.symmetric_memory"))
        assert "symmetric memory: False" in probe.stdout, result.stdout[-4000:] + probe.stdout
        pytest.skip("these GPUs have no peer memory, so some tests passed on plain NCCL only")


@pytest.mark.parametrize("ranks", slow_but_for(2, [2, 3, 4]))
@pytest.mark.parametrize("prefix", ["core", "fake", "plugin"])
def test_on_the_fake_under_the_sanitizers(prefix, ranks, tmp_path):
    if prefix == "plugin":
        require_plugins()
    assert_passes("sanitized_tests", prefix, ranks, tmp_path)


def test_the_self_test_on_the_fake(tmp_path):
    """On three ranks, where two-shot can win."""
    assert_passes("self_test_tests", "selftest", 3, tmp_path)


@pytest.mark.slow
def test_many_launches_under_the_sanitizers(tmp_path):
    assert_passes("sanitized_tests", "endurance", 2, tmp_path)


@pytest.mark.parametrize("prefix", ["kernel", "protocol", "fields"])
@pytest.mark.quick
def test_on_one_rank_under_the_sanitizers(prefix, tmp_path):
    if prefix == "fields":
        require_plugins()
    assert_passes("sanitized_tests", prefix, 1, tmp_path)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("prefix", "ranks"), [("kernel", 1), ("protocol", 1), ("core", 2), ("core", 3), ("core", 4)])
def test_on_a_gpu(prefix, ranks, tmp_path):
    require_room_for(ranks)
    assert_passes("gpu_tests", prefix, ranks, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "message"), [("count", "mismatched"), ("kind", "mismatched"), ("bounds", "past the end")]
)
def test_the_fake_is_strict(test, message, tmp_path):
    result = run_cpp("sanitized_tests", f"violation_of_{test}", 2, tmp_path)
    assert result.returncode != 0 and "VIOLATION" in result.stdout and message in result.stdout


BATCH = "all_reduce on group [0, 1] cannot finish, or a later collective of its call up to all_gather on group [0, 1]"


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("fatal_dead_peer", "all_reduce #5 on group [0, 1] cannot finish: timed out after 0.5 s waiting for rank 1"),
        ("stall_inside_a_call", f"{BATCH}: timed out after 0.3 s"),
        ("stall_after_a_call", f"{BATCH}: timed out after 0.3 s"),
        ("stall_in_a_graph_of_a_call", "a collective in a CUDA graph cannot finish: timed out after 0.3 s"),
        ("stall_in_a_graph_outside_calls", "a collective in a CUDA graph cannot finish: timed out after 0.3 s"),
        ("stall_in_a_graph_of_an_engine", "a collective in a TensorRT engine cannot finish: timed out after 0.3 s"),
    ],
)
def test_a_stall_ends_the_process_and_names_the_collective(test, message, tmp_path):
    result = run_cpp("sanitized_tests", test, 2, tmp_path)
    assert result.returncode == 70 and message in result.stdout, result.stdout


def test_the_shipped_library_links_nccl_and_neither_tensorrt_nor_python():
    assert cpp.library_path() == str(ROOT / "trt_collectives" / "lib" / "libtrt_collectives.so")
    needed = run(["readelf", "--dynamic", cpp.library_path()]).stdout
    assert "libnccl.so.2" in needed and not any(name in needed for name in ("nvinfer", "libpython", "libtorch"))
    assert not hasattr(ctypes.CDLL(cpp.library_path()), "fake_set")


@pytest.mark.quick
def test_the_real_registry_loads_the_library_and_creates_plugins():
    require_plugins()
    from trt_collectives.converters import plugin_emitter

    trt, creator = tensorrt.bindings(), plugin_emitter.creator()
    call = Collective(ALL_TO_ALL, Group((3, 1), 1), send_splits=(2**40, 0), recv_splits=(1, 0))
    values = {"format": plugin_emitter.FIELD_FORMAT, "tensors": 1, "serial": 0, **call.fields()}
    assert {field.name for field in creator.field_names} == values.keys()
    plugin = plugin_emitter.create_plugin(values)
    core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
    assert (core.plugin_namespace, core.plugin_name, core.plugin_version) == ("trt_collectives", "Collective", "1")
    with pytest.raises(ValueError, match=r"position 2 is outside group \[3, 1\]"):
        plugin_emitter.create_plugin(values | {"position": 2})
    assert all({name for name, *_ in fields} <= values.keys() for *_, fields in stored_fields(0))


@pytest.mark.quick
def test_the_real_registry_has_the_attention_plugin():
    require_plugins()
    from trt_collectives.converters import plugin_emitter

    trt = tensorrt.bindings()
    plugin_emitter.creator()
    creator = trt.get_plugin_registry().get_creator("DecodeAttention", "1", "trt_collectives")
    types = {field.name: field.type for field in creator.field_names}
    assert (types.pop("scale"), types.pop("softcap")) == (trt.PluginFieldType.FLOAT32,) * 2
    assert types.pop("norm") == trt.PluginFieldType.CHAR
    assert len(types) == 12 and set(types.values()) == {trt.PluginFieldType.INT32}


@pytest.mark.parametrize("is_required", [False, True])
def test_without_headers_the_build_says_what_is_missing(tmp_path, is_required):
    environment = {"TENSORRT_ROOT": str(tmp_path), "TRT_COLLECTIVES_REQUIRE_PLUGINS": str(int(is_required))}
    # Makefiles, since ninja would build the kernels before any other object.
    configure = ["cmake", "-S", ROOT / "csrc", "-B", tmp_path, "-GUnix Makefiles"]
    result = run(configure, env=environment)
    assert (result.returncode != 0) == is_required and "libnvinfer-headers-dev" in result.stdout
    if not is_required:
        assert run(["make", "-C", tmp_path, "plugins/absent.o"]).returncode == 0
