"""YAML and JSON text as plain data.

PyYAML finds the structure. The meaning of bare words is decided here, because its own rules are
YAML 1.1's, in which `1e-4` is text, `010` is 8, `1:30` is 90 and a job named `no` is false.
"""

import re
from typing import Any

import yaml

from skerry.faults import Fault, SpecError
from skerry.spec.values import MAX_BYTES, MAX_DEPTH, MAX_VALUES

KeyPath = tuple[str, ...]

TEXT_FIELDS = {
    ("name",),
    ("tags",),
    ("model", "name"),
    ("model", "tokenizer"),
    ("model", "freeze"),
    ("model", "add_tokens"),
    ("lora", "targets"),
    ("lora", "adapter"),
    ("data", "train"),
    ("data", "train", "path"),
    ("data", "eval", "path"),
    ("data", "eval", "name"),
    ("network", "socket_ifname"),
}

_BARE = "bare"
_PLAIN_TAGS = {_BARE, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map"))}
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".nan", ".inf", "+.inf", "-.inf")},
}
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep."

# PyYAML would misread these, or stumble over them some lines later.
_JSON_SLIPS = [(r"^[ \t]*/[/*]", "JSON has no comments. Remove this one, or write YAML.")]
_YAML_SLIPS = [
    (r"^ *\t[ \t]*[^\s#]", "this line is indented with a tab. Use spaces."),
    (r"^ *(-|[\w.]+:)?\xa0", "this line has a no-break space, as from a web page. Use a space."),
    (r"^```", "this is a Markdown fence. Keep only what is inside it."),
]


def bare_value(word: str, path: KeyPath) -> Any:
    """What a word without quotes means in the field at `path`."""
    if not word and path == ("lora",):  # a heading alone has its defaults, and null is no LoRA
        return {}
    if word.lower() in ("", "~", "null"):
        return None
    is_column = path[:1] == ("data",) and "columns" in path  # such as 1, or no
    if path in TEXT_FIELDS or is_column or len(word) > 100:
        return word
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    return _WORDS.get(word.lower(), word)


def parse(text: str, source: str, path: KeyPath = ()) -> tuple[Any, list[Fault]]:
    """The value that `text` gives the field at `path`, and its keys given twice.

    Raises `SpecError` where there is no value to check further.
    """
    text = re.sub(r"\r\n?", "\n", text)
    documents = [node for node in _compose(text, source) if node.value != ""]
    builder = _Builder(source)
    if len(documents) > 1:
        raise builder.refusal(documents[1], "a second document starts here. Keep one job a file.")
    return (builder.build(documents[0], path) if documents else None), builder.faults


class _Composer(yaml.BaseLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            return _BARE
        return super().resolve(kind, value, implicit)

    def peek(self, index: int = 0) -> str:
        # JSON and YAML both allow tabs between tokens, where PyYAML takes only spaces.
        character = super().peek(index)
        return " " if character == "\t" else character

    def fetch_flow_collection_start(self, token: Any) -> None:
        # The scanner's time grows with the square of the open brackets.
        if self.flow_level > 4 * MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token)


def _compose(text: str, source: str) -> list[yaml.Node]:
    def refusal(index: int, message: str) -> SpecError:
        line = text.count("\n", 0, index) + 1
        return SpecError.at(f"{source}:{line}", message)

    for pattern, message in _JSON_SLIPS if text.lstrip().startswith(("{", "/")) else _YAML_SLIPS:
        if slip := re.search(pattern, text, re.MULTILINE):
            raise refusal(slip.start(), message)
    try:
        return list(yaml.compose_all(text, _Composer))
    except yaml.reader.ReaderError as error:
        message = f"U+{error.character:04X} is a control character. Remove it."
        raise refusal(error.position, message) from None
    except yaml.MarkedYAMLError as error:
        message = f"not valid YAML or JSON: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context}, line {error.context_mark.line + 1})"
        raise refusal(
            error.problem_mark.index if error.problem_mark else 0, f"{message}."
        ) from None
    except (ValueError, OverflowError):
        raise SpecError.at(source, "an escape such as \\U names no character.") from None
    except RecursionError:
        raise SpecError.at(source, _TOO_DEEP) from None


class _Builder:
    """Walks the nodes, an alias anew each time, so that the limits hold for what it expands to."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.faults: list[Fault] = []
        self.values = 0
        self.characters = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._count(node, depth)
        if node.tag not in _PLAIN_TAGS:
            tag = node.tag.replace("tag:yaml.org,2002:", "!!")
            raise self.refusal(node, f"a spec has no use for the tag {tag}. Remove it.")
        if isinstance(node, yaml.MappingNode):
            return self._map(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, path, depth + 1) for item in node.value]
        return bare_value(node.value, path) if node.tag == _BARE else self._text(node)

    def refusal(self, node: yaml.Node, message: str) -> SpecError:
        return SpecError.at(self._place(node), message)

    def _map(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.refusal(key_node, "a key must be a name, not a list or a map.")
            self._count(key_node, depth)
            key = self._text(key_node)
            if key in lines:
                field = ".".join((*path, key))
                message = f"{field} is given twice, first on line {lines[key]}. Keep one."
                self.faults.append(Fault(field=self._place(key_node), message=message))
            lines.setdefault(key, key_node.start_mark.line + 1)
            if key != "<<":
                own[key] = self.build(value_node, (*path, key), depth)
                continue
            bases = self.build(value_node, path, depth)
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise self.refusal(key_node, "<< merges a map, or a list of maps.")
                merged = base | merged
        return merged | own

    def _text(self, node: yaml.Node) -> str:
        try:  # JSON escapes a character beyond U+FFFF as two halves
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self.refusal(node, "this text holds half of a \\u pair.") from None

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH:
            raise self.refusal(node, _TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise self.refusal(
                node,
                f"with its aliases written out, the spec passes {MAX_VALUES:,} values or 1 MiB. "
                "Name many files by a folder or a glob.",
            )

    def _place(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}"
