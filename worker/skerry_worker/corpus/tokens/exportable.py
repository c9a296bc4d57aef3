"""Whether the export would load the tokenizer as the job trains it.

`AutoTokenizer` picks a class by the model's type as well as by the tokenizer's files. For a type
such as `qwen2` it keeps only the vocabulary, and splits text by that family's rules.
"""

import json
import shutil
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import transformers

from skerry.spec import JobSpec
from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.files.model_folder import TOKENIZER_FILES, model_folder
from skerry_worker.corpus.tokens.tokenizer import BYTES, load_tokenizer, tokenizer_folder
from skerry_worker.errors import InputError

TRIAL = "It's  1234567 (x_1)...\n\n    IT'S\ta-b;\r\n cafe\u0301 camelCase 日本語 Привет 🙂  "
TRIAL_TOKENS = 4096


def check_exportable(spec: JobSpec, storage: str) -> None:
    model = spec.model
    model_type: object = (model.config or {}).get("model_type")
    if model.name and not model_type:
        if model.tokenizer in (None, model.name):
            return
        folder = model_folder(
            model.name, storage, field="model.name", weights=False, revision=model.revision
        )
        model_type = _settings(folder / "config.json").get("model_type")
    if (trained := load_tokenizer(model, storage)) is None:
        return
    # Tokens from all over the vocabulary show any other rule for splitting that matters to it.
    some = [[token] for token in range(0, len(trained), len(trained) // TRIAL_TOKENS + 1)]
    texts = [TRIAL, "".join(trained.batch_decode(some))]
    if spec.data.normalize:
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    wanted = [_round_trip(trained, text) for text in texts]
    try:
        exported = _as_exported(trained, model, storage, str(model_type))
        is_same = [_round_trip(exported, text) for text in texts] == wanted
    except Exception:  # the tokenizers library raises nothing more specific
        is_same = False
    if not is_same:
        raise InputError(
            "model.tokenizer",
            f"beside a {model_type} model, transformers would load this tokenizer by another "
            "class, so the export would split text otherwise than training. "
            "Take a tokenizer of that family, or another model_type.",
        )


def _as_exported(trained: Any, model: ModelSpec, storage: str, model_type: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        if (model.tokenizer or model.name or BYTES) == BYTES or model.add_tokens:
            trained.save_pretrained(scratch)
        else:
            folder = tokenizer_folder(model, storage)
            for name in {*TOKENIZER_FILES} - {"config.json"}:
                if (folder / name).is_file():
                    shutil.copyfile(folder / name, Path(scratch, name))
        settings = _settings(file := Path(scratch, "tokenizer_config.json"))
        settings.pop("auto_map", None)
        named = settings.get("tokenizer_class") or type(trained).__name__
        file.write_text(json.dumps(settings | {"tokenizer_class": named}))
        config = transformers.PreTrainedConfig(model_type=model_type)
        return transformers.AutoTokenizer.from_pretrained(
            scratch, config=config, trust_remote_code=False
        )


def _round_trip(tokenizer: Any, text: str) -> tuple[list[int], str]:
    ids = tokenizer.encode(text, verbose=False)
    return ids, tokenizer.decode(ids)


def _settings(file: Path) -> dict[str, object]:
    return json.loads(file.read_bytes()) if file.is_file() else {}
