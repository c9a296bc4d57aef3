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
# Transformers' grouped product, which the reference uses, needs rows of a multiple of 16 bytes.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DELTA_NET = {
    "rms_norm_eps": 0.003,  # or the norm of a tiny output magnifies each rounding error
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
}
GROUPED_EXPERTS = {
    **EXPERTS,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
UNGROUPED = {key: size for key, size in SIZES.items() if key != "num_key_value_heads"}

FAMILIES = {
    "llama": {**SIZES, "tie_word_embeddings": True},
    "mistral": {**SIZES, "num_key_value_heads": 1, "sliding_window": 7},
    "qwen2": {**SIZES, **WINDOWED, "use_sliding_window": True, "num_key_value_heads": 2},
    "mixtral": {**SIZES, "intermediate_size": 12, "num_local_experts": 9},
    "olmoe": {**SIZES, "intermediate_size": 12, "num_experts": 7, "num_experts_per_tok": 2},
    "qwen2_moe": {**SIZES, **EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 14},
    "qwen3": {**SIZES, "head_dim": 10, "num_key_value_heads": 2},
    "qwen3_moe": {**SIZES, **EXPERTS, "num_experts": 7, "mlp_only_layers": [1], "head_dim": 10},
    "qwen3_5_text": {**SIZES, **DELTA_NET},
    "qwen3_5_moe_text": {
        **{key: size for key, size in SIZES.items() if key != "intermediate_size"},
        **DELTA_NET,
        **EXPERTS,
        "linear_num_key_heads": 3,
        "num_experts": 7,
        "shared_expert_intermediate_size": 22,
    },
    "smollm3": {**SIZES, "no_rope_layer_interval": 2},
    "gemma2": {**SIZES, **GEMMA, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**SIZES, **GEMMA},
    "gemma4_text": {
        **SIZES,
        **GEMMA,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 4,
        "global_head_dim": 8,
        "rms_norm_eps": 0.2,  # as for the delta net
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": 260,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    },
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
    "gpt_oss": {
        **SIZES,
        **WINDOWED,
        "intermediate_size": 8,
        "head_dim": 10,
        "num_local_experts": 7,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.7,
        "max_position_embeddings": 32,
        "rope_parameters": YARN,
    },
    "glm4_moe": {**SIZES, **GROUPED_EXPERTS, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": {
        **SIZES,
        **GROUPED_EXPERTS,
        "num_key_value_heads": 6,
        "q_lora_rank": 20,
        "kv_lora_rank": 14,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 7,
        "max_position_embeddings": 32,
        "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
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
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "patch_size": 2}
MULTIMODAL = {  # the language model, and the other settings
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_TOWER}),
    "gemma3": ("gemma3_text", {"vision_config": TOWER}),
    "gemma4": ("gemma4_text", {"vision_config": TOWER, "image_token_id": ord("e")}),
    "mistral3": ("ministral3", {"vision_config": {**TOWER, "model_type": "pixtral"}}),
}


def tiny(family, **changes):
    if family in MULTIMODAL:
        text, others = MULTIMODAL[family]
        return {"model_type": family, "text_config": tiny(text, **changes), **others}
    return {"model_type": family, **FAMILIES[family], **changes}
