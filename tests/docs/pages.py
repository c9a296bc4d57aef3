"""The manual as a Markdown parser sees it."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        """The name under which a spec's first line says to save it."""
        named = re.match(r"# (\S+\.yaml)\n", self.text)
        return named and named[1]


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()
        self.name = path.relative_to(ROOT).as_posix().removeprefix("docs/")
        self._tree = SyntaxTreeNode(MarkdownIt().enable("table").parse(self.text))

    def __str__(self):
        return self.name

    @cached_property
    def blocks(self):
        return [
            Block(self.name, node.map[0] + 1, node.info or "text", node.content)
            for node in within(self._tree, "fence", "code_block")
        ]

    @cached_property
    def code(self):
        return code(self._tree)

    @cached_property
    def links(self):
        nodes = within(self._tree, "link", "image")
        return [node.attrs.get("href") or node.attrs["src"] for node in nodes]

    @cached_property
    def anchors(self):
        """As GitHub makes them."""
        titles = (plain(node).lower() for node in within(self._tree, "heading"))
        return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}

    def column(self, *headers):
        """The cells under any of these headers, in all tables."""
        return [cell for row in self.rows for header, cell in row.items() if header in headers]

    @cached_property
    def rows(self):
        rows = []
        for table in within(self._tree, "table"):
            head, *body = within(table, "tr")
            headers = [plain(cell) for cell in head.children]
            rows += [dict(zip(headers, row.children, strict=True)) for row in body]
        return rows


def within(node, *types):
    return [each for each in node.walk() if each.type in types]


def code(node):
    return [each.content for each in within(node, "code_inline")]


def plain(node):
    return "".join(each.content for each in within(node, "text", "code_inline"))


_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {page.name: page for page in map(Page, _PATHS)}
TASKS = [page for page in PAGES.values() if page.name.startswith("tasks/")]


def blocks(*languages):
    found = [block for page in PAGES.values() for block in page.blocks]
    return [block for block in found if not languages or block.language in languages]
