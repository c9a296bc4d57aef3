"""Jobs that are cut short must end on their curve."""

import queue
import threading
import time

from benchmarks.check_gpu.results import judged, short_of_memory
from skerry_worker.errors import PeerError
from skerry_worker.node.actors.hangs import SHORTEST_S
from skerry_worker.runtime.training.loop import start
from tests.runtime.pool import tidy

STEP = 4


def save_and_resume(bench):
    saving = {"checkpoint": {"every": 1}, "distopt": {"overlap_param_sync": True}}
    resumed = bench.train(after=bench.train(_pausing, **saving), **saving)
    assert resumed.from_step == STEP, f"it went on from step {resumed.from_step}"
    return judged(bench, resumed)


def rescue(bench):
    resumed = bench.train(after=bench.train(_failing))
    assert resumed.from_step == STEP - 1, f"it went on from step {resumed.from_step}"
    return f"After an error no step was lost. {judged(bench, resumed)}"


def abort(bench):
    """One of two ranks hangs. The other is told to abort, as its supervisor would tell it."""
    layout = {"blocks": [1, 1], "parallel": {"data": 2}}
    first = bench.train(_one_hanging, **layout)
    (waiting,), (seconds,) = (first.of(kind) for kind in ("waiting", "rescued"))
    assert "twin group" in str(waiting["in"]), f"the survivor says that it waits in {waiting['in']}"
    assert seconds["after"] < SHORTEST_S, f"the rescue took {seconds['after']:.0f} s"
    resumed = bench.train(after=first, **layout)
    assert resumed.from_step == STEP - 1, f"it went on from step {resumed.from_step}"
    return f"Rescued in {seconds['after']:.1f} s, with no step lost. {judged(bench, resumed)}"


def out_of_memory(bench):
    run = bench.train(short_of_memory, train={"device_microbatch_size": "auto"})
    assert "halved" in " ".join(run.warnings), "the microbatch was not halved"
    return f"The microbatch was halved. {judged(bench, run)}"


def _before_each_layer(loop, hook):
    loop.trainer.model.layers[0].register_forward_pre_hook(lambda *_: hook())


@tidy
def _pausing(request, emit):
    def ask():
        loop.heartbeats.pause_asked = loop.heartbeats.step + 1 == STEP

    _before_each_layer(loop := start(request, emit), ask)
    loop.run()


def _failing(request, emit):
    def fail():
        if loop.heartbeats.step + 1 == STEP:
            raise InterruptedError

    _before_each_layer(loop := start(request, emit), fail)
    try:
        loop.run()
    except InterruptedError:
        return


def _one_hanging(request, emit):
    orders, ordered = queue.SimpleQueue(), []
    loop = start(request, emit, orders)
    store = loop.mesh.own_store("check")

    def supervise():
        while loop.heartbeats.step + 1 < STEP:
            time.sleep(0.05)
        for _ in range(50):
            time.sleep(0.2)
            if loop.mesh.waiting_in():
                break
        emit({"type": "waiting", "in": loop.mesh.waiting_in()})
        ordered.append(time.monotonic())
        orders.put("abort")

    def hang():
        if loop.heartbeats.step + 1 == STEP:
            store.wait(["rescued"])
            raise SystemExit

    if loop.mesh.rank == 1:
        _before_each_layer(loop, hang)
    else:
        threading.Thread(target=supervise, daemon=True).start()
    try:
        loop.run()
    except PeerError:
        emit({"type": "rescued", "after": time.monotonic() - ordered[0]})
        store.set("rescued", "")
    except SystemExit:
        return
