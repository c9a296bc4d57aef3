"""The one rule for a store's or the Hub's passing errors: try again, after ever longer waits."""

import re
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import tenacity

ATTEMPTS = 8
FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 30
PATIENCE_S = 120
"""Ends the attempts sooner where each is slow, as when a library retries within it."""
LONGEST_ASKED_WAIT_S = 300
"""The Hub counts requests over five minutes."""

BROKEN_CONNECTION = {
    *("ConnectionError", "TimeoutError"),  # Python's, and botocore's of the same name
    *("NetworkError", "RemoteProtocolError", "TimeoutException"),  # httpx
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
}
"""By name, since these libraries are optional and slow to import."""

P = ParamSpec("P")
T = TypeVar("T")


def retried(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """The result of a call that is safe to repeat. Its last error is raised as it is."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_passing),
        wait=_wait,
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(PATIENCE_S),
        reraise=True,
    )(call, *args, **kwargs)


def is_passing(error: BaseException) -> bool:
    """Whether it is, or came of, a 408, a 429, a 5xx, a timeout or a broken connection."""
    for cause in _causes(error):
        if type(cause).__name__ == "OfflineModeIsEnabled":  # a ConnectionError that no wait mends
            return False
        if status := _answer(cause)[0]:
            return status in (408, 429) or status >= 500
        if any(kind.__name__ in BROKEN_CONNECTION for kind in type(cause).__mro__):
            return True
    return False


def _wait(state: tenacity.RetryCallState) -> float:
    # At random within its upper half, so that nodes that failed together come back apart.
    half = tenacity.wait_exponential(FIRST_WAIT_S / 2, LONGEST_WAIT_S / 2)(state)
    asked = map(_asked_wait, _causes(state.outcome.exception() if state.outcome else None))
    least = min(max(asked, default=0), LONGEST_ASKED_WAIT_S)
    return max(half, least) + tenacity.wait_random(0, half)(state)


def _asked_wait(error: BaseException) -> int:
    headers = _answer(error)[1]
    said = re.fullmatch(r"(\d+)", headers.get("retry-after", ""))
    said = said or re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))  # the Hub's way
    return int(said[1]) if said else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """File systems wrap their clients' errors. An interruption is never looked behind."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: BaseException) -> tuple[int, Any]:
    """The failing HTTP status that the error carries, or 0, and the headers."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        about = response.get("ResponseMetadata", {})
        return about.get("HTTPStatusCode", 0), about.get("HTTPHeaders", {})
    return getattr(response, "status_code", 0), getattr(response, "headers", {})
