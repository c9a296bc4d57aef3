"""The code that only GPUs take: its numbers on CPUs, and its calls on the meta device."""

import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks.check_gpu import attention
from skerry_worker.runtime.microbatch import Documents
from skerry_worker.runtime.models import attention_kernels
from skerry_worker.runtime.models.attention_kernels import GpuKernels, block_mask
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.families import FAMILIES as LISTED
from skerry_worker.runtime.rehearsal.device import MetaBackend, MetaGpu, gpu_kernels
from skerry_worker.runtime.rehearsal.step import BlankSamples, lone_trainer, take_step
from tests.runtime.gpu_stand_ins import as_on_gpus, train_as_on_gpus
from tests.runtime.models import FAMILIES, tiny
from tests.runtime.small import TWO_PASSES

pytestmark = pytest.mark.filterwarnings("ignore:.*(Overriding|without torch.compile)")


@pytest.mark.parametrize("case", attention.CASES, ids=str)
def test_each_kernel_is_called_so_that_it_gives_plain_attention(case):
    attention_kernels._compiled_flex.cache_clear()
    torch.compiler.reset()  # or which sizes are dynamic would follow from earlier cases
    with as_on_gpus():
        attention.compare(GpuKernels, "cpu", *case)


@pytest.mark.parametrize(
    ("family", "precision", "parallel"),
    [
        ("llama", "fp32", {"sequence": 2}),
        ("qwen2", "bf16", {"tensor": 3}),
        ("gemma2", "fp32", {}),
        ("gemma3_text", "bf16", {}),
        ("gpt2", "bf16", {}),
        ("phi", "bf16", {}),
        *(
            pytest.param(family, "bf16", {"tensor": 2}, marks=pytest.mark.exhaustive)
            for family in ("qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3")
        ),
    ],
    ids=str,
)
def test_the_gpus_code_gives_the_reference_result(lab, family, precision, parallel):
    train = {"precision": precision, "steps": 4, **TWO_PASSES}
    config = tiny(family, pad_token_id=None)
    run = lab.train(train_as_on_gpus, model={"config": config}, train=train, parallel=parallel)
    lab.assert_reference(run, 1e-4 if precision == "fp32" else 3e-2)


@pytest.mark.parametrize("window", [None, 1, 129, 300])
@pytest.mark.parametrize("tokens", [100, 640, 700])
def test_flex_attention_visits_the_blocks_that_torch_would_find(tokens, window):
    starts = torch.rand(3, tokens, generator=torch.Generator().manual_seed(tokens)) < 0.004
    starts[:, 0], starts[0, 1:], starts[1, 128:129] = True, False, True
    ours = block_mask(Documents.of(~starts, torch.device("cpu")).earliest(3, window))
    theirs = create_block_mask(ours.mask_mod, 3, None, tokens, tokens, "cpu")

    def listed(mask, kind):
        counts, indices = getattr(mask, f"{kind}_num_blocks"), getattr(mask, f"{kind}_indices")
        return [
            row[:count].tolist()
            for count, row in zip(counts.flatten(), indices.flatten(0, 2), strict=True)
        ]

    for kind in ("kv", "full_kv", "q", "full_q"):
        assert listed(ours, kind) == listed(theirs, kind)


def test_flex_attention_is_compiled_once_whatever_the_documents_and_the_window():
    attention_kernels._compiled_flex.cache_clear()
    torch._dynamo.reset()
    graphs, q = torch._dynamo.utils.counters["stats"], torch.randn(1, 2, 256, 16)
    before = graphs["unique_graphs"]
    with as_on_gpus():
        for length, window in ((256, None), (100, 50), (7, 9)):
            kernels = GpuKernels(Documents.of(torch.arange(256)[None] % length, q.device))
            kernels.attend(q, q, q, window, cap=5.0, dropout=0.0, scale=1.0)
    assert graphs["unique_graphs"] == before + 1


