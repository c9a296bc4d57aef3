import pytest

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer
from skerry_worker.errors import InputError
from tests.data.test_tokenizers import llama_style

INSTRUCT = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer": None}
PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def templated(template):
    return {"config": {"model_type": "llama"}, "chat_template": template}


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


SHARE_GPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
PARTS = [{"Role": "User", "Content": [{"type": "text", "text": "q"}]}, *chat("", "a")[1:]]
ONE = "<user>q;<assistant>[a;$]"
TWO = chat("q", "a", "r", "b")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "abc"}, "a[bc$]"),
        ({"prompt": "q", "completion": "a", "text": "made from those"}, "q[a$]"),
        ({"prompt": "q", "response": 42}, "q[42$]"),
        ({"messages": chat("q", "a")}, ONE),
        ({"messages": chat("q", "a", "unanswered")}, ONE),
        ({"messages": PARTS}, ONE),
        ({"conversations": SHARE_GPT}, ONE),
        ({"conversations": SHARE_GPT, "system": "s"}, f"<system>s;{ONE}"),
        ({"instruction": "q", "input": "", "output": "a"}, ONE),
        ({"instruction": "q", "input": "i", "output": "a"}, "<user>q\n\ni;<assistant>[a;$]"),
        ({"messages": TWO}, "<user>q;<assistant>[a;]<user>r;<assistant>[b;$]"),
        (
            {"instruction": "r", "output": "b", "history": [["q", "a"]]},
            "<user>q;<assistant>[a;]<user>r;<assistant>[b;$]",
        ),
        (
            {"messages": [TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]]},
            "<user>q;<assistant>a;<user>r;<assistant>[b;$]",
        ),
        (
            {"prompt": TWO[:3], "completion": TWO[3:]},
            "<user>q;<assistant>a;<user>r;<assistant>[b;$]",
        ),
        ({"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}, "ab[c]"),
        ({"input_ids": [0, 97, 98, 0], "attention_mask": [0, 1, 1, 0]}, "a[b]"),
    ],
)
def test_only_answers_are_targets(marked, write, row, expected):
    assert marked(write("a.jsonl", [row]), model=templated(PLAIN)) == [expected]


def test_the_spec_names_columns_for_all_sources_or_for_one(marked, write):
    first = write("a.jsonl", [{"Question": "q", "answer": "a", "text": "other"}])
    second = {"path": write("b.csv", "body\nwords\n"), "columns": {"text": "body"}}
    columns = {"prompt": "question", "completion": "answer"}
    assert marked([first, second], columns=columns) == ["q[a$]", "w[ords$]"]
    with pytest.raises(InputError, match=r"line 1: found .* call for 'question' and 'reply'"):
        marked(first, columns=columns | {"completion": "reply"})


def test_an_instruction_gets_headings_where_the_model_has_no_template(marked, write):
    source = write("a.jsonl", [{"instruction": "q", "output": "a"}])
    assert marked(source) == ["### Instruction:\nq\n\n### Response:\n[a$]"]


def test_a_real_template_gives_the_tokens_that_the_model_sees_in_use(marked, tokens, write):
    tokenizer = load_tokenizer(ModelSpec(**INSTRUCT), "")
    messages = chat("Is 2 + 2 four? 🙂", "Yes, four.", "Yes, four.", "日本語")
    source, settings = write("a.jsonl", [{"messages": messages}]), {"model": INSTRUCT}
    settings |= {"vocab_size": len(tokenizer), "seq_len": 128}
    text = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert tokens(source, **settings) == tokenizer.encode(text)
    for answer in ("Yes, four.<|im_end|>", "日本語<|im_end|>"):
        text = text.replace(f"assistant\n{answer}", f"assistant\n[{answer}]")
    assert marked(source, tokenizer, **settings) == [text]


def test_each_answer_is_learned_as_the_last_turn_that_it_once_was(marked, write):
    thought = "{{ '(think)' if loop.last and m.role == 'assistant' }}"
    template = PLAIN.replace("{{ m.content }}", thought + "{{ m.content }}")
    assert marked(write("a.jsonl", [{"messages": TWO}]), model=templated(template)) == [
        "<user>q;<assistant>[(think)a;$]",
        "<user>q;<assistant>a;<user>r;<assistant>[(think)b;$]",
    ]


def test_a_template_that_writes_the_start_token_gets_no_second(tokens, write, tmp_path):
    tokenizer = llama_style()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(tmp_path / "model")
    source = write("a.jsonl", [{"messages": chat("the", "class")}])
    ids = tokens(source, model={"name": str(tmp_path / "model")}, seq_len=32)
    assert (ids[0], ids.count(1), ids[-1]) == (1, 1, 2)


def test_a_chat_that_the_template_refuses_is_named_by_line(load, write):
    template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InputError, match=r"line 1: .* template refuses .* Roles must alternate"):
        load(write("a.jsonl", [{"messages": TWO}]), model=templated(template))


CALL = {"name": "add", "arguments": '{"a": 1}'}


@pytest.mark.parametrize("call", [{"tool_calls": [{"function": CALL}]}, {"function_call": CALL}])
def test_a_tool_call_is_learned_or_refused_but_never_an_empty_answer(marked, write, call):
    source = write("a.jsonl", [{"messages": [*chat("q"), {"role": "assistant", **call}]}])
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.a }}"
    template = PLAIN.replace(";", calls + "{% endfor %};")
    assert marked(source, model=templated(template)) == ["<user>q;<assistant>[add 1;$]"]
    with pytest.raises(InputError, match=r"line 1: .* leaves out the tool calls of message 2"):
        marked(source, model=templated("chatml"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": TWO, "tools": [{"name": "add"}]}, "leaves out the row's tools"),
        ({"messages": TWO, "system": "Be brief."}, "leaves out message 1, whose role is system"),
        ({"prompt": "q", "completion": "a"}, "without the model's chat template"),
        ({"prompt": "q<|endoftext|>", "completion": "a"}, None),
        ({"messages": chat("<escaped>", "a")}, None),
    ],
)
def test_what_does_not_go_through_the_template_is_warned_of(load, write, row, cause):
    template = PLAIN.replace("messages", "messages if m.role != 'system'")
    model = templated(template.replace("m.content", "m.content | e"))
    warnings = load(write("a.jsonl", [row]), model=model, seq_len=64)[0]["warnings"]
    assert [cause in warning for warning in warnings] == [True] * bool(cause)


def test_a_template_that_is_not_jinja_is_refused_though_no_row_uses_it(load, write):
    with pytest.raises(InputError, match=r"^model\.chat_template: line 1 is not Jinja"):
        load(write("a.txt", "words"), model=templated("{% for m in messages %}"))
