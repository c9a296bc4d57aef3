"""The whole spec, validated so that every fault shows at once."""

import difflib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails

from skerry.faults import Fault, SpecError
from skerry.spec.limits import LIMITS
from skerry.spec.objective import BUILT_IN, NEXT_TOKEN, Objective
from skerry.spec.rules import ALL_AUTO, DEGREES, RULES, broken_rules
from skerry.spec.sections import (
    CheckpointSpec,
    DataSpec,
    DistoptSpec,
    LoraSpec,
    ModelSpec,
    MpSpec,
    NetworkSpec,
    OptimizerSpec,
    ParallelSpec,
    RecoverySpec,
    ResourcesSpec,
    Section,
    TrainSpec,
)
from skerry.spec.values import Auto, expects, fault, one_of

MAX_NAME, MAX_TAG, MAX_TAGS = 200, 64, 32
_LINE = r"^[^\x00-\x1f\x7f]*$"
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=_LINE)]
Tag = Annotated[str, Field(min_length=1, max_length=MAX_TAG, pattern=r"^[^\x00-\x1f\x7f,]*$")]
"""Without a comma, so that `tags=a,b` is not taken for one tag."""
TrackerName = Literal["mlflow", "wandb", "webhook"]

SPELLINGS = {
    "report_to": ("wandb_project", "use_wandb", "use_mlflow", "mlflow_tracking_uri", "loggers"),
    "objective": ("rl", "stage", "loss", "loss_type"),
    "objective: {name: dpo, beta: ...}": ("beta", "dpo_beta", "rl_beta", "pref_beta"),
    "lora": ("peft", "peft_config", "use_peft", "finetuning_type"),
    "lora, for a new adapter, or lora.adapter": ("adapter",),
    "lora.r": ("rank", "lora_r", "lora_rank"),
    "lora.alpha": ("lora_alpha",),
    "lora.dropout": ("lora_dropout",),
    "lora.targets": ("target_modules", "lora_target_modules", "lora_target_linear", "lora_target"),
    "lora.adapter": ("lora_model_dir", "adapter_name_or_path"),
    "model.freeze": ("frozen_parameters", "unfrozen_parameters"),
    "model.add_tokens": ("tokens", "special_tokens", "add_special_tokens"),
    "parallel.expert": ("expert_parallel_size", "expert_model_parallel_size"),
    "distopt.shard_params": ("fsdp", "fsdp_config"),
}
"""What peft, Axolotl and other trainers call a field."""


def _expand_auto(parallel: Any) -> Any:
    return ALL_AUTO if parallel == "auto" else parallel


def _one_or_more(item: Any) -> WrapValidator:
    """A list without repeats, where one item may stand without brackets."""

    def listed(value: Any, handler: ValidatorFunctionWrapHandler) -> list[str]:
        return list(dict.fromkeys(handler([value] if isinstance(value, str) else value)))

    return WrapValidator(listed, json_schema_input_type=list[item] | item)


@contextmanager
def _as_spec_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise SpecError.from_validation(error) from None


class _Explaining(type(Section)):  # type: ignore[misc]
    """Not in `__init__`, through which pydantic would then validate, without a context."""

    if not TYPE_CHECKING:  # which would lose the fields' signature

        def __call__(cls, /, **fields):
            with _as_spec_errors():
                return super().__call__(**fields)


