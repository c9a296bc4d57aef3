"""The base of what the service sends."""

from typing import Any

from pydantic import ConfigDict

from skerry.described import Described


class Response(Described):
    """Ignores fields that it does not know, so that an old client reads a new server.

    Fields read as attributes, and by key as in the JSON: `event.type` is `event["type"]`.
    """

    model_config = ConfigDict(extra="ignore")

    def __contains__(self, key: str) -> bool:
        return key in type(self).model_fields or key in (self.model_extra or {})

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default
