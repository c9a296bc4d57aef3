"""The loss that spreads a mixture model's tokens evenly over its experts.

It is transformers' own, but taken for each layer and sample alone, so that no layout changes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from skerry_worker.errors import InputError
from skerry_worker.runtime.devices import upload
from skerry_worker.runtime.microbatch import Microbatch

METRIC = "router_loss"


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    top_k: int

    @classmethod
    def of(cls, model: Any) -> "RouterLoss | None":
        """None for a model without routers, or whose config gives their loss no weight."""
        config = model.config.get_text_config()
        # DBRX and JetMoE keep it under other names, from which their models take it.
        coefficient = _first("router_aux_loss_coef", model, config) or _first(
            "aux_loss_coef", model
        )
        if not coefficient or coefficient < 0:
            return None
        if (top_k := _first("num_experts_per_tok", model, config)) and _records_routers(model):
            return cls(coefficient, top_k)
        if any(".experts." in name for name, _ in model.named_parameters()):
            message = (
                f"transformers has no balancing loss for {config.model_type} models. "
                "Write 0 to train without one."
            )
            raise InputError("model.config.router_aux_loss_coef", message)
        return None

    def summed(self, passes: Sequence[Any], places: Tensor, batch: Microbatch) -> Tensor:
        """The samples' losses, each times its number of targets.

        `passes` are the model's outputs. `places` tells where among their tokens, laid end to end,
        each of the batch's is.
        """
        places, weights = places.view(batch.ids.shape), batch.sample_targets
        # One token for a sample that is all padding, whose weight is 0.
        sizes = [max(1, size) for size in batch.sample_tokens]
        tokens = torch.cat([row[:size] for row, size in zip(places, sizes, strict=True)])
        tokens = upload(tokens, batch.ids.device)
        layers: list[Any] = []
        for parts in zip(*(output.router_logits for output in passes), strict=True):
            samples = torch.cat(parts).index_select(0, tokens).float().split(sizes)
            layers.append(
                sum(self.of_layer(logits) * n for logits, n in zip(samples, weights, strict=True))
            )
        return torch.stack(layers).double().mean()

    def of_layer(self, logits: Tensor) -> Any:
        """From one router's [tokens, experts]. Every mixture model has a copy of this function."""
        return load_balancing_loss_func((logits,), logits.shape[-1], self.top_k)


def _first(name: str, *holders: Any) -> Any:
    return next((getattr(holder, name) for holder in holders if hasattr(holder, name)), None)


def _records_routers(model: Any) -> bool:
    """A mixture's class is also used for dense models, which have no router to record."""
    modules = list(model.modules())
    kinds = {
        recorder.target_class
        for module in modules
        if (recorder := (getattr(module, "_can_record_outputs", None) or {}).get("router_logits"))
        and hasattr(recorder, "target_class")
    }
    return any(type(module) in kinds for module in modules)
