# A new Llama that learns a page of text in seconds:  skerry run examples/tiny.yaml
name: tiny
model:
  config:  # with no tokenizer named, a new model reads bytes
    model_type: llama
    vocab_size: 257
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
data:
  train: tiny.txt
  eval: 0.1
  seq_len: 64
train:
  steps: 40
  global_batch_size: 8
  eval_every: 10
optimizer:
  lr: 5.0e-3
  warmup_steps: 4
resources:
  device: cpu
  workers: 2
