# LoRA on Llama 3.1 8B's sizes, on one GPU of 24 GB. To fine-tune, give model.name instead.
#   skerry plan examples/large/llama-8b-lora.yaml --cluster 1xL4 --rehearse
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
lora: {}
data: {train: ../tiny.txt, seq_len: 4096}
train: {steps: 1000, activation_checkpointing: true}
