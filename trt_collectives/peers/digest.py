"""A few bytes from each member of a group, which prove in the usual case that their schedules fit together.

Digests that do not add up prove nothing: ranks may differ in harmless ways, which ``differences`` then tells apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.kinds import KINDS
from trt_collectives.peers.attendance import fingerprint
from trt_collectives.peers.differences import elements_for, shared_facts
from trt_collectives.schedule import ScheduledCollective

# What must be equal on all members, and a number that must sum to 0 over them.
Digest = tuple[str, int]


def digest(ranks: Ranks, collectives: Sequence[ScheduledCollective], settings: Mapping[str, Any]) -> Digest:
    """``collectives`` are this rank's on all of its groups."""
    own = [(serial, collective) for serial, collective in enumerate(collectives) if collective.ranks == ranks]
    # If each collective has one serial on all its members, the serials are one order for all, and none can deadlock.
    alike = [(serial, shared_facts(c), None if _has_splits(c) else c.shapes) for serial, c in own]
    balance = sum(term for serial, collective in own for term in _split_terms(serial, collective))
    if own:
        rank = ranks[own[0][1].position]
        balance += sum(_membership_term(rank, ranks, other) for other in {c.ranks for c in collectives})
    return fingerprint([alike, settings]), balance


def add_up(digests: Sequence[Digest]) -> bool:
    return len({alike for alike, _ in digests}) == 1 and sum(balance for _, balance in digests) == 0


def _has_splits(collective: ScheduledCollective) -> bool:
    return not KINDS[collective.kind].uniform and bool(collective.send_splits or collective.recv_splits)


def _split_terms(serial: int, collective: ScheduledCollective) -> Iterator[int]:
    """What one member sends to another cancels what that one expects."""
    if not _has_splits(collective):
        return
    own = collective.position
    for index in range(len(collective.shapes)):
        for peer in range(len(collective.ranks)):
            yield _number([serial, index, own, peer, elements_for(collective, index, collective.send_splits, peer)])
            yield -_number([serial, index, peer, own, elements_for(collective, index, collective.recv_splits, peer)])


def _membership_term(rank: int, ranks: Ranks, other: Ranks) -> int:
    """Cancels if all ranks that are in both groups use the other one. Else some would wait there for the timeout."""
    common = set(ranks) & set(other)
    return _number(other) * (1 - len(common) if rank == min(common) else 1)


def _number(value: object) -> int:
    return int(fingerprint(value), 16)
