"""Finds the first thing that the schedules of several ranks disagree on."""

import itertools
from collections.abc import Callable, Collection, Sequence

from trt_collectives.distributed.pairing import ByRank, unpaired
from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.kinds import KINDS
from trt_collectives.schedule import ScheduledCollective, format_shape, static_product

# A difference that is likely a mistake, though the collective runs as it does in eager PyTorch.
BUCKET_SHAPES = "shape"


def _element_count(index: int) -> Callable[[ScheduledCollective], int | None]:
    return lambda c: static_product(c.shapes[index]) if KINDS[c.kind].uniform and c.shapes else None


# None stands for what a rank does not know, and differs from nothing.
_SHARED: dict[str, Callable[[ScheduledCollective], object]] = {
    "kind": lambda c: c.kind,
    "reduction": lambda c: c.reduction,
    "root": lambda c: c.root,
    "number of tensors": lambda c: len(c.dtypes) or None,
    "dtype": lambda c: ", ".join(c.dtypes) or None,
    "placement": lambda c: c.placement,
    "strategy": lambda c: c.strategy,
}


def shared_facts(collective: ScheduledCollective) -> list[object]:
    return [read(collective) for read in _SHARED.values()]


def difference_in_group(ranks: Ranks, by_rank: ByRank, tolerated: Collection[str] = ()) -> str | None:
    sequences = [[c for c in by_rank[rank] if c.ranks == ranks and not c.is_exchange] for rank in ranks]
    for turn, row in enumerate(itertools.zip_longest(*sequences)):
        if None in row:
            problem: str | None = f"the number of collectives: {', '.join(str(len(x)) for x in sequences)}"
        else:
            problem = _difference_in_call(ranks, row, tolerated)
        if problem is not None:
            lines = [f"\n  rank {rank}: {collective or 'nothing'}" for rank, collective in zip(ranks, row, strict=True)]
            return f"the ranks of group {list(ranks)} differ at collective {turn}, in {problem}{''.join(lines)}"
    return unpaired(ranks, by_rank) if len(ranks) == 2 else None


def _difference_in_call(ranks: Ranks, row: Sequence[ScheduledCollective], tolerated: Collection[str]) -> str | None:
    tensors = range(max(len(collective.shapes) for collective in row))
    for what, read in [*_SHARED.items(), *(("size", _element_count(index)) for index in tensors)]:
        values = [read(collective) for collective in row]
        if what not in tolerated and len({value for value in values if value is not None}) > 1:
            return f"{what}: {' against '.join(map(str, values))}"
    if KINDS[row[0].kind].uniform:
        return None if BUCKET_SHAPES in tolerated else _transposed_in_bucket(row)
    for index, (sender, receiver) in itertools.product(tensors, itertools.product(range(len(row)), repeat=2)):
        sent = elements_for(row[sender], index, row[sender].send_splits, receiver)
        expected = elements_for(row[receiver], index, row[receiver].recv_splits, sender)
        if sent is not None and expected is not None and sent != expected:
            source, target = ranks[sender], ranks[receiver]
            return f"splits: rank {source} sends {sent} elements to rank {target}, which expects {expected}"
    return None


def _transposed_in_bucket(row: Sequence[ScheduledCollective]) -> str | None:
    """The same sizes in another order. Other shapes of equally many elements may be the work of ``sink_views``."""
    buckets = [collective.shapes for collective in row if len(collective.shapes) > 1]
    for shapes in zip(*buckets, strict=True):
        orders = {tuple(size for size in shape if size != 1) for shape in shapes if static_product(shape)}
        if len({tuple(sorted(order)) for order in orders}) < len(orders):
            return f"{BUCKET_SHAPES}: {' against '.join(map(format_shape, shapes))}"
    return None


def elements_for(collective: ScheduledCollective, index: int, splits: Sequence[int | str], peer: int) -> int | None:
    if not collective.shapes:
        return None
    shape = collective.shapes[index]
    if splits:
        return static_product([splits[peer], *shape[1:]])
    total = static_product(shape)
    return None if total is None else total // len(collective.ranks)
