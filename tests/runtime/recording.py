"""Records what one rank would put on its GPU's streams, with no GPU and no other rank.

The runtime's own lanes, meter and NCCL groups run. Stand-ins take the place of CUDA's streams and
events, and of torch's NCCL process group.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from skerry.rules.cohorts import cohorts
from skerry_worker.runtime.comm.group import NcclGroup
from skerry_worker.runtime.comm.lanes import StreamLane
from skerry_worker.runtime.comm.meter import CudaMeter
from skerry_worker.runtime.mp.linear import Matrix
from skerry_worker.runtime.rehearsal.device import MetaBackend
from skerry_worker.runtime.rehearsal.step import lone_trainer, take_step


@dataclass(eq=False)
class Op:
    """A kernel, or a mark in a stream."""

    after: list
    flops: int = 0
    communicator: object = None
    name: str = ""
    nbytes: int = 0
    ended: float | None = None
    """Set by a replay."""


@dataclass
class Schedule:
    ops: list = field(default_factory=list)
    """In the order of their launch."""
    host: list = field(default_factory=list)
    """What the host last waited for."""
    meter: CudaMeter = field(default_factory=CudaMeter)


def record(job, blueprint, rank, steps=1, device="cpu", merged=False):
    """With `merged`, blocks that are apart then form their mean, as for an evaluation."""
    schedule = Schedule()

    class Stream:
        def __init__(self, *_, **__):
            self.front = []

        def launch(self, *after, **details):
            self.front = [op := Op([*self.front, *schedule.host, *after], **details)]
            schedule.ops.append(op)
            return op

        def wait_stream(self, other):
            if other is not self:
                self.wait_event(other.record_event())

        def wait_event(self, event):
            self.front = [*self.front, event.op]

        def record_event(self):
            return Event(op=self.launch())

        def synchronize(self):
            schedule.host = [self.launch()]

    class Event:
        def __init__(self, enable_timing=False, op=None):
            self.op = op

        def record(self):
            self.op = current[-1].launch()

        def wait(self):
            current[-1].wait_event(self)

        def query(self):
            return self.op.ended is not None

    class ProcessGroup:
        """Its operations run one after another: on its own stream, unless they block."""

        def __init__(self, planned):
            self.planned, self.stream, self.last = planned, Stream(), []

        def __getattr__(self, name):
            def operation(*arguments):
                is_message = name in ("send", "recv")
                stream = self.stream if is_message or arguments[-1].asyncOp else current[-1]
                stream.wait_stream(current[-1])
                tensors = [a[0] if isinstance(a, list) else a for a in arguments if a]
                op = stream.launch(
                    *self.last,
                    communicator=self.planned,
                    name=name,
                    nbytes=max(t.nbytes for t in tensors if isinstance(t, torch.Tensor)),
                )
                self.last = [op]
                return Event(op=op)

            return lambda *given: operation(*([a] if torch.is_tensor(a) else a for a in given))

    class Backend(MetaBackend):
        def __init__(self):
            self.device, self.group_class = torch.device(device), NcclGroup
            self.meter = schedule.meter

        def lane(self, name):
            return StreamLane(self.device)

        def open(self, planned):
            return ProcessGroup(planned)

        def synchronize(self):
            current[-1].synchronize()

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def counted(product):
        def computing(matrix, rows, *arguments, **options):
            current[-1].launch(flops=2 * rows.shape[:-1].numel() * matrix.weight.numel())
            return product(matrix, rows, *arguments, **options)

        return computing

    def hosts(step):
        """Those whose sum ends that step."""
        ranks = cohort if trainer.apart_in(step) else range(len(job.plan.ranks))

        def commit(_):
            schedule.host = [Stream().launch(communicator=tuple(ranks), name="commit")]

        return SimpleNamespace(all_reduce=commit)

    cohort = next(c.ranks for c in cohorts(job.spec, job.plan) if rank in c.ranks)
    current = [Stream()]
    cuda = {"Stream": Stream, "Event": Event, "stream": on, "current_stream": lambda: current[-1]}
    products = ["forward", "input_gradient", "add_weight_gradient"]
    products += ["forward_in_fp32"] * (device == "meta")  # a CPU's goes through `forward`
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        counting = {name: counted(getattr(Matrix, name)) for name in products}
        patches.enter_context(mock.patch.multiple(Matrix, **counting))
        trainer = lone_trainer(job, blueprint, rank, Backend())
        trainer.together, trainer.mesh.cohort.barrier = hosts, lambda: None
        for step in range(1, steps + 1):
            take_step(trainer, step)
        if merged:
            with trainer.merged(steps):
                pass
    return schedule
