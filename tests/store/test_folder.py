import errno
import os
import random
import subprocess
import sys
import warnings

import pytest
from databases import DEVICE, decided, held, measured, snapshot, spelt

from tunewell.catalog.open import open_database
from tunewell.catalog.validation import validate_database
from tunewell.core.errors import NewerFormat, TunewellWarning
from tunewell.store.eviction import finished, trim_folder
from tunewell.store.folder import MARKER, FolderStore

DAMAGE = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "extended": lambda data: data + b"\n",
    "flipped": lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
}


def filled(path, problems=(1, 2)):
    store = FolderStore(path)
    for n in problems:
        store.add([measured(n)])
        store.publish(decided(n))
    return store


def files(path):
    return sorted(each for each in path.rglob("*") if each.is_file())


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", range(5))
def test_damage_is_a_miss_with_one_warning(tmp_path, damage, victim):
    store = filled(tmp_path)
    whole = held(store)
    path = files(tmp_path)[victim]
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    survivors = 4 if path.name == MARKER else 3

    before = snapshot(tmp_path)
    with pytest.warns(TunewellWarning, match=path.name) as warned:
        assert len(held(open_database(tmp_path))) == len(held(open_database(tmp_path))) == survivors
    assert len(warned) == 1
    assert [str(path) in fault for fault in validate_database(tmp_path).faults] == [True]
    assert snapshot(tmp_path) == before

    with pytest.warns(TunewellWarning, match=path.name) as warned:
        assert len(held(store)) == survivors
        assert held(filled(tmp_path)) == whole
    assert len(warned) == 1
    assert validate_database(tmp_path).faults == []


def test_a_write_repairs_damage_that_nobody_has_read(tmp_path):
    whole = held(filled(tmp_path))
    for _ in range(3):
        for path in tmp_path.rglob("*.jsonl"):
            path.write_bytes(b"x")
        with warnings.catch_warnings(action="ignore"):
            assert held(filled(tmp_path)) == whole
    assert len(files(tmp_path)) == 5 + 2  # One set aside for each problem, however often.


def test_a_newer_file_is_never_replaced(tmp_path):
    store = filled(tmp_path, [1])
    (path,) = tmp_path.rglob("decision-*")
    path.write_bytes(newer := path.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with pytest.warns(TunewellWarning, match="Upgrade"):
        assert list(store.decisions()) == []
    assert store.publish(decided(block=2), supersede=True) == decided(block=2)
    assert path.read_bytes() == newer


def test_a_newer_folder_is_left_alone(tmp_path):
    store = filled(tmp_path)
    (tmp_path / MARKER).write_bytes(
        (tmp_path / MARKER).read_bytes().replace(b'"version": 1', b'"version": 2')
    )
    before = snapshot(tmp_path)
    for action in (
        lambda: held(store),
        lambda: store.add([measured(3)]),
        lambda: finished(trim_folder(tmp_path, 0, [])),
    ):
        with pytest.raises(NewerFormat):
            action()
    assert snapshot(tmp_path) == before


def test_a_search_leaves_few_files(tmp_path):
    store = FolderStore(tmp_path)
    for block in range(50):
        store.add([measured(block=block)])
    assert [each.config["BLOCK"] for each in store.measurements()] == list(range(50))
    assert len(files(tmp_path)) == 2


def test_any_name_is_safe_on_any_disk(tmp_path):
    names = ["k", "K", "..", ".", "a/b", "a_b", "-rf", "é" * 300, "\0", ""]
    store = FolderStore(tmp_path / "store")
    for name in names:
        store.publish(decided(kernel=name, device=name))
    assert sorted(each.kernel for each in store.decisions()) == sorted(names)
    assert len({path.name.lower() for path in (store.path / "results").iterdir()}) == len(names)
    assert list(tmp_path.iterdir()) == [store.path]


@pytest.mark.parametrize("number", [errno.ESTALE, errno.ENOENT, errno.EBUSY])
def test_a_network_mount_may_fail_read_back_and_clean_up(tmp_path, monkeypatch, number):
    rng = random.Random(number)

    def unreliable(real):
        def call(*arguments, **named):
            if rng.random() < 0.3:
                raise OSError(number, os.strerror(number))
            return real(*arguments, **named)

        return call

    store = FolderStore(tmp_path)
    with monkeypatch.context() as patch:
        for name in "open", "unlink":
            patch.setattr(os, name, unreliable(getattr(os, name)))
        for block in range(20):
            store.add([measured(block=block)])
            assert store.publish(decided(block=block)) == decided(block=0)
    assert held(store) == spelt([decided(block=0), *(measured(block=block) for block in range(20))])


def test_trim_drops_leftovers_then_old_measurements_then_decisions(tmp_path):
    store = filled(tmp_path, [1, 2, 3])
    for path in tmp_path.rglob("*.jsonl"):
        age = int(path.read_bytes().split(b'"n":')[1][:1])
        os.utime(path, (age, age))
    (path.parent / ".x.partial").write_bytes(b"x")
    (tmp_path / "binaries").mkdir()
    (tmp_path / "binaries" / "a.so").write_bytes(b"x" * 100_000)

    def on_disk():
        paths = [tmp_path / MARKER, *tmp_path.glob("results"), *tmp_path.glob("results/**/*")]
        return sum(each.stat().st_blocks * 512 for each in paths)

    assert finished(trim_folder(tmp_path, 1 << 30, [])) == on_disk()
    left = []
    while held(store):
        assert finished(trim_folder(tmp_path, on_disk() - 1, [])) == on_disk()
        left.append(
            [sorted(each.problem["n"] for each in read()) for read in (store.measurements, store.decisions)]
        )
    every = [1, 2, 3]
    assert left == [
        [every, every],
        [[2, 3], every],
        [[3], every],
        [[], every],
        [[], [2, 3]],
        [[], [3]],
        [[], []],
    ]
    assert files(tmp_path) == [tmp_path / "binaries" / "a.so", tmp_path / MARKER]


def test_a_look_up_imports_little(tmp_path):
    filled(tmp_path)
    program = f"""if True:
        import sys, pathlib, json, hashlib, typing
        before = set(sys.modules)
        from tunewell.catalog.open import open_database, open_store
        for opener in open_store, open_database:
            assert list(opener({str(tmp_path)!r}).decisions("saxpy", {DEVICE!r}, {{"n": 1}}))
        print(*set(sys.modules) - before)
    """
    imported = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout
    assert not {"sqlite3", "csv", "gzip", "zipfile", "tempfile", "shutil", "dataclasses"} & set(
        imported.split()
    )
