"""Saving, resuming in any layout, and what survivors rescue."""

import json
import os
import queue
import resource
import shutil
import signal
import threading
import time
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.events import CheckpointEvent
from skerry.messages.child import Heartbeat
from skerry.messages.dataset import Dataset
from skerry.messages.tasks import Trained
from skerry.plan import Degrees
from skerry_worker import tasks
from skerry_worker.runtime.checkpoint import checkpointer, state
from skerry_worker.runtime.checkpoint.checkpointer import COST_RATIO, guessed_cost_s, superseded
from skerry_worker.runtime.checkpoint.folder import Folder
from skerry_worker.runtime.checkpoint.state import boxes_of
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.training import loop as training_loop
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.pool import patch, tidy
from tests.runtime.small import TWO_LAYERS, SmallLab, shallow

DATA_2 = {"parallel": {"data": 2}}
OVERLAP = {"overlap_param_sync": True}


@pytest.fixture(scope="module")
def lab(lab, tmp_path_factory):
    return SmallLab(tmp_path_factory.mktemp("small"), pool=lab.pool)


@tidy
def pausing(request, emit, after):
    """Only the last rank is told."""
    loop = start(request, emit)
    step = loop.step

    def stepping(number):
        loop.heartbeats.pause_asked = number == after and loop.mesh.rank == loop.mesh.world.size - 1
        return step(number)

    loop.step = stepping
    return loop.run()


def pause(lab, after=4, **sections):
    return lab.train(partial(pausing, after=after), **sections)


def dying(request, emit, rank, step, where):
    loop = start(request, emit)

    def die(*_):
        if (loop.mesh.rank, loop.heartbeats.step + 1) == (rank, step):
            loop.reporter.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    layer = loop.trainer.model.layers[0]
    if where == "forward":
        layer.register_forward_hook(die)
    elif where == "backward":
        layer.register_forward_hook(lambda _, __, y: y.register_hook(die) and None)
    elif where == "update":
        update = DistributedAdamW.update
        DistributedAdamW.update = lambda *args, **kwargs: (
            time.sleep(0.2),
            die(),
            update(*args, **kwargs),
        )
    elif where == "save" and loop.mesh.rank == rank:
        write = Folder.write_part
        Folder.write_part = lambda folder, *args: (
            os.kill(os.getpid(), signal.SIGKILL) if folder.step == step else write(folder, *args)
        )
    return loop.run()


def crash(lab, rank, step, where, **sections):
    with pytest.raises(RankError, match=r"PeerError|died") as failure:
        lab.train(partial(dying, rank=rank, step=step, where=where), **sections)
    return failure.value.run


def folders(run):
    return sorted(Path(run.job.checkpoints).glob("attempt-*"))


def assert_same_bits(run, expected):
    assert run.curve("step") == expected.curve("step")
    assert (run.curve(), run.curve("grad_norm")) == (expected.curve(), expected.curve("grad_norm"))
    torch.testing.assert_close(
        run.model().state_dict(), expected.model().state_dict(), rtol=0, atol=0
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data())
def test_a_run_of_a_piece_is_at_most_three_boxes_of_the_whole_tensor(data):
    whole = torch.arange(7 * 9).view(7, 9)
    dim = data.draw(st.sampled_from([0, 1]))
    start = data.draw(st.integers(0, 6))
    held = whole.narrow(dim, start, data.draw(st.integers(1, 7 - start)))
    run = slice(*sorted(data.draw(st.tuples(*[st.integers(0, held.numel())] * 2))))
    piece = Piece(held, "w", whole.shape, dim, slice(start, start + held.shape[dim]), "none")
    boxes = list(boxes_of(piece, run))
    assert len(boxes) <= 3
    assert [x for _, box in boxes for x in whole[box].flatten().tolist()] == held.flatten()[
        run
    ].tolist()
    assert all(held.flatten()[run][part].equal(whole[box].flatten()) for part, box in boxes)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pause_and_resume_repeat_bit_for_bit_with_dropout_and_overlap(lab, precision):
    job = {
        "model": shallow(2, "gpt2", resid_pdrop=0.2, attn_pdrop=0.2),
        "parallel": {"data": 2, "tensor": 2},
        "train": {"precision": precision, "device_microbatch_size": 2},
        "distopt": OVERLAP,
    }
    paused = pause(lab, **job)
    assert list(paused.results.values()) == [Trained(4, paused=True)] * 4
    assert paused.of("checkpoint") == [CheckpointEvent(step=4)]
    assert not Path(paused.job.output).exists()
    resumed = lab.resume(paused, **job)
    assert [event["step"] for event in resumed.of("step")] == list(range(1, 11))
    assert [event["step"] for event in resumed.of("eval")] == [0, 10]
    assert_same_bits(resumed, lab.train(**job))


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("llama", DATA_2, {"parallel": {"data": 4}}),
        (
            "llama",
            {"parallel": {"data": 4}, "blocks": [3, 1]},
            {"parallel": {"tensor": 2, "pipeline": 2}},
        ),
        ("gpt2", {"parallel": {"tensor": 2, "pipeline": 2}}, {"parallel": {"tensor": 3}}),
        (
            "phi3",
            {**DATA_2, "distopt": {"shard": "none"}},
            {"parallel": {"tensor": 2, "sequence": 2}},
        ),
        (
            "olmo2",
            {"parallel": {"data": 2, "tensor": 2}, "blocks": [2, 2], "distopt": {"shard": "all"}},
            {},
        ),
    ],
)
@pytest.mark.steps(7)
def test_resume_in_another_layout_stays_on_the_curve(lab, family, before, after):
    model = shallow(3, family)  # so that two stages are unequal
    resumed = lab.resume(pause(lab, model=model, **before), model=model, **after)
    assert resumed.from_step == 4
    lab.assert_reference(resumed)


