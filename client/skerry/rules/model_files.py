"""The files of a model's folder, which the SDK uploads, a worker fetches and an export keeps."""

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "tokenizer.json")
"""What a job reads of `lora.adapter`. The last has the names of its new tokens."""
OTHER_FILES = (
    *("*.json", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.txt", "*.md"),
    *("LICEN[CS]E*", "NOTICE*", "COPYING*"),
)
"""What an export takes over beside the weights. None of these is code or a pickle."""
