"""The shape of the graphs that the clean-up passes leave. tests/ranks compares their values with eager."""

import cProfile
import operator
import pstats

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import trt_collectives
from tests.support import models
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    data,
    fake_world,
    lower_export,
    op_names,
    run_passes,
    trace,
)
from trt_collectives.graph import queries
from trt_collectives.graph.sites import sites
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.ops.emitters import PLUGIN
from trt_collectives.options import OPTIONAL_PASSES
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context, Target
from trt_collectives.passes.table import CANONICAL, PASSES, WITHOUT_ENGINE


def producer(module):
    [site] = sites(module.graph)
    return queries.name_of(site.inputs[0])


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "reshape",
    [
        lambda y: y.view(2, -1),
        lambda y: torch.ops.aten._unsafe_view(y, [-1]),
        lambda y: torch.ops.aten.reshape(y, [y.shape[1], -1]),
        lambda y: y.unsqueeze(1),
        lambda y: y[None].view(1, -1, 1).squeeze(2).squeeze(),
    ],
)
def test_views_sink_below_an_all_reduce(world, reshape, mode):
    module = trace(lambda x: all_reduce(reshape(x @ x.t())) + 1, data(6, 3), mode=mode)
    run_passes(module, *WITHOUT_ENGINE)
    assert producer(module) == "aten::mm"
    # On a fake group an all-reduce changes nothing.
    torch.testing.assert_close(module(data(6, 3)), reshape(data(6, 3) @ data(6, 3).t()) + 1)


@pytest.mark.stock_export
def test_the_two_user_form_of_megatron(world):
    model = models.megatron()
    program = torch.export.export(model, (data(2, 3, 12),)).run_decompositions()
    lowered = trt_collectives.lower(program)
    assert producer(lowered) == "aten::mm" and "aten::copy" not in op_names(lowered)
    assert producer(trt_collectives.lower(program, skip_passes=["sink_views"])) == "aten::view"
    assert "aten::copy" in op_names(trt_collectives.lower(program, skip_passes=["remove_copies"]))


def test_a_view_does_not_sink_past_a_write(world):
    def forward(x):
        y = x.t() * 1
        copied = torch.ops.aten._reshape_copy(y, [-1])
        y.zero_()
        return all_reduce(copied)

    torch.testing.assert_close(
        trt_collectives.lower(trace(forward, data(2, 3)))(data(2, 3)), data(2, 3).t().reshape(-1)
    )


def test_copies_into_fresh_buffers_disappear_unless_outputs_would_share_memory(world):
    def into_buffer(x):
        whole = x.new_empty(8, 3)
        dist.all_gather_single(whole, x)
        return whole * 2

    def both(x):
        gathered = all_gather(x)
        return gathered, torch.empty_like(gathered).copy_(gathered)

    assert not {"aten::copy", "aten::new_empty"} & set(op_names(lower_export(into_buffer, data(2, 3))))
    first, second = lower_export(both, data(2, 3))(data(2, 3))
    assert first.data_ptr() != second.data_ptr()


def gathers_a_list(x):
    pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x)
    return torch.cat(pieces, 2)


@pytest.mark.parametrize(
    ("function", "shape", "transposes"),
    [
        (lambda x: collectives.all_gather_single(x, 2, dist.group.WORLD), (2, 3, 4), 1),
        (lambda x: collectives.all_gather_single(x, 2, dist.group.WORLD), (1, 1, 4), 0),
        (lambda x: collectives.reduce_scatter_single(x, "sum", 1, dist.group.WORLD), (3, 128, 4), 1),
        (lambda x: collectives.reduce_scatter_single(x, "sum", 1, dist.group.WORLD), (1, 128, 4), 0),
        (gathers_a_list, (2, 3, 4), 1),
    ],
)
def test_the_number_of_layers_is_the_same_for_2_ranks_and_64(function, shape, transposes):

    counts = []

    def count(stock, interpreter, *args):
        counts.append(interpreter.ctx.net.num_layers)
        assert op_names(interpreter.module).count("aten::permute") == transposes
        return stock(interpreter, *args)

    for size in (2, 64):
        with fake_world(size), trt_collectives.offline(), patches.BUILDER_CONFIG.wrapped(count):
            import torch_tensorrt

            torch_tensorrt.compile(Program(function), ir="dynamo", inputs=[data(*shape)])
    assert len(counts) == 2 and counts[0] == counts[1]


