"""Keeps this process's credentials out of specs, logs and events."""

import os
import re
from functools import cache

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|_KEY|_KEY_ID)$", re.IGNORECASE)
_KNOWN_FORMS = (
    r"\bhf_[A-Za-z0-9]{30,}",
    r"\bskt_[0-9a-f]{64}",
    r"(?<=://)[^/\s:@\"]*:[^/\s@\"]+(?=@)",  # a URI's user and password
    r"(?<=Signature=)[^&\s\"]+",  # of a signed URL
)


def redact(text: str) -> str:
    return _secrets(shortest=8).sub("[redacted]", text)


def has_secret(text: str) -> bool:
    """One under 16 characters may be there by chance."""
    return bool(_secrets(shortest=16).search(text))


@cache
def _secrets(shortest: int) -> re.Pattern[str]:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    longest_first = sorted((v for v in values if len(v) >= shortest), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), *_KNOWN_FORMS]))
