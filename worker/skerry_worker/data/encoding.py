"""Documents to token ids, in batches of a bounded size however long a document is."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from skerry_worker.data.documents import Document

BATCH_CHARACTERS = 2**20
PIECE_CHARACTERS = 2**14
CONTEXT_CHARACTERS = 128
WORD_END = re.compile(r"(?<=\S)\s")


class Run(NamedTuple):
    """Consecutive tokens of one document."""

    ids: list[int]
    starts: bool
    """They are the document's first."""
    whole: bool = False
    """They are a sample as they stand."""


class Piece(NamedTuple):
    document: Document
    text: str
    context_tokens: int
    """How many of the text's tokens belong to the piece before."""
    first: bool
    last: bool


class Encoder:
    def __init__(self, tokenizer: Any, seq_len: int, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.vocab_size = vocab_size
        self.start: list[int] = []
        self.end: int | None = None
        if tokenizer is not None:
            # Having a start token is not using it: GPT-2 and SmolLM2 name one and add none.
            [bare], usual = self._tokenize(["a"]), tokenizer.encode("a")
            self.start = usual[: usual.index(bare[0])] if bare else []
            self.end = tokenizer.eos_token_id

    def encode(self, documents: Iterable[Document]) -> Iterator[Run]:
        batch: list[Piece] = []
        size = 0
        for document in documents:
            for piece in self._pieces(document):
                batch.append(piece)
                size += len(document.ids or piece.text) + 64  # even a short piece takes memory
                if size >= BATCH_CHARACTERS:
                    yield from self._encode_batch(batch)
                    batch, size = [], 0
        yield from self._encode_batch(batch)

    def _pieces(self, document: Document) -> Iterator[Piece]:
        """Cut a long text. Each piece repeats the end of the last, so none is read as a start."""
        text, context_tokens, first = "", 0, True
        searched = PIECE_CHARACTERS
        for block in document.text:
            if block and self.tokenizer is None:
                raise document.error("the model has no tokenizer for text. Set model.tokenizer.")
            text += block
            start = 0
            while len(text) > searched + 2 * CONTEXT_CHARACTERS:
                stop = min(searched + PIECE_CHARACTERS, len(text) - CONTEXT_CHARACTERS)
                if found := self._safe_cut(text, searched, stop):
                    cut, tokens = found
                    yield Piece(document, text[start:cut], context_tokens, first, last=False)
                    start, context_tokens, first = cut - CONTEXT_CHARACTERS, tokens, False
                searched = start + PIECE_CHARACTERS if found else stop
            text, searched = text[start:], searched - start
        if text or document.ids:
            yield Piece(document, text, context_tokens, first, last=True)

    def _safe_cut(self, text: str, start: int, stop: int) -> tuple[int, int] | None:
        """The end of a word that no token crosses, and the number of tokens in its context."""
        for match in islice(WORD_END.finditer(text, start, stop), 8):
            cut = match.start()
            context = text[cut - CONTEXT_CHARACTERS : cut]
            before, both = self._tokenize([context, context + text[cut : cut + CONTEXT_CHARACTERS]])
            if both[: len(before)] == before:
                return cut, len(before)
        return None

    def _encode_batch(self, batch: list[Piece]) -> Iterator[Run]:
        encoded = iter(self._tokenize([piece.text for piece in batch if piece.text]))
        for document, text, context_tokens, first, last in batch:
            ids = document.ids or next(encoded)[context_tokens:]
            if text and first and ids[: len(self.start)] != self.start:
                ids = self.start + ids
            if (largest := max(ids, default=0)) >= self.vocab_size:
                raise document.error(self._outside_vocabulary(f"token id {largest}"))
            whole = not text and len(ids) == self.seq_len
            if last and not whole and ids[-1:] != [self.end]:
                ids = [*ids, self._end_of_text(document)]
            if ids:
                yield Run(ids, first, whole)

    def _end_of_text(self, document: Document) -> int:
        if self.end is None:
            raise document.error(
                "there is no end-of-text token to end this document with. Set model.tokenizer, "
                f"or give rows of exactly data.seq_len ({self.seq_len}) ids."
            )
        if self.end >= self.vocab_size:
            raise document.error(self._outside_vocabulary(f"the end-of-text token, {self.end},"))
        return self.end

    def _outside_vocabulary(self, token: str) -> str:
        return (
            f"{token} is outside the model's vocabulary of {self.vocab_size}. "
            "Use the model's own tokenizer, or give a new model a larger vocab_size."
        )

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        if not self.tokenizer.is_fast:
            return list(self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids)
        # The backend's fast call skips offsets, which cost as much as the tokens.
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]