def test_a_model_of_no_known_family_resumes_too(lab):
    model = {"config": {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1}}
    job = {"model": model, "train": {"steps": 4}, "optimizer": {"clip_grad_norm": 0.1}}
    lab.assert_reference(lab.resume(pause(lab, after=2, **job, **DATA_2), **job))


def test_resuming_twice_inside_a_shuffled_second_epoch_skips_and_repeats_no_sample(lab):
    job = {"train": {"global_batch_size": 40, "device_microbatch_size": 20}}
    first = pause(lab, after=5, **job, **DATA_2)
    assert 1 < 5 * 40 / first.job.dataset.samples < 7 * 40 / first.job.dataset.samples < 2
    second = lab.resume(first, partial(pausing, after=7), parallel={"data": 3}, **job)
    lab.assert_reference(lab.resume(second, **job))


def test_each_value_is_stored_once_and_only_the_newest_checkpoints_are_kept(lab):
    layout = {"blocks": [4, 4], "parallel": {"data": 4, "pipeline": 2}, "model": shallow(2)}
    run = lab.train(checkpoint={"every": 3, "keep": 2}, **layout)
    assert [event["step"] for event in run.of("checkpoint")] == [3, 6, 9, 10]
    assert [folder.name[-2:] for folder in folders(run)] == ["09", "10"]
    stored = sum(path.stat().st_size for path in folders(run)[0].glob("*.safetensors"))
    assert stored == pytest.approx(12 * run.parameters, rel=0.05)


# With two layers, some buckets have left when a rank dies in its backward pass.
TWO_BLOCKS = {"blocks": [2, 2], "parallel": {"data": 4}, "data": {"eval": None}, **TWO_LAYERS}


@pytest.fixture(scope="module")
def unharmed(lab):
    return lab.train(**TWO_BLOCKS)


@pytest.mark.parametrize(
    ("rank", "where", "from_step"), [(3, "forward", 4), (1, "backward", 4), (0, "update", 5)]
)
def test_twins_rescue_the_last_whole_step(lab, unharmed, rank, where, from_step):
    resumed = lab.resume(crash(lab, rank, 5, where, **TWO_BLOCKS), **TWO_BLOCKS)
    assert resumed.from_step == from_step
    assert [event["step"] for event in resumed.of("step")] == list(range(1, 11))
    assert resumed.warnings == []
    assert_same_bits(resumed, unharmed)


@pytest.mark.steps(7)
def test_unsharded_state_survives_in_one_block_and_resumes_on_fewer_workers(lab):
    job = {"parallel": {"data": 3}, "distopt": {"shard": "none"}}
    resumed = lab.resume(crash(lab, 0, 5, "forward", **job, **TWO_LAYERS), **DATA_2, **TWO_LAYERS)
    assert resumed.from_step == 4
    lab.assert_reference(resumed)


