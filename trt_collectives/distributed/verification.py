"""Compares the ranks' schedules: first by digests, and in full only if those do not add up."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from trt_collectives.distributed.channel import Channel, Waiting
from trt_collectives.distributed.components import flood
from trt_collectives.distributed.differences import difference_in_group
from trt_collectives.distributed.digest import add_up, digest
from trt_collectives.distributed.pairing import deadlock
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import ScheduleMismatch
from trt_collectives.ops.groups import Ranks
from trt_collectives.schedule import Schedule

_COMPILATION = "the compilation that made their programs"


def uses_of(schedule: Schedule, actual: Mapping[Ranks, Ranks]) -> dict[Ranks, str]:
    """The first message on each link, to name if its other end does not come."""
    messages = [message for collective in schedule.collectives for message in collective.messages()]
    return {actual[message.link.ranks]: str(message) for message in reversed(messages)}


def compare(
    rendezvous: Rendezvous,
    schedule: Schedule,
    settings: Mapping[str, Any] | None = None,
    tolerated: Collection[str] = (),
) -> None:
    """``schedule`` is from ``RankMap.as_run``. ``settings`` are further values that must be the same on all ranks.

    Ranks may differ in what ``tolerated`` names, of the things that ``differences`` compares.
    """
    comparison = _Comparison(schedule.as_compiled(), {"emitter": schedule.emitter, **(settings or {})}, tolerated)
    rendezvous.in_each_group(comparison.by_digest)

    # A cycle of waits can pass through groups whose digests add up, and through ranks that share no group with this
    # one. So a rank with doubts asks all of its groups for their schedules, and neighbours pool what they know.
    has_doubts = bool(comparison.known)
    rendezvous.in_each_group(lambda channel: comparison.in_full_if_any(channel, has_doubts))
    pooled = rendezvous.all_gather(
        "orders", dict.fromkeys(rendezvous.groups, comparison.news() if rendezvous.groups[1:] else [])
    )
    for sent in {id(sent): sent for messages in pooled.values() for sent in messages.values()}.values():
        comparison.learn({rank: manifest for manifest, ranks in sent for rank in ranks})
    # A cycle of messages may be as long as their connected component.
    links = [link.ranks for link in schedule.links()]
    if any(flood(rendezvous, links, "doubts", has_doubts).values()):
        comparison.learn(flood(rendezvous, links, "schedules", comparison.own_manifest()))
    _raise_if(deadlock(comparison.collectives()))
    # No rank goes on until its peers have found nothing either.
    rendezvous.all_gather("verdict", {})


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
        if not (yield from channel.reduce("digests", own, add_up)):
            yield from self._in_full(channel)

    def in_full_if_any(self, channel: Channel, has_doubts: bool) -> Waiting[None]:
        if (yield from channel.reduce("doubts", has_doubts, any)) and channel.ranks not in self._asked:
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
        sent = yield from channel.all_gather("schedules", own)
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


def _require_same_settings(ranks: Ranks, by_rank: Mapping[int, Mapping[str, Any]]) -> None:
    """A setting that a rank lacks, as a program that was compiled alone lacks a stamp, differs from nothing."""
    for name in dict.fromkeys(name for settings in by_rank.values() for name in settings):
        known = {rank: settings[name] for rank, settings in by_rank.items() if name in settings}
        first = next(iter(known.values()))
        if any(value != first for value in known.values()):
            values = ", ".join(f"rank {rank} has {value}" for rank, value in known.items())
            hint = "; give each rank its file from one and the same compile" if name == _COMPILATION else ""
            raise ScheduleMismatch(f"the ranks of group {list(ranks)} differ in {name}: {values}{hint}")


def _raise_if(difference: str | None) -> None:
    if difference is not None:
        raise ScheduleMismatch(difference)
