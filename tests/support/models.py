"""Sharded models that the tests and the benchmarks share."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from tests.support.programs import Program, all_gather, all_reduce, all_to_all, data, size


@functools.cache
def mesh(device_type="cpu", shape=None):
    return init_device_mesh(device_type, shape or (size(),), mesh_dim_names=("dp", "tp") if shape else None)


class Block(nn.Module):
    def __init__(self, width=12, hidden=24):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.relu(self.up(self.norm(x))))


def tensor_parallel(block, on):
    return parallelize_module(block, on, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def sequence_parallel(block, on):
    """Takes and returns this rank's part of dimension 1."""
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(block, on, plan)


def vocabulary_parallel(on, vocabulary=23):
    """Neither the vocabulary nor the logits divide evenly."""
    model = nn.Sequential(nn.Embedding(vocabulary, 12), nn.Linear(12, vocabulary))
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, on, plan)


def weight_sharded(layers=4, width=48):
    def forward(x, *shards):
        for shard in shards:
            x = torch.tanh(F.linear(x, all_gather(shard)))
        return x

    return Program(forward, *(data(width // size(), width, seed=i) / width**0.5 for i in range(layers)))


def parallel_block(layers=1, width=48):
    """Two row-parallel branches that read the same input, as in GPT-J."""

    def forward(x, *weights):
        for attention, mlp in zip(weights[::2], weights[1::2], strict=True):
            x = x + all_reduce(F.linear(x.tanh(), attention)) + all_reduce(F.linear(x.relu(), mlp))
        return x

    return Program(forward, *(data(width, width, seed=i) / width for i in range(2 * layers)))


def megatron(width=12):
    def forward(x, up, down):
        y = F.linear(F.gelu(F.linear(x, up)), down)
        dist.all_reduce(y)
        return x + y

    return Program(forward, data(8, width, seed=1), data(width, 8, seed=2))


def all_to_all_attention(heads_per_rank=2, head_size=8):
    """Ulysses: from a part of the sequence with all heads, to all of the sequence with some, and back."""
    ranks, width = size(), size() * heads_per_rank * head_size

    def forward(x, projection):
        tokens = x.shape[0]
        by_rank = F.linear(x, projection).view(tokens, 3, ranks, heads_per_rank, head_size).permute(2, 0, 1, 3, 4)
        query, key, value = all_to_all(by_rank).flatten(0, 1).permute(1, 2, 0, 3).unsqueeze(1).unbind(0)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)[0].transpose(0, 1)
        return all_to_all(attended.reshape(ranks, tokens, -1)).transpose(0, 1).reshape(tokens, width)

    return Program(forward, data(3 * width, width, of_rank=0) / width**0.5), width


class Logits(torch.nn.Module):
    """A causal language model with one tensor in and one out."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits
