"""Makes a module return what its model does, and run all its collectives, whatever Torch-TensorRT's passes keep."""

import torch
from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph
from trt_collectives.graph import editor, queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import holds_collectives, is_site
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.ordering import FINISH

_LAST_TOKEN = "one float that orders the collectives"


def drop_constant_outputs(module: fx.GraphModule, context: EngineContext) -> None:
    """An engine returns no None or number."""
    outputs = context.outputs.get(module.graph)
    constants = {name: each for name, each in outputs.items() if not isinstance(each, fx.Node)}
    context.outputs.set(module.graph, {name: each for name, each in outputs.items() if name not in constants})
    context.finishers.append(lambda outer: outer.set_outputs(constants))


def torch_tensorrt_passes(module: fx.GraphModule, context: EngineContext) -> fx.GraphModule:
    """Runs them while a result of each collective is an output, so that they drop none."""
    outputs, graph = context.outputs, module.graph
    before = {name: tensor_of(node) for name, node in outputs.get(graph).items()}
    holders = [node for node in graph.nodes if is_site(node) or holds_collectives(node)]
    outputs.set(graph, outputs.get(graph) | {f"a result of {node.name}": editor.output(node, 0) for node in holders})
    module = context.stock_lowering(module)
    after = outputs.get(module.graph)
    outputs.set(module.graph, {name: after[name] for name in before})
    queries.erase_if_unused([node for name, node in after.items() if name not in before])

    # They turn a complex tensor into pairs of reals, and turn it back only if the engine has no other output.
    module.meta.pop(upstream.COMPLEX_OUTPUTS, None)
    in_pairs = [name for name in before if _is_complex(before[name]) and not _is_complex(tensor_of(after[name]))]

    def make_complex(outer: OuterGraph) -> None:
        for name in in_pairs:
            as_complex = torch.ops.aten.view_as_complex.default
            outer.set_outputs({name: outer.end.add(as_complex, (outer.output(name),), {}, before[name])})

    context.finishers.append(make_complex)
    return module


def return_last_token(module: fx.GraphModule, context: EngineContext) -> None:
    """So that the collectives run, whether or not their results are used. Those on a single rank leave none."""

    def keep_alive(outer: OuterGraph) -> None:
        outer.end.add(FINISH, (outer.output(_LAST_TOKEN), context.schedule.to_manifest()), {}, None)

    for finish in module.graph.find_nodes(op="call_function", target=FINISH):
        context.outputs.add(module.graph, _LAST_TOKEN, queries.operand(finish))
        editor.erase(finish)
        context.finishers.append(keep_alive)


def _is_complex(value: torch.Tensor | None) -> bool:
    return value is not None and value.is_complex()
