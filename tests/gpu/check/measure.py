"""Checks a contender's values, called directly and replayed in a graph, and only then times it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from tests.gpu.check.problem import count_wrong


@dataclass(frozen=True)
class Contender:
    name: str
    # Enqueues one call for a Problem, and returns the output and the kept value.
    call: Callable
    # May move a Problem's input into memory of the contender's own.
    adopt: Callable = lambda problem: None
    # Is entered around each capture.
    capturing: Callable = contextlib.nullcontext
    # Then only its first call has the reference's results.
    overwrites_operands: bool = False
    # Then its results are its operands.
    is_copy: bool = False


class WrongValues(Exception):
    """Raised on all ranks together."""


@dataclass(frozen=True)
class Bench:
    device: object
    # Takes a value from each process and returns them all.
    gather: Callable
    calls: int
    replays: int

    def measure(self, contender, problems):
        """Takes a Problem for each rank of this process. Returns the slowest rank's microseconds a call, if any."""
        for problem in problems:
            contender.adopt(problem)
        references = self._fill(contender, problems, seed=1)
        results = []
        for problem in problems:
            with self.device.on(problem.stream):
                results.append(contender.call(problem))
        self._check(results, references, "called directly")

        with contextlib.ExitStack() as graphs:
            replay, results = self._capture(contender, problems, self.calls, graphs)
            checked_replay = replay
            if contender.overwrites_operands:
                checked_replay, results = self._capture(contender, problems, 1, graphs)
            for of_rank in results:
                for tensor in of_rank:
                    tensor.fill_(math.nan)
            references = self._fill(contender, problems, seed=2)
            checked_replay()
            self._check(results, references, "replayed")
            times = self.gather(self.device.microseconds(replay, problems[0].stream, self.replays))
        return None if None in times else max(times) / self.calls

    def _fill(self, contender, problems, seed):
        references = [problem.fill(seed) for problem in problems]
        if contender.is_copy:
            references = [problem.operands.float() for problem in problems]
        # The ranks' streams do not follow the one that filled, and some contenders read their peers' inputs.
        self.device.synchronize()
        self.gather(None)
        return references

    def _check(self, results, references, how):
        self.device.synchronize()
        if wrong := sum(self.gather(sum(map(count_wrong, results, references)))):
            raise WrongValues(f"{wrong} wrong values when {how}")

    def _capture(self, contender, problems, calls, cleanup):
        """A graph for each rank, since the branches of one graph need not run at the same time."""
        graphs, results = [], []
        for problem in problems:

            def enqueue(problem=problem):
                for _ in range(calls - 1):
                    contender.call(problem)
                return contender.call(problem)

            with contender.capturing():
                graph, written = self.device.capture(problem.stream, enqueue)
            cleanup.callback(graph.reset)
            graphs.append(graph)
            results.append(written)

        def replay():
            for problem, graph in zip(problems, graphs, strict=True):
                with self.device.on(problem.stream):
                    graph.replay()

        return replay, results
