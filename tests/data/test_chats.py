"""The targets are what the model writes at inference, after the prompt that it gets there."""

import itertools
import json
import random
import re
from collections import Counter

import pytest

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Chat
from skerry_worker.corpus.templates.sandbox import Renderer
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from tests.data.templates import (
    CALLS,
    QUIRKS,
    STOPS,
    THOUGHT,
    answer,
    call,
    compiled,
    refuses,
    result,
    shown,
    template,
    tokenizer_of,
    user,
)
from tests.data.test_shapes import INSTRUCT, templated

CALLED = '<call>f {"x": 1}</call>'
SYSTEM = {"role": "system", "content": "s"}
TWO = [user(), answer(), user("r"), answer("b")]


def written(source, *messages, stops=STOPS, **keys):
    chat = Chat(list(messages), **keys)
    return compiled(QUIRKS.get(source, source), stops, bool(chat.tools)).write(chat)


def generated(draw, reasons, at_once):
    """Each text is a word of its own: what the model writes starts with W, the rest with R."""
    numbers = itertools.count()

    def text(kind):
        return f"{kind}{next(numbers)}x" + draw.choice(["", " é 日本", ' "so"\nthen'])

    def thought():
        return {"reasoning_content": text("W")} if reasons and draw.random() < 0.7 else {}

    messages = [SYSTEM | {"content": text("R")}] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 3)):
        messages.append(user(text("R")))
        for _ in range(draw.randint(0, 2)):
            names = [f"W{next(numbers)}x" for _ in range(draw.randint(1, at_once))]
            messages.append(call(*names, **thought()))
            for each in messages[-1]["tool_calls"]:
                each["id"] = f"{next(numbers):09}"
                messages.append(result(text("R"), tool_call_id=each["id"]))
        messages.append(answer(text("W"), **thought()))
    return messages


@pytest.mark.parametrize("quirk", QUIRKS)
def test_each_answer_follows_its_real_prompt_and_ends_at_its_first_stop(quirk):
    stops = (*STOPS, "<user>", "<tool>") if "next role" in quirk else (*STOPS, "<tool>")
    render, draw = tokenizer_of(QUIRKS[quirk], stops).apply_chat_template, random.Random(0)
    for _ in range(25):
        messages = generated(draw, "reason" in quirk, 1 if "one call" in quirk else 2)
        examples = written(quirk, *messages, stops=stops).examples
        pairs = [("".join(e[:at]), e[at]) for e in examples for at in range(1, len(e), 2)]
        places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        options = {"tokenize": False, "enable_thinking": "reasoning_content" in str(messages)}
        for at, (prompt, target) in zip(places, pairs, strict=True):
            assert prompt == render(messages[:at], add_generation_prompt=True, **options)
            assert re.search("|".join(stops), target).end() == len(target)
            own = re.findall(r"W\d+x", json.dumps(messages[at]))
            assert sorted(re.findall(r"[RW]\d+x", target)) == sorted(own)
            whole = render(messages[: at + 1], **options)
            if whole.startswith(prompt) and quirk not in (
                "stops at the next role",
                "always prompts",
            ):
                assert whole.startswith(prompt + target)


