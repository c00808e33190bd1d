"""Small helpers for writing distributed test programs."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import trt_collectives
from trt_collectives.graph import queries, sites
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context

functional = torch.ops._c10d_functional
wait = functional.wait_tensor


class Program(torch.nn.Module):
    """A function as a module. Its weights come after its inputs."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(weights).requires_grad_(False)

    def forward(self, x, y=None):
        return self.function(*([x] if y is None else [x, y]), *self.weights)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size()


def name(group=None):
    return (group or dist.group.WORLD).group_name


def all_reduce(x, op="sum", group=None):
    return wait(functional.all_reduce(x, op, name(group)))


def all_gather(x, group=None):
    return wait(functional.all_gather_into_tensor(x.contiguous(), dist.get_world_size(group), name(group)))


def reduce_scatter(x, op="sum", group=None):
    return wait(functional.reduce_scatter_tensor(x.contiguous(), op, dist.get_world_size(group), name(group)))


def all_to_all(x, recv=None, send=None, group=None):
    even = [x.shape[0] // dist.get_world_size(group)] * dist.get_world_size(group)
    return wait(functional.all_to_all_single(x.contiguous(), recv or even, send or even, name(group)))


def broadcast(x, root=0, group=None):
    return wait(functional.broadcast(x, root, name(group)))


def reduce_ranks(reduction, inputs):
    """The reduction as torch and NCCL define it, computed with no collective."""
    dtype, stacked = inputs[0].dtype, torch.stack([x.double() if x.is_floating_point() else x.long() for x in inputs])
    if reduction == "avg":
        total = stacked.sum(0)
        average = (
            total / len(inputs) if dtype.is_floating_point else total.to(dtype).div(len(inputs), rounding_mode="trunc")
        )
        return average.to(dtype)
    functions = {"sum": torch.sum, "prod": torch.prod, "product": torch.prod, "min": torch.amin, "max": torch.amax}
    return functions[reduction](stacked, 0).to(dtype)


@functools.cache
def group_of(*ranks):
    """Every rank must ask for the same groups in the same order."""
    return dist.new_group(list(ranks), sort_ranks=False)


def grid():
    """This rank's row and column in a 2x2 mesh."""
    rows, columns = [group_of(0, 1), group_of(2, 3)], [group_of(0, 2), group_of(1, 3)]
    return rows[rank() // 2], columns[rank() % 2]


def data(*shape, of_rank=None, seed=0):
    """Values that differ on each rank, and that any rank can compute."""
    generator = torch.Generator().manual_seed(1000 * seed + (rank() if of_rank is None else of_rank))
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def clones(tensors):
    """Copies with the same strides."""
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x) for x in tensors]


def assert_same(actual, expected):
    expected = tree_map_only(AsyncCollectiveTensor, lambda x: x.wait(), expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def trace(function, *inputs, mode="fake"):
    # make_fx would count parameters with defaults, too.
    exact = [lambda x: function(x), lambda x, y: function(x, y), lambda x, y, z: function(x, y, z)][len(inputs) - 1]
    return make_fx(exact, tracing_mode=mode, _allow_non_fake_inputs=True, record_stack_traces=True)(*clones(inputs))


def lower_export(function, *inputs, dynamic_shapes=None, **options):
    model = function if isinstance(function, torch.nn.Module) else Program(function)
    return trt_collectives.lower(
        trt_collectives.export(model, clones(inputs), dynamic_shapes=dynamic_shapes), **options
    )


def assert_like_eager(module, function, *inputs):
    """Compares results, and what became of the inputs."""
    expected_inputs, actual_inputs = clones(inputs), clones(inputs)
    expected = function(*expected_inputs)
    assert_same(module(*actual_inputs), expected)
    assert_same(actual_inputs, expected_inputs)


def kinds(module):
    return [site.call.kind.name for site in sites.issued(module.graph)]


def op_names(module):
    return [name for node in queries.all_nodes(module) if (name := queries.name_of(node))]


def run_passes(module, *passes, target=None, **options):
    """Runs the passes, and checks that they leave right metadata and that a second run changes nothing."""
    context = Context(trt_collectives.Options(**options), **{"target": target} if target else {})
    pipeline.run(passes, module, context)
    pipeline.recompile(module)
    once = module.code
    pipeline.run(
        [each for each in passes if each.name != "unorder"],
        module,
        Context(context.options, context.target),
    )
    pipeline.recompile(module)
    assert module.code == once
    assert_metadata_is_right(module)
    return {outcome.name: outcome for outcome in context.outcomes}


def _example_of(number):
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def _layout(value):
    if isinstance(value, list | tuple):
        return list(map(_layout, value))
    if not isinstance(value, torch.Tensor):
        return _example_of(value)
    sizes, strides = (list(map(_example_of, numbers)) for numbers in (value.shape, value.stride()))
    # A stride means nothing where no step is taken along it.
    return value.dtype, sizes, [stride for size, stride in zip(sizes, strides, strict=True) if size > 1 and all(sizes)]


def assert_metadata_is_right(module):
    """Compares what each node records with a run of the whole graph that knows only its inputs."""

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return _example_of(value)
        sizes, strides = (list(map(_example_of, numbers)) for numbers in (value.shape, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)

    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [fresh(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")]
        interpreter.run(*inputs, enable_io_processing=False)
    for node in module.graph.nodes:
        recorded = node.meta.get("val")
        if node.op == "call_function" and isinstance(recorded, torch.Tensor | list):
            assert _layout(recorded) == _layout(interpreter.env[node]), node
        if sites.is_site(node):
            assert recorded is not None


@contextlib.contextmanager
def fake_world(world_size, own_rank=0):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=own_rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        group_of.cache_clear()
        dist.destroy_process_group()


def slow_but_for(kept, cases):
    """The parameters of a sweep, of which ``make test`` runs one."""
    return [each if each == kept else pytest.param(each, marks=pytest.mark.slow) for each in cases]
