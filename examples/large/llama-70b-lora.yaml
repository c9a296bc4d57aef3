# LoRA on Llama 3.1 70B's sizes, on four GPUs. To fine-tune, give model.name instead.
#   skerry plan examples/large/llama-70b-lora.yaml --cluster 4xH100 --rehearse
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
lora: {}
data: {train: ../tiny.txt, seq_len: 4096}
train: {steps: 1000, activation_checkpointing: true}
resources: {workers: 4}
