"""What cannot be captured or lowered gets an error that names it and says what to do."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import broadcast_object_list
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

import trt_collectives
from tests.support import models
from tests.support.programs import (
    Program,
    all_reduce,
    data,
    fake_world,
    functional,
    kinds,
    lower_export,
    reduce_scatter,
    trace,
)
from trt_collectives import CaptureError, CollectiveError
from trt_collectives.graph import queries

HERE = r"at .*test_refusals.py:\d+: "
OBJECTS = ".*Python objects outside forward"
THREAD = r"at .*test_refusals.py:\d+ runs on the thread .* Call it on the thread of forward"
GLOBAL = torch.zeros(16)


def on_a_thread(function):
    """As with a bare thread, an error there is not passed on."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function)


def swallows_the_refusal(x):
    with contextlib.suppress(RuntimeError):
        dist.all_gather_object([None] * 4, 1)
    return x + 1


def assigns_data_before_a_branch(x):
    y = x * 2
    y.data = x * 3
    return torch.cond(x.sum() > 0, lambda y: all_reduce(y), lambda y: all_reduce(y, "max"), (y,))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: dist.send(x, 9), f"send {HERE}give either dst or group_dst"),
        (lambda x: dist.send(x, dist.get_rank()), r"test_refusals.py:\d+ is from this rank to itself"),
        (lambda x: dist.irecv(x), f"irecv {HERE}.*name the sender"),
        (lambda x: dist.irecv(x, 2).is_completed(), f"Work.is_completed {HERE}"),
        (lambda x: dist.scatter(x, [x] * 3, src=dist.get_rank()), f"scatter {HERE}the list has 3 tensors"),
        (lambda x: dist.gather(x, [x] * 4, dst=2), f"gather {HERE}only the root passes a list"),
        (lambda x: dist.all_reduce(x, async_op=True).is_completed(), f"Work.is_completed {HERE}"),
        (lambda x: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)), f"all_reduce {HERE}.*scale the tensor"),
        (lambda x: dist.broadcast(x, src=9), f"broadcast {HERE}give either src or group_src"),
        (lambda x: dist.all_gather([x], x), f"all_gather {HERE}the list has 1 tensors, but the group has 4"),
        (lambda x: dist.group.WORLD.recv_anysource([x], 0), f"ProcessGroup.recv_anysource {HERE}.*name the sender"),
        (lambda x: dist.all_gather_object([None] * 4, 1), f"all_gather_object {HERE}{OBJECTS}"),
        (lambda x: dist.gather_object(1, dst=1), f"gather_object {HERE}{OBJECTS}"),
        (lambda x: broadcast_object_list([1], 1, device=x.device), f"broadcast_object_list {HERE}{OBJECTS}"),
        (lambda x: dist.scatter_object_list([1], src=1), f"scatter_object_list {HERE}{OBJECTS}"),
        (lambda x: dist.send_object_list([all_reduce(x)], 1), f"send_object_list {HERE}{OBJECTS}"),
        (lambda x: dist.recv_object_list([1], 1), f"recv_object_list {HERE}{OBJECTS}"),
        (lambda x: dist.monitored_barrier(), f"monitored_barrier {HERE}.*outside forward"),
        (swallows_the_refusal, f"all_gather_object {HERE}"),
        (lambda x: on_a_thread(lambda: dist.all_reduce(x)), f"allreduce {THREAD}"),
        (lambda x: on_a_thread(lambda: dist.all_reduce(torch.ones(1))), f"allreduce {THREAD}"),
        (lambda x: on_a_thread(lambda: all_reduce(x)), "all_reduce.* runs on the thread"),
        (lambda x: (all_reduce(x), on_a_thread(lambda: x.add_(1))), f"add_.Tensor {THREAD}"),
        (lambda x: setattr(x * 2, "data", all_reduce(x)), f"assignment to .data {HERE}.*use copy_"),
        (assigns_data_before_a_branch, f"assignment to .data {HERE}"),
        (lambda x: dist.all_gather_single(GLOBAL, x), "write at .*test_refusals.py:.* register it as a buffer"),
    ],
)
def test_export(world, function, message):
    with pytest.raises(CaptureError, match=message):
        trt_collectives.export(Program(function), (data(4),))
    assert torch._C._len_torch_function_stack() == 0


