"""Wan 14B's blocks on 4 ranks, by the builder's plans; and the host's memory to compile, save and load."""

import logging
import tempfile

import torch

import trt_collectives
from benchmarks.host_memory import measured
from tests.support import diffusion_plans
from tests.support.diffusion_plans import DOUBLE, RANKS, USUAL, WITH_PADDING, plan_of
from tests.support.pipelines import OneStep
from tests.support.programs import fake_world

BLOCKS = 4


def plans():
    for name, size in (("32,760 tokens", USUAL), ("32,277 tokens, padded", WITH_PADDING)):
        plan, report = plan_of(size, layers=BLOCKS, ulysses_degree=RANKS)
        exchanges = [each for each in report.collectives if each.kind == "all_to_all"]
        exposed = [f"{index // 4}.{'qkvo'[index % 4]}" for index, each in enumerate(exchanges) if not each.overlapped]
        fused = sum("_mha_" in launch.name for launch in plan.launches)
        print(f"Ulysses, {name}: {fused} of {2 * BLOCKS} attentions fused; not hidden, by block: {', '.join(exposed)}")
    ours = [plan_of(size, ring_degree=RANKS)[0].activation_bytes for size in (USUAL, DOUBLE)]
    by_hand = list(map(diffusion_plans.activation_bytes_of_a_ring_by_hand, (8190, 16380)))
    for name, (usual, double) in (("a ring in compile_diffusion", ours), ("a ring by hand", by_hand)):
        print(f"{name}: {usual / 1e6:,.0f} MB of activations, and {double / 1e6:,.0f} MB at twice the tokens")


def memory():
    model = diffusion_plans.wan_14b(BLOCKS)
    weight_bytes = sum(weight.data.fill_(0.5).nbytes for weight in model.parameters())
    with fake_world(RANKS), trt_collectives.offline((8, 9), backend="native"), tempfile.TemporaryDirectory() as folder:
        with measured("compiling", weight_bytes):
            pipeline = trt_collectives.compile_diffusion(OneStep(model), [diffusion_plans.call_for(USUAL)])
        with measured("saving", weight_bytes):
            pipeline.save(folder)
        with measured("loading", weight_bytes, loads_them=True):
            trt_collectives.load_diffusion(OneStep(None), folder)


if __name__ == "__main__":
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    with torch.no_grad():
        plans()
        memory()
