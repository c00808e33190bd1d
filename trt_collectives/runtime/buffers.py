"""Reserves a program's staging buffers, and registers those that are windows."""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist

from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks, actual_ranks, copy_engines_can_hang
from trt_collectives.runtime import leases, self_check
from trt_collectives.runtime.core import cpp, nccl_version
from trt_collectives.runtime.self_check import SelfTest
from trt_collectives.schedule import Schedule

logger = logging.getLogger("trt_collectives")

NO_RESERVATION = 0
# Both are forgotten on disconnect.
_has_windows: dict[Ranks, bool] = {}
_announced: set[tuple[Ranks, str]] = set()


def forget() -> None:
    _has_windows.clear()
    _announced.clear()


def probe_windows(meeting: Rendezvous, groups: Collection[Ranks]) -> dict[Ranks, bool]:
    """Whether each connected group has symmetric memory. NCCL tells only by registering some."""
    unknown = [ranks for ranks in sorted(groups) if ranks not in _has_windows]
    probes = {ranks: {slot: 1} for slot, ranks in enumerate(unknown)}
    failures = _register(meeting, _lease(range(len(probes))), probes, {})
    _has_windows.update({ranks: ranks not in failures for ranks in unknown})
    return {ranks: _has_windows[ranks] for ranks in groups}


def reserve(schedule: Schedule, meeting: Rendezvous | None) -> int:
    """Returns the reservation's id. Without a meeting, the program gets no windows."""
    windows: dict[Ranks, dict[int, int]] = {}
    plain: dict[int, int] = {}
    layouts: dict[Ranks, list[Any]] = {}
    # A group has one slot of mailboxes.
    mailboxes: dict[Ranks, int] = {}
    turns: Counter[Ranks] = Counter()
    for collective in schedule.collectives:
        ranks, slot, size = actual_ranks(collective.ranks), collective.slot, collective.staging_bytes
        turns[ranks] += not collective.is_exchange
        if slot >= 0:
            # Without its window, only an overlapped collective still needs a buffer.
            plain[slot] = max(plain.get(slot, 0), size if collective.overlapped else 0)
        if collective.strategy != "direct":
            sizes = windows.setdefault(ranks, {})
            sizes[slot] = max(sizes.get(slot, 0), size)
            layouts.setdefault(ranks, []).append([turns[ranks], collective.strategy, list(sizes).index(slot), size])
        if collective.strategy == "fused":
            mailboxes[ranks] = slot

    if any(collective.epilogue for collective in schedule.collectives):
        # If it raises, the meeting tells the peers.
        cpp.require_right_epilogue()
    leases.free_plain_memory()
    # A reservation also names the carrier of the exchanges.
    lease = leases.begin(plain) if schedule.links() else _lease(plain)
    registered: set[int] = set()
    try:
        if meeting is not None:
            failures = _register(meeting, lease, windows, layouts)
            registered = {slot for ranks, sizes in windows.items() if ranks not in failures for slot in sizes}
            usable = {ranks: (slot, windows[ranks][slot]) for ranks, slot in mailboxes.items() if ranks not in failures}
            tests = _open_mailboxes(meeting, lease.reservation, usable)
            registered -= {mailboxes[ranks] for ranks, test in tests.items() if test.fallback}
            lease.self_tests = [tests.get(ranks) or SelfTest(ranks, failures.get(ranks, "")) for ranks in windows]
        for slot in plain.keys() - registered:
            cpp.allocate_slot(lease.reservation, slot, plain[slot], None)
    except BaseException:
        leases.end(lease.reservation)
        raise
    return lease.reservation


def _lease(slots: Collection[int]) -> leases.Lease:
    return leases.begin(slots) if slots else leases.Lease(NO_RESERVATION, set())


