"""Answers that are found by a chat's frame are those that rendering each turn would give."""

import random

import pytest

from skerry_worker.corpus.documents.turns import Chat
from skerry_worker.corpus.templates.sandbox import Renderer
from tests.data.templates import QUIRKS, compiled, template
from tests.data.test_shapes import chat

TEMPLATES = QUIRKS | {
    "trims only the last": template("{{ m.content | trim if loop.last else m.content }}"),
    "drops the system": template("{{ m.content if m.role != 'system' }}"),
    "repeats": template("{{ m.content * 2 if m.role == 'user' else m.content }}"),
    "escapes": template("{{ m.content | tojson }}"),
    "prompts by content": template()
    + "{{ '!' if add_generation_prompt and '/fast' in messages[-1].content }}",
}
USUAL = ["a", "two words", " padded\n", "日本 🙂", "{0} <user>"]
CONTENTS = [*USUAL * 4, "<think>hm</think>so", "/fast", "ended<end>"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_frame_changes_no_answer_and_no_warning(name):
    written, draw = compiled(TEMPLATES[name]), random.Random(0)
    for _ in range(40):
        messages = chat(*draw.choices(CONTENTS, k=draw.randint(4, 5)))
        messages[1]["weight"] = draw.randint(0, 1)
        messages[:0] = [{"role": "system", "content": "Be brief."}] * draw.randint(0, 1)
        assert written.write(Chat(messages)) == written.write_by_turn(Chat(messages))


@pytest.mark.parametrize("name", ["plain", "trims", "strips past reasoning"])
def test_a_chat_like_an_earlier_one_is_rendered_once(name, monkeypatch):
    written, renderings, render = compiled(TEMPLATES[name]), [], Renderer.__call__
    written.write(Chat(chat("a ", *"bcdef")))
    monkeypatch.setattr(Renderer, "__call__", lambda *args: renderings.append(1) or render(*args))
    examples, _ = written.write(Chat(chat("one ", "two", "three", "four", "five", "six")))
    answers = [answer for example in examples for answer in example[1::2]]
    assert [each.rpartition("think>")[2] for each in answers] == [
        "two<end>",
        "four<end>",
        "six<end>",
    ]
    assert len(renderings) == 1