@pytest.mark.parametrize(
    ("quirk", "messages", "expected"),
    [
        ("plain", TWO, ["<user>q<end> <assistant>[a<end>] <user>r<end> <assistant>[b<end>]"]),
        ("plain", TWO[1:], ["<assistant>[a<end>] <user>r<end> <assistant>[b<end>]"]),
        ("always prompts", TWO[:2], ["<user>q<end> <assistant>[a<end>]"]),
        (
            "ends the last answer its own way",
            TWO,
            [
                "<user>q<end><assistant>[a<return>]",
                "<user>q<end><assistant>a<end><user>r<end><assistant>[b<return>]",
            ],
        ),
        (
            "stops at the next role",
            [user(), call("f"), result(), answer()],
            [f"<user>q<assistant>[{CALLED}<tool>]r<assistant>[a<user>]"],
        ),
        (
            "writes results inside the call's turn",
            [user(), call("f"), result(), answer()],
            [f"<user>q<end><assistant>[{CALLED}<tool>]r;[a<end>]"],
        ),
        (
            "moves the system message",
            [SYSTEM, user(), answer()],
            ["<system><end> <user>sq<end> <assistant>[a<end>]"],
        ),
        (
            "takes one call a turn",
            [user(), call("f", "g"), result("2", name="g"), result("1", name="f")],
            [
                f"<user>q<end> <assistant>[{CALLED}<end>] <tool>1<end> "
                '<assistant>[<call>g {"x": 1}</call><end>]'
            ],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            TWO,
            ["user: q assistant:[ a]", "user: q assistant: a user: r assistant:[ b]"],
        ),
        (
            template("{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}"),
            TWO[:2],
            ["<user>q!<end> <assistant>[a<end>]"],
        ),
        (
            template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
            TWO[:2],
            ["<user>q<end> <assistant>[a<end>]"],
        ),
        (
            template(prompt="") + "<assistant><think></think>",
            TWO[:2],
            ["<user>q<end> <assistant><think></think>[a<end>]"],
        ),
        (
            template(end="<end>{{ '<assistant><end>' if m.tool_calls }}"),
            [user(), call("f")],
            [f"<user>q<end><assistant>[{CALLED}<end>]"],
        ),
        ("plain", [user(), answer("a<end>b")], ["<user>q<end> <assistant>[a<end>b<end>]"]),
    ],
)
def test_a_habit_of_templates_gives_these_examples(quirk, messages, expected):
    assert shown(written(quirk, *messages)) == expected


def test_a_turn_ends_at_its_own_token_though_the_model_declares_only_the_chats():
    found = written("ends the chat with another token", *TWO, stops=())
    assert found.examples[0][1::2] == ["a<end>", "b<end>"]


PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}"
)
CHANNEL = "{% if m.thinking %}(analysis){{ m.thinking }}(final){% endif %}{{ m.content }}"
STRIPS = template("{{ m.content.split('</think>')[-1] }}")
KEYED, TAGGED = answer(reasoning_content="hm"), answer("<think>hm</think>a")


@pytest.mark.parametrize(
    ("source", "message", "expected"),
    [
        ("strips past reasoning", KEYED, "[<think>hm</think>a<end>]"),
        ("strips past reasoning", TAGGED, "[<think>hm</think>a<end>]"),
        ("strips past reasoning", answer("[THINK]hm[/THINK]a"), "[<think>hm</think>a<end>]"),
        ("strips past reasoning", answer(), "[<think></think>a<end>]"),
        ("strips all reasoning", KEYED, "<think>\n[hm\n</think>\n\na<end>]"),
        ("strips all reasoning", TAGGED, "<think>\n[hm</think>a<end>]"),
        ("strips all reasoning", answer("hm</think>a"), "<think>\n[hm</think>a<end>]"),
        ("strips all reasoning", answer(), "<think>\n[</think>a<end>]"),
        ("reasons only when told to", KEYED, "[<think>hm</think>a<end>]"),
        ("reasons only when told to", answer(), "<think></think>[a<end>]"),
        (STRIPS, TAGGED, "[<think>hm</think>a<end>]"),
        (STRIPS, answer("<think>a</think>a"), "[<think>a</think>a<end>]"),
        (
            template("{% if m.tool_calls %}" + THOUGHT + "{% endif %}{{ m.content }}" + CALLS),
            call("f", reasoning_content="hm"),
            f"[<think>hm</think>{CALLED}<end>]",
        ),
        (template(CHANNEL), TAGGED, "[(analysis)hm(final)a<end>]"),
        (template(PARTS), KEYED, "[[THINK]hm[/THINK]a<end>]"),
        ("plain", TAGGED, "[<think>hm</think>a<end>]"),
    ],
)
def test_reasoning_is_a_target_in_the_templates_own_syntax(source, message, expected):
    assert shown(written(source, user(), message)) == [f"<user>q<end> <assistant>{expected}"]


