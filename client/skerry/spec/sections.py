"""The sections of a job spec. Each field's docstring is its entry in the reference."""

import math
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from skerry.described import Described
from skerry.spec.prompts import Prompts
from skerry.spec.sources import Columns, Sources, explains_maps
from skerry.spec.values import (
    Amount,
    Auto,
    Count,
    Degree,
    Finite,
    NetworkName,
    NonNegative,
    OptionalCount,
    OptionalText,
    OptionalWireType,
    Positive,
    Priority,
    Revision,
    Switch,
    Text,
    Whole,
    WireType,
    expects,
    one_of,
)

Beta = Annotated[Finite, Field(ge=0, lt=1)]
Names = Annotated[list[Text], Field(max_length=1000)]
StepsOrAuto = Annotated[
    Annotated[int, Field(ge=0, lt=2**31)] | Auto, expects("a whole number from 0, or auto")
]


class Section(Described):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ModelSpec(Section):
    name: OptionalText = None
    """A Hugging Face id, a folder, or [another job's model](export.md#starting-from-a-job), such as
    `job://JOB@best`."""
    revision: Revision = None
    """A branch, tag or commit of a Hugging Face id. The job's spec records the commit that this,
    or the default branch, stood for at submission. For `job://`, it records the attempt."""
    config: Annotated[dict[str, JsonValue] | None, expects("a map of settings, or null")] = None
    """Overrides the named model's config. Alone it describes a new model, by `model_type`."""
    tokenizer: OptionalText = None
    """As `name`, or `bytes`. Default: the model's own, or `bytes` for a new model."""
    tokenizer_revision: Revision = None
    """The same as `revision`, for a `tokenizer` in another repository."""
    chat_template: Annotated[
        Literal["chatml"] | Annotated[str, Field(max_length=2**16, pattern=r"\{[{%]")] | None,
        expects("chatml, the text of a Jinja template, or null"),
    ] = None
    """Replaces the tokenizer's own, in training and in the exported model."""
    freeze: Annotated[Names, expects("a list of patterns, such as [model.embed_tokens.*]")] = []
    """Glob patterns of the names of parameters that stay as they are."""
    add_tokens: Annotated[
        list[Text], Field(max_length=2**15), expects("a list of up to 32,768 texts")
    ] = []
    """New tokens, by which the tokenizer and the embeddings grow."""


class LoraSpec(Section):
    r: Annotated[int, Field(ge=1, le=4096), expects("a whole number from 1 to 4096")] = 16
    """The rank of the two small matrices that train beside each target."""
    alpha: Annotated[Amount, expects("a number above 0 (1e-9 to 1e9)")] = 32
    """Their product is scaled by `alpha` / `r`."""
    dropout: Annotated[Beta, expects("a number from 0 and below 1")] = 0.0
    """Of the adapter's input."""
    targets: Annotated[
        Literal["all-linear"] | Annotated[Names, Field(min_length=1)],
        expects("all-linear, or a list of module names such as [q_proj, v_proj]"),
    ] = "all-linear"
    """The modules that get an adapter, as in peft."""
    adapter: OptionalText = None
    """A peft adapter to go on from: a folder, a Hub id or a `job://`. It sets `r`, `alpha` and
    `targets`, so any of them that you give must agree with it."""
    adapter_revision: Revision = None
    """The same as `model.revision`, for an `adapter` on the Hub."""
    merge: Switch = True
    """Export the merged model, with the adapter in `adapter/`. Otherwise the adapter alone."""

    @model_serializer(mode="wrap")
    def _dump(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Beside an adapter a default would be untrue, and would read back as the user's word."""
        unset = {"r", "alpha", "targets"} - self.model_fields_set if self.adapter else ()
        return {key: value for key, value in handler(self).items() if key not in unset}


class DataSpec(Section):
    train: Annotated[
        Sources,
        expects("a file, folder, glob or URI, or a list of them"),
        explains_maps(weights=True),
    ]
    """A file, a folder, a glob, a URI, or a list of them. Each may be a map with a `path`, and
    a `weight`, `format`, `encoding` or `columns`: see [data.md](data.md#sources)."""
    eval: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | Sources | None,
        expects("sources as in data.train, or a fraction between 0 and 1"),
        explains_maps(weights=False),
    ] = None
    """Held-out data: sources as for `train`, or the fraction of `train` to hold out, in whole
    documents."""
    seq_len: Annotated[int, Field(ge=2, le=2**24), expects("a whole number from 2 to 2^24")] = 1024
    """Tokens in a sample."""
    shuffle: Switch = True
    """Shuffle samples anew each epoch, by `train.seed`. Otherwise the order is the files'."""
    columns: Columns = None
    """Which of the rows' columns are the `text`, the `prompt`, the `completion`, and so on."""
    normalize: Switch = True
    """Join a letter and its separate accents into one character, as Unicode's NFC does."""


