"""What the manual shows of the product's output is what the product prints."""

import io
import json
import re

import pytest
from rich.console import Console

from skerry import JobSpec, events
from skerry.cli.data import _source_lines
from skerry.cli.layout import draw_plan
from skerry.cli.live import Progress
from skerry.job import JobState
from skerry_service.planning import imagined_nodes, imagined_plan, rehearsed
from skerry_worker import tasks
from skerry_worker.corpus.samples.reader import Samples
from tests.docs.messages import strange_words
from tests.docs.pages import PAGES, ROOT, blocks, code
from tests.planning.cases import LLAMA_8B, job

DRAWINGS = {
    "view": "⠙ tiny",
    "plan": "Layout ",
    "preview": "data.train: /home/you/sums.csv",
    "packing": "ids ",
    "frame": "id: ",
    "problem": '{\n  "type": "about:blank"',
    "folder": "attempt-",
    "diagram": " client ─",
}
"""How each block with a test of its own begins. Any other block of output is a message."""
MESSAGES = [b for b in blocks("text", "json") if not b.text.startswith(tuple(DRAWINGS.values()))]


def shown(name):
    (block,) = (block for block in blocks() if block.text.startswith(DRAWINGS[name]))
    return block.text


def drawn(*renderables):
    console = Console(file=io.StringIO(), width=100)
    console.print(*renderables, sep="\n")
    return console.file.getvalue()


def words(text):
    """Without the numbers, which follow the planner's constants and the machine."""
    return set(re.findall(r"[A-Za-z][A-Za-z-]+", text))


def new_model(train, **data):
    model = {"config": {"model_type": "llama"}}
    data |= {"train": str(train), "shuffle": False}
    return JobSpec.parse({"model": model, "data": data, "train": {"steps": 1}})


@pytest.mark.parametrize("block", MESSAGES, ids=str)
def test_a_quoted_message_is_in_the_source(block):
    assert block.language == "text", "give this block a test of its own"
    assert strange_words(block.text) == []


def test_the_messages_of_troubleshooting_are_in_the_source():
    cells = PAGES["troubleshooting.md"].column("Its reason", "Message", "Warning")
    strange = {message: strange_words(message) for (message,) in map(code, cells)}
    assert strange
    assert {message: found for message, found in strange.items() if found} == {}


def test_a_message_that_differs_by_a_word_is_caught():
    assert not strange_words("The job needs 4 GPUs, and the cluster has 2.")
    assert strange_words("The job wants 4 GPUs, and the cluster has 2.")
    assert strange_words("The job needs 4 GPUs, and the cluster has only 2.")


def test_the_live_view(client, tiny_job):
    progress = Progress(tiny_job)
    seen = [event for event in tiny_job.events() if event.type != "end"]
    first = next(event for event in seen if event.type == "step")
    again = [events.RecoveryEvent(cause="", from_step=0), first.model_copy(update={"step": 2})]
    for event in [*seen, *again]:
        progress.update(event)
    progress.state, progress.steps = JobState.RUNNING, 200
    progress.title = "tiny (job-1)"
    units = {"ms", "min", "step", "steps"}
    assert words(shown("view")) - units == words(drawn(progress)) - units


def test_the_plan():
    spec = job("auto", workers=8, batch=64, seq_len=4096, network={"in_block": "IB"})
    chosen = rehearsed(imagined_plan(spec, LLAMA_8B, imagined_nodes("2x4xH100"), None), 70 * 10**9)
    real = drawn(draw_plan(chosen, 4096))
    assert words(shown("plan")) <= words(real)


def test_the_preview(client, tmp_path):
    rows = "".join(f"{a} + 1 =, {a + 1}\n" for a in range(9))
    (tmp_path / "sums.csv").write_text("prompt,completion\n" + rows)
    spec = new_model(tmp_path / "sums.csv", seq_len=32)
    (source,) = client.preview(spec, upload=False).sources
    real = drawn(*_source_lines(source.model_copy(update={"name": "/home/you/sums.csv"})))
    assert real.startswith(shown("preview"))


def test_the_packing(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "ab"}\n{"text": "cde"}\n')
    spec, storage = new_model(tmp_path / "rows.jsonl", seq_len=5), str(tmp_path / "storage")
    samples = Samples(tasks.dataset_of(spec, storage), storage)
    ids, positions, labels = samples.train(0, 2).reshape(3, -1).tolist()

    def signs(row):
        return [{256: "$", 0: ".", -100: "-"}.get(each) or chr(each) for each in row]

    rows = [line.split()[1:] for line in shown("packing").splitlines()]
    assert rows == [signs(ids), [*map(str, positions)], signs(labels)]


def test_the_event_frame(service, tiny_job):
    def shape(frame):
        fields = dict(line.split(": ", 1) for line in frame.strip().splitlines())
        return list(fields), list(json.loads(fields["data"]))

    frames = service.api.get(f"/jobs/{tiny_job.id}/events").text.split("\n\n")
    assert shape(shown("frame")) == shape(next(f for f in frames if "event: eval" in f))


def test_the_problem_document(service):
    spec = '"model": {"name": "a/b"}, "data": {"train": "hf://a"}, "train": {"steps": 1}'
    body = f'{{{spec}, "optimizer": {{"lr": 1, "lr": 2}}}}'
    answer = service.api.post("/jobs", content=body).json()
    expected = json.loads(shown("problem"))
    assert list(answer) == list(expected)
    assert expected["errors"][0] in answer["errors"]
    assert expected["detail"] in answer["detail"]


def test_the_checkpoints_folder():
    (folder,) = (ROOT / "tests/runtime/checkpoint-format-1").glob("attempt-*")
    real = {folder.name, *(file.name for file in folder.iterdir())}
    named = {line.split()[0].removesuffix("[-rescue]/") for line in shown("folder").splitlines()}
    assert {re.sub(r"\d", "0", n) for n in named} == {re.sub(r"\d", "0", n) for n in real}


def test_each_process_of_the_table_is_in_the_diagram_and_each_file_is_in_the_code():
    text = (ROOT / "docs/architecture.md").read_text()
    processes = re.findall(r"^\| ([A-Z][a-z ]+) \| `[\w/]+\.py` \|", text, re.MULTILINE)
    assert {name for name in processes if name.lower() not in shown("diagram")} == {
        "Template process"
    }
    files = [str(p) for top in ("client", "service", "worker") for p in (ROOT / top).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|js))`", text)
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
