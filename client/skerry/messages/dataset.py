"""A job's data once it is tokenized. The database keeps it, so fields may only be added."""

from skerry.preview import SourceCounts
from skerry.response import Response


class TokenizedSource(SourceCounts):
    key: str
    """Of its samples in the token cache."""


class Dataset(Response):
    version: int
    """Of the token cache."""
    documents: int
    tokens: int
    targets: int
    samples: int
    cut: int
    empty: int
    normalized: int = 0
    eval_samples: int
    steps: int
    sources: list[TokenizedSource]
    eval_key: str | None
    """None where the held-out samples, if any, are among the sources'."""
    shuffle_seed: int | None
    warnings: list[str]
    model_digest: str | None = None
    """Of the folders that it was tokenized for, which must stay as they were."""

    @property
    def cache_keys(self) -> set[str]:
        return {source.key for source in self.sources} | set(filter(None, [self.eval_key]))
