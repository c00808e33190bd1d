"""Traces a model once, and exports the prefill and decode programs from that graph."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture import data_dependence
from trt_collectives.compiler.exporting import export, functional
from trt_collectives.errors import CaptureError, CollectiveError
from trt_collectives.graph import assumptions, pointwise, queries
from trt_collectives.graph.editor import Editor, replace, set_value
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.state import new_value, set_in_place
from trt_collectives.integrations.torch.dispatch import FakeTensorMode, as_in_a_trace
from trt_collectives.integrations.torch.export import renaming_outputs_of
from trt_collectives.integrations.torch.sizes import size_oblivious
from trt_collectives.llm import weights
from trt_collectives.llm.fuse_attention import fuse_attention
from trt_collectives.llm.layout import Layout, Profile, Ranges, TensorType
from trt_collectives.llm.partial_sums import merge_partial_sums
from trt_collectives.llm.quantized import choose_methods
from trt_collectives.ops.attention import ATTEND, CAUSAL_MASK
from trt_collectives.ops.cache import WRITE_CACHE
from trt_collectives.ops.groups import Group
from trt_collectives.ops.input_checks import CHECK_INPUTS, Requirements
from trt_collectives.schedule import schedule_of

aten = torch.ops.aten
_NOT_FOR_ANY_SIZE = "the model's trace does not hold up to max_batch and max_length"


@dataclasses.dataclass(frozen=True)
class Program:
    exported: ExportedProgram
    inputs: Mapping[str, TensorType]
    ranges: Ranges

    def input_specs(self) -> list[Any]:
        """Torch-TensorRT's ``Input``s."""
        import torch_tensorrt

        def spec(dtype: torch.dtype, sizes: Sequence[Any]) -> Any:
            profiles = [list(zip(*(each.get(x, (x,) * 3) for x in sizes), strict=True)) for each in self.ranges]
            if all(least == greatest for least, _, greatest in profiles):
                return torch_tensorrt.Input(profiles[0][0], dtype=dtype)
            names = ("min_shape", "opt_shape", "max_shape")
            return torch_tensorrt.Input(profiles=[dict(zip(names, x, strict=True)) for x in profiles], dtype=dtype)

        return [spec(*each) for each in self.inputs.values()]


class Trace:
    """A ``Step`` as a functional graph whose matrices are inputs."""

    def __init__(
        self,
        step: torch.nn.Module,
        layout: Layout,
        device: torch.device,
        is_agreed: Callable[[Sequence[Group], Any], bool],
    ) -> None:
        """``is_agreed`` says whether all ranks of some groups make the same proposal."""
        self.layout, self._device = layout, device
        try:
            with data_dependence.explained():
                program = _export(step, layout.step_inputs(), layout.ranges(layout.prefill_profiles), device).exported
        except RuntimeError as error:
            if "Constraints violated" not in str(error):
                raise
            reasons = "".join(re.findall(r"\n +- .*", str(error)))
            raise CaptureError(f"{_NOT_FOR_ANY_SIZE}, as it branches on a size:{reasons}") from error
        _require_any_size(program, layout)
        self.module = _as_plain_graph(functional(program), list(layout.step_inputs()))
        _refuse_shared_queries(self.module.graph)
        merge_partial_sums(self.module.graph, functools.partial(is_agreed, schedule_of(self.module).groups()))
        self.weights = weights.take_as_inputs(self.module)

    def prefill(self) -> Program:
        return self._program(queries.copy_module(self.module), "prefill", self.layout.prefill_profiles)

    def decode(self, why_no_kernel: str | None) -> Program:
        """Also notes in ``layout`` how each layer attends."""
        module = queries.copy_module(self.module)
        calls, reason = ([], why_no_kernel) if why_no_kernel else fuse_attention(module.graph, self.layout)
        _keep_the_only_position(module.graph)
        program = self._program(module, "decode", self.layout.decode_profiles)
        masked = [index for index, name in enumerate(self.layout.cache_types()) if name in program.inputs]
        self.layout = dataclasses.replace(self.layout, kernel_calls=calls, masked_caches=masked, why_masked=reason)
        return program

    def _program(self, module: fx.GraphModule, stage: str, profiles: Sequence[Profile]) -> Program:
        graph = module.graph
        counts = choose_methods(graph, max(profile.batch * profile.tokens for profile in profiles))
        matmuls = [*self.layout.matmuls, *((stage, *kind, count) for kind, count in counts.items())]
        self.layout = dataclasses.replace(self.layout, matmuls=matmuls)
        for mask in graph.find_nodes(op="call_function", target=CAUSAL_MASK):
            replace(mask, queries.operand(mask))
        _size_by_input_ids(graph)
        queries.erase_if_unused(list(graph.nodes))
        inputs, known = {}, self.layout.step_inputs() | self.layout.kernel_inputs()
        for node in graph.find_nodes(op="placeholder"):
            if not node.users:
                graph.erase_node(node)
            elif node.name in known:
                inputs[node.name] = known[node.name]
            else:
                inputs[node.name] = TensorType(value_of(node).dtype, tuple(value_of(node).shape))
        with size_oblivious():
            return _as_program(module, inputs, self.layout.ranges(profiles), self._device)


