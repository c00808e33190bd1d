"""What a block of Wan 14B launches under context parallelism, from TensorRT-RTX's real builder with no GPU."""

import diffusers
import torch

import trt_collectives
from tests.support import messages, plans
from tests.support.pipelines import OneStep
from tests.support.programs import Program, fake_world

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


def call_for(size):
    latents, text = torch.zeros(1, 16, *size, dtype=torch.bfloat16), torch.zeros(1, 512, 4096, dtype=torch.bfloat16)
    return {"hidden_states": latents, "timestep": torch.ones(1), "encoder_hidden_states": text}


def plan_of(*sizes, layers=1, **degrees):
    """The plan and the report of an engine for latents of these sizes."""
    with fake_world(RANKS), plans.reading_plans(backend="plugin") as read:
        parallel = diffusers.ContextParallelConfig(**degrees)
        pipeline = OneStep(wan_14b(layers))
        trt_collectives.compile_diffusion(pipeline, list(map(call_for, sizes)), parallel=parallel, max_aux_streams=0)
    return read[0][0], trt_collectives.explain(pipeline.transformer)


def after_each_unpacking(plan):
    """For each kernel that reads an all-to-all's result, the launches that read what it writes."""

    def is_result(operand):
        # A start gives only a token.
        return operand.name.startswith("all_to_all") and operand.sizes != (1,)

    written = [x.operands[-1].name for x in plan.launches if any(map(is_result, x.operands))]
    return [[x for x in plan.launches if name in (y.name for y in x.operands)][1:] for name in written]


def activation_bytes_of_a_ring_by_hand(tokens):
    """With Wan's heads and this many tokens on each of two ranks, joining its blocks by their log-sum-exp."""
    with fake_world(2), plans.reading_plans(backend="plugin") as read:
        import torch_tensorrt

        model = Program(lambda x: messages.ring_attention(x, is_causal=False))
        torch_tensorrt.compile(model, ir="dynamo", inputs=[torch.zeros(1, 40, tokens, 128, dtype=torch.bfloat16)])
    return read[0][0].activation_bytes
