"""Runs networks on the CPU in TensorRT's place, taking every liberty that TensorRT may take.

It calls enqueue during the build on one rank only, drops dead layers, merges identical ones, runs
independent layers in another order on each rank, spoils each buffer after its last reader, checks guard
bytes, and, like Torch-TensorRT 2.14, returns unwritten outputs after a failed enqueue.
"""

import contextlib
import functools
import random
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import gpu_double
from tests.support.collective_layers import PluginLayer, spoil
from tests.support.network import Network, Recorder
from trt_collectives.engine import upstream
from trt_collectives.engine.driverless import driverless
from trt_collectives.torch_internals import unset_fake_temporarily

FORWARD = upstream.Name("dynamo.runtime._TorchTensorRTModule", "TorchTensorRTModule.forward")


class Engine:
    def __init__(self, network):
        self.network = network
        for plugin in self.plugins():
            # The buffers must outlive the work on the stream.
            outputs, _inputs = plugin.build(time_it=dist.get_rank() == 0)
            gpu_double.synchronize()
            for output in outputs:
                output.check()
        self._same_as = {}
        self.steps = self._merged(network.steps)
        self.shuffle(seed=0)
        self.rebuild_context()
        self._last_run = {}

    def __deepcopy__(self, memo):
        return self

    def plugins(self):
        return [step.function for step in self.network.steps if isinstance(step.function, PluginLayer)]

    def rebuild_context(self):
        for plugin in self.plugins():
            plugin.load()

    def shuffle(self, seed):
        generator = random.Random(f"{seed} on rank {dist.get_rank()}")
        self.reorder(generator.choice)

    def reorder(self, choose):
        """``choose`` picks the next step among those whose inputs are ready."""
        producers = {tensor: step for step in self.steps for tensor in step.outputs}
        needs = {step: {producers[x] for x in step.inputs if x in producers} for step in self.steps}
        users = {step: [] for step in self.steps}
        for step, sources in needs.items():
            for source in sources:
                users[source].append(step)
        ready, self.order = [step for step in self.steps if not needs[step]], []
        while ready:
            self.order.append(step := choose(ready))
            ready.remove(step)
            for user in users[step]:
                needs[user].remove(step)
                ready += [] if needs[user] else [user]

    def _merged(self, steps):
        seen, kept = {}, []
        for step in steps:
            step.inputs = [self._same_as.get(x, x) for x in step.inputs]
            identity = repr(step.function.fields) if isinstance(step.function, PluginLayer) else step.identity
            twin = seen.setdefault((step.kind, identity, *step.inputs), step) if identity else step
            self._same_as |= dict(zip(step.outputs, twin.outputs, strict=True))
            kept += [step] if twin is step else []
        return kept

    def __call__(self, *inputs):
        graph = gpu_double.Graph.capturing
        on_stream = graph.add if graph else lambda work: work()
        outputs = [self._same_as.get(x, x) for x in self.network.outputs]
        last_reader = {tensor: step for step in self.order for tensor in step.inputs}
        tensors = [x.contiguous() if isinstance(x, torch.Tensor) else torch.tensor([x]) for x in inputs]
        values = dict(zip(self.network.inputs, tensors, strict=True))

        has_failed = False
        for step in self.order:
            arguments = [values.get(x) for x in step.inputs]
            if isinstance(step.function, PluginLayer):
                guarded = step.function.allocate(arguments)
                results = [output.tensor for output in guarded]
                if not has_failed:
                    has_failed, workspace = step.function.enqueue(arguments, guarded)
                    guarded.append(workspace)
                if not graph:
                    gpu_double.synchronize()
                for buffer in guarded:
                    on_stream(buffer.check)
            elif graph:
                results = [torch.empty(self._last_run[step], dtype=self.network.dtype(step.outputs[0]))]
                graph.add(functools.partial(_compute_into, results[0], step, arguments))
            else:
                results = [step.function(*arguments).clone(memory_format=torch.contiguous_format)]
                assert results[0].dtype == self.network.dtype(step.outputs[0]), f"the executor's {step.kind} is wrong"
                self._last_run[step] = results[0].shape
            values |= dict(zip(step.outputs, results, strict=True))
            for tensor in set(step.inputs) - {None, *outputs, *self.network.inputs}:
                if last_reader[tensor] is step:
                    on_stream(functools.partial(spoil, values.pop(tensor)))
        return values[outputs[0]] if len(outputs) == 1 else tuple(values[x] for x in outputs)


def _compute_into(result, step, arguments):
    result.copy_(step.function(*arguments))


@contextlib.contextmanager
def executing():
    """Inside, Torch-TensorRT builds real engines with no GPU, and its modules run their networks here."""
    recorder, networks = Recorder(), []

    def read_network(stock, interpreter, *args, **kwargs):
        # torch.compile builds under a fake mode.
        with unset_fake_temporarily():
            networks.append((interpreter.builder, Network(interpreter.ctx.net, *recorder.take())))
        return stock(interpreter, *args, **kwargs)

    def set_up(module):
        module.builder, network = networks.pop()
        with unset_fake_temporarily():
            module.executor = Engine(network)

    with (
        # The least that has fp8.
        driverless((8, 9), set_up),
        recorder.installed(),
        upstream.BUILDER_CONFIG.wrapped(read_network),
        FORWARD.wrapped(lambda _, module, *inputs: module.executor(*inputs)),
        # These would create torch's own NCCL communicator, for the native layers.
        upstream.CREATE_TORCHS_COMMUNICATOR.wrapped(lambda _: None),
        upstream.LOAD_TORCHS_NCCL.wrapped(lambda _: None),
        # Torch-TensorRT collects garbage after each build, which takes longer than a small build does.
        mock.patch("gc.collect"),
    ):
        yield
