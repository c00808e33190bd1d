"""Decides which collectives go into the engine. The others run in PyTorch, through their eager bodies."""

import operator

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT, PLACEMENT_REASON, UNSUPPORTED_REASON
from trt_collectives.graph.shapes import MAX_DIMENSIONS, dtype_of, tensor_of
from trt_collectives.graph.sites import Site, is_result, is_site, issued
from trt_collectives.ops.dtypes import WIDENED, Trait, dtypes_with
from trt_collectives.ops.kinds import BITWISE_REDUCTIONS, EXCHANGE
from trt_collectives.ops.ordering import UNWRITTEN
from trt_collectives.passes.context import Context, Target

aten = torch.ops.aten

_STORAGE_ONLY, _P2P, _ONLY_AT_EDGES = map(dtypes_with, (Trait.STORAGE_ONLY, Trait.P2P, Trait.ONLY_AT_EDGES))
_MOVES = queries.RESHAPES | {aten.permute.default, aten.cat.default, aten.clone.default, aten.sym_size.int}


def place(module: fx.GraphModule, context: Context) -> None:
    target = context.target
    for body in queries.graph_modules(module)[1:]:
        for site in issued(body.graph):
            _assign(site.node, IN_PYTORCH, "it is inside control flow")

    for node in filter(_computes_on_float8, module.graph.nodes):
        _assign(node, IN_PYTORCH, "TensorRT only reshapes, joins or dequantizes float8")
    reasons = {site.node: _unsupported_reason(site, target) for site in issued(module.graph)}
    exposed = _exposed(module.graph, target, any(reasons.values()))
    candidates = []
    for site in issued(module.graph):
        reason = reasons[site.node] or exposed.get(site.node)
        _assign(site.node, IN_PYTORCH, reason or "another rank cannot put it into its engine")
        if reason is None:
            candidates.append(site)
        elif target.emitter is not None:
            context.skip(site.node, reason)
    # On the wire, the emitters need not match an eager body, so the whole group goes in or stays out.
    # An exchange (batched send/recv) sends the same bytes wherever it runs, so it needs no agreement.
    exchanges = [site for site in candidates if site.call.kind is EXCHANGE]
    shared = [site for site in candidates if site.call.kind is not EXCHANGE]
    for site in [*context.agreed("placements", module.graph, shared, lambda site: [site]), *exchanges]:
        for node in (site.node, *(x for x in site.inputs if x.target is UNWRITTEN)):
            _assign(node, str(target.emitter), f"the {target.emitter} emitter supports it")
        context.changed("collectives placed in the engine")

    is_split = any(site.placement == IN_PYTORCH for site in issued(module.graph))
    for node, reason in _exposed(module.graph, target, is_split).items():
        if not is_site(node) and not is_result(node):
            _assign(node, IN_PYTORCH, reason)


def _computes_on_float8(node: fx.Node) -> bool:
    """Such as the cast of a gathered weight. Torch-TensorRT would convert the node, and the build would fail."""
    is_storage = any(dtype_of(source) in _STORAGE_ONLY for source in node.all_input_nodes)
    return is_storage and queries.name_of(node).startswith("aten::") and node.target not in _MOVES


def _exposed(graph: fx.Graph, target: Target, is_split: bool) -> dict[fx.Node, str]:
    """The nodes that must stay in PyTorch lest an engine's edge have a dtype that cannot be bound, with the reason.

    Either all nodes that handle such a dtype stay, or none: in a split graph, any tensor may pass between engines.
    """
    dtypes = {node: x.dtype for node in graph.nodes if node.op != "get_attr" and (x := tensor_of(node)) is not None}
    unbindable = {node: dtype for node, dtype in dtypes.items() if dtype in target.unbindable_dtypes and node.users}
    if not unbindable:
        return {}
    is_at_an_edge = any(node.op == "placeholder" or graph.output_node() in node.users for node in unbindable)
    computed = (node for node in graph.nodes if node.op == "call_function")
    if not is_split and not is_at_an_edge and all(map(target.converts, computed)):
        return {}
    return {
        handler: f"Torch-TensorRT's runtime takes no {dtype} as an engine's input or output"
        for node, dtype in unbindable.items()
        for handler in (node, *node.users, *([queries.operand(node)] if node.target is operator.getitem else []))
        if handler.op == "call_function"
    }


def _assign(node: fx.Node, placement: str, reason: str) -> None:
    node.meta.update({PLACEMENT: placement, PLACEMENT_REASON: reason})


def _unsupported_reason(site: Site, target: Target) -> str | None:
    emitter, call, tensors = target.emitter, site.call, site.tensors()
    if emitter is None:
        return "no TensorRT emitter is in use"
    if tensors is None:
        return "its shapes are not recorded"
    if UNSUPPORTED_REASON in site.node.meta:
        return str(site.node.meta[UNSUPPORTED_REASON])
    if call.reduction in BITWISE_REDUCTIONS:
        return f"NCCL has no {call.reduction} reduction"
    for tensor in tensors:
        if tensor.dtype not in emitter.dtypes:
            return f"the {emitter} emitter does not take {tensor.dtype}"
        if tensor.dim() > MAX_DIMENSIONS:
            return f"TensorRT takes at most {MAX_DIMENSIONS} dimensions"
    dtypes = {tensor.dtype for tensor in tensors}
    if call.kind.reduces and len(dtypes) > 1 and dtypes.intersection(WIDENED):
        return "it mixes bool or uint8 with other dtypes, which need different reductions"
    if reason := emitter.unsupported_reason(call, has_even_splits=site.has_even_splits(), world_size=target.world_size):
        return reason
    if call.kind is EXCHANGE and any(x.dtype not in _P2P or x.dim() == MAX_DIMENSIONS for x in tensors):
        return f"an engine sends and receives neither uint8, float8 nor {MAX_DIMENSIONS} dimensions"
    if site.call_in_engine() is None:
        return "its uneven splits are not known when the engine is built"
    if dtypes.intersection(_ONLY_AT_EDGES) and not _is_at_the_edges(site):
        return "TensorRT allows uint8 only in an engine's own inputs and outputs"
    # A peer with other splits or neighbours might run it in PyTorch, which would not cast these for the wire.
    may_differ = target.is_never_verified or (call.send_splits and target.agree is None)
    if may_differ and any(emitter.recasts(call, dtype) for dtype in dtypes):
        return "without verify, its peers might send this dtype in another form"
    # The converters' validators read the placement.
    site.node.meta[PLACEMENT] = emitter.name
    if not all(map(target.converts, [site.node, *site.node.users])):
        return "Torch-TensorRT or its settings, such as torch_executed_ops, keep it out"
    return None


def _is_at_the_edges(site: Site) -> bool:
    results = list(site.node.users)
    is_returned = [[user.op for user in result.users] == ["output"] for result in results]
    return all(x.op == "placeholder" for x in site.inputs) and is_returned == [True] * site.result_count
