"""Makes a step's matrices inputs of its graph, so that the engines and the original model share one copy of them.

TensorRT fuses matmuls that share an input, such as QKV, only if their weights are constants. So::

    q = linear(x, wq);  k = linear(x, wk)

becomes::

    qk = linear(x, wq_and_wk);  q = qk[..., :n];  k = qk[..., n:]

Vectors stay constants: they are small, and what is computed from them alone is then folded.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace, set_value
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations.torch.tensors import shares_storage
from trt_collectives.llm.quantized import joined_scale
from trt_collectives.ops.dtypes import FLOATS, FP8
from trt_collectives.ops.quantized import PACKED_INT4, QUANTIZED_LINEAR
from trt_collectives.serving.shared_weights import local_tensors

aten = torch.ops.aten
# What TensorRT asks of an input's address.
_ALIGNMENT = 256

_OF_MATRICES = (*FLOATS, FP8, PACKED_INT4)

# For each input of the graph, the matrices whose rows it holds.
Sources = dict[str, list[torch.Tensor]]


def take_as_inputs(module: fx.GraphModule) -> Sources:
    """Appends the inputs to the graph's own."""
    graph, sources = module.graph, Sources()
    # By memory, so that tied weights become one input.
    readers: dict[object, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := queries.attribute(node), torch.Tensor) and node.users:
            readers[_place_of(tensor)].append(node)
    last_input = graph.find_nodes(op="placeholder")[-1]
    for nodes in readers.values():
        tensor = queries.attribute(nodes[0])
        if (
            tensor.dim() >= 2
            and tensor.numel()
            and tensor.dtype in _OF_MATRICES
            and not any(map(_must_be_constant, nodes))
        ):
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"weight_{str(nodes[0].target).replace('.', '_').lower()}")
            last_input.target = last_input.name
            set_value(last_input, value_of(nodes[0]))
            sources[last_input.name] = [tensor]
            for node in nodes:
                replace(node, last_input)
    for weight in graph.find_nodes(op="placeholder"):
        if weight.name in sources:
            _fold_transposes(weight)
    for siblings in _sibling_linears(graph, sources):
        _join(siblings, sources)
    for siblings in _quantized_siblings(graph, sources):
        _join_quantized(siblings, sources)
    return sources


def bytes_of(model: torch.nn.Module) -> int:
    """The size of this rank's shard."""
    return sum(tensor.nbytes for tensor in local_tensors(model))


