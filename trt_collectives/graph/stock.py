"""Finds the collectives of torch and of Torch-TensorRT in a graph, as it is before the canonical passes."""

from collections.abc import Callable
from typing import Any

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.sites import is_site
from trt_collectives.integrations.torch.graphs import is_higher_order
from trt_collectives.ops import functional

WAITS = ("wait_tensor", "wait_tensors", "_wrap_tensor_autograd")
SHARD_DIM_ALL_TO_ALL = "_dtensor::shard_dim_alltoall"
_OF_TORCH_TENSORRT = "tensorrt::fused_nccl_"


def functional_name(node: fx.Node) -> str:
    """Such as ``all_reduce``, for a functional collective or a wait; empty for any other node."""
    namespace, _, name = queries.name_of(node).partition("::")
    return name if namespace in functional.NAMESPACES else ""


def is_functional_collective(node: fx.Node) -> bool:
    return functional_name(node) not in ("", *WAITS) or queries.name_of(node) == SHARD_DIM_ALL_TO_ALL


def is_in_place_collective(node: fx.Node) -> bool:
    return queries.name_of(node).startswith("c10d::") and "process_group" in queries.named_arguments(node)


def torch_tensorrt_name(node: fx.Node) -> str:
    """Such as ``all_reduce``, for one of Torch-TensorRT's own collectives; empty for any other node."""
    return queries.name_of(node).partition(_OF_TORCH_TENSORRT)[2]


def is_stock_collective(node: fx.Node) -> bool:
    return is_functional_collective(node) or is_in_place_collective(node) or bool(torch_tensorrt_name(node))


def has_collectives(module: fx.GraphModule) -> bool:
    """Counts both our collectives and stock ones."""
    return any(is_site(node) or is_stock_collective(node) for node in queries.all_nodes(module))


def is_impure(stock: Callable[..., bool], node: fx.Node, *args: Any, **kwargs: Any) -> bool:
    """Has dead-code elimination spare a higher-order op that holds a collective, and Torch-TensorRT's own."""
    if stock(node, *args, **kwargs) or torch_tensorrt_name(node):
        return True
    has_bodies = is_higher_order(node.target) and node.graph.owning_module is not None
    return has_bodies and any(map(has_collectives, queries.subgraphs(node)))
