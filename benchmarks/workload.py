"""The model and batches that Skerry and its peers all train on."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

LLAMA_12M = {
    "vocab_size": 4096,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
LLAMA_4M = LLAMA_12M | {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
LLAMA_500K = LLAMA_12M | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA_1B = LLAMA_12M | {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
OPTIMIZER = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
CLIP = 1.0


@dataclass(frozen=True)
class Workload:
    folder: Path
    steps: int
    batch: int = 16
    seq_len: int = 256

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def rows(self) -> Path:
        return self.folder / "rows.jsonl"

    def write(self, config=LLAMA_12M, dtype=torch.float32, pretrained=None) -> "Workload":
        logging.disable_progress_bar()
        torch.manual_seed(0)
        if pretrained:
            model = AutoModelForCausalLM.from_pretrained(pretrained)
        else:
            settings = AutoConfig.for_model(**{"model_type": "llama"} | config)
            model = AutoModelForCausalLM.from_config(settings, dtype=dtype)
        model.save_pretrained(self.model)
        # Skewed ids give the model something to learn, so that agreeing losses mean something.
        ids = torch.rand(min(self.steps, 64) * self.batch, self.seq_len) ** 4
        ids *= model.config.vocab_size
        rows = (json.dumps({"input_ids": row}) + "\n" for row in ids.long().tolist())
        self.rows.write_text("".join(rows))
        return self

    def batches(self) -> torch.Tensor:
        """[steps, samples, tokens]"""
        rows = [json.loads(line)["input_ids"] for line in self.rows.read_text().splitlines()]
        once = torch.tensor(rows).view(-1, self.batch, self.seq_len)
        return once[torch.arange(self.steps) % len(once)]

    def spec(self, **sections) -> dict:
        spec = {
            "model": {"name": str(self.model)},
            "data": {"train": str(self.rows), "seq_len": self.seq_len, "shuffle": False},
            "train": {"steps": self.steps, "global_batch_size": self.batch},
            "optimizer": {**OPTIMIZER, "clip_grad_norm": CLIP, "schedule": "constant"},
        }
        for name, section in sections.items():
            spec[name] = spec[name] | section if name in spec else section
        return spec


def small_workload(folder, steps=10**7):
    return Workload(folder, steps, batch=8, seq_len=128)
