"""A Dask client: of a cluster that is running, or of one that is started on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.core.errors import Error, MissingExtra
from tunewell.core.files import scratch_root
from tunewell.fleet.gpus import gpu_shares

MOST_LOCAL_WORKERS = 256

_CONNECT_SECONDS = 5
_LOOPBACK = "127.0.0.1"
# The workers only wait for their tuners, and should leave the cores to them.
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Cluster(NamedTuple):
    client: Any
    address: str
    environments: dict[str, dict[str, str]]  # What each worker's tuner gets besides the worker's own.


@contextlib.contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """`address` may also be a scheduler file."""
    distributed = _distributed()
    is_file = address.endswith(".json")
    if is_file and not os.path.isfile(address):
        raise Error(
            f"There is no scheduler file {address}. Check the path, and that the scheduler is running."
        )
    try:
        if is_file:
            address = json.loads(Path(address).read_bytes())["address"]
        if not re.fullmatch(r"(\w+://)?\S+:\d+/?", address):
            raise ValueError("an address looks like tcp://HOST:8786")
        asyncio.run(_knock(address))
        client = distributed.Client(
            address, timeout=_CONNECT_SECONDS, name="tunewell", set_as_default=False, direct_to_workers=False
        )
    except Exception as error:  # Dask passes on the errors of each transport as they are.
        cause = f"no answer in {_CONNECT_SECONDS} s" if isinstance(error, TimeoutError) else error
        raise Error(
            f"The scheduler at {address} cannot be reached ({cause}). Check the address, "
            "that `dask scheduler` runs there, and that both ends use TLS with certificates or neither does."
        ) from None
    try:
        yield Cluster(client, address, {})
    finally:
        with contextlib.suppress(Exception):
            client.close(timeout=_CONNECT_SECONDS)


async def _knock(address: str) -> None:
    """Dask's client waits for ever on a port that accepts and then says nothing."""
    distributed = _distributed()
    settings = distributed.Security().get_connection_args("client")
    async with asyncio.timeout(_CONNECT_SECONDS):
        (await distributed.comm.connect(address, timeout=2 * _CONNECT_SECONDS, **settings)).abort()


@contextlib.contextmanager
def started(workers: int) -> Iterator[Cluster]:
    """The workers are threads of this process, since each one's tuner is a process already."""
    if not 1 <= workers <= MOST_LOCAL_WORKERS:
        raise Error(f"--workers must be from 1 to {MOST_LOCAL_WORKERS}, not {workers}.")
    distributed = _distributed()
    import dask.config

    try:
        # Dask runs whatever it is sent, so each end must show a certificate that only this process has.
        security = distributed.Security.temporary()
    except ImportError:
        raise MissingExtra("--workers", "the cryptography package", "cluster") from None
    with (
        tempfile.TemporaryDirectory(
            prefix="tunewell-", dir=scratch_root(), ignore_cleanup_errors=True
        ) as folder,
        # The scheduler and the workers put their folders on `sys.path`, so all must be inside a private one.
        dask.config.set(_QUIET | {"temporary-directory": folder}),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=False,
            protocol="tls://",
            security=security,
            host=_LOOPBACK,
            dashboard_address=None,
            # Even with no dashboard, the scheduler serves HTTP.
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, name="tunewell", set_as_default=False, security=security) as client,
    ):
        cluster.sync(_stop_serving_http, [cluster.scheduler, *cluster.workers.values()])
        addresses = [each.address for each in cluster.workers.values()]
        yield Cluster(
            client, cluster.scheduler_address, dict(zip(addresses, gpu_shares(workers), strict=True))
        )


async def _stop_serving_http(nodes: list[Any]) -> None:
    """Those ports ask for no certificate. They have no pages, and nothing here needs them."""
    for node in nodes:
        node.http_server.stop()


def _distributed() -> Any:
    try:
        import distributed
    except ImportError:
        raise MissingExtra("A cluster", "Dask", "cluster") from None
    for name in "distributed", "distributed.client":  # What matters is reported in our own words.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return distributed
