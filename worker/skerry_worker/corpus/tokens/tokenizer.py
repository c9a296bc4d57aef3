"""The job's tokenizer: the one that the spec names, the model's own, or plain bytes."""

import hashlib
import json
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Chat, ChatFormat
from skerry_worker.corpus.files.model_folder import TOKENIZER_FILES, VOCABULARIES, model_folder
from skerry_worker.corpus.templates.process import TemplateProcess
from skerry_worker.corpus.templates.sandbox import TemplateFault
from skerry_worker.errors import InputError

BYTES = "bytes"
ADDED = "model.add_tokens"
END_OF_TEXT = "<|endoftext|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def load_tokenizer(model: ModelSpec, storage: str) -> "transformers.PreTrainedTokenizerBase | None":
    """None for a model that comes without one, which can still train on whole samples of ids."""
    tokenizer = _load(model, storage)
    if tokenizer is not None:
        tokenizer.new_ids = _add_tokens(tokenizer, model.add_tokens) if model.add_tokens else []
    elif model.add_tokens:
        raise InputError(ADDED, "it needs a tokenizer. Set model.tokenizer.")
    if template := model.chat_template:
        if tokenizer is None:
            raise InputError("model.chat_template", "it needs a tokenizer. Set model.tokenizer.")
        tokenizer.chat_template = CHATML if template == "chatml" else template
        if template != "chatml":
            _check_template(template)
    return tokenizer


def _add_tokens(tokenizer: Any, texts: list[str]) -> list[int]:
    """Makes each text one token wherever it stands. Returns the ids that are new."""
    known, whole = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    wanted = [text for text in dict.fromkeys(texts) if text not in whole]
    for text in wanted:
        # A vocabulary has its own spelling: to a byte-level one, "é" is the byte 0xE9.
        if text in known and (meant := tokenizer.decode([known[text]])) != text:
            message = f"the tokenizer uses {text!r} as its name for {meant!r}. Spell it otherwise."
            raise InputError(ADDED, message)
    try:
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in wanted])
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise InputError(ADDED, f"this tokenizer takes no new tokens: {error}") from error
    ids = tokenizer.get_added_vocab()
    for text in wanted:
        if text not in ids:
            raise InputError(ADDED, f"the tokenizer does not take {text!r}. Remove it.")
        if "\ufffd" in (read := tokenizer.decode([ids[text]])) and read != text:
            message = f"this tokenizer would decode {text!r} as {read!r}. Spell it in ASCII."
            raise InputError(ADDED, message)
    return [ids[text] for text in wanted if text not in known]


@cache
def _check_template(template: str) -> None:
    """Here, since the template is exported even if no row goes through it."""
    chat = Chat([{"role": role, "content": "a"} for role in ("user", "assistant")])
    chat_format = ChatFormat({"default": template}, {"bos_token": "", "eos_token": ""})
    try:
        with suppress(RowError), closing(TemplateProcess(chat_format)) as process:
            next(process.write([chat]))  # it may refuse this chat, and take others
    except TemplateFault as fault:
        raise InputError("model.chat_template", str(fault)) from None


def stop_ids(tokenizer: Any) -> set[int]:
    """Where generation stops: at end-of-text, and where the model's own settings say."""
    return {tokenizer.eos_token_id, *getattr(tokenizer, "model_stops", ())} - {None}


def chat_format_of(tokenizer: Any) -> ChatFormat:
    templates = tokenizer.chat_template or {}
    added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    stops = {added[number] for number in stop_ids(tokenizer) & added.keys()}
    return ChatFormat(
        templates if isinstance(templates, dict) else {"default": templates},
        tokenizer.special_tokens_map,
        tuple(sorted(filter(str.strip, {*added.values(), *tokenizer.all_special_tokens}))),
        tuple(sorted(filter(str.strip, {*stops, tokenizer.eos_token or ""}))),
    )


def _model_stops(model: ModelSpec, folder: Path) -> list[int]:
    """Those of the model that `folder` holds. Another's tokenizer gives its ids no meaning."""
    if model.tokenizer not in (None, model.name):
        return []
    file = folder / "generation_config.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        ends = json.loads((file if file.exists() else folder / "config.json").read_bytes())
        ends = ends["eos_token_id"]
        return [end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int]
    return []


def _load(model: ModelSpec, storage: str) -> "transformers.PreTrainedTokenizerBase | None":
    field, name = _choice(model)
    if name == BYTES:
        return _byte_tokenizer()
    folder = tokenizer_folder(model, storage)
    # Given no vocabulary, transformers would make up an empty tokenizer.
    if not any((folder / file).is_file() for file in VOCABULARIES):
        if model.tokenizer is None:
            return None
        raise InputError(field, f"{name} holds no tokenizer, such as a tokenizer.json.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise InputError(field, f"the tokenizer of {name} does not load: {error}") from error
    tokenizer.model_stops = _model_stops(model, folder)
    return tokenizer


def tokenizer_fingerprint(model: ModelSpec, storage: str) -> list[str]:
    """Changes whenever the tokenizer's output might, and is far quicker than loading it."""
    (_, name), template = _choice(model), model.chat_template or ""
    added = [json.dumps(model.add_tokens)] if model.add_tokens else []
    if name == BYTES:
        return [BYTES, template, *added]
    folder = tokenizer_folder(model, storage)
    files = [path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern))]
    versions = transformers.__version__, tokenizers.__version__
    hashes = [f"{path.name} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in files]
    return [*versions, template, str(_model_stops(model, folder)), *hashes, *added]


def _choice(model: ModelSpec) -> tuple[str, str]:
    if model.tokenizer is not None:
        return "model.tokenizer", model.tokenizer
    return "model.name", model.name or BYTES


def tokenizer_folder(model: ModelSpec, storage: str) -> Path:
    field, name = _choice(model)
    revision = model.tokenizer_revision
    if name == model.name:
        revision = revision or model.revision
    return model_folder(name, storage, field=field, weights=False, revision=revision)


def _byte_symbols() -> list[str]:
    """ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 up."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def _byte_tokenizer() -> "transformers.PreTrainedTokenizerBase":
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    vocab = {symbol: byte for byte, symbol in enumerate(_byte_symbols())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | {END_OF_TEXT: 256}, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )
