"""TensorRT's own collective layers use torch's NCCL communicator, and not ours."""

from __future__ import annotations

from trt_collectives import options
from trt_collectives.engine import upstream
from trt_collectives.errors import CollectiveError
from trt_collectives.runtime import device
from trt_collectives.schedule import Schedule


def prepare(schedule: Schedule) -> None:
    """Creates that communicator, if the schedule has such a layer."""
    if device.is_available() and any(collective.placement == "native" for collective in schedule.collectives):
        if options.enabled() is None:
            raise CollectiveError("call trt_collectives.enable() before connecting an engine of the native emitter")
        upstream.create_torchs_communicator()
