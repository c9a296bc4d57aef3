"""Ways in which a parallel run can silently compute something else."""

import math
import threading

import pytest
import torch
from transformers import get_wsd_schedule

from skerry.spec.sections import OptimizerSpec
from skerry_worker import tasks
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.runtime.distopt.optimizer import learning_rate
from skerry_worker.runtime.models import attention_kernels
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError
from tests.runtime.pool import patch, tidy
from tests.runtime.small import shallow
from tests.runtime.tracing import settle

DROPOUT = shallow(2, "gpt2", n_head=4, attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)


@pytest.mark.parametrize("size", [1, 3, 4, 8])
def test_microbatches_of_unequal_target_counts_are_weighed_by_targets(lab, size):
    run = lab.train(model=shallow(1), train={"device_microbatch_size": size})
    assert len(set(run.curve("tokens"))) > 1
    lab.assert_reference(run)


def test_tied_embeddings_have_one_value_on_both_stages_at_every_step(lab):
    run = lab.train(_tied_values, model=shallow(2), parallel={"data": 2, "pipeline": 2})
    assert len(set(run.results[0])) == 10
    assert all(values == run.results[0] for values in run.results.values())
    assert run.curve("grad_norm") == pytest.approx(lab.reference(run.job).grad_norms, rel=1e-4)


@tidy
def _tied_values(request, emit):
    loop, values = start(request, emit), []
    (tied,) = [piece.parameter for piece in loop.trainer.model.pieces if piece.copies == "tied"]
    for step in range(1, 11):
        loop.step(step)
        values.append(tied.detach().numpy().tobytes())
    settle(loop)
    return values


def test_norms_of_single_heads_get_their_gradient_summed_once_under_accumulation(lab):
    run = lab.train(
        model=shallow(2, "qwen3"),
        parallel={"tensor": 2},
        train={"global_batch_size": 3, "device_microbatch_size": 1},
        mp={"sync_grad": True},
    )
    lab.assert_reference(run)


def test_an_odd_vocabulary_is_exported_at_its_own_size_and_still_tied(lab):
    model = lab.train(parallel={"tensor": 2}, train={"steps": 1}).model()
    assert model.lm_head.weight.shape == (257, 48)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_no_rank_holds_the_logits_of_a_whole_microbatch_or_vocabulary(lab):
    run = lab.train(
        _largest_logits,
        model=shallow(1, vocab_size=1001),
        data={"seq_len": 200},
        train={"device_microbatch_size": 8},
        parallel={"tensor": 2},
    )
    assert run.results == {0: (400, 500), 1: (400, 501)}  # four even chunks of 1,600 tokens


@tidy
def _largest_logits(request, emit):
    shapes, forward = [], Matrix.forward

    def recording(matrix, rows):
        output = forward(matrix, rows)
        shapes.append(tuple(output.shape))
        return output

    patch(Matrix, "forward", recording)
    loop = start(request, emit)
    loop.step(1)
    settle(loop)
    return max(shape for shape in shapes if shape[-1] >= 500)


@pytest.mark.parametrize("degree", ["tensor", "sequence", "data"])
def test_sharded_activations_draw_different_masks_and_replicated_ones_the_same(lab, degree):
    first, second = lab.train(_masks, model=DROPOUT, parallel={degree: 2}).results.values()
    assert first["attention"] != second["attention"]
    assert (first["residual"] == second["residual"]) == (degree == "tensor")


@tidy
def _masks(request, emit):
    loop, found, fused = start(request, emit), {}, attention_kernels._fused

    def recording(*args, **kwargs):
        found["attention"] = torch.get_rng_state().tolist()
        return fused(*args, **kwargs)

    patch(attention_kernels, "_fused", recording)
    loop.trainer.model.layers[-1].mlp.dropout.register_forward_hook(
        lambda _, __, output: found.update(residual=(output == 0).tolist())
    )
    loop.step(1)
    settle(loop)
    return found


def test_a_layout_repeats_bit_for_bit_with_dropout_and_with_recomputation(lab):
    def run(**train):
        parallel = {"data": 2, "tensor": 2}
        return lab.train(model=DROPOUT, parallel=parallel, train={"steps": 4, **train})

    first, again = run(), run(activation_checkpointing=True, deterministic=True)
    assert first.curve() == again.curve()
    torch.testing.assert_close(
        first.model().state_dict(), again.model().state_dict(), rtol=0, atol=0
    )
    assert first.curve() != pytest.approx(lab.reference(first.job).losses, rel=1e-3)


def test_a_gradient_that_is_not_finite_on_one_rank_makes_all_skip_that_update(lab):
    run = lab.train(_poisoned_at_step_2, model=shallow(2), parallel={"data": 2, "pipeline": 2})
    for key in ("loss", "grad_norm"):
        assert [value is None for value in run.curve(key)] == [False, True, False]
    assert run.warnings == ["Step 2's gradient is not finite. Its update is skipped."]
    assert list(run.results.values()) == [[True, False, True]] * 4


