"""Rendezvous that go wrong, and those after them, on simulated ranks."""

import contextlib
import dataclasses
import gc
import random
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.programs import all_reduce, all_to_all, data, fake_world, trace
from tests.support.simulated_ranks import Job
from trt_collectives import CollectiveError, ScheduleMismatch, verify
from trt_collectives.distributed import calls, channel
from trt_collectives.distributed.aborts import Abort, Call, Failure
from trt_collectives.distributed.differences import difference_in_group
from trt_collectives.distributed.digest import add_up, digest
from trt_collectives.schedule import schedule_of

PAIR, SHORT = (0, 1), 0.05
lines = threading.local()
either = pytest.mark.parametrize("odd", PAIR)


def meet(rank, word="", seconds=20, group=PAIR, purpose="verify", line="job.py:1"):
    """What the members said."""
    lines.own = line
    with rank.rendezvous([group], seconds, purpose) as rendezvous:
        return list(rendezvous.all_gather("words", {group: word})[group].values())


def meet_by_own_line(rank, *arguments, **options):
    return meet(rank, *arguments, **options, line=f"job.py:{10 + rank.rank}")


def fail_in_capture(rank, line="job.py:2"):
    rank.log.begin(Call("compile", line))
    rank.log.abort(Abort(Failure.of(rank.rank, "compile", KeyError("lost")), line, None, []), timedelta(seconds=1))


@pytest.fixture(autouse=True)
def calls_from_the_given_lines():
    with mock.patch("trt_collectives.distributed.rendezvous.users_line", lambda: getattr(lines, "own", "job.py:1")):
        yield
    # Ends the patch of the barrier, which ranks hold for as long as they have records.
    gc.collect()


def kinds(results):
    return [type(result) for result in results]


@pytest.fixture(scope="module")
def examples():
    with fake_world(2):
        return schedule_of(trace(lambda x: (all_reduce(x), all_to_all(x)), data(4))).collectives


@either
def test_a_late_rank_never_joins_a_later_rendezvous(odd):
    gave_up = threading.Event()

    def loop(rank):
        heard = []
        for turn in range(4):
            if rank.rank == odd:
                gave_up.wait()
            elif turn == 2:
                gave_up.set()
            with contextlib.suppress(TimeoutError):
                heard.append(meet(rank, turn, 20 if gave_up.is_set() else SHORT))
        return heard

    assert Job(2).run(loop) == [[[2, 2], [3, 3]]] * 2


@either
def test_a_rank_that_left_out_a_turn_of_a_loop_is_in_step_after_a_barrier(odd):
    job = Job(2)
    assert kinds(job.run(lambda rank: meet(rank, "", SHORT), only=[1 - odd])) == [TimeoutError]
    job.barrier()
    assert job.run(lambda rank: meet(rank, "a")) == [["a", "a"]] * 2


@either
def test_a_rank_that_left_out_a_call_on_another_line_joins_the_next(odd):
    job = Job(2)
    assert kinds(job.run(lambda rank: meet(rank, "", SHORT, line="job.py:2"), only=[1 - odd])) == [TimeoutError]
    assert job.run(lambda rank: meet(rank, "a")) == [["a", "a"]] * 2


@either
def test_a_late_rank_on_a_line_of_its_own_raises_and_then_joins(odd):
    def program(rank):
        if rank.rank == odd:
            with pytest.raises(TimeoutError, match=f"rank {odd} of group .* did not arrive"):
                meet_by_own_line(rank, "late")
        return meet_by_own_line(rank, "a")

    job = Job(2)
    job.run(lambda rank: meet_by_own_line(rank, "", SHORT), only=[1 - odd])
    assert job.run(program) == [["a", "a"]] * 2


@either
def test_a_rank_that_leaves_a_barrier_first_waits_for_its_peer_to_drop_the_records(odd):
    job, is_in_barrier = Job(2), threading.Event()

    def program(rank):
        if rank.rank != odd:
            with rank.log.in_barrier():
                is_in_barrier.set()
                time.sleep(4 * SHORT)
        is_in_barrier.wait()
        return meet(rank, "a")

    job.run(lambda rank: meet(rank, "", SHORT), only=[1 - odd])
    assert job.run(program) == [["a", "a"]] * 2


