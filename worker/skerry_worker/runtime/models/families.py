"""The model families that can be split, each by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Axis = Literal["query", "kv", "mlp", "latent"]
"""What a run of a layer's outputs is divided by: query heads, key-value heads or MLP width.

A latent is read by all heads, so each rank computes the whole of it.
"""

Linears = Mapping[str, tuple[Axis, ...]]
"""Layers that read one input, in the order of their calls, with the runs that each puts out.

An attention layer may lack some of them.
"""


@dataclass(frozen=True)
class Mixture:
    """Where a layer keeps its `experts`. A layer without them is dense."""

    holder: str = "mlp"
    """Empty for the layer itself."""
    router: str = "gate"
    shared: str | None = None
    """An MLP beside the experts, which every token passes."""


@dataclass(frozen=True)
class Family:
    layers: str = "layers"
    final_norm: str = "norm"
    position_table: str | None = None
    attention: str = "self_attn"
    attention_in: Linears = field(
        default_factory=lambda: {"q_proj": ("query",), "k_proj": ("kv",), "v_proj": ("kv",)}
    )
    attention_out: str = "o_proj"
    from_latents: Linears = field(default_factory=dict)
    """Layers that each read a latent."""
    per_head: tuple[str, ...] = ()
    """Attention's own parameters with an entry for each query head."""
    delta_net: str | None = None
    """The gated delta net that some layers have in attention's place."""
    norms_over_heads: Mapping[str, Axis] = field(default_factory=dict)
    """RMS norms over all heads at once. Norms of single heads need no mention."""
    mlp_in: Linears = field(default_factory=lambda: {"gate_proj": ("mlp",), "up_proj": ("mlp",)})
    mlp_out: str = "down_proj"
    mixture: Mixture | None = None
    logit_divisor: str | None = None
    """This and the next name a setting of the config."""
    logit_cap: str | None = None
    has_side_inputs: bool = False
    """Gemma 4's: an input for each layer, and keys and values that layers share."""
    placeholders: tuple[str, ...] = ()
    """Settings with the ids that stand for images or sound. The model reads those as padding."""


OLMO = Family(norms_over_heads={"q_norm": "query", "k_norm": "kv"})
QWEN3_5 = Family(delta_net="linear_attn")
GEMMA4 = Family(
    logit_cap="final_logit_softcapping",
    has_side_inputs=True,
    mixture=Mixture(holder="", router="router"),
)

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(mixture=Mixture()),
    "qwen2": Family(),
    "qwen2_moe": Family(mixture=Mixture(shared="shared_expert")),
    "qwen3": Family(),
    "qwen3_moe": Family(mixture=Mixture()),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": replace(QWEN3_5, mixture=Mixture(shared="shared_expert")),
    "smollm3": Family(),
    "gemma2": Family(logit_cap="final_logit_softcapping"),
    "gemma3_text": Family(logit_cap="final_logit_softcapping"),
    "gemma4_text": GEMMA4,
    "granite": Family(logit_divisor="logits_scaling"),
    "olmo2": OLMO,
    "olmo3": OLMO,
    "olmoe": replace(OLMO, mixture=Mixture()),
    "ministral3": Family(),
    "gpt_oss": Family(per_head=("sinks",), mixture=Mixture(router="router")),
    "glm4_moe": Family(mixture=Mixture(shared="shared_experts")),
    "deepseek_v3": Family(
        attention_in={
            "q_proj": ("query",),
            "q_a_proj": ("latent",),
            "kv_a_proj_with_mqa": ("latent",),
        },
        from_latents={"q_b_proj": ("query",), "kv_b_proj": ("query",)},
        mixture=Mixture(shared="shared_experts"),
    ),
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

MULTIMODAL: dict[str, Mapping[str, Any]] = {
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "mistral3": {},
    "gemma3": {"logit_cap": None},
    "gemma4": {"placeholders": ("image_token_id", "video_token_id", "audio_token_id")},
}
"""Each has the family of its language model. These are the ways in which it differs on text."""


def family_of(config: Any) -> Family | None:
    if (changes := MULTIMODAL.get(config.model_type)) is None:
        return FAMILIES.get(config.model_type)
    family = FAMILIES.get(config.text_config.model_type)
    return family and replace(family, **changes)


def decoder_of(model: Any) -> Any:
    """The module with the embedding, the layers and the final norm."""
    return getattr(model.base_model, "language_model", model.base_model)
