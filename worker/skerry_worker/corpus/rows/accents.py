"""Accents that were saved apart from their letters, as macOS does, are joined to them."""

import re
import unicodedata

NOTE = "normalized"
COMPOSED = "accents are composed with their letters. To keep them apart, set data.normalize: false."


def compose(text: str) -> str:
    """NFC, but for the characters that it would replace even alone, such as a kanji's old form."""
    composed = unicodedata.normalize("NFC", text)
    if composed == text:
        return text
    kept = "".join(sorted(each for each in set(text) if not unicodedata.is_normalized("NFC", each)))
    if not kept:
        return composed
    pieces = re.split(f"([{kept}])", text)
    pieces[::2] = [unicodedata.normalize("NFC", piece) for piece in pieces[::2]]
    return "".join(pieces)
