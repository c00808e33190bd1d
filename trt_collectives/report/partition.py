"""How Torch-TensorRT divided a compiled module between engines and PyTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import fx

from trt_collectives.graph import queries

# In a compiled module an engine is a child with such a name, and in a saved one a call of one of these ops.
_ENGINE_CHILD = "_run_on_acc"
_ENGINE_OPS = ("tensorrt::execute_engine", "tensorrt::no_op_placeholder_for_execute_engine")


@dataclass(frozen=True)
class Partition:
    engines: int
    # How often each op runs outside the engines. The collectives and what orders them are not among these.
    in_pytorch: Mapping[str, int]

    def __str__(self) -> str:
        ops = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in self.in_pytorch.items())
        return f"{self.engines} engine(s); " + (f"also in PyTorch: {ops}" if ops else "no other op runs in PyTorch")


def partition_of(module: fx.GraphModule) -> Partition:
    nodes = list(_outside_engines(module))
    names = [queries.name_of(node) for node in nodes if not _is_engine(node)]
    others = [name for name in names if name and not name.startswith(("trt_collectives::", "aten::sym_"))]
    return Partition(sum(map(_is_engine, nodes)), dict(Counter(others)))


def _is_engine(node: fx.Node) -> bool:
    return queries.name_of(node) in _ENGINE_OPS or (node.op == "call_module" and _ENGINE_CHILD in str(node.target))


def _outside_engines(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        yield node
        for body in [] if _is_engine(node) else queries.called_graphs(node):
            yield from _outside_engines(body)
