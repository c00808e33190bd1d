"""Leaves to PyTorch what the model computes in float64, which TensorRT lacks, until the model itself casts it down.

A rotary table's few steps before float64 go with it, so that they need no engine of their own::

    ids = aten.cat([text_ids, image_ids])                       # in PyTorch
    angles = aten.mul(ids, frequencies)                         # float64, in PyTorch
    table = aten._to_copy(aten.cos(angles), dtype=float32)      # in PyTorch, and an input of the engine
"""

import torch
from torch import fx

from trt_collectives.graph import cost, queries
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT, PLACEMENT_REASON
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import holds_collectives, is_result, is_site
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.passes.context import Context


def float64_regions(module: fx.GraphModule, context: Context) -> None:
    # With truncate_double, the user has asked for float32.
    if torch.float64 not in context.target.unbindable_dtypes:
        return
    made = {node for node in module.graph.nodes if node.op != "get_attr" and _is_float64(node)}
    if not made:
        return
    region = made | {user for node in made for user in node.users}
    light: set[fx.Node] = set()
    for node in module.graph.nodes:
        if light.issuperset(node.all_input_nodes) and not _is_heavy(node):
            light.add(node)
    for node in region | queries.ancestors(made & light, light.__contains__):
        if node.op == "call_function" and not is_site(node) and not is_result(node):
            node.meta.update({PLACEMENT: IN_PYTORCH, PLACEMENT_REASON: "TensorRT has no float64"})
            context.changed("ops left to PyTorch for float64")


def _is_float64(node: fx.Node) -> bool:
    return any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(value_of(node)))


def _is_heavy(node: fx.Node) -> bool:
    return is_site(node) or holds_collectives(node) or cost.compute_seconds(node) > 0
