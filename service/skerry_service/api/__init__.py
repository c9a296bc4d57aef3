"""The REST API. A route parses, calls one function and returns."""

from skerry_service.api.app import create_app

__all__ = ["create_app"]
