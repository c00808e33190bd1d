"""One call of a transformer as a module of plain tensors, and its engine.

The matrices are inputs. So the engine holds no second copy of them, and neither does the host while it is built.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from trt_collectives.compiler import stepping
from trt_collectives.compiler.exporting import export
from trt_collectives.diffusion import plan
from trt_collectives.diffusion.arguments import Arguments
from trt_collectives.diffusion.context_parallel import ContextParallel
from trt_collectives.diffusion.mesh import Mesh
from trt_collectives.diffusion.signature import Range, Signature, rows_name, tables_in
from trt_collectives.diffusion.skeleton import Outline, copy_of, making_tables
from trt_collectives.diffusion.support import refuse
from trt_collectives.diffusion.tensor_parallel import Slices
from trt_collectives.errors import CaptureError
from trt_collectives.graph.assumptions import expression_of
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations.torch.dispatch import FakeTensorMode
from trt_collectives.integrations.torch.sizes import require_equal, size_oblivious
from trt_collectives.integrations.torch.tensors import tree_leaves, tree_map
from trt_collectives.ops.input_checks import CHECK_INPUTS

_Parts = tuple[Mesh, Signature, Arguments, Outline, dict[str, torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Built:
    # Takes the signature's inputs, and then the weights.
    module: fx.GraphModule
    weights: Mapping[str, torch.Tensor]
    # What the trace assumed of those inputs, as ``Requirements`` in JSON.
    requirements: str


class Step(nn.Module):
    def __init__(
        self, model: Any, mesh: Mesh, device: torch.device, signature: Signature, example: Arguments, outline: Outline
    ) -> None:
        super().__init__()
        slices, weights = Slices(model, mesh.tensor), dict[str, torch.Tensor]()
        matrices = {id(each.weight) for each in model.modules() if isinstance(each, nn.Linear)}

        def weight_for(name: str, weight: torch.Tensor) -> torch.Tensor:
            own = slices.of(name, weight).to(device).contiguous()
            if id(model.get_parameter(name)) not in matrices:
                return own
            # TensorRT takes no view at just any address, as a mapped file may give.
            weights[name] = own.clone() if own.storage_offset() else own
            return own.new_empty(0)

        self.model = copy_of(model, device, weight_for)
        slices.add_collectives(self.model)
        # In a closure, since export would take the tensors in attributes for the model's own.
        self.parts: Callable[[], _Parts] = lambda: (mesh, signature, example, outline, weights)

    def forward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        mesh, signature, example, outline, weights = self.parts()
        inputs = dict(zip(signature.inputs, tensors, strict=False))
        matrices = dict(zip(weights, tensors[len(inputs) :], strict=True))
        for dim, (first, *others) in signature.equal_sizes:
            for other in others:
                require_equal(inputs[first].shape[dim], inputs[other].shape[dim])
        rows = {place: inputs[rows_name(places[0])] for places in signature.sequences for place in places}
        parallel = ContextParallel(self.model, mesh, rows)
        examples, tables = iter(outline.tables), (inputs[name] for name in tables_in(outline))

        def make_table(name: str, _stock: object, given: Sequence[Any]) -> Any:
            def like(example: torch.Tensor) -> torch.Tensor:
                table = next(tables)
                for source in [] if plan.splits_outputs_of(self.model, name) else tree_leaves(given):
                    if isinstance(source, torch.Tensor) and not any(map(parallel.is_split, table.shape)):
                        table = parallel.split_like(table, source)
                return torch.view_as_complex(table) if example.is_complex() else table

            return tree_map(like, next(examples)[1])

        with (
            making_tables(self.model, signature.table_modules, make_table),
            plan.following(self.model, parallel.split, parallel.gather) if rows else contextlib.nullcontext(),
            parallel,
        ):
            output = torch.func.functional_call(self.model, matrices, (), dict(example.with_tensors(inputs).values))
        parallel.require_gathered(output)
        return tree_leaves(output)


def build(step: Step, device: torch.device, settings: Mapping[str, Any]) -> Built:
    import torch_tensorrt

    _, signature, _, outline, weights = step.parts()
    if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(outline.output)):
        refuse(step.model, "it returns more than tensors")
    ranges = [*signature.inputs.values(), *(Range.of([weight]) for weight in weights.values())]
    largest = [each.greatest for each in ranges]
    shares = [list(signature.inputs).index(rows_name(places[0])) for places in signature.sequences]
    for index in shares:
        # Symbolic even where it never varies, since that is how a split dimension is known.
        [least], [greatest] = ranges[index].least, ranges[index].greatest
        ranges[index] = dataclasses.replace(ranges[index], greatest=[max(greatest, least + 1)])

    dynamic, specs = torch.export.ShapesCollection(), []
    with FakeTensorMode():
        examples = [torch.empty(each.greatest, dtype=getattr(torch, each.dtype), device=device) for each in ranges]
    for example, each, usual in zip(examples, ranges, largest, strict=True):
        bounds = {dim: pair for dim, pair in enumerate(zip(each.least, each.greatest, strict=True)) if len({*pair}) > 1}
        # To settle strides, torch may assume that a size is not 1. If that left only 2, it would fix the size.
        dynamic[example] = {dim: torch.export.Dim.DYNAMIC(least, max(most, 3)) for dim, (least, most) in bounds.items()}
        profile = {"min_shape": each.least, "opt_shape": usual, "max_shape": each.greatest}
        shape = {"profiles": [profile]} if bounds else {"shape": each.greatest}
        specs.append(torch_tensorrt.Input(**shape, dtype=example.dtype))
    try:
        with size_oblivious(), torch.no_grad():
            program = export(step, examples, dynamic_shapes=dynamic)
    except CaptureError:
        raise
    except Exception as error:
        reason = (
            "its trace does not hold for all sizes between those of calls, or with its tokens split as its plan says"
        )
        raise CaptureError(f"compile_diffusion cannot take {type(step.model).__name__}: {reason}: {error}") from error
    _require_consistent(step.model, program, signature, examples)

    module = torch_tensorrt.dynamo.compile(program, arg_inputs=specs, **settings)
    # Our runner checks before the ranks commit to a step, and by the names that users know.
    [check] = module.graph.find_nodes(op="call_function", target=CHECK_INPUTS)
    names = [re.sub(r"\W+", "_", name) for name in (*signature.inputs, *weights)]
    requirements = re.sub(r"\btensors_(\d+)\b", lambda found: names[int(found[1])], check.args[2])
    return Built(stepping.with_own_engines(module), weights, requirements)


def _require_consistent(
    model: Any, program: torch.export.ExportedProgram, signature: Signature, examples: Sequence[torch.Tensor]
) -> None:
    """Where two dynamic sizes meet, as in a broadcast, a size-oblivious trace takes them for equal without looking."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    seen: dict[object, tuple[str, int]] = {}
    for name, traced, example in zip(signature.inputs, program.graph_signature.user_inputs, examples, strict=False):
        for symbol, size in zip(value_of(nodes[str(traced)]).shape, example.shape, strict=True):
            other, others_size = seen.setdefault(expression_of(symbol), (name, size))
            if size != others_size:
                refuse(
                    model,
                    f"its plan leaves whole a tensor with a row for each token: {other}, with {others_size}, "
                    f"meets {name}, with {size}",
                )
