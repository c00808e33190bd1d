"""Key-value caches that an engine writes in place. The oracle is the same model in eager, with state of its own."""

import pytest
import torch
import torch.nn.functional as F

import trt_collectives
from tests.support.compiler import HAS_GPU, STRATEGIES, Compiler, engines_of
from tests.support.programs import Program, all_reduce, assert_same, clones, data
from trt_collectives import write_cache

pytestmark = pytest.mark.ranks(2)
BATCH, HEADS, LENGTH, WIDTH = 3, 2, 8, 4


def empty_cache(dtype=torch.float32):
    return data(BATCH, HEADS, LENGTH, WIDTH, seed=9).to(dtype)


def sized(shape, dtype=torch.float32, **ranges):
    """An input whose named sizes have these ranges, and are shared with other inputs."""
    import torch_tensorrt

    shapes = [[ranges[size][which] if size in ranges else size for size in shape] for which in range(3)]
    names = {dim: size for dim, size in enumerate(shape) if size in ranges}
    return torch_tensorrt.Input(
        min_shape=shapes[0], opt_shape=shapes[1], max_shape=shapes[2], dtype=dtype, shared_dims=names
    )


RANGES = {"batch": (1, 2, BATCH), "tokens": (1, 2, 6)}


def new_tokens():
    return sized(("batch", HEADS, "tokens", WIDTH), **RANGES)


def starts():
    return sized(("batch",), torch.int64, **RANGES)


def aliased(compiled):
    return sorted(source for engine in engines_of(compiled) for source, _ in engine.aliased_io.values())


class Attention(torch.nn.Module):
    """Keys are a buffer and values an input."""

    def __init__(self, reduce=all_reduce):
        super().__init__()
        self.reduce = reduce
        self.register_buffer("keys", empty_cache())

    def forward(self, x, at, values):
        keys = write_cache(self.keys, x.sin(), at)[: x.shape[0]]
        values = write_cache(values, self.reduce(x), at)[: x.shape[0]]
        return {"y": self.reduce(F.scaled_dot_product_attention(x, keys, values))}


@pytest.mark.parametrize(
    ("reduce", "options"),
    [
        (all_reduce, {"backend": "plugin", "fused_all_reduce": True}),
        (all_reduce, {"backend": "plugin", **STRATEGIES["overlap"]}),
        (all_reduce, {"backend": "native"}),
        (torch.cos, {"backend": "native"}),
    ],
    ids=["fused", "overlap", "native", "alone"],
)
def test_any_batch_and_number_of_tokens(reduce, options):
    model, eager = Attention(reduce), Attention(reduce)
    compiled = Compiler(**options).compile(model, [new_tokens(), starts(), empty_cache()])
    assert aliased(compiled) == ["buffer_keys", "values"], trt_collectives.explain(compiled).state
    assert not trt_collectives.explain(compiled).in_pytorch
    values, expected_values = empty_cache(), empty_cache()
    for at, tokens in [([0, 2, 1], 6), ([7], 1), ([3, 5], 3), ([7, 0, 4], 1)]:
        x, at = data(len(at), HEADS, tokens, WIDTH, seed=tokens), torch.tensor(at)
        assert_same(compiled(x, at, values), eager(x, at, expected_values))
        assert_same((model.keys, values), (eager.keys, expected_values))


class Cached(torch.nn.Module):
    def __init__(self, write, cache=None):
        super().__init__()
        self.write = write
        self.register_buffer("cache", empty_cache() if cache is None else cache)

    def forward(self, x, at):
        self.write(self.cache, all_reduce(x), at)
        return self.cache.sum(2)


def tokens_of(x):
    return torch.arange(x.shape[2])


def assign(where, what=lambda x: x):
    return lambda cache, x, at: cache.__setitem__(where(x, at), what(x))


def at_an_item(cache, x, at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start + x.shape[2] <= LENGTH)
    cache[first(x), :, start : start + x.shape[2]] = x


def after_a_read(cache, x, at):
    write_cache(cache, x + cache[:1, :, :1], at)


def twice(cache, x, at):
    write_cache(write_cache(cache, x, at), x[:, :, :1] * 2, at * 0)


def first(x):
    return slice(x.shape[0])


