"""Reserves a program's staging buffers, and registers those that are windows."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks, actual_ranks, copy_engines_can_hang
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime.core import cpp, nccl_version
from trt_collectives.schedule import Schedule

logger = logging.getLogger("trt_collectives")

NO_RESERVATION = 0
# Both are forgotten on disconnect.
_has_windows: dict[Ranks, bool] = {}
_announced: set[tuple[Ranks, str]] = set()


def forget() -> None:
    _has_windows.clear()
    _announced.clear()


def probe_windows(meeting: Rendezvous) -> dict[Ranks, bool]:
    """Whether each connected group has symmetric memory. NCCL tells only by registering some."""
    unknown = [ranks for ranks in meeting.groups if ranks not in _has_windows]
    probes = {ranks: {slot: 1} for slot, ranks in enumerate(unknown)}
    reservation = cpp.new_reservation() if probes else NO_RESERVATION
    failures = _register(meeting, reservation, probes, {})
    _has_windows.update({ranks: ranks not in failures for ranks in unknown})
    return {ranks: _has_windows[ranks] for ranks in meeting.groups}


def reserve(schedule: Schedule, meeting: Rendezvous | None) -> int:
    """Returns the reservation's id. Without a meeting, the program gets no windows."""
    windows: dict[Ranks, dict[int, int]] = {}
    plain: dict[int, int] = {}
    layouts: dict[Ranks, list[Any]] = {}
    mailboxes: dict[Ranks, set[int]] = {}
    turns: Counter[Ranks] = Counter()
    for collective in schedule.collectives:
        ranks, slot, size = actual_ranks(collective.ranks), collective.slot, collective.staging_bytes
        turns[ranks] += 1
        if slot >= 0:
            # Without its window, only an overlapped collective still needs a buffer.
            plain[slot] = max(plain.get(slot, 0), size if collective.overlapped else 0)
        if collective.strategy != "direct":
            sizes = windows.setdefault(ranks, {})
            sizes[slot] = max(sizes.get(slot, 0), size)
            layouts.setdefault(ranks, []).append([turns[ranks], collective.strategy, list(sizes).index(slot), size])
        if collective.strategy == "fused":
            mailboxes.setdefault(ranks, set()).add(slot)

    reservation = cpp.new_reservation() if plain else NO_RESERVATION
    registered: set[int] = set()
    if meeting is not None:
        failures = _register(meeting, reservation, windows, layouts)
        registered = {slot for ranks, sizes in windows.items() if ranks not in failures for slot in sizes}
        registered -= _open_mailboxes(meeting, reservation, {r: s for r, s in mailboxes.items() if r not in failures})
    for slot in plain.keys() - registered:
        cpp.allocate_slot(reservation, slot, plain[slot], None)
    return reservation


def _register(
    meeting: Rendezvous, reservation: int, windows: Mapping[Ranks, Mapping[int, int]], layouts: Mapping[Ranks, Any]
) -> dict[Ranks, str]:
    """Returns why each group that gets no windows does not. All of its members get the same answer."""
    offers = {
        ranks: [layouts.get(ranks), _allocate(reservation, ranks, windows.get(ranks, {}))] for ranks in meeting.groups
    }
    failures: dict[Ranks, str] = {}
    for ranks, replies in meeting.exchange("windows", offers).items():
        layout, _ = offers[ranks]
        errors = [f"rank {rank} could not allocate a window: {error}" for rank, (_, error) in replies.items() if error]
        if any(other != layout for other, _ in replies.values()):
            failures[ranks] = "its ranks chose different windows"
        elif errors:
            failures[ranks] = errors[0]
        elif any("copy_engine" in entry for entry in layout or ()) and copy_engines_can_hang(
            len(ranks), nccl_version()
        ):
            failures[ranks] = "this NCCL can hang in a copy-engine collective of two ranks"

    # Registration is collective, so it goes on to the end even after a window has been refused.
    supported = {
        ranks: [cpp.register_window(reservation, slot) for slot in windows.get(ranks, {})]
        for ranks in meeting.groups
        if ranks not in failures
    }
    for ranks, replies in meeting.exchange("registered", supported).items():
        if ranks not in failures and not all(all(reply) for reply in replies.values()):
            failures[ranks] = "NCCL has no symmetric memory for it"

    _announce(failures)
    return failures


def _open_mailboxes(meeting: Rendezvous, reservation: int, windows: Mapping[Ranks, set[int]]) -> set[int]:
    """Returns the slots that the fused kernel cannot use.

    The exchange also keeps each rank from sending until all its peers have emptied their mailboxes.
    """
    opened = {ranks: all(cpp.open_mailboxes(reservation, slot) for slot in slots) for ranks, slots in windows.items()}
    replies = meeting.exchange("mailboxes", opened)
    failed = [ranks for ranks in windows if not all(replies[ranks].values())]
    _announce(dict.fromkeys(failed, "its GPUs cannot all address each other's memory, as the fused kernel needs"))
    return {slot for ranks in failed for slot in windows[ranks]}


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
