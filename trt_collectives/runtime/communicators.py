"""Creates this process's NCCL communicators, together with the peers."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta

from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks
from trt_collectives.runtime.core import cpp

# The groups that have one, by their ranks in this job.
existing: set[Ranks] = set()


def create(meeting: Rendezvous, groups: Collection[Ranks], timeout: timedelta) -> None:
    """For those of the meeting's groups that are in ``groups``."""
    missing = set(groups) - existing
    offers = {
        ranks: {
            "connected": ranks in existing,
            "is_missing": ranks in missing,
            "id": cpp.unique_id().hex() if ranks in missing and ranks[0] == meeting.rank else None,
        }
        for ranks in meeting.groups
    }
    # After this step every member is here, so that NCCL's own rendezvous cannot hang.
    for ranks, replies in meeting.exchange("communicators", offers).items():
        if len({reply["connected"] for reply in replies.values()}) > 1:
            raise CollectiveError(
                f"only some ranks of group {list(ranks)} have disconnected; disconnect on all of them"
            )
        if all(reply["is_missing"] for reply in replies.values()):
            cpp.connect(ranks, ranks.index(meeting.rank), bytes.fromhex(replies[ranks[0]]["id"]), timeout)
            existing.add(ranks)
