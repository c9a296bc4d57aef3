"""Check and tokenize a job's data, before the job takes any device."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from skerry_worker.data.cache import Entry
from skerry_worker.data.documents import Document
from skerry_worker.data.encoding import Encoder
from skerry_worker.data.formats import READERS, format_of
from skerry_worker.data.packing import Counts
from skerry_worker.data.sources import Source, find_sources
from skerry_worker.data.tokenizer import load_tokenizer, tokenizer_fingerprint
from skerry_worker.errors import InputError


def prepare(spec: dict[str, Any], storage: str, vocab_size: int) -> dict[str, Any]:
    """Fill the token cache, and return the plain data from which `Samples` opens it."""
    data, train = spec["data"], spec["train"]
    eval_key, eval_samples = None, 0
    if isinstance(data["eval"], str | list):  # first, since it is small and may be at fault
        eval_key, (_, _, eval_samples) = _cached("eval", spec, storage, vocab_size)
    train_key, (documents, tokens, samples) = _cached("train", spec, storage, vocab_size)
    if isinstance(data["eval"], float):
        eval_samples = _held_out(data["eval"], samples)
        samples -= eval_samples
    return {
        "documents": documents,
        "tokens": tokens,
        "samples": samples,
        "eval_samples": eval_samples,
        "steps": train["steps"] or _steps(train["epochs"], samples, train["global_batch_size"]),
        "train_key": train_key,
        "eval_key": eval_key,
        "shuffle_seed": train["seed"] if data["shuffle"] else None,
    }


def _held_out(fraction: float, samples: int) -> int:
    if samples < 2:
        raise InputError(
            "data.eval",
            "data.train makes just one sample, so none can be held out. "
            "Add data, lower data.seq_len, or name files to evaluate on.",
        )
    return min(max(round(fraction * samples), 1), samples - 1)


def _steps(epochs: float, samples: int, batch_size: int) -> int:
    # As the decimal that the user wrote: in floating point, 1.1 x 100 rounds up to 111.
    return math.ceil(Fraction(str(epochs)) * samples / batch_size)


def _cached(split: str, spec: dict[str, Any], storage: str, vocab_size: int) -> tuple[str, Counts]:
    field, seq_len = f"data.{split}", spec["data"]["seq_len"]
    try:
        sources = find_sources(spec["data"][split], storage, field)
        files = [(format_of(source), source.sha256()) for source in sources]
    except PermissionError as error:
        raise InputError(field, f"the worker may not read {error.filename}.") from None
    tokenizer = tokenizer_fingerprint(spec["model"], storage)
    entry = Entry.of(storage, [files, tokenizer, seq_len, vocab_size])
    if (counts := entry.counts()) is None:
        encoder = Encoder(load_tokenizer(spec["model"], storage), seq_len, vocab_size)
        counts = entry.write(encoder.encode(_documents(sources, files)), seq_len)
    if not counts.samples:
        others = " and the other files" if len(sources) > 1 else ""
        raise InputError(field, f"there is no text in {sources[0].name}{others}.")
    return entry.key, counts


def _documents(sources: list[Source], files: list[tuple[str, str]]) -> Iterator[Document]:
    for source, (file_format, sha256) in zip(sources, files, strict=True):
        yield from READERS[file_format](source)
        if source.sha256() != sha256:  # or the new tokens would be cached under the old key
            raise source.error("the file changed while it was read. Submit the job again.")
