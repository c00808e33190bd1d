"""Orders the nodes of a graph so that compute lies between the start and the wait of each collective."""

import dataclasses
import heapq
import itertools
import math
import operator
from collections import deque

from torch import fx

from trt_collectives.graph import cost, queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.ops.ordering import UNWRITTEN
from trt_collectives.passes.context import Context
from trt_collectives.passes.slots import MAX_IN_FLIGHT


@dataclasses.dataclass(eq=False)
class Flight:
    """A collective between its start and its wait."""

    site: Site
    size: int
    link_seconds: float
    # When the transfer ends, queued behind the collectives that started earlier.
    arrives_at: float
    hidden_seconds: float = 0.0
    beside: list[fx.Node] = dataclasses.field(default_factory=list)

    def hides(self, share: float) -> bool:
        return self.hidden_seconds >= max(cost.NEGLIGIBLE_SECONDS, share * self.link_seconds)


class Scheduler:
    """List scheduling: start the next collective if possible, else compute, else wait for the oldest.

    It also predicts Torch-TensorRT's partition, which alternates between an engine (even stages) and
    PyTorch (odd ones) and takes each node as early as it can. A start and its wait stay in one stage.
    """

    def __init__(
        self, graph: fx.Graph, collectives: list[Site], sizes: dict[fx.Node, int | None], end: fx.Node, context: Context
    ) -> None:
        self._context, self._sizes = context, sizes
        self._unissued = deque(collectives)
        self._in_flight: deque[Flight] = deque()
        # A node to run, which for a collective means to issue it; or a flight to wait for.
        self._steps: list[fx.Node | Flight] = []
        self._stage: dict[fx.Node, int] = {}
        self._collective_stage = -1
        self._now = 0.0

        nodes = [n for n in itertools.takewhile(lambda n: n is not end, graph.nodes) if n.op != "placeholder"]
        self._index = {node: index for index, node in enumerate(nodes)}
        # Weights, and what is computed from them alone. Each is scheduled just before its first reader. As ordinary
        # nodes they would queue behind compute, and a collective of a weight could not start until their turn came.
        self._constants: set[fx.Node] = set()
        for node in nodes:
            if not node.is_impure() and all(source in self._constants for source in node.all_input_nodes):
                self._constants.add(node)
        self._unscheduled_constants = set(self._constants)

        variable = [node for node in nodes if node not in self._constants]
        self._needs = {
            n: {s for s in n.all_input_nodes if s in self._index and s not in self._constants} for n in variable
        }
        self._needed_by = {node: [user for user in node.users if user in self._needs] for node in variable}
        # Random numbers must be drawn in their original order.
        draws = [node for node in variable if node.is_impure() and not node.is_impure(impure_random=False)]
        for earlier, later in itertools.pairwise(draws):
            if earlier not in self._needs[later]:
                self._needs[later].add(earlier)
                self._needed_by[earlier].append(later)
        self._deadlines = self.deadlines(collectives) | dict.fromkeys(_receive_buffers(collectives), -1)
        self._ready = sorted(self._queued(node) for node in variable if not self._needs[node] and not is_site(node))

    @staticmethod
    def deadlines(collectives: list[Site]) -> dict[fx.Node, int]:
        """For each node, the first collective that needs it. So q is sent before k is projected, which can hide it."""
        first: dict[fx.Node, int] = {}
        for index, site in enumerate(collectives):
            first.update(dict.fromkeys(queries.ancestors([site.node], lambda node: node not in first), index))
        return first

    def run(self) -> list[fx.Node | Flight]:
        while self._unissued or self._ready or self._in_flight:
            if self._can_issue():
                self._issue(self._unissued.popleft())
            elif self._ready and not self._should_wait():
                self._compute(heapq.heappop(self._ready)[1])
            else:
                flight = self._in_flight.popleft()
                self._now = max(self._now, flight.arrives_at)
                self._steps.append(flight)
                self._release(flight.site.node)
        self._run_constants(list(self._constants))
        return self._steps

    def _can_issue(self) -> bool:
        if not self._unissued or self._needs[node := self._unissued[0].node]:
            return False
        if not self._in_flight:
            return True
        size = self._sizes[node]
        return (
            size is not None
            and len(self._in_flight) < MAX_IN_FLIGHT
            and size + sum(flight.size for flight in self._in_flight) <= self._context.options.prefetch_bytes
            and self._stage_of(node, self._collective_stage) == self._collective_stage
        )

    def _should_wait(self) -> bool:
        """Once the oldest collective is hidden, the remaining compute is better kept for later ones."""
        if not self._in_flight or not self._unissued:
            return False
        oldest, (deadline, _) = self._in_flight[0], self._ready[0][0]
        # So is compute that only a much later collective needs, since those just before that one may have no other.
        is_far_ahead = self._deadlines[oldest.site.node] + MAX_IN_FLIGHT < deadline < math.inf
        return is_far_ahead or (oldest.hides(1.0) and oldest.arrives_at <= self._now)

    def _issue(self, site: Site) -> None:
        self._collective_stage = self._stage[site.node] = self._stage_of(site.node, self._collective_stage)
        self._append(site.node)
        size = self._sizes[site.node]
        if size is None:
            self._release(site.node)
        else:
            seconds = cost.link_seconds(site)
            link_free_at = max(self._now, self._in_flight[-1].arrives_at) if self._in_flight else self._now
            self._in_flight.append(Flight(site, size, seconds, link_free_at + seconds))

    def _compute(self, node: fx.Node) -> None:
        stage = self._stage_of(node, -1)
        if self._in_flight and stage % 2 == 0 and stage <= self._collective_stage:
            seconds = cost.compute_seconds(node)
            self._now += seconds
            stage = self._collective_stage if seconds else stage
            for flight in self._in_flight:
                flight.hidden_seconds += seconds
                flight.beside.append(node)
        self._stage[node] = stage
        self._append(node)
        self._release(node)

    def _stage_of(self, node: fx.Node, at_least: int) -> int:
        stage = max([at_least, *(self._stage.get(source, -1) for source in node.all_input_nodes)])
        return stage if self._context.target.converts(node) == (stage % 2 == 0) else stage + 1

    def _append(self, node: fx.Node) -> None:
        self._run_constants(node.all_input_nodes)
        self._steps.append(node)

    def _run_constants(self, wanted: list[fx.Node]) -> None:
        found = queries.ancestors(wanted, lambda node: node in self._unscheduled_constants)
        self._unscheduled_constants -= found
        self._steps += sorted(found, key=self._index.__getitem__)

    def _release(self, node: fx.Node) -> None:
        for user in self._needed_by[node]:
            self._needs[user].discard(node)
            if user.target is operator.getitem and not self._needs[user]:
                # Nothing may come between a node and its results.
                self._compute(user)
            elif not self._needs[user] and not is_site(user):
                heapq.heappush(self._ready, self._queued(user))

    def _queued(self, node: fx.Node) -> tuple[tuple[float, int], fx.Node]:
        return (self._deadlines.get(node, math.inf), self._index[node]), node


def _receive_buffers(collectives: list[Site]) -> set[fx.Node]:
    """Receive buffers and their sizes. They are free, but traced at the wait, after the compute that hides it."""
    buffers = {x for site in collectives for x in site.inputs if x.target is UNWRITTEN}
    return queries.ancestors(buffers, lambda node: node in buffers or tensor_of(node) is None)
