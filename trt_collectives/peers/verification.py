"""``verify``, and the agreement on rewrites that ``compile`` adds to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.errors import ScheduleMismatch
from trt_collectives.ops.groups import Ranks, actual_ranks, require_member, require_position
from trt_collectives.options import timeout_or_default
from trt_collectives.passes.context import Proposals
from trt_collectives.peers.differences import deadlock, difference_in_group
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.schedule import Schedule, graphs_in, schedule_of


def verify(module: torch.nn.Module | ExportedProgram, *, timeout: timedelta | float | None = None) -> None:
    """Raises ``ScheduleMismatch`` on every member of a group whose ranks disagree on its collectives.

    Collective over the groups that the module uses.
    """
    for graph in graphs_in(module):
        schedule = schedule_of(graph)
        if schedule.collectives:
            with meet_for(schedule, timeout_or_default(timeout), "verify") as meeting:
                compare(meeting, schedule)


def meet_for(schedule: Schedule, timeout: timedelta, purpose: str) -> Rendezvous:
    groups = {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
    for compiled, actual in groups.items():
        require_member(compiled, actual)
    return Rendezvous(groups.values(), timeout, purpose)


def compare(meeting: Rendezvous, schedule: Schedule, settings: Mapping[str, Any] | None = None) -> None:
    """``settings`` are further values that must be the same on all ranks."""
    for group in schedule.groups():
        require_position(group, actual_ranks(group.ranks))
    collectives = [dataclasses.replace(c, ranks=actual_ranks(c.ranks)) for c in schedule.collectives]
    message = {
        "schedule": dataclasses.replace(schedule, collectives=collectives).to_plain(),
        "settings": {"emitter": schedule.emitter, **(settings or {})},
    }

    # Each rank sends all of its schedule, so a group that only some members use is noticed at once.
    known: dict[int, Any] = {}
    compared: set[Ranks] = set()
    for ranks, messages in meeting.exchange_as_completed("schedules", dict.fromkeys(meeting.groups, message)):
        _require_same_settings(ranks, {rank: sent["settings"] for rank, sent in messages.items()})
        known |= {rank: Schedule.from_plain(sent["schedule"]).collectives for rank, sent in messages.items()}
        used = {collective.ranks for rank in ranks for collective in known[rank]}
        for members in sorted(members for members in used - compared if known.keys() >= set(members)):
            compared.add(members)
            _raise_if(difference_in_group(members, known))

    # A cycle of waits can pass through ranks that share no group with this one, so neighbours pool what they know.
    orders = {rank: [(c.ranks, c.source) for c in collectives] for rank, collectives in known.items()}
    has_several_groups = len({ranks for order in orders.values() for ranks, _ in order}) > 1
    pooled = meeting.exchange("orders", dict.fromkeys(meeting.groups, orders if has_several_groups else {}))
    for sent in (sent for messages in pooled.values() for sent in messages.values()):
        orders |= {int(rank): [(tuple(ranks), source) for ranks, source in order] for rank, order in sent.items()}
    _raise_if(deadlock(orders))
    # No rank goes on until its peers have found nothing either.
    meeting.exchange("verdict", {})


def agree(meeting: Rendezvous, step: str, proposals: Proposals) -> Proposals:
    """The proposals that every member of their group makes."""
    replies = meeting.exchange(step, {actual_ranks(ranks): sorted(keys) for ranks, keys in proposals.items()})
    return {
        ranks: keys.intersection(*(map(tuple, sent or ()) for sent in replies[actual_ranks(ranks)].values()))
        for ranks, keys in proposals.items()
    }


def _require_same_settings(ranks: Ranks, by_rank: Mapping[int, Mapping[str, Any]]) -> None:
    for name, first in by_rank[ranks[0]].items():
        if any(settings.get(name) != first for settings in by_rank.values()):
            values = ", ".join(f"rank {rank} has {settings.get(name)}" for rank, settings in by_rank.items())
            raise ScheduleMismatch(f"the ranks of group {list(ranks)} differ in {name}: {values}")


def _raise_if(difference: str | None) -> None:
    if difference is not None:
        raise ScheduleMismatch(difference)
