"""Check and tokenize a job's data, before the job takes any device.

`survey` finds what the cache lacks, `tokenize` does any share of that, and `finish` packs the
samples. All that passes between them is plain data, so each may run on another node.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from skerry_worker.data import parts
from skerry_worker.data.cache import VERSION, Entry, Part, key_of
from skerry_worker.data.encoding import Encoder
from skerry_worker.data.packing import Counts, Packer
from skerry_worker.data.reading import Notes, Reading, Source
from skerry_worker.data.streams import Stream, find_streams
from skerry_worker.data.tokenizer import load_tokenizer, tokenizer_fingerprint
from skerry_worker.data.words import Block
from skerry_worker.errors import InputError

Plain = dict[str, Any]


def survey(spec: Plain, storage: str, vocab_size: int) -> tuple[list[Plain], list[Plain]]:
    """What `finish` needs, and the parts to tokenize first, each with its `bytes`."""
    data, streams = spec["data"], []
    work: dict[str, Plain] = {}
    tokenizer = [tokenizer_fingerprint(spec["model"], storage), vocab_size]
    for stream in find_streams(data, storage):
        stream.sources = parts.identified(stream.sources)
        files = list(map(parts.recipe, stream.sources))
        key, own = key_of([files, tokenizer, data["seq_len"], data["shuffle"]]), []
        for sources, size in () if Entry(storage, key).exists() else parts.split(stream.sources):
            part = key_of([list(map(parts.recipe, sources)), tokenizer]), sources[0].number
            own.append(part)
            if not Part(storage, *part).exists():
                order = {"part": part, "sources": list(map(asdict, sources)), "bytes": size}
                work.setdefault(part[0], order | {"vocab_size": vocab_size})
        streams.append({"stream": stream.plain(), "key": key, "parts": own})
    # Small parts first, so that a fault in one is not found after hours of the others.
    return streams, sorted(work.values(), key=lambda order: order["bytes"] >= parts.PART_BYTES)


def is_much(work: list[Plain]) -> bool:
    """Whether it is worth sharing among nodes."""
    return sum(order["bytes"] for order in work) >= parts.PART_BYTES


def tokenize(
    work: list[Plain], model: Plain, storage: str, progress: Callable[[int, int], None] | None
) -> None:
    """`progress` is told the bytes read so far, and those of all the work."""
    if not work:
        return
    encoder, done = Encoder(load_tokenizer(model, storage), work[0]["vocab_size"]), 0
    total = sum(order["bytes"] for order in work)

    def blocks(readings: list[Reading]) -> Iterator[Block]:
        for block in encoder.encode(readings):
            yield block
            if progress:
                progress(done + sum(reading.done for reading in readings), total)

    for order in work:
        notes = Notes()
        readings = [Reading(Source(**source), notes) for source in order["sources"]]
        Part(storage, *order["part"]).write(blocks(readings), notes)
        done += order["bytes"]


def finish(streams: list[Plain], spec: Plain, storage: str) -> Plain:
    data, train = spec["data"], spec["train"]
    sources, warnings, eval_key, eval_samples = [], [], None, 0
    for plain in streams:
        stream, entry = Stream.from_plain(plain["stream"]), Entry(storage, plain["key"])
        if not entry.exists():
            _pack(entry, stream, [Part(storage, *part) for part in plain["parts"]], data)
        counts, notes = entry.report()
        warnings += stream.warnings(counts, notes)
        if stream.field == "data.eval":
            eval_key, eval_samples = plain["key"], counts.samples
        else:
            names = {"name": stream.name, "key": plain["key"], "weight": stream.weight}
            sources.append(names | counts._asdict())
    if isinstance(data["eval"], float):
        eval_samples = _hold_out(data["eval"], sources)
    totals = {name: sum(source[name] for source in sources) for name in Counts._fields}
    steps = train["steps"] or _steps(train["epochs"], totals["samples"], train["global_batch_size"])
    return totals | {
        "version": VERSION,
        "eval_samples": eval_samples,
        "steps": steps,
        "sources": sources,
        "eval_key": eval_key,
        "shuffle_seed": train["seed"] if data["shuffle"] else None,
        "warnings": warnings,
    }


def _pack(entry: Entry, stream: Stream, tokenized: list[Part], data: Plain) -> None:
    notes = Notes()
    packer = Packer(data["seq_len"], not data["shuffle"], stream.sources, notes)
    blocks = (block for part in tokenized for block in part.read(notes))
    entry.write(packer, blocks, notes, data["seq_len"])


def _hold_out(fraction: float, sources: list[Plain]) -> int:
    """Takes that share off each source's `samples`: never all of them, and at least one in all."""
    held = [min(round(fraction * each["samples"]), each["samples"] - 1) for each in sources]
    largest = max(range(len(sources)), key=lambda at: sources[at]["samples"])
    if sources[largest]["samples"] < 2:
        raise InputError(
            "data.eval",
            "data.train makes just one sample, so none can be held out. "
            "Add data, lower data.seq_len, or name files to evaluate on.",
        )
    held[largest] = max(held[largest], 1)
    for source, count in zip(sources, held, strict=True):
        source["samples"] -= count
    return sum(held)


def _steps(epochs: float, samples: int, batch_size: int) -> int:
    # As the decimal that the user wrote: in floating point, 1.1 x 100 rounds up to 111.
    return math.ceil(Fraction(str(epochs)) * samples / batch_size)
