"""Describes a real INetworkDefinition as plain data, which fixtures hold for ever: only add to it.

A tensor is a number. Kinds of layer, attributes, enumerations and dtypes have TensorRT's own names.

    inputs, outputs    for each, its tensor, name, dtype, shape and is_shape_tensor
    layers             in a topological order; for each, its kind, name, inputs, outputs, their dtypes, and attributes
    profiles           for each, by an input's name, its least, best and greatest shape
    is_refittable
"""

import contextlib
from unittest import mock

import torch

from tests.support.collective_layers import PluginLayer
from tests.support.layers import EVALUATORS, trt
from trt_collectives.integrations.patching import Symbol
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily

RECORD_WEIGHT = Symbol("torch_tensorrt.dynamo.conversion._ConversionContext:ConversionContext.record_weight")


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
            with unset_fake_temporarily():
                if weights.dtype in (trt.bfloat16, trt.fp8):
                    values = self._last_weight.detach().reshape(-1).view(torch.uint8).numpy()
                else:
                    values = weights.numpy()
            self.details[network.num_layers] = {"shape": list(map(int, shape)), "values": values.tobytes()}
            return add_constant(network, shape, weights)

        def collective(network, tensor, operation, reduction, root, ranks):
            call = {"operation": operation.name, "reduction": reduction.name, "root": int(root)}
            self.details[network.num_layers] = call | {"ranks": list(map(int, ranks))}
            return add_collective(network, tensor, operation, reduction, root, ranks)

        def plugin(network, *arguments):
            self.plugins.append(PluginLayer(network, *arguments))
            return self.plugins[-1]

        methods = {"add_constant": constant, "add_dist_collective": collective, "add_plugin_v3": plugin}
        with mock.patch.multiple(definition, create=True, **methods), RECORD_WEIGHT.wrapped(record_weight):
            yield

    def take(self):
        taken = self.details, self.plugins
        self.details, self.plugins, self._last_weight = {}, [], None
        return taken


def _attributes(layer):
    """Those of the layer's own class, so not its name, and none that is another object of the network."""
    values = {name: getattr(layer, name) for name, member in vars(type(layer)).items() if isinstance(member, property)}
    plain = {}
    for name, value in values.items():
        if hasattr(value, "__members__"):
            plain[name] = value.name
        elif isinstance(value, trt.Dims | trt.Permutation):
            # Sizes that were never set have a negative length.
            plain[name] = list(value) if value.__len__() >= 0 else None
        elif isinstance(value, int | float | str | None):
            plain[name] = value
    return plain


