"""Runs networks on the CPU in TensorRT's place, taking every liberty that TensorRT may take.

It calls enqueue during the build on one rank only, drops dead layers, merges identical ones, runs
independent layers in another order on each rank, spoils each buffer after its last reader, checks guard
bytes, and leaves outputs unwritten after a failed enqueue. A cache is overwritten as soon as its layer
runs, whatever else has yet to read it.
"""

import functools
import random

import torch
import torch.distributed as dist

from tests.support import fake_gpu
from tests.support.collective_layers import Plugin, native_result_shape, spoil
from tests.support.quantization_layers import QUANTIZATIONS


def on_stream(work):
    if graph := fake_gpu.Graph.capturing:
        graph.add(work)
    else:
        work()


class Executor:
    """One loaded copy of a built network, with plugins and weights of its own."""

    def __init__(self, network, *, is_refittable):
        self.network = network
        steps = network.steps
        self._plugins = [step.function for step in steps if step.kind == "PLUGIN_V3"]
        # Weights that are equal now may differ after a refit.
        self.refittable = [step for step in steps if is_refittable and step.weights_name]
        for step in self.refittable:
            step.identity = None
        self._same_as = {}
        self.steps = self._merged(steps)
        self._outputs = [self._same_as.get(x, x) for x in network.outputs]
        self.shuffle(seed=0)
        self._last_run = {}

    def plugins(self):
        return self._plugins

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
            twin = seen.setdefault((step.kind, step.identity, *step.inputs), step) if step.identity else step
            self._same_as |= dict(zip(step.outputs, twin.outputs, strict=True))
            kept += [step] if twin is step else []
        return kept

    def output_shapes(self, inputs):
        """From a run in which no collective communicates."""
        values = dict(zip(self.network.inputs, inputs, strict=True))
        for step in self.steps:
            arguments = [values.get(x) for x in step.inputs]
            if step.kind == "PLUGIN_V3":
                results = [torch.zeros_like(output.tensor) for output in step.function.allocate(arguments)]
            elif step.kind == "DIST_COLLECTIVE":
                results = [arguments[0].new_zeros(native_result_shape(*step.function.args, *arguments))]
            elif step.kind in QUANTIZATIONS:
                # A scale that comes from these inputs is zero.
                results = [torch.zeros(arguments[0].shape, dtype=self.network.dtype(step.outputs[0]))]
            else:
                results = [step.function(*arguments)]
            values |= dict(zip(step.outputs, results, strict=True))
        return [tuple(values[x].shape) for x in self._outputs]

    def run(self, inputs):
        """Returns whether every enqueue succeeded, and the outputs."""
        graph, outputs = fake_gpu.Graph.capturing, self._outputs
        last_reader = {tensor: step for step in self.order for tensor in step.inputs}
        values = dict(zip(self.network.inputs, inputs, strict=True))

        has_failed = False
        for step in self.order:
            arguments = [values.get(x) for x in step.inputs]
            if isinstance(step.function, Plugin):
                guarded = step.function.allocate(arguments)
                results = [output.tensor for output in guarded]
                if not has_failed:
                    has_failed, workspace = step.function.enqueue(arguments, guarded)
                    guarded.append(workspace)
                if not graph:
                    fake_gpu.synchronize()
                for buffer in guarded:
                    on_stream(buffer.check)
            elif step.kind == "KV_CACHE_UPDATE":
                results = arguments[:1]
                on_stream(functools.partial(step.function, *arguments))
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
        return not has_failed, [values[x] for x in outputs]


def _compute_into(result, step, arguments):
    result.copy_(step.function(*arguments))
