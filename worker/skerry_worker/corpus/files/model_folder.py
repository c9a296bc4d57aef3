"""A local folder for the model that a spec names: an upload, a path, a Hub id or a job's model."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from glob import escape
from pathlib import Path
from typing import TypeGuard

import huggingface_hub
from huggingface_hub import errors as hub_errors

from skerry.retries import is_passing, retried
from skerry.rules.model_copies import ModelCopy
from skerry.rules.model_files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, OTHER_FILES
from skerry.spec import JobSpec
from skerry.spec.paths import JOB_SCHEME, REVISIONS, is_job_model
from skerry.spec.sections import LoraSpec
from skerry.storage import fetch, join, local, node_cache, sizes
from skerry_worker import hub_cache
from skerry_worker.corpus.files.roots import checked_folder
from skerry_worker.corpus.files.untrusted import check_tokenizer_settings
from skerry_worker.corpus.files.uploads import (
    SCHEME,
    fetch_upload,
    folder_map,
    parse_upload,
    stays_inside,
)
from skerry_worker.errors import InputError

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "config.json",  # picks the tokenizer's class
)
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
PAGE = 4096

Provide = Callable[[Sequence[str]], Path]
"""Makes the files that match some patterns local, and returns their folder."""


def model_folder(
    name: str, storage: str, *, field: str, weights: bool, revision: str | None = None
) -> Path:
    """A folder with the config and the tokenizer and, if `weights`, all else that is exported.

    Pickles and code are never fetched. Any number of ranks may call this at once.
    """
    provide = _provider(name, storage, field, revision)
    wanted = [*TOKENIZER_FILES, "generation_config.json", ADAPTER_CONFIG, WEIGHTS_INDEX]
    folder = provide(wanted)
    check_tokenizer_settings(folder, name, field)
    if not weights:
        return folder
    files = weight_files(folder, name, field)
    folder = provide([*wanted, WEIGHTS, *map(escape, files)])  # so that a second set shows
    for file in files:
        if not (folder / file).is_file():
            raise InputError(
                field,
                f"{name} has no {file}. Only safetensors weights are loaded: "
                "save the model again with save_pretrained.",
            )
    # Now, and not when the training is done. A node that is set offline makes do with its cache.
    with suppress(*[InputError] * huggingface_hub.is_offline_mode()):
        provide(OTHER_FILES)
    return folder


def adapter_folder(lora: LoraSpec, storage: str) -> Path:
    """That of `lora.adapter`, with its settings, its weights and the names of its new tokens."""
    assert lora.adapter
    provide = _provider(lora.adapter, storage, "lora.adapter", lora.adapter_revision)
    folder = provide(ADAPTER_FILES)
    for file, way_out in (
        (ADAPTER_CONFIG, "Name a peft adapter's folder, such as adapter/ in a merged export."),
        (ADAPTER_WEIGHTS, "Only safetensors weights are loaded: save it again with peft."),
    ):
        if not (folder / file).is_file():
            raise InputError("lora.adapter", f"{lora.adapter} has no {file}. {way_out}")
    return folder


def _provider(name: str, storage: str, field: str, revision: str | None) -> Provide:
    if name.startswith(SCHEME):
        return partial(_from_upload, name, storage, field)
    if is_job_model(name):
        return partial(_from_job, name, revision, storage, field)
    if Path(name).is_absolute():
        return partial(_from_disk, name, field)
    return partial(_from_hub, name, revision, field)


def own_files(name: str, folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    """The files in the `model_folder` of `name`, less hidden ones and links that lead out of it."""
    homes = [Path(name).resolve()]
    if homes[0].parent.name == "snapshots":  # the Hub's cache, whose files are all links
        homes.append(homes[0].parents[1] / "blobs")
    is_checked = folder != Path(name)  # fetched, or held against the data roots
    return {
        path.relative_to(folder).as_posix(): path
        for pattern in patterns
        for path in sorted(folder.glob(pattern))
        if path.is_file() and not path.name.startswith(".")
        if is_checked or any(map(path.resolve().is_relative_to, homes))
    }


def folder_digest(spec: JobSpec, storage: str) -> str | None:
    """Of what each attempt reads anew from a folder. Unlike a commit or an upload, that changes."""
    digest, found = hashlib.sha256(), False
    for content in _read_anew(spec, storage):
        digest.update(content)
        found = True
    return digest.hexdigest() if found else None


def _read_anew(spec: JobSpec, storage: str) -> Iterator[bytes]:
    model = spec.model
    if spec.lora and Path(spec.lora.adapter or "").is_absolute():
        folder = adapter_folder(spec.lora, storage)
        for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            with (folder / file).open("rb") as content:
                yield hashlib.file_digest(content, "sha256").digest()
    for field, name in ("model.name", model.name), ("model.tokenizer", model.tokenizer):
        if name and Path(name).is_absolute():
            frozen = field == "model.name" and spec.has_frozen_weights
            folder = model_folder(name, storage, field=field, weights=frozen)
            for path in (path for each in TOKENIZER_FILES for path in sorted(folder.glob(each))):
                yield path.name.encode() + path.read_bytes()
            for file in weight_files(folder, name, field) if frozen else ():
                yield from _fingerprint(folder / file)


def _fingerprint(path: Path) -> Iterator[bytes]:
    """A file's size and 256 evenly spaced pages, since no rank may read all of a large model."""
    size = path.stat().st_size
    yield str(size).encode()
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(PAGE, size // 256)):
            file.seek(start)
            yield file.read(PAGE)


def check_unchanged(spec: JobSpec, storage: str, digest: str | None) -> None:
    if digest and digest != folder_digest(spec, storage):
        frozen = ", or a frozen weight" * spec.has_frozen_weights
        adapter = ", or lora.adapter" * bool(spec.lora and spec.lora.adapter)
        raise InputError(
            "model",
            f"its config or tokenizer{frozen}{adapter}{frozen and ','} has changed on disk since "
            "the job's data was prepared. Put the earlier files back and resume the job, or "
            "submit a new one.",
        )


def weight_files(folder: Path, name: str, field: str) -> list[str]:
    if not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        files = sorted(
            set(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values())
        )
        if files and all(file.endswith(".safetensors") and stays_inside(file) for file in files):
            return files
    raise InputError(
        field,
        f"{WEIGHTS_INDEX} of {name} must map each weight to a safetensors file in its folder.",
    )


def _from_disk(name: str, field: str, patterns: Sequence[str]) -> Path:
    if not Path(name).is_dir():
        raise InputError(field, f"{name} is not a folder on the worker's node.")
    return checked_folder(Path(name), patterns, field)


def _from_upload(uri: str, storage: str, field: str, patterns: Sequence[str]) -> Path:
    sha256, file_name = parse_upload(uri, field)
    if file_name:
        raise InputError(field, f"{file_name} is a file. Give the model's folder.")
    files = {
        name: partial(fetch_upload, content, name, storage, field)
        for name, content in folder_map(sha256, storage, field).items()
    }
    return _linked(f"{storage} {sha256}", files, patterns)


def _from_job(
    name: str, revision: str | None, storage: str, field: str, patterns: Sequence[str]
) -> Path:
    copy = ModelCopy.named(field, name, revision)
    if not (copy and (found := sizes(uri := copy.uri(storage)))):
        raise InputError(field, f"{name} is not in the storage. Only a server finds a job's model.")
    files = {file: partial(fetch, join(uri, file)) for file in found}
    return local(uri) or _linked(uri, files, patterns)


def _linked(key: str, files: Mapping[str, Callable[[], Path]], patterns: Sequence[str]) -> Path:
    """A folder on this node, of links to those of the stored files that match."""
    folder = node_cache() / "folders" / hashlib.sha256(key.encode()).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    for name, fetched in files.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            target, link = fetched(), folder / name
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.is_symlink() and not link.exists():  # its copy was cleared from the cache
                link.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(target)
    return folder


def pinned_job(spec: JobSpec) -> JobSpec:
    """With commits for its revisions, so that every node reads the same files."""
    spec = spec.model_copy(deep=True)
    model, lora = spec.model, spec.lora
    if lora and _is_on_hub(lora.adapter):
        lora.adapter_revision = _pin(lora.adapter, lora.adapter_revision, "lora.adapter")
    if _is_on_hub(model.name):
        model.revision = _pin(model.name, model.revision, "model.name")
    if _is_on_hub(name := model.tokenizer):
        if name == model.name and not model.tokenizer_revision:
            model.tokenizer_revision = model.revision
        else:
            model.tokenizer_revision = _pin(name, model.tokenizer_revision, "model.tokenizer")
    return spec


def _is_on_hub(name: str | None) -> TypeGuard[str]:
    """A malformed id counts, so that the Hub's client says what is wrong with it."""
    return name is not None and name != "bytes" and not name.startswith(("/", SCHEME, JOB_SCHEME))


def _pin(name: str, revision: str | None, field: str) -> str:
    file = ADAPTER_CONFIG if field == "lora.adapter" else "config.json"
    with _explaining(name, revision, field):
        return retried(_commit, name, revision, file)


def _commit(name: str, revision: str | None, file: str) -> str:
    try:  # unlike the API's call it has a timeout, after which this node's cache answers
        config = huggingface_hub.hf_hub_download(name, file, revision=revision)
    except hub_errors.RemoteEntryNotFoundError:  # a tokenizer needs none
        return str(huggingface_hub.resolve_revision(name, revision=revision).resolved)
    return Path(config).parent.name


def _from_hub(name: str, revision: str | None, field: str, patterns: Sequence[str]) -> Path:
    download = partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=list(patterns)
    )
    hub_cache.keep(name, revision)
    with _explaining(name, revision, field):
        with suppress(hub_errors.CachedRepoTreeNotFoundError, hub_errors.LocalEntryNotFoundError):
            # Without the repository's listing, a partly cached model would pass for a whole one.
            huggingface_hub.get_cached_repo_tree(name, revision=revision)
            return Path(download(local_files_only=True))
        return Path(retried(download))


@contextmanager
def _explaining(name: str, revision: str | None, field: str) -> Iterator[None]:
    try:
        yield
        return
    except hub_errors.RevisionNotFoundError:
        field = REVISIONS[field]
        problem = f"has no branch, tag or commit {revision}."
    except hub_errors.HFValidationError:
        problem = "is neither a folder nor a Hugging Face id, such as HuggingFaceTB/SmolLM2-135M."
    except hub_errors.GatedRepoError:
        problem = "is gated. Accept its terms on Hugging Face, and set HF_TOKEN on the workers."
    except hub_errors.RepositoryNotFoundError:
        problem = (
            "is not on Hugging Face. Check the id; a private one needs HF_TOKEN on the workers."
        )
    except Exception as error:
        refusals = hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError
        if not isinstance(error, refusals) and not is_passing(error):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        problem = (
            f"is not in this node's cache, and Hugging Face did not provide it ({cause}). "
            "Check the id and the network, or give a folder."
        )
    raise InputError(field, f"{name} {problem}")
