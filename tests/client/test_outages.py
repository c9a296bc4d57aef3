import threading

import pytest

from skerry import UnreachableError
from skerry.sdk import connection
from skerry.sdk.io import iterate
from skerry.sdk.stream import decode_events
from tests.client.specs import never_starts


def test_events_decode_the_same_wherever_the_bytes_are_cut():
    stream = (
        ': ping\r\n\r\nid: 1\r\ndata: {"seq": 1, "type": "warning",\r\n'
        'data: "message": "å\u2028"}\r\n\r\n'
        ': ping\n\ndata: {"seq": 2, "type": "of a newer service", "x": 1}\n\ndata: {"seq": 3'
    ).encode()

    async def halves(cut):
        yield stream[:cut]
        yield stream[cut:]

    for cut in range(len(stream)):
        warning, newer = iterate(decode_events(halves(cut)))
        assert (warning.message, newer["x"]) == ("å\u2028", 1)


def test_a_dropped_stream_resumes_with_no_gap_and_no_double(trained, proxied, proxy):
    *whole, _ = trained.events()
    longest = max(len(event.model_dump_json()) for event in whole)
    proxy.cut = lambda request: longest + 200 if request.path.endswith("/events") else None
    *resumed, end = proxied.job(trained.id).events()
    assert (resumed, end.type) == (whole, "end")
    assert len(proxy.seen("GET", "/events")) >= 3


def test_a_stream_that_stays_down_is_an_error_and_not_the_end(trained, proxied, proxy):
    job = proxied.job(trained.id)
    proxy.cut = lambda request: 0
    with pytest.raises(UnreachableError):
        list(job.events())


def test_wait_outlasts_lost_answers(trained, proxied, proxy):
    job = proxied.job(trained.id)
    proxy.cut = lambda request: 0 if len(proxy.requests) == 2 else None
    assert job.wait().state == "succeeded"
    assert len(proxy.requests) == 3


def test_wait_keeps_to_its_timeout_when_the_service_hangs(trained, proxied, proxy, monkeypatch):
    job, thaw = proxied.job(trained.id), threading.Event()
    monkeypatch.setattr(connection, "SHORTEST_S", 0.1)
    proxy.cut = lambda request: 0 * thaw.wait(60)
    with pytest.raises(UnreachableError, match="timed out"):
        job.wait(timeout=0)
    thaw.set()


def test_a_submit_whose_answer_is_lost_makes_one_job(proxied, proxy, corpus):
    proxy.cut = lambda request: 0 if proxy.seen("POST", "/jobs") == [request] else None
    job = proxied.submit(never_starts(corpus, name="answer lost"), upload=False)
    assert len(proxy.seen("POST", "/jobs")) == 2
    assert [each.id for each in proxied.jobs() if each.name == "answer lost"] == [job.id]
    job.cancel()


def test_a_broken_download_leaves_the_earlier_file_and_no_part(trained, proxied, proxy, tmp_path):
    names = {artifact.path for artifact in trained.artifacts()}
    weights = tmp_path / min(name for name in names if name.endswith(".safetensors"))
    weights.write_text("an earlier model")
    proxy.cut = lambda request: 1000 if request.path.endswith(".safetensors") else None
    with pytest.raises(UnreachableError):
        proxied.job(trained.id).download(tmp_path)
    assert weights.read_text() == "an earlier model"
    assert {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.*")} <= names
