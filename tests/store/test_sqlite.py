"""A SQLite database's checksums, its migration, and WAL mode."""

import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from databases import DEVICE, content, decided, measured, sample, spelt, tunewell, written

from tunewell.catalog.open import open_database, open_store
from tunewell.catalog.validation import validate_database
from tunewell.core.errors import FormatError, NewerFormat
from tunewell.store import sqlite, sqlite_cursor, sqlite_tables

FILES = Path(__file__).parents[1] / "files"


def execute(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def copied(name, folder):
    return Path(shutil.copyfile(FILES / name, folder / "a.db"))


def test_no_flipped_bit_changes_or_hides_a_record(tmp_path):
    path, rng, refused = copied("version2.db", tmp_path), random.Random(0), 0
    data, whole = path.read_bytes(), spelt(sample())
    own = set(spelt(each for each in sample() if each.problem == {"n": 1024}))
    with open(path, "r+b", buffering=0) as file:
        for at in rng.sample([at for at, byte in enumerate(data) if byte], 600):
            os.pwrite(file.fileno(), bytes([data[at] ^ 1 << rng.randrange(8)]), at)
            try:
                assert set(spelt(open_database(path).decisions("saxpy", DEVICE, {"n": 1024}))) <= own
                assert content(path) == whole
            except FormatError:
                refused += 1
            os.pwrite(file.fileno(), data[at : at + 1], at)
    assert 100 < refused < 600


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("version1.db", "UPDATE documents SET json = replace(json, ':256', ':356')"),
        ("version1.db", "UPDATE problems SET json = replace(json, '4096', '4097')"),
        ("version2.db", "UPDATE documents SET json = replace(json, ':256', ':356')"),
        ("version2.db", "UPDATE documents SET json = replace(json, 'r1', 'r3')"),
        ("version2.db", "UPDATE decisions SET config_id = 1 WHERE time_ms IS NULL"),
        ("version2.db", "UPDATE decisions SET notes = replace(notes, '32', '22')"),
        ("version2.db", "UPDATE measurements SET status = 'ok'"),
        ("version2.db", "UPDATE measurements SET time_ms = time_ms / 2"),
        ("version2.db", "UPDATE cases SET kernel = 'saxpx' WHERE id = 1"),
    ],
)
def test_every_verb_refuses_a_changed_row(tmp_path, name, change):
    execute(path := copied(name, tmp_path), change)
    before, out = path.read_bytes(), tmp_path / "out.json"
    ran = tunewell("validate", path)
    assert ran.status == 1 and "does not match its checksum" in ran.err
    for words in ["merge", "-o", out], ["convert", out], ["diff", path], ["prune", "--older-than", "1s"]:
        ran = tunewell(words[0], path, *words[1:])
        assert ran.status == 2 and f"{path}: " in ran.err
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_row_that_its_index_hides_is_missed_by_no_merge(tmp_path):
    path = copied("version2.db", tmp_path)
    [(page,)] = execute(path, "SELECT rootpage FROM sqlite_schema WHERE name = 'measurements_once'")
    data = bytearray(path.read_bytes())
    data[4096 * (page - 1) + 4] ^= 2  # The page's count of rows, from 6 to 4.
    path.write_bytes(data)
    assert tunewell("merge", path, "-o", tmp_path / "out.json").status == 2


def test_rows_that_are_deleted_during_a_reading_are_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_cursor, "_CASES_AT_ONCE", 2)
    reading = open_database(path := written(tmp_path / "a.db", map(decided, range(6)))).decisions()
    next(reading)
    open_store(path).retain(lambda each: each.problem["n"] % 2)
    assert [each.problem["n"] for each in reading] == [1, 3, 5]


def test_numbers_that_sqlite_respells_keep_their_checksum(tmp_path):
    records = [measured(1, time_ms=2.0, spread_ms=-0.0), measured(2.0, 2.0, 1e22), decided(1e22, run="a\0é")]
    assert len(content(written(tmp_path / "a.db", records))) == 3


def test_more_documents_than_a_writer_remembers(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_tables, "_MOST_REMEMBERED", 3)
    records = [measured(n, block) for n in range(5) for block in range(5)]
    assert content(written(tmp_path / "a.db", records * 2)) == spelt(records)


@pytest.mark.parametrize("has_locks", [True, False])
def test_the_first_write_migrates_version_1_even_under_a_reader(tmp_path, monkeypatch, has_locks):
    monkeypatch.setattr(sqlite_cursor, "_CASES_AT_ONCE", 1)
    monkeypatch.setattr(sqlite, "_locks_work", lambda path: has_locks)
    path = copied("version1.db", tmp_path)
    first = next(reading := open_store(path).measurements())
    assert path.read_bytes() == (FILES / "version1.db").read_bytes()
    open_store(path).publish(decided(9))
    assert spelt([first, *reading]) == spelt(sample()[:6])
    assert (execute(path, "PRAGMA user_version"), validate_database(path).faults) == ([(2,)], [])
    assert content(path) == spelt([*sample(), decided(9)])
    execute(path, "UPDATE decisions SET time_ms = 0.25 WHERE rowid = 1")
    assert "checksum" in validate_database(path).faults[0]


@pytest.mark.parametrize(("old", "new"), [(b":256", b":356"), (b"Z", b"X")], ids=["config", "date"])
def test_a_damaged_version_1_is_not_given_checksums(tmp_path, old, new):
    path = copied("version1.db", tmp_path)
    path.write_bytes(damaged := new.join(path.read_bytes().rsplit(old, 1)))
    with pytest.raises(FormatError):
        open_store(path).add([measured(9)])
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], damaged)


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_cursor, "_CASES_AT_ONCE", 50)
    execute(path := written(tmp_path / "a.db", map(decided, range(300))), "PRAGMA journal_mode = WAL")
    return path


def test_in_wal_mode_writes_between_batches_hide_no_row(logged):
    found = []
    for each in open_database(logged).decisions("saxpy"):
        found.append(each.problem["n"])
        if len(found) == 1:
            open_store(logged).add(measured(n, n) for n in range(300, 900))
            open_store(logged).retain(lambda each: each.problem["n"] != 0)
    assert found == list(range(300))


def test_in_wal_mode_a_batch_that_a_writer_disturbed_is_read_again(logged, monkeypatch):
    def write_first(*arguments):
        monkeypatch.undo()
        subprocess.run(
            [sys.executable, "-c", program, logged, "DELETE FROM decisions WHERE rowid > 7"], check=True
        )
        return sqlite_cursor.case_checksum(*arguments)

    program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"
    monkeypatch.setattr(sqlite_cursor, "case_checksum", write_first)
    assert len(list(open_database(logged).decisions("saxpy"))) == 7


def test_in_wal_mode_a_replaced_file_is_not_read_as_the_rest_of_the_old_one(logged):
    next(reading := open_database(logged).decisions())
    written(logged, [decided()])
    with pytest.raises(OSError, match="replaced"):
        list(reading)


def test_a_newer_version_that_is_only_in_the_log_is_refused(logged):
    with contextlib.closing(sqlite3.connect(logged, isolation_level=None)) as connection:
        connection.execute("PRAGMA user_version = 99")
        for action in lambda: content(logged), lambda: open_store(logged).add([measured()]):
            with pytest.raises(NewerFormat):
                action()