def test_unsharded_state_survives_the_loss_of_a_whole_block(lab):
    job = {"blocks": [3, 1], "parallel": {"data": 4}, "distopt": {"shard": "none"}}
    crashed = crash(lab, 0, 5, "forward", **job, **TWO_LAYERS)  # a bucket for each of six turns
    for part in folders(crashed)[0].glob("rank-0000[12].*"):
        part.unlink()
    assert lab.resume(crashed, **TWO_LAYERS).from_step == 4


def test_a_failed_export_loses_no_step(lab):
    job = lab.job(**DATA_2)
    Path(job.output).write_text("a file where the folder should be")
    with pytest.raises(RankError, match="NotADirectoryError") as failure:
        run_ranks(job, tasks.run, patient=True)
    resumed = lab.resume(failure.value.run, **DATA_2)
    assert resumed.from_step == 10
    lab.assert_reference(resumed)


def test_with_keep_1_a_crash_in_a_save_leaves_the_older_checkpoint_and_mixes_nothing(lab):
    job = {**DATA_2, "checkpoint": {"every": 3, "keep": 1}}
    crashed = crash(lab, 1, 6, "save", **job)
    assert not (folders(crashed)[1] / "COMMITTED").exists()
    resumed = lab.resume(crashed, parallel={"data": 3}, checkpoint=job["checkpoint"])
    assert resumed.from_step == 3
    assert [folder.name for folder in folders(resumed)] == ["attempt-0002-step-00000010"]
    lab.assert_reference(resumed)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def shift_a_box(path):
    index = json.loads(path.read_text())
    next(iter(index["body"]["tensors"].values()))[0]["box"][0] += 1
    path.write_text(json.dumps(index))


@pytest.fixture(scope="module")
def saved_at_3_and_6(lab):
    return pause(lab, after=6, checkpoint={"every": 3}, **DATA_2)


def copy_of(run, folder):
    shutil.copytree(run.job.checkpoints, folder / "checkpoints")
    return type(run)(replace(run.job, checkpoints=str(folder / "checkpoints")), list(run.events))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank-00001.safetensors", flip_a_bit),
        ("rank-00000.safetensors", partial(os.truncate, length=1000)),
        ("rank-00001.safetensors", Path.unlink),
        ("index.json", shift_a_box),
    ],
    ids=["bit", "cut", "gone", "index"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    lab, saved_at_3_and_6, tmp_path, file, damage
):
    run = copy_of(saved_at_3_and_6, tmp_path)
    damage(folders(run)[-1] / file)
    resumed = lab.resume(run, **DATA_2)
    assert resumed.from_step == 3
    (warning,) = resumed.warnings
    assert warning.startswith(f"The checkpoint of step 6 is damaged: {file}")
    lab.assert_reference(resumed)


def contents(run):
    return {path: path.read_bytes() for folder in folders(run) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (
            lambda folder: flip_a_bit(folder / "rank-00001.safetensors"),
            "6 is damaged.*3 is damaged",
        ),
        (shutil.rmtree, "step 6 is gone"),
    ],
    ids=["damaged", "gone"],
)
def test_a_job_that_has_saved_never_starts_afresh(lab, saved_at_3_and_6, tmp_path, harm, cause):
    run = copy_of(saved_at_3_and_6, tmp_path)
    for folder in folders(run):
        harm(folder)
    before = contents(run)
    with pytest.raises(RankError, match=f"checkpoint: none in .* can be read.*{cause}") as failure:
        lab.resume(run, **DATA_2)
    assert failure.value.run.of("step") == [] and contents(run) == before


def test_a_checkpoint_that_lacks_only_its_marks_is_used(lab, saved_at_3_and_6, tmp_path):
    run = copy_of(saved_at_3_and_6, tmp_path)
    for name in "COMMITTED", "index.json":
        (folders(run)[-1] / name).unlink()
    assert lab.resume(run).from_step == 6


def test_a_rescue_that_cannot_be_read_is_no_reason_to_start_afresh(lab):
    crashed = crash(lab, 0, 5, "forward", **DATA_2, distopt={"shard": "none"})
    (part,) = folders(crashed)[0].glob("*.safetensors")
    away = part.rename(part.with_suffix(".away"))
    with pytest.raises(RankError, match="step 4 is damaged"):
        lab.resume(crashed)
    away.rename(part)
    assert lab.resume(crashed).from_step == 4


