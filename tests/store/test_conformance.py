"""What every store does. A new one joins by a line in `STORES`."""

import fcntl
import os
import signal
import threading
import time
import traceback

import pytest
from databases import BUILD, DEVICE, decided, held, measured, sample, snapshot, spelt

from tunewell.catalog.open import open_database
from tunewell.catalog.validation import validate_database
from tunewell.core.errors import Error
from tunewell.core.records import Measurement
from tunewell.store.folder import FolderStore
from tunewell.store.json_file import JsonStore
from tunewell.store.memory import MemoryStore
from tunewell.store.sqlite import SqliteStore

STORES = {"memory": MemoryStore, "folder": FolderStore, "store.json": JsonStore, "store.db": SqliteStore}
on_disk = pytest.mark.parametrize("store", list(STORES)[1:], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    return STORES[request.param](tmp_path / "a ?#% b" / request.param)


def again(store):
    return type(store)(store.path)


def forked(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def succeeded(pids):
    return [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)


def test_nothing_is_made_before_the_first_write(store, tmp_path):
    store.add([])
    assert held(store) == []
    assert list(store.decisions("saxpy", DEVICE, {"n": 1})) == []
    assert list(tmp_path.iterdir()) == []


def test_every_field_comes_back(store):
    store.add(each for each in sample() if isinstance(each, Measurement))
    for each in sample():
        if not isinstance(each, Measurement):
            assert store.publish(each) == each
    assert held(store) == spelt(sample())


def test_filters(store):
    keys = [(kernel, device, n) for kernel in ("a", "A", "") for device in ("../x", "") for n in (1, 2)]
    store.add(measured(n, kernel=kernel, device=device) for kernel, device, n in keys)
    for kernel, device, n in keys:
        store.publish(decided(n, kernel=kernel, device=device))
    for read in store.decisions, store.measurements:
        for wanted in [
            (k, d, n) for k in (None, "a", "", "b") for d in (None, "../x", "") for n in (None, 2, 3)
        ]:
            expected = [key for key in keys if all(w in (None, k) for w, k in zip(wanted, key, strict=True))]
            found = read(*wanted[:2], wanted[2] and {"n": wanted[2]})
            assert sorted((each.kernel, each.device, each.problem["n"]) for each in found) == sorted(expected)


def test_problems_match_in_any_spelling(store):
    store.publish(decided(problem={"m": 2, "x": (3, 4)}))
    assert len(list(store.decisions("saxpy", DEVICE, {"x": [3.0, 4], "m": 2.0}))) == 1
    assert list(store.decisions("saxpy", DEVICE, {"x": [3, 4], "m": "2"})) == []
    assert list(store.decisions("saxpy", DEVICE, {})) == []


def test_identical_measurements_are_kept_once(store):
    failed = measured(time_ms=None, status="crash")
    store.add([measured(), measured(), failed])
    store.add([failed, measured(block=True), measured(block=1), measured(run="other")])
    assert held(store) == spelt(
        [measured(), failed, measured(block=True), measured(block=1), measured(run="other")]
    )


def test_the_first_decision_stands_until_superseded(store):
    store.publish(decided(block=1))
    assert store.publish(decided(block=2)).config == {"BLOCK": 1}
    assert store.publish(decided(block=True), supersede=True).config["BLOCK"] is True
    others = [decided(block=4, space="wider"), decided(block=5, build=BUILD._replace(toolchain="new"))]
    assert [store.publish(each) for each in others] == others
    assert held(store) == spelt([decided(block=True), *others])


def test_a_caller_may_reuse_its_dicts(store):
    decision = decided()
    store.publish(decision)
    decision.config["BLOCK"] = 1
    assert held(store) == spelt([decided()])


@pytest.mark.parametrize(
    "fields", [{"time_ms": 0}, {"time_ms": float("nan")}, {"time_ms": -1}, {"status": "pending"}]
)
def test_what_could_not_be_read_is_not_written(store, fields):
    with pytest.raises(Error, match="cannot be stored"):
        store.add([measured(2), measured(**fields)])
    assert held(store) == []


def test_retain(store):
    store.add([measured(1), measured(1, 128), measured(2)])
    store.publish(decided(1))
    store.publish(decided(2))
    store.retain(lambda each: each.problem == {"n": 1} and each.config == {"BLOCK": 64})
    assert held(store) == spelt([measured(1), decided(1)])


def test_threads_agree(store):
    winners = []

    def work(number):
        store.add([measured(block=number)])
        winners.append(store.publish(decided(block=number)).config["BLOCK"])

    threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 8
    assert held(store) == spelt([decided(block=winners[0]), *(measured(block=number) for number in range(8))])
    assert set(winners) == {winners[0]}


@on_disk
def test_another_writer_is_seen_at_once(store):
    for block in range(10, 30):
        again(store).publish(decided(block=block), supersede=True)
        assert [each.config for each in store.decisions()] == [{"BLOCK": block}]


def refuse_lock(*_):
    raise OSError(37, "No locks available")


@on_disk
@pytest.mark.parametrize("lock", [None, refuse_lock, lambda *_: 0], ids=["locks", "failing", "idle"])
def test_sixteen_processes_lose_nothing(store, tmp_path, lock):
    def work(number):
        for name in ("flock", "lockf", "fcntl") if lock else ():
            setattr(fcntl, name, lock)
        for step in range(3):
            store.add([measured(0, 100 * number + step)])
            assert measured(0, 100 * number + step) in store.measurements("saxpy", DEVICE, {"n": 0})
        store.publish(decided(number))
        (tmp_path / f"adopted{number}").write_text(str(store.publish(decided(0, number)).config["BLOCK"]))

    assert succeeded([forked(work, number) for number in range(1, 17)])
    (adopted,) = {int(path.read_text()) for path in tmp_path.glob("adopted*")}
    expected = [measured(0, 100 * number + step) for number in range(1, 17) for step in range(3)]
    assert held(store) == spelt([*expected, decided(0, adopted), *map(decided, range(1, 17))])
    assert [path.name for path in store.path.parent.iterdir()] == [store.path.name]


@on_disk
def test_kill_loses_no_finished_decision(store, tmp_path):
    def work(first, pipe):
        for n in range(first, first + 10_000):
            store.add([measured(n, block) for block in range(5)])
            store.publish(decided(n))
            os.write(pipe, b"%d " % n)

    finished = []
    for attempt in range(6):
        reader, writer = os.pipe()
        pid = forked(work, attempt * 10_000, writer)
        os.close(writer)
        with open(reader, "rb") as pipe:
            pipe.peek(1)
            time.sleep(0.0037 * attempt)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            finished += map(int, pipe.read().split())
        before = snapshot(tmp_path)
        assert {each.problem["n"] for each in open_database(store.path).decisions()} >= set(finished)
        assert validate_database(store.path).faults == []
        assert snapshot(tmp_path) == before
    assert len(finished) >= 6


@on_disk
def test_pruning_beside_writers_loses_nothing_else(store):
    def write(number):
        for step in range(12):
            store.add([measured(step % 2, 100 * number + step), measured(step % 2, step, run="old")])

    store.add([measured(run="old")])
    pids = [forked(write, number) for number in range(4)]
    for _ in range(8):
        store.retain(lambda each: each.run != "old")
    assert succeeded(pids)
    store.retain(lambda each: each.run != "old")
    assert held(store) == spelt(
        measured(step % 2, 100 * number + step) for number in range(4) for step in range(12)
    )


@on_disk
def test_a_child_forked_while_a_thread_writes_can_write(store):
    stop = threading.Event()

    def keep_writing():
        while not stop.wait(0.002):
            store.publish(decided(0), supersede=True)

    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        assert succeeded([forked(store.publish, decided(n)) for n in range(1, 5)])
    finally:
        stop.set()
        thread.join()
    assert {each.problem["n"] for each in store.decisions()} >= {1, 2, 3, 4}
