"""Each rank has a part of the sequence. The next block of keys and values travels while this one is attended to.

mpirun -n 2 python examples/ring_attention.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from compile_and_compare import compile_and_compare

import trt_collectives


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and its log-sum-exp, which only torch's kernels themselves give."""
    if query.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    output, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)
    return output, sums[..., : query.shape[2]]


class RingAttention(torch.nn.Module):
    def forward(self, query_key_value: torch.Tensor) -> torch.Tensor:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        query, block = query_key_value[0], query_key_value[1:]
        parts = []
        for _ in range(ranks - 1):
            arriving = torch.empty_like(block)
            send = dist.P2POp(dist.isend, block, (rank + 1) % ranks)
            works = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, arriving, (rank - 1) % ranks)])
            parts.append(attend(query, block[0], block[1]))
            for work in works:
                work.wait()
            block = arriving
        outputs, sums = map(torch.stack, zip(*parts, attend(query, block[0], block[1]), strict=True))
        return (outputs * sums.softmax(0).unsqueeze(-1)).sum(0)


device = trt_collectives.init_distributed()
torch.manual_seed(0)
whole = torch.randn(3, 1, 4, 512 * dist.get_world_size(), 64).to(device)
own, expected = (x.split(512, -2)[dist.get_rank()] for x in (whole, F.scaled_dot_product_attention(*whole)))
compile_and_compare(RingAttention(), own.contiguous(), expected=expected, overlap=True)
trt_collectives.disconnect()
dist.destroy_process_group()
