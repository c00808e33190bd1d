"""Our plugins and TensorRT's own collective layer, as the network executor runs them."""

import math
import operator

import numpy as np
import torch
import torch.distributed as dist

from tests.support import fake_gpu
from tests.support.layers import DTYPES, TRT_DTYPES, trt
from tests.support.programs import reduce_ranks

GUARD_BYTES = 64
GARBAGE = 0x7B
# A split of as many rows as the input has.
ALL_ROWS = -2
# By DimensionOperation.
OPERATIONS = {0: ("SUM", operator.add), 1: ("PROD", operator.mul), 7: ("FLOOR_DIV", operator.floordiv)}


def spoil(tensor):
    tensor.view(-1).view(torch.uint8).fill_(1 if tensor.dtype == torch.bool else GARBAGE)


class Guarded:
    """An unwritten tensor between guard bytes."""

    def __init__(self, shape, dtype):
        self.bytes = torch.full((math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), GARBAGE, dtype=torch.uint8)
        self.tensor = self.bytes[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def check(self):
        guards = torch.cat([self.bytes[:GUARD_BYTES], self.bytes[-GUARD_BYTES:]])
        assert (guards == GARBAGE).all(), "a plugin wrote outside its buffer"


def buffers(tensors):
    return [(x.data_ptr(), int(TRT_DTYPES[x.dtype]), list(x.shape)) for x in tensors]


def evaluate(expression, constant, size_of, apply):
    stack = []
    for kind, first, second in expression:
        if kind == "operation":
            right, left = stack.pop(), stack.pop()
            stack.append(apply(OPERATIONS[first], left, right))
        else:
            stack.append(constant(first) if kind == "constant" else size_of(first, second))
    return stack.pop()


def documented_shape(kind, ranks, shape):
    """Of a collective with even splits, as NCCL and torch.distributed define it."""
    rows, *row = shape or [1]
    return {"all_gather": [rows * ranks, *row], "reduce_scatter": [rows // ranks, *row]}.get(kind, list(shape))


def _outputs_of_attention(stored, inputs, _count):
    [heads], [v_head_dim] = (np.frombuffer(stored[name], np.int32) for name in ("heads", "v_head_dim"))
    return [([*inputs[0].shape[:-1], int(heads * v_head_dim)], inputs[0].dtype)]


def _outputs_of_collective(stored, inputs, count):
    kind, ranks = stored["kind"].decode(), len(np.frombuffer(stored["ranks"], np.int32))
    [tensors] = np.frombuffer(stored["tensors"], np.int32)
    received = [int(rows) for rows in np.frombuffer(stored["recv_splits"], np.int64) if rows >= 0]
    if ALL_ROWS in np.frombuffer(stored["recv_splits"], np.int64):
        received = []
    results = [
        ([sum(received), *x.shape[1:]] if received else documented_shape(kind, ranks, x.shape), x.dtype)
        for x in inputs[:tensors]
    ]
    if kind == "exchange":
        sent = sum(np.frombuffer(stored["sends_to"], np.int32) >= 0)
        assert all(len(x) == 0 for x in inputs[sent:tensors])
        results = [(list(x.shape[1:]), x.dtype) for x in inputs[sent:tensors]]
    elif kind == "reduce" and stored["root"] != stored["position"]:
        results = []
    token = [1], torch.float32
    if stored["phase"] == b"start":
        return [token]
    # An epilogue may also return the sum and the residual, which are like its result.
    return [*results, *results[:1] * (count - 1 - tensors), token]


# The shape and dtype of each of a plugin's outputs, worked out without asking it.
DOCUMENTED_OUTPUTS = {"Collective": _outputs_of_collective, "DecodeAttention": _outputs_of_attention}
# What stands for a dynamic size when the builder times a plugin.
TIMED_SIZES = {"Collective": 12, "DecodeAttention": 1}


def _outputs(shapes, dtypes, inputs):
    """The shape and dtype of each, as the plugin states them."""

    def size(expression):
        return evaluate(expression, int, lambda i, dim: inputs[i].shape[dim], lambda op, a, b: op[1](a, b))

    return [(list(map(size, shape)), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


class Plugin:
    """A plugin of a loaded engine. A field is its name, its PluginFieldType, its length and its bytes."""

    def __init__(self, name, fields, shapes, dtypes):
        self.name, self.shapes, self.dtypes, self.context = name, shapes, dtypes, None
        self.fields = [(*head, bytes(content)) for *head, content in fields]

    def load(self):
        import plugin_driver

        self.context = plugin_driver.Context(self.fields, self.name)

    def allocate(self, inputs):
        answers = _outputs(self.shapes, self.dtypes, inputs)
        stored = {name: value for name, *_, value in self.fields}
        assert answers == DOCUMENTED_OUTPUTS[self.name](stored, inputs, len(answers)), "a plugin misstates its outputs"
        return [Guarded(*answer) for answer in answers]

    def enqueue(self, inputs, outputs):
        """Returns the status, and the workspace to check once the stream has passed."""
        arguments = buffers(inputs), buffers(x.tensor for x in outputs)
        workspace = Guarded([self.context.workspace_size(*arguments)], torch.uint8)
        return self.context.enqueue(*arguments, workspace.bytes.data_ptr() + GUARD_BYTES), workspace


class PluginLayer:
    """What ``add_plugin_v3`` returns. TensorRT-RTX builds ordinary layers of the same shapes in its place."""

    type = trt.LayerType.PLUGIN_V3

    def __init__(self, network, inputs, shape_inputs, plugin):
        import plugin_driver

        assert not shape_inputs
        self.inputs, self.name = list(inputs), ""
        self.plugin_name = plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name
        self.driver = plugin_driver.Layer(plugin, [(0, int(x.dtype), list(x.shape)) for x in inputs])
        self.dtypes = [DTYPES[trt.DataType(code)] for code in self.driver.output_types()]
        self.shapes = self.driver.output_shapes()
        self.kept = []
        sources = [_most_like(inputs, *output) for output in zip(self.dtypes, self.shapes, strict=True)]
        self.outputs = [self._stand_in(network, *pair) for pair in zip(sources, self.shapes, strict=True)]
        self.num_outputs = len(self.outputs)

    def get_output(self, index):
        return self.outputs[index]

    def build(self):
        """Returns its attributes in the network's description. Only one rank's builder times it."""
        timed = TIMED_SIZES[self.plugin_name]
        inputs = [Guarded([timed if n < 0 else n for n in x.shape], DTYPES[x.dtype]).tensor for x in self.inputs]
        outputs = [Guarded(*output) for output in _outputs(self.shapes, self.dtypes, inputs)]
        fields = self.driver.build(buffers(inputs), buffers(x.tensor for x in outputs), dist.get_rank() == 0)
        # What the build made is gone before the engine is loaded.
        self.driver = None
        fake_gpu.synchronize()
        for output in outputs:
            output.check()
        return {"plugin_name": self.plugin_name, "fields": fields, "shapes": self.shapes}

    def _stand_in(self, network, source, shape):
        if source.dtype == trt.fp8:
            # Few layers take fp8.
            self.kept.append(np.ones(1, np.float32))
            scale = network.add_constant((), trt.Weights(self.kept[-1])).get_output(0)
            widened = self._stand_in(network, network.add_dequantize(source, scale, trt.float32).get_output(0), shape)
            return network.add_quantize(widened, scale, trt.fp8).get_output(0)
        rank = len(shape)
        if rank != len(source.shape):
            if source_rank := len(source.shape):
                first = network.add_slice(source, (0,) * source_rank, (1,) * source_rank, (1,) * source_rank)
                first.mode = trt.SampleMode.FILL
                source = first.get_output(0)
            layer = network.add_shuffle(source)
            layer.reshape_dims = (1,) * rank
            source = layer.get_output(0)
        if rank == 0:
            return network.add_identity(source).get_output(0)

        def constant(value):
            self.kept.append(np.array([value], np.int64))
            return network.add_constant((1,), trt.Weights(self.kept[-1])).get_output(0)

        def size_of(index, dim):
            return network.add_gather(network.add_shape(self.inputs[index]).get_output(0), constant(dim), 0).get_output(
                0
            )

        def apply(op, left, right):
            return network.add_elementwise(left, right, getattr(trt.ElementWiseOperation, op[0])).get_output(0)

        layer = network.add_slice(source, (0,) * rank, (1,) * rank, (1,) * rank)
        layer.mode = trt.SampleMode.FILL
        if any(step[0] == "input" for expression in shape for step in expression):
            sizes = [evaluate(expression, constant, size_of, apply) for expression in shape]
            layer.set_input(2, network.add_concatenation(sizes).get_output(0))
        else:
            layer.shape = [evaluate(expression, int, None, lambda op, a, b: op[1](a, b)) for expression in shape]
        return layer.get_output(0)


def _most_like(inputs, dtype, shape):
    """The input from which to make an output's stand-in. Its sizes do not matter, since the plugin gives those."""
    return min((x for x in inputs if DTYPES[x.dtype] == dtype), key=lambda x: abs(len(x.shape) - len(shape)))


def native_result_shape(layer, x):
    return documented_shape(layer.operation.lower(), layer.num_ranks, x.shape)


def native_collective(layer, x):
    """IDistCollectiveLayer over gloo. Each rank gets every input, so a mismatch is an error and not a hang."""
    size, rank = dist.get_world_size(), dist.get_rank()
    operation, reduction, root = layer.operation, layer.reduction, layer.root
    assert layer.ranks == list(range(size)) and layer.num_ranks == size
    call = (operation, reduction, root, x.dtype, x.numel())
    everyone = [None] * size
    dist.all_gather_object(everyone, (call, x))
    assert all(other == call for other, _ in everyone), f"mismatched collectives: {[other for other, _ in everyone]}"
    inputs = [tensor.view(x.shape) for _, tensor in everyone]

    if operation == "BROADCAST":
        return inputs[root]
    if operation == "ALL_GATHER":
        return torch.cat(inputs)
    if operation != "ALL_REDUCE":
        inputs = [tensor.unflatten(0, (size, len(x) // size))[rank] for tensor in inputs]
    if operation == "ALL_TO_ALL":
        return torch.cat(inputs)
    return reduce_ranks(reduction.lower(), inputs)
