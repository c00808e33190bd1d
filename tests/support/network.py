"""Reads a real INetworkDefinition into steps that can be run."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from tests.support.collective_layers import PluginLayer, native_collective
from tests.support.layers import DTYPES, EVALUATORS, trt
from trt_collectives.engine.upstream import Name
from trt_collectives.torch_internals import unset_fake_temporarily

RECORD_WEIGHT = Name("dynamo.conversion._ConversionContext", "ConversionContext.record_weight")


@dataclass(eq=False)
class Step:
    """Tensors are ids; an absent input is None. A plugin step has a PluginLayer in place of a function."""

    kind: str
    inputs: list
    outputs: list
    function: Any
    # With the kind and the inputs, what makes two steps identical; None for a step that is never merged.
    identity: Any = None
    # Of a constant that a refit can replace.
    weights_name: str | None = None

    @property
    def phase(self):
        """Of a plugin; None for any other layer."""
        fields = self.function.fields if self.kind == "PLUGIN_V3" else []
        return next((value.decode() for name, *_, value in fields if name == "phase"), None)


class Recorder:
    """Notes what Python cannot read back from a network, and supplies ``add_plugin_v3``."""

    def __init__(self):
        self.details = {}
        self.plugins = []
        self._last_weight = None

    @contextlib.contextmanager
    def installed(self):
        definition = trt.INetworkDefinition
        add_constant, add_collective = definition.add_constant, definition.add_dist_collective

        def record_weight(stock, context, name, weight):
            self._last_weight = weight
            stock(context, name, weight)

        def constant(network, shape, weights):
            weights = weights if isinstance(weights, trt.Weights) else trt.Weights(weights)
            is_readable = weights.dtype not in (trt.bfloat16, trt.fp8)
            with unset_fake_temporarily():
                values = torch.from_numpy(weights.numpy()) if is_readable else self._last_weight
                self.details[network.num_layers] = values.detach().clone().reshape(tuple(shape))
            return add_constant(network, shape, weights)

        def collective(network, tensor, operation, reduction, root, ranks):
            self.details[network.num_layers] = (operation.name, reduction.name, root, list(ranks))
            return add_collective(network, tensor, operation, reduction, root, ranks)

        def plugin(network, *arguments):
            self.plugins.append(PluginLayer(network, *arguments))
            return self.plugins[-1]

        methods = {"add_constant": constant, "add_dist_collective": collective, "add_plugin_v3": plugin}
        with mock.patch.multiple(definition, create=True, **methods), RECORD_WEIGHT.wrapped(record_weight):
            yield

    def take(self):
        taken = self.details, self.plugins
        self.details, self.plugins = {}, []
        return taken


def _attributes(layer):
    """Those of the layer's own class, so not its name."""
    return repr([getattr(layer, name) for name, member in vars(type(layer)).items() if isinstance(member, property)])


