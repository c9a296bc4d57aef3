"""Which words of a quoted message the product cannot have printed."""

import ast
import errno
import os
import re
from functools import cache

from tests.docs.pages import ROOT

HOLE = "\0"
PROSE = re.compile(r"(?<![^\s(])[A-Za-z][a-z]+(?=[.,:;?)]*(?:\s|$))")
"""Plain words. Numbers, paths, addresses and quoted names are values that fill a template."""
EXAMPLE_VALUES = {"ada", "mamba", "lo"}


def strange_words(message):
    """Those outside the literal parts of every sentence of the source that the message holds."""
    message = " ".join(message.split())
    spans = []
    for parts in _sentences():
        if all(part in message for part in parts):
            for match in re.finditer(".*?".join(f"({re.escape(p)})" for p in parts), message):
                spans += match.regs[1:]
    return [
        word[0]
        for word in PROSE.finditer(message)
        if word[0] not in EXAMPLE_VALUES
        and not any(start <= word.start() and word.end() <= end for start, end in spans)
    ]


@cache
def _sentences():
    """Each as the literal parts between its holes."""
    texts = [os.strerror(number) for number in errno.errorcode]
    for package in ("client", "service", "worker"):
        for file in (ROOT / package).rglob("*.py"):
            texts += _strings(ast.parse(file.read_text()))
    sentences = (each for text in texts for each in re.split(r"(?<=[.?]) ", " ".join(text.split())))
    return {parts for each in sentences if (parts := tuple(filter(None, each.split(HOLE))))}


def _strings(node):
    match node:
        case ast.Expr(ast.Constant()):  # a docstring
            return
        case ast.Constant(str(text)):
            yield text.replace("{}", HOLE)  # for str.format
        case ast.JoinedStr(parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else HOLE for p in parts)
            for part in parts:
                if isinstance(part, ast.FormattedValue):
                    yield from _strings(part.value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _strings(child)
