"""Processes for test ranks. They fork from a warm server, and may serve one job after another."""

import gc
import multiprocessing
import os
from unittest import mock

import torch
import torch.distributed as dist

# Or an import that asks whether there is a GPU would start CUDA, which does not survive a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.runtime.warm"])


def tidy(body):
    """Marks a rank's body as one that changes its process only by `patch`, and ends its threads."""
    body.is_tidy = True
    return body


def patch(owner, name, value):
    """Until this process's job is over."""
    mock.patch.object(owner, name, value).start()


class Pool:
    def __init__(self):
        self._idle, self._busy = [], {}

    def start(self, function, *arguments):
        """Calls `function(*arguments, pipe)` in a process. Returns the pipe's other end."""
        process, pipe = self._idle.pop(0) if self._idle else _fork()
        self._busy[pipe] = process
        pipe.send((function, arguments))
        return pipe

    def keep(self):
        """For the next job. The last one must have ended well, and been tidy."""
        self._idle[:0] = [(process, pipe) for pipe, process in self._busy.items()]
        self._busy.clear()

    def kill_busy(self):
        while self._busy:
            _, process = self._busy.popitem()
            process.kill()
            process.join()


def _fork():
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe):
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        with mock.patch.dict(os.environ):
            function(*arguments, pipe)
        mock.patch.stopall()
        torch.default_generator.seed()  # so that a resumed job finds nothing of the paused one
        if dist.is_initialized():
            dist.destroy_process_group()
        torch.use_deterministic_algorithms(False)
        gc.collect()  # which ends the job's threads