@pytest.mark.parametrize(
    ("saved", "left"),
    [
        ("1:3 1:6 1:9", "1:6 1:9"),
        ("1:3 1:6? 2:4", "1:3 1:6? 2:4"),
        ("1:3 1:6? 2:4 2:5", "1:6? 2:4 2:5"),
        ("1:6? 2:5 2:7", "1:6? 2:5 2:7"),
        ("1:6? 2:7 2:8", "2:7 2:8"),
        ("1:3 1:6 2:6", "1:3 2:6"),
        ("1:3 1:9- 2:4", "1:3 1:9- 2:4"),
        ("1:3 1:9- 2:10", "1:3 2:10"),
    ],
)
def test_only_what_enough_sound_checkpoints_have_passed_is_pruned(saved, left):
    """Each is ATTEMPT:STEP, with ? if it could not be read, and - if it was never committed."""
    names = {Folder(*map(int, n.strip("?-").split(":")), False, ""): n for n in saved.split()}
    committed = {folder for folder, name in names.items() if "-" not in name}
    unread = {folder for folder, name in names.items() if "?" in name}
    pruned = superseded(list(names), committed, unread, keep=2)
    assert [name for folder, name in names.items() if folder not in pruned] == left.split()


def test_a_checkpoint_from_a_newer_skerry_is_refused_and_left_alone(
    lab, saved_at_3_and_6, tmp_path
):
    run = copy_of(saved_at_3_and_6, tmp_path)
    index = folders(run)[-1] / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 4}))
    with pytest.raises(RankError, match="has format 4, from a newer Skerry"):
        lab.resume(run)
    assert len(folders(run)) == 2


def test_the_first_automatic_save_of_a_large_model_comes_within_ten_minutes():
    def first_save_s(parameters, replicas):
        return COST_RATIO * guessed_cost_s(parameters, Degrees(data=replicas))

    assert first_save_s(8e9, 8) == 600
    assert first_save_s(135e6, 8) == pytest.approx(first_save_s(135e6, 1) / 8)


def test_a_checkpoint_of_format_1_opens(lab, tmp_path):
    """The files were written by the first release. They must never be made again."""
    fixture = Path(__file__).parent / "checkpoint-format-1"
    shutil.copytree(fixture, tmp_path / "checkpoints")
    expected = json.loads((fixture / "job.json").read_text())
    job = replace(
        lab.job(**expected["sections"]),
        checkpoints=str(tmp_path / "checkpoints"),
        dataset=Dataset.model_validate_json((fixture / "dataset.json").read_text()),
        attempt=2,
        storage=str(fixture / "storage"),
    )
    run = run_ranks(job, tasks.run, pool=lab.pool)
    assert run.from_step == 4
    assert run.curve() == pytest.approx(expected["losses"], rel=1e-4)


def test_a_checkpoint_of_format_2_opens(lab, saved_at_3_and_6, tmp_path):
    run = copy_of(saved_at_3_and_6, tmp_path)
    index = folders(run)[-1] / "index.json"
    body = json.loads(index.read_text())["body"]
    del body["evaluations"], body["samples"]
    checksum = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    index.write_text(json.dumps({"version": 2, "crc32": checksum, "body": body}))
    resumed = lab.resume(run)
    assert (resumed.from_step, resumed.warnings) == (6, [])


def without_room(request, emit):
    """From step 4 on, the kernel refuses rank 1's writes, until the pause has failed twice."""
    training_loop.STORAGE_RETRY_S = 0.01
    loop = start(request, emit)
    step, save, saves = loop.step, loop.checkpointer.save, []

    def stepping(number):
        if (number, loop.mesh.rank) == (4, 1):
            loop.checkpointer.finish()
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        loop.heartbeats.pause_asked = number == 8
        return step(number)

    def saving(progress):
        saves.append(progress.step)
        if saves.count(8) == 3:
            assert [f.step for f in Folder.all_in(request.checkpoints) if f.is_committed()] == [3]
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        save(progress)

    loop.step, loop.checkpointer.save = stepping, saving
    return loop.run()


def test_without_room_training_goes_on_and_a_pause_waits(lab):
    run = lab.train(without_room, checkpoint={"every": 3, "keep": 1}, **DATA_2)
    assert run.results[0] == Trained(8, paused=True)
    assert "step 6 was not saved" in run.warnings[0]
    waits, goes_on = (event["reason"] for event in run.of("waiting"))
    assert "save step 8" in waits and "rank 1 on 127.0.0.1: File too large" in waits
    assert goes_on is None
    resumed = lab.resume(run, **DATA_2)
    assert resumed.from_step == 8
    lab.assert_reference(resumed)