class JobSpec(Section, metaclass=_Explaining):
    name: Annotated[Name | None, expects("a line of up to 200 characters")] = None
    """What lists and the dashboard call the job."""
    visibility: Annotated[Literal["private", "shared"], one_of("private", "shared")] = "private"
    """`private` is for its owner and the admins. With `shared`, every token may read the job, its
    logs and its model, and use its uploads."""
    tags: Annotated[
        list[Tag],
        Field(max_length=MAX_TAGS),
        expects(
            f"a list such as [a, b], of up to {MAX_TAGS} tags, each a line of up to {MAX_TAG} "
            "characters without a comma"
        ),
        _one_or_more(Tag),
    ] = []
    """Labels by which to find and group jobs, as with `skerry ls --tag`."""
    report_to: Annotated[
        list[TrackerName],
        expects("a list of mlflow, wandb and webhook, whose addresses are the server's"),
        _one_or_more(TrackerName),
    ] = []
    """The server's trackers that get the job's spec, states and metrics: see
    [tracking.md](tracking.md)."""
    objective: Objective = Field(default=NEXT_TOKEN, validate_default=True)
    """What training lowers. `dpo` learns from pairs of a chosen and a rejected answer, and its
    `beta` says how closely the model is held to what it began as."""
    model: ModelSpec
    """What to train: a pretrained model, or a new one."""
    lora: LoraSpec | None = None
    """Train a low-rank adapter, and leave the model's own weights as they are. Without this
    section all parameters train, and its heading alone, or `lora: {}`, takes the defaults."""
    data: DataSpec
    """What to train and evaluate on."""
    train: TrainSpec
    """How long to train, and how a step is computed."""
    optimizer: OptimizerSpec = OptimizerSpec()
    """AdamW, and the learning rate's schedule."""
    parallel: Annotated[
        ParallelSpec, BeforeValidator(_expand_auto, json_schema_input_type=ParallelSpec | Auto)
    ] = ParallelSpec()
    """How the workers divide the work. Their number is the product of the degrees but `expert`."""
    mp: MpSpec = MpSpec()
    """What happens inside a tensor-parallel group."""
    distopt: DistoptSpec = DistoptSpec()
    """How replicas divide the optimizer's state and exchange gradients."""
    network: NetworkSpec = NetworkSpec()
    """Blocks, and the networks inside and between them."""
    resources: ResourcesSpec = ResourcesSpec()
    """The job's devices, and its place in the queue."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """When the job saves, and how many saves stay."""
    recovery: RecoverySpec = RecoverySpec()
    """What counts as a hang, and how often the job restarts."""

    @classmethod
    def parse(cls, data: Any, *, admitted: bool = False) -> Self:
        """Validate plain data. Raises `SpecError`.

        A job that is `admitted` keeps its sizes, whatever the limits have become since.
        """
        return cls.model_validate(data, context={"admitted": admitted})

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        with _as_spec_errors():
            return super().model_validate(obj, **options)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        with _as_spec_errors():
            return super().model_validate_json(json_data, **options)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Read YAML or JSON, then apply overrides such as `train.steps=10`. Raises `SpecError`."""
        from skerry.spec.files import read_spec  # late, since workers read no YAML

        data, faults = read_spec(path, overrides)
        try:
            spec = cls.parse(data)
        except SpecError as error:
            raise SpecError(faults + error.errors) from None
        if faults:
            raise SpecError(faults)
        return spec

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.lora or self.model.freeze)

    def optimizer_for_pairs(self) -> OptimizerSpec:
        """Preferences take a far lower rate by default. That still counts as not given."""
        if "lr" in self.optimizer.model_fields_set:
            return self.optimizer
        optimizer = self.optimizer.model_copy(update={"lr": 1e-5 if self.lora else 1e-6})
        optimizer.model_fields_set.remove("lr")
        return optimizer

    def given_degrees(self) -> dict[str, int]:
        """Those that are not left to the planner. A fractional microbatch gives `sequence`."""
        degrees = {name: n for name, n in self.parallel if name in DEGREES and n != "auto"}
        if isinstance(share := self.train.device_microbatch_size, float):
            degrees["sequence"] = round(1 / share)
        return degrees

    def workers(self) -> int:
        """How many it asks for."""
        return self.resources.workers or self.least_workers()

    def least_workers(self) -> int:
        """Every number of workers that the given degrees allow is a multiple of this."""
        given, expert = self.given_degrees(), self.parallel.expert
        return math.prod(({"data": 1 if expert == "auto" else expert} | given).values())

    @model_validator(mode="wrap")
    @classmethod
    def _report_every_fault(
        cls, data: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        faults: list[Fault] = []
        if isinstance(data, Mapping):
            # An absent or empty section has its defaults, so a fault names the field that it lacks.
            empty = {name for name in SECTIONS if data.get(name, {}) is None} - {"lora"}
            data = {"model": {}, "data": {}, "train": {}, **data, **{name: {} for name in empty}}
        try:
            spec = handler(data)
        except ValidationError as error:
            faults += map(_explain, error.errors())
        fields = _sound_fields(data)
        if not (info.context or {}).get("admitted"):
            faults += broken_rules(fields, LIMITS)
        faults += broken_rules(fields, RULES)
        if faults:
            raise ValidationError.from_exception_data(
                cls.__name__,
                [
                    InitErrorDetails(type=fault(f.message), loc=(*f.field.split("."),), input=None)
                    for f in faults
                ],
                hide_input=True,
            )
        if (kind := BUILT_IN.get(spec.objective.name)) and kind.reads_pairs:
            spec.optimizer = spec.optimizer_for_pairs()
        return spec


SECTIONS: dict[str, type[Section]] = {
    name: kind
    for name, field in JobSpec.model_fields.items()
    for kind in (field.annotation, *get_args(field.annotation))
    if isinstance(kind, type) and issubclass(kind, Section)
}


@cache
def _adapter(section: str, key: str) -> TypeAdapter[Any]:
    return TypeAdapter(SECTIONS[section].model_fields[key].rebuild_annotation())


def _sound_fields(data: Any) -> dict[str, Any]:
    """The value of each field that is valid taken alone."""
    fields: dict[str, Any] = {}
    if not isinstance(data, Mapping | JobSpec):
        return fields
    for name, section in SECTIONS.items():
        given = dict(data).get(name, {})
        given = _expand_auto(given) if name == "parallel" else given
        if not isinstance(given, Mapping | BaseModel):
            continue
        for key, field in section.model_fields.items():
            with suppress(ValidationError):
                value = dict(given).get(key, field.default)
                fields[f"{name}.{key}"] = _adapter(name, key).validate_python(value)
    return fields


def _explain(error: ErrorDetails) -> Fault:
    path = [str(part) for part in error["loc"]]
    message = {
        "missing": "this field is required.",
        "model_type": "expected a map of settings.",
    }.get(error["type"], error["msg"])
    if (path, error["type"]) == (["lora"], "model_type"):
        message += " Write lora: {} for the defaults, or leave it out."
    if error["type"] == "extra_forbidden":
        message = f"unknown key. {_suggestion(*path)}"
    return Fault(field=".".join(path), message=message)


def _suggestion(*path: str) -> str:
    *section, key = path
    siblings = list((SECTIONS[section[0]] if section else JobSpec).model_fields)
    homes = [f"{name}.{key}" for name, other in SECTIONS.items() if key in other.model_fields]
    meant = [field for field, others in SPELLINGS.items() if key in others]
    alike = partial(difflib.get_close_matches, key.lower(), siblings, n=1)
    if near := (meant and (alike(cutoff=0.88) or meant)) or homes or alike():
        return f"Did you mean {' or '.join(near)}?"
    return f"The keys here are {', '.join(siblings)}."
