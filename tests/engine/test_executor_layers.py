"""The executor's convolutions and quantization, against eager PyTorch and against values worked out by hand."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trt_collectives
from tests.support import plan_trailer
from tests.support.compiler import needs_fake_gpu
from tests.support.description import Reader, Recorder
from tests.support.executor import Executor
from tests.support.layers import TRT_DTYPES, trt
from tests.support.network import Network
from tests.support.programs import all_reduce, assert_same, data, rank

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]
FP8 = torch.float8_e4m3fn
# Before the fakes replace it with one that needs Torch-TensorRT's interpreter.
REAL_BUILD = trt.Builder.build_serialized_network


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.lines = nn.ModuleList([nn.Conv1d(4, 6, 3, 2, 2, 2), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)])
        self.planes = nn.ModuleList(
            [
                nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
                # These two differ in nothing but their weights.
                *(nn.Conv2d(4, 4, 3, groups=4, bias=False) for _ in range(2)),
                nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), (1, 2), (1, 0), groups=2, dilation=(2, 1)),
            ]
        )
        self.volumes = nn.ModuleList([nn.Conv3d(4, 2, (2, 3, 1), (1, 2, 2), (0, 1, 1)), nn.ConvTranspose3d(4, 2, 2, 2)])

    def forward(self, x, kernel):
        inputs = (self.lines, x.flatten(2)), (self.planes, x), (self.volumes, x.unflatten(3, (2, 3)))
        results = [layer(y) for layers, y in inputs for layer in layers]
        results += [F.conv2d(x, kernel, x[0, :, 0, 0], padding=1), F.conv_transpose2d(x, kernel, x[1, :, 0, 0])]
        return [all_reduce(results[0]), *results[1:]]


def test_convolutions_equal_eager(plugin):
    plugin.check(Convolutions(), data(2, 4, 5, 6), data(4, 4, 2, 3, seed=1))


class TwoPrecisions(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(2, 2, 2, dtype=torch.bfloat16)
        # Small integers, whose sums are exact in bfloat16.
        for index, weight in enumerate(self.parameters()):
            weight.copy_(data(*weight.shape, seed=10 * seed + index).mul(2).round())

    def forward(self, x):
        return all_reduce(self.wide(x)), self.narrow(x.bfloat16())


def test_a_convolution_is_refitted(plugin):
    import torch_tensorrt

    old, new, x = TwoPrecisions(1), TwoPrecisions(2), data(1, 2, 4, 4).round()
    compiled = plugin.check(old, x, settings={"immutable_weights": False})
    plugin.compare(torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(new, (x,))), new, x)
    plugin.compare(compiled, old, x, orders=1)


class Sketch:
    """A network made with TensorRT's own API."""

    def __init__(self, recorder):
        self.builder = trt.Builder(trt.Logger(trt.Logger.ERROR))
        self.network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.recorder, self.inputs, self.held = recorder, [], []

    def input(self, values):
        self.inputs.append(values)
        return self.network.add_input(f"input{len(self.inputs)}", TRT_DTYPES[values.dtype], tuple(values.shape))

    def weights(self, values):
        self.held.append(values := values.contiguous())
        return trt.Weights(TRT_DTYPES[values.dtype], values.data_ptr(), values.numel())

    def constant(self, values):
        values = torch.as_tensor(values)
        return self.network.add_constant(tuple(values.shape), self.weights(values)).get_output(0)

    def int4(self, packed, shape):
        self.held.append(packed := torch.tensor(packed, dtype=torch.uint8))
        weights = trt.Weights(trt.int4, packed.data_ptr(), torch.Size(shape).numel())
        return self.network.add_constant(shape, weights).get_output(0)

    def convolution(self, x, kernel, /, *, is_transposed=False, **settings):
        add = self.network.add_deconvolution_nd if is_transposed else self.network.add_convolution_nd
        return self._output(add(x, 1, tuple(kernel.shape[2:]), self.weights(kernel)), **settings)

    def quantize(self, x, scale, dtype, **settings):
        return self._output(self.network.add_quantize(x, self._tensor(scale), dtype), **settings)

    def dequantize(self, x, scale, dtype=trt.float32, **settings):
        return self._output(self.network.add_dequantize(x, self._tensor(scale), dtype), **settings)

    def round_trip(self, x, scale, dtype, **settings):
        scale = self._tensor(scale)
        return self.dequantize(self.quantize(x, scale, dtype, **settings), scale, x.dtype, **settings)

    def _tensor(self, values):
        return values if isinstance(values, trt.ITensor) else self.constant(values)

    def _output(self, layer, inputs=None, **settings):
        for index, tensor in (inputs or {}).items():
            layer.set_input(index, tensor)
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer.get_output(0)

    def executor(self, outputs):
        for output in outputs:
            self.network.mark_output(output)
        description = Reader(self.network, *self.recorder.take()).description
        _, stored = plan_trailer.unpack(plan_trailer.pack(b"", description))
        return Executor(Network(stored), is_refittable=False)

    def check(self, cases):
        """Each case is an output and its exact values. TensorRT must agree on the shapes, and build the network."""
        outputs, expected = zip(*cases, strict=True)
        _, results = self.executor(outputs).run(self.inputs)
        torch.testing.assert_close(results, list(expected), rtol=0, atol=0)
        assert [tuple(x.shape) for x in outputs] == [x.shape for x in results]
        config = self.builder.create_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        assert REAL_BUILD(self.builder, self.network, config) is not None


