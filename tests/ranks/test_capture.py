"""DTensor models, exported and lowered, against eager PyTorch."""

import copy
import io

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import trt_collectives
from tests.support import models
from tests.support.programs import Program, assert_like_eager, data, kinds, lower_export, op_names, size

LENGTH = ({1: torch.export.Dim("length", min=2, max=64)},)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("parallelize", [models.tensor_parallel, models.sequence_parallel])
@pytest.mark.stock_export
def test_parallel_styles_with_dynamic_shapes(parallelize):
    block = parallelize(models.Block(), models.mesh())
    before = dict(block.named_parameters())
    program = trt_collectives.export(block, (data(2, 3, 12),), dynamic_shapes=LENGTH)

    assert all(block.get_parameter(name) is value for name, value in before.items())
    assert program.state_dict.keys() == before.keys()
    assert program.state_dict["up.weight"].shape == (24 // size(), 12)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_like_eager(trt_collectives.lower(torch.export.load(file)), block, data(2, 5, 12, of_rank=0))


@pytest.mark.ranks(2, 4)
def test_a_vocabulary_in_uneven_shards():
    model, ids = models.vocabulary_parallel(models.mesh()), torch.arange(23).repeat(2, 1)
    lowered = lower_export(model, ids[:, :4].contiguous(), dynamic_shapes=LENGTH)
    assert "aten::index_put" not in op_names(lowered)
    assert_like_eager(lowered, model, ids)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(2, 8, 3), (1, 8, 3), (2, 7, 3), (2, 5, 3)], ids=str)
def test_redistribution_with_even_and_uneven_shards(shape):
    def forward(x):
        sharded = DTensor.from_local(x, models.mesh(), [Partial()]).redistribute(placements=[Shard(1)])
        return sharded.to_local() + 1, sharded.sin().full_tensor()

    models.mesh()
    lowered = lower_export(forward, data(*shape))
    assert kinds(lowered) == ["reduce_scatter", "all_gather"] and "aten::cat" not in op_names(lowered)
    assert_like_eager(lowered, forward, data(*shape))


@pytest.mark.ranks(4)
def test_a_weight_sharded_over_a_two_dimensional_mesh():
    mesh = models.mesh("cpu", (2, 2))
    weight = distribute_tensor(data(6, 8, of_rank=0), mesh, [Shard(0), Shard(1)])
    model = Program(lambda x, w: (DTensor.from_local(x, mesh, [Replicate()] * 2) @ w).full_tensor(), weight)
    assert_like_eager(lower_export(model, data(3, 6, of_rank=0)), model, data(3, 6, of_rank=0))


@pytest.mark.ranks(2)
def test_a_program_that_torch_exported_itself():
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    torch.utils._pytree.register_constant(DTensorSpec)
    block = models.tensor_parallel(models.Block(), models.mesh())
    program = torch.export.export(copy.copy(block), (data(2, 12),))
    assert_like_eager(trt_collectives.lower(program), block, data(2, 12, of_rank=0))


@pytest.mark.ranks(2)
def test_a_group_that_is_looked_up_in_a_mesh():
    graph = torch.fx.Graph()
    x, mesh = graph.placeholder("x"), graph.get_attr("mesh")
    group = graph.call_function(torch.ops._dtensor.mesh_get_process_group.default, (mesh, 0))
    graph.output(graph.call_function(torch.ops._c10d_functional.all_reduce.default, (x, "sum", group)))
    lowered = trt_collectives.lower(torch.fx.GraphModule({"mesh": models.mesh()}, graph))
    assert lowered(torch.ones(1)).item() == 2 and not hasattr(lowered, "mesh")
