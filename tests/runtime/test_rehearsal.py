"""The planner's memory beside a rehearsal's, and the rehearsal beside real tensors."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._tools.mem_tracker import MemTracker

from skerry import JobSpec, SpecError
from skerry.messages.tasks import Probe, Rehearse
from skerry_service import planning
from skerry_service.planning.hardware import DEFAULTS, USABLE_MEMORY
from skerry_worker import tasks
from skerry_worker.errors import InputError
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import FAMILIES
from skerry_worker.runtime.models.shape import measure
from skerry_worker.runtime.rehearsal import step
from skerry_worker.runtime.rehearsal.device import MetaBackend, MetaGpu, gpu_kernels
from tests.runtime.models import tiny
from tests.runtime.wide import WIDE

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding")
LARGE = Path(__file__).parents[2] / "examples" / "large"
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
}


def planned(lab, spec, cluster):
    shape = tasks.run(Probe(spec=spec, storage=lab.storage))
    plan = planning.imagined_plan(spec, shape, planning.imagined_nodes(cluster), None)
    return Rehearse(spec=spec, storage=lab.storage, plan=plan)


def medium(lab, family, cluster="8xH200", parallel=None, *, also=None, **train):
    """`also` has `freeze`, `lora`, `shard_params` and more of `distopt`."""
    grouped = {"num_key_value_heads": 4, "intermediate_size": 8192, "pad_token_id": None}
    own = {"gpt2": {"n_positions": 4096}, "gpt_neox": {"intermediate_size": 8192}, "bloom": {}}
    sizes, also = WIDE.get(family) or SIZES | own.get(family, grouped), also or {}
    spec = lab.spec(
        model={"config": {"model_type": family, **sizes}, "freeze": also.get("freeze", [])},
        data={"seq_len": 4096},
        train={"global_batch_size": 32, **train},
        parallel=parallel or {},
        distopt={"bucket_cap_mb": "auto", "shard_params": also.get("shard_params", "auto")}
        | also.get("distopt", {}),
        **({"lora": {}} if also.get("lora") else {}),
    )
    return planned(lab, spec, cluster)


def assert_activations_agree(job, gap=0.1):
    """Without the state and the runtime, which would drown an error."""
    for rank, peak in step.peaks(job).items():
        place = job.plan.ranks[rank]
        expected = place.memory_bytes - DEFAULTS["cuda"].runtime_bytes - place.state_bytes
        assert expected == pytest.approx(peak - place.state_bytes, rel=gap), rank


@pytest.mark.parametrize(
    "distopt",
    [
        {"cross_block_dtype": "int4", "cross_block_every": 4, "cross_block_warmup": 0},
        *(
            pytest.param(distopt, marks=pytest.mark.exhaustive)
            for distopt in (
                {"cross_block_dtype": "int4"},
                {"cross_block_dtype": "int8", "shard": "all"},
                {"cross_block_dtype": "int8", "cross_block_every": 16},
                {"cross_block_every": 16, "shard_params": True},
                {"cross_block_every": 2, "cross_block_delay": 0},
            )
        ),
    ],
    ids=str,
)
def test_the_planner_knows_what_narrow_and_rare_exchange_keep(lab, distopt):
    train = {"steps": 100, "global_batch_size": 4, "device_microbatch_size": 1}
    job = medium(lab, "llama", "2x2xH200", {"data": 4}, also={"distopt": distopt}, **train)
    estimate = job.plan.memory_per_rank_bytes - DEFAULTS["cuda"].runtime_bytes
    peak = max(step.peaks(job).values())
    assert 0.99 * peak < estimate < 1.1 * peak


@pytest.mark.parametrize("family", [*FAMILIES, "cohere"])
def test_the_planner_knows_what_each_family_keeps(lab, family):
    assert_activations_agree(medium(lab, family))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WIDE])
def test_the_planner_counts_exactly_what_an_mlp_keeps(lab, family):
    job = planned(lab, lab.spec(model={"config": tiny(family)}), "1xH200")
    shape, kept = measure(job.spec, blueprint := Blueprint.read(job.spec.model, "/")), {}
    layer = shape.kinds[0]
    mlp = step.lone_trainer(job, blueprint, 0, MetaBackend()).model.layers[0].mlp

    def keep(tensor):
        if tensor.shape[-1] == layer.mlp:
            kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    x = torch.empty(1, 7, shape.hidden, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with saved_tensors_hooks(keep, lambda same: same):
        mlp(x)
    assert sum(storage.nbytes() for storage in kept.values()) == layer.kept_mlp * layer.mlp * 7 * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp32"},
        {"activation_checkpointing": True},
        {"parallel": {"tensor": 8}},
        {"parallel": {"sequence": 4}},
        {"parallel": {"pipeline": 4}, "cluster": "2x2xH200"},
        {"parallel": {"pipeline": 2, "tensor": 2}, "pipeline_schedule": "interleaved"},
    ],
    ids=str,
)
def test_the_planner_knows_what_each_layout_keeps(lab, settings):
    assert_activations_agree(medium(lab, "llama", **settings))


@pytest.mark.parametrize(
    ("family", "parallel", "also"),
    [
        ("llama", {"tensor": 2, "pipeline": 2}, {"lora": True}),
        ("llama", {}, {"freeze": ["*embed*", "*.layers.[0-3].*"]}),
        ("qwen3_moe", {"data": 4, "expert": 2}, {"shard_params": True}),
        ("gpt_oss", {"tensor": 2, "expert": 2}, {"lora": True}),
        pytest.param("cohere", {"data": 4}, {"shard_params": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_planner_knows_what_is_frozen_divided_or_gathered(lab, family, parallel, also):
    job = medium(lab, family, parallel=parallel, also=also, global_batch_size=8)
    assert_activations_agree(job, gap=0.15)
    last = job.plan.ranks[-1]
    trainer = step.lone_trainer(job, Blueprint.read(job.spec.model, "/"), last.rank, MetaBackend())
    assert last.state_bytes == pytest.approx(MetaGpu(step._resident(trainer)).held_bytes, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "cluster", "parallel"),
    [
        ("llama-8b-lora", "1xL4", "{}"),
        *(
            pytest.param(name, cluster, parallel, marks=pytest.mark.exhaustive)
            for name, cluster in (
                ("llama-70b-lora", "4xH100"),
                ("qwen3-32b", "8xH100"),
                ("qwen3-30b-a3b", "8xH100"),
            )
            for parallel in ("{}", "auto")
        ),
    ],
)
def test_large_models_fit_on_few_gpus(lab, name, cluster, parallel):
    job = planned(lab, JobSpec.from_file(LARGE / f"{name}.yaml", [f"parallel={parallel}"]), cluster)
    plan = planning.rehearsed(job.plan, tasks.run(job))
    assert plan.rehearsed_memory_bytes < USABLE_MEMORY * plan.gpu_memory_bytes
    assert plan.memory_per_rank_bytes == pytest.approx(plan.rehearsed_memory_bytes, rel=0.1)


def test_the_planner_counts_scores_where_no_fused_kernel_serves(lab):
    fused, own = medium(lab, "gemma2"), medium(lab, "bloom")
    assert_activations_agree(own, gap=0.3)
    dropping = fused.spec.model_copy(deep=True)
    dropping.model.config["attention_dropout"] = 0.1
    assert_activations_agree(job := planned(lab, dropping, "1xH200"), gap=0.2)
    assert job.plan.memory_per_rank_bytes > 2 * fused.plan.memory_per_rank_bytes


def test_gemma_2_9b_on_cpus_is_refused_for_its_scores(lab):
    spec = JobSpec.from_file(LARGE / "gemma-2-9b.yaml", ["parallel={}", "resources.workers=1"])
    shape = tasks.run(Probe(spec=spec, storage="/"))
    node = planning.imagined_nodes("1xL4")[0].model_copy(
        update={"gpus": 0, "cpus": 1, "free_cpus": 1}
    )
    needs = planning.plan(spec, shape, [node]).ranks[0]
    assert needs.memory_bytes - needs.state_bytes > 42 * 16 * 4096**2 * 8
    with pytest.raises(SpecError, match="does not fit"):
        planning.plan(spec, shape, [node.model_copy(update={"memory_bytes": 240 * 10**9})])


@pytest.mark.parametrize(
    ("name", "cluster", "overrides"),
    [
        ("llama-8b", "8xH100", []),
        pytest.param(
            "llama-8b",
            "2x8xH100",
            ["parallel={tensor: 4, pipeline: 2, data: 2}"],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("llama-70b", "2x32xH100", [], marks=pytest.mark.exhaustive),
        pytest.param("gemma-2-9b", "8xH100", [], marks=pytest.mark.exhaustive),
    ],
)
def test_large_models_rehearse_as_planned(lab, name, cluster, overrides):
    assert_activations_agree(
        planned(lab, JobSpec.from_file(LARGE / f"{name}.yaml", overrides), cluster)
    )


def test_a_shortened_step_has_the_whole_steps_peak(lab, monkeypatch):
    job = medium(lab, "llama", "2x1xH200", {"pipeline": 2}, device_microbatch_size=2)
    short = step.peaks(job)
    monkeypatch.setattr(step, "_shorten", lambda *_: None)
    assert step.peaks(job) == pytest.approx(short, rel=1e-3)  # but for the ids of its samples


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its meta addmm takes no out_dtype")
def test_the_count_of_memory_is_that_of_torchs_own_tracker(lab):
    job = medium(lab, "llama", global_batch_size=2)
    trainer = step.lone_trainer(job, Blueprint.read(job.spec.model, "/"), 0, MetaBackend())
    batches = trainer.batches.train(1)
    with gpu_kernels():
        with MetaGpu(resident := list(step._resident(trainer))) as ours:
            trainer.pipeline.run(batches, training=True)
        (theirs := MemTracker()).track_external(*resident)
        theirs._mod_tracker = mock.MagicMock()  # its hooks on modules are for a breakdown
        with theirs:
            trainer.pipeline.run(batches, training=True)
    peak = theirs.get_tracker_snapshot("peak")[torch.device("meta")]["Total"]
    assert ours.peak_bytes == pytest.approx(peak, rel=0.01)


def test_a_model_whose_code_needs_values_says_so(lab):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "kv_channels": 2, "num_hidden_layers": 1}
    job = planned(lab, lab.spec(model={"config": {"model_type": "jetmoe", **sizes}}), "1xH200")
    with pytest.raises(
        InputError, match="rehearse: this jetmoe job does not run on the meta device"
    ):
        tasks.run(job)
