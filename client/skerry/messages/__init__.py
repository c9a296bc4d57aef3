"""All that passes between Skerry's own processes. Users see none of it.

| Module | Between |
|---|---|
| `tasks` | The service, and the processes that do its work on a node |
| `reports` | A job's ranks, its supervisor and the service |
| `child` | A process that does a task, and the actor that watches it |
| `nodes` | A node's agent, and whoever examines the node |

They travel as pickles, so both ends need the same version of Skerry.
"""
