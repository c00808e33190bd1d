"""Sends, receives and collectives with a root: lowered and run over gloo, and verified."""

import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import messages
from tests.support.messages import neighbours, wait_for
from tests.support.programs import Program, all_reduce, assert_like_eager, data, kinds, lower_export, rank, size, trace
from trt_collectives import ScheduleMismatch
from trt_collectives.compiler.exporting import around_torch_export
from trt_collectives.integrations.patching import Symbol

HERE = r"at \S*test_messages.py:\d+"


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("function", messages.PROGRAMS, ids=lambda function: function.__name__)
def test_lowered_programs_are_like_eager(function):
    file = io.BytesIO()
    torch.export.save(trt_collectives.export(Program(function), (data(4, 3),)), file)
    program = torch.export.load(file)
    trt_collectives.verify(program, timeout=60)
    assert_like_eager(trt_collectives.lower(program), function, data(4, 3))
    traced = trt_collectives.lower(trace(function, data(4, 3)))
    trt_collectives.verify(traced, timeout=60)
    assert_like_eager(traced, function, data(4, 3))


def torch_export_when_enabled(*args):
    with Symbol("torch.export._trace:_export").wrapped(around_torch_export):
        return torch.export.export(*args)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("coalesces", [False, True])
@pytest.mark.parametrize("export", [trt_collectives.export, torch_export_when_enabled])
def test_a_batch_is_one_call(export, coalesces):
    """NCCL's backend coalesces, and the batch then returns one work for all its messages."""
    with mock.patch.object(type(dist.group.WORLD._get_backend(data(1).device)), "supports_coalescing", coalesces):
        lowered = trt_collectives.lower(export(Program(messages.batched_ring), (data(4, 3),)))
    assert kinds(lowered) == ["exchange"]
    assert_like_eager(lowered, messages.batched_ring, data(4, 3))
    before, after = neighbours()
    assert f"exchange to {after} from {before}" in str(trt_collectives.explain(lowered))


@pytest.mark.ranks(2)
def test_a_message_that_is_never_waited_for_is_sent():
    def forward(x):
        dist.recv(x, 0) if rank() else dist.isend(x * 2, 1)
        return x + 1

    assert torch.equal(lower_export(forward, data(4))(data(4)), data(4, of_rank=0) * (1 + rank()) + 1)


@pytest.mark.ranks(2)
def test_a_reduce_writes_only_on_its_root():
    x = data(4)
    lower_export(lambda x: dist.reduce(x, 1), x)(x)
    assert torch.equal(x, data(4) + data(4, of_rank=0) * rank())


@pytest.mark.ranks(2)
def test_a_gather_into_one_tensor():
    """gloo has none."""

    def forward(x):
        whole = x.new_empty(2, 4) if rank() == 0 else None
        dist.gather_single(x, whole)
        return whole

    whole = lower_export(forward, data(4))(data(4))
    assert whole is None if rank() else torch.equal(whole, torch.stack([data(4), data(4, of_rank=1)]))


def verify(function, timeout=60):
    trt_collectives.verify(trt_collectives.export(Program(function), (data(4, 3),)), timeout=timeout)


def pair(send, receive):
    return lambda x: (receive if rank() else send)(all_reduce(x))


def two_tags(call, peer, tags):
    return lambda x: wait_for([call(x.clone(), peer, tag=tag) for tag in tags])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            pair(lambda x: dist.send(x, 1), lambda x: x),
            f"is never received\n  rank 0: send.* {HERE}\n  rank 1: nothing",
        ),
        (pair(lambda x: x, lambda x: dist.recv(x, 0)), f"is never sent\n  rank 0: nothing\n  rank 1: recv.* {HERE}"),
        (pair(lambda x: dist.send(x, 1), lambda x: dist.recv(x[1:], 0)), f"size: 12 against 9\n.*{HERE}\n.*{HERE}"),
        (pair(lambda x: dist.send(x.int(), 1), lambda x: dist.recv(x, 0)), "dtype: int32 against float32"),
        (pair(two_tags(dist.isend, 1, (1, 2)), two_tags(dist.irecv, 0, (2, 1))), "another tag or process group"),
        (lambda x: dist.reduce(x, rank()), "root: 0 against 1"),
        (lambda x: dist.gather(x, dst=1 - rank()), "is never received"),
        (
            lambda x: [all_reduce(x), dist.recv(x, 0)] if rank() else [dist.send(x, 1), all_reduce(x)],
            rf"wait for each other.*\n  rank 0: send.* {HERE}\n  rank 1: group \[0, 1\]",
        ),
    ],
)
def test_what_does_not_pair_up_is_named(function, message):
    with pytest.raises(ScheduleMismatch, match=message):
        verify(function)


@pytest.mark.ranks(2, 4)
def test_a_cycle_of_blocking_sends_is_named():
    def forward(x):
        dist.send(x, neighbours()[1])
        dist.recv(x, neighbours()[0])

    lines = "".join(rf"\n  rank {each}: send\(float32\[4, 3\]\) to rank \d {HERE}" for each in range(size()))
    with pytest.raises(ScheduleMismatch, match=f"batch_isend_irecv.*{lines}"):
        verify(forward)


@pytest.mark.ranks(2)
def test_a_peer_that_never_comes_is_named_with_the_line():
    if rank() == 0:
        with pytest.raises(TimeoutError, match=f"rank 1 .* it is needed for send.* to rank 1 {HERE}"):
            verify(lambda x: dist.send(x, 1), timeout=0.2)
    dist.barrier()
    verify(messages.chain)
