name: sailor
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: chats.jsonl # relative to this file; the SDK uploads it
  seq_len: 128
train:
  epochs: 2
  global_batch_size: 2
optimizer:
  lr: 2.0e-4
  warmup_steps: 2
checkpoint:
  every: null
