"""Makes a module return what its model does, and run all its collectives, whatever Torch-TensorRT's passes keep."""

from collections.abc import Mapping

import torch
from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph
from trt_collectives.graph import editor, queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import holds_collectives, is_site
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.ordering import FINISH
from trt_collectives.passes.context import logger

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
    quantized = _quantized_matrices(module)
    module = context.stock_lowering(module)
    _warn_if_expanded(quantized, _quantized_matrices(module))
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


def _quantized_matrices(module: fx.GraphModule) -> dict[str, int]:
    """The bytes of each constant in 8 bits."""
    constants = {
        str(node.target): queries.attribute(node) for node in module.graph.find_nodes(op="get_attr") if node.users
    }
    return {
        name: each.nbytes
        for name, each in constants.items()
        if isinstance(each, torch.Tensor) and each.dim() > 1 and each.itemsize == 1 and each.dtype != torch.bool
    }


def _warn_if_expanded(before: Mapping[str, int], after: Mapping[str, int]) -> None:
    # By bytes, since a folded transpose is still quantized, under another name.
    if (lost := sum(before.values()) - sum(after.values())) > 0:
        logger.warning(
            "Torch-TensorRT has expanded %d bytes of quantized weights to floats, such as %s, so the engine is no "
            "smaller or faster for them. ModelOpt's mtq.quantize stays quantized, and so does a checkpoint that "
            "compile_causal_lm takes by name",
            *(lost, max(before.keys() - after.keys(), key=before.__getitem__)),
        )


def _is_complex(value: torch.Tensor | None) -> bool:
    return value is not None and value.is_complex()
