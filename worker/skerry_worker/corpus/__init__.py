"""From the user's files to samples.

`prepare` runs once, before a job takes devices:

    files -> documents -> tokens      in parts, on any number of nodes
    parts -> samples                  on one node

The stages are `files`, `documents`, `formats`, `templates`, `tokens` and `samples`. Each imports
only earlier ones. A format stands on `documents`, since a table's header is known by its columns.
`samples.reader` then reads the cache on every rank, in the job's order.
"""
