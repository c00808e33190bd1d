"""Makes Torch-TensorRT's autocast fit a graph with collectives or state.

Its pass casts every tensor that a node takes, integers too, and assumes that the node gives one tensor of that dtype.
A collective gives a list, as does the split around it, and ranks exchange indices and masks. So we take each node for
which that assumption fails, give its floats the precision that autocast chose, and record what it then gives.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture.model_state import may_be_written_by
from trt_collectives.compiler.exporting import functional
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.runs import WRITES
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.stock import has_collectives
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.graphs import OpOverload
from trt_collectives.integrations.torch.tensors import tree_leaves, tree_map
from trt_collectives.ops.dtypes import FLOATS

aten = torch.ops.aten


def pre_lower(stock: Callable[..., ExportedProgram], program: ExportedProgram, settings: Any) -> ExportedProgram:
    low = settings.autocast_low_precision_type
    if not settings.enable_autocast or low is None:
        return stock(program, settings)
    # A write would go to the cast copy of its target.
    without_writes = functional(program)
    writes = _writes_by_position(without_writes)
    if not has_collectives(program.graph_module) and not may_be_written_by(without_writes):
        return stock(program, settings)
    take = functools.partial(_take_nodes, low if isinstance(low, torch.dtype) else low.to(torch.dtype), writes)
    with patches.AUTOCAST.wrapped(take):
        return stock(without_writes, settings)


def _writes_by_position(program: ExportedProgram) -> set[str]:
    """The names of such writes to state, and of the views that they go through. A cast would copy a whole cache."""
    signature = program.graph_signature
    new_values = signature.buffers_to_mutate.keys() | signature.user_inputs_to_mutate.keys()
    names = set(new_values)
    for node in reversed(program.graph.nodes):
        if node.name in names and node.target in WRITES:
            names |= {each.name for each in node.all_input_nodes if each.target in WRITES or queries.is_view(each)}
        elif not queries.is_view(node):
            names.discard(node.name)
    return names


def _take_nodes(
    low: torch.dtype, writes: set[str], classify: Callable[..., Any], classifier: Any, *args: Any
) -> tuple[set[str], ...]:
    """Returns the names of the nodes that remain for the pass, in low and in high precision."""
    lows, highs = map(set, classify(classifier, *args))
    nodes = [node for node in classifier.nodes if node.op == "call_function" and node.target is not operator.getitem]
    traced = {node: x.dtype for node in classifier.nodes if (x := tensor_of(node)) is not None}
    taken = [node for node in nodes if node.name in writes or not _suits_the_pass(node)]
    for node in taken:
        keeps_dtypes = node.name in writes or _needs_traced_dtypes(node)
        if keeps_dtypes or _tensors_in(node):
            chosen = low if node.name in lows else torch.float32
            for source in [source for source in node.all_input_nodes if traced.get(source) in FLOATS]:
                if keeps_dtypes and source.op == "placeholder":
                    continue
                # Even if it has that dtype now, since the pass has yet to change the source's.
                cast = Editor(node).call(aten.to.dtype, source, traced[source] if keeps_dtypes else chosen)
                node.replace_input_with(source, cast)
            if not keeps_dtypes and isinstance(node.target, OpOverload) and node.all_input_nodes:
                _refresh(node)
    names = {node.name for node in taken}
    return lows - names, highs - names


def _tensors_in(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _suits_the_pass(node: fx.Node) -> bool:
    tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors_in(each)]
    names_a_dtype = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    is_plain = tensor_of(node) is not None and not names_a_dtype and not _needs_traced_dtypes(node)
    return is_plain and all(x.dtype in FLOATS for x in tensors)


def _needs_traced_dtypes(node: fx.Node) -> bool:
    """Bodies were traced for them, a view of bits counts on them, and so do the tokens of a lowered module."""
    if is_site(node):
        return bool(Site.of(node).after)
    is_ours = queries.name_of(node).startswith("trt_collectives::")
    is_complex = any(x.is_complex() for x in _tensors_in(node))
    return is_ours or is_complex or node.target is aten.view.dtype or bool(queries.subgraphs(node))


def _refresh(node: fx.Node) -> None:
    """A size that depends on data must keep its symbol, so only the dtypes are taken."""
    before = node.meta["val"]
    editor.refresh(node)
    recast = tree_map(
        lambda old, new: old.to(new.dtype) if isinstance(old, torch.Tensor) else old, before, node.meta["val"]
    )
    editor.set_value(node, recast)
