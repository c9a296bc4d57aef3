"""The base of what the service sends."""

from pydantic import BaseModel, ConfigDict


class Response(BaseModel):
    """Ignores fields that it does not know, so that an old client reads a new server."""

    model_config = ConfigDict(extra="ignore", use_attribute_docstrings=True)