class Network:
    """The layers that the outputs need, in a topological order. TensorRT drops the others."""

    def __init__(self, definition, details, plugins):
        self._definition, self._details = definition, details
        # Holding each tensor keeps its Python object, and so its id, the same.
        self._tensors = {}
        self._layers = {}
        for index in range(definition.num_layers):
            layer = definition.get_layer(index)
            self._layers |= {self.id(layer.get_output(i)): (index, layer) for i in range(layer.num_outputs)}
        self._plugins = {self.id(output): plugin for plugin in plugins for output in plugin.outputs}
        self.inputs = [self.id(definition.get_input(i)) for i in range(definition.num_inputs)]
        self.outputs = [self.id(definition.get_output(i)) for i in range(definition.num_outputs)]
        self.steps = self._steps_for(self.outputs, known=self.inputs)
        # The input whose memory each such output must share.
        self.aliases = {step.outputs[0]: step.inputs[0] for step in self.steps if step.kind == "KV_CACHE_UPDATE"}

    def id(self, tensor):
        return None if tensor is None else id(self._tensors.setdefault(id(tensor), tensor))

    def tensor(self, tensor_id):
        return self._tensors[tensor_id]

    def dtype(self, tensor_id):
        return DTYPES[self._tensors[tensor_id].dtype]

    def _steps_for(self, wanted, known):
        steps, done, pending = [], {*known, None}, [(tensor, None) for tensor in wanted]
        while pending:
            tensor, step = pending.pop()
            if tensor in done:
                continue
            if step is None:
                step = self._step(tensor)
                pending += [(tensor, step), *((source, None) for source in step.inputs)]
            else:
                steps.append(step)
                done.update(step.outputs)
        return steps

    def _step(self, tensor):
        if plugin := self._plugins.get(tensor):
            return Step("PLUGIN_V3", list(map(self.id, plugin.inputs)), list(map(self.id, plugin.outputs)), plugin)
        index, layer = self._layers[tensor]
        kind = trt.ILayer.type.fget(layer).name
        inputs = self._inputs(layer)
        if kind == "CONSTANT":
            values = self._details[index]
            content = values.reshape(-1).view(torch.uint8).numpy().tobytes()
            # What decides a shape is folded into the engine.
            name = None if layer.get_output(0).is_shape_tensor else f"{layer.name} CONSTANT"
            return Step(kind, [], [tensor], lambda: values, (values.dtype, values.shape, content), name)
        if kind == "DIST_COLLECTIVE":
            layer.__class__ = trt.IDistCollectiveLayer
            function = functools.partial(native_collective, *self._details[index], layer)
            return Step(kind, inputs, [tensor], function, identity=repr(self._details[index]))
        if kind == "LOOP_OUTPUT":
            return self._loop(layer, tensor)
        if kind not in EVALUATORS:
            raise NotImplementedError(f"the executor does not know {kind} layers, such as {layer.name}")
        class_name, evaluate = EVALUATORS[kind]
        layer.__class__ = getattr(trt, class_name)
        if kind == "ATTENTION_OUTPUT":
            inputs = [self.id(layer.attention.get_input(i)) for i in range(3)] + [self.id(layer.attention.mask)]
            return Step(kind, inputs, [tensor], functools.partial(evaluate, layer))
        if kind == "TOPK":
            which = int(tensor == self.id(layer.get_output(1)))
            return Step(kind, inputs, [tensor], lambda *xs: evaluate(layer, *xs)[which], (_attributes(layer), which))
        return Step(kind, inputs, [tensor], functools.partial(evaluate, layer), identity=_attributes(layer))

    def _inputs(self, layer):
        return [self.id(layer.get_input(i)) for i in range(layer.num_inputs)]

    def _loop(self, output, tensor):
        """A counted loop that concatenates one value, as one step."""
        output.__class__ = trt.ILoopOutputLayer
        assert output.kind == trt.LoopOutput.CONCATENATE
        value, count = self._inputs(output)
        iterators, recurrences = {}, {}
        for candidate, (_, layer) in self._layers.items():
            kind = trt.ILayer.type.fget(layer).name
            if kind in ("ITERATOR", "RECURRENCE"):
                layer.__class__ = trt.IIteratorLayer if kind == "ITERATOR" else trt.IRecurrenceLayer
                if layer.loop.name == output.loop.name:
                    (iterators if kind == "ITERATOR" else recurrences)[candidate] = (layer, *self._inputs(layer))

        varying, body = {*iterators, *recurrences}, []
        for step in self._steps_for([value, *(then for *_, then in recurrences.values())], [*varying, *self.inputs]):
            if varying.intersection(step.inputs):
                varying.update(step.outputs)
                body.append(step)
        sources = [source for _, source, *_ in (*iterators.values(), *recurrences.values())]
        outside = [count, *sources, *(x for step in body for x in step.inputs if x not in varying)]

        def run(*arguments):
            values, results = dict(zip(outside, arguments, strict=True)), []
            values |= {name: values[first] for name, (_, first, _) in recurrences.items()}
            for turn in range(int(values[count])):
                values |= {name: values[source].select(layer.axis, turn) for name, (layer, source) in iterators.items()}
                for step in body:
                    values[step.outputs[0]] = step.function(*map(values.get, step.inputs))
                results.append(values[value])
                values |= {name: values[then] for name, (_, _, then) in recurrences.items()}
            return torch.stack(results, output.axis)

        return Step("LOOP", outside, [tensor], run)
