import ctypes
import os
import subprocess
import sys

import pytest
from databases import BUILD, content, decided, measured, snapshot, spelt, tunewell, written

from tunewell.catalog.open import open_database
from tunewell.core.records import timestamp

NAMES = ["a", "a.json", "a.db", "a.csv.gz"]
LONG_AGO = "2001-01-01T00:00:00.000Z"
OLD_BUILD = BUILD._replace(toolchain="feedbeef" * 4)
OLD = [measured(taken=LONG_AGO, build=OLD_BUILD), decided(taken=LONG_AGO, build=OLD_BUILD)]
KEPT = [measured(taken=timestamp()), decided(taken=timestamp()), measured(2, taken="")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("words", [["--older-than", "30d"], ["--build", "feedbe"], ["--old-builds"]], ids=str)
def test_by_age_or_build(tmp_path, name, words):
    path = written(tmp_path / name, OLD + KEPT)
    before = snapshot(tmp_path)
    assert tunewell("prune", path, *words, "--dry-run").out.startswith(
        "Would drop 1 decision and 1 measurement "
    )
    assert tunewell("prune", path, *words, "--kernel", "other").status == 0
    assert snapshot(tmp_path) == before
    assert tunewell("prune", path, *words, "--keep-decisions").status == 0
    assert content(path) == spelt([OLD[1], *KEPT])
    assert tunewell("prune", path, *words).status == 0
    assert content(path) == spelt(KEPT)


@pytest.mark.parametrize("name", ["a.json", "a.db", "a.csv"])
def test_by_size_the_oldest_measurements_go_first(tmp_path, name):
    records = [measured(n % 3, n, taken=f"{2000 + n}-01-01") for n in range(2000)]
    path = written(tmp_path / name, [*records, decided(taken=LONG_AGO)])
    limit = path.stat().st_size // 2
    assert tunewell("prune", path, "--max-size", str(limit)).status == 0
    assert limit * 0.7 < path.stat().st_size <= limit
    left = len(list(open_database(path).measurements()))
    assert content(path) == spelt([*records[-left:], decided(taken=LONG_AGO)])


def test_a_home_by_size_gives_up_binaries_first(tmp_path):
    written(tmp_path, [*(measured(block=block) for block in range(1000)), decided()])
    whole = content(tmp_path)
    (binary := tmp_path / "binaries" / "a.so").parent.mkdir()
    binary.write_bytes(b"x" * 2_000_000)
    assert tunewell("prune", tmp_path, "--max-size", "1MiB").status == 0
    assert (binary.exists(), content(tmp_path)) == (False, whole)
    assert tunewell("prune", tmp_path, "--max-size", "100kB").status == 0
    assert content(tmp_path) == spelt([decided()])


def test_a_damaged_file_is_reported_and_stays(tmp_path):
    written(tmp_path, OLD)
    (damaged := next(tmp_path.rglob("decision-*"))).write_text("x")
    ran = tunewell("prune", tmp_path, "--older-than", "1y")
    assert ran.err.count(damaged.name) == 1
    assert list(tmp_path.rglob("*.jsonl")) == [damaged]


@pytest.mark.parametrize(
    "words",
    [[], ["--older-than", "3m"], ["--build", ""], ["--max-size", "1"], ["--max-size", "1G", "--dry-run"]],
    ids=str,
)
def test_a_doubtful_request_drops_nothing(tmp_path, words):
    path = written(tmp_path / "a.db", OLD)
    assert tunewell("prune", path, *words).status == 2
    assert content(path) == spelt(OLD)


def as_a_user(*words):
    """Root ignores permissions, so the child gives up that right: PR_CAPBSET_DROP of CAP_DAC_OVERRIDE."""
    return subprocess.run(
        [sys.executable, "-m", "tunewell", *words],
        capture_output=True,
        text=True,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(24, 1, 0, 0, 0),
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("words", [["--older-than", "1d"], ["--max-size", "60kB"]], ids=str)
def test_what_cannot_be_deleted_is_not_said_to_be_dropped(tmp_path, name, words):
    many = [measured(block=os.urandom(4000).hex(), taken=LONG_AGO) for _ in range(20)]
    whole = content(path := written(tmp_path / name, [*OLD, *many]))
    for each in tmp_path, *tmp_path.rglob("*"):
        each.chmod(0o555)
    ran = as_a_user("prune", path, *words)
    assert (ran.returncode, ran.stdout, content(path)) == (2, "", whole)
    assert str(path) in ran.stderr and ("Permission denied" in ran.stderr or "read-only" in ran.stderr)


def test_one_locked_folder_does_not_keep_the_others_records(tmp_path):
    written(tmp_path, [decided(n, taken=LONG_AGO) for n in range(3)])
    min(tmp_path.rglob("decision-*")).parent.chmod(0o555)
    assert "still holds 1 of the records" in as_a_user("prune", tmp_path, "--older-than", "1d").stderr
    assert len(content(tmp_path)) == 1


def test_a_binary_that_cannot_be_deleted_costs_no_decision(tmp_path):
    written(tmp_path, [decided()])
    (binary := tmp_path / "binaries" / "a.so").parent.mkdir()
    binary.write_bytes(b"x" * 2_000_000)
    binary.parent.chmod(0o555)
    ran = as_a_user("prune", tmp_path, "--max-size", "1MiB")
    assert (ran.returncode, content(tmp_path)) == (2, spelt([decided()]))
    assert "still takes 2," in ran.stderr and f"{binary}: Permission denied" in ran.stderr
