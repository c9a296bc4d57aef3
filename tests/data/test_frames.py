"""Answers that are found by a chat's frame are those that rendering it again would give."""

import random

import pytest

from skerry_worker.data.chat import Template
from skerry_worker.data.documents import Chat
from skerry_worker.data.tokenizer import CHATML, load_tokenizer
from tests.data.test_shapes import PLAIN, chat

TEMPLATES = {
    "plain": PLAIN,
    "chatml": CHATML,
    "special ending": CHATML.replace("<|im_end|>", "<|endoftext|>"),
    "trims": PLAIN.replace("m.content", "m.content | trim"),
    "last turn apart": PLAIN.replace("{{ m.content }}", "{{ '(a)' if loop.last }}{{ m.content }}"),
    "drops thoughts": PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
    "drops the system": PLAIN.replace("messages", "messages if m.role != 'system'"),
    "repeats": PLAIN.replace("m.content", "m.content * 2 if m.role == 'user' else m.content"),
}
CONTENTS = ["a", "two words", " padded\n", "日本 🙂", "hm</think>so", "<user>;", "a"]


def template_of(text):
    return Template(load_tokenizer({"name": None, "tokenizer": None, "chat_template": text}, ""))


def written(template, messages):
    warnings = []
    return template.write(Chat(messages), lambda *note: warnings.append(note)), warnings


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_frame_changes_no_answer_and_no_warning(name):
    quick, slow, draw = template_of(TEMPLATES[name]), template_of(TEMPLATES[name]), random.Random(0)
    slow._frame = lambda turns: None
    for _ in range(60):
        messages = chat(*draw.choices(CONTENTS, k=draw.randint(4, 7)))
        messages[1]["weight"] = draw.randint(0, 1)
        messages[:0] = [{"role": "system", "content": "Be brief."}] * draw.randint(0, 1)
        assert written(quick, messages) == written(slow, messages)


def test_a_chat_like_an_earlier_one_is_rendered_once():
    template, renderings = template_of(CHATML), []
    written(template, chat(*"abcdef"))
    render = template._render
    template._render = lambda *args, **options: renderings.append(1) or render(*args, **options)
    (text, spans), _ = written(template, chat("one", "two", "three", "four", "five", "six"))
    assert [text[start:stop].partition("<")[0] for start, stop in spans] == ["two", "four", "six"]
    assert len(renderings) == 1
