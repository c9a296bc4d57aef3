"""The checks between a request and the queue. A spec is told every fault at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from skerry.cluster import Node
from skerry.faults import Fault, SpecError
from skerry.plan import Plan
from skerry.redaction import has_secret, redact
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster
from skerry_service.errors import Conflict
from skerry_service.planning import (
    ModelShape,
    Shortage,
    Speeds,
    imagined_nodes,
    imagined_plan,
    link_speed,
    plan,
    rehearsed,
)
from skerry_service.scheduling.preparation import PREPARING
from skerry_service.scheduling.scaling import at_its_best, with_device
from skerry_service.scheduling.sizing import needs_speeds
from skerry_service.sources import OpenUploads, Sources

Resolve = Callable[[JobSpec], JobSpec]
"""Settles which steps of other jobs a spec names, if its sender may use them."""
CheckSize = Callable[[JobSpec, int], None]
"""Raises `SpecError` if the job's owner may not hold so many devices."""


class Admission:
    def __init__(
        self,
        cluster: Cluster,
        sources: Sources,
        lacking: Mapping[str, str] | None = None,
        resolve: Resolve = lambda spec: spec,
    ) -> None:
        """`lacking` tells, for each tracker that the server lacks, what would give it one."""
        self._cluster = cluster
        self._sources = sources
        self._lacking = lacking or {}
        self._resolve = resolve
        self._pins: dict[tuple[str | None, ...], JobSpec] = {}

    def for_request(self, open_uploads: OpenUploads, resolve: Resolve) -> "Admission":
        sources = self._sources.with_uploads(open_uploads)
        return Admission(self._cluster, sources, self._lacking, resolve)

    def parse(self, document: Any, faults: Sequence[Fault] = ()) -> JobSpec:
        """`faults` are those already found in the document's text."""
        _refuse_secrets(document)
        try:
            spec = JobSpec.parse(document)
        except SpecError as error:
            told = {fault.field for fault in error.errors}
            others = [*faults, *self._sources.check(document)[0]]
            raise SpecError(error.errors + [f for f in others if f.field not in told]) from None
        if faults:
            raise SpecError([*faults, *self._sources.check(document)[0]])
        return spec

    def admit(
        self, spec: JobSpec, check_size: CheckSize = lambda *_: None, *, has_data: bool = False
    ) -> tuple[JobSpec, str]:
        """The spec with its Hub commits and other jobs' steps, and why the job first waits.

        Raises `SpecError` if it can never run as written.
        """
        _refuse_secrets(spec.model_dump(mode="json"))
        faults, _ = self._check(spec, has_data)
        faults += (
            Fault(field="report_to", message=f"this server has no {name}. {self._lacking[name]}")
            for name in spec.report_to
            if name in self._lacking
        )
        reason = "It is about to be placed." if has_data else PREPARING
        if not any(fault.field.startswith(("model.", "lora.")) for fault in faults):
            try:
                for_pairs = spec.optimizer_for_pairs()  # while it shows which fields were given
                spec = spec if has_data else self._pinned(self._resolve(spec))
                shape, info = self._cluster.probe(spec), self._cluster.info()
                if shape.pairs:  # of a plugin, only the probe tells
                    spec = spec.model_copy(update={"optimizer": for_pairs})
                try:
                    workers = len(plan(with_device(spec, info), shape, at_its_best(info)).ranks)
                except Shortage as shortage:
                    workers, reason = shortage.workers, shortage.message
                check_size(spec, workers)
            except SpecError as error:
                faults += error.errors
        if faults:
            raise SpecError(faults)
        return spec, reason

    def uploads(self, spec: JobSpec, *, has_data: bool = False) -> set[str]:
        """The uploads that the spec needs. Raises `SpecError` for whatever it cannot read."""
        faults, uploads = self._check(spec, has_data)
        if faults:
            raise SpecError(faults)
        return uploads

    def readable(self, spec: JobSpec, *, has_data: bool = False) -> JobSpec:
        """As workers can read it. Raises `SpecError` for what it may not reach."""
        self.uploads(spec, has_data=has_data)
        return self._resolve(spec)

    def confine(self, spec: JobSpec, has_data: bool) -> None:
        """For just before a job's files are read: links and the operator's options can change."""
        if faults := self._sources.trespasses(_to_read(spec, has_data)):
            raise SpecError(faults)

    def preview(self, spec: JobSpec, cluster: str | None, link: str | None, rehearse: bool) -> Plan:
        """The plan on the `cluster` described, or else on this one."""
        between_blocks = None if link is None else link_speed(link)
        try:
            if cluster is None:
                chosen = self._plan_here(spec, between_blocks)
            else:
                nodes = imagined_nodes(cluster)
                spec = self._cluster.pin(self.readable(spec, has_data=True))
                chosen = imagined_plan(spec, self._cluster.probe(spec), nodes, between_blocks)
        except Shortage as shortage:
            raise Conflict(shortage.message) from None
        if not rehearse:
            return chosen
        if chosen.device != "cuda":
            message = "this job would run on CPUs. Describe GPUs too, as by --cluster 8xH100."
            raise SpecError.at("rehearse", message)
        return rehearsed(chosen, self._cluster.rehearse(spec, chosen))

    def _plan_here(self, spec: JobSpec, link: float | None) -> Plan:
        """On free devices or, if the job would have to wait, on the idle cluster."""
        spec, _ = self.admit(spec)
        spec = with_device(spec, info := self._cluster.info())
        shape, speeds = self._cluster.probe(spec), self._cluster.speeds(spec.resources.device)
        speeds = replace(speeds, cross_block=link or speeds.cross_block)
        with suppress(Shortage):
            return _foreseen(spec, shape, info.nodes, speeds)
        later = _foreseen(spec, shape, at_its_best(info), speeds)
        later.warnings.append(
            "The job would have to wait for devices. This is its plan on an idle cluster."
        )
        return later

    def _pinned(self, spec: JobSpec) -> JobSpec:
        """The Hub is asked once for a request, so that a sweep's runs get the same commits."""
        model, lora = spec.model, spec.lora
        adapter = (lora.adapter, lora.adapter_revision) if lora and lora.adapter else ()
        named = model.name, model.revision, model.tokenizer, model.tokenizer_revision, *adapter
        if named not in self._pins:
            self._pins[named] = self._cluster.pin(spec)
        pinned = self._pins[named]
        commits = pinned.model.model_dump(include={"revision", "tokenizer_revision"})
        if lora and pinned.lora:
            lora = lora.model_copy(update={"adapter_revision": pinned.lora.adapter_revision})
        return spec.model_copy(update={"model": model.model_copy(update=commits), "lora": lora})

    def _check(self, spec: JobSpec, has_data: bool) -> tuple[list[Fault], set[str]]:
        return self._sources.check(_to_read(spec, has_data))


def _to_read(spec: JobSpec, has_data: bool) -> dict[str, object]:
    """A job whose data is in the token cache never reads its files again."""
    return spec.model_dump(exclude={"data"} if has_data else None)


def _refuse_secrets(document: Any) -> None:
    """Raised without the spec's other faults, whose messages might quote the secret."""
    if faults := list(dict.fromkeys(_secrets_in(document))):
        raise SpecError(faults)


def _secrets_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[Fault]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in([key], path)
            yield from _secrets_in(item, (*path, redact(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, path)
    elif isinstance(value, str) and has_secret(value):
        message = (
            "this holds a token or a password, and every user can read a job's spec. "
            "Remove it: workers take credentials from their environment."
        )
        yield Fault(field=".".join(path), message=message)


def _foreseen(spec: JobSpec, shape: ModelShape, nodes: list[Node], speeds: Speeds) -> Plan:
    """The choices that the job itself would get, with times from the measured speeds."""
    return plan(spec, shape, nodes, speeds, choose_unmeasured=not needs_speeds(spec))
