"""The spec's `objective`, and what is known of one without importing its code.

A plugin needs torch, so only a worker's runtime loads it. The group of its entry point tells the
corpus which data it reads, and the probe of the model tells the service.
"""

import difflib
import re
import reprlib
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Annotated, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from skerry.described import Described
from skerry.faults import SpecError
from skerry.spec.values import Amount, expects, fault

NEXT_TOKEN, DPO = "next_token", "dpo"
TOKEN_PLUGINS, PAIR_PLUGINS = "skerry.token_objectives", "skerry.pair_objectives"
_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    reads_pairs: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, given: Mapping[str, object]) -> object:
        if others := [key for key in given if key not in cls.model_fields]:
            message = f"unknown key. The keys here are {', '.join(['name', *cls.model_fields])}."
            errors = [InitErrorDetails(type=fault(message), loc=(k,), input=None) for k in others]
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return given


class DpoOptions(Options):
    reads_pairs = True
    beta: Annotated[Amount, expects("a number above 0, such as 0.1")] = 0.1


BUILT_IN: dict[str, type[Options]] = {NEXT_TOKEN: Options, DPO: DpoOptions}


class ObjectiveSpec(Described):
    """A name. Every other key is an option of that objective."""

    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, json_schema_extra={"additionalProperties": True}
    )
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    name: Annotated[str, Field(pattern=_NAME), expects("next_token, dpo or a plugin's name")]
    """`next_token`, `dpo`, or a plugin that the operator has installed."""

    @property
    def options(self) -> dict[str, JsonValue]:
        return self.__pydantic_extra__

    @property
    def reads_pairs(self) -> bool:
        """Raises `SpecError`, as `plugin` does."""
        plugin = self.plugin()
        return plugin.group == PAIR_PLUGINS if plugin else BUILT_IN[self.name].reads_pairs

    def plugin(self, machine: str = "this machine") -> EntryPoint | None:
        """None for one that is built in. Raises `SpecError` unless just one is installed here."""
        if self.name in BUILT_IN:
            return None
        plugins = [*entry_points(group=TOKEN_PLUGINS), *entry_points(group=PAIR_PLUGINS)]
        found = [plugin for plugin in plugins if plugin.name == self.name]
        if len(found) == 1:
            return found[0]
        if found:
            both = " and ".join(plugin.value for plugin in found)
            raise SpecError.at("objective", f"{both} are each named {self.name}. Uninstall one.")
        names = [*BUILT_IN, *sorted(plugin.name for plugin in plugins)]
        near = difflib.get_close_matches(self.name.lower(), names, n=1)
        advice = "An operator installs a plugin on every node, with pip."
        raise SpecError.at(
            "objective",
            f"{self.name} is not installed on {machine}, which has {', '.join(names)}. "
            + (f"Did you mean {near[0]}?" if near else advice),
        )

    @model_validator(mode="after")
    def _check_built_in(self) -> Self:
        """Its defaults are recorded, so that the job keeps them."""
        if kind := BUILT_IN.get(self.name):
            self.__pydantic_extra__ = kind.model_validate(self.options).model_dump()
        return self


def _as_map(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(_NAME, value):
        return {"name": value}
    if isinstance(value, Mapping | ObjectiveSpec):
        return value
    wanted = "next_token, dpo, a plugin's name, or a map such as {name: dpo, beta: 0.1}"
    raise fault(f"expected {wanted}, got {reprlib.repr(value)}.")


def _shortest(objective: ObjectiveSpec | str) -> ObjectiveSpec | str:
    """The field's default comes here as text, for the schema."""
    return objective if isinstance(objective, str) or objective.options else objective.name


Objective = Annotated[
    ObjectiveSpec,
    BeforeValidator(_as_map, json_schema_input_type=ObjectiveSpec | str),
    PlainSerializer(_shortest),
]