@tidy
def _poisoned_at_step_2(request, emit):
    loop, changed = start(request, emit), []
    parameter = loop.trainer.model.pieces[-1].parameter
    for step in (1, 2, 3):
        if (step, loop.mesh.rank) == (2, 3):
            parameter.grad.fill_(math.inf)
        before = parameter.detach().clone()
        loop.step(step)
        changed.append(not torch.equal(parameter, before))
    settle(loop)
    return changed


def test_a_job_whose_gradients_stay_infinite_fails_and_says_so(lab):
    with pytest.raises(RankError, match=r"optimizer.lr: the gradient was not finite in steps \d"):
        lab.train(optimizer={"lr": 1e30}, parallel={"data": 2})


def test_packed_answers_match_documents_run_alone_though_some_ranks_hold_no_target(lab):
    rows = [{"prompt": f"{n} is" * (1 + n % 4), "completion": str(n * n)} for n in range(40)]
    rows += [{"input_ids": [7] * 24, "labels": [-100] * 24}] * 10
    sources = [{"path": lab.write_rows("answers.jsonl", rows), "weight": 3}, lab.corpus]
    run = lab.train(
        model=shallow(2),
        data={"train": sources, "seq_len": 24},
        train={"device_microbatch_size": 0.5},
        parallel={"sequence": 2, "pipeline": 2},
    )
    lab.assert_reference(run)


def test_after_the_first_step_no_step_reads_its_own_samples(lab):
    run = lab.train(_noting_reads, data={"eval": None}, train={"steps": 3}, parallel={"data": 2})
    assert run.results == {0: [0], 1: [4]}


@tidy
def _noting_reads(request, emit):
    starts, read = [], Samples._read

    def noted(samples, start, stop):
        starts.extend([start] * (threading.current_thread() is threading.main_thread()))
        return read(samples, start, stop)

    patch(Samples, "_read", noted)
    tasks.run(request, emit)
    return starts


def test_a_batch_without_targets_is_skipped_without_a_nan(lab):
    rows = [{"input_ids": [256]}] * 6 + [{"input_ids": [1, 2, 3]}] * 2
    run = lab.train(
        data={
            "train": lab.write_rows("bare.jsonl", rows),
            "seq_len": 3,
            "shuffle": False,
            "eval": None,
        },
        train={"steps": 2, "global_batch_size": 2},
        parallel={"data": 2},
    )
    assert run.curve("tokens") == [0, 4]
    for skipped, done in (run.curve(), run.curve("grad_norm")):
        assert skipped is None and math.isfinite(done)
    assert run.warnings == ["Step 1 has no target token. Its update is skipped."]


@pytest.mark.parametrize("parallel", [{}, {"data": 2, "tensor": 2, "pipeline": 2}], ids=str)
def test_bf16_follows_the_reference(lab, parallel):
    run = lab.train(parallel=parallel, train={"precision": "bf16"})
    lab.assert_reference(run, tolerance=3e-2)


def test_bf16_keeps_updates_too_small_for_bf16_in_its_master_weights(lab):
    run = lab.train(_master_and_value, train={"precision": "bf16"}, optimizer={"lr": 1e-5})
    master, value = run.results[0]
    assert value == 1
    assert 0 < abs(master - 1) < 1e-4


@tidy
def _master_and_value(request, emit):
    loop = start(request, emit)
    loop.step(1)
    norm = loop.trainer.model.layers[0].input_layernorm.weight
    return next(loop.trainer.optimizer.states_of(norm)).master[0].item(), norm[0].item()


def test_evaluation_comes_first_last_and_in_between_and_counts_each_sample_once(lab):
    run = lab.train(
        model=shallow(1),
        data={"eval": 0.11},
        train={"eval_every": 4},
        parallel={"data": 3},
        distopt={"overlap_param_sync": True},
    )
    assert run.job.dataset.eval_samples % 3
    assert [event["step"] for event in run.of("eval")] == [0, 4, 8, 10]
    lab.assert_reference(run)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.75, 1.5, 1.25]),
        ("cosine", [1, 2, 2, 1.853553, 1.5, 1.146447]),
    ],
)
def test_the_learning_rate_warms_up_and_then_follows_its_schedule(schedule, rates):
    optimizer = OptimizerSpec(lr=2, warmup_steps=2, min_lr_ratio=0.5, schedule=schedule)
    assert [learning_rate(optimizer, step, 6) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize(("given", "falling"), [("auto", 4), (10, 10), (0, 0), (1000, 43)])
def test_wsd_stays_at_its_peak_and_then_falls_as_that_of_transformers(given, falling):
    optimizer = OptimizerSpec(lr=1, warmup_steps=2, schedule="wsd", decay_steps=given)
    adam = torch.optim.Adam([torch.zeros(1)])
    shape = {"decay_type": "linear", "min_lr_ratio": optimizer.min_lr_ratio}
    (theirs,) = get_wsd_schedule(adam, 2, falling, 45, **shape).lr_lambdas
    rates = [learning_rate(optimizer, step, 45) for step in range(3, 46)]
    assert rates == pytest.approx([theirs(done) for done in range(2, 45)])
