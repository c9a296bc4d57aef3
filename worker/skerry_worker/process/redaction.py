"""Keeps this node's credentials out of logs and events. The service does the same for its own."""

import os
import re
from functools import cache

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|_KEY|_KEY_ID)$", re.IGNORECASE)
_SHORTEST = 8
_KNOWN_FORMS = (
    r"\bhf_[A-Za-z0-9]{30,}",  # `hf auth login` keeps it in a file
    r"\bskt_[0-9a-f]{64}",
    r"(?<=://)[^/\s:@\"]*:[^/\s@\"]+(?=@)",  # a URI's user and password
    r"(?<=Signature=)[^&\s\"]+",  # of a signed URL
)


def redact(text: str) -> str:
    return _secrets().sub("[redacted]", text)


@cache
def _secrets() -> re.Pattern[str]:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    longest_first = sorted((v for v in values if len(v) >= _SHORTEST), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), *_KNOWN_FORMS]))