class Reader:
    """Reads the layers that the outputs need. TensorRT drops the others."""

    def __init__(self, definition, details, plugins):
        self._details = details
        # Holding each tensor keeps its Python object, and so its id, the same.
        self._tensors, self._numbers = [], {}
        self._layers = {}
        for index in range(definition.num_layers):
            layer = definition.get_layer(index)
            self._layers |= {self._number(layer.get_output(i)): (index, layer) for i in range(layer.num_outputs)}
        self._plugins = {self._number(output): plugin for plugin in plugins for output in plugin.outputs}
        self._inputs = [self._number(definition.get_input(i)) for i in range(definition.num_inputs)]
        outputs = [self._number(definition.get_output(i)) for i in range(definition.num_outputs)]
        self.description = {
            "inputs": list(map(self._binding, self._inputs)),
            "outputs": list(map(self._binding, outputs)),
            "layers": self._layers_for(outputs, known=self._inputs),
        }

    def build_plugins(self):
        """Only that gives their fields."""
        for layer in self.description["layers"]:
            if layer["kind"] == "PLUGIN_V3":
                layer["attributes"] = self._plugins[layer["outputs"][0]].build()

    def _number(self, tensor):
        if tensor is not None and id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        return None if tensor is None else self._numbers[id(tensor)]

    def _binding(self, number):
        tensor = self._tensors[number]
        traits = {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "is_shape_tensor": tensor.is_shape_tensor}
        return {"tensor": number, "name": tensor.name, **traits}

    def _layers_for(self, wanted, known):
        layers, done, pending = [], {*known, None}, [(tensor, None) for tensor in wanted]
        while pending:
            tensor, layer = pending.pop()
            if tensor in done:
                continue
            if layer is None:
                layer = self._layer(tensor)
                pending += [(tensor, layer), *((source, None) for source in layer["inputs"])]
            else:
                layers.append(layer)
                done.update(layer["outputs"])
        return layers

    def _layer(self, tensor):
        if layer := self._plugins.get(tensor):
            kind, attributes = "PLUGIN_V3", None
            inputs, outputs = (list(map(self._number, tensors)) for tensors in (layer.inputs, layer.outputs))
        else:
            index, layer = self._layers[tensor]
            outputs, (kind, inputs, attributes) = [tensor], self._ordinary(index, layer, tensor)
        edges = {"inputs": inputs, "outputs": outputs, "dtypes": [self._tensors[x].dtype.name for x in outputs]}
        return {"kind": kind, "name": layer.name, **edges, "attributes": attributes}

    def _ordinary(self, index, layer, tensor):
        """The kind, inputs and attributes. A layer with several outputs is described once for each."""
        kind, inputs = trt.ILayer.type.fget(layer).name, self._inputs_of(layer)
        if kind == "CONSTANT":
            return kind, [], self._details[index] | {"is_shape_tensor": layer.get_output(0).is_shape_tensor}
        if kind == "DIST_COLLECTIVE":
            layer.__class__ = trt.IDistCollectiveLayer
            return kind, inputs, self._details[index] | {"num_ranks": layer.num_ranks}
        if kind == "LOOP_OUTPUT":
            return "LOOP", *self._loop(layer)
        if kind not in EVALUATORS:
            raise NotImplementedError(f"the executor does not know {kind} layers, such as {layer.name}")
        layer.__class__ = getattr(trt, EVALUATORS[kind][0])
        if kind == "ATTENTION_OUTPUT":
            attention = layer.attention
            inputs = list(map(self._number, [*map(attention.get_input, range(3)), attention.mask]))
            return kind, inputs, {"causal_kind": attention.causal_kind.name}
        if kind == "TOPK":
            return kind, inputs, _attributes(layer) | {"output": int(tensor == self._number(layer.get_output(1)))}
        return kind, inputs, _attributes(layer)

    def _inputs_of(self, layer):
        return [self._number(layer.get_input(i)) for i in range(layer.num_inputs)]

    def _loop(self, output):
        """The inputs and attributes of a counted loop that concatenates one value."""
        output.__class__ = trt.ILoopOutputLayer
        assert output.kind == trt.LoopOutput.CONCATENATE
        value, count = self._inputs_of(output)
        iterators, recurrences = [], []
        for tensor, (_, layer) in self._layers.items():
            kind = trt.ILayer.type.fget(layer).name
            if kind in ("ITERATOR", "RECURRENCE"):
                layer.__class__ = trt.IIteratorLayer if kind == "ITERATOR" else trt.IRecurrenceLayer
                if layer.loop.name == output.loop.name and kind == "ITERATOR":
                    iterators.append([tensor, *self._inputs_of(layer), layer.axis])
                elif layer.loop.name == output.loop.name:
                    recurrences.append([tensor, *self._inputs_of(layer)])

        varying, body = {tensor for tensor, *_ in (*iterators, *recurrences)}, []
        for layer in self._layers_for([value, *(then for *_, then in recurrences)], [*varying, *self._inputs]):
            if varying.intersection(layer["inputs"]):
                varying.update(layer["outputs"])
                body.append(layer)
        sources = [source for _, source, _ in (*iterators, *recurrences)]
        outside = [count, *sources, *(x for layer in body for x in layer["inputs"] if x not in varying)]
        parts = {"iterators": iterators, "recurrences": recurrences, "body": body}
        return outside, parts | {"count": count, "value": value, "axis": output.axis}
