"""Imported once by the server from which test ranks fork."""

from skerry_worker.node.process.forking import import_for_forks


def _imports():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import tests.runtime.lab  # noqa: F401
    from skerry_worker import tasks

    tasks.preload()
    get_checkpoint_conversion_mapping("llama")  # a table that each export would build


import_for_forks(_imports)
