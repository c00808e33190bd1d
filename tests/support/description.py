"""Describes a real INetworkDefinition as plain data, which fixtures hold for ever: only add to it.

A tensor is a number. Kinds of layer, attributes, enumerations and dtypes have TensorRT's own names.

    inputs, outputs    for each, its tensor, name, dtype, shape and is_shape_tensor
    layers             in a topological order; for each, its kind, name, inputs, outputs, their dtypes, and attributes
    profiles           for each, by an input's name, its least, best and greatest shape
    is_refittable

The kernel and bias that a convolution was given as weights are CONSTANT layers of its name, with a ``role``.
"""

import contextlib
import types
from unittest import mock

import numpy as np

from tests.support.collective_layers import PluginLayer
from tests.support.convolution_layers import CONVOLUTIONS
from tests.support.layers import trt
from tests.support.network import EVALUATORS
from tests.support.quantization_layers import QUANTIZATIONS, RANGES
from tests.support.weights import as_weights, content_of, noting_addresses

# Any other would compute with the int8 that stands for it.
MAY_GIVE_INT4 = ("CONSTANT", "QUANTIZE", "SHUFFLE")


class Recorder:
    """Notes what Python cannot read back from a network, and supplies ``add_plugin_v3``."""

    def __init__(self):
        self.details = {}
        self.plugins = []

    @contextlib.contextmanager
    def installed(self):
        definition = trt.INetworkDefinition
        add_constant, add_collective = definition.add_constant, definition.add_dist_collective

        def constant(network, shape, weights):
            weights = as_weights(weights)
            self.details[network.num_layers] = {"shape": list(map(int, shape)), "values": content_of(weights)}
            return add_constant(network, shape, weights)

        def convolution(stock, network, input, num_output_maps, kernel_shape, kernel, bias=None):
            given = {"KERNEL": as_weights(kernel), "BIAS": as_weights(bias)}
            self.details[network.num_layers] = {role: (x.dtype, x.size, content_of(x)) for role, x in given.items()}
            return stock(network, input, num_output_maps, kernel_shape, kernel, given["BIAS"])

        def collective(network, tensor, operation, reduction, root, ranks):
            call = {"operation": operation.name, "reduction": reduction.name, "root": int(root)}
            self.details[network.num_layers] = call | {"ranks": list(map(int, ranks))}
            return add_collective(network, tensor, operation, reduction, root, ranks)

        def plugin(network, *arguments):
            self.plugins.append(PluginLayer(network, *arguments))
            return self.plugins[-1]

        methods = {"add_constant": constant, "add_dist_collective": collective, "add_plugin_v3": plugin}
        for name in ("add_convolution_nd", "add_deconvolution_nd"):
            methods[name] = _as_method(convolution, getattr(definition, name))
        with mock.patch.multiple(definition, create=True, **methods), noting_addresses():
            yield

    def take(self):
        taken = self.details, self.plugins
        self.details, self.plugins = {}, []
        return taken


def _as_method(wrapper, stock):
    return lambda *args, **kwargs: wrapper(stock, *args, **kwargs)


def _read(layer, name):
    try:
        return getattr(layer, name)
    except (RuntimeError, ValueError):
        # The bindings raise for a block shape that was never set.
        if name != "block_shape":
            raise
        return None


def _attributes(layer):
    """Those of the layer's own class, so not its name, and none that is another object of the network."""
    values = {name: _read(layer, name) for name, member in vars(type(layer)).items() if isinstance(member, property)}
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
        self._layers, self._weights = {}, {}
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
        if tensor in self._weights:
            return self._weights[tensor]
        if layer := self._plugins.get(tensor):
            kind, attributes = "PLUGIN_V3", None
            inputs, outputs = (list(map(self._number, tensors)) for tensors in (layer.inputs, layer.outputs))
        else:
            index, layer = self._layers[tensor]
            outputs, (kind, inputs, attributes) = [tensor], self._ordinary(index, layer, tensor)
        edges = {"inputs": inputs, "outputs": outputs, "dtypes": [self._tensors[x].dtype.name for x in outputs]}
        if "INT4" in edges["dtypes"] and kind not in MAY_GIVE_INT4:
            raise NotImplementedError(f"the executor does not know {kind} layers of int4, such as {layer.name}")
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
        if kind in CONVOLUTIONS:
            x, kernel, bias = [*inputs, None, None][:3]
            inputs = [x, self._operand(index, layer, "KERNEL", kernel), self._operand(index, layer, "BIAS", bias)]
        if kind in QUANTIZATIONS:
            return (
                kind,
                inputs,
                _attributes(layer) | self._quantization(layer, tensor if kind == "QUANTIZE" else inputs[0]),
            )
        return kind, inputs, _attributes(layer)

    def _operand(self, index, layer, role, tensor):
        """The tensor of a kernel or bias. Weights get a constant, which refit and merging then treat as any other."""
        (dtype, count, values), present = self._details[index][role], getattr(layer, role.lower())
        if present.size != count or (isinstance(present, np.ndarray) and present.tobytes() != values):
            raise NotImplementedError(f"the executor does not follow the change to the weights of {layer.name}")
        if not count:
            return tensor
        assert tensor is None, f"{layer.name} has its {role.lower()} both as weights and as an input"
        tensor = self._number(types.SimpleNamespace(dtype=dtype))
        edges = {"inputs": [], "outputs": [tensor], "dtypes": [dtype.name]}
        attributes = {"shape": [count], "values": values, "is_shape_tensor": False, "role": role}
        self._weights[tensor] = {"kind": "CONSTANT", "name": layer.name, **edges, "attributes": attributes}
        return tensor

    def _quantization(self, layer, quantized):
        """What the layer's rules depend on, and the values of its inputs do not show."""
        dtype, (x, _, zero_point) = self._tensors[quantized].dtype, [*self._inputs_of(layer), None][:3]
        if dtype.name not in RANGES:
            raise NotImplementedError(f"the executor does not know quantization to {dtype.name}, as in {layer.name}")
        if zero_point is not None:
            assert self._tensors[zero_point].dtype == dtype, f"the zero point of {layer.name} has another dtype"
            assert self._sources(zero_point) in (["CONSTANT"], ["CAST", "CONSTANT"]), (
                f"the zero point of {layer.name} is not a constant"
            )
        return {"quantized_type": dtype.name, "has_constant_input": None not in self._sources(x)}

    def _sources(self, tensor):
        """The kinds of layer that lead to a tensor, the nearest first. None ends them at one that a call supplies."""
        kinds, pending = [], [tensor]
        for source in pending:
            if source in self._plugins or source not in self._layers:
                return [*kinds, None]
            _, layer = self._layers[source]
            kinds.append(trt.ILayer.type.fget(layer).name)
            if kinds[-1] == "DIST_COLLECTIVE":
                return [*kinds, None]
            pending += [x for x in self._inputs_of(layer) if x is not None and x not in pending]
        return kinds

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
