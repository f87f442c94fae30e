"""The two stores that are one file."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys

import pytest
from databases import content, decided, held, measured, sample, snapshot, spelt, written

from tunewell.catalog.open import open_database, open_store
from tunewell.catalog.validation import validate_database
from tunewell.core.errors import FormatError, NewerFormat
from tunewell.store import json_file, sqlite, turns
from tunewell.store.json_file import decode_database, encode_database


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def replace(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def cut(keep):
    return lambda path: path.write_bytes(path.read_bytes()[:keep])


FAULTS = [
    (".json", cut(0), "empty"),
    (".json", cut(500), r"line \d+.*cut short"),
    (".json", lambda path: path.write_text('{"name": "web-app"}'), "not a tunewell database"),
    (".json", lambda path: path.write_text("[" * 100_000), "nested"),
    (".json", replace(b'"version": 1', b'"version": 2'), "Upgrade"),
    (".json", replace(b'"time_ms": 0.24', b'"time_ms": "fast"'), r"line 15, decisions\[1\]: time_ms.*'fast'"),
    (".json", replace(b'"time_ms": 0.24', b'"time_ms": NaN'), "time_ms"),
    (".json", replace(b'"config"', b'"confg"'), "Did you mean 'config'"),
    (".json", replace(b'"BLOCK": 64', b'"BLOCK": ' + b"[" * 40 + b"]" * 40), "nested over 32"),
    (".json", replace(b'"status": "ok"', b'"status": ["ok"]'), r"measurements\[0\]: status"),
    (".json", replace(b"    {\n", b"<<<<<<< HEAD\n    {\n"), "line 5.*merge conflict"),
    (".db", cut(0), "empty"),
    (".db", cut(10), "cut short"),
    (".db", cut(8192), "cut short"),
    (".db", cut(-100), "cut short"),
    (".db", lambda path: execute(path, "PRAGMA application_id = 0"), "not a tunewell database"),
    (".db", lambda path: execute(path, "PRAGMA user_version = 99"), "Upgrade"),
]


@pytest.mark.parametrize(("suffix", "spoil", "cause"), FAULTS)
def test_a_bad_file_is_named_and_never_overwritten(tmp_path, suffix, spoil, cause):
    path = written(tmp_path / f"bad{suffix}", sample())
    spoil(path)
    before = path.read_bytes()
    for action in (
        lambda: content(path),
        lambda: open_store(path).add([measured(9)]),
        lambda: open_store(path).publish(decided(9), supersede=True),
    ):
        with pytest.raises(
            NewerFormat if cause == "Upgrade" else FormatError, match=f"bad{suffix}: .*{cause}"
        ):
            action()
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("UPDATE measurements SET time_ms = 'fast' WHERE rowid = 2", "measurements, row 2: time_ms"),
        ("UPDATE decisions SET notes = '[' WHERE rowid = 1", "decisions, row 1: notes"),
        ("UPDATE problems SET json = '3'", "cases, row 1: its problem"),
        ("DELETE FROM documents", "is missing"),
        ("DROP TABLE cases", "damaged"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, script, cause):
    execute(path := written(tmp_path / "a.db", sample()), script)
    with pytest.raises(FormatError, match=cause):
        content(path)


def test_two_decisions_for_one_key_are_a_fault():
    data = encode_database([decided(block=1), decided(block=2)], [])
    with pytest.raises(FormatError, match=r"decisions\[1\].*BLOCK=2.*decisions\[0\].*BLOCK=1"):
        decode_database(data, "a.json")


def test_json_is_sorted_and_a_change_is_one_line():
    decisions = [decided(n, config={"B": 1, "A": 2}) for n in (64, 1024, 128)]
    data = encode_database(decisions, [measured(2), measured(1)])
    flipped = [each._replace(config={"A": 2, "B": 1}) for each in reversed(decisions)]
    assert encode_database(flipped, [measured(1), measured(2), measured(1)]) == data
    assert [each["problem"]["n"] for each in json.loads(data)["decisions"]] == [64, 128, 1024]
    changed = encode_database([decided(64, 7), *decisions[1:]], [measured(2), measured(1)])
    assert sum(old != new for old, new in zip(data.splitlines(), changed.splitlines(), strict=True)) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_an_editor_saves_it(tmp_path, encoding):
    path = written(tmp_path / "a.json", sample())
    path.write_bytes(path.read_text().replace("\n", "\r\n").replace("\\u00e9", "é").encode(encoding))
    assert content(path) == held(open_store(path)) == spelt(sample())


def test_unchanged_json_is_not_parsed_again(tmp_path, monkeypatch):
    store = open_store(written(tmp_path / "a.json", sample()))
    held(store)
    monkeypatch.setattr(json_file, "JsonText", None)
    store.publish(decided(9))
    assert held(store) == spelt([*sample(), decided(9)])


@pytest.mark.parametrize("name", ["a.json", "a.db"])
def test_a_link_and_permissions_survive_a_write(tmp_path, name):
    real = written(tmp_path / "real" / name, [decided(1)])
    real.chmod(0o640)
    (link := tmp_path / name).symlink_to(real)
    open_store(link).publish(decided(2))
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert content(real) == spelt([decided(1), decided(2)])


@contextlib.contextmanager
def stopped(program, path):
    """A process that ran `program` until it stopped itself."""
    prelude = (
        "import os, signal, sys; path = sys.argv[1]; stop = lambda: os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    with subprocess.Popen([sys.executable, "-c", prelude + program, path]) as child:
        try:
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            yield child
        finally:
            child.kill()


def test_a_stopped_writer_neither_blocks_nor_undoes_others(tmp_path):
    program = """if True:
        from tunewell.catalog.open import open_store
        from tunewell.core.records import Build, StoredDecision
        real = os.fsync
        def first_time(descriptor):
            os.fsync = real
            stop()
        os.fsync = first_time
        open_store(path).publish(StoredDecision("k", "d", Build(), "", {"n": 3}, {}))
    """
    path = written(tmp_path / "a.json", [decided(1)])
    with stopped(program, path) as child:
        open_store(path).publish(decided(2))
        child.send_signal(signal.SIGCONT)
        assert child.wait() == 0
    assert sorted(each.problem["n"] for each in open_database(path).decisions()) == [1, 2, 3]


def test_waiting_for_a_turn_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "MOST_WAIT_SECONDS", 0.1)
    (tmp_path / ".a.json.turn" / "not a ticket").mkdir(parents=True)
    with pytest.raises(TimeoutError, match=r"\.a\.json\.turn"):
        open_store(tmp_path / "a.json").publish(decided())


# The tiny cache makes SQLite change the file itself before the commit.
HALF_A_CHANGE = """if True:
    import sqlite3
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM decisions")
    for number in range(300):
        connection.execute("INSERT INTO documents (digest, json) VALUES (?, ?)", (number, "x" * 3000))
    stop()
