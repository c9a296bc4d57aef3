"""What several routes take. Bodies are bounded, and as JSON strict."""

import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from difflib import get_close_matches
from itertools import count
from typing import Annotated, Any, TypeVar, get_origin

from fastapi import Depends, HTTPException, Query, Request
from fastapi.dependencies.models import Dependant
from pydantic import BaseModel, ValidationError

from skerry.faults import Fault, SpecError
from skerry.job import Page
from skerry.spec.job import MAX_TAGS
from skerry.spec.values import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from skerry_service.api.examples.requests import CHANGES, SPECS, SWEEP
from skerry_service.service import Service
from skerry_service.store.summaries import PLACE_IN_QUEUE

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


async def chunks(request: Request, limit: int, advice: str) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes. {advice}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise too_large
        yield chunk


def parse_json(body: bytes) -> tuple[Any, list[Fault]]:
    """The document, and those faults of its text that leave the rest worth checking."""
    try:
        document = json.loads(body, object_pairs_hook=_Map)
        json.dumps(document, ensure_ascii=False).encode()  # an escape can be half a character
    except json.JSONDecodeError as error:
        message = f"not JSON: {error.msg}, at column {error.colno}. Send JSON."
        raise SpecError.at(f"body:{error.lineno}", message) from None
    except UnicodeError:
        raise SpecError.at("body", "not valid Unicode. Send UTF-8.") from None
    except ValueError:
        raise SpecError.at("body", "a number has too many digits.") from None
    except RecursionError:
        raise SpecError.at("body", f"nested more than {MAX_DEPTH} deep.") from None
    return document, list(_faults(document, (), count(1)))


class _Map(dict[str, object]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def _faults(value: Any, path: tuple[str, ...], values: Iterator[int]) -> Iterator[Fault]:
    if next(values) > MAX_VALUES:
        advice = "Name many files by a folder or a glob."
        raise SpecError.at("body", f"it holds more than {MAX_VALUES:,} values. {advice}")
    if len(path) > MAX_DEPTH:
        raise SpecError.at(".".join(path[:3]), f"nested more than {MAX_DEPTH} deep.")
    if isinstance(value, _Map):
        for key in value.repeated:
            yield Fault(field=".".join((*path, key)), message="this key is given twice. Keep one.")
        for key, item in value.items():
            yield from _faults(item, (*path, key), values)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _faults(item, (*path, str(index)), values)
    elif isinstance(value, float) and not math.isfinite(value):
        yield Fault(field=".".join(path), message=f"{value} is not a number that JSON has.")


def body_of(schema: dict[str, Any], *, required: bool = True, **notes: Any) -> dict[str, Any]:
    """Routes read bodies themselves: FastAPI would, without a bound, before it knew the caller."""
    content = {"application/json": {"schema": schema, **notes}}
    return {"requestBody": {"required": required, "content": content}}


SPEC_BODY = body_of({"$ref": "#/components/schemas/JobSpec"}, examples=SPECS)
SWEEP_BODY = body_of(
    {
        "type": "object",
        "required": ["sweep"],
        "additionalProperties": False,
        "properties": {
            "spec": {"type": "object", "description": "A spec, which may lack the swept fields."},
            "sweep": {
                "type": "object",
                "description": "The values to try for each field, such as `optimizer.lr`.",
                "minProperties": 1,
                "additionalProperties": {"type": "array", "minItems": 1},
            },
        },
    },
    example=SWEEP,
)
CHANGES_BODY = body_of(
    {"type": ["object", "null"], "description": "Any part of a spec. Its keys may be dotted."},
    required=False,
    examples=CHANGES,
)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _body(request: Request) -> bytes:
    advice = "Data belongs in an upload, and many files in a folder or a glob."
    return b"".join([chunk async for chunk in chunks(request, MAX_BYTES, advice)])


Body = Annotated[bytes, Depends(_body)]


def strict_json(body: bytes) -> Any:
    document, faults = parse_json(body)
    if faults:
        raise SpecError(faults)
    return document


def strict_model(model: type[Model], body: bytes) -> Model:
    try:
        return model.model_validate(strict_json(body))
    except ValidationError as error:
        raise SpecError.from_validation(error) from None


def _changes(body: Body) -> Any:
    changes = strict_json(body.strip() or b"null")
    return {} if changes is None else changes


Changes = Annotated[Any, Depends(_changes)]
Limit = Annotated[int, Query(ge=1, le=10_000, description="The most items in the page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The last page's `next`.")]
QueueCursor = Annotated[
    str | None, Query(pattern=PLACE_IN_QUEUE, description="The last page's `next`.")
]
Search = Annotated[
    str, Query(max_length=200, description="Words, each a part of the name, id, owner or a tag.")
]
Owner = Annotated[
    str | None, Query(min_length=1, max_length=200, description="The name of a token.")
]
Tags = Annotated[
    tuple[str, ...], Query(max_length=MAX_TAGS, description="Repeatable. A job must have them all.")
]


def page_of(items: Sequence[T], cursor: int | None, limit: int) -> Page[T]:
    stop = (cursor or 0) + limit
    return Page(items=list(items[cursor:stop]), next=str(stop) if stop < len(items) else None)


async def refuse_unknown_parameters(request: Request) -> None:
    """A misspelt filter would otherwise give every job, as if all had matched."""
    given = request.query_params
    known = _repeatable(request.scope["route"].dependant) if given else {}
    faults = []
    for name in given:
        if name not in known:
            near = get_close_matches(name.lower(), known, n=1)
            others = f"This route takes {', '.join(known) or 'none'}."
            hint = f"Did you mean {near[0]}?" if near else others
            faults.append(Fault(field=name, message=f"unknown parameter. {hint}"))
        elif len(given.getlist(name)) > 1 and not known[name]:
            faults.append(Fault(field=name, message="this parameter is given twice. Keep one."))
    if faults:
        raise SpecError(faults)


def _repeatable(route: Dependant) -> dict[str, bool]:
    """For each of the route's query parameters, whether it takes several values."""
    found = {
        each.alias: get_origin(each.field_info.annotation) in (list, tuple)
        for each in route.query_params
    }
    for dependency in route.dependencies:
        found |= _repeatable(dependency)
    return found
