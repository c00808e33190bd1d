import pytest
import torch

from tests.support.programs import assert_like_eager, data, op_names, run_passes, trace
from trt_collectives.passes.table import PASSES

pytestmark = pytest.mark.quick

prims = torch.ops.prims


def folded(function, x, mode="fake"):
    module = trace(function, x, mode=mode)
    run_passes(module, PASSES["keepdim"])
    assert_like_eager(module, function, x)
    return module


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
def test_a_reduction_and_the_broadcast_that_restores_its_axes(name, mode):
    def forward(x):
        return prims.broadcast_in_dim(getattr(prims, name)(x, [0, 2]), [1, x.shape[1], 1], [1])

    module = trace(forward, data(2, 3, 4), mode=mode)
    for node in module.graph.nodes:
        node.meta.pop("tensor_meta", None)
    shape_env = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    run_passes(module, PASSES["keepdim"])
    assert op_names(module) == [f"aten::{name}"] and shape_env.guards == guards
    assert_like_eager(module, forward, data(5, 6, 7) if mode == "symbolic" else data(2, 3, 4))


def test_the_sum_stays_before_a_write():
    def forward(x):
        y = x + 1
        total = prims.sum(y, [1])
        y.zero_()
        return prims.broadcast_in_dim(total, [2, 1], [0])

    assert op_names(folded(forward, data(2, 3))) == ["aten::add", "aten::sum", "aten::zero_"]


def test_the_output_dtype_is_kept():
    x = torch.full((2, 4), 60000.0, dtype=torch.float16)
    module = trace(lambda x: prims.broadcast_in_dim(prims.sum(x, [1], output_dtype=torch.float32), [2, 1], [0]), x)
    run_passes(module, PASSES["keepdim"])
    assert module(x).dtype == torch.float32 and module(x).tolist() == [[240000.0]] * 2


def test_no_dimensions_reduce_nothing():
    module = trace(lambda x: prims.broadcast_in_dim(prims.sum(x, []), [2, 3], [0, 1]), data(2, 3))
    run_passes(module, PASSES["keepdim"])
    assert torch.equal(module(data(2, 3)), data(2, 3)) and "prims::sum" not in op_names(module)


def test_a_broadcast_that_places_axes_differently_is_only_a_reshape():
    module = folded(lambda x: prims.broadcast_in_dim(prims.sum(x, [1]), [1, 3], [1]), data(3, 3))
    assert op_names(module) == ["prims::sum", "aten::reshape"]


@pytest.mark.parametrize(("shape", "dims"), [([3, 4], [0]), ([3, 1], [0])])
def test_a_broadcast_that_repeats_elements_stays(shape, dims, caplog):
    with caplog.at_level("DEBUG", "trt_collectives"):
        module = folded(lambda x: prims.broadcast_in_dim(prims.sum(x, [1]), shape, dims), data(1, 4))
    assert "prims::broadcast_in_dim" in op_names(module) and "it may repeat elements" in caplog.text
