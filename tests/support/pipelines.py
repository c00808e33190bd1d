"""Tiny diffusers pipelines with random weights. Two ranks divide none's heads."""

import copy
import string

import diffusers
import tokenizers
import torch
import transformers

import trt_collectives
from tests.support.causal_lms import with_random_vectors
from tests.support.compiler import device
from tests.support.programs import rank

_HEADS = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 1}
_TEXT = 32
_T5 = {"vocab_size": 64, "d_model": _TEXT, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_ENCODER = {"vocab_size": 64, "hidden_size": _TEXT, "intermediate_size": 16, "num_hidden_layers": 1}
_ENCODER |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_VIDEO_VAE = {"base_dim": 3, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}
_VIDEO_VAE |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}


def tokenizer():
    """Its tokens are letters."""
    letters = {letter: token for token, letter in enumerate(["<pad>", *string.ascii_letters, " "])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", model_max_length=12)


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        **_HEADS,
        in_channels=4,
        num_single_layers=1,
        joint_attention_dim=_TEXT,
        pooled_projection_dim=_TEXT,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1, scaling_factor=1.5
    )
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_ENCODER))
    t5 = transformers.T5EncoderModel(transformers.T5Config(**_T5))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae, clip, tokenizer(), t5, tokenizer(), transformer)


def wan_transformer(**changes):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": _TEXT, "freq_dim": 16, "ffn_dim": 32}
    return diffusers.WanTransformer3DModel(**_HEADS | sizes | {"rope_max_seq_len": 32} | changes)


def wan(has_two=False, **options):
    vae = diffusers.AutoencoderKLWan(**_VIDEO_VAE, scale_factor_temporal=2, scale_factor_spatial=2)
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5))
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    second = {"transformer_2": wan_transformer(), "boundary_ratio": 0.7} if has_two else {}
    return diffusers.WanPipeline(tokenizer(), encoder, vae, scheduler, wan_transformer(), **second | options)


def qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        **_HEADS, in_channels=16, out_channels=4, joint_attention_dim=_TEXT, axes_dims_rope=(4, 6, 6)
    )
    encoder = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_ENCODER, num_key_value_heads=2))
    vae, scheduler = diffusers.AutoencoderKLQwenImage(**_VIDEO_VAE), diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.QwenImagePipeline(scheduler, vae, encoder, tokenizer(), transformer)
    pipeline.prompt_template_encode, pipeline.prompt_template_encode_start_idx = "{}", 0
    return pipeline


def ltx():
    transformer = diffusers.LTXVideoTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, cross_attention_dim=48, caption_channels=_TEXT
    )
    encoder = transformers.T5EncoderModel(transformers.T5Config(**_T5))
    return diffusers.LTXPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, encoder, tokenizer(), transformer)


_COMMON = {"num_inference_steps": 2, "max_sequence_length": 7, "output_type": "pt"}
_TWO = ["a dog", "hi"]
# The smallest call, one between, and the largest. Two ranks divide the tokens of only some.
CALLS = {
    flux: [
        {"prompt": "a cat", "height": 2, "width": 2},
        {"prompt": "a cow", "height": 10, "width": 6, "guidance_scale": 2.0},
        {"prompt": _TWO, "height": 8, "width": 8},
    ],
    wan: [
        {"prompt": "a cat", "height": 16, "width": 16, "num_frames": 1},
        {"prompt": "a cow", "height": 32, "width": 16, "num_frames": 5},
        {"prompt": _TWO, "height": 32, "width": 32, "num_frames": 5},
    ],
    qwen_image: [
        {"prompt": "a cat", "height": 4, "width": 4, "true_cfg_scale": 1.0},
        {"prompt": "an owl", "negative_prompt": "b", "height": 20, "width": 12},
        {"prompt": ["a dog", "a pig"], "height": 16, "width": 16, "true_cfg_scale": 1.0},
    ],
    ltx: [
        {"prompt": "a cat", "height": 32, "width": 32, "num_frames": 1, "guidance_scale": 1.0},
        {"prompt": "a cow", "height": 96, "width": 32, "num_frames": 17, "frame_rate": 10},
        {"prompt": _TWO, "height": 64, "width": 64, "num_frames": 17},
    ],
}
CALLS = {make: [_COMMON | call for call in calls] for make, calls in CALLS.items()}
CALLS[ltx] = [call | {"output_type": "latent"} for call in CALLS[ltx]]


def tiny(make, **arguments):
    """The same on every rank, and a copy to compare with."""
    torch.manual_seed(0)
    pipeline = make(**arguments)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            with_random_vectors(component).eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device()), copy.deepcopy(pipeline)


def picture(pipeline, call, seed=0):
    return pipeline(**{"generator": torch.Generator().manual_seed(seed)} | call)[0]


def compiled(make, *, parallel=None, **arguments):
    """For its smallest and its largest call. And the unsharded one."""
    pipeline, whole = tiny(make, **arguments)
    assert (
        trt_collectives.compile_diffusion(pipeline, CALLS[make][::2], parallel=parallel, disable_tf32=True) is pipeline
    )
    report = trt_collectives.explain(pipeline.transformer)
    assert (report.engines, report.in_pytorch) == (1, {})
    assert {each.placement for each in report.collectives} == {"plugin"}
    return pipeline, whole


def assert_same_pictures(pipeline, whole, calls):
    """Each rank has a seed of its own."""
    for call in calls:
        torch.testing.assert_close(picture(pipeline, call, seed=rank()), picture(whole, call), rtol=0, atol=2e-5)


class OneStep(diffusers.DiffusionPipeline):
    """Calls any transformer once."""

    def __init__(self, transformer):
        self.register_modules(transformer=transformer)

    @torch.no_grad()
    def __call__(self, **arguments):
        return self.transformer(**arguments, return_dict=False)
