"""Adapters and new rows for modules of transformers that a rank holds as they are."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.parametrize import register_parametrization

from skerry_worker.runtime.lora.selection import NewRows
from skerry_worker.runtime.lora.targets import Target


def adapt(
    module: nn.Module, target: Target, a: nn.Parameter, b: nn.Parameter, dropout: float
) -> None:
    # A router may be a subclass of Linear that returns its choices.
    if target.kind == "linear" and type(module).__name__.endswith(("Linear", "Conv1D")):
        module.lora = _Beside(a, b, target.scale, dropout)
        module.register_forward_hook(_add_adapter)
    else:
        _replace(module, target.weight, _Merged(target, a, b))


def train_rows(module: nn.Module, rows: NewRows, values: nn.Parameter) -> None:
    _replace(module, rows.weight, _WithRows(rows, values))


def _replace(module: nn.Module, weight: str, function: nn.Module) -> None:
    # Unsafe, since the check would compute with parameters that have no values yet.
    register_parametrization(module, weight.rpartition(".")[2], function, unsafe=True)


def _add_adapter(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return module.lora(inputs[0], output)


class _Beside(nn.Module):
    def __init__(self, a: nn.Parameter, b: nn.Parameter, scale: float, dropout: float) -> None:
        super().__init__()
        self.a, self.b, self.scale, self.dropout = a, b, scale, nn.Dropout(dropout)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        narrow = linear(self.dropout(x.to(self.a.dtype)), self.a) * self.scale
        return output + linear(narrow, self.b).to(output.dtype)


class _Merged(nn.Module):
    def __init__(self, target: Target, a: nn.Parameter, b: nn.Parameter) -> None:
        super().__init__()
        self.target, self.a, self.b = target, a, b

    def forward(self, weight: Tensor) -> Tensor:
        return self.target.merged(weight, self.a.to(weight.dtype), self.b.to(weight.dtype))


class _WithRows(nn.Module):
    def __init__(self, rows: NewRows, values: nn.Parameter) -> None:
        super().__init__()
        self.rows, self.values = rows, values

    def forward(self, table: Tensor) -> Tensor:
        return self.rows.merged(table, self.values.to(table.dtype))