ALL = slice(None)
# Each with the reason why it is copied, if it is.
WRITES = {
    "index_copy": (lambda cache, x, at: cache[first(x)].index_copy_(2, at[0] + tokens_of(x), x), None),
    "one index": (assign(lambda x, at: (first(x), ALL, at[:1] - 3), lambda x: x[:, :, :1]), None),
    "one index each": (assign(lambda x, at: (torch.arange(x.shape[0]), ALL, at - 3), lambda x: x[:, :, 0]), None),
    "range": (assign(lambda x, at: (first(x), ALL, tokens_of(x) + 1)), None),
    "slice": (assign(lambda x, at: (first(x), ALL, slice(1, 1 + x.shape[2]))), None),
    "broadcast slice": (assign(lambda x, at: (ALL, ALL, slice(-2, None)), lambda x: x[0, :, :1].half()), None),
    "slice at a size": (
        assign(lambda x, at: (first(x), ALL, slice(x.shape[0], x.shape[0] + 1)), lambda x: x[:, :, :1]),
        None,
    ),
    "slice at an item": (at_an_item, None),
    "view": (lambda cache, x, at: write_cache(cache[first(x)], x, at), None),
    "any positions": (lambda cache, x, at: cache[first(x)].index_copy_(2, 7 - at[0] - tokens_of(x), x), "consecutive"),
    "wrapping": (assign(lambda x, at: (first(x), ALL, tokens_of(x) + at[0] - 3)), "may be negative"),
    "step": (assign(lambda x, at: (ALL, ALL, slice(0, 8, 2)), lambda x: x[:1, :, :1]), "has a step"),
    "last sequences": (
        assign(lambda x, at: (slice(1, 3), ALL, slice(0, 1)), lambda x: x[:1, :, :1]),
        "third dimension",
    ),
    "read": (after_a_read, "old value is read"),
    "twice": (twice, "more than once"),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_models_own_write(plugin, name):
    write, why_copied = WRITES[name]
    model, eager = Cached(write), Cached(write)
    compiled = plugin.compile(model, [new_tokens(), starts()])
    [state] = trt_collectives.explain(compiled).state
    assert (state.is_aliased, aliased(compiled)) == ((False, []) if why_copied else (True, ["buffer_cache"])), state
    assert (why_copied or "") in state.reason
    for at, tokens in [([2, 0, 1], 6), ([7], 1), ([1, 5], 3)]:
        x, at = data(len(at), HEADS, tokens, WIDTH, seed=tokens), torch.tensor(at)
        assert_same(compiled(x, at), eager(x, at))
        assert_same(model.cache, eager.cache)


def call_of(tokens, *at):
    return data(len(at), HEADS, tokens, WIDTH, seed=tokens), torch.tensor(at)


def test_nothing_copies_a_cache(plugin):
    compiled, values = plugin.compile(Attention(), [new_tokens(), starts(), empty_cache()]), empty_cache()
    results = []
    engines_of(compiled)[0].register_forward_hook(lambda _, __, outputs: results.extend(outputs))
    compiled(*call_of(1, 2), values)
    whole = {result.data_ptr() for result in results if result.shape == values.shape}
    assert whole == {compiled.keys.data_ptr(), values.data_ptr()}
    assert not compiled.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def test_a_cache_with_other_strides_than_the_example(plugin):
    compiled, eager = plugin.compile(Attention(), [new_tokens(), starts(), empty_cache()]), Attention()
    values, expected = (
        data(BATCH, LENGTH, HEADS, WIDTH).transpose(1, 2),
        data(BATCH, LENGTH, HEADS, WIDTH).transpose(1, 2),
    )
    assert_same(compiled(*call_of(2, 1, 3), values), eager(*call_of(2, 1, 3), expected))
    assert_same(values, expected)


@pytest.mark.skipif(HAS_GPU, reason="a device-side assertion ends the process")
@pytest.mark.parametrize("name", ["view", "index_copy", "any positions", "twice"])
def test_a_write_outside_the_cache_raises_and_changes_nothing(plugin, name):
    model = Cached(WRITES[name][0])
    compiled = plugin.compile(model, [new_tokens(), starts()])
    for at in (LENGTH - 1, -4):
        with pytest.raises(RuntimeError, match=r"test_caches.py:\d+ writes outside the cache's 8 positions"):
            compiled(*call_of(2, at))
        assert_same(model.cache, empty_cache())


@pytest.mark.parametrize(("dtype", "is_aliased"), [(torch.bfloat16, True), (torch.float16, True), (torch.int32, False)])
def test_other_dtypes(plugin, dtype, is_aliased):
    def forward(x, cache):
        return write_cache(cache, (all_reduce(x) * 9).to(dtype), torch.tensor([5, 1]))

    compiled = plugin.check(Program(forward), data(2, HEADS, 3, WIDTH), cache := empty_cache(dtype))
    assert [state.is_aliased for state in trt_collectives.explain(compiled).state] == [is_aliased]
    assert compiled(data(2, HEADS, 3, WIDTH), cache) is cache


@pytest.mark.parametrize("name", ["view", "index_copy", "slice"])
def test_autocast_leaves_a_cache_in_place(plugin, name):
    model, eager = Cached(WRITES[name][0]), Cached(WRITES[name][0])
    settings = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    compiled = plugin.compile(model, list(call_of(2, 3, 1)), settings=settings)
    assert aliased(compiled) == ["buffer_cache"], trt_collectives.explain(compiled).state
    compiled(*call_of(2, 3, 1)), eager(*call_of(2, 3, 1))
    torch.testing.assert_close(model.cache, eager.cache, atol=0.01, rtol=0.01)


def test_an_engine_ends_after_the_write(plugin):
    model, eager = Attention(), Attention()
    settings = {"torch_executed_ops": {"torch.ops.aten.scaled_dot_product_attention.default"}}
    compiled = plugin.compile(model, [new_tokens(), starts(), empty_cache()], settings=settings, engines=2)
    assert aliased(compiled) == ["buffer_keys", "values"]
    values, expected = empty_cache(), empty_cache()
    for call in (call_of(3, 0, 2), call_of(1, 3)):
        assert_same(compiled(*call, values), eager(*call, expected))
        assert_same((model.keys, values), (eager.keys, expected))


def test_a_loaded_module_takes_any_batch_and_number_of_tokens(plugin, tmp_path):
    import torch_tensorrt

    inputs, eager = [new_tokens(), starts(), torch_tensorrt.Input.from_tensor(empty_cache())], Attention()
    torch_tensorrt.save(plugin.compile(Attention(), inputs), str(tmp_path / "m.pt2"), arg_inputs=inputs, retrace=False)
    loaded = torch_tensorrt.load(str(tmp_path / "m.pt2")).module()
    values, expected = empty_cache(), empty_cache()
    for call in (call_of(3, 0, 2, 1), call_of(1, 3), call_of(2, 4, 5)):
        assert_same(loaded(*call, values), eager(*call, expected))
        assert_same(values, expected)


def test_a_refitted_module_takes_a_smaller_batch(plugin):
    import torch_tensorrt

    inputs, eager = (*call_of(2, 1, 3), empty_cache()), Attention()
    compiled = plugin.compile(Attention(), clones(inputs), settings={"immutable_weights": False})
    refitted = torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(Attention(), clones(inputs)))
    assert_same([refitted(*clones(inputs)), refitted.keys], [eager(*clones(inputs)), eager.keys])


