"""Keeps this process's credentials out of specs, logs and events."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from skerry.faults import Fault

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|_KEY|_KEY_ID)$", re.IGNORECASE)
_KNOWN_FORMS = (
    r"\bhf_[A-Za-z0-9]{30,}",
    r"\bskt_[0-9a-f]{64}",
    r"(?<=://)[^/\s:@\"]*:[^/\s@\"]+(?=@)",  # a URI's user and password
    r"(?<=Signature=)[^&\s\"]+",  # of a signed URL
)


def redact(text: str) -> str:
    return _secrets(shortest=8).sub("[redacted]", text)


def secrets_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[Fault]:
    """A fault for each field that holds a secret. One under 16 characters may be chance."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in([key], path)
            yield from secrets_in(item, (*path, redact(key)))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, path)
    elif isinstance(value, str) and _secrets(shortest=16).search(value):
        message = (
            "this holds a token or a password, and every user can read a job's spec. "
            "Remove it: workers take credentials from their environment."
        )
        yield Fault(field=".".join(path), message=message)


@cache
def _secrets(shortest: int) -> re.Pattern[str]:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    longest_first = sorted((v for v in values if len(v) >= shortest), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), *_KNOWN_FORMS]))
