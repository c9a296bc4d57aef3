"""Small chat templates that each show one habit of real ones, and chats to put through them."""

from functools import cache

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.templates.examples import Template
from skerry_worker.corpus.tokens.tokenizer import chat_format_of, load_tokenizer

MARKERS = ["<system>", "<user>", "<assistant>", "<tool>", "<end>", "<return>", "</call>"]
STOPS = ("<end>", "<return>")
CALLS = (
    "{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
THOUGHT = "<think>{{ m.reasoning_content }}</think>"
IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"


def template(body="{{ m.content }}" + CALLS, *, end="<end> ", prompt="<assistant>", check=""):
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        f"{{% for m in messages %}}{check}<{{{{ m.role }}}}>{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}"
    )


def refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not so') }}}}{{% endif %}}"


QUIRKS = {
    "plain": template(),
    "trims": template("{{ m.content | trim }}" + CALLS),
    "ends the last answer its own way": template(
        end="{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}"
    ),
    "ends the chat with another token": template() + "{{ eos_token if not add_generation_prompt }}",
    "always prompts": template(prompt="") + "<assistant>",
    "stops at the next role": template(end=""),
    "strips past reasoning": template(
        f"{{% if m.role == 'assistant' and {IS_CURRENT} %}}{THOUGHT}{{% endif %}}"
        "{{ m.content }}" + CALLS
    ),
    "strips all reasoning": template(
        "{{ m.content.split('</think>')[-1] }}" + CALLS, prompt="<assistant><think>\n"
    ),
    "reasons only when told to": template(
        f"{{% if m.reasoning_content and {IS_CURRENT} %}}{THOUGHT}{{% endif %}}"
        "{{ m.content }}" + CALLS
    )
    + "{{ '<think></think>' if add_generation_prompt and not enable_thinking }}",
    "moves the system message": template(
        "{{ messages[0].content if loop.last and m.role != 'assistant' and "
        "messages[0].role == 'system' }}{{ m.content if m.role != 'system' }}" + CALLS
    ),
    "wants a call before a result": template(
        check=refuses("m.role == 'tool' and loop.previtem.role == 'user'")
    ),
    "wants short ids": template(
        "{{ m.content }}{{ m.tool_call_id }}" + CALLS.replace("</call>", "{{ c.id }}</call>"),
        check=refuses("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "takes one call a turn": template(check=refuses("m.tool_calls | length > 1")),
    "writes results inside the call's turn": (
        "{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ '<tool>' if loop.previtem.role == 'tool' }}{{ m.content }};"
        "{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<{{ m.role }}>{% endif %}"
        "{{ m.content }}" + CALLS + "{{ '<tool>' if m.tool_calls else '<end>' }}{% endif %}"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt and messages[-1].role != 'tool' }}"
    ),
}


@cache
def tokenizer_of(source, stops=STOPS):
    tokenizer = load_tokenizer(ModelSpec(), "")
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = source
    tokenizer.model_stops = tokenizer.convert_tokens_to_ids(list(stops))
    return tokenizer


@cache
def compiled(source, stops=STOPS, with_tools=False):
    return Template(chat_format_of(tokenizer_of(source, stops)), with_tools)


def shown(written):
    """Each example with its answers in brackets."""
    return [
        "".join(f"[{part}]" if at % 2 else part for at, part in enumerate(example))
        for example in written.examples
    ]


def user(content="q"):
    return {"role": "user", "content": content}


def answer(content="a", **keys):
    return {"role": "assistant", "content": content, **keys}


def call(*names, **keys):
    calls = [{"type": "function", "function": {"name": n, "arguments": {"x": 1}}} for n in names]
    return answer(**{"content": "", "tool_calls": calls} | keys)


def result(content="r", **keys):
    return {"role": "tool", "content": content, **keys}
