"""Tells every rank what the others know, along the links over which they send and receive.

A rank knows only its own peers. Those links join the ranks into connected components, and no one else is asked.
"""

import functools
from collections.abc import Collection
from typing import Any

from trt_collectives.distributed.channel import Channel, Waiting
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.ops.groups import Ranks


def flood(rendezvous: Rendezvous, links: Collection[Ranks], subject: str, own: Any) -> dict[int, Any]:
    """What each rank of this one's component passes as ``own``. Empty for a rank without links.

    In each round, neighbours tell each other what is new to them. A link closes once both its ends know of everyone.
    """
    if not links:
        return {}
    known: dict[int, tuple[list[int], Any]] = {
        rendezvous.rank: (sorted({rank for link in links for rank in link}), own)
    }
    told: dict[Ranks, set[int]] = {link: set() for link in links}

    def tell(channel: Channel, is_complete: bool, snapshot: Collection[int]) -> Waiting[None]:
        if channel.ranks not in told:
            return
        news = [[rank, *known[rank]] for rank in set(snapshot) - told[channel.ranks]]
        replies = (yield from channel.all_gather(subject, [is_complete, news])).values()
        for rank, peers, value in (entry for _, entries in replies for entry in entries):
            known[rank] = peers, value
            told[channel.ranks].add(rank)
        if all(knows_everyone for knows_everyone, _ in replies):
            del told[channel.ranks]

    while told:
        is_complete = all(peer in known for peers, _ in known.values() for peer in peers)
        rendezvous.in_each_group(functools.partial(tell, is_complete=is_complete, snapshot=list(known)))
    return {rank: value for rank, (_, value) in sorted(known.items())}
