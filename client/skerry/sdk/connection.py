"""Requests to the service: the token, retries, pages, and refusals as exceptions."""

import json
import logging
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from skerry.faults import Fault, SkerryError, SpecError
from skerry.job import Page
from skerry.response import Response
from skerry.sdk.errors import ApiError, AuthError, NotFoundError, RateError, UnreachableError
from skerry.sdk.io import Io, Reply
from skerry.sdk.settings import Settings

T = TypeVar("T")
Model = TypeVar("Model", bound=Response)

# Reading is slow to time out because a submit may wait for a model's config to download.
READ_S = 300.0
CONNECT_S = 10.0
SHORTEST_S = 5.0
"""What a request gets even when its caller's time is up."""
BRIEF_PATIENCE_S = 1.0
SILENT_PATIENCE_S = 5.0
RATE_PATIENCE_S = 60.0
PASSING_STATUSES = (429, 502, 503, 504)


def timeout_within(seconds: float) -> httpx.Timeout:
    seconds = max(seconds, SHORTEST_S)
    return httpx.Timeout(min(seconds, READ_S), connect=min(seconds, CONNECT_S))


class Patience:
    """Paces the retries of one call, and gives up when an outage has lasted too long."""

    def __init__(self, io: Io, seconds: float) -> None:
        self._io = io
        self._seconds = seconds
        self._since: float | None = None
        self._told = False

    def reset(self) -> None:
        self._since, self._told = None, False

    async def pause(self, error: SkerryError) -> None:
        """Wait before the next try, or raise `error` if there should be none."""
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        lasting = isinstance(error, ApiError) and error.status not in PASSING_STATUSES
        # A service that says "slow down" is there, and will serve this soon.
        seconds = max(self._seconds, RATE_PATIENCE_S * isinstance(error, RateError))
        if lasting or waited >= seconds:
            raise error
        if waited >= SILENT_PATIENCE_S and not self._told:
            self._told = True
            logging.getLogger("skerry").warning("%s Trying again for %g s.", error, seconds)
        await self._io.sleep(min(waited + 0.1, 2, seconds - waited))


class Connection:
    def __init__(self, io: type[Io], settings: Settings, reconnect_s: float) -> None:
        self.settings = settings
        self.reconnect_s = reconnect_s
        is_tls = httpx.URL(settings.url).scheme == "https"
        # Plain HTTP gets a context that trusts nobody, since certificates are slow to load.
        tls = httpx.create_ssl_context() if is_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.io = io(
            base_url=f"{settings.url}/v1",
            headers={"Authorization": f"Bearer {settings.token}"} if settings.token else {},
            timeout=timeout_within(READ_S),
            trust_env=not settings.is_local,  # HTTP_PROXY is not meant for this machine
            verify=tls,  # but SSL_CERT_FILE is
        )

    @asynccontextmanager
    async def open(self, method: str, path: str, **options: Any) -> AsyncGenerator[Reply, None]:
        """One try, which yields only a success. Of `params`, those that are None stay out."""
        if given := options.get("params"):
            options["params"] = {name: value for name, value in given.items() if value is not None}
        try:
            async with self.io.request(method, path, **options) as reply:
                if reply.status >= 300:
                    raise self._refusal(reply, await reply.read())
                yield reply
        except httpx.RequestError as error:
            raise self._silence(error) from None

    async def retry(
        self, attempt: Callable[[], Awaitable[T]], patience_s: float = BRIEF_PATIENCE_S
    ) -> T:
        patience = Patience(self.io, patience_s)
        while True:
            try:
                return await attempt()
            except (UnreachableError, ApiError) as error:
                await patience.pause(error)

    async def send(
        self, method: str, path: str, patience_s: float = BRIEF_PATIENCE_S, **options: Any
    ) -> bytes:
        """A retry never acts twice: a submit has its key, and a second resume is refused.

        So if the answer to a resume, a delete or a new token is lost, the call raises that refusal
        although it has worked.
        """

        async def attempt() -> bytes:
            async with self.open(method, path, **options) as reply:
                return await reply.read()

        return await self.retry(attempt, patience_s)

    async def fetch(self, model: type[Model], method: str, path: str, **options: Any) -> Model:
        body = await self.send(method, path, **options)
        try:
            return model.model_validate_json(body)
        except ValidationError as error:
            raise self._stranger(200) from error

    async def collect(
        self, page_model: type[Page[T]], path: str, limit: int | None = None, **params: Any
    ) -> list[T]:
        """The items of every page, or the first `limit` of them."""
        items: list[T] = []
        while True:
            page = await self.fetch(page_model, "GET", path, params=params)
            items += page.items
            if page.next is None or (limit is not None and len(items) >= limit):
                return items[:limit]
            params["cursor"] = page.next

    def _silence(self, error: httpx.RequestError) -> UnreachableError:
        cause = str(error) or type(error).__name__
        advice = (
            "Set SSL_CERT_FILE to the certificate of the authority that signed the server's."
            if "CERTIFICATE_VERIFY_FAILED" in cause
            else "Start the service with `skerry serve`, or set SKERRY_URL to where it runs."
        )
        return UnreachableError(f"No answer from {self.settings.url} ({cause}). {advice}")

    def _refusal(self, reply: Reply, body: bytes) -> SkerryError:
        status = reply.status
        if status == 401:
            url, source = self.settings.url, self.settings.token_source
            found = "refused the token from" if self.settings.token else "needs a token; none is in"
            advice = (
                "Set SKERRY_TOKEN to a token from its operator, "
                "or to the contents of the file `token` in its SKERRY_HOME."
            )
            return AuthError(status, f"The service at {url} {found} {source}. {advice}")
        try:
            problem = json.loads(body)
            detail = str(problem["detail"])
            faults = [Fault.model_validate(fault) for fault in problem.get("errors") or []]
        except (ValueError, KeyError, TypeError):
            return self._stranger(status)
        if status == 422 and faults:
            return SpecError(faults)
        if status == 429 and "Retry-After" in reply.headers:
            return RateError(status, detail)
        if status == 403:
            return AuthError(status, detail)
        return _error_class(status)(status, detail)

    def _stranger(self, status: int) -> ApiError:
        message = f"{self.settings.url} answered HTTP {status}, but not as Skerry does."
        return _error_class(status)(status, f"{message} Check SKERRY_URL and any proxy on the way.")


def _error_class(status: int) -> type[ApiError]:
    return NotFoundError if status == 404 else ApiError
