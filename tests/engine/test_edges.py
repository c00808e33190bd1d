"""Dtypes that cannot be at an engine's edge: float64, and under Torch-TensorRT's C++ runtime uint8 and float8."""

import contextlib

import pytest
import torch

from tests.support.compiler import HAS_GPU
from tests.support.programs import Program, all_gather, all_reduce, data

pytestmark = pytest.mark.ranks(2)
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def cpp_runtime(engines):
    with contextlib.ExitStack() as stack:
        if not HAS_GPU:
            from tests.support.stand_ins import with_dtypes_of_the_cpp_runtime

            stack.enter_context(with_dtypes_of_the_cpp_runtime())
        yield


def pixels():
    return (data(4) * 50).abs().to(torch.uint8)


def gathered(y):
    # As bytes in eager, since gloo has no float8.
    return all_gather(y) if torch.compiler.is_exporting() else all_gather(y.view(torch.uint8)).view(FP8)


@pytest.mark.parametrize("use_fast_partitioner", [True, False])
def test_uint8_stays_in_pytorch(plugin, use_fast_partitioner):
    model = Program(lambda x, y: (all_gather(x), all_reduce(x.float() + y), (y.abs() * 9).to(torch.uint8)))
    settings = {"use_fast_partitioner": use_fast_partitioner}
    plugin.check(model, pixels(), data(4), engines=None, in_pytorch=1, settings=settings)


def test_float64_keeps_its_precision(plugin):
    model = Program(lambda x: (all_reduce(x.sin().double() + 2**40) - 2**41).float().cos())
    plugin.check(model, data(4), engines=1, in_pytorch=1)


def test_a_rotary_table_in_float64_keeps_its_precision_before_one_engine(plugin):
    def forward(x, ids):
        angles = torch.outer(torch.cat([ids, ids + 1]).float(), 1 / 7 ** torch.arange(3, dtype=torch.float64))
        return all_reduce(x * angles.cos().float())

    # In float32 these angles would be off by a tenth.
    plugin.check(Program(forward), data(4, 3), torch.tensor([9_000_000, 7_000_000]))


def test_no_token_starts_from_uint8(plugin):
    plugin.check(Program(lambda x, y: (all_reduce(y), x.float())), pixels(), data(4))


@pytest.mark.parametrize(
    ("function", "in_pytorch"),
    [
        (lambda x, shard: (gathered(shard), x + 1)[1], 0),
        (lambda x, shard: (gathered(shard), all_reduce(x)), 1),
        (lambda x, shard: all_reduce(x) + gathered(shard).float(), 0),
        (lambda x, shard: all_reduce(x) + gathered(shard)[:4].float(), 1),
    ],
    ids=["inside", "returned", "cast", "sliced"],
)
def test_fp8_is_only_inside_a_lone_engine(plugin, function, in_pytorch):
    model, x = Program(function, data(2).to(FP8)), data(4)
    compiled = plugin.compile(model, [x], engines=None, in_pytorch=in_pytorch)
    torch.testing.assert_close(compiled(x), model(x))
