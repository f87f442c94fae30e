"""Records, and ways to compare them, for the tests of stores, formats and their verbs."""

import contextlib
import io
import itertools
import os
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st

from tunewell.catalog.open import open_database
from tunewell.catalog.output import OutputDatabase
from tunewell.core.records import STATUSES, Build, Measurement, StoredDecision
from tunewell.store.identity import identity

BUILD = Build("5" * 32, "0123e456" * 4, "abcdef01" * 4)
DEVICE = "cpu-epyc_9654-x86_64-64GiB-16u"
WHEN = "2026-01-31T09:30:00.250Z"
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def measured(n=1, block=64, time_ms=1.0, **fields):
    usual = Measurement("saxpy", DEVICE, BUILD, {"n": n}, {"BLOCK": block}, "ok", time_ms, taken=WHEN)
    return usual._replace(**fields)


def decided(n=1, block=64, time_ms=1.0, **fields):
    usual = StoredDecision("saxpy", DEVICE, BUILD, "space", {"n": n}, {"BLOCK": block}, time_ms, taken=WHEN)
    return usual._replace(**fields)


def sample():
    """One of everything. The files under tests/files hold exactly this, so it must never change."""
    odd = {
        "solver": "Gemm<256, 128>",
        "TILE": [8, 4],
        "INLINE": None,
        "TMA": True,
        "MODE": "007",
        "F": "=1+1",
    }
    notes = {"compiler": "gcc 12.2.0", "rejected": [{"BLOCK": 32}]}
    return [
        measured(1024, 64, 0.25, spread_ms=0.01, arguments={"n": 1000, "a": 2.0}, run="r1"),
        measured(1024, 64, 0.24, spread_ms=0.0, run="r1", notes={"stage": "final"}),
        measured(1024, 32, None, status="wrong_result", run="r1", notes={"why": 'y[3] is "nan",\nnot 2'}),
        measured(2048, 128, 1.125, run="unfinished"),
        measured(kernel="op/é", problem={"x": [64, 32], "x.dtype": "float32"}, config=odd),
        measured(device="", build=Build(), taken=""),
        decided(1024, 64, 0.24, run="r1", taken="2026-01-31T09:30:01.000Z", notes=notes),
        decided(1024, 64, 0.24, run="r1", space="another"),
        decided(kernel="op/é", problem={"x": [64, 32], "x.dtype": "float32"}, config=odd),
        decided(4096, 256, None),
    ]


def spelt(records):
    """Records in a form that ignores their order, and tells True from 1 and 2.0 from 2."""
    return sorted(map(identity, records))


def held(database):
    return spelt(itertools.chain(database.decisions(), database.measurements()))


def content(path):
    return held(open_database(path))


def written(path, records):
    OutputDatabase(path).write(records)
    return path


def snapshot(folder):
    """Every name, content and modification time below a folder."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def tunewell(*arguments):
    from tunewell.cli.main import main

    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(os.fspath, arguments)))
        except SystemExit as end:
            status = end.code or 0
    return Ran(status, out.getvalue(), err.getvalue())


tricky = st.sampled_from(
    [
        *[
            "1",
            "1.0",
            "1,5",
            "1.234",
            "1,234",
            "1 000",
            "-1",
            "1e5",
            "None",
            "TRUE",
            "null",
            "[1]",
            "(1, 2)",
            "{}",
            "=A1",
            "@x",
            "#",
            "nan",
            '"',
            '"a"',
            "a;b",
            "x.y",
        ],
        "",
        " a",
    ]
)
texts = tricky | st.text(max_size=6)
times = st.sampled_from([1.0, 1.234, 2.5]) | st.floats(1e-9, 1e9)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | times
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=2)
mappings = st.dictionaries(st.sampled_from(["n", "N", "status", "a b"]) | texts, values, max_size=3)
_shared = {
    "kernel": texts,
    "device": texts,
    "build": st.builds(Build, texts, texts, texts),
    "problem": mappings,
    "config": mappings,
    "time_ms": st.none() | times,
    "run": texts,
    "taken": texts,
    "notes": mappings,
}
measurements = st.builds(
    Measurement, status=st.sampled_from(STATUSES), spread_ms=st.none() | times, arguments=mappings, **_shared
)
decisions = st.builds(StoredDecision, space=texts, **_shared)
databases = st.builds(
    list.__add__,
    st.lists(measurements, max_size=4, unique_by=identity),
    st.lists(decisions, max_size=3, unique_by=lambda each: each.key),
)
