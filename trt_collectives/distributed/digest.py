"""A few bytes from each member of a group, which prove in the usual case that their schedules fit together.

Digests that do not add up prove nothing: ranks may differ in harmless ways, which ``differences`` then tells apart.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trt_collectives.distributed.differences import elements_for, shared_facts
from trt_collectives.distributed.fingerprint import fingerprint
from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.kinds import KINDS
from trt_collectives.schedule import ScheduledCollective

# What must be equal on all members, and a number that must sum to 0 over them.
Digest = tuple[str, int]


def digest(ranks: Ranks, collectives: Sequence[ScheduledCollective], settings: Mapping[str, Any]) -> Digest:
    """``collectives`` are this rank's on all of its groups."""
    own = [(serial, c) for serial, c in enumerate(collectives) if c.ranks == ranks and not c.is_exchange]
    # If each collective has one serial on all its members, the serials are one order for all, and none can deadlock.
    alike = [(serial, shared_facts(c), None if _has_splits(c) else c.shapes) for serial, c in own]
    balance = sum(term for serial, collective in own for term in _split_terms(serial, collective))
    balance += sum(_message_terms(ranks, collectives))
    positions = {group.ranks: group.position for c in collectives for group in c.counterparts()}
    if ranks in positions:
        balance += sum(_membership_term(ranks[positions[ranks]], ranks, other) for other in positions)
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


def _message_terms(link: Ranks, collectives: Sequence[ScheduledCollective]) -> Iterator[int]:
    """A send cancels a receive that is like it, and has its serial and its place among the messages of that way."""
    counts: Counter[bool] = Counter()
    for serial, collective in enumerate(collectives):
        for each in (message for message in collective.messages() if message.link.ranks == link):
            counts[each.is_sent] += 1
            sender = each.link.position if each.is_sent else 1 - each.link.position
            term = _number([serial, counts[each.is_sent], sender, each.tag, each.dtype, each.shape])
            yield term if each.is_sent else -term


def _membership_term(rank: int, ranks: Ranks, other: Ranks) -> int:
    """Cancels if all ranks that are in both groups use the other one. Else some would wait there for the timeout."""
    common = set(ranks) & set(other)
    return _number(other) * (1 - len(common) if rank == min(common) else 1)


def _number(value: object) -> int:
    return int(fingerprint(value), 16)
