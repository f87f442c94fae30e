"""What `show` and `--help` print, and how it fits a terminal."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios
from unittest import mock

import pytest
from databases import databases, decided, seeded, tunewell, written
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from tunewell.cli.decisions import as_entries
from tunewell.cli.layout import fitted
from tunewell.cli.listing import listing
from tunewell.cli.main import VERBS
from tunewell.core.records import StoredDecision

KERNEL = "fla.ops.gated_delta_rule.chunk_gated_delta_rule_fwd_kernel"


def like_triton():
    dtypes = {f"{name}_ptr.dtype": "bfloat16" for name in "qkvwghob"}
    for at, length in enumerate([64, 1024, 256]):
        config = {"BLOCK_SIZE_M": 16 << at, "BLOCK_SIZE_N": 128 >> at, "BLOCK_SIZE_K": 32 << at % 2}
        config |= {"num_warps": 2 << at, "num_stages": 2 + at, "num_ctas": 1, "maxnreg": None}
        notes = {"checked": "default", "default": {"config": {}, "time_ms": 3.0}}
        problem = {"T": length, "HEAD_DIM": 128, **dtypes}
        yield decided(kernel=KERNEL, problem=problem, config=config, time_ms=1.0 + at, notes=notes)
    yield decided(1, 8, notes={"checked": "reference"})
    yield decided(2, 16, notes={"checked": "nothing"})
    yield decided(2, 32, device="other")


@pytest.fixture
def database(tmp_path):
    return written(tmp_path / "db.json", list(like_triton()))


@pytest.mark.parametrize("width", [40, 60, 80, 100, 200])
def test_it_fits_groups_and_says_once_what_is_common(database, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    out = tunewell("show", database).out
    assert max(map(len, out.splitlines())) <= width
    joined = "".join(out.split())
    for once in KERNEL, "saxpy", "HEAD_DIM=128", "q_ptr.dtype=bfloat16", "num_ctas=1", "thedefaultconfig":
        assert joined.count(once) == 1
    assert all(text in out for text in ("1024", "3.00x", "1.50x", "num_warps", "on other"))


def test_each_row_says_what_it_was_checked_against_where_they_differ(database):
    lines = [
        " ".join(line.split()) for line in tunewell("show", database, "--kernel", "saxpy").out.splitlines()
    ]
    assert {
        "n=1 BLOCK=8 1 ms the reference",
        "n=2 BLOCK=16 1 ms nothing",
        "n=2 BLOCK=32 1 ms (not recorded)",
    } <= set(lines)


def test_json_has_checked_and_gain(database):
    shown = json.loads(tunewell("show", database, "--json").out)
    assert [(each["checked"], each["gain"]) for each in shown] == [
        *[("default", 3), ("default", 1), ("default", 1.5)],
        *[("reference", None), ("nothing", None), (None, None)],
    ]


@pytest.mark.parametrize("default_ms", [1e300, 10**400])
def test_a_gain_that_overflows_is_unknown(default_ms):
    notes = {"default": {"config": {}, "time_ms": default_ms}}
    assert as_entries([decided(time_ms=1e-300, notes=notes)])[0].figures["gain"] == ""


@pytest.mark.parametrize("verb", ["show", "diff"])
def test_a_real_terminal_sets_the_width(database, tmp_path, verb):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 70))
    others = [written(tmp_path / "b.json", [decided()])] if verb == "diff" else []
    environment = {name: each for name, each in os.environ.items() if name != "COLUMNS"}
    command, out = [sys.executable, "-m", "tunewell", verb, database, *others], b""
    with subprocess.Popen(command, stdout=theirs, env=environment), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while piece := screen.read(4096):
                out += piece
    assert 50 < max(map(len, out.decode().splitlines())) <= 70


@seeded
@given(databases)
def test_any_decisions_fit(records):
    with mock.patch.dict(os.environ, COLUMNS="40"):
        lines = list(listing(as_entries([each for each in records if isinstance(each, StoredDecision)])))
    assert all(cell_len(line) <= 40 and line.isprintable() for line in lines)


@seeded
@given(st.text("ab =,\N{CJK UNIFIED IDEOGRAPH-4E2D}", max_size=200), st.integers(10, 60))
def test_wrapping_loses_nothing(text, width):
    lines = list(fitted([[text]], width))
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert all(cell_len(line) <= width for line in lines)


def test_help_gives_each_description_whole():
    listed = " ".join(tunewell("--help").out.partition("Commands:")[2].split())
    assert "..." not in listed
    for verb in VERBS:
        summary = re.split(r"\n\s*\n", tunewell(verb, "--help").out)[1]
        assert f"{verb} {' '.join(summary.split())}" in listed
