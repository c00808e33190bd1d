"""A tiny model of every causal LM that transformers gives a plan for tensor parallelism."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import causal_lms

# Each is set where a config has it. Two ranks divide neither the heads, nor the experts, nor the vocabulary.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": causal_lms.VOCABULARY + 1,
    "hidden_size n_embd": 48,
    "intermediate_size intermediate_size_mlp ffn_hidden_size dense_intermediate_size": 40,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 16,
    "num_attention_heads n_head": 6,
    "num_key_value_heads": 3,
    "head_dim global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim hidden_size_per_layer_input": 8,
    "kv_lora_rank q_lora_rank": 16,
    "rotary_dim": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 5,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group num_hidden_layers n_layer": 1,
    "first_k_dense_replace num_dense_layers moe_layer_start_index": 0,
    "sliding_window attention_chunk_size": 4,
    "initializer_range": 0.2,
    "pad_token_id": causal_lms.PAD,
    "bos_token_id eos_token_id": 1,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}
_WHERE_UNSET = ("pad_token_id", "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_CHANGES = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "diffllama": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "dory": dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1)
    | {"num_hidden_layers": 3, "n_recurrent_loops": 2, "layer_types": ["full_attention"] * 3},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "intermediate_size": [40, 40],
        "activation_sparsity_pattern": [0.9, 0.0],
    },
    "granite": {"residual_multiplier": 0.22, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gpt_neox": {"rotary_pct": 0.5},
    "longcat_flash": {"num_hidden_layers": 2, "num_layers": 1, "zero_expert_num": 2},
    "phi4_multimodal": {
        "vision_config": _VISION,
        "audio_config": {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2}
        | dict.fromkeys(("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 16),
    },
}


# Their default configs have no convolutions, but their checkpoints do.
AS_PUBLISHED = {
    name: {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]} for name in ("lfm2", "lfm2_moe")
}


def with_a_plan():
    """But for drafters, which generate nothing alone, and Gemma 3n's images, which need timm."""
    families = [
        family for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not family.endswith(("_assistant", "gemma3n"))
    ]
    return [
        x for x in families if transformers.AutoConfig.for_model(x).get_text_config(decoder=True).base_model_tp_plan
    ]


def config_of(family):
    whole = transformers.AutoConfig.for_model(family)
    text = whole.get_text_config(decoder=True)
    fields = text.to_dict()
    sizes = {
        name: x for name, x in SIZES.items() if name in fields and (fields[name] is not None or name in _WHERE_UNSET)
    }
    sizes |= {"num_key_value_heads": 6} if "kv_lora_rank" in sizes else {}
    if (kinds := list(dict.fromkeys(fields.get("layer_types") or ()))) and "layer_types" in text.__dataclass_fields__:
        sizes |= {"num_hidden_layers": len(kinds), "layer_types": kinds}
    if fields.get("mlp_layer_types") and "mlp_layer_types" in text.__dataclass_fields__:
        sizes["mlp_layer_types"] = fields["mlp_layer_types"][-1:] * sizes["num_hidden_layers"]
    sizes |= _CHANGES.get(text.model_type, {})
    if text is whole:
        return transformers.AutoConfig.for_model(family, **sizes)
    others = {name: _VISION for name in whole.sub_configs if getattr(whole, name) is not None}
    return transformers.AutoConfig.for_model(
        family, **others | {"text_config": sizes | {"model_type": text.model_type}}
    )


def tiny(family):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family), attn_implementation="eager")
    model.generation_config.eos_token_id = None
    return causal_lms.with_random_vectors(model).eval()


def save(family, folder):
    """With the config of the whole model, as a multimodal checkpoint has it."""
    (model := tiny(family)).save_pretrained(folder)
    config_of(family).save_pretrained(folder)
    return model
