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
    assert aliased(compiled) == ["buffer_keys", "values"]
    assert not trt_collectives.explain(compiled).in_pytorch
    values, expected_values = empty_cache(), empty_cache()
    for at, tokens in [([0, 2, 1], 6), ([7], 1), ([3, 5], 3), ([7, 0, 4], 1)]:
        x, at = data(len(at), HEADS, tokens, WIDTH, seed=tokens), torch.tensor(at)
        assert_same(compiled(x, at, values), eager(x, at, expected_values))
        assert_same((model.keys, values), (eager.keys, expected_values))