def test_a_failure_in_capture_that_all_have_heard_of_spares_a_smaller_group():
    job = Job(3)
    job.run(lambda rank: fail_in_capture(rank, "job.py:1"), only=[0])
    errors = job.run(lambda rank: meet(rank, group=job.world, purpose="compile"), only=[1, 2])
    assert kinds(errors) == [CollectiveError] * 2
    assert job.run(lambda rank: meet(rank, "a", purpose="compile"), only=PAIR) == [["a", "a"]] * 2
    assert job.run(lambda rank: meet(rank, "b", group=job.world, purpose="compile")) == [["b"] * 3] * 3
    assert not any(rank.log.status.aborts for rank in job.ranks)


def test_a_call_that_was_left_out_does_not_cancel_one_that_was_missed():
    def loop(rank):
        if rank.rank == 0:
            with pytest.raises(TimeoutError):
                meet(rank, 0)
        return meet(rank, 1)

    job = Job(2)
    job.run(lambda rank: meet(rank, "", SHORT, line="job.py:2"), only=[0])
    job.run(lambda rank: meet(rank, 0, SHORT), only=[1])
    assert job.run(loop) == [[1, 1]] * 2


@pytest.mark.parametrize("seed", range(4))
def test_ranks_that_come_at_random_times_never_pair_different_calls(seed):
    def program(rank):
        generator, heard = random.Random(10 * seed + rank.rank), []
        for turn in range(25):
            time.sleep(generator.choice([0, 0, 0, SHORT * generator.uniform(0.7, 1.3)]))
            with contextlib.suppress(TimeoutError):
                heard.append(meet(rank, turn, SHORT, job.world))
        return [*heard, meet(rank, "last", group=job.world)]

    job = Job(3)
    for heard in job.run(program):
        assert heard[-1] == ["last"] * 3 and all(len(set(words)) == 1 for words in heard)
        # Which turns time out depends on the load, but about half or more succeed.
        assert len(heard) > 3


@either
def test_ranks_on_different_lines_are_in_step_after_an_error_and_a_barrier(odd):
    job = Job(2)
    job.run(lambda rank: meet_by_own_line(rank, "", SHORT), only=[1 - odd])
    # Nothing tells whether this is the call that was missed.
    assert kinds(job.run(lambda rank: meet_by_own_line(rank, "", 0.3))) == [TimeoutError] * 2
    job.barrier()
    for word in "ab":
        assert job.run(lambda rank, word=word: meet_by_own_line(rank, word)) == [[word, word]] * 2


@either
def test_a_restarted_job_inherits_nothing(odd):
    before = Job(2)
    before.run(lambda rank: meet(rank, "", SHORT), only=[odd])
    # A rank that dies while it waits leaves its message, or its id, behind.
    next(before.ranks[odd].rendezvous([PAIR])._channels[0].all_gather("words", "old"))
    time.sleep(2 * SHORT)
    assert Job(2, before.store).run(lambda rank: meet(rank, "new")) == [["new", "new"]] * 2


@either
def test_a_failure_before_the_peer_has_begun_reaches_it_on_another_line(odd):
    job = Job(2)
    job.run(fail_in_capture, only=[odd])
    [error] = job.run(lambda rank: meet(rank, purpose="compile"), only=[1 - odd])
    assert isinstance(error, CollectiveError)
    assert f"rank {odd} of group [0, 1] failed in compile: KeyError" in str(error)
    assert job.run(lambda rank: meet_by_own_line(rank, "a", purpose="compile")) == [["a", "a"]] * 2


@either
def test_a_failure_in_a_model_of_its_own_spares_the_next_rendezvous(odd):
    def program(rank):
        if rank.rank == odd:
            fail_in_capture(rank)
            time.sleep(SHORT)
        rank.log.begin(Call("compile", "job.py:1"))
        # A capture that takes longer than the peer's doubt.
        time.sleep(0.5 * (rank.rank == odd))
        return meet(rank, "a", purpose="compile")

    with mock.patch.object(channel, "_DOUBT_SECONDS", 0.3):
        assert Job(2).run(program) == [["a", "a"]] * 2