def test_reasoning_that_later_turns_strip_is_learned_in_an_example_of_its_own():
    assert shown(written("strips past reasoning", user(), KEYED, user("r"), KEYED)) == [
        "<user>q<end> <assistant>[<think>hm</think>a<end>]",
        "<user>q<end> <assistant>a<end> <user>r<end> <assistant>[<think>hm</think>a<end>]",
    ]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("{{ c.function.name + ' ' + c.function.arguments }}", 'f {"x": 1}'),
        ("{{ c.function.name }} {{ c.function.arguments }}", 'f {"x": 1}'),
        ("{{ c.name }} {{ c.arguments | tojson }}", 'f {"x": 1}'),
        ("{{ c.id }} {{ c.function.arguments | tojson }}", 'functions.f:0 {"x": 1}'),
        ("{{ c | tojson }}", json.dumps(call("f")["tool_calls"][0])),
    ],
)
def test_a_call_is_spelt_as_the_template_reads_it(calls, expected):
    source = template(f"{{{{ m.content }}}}{{% for c in m.tool_calls %}}{calls}{{% endfor %}}")
    assert written(source, user(), call("f")).examples[0][1] == f"{expected}<end>"


def test_a_call_in_hermes_tags_is_respelt_unless_the_prompt_asks_for_them():
    tagged = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    rest = [answer(tagged), result("<tool_response>\nr\n</tool_response>"), answer()]
    expected = written("plain", user(), call("f"), result(), answer())
    assert written("plain", user(), *rest) == expected
    assert written("plain", user("Use <tool_call>."), *rest).examples[0][1] == f"{tagged}<end>"


@pytest.mark.parametrize("given", [{}, {"id": "call_Zx81bQ0pLm3v"}])
def test_a_call_and_its_result_get_an_id_that_the_template_takes(given):
    called = call("f")
    called["tool_calls"][0] |= given
    tie = {"tool_call_id": given["id"]} if given else {}
    [text] = shown(written("wants short ids", user(), called, result(**tie), answer()))
    assert re.search(r"\}(\w{9})</call><end>\] <tool>r\1<end>", text)


def test_a_result_gets_its_calls_name_and_a_bare_tool_its_wrapping_where_the_template_needs_them():
    source = template("{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}" + CALLS)
    [text] = shown(written(source, user(), call("f"), result(), answer(), tools=[{"name": "f"}]))
    assert text.startswith("f;<user>") and "<tool>f:r<end>" in text


def test_a_developer_message_is_a_system_message_to_a_template_that_knows_no_other():
    source = template(check=refuses("m.role not in ['system', 'user', 'assistant']"))
    [text] = shown(written(source, SYSTEM | {"role": "developer"}, *TWO))
    assert text.startswith("<system>s<end>")


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        ("plain", [user(), KEYED], "leaves out the reasoning of message 2"),
        (template(prompt="<assistant></think>"), [user(), KEYED], "the reasoning of"),
        (template("{{ m.content[:3] }}"), [user(), answer("one two")], "2, an answer, or a part"),
        (template("{{ m.content }}"), [user(), call("f", content="f")], "the tool calls of"),
        (
            template("{{ m.content if m.role != 'tool' }}" + CALLS),
            [user(), call("f"), result("q"), answer()],
            "leaves out message 3, whose role is tool",
        ),
        (template("{{ m.content | tojson }}"), [user(), KEYED], "the reasoning of"),
        (
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            [user(), call("f", content="<think>hm</think>")],
            "message 2, an answer, or a part",
        ),
        ("takes one call a turn", [user(), call("f", "f")], "one tool call a turn.* has 2"),
        (
            template(CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]") + "{{ m.content }}"),
            [user(), call("f", "f")],
            "one tool call a turn",
        ),
    ],
)
def test_a_chat_is_refused_if_the_template_would_lose_what_is_learned(source, messages, cause):
    with pytest.raises(RowError, match=cause):
        written(source, *messages)


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (
            template("{{ m.content if not m.tool_calls }}" + CALLS),
            [user(), call("f", content="Let me see.")],
            "the text beside the call of message 2",
        ),
        (
            template("{{ m.content }}" + CALLS.replace("c.function.arguments", "0")),
            [user(), call("f")],
            "the arguments of message 2",
        ),
        (
            template(check=refuses("'user' not in messages | map(attribute='role')")),
            [SYSTEM, *TWO[1:]],
            "message 2 is no target",
        ),
    ],
)
def test_what_the_model_cannot_write_under_its_template_is_named(source, messages, cause):
    [warning] = written(source, *messages).warnings.values()
    assert cause in warning