class TrainSpec(Section):
    steps: OptionalCount = None
    """Optimizer steps. Give this or `epochs`."""
    epochs: Annotated[Whole | Amount | None, expects("a number above 0 (1e-9 to 1e9), or null")] = (
        None
    )
    """Passes over the data, rounded up to whole steps."""
    global_batch_size: Count = 8
    """Samples in an optimizer step, whatever the layout."""
    device_microbatch_size: Annotated[
        Annotated[int, Field(gt=-(2**63), lt=2**63)]
        | Annotated[float, Field(allow_inf_nan=True)]
        | Auto,
        Field(union_mode="left_to_right"),  # so that 2.0 is 2
        expects("a whole number, a fraction or auto"),
    ] = "auto"
    """Samples that a device holds at once; 1/n with `parallel.sequence: n` is one sample a group.
    `auto` picks a size that fits, and halves it if a rank runs out of memory."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], one_of("auto", "fp32", "bf16")] = "auto"
    """`bf16` keeps fp32 master weights. `auto` is `bf16` on GPUs that have it, else `fp32`."""
    activation_checkpointing: Switch = False
    """Recompute each layer's activations in the backward pass instead of keeping them."""
    pipeline_schedule: Annotated[Literal["1f1b", "interleaved"], one_of("1f1b", "interleaved")] = (
        "1f1b"
    )
    """`interleaved` gives each rank two stages: a smaller bubble for more traffic."""
    compile: Switch = False
    """Run each decoder layer through `torch.compile`."""
    deterministic: Switch = False
    """Use only kernels that repeat bit for bit. CPUs do so anyway."""
    profile: Annotated[
        Whole | Annotated[list[Whole], Field(max_length=100)] | None,
        expects("a step's number, a list of up to 100, or null"),
    ] = None
    """A step, or a list of steps, of which to keep a Perfetto trace among the artifacts."""
    eval_every: OptionalCount = None
    """Steps between evaluations, besides those before the first step and after the last."""
    sample_prompts: Prompts = []
    """Texts, or lists of messages, that the model continues greedily at each evaluation. Where the
    data has chats, a text is the user's message."""
    sample_tokens: Annotated[
        int, Field(ge=1, le=4096), expects("a whole number from 1 to 4096")
    ] = 64
    """The most tokens by which a prompt is continued. Each costs a forward pass."""
    seed: Annotated[int, Field(ge=0, lt=2**63), expects("a whole number from 0")] = 0
    """Decides the sample order, dropout and a new model's weights."""

    def length(self, samples: int) -> int:
        """The job's steps, on data of so many samples."""
        # As the decimal that the user wrote: in floating point, 1.1 x 100 rounds up to 111.
        return self.steps or math.ceil(
            Fraction(str(self.epochs)) * samples / self.global_batch_size
        )


class OptimizerSpec(Section):
    lr: NonNegative = 1e-4
    """AdamW's peak learning rate. On pairs, as with DPO, it defaults to 1e-6, or 1e-5 with LoRA."""
    betas: Annotated[tuple[Beta, Beta], expects("two numbers from 0 and below 1")] = (0.9, 0.95)
    """Decay rates of the two moments."""
    eps: Annotated[Positive, expects("a number above 0")] = 1e-8
    """Added to the update's denominator."""
    weight_decay: NonNegative = 0.1
    """Applies to parameters of two or more dimensions."""
    clip_grad_norm: Annotated[Positive | None, expects("a number above 0, or null")] = 1.0
    """The largest gradient norm that an update uses. `null` turns clipping off."""
    schedule: Annotated[
        Literal["constant", "linear", "cosine", "wsd"],
        one_of("constant", "linear", "cosine", "wsd"),
    ] = "cosine"
    """How the learning rate falls after the warm-up. `wsd` stays at `lr`, and falls linearly over
    the last `decay_steps`."""
    warmup_steps: Annotated[int, Field(ge=0, lt=2**31), expects("a whole number from 0")] = 0
    """Steps over which the learning rate rises to `lr`."""
    decay_steps: StepsOrAuto = "auto"
    """For `wsd`. `auto` is a tenth of the run. The fall never begins before the warm-up ends."""
    min_lr_ratio: Annotated[Finite, Field(ge=0, le=1), expects("a number from 0 to 1")] = 0.1
    """Where the fall ends, as a share of `lr`."""


class ParallelSpec(Section):
    data: Degree = "auto"
    """Copies of the model. `auto` is what `resources.workers` leaves over, or without it as few
    as `expert` allows."""
    tensor: Degree = 1
    """Ranks that split each layer's matrices."""
    pipeline: Degree = 1
    """Ranks that split the layers."""
    sequence: Degree = 1
    """Ranks that split each sample's tokens."""
    expert: Degree = 1
    """Ranks that split each layer's experts. It divides `data`, and adds no workers."""


class MpSpec(Section):
    need_broadcast_data: Switch = True
    """A tensor group's first rank reads the batch and broadcasts it. Otherwise each rank reads."""
    async_allreduce: Switch = False
    """Reduce a layer's input gradient while computing its weight gradient."""
    sync_grad: Switch = False
    """Make replicated parameters' gradients equal in the group, before the update."""
    sync_param: Switch = False
    """Make replicated parameters equal, master copies too, after the update."""
    sync_moment: Switch = False
    """Make replicated parameters' Adam moments equal, after the update."""
    sync_mode: Annotated[Literal["broadcast", "average"], one_of("broadcast", "average")] = (
        "broadcast"
    )
    """Whether the `sync_*` settings take the first rank's values or the group's mean."""


