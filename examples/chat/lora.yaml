model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {r: 16}
data: {train: chats.jsonl, seq_len: 128}
train: {epochs: 2, global_batch_size: 2}
optimizer: {lr: 1e-3}
