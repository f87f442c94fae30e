"""Spreads tuning over a Dask cluster. The client keeps the store, and each worker a process that tunes.

On the client, `cluster` connects to a scheduler or starts one, and `kernel_files` gathers what the workers
need to load the kernel. The `coordinator` sorts the workers into a `pool` for each kind of device, and starts
a `search` there for each problem. A search is one assignment, or several if it is spread by configs. Each
takes its records and priors from `client_databases`, and `dask_workers` submits it as a Dask task.

On a worker, that task calls a `tuner_process`. The child runs `tuner`, which does the usual search on a
`remote_store`. The `messages` are all that passes between them.
"""
