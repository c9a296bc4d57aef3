"""The sizes of real models of the families that are not laid out like Llama, with few layers."""

VOCAB = {"vocab_size": 32000, "pad_token_id": None}
DELTA_NET = {
    **VOCAB,
    "num_hidden_layers": 5,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
WIDE = {
    "mixtral": {**VOCAB, "num_hidden_layers": 4},
    "olmoe": {**VOCAB, "num_hidden_layers": 4, "intermediate_size": 1024},
    "qwen2_moe": {**VOCAB, "num_hidden_layers": 4},
    "qwen3_moe": {**VOCAB, "num_hidden_layers": 4, "head_dim": 128},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "gemma4_text": {
        **VOCAB,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 32000,
    },
    "gpt_oss": {**VOCAB, "num_hidden_layers": 4, "num_local_experts": 32},
    "glm4_moe": {**VOCAB, "num_hidden_layers": 4, "head_dim": 128, "n_routed_experts": 32},
    "deepseek_v3": {
        **VOCAB,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
    },
}
"""What is not given is transformers' default, which is that of a released model."""