def test_a_failure_in_one_group_spares_the_next_rendezvous_of_a_larger_one():
    job, is_waiting = Job(3), threading.Event()

    def program(rank):
        if rank.rank == 2:
            is_waiting.wait()
            time.sleep(SHORT)
            fail_in_capture(rank)
            time.sleep(4 * SHORT)
        else:
            meet(rank, purpose="compile", line="job.py:2")
            is_waiting.set()
        return meet(rank, "a", group=job.world, purpose="compile")

    assert job.run(program) == [["a"] * 3] * 3


@either
def test_long_work_is_awaited_only_while_the_rank_lives(odd):
    def work(rank, dies):
        rendezvous = rank.rendezvous([PAIR], 0.5)
        if dies and rank.rank == odd:
            rendezvous.all_gather("beginning", {})
        else:
            with rendezvous, rendezvous.long_work():
                time.sleep(1.3 * (rank.rank == odd))

    assert Job(2).run(lambda rank: work(rank, dies=False)) == [None, None]
    error = Job(2).run(lambda rank: work(rank, dies=True))[1 - odd]
    assert isinstance(error, TimeoutError) and f"rank {odd} of group [0, 1] gave no sign of life" in str(error)


def test_what_a_rank_sends_grows_with_neither_ranks_nor_collectives(examples):
    def written(ranks, repeats):
        job = Job(ranks)
        collectives = [dataclasses.replace(examples[0], ranks=job.world)] * repeats
        assert job.run(lambda rank: rank.verify(collectives)) == [None] * ranks
        return max(rank.store.counts["written"] for rank in job.ranks)

    assert written(16, 100) < 1.2 * written(2, 1) < 600


def test_one_odd_rank_among_many_is_found(examples):
    job = Job(16)
    usual = dataclasses.replace(examples[0], ranks=job.world)
    errors = job.run(lambda rank: rank.verify([dataclasses.replace(usual, root=1) if rank.rank == 11 else usual]))
    assert kinds(errors) == [ScheduleMismatch] * 16 and all("in root" in str(error) for error in errors)


def test_digests_add_up_only_where_the_schedules_fit(examples):
    generator, ranks, verdicts = random.Random(0), (0, 1, 2), set()
    changes = {
        "kind": ["all_gather", "all_reduce"],
        "reduction": ["max"],
        "root": [2],
        "dtypes": [["int32"]],
        "shapes": [[[6, 1]], [[3]], [["s0"]]],
        "send_splits": [[], [2, 2, 2], [1, 2, 3], ["u0", 2, 2]],
        "recv_splits": [[], [2, 2, 2], [1, 2, 3]],
        "placement": ["plugin"],
        "strategy": ["fused"],
    }
    even = {"ranks": ranks, "shapes": [[6]], "send_splits": [], "recv_splits": []}
    for _ in range(2000):
        by_rank = {rank: [dataclasses.replace(c, position=rank, **even) for c in examples] for rank in ranks}
        for _ in range(generator.randrange(3)):
            name, turn = generator.choice(list(changes)), generator.randrange(2)
            change = {name: generator.choice(changes[name])}
            for rank in generator.sample(ranks, generator.randint(1, 3)):
                by_rank[rank][turn] = dataclasses.replace(by_rank[rank][turn], **change)
        fits = difference_in_group(ranks, by_rank) is None
        adds_up = add_up([digest(ranks, by_rank[rank], {}) for rank in ranks])
        verdicts.add((fits, adds_up))
    assert verdicts == {(True, True), (True, False), (False, False)}


def test_uneven_splits_that_pair_up_need_no_more_than_digests(examples):
    def own(rank):
        send, recv = [rank + 2 * peer for peer in range(3)], [peer + 2 * rank for peer in range(3)]
        splits = {"send_splits": send, "recv_splits": recv, "shapes": [[sum(send), 5]]}
        return [dataclasses.replace(examples[1], ranks=(0, 1, 2), position=rank, **splits)]

    assert add_up([digest((0, 1, 2), own(rank), {}) for rank in range(3)])


def test_a_compile_may_begin_after_the_store_has_gone():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", server.port), rank=0, world_size=1)
    try:
        with calls.open_call("compile", is_collective=True):
            pass
        del server
        with pytest.raises(KeyError), calls.open_call("compile", is_collective=True):
            raise KeyError
    finally:
        dist.destroy_process_group()


def test_a_fake_process_group_has_no_one_to_verify_with():
    with fake_world(2), pytest.raises(CollectiveError, match="no peers to meet"):
        verify(trace(all_reduce, data(4)))
