"""Emits a collective as our own plugin layer."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import fx

from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.formats.versions import FIELD_FORMAT
from trt_collectives.graph.meta import SERIAL
from trt_collectives.ops.kinds import Collective
from trt_collectives.runtime.core import cpp

_VERSION_AND_NAMESPACE = ("1", "trt_collectives")
_WIDE_FIELDS = ("send_splits", "recv_splits", "staging_bytes")


@functools.cache
def creator(name: str = "Collective") -> Any:
    """Loads the plugin library into TensorRT's registry, where loading an engine finds it too."""
    registry = trt.get_plugin_registry()
    if registry.get_creator(name, *_VERSION_AND_NAMESPACE) is None:
        registry.load_library(cpp.library_path())
    found = registry.get_creator(name, *_VERSION_AND_NAMESPACE)
    if found is None:
        raise RuntimeError(f"TensorRT could not load {cpp.library_path()}; run `python -m trt_collectives doctor`")
    return found


def create_plugin(values: Mapping[str, Any], name: str = "Collective") -> Any:
    arrays = {field: _as_array(field, value) for field, value in values.items()}
    types = {dtype: getattr(trt.PluginFieldType, dtype.upper()) for dtype in ("int32", "int64", "float32")}
    types["uint8"] = trt.PluginFieldType.CHAR
    # The collection only borrows, so the fields and their arrays must outlive the call.
    fields = [trt.PluginField(field, array, types[array.dtype.name]) for field, array in arrays.items()]
    plugin = creator(name).create_plugin(name, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    if plugin is None:
        raise ValueError(cpp.last_error())
    return plugin


def emit(
    layers: Layers, node: fx.Node, call: Collective, inputs: list[Tensor], after: list[Tensor], extras: list[Tensor]
) -> list[Tensor]:
    """Returns the results and then the token."""
    fields = {"format": FIELD_FORMAT, "tensors": len(inputs), "serial": node.meta[SERIAL], **call.fields()}
    layer = layers.named(layers.network.add_plugin_v3([*inputs, *extras, *after], [], create_plugin(fields)))
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _as_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, str):
        # A lone NUL stands for empty text.
        return np.array(list(value.encode()) or [0], np.uint8)
    if isinstance(value, float):
        return np.array([value], np.float32)
    # A lone -1 stands for an empty list.
    numbers = list(value) or [-1] if isinstance(value, list | tuple) else [value]
    return np.array(numbers, np.int64 if name in _WIDE_FIELDS else np.int32)
