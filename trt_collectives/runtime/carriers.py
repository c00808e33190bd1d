"""Gives a module's exchanges a communicator.

One NCCL group is safe only on one communicator, and both ends of a message must use the same. So all ranks that the
module's links join, directly or not, share one: its *carrier*.
"""

from __future__ import annotations

from datetime import timedelta

from trt_collectives.distributed.links import spread
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.ops.groups import Ranks, actual_ranks
from trt_collectives.runtime import communicators
from trt_collectives.runtime.core import cpp
from trt_collectives.schedule import Schedule


def connect(meeting: Rendezvous, schedule: Schedule, timeout: timedelta) -> Ranks:
    """Returns the carrier's ranks in this job, which are none if the schedule has no exchange."""
    circle = tuple(spread(meeting, [actual_ranks(link.ranks) for link in schedule.links()], "circle", None))
    if circle:
        with Rendezvous([circle], timeout, "connect") as own:
            communicators.create(own, [circle], timeout)
    return circle


def attach(reservation: int, schedule: Schedule, carrier: Ranks) -> None:
    ends = (zip(link.ranks, actual_ranks(link.ranks), strict=True) for link in schedule.links())
    positions = {compiled: carrier.index(actual) for pairs in ends for compiled, actual in pairs}
    cpp.carry_exchanges(reservation, carrier, list(positions), list(positions.values()))