class DistoptSpec(Section):
    overlap_grad_sync: Switch = True
    """Reduce each bucket of gradients during the last backward pass."""
    overlap_param_sync: Annotated[bool | Auto, expects("true, false or auto")] = "auto"
    """Gather updated parameters during the next forward pass. `auto` does so where it saves
    time."""
    bucket_cap_mb: Annotated[Amount | Auto, expects("a number above 0 (1e-9 to 1e9), or auto")] = (
        "auto"
    )
    """The most MiB of fp32 gradient in a bucket. A larger parameter is cut across several."""
    shard: Annotated[
        Literal["auto", "block", "all", "none"], one_of("auto", "block", "all", "none")
    ] = "auto"
    """Who divides the optimizer state: the replicas in each block, all replicas, or nobody. `auto`
    is `block`, whose copies in other blocks save a lost node's steps, unless the link makes `all`
    [clearly faster](planning.md#sharding-and-overlap)."""
    shard_params: Annotated[bool | Auto, expects("true, false or auto")] = "auto"
    """Divide weights and gradients too among the replicas in each block. `auto` does so where the
    job would not fit otherwise."""
    grad_sync_dtype: WireType = "fp32"
    """The type in which gradients travel."""
    param_sync_dtype: OptionalWireType = None
    """The type in which updated parameters travel. Default: their own."""
    cross_block_dtype: Annotated[
        Literal["fp32", "bf16", "int8", "int4"] | None,
        one_of("fp32", "bf16", "int8", "int4", "null"),
    ] = None
    """The type in which gradients, or merges, cross blocks. `int8` and `int4` carry their rounding
    error to the next exchange. Default: `grad_sync_dtype`, and `bf16` for merges."""
    cross_block_every: Count = 1
    """Above 1, blocks train apart, and merge every so many steps."""
    cross_block_delay: StepsOrAuto = "auto"
    """Steps that a merge may spend on the wire while training goes on."""
    cross_block_warmup: StepsOrAuto = "auto"
    """First steps in which blocks still exchange every gradient."""
    outer_lr: Annotated[
        Annotated[Finite, Field(gt=0, le=10)] | Auto, expects("a number above 0, up to 10, or auto")
    ] = "auto"
    """The learning rate of the optimizer that merges: SGD with Nesterov momentum."""
    outer_momentum: Annotated[Beta | Auto, expects("a number from 0 and below 1, or auto")] = "auto"
    """Its momentum. 0, with `outer_lr: 1`, is plain averaging."""

    @property
    def sharding(self) -> Literal["block", "all", "none"]:
        """`shard`, whose `auto` is `block` unless a plan has settled it otherwise."""
        return "block" if self.shard == "auto" else self.shard


class NetworkSpec(Section):
    in_block: NetworkName = "auto"
    """The NCCL network of groups inside a block: `IB`, `Socket`, a plugin's name, or `auto`."""
    cross_block: NetworkName = "Socket"
    """The NCCL network of groups that span blocks."""
    socket_ifname: OptionalText = None
    """The interface that reaches every node. Default: the node's label or `NCCL_SOCKET_IFNAME`."""
    gpus_per_block: OptionalCount = None
    """On unlabelled nodes, every so many consecutive devices (or CPU slots) are a block."""
    placement: Annotated[
        Literal["prefer_one_block", "require_one_block", "spread"],
        one_of("prefer_one_block", "require_one_block", "spread"),
    ] = "prefer_one_block"
    """Take as few blocks as possible, wait for a single one, or take as many as possible."""


class ResourcesSpec(Section):
    device: Annotated[Literal["auto", "cuda", "cpu"], one_of("auto", "cuda", "cpu")] = "auto"
    """`auto` is `cuda` if the cluster has GPUs."""
    workers: OptionalCount = None
    """The number of ranks. Default: the product of the `parallel` degrees."""
    priority: Annotated[Priority, expects("a whole number")] = 0
    """Jobs of a higher priority start first, and make lower ones save and yield their devices."""


class CheckpointSpec(Section):
    every: Annotated[Whole | Auto | None, expects("a whole number from 1, auto or null")] = "auto"
    """Steps between checkpoints. `auto` keeps their cost under 2% of the run.
    `null` saves only at a pause or a failure."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""
    keep_best: Switch = False
    """Also keep the step with the lowest held-out loss."""


class RecoverySpec(Section):
    max_restarts: Annotated[int, Field(ge=0, lt=2**31), expects("a whole number from 0")] = 3
    """Restarts in a row, with no new step between them, after which the job fails."""
    hang_timeout_s: Annotated[Amount | Auto, expects("a number above 0 (1e-9 to 1e9), or auto")] = (
        "auto"
    )
    """Seconds without progress that count as a hang. `auto` follows the job's own step times."""
