"""Pairs each send with its receive, and plays the ranks' calls through to find where they would stall."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from trt_collectives.ops.groups import Ranks
from trt_collectives.schedule import ScheduledCollective, ScheduledMessage

# Each rank's calls, on all of its groups, in the order of issue.
ByRank = Mapping[int, Sequence[ScheduledCollective]]

# None stands for what a rank does not know, and differs from nothing.
_SHARED: dict[str, Callable[[ScheduledMessage], object]] = {
    "dtype": lambda message: message.dtype,
    "size": lambda message: message.elements,
}
_IN_ORDER = "between two ranks, the first send pairs with the first receive, whatever their tags and groups"


def unpaired(link: Ranks, by_rank: ByRank) -> str | None:
    for sender, receiver in (link, link[::-1]):
        sends = _between(by_rank[sender], receiver, is_sent=True)
        receives = _between(by_rank[receiver], sender, is_sent=False)
        for index, (send, receive) in enumerate(itertools.zip_longest(sends, receives)):
            if (problem := _difference(send, receive)) is not None:
                lines = f"\n  rank {sender}: {send or 'nothing'}\n  rank {receiver}: {receive or 'nothing'}"
                return f"message {index} from rank {sender} to rank {receiver} {problem}{lines}"
    return None


def _between(calls: Sequence[ScheduledCollective], peer: int, *, is_sent: bool) -> list[ScheduledMessage]:
    return [each for call in calls for each in call.messages() if (each.peer, each.is_sent) == (peer, is_sent)]


def _difference(send: ScheduledMessage | None, receive: ScheduledMessage | None) -> str | None:
    if send is None or receive is None:
        return f"is never {'sent' if send is None else 'received'}"
    if send.tag != receive.tag:
        return f"has another tag or process group at each end; {_IN_ORDER}"
    for what, read in _SHARED.items():
        if len({read(send), read(receive)} - {None}) > 1:
            return f"differs in {what}: {read(send)} against {read(receive)}"
    return None


def deadlock(by_rank: ByRank) -> str | None:
    """Ranks that are not listed are taken to be ready for anything."""
    players = {rank: _Player(calls) for rank, calls in by_rank.items()}
    while any([_advance(rank, players) for rank in players]):  # noqa: C419
        pass
    stalled = {rank: player for rank, player in sorted(players.items()) if player.calls}
    if not stalled:
        return None
    lines = "".join(f"\n  rank {rank}: {player.waiting_for()}" for rank, player in stalled.items())
    if not any(player.open for player in stalled.values()):
        return f"ranks use their groups in different orders, and would wait for each other{lines}"
    return (
        "ranks would wait for each other, since a send ends only with its receive. Start the messages that cross "
        f"together, with batch_isend_irecv, or change their order on one rank{lines}"
    )


class _Player:
    def __init__(self, calls: Sequence[ScheduledCollective]) -> None:
        self.calls = deque(calls)
        # The messages of its current call that have not yet met their other ends.
        self.open = self.calls[0].messages() if self.calls else []

    def is_at(self, ranks: Ranks) -> bool:
        return bool(self.calls) and not self.calls[0].is_exchange and self.calls[0].ranks == ranks

    def go_on(self) -> None:
        self.calls.popleft()
        self.open = self.calls[0].messages() if self.calls else []

    def deliver(self, message: ScheduledMessage) -> None:
        self.open.remove(message)
        if not self.open:
            self.go_on()

    def waiting_for(self) -> str:
        return ", ".join(map(str, self.open)) or f"group {list(self.calls[0].ranks)} at {self.calls[0].source}"


def _advance(rank: int, players: Mapping[int, _Player]) -> bool:
    """Whether the rank could take a step."""
    player = players[rank]
    for message in player.open:
        if (peer := players.get(message.peer)) is not None:
            ends = [each for each in peer.open if each.peer == rank and each.is_sent != message.is_sent]
            if not ends:
                continue
            peer.deliver(ends[0])
        player.deliver(message)
        return True
    if not player.calls or player.open:
        return False
    ranks = player.calls[0].ranks
    members = [players[member] for member in ranks if member in players]
    if not all(member.is_at(ranks) for member in members):
        return False
    for member in members:
        member.go_on()
    return True
