"""From a JSONL file to cached samples on Skerry's own Ray, beside the bare tokenizer.

python -m benchmarks.tokenizing [--megabytes 100 1000] [--chat-megabytes 50]

The bare tokenizer is the `tokenizers` library's fastest batch call, on all cores and on texts that
are already in memory. It is timed before and after each size, since a shared machine drifts.
"""

import argparse
import json
import os
import sysconfig
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count, cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from skerry import JobSpec
from skerry.spec.sections import ModelSpec
from skerry_service.cluster import Cluster
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer

MODEL = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}
DOCUMENT_CHARACTERS = 4000
BARE_BATCH, BARE_BATCHES = 1000, 8


def passages():
    """Python's manual and the top level of its library: prose and code that every machine has."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "\n".join([*topics.values(), *(path.read_text("utf-8") for path in library)])
    return [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]


def as_text(text):
    return {"text": text}


def as_chat(text):
    """Two questions and two answers."""
    quarter = DOCUMENT_CHARACTERS // 4
    turns = zip(["user", "assistant"] * 2, count(0, quarter))
    return {"messages": [{"role": role, "content": text[at : at + quarter]} for role, at in turns]}


def write(path, megabytes, texts, shape):
    """Returns the megabytes of text among the file's."""
    size, numbered = 0, enumerate(cycle(texts))
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            number, text = next(numbered)
            file.write(json.dumps({"id": number, **shape(text)}).encode() + b"\n")
            size += len(text.encode())
    return size / 1e6


def bare_speed(backend, texts):
    """Megabytes of text a second."""
    endless = cycle(texts)
    batches = [list(islice(endless, BARE_BATCH)) for _ in range(BARE_BATCHES)]
    start = time.perf_counter()
    for batch in batches:
        backend.encode_batch_fast(batch, add_special_tokens=False)
    seconds = time.perf_counter() - start
    return sum(len(text.encode()) for batch in batches for text in batch) / 1e6 / seconds


def is_fork(process):
    return "skerry_worker.node.process.server" in process.cmdline()


@contextmanager
def peak_memory():
    """Yields a list of what the fork server's descendants held of their own, each half second."""
    done, sizes = threading.Event(), [0]
    server = next(filter(is_fork, psutil.Process().children(recursive=True)))

    def watch():
        while not done.wait(0.5):
            with suppress(psutil.Error):
                tasks = server.children(recursive=True)  # a chat template has its own process
                sizes.append(sum(task.memory_full_info().uss for task in tasks))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def timed(cluster, path):
    data = {"train": str(path), "seq_len": 2048}
    spec = JobSpec.parse({"model": MODEL, "data": data, "train": {"steps": 1}})
    start = time.perf_counter()
    dataset = cluster.prepare(spec)
    return time.perf_counter() - start, dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--chat-megabytes", type=int, nargs="*", default=[50])
    arguments = parser.parse_args()
    cases = [(size, as_text) for size in arguments.megabytes]
    cases += [(size, as_chat) for size in arguments.chat_megabytes]
    texts, backend = passages(), load_tokenizer(ModelSpec(**MODEL), "").backend_tokenizer
    print("| Data | Tokens | Time | Text a second | Bare tokenizer | Share | Memory | Cached |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path, cores = folder / "rows.jsonl", len(os.sched_getaffinity(0))
        cluster = Cluster.start(folder, cores, str(folder / "storage"), tied=True)
        try:
            write(path, 0.01, texts, as_text)
            timed(cluster, path)  # until the node has imported torch and transformers
            after = bare_speed(backend, texts)
            for megabytes, shape in cases:
                text_megabytes = write(path, megabytes, texts, shape)
                os.sync()
                with peak_memory() as sizes:
                    seconds, dataset = timed(cluster, path)
                before, after = after, bare_speed(backend, texts)
                speed, bare = text_megabytes / seconds, (before + after) / 2
                print(
                    f"| {megabytes:,} MB of {shape.__name__.removeprefix('as_')} "
                    f"| {dataset.tokens / 1e6:,.0f} M | {seconds:.1f} s | {speed:.2f} MB "
                    f"| {before:.2f} and {after:.2f} MB | {speed / bare:.0%} "
                    f"| {max(sizes) / 1e6:.0f} MB | {timed(cluster, path)[0]:.1f} s |",
                    flush=True,
                )
        finally:
            cluster.close()


if __name__ == "__main__":
    main()
