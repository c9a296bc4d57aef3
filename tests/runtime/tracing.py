"""Records, in order, what a rank reads, computes and sends in the second step of a job."""

import functools
import threading

from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.runtime.comm.gloo import GlooGroup
from skerry_worker.runtime.comm.group import Pending
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.distopt.replicas import Replicas
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.training.loop import start
from tests.runtime.pool import patch, tidy


class Trace(list):
    def last(self, entry):
        return len(self) - 1 - self[::-1].index(entry)


@tidy
def traced(request, emit):
    trace = Trace()

    def record(owner, method, describe):
        original = getattr(owner, method)

        @functools.wraps(original)
        def recording(self, *args, **kwargs):
            if entry := describe(self, *args):
                trace.append(entry)
            return original(self, *args, **kwargs)

        patch(owner, method, recording)

    started = "start_all_reduce", "start_reduce_scatter", "start_all_gather"
    for name in (*started, "broadcast", "all_to_all"):
        label = name.removeprefix("start_")
        record(GlooGroup, name, lambda g, *_, label=label: g.size > 1 and f"{g.kind} {label}")
    record(Pending, "wait", lambda pending: pending.works and f"{pending.group.kind} wait")
    record(Samples, "train", lambda *_: "read")
    record(Matrix, "forward", lambda *_: "product")
    record(Matrix, "add_weight_gradient", lambda *_: "weight gradient")
    record(Replicas, "start_reduce", lambda *_: "start reduce")
    record(Replicas, "start_gather", lambda *_: "start gather")
    record(DistributedAdamW, "_wait", lambda _, bucket: bucket.ticket and "bucket wait")

    loop = start(request, emit)
    loop.step(1)
    trace.clear()
    loop.step(2)
    second = Trace(trace)
    settle(loop)
    return second


@tidy
def held_back(request, emit):
    """Blocks compute until a background collective has run, and the reverse.

    With an overlap that exists only on paper, one of the two never happens and this times out.
    """
    loop, seen = start(request, emit), {}
    reduced, computed = threading.Event(), threading.Event()
    layers = loop.trainer.model.layers
    scatter, gather = GlooGroup.reduce_scatter, GlooGroup.all_gather
    last_bucket = loop.trainer.optimizer.buckets[-1].values

    def reduce_scatter(group, flat):
        scatter(group, flat)
        reduced.set()

    def all_gather(group, flat):
        if flat.data_ptr() == last_bucket.data_ptr() and "forward during gather" not in seen:
            seen["forward during gather"] = computed.wait(20)
        gather(group, flat)

    def before_first_layers_backward(*_):
        seen["reduce during backward"] = reduced.wait(20)

    patch(GlooGroup, "reduce_scatter", reduce_scatter)
    patch(GlooGroup, "all_gather", all_gather)
    layers[0].register_full_backward_pre_hook(before_first_layers_backward)
    loop.step(1)
    layers[0].register_forward_hook(lambda *_: computed.set())
    loop.step(2)
    settle(loop)
    return seen


def settle(loop):
    """Let every rank finish what is under way, before any of them exits."""
    loop.trainer.optimizer.finish_parameters()
    loop.reporter.flush()
    loop.mesh.world.barrier()
