"""What the passes behind fused_all_reduce take, and what they say of the rest."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trt_collectives
from tests.support import epilogues, models
from tests.support.epilogues import WIDTH, llama
from tests.support.models import Logits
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
from trt_collectives.graph.meta import EPILOGUE_REASON
from trt_collectives.graph.sites import sites
from trt_collectives.ops import library
from trt_collectives.ops.epilogue import Epilogue
from trt_collectives.passes.context import Target
from trt_collectives.passes.table import CANONICAL, PASSES, WITHOUT_ENGINE

SCHEDULING = WITHOUT_ENGINE[WITHOUT_ENGINE.index(PASSES["routed_rows"]) :]
FUSED = {"fused_all_reduce": True, "bucket_bytes": 0}


def fused_sites(function, *inputs, target=None, **options):
    module = trace(function, *inputs)
    run_passes(module, *CANONICAL, *SCHEDULING, target=target, **FUSED | options)
    return sites(module.graph)


def half(*shape):
    return data(*shape).bfloat16()


@pytest.mark.parametrize("dtype", epilogues.FLOAT_DTYPES, ids=str)
def test_each_block_becomes_one_op(world, dtype):
    program = trt_collectives.export(*epilogues.every_block(dtype))
    report = trt_collectives.explain(program, backend="plugin", **FUSED)
    assert [(c.strategy, c.epilogue) for c in report.collectives] == [
        ("fused", name) for _, name in epilogues.BLOCKS.values()
    ]
    left = {name for name in op_names(trt_collectives.lower(program, **FUSED)) if name.startswith("aten::")}
    assert left == {"aten::mul", "aten::neg", "aten::flip"}


@pytest.mark.parametrize(
    ("norm", "text"),
    [
        (epilogues.llama, "rms_norm 1e-05 round weight"),
        (epilogues.gemma, "rms_norm 1e-05 1+weight"),
        (epilogues.olmo, "rms_norm 1e-05 weight"),
        (lambda x, w: F.rms_norm(x, [WIDTH], None, 0.5) * w, "rms_norm 0.5 round weight"),
        (lambda x, w: F.layer_norm(x.float(), [WIDTH], w.float()).to(x.dtype), "layer_norm 1e-05 weight"),
        (lambda x, w: F.rms_norm(x, [WIDTH], w.float().type_as(x), -0.0), "rms_norm 0.0 weight"),
        # This 1 + weight is rounded, so it stays in the graph.
        (lambda x, w: F.rms_norm(x, [WIDTH], 1 + w, 0), "rms_norm 0.0 weight"),
        # The product is in float32, which the op does not give.
        (lambda x, w: w.float() * F.rms_norm(x, [WIDTH], None, 1), "rms_norm 1.0"),
    ],
)
def test_a_norm_is_described_as_it_rounds(world, norm, text):
    dynamic = {"dynamic_shapes": [{0: torch.export.Dim("tokens")}, None]}
    lowered = lower_export(lambda x, w: norm(all_reduce(x), w), half(3, WIDTH), half(WIDTH), **dynamic, **FUSED)
    [site] = sites(lowered.graph)
    assert str(site.call.epilogue) == text and Epilogue.parse(text) == site.call.epilogue


def scaled_by(statistic):
    return lambda x, _: (x.float() * statistic(x.float())).to(x.dtype)


NOT_A_NORM = "nor a norm over the last dimension that computes in float32 and gives bfloat16"


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda x, _: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5), NOT_A_NORM),
        (scaled_by(lambda x: x.pow(2).mean(0, keepdim=True).rsqrt()), NOT_A_NORM),
        (scaled_by(lambda x: x.pow(2).mean(-1).rsqrt()), NOT_A_NORM),
        (scaled_by(lambda x: x.pow(2).sum(-1, keepdim=True).rsqrt()), NOT_A_NORM),
        (scaled_by(lambda x: (x.pow(2).sum(-1, keepdim=True) / (WIDTH - 1)).rsqrt()), NOT_A_NORM),
        (scaled_by(lambda x: 1 / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-5)), NOT_A_NORM),
        (scaled_by(lambda x: x.pow(2).mean(-1, keepdim=True).sqrt()), NOT_A_NORM),
        (scaled_by(lambda x: x.pow(4).mean(-1, keepdim=True).rsqrt()), NOT_A_NORM),
        (scaled_by(lambda x: x.var(-1, correction=0, keepdim=True).rsqrt()), NOT_A_NORM),
        (
            lambda x, _: ((w := x.float()) - w.mean(-1, True)).mul(w.var(-1, keepdim=True).rsqrt()).to(x.dtype),
            NOT_A_NORM,
        ),
        (lambda x, _: F.layer_norm(x, x.shape), NOT_A_NORM),
        (lambda x, y: x + y.float(), "no bfloat16 bias or residual follows"),
        (lambda x, y: x + y[:, :1], "no bfloat16 bias or residual follows"),
        (lambda x, y: torch.add(x, y, alpha=2), "no bfloat16 bias or residual follows"),
        (lambda x, y: x + x.sin(), "needs this collective's result"),
        (lambda x, y: x + all_gather(y)[:WIDTH], "a later one's"),
        (lambda x, y: x + torch.rand_like(y), "an op with effects"),
        (lambda x, y: y.t() + x, "not contiguous"),
        (lambda x, y: x.add_(y), "the graph writes in place"),
    ],
)
@pytest.mark.quick
def test_what_only_looks_alike_is_left_with_a_reason(world, after, reason):
    site = fused_sites(lambda x, y: after(all_reduce(x), y), half(WIDTH, WIDTH), half(WIDTH, WIDTH))[0]
    assert not site.call.epilogue and reason in site.node.meta[EPILOGUE_REASON]
    assert site.call.strategy == "fused"


def test_a_norms_unused_statistics_go_with_it(world):
    module = trace(lambda x: torch.native_layer_norm(all_reduce(x), [WIDTH], None, None, 1e-5)[0], half(3, WIDTH))
    assert not [name for name in op_names(trt_collectives.lower(module, **FUSED)) if name.startswith("aten::")]


def test_only_a_value_with_another_reader_is_kept(world):
    def forward(x, y, weight):
        first = all_reduce(x) + y
        second = all_reduce(llama(first, weight)) + first
        total = all_reduce(llama(second, weight))
        return llama(total + y, weight), total.float()

    found = fused_sites(forward, half(3, WIDTH), half(3, WIDTH), half(WIDTH))
    norm = "rms_norm 1e-05 round weight"
    assert [str(site.call.epilogue) for site in found] == [
        f"residual, keep, {norm}",
        f"residual, {norm}",
        f"keep, residual, {norm}",
    ]


def test_a_residual_goes_from_op_to_op_with_no_reshape_between(world):
    lowered = trt_collectives.lower(trace(epilogues.stack(), data(2, 3, WIDTH)), **FUSED)
    first, second = sites(lowered.graph)
    assert second.extras[0].args == (first.node, 1) and second.inputs[0].target is torch.ops.aten.mm.default


def test_the_kernel_is_agreed_but_the_epilogue_is_local(world):
    def forward(x, y):
        return all_reduce(x) + y

    inputs = half(3, WIDTH), half(3, WIDTH)
    for arguments in (
        {"target": Target(agree=lambda *_: {})},
        {"target": Target(has_windows=lambda _: False)},
        {"fused_all_reduce_max_bytes": 3 * WIDTH * 2 - 1},
        {"skip_passes": ["fused_kernel"]},
    ):
        [site] = fused_sites(forward, *inputs, **arguments)
        assert (site.call.strategy, site.call.epilogue.name) == ("direct", "residual")
    [site] = fused_sites(forward, *inputs, fused_all_reduce_max_bytes=3 * WIDTH * 2, symmetric=True, overlap=True)
    assert (site.call.strategy, site.call.phase) == ("fused", "whole")
    [site] = fused_sites(forward, *inputs, fused_all_reduce_max_bytes=1, overlap=True)
    assert "left to overlap" in site.node.meta[EPILOGUE_REASON]


def test_nine_ranks_get_the_epilogue_without_the_kernel():
    with fake_world(9):
        [site] = fused_sites(lambda x: all_reduce(x) + x, half(3, WIDTH))
    assert (site.call.strategy, site.call.epilogue.name) == ("direct", "residual")


@pytest.mark.quick
def test_the_report_names_what_was_fused_and_says_why_not(world):
    def forward(x):
        hidden = F.rms_norm(all_reduce(x) + x, [WIDTH])
        return all_reduce(all_reduce(all_reduce(hidden, "max")).long())

    program = trt_collectives.export(Program(forward), (data(3, WIDTH),))
    report = trt_collectives.explain(program, backend="plugin", **FUSED)
    assert [c.epilogue for c in report.collectives] == ["residual+rms_norm", "", "", ""]
    for text in ("2 fused, 1 with an epilogue", "not an all-reduce that sums", "no float32 bias", "is not float32"):
        assert text in str(report)
    assert json.loads(report.to_json())["collectives"][0]["epilogue"] == "residual+rms_norm"

    [native, *_] = trt_collectives.explain(program, backend="native", **FUSED).collectives
    assert native.strategy == "direct" and "saves no launch" in native.epilogue_reason
    by_default = trt_collectives.explain(program)
    assert "  epilogue" not in str(by_default) and "fused_all_reduce=True" in by_default.collectives[0].epilogue_reason


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("Qwen3", ["residual+rms_norm"] * 2),
        ("Gemma2", ["rms_norm+residual+rms_norm"] * 2),
        ("Olmo2", ["rms_norm+residual", "rms_norm+residual+rms_norm"]),
    ],
)
def test_hugging_face_families(family, expected):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=16, num_hidden_layers=1, head_dim=16, pad_token_id=0, eos_token_id=1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # These two layers' inputs are whole, so the plan suits every family's attention.
    plan = {name: RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate()) for name in ("self_attn.o_proj",)}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    with fake_world(2):
        parallelize_module(model.model.layers[0], models.mesh.__wrapped__(), plan, src_data_rank=None)
        program = trt_collectives.export(Logits(model), (torch.ones(1, 3, dtype=torch.int64),))
        assert [c.epilogue for c in trt_collectives.explain(program, backend="plugin", **FUSED).collectives] == expected


def test_an_op_with_a_bad_epilogue_is_refused(world):
    [site] = fused_sites(lambda x: all_reduce(x) + x, data(4))
    op, (_, *description, _, _, _, _) = library.pack(site.call, [])
    x = data(4)
    for inputs, extras, text, message in (
        ([x], [x], "gelu", "'gelu' is not an epilogue"),
        ([x], [], "residual", "takes 1 extras, not 0"),
        ([x, x], [x], "residual", "sums one tensor"),
    ):
        with pytest.raises(ValueError, match=message):
            op(inputs, *description, [], extras, text)
