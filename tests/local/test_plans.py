"""What a layer of a causal LM launches and moves at real widths, by the real builder's plans."""

import pytest
import torch

from tests.support import diffusion_plans, plans, quantized_plans
from tests.support.compiler import require_plugins

MAX_LENGTH = 8192


def layer_of(name, batch, dtype, backend):
    return plans.layer_of(name, dtype, max_batch=batch, max_length=MAX_LENGTH, backend=backend)


def names_in(growth):
    return sorted(name for (_, name, _), count in growth.launches().items() for _ in range(count))


def assert_moves_little_more_than_it_must(layer, batch, positions):
    assert 1 <= layer.bytes_moved(batch, positions) / layer.least_bytes(batch, positions) < 1.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batch", "dtype", "launches"),
    [("Qwen3-8B", 16, torch.bfloat16, 8), ("Llama 70B", 1, torch.float16, 8), ("SmolLM2-135M", 1, torch.bfloat16, 9)],
    ids=["Qwen3-8B", "Llama 70B", "SmolLM2-135M"],
)
def test_a_layer_with_the_plugins(name, batch, dtype, launches):
    """At SmolLM2's widths the builder generates its own products for one row, and moves the 320 results of one."""
    require_plugins()
    layer = layer_of(name, batch, dtype, "plugin")
    decode, whole = names_in(layer.decode), layer.decode.two
    assert (len(decode), layer.decode.copies()) == (launches, launches - 8), decode
    assert (decode.count("DecodeAttention"), decode.count("all_reduce residual+rms_norm")) == (1, 2)
    for positions in (512, MAX_LENGTH):
        assert_moves_little_more_than_it_must(layer, batch, positions)
    cache_bytes = layer.cache_bytes * batch * MAX_LENGTH
    assert whole.activation_bytes - whole.scratch_bytes < cache_bytes / 10 and whole.scratch_bytes <= 10_240_000

    assert "_gemm_mha_v2" in names_in(layer.prefill) and layer.prefill.copies() == 3
    # The filled part of one layer's cache, and 2,048 tokens however large the batch.
    assert layer.prefill.two.activation_bytes < cache_bytes + 200e6


@pytest.mark.slow
def test_a_layer_without_plugins_at_batch_1_in_fp16():
    layer = layer_of("Llama 70B", 1, torch.float16, "native")
    decode = names_in(layer.decode)
    # Not prefill's kernel, nor the one that ignores masks.
    assert [name for name in decode if "_mha_" in name] == ["_gemv_mha_v1"]
    assert (len(decode), decode.count("comm_allreduce"), layer.decode.copies()) == (13, 2, 0), decode
    assert_moves_little_more_than_it_must(layer, 1, MAX_LENGTH)
    for stage in (layer.prefill, layer.decode):
        # A kernel that only orders two all-reduces compares its token with zero twice.
        ordering = stage.of(lambda plan: sum({"Gtr", "Lt", "And"} <= set(each.fused) for each in plan.launches))
        assert ordering == 0


@pytest.mark.slow
@pytest.mark.parametrize(("form", "most"), [("FP8 by tensor", 0.55), ("FP8 by channel", 0.55), ("INT4", 0.35)])
def test_decode_moves_little_more_than_its_quantized_weights(form, most):
    require_plugins()
    plan, in_bf16, of_share = quantized_plans.decode_of("Llama 70B", form, max_batch=1)
    assert most - 0.1 < plan.bytes_moved(1, 1) / in_bf16 < most and 0.95 < of_share < 1.05


@pytest.mark.slow
def test_a_rank_saves_and_loads_its_share_and_little_else():
    assert quantized_plans.bytes_over_share("Qwen3-8B", "FP8 by tensor", layers=2) == pytest.approx((1, 1), abs=0.05)


@pytest.mark.slow
def test_ulysses_with_padding_has_fused_attention_and_exposes_only_the_outputs_exchange():
    require_plugins()
    plan, report = diffusion_plans.plan_of(diffusion_plans.WITH_PADDING, layers=3, ulysses_degree=4)
    # Of each block: self-attention and cross-attention.
    assert sum("_mha_" in launch.name for launch in plan.launches) == 6
    assert not [launch for launch in plan.launches if "Scat" in launch.fused]
    exchanges = [(x.overlapped, x.strategy) for x in report.collectives if x.kind == "all_to_all"]
    assert [exchanges[index] for index in range(12) if index % 4 < 3] == [(True, "copy_engine")] * 9
    # One kernel lies between an exchange and the attention or the matmul that follows.
    readers = diffusion_plans.after_each_unpacking(plan)
    assert [[x.kind == "fully_connected" or "_mha_" in x.name for x in each] for each in readers] == [[True]] * 12


@pytest.mark.slow
def test_the_memory_of_rings_grows_with_the_tokens_and_not_their_square():
    require_plugins()
    sizes = diffusion_plans.USUAL, diffusion_plans.DOUBLE
    usual, double = (diffusion_plans.plan_of(each, ring_degree=4)[0].activation_bytes for each in sizes)
    assert double / usual < 2.1
    usual, double = map(diffusion_plans.activation_bytes_of_a_ring_by_hand, (2048, 4096))
    assert double / usual < 2.1
