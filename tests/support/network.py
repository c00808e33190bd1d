"""Makes steps that can be run of a network's description."""

import functools
import math
import types
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.collective_layers import Plugin, native_collective
from tests.support.convolution_layers import CONVOLUTIONS
from tests.support.layers import ORDINARY, dtype_named
from tests.support.quantization_layers import QUANTIZATIONS
from tests.support.weights import unpack_int4

EVALUATORS = ORDINARY | CONVOLUTIONS | QUANTIZATIONS


@dataclass(eq=False)
class Step:
    """Tensors are numbers; an absent input is None. A plugin step has a Plugin in place of a function."""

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


class Network:
    """One loaded copy, with plugins of its own."""

    def __init__(self, description):
        self._layers = description["layers"]
        self.inputs, self.outputs = ([x["tensor"] for x in description[side]] for side in ("inputs", "outputs"))
        self.steps = list(map(_step, self._layers))
        names = {x["tensor"]: x["dtype"] for x in description["inputs"]}
        names |= {x: name for layer in self._layers for x, name in zip(layer["outputs"], layer["dtypes"], strict=True)}
        self._dtypes = {tensor: dtype_named(name) for tensor, name in names.items()}

    def dtype(self, tensor):
        return self._dtypes[tensor]

    def replace_weights(self, weights):
        """In the description too."""
        for layer, step in zip(self._layers, self.steps, strict=True):
            if step.weights_name in weights:
                layer["attributes"]["values"] = weights[step.weights_name]
                step.function = _step(layer).function


def _step(described):
    kind, attributes = described["kind"], described["attributes"]
    step = functools.partial(Step, kind, described["inputs"], described["outputs"])
    dtypes = list(map(dtype_named, described["dtypes"]))
    layer = types.SimpleNamespace(name=described["name"], dtype=dtypes[0], **attributes)
    if kind == "CONSTANT":
        is_packed = described["dtypes"] == ["INT4"]
        values = (
            _unpacked(layer.values, layer.shape) if is_packed else _tensor_on(layer.values, layer.dtype, layer.shape)
        )
        # What decides a shape is folded into the engine.
        name = None if layer.is_shape_tensor else f"{layer.name} {attributes.get('role', 'CONSTANT')}"
        return step(lambda: values, (*described["dtypes"], values.shape, id(layer.values)), name)
    if kind == "PLUGIN_V3":
        plugin = Plugin(layer.plugin_name, layer.fields, layer.shapes, dtypes)
        return step(plugin, repr((plugin.name, plugin.fields)))
    if kind == "LOOP":
        return step(functools.partial(_loop, layer, described["inputs"], list(map(_step, layer.body))))
    evaluate = native_collective if kind == "DIST_COLLECTIVE" else EVALUATORS[kind][1]
    return step(functools.partial(evaluate, layer), None if kind == "ATTENTION_OUTPUT" else repr(attributes))


def _tensor_on(content, dtype, shape):
    """It shares the plan's memory, which no step writes. torch.compile loads under a fake mode."""
    with _disable_current_modes(), warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(content, dtype=dtype).view(shape) if len(content) else torch.empty(shape, dtype=dtype)


def _unpacked(content, shape):
    with _disable_current_modes():
        return unpack_int4(_tensor_on(content, torch.uint8, [len(content)]), math.prod(shape)).view(shape)


def _loop(loop, inputs, body, *arguments):
    values, results = dict(zip(inputs, arguments, strict=True)), []
    values |= {name: values[first] for name, first, _ in loop.recurrences}
    for turn in range(int(values[loop.count])):
        values |= {name: values[source].select(axis, turn) for name, source, axis in loop.iterators}
        for step in body:
            values[step.outputs[0]] = step.function(*map(values.get, step.inputs))
        results.append(values[loop.value])
        values |= {name: values[then] for name, _, then in loop.recurrences}
    return torch.stack(results, loop.axis)
