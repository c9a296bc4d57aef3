"""From the user's files to samples.

`prepare` runs once, before a job takes devices:

    files -> rows -> documents -> templates -> tokens      in parts, on any number of nodes
    parts -> samples                                       on one node

`samples.reader` then reads the cache on every rank, in the job's order.
"""
