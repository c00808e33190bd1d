"""Engines built and collective calls issued, beside stock Torch-TensorRT. Rank 0 of a fake group of four."""

import logging

import torch

import trt_collectives
from tests.support import models
from tests.support.programs import data, fake_world
from trt_collectives.graph.queries import all_nodes, name_of
from trt_collectives.integrations import patches

LAYERS = 4


def stacked(parallelize):
    return torch.nn.Sequential(*(parallelize(models.Block(48, 96), models.mesh()) for _ in range(LAYERS)))


CASES = {
    "tensor-parallel": lambda: (stacked(models.tensor_parallel), data(2, 8, 48)),
    "sequence-parallel": lambda: (stacked(models.sequence_parallel), data(2, 8, 48)),
    "parallel block": lambda: (models.parallel_block(LAYERS), data(8, 48)),
    "weight-sharded": lambda: (models.weight_sharded(LAYERS, 1024), data(8, 1024)),
}


def ours(model, x):
    # On real ranks compile merges and buckets by default, after its exchange. A fake group has none.
    with trt_collectives.offline(merge_reductions=True, bucket_bytes=1 << 20) as build:
        import torch_tensorrt

        compiled = torch_tensorrt.compile(model, ir="dynamo", inputs=[x])
    return f"{len(build.engines)} engine(s), {len(trt_collectives.explain(compiled).collectives)} collectives"


def stock(model, x):
    in_engines = []

    def count(original, interpreter, *args):
        in_engines.extend(node for node in interpreter.module.graph.nodes if "fused_nccl" in name_of(node))
        return original(interpreter, *args)

    with trt_collectives.offline() as build, patches.BUILDER_CONFIG.wrapped(count):
        import torch_tensorrt

        trt_collectives.disable()
        try:
            compiled, note = torch_tensorrt.compile(model, ir="dynamo", inputs=[x]), ""
        except Exception:
            # The way around stock's refusal of DTensor.
            from torch.distributed.tensor._dtensor_spec import DTensorSpec
            from torch.utils import _pytree

            if DTensorSpec not in _pytree.SUPPORTED_NODES:
                _pytree.register_constant(DTensorSpec)
            program = torch.export.export(model, (x,)).run_decompositions()
            compiled, note = torch_tensorrt.dynamo.compile(program, inputs=[x]), " (fails unless exported by hand)"
    outside = [node for node in all_nodes(compiled) if "fused_nccl" in name_of(node) or "wait_tensor" in name_of(node)]
    return f"{len(build.engines)} engine(s), {len(in_engines) + len(outside)} collectives{note}"


logging.disable(logging.ERROR)
with fake_world(4), torch.no_grad():
    for name, make in CASES.items():
        print(f"{name:<18} ours: {ours(*make()):<30} stock: {stock(*make())}", flush=True)