def test_a_template_is_rendered_as_transformers_renders_it():
    source = (
        "  {% set ns = namespace(n=0) %}\n{{ bos_token }}{{ eos_token }}{{ strftime_now('%Y') }}\n"
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% generation %}{% set ns.n = ns.n + 1 %}{{ m | tojson(indent=1) }}{% endgeneration %}\n"
        "{% endfor %}{{ ns.n }} {{ tools }} {{ documents }}"
        "{{ dict.fromkeys('ab') }} {{ dict(a=1) }}\n"
    )
    tokenizer, messages = tokenizer_of(source), [user("<é & '>"), *TWO]
    expected = tokenizer.apply_chat_template(messages, tokenize=False)
    assert Renderer(source, tokenizer.special_tokens_map)(messages) == expected


@pytest.mark.parametrize(
    "source",
    ["{{ ''.__class__.__mro__[1] }}", "{{ namespace(__html__=1) }}", "{{ messages.pop() }}"],
)
def test_a_template_reaches_nothing_but_its_chat(source):
    with pytest.raises(RowError, match="refuses this chat"):
        Renderer(source, {})(list(TWO))


@pytest.mark.parametrize(("declared", "ending"), [(True, "<end>"), (False, "<end><|endoftext|>")])
def test_end_of_text_follows_only_a_token_at_which_the_model_would_not_stop(
    marked, write_model, write, declared, ending
):
    tokenizer = tokenizer_of(QUIRKS["plain"])
    ends = [256, tokenizer.convert_tokens_to_ids("<end>")][: 1 + declared]
    settings = write_model(tokenizer, ends)
    found = marked(write("a.jsonl", [{"messages": TWO[:2]}]), tokenizer, **settings)
    assert found == [f"<user>q<end> <assistant>[a{ending}]"]


def test_a_row_sets_the_templates_variables_and_picks_its_template_for_tools(
    marked, write_model, write
):
    tokenizer = load_tokenizer(ModelSpec(), "")
    tokenizer.chat_template = {"default": "{{ mood }}" + template(), "tool_use": "T" + template()}
    rows = [
        {"messages": TWO[:2], "chat_template_kwargs": {"mood": "calm"}},
        {"messages": TWO[:2], "tools": [{"name": "f"}]},
    ]
    found = marked(write("a.jsonl", rows), **write_model(tokenizer, [256]))
    assert [text.partition("<")[0] for text in found] == ["calm", "Tf;"]


def test_no_token_spans_a_prompt_and_its_answer(tokens, write):
    tokenizer, messages = load_tokenizer(ModelSpec(**INSTRUCT), ""), [user(), answer("\n\n  so")]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert tokenizer.apply_chat_template(messages)["input_ids"][: len(prompt)] != prompt
    settings = {"model": INSTRUCT, "vocab_size": len(tokenizer), "seq_len": 64}
    found = tokens(write("a.jsonl", [{"messages": messages}]), **settings)
    assert found == prompt + tokenizer.encode("\n\n  so<|im_end|>")


@pytest.fixture
def write_model(tmp_path):
    def write_model(tokenizer, ends):
        tokenizer.save_pretrained(folder := tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        return {"model": {"name": str(folder)}, "vocab_size": len(tokenizer)}

    return write_model


def test_the_examples_of_one_chat_are_held_out_together(load, write):
    rows = [{"messages": [user(f"#{n}#"), *TWO[1:], *TWO]} for n in range(12)]
    model = templated(QUIRKS["ends the last answer its own way"])
    dataset, samples = load(write("a.jsonl", rows), model=model, seq_len=256, eval=0.3)
    batch = samples.train(0, dataset.samples)[0]
    trained = Counter(re.findall(rb"#\d+#", bytes(batch[batch < 256].tolist())))
    assert 0 < len(trained) < len(rows)
    assert set(trained.values()) == {4}
