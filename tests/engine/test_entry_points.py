"""Each public setting and entry point of Torch-TensorRT works with collectives, or is refused by name."""

import dataclasses
import gc
import inspect
import pickle
import typing
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import trt_collectives
from tests.support import models
from tests.support.causal_lms import local
from tests.support.compiler import HAS_GPU, engines_of, needs_fake_gpu, profile
from tests.support.programs import Program, all_gather, all_reduce, assert_like_eager, assert_same, data, rank

pytestmark = pytest.mark.ranks(2)

# Each is compiled and run as one, with no value at its default.
WORKING = {
    "builder": {
        "workspace_size": 1 << 28,
        "max_aux_streams": 2,
        "optimization_level": 1,
        "num_avg_timing_iters": 2,
        "sparse_weights": True,
        "tiling_optimization_level": "fast",
        "l2_limit_for_tiling": 1 << 20,
        "dla_sram_size": 1 << 19,
        "dla_local_dram_size": 1 << 20,
        "dla_global_dram_size": 1 << 20,
        "version_compatible": True,
        "hardware_compatible": True,
        "strict": True,
    },
    "lowering": {
        "assume_dynamic_shape_support": True,
        "attn_bias_is_causal": False,
        "decompose_attention": True,
        "enable_experimental_decompositions": True,
        "fallback_data_dependent_ops": True,
        "truncate_double": True,
        "use_distributed_mode_trace": True,
        "use_fp32_acc": True,
        "use_complex_decomposition": True,
    },
    "module": {
        "lazy_engine_init": True,
        "offload_module_to_cpu": True,
        "use_fast_partitioner": False,
        "use_python_runtime": True,
        "immutable_weights": False,
        "refit_identical_engine_weights": True,
    },
    "with a driver": {"enable_weight_streaming": True, "dynamically_allocate_resources": True},
}
# These have tests of their own, here or in test_offline.py.
TESTED_APART = {
    *("min_block_size", "pass_through_build_failures", "timing_cache_path", "require_full_compilation", "dryrun"),
    *("cache_built_engines", "reuse_cached_engines", "custom_engine_cache", "engine_cache_dir", "engine_cache_size"),
    *("torch_executed_ops", "disable_tf32", "enable_autocast", "autocast_low_precision_type", "autocast_excluded_ops"),
    *("autocast_excluded_nodes", "lift_mutable_buffers", "output_binding_names", "arg_input_binding_names"),
    *("retrace", "use_legacy_exporter", "output_format", "dynamic_shapes", "in_place", "ir"),
}
REFUSED = {
    *("enable_resource_partitioning", "cpu_memory_budget", "enable_cross_compile_for_windows", "verify_output"),
    *("autocast_calibration_dataloader", "autocast_max_output_threshold", "autocast_max_depth_of_reduction"),
    # With some values.
    *("device", "engine_capability"),
}
# Inputs and files, and what Torch-TensorRT ignores or applies only to weights and to other nodes than ours.
UNRELATED = {
    *("module", "exported_program", "compiled_module", "new_weight_module", "inputs", "arg_inputs", "kwarg_inputs"),
    *("kwargs", "file_path", "extra_files", "pickle_protocol", "format", "method_name", "kwarg_input_binding_names"),
    *("enabled_precisions", "torch_executed_modules", "disabled_constant_fold_exclusions", "strip_engine_weights"),
}
ENTRY_POINTS = {
    "": "compile convert_method_to_trt_engine cross_compile_for_windows load load_cross_compiled_exported_program save",
    "dynamo": "compile convert_exported_program_to_serialized_trt_engine cross_compile_for_windows export trace "
    "load_cross_compiled_exported_program save_cross_compiled_exported_program refit_module_weights",
    "runtime": "enable_cudagraphs get_cudagraphs_mode get_whole_cudagraphs_mode set_cudagraphs_mode weight_streaming "
    "enable_output_allocator enable_pre_allocated_outputs optimization_profile set_multi_device_safe_mode "
    "runtime_cache runtime_config set_dynamic_shapes_kernel_strategy",
    "distributed": "distributed_context set_distributed_mode setup_nccl_for_torch_tensorrt",
}


