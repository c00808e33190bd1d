"""Key-value caches that an engine writes in place. The oracle is the same model in eager, with state of its own."""

import pytest
import torch
import torch.nn.functional as F

import trt_collectives
from tests.support.compiler import engines_of
from tests.support.programs import all_reduce, assert_same, data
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


@pytest.mark.parametrize("reduce", [all_reduce, torch.cos], ids=["sharded", "alone"])
def test_any_batch_and_number_of_tokens(plugin, reduce):
    model, eager = Attention(reduce), Attention(reduce)
    compiled = plugin.compile(model, [new_tokens(), starts(), empty_cache()])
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
