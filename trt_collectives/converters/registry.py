"""The converters of the opaque ops. The placement pass has already decided which nodes they take."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from trt_collectives.converters import attention, experts, kv_cache, native_emitter, plugin_emitter, quantized
from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT, SERIAL
from trt_collectives.graph.queries import source_line
from trt_collectives.graph.sites import Site
from trt_collectives.graph.state import is_in_place
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops import library
from trt_collectives.ops.attention import ATTEND, DECODE_ATTENTION
from trt_collectives.ops.cache import WRITE_CACHE
from trt_collectives.ops.emitters import NATIVE, PLUGIN
from trt_collectives.ops.kinds import EXCHANGE, Collective, reduction_for
from trt_collectives.ops.ordering import TIE, TOKEN, UNWRITTEN
from trt_collectives.ops.quantized import CAST_FLOAT8, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR
from trt_collectives.ops.routing import EXPERT_LINEAR, GATHER, RUNNING_SUM

_EMITTERS = {PLUGIN.name: plugin_emitter.emit, NATIVE.name: native_emitter.emit}
# These need no placement.
_COMPUTE: dict[Any, Callable[..., Any]] = {
    ATTEND: attention.emit,
    DECODE_ATTENTION: attention.emit_kernel,
    EXPERT_LINEAR: experts.emit,
    CAST_FLOAT8: quantized.emit_cast,
    GATHER: experts.emit_gather,
    QUANTIZED_LINEAR: quantized.emit,
    QUANTIZED_EXPERT_LINEAR: quantized.emit_experts,
    RUNNING_SUM: experts.emit_running_sum,
}
# These cast for themselves, or need only an edge. Any other gets its operands in their traced dtypes.
_TAKE_ANY_DTYPE = (TOKEN, TIE, EXPERT_LINEAR, RUNNING_SUM)


@contextlib.contextmanager
def registered() -> Iterator[None]:
    converters: dict[Any, Callable[..., Any]] = {
        TOKEN: _convert_token,
        TIE: _convert_tie,
        UNWRITTEN: _convert_unwritten,
        torch.sym_max: _convert_extreme_size,
        torch.sym_min: _convert_extreme_size,
        **_COMPUTE,
        WRITE_CACHE: kv_cache.emit,
    }
    converters |= dict.fromkeys(library.collective_ops(), _convert_collective)
    for op, convert in converters.items():
        register = upstream.REGISTER_CONVERTER.get()(op, capability_validator=_is_placed, supports_dynamic_shapes=True)
        register(functools.partial(_with_layers, convert))
    try:
        yield
    finally:
        for op in converters:
            del upstream.CONVERTER_TABLE.get()[op]


def _is_placed(node: fx.Node, settings: object) -> bool:
    return node.target in _COMPUTE or is_in_place(node) or bool(node.meta.get(PLACEMENT, IN_PYTORCH) != IN_PYTORCH)


def _with_layers(convert: Callable[..., Any], ctx: Any, target: object, args: Any, kwargs: Any, name: str) -> Any:
    node = ctx.current_node
    if node.target not in _TAKE_ANY_DTYPE:
        # Under a name of their own, so that these casts do not renumber the weights that refit looks for.
        args = Layers(ctx, f"{name}_as_traced").as_traced(args, node.args)
    return convert(Layers(ctx, name), node, *args, **kwargs)


def _convert_token(layers: Layers, node: fx.Node, anchors: list[Any], format: int) -> Tensor:
    tokens = [layers.token_after(layers.tensor(anchor)) for anchor in anchors]
    return functools.reduce(layers.tie, tokens) if tokens else layers.constant(0, torch.float32, 1)


def _convert_tie(layers: Layers, node: fx.Node, x: Any, token: Tensor) -> Tensor:
    return layers.tie(layers.tensor(x), token)


def _convert_unwritten(layers: Layers, node: fx.Node, sizes: list[Any], dtype: torch.dtype, device: object) -> Tensor:
    """Most users read only its shape, so TensorRT never fills it."""
    return layers.zeros(sizes, dtype)


def _convert_extreme_size(layers: Layers, node: fx.Node, *sizes: Any) -> Tensor:
    return layers.elementwise("MAX" if node.target is torch.sym_max else "MIN", *map(layers.size, sizes))


def _convert_collective(layers: Layers, node: fx.Node, *args: Any) -> list[Tensor]:
    site = Site.of(node)
    if site.call.phase == "start" and not _is_awaited_in_this_engine(site):
        raise RuntimeError(
            f"the partitioner put the start and the wait of {site.call.kind} at {source_line(node)} into different "
            "engines; use the fast partitioner, or turn overlap off"
        )
    given = library.unpack(node.target, args)[1:]
    inputs, after, extras = (list(map(layers.tensor, tensors)) for tensors in given)
    call = site.call_in_engine()
    assert call is not None
    dtypes = [inputs[source].dtype for source in call.result_sources(len(inputs))]

    wire = dataclasses.replace(call, reduction=_reduction_on_wire(call, inputs[0].dtype))
    if call.kind is EXCHANGE:
        widened = [
            _for_exchange(layers, x, traced, call.has_input(i))
            for i, (x, traced) in enumerate(zip(inputs, site.tensors() or (), strict=True))
        ]
    else:
        widened = [layers.cast(x, trt.int32) if x.dtype in (trt.bool, trt.uint8) else x for x in inputs]
    *results, token = _EMITTERS[site.placement](layers, node, wire, widened, after, extras)
    return [*(_narrow(layers, call, result, dtype) for result, dtype in zip(results, dtypes, strict=True)), token]


def _for_exchange(layers: Layers, tensor: Tensor, traced: torch.Tensor, is_sent: bool) -> Tensor:
    """A bool stays one byte, as it is for a peer in PyTorch. What is received has an empty input, for its sizes."""
    if not is_sent:
        return layers.zeros([0, *layers.shape(tensor)], torch.int8 if traced.dtype == torch.bool else traced.dtype)
    return layers.cast(layers.cast(tensor, trt.int32), trt.int8) if tensor.dtype == trt.bool else tensor


def _is_awaited_in_this_engine(start: Site) -> bool:
    op = library.op_for(start.call.kind, "wait")
    candidates = start.node.graph.find_nodes(op="call_function", target=op, sort=False)
    return any(wait.meta[SERIAL] == start.node.meta[SERIAL] for wait in candidates)


def _reduction_on_wire(call: Collective, dtype: Any) -> str:
    if dtype == trt.bool:
        return reduction_for(torch.bool, call.reduction)
    return "sum" if dtype == trt.uint8 and call.reduction == "avg" else call.reduction


def _narrow(layers: Layers, call: Collective, result: Tensor, dtype: Any) -> Tensor:
    if dtype == trt.uint8 and call.reduction in ("sum", "avg", "product"):
        # uint8 arithmetic wraps, before an average divides, whereas a cast would saturate.
        modulus = layers.constant(256, torch.int32, len(result.shape))
        excess = layers.elementwise("PROD", layers.elementwise("FLOOR_DIV", result, modulus), modulus)
        result = layers.elementwise("SUB", result, excess)
        if call.reduction == "avg":
            world_size = layers.constant(call.group.size, torch.int32, len(result.shape))
            result = layers.elementwise("FLOOR_DIV", result, world_size)
    return layers.cast(layers.cast(result, trt.int32) if dtype == trt.bool else result, dtype)