@pytest.fixture
def upstream(plugin):
    import torch_tensorrt

    trt_collectives.enable(**plugin.options)
    return torch_tensorrt


def summed(seed=0):
    return Program(lambda x, weight: all_gather(all_reduce(x @ weight).sin()), data(4, 4, seed=seed))


def test_every_setting_and_entry_point_is_classified(upstream):
    """If this fails, see what the newcomer does to collectives, and add it here and to docs/operations.md."""
    dynamo = upstream.dynamo
    for part, known in ENTRY_POINTS.items():
        names = vars(getattr(upstream, part)) if part else upstream._compile.__all__
        found = {x for x in names if x[0] != "_" and (not part or inspect.isfunction(names[x]))}
        assert found - {"sanitized_torch_version"} == set(known.split()), part
    functions = [upstream.compile, upstream.convert_method_to_trt_engine, upstream.save, upstream.load, dynamo.compile]
    functions += [dynamo.convert_exported_program_to_serialized_trt_engine]
    # Its decorator hides its signature.
    functions += [inspect.getclosurevars(dynamo.refit_module_weights).nonlocals["f"]]
    found = {name for function in functions for name in inspect.signature(function).parameters}
    found |= {field.name for field in dataclasses.fields(dynamo.CompilationSettings)}
    assert found - {name for each in WORKING.values() for name in each} - TESTED_APART - REFUSED - UNRELATED == set()
    formats = typing.get_args(typing.get_type_hints(upstream.save)["output_format"])
    assert set(formats) == {"exported_program", "torchscript", "aot_inductor", "executorch"}


@pytest.mark.filterwarnings("ignore:`use_python_runtime` is deprecated")
@pytest.mark.parametrize("name", WORKING)
def test_settings_that_work(plugin, name):
    if name == "with a driver" and not HAS_GPU:
        pytest.skip("these settings need a driver")

    def forward(x, weight):
        all_reduce(x, "max")
        dist.all_reduce(x)
        y = all_gather(x @ weight)[None, None]
        y = F.scaled_dot_product_attention(y, y, y)[0, 0]
        rotated = torch.view_as_real(
            torch.view_as_complex(y.view(-1, 2, 2)) * torch.view_as_complex(weight.view(4, 2, 2))
        )
        return all_reduce(rotated), all_reduce(x.double()).float()

    weight, x = data(4, 4), data(2, 4)
    compiled = plugin.compile(Program(forward, weight), [x.clone()], engines=None, in_pytorch=1, settings=WORKING[name])
    plugin.compare(compiled, Program(forward, weight), x, orders=1)


@needs_fake_gpu
def test_offloading_takes_the_shards_of_dtensors_along(plugin):
    """With one device, a move is a copy to new memory."""

    def move(module, _device):
        for parameter in module.parameters():
            parameter.data = parameter.data.clone()

    model, x = models.tensor_parallel(models.Block(), models.mesh()), torch.randn(2, 12)
    expected = model(x).clone()
    memory = [StorageWeakRef(local(parameter).untyped_storage()) for parameter in model.parameters()]
    with mock.patch.object(torch.fx.GraphModule, "to", move):
        compiled = plugin.compile(model, [x], settings={"offload_module_to_cpu": True})
    gc.collect()
    assert [each.expired() for each in memory] == [True] * 6
    assert_same([compiled(x), model(x)], [expected] * 2)


def test_an_engine_is_saved_with_a_protocol_that_takes_more_than_4_gib(plugin, upstream, tmp_path):
    compiled = plugin.compile(summed(), [x := data(2, 4)])
    upstream.save(compiled, str(path := tmp_path / "model.pt2"), inputs=[x])
    with zipfile.ZipFile(path) as archive:
        [pickled] = [archive.read(name) for name in archive.namelist() if "_obj_" in name]
    assert pickled[:2] == pickle.PROTO + bytes([4])
    assert_like_eager(upstream.load(str(path)).module(), summed(), x)


