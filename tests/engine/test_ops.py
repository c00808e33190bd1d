"""Each op inside an engine."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.engine.conftest import ON_FORCED_PATHS
from tests.support.compiler import profile
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    data,
    functional,
    name,
    rank,
    reduce_ranks,
    reduce_scatter,
    size,
    wait,
)
from tests.support.reshaping_programs import KINDS, RETYPING, reshaping_input, retyped_on_one_rank
from trt_collectives import write_cache
from trt_collectives.compiler.settings import unbindable_dtypes
from trt_collectives.ops.kinds import REDUCTIONS

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]


def every_kind(x):
    return all_reduce(x), all_gather(x), reduce_scatter(x, "max"), all_to_all(x), broadcast(x, size() - 1)


def typed(dtype, of_rank):
    values = data(12, 3, of_rank=of_rank)
    if dtype.is_floating_point:
        return values.to(dtype)
    if dtype in (torch.int32, torch.int64):
        # More bits than a float32 holds.
        return (values * 2 ** (26 if dtype == torch.int32 else 40)).to(dtype) + of_rank
    # Large enough that 8-bit sums and products wrap.
    return values > -0.5 if dtype == torch.bool else (values * 50).long().to(dtype)


def rounding_bound(reduction, inputs):
    """How far each element may be from the correctly rounded result, in whatever order the ranks are combined."""
    magnitude = reduce_ranks(reduction, [x.double().abs() for x in inputs])
    # NCCL's average scales each term first, so it rounds more than once even on two ranks.
    rounds_repeatedly = reduction == "avg" or (reduction in ("sum", "product") and len(inputs) > 2)
    if not (inputs[0].is_floating_point() and rounds_repeatedly):
        return torch.zeros_like(magnitude)
    limits = torch.finfo(inputs[0].dtype)
    return len(inputs) * limits.eps * (magnitude + limits.smallest_normal)


def check_every_op_and_reduction(compiler, dtype):
    reductions = [op for op in REDUCTIONS if not (dtype == torch.bool and op == "avg")]

    def forward(x):
        reduced = [collective(x, op) for op in reductions for collective in (all_reduce, reduce_scatter)]
        return *reduced, all_gather(x), all_to_all(x), broadcast(x, 1)

    # gloo lacks several of these, so the right values come from every rank's input.
    inputs = [typed(dtype, peer) for peer in range(size())]

    def whole_and_own_part(compute):
        wholes = [compute(op, inputs) for op in reductions]
        return [x for whole in wholes for x in (whole, whole.chunk(size())[rank()])]

    moved = [torch.cat(inputs), torch.cat([x.chunk(size())[rank()] for x in inputs]), inputs[1]]
    expected, bounds = whole_and_own_part(reduce_ranks) + moved, whole_and_own_part(rounding_bound) + [0] * len(moved)

    # With a GPU, Torch-TensorRT has its C++ runtime.
    outside = (
        {"engines": 0, "in_pytorch": len(expected), "bucket_bytes": 0}
        if dtype in unbindable_dtypes(SimpleNamespace(truncate_double=True), in_runtime=True)
        else {}
    )
    actual = compiler.compile(Program(forward), [inputs[rank()]], **outside)(inputs[rank()])
    assert [(x.dtype, x.shape) for x in actual] == [(dtype, x.shape) for x in expected]
    # A float64 would drop the low bits of an int64.
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    for index, (result, right, bound) in enumerate(zip(actual, expected, bounds, strict=True)):
        assert ((result.to(exact) - right.to(exact)).double().abs() <= bound).all(), f"output {index}"


# Each way of compiling has every dtype on one number of ranks. The C++ tests have every dtype on every number.
WAYS = [pytest.param(way, marks=pytest.mark.ranks(2)) for way in ("plugin", "native")] + ON_FORCED_PATHS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("compiler", WAYS, indirect=True)
def test_every_op_dtype_and_reduction(compiler, dtype):
    check_every_op_and_reduction(compiler, dtype)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("compiler", ["plugin", "native"], indirect=True)
def test_every_op_and_reduction_on_more_ranks(compiler, dtype):
    check_every_op_and_reduction(compiler, dtype)


@pytest.mark.ranks(2)
def test_fp8(plugin):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("NCCL reduces fp8 only from compute capability 9.0")
    check_every_op_and_reduction(plugin, torch.float8_e4m3fn)


@pytest.mark.ranks(2)
def test_a_gathered_fp8_weight_is_cast(plugin):
    shards, x = [typed(torch.float8_e4m3fn, peer) for peer in range(size())], data(2, 24)
    compiled = plugin.compile(Program(lambda x, w: x @ all_gather(w).float(), shards[rank()]), [x])
    torch.testing.assert_close(compiled(x), x @ torch.cat(shards).float())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_casts_to_float8_and_back_stay_in_the_engine(compiler, dtype):
    """Some values are past its range."""
    model = Program(lambda x: all_reduce((x * 256).to(torch.float8_e4m3fn).T.float()))
    compiler.check(model, data(8, 4).to(dtype))


@pytest.mark.ranks(2)
def test_uint8_inside_a_model_runs_in_pytorch(compiler):
    model = Program(lambda x, y: all_gather(all_reduce(x, "max")).float() + y)
    compiler.check(model, typed(torch.uint8, rank()), data(1), in_pytorch=2)


def test_dynamic_shapes_across_the_profile(compiler):
    model = Program(lambda x: (*every_kind(x), all_gather(x.t()), all_to_all(x.t().repeat(size(), 1))))
    compiled = compiler.compile(model, [profile((12, 1), (12, 4), (12, 9))])
    for columns in (1, 4, 9):
        compiler.compare(compiled, model, data(12, columns))


@pytest.mark.quick
def test_empty_and_scalar_tensors(compiler):
    def forward(x):
        empty, scalar = x[:0], x.sum()
        return *every_kind(empty), all_reduce(scalar), broadcast(scalar, 1), all_gather(scalar), all_reduce(x)

    actual = compiler.compile(Program(forward), [data(4, 3)])(data(4, 3))
    inputs = torch.stack([data(4, 3, of_rank=peer) for peer in range(size())])
    sums = inputs.sum((1, 2))
    torch.testing.assert_close(actual, (*[torch.empty(0, 3)] * 5, sums.sum(), sums[1], sums, inputs.sum(0)))


@pytest.mark.ranks(2)
def test_no_empty_tensor_leaves_an_engine(plugin):
    def forward(x):
        nothing = all_gather(x[:0]) * 2 + 1
        return nothing, all_reduce(torch.cat([nothing, x.sin().lgamma()]))

    plugin.check(Program(forward), data(4, 3), engines=2)


@pytest.mark.ranks(2, 3)
def test_transposed_and_sliced_inputs_that_are_read_again(compiler):
    compiler.check(Program(lambda x: (*every_kind(x.t()), *every_kind(x[:, 1::2]), all_reduce(x) - x)), data(12, 12))


@pytest.mark.ranks(3)
def test_coalesced_ops(compiler):
    def forward(x, y):
        results = [
            *functional.all_reduce_coalesced([x, y], "sum", name()),
            *functional.all_gather_into_tensor_coalesced([x, y], size(), name()),
            *functional.reduce_scatter_tensor_coalesced([x, y], "sum", size(), name()),
        ]
        return [wait(result) for result in results]

    compiler.check(Program(forward), data(6, 2), data(3, seed=1))


@pytest.mark.parametrize(
    "rows",
    [lambda a, b: a * (b + 1), lambda a, b: b * (a + 1), lambda a, b: a + 2 * b if a and b else 1],
    ids=["sends nothing", "receives nothing", "has even splits"],
)
def test_uneven_all_to_all(plugin, rows):
    """The patterns are named for what rank 0 does."""
    send, recv = [rows(rank(), peer) for peer in range(size())], [rows(peer, rank()) for peer in range(size())]
    plugin.check(Program(lambda x: all_to_all((x * 2)[: sum(send)], recv, send)), data(40, 2))


@pytest.mark.ranks(3)
def test_what_the_emitter_cannot_do_runs_in_pytorch(compiler, caplog):
    """Rank 0's splits are even, so only the exchange keeps its all-to-all out of a native layer."""
    splits = [1 if 0 in (rank(), peer) else 2 for peer in range(size())]

    def forward(x):
        uneven = all_to_all(x[: sum(splits)] * 2, splits, splits)
        return all_reduce(x + 1), uneven + 1, all_reduce(x.int(), "bor") + 1

    if torch.cuda.is_available():
        pytest.skip("torch's NCCL backend has no bitwise reductions")
    compiler.check(Program(forward), data(6, 2) * 9, engines=None, in_pytorch=1 + (compiler.emitter == "native"))
    assert "stays in PyTorch: NCCL has no bor reduction" in caplog.text


@pytest.mark.ranks(2)
def test_what_one_rank_computes_in_another_dtype_travels_in_the_traced_one(compiler):
    def forward(x):
        indices = retyped_on_one_rank(x, "argmax", 0)
        others = [KINDS[index % len(KINDS)](retyped_on_one_rank(x, each, 1)) for index, each in enumerate(RETYPING)]
        return *(kind(indices) for kind in KINDS), *others

    compiler.check(Program(forward), reshaping_input(2), bucket_bytes=0)


@pytest.mark.ranks(2)
def test_messages_extras_and_caches_get_the_traced_dtype(plugin):
    def forward(x, cache):
        tokens, halves = (retyped_on_one_rank(x, each, 0).contiguous() for each in ("topk", "half by a scalar"))
        dist.send(tokens, 1) if rank() == 0 else dist.recv(tokens, 0)
        write_cache(cache, halves.view(1, 2, 1, 4), x[0, :1].argmax(-1))
        return tokens + 1, all_reduce(x[..., 1].half()) + halves

    cache = torch.zeros(1, 2, 4, 4, dtype=torch.float16)
    plugin.check(Program(forward), reshaping_input(2), cache, fused_all_reduce=True)