def test_a_bare_engine_says_which_output_is_the_cache(plugin, caplog):
    import torch_tensorrt

    trt_collectives.enable(**plugin.options)
    model = Program(lambda x, cache: write_cache(cache, all_reduce(x), torch.tensor([1])))
    inputs = (data(1, HEADS, 2, WIDTH), empty_cache())
    torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
        trt_collectives.export(model, inputs), inputs=inputs
    )
    assert "output1, the new value of the input y, at that input's address; output2, one bool" in caplog.text
    assert "output3, one float" in caplog.text


@pytest.mark.parametrize("shards", [False, True])
def test_hugging_faces_static_cache(plugin, shards):
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    def make():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
        )
        model = transformers.LlamaForCausalLM(config).eval()
        model.generation_config = transformers.GenerationConfig(
            use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 8}
        )
        for layer in model.model.layers if shards else ():
            layer.mlp.register_forward_hook(lambda _, __, output: all_reduce(output))
        return TorchExportableModuleWithStaticCache(model)

    def step(position):
        return {"input_ids": torch.tensor([[position * 3 + 1]]), "cache_position": torch.tensor([position])}

    compiled, eager = plugin.compile(make(), [], settings={"kwarg_inputs": step(0)}), make()
    assert len(aliased(compiled)) == 4, trt_collectives.explain(compiled).state
    for position in range(4):
        assert_same(compiled(**step(position)), eager(**step(position)))


def test_a_static_cache_that_is_not_yet_allocated_is_refused(plugin):
    import transformers

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = transformers.StaticCache(transformers.LlamaConfig(num_hidden_layers=1), max_cache_len=LENGTH)

        def forward(self, x):
            return sum(self.cache.update(all_reduce(x), x, 0))

    model, eager, x = Decoder(), Decoder(), data(1, HEADS, 2, WIDTH)
    with pytest.raises(trt_collectives.CaptureError, match=r"sets cache.layers\[0\].keys at .*early_initialization"):
        plugin.compile(model, [x])
    model.cache.early_initialization(1, HEADS, WIDTH, x.dtype, x.device)
    compiled = plugin.compile(model, [x])
    assert len(aliased(compiled)) == 2
    for step in range(3):
        assert_same(compiled(x + step), eager(x + step))
