"""Constants among the keywords of ``torch_tensorrt.compile``."""

import pytest
import torch

import trt_collectives
from tests.support.compiler import Compiler, on_the_device, profile, running_engines
from tests.support.programs import all_reduce, assert_same, data

pytestmark = pytest.mark.ranks(2)

CONSTANTS = {"is_negated": False, "mask": None, "shapes": [(1, 2)], "mode": "sum", "options": {"scale": 3.0}}


class Model(torch.nn.Module):
    def forward(self, x, is_negated=True, mask=None, shapes=(), factor=1.0, mode="max", options=None, y=None):
        total = all_reduce(x * sum(map(sum, shapes)), mode) * options["scale"] * factor + y
        return -total if is_negated or mask is not None else total


class TestOneModule:
    @pytest.fixture(scope="class", autouse=True)
    def engines(self):
        with running_engines(), on_the_device():
            yield

    @pytest.fixture(scope="class")
    def compiled(self, engines):
        keywords = CONSTANTS | {"x": profile((1, 3), (2, 3), (5, 3)), "factor": 2.0, "y": data(3)}
        return Compiler(backend="plugin").compile(Model(), [], settings={"kwarg_inputs": keywords})

    def test_it_gives_eagers_values_and_a_lone_number_may_change(self, compiled):
        keywords = CONSTANTS | {"x": data(4, 3), "factor": 5.0, "y": data(3)}
        assert_same(compiled(**keywords), Model()(**keywords))

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("is_negated", True),
            ("mask", {}),
            ("mask", torch.ones(3)),
            ("shapes", [(1, 3)]),
            ("shapes", [(1, 2), (1, 2)]),
            ("shapes", []),
            ("shapes", None),
            ("mode", "max"),
            ("options", {"scale": 1.0}),
            ("options", {"scale": 3.0, "more": 1}),
        ],
    )
    def test_a_constant_that_differs_is_named(self, compiled, name, value):
        with pytest.raises(trt_collectives.CollectiveError, match=f"needs {name}"):
            compiled(**CONSTANTS | {"x": data(4, 3), "factor": 5.0, "y": data(3), name: value})


def test_a_number_whose_value_the_model_needs_is_a_constant(plugin):
    class Repeats(torch.nn.Module):
        def forward(self, x, count):
            return all_reduce(torch.stack([x] * count))

    compiled = plugin.compile(Repeats(), [data(3)], settings={"kwarg_inputs": {"count": 2}})
    assert_same(compiled(data(3), count=2), Repeats()(data(3), 2))
    with pytest.raises(trt_collectives.CollectiveError, match="needs count == 2, but it is 3"):
        compiled(data(3), count=3)


@pytest.mark.alone
def test_a_model_without_collectives_checks_its_constants_too(plugin):
    class Flagged(torch.nn.Module):
        def forward(self, x, is_doubled):
            return x.sin() * (2 if is_doubled else 3)

    settings = {"kwarg_inputs": {"is_doubled": True}, "min_block_size": 1}
    compiled = plugin.compile(Flagged(), [data(3)], settings=settings)
    assert_same(compiled(data(3), is_doubled=True), data(3).sin() * 2)
    with pytest.raises(trt_collectives.CollectiveError, match="needs is_doubled == True"):
        compiled(data(3), is_doubled=False)
