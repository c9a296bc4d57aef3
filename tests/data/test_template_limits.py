"""A template that loops or grows is refused quickly, and costs its caller no memory."""

import resource
import time

import psutil
import pytest

from skerry_worker.corpus.templates import process as template_process
from skerry_worker.errors import InputError
from tests.data.test_shapes import PLAIN, chat, templated

FOR_LONG = "{% for i in range(99999) %}"
RUNAWAYS = {
    "nested loops": (FOR_LONG * 3 + "{% endfor %}" * 3, "loops"),
    "a power": ("{{ 9 ** (9 ** 9) }}", "loops"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "loops"),
    "a product": ("{{ 'a' * 10 ** 11 }}", "grows"),
    "padding": ("{{ messages[0].content.ljust(10 ** 11) }}", "grows"),
    "a long text": ("{{ (messages[0].content * 9)[:9] * 2 ** 22 }}", "grows"),
    "doubling": (
        "{% set ns = namespace(s='a') %}" + FOR_LONG + "{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "(grows|loops)",
    ),
}


@pytest.fixture(autouse=True)
def within_time_and_memory(monkeypatch):
    monkeypatch.setattr(template_process, "RENDER_SECONDS", 0.4)
    own, start = psutil.Process(), time.monotonic()
    children, limits = set(own.children()), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (own.memory_info().vms + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert time.monotonic() - start < 20
    assert set(own.children()) <= children


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_refused_though_no_row_uses_it(load, write, name):
    source, verb = RUNAWAYS[name]
    with pytest.raises(InputError, match=rf"^model\.chat_template: it {verb} without end"):
        load(write("a.txt", "words"), model=templated(source))


@pytest.mark.parametrize("name", ["nested loops", "padding"])
def test_a_template_that_runs_away_on_one_row_is_refused_by_that_line(load, write, name):
    source, verb = RUNAWAYS[name]
    source = "{% if messages[0].content == 'go' %}" + source + "{% endif %}" + PLAIN
    rows = [{"messages": chat(question, "a")} for question in ("q", "go", "r")]
    with pytest.raises(InputError, match=rf"line 2: .* chat template .* it {verb} without end"):
        load(write("a.jsonl", rows), model=templated(source), seq_len=64)
