"""What the checks share: this machine's devices, and small jobs on them."""

import os
import traceback
from functools import cached_property, partial

import torch

from skerry_worker import tasks
from tests.runtime.lab import Lab, RankError, run_ranks
from tests.runtime.pool import Pool

# What NCCL says when it will not put two ranks on one GPU.
REFUSALS = ("Duplicate GPU", "using the same GPU")


class Skipped(Exception):
    """This machine cannot run the check."""


class Bench:
    def __init__(self, folder, gpus):
        self.folder, self.gpus = folder, gpus
        self.device = "cuda" if gpus else "cpu"
        # A process that has used a GPU can't be given another, so only CPUs' ranks serve again.
        self.lab = Lab(folder, self.device, None if gpus else Pool())

    @cached_property
    def gpu(self):
        """The first one's name and bytes. This process stays off it, to leave it all its memory."""
        return self.apart(_first_gpu) if self.gpus else (None, None)

    def train(self, body=tasks.run, blocks=None, after=None, **sections):
        """A small job, in fp32 unless told otherwise. With `after`, that run's next attempt."""
        microbatch = {"device_microbatch_size": 2 if self.gpus else 4}  # a CPU pays by the pass
        sections["train"] = {"precision": "fp32", **microbatch, **sections.get("train", {})}
        start = partial(self.lab.resume, after) if after else self.lab.train
        try:
            return start(self.placed(body), blocks, **sections)
        except RankError as error:
            if any(refusal in str(error) for refusal in REFUSALS):
                raise Skipped("This NCCL does not let two ranks share a GPU.") from error
            raise

    def placed(self, body):
        return partial(on_gpus, body, self.gpus) if self.gpus else body

    def apart(self, function, *arguments):
        """In a process of its own."""
        return run_ranks(self.lab.job(), partial(_call, function, arguments)).results[0]


def each(cases, check):
    """The result of `check` for each named case. Any that fail are named, once all have run."""
    results, failed = [], []
    for name, case in cases.items():
        try:
            results.append(check(case))
        except (AssertionError, RankError) as error:
            traceback.print_exc()
            failed.append(f"{name}: {summary(error)}")
    assert not failed, "; ".join(failed)
    return results


def summary(error):
    """A rank's traceback ends with its cause, and a comparison's message begins with it."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if isinstance(error, RankError) else lines[0]


def _call(function, arguments, *_):
    return function(*arguments)


def on_gpus(body, gpus, request, emit):
    """Ranks that outnumber the GPUs share them, and blocks meet on sockets, as other hosts do."""
    places, rank = request.plan.ranks, request.rank
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    for place in places:
        place.node_id = f"host-{place.rank if len(places) > gpus else place.block}"
    host = places[rank].node_id
    own = [visible[place.rank % gpus] for place in places if place.node_id == host]
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(own), NCCL_HOSTID=host)
    os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1")
    return body(request, emit)


def _first_gpu():
    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory
