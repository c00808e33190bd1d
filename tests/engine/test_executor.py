"""The network executor takes the liberties that the other tests rely on."""

import pytest
import torch
import torch.distributed as dist

from tests.support import fake_gpu
from tests.support.collective_layers import Guarded
from tests.support.compiler import engines_of, needs_fake_gpu, profile
from tests.support.programs import Program, all_reduce, data, rank, size

pytestmark = [needs_fake_gpu, pytest.mark.ranks(2), pytest.mark.slow]


def executor_of(compiled):
    [engine] = engines_of(compiled)
    return engine.executor


def test_only_one_rank_enqueues_during_the_build(plugin):
    before = fake_gpu.get("cudaMemsetAsync")
    plugin.compile(Program(all_reduce), [data(4)], connect=False)
    assert fake_gpu.get("cudaMemsetAsync") - before == (rank() == 0)


def test_identical_layers_are_merged_and_others_are_not(plugin):
    compiled = plugin.check(
        Program(lambda x: all_reduce((x * 2).sin() + (x * 2).sin() + (x * 2).cos() + (x * 3).sin())), data(4)
    )
    assert [step.kind for step in executor_of(compiled).steps].count("UNARY") == 3


def test_dead_layers_are_dropped(plugin, monkeypatch):
    from trt_collectives.converters.layers import Layers, trt

    def with_a_dead_layer(layers, tensor, stock=Layers.token_after):
        layers.network.add_unary(tensor, trt.UnaryOperation.SIN)
        return stock(layers, tensor)

    monkeypatch.setattr(Layers, "token_after", with_a_dead_layer)
    compiled = plugin.check(Program(lambda x: all_reduce(x).cos()), data(4))
    assert [step.kind for step in executor_of(compiled).steps].count("UNARY") == 1


def test_independent_layers_run_in_another_order_on_each_rank(plugin):
    executor = executor_of(plugin.compile(Program(lambda x: all_reduce(sum(x * i for i in range(2, 9)))), [data(4)]))
    orders = [None] * size()
    dist.all_gather_object(orders, [executor.steps.index(step) for step in executor.order])
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1])


def test_a_buffer_is_spoiled_after_its_last_reader(plugin):
    compiled, read = plugin.compile(Program(lambda x: all_reduce(x * 2).sin()), [data(4)]), []
    [sine] = [step for step in executor_of(compiled).steps if step.kind == "UNARY"]
    sine.function = lambda x: read.append(x) or x.sin()
    result = compiled(torch.ones(4))
    assert result.equal(torch.full((4,), 4.0).sin()) and (read[0] > 1e30).all()


def test_a_write_past_an_output_is_noticed(plugin, monkeypatch):
    compiled = plugin.compile(Program(all_reduce), [data(4)])
    [layer] = executor_of(compiled).plugins()
    monkeypatch.setattr(layer, "allocate", lambda _: [Guarded([3], torch.float32), Guarded([1], torch.float32)])
    with pytest.raises(AssertionError, match="wrote outside its buffer"):
        compiled(data(4))


def test_a_plugin_that_misstates_a_shape_is_noticed(plugin):
    compiled = plugin.compile(Program(all_reduce), [data(4)])
    [layer] = executor_of(compiled).plugins()
    layer.shapes[0] = [[("constant", 5, 0)]]
    with pytest.raises(AssertionError, match="misstates its outputs"):
        compiled(data(4))


def test_the_context_refuses_a_shape_outside_the_profile_and_a_null_output(plugin):
    [module] = engines_of(plugin.compile(Program(all_reduce), [profile((2,), (4,), (6,))]))
    context, [name], x = module.engine.context, module.input_binding_names, data(4)
    assert [context.set_input_shape(name, (size,)) for size in (1, 7, 4)] == [False, False, True]
    context.set_tensor_address(name, x.data_ptr())
    for output in module.output_binding_names:
        context.set_tensor_address(output, 0)
    assert not context.execute_async_v3(0)


def test_an_unknown_kind_of_layer_is_an_error(plugin):
    with pytest.raises(NotImplementedError, match="does not know POOLING layers"):
        plugin.compile(Program(lambda x: all_reduce(torch.max_pool2d(x, 2))), [data(1, 1, 4, 4)])
