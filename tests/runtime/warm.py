"""Imported once by the server from which test ranks fork."""

import gc

gc.disable()  # imports leave little garbage, and looking for it slows them

from transformers.conversion_mapping import get_checkpoint_conversion_mapping  # noqa: E402

import tests.runtime.lab  # noqa: E402, F401
from skerry_worker import tasks  # noqa: E402

tasks.preload()
get_checkpoint_conversion_mapping("llama")  # a table that each export would build
gc.freeze()
gc.enable()
