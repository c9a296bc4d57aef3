"""`model.add_tokens`, in the tokenizer."""

from typing import Any

import tokenizers

from skerry_worker.errors import InputError

FIELD = "model.add_tokens"


def add_tokens(tokenizer: Any, texts: list[str]) -> list[int]:
    """Makes each text one token wherever it stands. Returns the ids that are new."""
    known, whole = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    wanted = [text for text in dict.fromkeys(texts) if text not in whole]
    for text in wanted:
        # A vocabulary has its own spelling: to a byte-level one, "é" is the byte 0xE9.
        if text in known and (meant := tokenizer.decode([known[text]])) != text:
            message = f"the tokenizer uses {text!r} as its name for {meant!r}. Spell it otherwise."
            raise InputError(FIELD, message)
    try:
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in wanted])
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise InputError(FIELD, f"this tokenizer takes no new tokens: {error}") from error
    ids = tokenizer.get_added_vocab()
    for text in wanted:
        if text not in ids:
            raise InputError(FIELD, f"the tokenizer does not take {text!r}. Remove it.")
        if "\ufffd" in (read := tokenizer.decode([ids[text]])) and read != text:
            message = f"this tokenizer would decode {text!r} as {read!r}. Spell it in ASCII."
            raise InputError(FIELD, message)
    return [ids[text] for text in wanted if text not in known]
