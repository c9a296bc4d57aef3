"""From the user's files to samples.

`prepare` runs once, before a job takes devices: sources -> documents -> tokens -> the cache.
`samples` then reads the cache on every rank, in the job's order.
"""
