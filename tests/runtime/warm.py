"""Imported once by the server from which test ranks fork."""

import gc

gc.disable()  # imports leave little garbage, and looking for it takes a fifth of their time

import tests.runtime.lab  # noqa: E402, F401
from skerry_worker import tasks  # noqa: E402

tasks.preload()
gc.freeze()
gc.enable()
