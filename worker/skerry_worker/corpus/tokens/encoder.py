"""Documents to words, in batches of a bounded size however long a document is."""

import weakref
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from skerry_worker.corpus.documents.cells import check_whole_characters
from skerry_worker.corpus.documents.kinds import Bad, Document, Pair, RowError, Text, Tokens
from skerry_worker.corpus.documents.turns import Chat, ChatFormat, Example, Written
from skerry_worker.corpus.files.data_file import DataFile, Reading
from skerry_worker.corpus.formats.read import read_documents
from skerry_worker.corpus.templates.process import TemplateProcess
from skerry_worker.corpus.templates.templating import check_length, read_templated, with_headings
from skerry_worker.corpus.tokens import cuts
from skerry_worker.corpus.tokens.tokenizer import chat_format_of, stop_ids
from skerry_worker.corpus.tokens.words import (
    EXAMPLE,
    FURTHER,
    NO_END,
    NO_TARGET,
    STARTS,
    TEXT,
    UNENDED,
    WORD,
    Block,
    Run,
)

BATCH_CHARACTERS = 2**20
UNTEMPLATED = (
    "the prompt and its completion are joined as they stand, without the model's chat template. "
    "To use it, name them as in data.columns: {instruction: prompt, output: completion}."
)
UNTEMPLATED_PAIR = (
    "the prompt and its answers are joined as they stand, without the model's chat template. "
    "To use it, give messages, or name the prompt as in data.columns: {instruction: prompt}."
)

Masked = tuple[int, int]
"""The start and the stop of ids that are no targets."""


class Piece(NamedTuple):
    """A document, or a stretch of a long text."""

    file: DataFile
    line: int | None
    text: str
    repeated: int = 0
    """How many of the text's tokens belong to the piece before."""
    first: bool = True
    last: bool = True
    templated: bool = False
    """Whether a chat template wrote it, and with it any start token."""
    tokens: Tokens | None = None
    example: Example | None = None
    """The text as contexts and answers."""
    further: bool = False
    """Whether it comes from the same row as the piece before."""

    @property
    def ends_pair(self) -> bool:
        return self.further and self.file.pairs


class Encoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        """Turns the tokenizer's truncation, padding and post-processing off, for good."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._backend: Any = None
        self._start: list[int] = []
        self._end: int | None = None
        self._format = ChatFormat({}, {})
        if tokenizer is None:
            return
        # Having a start token is not using it: GPT-2 and SmolLM2 name one and add none.
        bare, usual = self._tokenize("a"), tokenizer.encode("a")
        self._start = usual[: usual.index(bare[0])] if bare else []
        self._end = tokenizer.eos_token_id
        self._format, self._stops = chat_format_of(tokenizer), stop_ids(tokenizer)
        if tokenizer.is_fast:
            self._backend = tokenizer.backend_tokenizer
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.post_processor = None  # some move offsets past a token's space

    def encode(self, readings: Iterable[Reading]) -> Iterator[Block]:
        """The tokenizer's threads work on one batch while this one reads the next.

        Two batches may overlap, so that no core waits for the last text of one.
        """
        try:
            with ThreadPoolExecutor(2 if self._backend else 1, "tokenizer") as threads:
                before = None
                for batch in self._batches(readings):
                    started = batch, threads.submit(self._tokenize_batch, batch)
                    if before:
                        yield self._block(before[0], before[1].result())
                    before = started
                if before:
                    yield self._block(before[0], before[1].result())
        except BaseException:
            self._process.close()  # it may have replies that nobody will read
            raise

    def context(self, text: str, templated: bool) -> list[int]:
        """A document's first ids, for the model to go on from."""
        own = self._tokenize(text)
        self._check_id(max(own, default=0))
        return own if templated else self._start_for(own) + own

    @cached_property
    def _process(self) -> TemplateProcess:
        """One for all parts, since its start would leave the tokenizer idle in each."""
        process = TemplateProcess(self._format)
        weakref.finalize(self, process.close)
        return process

    def _batches(self, readings: Iterable[Reading]) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        size, most = 0, BATCH_CHARACTERS // 4  # the tokenizer is idle until it has its first
        for reading in readings:
            rows = (
                read_templated(reading, self._process)
                if self._format.templates
                else read_documents(reading)
            )
            for line, document in rows:
                try:
                    for piece in self._pieces(reading, line, document):
                        batch.append(piece)
                        # Even a short piece takes memory.
                        size += len(piece.tokens.ids if piece.tokens else piece.text) + 64
                        if size >= most and piece.ends_pair == reading.file.pairs:  # it stays whole
                            yield batch
                            batch, size, most = [], 0, min(2 * most, BATCH_CHARACTERS)
                except RowError as error:
                    raise reading.file.error(str(error), line) from None
            reading.file.check_unchanged()
        if batch:
            yield batch

    def _pieces(
        self, reading: Reading, line: int | None, document: Document | Written
    ) -> Iterable[Piece]:
        file = reading.file
        if isinstance(document, Bad):
            reading.note(document.kind, f"{document.why}. The row is left out.", line)
            return []
        if isinstance(document, Pair):
            unheard = Reading(file)  # a row is warned of once
            (chosen,) = self._pieces(reading, line, document.chosen)
            (rejected,) = self._pieces(unheard, line, document.rejected)
            return [chosen, rejected._replace(further=True)]
        if isinstance(document, Tokens):
            self._check_id(max(document.ids))
            return [Piece(file, line, "", tokens=document)]
        if self._tokenizer is None:
            raise RowError("the model has no tokenizer for text. Set model.tokenizer.")
        if isinstance(document, Text):
            if not document.more and len(document.text) <= cuts.PIECE_CHARACTERS:
                return [Piece(file, line, document.text)]
            found = enumerate(cuts.cut(chain([document.text], document.more), self._tokenize))
            return (Piece(file, line, text, n, at == 0, last) for at, (text, n, last) in found)
        if isinstance(document, Written):
            for kind, warning in document.warnings.items():
                reading.note(kind, warning, line)
            examples = [self._example(file, line, each, True) for each in document.examples]
            return [
                piece._replace(further=True) if at else piece for at, piece in enumerate(examples)
            ]
        if isinstance(document, Chat):
            return [self._example(file, line, with_headings(document), False)]
        # A prompt with a special token has been through a template already.
        if self._format.templates and not any(map(document.prompt.__contains__, self._special)):
            reading.note("untemplated", UNTEMPLATED_PAIR if file.pairs else UNTEMPLATED, line)
        return [self._example(file, line, list(document), False)]

    def _example(
        self, file: DataFile, line: int | None, example: Example, templated: bool
    ) -> Piece:
        check_length(len(text := "".join(example)))
        if templated and not text.isascii():
            check_whole_characters(text, "the chat")
        return Piece(file, line, text, templated=templated, example=example)

    @cached_property
    def _special(self) -> set[str]:
        added = [token for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return {*map(str, added), *self._tokenizer.all_special_tokens}

    @cached_property
    def _is_additive(self) -> bool:
        """Whether a text gets the same tokens at a start as further on.

        Then the texts of an example are simply tokenized one by one.
        """
        if any(token.rstrip for token in self._tokenizer.added_tokens_decoder.values()):
            return False
        trials = [("a\n", "b"), ("a", " b"), ("a", "\n"), (self._tokenizer.eos_token or "", "b")]
        return all(
            self._tokenize(start) + self._tokenize(rest) == self._tokenize(start + rest)
            for start, rest in trials
        )

    def _block(self, batch: list[Piece], encodings: list[Any]) -> Block:
        ids, encoded = array("I"), iter(encodings)
        offsets: list[int] = []
        masked: list[Masked] = []
        runs: list[Run] = []
        prompt: list[int] = []
        for piece in batch:
            offsets.append(at := len(ids))
            try:
                if piece.tokens:
                    kind = self._add_ids(piece.tokens, ids, masked)
                elif piece.example:
                    by_text = self._by_text(piece.example, encoded)
                    # A prompt's last tokens may depend on its answer, and a pair has one prompt.
                    by_text[0] = prompt = prompt if piece.ends_pair else by_text[0]
                    kind = self._add_example(piece, by_text, ids, masked)
                else:
                    kind = self._add_text(piece, self._ids(next(encoded)), ids)
            except RowError as error:
                raise piece.file.error(str(error), piece.line) from None
            kind = FURTHER if piece.further else kind
            given = piece.tokens.given if piece.tokens else 0
            run = Run(kind, len(ids) - at, given, piece.file.number, piece.line or 0)
            if runs and _is_plain_text(runs[-1]) and _is_plain_text(run):
                runs[-1] = runs[-1]._replace(length=runs[-1].length + run.length)
            else:
                runs.append(run)
        words = np.asarray(ids).astype(WORD, copy=False)
        if words.max(initial=0) >= self._vocab_size:
            wrong = int(np.argmax(words >= self._vocab_size))
            piece = batch[bisect_right(offsets, wrong) - 1]
            raise piece.file.error(self._outside_vocabulary(ids[wrong]), piece.line)
        for start, stop in masked:
            words[start:stop] |= NO_TARGET
        firsts = [at for at, piece in zip(offsets, batch, strict=True) if piece.first]
        words[[at for at in firsts if at < len(words)]] |= STARTS | NO_TARGET
        return Block(runs, words)

    def _add_ids(self, tokens: Tokens, ids: array, masked: list[Masked]) -> int:
        at = len(ids)
        ids.fromlist(tokens.ids)
        if tokens.targets is not None:
            edges = np.flatnonzero(np.diff([True, *tokens.targets, True])) + at
            masked += zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
            return EXAMPLE
        if self._end is None or self._end >= self._vocab_size:
            return UNENDED
        if ids[-1] != self._end:
            ids.append(self._end)
        return TEXT

    def _by_text(self, example: Example, encoded: Iterator[Any]) -> list[list[int]]:
        if self._is_additive:
            return list(map(self._ids, islice(encoded, len(example))))
        whole = next(encoded)
        return (self._backend and cuts.divided(example, whole)) or list(
            cuts.continued(example, self._tokenize)
        )

    def _ids(self, encoding: Any) -> list[int]:
        return encoding.ids if self._backend else encoding

    def _add_example(
        self, piece: Piece, by_text: list[list[int]], ids: array, masked: list[Masked]
    ) -> int:
        if not piece.templated:
            by_text[0] = self._start_for(by_text[0] or by_text[1]) + by_text[0]
        for number, own in enumerate(by_text):
            ids.fromlist(own)
            if number % 2 == 0:
                masked.append((len(ids) - len(own), len(ids)))
        self._add_end(by_text[-1], self._stops if piece.templated else [self._end], ids)
        return EXAMPLE

    def _start_for(self, own: list[int]) -> list[int]:
        return [] if own[: len(self._start)] == self._start else self._start

    def _add_end(self, own: list[int], ends: Container[int | None], ids: array) -> None:
        if own and own[-1] in ends:
            return
        if self._end is None:
            raise RowError(f"{NO_END}.")
        ids.append(self._end)

    def _add_text(self, piece: Piece, own: list[int], ids: array) -> int:
        if piece.first:
            ids.fromlist(self._start_for(own))
        ids.fromlist(own[piece.repeated :] if piece.repeated else own)
        if piece.last:
            self._add_end(own, [self._end], ids)
        return TEXT

    def _check_id(self, token: int) -> None:
        if token >= self._vocab_size:
            raise RowError(self._outside_vocabulary(token))

    def _outside_vocabulary(self, token: int) -> str:
        what = f"the end-of-text token, {token}," if token == self._end else f"token id {token}"
        return (
            f"{what} is outside the model's vocabulary of {self._vocab_size}. "
            "Use the model's own tokenizer, or give a new model a larger vocab_size."
        )

    def _tokenize(self, text: str) -> list[int]:
        if self._backend:
            return list(self._backend.encode(text, add_special_tokens=False).ids)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _tokenize_batch(self, batch: list[Piece]) -> list[Any]:
        has_examples = any(piece.example for piece in batch)
        apart = has_examples and self._is_additive
        texts = [t for p in batch if not p.tokens for t in (apart and p.example) or [p.text]]
        if not self._backend:
            return list(map(self._tokenize, texts))
        with_offsets = has_examples and not apart
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))


def _is_plain_text(run: Run) -> bool:
    """A row of ids stays a run of its own, since it may be exactly a sample."""
    return run.kind == TEXT and not run.given
