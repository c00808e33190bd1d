"""Streams, graphs and the clock: all that differs between a GPU and the fake."""

import contextlib
import itertools
import statistics

import torch


class Gpu:
    def __init__(self, rank):
        self.torch_device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(self.torch_device)

    def new_stream(self):
        # torch never destroys the streams of its pool, so the handle stays valid.
        return torch.cuda.Stream().cuda_stream

    def on(self, stream):
        return torch.cuda.stream(torch.cuda.ExternalStream(stream))

    def synchronize(self):
        torch.cuda.synchronize()

    def hand_over_to_torch(self):
        """torch's kernels follow ours on the stream."""

    def capture(self, stream, enqueue):
        """Returns a graph, and the tensors that its replays write."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's threads may call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(stream), capture_error_mode="thread_local"):
            results = enqueue()
        return graph, results

    def microseconds(self, replay, stream, replays):
        """The median time of a replay. The first is not timed: it brings the ranks into step, and the host ahead."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            replay()
            event.record(torch.cuda.ExternalStream(stream))
        self.synchronize()
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))


class Fake:
    """tests/cpp/fake, which takes CPU tensors. It has no clock."""

    torch_device = torch.device("cpu")

    def __init__(self, shim):
        self.synchronize = self.hand_over_to_torch = shim.synchronize

    def new_stream(self):
        return 0

    def on(self, stream):
        return contextlib.nullcontext()

    def capture(self, stream, enqueue):
        graph = Repetition(enqueue)
        return graph, graph.results

    def microseconds(self, replay, stream, replays):
        return None


class Repetition:
    """Stands in for a graph, which could not hold torch's CPU ops."""

    def __init__(self, enqueue):
        self._enqueue = enqueue
        self.results = []

    def replay(self):
        self.results[:] = self._enqueue()

    def reset(self):
        pass
