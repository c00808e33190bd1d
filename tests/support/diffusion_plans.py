"""What a block of Wan 14B launches under context parallelism, from TensorRT-RTX's real builder with no GPU."""

import diffusers
import torch

import trt_collectives
from tests.support import plans
from tests.support.pipelines import OneStep
from tests.support.programs import fake_world

# Frames, height and width of the latents. 81 frames of 480 x 832 are 32,760 tokens.
USUAL, WITH_PADDING, DOUBLE = (21, 60, 104), (21, 58, 106), (42, 60, 104)
RANKS = 4


def wan_14b(layers):
    """Its weights are never written, so they take no memory."""
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(num_layers=layers)
    for name, weight in model.named_parameters():
        # As from_pretrained leaves them.
        is_kept = any(part in name for part in model._keep_in_fp32_modules)
        weight.data = weight.to(torch.float32 if is_kept else torch.bfloat16)
    model.to_empty(device="cpu")
    model.rope = type(model.rope)(128, (1, 2, 2), 1024)
    return model


def plan_of(*sizes, layers=1, **degrees):
    """The plan and the report of an engine for latents of these sizes."""
    text = torch.zeros(1, 512, 4096, dtype=torch.bfloat16)
    latents = [torch.zeros(1, 16, *each, dtype=torch.bfloat16) for each in sizes]
    calls = [{"hidden_states": x, "timestep": torch.ones(1), "encoder_hidden_states": text} for x in latents]
    with fake_world(RANKS), plans.reading_plans(backend="plugin") as read:
        parallel = diffusers.ContextParallelConfig(**degrees)
        pipeline = OneStep(wan_14b(layers))
        trt_collectives.compile_diffusion(pipeline, calls, parallel=parallel, max_aux_streams=0)
    return read[0][0], trt_collectives.explain(pipeline.transformer)