@tidy
def saving_slowly(request, emit):
    """Step 2's save goes on only once step 4 is done."""
    loop, write = start(request, emit), Folder.write_part

    def write_late(*args):
        deadline = time.monotonic() + 60
        while loop.heartbeats.step < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        written_at.append(loop.heartbeats.step)
        write(*args)

    written_at = []
    patch(Folder, "write_part", write_late)
    loop.step(1), loop.step(2)
    loop.checkpointer.save(loop._position())
    loop.run()
    return written_at


def test_training_goes_on_while_a_checkpoint_is_written_from_a_copy(lab):
    run = lab.train(saving_slowly, data={"eval": None}, **DATA_2)
    assert run.results[0][0] >= 4
    resumed = lab.resume(run, data={"eval": None}, **DATA_2)
    assert resumed.from_step == 2
    assert_same_bits(resumed, run)


@tidy
def on_a_clock(request, emit):
    """Each step takes 10 s of a clock that this test keeps, and each copy of the state 1 s."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, thread_time=lambda: 0)
    patch(checkpointer, "time", clock)
    loop = start(request, emit)

    def after(seconds, action, *args, **kwargs):
        loop.checkpointer.finish()
        clock.now += seconds
        return action(*args, **kwargs)

    loop.step, snapshot = partial(after, 10, loop.step), state.Shards.snapshot
    patch(state.Shards, "snapshot", lambda *args, **kwargs: after(1, snapshot, *args, **kwargs))
    loop.run()


@tidy
def _with_a_late_copy_into_small_slabs(request, emit):
    snapshot = state.Shards.snapshot

    def late(shards, rescue):
        records, fill = snapshot(shards, rescue)
        return records, lambda: time.sleep(0.3) or fill()

    patch(state, "SLAB", 1000)
    patch(state.Shards, "snapshot", late)
    tasks.run(request, emit)


def test_the_next_update_waits_until_the_state_is_copied(lab):
    first = lab.train(_with_a_late_copy_into_small_slabs, checkpoint={"every": 6})
    shutil.rmtree(folders(first)[-1])  # that of the last step
    first.events.remove(first.of("checkpoint")[-1])
    again = lab.resume(first)
    assert again.from_step == 6
    assert again.curve()[6:] == [event["loss"] for event in first.of("step")[6:]]


def test_auto_spaces_saves_so_that_they_cost_under_two_percent(lab):
    run = lab.train(on_a_clock, train={"steps": 14}, checkpoint={"every": "auto"})
    assert [event["step"] for event in run.of("checkpoint")] == [1, 7, 13, 14]


def with_a_stuck_rank(request, emit):
    """Rank 1 never leaves step 3. Rank 0 is aborted once its heartbeat names what it waits in."""
    orders = queue.SimpleQueue()

    def watching(event):
        emit(event)
        if isinstance(event, Heartbeat) and event.step == 2 and event.collective:
            orders.put("abort")

    loop = start(request, watching, orders)
    if loop.mesh.rank == 1:
        rescued = Path(request.checkpoints, "attempt-0001-step-00000002-rescue/rank-00000.json")

        def stick(*_):
            while loop.heartbeats.step == 2:
                if threading.Event().wait(0.1) or rescued.exists():
                    os._exit(1)

        loop.trainer.model.layers[0].register_forward_hook(stick)
    loop.run()


def test_a_rank_names_the_collective_that_it_waits_in_and_an_abort_frees_it(lab):
    job = {"blocks": [1, 1], **DATA_2}
    with pytest.raises(RankError) as failure:
        lab.train(with_a_stuck_rank, **job)
    beats = [beat for beat in failure.value.run.of("heartbeat") if beat["step"] == 2]
    assert {(beat["rank"], beat["collective"]) for beat in beats if beat["collective"]} == {
        (0, "all_reduce in the twin group of ranks 0, 1")
    }
    assert lab.resume(failure.value.run, **job).from_step == 2


def test_a_wsd_job_that_is_made_longer_follows_one_that_always_was(lab):
    wsd = {"optimizer": {"schedule": "wsd", "decay_steps": 2}}
    longer = lab.resume(pause(lab, after=3, train={"steps": 5}, **wsd), train={"steps": 7}, **wsd)
    assert_same_bits(longer, lab.train(train={"steps": 7}, **wsd))
    assert longer.curve("lr")[-3:] == pytest.approx([1e-3, 1e-3, 0.55e-3])
