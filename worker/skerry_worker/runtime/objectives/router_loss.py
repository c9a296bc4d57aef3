"""The loss that spreads a mixture model's tokens evenly over its experts.

It is transformers' own, but taken for each layer and sample alone, so that no layout changes it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry_worker.errors import InputError
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.objectives.objective import Loss, Objective, Outputs
from skerry_worker.runtime.private.transformers_calls import balancing_loss, records_routers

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
        coefficient = _first("router_aux_loss_coef", model, config)
        coefficient = coefficient or _first("aux_loss_coef", model)
        if not coefficient or coefficient < 0:
            return None
        if (top_k := _first("num_experts_per_tok", model, config)) and records_routers(model):
            return cls(coefficient, top_k)
        if any(".experts." in name for name, _ in model.named_parameters()):
            message = (
                f"transformers has no balancing loss for {config.model_type} models. "
                "Write 0 to train without one."
            )
            raise InputError("model.config.router_aux_loss_coef", message)
        return None

    def of_layer(self, logits: Tensor) -> Any:
        return balancing_loss(logits, self.top_k)


@dataclass(frozen=True)
class WithRouterLoss:
    """Another objective, plus each sample's balancing loss times its number of targets."""

    main: Objective
    router: RouterLoss

    @property
    def metrics(self) -> list[str]:
        return [*self.main.metrics, METRIC]

    def __call__(self, outputs: Outputs, batch: Microbatch) -> Loss:
        loss, weights = self.main(outputs, batch), batch.sample_targets
        layers: list[Any] = [
            sum(self.router.of_layer(logits) * n for logits, n in zip(layer, weights, strict=True))
            for layer in outputs.router_logits
        ]
        balance = torch.stack(layers).double().mean()
        total = loss.total + self.router.coefficient * batch.router_weight * balance
        return Loss(total, loss.count, torch.cat([loss.figures, balance[None]]))


def _first(name: str, *holders: Any) -> Any:
    return next((getattr(holder, name) for holder in holders if hasattr(holder, name)), None)
