"""The model families that can be split, each by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Axis = Literal["query", "kv", "mlp"]
"""What a run of a layer's outputs is divided by: query heads, key-value heads or MLP width."""

Outputs = Mapping[str, tuple[Axis, ...]]
"""Layers that read one input, in the order of their calls, with the runs that each puts out."""


@dataclass(frozen=True)
class Family:
    layers: str = "layers"
    final_norm: str = "norm"
    position_table: str | None = None
    attention: str = "self_attn"
    attention_in: Outputs = field(
        default_factory=lambda: {"q_proj": ("query",), "k_proj": ("kv",), "v_proj": ("kv",)}
    )
    attention_out: str = "o_proj"
    norms_over_heads: Mapping[str, Axis] = field(default_factory=dict)
    """RMS norms over all heads at once. Norms of single heads need no mention."""
    mlp_in: Outputs = field(default_factory=lambda: {"gate_proj": ("mlp",), "up_proj": ("mlp",)})
    mlp_out: str = "down_proj"
    logit_divisor: str | None = None
    """This and the next name a setting of the config."""
    logit_cap: str | None = None


FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "smollm3": Family(),
    "gemma2": Family(logit_cap="final_logit_softcapping"),
    "gemma3_text": Family(logit_cap="final_logit_softcapping"),
    "granite": Family(logit_divisor="logits_scaling"),
    "olmo2": Family(norms_over_heads={"q_norm": "query", "k_norm": "kv"}),
    "phi": Family(
        final_norm="final_layernorm", attention_out="dense", mlp_in={"fc1": ("mlp",)}, mlp_out="fc2"
    ),
    "phi3": Family(
        attention_in={"qkv_proj": ("query", "kv", "kv")}, mlp_in={"gate_up_proj": ("mlp", "mlp")}
    ),
    "gpt_neox": Family(
        final_norm="final_layer_norm",
        attention="attention",
        attention_in={"query_key_value": ("query",)},  # interleaved, head by head
        attention_out="dense",
        mlp_in={"dense_h_to_4h": ("mlp",)},
        mlp_out="dense_4h_to_h",
    ),
    "gpt2": Family(
        layers="h",
        final_norm="ln_f",
        position_table="wpe",
        attention="attn",
        attention_in={"c_attn": ("query", "kv", "kv")},
        attention_out="c_proj",
        mlp_in={"c_fc": ("mlp",)},
        mlp_out="c_proj",
    ),
}
