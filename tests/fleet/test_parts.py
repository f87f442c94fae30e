"""What needs no cluster."""

import os
import signal
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import pacer

import tunewell as tw
from tunewell.fleet import cluster, gpus, kernel_files
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.messages import Kind, packed, unpacked, whole_frames
from tunewell.fleet.problem_queue import ProblemQueue
from tunewell.runtime.offline import Task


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
    names = {os.path.basename(each) for each in loaded.files([]).contents}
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


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.binary(max_size=20), max_size=4), st.integers(0, 200))
def test_output_that_is_cut_anywhere_gives_its_whole_messages(messages, cut):
    frames = list(map(packed, messages))
    count = sum(len(b"".join(frames[: at + 1])) <= cut for at in range(len(frames)))
    whole = whole_frames(b"".join(frames)[:cut])
    assert (whole, list(unpacked(whole))) == (b"".join(frames[:count]), messages[:count])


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


def test_without_dask_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(tw.Error, match=r"tunewell\[cluster\]"), cluster.started(1):
        pass


def queue_of(kernel, problems, outcomes):
    declaration = kernel._declaration
    kind = Kind(declaration.solvers[0].program.place().device.key, declaration.build, declaration.space)
    tasks = [(rank, Task(kernel, {"n": n})) for rank, n in enumerate(problems)]
    return ProblemQueue(0, kind, tasks, ClientDatabases(declaration, again=False), outcomes.__setitem__)


def test_a_problem_that_keeps_losing_workers_is_given_up_and_sigkill_is_blamed_only_the_second_time():
    queue = queue_of(pacer(), [1, 2], outcomes := {})
    for _ in range(3):
        queue.died(queue.take()[0], None)
    assert list(outcomes) == [0] and "its worker was lost" in outcomes[0].reason
    fatal = []
    for _ in range(3):
        piece, assignment = queue.take()
        fatal.append([status for status, _ in assignment.fatal.values()])
        queue.died(piece, -signal.SIGKILL, "a config")
    assert fatal == [[], [], ["starved"]]


def test_an_assignment_brings_the_closest_searches():
    kernel = tw.Kernel("k", tw.Python(lambda n, V: n), space=tw.Space({"V": range(50)}), key=["n"], budget=3)
    for n in 2 ** np.arange(10):
        kernel(int(n))
    queue = queue_of(kernel, [500], {})
    _, *priors = unpacked(b"".join(queue.take()[1].known))
    assert [(each[0].problem["n"], len(each[1:])) for each in priors] == [(512 >> at, 3) for at in range(8)]
