"""Models whose fields' docstrings describe them in a JSON Schema.

pydantic's `use_attribute_docstrings` reads each class's source as it is defined, which would be
half of every process's time in importing these models. Only a schema needs the texts.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise

from pydantic import BaseModel, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema


class Described(BaseModel):
    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema, texts = handler(core_schema), descriptions(cls)
        for name, field in handler.resolve_ref_schema(schema).get("properties", {}).items():
            if text := texts.get(name):
                field.setdefault("description", text)
        return schema


def descriptions(model: type[Described]) -> dict[str, str]:
    """By field, with those of its bases."""
    texts: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if issubclass(base, Described):
            texts |= _docstrings(base.__module__).get(base.__qualname__, {})
    return texts


@cache
def _docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class and field."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):  # it has no source, as in a notebook
        return {}
    found: dict[str, dict[str, str]] = {}
    for model in (each for each in tree.body if isinstance(each, ast.ClassDef)):
        for statements in pairwise(model.body):
            match statements:
                case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                    found.setdefault(model.name, {})[field] = inspect.cleandoc(text)
    return found