"""


def test_sqlite_behind_a_stopped_and_then_killed_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT_SECONDS", 0.1)
    path = written(tmp_path / "a.db", sample())
    with stopped(HALF_A_CHANGE, path):
        assert content(path) == spelt(sample())
        with pytest.raises(TimeoutError, match=r"a\.db"):
            open_store(path).publish(decided(9))
    before = snapshot(tmp_path)
    assert tmp_path / "a.db-journal" in before
    assert content(path) == spelt(sample())
    assert snapshot(tmp_path) == before
    open_store(path).publish(decided(9))
    assert content(path) == spelt([*sample(), decided(9)])


def test_a_dead_writers_journal_does_not_spoil_a_replacement(tmp_path):
    path = written(tmp_path / "a.db", sample())
    with stopped(HALF_A_CHANGE, path):
        pass
    assert content(written(path, [decided(9)])) == spelt([decided(9)])
    assert validate_database(path).faults == []
    assert list(tmp_path.iterdir()) == [path]


def test_reading_in_wal_mode_makes_no_file(tmp_path):
    execute(path := written(tmp_path / "a.db", sample()), "PRAGMA journal_mode = WAL")
    before = snapshot(tmp_path)
    assert content(path) == spelt(sample())
    assert snapshot(tmp_path) == before
    program = "import sqlite3; c = sqlite3.connect(path); c.executescript('DELETE FROM decisions'); stop()"
    with stopped(program, path):
        before = snapshot(tmp_path)
        assert list(open_database(path).decisions()) == []
        assert snapshot(tmp_path) == before


def test_a_long_prune_works_in_several_transactions(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_LONGEST_HOLD_SECONDS", 0)
    monkeypatch.setattr(sqlite, "_BUSY_POLL_SECONDS", 0)
    path = written(tmp_path / "a.db", map(decided, range(2000)))
    open_store(path).retain(lambda each: each.problem["n"] % 2)
    assert content(path) == spelt(map(decided, range(1, 2000, 2)))
    assert validate_database(path).faults == []


def test_a_paused_reader_does_not_hold_up_a_writer(tmp_path):
    path = written(tmp_path / "a.db", map(decided, range(2000)))
    reading = open_database(path).decisions()
    next(reading)
    open_store(path).publish(decided(-1))
    assert len(list(reading)) == 2000


NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
int answer(int descriptor, int command, void *argument) {
    if (command == F_GETLK) ((struct flock *)argument)->l_type = F_UNLCK;
    else if (command != F_SETLK && command != F_SETLKW && command != F_OFD_SETLK)
        return syscall(SYS_fcntl, descriptor, command, argument);
    errno = ENOLCK;
    return RESULT;
}
__asm__(".globl fcntl, fcntl64; .set fcntl, answer; .set fcntl64, answer");
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.parametrize("result", [0, -1], ids=["idle", "failing"])
def test_sqlite_where_its_own_locks_do_not_work(tmp_path, result):
    library = tmp_path / "no_locks.so"
    command = ["cc", "-shared", "-fPIC", f"-DRESULT={result}", "-xc", "-", "-o", library]
    subprocess.run(command, input=NO_LOCKS.encode(), check=True)
    program = """if True:
        import os, sys
        from tunewell.catalog.open import open_store
        from tunewell.core.records import Build, StoredDecision
        store = open_store(sys.argv[1])
        for worker in range(8):
            if not os.fork():
                for step in range(3):
                    store.publish(last := StoredDecision("k", "d", Build(), "", {"n": 3 * worker + step}, {}))
                os._exit(last not in store.decisions())
        sys.exit(any(os.wait()[1] for _ in range(8)))
    """
    environment = os.environ | {"LD_PRELOAD": str(library)}
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.db"], env=environment, check=True)
    assert sorted(each.problem["n"] for each in open_database(tmp_path / "a.db").decisions()) == list(
        range(24)
    )
