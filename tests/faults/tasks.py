"""The real runtime, in which a rank halts at chosen places until its test has done something.

A job's folder under `faults/` in storage has an empty file for each place. The rank that gets
there writes its pid into it, and goes on when the file is gone. Once there is a file
`yields`, it also goes on when it is asked to pause.
"""

import os
import time
from pathlib import Path

import tests.runtime.crowded  # noqa: F401
from skerry.messages.tasks import Train
from skerry_worker import tasks
from skerry_worker.runtime.checkpoint import memory
from skerry_worker.runtime.checkpoint.checkpointer import Checkpointer
from skerry_worker.runtime.checkpoint.folder import Folder
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.training.loop import start
from skerry_worker.tasks import preload

__all__ = ["preload", "run"]


def run(task, emit, commands):
    if not isinstance(task, Train) or not task.spec.name:
        return tasks.run(task, emit, commands)
    folder = Path(task.storage, "faults", task.spec.name)

    def halt(moment, step):
        place = folder / f"{task.rank}-{moment}-{step}"
        if place.exists() and not place.read_text():
            place.write_text(str(os.getpid()))
            while place.exists() and not ((folder / "yields").exists() and is_to_pause()):
                time.sleep(0.01)
            if (folder / "bug").exists():
                raise IndexError("a bug")

    def is_to_pause():
        return loop.heartbeats.pause_asked

    def after(owner, method, hook):  # each attempt is a new process, so nothing is undone
        original = getattr(owner, method)

        def hooked(self, *arguments):
            result = original(self, *arguments)
            hook(self)
            return result

        setattr(owner, method, hooked)

    def in_forward(_module, _inputs, output):
        if output.requires_grad:
            while (folder / f"{task.rank}-save-{loop.heartbeats.step}").exists():
                time.sleep(0.01)  # a save runs beside the steps, so its fault could land anywhere
            halt("forward", loop.heartbeats.step + 1)
            output.register_hook(lambda _: halt("backward", loop.heartbeats.step + 1))

    def tear(slot):
        slot.tensors[0].fill_(7)
        halt("copy", loop.heartbeats.step)

    # Before a save is committed, and between one bucket's update and the next.
    after(Folder, "write_part", lambda saved: saved.is_rescue or halt("save", saved.step))
    after(DistributedAdamW, "_update", lambda _: halt("update", loop.heartbeats.step + 1))
    after(Checkpointer, "restore", lambda _: halt("start", task.attempt))
    after(memory._Slot, "open", tear)
    memory.COST_RATIO = 0  # a copy after every step, however this machine's load makes it look
    loop = start(task, emit, commands)
    for name, module in loop.trainer.model.module.named_modules():
        if name.endswith("norm"):  # every stage has one
            module.register_forward_hook(in_forward)
    return loop.run()
