"""Spells out attention whose log-sum-exp the model reads, as ring attention does to join its blocks.

TensorRT's attention layer has no such output. Torch-TensorRT gives None for it, and torch's decomposition of the CPU's
kernel gives the attention weights. Attention whose log-sum-exp is unused stays whole, and so is still fused.
"""

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import same_size
from trt_collectives.integrations.patching import set_to
from trt_collectives.integrations.torch.sizes import size_bounds, size_hint

aten = torch.ops.aten
# The memory-efficient kernel pads its log-sum-exp to a multiple of this.
_EFFICIENT_ROWS = 32
# The most queries whose scores are held at once. Memory then grows with the keys alone.
TILE_ROWS = 1024
_is_tiled = contextvars.ContextVar("is_tiled", default=True)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, diagonal: Any, scale: float | None, dropout: float
) -> tuple[Tensor, Tensor]:
    """Query i sees the keys up to i + ``diagonal``, or all for None. The softmax is in float32, as in the kernels."""
    if dropout:
        raise CaptureError("attention with dropout cannot be compiled; call model.eval(), or pass dropout_p=0")
    heads, kv_heads, count = query.shape[1], key.shape[1], query.shape[2]
    if heads != kv_heads:
        key, value = (x.unsqueeze(2).expand(-1, -1, heads // kv_heads, -1, -1).flatten(1, 2) for x in (key, value))
    tiles = -(-(size_bounds(count)[1] or size_hint(count) or 1) // TILE_ROWS) if _is_tiled.get() else 1
    if tiles == 1:
        return _attend_rows(query, key, value, bias, diagonal, scale, None)

    # All tiles have one length, so the last repeats its final row.
    length, results = (count + tiles - 1) // tiles, list[tuple[Tensor, Tensor]]()
    for tile in range(tiles):
        rows = (torch.arange(length, device=query.device) + tile * length).clamp(max=count - 1)
        if results:
            # Adds zero. Without that edge TensorRT would run the tiles side by side, and hold the scores of all.
            earlier = results[-1][0][0, 0, 0, :1]
            rows = rows + ((earlier > 0) & (earlier < 0)).long()
        own_bias = (
            bias if bias is None or bias.dim() < 2 or same_size(bias.shape[-2], 1) else bias.index_select(-2, rows)
        )
        results.append(_attend_rows(query.index_select(2, rows), key, value, own_bias, diagonal, scale, rows))
    output, lse = (
        torch.cat(x, 2).index_select(2, torch.arange(count, device=query.device)) for x in zip(*results, strict=True)
    )
    return output, lse


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    diagonal: Any,
    scale: float | None,
    rows: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """``rows`` are the positions of the queries, unless they are all."""
    scores = query.float() @ key.float().transpose(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias.float()
    if diagonal is not None:
        rows = torch.arange(scores.shape[2], device=scores.device) if rows is None else rows
        columns = torch.arange(scores.shape[3], device=scores.device)
        scores = scores.masked_fill(columns > rows.unsqueeze(1) + diagonal, -math.inf)
    greatest = scores.amax(3, keepdim=True)
    # The kernels give zeros for a row that sees no key.
    sees_none = greatest == -math.inf
    greatest = greatest.masked_fill(sees_none, 0)
    weights = (scores - greatest).exp()
    total = weights.sum(3, keepdim=True).masked_fill(sees_none, 1)
    return (weights / total).to(value.dtype) @ value, (greatest + total.log()).squeeze(3)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    # Only flash attention aligns its causal mask to the bottom right.
    return _attend(query, key, value, None, key.shape[2] - query.shape[2] if is_causal else None, scale, dropout_p)


def _flash_for_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _attend(query, key, value, attn_mask, 0 if is_causal else None, scale, dropout_p)


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    output, lse = _attend(query, key, value, attn_bias, 0 if is_causal else None, scale, dropout_p)
    rows = query.shape[2]
    padded = (rows + _EFFICIENT_ROWS - 1) // _EFFICIENT_ROWS * _EFFICIENT_ROWS if compute_log_sumexp else 0
    positions = torch.arange(padded, device=lse.device)
    is_real = positions < rows
    return output, lse.index_select(2, positions * is_real).masked_fill(~is_real, math.inf)


def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    output, lse = _attend(query, key, value, attn_bias, 0 if is_causal else None, scale, dropout_p)
    return output, lse.unsqueeze(3)


# Each decomposition has its op's signature, and returns the output and the log-sum-exp.
_SPELLED_OUT: dict[Any, Callable[..., tuple[Tensor, Tensor]]] = {
    aten._scaled_dot_product_flash_attention: _flash,
    aten._scaled_dot_product_flash_attention_for_cpu: _flash_for_cpu,
    aten._scaled_dot_product_efficient_attention: _efficient,
    aten._scaled_dot_product_cudnn_attention: _cudnn,
}


def readers_in(module: fx.GraphModule) -> list[fx.Node]:
    """The attention nodes whose log-sum-exp is used."""
    kernels = (node for node in queries.all_nodes(module) if _packet_of(node) in _SPELLED_OUT)
    return [node for node in kernels if any(_index_of(user) == 1 and user.users for user in node.users)]


@contextlib.contextmanager
def spelled_out(module: fx.GraphModule, *, is_tiled: bool = True) -> Iterator[None]:
    """In this context, a trace of the module decomposes the attention whose log-sum-exp is used."""
    targets = {node: node.target for node in readers_in(module)}
    for node in targets:
        node.target = _with_all_results(node)
    _recompile(targets)
    try:
        with set_to(_is_tiled, is_tiled):
            yield
    finally:
        for node, target in targets.items():
            node.target = target
        _recompile(targets)


def _with_all_results(node: fx.Node) -> Callable[..., tuple[Any, ...]]:
    attend, later = _SPELLED_OUT[_packet_of(node)], [user for user in node.users if _index_of(user) not in (0, 1)]
    if any(user.users for user in later):
        raise CaptureError(
            f"of the attention at {queries.source_line(node)}, only the output and the log-sum-exp can be compiled"
        )
    unused = (None,) * max((_index_of(user) or 0 for user in later), default=0)

    def attention(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output, lse = attend(*args, **kwargs)
        traced: Any = node.meta.get("val", node.meta.get("example_value"))
        return _laid_out_like(output, traced[0]), _laid_out_like(lse, traced[1]), *unused

    return attention


def _laid_out_like(tensor: Tensor, traced: Tensor) -> Tensor:
    """Later views may count on the kernel's strides."""
    order = sorted(range(traced.dim()), key=lambda dim: -(size_hint(traced.stride()[dim]) or 0))
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _packet_of(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _index_of(user: fx.Node) -> Any:
    return user.args[1] if user.target is operator.getitem else None


def _recompile(nodes: Iterable[fx.Node]) -> None:
    for owner in {node.graph.owning_module for node in nodes}:
        if owner is not None:
            owner.recompile()
