"""What needs no cluster."""

import asyncio
import os
import pickle
import signal
import sys

import numpy as np
import pytest
from projects import pacer

import tunewell as tw
from tunewell.core.device import host_device
from tunewell.fleet import cluster, gpus, kernel_files
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.messages import Death, Done, Kind, packed
from tunewell.fleet.pool import Pool
from tunewell.fleet.search import Campaign
from tunewell.runtime.offline import Failure, Task


@pytest.mark.parametrize("name", ["/../escaped", "/a/../../escaped", "../escaped", "escaped", "//../escaped"])
def test_files_unpack_only_inside_their_folder(tmp_path, name):
    for bad in (
        kernel_files.KernelFiles({"/fine": b"", name: b""}, [], [], "/"),
        kernel_files.KernelFiles({}, [], [name], "/"),
    ):
        with pytest.raises(tw.Error, match="outside its folder"):
            bad.unpack(tmp_path / "folder")
    assert [each for each in tmp_path.rglob("*") if each.is_file() or each.name == "escaped"] == []


def test_only_what_the_kernel_reads_travels(project, monkeypatch):
    project.with_answer(keywords=', flags=["extra.o"]')
    for name in "extra.o", "unrelated.txt", ".env", "../elsewhere.txt", "table.txt":
        project.write(name, "1")
    reads = "for name in '.env', '../elsewhere.txt', 'table.txt': open(name).close()"
    (project.folder / "kernels.py").rename(file := project.folder / "travelling.py")
    file.write_text(f"{file.read_text()}\n{reads}\n")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("sys.path", list(sys.path))
    loaded = kernel_files.load_traced("travelling.py:answer", [])[1]
    # Kernels that earlier tests declared may still be alive, and their files travel too.
    own = [each for each in loaded.files([]).contents if each.startswith(str(project.folder.parent))]
    names = set(map(os.path.basename, own))
    assert names == {"travelling.py", "answer.c", "outer.h", "inner.h", "extra.o", "table.txt"}
    monkeypatch.setattr(kernel_files, "MOST_BYTES", 100)
    with pytest.raises(tw.Error, match=r"largest is .*travelling\.py"):
        loaded.files([])


def test_a_folder_that_is_reached_by_a_link_travels_under_that_name(project, monkeypatch, tmp_path):
    project.write("table.txt", "1")
    project.write(
        "linked.py", "import pathlib; pathlib.Path(__file__).resolve().with_name('table.txt').read_text()"
    )
    (tmp_path / "link").symlink_to(project.folder)
    monkeypatch.setattr("sys.path", list(sys.path))
    assert (
        f"{tmp_path}/link/table.txt"
        in kernel_files.load_traced(None, [f"{tmp_path}/link/linked.py"])[1].files([]).contents
    )


def test_each_local_worker_is_shown_one_gpu(project, monkeypatch):
    listing = "GPU 0: H100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n  MIG 3g Device 0: (UUID: MIG-c)"
    project.write("bin/nvidia-smi", f"#!/bin/sh\necho '{listing}'\n").chmod(0o755)
    for node, simds in enumerate([0, 1216, 1216]):
        project.write(f"nodes/{node}/properties", f"cpu_cores_count 0\nsimd_count {simds}\n")
    monkeypatch.setenv("PATH", str(project.folder / "bin"))
    monkeypatch.setattr(gpus, "_AMD_NODES", f"{project.folder}/nodes/*/properties")
    for name in "CUDA", "HIP", "ROCR":
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    shares = [list(each.values()) for each in gpus.gpu_shares(3)]
    assert shares == [["GPU-a", "0"], ["MIG-c", "1"], ["GPU-a", "0"]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert gpus.gpu_shares(2) == [{"CUDA_VISIBLE_DEVICES": "5"}, {"CUDA_VISIBLE_DEVICES": "2"}]


def test_without_dask_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(tw.Error, match=r"pip install.*dask"), cluster.started(1):
        pass


GIVEN_UP = Done(Failure("That will do."))


def played(kernel, problems, answers):
    """Tune on one worker that gives these answers in turn. Returns its assignments, and the outcomes."""
    declaration = kernel._declaration
    kind = Kind(host_device().key, declaration.build, declaration.space)
    tasks = [(rank, Task(kernel, {"n": n})) for rank, n in enumerate(problems)]
    assignments, outcomes, answers = [], {}, list(answers)

    async def ask(batch):
        assignments.append(pickle.loads(packed(batch[0])))
        return [answers.pop(0)]

    async def play():
        pool = Pool(asyncio.Event())
        pool.workers = 1
        campaign = Campaign(0, kind, tasks, ClientDatabases(declaration, again=False), pool)
        searches = asyncio.gather(*campaign.coroutines(outcomes.__setitem__))
        while answers:
            await asyncio.sleep(0)
            await pool.serve(ask)
        await searches

    asyncio.run(play())
    return assignments, outcomes


def test_a_problem_that_keeps_losing_workers_is_given_up_and_sigkill_is_blamed_only_the_second_time():
    lost, killed = Death("its worker was lost"), Death("Killed", -signal.SIGKILL, "a config")
    assignments, outcomes = played(pacer(), [1, 2], [lost] * 3 + [killed] * 2 + [GIVEN_UP])
    assert [each.problem["n"] for each in assignments] == [1, 1, 1, 2, 2, 2]
    assert "its worker was lost" in outcomes[0].reason
    assert [[status for status, _ in each.blamed.values()] for each in assignments[3:]] == [
        [],
        [],
        ["starved"],
    ]


def test_an_assignment_brings_the_closest_searches():
    kernel = tw.Kernel("k", tw.Python(lambda n, V: n), space=tw.Space({"V": range(50)}), key=["n"], budget=3)
    for n in 2 ** np.arange(10):
        kernel(int(n))
    [assignment], _ = played(kernel, [500], [GIVEN_UP])
    _, *priors = map(pickle.loads, assignment.known)
    assert [(each[0].problem["n"], len(each[1:])) for each in priors] == [(512 >> at, 3) for at in range(8)]
