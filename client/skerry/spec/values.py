"""The kinds of value that a spec holds, each with one sentence that says what it expects."""

import reprlib
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import PydanticCustomError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""The bounds of a spec's text, in a file or in a request."""

Auto = Literal["auto"]


def fault(message: str) -> PydanticCustomError:
    return PydanticCustomError("spec", "{message}", {"message": message})


def expects(wanted: str) -> WrapValidator:
    """Report one fault for the field, where pydantic would give one for each member of a union."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            parsed = handler(value)
        except ValidationError:
            pass
        else:
            if _switches(parsed) == _switches(value):  # true is not 1, nor 1 true
                return parsed
        raise fault(f"expected {wanted}, got {reprlib.repr(value)}.")

    return WrapValidator(check)


def _switches(value: Any) -> int:
    items = value if isinstance(value, list | tuple) else [value]
    return sum(isinstance(item, bool) for item in items)


def one_of(*choices: str) -> WrapValidator:
    return expects(f"{', '.join(choices[:-1])} or {choices[-1]}")


Whole = Annotated[int, Field(ge=1, lt=2**31)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
Amount = Annotated[Finite, Field(ge=1e-9, le=1e9)]
"""What sizes and times are worked out from, which a float's extremes would overflow."""
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]

Priority = Annotated[int, Field(gt=-(2**31), lt=2**31)]

Switch = Annotated[bool, expects("true or false")]
Count = Annotated[Whole, expects("a whole number from 1")]
OptionalCount = Annotated[Whole | None, expects("a whole number from 1, or null")]
Degree = Annotated[Whole | Auto, expects("a whole number from 1, or auto")]
NonNegative = Annotated[Finite, Field(ge=0), expects("a number from 0")]
OptionalText = Annotated[Text | None, expects("text, or null")]
Revision = Annotated[
    Annotated[str, Field(max_length=255, pattern=r"^[\w+@-]+([./][\w+@-]+)*$")] | None,
    expects("a branch, tag or commit (in quotes if it looks like a number), or null"),
]
WireType = Annotated[Literal["fp32", "bf16"], one_of("fp32", "bf16")]
OptionalWireType = Annotated[Literal["fp32", "bf16"] | None, one_of("fp32", "bf16", "null")]
NetworkName = Annotated[Text, expects("an NCCL network: IB, Socket or a plugin's name")]