def test_with_full_tensorrt_a_test_that_builds_offline_skips(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_rtx", lambda: False)
    with pytest.raises(pytest.skip.Exception, match="need TensorRT-RTX"):
        test_the_number_of_layers_is_the_same_for_2_ranks_and_64(gathers_a_list, (2, 3, 4), 1)


@pytest.mark.parametrize(
    "pieces",
    [lambda y: y.chunk(4)[::-1], lambda y: y.chunk(4)[:3], lambda y: [y[0:2], y[1:3], y[4:6], y[6:8]]],
    ids=["reversed", "incomplete", "overlapping"],
)
def test_pieces_that_do_not_tile_their_source_are_left(world, pieces):
    module = trace(lambda x: torch.cat(pieces(all_gather(x)), 1), data(2, 3))
    outcomes = run_passes(module, *WITHOUT_ENGINE)
    assert "aten::cat" in op_names(module) and outcomes["any_dimension"].skipped


def test_the_whole_pipeline_is_idempotent_keeps_annotations_and_adds_no_guard(world):
    model = models.sequence_parallel(models.Block(), models.mesh.__wrapped__())
    length = ({1: torch.export.Dim("length", min=2, max=64)},)
    module = trt_collectives.export(model, (data(2, 3, 12),), dynamic_shapes=length).module()
    for site in sites(module.graph):
        site.node.meta["custom"] = {"tag": site.call.kind.name}
    shape_env = sites(module.graph)[0].tensors()[0].fake_mode.shape_env
    before = list(shape_env.guards), dict(shape_env.var_to_range), shape_env.num_deferred_runtime_asserts

    options = {"merge_reductions": True, "symmetric": True, "copy_engine": True}
    run_passes(module, *WITHOUT_ENGINE, **options)
    assert (list(shape_env.guards), dict(shape_env.var_to_range), shape_env.num_deferred_runtime_asserts) == before
    assert all(site.node.meta["custom"] == {"tag": site.call.kind.name} for site in sites(module.graph))


def test_functionalize_carries_metadata_over(world):
    module = trace(lambda x: dist.all_reduce(x) or x.sin(), data(3))
    [raw] = [node for node in module.graph.nodes if queries.name_of(node) == "c10d::allreduce_"]
    raw.meta["custom"] = {"tag": 1}
    [site] = sites(trt_collectives.lower(module).graph)
    assert site.node.meta["custom"] == {"tag": 1} and site.node.meta["val"][0].shape == (3,)


@pytest.mark.parametrize("name", OPTIONAL_PASSES)
def test_each_optional_pass_can_be_turned_off(name):
    everything = {
        "bucket_bytes": 64,
        "merge_reductions": True,
        "copy_engine": True,
        "symmetric": True,
        "fused_all_reduce": True,
    }
    module = trace(torch.sin, data(3))
    assert name in run_passes(module, *WITHOUT_ENGINE, **everything)
    assert name not in run_passes(module, *WITHOUT_ENGINE, **everything, skip_passes=[name])


def test_the_work_of_bucketing_grows_as_the_graph_does(world):
    def steps_for(count):
        module = trace(lambda x: [all_reduce(x + i, ("sum", "max")[i % 2]).relu() for i in range(count)], data(4))
        context = Context(trt_collectives.Options(bucket_bytes=1 << 20))
        pipeline.run(CANONICAL, module, context)
        with cProfile.Profile() as profile:
            pipeline.run([PASSES["bucket"]], module, context)
        assert len(sites(module.graph)) == 2
        return pstats.Stats(profile).total_calls

    assert steps_for(160) < 4.4 * steps_for(40)


def test_a_gpus_rms_norm_is_computed_in_float32():
    """Only for a GPU does a trace keep the op whole."""
    graph, x, weight = torch.fx.Graph(), data(4, 8).half() * 300, data(8).half()
    inputs = graph.placeholder("x"), graph.placeholder("weight")
    for node, value in zip(inputs, (x, weight), strict=True):
        node.meta["val"] = value
    norm = graph.call_function(torch.ops.aten._fused_rms_norm.default, (inputs[0], [8], inputs[1], None))
    graph.output(graph.call_function(operator.getitem, (norm, 0)))
    module = torch.fx.GraphModule({}, graph)
    pipeline.run([PASSES["rms_norms"]], module, Context(target=Target(emitter=PLUGIN)))
    module.recompile()
    assert "_fused_rms_norm" not in module.code
    torch.testing.assert_close(module(x, weight), torch.rms_norm(x.float(), [8], weight.float()).half())