def _register(
    meeting: Rendezvous, lease: leases.Lease, windows: Mapping[Ranks, Mapping[int, int]], layouts: Mapping[Ranks, Any]
) -> dict[Ranks, str]:
    """Returns why each group that gets no windows does not. All of its members get the same answer."""
    offers = {
        ranks: {
            "layout": layouts.get(ranks),
            "error": _allocate(lease.reservation, ranks, windows.get(ranks, {})),
            "fault": cpp.fault_of_sum_kernel() if _uses_copy_engines(layouts.get(ranks)) else "",
            "name": uuid.uuid4().hex if ranks[0] == dist.get_rank() else None,
            "unused": leases.unused_windows(ranks),
        }
        for ranks in meeting.groups
    }
    failures: dict[Ranks, str] = {}
    for ranks, replies in meeting.exchange("windows", offers).items():
        leases.free_windows(ranks, set.intersection(*(set(reply["unused"]) for reply in replies.values())))
        layout = layouts.get(ranks)
        errors = [f"rank {rank} could not allocate a window: {r['error']}" for rank, r in replies.items() if r["error"]]
        errors += [f"on rank {rank}, {reply['fault']}" for rank, reply in replies.items() if reply["fault"]]
        if any(reply["layout"] != layout for reply in replies.values()):
            failures[ranks] = "its ranks chose different windows"
        elif errors:
            failures[ranks] = errors[0]
        elif _uses_copy_engines(layout) and copy_engines_can_hang(len(ranks), nccl_version()):
            failures[ranks] = "this NCCL can hang in a copy-engine collective of two ranks"
        elif slots := list(windows.get(ranks, ())):
            lease.windows[ranks] = replies[ranks[0]]["name"], slots
            lease.plain -= set(slots)

    # Registration is collective, so it goes on to the end even after a window has been refused.
    supported = {
        ranks: [cpp.register_window(lease.reservation, slot) for slot in windows.get(ranks, {})]
        for ranks in meeting.groups
        if ranks not in failures
    }
    for ranks, replies in meeting.exchange("registered", supported).items():
        if ranks not in failures and not all(all(reply) for reply in replies.values()):
            failures[ranks] = "NCCL has no symmetric memory in which its GPUs can address each other"

    _announce(failures)
    return failures


def _uses_copy_engines(layout: Any) -> bool:
    return any("copy_engine" in entry for entry in layout or ())


def _open_mailboxes(
    meeting: Rendezvous, reservation: int, windows: Mapping[Ranks, tuple[int, int]]
) -> dict[Ranks, SelfTest]:
    """``windows`` has each group's slot and its size."""
    opened = {ranks: _why_not_opened(reservation, slot) for ranks, (slot, _) in windows.items()}
    # After this step every member is here, so that no self-test waits for a rank that has raised.
    replies = meeting.exchange("mailboxes", opened)
    tests: dict[Ranks, SelfTest] = {}
    errors = []
    # In one order on all ranks, and to the end even after an error, since each test waits for its group.
    for ranks, (slot, size) in sorted(windows.items()):
        tests[ranks] = SelfTest(ranks, next(filter(None, replies[ranks].values()), ""))
        try:
            if not tests[ranks].fallback:
                tests[ranks] = self_check.of_mailboxes(reservation, slot, size, ranks)
        except CollectiveError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    _announce({ranks: test.fallback for ranks, test in tests.items() if test.fallback})
    return tests


def _why_not_opened(reservation: int, slot: int) -> str:
    try:
        return "" if cpp.open_mailboxes(reservation, slot) else "it has too many ranks for the fused kernel"
    except CollectiveError as error:
        return f"rank {dist.get_rank()} could not prepare the fused kernel: {error}"


def _announce(failures: Mapping[Ranks, str]) -> None:
    for failure in failures.items() - _announced:
        _announced.add(failure)
        logger.warning("group %s falls back to plain NCCL: %s", list(failure[0]), failure[1])


def _allocate(reservation: int, ranks: Ranks, sizes: Mapping[int, int]) -> str | None:
    try:
        for slot, size in sizes.items():
            cpp.allocate_slot(reservation, slot, size, ranks)
    except CollectiveError as error:
        return str(error)
    return None
