"""Our networks accumulate as eager PyTorch does, and keep clear of a kernel that ignores masks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import trt_collectives
from tests.support.compiler import engines_of, needs_fake_gpu
from tests.support.layers import trt
from tests.support.programs import Program, all_reduce, data
from trt_collectives.ops.attention import ATTEND
from trt_collectives.ops.routing import EXPERT_LINEAR

pytestmark = [pytest.mark.ranks(2), needs_fake_gpu]


def products_of_each_kind(x, weight, experts):
    y = all_reduce(F.linear(x, weight))
    y = EXPERT_LINEAR(y[:, None], experts, (y[:, :1] > 0).long(), False)[None, None, :, 0]
    return ATTEND(y, y, y, y > -100, 0.5, 3.0)


def dtypes_of_products(executor):
    return [executor.network.dtype(step.outputs[0]) for step in executor.steps if step.kind == "MATRIX_MULTIPLY"]


@pytest.mark.parametrize(("settings", "dtype"), [({}, torch.float32), ({"use_fp32_acc": False}, torch.float16)])
def test_fp16_products_accumulate_in_fp32_unless_the_user_says_otherwise(plugin, settings, dtype):
    model = Program(products_of_each_kind, data(4, 4).half(), data(2, 4, 4).half())
    compiled = plugin.compile(model, [x := data(4, 4).half()], settings=settings)
    [engine] = engines_of(compiled)
    assert dtypes_of_products(engine.executor) == [dtype] * 4
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("options", "dtype"), [({}, torch.float32), ({"use_fp32_acc": False}, torch.float16)])
def test_so_do_those_of_torch_compile_and_of_a_bare_engine(plugin, options, dtype):
    import torch_tensorrt

    trt_collectives.enable(**plugin.options)
    model, x = Program(lambda x, weight: all_reduce(x @ weight), data(4, 4).half()), data(4, 4).half()
    build = mock.patch.object(trt.Runtime, "deserialize_cuda_engine", autospec=True)
    loaded, load = [], trt.Runtime.deserialize_cuda_engine
    with build as spy:
        spy.side_effect = lambda *arguments: loaded.append(engine := load(*arguments)) or engine
        torch.compiler.reset()
        torch.compile(model, backend="tensorrt", options=options | {"min_block_size": 1})(x)
    plan = torch_tensorrt.convert_method_to_trt_engine(model, inputs=[x], ir="dynamo", **options)
    for engine in (loaded[-1], trt.Runtime(None).deserialize_cuda_engine(plan)):
        assert dtypes_of_products(engine.executor) == [dtype]


def test_a_model_without_collectives_keeps_torch_tensorrts_default(plugin):
    model = Program(lambda x, weight: x @ weight, data(4, 4).half())
    [engine] = engines_of(plugin.compile(model, [data(4, 4).half()], settings={"min_block_size": 1}))
    assert dtypes_of_products(engine.executor) == [torch.float16]


ATTENTIONS = {
    "masked": lambda y: F.scaled_dot_product_attention(y, y, y, attn_mask=y > -100),
    "ours": lambda y: ATTEND(y, y, y, y > -100, 0.5, 0.0),
    "spelled out": lambda y: (y @ y + y).softmax(-1) @ y,
    "unmasked": lambda y: F.scaled_dot_product_attention(y, y, y),
}


@pytest.mark.parametrize(("name", "has_knob"), [*((name, True) for name in ATTENTIONS), ("masked", False)])
def test_the_kernel_that_ignores_masks_is_turned_off_where_the_builder_has_it(plugin, name, has_knob):
    """TensorRT-RTX has no knobs. The list is as NvInfer.h shows it, and another knob would be refused."""
    knobs = ["-conv_use_long_w", *["-mha_fusion:gemv_mha_v2"] * has_knob]
    listed = str({"tuner_options": [{"option": knob, "allowed_values": f"{knob}=[on|off]"} for knob in knobs]})
    routes = []
    route = property(lambda _: "-conv_use_long_w=off", lambda _, value: routes.append(value))
    with mock.patch.multiple(trt.IBuilderConfig, all_build_routes=listed, build_route=route):
        plugin.compile(Program(lambda x: ATTENTIONS[name](all_reduce(x))), [data(1, 1, 4, 4).half()])
    assert routes == ["-conv_use_long_w=off -mha_fusion:gemv_mha_v2=off"] * (has_knob and name != "unmasked")
