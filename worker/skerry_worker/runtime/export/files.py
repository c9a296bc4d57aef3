"""An export's other files: the source's as they are, but for what the job changed in them."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import AddedToken, GenerationConfig

from skerry_worker.corpus.documents.kinds import RowError
from skerry_worker.corpus.documents.turns import Chat
from skerry_worker.corpus.files.model_folder import OTHER_FILES, TOKENIZER_FILES, own_files
from skerry_worker.corpus.templates.dialect import ANSWER, ARGUMENTS, QUESTION, TOOL
from skerry_worker.corpus.templates.process import TemplateProcess
from skerry_worker.corpus.templates.sandbox import TemplateFault
from skerry_worker.corpus.tokens.tokenizer import (
    BYTES,
    chat_format_of,
    load_tokenizer,
    tokenizer_folder,
)
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.overrides import Settings

GENERATION = "generation_config.json"
OF_A_TOKENIZER = (
    *(n for n in TOKENIZER_FILES if n != "config.json"),
    "*.model",
    "*.model.v*",
    "*.tiktoken",
)
OUTDATED = (
    *("config.json", "*.index.json", "params.json", "adapter_config.json"),
    *("trainer_state.json", "*_results.json"),
    *("*.py", "*.bin", "*.pt", "*.pkl"),  # whatever their names begin with
)
"""These tell of weights that the export does not hold, or of their training."""
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_files(blueprint: Blueprint, folder: Path, weights: bool = True) -> None:
    """All but the weights and `config.json`. `weights` is that of `Blueprint.folder`."""
    spec, source = blueprint.spec, blueprint.folder(weights)
    tokenizer = load_tokenizer(spec, blueprint.storage)
    if spec.name and source:
        others = own_files(spec.name, source, OTHER_FILES)
        replaced = (*OUTDATED, *OF_A_TOKENIZER) if tokenizer else OUTDATED
        _copy({n: f for n, f in others.items() if not _is_any(n, replaced)}, folder)
    _write_for_text(tokenizer, blueprint, source, folder, is_beside_its_config=True)


def write_changed_tokenizer(blueprint: Blueprint, folder: Path) -> None:
    """For an adapter, whose base has its own."""
    spec = blueprint.spec
    if spec.add_tokens or spec.chat_template or spec.tokenizer not in (None, spec.name):
        tokenizer, source = load_tokenizer(spec, blueprint.storage), blueprint.folder(weights=False)
        _write_for_text(tokenizer, blueprint, source, folder, is_beside_its_config=False)


def _write_for_text(
    tokenizer: Any,
    blueprint: Blueprint,
    source: Path | None,
    folder: Path,
    is_beside_its_config: bool,
) -> None:
    spec = blueprint.spec
    ends = list(ends_of_answers(tokenizer)) if tokenizer else []
    if tokenizer:
        # So that a decoded answer does not end with it.
        if stops := [tokenizer.added_tokens_decoder[id] for id in ends if id in tokenizer.new_ids]:
            special = [AddedToken(str(stop), normalized=False, special=True) for stop in stops]
            tokenizer.add_tokens(special, special_tokens=True)
        _write_tokenizer(tokenizer, blueprint, folder, is_beside_its_config)
    if spec.chat_template and tokenizer:
        _replace_template(tokenizer.chat_template, folder)
    for file in folder.glob("*_config.json"):  # the code that it names is left behind
        _edit(file, lambda settings: {k: v for k, v in settings.items() if k != "auto_map"})
    _write_generation(tokenizer, ends, blueprint, source, folder)


def _write_tokenizer(
    tokenizer: Any, blueprint: Blueprint, folder: Path, is_beside_its_config: bool
) -> None:
    name = blueprint.spec.tokenizer or blueprint.spec.name or BYTES
    is_the_sources = is_beside_its_config and name == blueprint.spec.name
    files = {}
    if name != BYTES and not blueprint.spec.add_tokens:
        source = tokenizer_folder(blueprint.spec, blueprint.storage)
        files = own_files(name, source, OF_A_TOKENIZER)
        if len(files) < len({path for each in OF_A_TOKENIZER for path in source.glob(each)}):
            files = {}  # some are links out of the folder
    # Beside another config.json, a tokenizer that names no class would be given another.
    kind = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    named, config = {"tokenizer_class": kind}, folder / "tokenizer_config.json"
    if not files:
        tokenizer.save_pretrained(folder)
        inputs = {"model_input_names": tokenizer.model_input_names}  # version 4 has more by default
        _edit(config, lambda settings: settings | named | inputs)
        return
    _copy(files, folder)
    if not is_the_sources:
        _edit(config, lambda old: old if old.get("tokenizer_class") else old | named)


def _replace_template(template: str, folder: Path) -> None:
    """In each place where some version of a tokenizer or a processor looks for it."""
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
    new = {"chat_template": template}
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        _edit(folder / name, lambda old: old | new if "chat_template" in old else old)


def _write_generation(
    tokenizer: Any, chat_ends: list[int], blueprint: Blueprint, source: Path | None, folder: Path
) -> None:
    spec, text = blueprint.spec, blueprint.config.get_text_config()
    from_config = {
        name: value
        for name in SPECIAL_IDS
        for config in (text, blueprint.config)
        if (value := getattr(config, name, None)) is not None
    }
    stored = _read(folder / GENERATION)
    if source and not stored:  # of a link out of the folder, only the settings
        known = GenerationConfig().to_dict()
        stored = {k: v for k, v in _read(source / GENERATION).items() if k in known}
    before = stored or from_config
    asked = {k: v for k, v in (spec.config or {}).items() if k in SPECIAL_IDS}
    settings = before | asked
    if tokenizer:
        ends = settings.get("eos_token_id")
        ends = given = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if spec.name and spec.tokenizer not in (None, spec.name):
            # To another tokenizer, the source's stop may be an ordinary word.
            meant = "eos_token_id" in asked
            ends = [end for end in ends if meant or end in tokenizer.added_tokens_decoder]
        learned = [tokenizer.eos_token_id, *chat_ends]
        if (ends := [*dict.fromkeys(e for e in (*ends, *learned) if e is not None)]) != given:
            settings["eos_token_id"] = ends
    if settings != before:
        settings.pop("_from_model_config", None)  # or it could be made anew from config.json
    if stored or settings != before:
        _edit(folder / GENERATION, lambda _: settings)


def ends_of_answers(tokenizer: Any) -> Iterator[int]:
    """The tokens with which training ends an answer, and a call of a tool."""
    if not tokenizer.chat_template:
        return
    call = {"type": "function", "function": {"name": TOOL["name"], "arguments": ARGUMENTS}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    tool = {"type": "function", "function": TOOL}
    chats = [Chat([QUESTION, ANSWER, QUESTION, ANSWER]), Chat([QUESTION, calling], [tool])]
    added = tokenizer.added_tokens_decoder
    with closing(TemplateProcess(chat_format_of(tokenizer))) as process:
        for chat in chats:
            with suppress(RowError, TemplateFault):  # then no such row was trained
                examples = next(process.write([chat])).examples
                for answer in (answer for example in examples for answer in example[1::2]):
                    last = tokenizer.encode(answer, add_special_tokens=False)[-1]
                    # A tag that only closes one call must not keep the model from the next.
                    if last in added and (added[last].special or not chat.tools):
                        yield last


def _is_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _copy(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def _read(file: Path) -> Settings:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _edit(file: Path, change: Callable[[Settings], Settings]) -> None:
    """A file whose settings stay the same keeps its bytes."""
    if (changed := change(settings := _read(file))) != settings:
        file.write_text(json.dumps(changed, indent=2) + "\n")
