"""A chat template in the Jinja that `apply_chat_template` gives it.

transformers is not asked, since importing it would cost the templates' process seconds.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Message, Variables

MAX_CHARACTERS = 2**25
"""Twice what a chat may have, so that only a template's own growth reaches it."""
STAND_IN = "SkerryStandIn"
"""Takes a text's place, to show where a template writes it. No escaping changes it."""
GROWS = "it grows without end, far beyond what any chat needs."

Timer = Callable[[], AbstractContextManager[None]]


class TemplateFault(Exception):
    """What is wrong with a template itself, rather than with a chat."""


class Renderer:
    def __init__(self, source: str, variables: Variables, timer: Timer = nullcontext) -> None:
        self.source, self._timer = source, timer
        environment = _environment()
        try:
            with timer(), _bounded():  # compiling works out constants, such as 9 ** 9 ** 9
                self.sought = set(_sought(environment.parse(source)))
                self._template = environment.from_string(source, variables)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateFault(f"line {error.lineno} is not Jinja: {error.message}") from None
        except (SyntaxError, ValueError) as error:  # Python's own limits, as on nested loops
            raise TemplateFault(f"it does not compile: {error}") from None
        self._wants_parts = False
        if STAND_IN not in self._question():  # those of some models with vision read only lists
            self._wants_parts = True
            self._wants_parts = bool(re.search(f"(?<!['\"]){STAND_IN}", self._question()))

    def _question(self) -> str:
        with suppress(RowError):
            return self([{"role": "user", "content": STAND_IN}], prompt=True)
        return ""

    def __call__(self, messages: list[Message], *, prompt: bool = False, **variables: Any) -> str:
        """With `prompt`, the text that the model would be given to go on from."""
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        given = {"tools": None, "documents": None, **variables}
        given |= {"messages": messages, "add_generation_prompt": prompt}
        try:
            with self._timer(), _bounded():
                text = self._template.render(given)
        except TemplateFault:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise RowError(f"the model's chat template refuses this chat: {error!s:.500}") from None
        if len(text) > MAX_CHARACTERS:
            raise TemplateFault(GROWS)
        return text


def _in_parts(message: Message) -> Message:
    if isinstance(content := message["content"], str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message


@contextmanager
def _bounded() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OverflowError):
        raise TemplateFault(GROWS) from None
    except RecursionError:
        raise TemplateFault("it loops without end, or nests too deep.") from None


def _sought(tree: nodes.Template) -> Iterator[str]:
    """The texts that the template may look for in a content, such as `</think>` or `/no_think`."""
    found: list[nodes.Node] = [*tree.find_all(nodes.Assign)]
    for test in tree.find_all(nodes.Compare):
        if any(operand.op in ("in", "notin") for operand in test.ops):
            found.append(test.expr)
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        if isinstance(call, nodes.Call) or getattr(call, "name", "") == "replace":
            found += getattr(call, "args", [])
    for node in found:
        node = node.node if isinstance(node, nodes.Assign) else node
        for each in node.items if isinstance(node, nodes.Tuple | nodes.List) else [node]:
            if isinstance(each, nodes.Const) and isinstance(each.value, str) and each.value.strip():
                yield each.value


class _Generation(Extension):
    """`{% generation %}` marks targets for other trainers, and writes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Without names such as `__html__`, which Python or Jinja would look up and call."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Dict:
    """`dict` itself would hand out the methods that change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    now = datetime.now()  # one moment, or a prompt and its answer could differ in their date
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: now.strftime(format),
        namespace=_Namespace,
        dict=_Dict(),
    )
    return environment
