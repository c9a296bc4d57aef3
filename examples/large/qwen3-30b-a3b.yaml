# Qwen3 30B-A3B's sizes, fully trained on eight GPUs. To fine-tune, give model.name instead.
#   skerry plan examples/large/qwen3-30b-a3b.yaml --cluster 8xH100 --rehearse
model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
data: {train: ../tiny.txt, seq_len: 4096}
train: {steps: 1000, activation_checkpointing: true}
resources: {workers: 8}
