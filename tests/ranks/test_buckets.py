"""Buckets with other collectives between their members, against eager PyTorch."""

import random

import pytest
import torch

import trt_collectives
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    assert_like_eager,
    data,
    grid,
    lower_export,
    rank,
    run_passes,
    size,
    trace,
)
from tests.support.random_programs import random_program
from trt_collectives.distributed.agreement import LiveAgreement
from trt_collectives.distributed.ranks import RankMap
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.graph.sites import sites
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context, Target
from trt_collectives.passes.table import CANONICAL, PASSES
from trt_collectives.schedule import schedule_of


def bucketed(function, *, asks_peers=False, **options):
    """The calls that remain, as "sum*2" for a bucket of two sums. Checks values, idempotence and the ranks' orders."""
    module = trace(function, data(4))
    pipeline.run(CANONICAL, module, Context())
    ranks = RankMap().of(schedule_of(module).groups())
    with Rendezvous(ranks.values(), trt_collectives.Options().timeout, "the test") as rendezvous:
        rounds, agreement = iter(("first", "second")), LiveAgreement(rendezvous, ranks)
        target = Target(agree=lambda _, proposals: agreement.agree(next(rounds), proposals))
        run_passes(
            module, PASSES["bucket"], **{"target": target} if asks_peers else {"bucket_bytes": 1 << 20} | options
        )
    trt_collectives.verify(module)
    assert_like_eager(module, function, data(4))
    return calls(module)


def test_even_all_to_alls_share_a_call_and_uneven_ones_do_not():
    def forward(x):
        uneven = [1 + (peer == rank()) for peer in range(size())]
        return all_to_all(x), all_to_all(x[: size() + 1], uneven, uneven), all_to_all(x.sin()), all_to_all(x[: size()])

    lowered = lower_export(forward, x := data(2 * size(), 3), bucket_bytes=1 << 20)
    assert [len(site.inputs) for site in sites(lowered.graph)] == [1, 3]
    assert_like_eager(lowered, forward, x)


def calls(module):
    return " ".join(
        f"{site.call.reduction if site.call.kind.reduces else site.call.kind}*{len(site.inputs)}".removesuffix("*1")
        for site in sites(module.graph)
    )


def alternating(x):
    return [all_reduce(x + i, reduction).relu() for i, reduction in enumerate(["sum", "max"] * 3)]


def with_results_combined(x):
    both = (all_reduce(x) * all_reduce(x, "max")).sin()
    return both + all_reduce(x + 1, "max"), both + all_reduce(x + 1)


def needed_by_another_signature(x):
    return all_reduce(all_reduce(x).sin(), "max"), all_reduce(x + 1)


def needed_by_what_has_no_bucket(x):
    return all_reduce(x, "max"), all_to_all(all_reduce(x).sin()), all_reduce(x + 1), all_reduce(x + 1, "max")


def each_needs_the_other(x):
    total, largest = all_reduce(x), all_reduce(x, "max")
    return all_reduce(largest), all_reduce(total, "max")


def needed_by_a_call_that_then_moves(x):
    return [all_gather(all_reduce(x + i) * all_reduce(x - i)) for i in range(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (alternating, "sum*3 max*3"),
        (with_results_combined, "max*2 sum*2"),
        (needed_by_another_signature, "sum max sum"),
        (needed_by_what_has_no_bucket, "sum all_to_all sum max*2"),
        (each_needs_the_other, "max sum*2 max"),
        (needed_by_a_call_that_then_moves, "sum*2 sum*2 all_gather*2"),
    ],
)
def test_a_bucket_stays_open_until_a_collective_needs_it(function, expected):
    assert bucketed(function) == expected


@pytest.mark.ranks(2)
def test_each_bucket_fills_on_its_own():
    assert bucketed(alternating, bucket_bytes=32) == "sum*2 max*2 sum max"
    assert bucketed(lambda x: [all_reduce(y) for y in (x, x.repeat(3), x + 1)], bucket_bytes=32) == "sum sum*2"


@pytest.mark.ranks(2)
def test_an_effect_closes_every_bucket():
    def forward(x):
        return alternating(x), torch.rand_like(x) * 0, alternating(x * 2)

    assert bucketed(forward) == "sum*3 max*3 sum*3 max*3"


@pytest.mark.ranks(2)
def test_control_flow_with_collectives_closes_every_bucket():
    def forward(x):
        return alternating(x), torch.cond(x.abs().sum() >= 0, all_reduce, torch.sin, (x,)), alternating(x * 2)

    lowered = trt_collectives.lower(trt_collectives.export(Program(forward), (data(4),)), bucket_bytes=1 << 20)
    assert calls(lowered) == "sum*3 max*3 sum*3 max*3"
    assert_like_eager(lowered, lambda x: (alternating(x), all_reduce(x), alternating(x * 2)), data(4))


@pytest.mark.ranks(2)
def test_only_the_buckets_that_all_ranks_propose_are_formed():
    def forward(x):
        total = all_reduce(x)
        return total, all_reduce(total if rank() == 0 else x, "max"), all_reduce(x + 1), all_reduce(x + 1, "max")

    assert bucketed(forward, asks_peers=True) == "sum sum max*2"


@pytest.mark.ranks(2)
def test_a_rank_that_cannot_ask_its_peers_forms_no_bucket_by_default():
    def forward(x):
        first = all_reduce(x)
        return first, all_reduce(2 * x + (first if rank() == 0 else 0))

    lowered = lower_export(forward, data(4))
    assert calls(lowered) == "sum sum"
    assert_like_eager(lowered, forward, data(4))
    assert calls(lower_export(forward, data(4), bucket_bytes=1 << 20)) == ("sum*2" if rank() else "sum sum")


@pytest.mark.ranks(2)
def test_random_programs_that_differ_between_ranks_are_lowered_alike():
    would_differ = 0
    for seed in range(4):
        model, inputs = random_program(seed, diverge=True, steps=14)
        traced = trace(model.function, *inputs)
        trt_collectives.verify(lowered := trt_collectives.lower(traced))
        assert_like_eager(lowered, model, *inputs)
        try:
            trt_collectives.verify(trt_collectives.lower(traced, bucket_bytes=1 << 20))
        except trt_collectives.ScheduleMismatch:
            would_differ += 1
    assert would_differ


@pytest.mark.ranks(4)
def test_rows_and_columns_alternate_and_one_row_declines():
    row, column = grid()

    def forward(x):
        first = all_reduce(x, group=row)
        second = all_reduce(first if rank() == 0 else x, "max", column)
        return first, second, all_reduce(x + 1, group=row), all_reduce(x + 1, "max", column)

    assert bucketed(forward, asks_peers=True) == ("sum sum max*2" if rank() < 2 else "sum*2 max*2")


@pytest.mark.ranks(4)
def test_random_dependencies_across_groups_never_deadlock():
    groups = [*grid(), None]

    def program(seed):
        def forward(x):
            shared, own, values = random.Random(seed), random.Random(f"{seed} {rank()}"), [x]
            for _ in range(14):
                common, private = (generator.choice([x] * 8 + values) for generator in (shared, own))
                source = private if shared.random() < 0.3 else common
                values.append(all_reduce(source.sin(), shared.choice(["sum", "max"]), shared.choice(groups)))
            return values[1:]

        return forward

    for seed in range(6):
        assert "*" in bucketed(program(seed), asks_peers=True)
