"""Turns the order of the collectives into data edges, the only order that TensorRT and the partitioner keep.

Before::

    [a] = all_reduce([x], after=[])
    [b] = all_gather([y], after=[])

After::

    t0 = token([first input])
    [a, t1] = all_reduce([x], after=[t0])
    [b, t2] = all_gather([y], after=[t1])
    finish(t2)

Compute that hides a collective is tied to the token before it, and the next collective follows it.
Each collective also gets the file and line by which profilers show it.
"""

import os

import torch
from torch import fx

from trt_collectives.formats.versions import PROGRAM_FORMAT
from trt_collectives.graph import cost, editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import IN_PYTORCH, OVERLAPS, PLACEMENT, SERIAL
from trt_collectives.graph.shapes import dtype_of, tensor_of
from trt_collectives.graph.sites import Site, holds_collectives, is_site, waits_by_start
from trt_collectives.graph.state import is_in_place
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.ops.emitters import NATIVE
from trt_collectives.ops.ordering import FINISH, TIE, TOKEN
from trt_collectives.passes.context import Context


def order(module: fx.GraphModule, context: Context) -> None:
    graph = module.graph
    if graph.find_nodes(op="call_function", target=FINISH):
        return
    is_functional = queries.is_functional(graph)
    # Starting from an input stops TensorRT from taking a collective of weights for a constant.
    bindable = set(NATIVE.dtypes) - set(context.target.unbindable_dtypes)
    inputs = [node for node in graph.find_nodes(op="placeholder") if not any(map(is_in_place, node.users))]
    anchors = [node for node in inputs if dtype_of(node) in bindable][:1]
    token: fx.Node | None = None
    previous: fx.Node | None = None
    between: list[fx.Node] = []

    _number(graph)
    for node in filter(is_site, queries.all_nodes(module)):
        site = Site.of(node)
        site.update(source=os.path.basename(site.call.lines[0] if site.call.lines else queries.source_line(node)))
    for node in list(graph.nodes):
        if is_site(node):
            site = Site.of(node)
            held = _hold(between, token, previous, site.placement) if token else []
            site.update(after=[token or _token_after(anchors, node), *held])
            editor.refresh(node)
            token = editor.output(node, site.result_count)
            context.changed("collectives ordered")
        elif holds_collectives(node):
            tensors = [source for source in node.all_input_nodes if tensor_of(source) is not None]
            if token and tensors and is_functional:
                _tie(node, tensors[0], token, IN_PYTORCH)
            anchors = [editor.output(node, index) for index in _tensor_outputs(node)[:1]] + ([token] if token else [])
            token = None
        else:
            between.append(node)
            continue
        previous, between = node, []

    if previous is not None:
        end = next(iter(queries.write_backs(graph)), graph.output_node())
        Editor(end, previous).call(FINISH, token or _token_after(anchors, end), "")


def _number(graph: fx.Graph) -> None:
    waits, serial = waits_by_start(graph), 0
    for node in graph.nodes:
        if is_site(node) and Site.of(node).call.phase != "wait":
            for half in [node, waits[node].node] if node in waits else [node]:
                half.meta[SERIAL] = serial
            serial += 1
        serial += sum(is_site(inner) for body in queries.subgraphs(node) for inner in queries.all_nodes(body))


def _tensor_outputs(node: fx.Node) -> list[int]:
    values = node.meta.get("val")
    return [i for i, x in enumerate(values) if isinstance(x, torch.Tensor)] if isinstance(values, list | tuple) else []


def _token_after(anchors: list[fx.Node], user: fx.Node) -> fx.Node:
    token = Editor(user).call(TOKEN, anchors, PROGRAM_FORMAT)
    if all(dtype_of(anchor) in NATIVE.dtypes for anchor in anchors):
        token.meta[PLACEMENT] = user.meta.get(PLACEMENT, IN_PYTORCH)
    return token


def _tie(node: fx.Node, source: fx.Node, token: fx.Node, placement: str) -> None:
    tied = Editor(node).call(TIE, source, token)
    tied.meta[PLACEMENT] = placement
    node.replace_input_with(source, tied)


def _hold(between: list[fx.Node], token: fx.Node, previous: fx.Node | None, placement: str) -> list[fx.Node]:
    """Makes the compute between two collectives follow the first; returns what the second must follow."""
    beside = {node for node in between if node.meta.get(OVERLAPS)}
    if not beside:
        return []
    following, compute = {previous}, []
    for node in between:
        sources = [source for source in node.all_input_nodes if _carries_data(source)]
        is_compute = node in beside and cost.compute_seconds(node) > 0
        if any(source in following for source in sources):
            following.add(node)
        elif is_compute and (tiable := [x for x in sources if dtype_of(x) in FLOATS]):
            # Tying a weight would turn it into an activation.
            _tie(node, min(tiable, key=lambda x: queries.view_root(x).op == "get_attr"), token, placement)
            following.add(node)
        if is_compute:
            compute.append(node)

    held: list[fx.Node] = []
    covered: set[fx.Node] = set()
    for node in reversed(between):
        if node in compute and node not in covered and dtype_of(last := _with_epilogue(node, beside)) in FLOATS:
            held.append(last)
            covered.add(node)
        if node in covered:
            covered.update(filter(_carries_data, node.all_input_nodes))
    return list(dict.fromkeys(reversed(held)))


def _carries_data(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | int)


def _with_epilogue(node: fx.Node, beside: set[fx.Node]) -> fx.Node:
    """The last of the pointwise ops that TensorRT would fuse into the node, which holding it must not prevent."""
    if tensor_of(node) is None:
        node = editor.output(node, 0)
    while len(node.users) == 1:
        [user] = node.users
        is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
        if user not in beside or not is_pointwise or dtype_of(user) not in FLOATS:
            break
        node = user
    return node
