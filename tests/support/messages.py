"""Programs that send and receive, or call a collective with a root. Each takes a matrix."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import permute_tensor

from tests.support.programs import all_reduce, group_of, rank, size


def neighbours():
    return (rank() - 1) % size(), (rank() + 1) % size()


def wait_for(works):
    for work in works:
        work.wait()


def chain(x):
    """The first rank only sends."""
    if rank() > 0:
        earlier = torch.empty_like(x)
        assert dist.recv(earlier, rank() - 1) == rank() - 1
        x = x + earlier
    if rank() == size() - 1:
        return x.sin()
    dist.send(x * 2, rank() + 1)
    return None


def shifted(*tensors):
    """Starts them on their way round the ring. Returns the buffers that they come into, and the works."""
    before, after = neighbours()
    buffers = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
    ops = [dist.P2POp(dist.isend, x.contiguous(), after) for x in tensors]
    return buffers, dist.batch_isend_irecv(ops + [dist.P2POp(dist.irecv, x, before) for x in buffers])


def batched_ring(x):
    (first, second), works = shifted(x * 2, x.t())
    y = x.sin()
    wait_for(works)
    return first + y, second * 3


def ring_of_single_calls(x):
    before, after = neighbours()
    buffer, work = x.new_empty(x.shape), dist.isend(x * 2, after)
    dist.recv(buffer, before)
    work.wait()
    return buffer + 1


def halo(x):
    """The ends have one neighbour, and rank 0 uses no batch."""
    padded = torch.cat([x[:1] * 0, x, x[:1] * 0])
    ops = []
    for peer, inner, outer in ((rank() - 1, 1, 0), (rank() + 1, -2, -1)):
        if 0 <= peer < size():
            ops += [dist.P2POp(dist.isend, padded[inner], peer), dist.P2POp(dist.irecv, padded[outer], peer)]
    if rank() == 0:
        dist.send(padded[-2], 1)
        dist.recv(padded[-1], 1)
    else:
        wait_for(dist.batch_isend_irecv(ops))
    return padded[2:] - padded[:-2]


def ahead_of_time(x):
    """Rank 1 asks for both pieces at once, and answers the first before the second is sent."""
    first, second = torch.empty_like(x), torch.empty_like(x)
    if rank() == 0:
        dist.send(x + 1, 1)
        dist.recv(first, 1)
        dist.send(first * x, 1)
    elif rank() == 1:
        early, late = dist.irecv(first, 0), dist.irecv(second, 0)
        early.wait()
        dist.send(first.cos(), 0)
        late.wait()
        x = second
    return all_reduce(x * 2)


def across_a_collective(x):
    before, after = neighbours()
    buffer = torch.empty_like(x)
    works = [dist.irecv(buffer, before, tag=3), dist.isend(x * 2, after, tag=3)]
    y = all_reduce(x + 1)
    wait_for(works)
    return y * buffer


def one_way_across_a_collective(x):
    buffer = x * 3
    works = [dist.isend(x * 2, 1)] if rank() == 0 else [dist.irecv(buffer, 0)] if rank() == 1 else []
    dist.all_reduce(y := x + 1)
    wait_for(works)
    return y * buffer


def open_across_a_gather(x):
    early, pieces = x * 3, [torch.empty_like(x) for _ in range(size())] if rank() == 0 else None
    works = [dist.irecv(early, 1)] if rank() == 0 else []
    if rank() == 1:
        dist.send(x * 100, 0)
    dist.gather(x + 1, pieces, dst=0)
    wait_for(works)
    return early - (pieces[1] if pieces else 1)


def on_a_reversed_group(x):
    group, y = group_of(*reversed(range(size()))), x * 2
    if rank() == size() - 1:
        dist.send(y, group=group, group_dst=size() - 1)
    elif rank() == 0:
        group.recv([y], 0, 0).wait()
    return all_reduce(y)


def into_an_input(x):
    dist.recv(x, 0) if rank() == 1 else dist.send(x + 1, 1) if rank() == 0 else None
    return all_reduce(x * 2)


def of_many_types(x):
    tensors = [x > 0, (x * 9).long(), x.half(), x.sum(), x[:0]]
    buffers, works = shifted(*tensors)
    wait_for(works)
    return [each + each for each in buffers[1:]], ~buffers[0]


def reduces(x):
    y, z = x * 2, x + 1
    dist.reduce(y, size() - 1, dist.ReduceOp.MAX)
    dist.reduce(z, group_dst=0, async_op=True).wait()
    # gloo leaves partial results on the other ranks.
    return x + (y if rank() == size() - 1 else z if rank() == 0 else 1)


def gathers_and_scatters(x):
    pieces, mine = [torch.empty_like(x) for _ in range(size())] if rank() == 1 else None, torch.empty_like(x)
    dist.gather(x * 2, pieces, dst=1)
    dist.scatter(mine, pieces and [piece + 1 for piece in reversed(pieces)], src=1)
    return mine * 3


def into_parts_of_a_buffer(x):
    (before, after), both = neighbours(), x.new_empty(2, *x.shape)
    both[0] = x.cos()
    wait_for(dist.batch_isend_irecv([dist.P2POp(dist.isend, x * 2, after), dist.P2POp(dist.irecv, both[1], before)]))
    return both * 3


def permuted(x):
    """Rank r's tensor goes to rank r + 1."""
    return permute_tensor(x.flatten(), [(r + 1) % size() for r in range(size())], dist.group.WORLD).view(x.shape)


PROGRAMS = [
    chain,
    batched_ring,
    ring_of_single_calls,
    halo,
    ahead_of_time,
    across_a_collective,
    one_way_across_a_collective,
    open_across_a_gather,
    on_a_reversed_group,
    into_an_input,
    of_many_types,
    reduces,
    gathers_and_scatters,
    into_parts_of_a_buffer,
]


def attention_and_log_sum_exp(query, key, value, is_causal):
    if query.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal)
    output, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, None, True, 0.0, is_causal
    )
    return output, sums[..., : query.shape[2]]


def ring_attention(x, *, batched=True, is_causal=True):
    """``x`` has this rank's part of the sequence, as [batch, heads, tokens, width]."""
    query, key, value = x.sin(), x.cos(), x * 2
    output = sums = None
    for step in range(size()):
        if step == size() - 1:
            arriving, works = (key, value), []
        elif batched:
            arriving, works = shifted(key, value)
        else:
            arriving, works = (permuted(key), permuted(value)), []
        if not is_causal or step <= rank():
            part, part_sums = attention_and_log_sum_exp(query, key, value, is_causal and step == 0)
            if output is None:
                output, sums = part, part_sums
            else:
                share = torch.sigmoid(part_sums - sums).unsqueeze(-1)
                output = output + share * (part - output)
                # Both are in common use.
                sums = torch.logaddexp(sums, part_sums) if batched else sums - F.logsigmoid(sums - part_sums)
        wait_for(works)
        key, value = arriving
    return output