@pytest.fixture
def sketch():
    with (recorder := Recorder()).installed():
        yield Sketch(recorder)


def row(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


@needs_fake_gpu
@pytest.mark.alone
def test_padding(sketch):
    """Each digit of a result shows which input one tap of the kernel met."""
    x, short, kernel, modes = (
        sketch.input(row(1, 2, 3, 4, 5, 6)),
        sketch.input(row(1, 2)),
        row(100, 10, 1),
        trt.PaddingMode,
    )
    uneven = {"pre_padding": (0, 2), "post_padding": (0, 1)}
    forward = [
        ({}, row(123, 345)),
        (uneven, row(1, 123, 345, 560)),
        ({"padding_mode": modes.EXPLICIT_ROUND_UP}, row(123, 345, 560)),
        ({"padding_mode": modes.SAME_UPPER}, row(123, 345, 560)),
        (uneven | {"padding_mode": modes.SAME_LOWER}, row(12, 234, 456)),
        ({"padding_mode": modes.SAME_UPPER, "dilation_nd": (1, 2)}, row(24, 246, 460)),
    ]
    backward = [
        ({}, row(100, 10, 201, 20, 2)),
        (uneven, row(201, 20)),
        ({"padding_mode": modes.EXPLICIT_ROUND_UP}, row(100, 10, 201, 20, 2)),
        ({"padding_mode": modes.SAME_UPPER}, row(100, 10, 201, 20)),
        ({"padding_mode": modes.SAME_LOWER}, row(10, 201, 20, 2)),
    ]
    sketch.check(
        (sketch.convolution(source, kernel, is_transposed=source is short, stride_nd=(1, 2), **settings), expected)
        for source, cases in ((x, forward), (short, backward))
        for settings, expected in cases
    )


@needs_fake_gpu
@pytest.mark.alone
def test_ties_go_to_even_and_large_values_saturate(sketch):
    scaled = [0.5, 1.5, 2.5, -2.5, 7.5, -8.5, 17, 19, 127.5, -129, 480, -torch.inf]
    expected = {
        trt.int8: [0, 2, 2, -2, 8, -8, 17, 19, 127, -128, 127, -128],
        trt.int4: [0, 2, 2, -2, 7, -8, 7, 7, 7, -8, 7, -8],
        trt.fp8: [0.5, 1.5, 2.5, -2.5, 7.5, -8, 16, 20, 128, -128, 448, -448],
    }
    cases = []
    for precision, dtype in itertools.product((torch.float32, torch.float16, torch.bfloat16), expected):
        x, scale = sketch.input(torch.tensor([scaled], dtype=precision) / 4), torch.tensor(0.25, dtype=precision)
        cases.append((sketch.round_trip(x, scale, dtype), torch.tensor([expected[dtype]], dtype=precision) / 4))
    sketch.check(cases)


@needs_fake_gpu
@pytest.mark.alone
def test_scales_for_each_channel_and_a_zero_point(sketch):
    # Square, so that the wrong axis would fit too.
    weight, scales, cases = data(4, 4) * 20, torch.tensor([0.125, 0.25, 0.5, 2]), []
    for axis in (0, 1):
        # The builder allows no int8 constant before a quantize layer.
        zeros = {2: sketch.network.add_cast(sketch.constant(torch.zeros(4)), trt.int8).get_output(0)}
        expected = torch.fake_quantize_per_channel_affine(weight, scales, torch.zeros(4).int(), axis, -128, 127)
        cases.append((sketch.round_trip(sketch.constant(weight), scales, trt.int8, axis=axis, inputs=zeros), expected))
    stored = sketch.dequantize(sketch.constant(weight.to(FP8)), scales, axis=0)
    sketch.check([*cases, (stored, scales.diag() @ weight.to(FP8).float())])


@needs_fake_gpu
@pytest.mark.alone
def test_blocks_and_packed_constants(sketch):
    weight, scales, cases = data(64, 64) * 8, 2 ** data(2, 64, seed=1).round(), []
    blocks = weight.view(2, 32, 64).transpose(1, 2).reshape(128, 32)
    expected = torch.fake_quantize_per_channel_affine(blocks, scales.flatten(), torch.zeros(128).int(), 0, -8, 7)
    expected = expected.view(2, 64, 32).transpose(1, 2).reshape(64, 64)
    cases.append((sketch.round_trip(sketch.constant(weight), scales, trt.int4), expected))
    cases.append((sketch.round_trip(sketch.constant(weight.T), scales.T, trt.int4), expected.T))
    packed = sketch.int4([0x21, 0x87, 0x0F, 0xE3] * 16, (2, 64))
    values = torch.tensor([1.0, 2, 7, -8, -1, 0, 3, -2] * 4)
    expected = torch.cat([values * scale for scale in (1, 2, 3, 4)]).view(2, 64)
    sketch.check([*cases, (sketch.dequantize(packed, [[1.0, 2], [3, 4]]), expected)])


@needs_fake_gpu
@pytest.mark.alone
def test_a_scale_may_be_an_input(sketch):
    x, scale = sketch.input(torch.tensor([1.0, 4.0])), sketch.input(torch.tensor(3.0))
    executor = sketch.executor([sketch.round_trip(x, scale, trt.int8)])
    assert_same(executor.run(sketch.inputs)[1], [torch.tensor([0.0, 3.0])])
    assert executor.output_shapes(list(map(torch.zeros_like, sketch.inputs))) == [(2,)]


def with_zero_point(sketch, x, zero_point):
    return sketch.quantize(x, 1.0, trt.int8, inputs={2: zero_point})


def convolved(sketch, **settings):
    return sketch.convolution(sketch.input(row(1, 2, 3, 4)), row(1, 2), **settings)


ONE = torch.tensor(1, dtype=torch.int8)
# By a part of the message. ``x`` is an input of 4 by 4.
REFUSED = {
    "is not positive": lambda s, x: s.round_trip(x, 0.0, trt.int8),
    "is not zero": lambda s, x: with_zero_point(s, x, s.constant(ONE)),
    "is not a constant": lambda s, x: with_zero_point(s, x, s.input(ONE * 0)),
    "has another dtype": lambda s, x: with_zero_point(s, x, s.constant(0.0)),
    "of an activation": lambda s, x: s.round_trip(x, torch.ones(4), trt.int8, axis=0),
    "the axis of": lambda s, x: s.round_trip(s.constant(data(4, 4)), torch.ones(4), trt.int8),
    "blocks of int8": lambda s, x: s.round_trip(x, torch.ones(2, 4), trt.int8),
    "the block shape of": lambda s, x: s.round_trip(x, torch.ones(2, 4), trt.fp8, block_shape=(-1, 1)),
    "dtypes of": lambda s, x: s.quantize(x, torch.tensor(1.0).half(), trt.int8),
    "of a NaN": lambda s, x: s.round_trip(s.input(torch.tensor([torch.nan])), 1.0, trt.int8),
    "quantization to FP4": lambda s, x: s.round_trip(x, 1.0, trt.fp4),
    "CAST layers of int4": lambda s, x: s.dequantize(s.network.add_cast(x, trt.int4).get_output(0), 1.0),
    "negative padding": lambda s, x: convolved(s, stride_nd=(1, 4), padding_mode=trt.PaddingMode.SAME_UPPER),
    "the change to the weights": lambda s, x: convolved(s, kernel=s.weights(row(3, 4))),
}


@needs_fake_gpu
@pytest.mark.alone
@pytest.mark.parametrize("message", REFUSED)
def test_what_the_header_rules_out_or_leaves_open_raises(sketch, message):
    output = REFUSED[message](sketch, sketch.input(data(4, 4)))
    with pytest.raises((AssertionError, NotImplementedError), match=message):
        sketch.executor([output]).run(sketch.inputs)