def gather(sources: Sources, model: torch.nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
    """The tensor for each input, in the model's own memory where that is on the device.

    Joined matrices move to new memory one input at a time, and the model's tensors become views of that.
    """
    holders: dict[object, list[torch.Tensor]] = defaultdict(list)
    for tensor in itertools.chain(local_tensors(model), *sources.values()):
        holders[_place_of(tensor)].append(tensor)
    inputs = {}
    for name, parts in sources.items():
        # A parameter's new memory must be an inference tensor exactly if the old one was.
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            inputs[name] = _in_one_piece(parts, holders, device)
    return inputs


def _in_one_piece(
    parts: Sequence[torch.Tensor], holders: Mapping[object, Iterable[torch.Tensor]], device: torch.device
) -> torch.Tensor:
    first, rows = parts[0], [len(part) for part in parts]
    shape = (sum(rows), *first.shape[1:])
    if all(part.device == device for part in parts) and _are_adjacent(parts):
        return first.detach().as_strided((math.prod(shape),), (1,)).view(shape)
    whole = torch.empty(shape, dtype=first.dtype, device=device)
    for part, view in zip(parts, whole.split(rows), strict=True):
        view.copy_(part)
        if part.device == device and part.is_contiguous():
            for holder in holders[_place_of(part)]:
                holder.data = view
    return whole


def _are_adjacent(parts: Sequence[torch.Tensor]) -> bool:
    follow = all(shares_storage(a, b) and a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(parts))
    is_aligned = int(parts[0].storage_offset()) * parts[0].itemsize % _ALIGNMENT == 0
    return follow and is_aligned and all(part.is_contiguous() for part in parts)


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _must_be_constant(node: fx.Node) -> bool:
    """The converter of another library's op, such as a quantizer's, may read the values. A written tensor is state."""
    return any(
        queries.may_write(user) or not queries.name_of(user).startswith(("aten::", "trt_collectives::"))
        for user in node.users
    )


class _Linear(NamedTuple):
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None


def _fold_transposes(weight: fx.Node) -> None:
    """DTensor's linear is ``mm(x, t(weight))``. In a split graph, the first engine would write out each ``t``."""
    for transposed in [user for user in weight.users if user.target is aten.t.default]:
        for matmul in list(transposed.users):
            operands: list[Any] = [None, *matmul.args]
            is_matmul = matmul.target in (aten.mm.default, aten.addmm.default) and not matmul.kwargs
            if is_matmul and operands[-1] is transposed:
                replace(matmul, Editor(matmul).call(aten.linear.default, operands[-2], weight, operands[-3]))


def _sibling_linears(graph: fx.Graph, sources: Sources) -> list[list[_Linear]]:
    """Linear layers that share an input, each the only reader of its weight."""
    groups: dict[object, list[_Linear]] = defaultdict(list)
    for weight in (node for node in graph.find_nodes(op="placeholder") if node.name in sources):
        if [user.target for user in weight.users] != [aten.linear.default] or value_of(weight).dim() != 2:
            continue
        [user] = weight.users
        x, matrix, bias = queries.named_arguments(user).values()
        if matrix is not weight:
            continue
        if bias is None or (bias.op == "get_attr" and value_of(bias).shape == value_of(weight).shape[:1]):
            groups[_input_of(x), bias is None].append(_Linear(user, x, weight, bias))
    return _several(groups)


def _quantized_siblings(graph: fx.Graph, sources: Sources) -> list[list[_Linear]]:
    """They also round their input alike, and have as many scales in a row."""
    groups: dict[object, list[_Linear]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=QUANTIZED_LINEAR):
        x, values, scale, input_scale, by_token, _ = queries.named_arguments(node).values()
        if values.name in sources and len(values.users) == len(scale.users) == 1:
            rounding = by_token, input_scale and float(queries.attribute(input_scale))
            form = value_of(values).dtype, value_of(scale).dtype, math.prod(value_of(scale).shape[1:])
            groups[_input_of(x), rounding, form].append(_Linear(node, x, values, None))
    return _several(groups)


def _input_of(x: fx.Node) -> object:
    reshapes = queries.reshapes_above(x)
    return queries.operand(reshapes[0]) if reshapes else x, str(value_of(x).shape)


def _several(groups: Mapping[object, list[_Linear]]) -> list[list[_Linear]]:
    return [sorted(group, key=lambda linear: linear.node) for group in groups.values() if len(group) > 1]


def _join(siblings: Sequence[_Linear], sources: Sources) -> None:
    first, edit = siblings[0], Editor(siblings[0].node)
    biases = [each.bias for each in siblings if each.bias is not None]
    for bias in biases:
        first.x.prepend(bias)
    weight = _joined_input(siblings, sources)
    joined = edit.call(aten.linear.default, first.x, weight, edit.call(aten.cat.default, biases) if biases else None)
    _hand_out(joined, siblings)


def _join_quantized(siblings: Sequence[_Linear], sources: Sources) -> None:
    first, olds = siblings[0], [each.node.all_input_nodes[2] for each in siblings]
    scales = [sources.pop(old.name)[0] if old.name in sources else queries.attribute(old) for old in olds]
    scale = joined_scale(scales, [len(value_of(each.weight)) for each in siblings])
    values = _joined_input(siblings, sources)
    scale_input = _new_input(values, f"{values.name}_scale", value_of(values).new_empty(scale.shape, dtype=scale.dtype))
    sources[scale_input.name] = [scale]
    _hand_out(Editor(first.node).call(QUANTIZED_LINEAR, first.x, values, scale_input, *first.node.args[3:]), siblings)
    for old in olds:
        if old.op == "placeholder":
            old.graph.erase_node(old)


def _joined_input(siblings: Sequence[_Linear], sources: Sources) -> fx.Node:
    first, rows = siblings[0].weight, sum(len(value_of(each.weight)) for each in siblings)
    weight = _new_input(first, f"{first.name}_joined", value_of(first).new_empty(rows, value_of(first).shape[1]))
    sources[weight.name] = [part for each in siblings for part in sources.pop(each.weight.name)]
    return weight


def _new_input(before: fx.Node, name: str, value: torch.Tensor) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.placeholder(name)
    set_value(node, value)
    return node


def _hand_out(joined: fx.Node, siblings: Sequence[_Linear]) -> None:
    edit, rows = Editor(siblings[0].node), [len(value_of(each.weight)) for each in siblings]
    ends = list(itertools.accumulate(rows))
    pieces = [edit.call(aten.slice.Tensor, joined, -1, end - count, end) for end, count in zip(ends, rows, strict=True)]
    # The readers may take views that only a contiguous tensor has. TensorRT makes no copy for this.
    pieces = [edit.call(aten.clone.default, piece, memory_format=torch.contiguous_format) for piece in pieces]
    for each, piece in zip(siblings, pieces, strict=True):
        replace(each.node, piece)
        joined.graph.erase_node(each.weight)
