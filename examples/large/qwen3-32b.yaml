# Qwen3 32B's sizes, fully trained on eight GPUs. To fine-tune, give model.name instead.
#   skerry plan examples/large/qwen3-32b.yaml --cluster 8xH100 --rehearse
model:
  config:
    model_type: qwen3
    vocab_size: 151936
    hidden_size: 5120
    intermediate_size: 25600
    num_hidden_layers: 64
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 128
data: {train: ../tiny.txt, seq_len: 4096}
train: {steps: 1000, activation_checkpointing: true}
resources: {workers: 8}
