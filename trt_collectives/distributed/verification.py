"""``verify``, and the agreement on rewrites that ``compile`` adds to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.distributed.attendance import Call
from trt_collectives.distributed.channel import Channel, Waiting
from trt_collectives.distributed.differences import difference_in_group
from trt_collectives.distributed.digest import add_up, digest
from trt_collectives.distributed.links import spread
from trt_collectives.distributed.pairing import deadlock
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import ScheduleMismatch
from trt_collectives.ops.groups import Ranks, actual_ranks, require_member, require_position
from trt_collectives.options import timeout_or_default
from trt_collectives.passes.context import Proposals
from trt_collectives.schedule import Schedule, ScheduledCollective, graphs_in, schedule_of

_COMPILATION = "the compilation that made their programs"


def verify(module: torch.nn.Module | ExportedProgram, *, timeout: timedelta | float | None = None) -> None:
    """Raises ``ScheduleMismatch`` on every member of a group whose ranks disagree on its collectives.

    Collective over the groups that the module uses.
    """
    for graph in graphs_in(module):
        schedule = schedule_of(graph)
        if schedule.collectives:
            with meet_for(schedule, timeout_or_default(timeout), "verify") as meeting:
                compare(meeting, as_run(schedule))


def meet_for(schedule: Schedule, timeout: timedelta, call: str | Call) -> Rendezvous:
    groups = {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
    for compiled, actual in groups.items():
        require_member(compiled, actual)
    return Rendezvous(groups.values(), timeout, call, uses=uses_of(schedule, groups))


def uses_of(schedule: Schedule, actual: Mapping[Ranks, Ranks]) -> dict[Ranks, str]:
    """The first message on each link, to name if its other end does not come."""
    messages = [message for collective in schedule.collectives for message in collective.messages()]
    return {actual[message.link.ranks]: str(message) for message in reversed(messages)}


def as_run(schedule: Schedule, wanted: Mapping[Ranks, Ranks] | None = None) -> Schedule:
    """The schedule on the ranks that run it in this job: those that ``wanted`` names, or else those assigned."""
    actual = {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()} | dict(wanted or {})
    for group in schedule.groups():
        require_position(group, actual[group.ranks])

    def ranks_of(collective: ScheduledCollective) -> Ranks:
        pairs = (zip(each.ranks, actual[each.ranks], strict=True) for each in collective.counterparts())
        moved = {compiled: rank for pair in pairs for compiled, rank in pair}
        return tuple(moved[rank] for rank in collective.ranks)

    return dataclasses.replace(
        schedule,
        collectives=[dataclasses.replace(c, ranks=ranks_of(c)) for c in schedule.collectives],
        stamps=tuple((actual[ranks], stamp) for ranks, stamp in schedule.stamps),
    )


def compare(
    meeting: Rendezvous, schedule: Schedule, settings: Mapping[str, Any] | None = None, tolerated: Collection[str] = ()
) -> None:
    """``schedule`` is from ``as_run``. ``settings`` are further values that must be the same on all ranks.

    Ranks may differ in what ``tolerated`` names, of the things that ``differences`` compares.
    """
    comparison = _Comparison(schedule, {"emitter": schedule.emitter, **(settings or {})}, tolerated)
    meeting.in_each_group(comparison.by_digest)

    # A cycle of waits can pass through groups whose digests add up, and through ranks that share no group with this
    # one. So a rank with doubts asks all of its groups for their schedules, and neighbours pool what they know.
    has_doubts = bool(comparison.known)
    meeting.in_each_group(lambda channel: comparison.in_full_if_any(channel, has_doubts))
    pooled = meeting.exchange("orders", dict.fromkeys(meeting.groups, comparison.news() if meeting.groups[1:] else []))
    for sent in {id(sent): sent for messages in pooled.values() for sent in messages.values()}.values():
        comparison.learn({rank: manifest for manifest, ranks in sent for rank in ranks})
    # A cycle of messages may be as long as their circle.
    links = [link.ranks for link in schedule.links()]
    if any(spread(meeting, links, "doubts", has_doubts).values()):
        comparison.learn(spread(meeting, links, "schedules", comparison.own_manifest()))
    _raise_if(deadlock(comparison.collectives()))
    # No rank goes on until its peers have found nothing either.
    meeting.exchange("verdict", {})


class _Comparison:
    def __init__(self, schedule: Schedule, settings: Mapping[str, Any], tolerated: Collection[str]) -> None:
        self._schedule, self._settings, self._tolerated = schedule, settings, tolerated
        # Manifests by rank. There are none while all digests add up.
        self.known: dict[int, str] = {}
        self._opened: dict[str, Schedule] = {}
        self._asked: set[Ranks] = set()
        self._compared: set[Ranks] = set()

    def by_digest(self, channel: Channel) -> Waiting[None]:
        own = digest(channel.ranks, self._schedule.collectives, self._settings_for(channel.ranks))
        if not (yield from channel.combine("digests", own, add_up)):
            yield from self._in_full(channel)

    def in_full_if_any(self, channel: Channel, has_doubts: bool) -> Waiting[None]:
        if (yield from channel.combine("doubts", has_doubts, any)) and channel.ranks not in self._asked:
            yield from self._in_full(channel)

    def learn(self, manifests: Mapping[int, str]) -> None:
        self.known |= manifests
        self._opened |= {text: Schedule.from_manifest(text) for text in set(manifests.values()) - self._opened.keys()}

    def collectives(self) -> dict[int, Any]:
        return {rank: self._opened[manifest].collectives for rank, manifest in self.known.items()}

    def news(self) -> list[tuple[str, list[int]]]:
        senders: dict[str, list[int]] = {}
        for rank, manifest in sorted(self.known.items()):
            senders.setdefault(manifest, []).append(rank)
        return list(senders.items())

    def own_manifest(self) -> str:
        """Without positions, ranks that are alike send the same text, which comes back only once."""
        calls = [c if c.is_exchange else dataclasses.replace(c, position=0) for c in self._schedule.collectives]
        return Schedule(calls).to_manifest()

    def _in_full(self, channel: Channel) -> Waiting[None]:
        self._asked.add(channel.ranks)
        own = [self.own_manifest(), self._settings_for(channel.ranks)]
        sent = yield from channel.exchange("schedules", own)
        _require_same_settings(channel.ranks, {rank: settings for rank, (_, settings) in sent.items()})
        self.learn({rank: manifest for rank, (manifest, _) in sent.items()})
        # Each rank sends all of its schedule, so a group that only some members use is noticed at once.
        used = {group.ranks for schedule in self._opened.values() for group in schedule.groups()}
        for members in sorted(members for members in used - self._compared if self.known.keys() >= set(members)):
            self._compared.add(members)
            _raise_if(difference_in_group(members, self.collectives(), self._tolerated))

    def _settings_for(self, ranks: Ranks) -> dict[str, Any]:
        stamps = [stamp for group, stamp in self._schedule.stamps if group == ranks]
        return {**self._settings, **({_COMPILATION: " and ".join(stamps)} if stamps else {})}


def agree(meeting: Rendezvous, step: str, proposals: Proposals) -> Proposals:
    """The proposals that every member of their group makes."""
    own = {actual_ranks(ranks): sorted(keys) for ranks, keys in proposals.items()}

    def made_by_all(sent: list[Any]) -> list[tuple[int, ...]]:
        return sorted(set.intersection(*(set(map(tuple, keys)) for keys in sent)))

    accepted = meeting.in_each_group(lambda channel: channel.combine(step, own.get(channel.ranks, []), made_by_all))
    return {ranks: set(map(tuple, accepted[actual_ranks(ranks)])) for ranks in proposals}


def _require_same_settings(ranks: Ranks, by_rank: Mapping[int, Mapping[str, Any]]) -> None:
    """A setting that a rank lacks, as a program that was compiled alone lacks a stamp, differs from nothing."""
    for name in dict.fromkeys(name for settings in by_rank.values() for name in settings):
        known = {rank: settings[name] for rank, settings in by_rank.items() if name in settings}
        first = next(iter(known.values()))
        if any(value != first for value in known.values()):
            values = ", ".join(f"rank {rank} has {value}" for rank, value in known.items())
            cure = "; give each rank its file from one and the same compile" if name == _COMPILATION else ""
            raise ScheduleMismatch(f"the ranks of group {list(ranks)} differ in {name}: {values}{cure}")


def _raise_if(difference: str | None) -> None:
    if difference is not None:
        raise ScheduleMismatch(difference)
