"""Where a job's model of one step lies, once a download or another job has asked for it."""

import re
from typing import Literal, NamedTuple, Self, cast

from skerry.spec.merging import value_at
from skerry.spec.paths import JOB_SCHEME, REVISIONS

MODELS = "models"
"""Not in a job's folder, since a copy outlives its job while another job starts from it."""

Form = Literal["model", "adapter", "tokenizer"]
"""A whole model, with any adapter merged in; a LoRA adapter alone; or no weights at all."""
FORMS: dict[str, Form] = {
    "model.name": "model",
    "model.tokenizer": "tokenizer",
    "lora.adapter": "adapter",
}

_STEP = "0|[1-9][0-9]{0,17}"
_ORIGIN = "attempt-[0-9]{1,9}|final(?:-[0-9]{1,9})?"
FOLDER = re.compile(f"step-({_STEP})-({_ORIGIN})-({'|'.join(FORMS.values())})")
_PINNED = re.compile(f"{JOB_SCHEME}(job-[0-9a-f]+)@({_STEP})")


class ModelCopy(NamedTuple):
    job: str
    step: int
    origin: str
    """The attempt that saved it, or which final model it is: a job can reach a step twice."""
    form: Form

    @classmethod
    def named(cls, field: str, name: str | None, revision: str | None) -> Self | None:
        """By a field of an admitted spec, whose revision is the origin."""
        found = _PINNED.fullmatch(name or "")
        if found and revision and re.fullmatch(_ORIGIN, revision):
            return cls(found[1], int(found[2]), revision, FORMS[field])
        return None

    @classmethod
    def in_folder(cls, job: str, folder: str) -> Self | None:
        found = FOLDER.fullmatch(folder)
        return cls(job, int(found[1]), found[2], cast(Form, found[3])) if found else None

    @property
    def attempt(self) -> int | None:
        """None for a copy of a final model."""
        kind, _, number = self.origin.partition("-")
        return int(number) if kind == "attempt" else None

    @property
    def name(self) -> str:
        """In a spec."""
        return f"{JOB_SCHEME}{self.job}@{self.step}"

    @property
    def folder(self) -> str:
        return f"step-{self.step}-{self.origin}-{self.form}"

    def uri(self, storage: str, *file: str) -> str:
        return "/".join([storage.rstrip("/"), MODELS, self.job, self.folder, *file])


def copies_in(document: object) -> dict[str, ModelCopy]:
    """Those that an admitted spec names, by field."""
    found = {
        field: ModelCopy.named(field, value_at(document, field), value_at(document, revision))
        for field, revision in REVISIONS.items()
    }
    return {field: copy for field, copy in found.items() if copy}
