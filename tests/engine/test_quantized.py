"""Quantized checkpoints, against what the tools that wrote them compute."""

import pytest
import torch

import trt_collectives
from tests.support import causal_lms, quantized_checkpoints
from tests.support.compiler import device, profile, require_plugins
from tests.support.programs import Program, all_reduce, data, slow_but_for
from tests.support.quantized_checkpoints import EXPECTED, folder_of
from trt_collectives.ops.dtypes import FP8
from trt_collectives.ops.quantized import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

pytestmark = pytest.mark.ranks(2)

FP8_MATMUL, MATVEC, EXPANDED = "an FP8 matmul", "one kernel that dequantizes", "expanded to a whole matrix on each call"
# What explain says of prefill and of decode.
METHODS = {
    "modelopt-tensor": ({FP8_MATMUL}, {FP8_MATMUL}),
    "modelopt-experts": ({FP8_MATMUL}, {FP8_MATMUL, MATVEC}),
    "compressed-int4-experts": ({EXPANDED}, {MATVEC}),
    "fp8-block": ({EXPANDED}, {MATVEC}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", quantized_checkpoints.SUPPORTED)
def test_each_rank_reads_its_values_and_their_scales(name):
    folder = folder_of(name)
    logits = causal_lms.eager_shard(folder)(quantized_checkpoints.request()["input_ids"]).logits
    # A rank takes a token's scale from its own columns, and so rounds them otherwise.
    tolerance = 0.15 if name.endswith("channel") else 1e-4
    torch.testing.assert_close(logits, torch.load(folder / EXPECTED)["logits"].to(device()), rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_checkpoint_stays_quantized_and_gives_its_tools_tokens(name, tmp_path):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)
    expected, request = torch.load(folder_of(name) / EXPECTED, map_location=device()), quantized_checkpoints.request()
    causal_lms.compiled(folder_of(name), max_batch=2, max_length=64).save(tmp_path)
    model = trt_collectives.load_causal_lm(tmp_path)
    assert model.generate(**request, max_new_tokens=4).tolist() == expected["tokens"].tolist()
    torch.testing.assert_close(model(**request).logits, expected["logits"], rtol=0, atol=1e-4)

    report = trt_collectives.explain(model)
    assert (report.engines, report.in_pytorch) == (2, {})
    for stage, methods in zip(("prefill", "decode"), METHODS[name], strict=True):
        lines = [line for line in str(report).splitlines() if line.startswith(f"{stage}: ")]
        assert {x for x in (FP8_MATMUL, MATVEC, EXPANDED) if any(x in line for line in lines)} == methods
    # q, k and v are joined, and so are gate and up.
    assert sum(x.itemsize == 1 for x in model.weights.values()) == 4
    assert causal_lms.epilogues_of(model) == ["residual+rms_norm"] * 2


def operands(form, *experts):
    """The values, the scale, the input's scale, and whether inputs are rounded by token."""
    values = (data(*experts, 32, 64) * 100).to(FP8)
    if form == "int4":
        values = torch.randint(-128, 128, (*experts, 32, 32), dtype=torch.int8)
    grid = {"tensor": (1, 1) if experts else (), "block": (2, 4), "rows in blocks": (4, 1), "int4": (32, 2)}
    scale = (torch.rand((*experts, *grid.get(form, (32, 1)))) + 0.5) / 100
    is_static = form in ("tensor", "rows in blocks")
    return values, scale, (torch.rand(experts) + 0.5) / 200 if is_static else None, form == "token"


FORMS = ["tensor", "rows in blocks", "token", "channel", "block", "int4"]


@pytest.mark.parametrize("form", slow_but_for("int4", FORMS))
def test_every_method_gives_what_the_op_does(plugin, form):
    """The ops' own code is checked against the tools in tests/local."""
    dense, routed = operands(form), operands(form, 5)

    def forward(x):
        topk_ids = x[:, :6].topk(2).indices
        results = [QUANTIZED_LINEAR(x, *dense, few) for few in (False, True)]
        results += [QUANTIZED_EXPERT_LINEAR(x[:, None], *routed, topk_ids, few) for few in (False, True)]
        return *results, all_reduce(x)

    compiled = plugin.compile(model := Program(forward), [profile((1, 64), (4, 64), (12, 64))])
    for tokens in (1, 12):
        x = data(tokens, 64)
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
