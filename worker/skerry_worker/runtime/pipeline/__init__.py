"""Microbatches through stages. A job without a pipeline is the case of one stage."""
