"""Mixtures of experts as Hugging Face loads them, and the product that they are made of."""

import pytest
import torch

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import needs_fake_gpu, profile, require_plugins
from tests.support.programs import Program, all_reduce, data, rank
from trt_collectives.errors import CaptureError
from trt_collectives.ops.routing import EXPERT_LINEAR

pytestmark = pytest.mark.ranks(2)

EXPERTS = 8
FAMILIES = {
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": 16},
}


@pytest.fixture(autouse=True)
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", fused_all_reduce=True, timeout=120)


def compiled_whole(model, **limits):
    compiled = causal_lms.compiled(model, **limits)
    report = trt_collectives.explain(compiled)
    assert (report.engines, report.in_pytorch) == (2, {})
    return compiled


@pytest.mark.parametrize(
    ("family", "plan", "own"),
    [
        pytest.param("qwen3_moe", {}, EXPERTS, marks=pytest.mark.slow),
        ("qwen3_moe", {"ep_size": 2}, EXPERTS // 2),
        pytest.param(
            "mixtral", {"ep_size": 2, "ep_implementation": "all_to_all"}, EXPERTS // 2, marks=pytest.mark.slow
        ),
    ],
)
def test_a_sharded_model_gives_eagers_tokens(family, plan, own, tmp_path):
    whole = causal_lms.tiny(family, **FAMILIES[family])
    model = compiled_whole(causal_lms.loaded_in_shards(whole, tmp_path, **plan))
    assert {each.placement for each in trt_collectives.explain(model).collectives} == {"plugin"}
    assert_generates_alike(model, whole, prompts(7, 2, 5))
    assert_generates_alike(model, whole, prompts(1))
    assert sorted(x.shape for x in model.weights.values() if x.dim() == 3) == [(own, 24, 16), (own, 32, 24)]


@pytest.mark.slow
def test_a_whole_model_in_bfloat16_is_left_as_it_was():
    family = list(FAMILIES)[rank()]
    whole = causal_lms.tiny(family, **FAMILIES[family], initializer_range=0.1).bfloat16()
    implementation = whole.config._experts_implementation
    model = compiled_whole(whole, max_batch=1)
    assert whole.config._experts_implementation == implementation
    assert_generates_alike(model, whole, prompts(6), tolerance=0.03)


def test_quantized_experts_are_refused():
    model = causal_lms.tiny("mixtral", **FAMILIES["mixtral"])
    model.model.layers[0].mlp.experts.to(torch.float8_e4m3fn)
    with pytest.raises(CaptureError, match=r"experts.gate_up_proj is quantized as a torch.float8_e4m3fn.* pass the"):
        causal_lms.compiled(model)


def test_transformers_all_to_all_is_refused_in_a_plain_export(tmp_path):
    whole = causal_lms.tiny("mixtral", **FAMILIES["mixtral"], use_cache=False)
    model = causal_lms.loaded_in_shards(whole, tmp_path, ep_size=2, ep_implementation="all_to_all")
    with pytest.raises(CaptureError, match=r"expert_parallel.py:\d+ .* use trt_collectives.compile_causal_lm"):
        trt_collectives.export(model, (prompts(4)["input_ids"],))


def routings(tokens, experts, choices):
    """At random with repeats and other ranks' experts; all to the same; to none; and with the most partial blocks."""
    generator, pairs = torch.Generator().manual_seed(tokens), torch.arange(tokens * choices, device="cpu")
    yield torch.randint(experts + 2, (tokens, choices), generator=generator, device="cpu")
    yield (pairs.view(tokens, choices) % choices).flip(1)
    yield torch.full((tokens, choices), experts)
    run = max(1, len(pairs) // experts) + 1
    yield (pairs // run).view(choices, tokens).T.contiguous()
    yield torch.where(pairs < experts - choices, pairs + choices, pairs // tokens).view(choices, tokens).T.contiguous()


def two_products(experts, choices):
    def forward(x, chosen, up, down):
        return all_reduce(EXPERT_LINEAR(EXPERT_LINEAR(x.unsqueeze(1), up, chosen, False), down, chosen, True))

    return Program(forward, data(experts, 3, 4), data(experts, 3, 6))


def compiled_products(plugin, model, choices):
    import torch_tensorrt

    tokens = torch.export.Dim("tokens", min=1, max=64)
    examples = (data(4, 4), torch.zeros(4, choices, dtype=torch.int64))
    program = trt_collectives.export(model, examples, dynamic_shapes=[{0: tokens}] * 2)
    shapes = [profile(*((n, x.shape[1]) for n in (1, 4, 64)), dtype=x.dtype) for x in examples]
    return torch_tensorrt.dynamo.compile(program, arg_inputs=shapes, disable_tf32=True)


@pytest.mark.parametrize(("experts", "choices"), [(5, 2), (2, 3), (4, 1)])
def test_the_blocks_hold_any_routing(plugin, experts, choices):
    model = two_products(experts, choices)
    compiled = compiled_products(plugin, model, choices)
    up, down = (torch.cat([each, torch.zeros_like(each)]) for each in model.weights)
    for tokens in (1, 2, 4, 5, 9, 23, 64):
        for chosen in routings(tokens, experts, choices):
            x, chosen = data(tokens, 4), chosen.to(up.device)
            own = chosen.clamp(max=experts)
            expected = all_reduce(torch.einsum("ti,tcji,tcjk->tck", x, up[own], down[own]))
            torch.testing.assert_close(compiled(x, chosen), expected, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(model(x, chosen), expected, rtol=1e-4, atol=1e-4)


@needs_fake_gpu
def test_decode_reads_only_the_chosen_weights_and_prefill_no_more_for_more_tokens(plugin):
    compiled = compiled_products(plugin, two_products(EXPERTS, 2), 2)

    def experts_read(chosen):
        with causal_lms.watching_layers(compiled, "GATHER") as calls:
            compiled(data(len(chosen), 4), torch.tensor(chosen))
        return [indices.tolist() for (source, indices), _ in calls if source.shape == (EXPERTS, 3, 4)][-1]

    assert experts_read([[6, 3]]) == [3, 6]
    assert experts_read([[EXPERTS, 5]]) == [5, 5]
    assert len(experts_read([[6, 3]] * 16)) == len(experts_read([[6, 3]] * 64)) == 2 * EXPERTS - 1
