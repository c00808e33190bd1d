"""The contenders that share a job. Each function takes a Worker, sets its team up, and returns the contenders."""

import functools

import torch

from tests.gpu.check import lineup
from tests.gpu.check.measure import Contender
from tests.gpu.check.problem import EPSILON

PRODUCT_MAILBOX_BYTES = 16 << 20


def epilogue(worker):
    # A graph may give a memcpy to the copy engines, which can be slower than a kernel, and so flatter ours.
    return [
        Contender(lineup.EPILOGUE, worker.shim.epilogue),
        Contender(lineup.ADD_AND_NORM, lambda problem: problem.add_and_norm(problem.input)),
        Contender(lineup.MEMCPY, lambda problem: problem.results.copy_(problem.operands), is_copy=True),
        Contender(
            lineup.COPY_KERNEL, lambda problem: torch.mul(problem.operands, 1, out=problem.results), is_copy=True
        ),
    ]


def variants(worker):
    return [
        Contender(name, functools.partial(worker.shim.kernel, is_two_shot=is_two_shot, clears_by_store=by_store))
        for name, (is_two_shot, by_store) in lineup.VARIANTS.items()
    ]


def room_for_variants(worker):
    """Two buffers, each with a message from every rank, and room for two-shot's rounding."""
    return 2 * (worker.ranks + 1) * worker.most_elements * lineup.ELEMENT_BYTES


def streams(worker):
    worker.streams = dict(enumerate(worker.shim.share_device(worker.ranks, room_for_variants(worker))))
    return variants(worker)


def connect(worker):
    identifier = worker.gather(worker.shim.unique_id() if worker.rank == 0 else None)[0]
    worker.shim.connect(worker.rank, worker.ranks, identifier)


def fused(worker):
    connect(worker)
    has_mailboxes = worker.shim.reserve_mailboxes(PRODUCT_MAILBOX_BYTES, room_for_variants(worker))
    if not has_mailboxes:
        print("FALLBACK: the group has no peer memory, so NCCL and the epilogue ran instead")
    return [Contender(lineup.FUSED, worker.shim.all_reduce), *(variants(worker) if has_mailboxes else [])]


def nccl_then_torch(worker, problem):
    """Through the core, since torch's all_reduce works in place and would need a copy for each call."""
    total, _ = worker.shim.all_reduce(problem, has_epilogue=False)
    worker.device.hand_over_to_torch()
    return problem.add_and_norm(total)


def nccl(worker):
    connect(worker)
    return [
        Contender(lineup.NCCL, functools.partial(nccl_then_torch, worker)),
        Contender(lineup.NCCL_AND_EPILOGUE, worker.shim.all_reduce),
    ]


def nccl_no_window(worker):
    connect(worker)
    return [Contender(lineup.NCCL_NO_WINDOW, functools.partial(nccl_then_torch, worker))]


def torch_symmetric(worker):
    from torch.distributed import _symmetric_memory as symmetric_memory

    group_name = torch.distributed.group.WORLD.group_name
    memory = symmetric_memory.empty(worker.most_elements, dtype=torch.bfloat16, device=worker.device.torch_device)
    symmetric_memory.rendezvous(memory, group_name)

    # Its best case, in which the layer before has written straight into symmetric memory.
    def adopt(problem):
        problem.input = memory[: problem.input.numel()].view_as(problem.input)

    def one_shot(problem):
        total = torch.ops.symm_mem.one_shot_all_reduce_out(problem.input, "sum", group_name, problem.output)
        return problem.add_and_norm(total)

    # In place it has one barrier fewer than with an output.
    def two_shot(problem):
        return problem.add_and_norm(torch.ops.symm_mem.two_shot_all_reduce_(problem.input, "sum", group_name))

    return [
        Contender(lineup.TORCH_ONE_SHOT, one_shot, adopt),
        Contender(lineup.TORCH_TWO_SHOT, two_shot, adopt, overwrites_operands=True),
    ]


def vllm(worker):
    from vllm import _custom_ops as ops
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

    communicator = CustomAllreduce(group=torch.distributed.group.WORLD, device=worker.device.torch_device)
    if communicator.disabled:
        raise RuntimeError("vLLM has disabled its custom all-reduce for these GPUs")

    def call(problem):
        total = communicator.custom_all_reduce(problem.input)
        if total is None:
            raise RuntimeError(f"vLLM's custom all-reduce declines {list(problem.input.shape)}")
        ops.fused_add_rms_norm(total, problem.residual, problem.weight, EPSILON)
        return total, problem.residual

    # vLLM knows a graph's inputs by their addresses for good, so these must never be freed and used again.
    inputs = []

    def adopt(problem):
        inputs.append(problem.input)

    return [Contender(lineup.VLLM, call, adopt, communicator.capture, overwrites_operands=True)]


def flashinfer(worker):
    from flashinfer import comm
    from flashinfer.comm.mnnvl import TorchDistBackend

    @functools.cache
    def workspace(width):
        return comm.create_allreduce_fusion_workspace(
            backend="auto",
            world_size=worker.ranks,
            rank=worker.rank,
            max_token_num=max(tokens for tokens, _ in worker.sizes),
            hidden_dim=width,
            dtype=torch.bfloat16,
            comm_backend=TorchDistBackend(),
        )

    def call(problem):
        comm.allreduce_fusion(
            input=problem.input,
            workspace=workspace(problem.input.shape[1]),
            pattern=comm.AllReduceFusionPattern.kARResidualRMSNorm,
            launch_with_pdl=True,
            residual_in=problem.residual,
            residual_out=problem.kept,
            norm_out=problem.output,
            rms_gamma=problem.weight,
            rms_eps=EPSILON,
        )
        return problem.output, problem.kept

    return [Contender(lineup.FLASHINFER, call, adopt=lambda problem: workspace(problem.input.shape[1]))]


TEAMS = {
    team.__name__: team for team in (epilogue, streams, fused, nccl, nccl_no_window, torch_symmetric, vllm, flashinfer)
}
