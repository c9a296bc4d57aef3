"""Parquet's structs as the objects that they were made from.

A struct has the keys of every row, so a call would get the arguments of all the others, as nulls.
Those go. Where a null may be the row's own, its tool's schema tells, or the row is refused.
"""

from collections.abc import Callable
from typing import Any

from skerry_worker.corpus.documents.columns import OTHER_NAMES, RowError, fold
from skerry_worker.corpus.documents.tool_calls import ARGUMENTS, read_tools

TOOLS = ("tools", *OTHER_NAMES["tools"])
FREE_FORM = (*ARGUMENTS, "input_schema", "response")
"""Keys under which an object is the user's own, and a null means something."""

Restore = Callable[[Any, Any, dict[str, Any]], Any]
"""Takes a value, its JSON schema if that is known, and the row's schemas by tool."""


def row_restorer(fields: Any) -> Callable[[dict[str, Any]], None]:
    """For an Arrow schema. The function changes a row in place, or raises `RowError`."""
    nested = [field for field in fields if str(field.type).count("struct<") > 1]
    columns = {field.name: _restorer(field.type, False, True) for field in nested}
    tools = next((field.name for field in fields if fold(field.name) in TOOLS), "")

    def restore(row: dict[str, Any]) -> None:
        if not columns:
            return
        if tools in columns:
            row[tools] = columns[tools](row[tools], None, {})
        functions = [_object(t.get("function", t)) for t in read_tools(row.get(tools), "tools")]
        schemas = {str(function.get("name")): function.get("parameters") for function in functions}
        for name in columns.keys() - {tools}:
            row[name] = columns[name](row[name], None, schemas)

    return restore


def _restorer(kind: Any, is_free: bool, is_outermost: bool = False) -> Restore:
    """The outermost object keeps its nulls, such as a message's `content`."""
    from pyarrow import types

    if types.is_struct(kind):
        own = {each.name: _restorer(each.type, is_free or each.name in FREE_FORM) for each in kind}
        # No row gave such a key a value, so it is there because some row gave it a null.
        written = {each.name for each in kind if is_free and types.is_null(each.type)}

        def struct(value: Any, schema: Any, schemas: dict[str, Any]) -> Any:
            if value is None:
                return None
            found, properties = {}, _object(_object(schema).get("properties"))
            for key, held in value.items():
                is_call = not is_free and key in ARGUMENTS
                inner = schemas.get(str(value.get("name"))) if is_call else properties.get(key)
                if held is not None:
                    found[key] = own[key](held, inner, schemas)
                elif is_outermost or _is_own_null(key, _object(schema), key in written):
                    found[key] = None
            return found

        return struct
    if types.is_map(kind):  # which holds just its own keys
        item = _restorer(kind.item_type, is_free)
        return lambda value, _, schemas: (
            value and {k: item(v, None, schemas) for k, v in value.items()}
        )
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _restorer(kind.value_type, is_free, is_outermost)
        return lambda value, schema, schemas: (
            value and [item(each, _object(schema).get("items"), schemas) for each in value]
        )
    return _number if types.is_floating(kind) else lambda value, schema, schemas: value


def _is_own_null(key: str, schema: dict[str, Any], was_written: bool) -> bool:
    if isinstance(required := schema.get("required"), list) and key in required:
        return True
    properties = _object(schema.get("properties"))
    if properties and key not in properties:
        return False
    if was_written or "null" in _types(properties.get(key)):
        raise RowError(
            f"Parquet does not tell whether {key!r} is null or absent here. "
            "Store arguments and tools as JSON strings, or the rows as JSONL."
        )
    return False


def _number(value: float | None, schema: Any, schemas: dict[str, Any]) -> float | None:
    """One row's 1.5 makes another's 1 a 1.0."""
    is_whole = value is not None and value.is_integer() and "integer" in _types(schema)
    return int(value or 0) if is_whole else value


def _types(schema: Any) -> list[Any]:
    own, others = _object(schema).get("type"), _object(schema).get("anyOf")
    further = [kind for each in others for kind in _types(each)] if isinstance(others, list) else []
    return [*(own if isinstance(own, list) else [own]), *further]


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
