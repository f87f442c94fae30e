"""The cluster that `tune --workers` starts is for this process alone."""

import asyncio
import os
import sys

import pytest

from tunewell import Error
from tunewell.fleet.cluster import started

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")


def listening():
    return {tuple(each.laddr) for each in psutil.Process().net_connections() if each.status == "LISTEN"}


async def identity_of(address, ssl_context):
    comm = await distributed.comm.connect(address, timeout=0.2, ssl_context=ssl_context)
    try:
        await comm.write({"op": "identity"})
        return await comm.read()
    finally:
        comm.abort()


def test_every_port_asks_for_this_clusters_certificate():
    before = listening()
    with started(2) as cluster:
        addresses = {cluster.address, *cluster.environments}
        assert {f"tls://{host}:{port}" for host, port in listening() - before} == addresses
        assert all(each.startswith("tls://127.0.0.1:") for each in addresses)
        ours = cluster.client.security
        # It accepts the cluster's certificate, so only the cluster can be the one that refuses.
        other = distributed.Security.temporary()
        other.tls_ca_file = ours.tls_ca_file
        contexts = [each.get_connection_args("client")["ssl_context"] for each in (ours, other)]
        for address in addresses:
            assert "type" in cluster.client.sync(identity_of, address, contexts[0])
            with pytest.raises(OSError):
                asyncio.run(identity_of(address, contexts[1]))
            with pytest.raises(OSError):
                asyncio.run(identity_of(address.replace("tls", "tcp"), None))


def test_no_module_can_be_imported_from_a_shared_folder():
    before = set(sys.path)
    with started(1):
        added = set(sys.path) - before
        assert added and os.stat(os.path.dirname(os.path.commonpath(added))).st_mode & 0o777 == 0o700


def test_without_cryptography_no_cluster_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(Error, match=r"pip install.*cryptography"), started(1):
        pass