def test_targets_without_nccl_are_refused(plugin, upstream):
    from trt_collectives.compiler.settings import refuse_unsafe

    with pytest.raises(ValueError, match="engine_capability=SAFETY"):
        plugin.compile(summed(), [data(2, 4)], settings={"engine_capability": upstream.EngineCapability.SAFETY})
    with pytest.raises(ValueError, match="device names a DLA"):
        plugin.compile(summed(), [data(2, 4)], settings={"device": upstream.Device("dla:0")})
    # Its entry points need TensorRT's library for Windows.
    with pytest.raises(ValueError, match="cross_compile_for_windows"):
        refuse_unsafe(upstream.dynamo.CompilationSettings(enable_cross_compile_for_windows=True))


def mixed(x, weight):
    y = x @ weight
    dist.all_reduce(y)
    # float16 has no odd number above 2048.
    counts = all_reduce((x > 0).int() * 2 + 2049)
    columns = collectives.all_gather_single(y, 1, dist.group.WORLD)
    dist.all_reduce(x, dist.ReduceOp.MAX)
    return columns.float() @ torch.cat([weight, weight]), counts


@pytest.mark.parametrize(
    ("settings", "sum_dtype"),
    [
        ({}, "float16"),
        ({"autocast_excluded_ops": {"torch.ops.trt_collectives.all_reduce.default"}}, "float32"),
        ({"autocast_excluded_nodes": {".*"}}, "float32"),
    ],
)
def test_autocast(plugin, settings, sum_dtype):
    model = Program(mixed, data(4, 4))
    settings |= {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    compiled = plugin.compile(model, [profile((2, 4), (3, 4), (6, 4))], settings=settings)
    dtypes = [each.dtypes[0] for each in trt_collectives.explain(compiled).collectives]
    assert dtypes[:2] == [sum_dtype, "int32"]
    assert_close_to_mixed(compiled, model)


def test_autocast_of_a_program_that_torch_exported(plugin):
    model, settings = Program(mixed, data(4, 4)), {"enable_autocast": True, "autocast_low_precision_type": torch.half}
    program = torch.export.export(model, (data(5, 4),))
    assert_close_to_mixed(plugin.compile(program, [data(5, 4)], settings=settings), model)


def assert_close_to_mixed(compiled, model):
    ours, eager = data(5, 4), data(5, 4)
    (product, counts), expected = compiled(ours), model(eager)
    torch.testing.assert_close((product.float(), ours), (expected[0], eager), atol=0.05, rtol=0.01)
    assert_same(counts, expected[1])


def writes_its_input(x):
    dist.all_reduce(x)
    return x.sin()


def bindings_of(upstream, plan):
    import tensorrt as trt

    engine = trt.Runtime(upstream.logging.TRT_LOGGER).deserialize_cuda_engine(plan)
    return list(engine.inputs | engine.outputs)


@needs_fake_gpu
def test_a_bare_engine_announces_its_further_outputs(upstream, caplog):
    # Its output is also the input's new value.
    model = Program(lambda x: x.copy_(all_reduce(x)))
    names = {"arg_input_binding_names": ("x",), "output_binding_names": "y"}
    plan = upstream.convert_method_to_trt_engine(model, inputs=[data(4)], **names)
    assert bindings_of(upstream, plan) == ["x", "y", "output1", "output2"]
    assert "output1, the new value of the input x; output2, one float that orders" in caplog.text
    with pytest.raises(RuntimeError, match="the binding name output2 is needed"):
        upstream.convert_method_to_trt_engine(model, inputs=[data(4)], output_binding_names="output2")


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(all_reduce(x)) * 2


@pytest.mark.parametrize(
    ("make_model", "lifts", "problem"),
    [
        (Total, False, r"cannot carry out the model's writes to its buffers \['total'\]"),
        (Total, True, r"cannot carry out the model's writes to its buffers \['total'\]"),
        (lambda: Program(lambda x: all_reduce(x.int(), "bor")), False, "builds one engine, but .* no bor reduction"),
    ],
)
def test_what_a_bare_engine_cannot_do(upstream, make_model, lifts, problem):
    program = upstream.dynamo.trace(make_model(), [upstream.Input.from_tensor(data(4))])
    with pytest.raises(RuntimeError, match=f"convert_exported_program_to_serialized_trt_engine {problem}"):
        upstream.dynamo.convert_exported_program_to_serialized_trt_engine(
            program, inputs=[data(4)], lift_mutable_buffers=lifts
        )


def test_what_a_compiled_module_is_refused(plugin, upstream, tmp_path):
    model, x = Program(lambda x, weight: writes_its_input(x).lgamma() * weight, data(4)), data(4)
    compiled = plugin.compile(model, [x], engines=2, settings={"immutable_weights": False})
    with pytest.raises(ValueError, match=r"enable_cudagraphs cannot be used .* writes to x"):
        upstream.runtime.enable_cudagraphs(compiled).__enter__()
    upstream.runtime.set_cudagraphs_mode(False)


@pytest.mark.parametrize("format", ["torchscript", "aot_inductor", "executorch"])
def test_formats_that_keep_no_guard_are_refused(plugin, upstream, format, tmp_path):
    compiled = plugin.compile(Program(lambda x: all_reduce(x * 2)), [data(4)])
    with pytest.raises(
        ValueError, match=rf"output_format='{format}' .* no guard.* At \S*test_entry_points.py:\d+, use"
    ):
        upstream.save(compiled, str(tmp_path / "model"), output_format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.stock_export
def test_refit_verifies_its_outputs(plugin, upstream, monkeypatch):
    monkeypatch.setattr("torch_tensorrt.dynamo._refit.logger", logger := mock.Mock())

    def model(seed):
        return Program(lambda x, weight: (x + 1, None, writes_its_input(x) * weight), data(4, seed=seed))

    compiled = plugin.compile(model(0), [x := data(4)], settings={"immutable_weights": False})
    program = trt_collectives.export(model(1), (data(4),))
    refitted = upstream.dynamo.refit_module_weights(compiled, program, (x,), verify_output=True)
    assert not logger.error.called and torch.equal(x, data(4))
    plugin.compare(refitted, model(1), data(4), orders=1)
    plugin.compare(compiled, model(0), data(4), orders=1)
    with mock.patch("torch_tensorrt.dynamo._refit._refit_single_trt_engine_with_gm"):
        upstream.dynamo.refit_module_weights(compiled, program, (x,), verify_output=True)
    logger.error.assert_called_once_with("Refitting Failed! The outputs do not match.")


def test_pre_allocated_outputs_keep_earlier_results(plugin, upstream):
    model, inputs = summed(), [data(2, 4, seed=seed) for seed in range(4)]
    compiled = plugin.compile(model, inputs[:1])
    with upstream.runtime.enable_pre_allocated_outputs(compiled):
        results = list(map(compiled, inputs))
    assert_same(results, list(map(model, inputs)))


def test_modes_of_the_runtime(plugin, upstream):
    model, runtime = summed(), upstream.runtime
    compiled = plugin.compile(model, [data(2, 4)])
    for mode in (runtime.enable_pre_allocated_outputs, runtime.enable_output_allocator):
        with mode(compiled):
            for seed in range(2):
                assert_like_eager(compiled, model, data(2, 4, seed=seed))


def test_the_debugger(plugin, upstream, tmp_path):
    with upstream.dynamo.Debugger("error", logging_dir=str(tmp_path), engine_builder_monitor=False):
        plugin.check(summed(), data(2, 4))


def test_the_other_ir(upstream):
    assert_like_eager(upstream.compile(model := summed(), ir="torch_compile"), model, data(2, 4))
    torch.compiler.reset()


def test_a_mutable_module_follows_a_change_on_one_rank(upstream):
    model, x = summed().eval(), data(2, 4)
    mutable = upstream.MutableTorchTensorRTModule(summed().eval(), disable_tf32=True)
    assert_like_eager(mutable, model, x)
    first = engines_of(mutable.gm)
    if rank() == 1:
        for each in (model, mutable):
            each.weights[0] = torch.nn.Parameter(data(4, 4, seed=5), requires_grad=False)
    assert_like_eager(mutable, model, x)
    assert engines_of(mutable.gm) == first
