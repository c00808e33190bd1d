"""Emits a collective as TensorRT's own layers, one for each tensor."""

import operator

import numpy as np
import torch
from torch import fx

from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph import queries
from trt_collectives.graph.meta import MAY_SKIP_INPUTS
from trt_collectives.graph.shapes import element_bounds, tensor_of
from trt_collectives.graph.sites import Site, is_result, result_index
from trt_collectives.ops.kinds import ALL_TO_ALL, BROADCAST, Collective
from trt_collectives.ops.ordering import TOKEN

_REDUCTIONS = {"none": "NONE", "sum": "SUM", "avg": "AVG", "min": "MIN", "max": "MAX", "product": "PROD"}
# Ops whose inputs TensorRT cannot optimize away, beyond the pointwise ones and the reshapes.
_READERS = """
    mm bmm addmm matmul linear permute transpose t slice select _to_copy _softmax native_layer_norm embedding
    convolution scaled_dot_product_attention attend expert_linear
"""
_READ_ALL_OF_THEIR_INPUTS = {f"{space}::{name}" for space in ("aten", "trt_collectives") for name in _READERS.split()}


def emit(
    layers: Layers, node: fx.Node, call: Collective, inputs: list[Tensor], after: list[Tensor], extras: list[Tensor]
) -> list[Tensor]:
    """Returns the results and then the token. The layer has one input, so order must be made of other layers."""
    # The runtime then binds torch's communicator to the engine.
    layers.ctx.requires_native_multidevice = True
    site, token = Site.of(node), after[0]
    results = []
    for index, tensor in enumerate(inputs):
        if index > 0 or not _follows_by_data(site.inputs[0], site.after[0]):
            tensor = layers.tie(tensor, token)
        results.append(_run(layers, call, tensor))
        passed_on = layers.token_after(results[-1])
        # An empty result has no element that could carry the order.
        token = layers.tie(passed_on, token) if _may_be_empty(site.inputs[index]) else passed_on
    if call.epilogue:
        results = call.epilogue.apply(layers, results[0], node.meta["val"][0].dtype, extras)
    return [*results, token]


def _run(layers: Layers, call: Collective, tensor: Tensor) -> Tensor:
    # The builder fails on a broadcast or an all-to-all of int8 or int64, so these go as int32.
    if call.kind not in (ALL_TO_ALL, BROADCAST) or tensor.dtype not in (trt.int8, trt.int64):
        return _add_collective(layers, call, tensor)

    def as_int32(part: Tensor) -> Tensor:
        return layers.cast(_add_collective(layers, call, layers.cast(part, trt.int32)), tensor.dtype)

    if tensor.dtype == trt.int8:
        return as_int32(tensor)
    base, bias = (layers.constant(2**bits, torch.int64, len(tensor.shape)) for bits in (32, 31))
    high = layers.elementwise("FLOOR_DIV", tensor, base)
    low = layers.elementwise("SUB", layers.elementwise("SUB", tensor, layers.elementwise("PROD", high, base)), bias)
    high = as_int32(high)
    low = as_int32(layers.tie(low, layers.token_after(high)))
    return layers.elementwise("SUM", layers.elementwise("PROD", high, base), layers.elementwise("SUM", low, bias))


def _add_collective(layers: Layers, call: Collective, tensor: Tensor) -> Tensor:
    if len(tensor.shape) == 0 and call.kind.result_rows is not None:
        tensor = layers.reshape(tensor, (1,))
    layer = layers.network.add_dist_collective(
        tensor,
        getattr(trt.CollectiveOperation, str(call.kind.native_operation)),
        getattr(trt.ReduceOperation, _REDUCTIONS[call.reduction]),
        call.root if "root" in call.kind.attributes else -1,
        np.array(call.group.ranks, np.int64),
    )
    # The shape of the result follows this, not the list of ranks.
    layers.named(layer).num_ranks = call.group.size
    # TensorRT names its NVTX ranges after its layers.
    layer.name += f" {call.kind} at {call.source}"
    return layer.get_output(0)


def _may_be_empty(node: fx.Node) -> bool:
    tensor = tensor_of(node)
    return tensor is not None and element_bounds(tensor.shape)[0] == 0


def _follows_by_data(node: fx.Node, token: fx.Node) -> bool:
    """Whether the node surely needs what the token stands for, so that no further edge is required."""
    if token.target is TOKEN and len(token.all_input_nodes) == 1:
        goals = token.all_input_nodes
    elif is_result(token):
        # The token follows the last tensor's collective, and so does each result that comes of that tensor.
        site = Site.of(queries.operand(token))
        sources = site.call.result_sources(len(site.inputs))
        lasts = [index for index, source in enumerate(sources) if source == len(site.inputs) - 1]
        goals = sorted(user for user in site.node.users if result_index(user) in lasts)
    else:
        return False

    pending, seen = [node], set()
    while pending and goals:
        current = pending.pop()
        if current in seen or current < goals[0] or _may_be_empty(current):
            continue
        seen.add(current)
        if current in goals:
            return True
        if _reads_its_inputs(current):
            pending += [
                source for source in current.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt)
            ]
    return False


def _reads_its_inputs(node: fx.Node) -> bool:
    if node.meta.get(MAY_SKIP_INPUTS):
        return False
    if node.target is operator.getitem:
        return result_index(node) == 0 and _reads_its_inputs(queries.operand(node))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    # With integers, or a constant condition, x * 0 and where() can be folded.
    is_float = getattr(tensor_of(node), "is_floating_point", lambda: True)()
    name = queries.name_of(node)
    return (
        node.target in queries.RESHAPES
        or name in _READ_ALL_OF_THEIR_INPUTS
        or (is_pointwise and is_float and name != "aten::where")
    )
