"""Check and tokenize a job's data, before the job takes any device.

`survey` finds what the cache lacks, `tokenize` does any share of that, and `finish` packs the
samples. All that passes between them is plain data, so each may run on another node.
"""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from skerry_worker.corpus.files import parts
from skerry_worker.corpus.files.streams import Stream, find_streams
from skerry_worker.corpus.rows.source import Notes, Reading, Source
from skerry_worker.corpus.samples.cache import VERSION, Entry, Part, Report, key_of
from skerry_worker.corpus.samples.held_out import Split, samples_at_the_end
from skerry_worker.corpus.samples.packing import Counts, Packer
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer, tokenizer_fingerprint
from skerry_worker.corpus.tokens.tokenizing import Encoder
from skerry_worker.corpus.tokens.words import Block
from skerry_worker.errors import InputError

Plain = dict[str, Any]
FAR_OFF = 2
"""A held-out share that is this many times more or less than `data.eval` is warned of."""


def survey(spec: Plain, storage: str, vocab_size: int) -> tuple[list[Plain], list[Plain]]:
    """What `finish` needs, and the parts to tokenize first, each with its `bytes`."""
    data, streams = spec["data"], []
    work: dict[str, Plain] = {}
    tokenizer = [tokenizer_fingerprint(spec["model"], storage), vocab_size]
    found = find_streams(data, storage)
    for stream in found:
        stream.sources = parts.identified(stream.sources)
    keys = _keys(found, tokenizer, data)
    for stream, key, is_due in zip(found, keys, _due(keys, data, storage), strict=True):
        own = []
        for sources, size in parts.split(stream.sources) if is_due else ():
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
    _pack(streams, data, storage)
    sources, reports, warnings, eval_key, eval_samples = [], [], [], None, 0
    for plain in streams:
        stream, report = Stream.from_plain(plain["stream"]), Entry(storage, plain["key"]).report()
        warnings += stream.warnings(report.counts, report.notes)
        if stream.field == "data.eval":
            eval_key, eval_samples = plain["key"], report.counts.samples
        else:
            names = {"name": stream.name, "key": plain["key"], "weight": stream.weight}
            sources.append(names | report.counts._asdict())
            reports.append(report)
    if isinstance(data["eval"], float):
        for source, (held, caution) in zip(sources, _held_out(reports, data), strict=True):
            source["samples"] -= held
            eval_samples += held
            warnings += [f"data.eval: {source['name']}: {caution}"] if caution else []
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


def _keys(streams: list[Stream], tokenizer: list[Any], data: Plain) -> list[str]:
    settings = tokenizer, data["seq_len"], data["shuffle"]
    keys = [key_of([list(map(parts.recipe, stream.sources)), *settings]) for stream in streams]
    if not isinstance(data["eval"], float):
        return keys
    split = key_of([keys, data["eval"]])  # what one source holds out depends on the others
    return [key_of([key, split]) for key in keys]


def _due(keys: list[str], data: Plain, storage: str) -> list[bool]:
    """Which streams to pack. A fraction is chosen from all at once."""
    absent = [not Entry(storage, key).exists() for key in keys]
    return [any(absent)] * len(keys) if isinstance(data["eval"], float) else absent


def _pack(streams: list[Plain], data: Plain, storage: str) -> None:
    def blocks(plain: Plain, notes: Notes) -> Iterator[Block]:
        for part in plain["parts"]:
            yield from Part(storage, *part).read(notes)

    due = [plain for plain in streams if plain["parts"]]
    if all(Entry(storage, plain["key"]).exists() for plain in due):
        return
    with tempfile.TemporaryFile() as scratch:
        split, seq_len = None, data["seq_len"]
        if isinstance(data["eval"], float):
            split = Split((blocks(plain, Notes()) for plain in due), data["eval"], seq_len, scratch)
        for number, plain in enumerate(due):
            if (entry := Entry(storage, plain["key"])).exists():
                continue
            notes, files = Notes(), Stream.from_plain(plain["stream"]).sources
            kept, held = blocks(plain, notes), iter(list[Block]())
            if split:
                kept = split.side(number, kept, held=False)
                held = split.side(number, blocks(plain, Notes()), held=True)
            packer = Packer(seq_len, not data["shuffle"], files, notes)
            entry.write(packer, kept, held, notes, seq_len)


def _held_out(reports: list[Report], data: Plain) -> list[tuple[int, str]]:
    """How many of each source's last samples are held out, and any warning about them."""
    fraction, seq_len = data["eval"], data["seq_len"]
    if any(report.held_samples for report in reports):
        return [(report.held_samples, _far_off(report, fraction)) for report in reports]
    problem, advice = "has too few different documents", "Add data,"
    if all(report.counts.documents == 1 for report in reports):
        ends = [samples_at_the_end(fraction, report.counts.tokens, seq_len) for report in reports]
        if any(ends):
            caution = "this is one document, so its end is held out, and the rest is trained on."
            return [(held, caution if held else "") for held in ends]
        problem, advice = "makes just one sample", "Add data, lower data.seq_len,"
    raise InputError(
        "data.eval",
        f"data.train {problem}, so none can be held out. {advice} or name files to evaluate on.",
    )


def _far_off(report: Report, fraction: float) -> str:
    share = report.held_tokens / report.counts.tokens
    if fraction / FAR_OFF <= share <= fraction * FAR_OFF:
        return ""
    return (
        f"whole documents are held out, which makes {100 * share:.3g}% of its tokens, not "
        f"{100 * fraction:.3g}%. Give more and shorter documents, or name files to evaluate on."
    )


def _steps(epochs: float, samples: int, batch_size: int) -> int:
    # As the decimal that the user wrote: in floating point, 1.1 x 100 rounds up to 111.
    return math.ceil(Fraction(str(epochs)) * samples / batch_size)
