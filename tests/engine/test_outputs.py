"""A compiled module returns what its model does, whatever an engine can."""

import pytest
import torch

from tests.support.compiler import Compiler, engines_of, profile
from tests.support.programs import Program, all_gather, all_reduce, assert_same, data, reduce_scatter

pytestmark = pytest.mark.ranks(2)


def twice(copy):
    return lambda x: ((y := all_reduce(x * 2)), copy(y))


RETURNS = {
    "complex": lambda x: torch.view_as_complex(all_reduce(x * 2)),
    "complex among others": lambda x: (x.sin(), torch.view_as_complex(all_reduce(x * 2)) * 2, None),
    "0-d": lambda x: all_reduce(x.sum()),
    "0-d after arithmetic": lambda x: (all_reduce(x).sum() * 2 + 1, all_reduce(x.mean()) / 2),
    "None and numbers": lambda x: (None, all_reduce(x * 2), {"count": 3, "mask": None, "scale": 0.5}),
    "only None": lambda x: [x.add_(all_reduce(x * 2)), None][1],
    "None before a written input": lambda x: (None, x.add_(all_reduce(x * 2))),
    "a clone": twice(torch.clone),
    "a cast to the same type": twice(lambda y: y.to(torch.float32, copy=True)),
    "the same tensor": twice(lambda y: y),
    "an input and its clone": lambda x: (x, x.clone(), all_reduce(x * 2)),
}


@pytest.mark.parametrize("emitter", ["plugin", "native"])
@pytest.mark.parametrize("name", RETURNS)
def test_outputs_are_as_written(emitter, name):
    Compiler(backend=emitter).check(Program(RETURNS[name]), data(4, 2), engines=None)


@pytest.mark.stock_export
def test_such_outputs_are_saved_and_loaded(plugin, tmp_path):
    import torch_tensorrt

    model, x, path = Program(RETURNS["complex among others"]), data(4, 2), str(tmp_path / "model.pt2")
    compiled = plugin.compile(model, [x], engines=None)
    with pytest.raises(ValueError, match="cannot save a module that returns None"):
        torch_tensorrt.save(compiled, path, retrace=False)
    torch_tensorrt.save(compiled, path, arg_inputs=[x])
    plugin.compare(torch_tensorrt.load(path).module(), model, x, orders=1)


@pytest.mark.quick
def test_a_clone_has_memory_of_its_own(plugin):
    first, second = plugin.compile(Program(twice(torch.clone)), [data(4)])(data(4))
    assert first.data_ptr() != second.data_ptr()


def test_a_complex_input_is_written(plugin):
    model = Program(lambda z: z.mul_(torch.view_as_complex(all_reduce(torch.view_as_real(z) * 2))).real + 1)
    plugin.check(model, torch.view_as_complex(data(4, 2)), engines=None)


@pytest.mark.parametrize("emitter", ["plugin", "native"])
def test_an_output_that_is_empty_for_some_inputs(emitter):
    compiler, model = Compiler(backend=emitter), Program(lambda x: ((y := all_reduce(x * 2)), y[2:] + 1))
    compiled = compiler.compile(model, [profile((2, 3), (5, 3), (8, 3))])
    for rows in (5, 2, 3):
        assert_same(compiled(data(rows, 3)), model(data(rows, 3)))


@pytest.mark.parametrize("collective", [all_gather, reduce_scatter])
def test_outputs_that_cannot_be_empty_need_no_allocator(plugin, collective):
    """With one, Torch-TensorRT refuses CUDA graphs."""
    [engine] = engines_of(plugin.compile(Program(lambda x: collective(x * 2)), [profile((2, 3), (4, 3), (8, 3))]))
    assert not engine.requires_output_allocator
