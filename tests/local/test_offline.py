"""Real engines from the real builder, with no GPU, and the hooks into Torch-TensorRT."""

import logging
import re
import sys
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.support.launch import run
from tests.support.programs import Program, all_gather, all_reduce, data, lower_export
from trt_collectives.compiler import availability
from trt_collectives.integrations import patches, tensorrt

pytestmark = pytest.mark.skipif(not tensorrt.is_rtx(), reason="offline builds need TensorRT-RTX")


def build(function, *weights, **settings):
    with trt_collectives.offline() as built:
        import torch_tensorrt

        compiled = torch_tensorrt.compile(Program(function, *weights), ir="dynamo", inputs=[data(4, 4)], **settings)
    return compiled, built.engines


def communicates(engine):
    """A collective is a layer of the plan that calls NCCL, or an instruction of one of its compiled regions."""
    return re.search(rb"nccl|comm_all(reduce|gather)=", engine.plan) is not None


def test_importing_changes_nothing_and_loads_no_tensorrt():
    check = "import sys, trt_collectives\n"
    check += "assert not [m for m in sys.modules if 'tensorrt' in m.partition('.')[0] or m == 'trt_collectives._cpp']"
    refused = "try: trt_collectives.enable()\nexcept RuntimeError as error: print(error)\nelse: print('is enabled')"
    result = run([sys.executable, "-c", f"{check}\n{refused}"])
    assert result.returncode == 0, result.stdout
    assert ("is enabled" if torch.cuda.is_available() else "use `with trt_collectives.offline():`") in result.stdout


@pytest.mark.stock_export
@pytest.mark.quick
def test_a_lone_collective_is_in_an_engine_despite_min_block_size(world, caplog):
    with caplog.at_level(logging.INFO, "trt_collectives"):
        compiled, [engine] = build(all_reduce, min_block_size=50)
    assert engine.collectives == 1 and communicates(engine)
    assert "1 collective(s) on 1 group(s): 1 in native layers" in caplog.messages
    with pytest.raises(RuntimeError, match=r"built under trt_collectives\.offline"):
        compiled(data(4, 4))


def test_an_unused_result_and_a_gathered_weight_reach_the_plan(world):
    assert not communicates(build(lambda x: x.sin(), min_block_size=1)[1][0])
    assert communicates(build(lambda x: (all_reduce(x), x.sin())[1])[1][0])
    assert communicates(build(lambda x, shard: x @ all_gather(shard), data(1, 4))[1][0])


def test_a_plan_for_a_server_without_python(world):
    with trt_collectives.offline() as built:
        import torch_tensorrt

        program = trt_collectives.export(Program(lambda x: all_reduce(x * 2) + 1), (data(4),))
        plan = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(program, inputs=[data(4)])
    assert plan == built.engines[0].plan and communicates(built.engines[0])


