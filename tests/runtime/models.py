"""A tiny model of each family, with awkward sizes and each family's peculiarities switched on."""

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "initializer_range": 0.08,
}
WINDOWED = {
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
GEMMA = {**WINDOWED, "head_dim": 10, "final_logit_softcapping": 3.0, "pad_token_id": 32}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
}
UNGROUPED = {key: size for key, size in SIZES.items() if key != "num_key_value_heads"}

FAMILIES = {
    "llama": {**SIZES, "tie_word_embeddings": True},
    "mistral": {**SIZES, "num_key_value_heads": 1, "sliding_window": 7},
    "qwen2": {**SIZES, **WINDOWED, "use_sliding_window": True, "num_key_value_heads": 2},
    "qwen3": {**SIZES, "head_dim": 10, "num_key_value_heads": 2},
    "smollm3": {**SIZES, "no_rope_layer_interval": 2},
    "gemma2": {**SIZES, **GEMMA, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**SIZES, **GEMMA},
    "granite": {
        **SIZES,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "olmo2": {**SIZES, "num_key_value_heads": 2},
    "olmo3": {**SIZES, **WINDOWED, "num_key_value_heads": 2},
    "ministral3": {
        **SIZES,
        "head_dim": 10,
        "max_position_embeddings": 32,
        "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5},
    },
    "phi": {**SIZES, "qk_layernorm": True},
    "phi3": SIZES,
    "gpt_neox": {**UNGROUPED, "rotary_pct": 0.5},
    "gpt2": {
        "n_embd": 40,
        "n_head": 5,
        "n_layer": 3,
        "n_inner": 50,
        "n_positions": 32,
        "initializer_range": 0.08,
        "scale_attn_by_inverse_layer_idx": True,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
}


def tiny(family, **changes):
    return {"model_type": family, **FAMILIES[family], **changes}