def test_an_older_thread_may_communicate_but_not_with_traced_tensors(world):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def heartbeat(x):
            pool.submit(lambda: dist.all_reduce(torch.ones(1))).result()
            return all_reduce(x)

        assert kinds(lower_export(heartbeat, data(4))) == ["all_reduce"]
        with pytest.raises(CaptureError, match=THREAD):
            lower_export(lambda x: pool.submit(lambda: dist.all_reduce(x)).exception(), data(4))


def test_fully_shard_and_dtensors_at_the_boundary(world):
    mesh = models.mesh.__wrapped__()
    with pytest.raises(CaptureError, match=r"uses fully_shard.*full_tensor\(\)"):
        trt_collectives.export(fully_shard(torch.nn.Linear(4, 4), mesh=mesh), (data(4),))
    with pytest.raises(CaptureError, match="outputs include a DTensor"):
        trt_collectives.export(Program(lambda x: DTensor.from_local(x, mesh, [Replicate()]) + 1), (data(4),))
    with pytest.raises(CaptureError, match="inputs include a DTensor"):
        trt_collectives.export(Program(torch.sin), (DTensor.from_local(data(4), mesh, [Replicate()]),))


def raw_all_reduce():
    # make_fx records only the frames that have this name.
    def forward(x):
        dist.all_reduce(x)
        return x.sin()

    module = trace(forward, data(4))
    [node] = [node for node in module.graph.nodes if queries.name_of(node) == "c10d::allreduce_"]
    return module, node


def test_a_work_handle_that_is_used(world):
    module, node = raw_all_reduce()
    module.graph.output_node().args = (list(node.users)[-1],)
    with pytest.raises(CaptureError, match=f"c10d::allreduce_ {HERE}its Work handle is used"):
        trt_collectives.lower(module)


def test_a_reduce_op_that_is_not_constant(world):
    module, node = raw_all_reduce()
    with module.graph.inserting_before():
        node.update_arg(2, module.graph.placeholder("op"))
    with pytest.raises(CaptureError, match=f"c10d::allreduce_ {HERE}its reduce op is not a constant"):
        trt_collectives.lower(module)


def test_a_receive_from_any_source_in_a_graph(world):
    def forward(x):
        dist.irecv(x)

    with pytest.raises(CaptureError, match=f"c10d::recv_any_source_ {HERE}.*name the sender"):
        trt_collectives.lower(trace(forward, data(4)))


def test_a_group_name_from_another_job():
    module = trace(lambda x: functional.all_reduce(x, "sum", "17"), data(4))
    with (
        fake_world(2),
        pytest.raises(CaptureError, match=r"'17' does not exist in this process.*trt_collectives.export"),
    ):
        trt_collectives.lower(module)


@pytest.mark.stock_export
def test_a_model_without_collectives_is_captured_as_stock_captures_it(world):
    def forward(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.nn.functional.linear(x, x).relu_(),))

    ours, stock = (export(Program(forward), (data(4, 4),)) for export in (trt_collectives.export, torch.export.export))
    assert str(ours.graph) == str(stock.graph) and "relu_" in str(ours.graph)


def test_wrong_arguments(world):
    program = trt_collectives.export(Program(all_reduce), (data(4),))
    for call, message in (
        (lambda: trt_collectives.lower(Program(all_reduce)), "capture a model with trt_collectives.export"),
        (lambda: trt_collectives.export(Program(all_reduce), data(4)), "args must be a tuple"),
        (lambda: trt_collectives.explain(Program(all_reduce)), "expected the result of export"),
        (lambda: trt_collectives.connect(program), r"program.module\(\)"),
        (lambda: trt_collectives.connect(program.module(), groups={0: dist.group.WORLD}), "tuples of ranks"),
    ):
        with pytest.raises(TypeError, match=message):
            call()


def test_eager_bodies_check_their_sizes_and_their_job():
    with fake_world(4):
        lowered = lower_export(reduce_scatter, data(8), dynamic_shapes=({0: torch.export.Dim("rows", min=8, max=64)},))
        with pytest.raises(CollectiveError, match="needs rows that 4 ranks divide"):
            lowered(data(9))
        with pytest.raises(CollectiveError, match="size 9, which 4 ranks do not divide"):
            trt_collectives.lower(trace(lambda x: reduce_scatter(x), data(8)))(data(9))
    with pytest.raises(CollectiveError, match="not initialized"):
        lowered(data(8))
    with (
        fake_world(2),
        pytest.raises(CollectiveError, match=r"compiled for ranks \[0, 1, 2, 3\], but this is rank 0 of 2"),
    ):
        lowered(data(8))
