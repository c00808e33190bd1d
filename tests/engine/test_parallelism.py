"""Pipelines and rings, against the model that is not split."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trt_collectives
from tests.support import causal_lms, messages, models
from tests.support.compiler import HAS_GPU, device, profile
from tests.support.programs import Program, all_reduce, assert_same, data, rank, size
from trt_collectives.capture import log_sum_exp

aten = torch.ops.aten


class Stage(torch.nn.Module):
    """One of a Llama's two layers, on two of four ranks. Each call is two microbatches."""

    def __init__(self, model):
        super().__init__()
        self.model, self.is_first = model, rank() < 2
        decoder, styles = model.model, {"colwise": ColwiseParallel(), "rowwise": RowwiseParallel()}
        decoder.layers = decoder.layers[:1] if self.is_first else decoder.layers[1:]
        decoder.norm = torch.nn.Identity() if self.is_first else decoder.norm
        plan = {name: styles[style] for name, style in model.config.base_model_tp_plan.items() if style in styles}
        parallelize_module(decoder, models.mesh(device().type, (2, 2))["tp"], plan, src_data_rank=None)

    def forward(self, input_ids):
        if self.is_first:
            hidden = (self.model.model(part, use_cache=False).last_hidden_state for part in input_ids.chunk(2))
            messages.wait_for([dist.isend(each, rank() + 2) for each in hidden])
            return None
        buffers = [torch.empty(*part.shape, self.model.config.hidden_size) for part in input_ids.chunk(2)]
        logits = []
        for work, hidden in [(dist.irecv(each, rank() - 2), each) for each in buffers]:
            work.wait()
            logits.append(self.model(inputs_embeds=hidden, use_cache=False).logits)
        return torch.cat(logits)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.stock_export
def test_a_llama_in_two_stages_of_two_ranks(plugin):
    whole, stage = causal_lms.tiny(num_hidden_layers=2), Stage(causal_lms.tiny(num_hidden_layers=2))
    shapes = profile((4, 2), (4, 5), (4, 9), dtype=torch.int64)
    compiled = plugin.compile(stage, [shapes], fused_all_reduce=True)
    calls = [each.kind for each in trt_collectives.explain(compiled).collectives]
    assert calls.count("exchange") == 2 and "all_reduce" in calls
    for tokens in (2, 9, 5):
        input_ids = causal_lms.prompts(*[tokens] * 4, seed=tokens)["input_ids"]
        expected = None if stage.is_first else whole(input_ids).logits
        torch.testing.assert_close(compiled(input_ids), expected, rtol=0, atol=2e-4)


@pytest.mark.ranks(2)
def test_stages_that_only_send_and_only_receive(plugin):
    def forward(x):
        if rank() == 0:
            return dist.send(x, 1)
        dist.recv(received := torch.empty(4, 3), 0)
        return received

    plugin.check(Program(forward), data(4, 3))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("batched", "is_causal"), [(True, True), (False, False)], ids=["batch", "permute_tensor"])
@pytest.mark.stock_export
def test_ring_attention_is_one_engine_for_any_length(plugin, batched, is_causal):
    model = Program(lambda x: messages.ring_attention(x, batched=batched, is_causal=is_causal))
    compiled = plugin.compile(model, [profile((1, 2, 1, 8), (1, 2, 128, 8), (1, 2, 160, 8))], overlap=True)
    if not is_causal or rank() == size() - 1:
        report = trt_collectives.explain(compiled)
        assert all(each.overlapped for each in report.collectives), str(report)
    for tokens in (1, 35):
        whole = torch.cat([data(1, 2, tokens, 8, of_rank=each) for each in range(size())], 2)
        expected = F.scaled_dot_product_attention(whole.sin(), whole.cos(), whole * 2, is_causal=is_causal)
        assert_same(compiled(data(1, 2, tokens, 8)), expected.chunk(size(), 2)[rank()])


@pytest.mark.ranks(2)
def test_ring_attention_in_tiles(plugin, monkeypatch):
    monkeypatch.setattr(log_sum_exp, "TILE_ROWS", 6)
    compiled = plugin.compile(Program(messages.ring_attention), [profile((1, 2, 1, 8), (1, 2, 8, 8), (1, 2, 12, 8))])
    for tokens in (1, 7, 12):
        whole = torch.cat([data(1, 2, tokens, 8, of_rank=each) for each in range(size())], 2)
        expected = F.scaled_dot_product_attention(whole.sin(), whole.cos(), whole * 2, is_causal=True)
        assert_same(compiled(data(1, 2, tokens, 8)), expected.chunk(size(), 2)[rank()])


def by_definition(query, key, value, mask):
    scores = (query @ key.transpose(2, 3) * 0.3).masked_fill(~mask, -torch.inf)
    return scores.softmax(3) @ value, scores.logsumexp(3)


def efficient(query, key, value):
    output, sums, *_ = aten._scaled_dot_product_efficient_attention(query, key, value, None, True, 0.0, True, scale=0.3)
    return output, sums[..., : query.shape[2]]


def cudnn(query, key, value):
    output, sums, *_ = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True, scale=0.3)
    return output, sums.squeeze(3)


def flash(query, key, value):
    return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True, scale=0.3)[:2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kernel", "diagonal"), [(efficient, 0), (cudnn, 0), (flash, 3)])
@pytest.mark.stock_export
def test_the_log_sum_exp_of_each_gpu_kernel(plugin, kernel, diagonal):
    """Without a GPU these kernels can be traced and not run, so the definition stands in for them."""

    def operands(x):
        return x[:, :, :5].sin(), all_reduce(x).cos(), x * 2

    model, x = Program(lambda x: kernel(*operands(x))), data(1, 2, 8, 16).half()
    actual = plugin.compile(model, [x])(x)
    expected = by_definition(*(each.float() for each in operands(x)), torch.ones(5, 8, dtype=bool).tril(diagonal))
    for reference in [expected, model(x)] if HAS_GPU else [expected]:
        torch.testing.assert_close(actual, reference, atol=2e-2, rtol=1e-2, check_dtype=False)


@pytest.mark.ranks(2)
@pytest.mark.skipif(HAS_GPU, reason="it is the CPU's kernel")
@pytest.mark.parametrize("way", ["compile", "torch.compile"])
@pytest.mark.stock_export
def test_the_log_sum_exp_with_a_mask_and_grouped_heads(plugin, way):
    def forward(x):
        keys, mask = (
            all_reduce(x)[:, :2],
            torch.zeros(5, 5).masked_fill(torch.ones(5, 5, dtype=bool).triu(), -torch.inf),
        )
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(x.sin(), keys, keys * 2, attn_mask=mask)
        return output, sums.transpose(1, 2).view(-1)

    model, x = Program(forward), data(1, 4, 5, 8)
    if way == "compile":
        plugin.check(model, x, settings={"decompose_attention": True})
        return
    trt_collectives.enable(**plugin.options)
    try:
        assert_same(torch.compile(model, backend="tensorrt", dynamic=False)(x), model(x))
    finally:
        torch.compiler.reset()