def _as_program(
    module: fx.GraphModule, inputs: Mapping[str, TensorType], ranges: Ranges, device: torch.device
) -> Program:
    """With new symbols for the sizes. Only a stub is exported, since Torch-TensorRT traces the program anyway."""
    body, stub = module.graph, fx.Graph()
    [result], [first, *_] = queries.outputs(body), list(map(stub.placeholder, inputs))
    stub.output(stub.call_function(aten.clone.default, (first,)))
    module.graph = stub
    program = _export(module, inputs, ranges, device)

    graph, signature = program.exported.graph, program.exported.graph_signature
    lifted = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    given = (node for spec, node in lifted if spec.target is None)
    values = dict(zip(body.find_nodes(op="placeholder"), given, strict=True))
    constants = {spec.target: node for spec, node in lifted}
    values |= {node: constants[node.target] for node in body.find_nodes(op="get_attr")}
    dynamic = [x for node in values for x in value_of(values[node]).shape if isinstance(x, torch.SymInt)]
    [stand_in] = queries.outputs(graph)
    with graph.inserting_before(stand_in), as_in_a_trace(value_of(stand_in).fake_mode):
        for node in (node for node in body.nodes if node.op == "call_function"):
            values[node] = graph.node_copy(node, values.__getitem__)
            args, kwargs = fx.map_arg((values[node].args, values[node].kwargs), value_of)
            set_value(values[node], node.target(*args, **kwargs))
    with renaming_outputs_of(program.exported):
        replace(stand_in, values[result])
    program.exported.graph_module.recompile()
    if fixed := [size for size in dynamic if assumptions.expression_of(size).is_number]:
        raise CaptureError(f"{_NOT_FOR_ANY_SIZE}, as it fixes a size at {fixed[0]}")
    return program


def _export(module: torch.nn.Module, inputs: Mapping[str, TensorType], ranges: Ranges, device: torch.device) -> Program:
    """Exports with fake tensors, so that no KV cache is allocated."""
    most = {name: max(each[name][2] for each in ranges) for name in ranges[0]}
    # To settle strides, torch may assume that a size is not 1. If that left only 2, it would fix the size.
    dims = {
        name: torch.export.Dim(name, min=1, max=max(most[name], 3)) for name in most if most[name] > ranges[0][name][0]
    }
    # Export would take a size of 1 for a constant.
    usual = {name: max(size, 2) if name in dims else size for name, (_, size, _) in ranges[0].items()}
    examples, dynamic = [], torch.export.ShapesCollection()
    with FakeTensorMode():
        for each in inputs.values():
            examples.append(torch.empty(each.shape(usual), dtype=each.dtype, device=device))
            dynamic[examples[-1]] = {dim: dims[size] for dim, size in enumerate(each.sizes) if size in dims}
    return Program(export(module, examples, dynamic_shapes=dynamic), inputs, ranges)


def _require_any_size(program: ExportedProgram, layout: Layout) -> None:
    """The engines check no input, so a branch that the trace took on a size must hold for each size that they get."""
    inputs = layout.step_inputs()
    notes = assumptions.noted(program.graph_module, assumptions.Inputs(inputs))
    requirements = Requirements(list(inputs), [], notes).to_json()
    limits = layout.max_batch, max(profile.tokens for profile in layout.prefill_profiles), layout.max_length
    for sizes in itertools.product(*({1, min(2, most), most} for most in limits)) if notes else ():
        named = dict(zip(("batch", "tokens", "kv_len"), sizes, strict=True)) | {"logits": 1}
        shapes = [each.shape(named) for each in inputs.values()]
        try:
            if named["tokens"] <= named["kv_len"]:
                CHECK_INPUTS([torch.empty((), device="cpu").expand(shape) for shape in shapes], [], requirements)
        except CollectiveError as error:
            raise CaptureError(f"{_NOT_FOR_ANY_SIZE}: {error}") from None


def _refuse_shared_queries(graph: fx.Graph) -> None:
    """TensorRT-RTX's builder crashes on two attentions with the same scores."""
    operands = [node.args[:2] for node in graph.find_nodes(op="call_function", target=ATTEND)]
    if len(set(operands)) < len(operands):
        raise CaptureError("compile_causal_lm cannot take differential attention, which attends twice with one query")


def _as_plain_graph(program: ExportedProgram, names: Sequence[str]) -> fx.GraphModule:
    """Without the assertions on sizes. To settle strides, torch may have asserted that there is more than one token."""
    module = program.module(check_guards=False)
    graph, values = fx.Graph(), {}
    for node, name in zip(module.graph.find_nodes(op="placeholder"), names, strict=True):
        values[node] = graph.placeholder(name)
        values[node].meta = dict(node.meta)
    graph.output(graph.graph_copy(module.graph, values))
    for node in list(graph.nodes):
        if node.target is aten._assert_scalar.default or pointwise.is_metadata_check(node):
            graph.erase_node(node)
        elif node.target is aten.copy.default and new_value(node).target is WRITE_CACHE:
            replace(node, new_value(node))
        elif node.target is WRITE_CACHE:
            # Nothing but this write reads the cache's old value.
            set_in_place(node, True)
    return fx.GraphModule(module, graph)


def _keep_the_only_position(graph: fx.Graph) -> None:
    """As a constant, which the builder folds."""
    [positions] = graph.find_nodes(op="placeholder", target="logit_positions")
    edit = Editor(next(node for node in graph.nodes if node.op != "placeholder"))
    positions.replace_all_uses_with(edit.call(aten.new_zeros.default, graph.find_nodes(op="placeholder")[0], [1]))


def _size_by_input_ids(graph: fx.Graph) -> None:
    """A cache whose number of rows is read would stay an input of decode, which has no other use for it."""
    input_ids = graph.find_nodes(op="placeholder")[0]
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if queries.operand(node).name.startswith(("caches_", "position_ids", "attention_mask")) and node.args[1] == 0:
            node.update_arg(0, input_ids)
