"""This process's connection: its communicators, the mapping of ranks, the modules' buffers and the timeout."""

from __future__ import annotations

import dataclasses
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Protocol

from trt_collectives.distributed import origins, verification
from trt_collectives.distributed.aborts import AbortLog, abort_log, has_peers
from trt_collectives.distributed.components import flood
from trt_collectives.distributed.differences import BUCKET_SHAPES
from trt_collectives.distributed.fingerprint import fingerprint
from trt_collectives.distributed.origins import Origin
from trt_collectives.distributed.ranks import Groups, RankMap
from trt_collectives.distributed.refusals import Refusals
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device
from trt_collectives.ops.groups import Group, Ranks
from trt_collectives.options import Options
from trt_collectives.runtime.buffers import Buffers, Lease
from trt_collectives.runtime.core import cpp
from trt_collectives.runtime.native_communicator import NativeCommunicator
from trt_collectives.schedule import Schedule


class GraphHolder(Protocol):
    def release_graphs(self) -> None: ...


class Attachment:
    """One module's part in a connection. Its buffers are freed some time after this object is gone."""

    def __init__(self, connection: Connection, lease: Lease) -> None:
        self.connection, self.lease = connection, lease
        self.end = weakref.finalize(self, lease.end)


class Guard(Protocol):
    schedule: Schedule
    attachment: Attachment | None
    origin: Origin


