"""A tiny model of each further transformer that diffusers gives a plan for context parallelism, with two calls."""

import diffusers
import torch

from tests.support.causal_lms import with_random_vectors
from tests.support.compiler import device

_HEADS = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 1}
_VIDEO = _HEADS | {"in_channels": 4, "out_channels": 4}
_LIKE_WAN = _VIDEO | {"text_dim": 8, "freq_dim": 16, "ffn_dim": 32}
_MINIMAX = _HEADS | {"hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 36, "in_channels": 1, "text_dim": 8}
_MINIMAX |= {"freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16, "rope_freq_dim": 2}


def _video(batch, side):
    tensors = {"hidden_states": torch.randn(batch, 4, 3, 2 * side, 2), "timestep": torch.rand(batch) * 900}
    return tensors | {"encoder_hidden_states": torch.randn(batch, 5, 8)}


def _flux2(batch, side):
    tensors = {"hidden_states": torch.randn(batch, 3 * side, 4), "encoder_hidden_states": torch.randn(batch, 5, 8)}
    ids = {"img_ids": torch.randint(9, (batch, 3 * side, 4)), "txt_ids": torch.randint(9, (batch, 5, 4))}
    return tensors | ids | {"timestep": torch.rand(batch), "guidance": torch.rand(batch)}


def _ltx2(batch, side):
    texts = {name: torch.randn(batch, 5, 8) for name in ("encoder_hidden_states", "audio_encoder_hidden_states")}
    tensors = {"hidden_states": torch.randn(batch, 3 * side, 4), "audio_hidden_states": torch.randn(batch, side, 4)}
    sizes = {"num_frames": 3, "height": side, "width": 1, "audio_num_frames": side}
    spans = {"video_coords": torch.rand(batch, 3, 3 * side, 2), "audio_coords": torch.rand(batch, 1, side, 2)}
    return texts | tensors | sizes | spans | {"timestep": torch.rand(batch) * 900}


def _packed(batch, side, **counts):
    """MiniMax lays its modalities out in one sequence, by indices."""
    total = sum(counts.values())
    indices = torch.randperm(total).split(list(counts.values()))
    tensors = {f"{name}_indices": each for name, each in zip(counts, indices, strict=True)}
    tensors |= {"hidden_states": torch.randn(batch, 3 * side, 4), "encoder_hidden_states": torch.randn(batch, 4, 8)}
    tensors |= {"timestep_indices": torch.randint(2, (total,)), "token_tags": torch.randint(2, (total,))}
    return tensors | {"timestep": torch.rand(2), "position_ids": torch.rand(total, 3) * 9}


# The config, and the arguments for a batch and a size.
FAMILIES = {
    "ChronoEditTransformer3DModel": (_LIKE_WAN | {"rope_max_seq_len": 32}, _video),
    "Flux2Transformer2DModel": (
        _HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 8, "axes_dims_rope": (4,) * 4},
        _flux2,
    ),
    "HeliosTransformer3DModel": (_LIKE_WAN | {"rope_dim": (4, 6, 6)}, _video),
    "LTX2VideoTransformer3DModel": (
        _VIDEO
        | {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 3, "caption_channels": 8}
        | {"cross_attention_dim": 48, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 24},
        _ltx2,
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        _MINIMAX | {"num_pdd_heads": 2},
        lambda batch, side: _packed(batch, side, image=3 * side, text=4) | {"pdd_step_index": side % 2},
    ),
    "MiniMaxH3Transformer3DModel": (
        _MINIMAX | {"audio_in_channels": 4},
        lambda batch, side: (
            _packed(batch, side, video=3 * side, audio=2, text=4) | {"audio_hidden_states": torch.randn(batch, 2, 4)}
        ),
    ),
    "PAN2Transformer3DModel": (
        _VIDEO | {"num_refiner_layers": 1, "text_embed_dim": 8, "rope_axes_dim": (4, 6, 6)},
        _video,
    ),
}


def with_a_plan():
    models = (getattr(diffusers.models, name) for name in dir(diffusers.models) if "Transformer" in name)
    return sorted(each.__name__ for each in models if getattr(each, "_cp_plan", None))


def tiny(family):
    """The model, and its smallest and its largest call."""
    torch.manual_seed(0)
    config, arguments = FAMILIES[family]
    model = with_random_vectors(getattr(diffusers, family)(**config)).eval().to(device())
    with torch.device(device()):
        return model, [arguments(1, 1), arguments(2, 4)]
