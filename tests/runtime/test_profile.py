"""Users can see where a step's time goes."""

import gzip
import json
import time
from pathlib import Path

import pytest

from skerry_worker import tasks
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.training.profiles import traced_ranks
from tests.runtime.pool import patch, tidy
from tests.runtime.small import shallow

PARTS = ("data_s", "compute_s", "comm_wait_s", "update_s")
DELAY_S = 0.2


def test_a_trace_holds_every_ranks_passes_and_background_collectives(lab):
    sections = {"parallel": {"data": 2, "pipeline": 2}, "train": {"profile": [2, 10, 11]}}
    run = lab.train(blocks=[2, 2], model=shallow(2), **sections)
    lab.assert_reference(run)
    folder = Path(run.job.output, "profile")
    assert {file.name for file in folder.iterdir()} == {"step-2.json.gz", "step-10.json.gz"}
    assert run.warnings == ["train.profile: the job ends before step 11, so that gets no trace."]

    events = json.loads(gzip.decompress((folder / "step-2.json.gz").read_bytes()))["traceEvents"]
    tracks = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    updates = []
    for place in run.job.plan.ranks:
        pid = tracks[f"rank {place.rank}, block {place.block}"]
        spans = {e["name"]: e for e in events if e["pid"] == pid and e["ph"] == "X"}
        assert {"data", "waiting", f"backward 1, stage {place.pipeline}"} <= set(spans)
        reduction = spans.get("shard reduce_scatter") or spans["twin all_reduce"]
        assert reduction["tid"] != spans["update"]["tid"]
        updates.append((spans["data"]["ts"], spans["update"]["ts"]))
    assert max(start for start, _ in updates) < min(end for _, end in updates)  # on one clock


def test_a_large_job_traces_eight_ranks_from_first_to_last():
    assert traced_ranks(3) == {0, 1, 2}
    assert sorted(traced_ranks(64)) == [0, 9, 18, 27, 36, 45, 54, 63]


def test_a_delay_is_counted_where_it_happens(lab):
    run = lab.train(_delayed, parallel={"data": 2}, train={"steps": 3})
    for step in run.of("step"):
        assert sum(step[part] for part in PARTS) == pytest.approx(step["step_s"])
    _, slow_data, slow_update = run.of("step")
    # One of two ranks reads slowly and the other waits for it. Load can only add to each.
    assert min(slow_data["data_s"], slow_data["comm_wait_s"]) > DELAY_S / 5
    assert slow_update["update_s"] > DELAY_S / 2


@tidy
def _delayed(request, emit):
    def delay(owner, method, call):
        original, calls = getattr(owner, method), iter(range(1, 99))

        def slow(*args, **kwargs):
            time.sleep(DELAY_S * (next(calls) == call))
            return original(*args, **kwargs)

        patch(owner, method, slow)

    if request.rank == 1:
        delay(Samples, "train", call=2)
    delay(DistributedAdamW, "update", call=3)
    return tasks.run(request, emit)