class Connection:
    """It lasts until ``disconnect``, or until the default process group is another."""

    def __init__(self) -> None:
        self.ranks = RankMap()
        self.timeout = Options.timeout
        self.buffers = Buffers(self.ranks)
        self.native = NativeCommunicator(self.release_graphs)
        # By compiled ranks, the groups whose eager ops run on our communicators; and whether sends and receives do.
        self.in_core: set[Ranks] = set()
        self.has_p2p = False
        # By ranks in this job: of each connected group, and of each other until a module's first call connects it.
        self.refusals: dict[Ranks, Refusals] = {}
        self.refused_before: Counter[Ranks] = Counter()
        # Whatever keeps CUDA graphs of its own between calls. NCCL frees no communicator that one of them uses.
        self.graph_holders: weakref.WeakSet[GraphHolder] = weakref.WeakSet()
        # Stands for the default process group whose ranks all of these mean.
        self.world: AbortLog | None = None
        self._communicators: set[Ranks] = set()
        # For each schedule that was connected together with the peers', the ranks of its P2P communicator, if any.
        self._joined: dict[str, Ranks] = {}

    def is_open(self, compiled: Ranks, *, uses_core: bool) -> bool:
        return compiled in self.in_core if uses_core else self.ranks[compiled] in self.refusals

    def can_attach_alone(self, guard: Guard) -> bool:
        """A copy of a connected module can, such as one that a single rank has refitted, unless it needs windows.

        What comes from a file cannot, since only the peers know what they have loaded.
        """
        is_known = guard.origin.stamps_in_file is None and _name_of(guard.schedule) in self._joined
        return is_known and not guard.schedule.needs_windows

    def connect(
        self, guards: Sequence[Guard], timeout: timedelta, further: Sequence[Group] = (), groups: Groups | None = None
    ) -> None:
        """Verifies the guards' modules with the peers, opens their groups and the ``further`` ones, and attaches."""
        # Placements stand for the emitter, of which several modules in sequence have no single one.
        schedule = Schedule.in_sequence([guard.schedule for guard in guards] or [Schedule([])])
        schedule = dataclasses.replace(schedule, emitter=None)
        wanted = self.ranks.of([*further, *schedule.groups()], [link.ranks for link in schedule.links()], groups)
        for guard in guards:
            if guard.schedule.has_native_layers and any(wanted[x.ranks] != x.ranks for x in guard.schedule.groups()):
                raise CollectiveError("an engine of the native emitter runs only on the ranks that it was compiled for")
        uses_core = bool(further or groups) or any(guard.schedule.uses_core for guard in guards)
        with Rendezvous(wanted.values(), timeout, "connect", verification.uses_of(schedule, wanted)) as rendezvous:
            # Ranks that chose different strategies fall back to plain NCCL when they reserve their buffers.
            verification.compare(rendezvous, wanted.as_run(schedule), tolerated=["strategy", BUCKET_SHAPES])
            origins.compare(rendezvous, wanted, [(guard.schedule, guard.origin) for guard in guards])
            self.open(rendezvous, schedule, wanted, uses_core=uses_core, further=further)
            for guard in guards if device.is_available() else ():
                guard.attachment = self.attach(rendezvous, guard.schedule, guard.attachment)
            rendezvous.all_reduce("ready", True, all)
        for guard in guards:
            guard.origin.stamps_in_file = None

    def open(
        self,
        rendezvous: Rendezvous,
        schedule: Schedule,
        wanted: RankMap,
        *,
        uses_core: bool,
        further: Sequence[Group] = (),
    ) -> None:
        """Creates what is missing of the communicators of the rendezvous' groups, which are ``wanted``'s values."""
        # A link gets none, since its messages travel on their module's P2P communicator.
        links = {link.ranks for link in schedule.links()} - {*(x.ranks for x in further), *schedule.whole_groups()}
        creates = uses_core and device.is_available()
        in_core = {compiled: actual for compiled, actual in wanted.items() if creates and compiled not in links}
        self._create_communicators(rendezvous, in_core.values())
        offers = {ranks: [ranks in self.refusals, self.refused_before.pop(ranks, 0)] for ranks in rendezvous.groups}
        for ranks, replies in rendezvous.all_gather("refusals", offers).items():
            if not all(is_open for is_open, _ in replies.values()):
                self.refusals[ranks] = Refusals(ranks, rendezvous.ids()[ranks])
                self.refusals[ranks].compare_earlier({peer: count for peer, (_, count) in replies.items()})

        self.ranks.update(wanted)
        self.timeout = rendezvous.timeout
        if creates:
            cpp.set_timeout(self.timeout)
        for compiled, actual in in_core.items():
            cpp.assign(compiled, actual)
            self.in_core.add(compiled)
        if device.is_available() and schedule.has_native_layers:
            self.native.create()
            self.native.limit_calls_to(self.timeout)

    def attach(self, rendezvous: Rendezvous, schedule: Schedule, earlier: Attachment | None = None) -> Attachment:
        """Gives a module its buffers, or leaves it those that it has. Its groups must be open."""
        name = _name_of(schedule)
        rendezvous = rendezvous.among([self.ranks[group.ranks] for group in schedule.groups()])
        p2p = self._connect_p2p(rendezvous, schedule) if rendezvous.groups else self._joined.get(name, ())
        kept = earlier if earlier is not None and earlier.connection is self and earlier.end.alive else None
        # A peer's module may be a new copy, or its last connect may have failed after this rank's had succeeded.
        if not rendezvous.all_reduce("keeps buffers", kept is not None, all) and kept and schedule.needs_windows:
            # A window serves only together with the peers' own.
            self.release_graphs()
            kept.end()
            kept = None
        # A module that keeps its buffers, whose addresses a CUDA graph may hold, still answers its peers.
        lease = self.buffers.reserve(rendezvous, Schedule([], schedule.emitter) if kept else schedule)
        attachment = kept or Attachment(self, lease)
        if p2p:
            ends = (zip(link.ranks, self.ranks[link.ranks], strict=True) for link in schedule.links())
            positions = {compiled: p2p.index(actual) for pairs in ends for compiled, actual in pairs}
            cpp.set_p2p_communicator(attachment.lease.reservation, p2p, list(positions), list(positions.values()))
        self._joined[name] = p2p
        return attachment

    def release_graphs(self) -> None:
        while self.graph_holders:
            self.graph_holders.pop().release_graphs()

    def close(self, close_core: Callable[[], None]) -> None:
        self.release_graphs()
        if self._communicators or self.native.has_watchdog:
            close_core()
        self.native.release()

    def _connect_p2p(self, rendezvous: Rendezvous, schedule: Schedule) -> Ranks:
        """One NCCL group is safe only on one communicator, and both ends of a message must use the same.

        So all ranks that a module's links join, directly or not, share one.
        """
        links = [self.ranks[link.ranks] for link in schedule.links() if schedule.uses_core]
        ids = flood(rendezvous, links, "component", uuid.uuid4().hex[:8])
        if component := tuple(ids):
            # These ranks are known to be in one call, so its purpose is one that no abort record has.
            with Rendezvous([component], rendezvous.timeout, f"P2P connection {ids[component[0]]}") as own:
                self._create_communicators(own, [component])
            self.has_p2p = True
        return component

    def _create_communicators(self, rendezvous: Rendezvous, groups: Collection[Ranks]) -> None:
        missing = set(groups) - self._communicators
        offers = {
            ranks: {
                "connected": ranks in self._communicators,
                "is_missing": ranks in missing,
                "id": cpp.unique_id().hex() if ranks in missing and ranks[0] == rendezvous.rank else None,
            }
            for ranks in rendezvous.groups
        }
        # After this step every member is here, so that NCCL's own rendezvous cannot hang.
        for ranks, replies in rendezvous.all_gather("communicators", offers).items():
            if len({reply["connected"] for reply in replies.values()}) > 1:
                raise CollectiveError(
                    f"only some ranks of group {list(ranks)} have disconnected; disconnect on all of them"
                )
            if all(reply["is_missing"] for reply in replies.values()):
                unique_id = bytes.fromhex(replies[ranks[0]]["id"])
                cpp.connect(ranks, ranks.index(rendezvous.rank), unique_id, rendezvous.timeout)
                self._communicators.add(ranks)


def _name_of(schedule: Schedule) -> str:
    return fingerprint(schedule.as_compiled().to_plain())


_current = Connection()


def current() -> Connection:
    return _current


def in_this_world() -> Connection:
    """The connection to add to. In a new default process group the same ranks may be other processes, so it is new."""
    world = abort_log() if has_peers() else None
    if _current.world not in (None, world):
        # The old peers may be gone, or disconnect at another time.
        _replace(lambda: cpp.abandon())
    _current.world = world
    return _current


def disconnect() -> None:
    """Frees every communicator and staging buffer. Call it on all ranks, after destroying CUDA graphs that use them."""
    _replace(lambda: cpp.disconnect())


def _replace(close_core: Callable[[], None]) -> None:
    global _current
    _current.close(close_core)
    _current = Connection()