def test_uint8_is_at_the_edge_only_of_an_engine_that_the_cpp_runtime_will_not_run(world):
    model, x = Program(all_gather), torch.ones(4, dtype=torch.uint8)
    with trt_collectives.offline() as built:
        import torch_tensorrt

        assert torch_tensorrt.ENABLED_FEATURES.torch_tensorrt_runtime
        [collective] = trt_collectives.explain(torch_tensorrt.compile(model, inputs=[x])).collectives
        assert "takes no torch.uint8" in collective.placement_reason and not built.engines
        torch_tensorrt.convert_method_to_trt_engine(model, inputs=[x])
    assert communicates(built.engines[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_the_torchscript_frontend_is_refused(world):
    traced = torch.jit.trace(lower_export(all_reduce, data(4)), (data(4),), check_trace=False)
    with trt_collectives.offline(), pytest.raises(ValueError, match=r"TorchScript frontend cannot .* ir='dynamo'"):
        import torch_tensorrt

        torch_tensorrt.compile(traced, ir="ts", inputs=[data(4)])


def test_full_compilation_can_be_required(world):
    assert len(build(lambda x: all_reduce(x).sin(), require_full_compilation=True)[1]) == 1
    with pytest.raises(ValueError, match="default stays in PyTorch"):
        build(lambda x: all_reduce(x).lgamma(), require_full_compilation=True)


def test_a_write_to_a_parameter_is_not_dropped_silently(world):
    with pytest.raises(trt_collectives.CaptureError, match="writes to its parameter weights"):
        build(lambda x, weight: torch.distributed.all_reduce(weight) or x * weight, data(4))


def test_disable_restores_stock_lowering(world):
    with trt_collectives.offline():
        import torch_tensorrt

        trt_collectives.disable()
        stock = torch_tensorrt.compile(
            Program(all_reduce), ir="dynamo", inputs=[data(4)], dryrun=True, min_block_size=1
        )
    assert "fused_nccl_all_reduce" in stock.print_readable(print_output=False)


def test_the_manifest_survives_save_and_load(world, tmp_path):
    """A dry run leaves graphs where the engines would be, so the rest of the module can be saved here."""
    compiled, _ = build(lambda x: all_gather(all_reduce(x).sin()), dryrun=True)
    torch.export.save(torch.export.export(compiled, (data(4, 4),)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert trt_collectives.explain(loaded).collectives == trt_collectives.explain(compiled).collectives
    assert [collective.placement for collective in trt_collectives.explain(loaded).collectives] == ["native"] * 2


def test_the_engine_cache_never_serves_a_graph_with_collectives(world, caplog):
    def without_refit(stock, *args):
        # Caching needs refittable engines, which build only with a driver.
        config = stock(*args)
        config.clear_flag(tensorrt.bindings().BuilderFlag.REFIT)
        return config

    cache = mock.Mock()
    caching = {"cache_built_engines": True, "reuse_cached_engines": True, "immutable_weights": False}
    with trt_collectives.offline(), patches.BUILDER_CONFIG.wrapped(without_refit):
        _, [summing] = build(all_reduce, custom_engine_cache=cache, **caching)
        _, [maximizing] = build(lambda x: all_reduce(x, "max"), custom_engine_cache=cache, **caching)
    assert summing.plan != maximizing.plan and not cache.mock_calls and "the engine cache is off" in caplog.text


def test_each_rank_has_its_own_timing_cache(world):
    compiled, _ = build(all_reduce, timing_cache_path="timing.bin")
    assert next(compiled.children()).settings.timing_cache_path == "timing.bin.rank0"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_resource_partitioning": True}, "ranks would split differently"),
        ({"enable_autocast": True, "autocast_calibration_dataloader": [[torch.ones(4, 4)]]}, "during compilation"),
        ({"require_full_compilation": True}, "stays in PyTorch: NCCL has no bor reduction"),
    ],
)
def test_settings_that_are_refused(world, settings, reason):
    with pytest.raises(ValueError, match=reason):
        build(lambda x: all_reduce(x.int(), "bor"), **settings)


def test_an_emitter_or_target_that_is_not_available():
    with pytest.raises(RuntimeError, match="the plugin emitter is not available: TensorRT-RTX takes no plugins"):
        trt_collectives.offline(backend="plugin").__enter__()
    with pytest.raises(ValueError, match=r"must be one of \(8, 0\), \(8, 6\)"):
        trt_collectives.offline((7, 5)).__enter__()


@pytest.mark.parametrize(
    ("headers", "problem"), [(None, "were not built"), ((10, 16, 0), "were built for TensorRT 10")]
)
def test_full_tensorrt_without_usable_plugins_warns_with_a_hint(headers, problem, caplog):
    full = mock.Mock(__version__="11.1.0")
    with (
        mock.patch.multiple(tensorrt, is_rtx=lambda: False, bindings=lambda: full),
        mock.patch.object(availability, "plugin_headers_version", lambda: headers),
    ):
        assert availability.choose_emitter("auto").name == "native"
    assert problem in caplog.text and "TENSORRT_ROOT" in caplog.text
