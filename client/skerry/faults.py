"""What is wrong with an input, field by field."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, ValidationError


class Fault(BaseModel, frozen=True):
    field: str
    """A dotted path such as `train.steps`, or `file:line` where the file did not parse."""
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class SkerryError(Exception):
    """The base of Skerry's own errors."""


class SpecError(SkerryError, ValueError):
    """A spec that cannot run, with every fault found."""

    def __init__(self, errors: Iterable[Fault]) -> None:
        self.errors = list(errors)
        super().__init__(self.errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))

    @classmethod
    def at(cls, field: str, message: str) -> Self:
        return cls([Fault(field=field, message=message)])

    @classmethod
    def from_validation(cls, error: ValidationError) -> Self:
        return cls(
            Fault(field=".".join(map(str, line["loc"])), message=line["msg"])
            for line in error.errors()
        )
