"""Ops that Torch-TensorRT converts only for static shapes."""

import pytest
import torch

import trt_collectives
from tests.support.compiler import HAS_GPU, engines_of, profile
from tests.support.programs import Program, all_reduce, data

pytestmark = [pytest.mark.ranks(2), pytest.mark.stock_export]


@pytest.mark.parametrize(
    ("least", "parts"),
    [(4, [-2, -1, slice(-3, -1), slice(1, None), slice(None, -1), slice(1, None, 2)]), (1, [slice(-3, None)])],
)
def test_writes_that_count_from_the_end(plugin, least, parts):
    """The builder knows the length of the last slice, which torch does not."""

    def forward(x):
        results, total = [], all_reduce(x)
        for part in parts:
            for value in (x[part] * 7, 0.5, x[0]):
                results.append(y := total * 2)
                y[part] = value
        return results

    compiled = plugin.compile(Program(forward), [profile((least, 3), (6, 3), (9, 3))])
    for rows in (4, 9):
        plugin.compare(compiled, Program(forward), data(rows, 3), orders=1)


def test_a_copy_broadcasts(plugin):
    plugin.check(Program(lambda x: all_reduce(x).copy_(x[0]).sum(0)), data(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log1p_keeps_the_digits_of_small_values(plugin, dtype):
    model = Program(lambda x: all_reduce(x, "max").log1p())
    x = torch.tensor([0, 1e-9, -3e-6, 3e-3, 5, 1e30, -1, torch.inf], dtype=dtype)
    compiled = plugin.compile(model, [profile((2,), (4,), (8,), dtype=dtype)])
    torch.testing.assert_close(compiled(x), model(x), rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.ranks(2)
def test_the_ops_of_routers_stay_in_the_engine(plugin):
    def forward(x, bias):
        values, ids = (x + bias[None].squeeze()).topk(2)
        gathered = x.gather(-1, ids), x.gather(0, ids[:1].clamp(0, 0))
        return all_reduce(values), *gathered, x.repeat(2, 1, 3), ids / 4, ids / (ids + 2)

    compiled = plugin.compile(model := Program(forward, data(5)), [profile((1, 5), (3, 5), (6, 5))])
    assert trt_collectives.explain(compiled).in_pytorch == {}
    for rows in (1, 6):
        plugin.compare(compiled, model, data(rows, 5))


def test_splits_of_a_dynamic_size_stay_in_the_engine(plugin):
    def forward(x):
        y, rows = all_reduce(x), x.shape[0]
        return *y.chunk(2), *y.split([2, rows - 2]), *torch.cat([y, x]).split(rows), torch.cat([x, y]).chunk(2)[-1]

    dynamic = [{0: torch.export.Dim.DYNAMIC(min=4, max=9)}]
    program = trt_collectives.export(model := Program(forward), [data(7, 3)], dynamic_shapes=dynamic)
    compiled = plugin.compile(program, [profile((4, 3), (7, 3), (9, 3))])
    assert trt_collectives.explain(compiled).in_pytorch == {}
    for rows in (4, 7, 9):
        plugin.compare(compiled, model, data(rows, 3), orders=1)


def test_a_write_to_every_other_element_needs_no_scatter(plugin):
    def forward(x):
        y = torch.empty_like(total := all_reduce(x))
        y[..., 0::2], y[..., 1::2] = total[..., :2], total[..., 2:].half()
        y[:, 2::3] = x[:, :2]
        return y

    compiled = plugin.compile(model := Program(forward), [profile((1, 6, 4), (2, 6, 4), (5, 6, 4))])
    for rows in (1, 5):
        plugin.compare(compiled, model, data(rows, 6, 4), orders=1)
    for engine in () if HAS_GPU else engines_of(compiled):
        assert "SCATTER" not in {step.kind for step in engine.executor.steps}