def rehearsals(lab, config, lengths, samples=2, **sections):
    """After a first step, a step's calls and reads on documents of each of those lengths."""
    train = {"precision": "bf16", "global_batch_size": samples, "device_microbatch_size": 2}
    job = lab.job(model={"config": config}, train=train, data={"eval": None}, **sections)
    job.spec.data.seq_len = 400
    blueprint = Blueprint.read(job.spec.model, lab.storage)
    trainer = lone_trainer(job, blueprint, len(job.plan.ranks) - 1, MetaBackend())
    gpus = []
    for step, length in enumerate([lengths[0], *lengths], start=1):
        documents = mock.patch.object(BlankSamples, "document_tokens", length)
        with documents, gpu_kernels(), MetaGpu() as gpu:
            take_step(trainer, step)
        gpus.append(gpu)
    return gpus[1:]


def rehearse(lab, config, samples=2, **sections):
    return rehearsals(lab, config, [8], samples, **sections)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_do_not_depend_on_the_number_of_documents(lab, family):
    one, two, fifty = rehearsals(lab, tiny(family), [400, 200, 8])
    assert two.calls == fifty.calls
    assert one.calls.total() <= fifty.calls.total()
    kinds = tiny(family).get("layer_types", ["full_attention"] * 3)
    attending = len(kinds) - kinds.count("linear_attention")
    assert fifty.calls["aten::_flash_attention_forward"] == attending
    # At the step's end: the loss, the gradient's norm and the routers' figures.
    assert one.reads == fifty.reads == 2 + bool(LISTED[family].mixture)


def test_a_layer_takes_few_kernels_and_no_extra_pass_for_a_weights_gradient(lab):
    def kernels(layers):
        config = tiny("llama", hidden_size=96, num_hidden_layers=layers)
        calls = rehearse(lab, config, distopt={"bucket_cap_mb": 100}).calls
        return Counter({name: count for name, count in calls.items() if not is_view(name)})

    def is_view(name):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        return getattr(getattr(torch.ops.aten, packet), overload or "default").is_view

    layer = kernels(3) - kernels(2)
    assert layer["aten::addmm.dtype_out"] == 7
    assert layer.total() <= 80, layer


@pytest.mark.parametrize("parallel", [{"tensor": 2, "pipeline": 2}, {"data": 2, "sequence": 2}])
def test_the_host_waits_for_the_device_as_seldom_with_many_microbatches(lab, parallel):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = tiny("llama", rope_parameters=rope)
    few, many = (rehearse(lab, config, samples, parallel=parallel) for samples in (4, 24))
    assert few.reads == many.reads <= 3


def test_check_gpu_names_a_transformers_that_is_too_old(tmp_path):
    (record := tmp_path / "transformers-5.17.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: transformers\nVersion: 5.17.0\n")
    command = [sys.executable, "-m", "benchmarks.check_gpu"]
    ended = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "has transformers 5.17.0. Run: pip install 'transformers<" in ended.stderr


def test_check_gpu_runs_on_cpus_without_ray_and_goes_on_past_a_failure(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["ray", "pytest", "psutil", "pyarrow", "fastapi"]))
        from tests.runtime import warm  # first, since it imports the most quickly
        from benchmarks.check_gpu import __main__ as check
        from tests.runtime.pool import PROCESSES
        preload = ["tests.runtime.warm", "tests.runtime.crowded", "benchmarks.check_gpu.speed"]
        PROCESSES.set_forkserver_preload(preload)
        def broken(bench):
            return bench.train(model={"name": "/nowhere"})
        check.CHECKS = {broken: 60} | check.CHECKS
        check.main()
    """
    command = [sys.executable, "-c", script, "--device", "cpu", "--report", tmp_path / "report"]
    assert subprocess.run(command, timeout=580).returncode == 1
    summary, details = (tmp_path / "report").read_text().split("--- broken")
    statuses = [line.split()[:2] for line in summary.splitlines() if " s  " in line]
    assert [name for status, name in statuses if status != "ok"] == ["broken", "more_gpus"], details
    assert len(statuses) == 18
    assert "1 of 18 failed" in summary and "says nothing of a GPU" in summary
    assert "/nowhere is not a folder" in details
