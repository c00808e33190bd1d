"""32 small independent all-reduces on gloo, lowered against eager."""

import torch
import torch.distributed as dist

import trt_collectives
from benchmarks.timing import median_seconds, say
from tests.support.programs import assert_same, data


class Reduces(torch.nn.Module):
    def __init__(self, async_op):
        super().__init__()
        self.async_op = async_op

    def forward(self, tensors):
        results = [tensor.clone() for tensor in tensors]
        for work in [dist.all_reduce(result, async_op=self.async_op) for result in results]:
            if work is not None:
                work.wait()
        return results


trt_collectives.init_distributed("gloo")
tensors = [data(256, seed=seed) for seed in range(32)]
lowered = trt_collectives.lower(trt_collectives.export(Reduces(async_op=False), (tensors,)), bucket_bytes=1 << 20)
assert_same(lowered(tensors), Reduces(async_op=False)(tensors))

ours = median_seconds(lambda: lowered(tensors), calls=50)
say(f"lowered: {ours * 1e3:.2f} ms")
for label, model in (
    ("eager, one by one", Reduces(async_op=False)),
    ("eager, all asynchronous", Reduces(async_op=True)),
):
    eager = median_seconds(lambda model=model: model(tensors), calls=20)
    say(f"{label}: {eager * 1e3:.2f} ms, {eager / ours:.1f} times as long")
dist.destroy_process_group()
