"""The decode attention kernel against torch's attention and transformers' masks, norms and rotation."""

import contextlib
import math
import mmap
import random
from unittest import mock

import pytest
import torch
from transformers import masking_utils
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, device
from tests.support.programs import rank
from trt_collectives import CollectiveError
from trt_collectives.runtime import attention, attention_check
from trt_collectives.runtime.attention_example import Example, Row
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)

FP32, FP16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
H100 = 132
LLAMA_NORM, GEMMA_NORM = "rms_norm 1e-06 round weight", "rms_norm 1e-06 1+weight"


def layer(heads=4, kv_heads=2, head_dim=8, **others):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": head_dim}
    options = {"window": 0, "chunk": 0, "rotary_dim": 0, "has_sinks": 0, "softcap": 0.0, "norm": "none"}
    return {"cache": 1, "slots": 4, "max_length": 600, "scale": head_dim**-0.5} | shape | options | others


def own_share(cases):
    """The kernel involves no peer, so the two ranks divide the cases."""
    return list(cases)[rank() :: 2]


def new_token_by_transformers(example):
    fields = example.fields
    heads, kv_heads, width = fields["heads"], fields["kv_heads"], fields["head_dim"]
    query, key, value = example.qkv.tensor_split([heads * width, (heads + kv_heads) * width], -1)
    pair = [x.unflatten(-1, (-1, width)).transpose(1, 2) for x in (query, key)]
    for i, weight in enumerate(example.weights):
        norm = {LLAMA_NORM: LlamaRMSNorm, GEMMA_NORM: Gemma3RMSNorm}[fields["norm"]](width, 1e-6)
        norm.weight = torch.nn.Parameter(weight)
        pair[i] = norm(pair[i])
    if example.rotation:
        pair = apply_rotary_pos_emb(*pair, *example.rotation)
    return *pair, value.unflatten(-1, (kv_heads, -1)).transpose(1, 2)


def mask_by_transformers(example, row):
    rules = [masking_utils.causal_mask_function]
    if window := example.fields["window"]:
        rules.append(masking_utils.sliding_window_overlay(window))
    if chunk := example.fields["chunk"]:
        rules.append(masking_utils.chunked_overlay(chunk, torch.tensor([row.start])))
    positions, past_len = torch.arange(example.fields["max_length"]), torch.tensor(row.past_len)
    sees = masking_utils.and_masks(*rules)(0, 0, past_len, positions) & example.mask[row.slot]
    return sees & (positions >= row.start) | (positions == past_len)


def attention_by_torch(example):
    """A sink is one more key, and a soft cap a bias on each score."""
    fields, outputs = example.fields, []
    for row, query, key, value in zip(example.rows, *new_token_by_transformers(example), strict=True):
        keys, values = example.keys[row.slot].double(), example.values[row.slot].double()
        keys[:, row.past_len], values[:, row.past_len] = key[:, 0], value[:, 0]
        sees = mask_by_transformers(example, row)
        keys, values = (torch.nn.functional.pad(x[:, sees], (0, 0, 0, 1)) for x in (keys, values))
        query = query.double().view(fields["kv_heads"], -1, fields["head_dim"])
        scores, cap = query @ keys.mT * fields["scale"], fields["softcap"]
        bias = cap * (scores / cap).tanh() - scores if cap else torch.zeros_like(scores)
        bias[..., -1] = example.sinks[0].view(query.shape[:2]) if example.sinks else -math.inf
        output = torch.nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=fields["scale"])
        outputs.append(output.reshape(1, -1))
    return torch.stack(outputs)


def launch(example, multiprocessors=H100):
    return attention.launch(example.inputs, multiprocessors=multiprocessors, **example.fields)


def assert_right(example, output):
    case = example.fields, example.dtype, example.rows
    with torch.device("cpu"):
        want, tolerance = attention_by_torch(example), example.expected()[1]
    assert output.dtype == example.dtype and output.shape == want.shape
    assert ((output.cpu() - want).abs() <= tolerance).all(), case
    assert not example.faults(output), case


def check(fields, dtype, rows, multiprocessors=H100, **options):
    example = Example(fields, dtype, [Row(*row) for row in rows], device(), **options)
    assert_right(example, launch(example, multiprocessors))
    return example


# Split and merged; short; and a first token.
ROWS = [(3, 21, 599), (0, 2, 40), (1, 0, 0)]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_around_each_boundary(dtype):
    for past_len in own_share([0, 1, 15, 16, 17, 32, 127, 128, 129, 255, 256, 257, 368, 369, 512, 599]):
        check(layer(2, 1), dtype, [(2, 0, past_len)], holes=0)


def test_32768_positions():
    for dtype, multiprocessors in own_share([(BF16, H100), (FP32, H100), (FP32, 1), (FP16, 1)]):
        check(layer(2, 1, 16, slots=1, max_length=32768), dtype, [(0, 0, 32767)], multiprocessors)


@pytest.mark.parametrize("dtype", DTYPES)
def test_widths(dtype):
    widths = [(1, 1), (6, 6), (20, 12), (8, 24), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]
    for head_dim, v_head_dim in own_share([*widths, (511, 509), (512, 512)]):
        fields = layer(3, 1, head_dim, v_head_dim=v_head_dim, rotary_dim=head_dim // 2 * 2, norm=LLAMA_NORM)
        check(fields, dtype, [(3, 200, 599), (0, 2, 20)])


@pytest.mark.parametrize(("dtype", "head_dim"), [(FP32, 8), (BF16, 8), (FP16, 128), (BF16, 136)])
def test_groups(dtype, head_dim):
    for group, kv_heads in own_share([(1, 3), (7, 2), (8, 1), (9, 1), (16, 1), (20, 2), (48, 1)]):
        fields = layer(group * kv_heads, kv_heads, head_dim, has_sinks=1, max_length=100)
        check(fields, dtype, [(3, 21, 99), (0, 2, 7)])


def test_large_groups_are_split_and_merged():
    for dtype in own_share([FP32, BF16]):
        fields = layer(20, 1, 64, v_head_dim=16, max_length=800)
        assert attention.workspace_bytes(fields, dtype, 1)
        check(fields, dtype, [(3, 0, 799)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_options(dtype):
    options = [
        *({"window": window} for window in (1, 2, 33, 500, 2**31 - 1)),
        *({"chunk": chunk} for chunk in (1, 19, 578, 579)),
        {"softcap": 1.5},
        {"has_sinks": 1},
        {"rotary_dim": 4},
        {"norm": GEMMA_NORM},
        {"scale": -1.0},
        {"window": 450, "chunk": 590, "softcap": 2.0, "has_sinks": 1, "rotary_dim": 8, "norm": LLAMA_NORM},
    ]
    for option in own_share(options):
        check(layer(**option), dtype, ROWS)


def test_random_layers():
    for seed in own_share(range(24)):
        draw = random.Random(seed)
        kv_heads, head_dim, length = draw.randint(1, 2), draw.choice([2, 8, 10, 40, 72]), draw.randint(1, 900)
        fields = layer(kv_heads * draw.randint(1, 10), kv_heads, head_dim, max_length=length, cache=draw.randrange(3))
        options = {
            "v_head_dim": draw.choice([3, 8, 16]),
            "window": draw.randint(1, length),
            "chunk": draw.randint(1, length),
            "rotary_dim": 2 * draw.randint(1, head_dim // 2),
            "has_sinks": 1,
            "softcap": 4.0,
            "norm": draw.choice([LLAMA_NORM, GEMMA_NORM]),
        }
        fields |= {name: value for name, value in options.items() if draw.random() < 0.4}
        past_lens = [length - 1, draw.randrange(length)]
        rows = [(slot, draw.randint(0, n // 4), n) for slot, n in zip(draw.sample(range(4), 2), past_lens, strict=True)]
        check(fields, draw.choice(DTYPES), rows, draw.choice([1, 8, H100]), holes=draw.choice([0, 0.5]), seed=seed)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_row_that_sees_only_itself(dtype):
    check(layer(), dtype, ROWS, holes=1)
    check(layer(), dtype, [(0, 50, 40), (1, 40, 40)])


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_scores_far_from_zero(dtype):
    """Each query points away from, or along, all keys, so that exp(score) is 0 or infinite in fp32."""
    example = Example(layer(2, 1), dtype, [Row(0, 0, 599)], device())
    example.qkv[..., 0], example.qkv[..., 8], example.qkv[..., 16] = 24, -24, 16
    example.keys[..., 0] += 16 - example.keys[..., 0].nan_to_num()
    example.inputs[0].copy_(example.qkv)
    example.caches[0].copy_(example.keys)
    assert_right(example, launch(example))


def test_weights_and_sinks_may_be_fp32():
    example = Example(layer(norm=GEMMA_NORM, has_sinks=1), BF16, [Row(*row) for row in ROWS], device())
    narrow = launch(example)
    example.inputs[-3:] = [x.float() for x in example.inputs[-3:]]
    assert torch.equal(launch(example), narrow)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_the_cache_gets_the_bits_that_transformers_would_write(dtype):
    example = check(layer(2, 2, 64, rotary_dim=48, norm=LLAMA_NORM), dtype, [(1, 0, 5)])
    with torch.device("cpu"):
        _, *news = new_token_by_transformers(example)
    for cache, new in zip(example.caches, news, strict=True):
        assert torch.equal(cache[1, :, 5].cpu(), new[0, :, 0])


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_launches_repeat_to_the_bit_whichever_block_is_last(dtype):
    example = check(layer(2, 1), dtype, [(0, 0, 599)])
    first = launch(example)
    with contextlib.nullcontext() if HAS_GPU else fake_gpu.settings(multiprocessors=4, kernel_jitter=1):
        assert all(torch.equal(launch(example), first) for _ in range(4))


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_rows_outside_the_cache_give_zeros_and_write_nothing(dtype):
    example = Example(layer(slots=6), dtype, [Row(slot, 0, 500) for slot in range(6)], device())
    example.inputs[2].copy_(torch.tensor([-1, 6, 2**31 - 1, 3, 4, 5]))
    example.inputs[4].copy_(torch.tensor([500, 500, 500, -1, 600, 2**31 - 1]))
    assert not launch(example).any() and not example.counters.any()
    for cache, before in zip(example.caches, (example.keys, example.values), strict=True):
        torch.testing.assert_close(cache.cpu(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(HAS_GPU, reason="it relies on the host's memory being mapped on first use")
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_offsets_beyond_32_bits(dtype):

    length, width = 2**23 + 2**10, 256
    small = Example(layer(1, 1, width, slots=2, max_length=64, window=20), dtype, [Row(1, 0, 63)], device(), holes=0)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = [mmap.mmap(-1, 2 * length * width * dtype.itemsize, flags) for _ in small.caches]
    caches = [torch.frombuffer(each, dtype=dtype).view(2, 1, length, width)[:, :, -64:] for each in memory]
    for index, (cache, source) in enumerate(zip(caches, small.caches, strict=True)):
        small.inputs[1][3 + index] = cache.copy_(source).untyped_storage().data_ptr()
    small.caches = caches
    small.inputs[4][0], small.inputs[5] = length - 1, torch.full((2, length // 32), -1, dtype=torch.int32)
    assert_right(small, attention.launch(small.inputs, **small.fields | {"max_length": length}))


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_graph_follows_the_lengths_and_slots_of_each_replay(dtype):
    fields = layer(2, 1, rotary_dim=8)
    captured = Example(fields, dtype, [Row(0, 0, 1), Row(1, 0, 1)], device())
    output = torch.empty(2, 1, 16, dtype=dtype)
    workspace = torch.empty(attention.workspace_bytes(fields, dtype, 2), dtype=torch.uint8)
    inputs = [(x.data_ptr(), str(x.dtype).removeprefix("torch."), x.numel()) for x in captured.inputs]
    graph = torch.cuda.CUDAGraph() if HAS_GPU else fake_gpu.Graph()
    with torch.cuda.graph(graph) if HAS_GPU else graph:
        stream = torch.cuda.current_stream().cuda_stream if HAS_GPU else 0
        addresses = output.data_ptr(), workspace.data_ptr(), stream
        # On the fakes, cpp.decode_attention would wait, which a capture does not allow.
        launch_only = getattr(cpp.decode_attention, "__wrapped__", cpp.decode_attention)
        launch_only(cpp.AttentionLayer(**fields), 2, inputs, *addresses, H100)
    for seed, rows in enumerate([[(2, 0, 599), (0, 3, 4)], [(1, 9, 30), (3, 100, 520)], [(0, 0, 400), (1, 0, 599)]]):
        example = Example(fields, dtype, [Row(*row) for row in rows], device(), seed=seed)
        for target, source in zip(captured.inputs, example.inputs, strict=True):
            target.copy_(source)
        graph.replay()
        assert_right(example, output)
    graph.reset()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_workspace_is_small_and_covers_smaller_batches(dtype):
    for heads, kv_heads, width in [(3, 1, 64), (16, 4, 128), (8, 1, 128), (48, 1, 128), (16, 1, 256), (2, 1, 8)]:
        for length in (16, 512, 8192, 2**20):
            fields = layer(heads, kv_heads, width, slots=64, max_length=length)
            sizes = [attention.workspace_bytes(fields, dtype, batch) for batch in range(1, 65)]
            row_bytes = kv_heads * length * 2 * width * dtype.itemsize
            assert sizes == sorted(sizes) and all(16 * size <= (1 + i) * row_bytes for i, size in enumerate(sizes))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[..., 1:], "qkv has 189 elements instead of 192"),
        (0, lambda x: x.double(), "qkv cannot be float64"),
        (0, lambda x: x.expand(-1, 2, -1), "one token for each row"),
        (0, lambda x: x.repeat(2, 1, 1), "a batch of 6 does not fit in 4 slots"),
        (1, lambda x: x[:-1], "addresses has 4 elements instead of 5"),
        (4, lambda x: x.long(), "past_len cannot be int64"),
        (5, lambda x: x[:, 1:], "visible has 72 elements instead of 76"),
        (6, lambda x: x.float(), "cos cannot be float32 in attention of float16"),
        (7, lambda x: x[:1], "sin has 4 elements instead of 12"),
        (8, lambda x: x.bfloat16(), "sinks cannot be bfloat16"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(index, change, message):
    example = Example(layer(rotary_dim=4, has_sinks=1), FP16, [Row(*row) for row in ROWS], device())
    example.inputs[index] = change(example.inputs[index])
    with pytest.raises(CollectiveError, match=message):
        launch(example)


@pytest.fixture
def unchecked():
    attention_check._check.cache_clear()


@pytest.mark.quick
@pytest.mark.usefixtures("unchecked")
def test_the_self_test_passes_once_for_each_kind_of_layer():
    qwen = layer(32, 8, 128, rotary_dim=128, norm=LLAMA_NORM, max_length=2**20, slots=256), BF16
    odd = layer(48, 1, 6, window=4, chunk=8, softcap=50.0, has_sinks=1, scale=1.0), FP32
    [(fields, dtype)] = own_share([qwen, odd])
    state = torch.get_rng_state()
    with mock.patch.object(attention, "launch", wraps=attention.launch) as launches:
        line = attention_check.check(fields, dtype, device())
        assert attention_check.check(fields | {"cache": 7, "max_length": 64}, dtype, device()) == line
    assert f"head_dim {fields['head_dim']}) matches PyTorch" in line and launches.call_count == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("fault", ["did not finish within", "cudaLaunchKernel failed", "head_dim 513 is out of range"])
def test_a_failed_self_test_names_the_option(fault, monkeypatch):
    with contextlib.ExitStack() as stack:
        if "finish" in fault:
            monkeypatch.setattr(attention_check, "DEADLINE_SECONDS", 0.01)
            monkeypatch.setattr(attention_check, "_own_stream", lambda _: contextlib.nullcontext(lambda: False))
        elif "Launch" in fault:
            if HAS_GPU:
                pytest.skip("only the fake can be made to fail")
            stack.enter_context(fake_gpu.failing("cudaLaunchKernel"))
        with pytest.raises(CollectiveError, match=rf"{fault}.*enable\(attention_kernel=False\)"):
            attention_check.check(layer(head_dim=513 if "513" in fault else 8), FP32, device())
