"""Prometheus metrics of HTTP requests, and the middleware that takes them."""

import time
from http import HTTPMethod

from prometheus_client import Counter, Histogram, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30)
OWN_FAULTS = (500, 507)
OTHER = "other"
"""For any method or path that a client has made up, so that none makes a series."""


class HttpMetrics:
    def __init__(self) -> None:
        self._requests = Counter(
            "skerry_http_requests",
            "Requests that were answered.",
            ["method", "route", "status"],
            registry=None,
        )
        # A labelled series is born at its first error, and `increase` misses what it starts with.
        self._errors = Counter(
            "skerry_http_server_errors", "Requests that got status 500 or 507.", registry=None
        )
        self._seconds = Histogram(
            "skerry_http_request_duration_seconds",
            "Time until an answer began. A stream's length does not count.",
            ["method", "route"],
            buckets=BUCKETS,
            registry=None,
        )

    def note(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else OTHER
        route = _template(scope)
        self._requests.labels(method, route, status).inc()
        self._errors.inc(status in OWN_FAULTS)
        self._seconds.labels(method, route).observe(seconds)

    def collect(self) -> list[Metric]:
        return [*self._requests.collect(), *self._errors.collect(), *self._seconds.collect()]


class Measured:
    """Plain ASGI, so that a body passes through as it is sent."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, answered = time.perf_counter(), False

        async def send_and_note(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                self._metrics.note(scope, message["status"], time.perf_counter() - began)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            if scope["type"] == "http" and not answered:  # its handler is outside all middleware
                self._metrics.note(scope, 500, time.perf_counter() - began)
            raise


def _template(scope: Scope) -> str:
    if not (template := getattr(scope.get("route"), "path_format", None)):
        return OTHER
    # In newer releases of FastAPI a route does not know the prefix that it was included under.
    lacks_prefix = scope["path"].startswith("/v1/") and not template.startswith("/v1/")
    return f"/v1{template}" if lacks_prefix else template
