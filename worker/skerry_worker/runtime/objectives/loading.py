"""From the spec's `objective` to its definition. A plugin is tried out before it is trusted."""

import re
import socket
from importlib.metadata import EntryPoint

import torch
from pydantic import ValidationError
from torch import Tensor

from skerry.faults import SpecError
from skerry.spec.objective import DPO, NEXT_TOKEN, PAIR_PLUGINS, ObjectiveSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.objectives import router_loss, routing
from skerry_worker.runtime.objectives.dpo import Dpo
from skerry_worker.runtime.objectives.plugin import Answers, PairObjective, Terms, TokenObjective

Definition = PairObjective | TokenObjective
BUILT_IN: dict[str, type[Definition]] = {DPO: Dpo}
_TAKEN = router_loss.METRIC, routing.LOAD, "grad_norm", "lr", "step", "tokens", "weights"


def find_plugin(spec: ObjectiveSpec) -> EntryPoint | None:
    try:
        return spec.plugin(f"the node {socket.gethostname()}")
    except SpecError as error:
        raise InputError("objective", error.errors[0].message) from None


def load_definition(spec: ObjectiveSpec) -> Definition | None:
    """None for `next_token`."""
    if not (plugin := find_plugin(spec)):
        return None if spec.name == NEXT_TOKEN else _with_options(BUILT_IN[spec.name], spec)
    base = PairObjective if plugin.group == PAIR_PLUGINS else TokenObjective
    try:
        kind = plugin.load()
        _require(isinstance(kind, type) and issubclass(kind, base), f"it is no {base.__name__}")
        definition = _with_options(kind, spec)
        _try_out(definition)
    except InputError:
        raise
    except Exception as error:  # a plugin may raise anything
        message = f"the plugin {spec.name} ({plugin.value}) does not work"
        raise InputError("objective", f"{message}: {type(error).__name__}: {error}") from error
    return definition


def metrics_of(definition: Definition) -> list[str]:
    return [name for name in _terms(definition, _made_up()) if name != "loss"]


def _with_options(kind: type[Definition], spec: ObjectiveSpec) -> Definition:
    try:
        return kind.model_validate(spec.options)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(".".join(map(str, ["objective", *first["loc"]])), first["msg"]) from None


@torch.enable_grad()
def _try_out(definition: Definition) -> None:
    logps = _made_up().requires_grad_()
    terms, alone = _terms(definition, logps), _terms(definition, logps[:1])
    _require(isinstance(terms, dict) and "loss" in terms, "`terms` must return a dict with a loss")
    for name, values in terms.items():
        is_free = bool(re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name)) and name not in _TAKEN
        _require(is_free, f"{name!r} is taken, or is not a name in lower case such as my_metric")
        is_shaped = isinstance(values, Tensor) and values.shape == (len(logps),)
        _require(is_shaped, f"{name} must be a tensor with a value for each pair or target")
        is_apart = torch.allclose(values[:1].double(), alone[name].double())
        _require(is_apart, f"{name} is NaN, or depends on the others in its microbatch")
    _require(terms["loss"].requires_grad, "its loss has no gradient")


def _made_up() -> Tensor:
    return torch.tensor([-1.5, -0.25, -4.0], dtype=torch.float64)


def _terms(definition: Definition, logps: Tensor) -> Terms:
    if isinstance(definition, TokenObjective):
        return definition.terms(logps)
    targets = torch.ones_like(logps)
    reference = -targets if definition.uses_reference else targets * torch.nan
    return definition.terms(*(Answers(n * logps, n * targets, reference) for n in (2, 3)))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise TypeError(f"{otherwise}.")
