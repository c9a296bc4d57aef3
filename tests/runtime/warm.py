"""Imported once by the server from which test ranks fork."""

import gc

import tests.runtime.lab  # noqa: F401
from skerry_worker import tasks

tasks.preload()
gc.freeze()
