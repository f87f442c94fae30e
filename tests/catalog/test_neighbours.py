"""The nearest decisions, whichever kind of database holds them."""

import contextlib
import pickle
import sqlite3

import pytest
from databases import BUILD, DEVICE, decided, written

from tunewell.catalog.layers import Catalog, Layer
from tunewell.catalog.open import open_store
from tunewell.core.errors import TunewellWarning
from tunewell.core.options import Options
from tunewell.fleet.remote_store import RemoteStore
from tunewell.lookup.neighbours import Neighbourhood
from tunewell.store import sqlite_cursor

OLDER = BUILD._replace(source="older")
DECISIONS = [
    decided(100, 1, build=OLDER, taken="2030-01-01T00:00:00.000Z", notes={"rejected": [{"BLOCK": 8}]}),
    decided(100, 2),
    decided(400, 3, notes={"rejected": [{"BLOCK": 9}]}),
    decided(1000, 4, kernel=""),
    decided(128, 5, device="another"),
    decided(128, 6, kernel="another"),
]


def around(path, home):
    return Neighbourhood(Catalog(Options(home=home, databases=(path,)), (), ()), "saxpy", DEVICE, BUILD)


def blocks(neighbourhood, n):
    return [each.decision.config["BLOCK"] for own in neighbourhood.by_device({"n": n}) for each in own]


@pytest.mark.parametrize("name", ["a.db", "a.json", "a"])
def test_every_store_gives_the_same_order_and_the_same_rejected_configs(tmp_path, home, name):
    neighbourhood = around(written(tmp_path / name, DECISIONS), home)
    assert blocks(neighbourhood, 128) == [2, 1, 3, 4, 5]
    assert neighbourhood.rejected == {'{"BLOCK":9}'}


def test_sqlite_reads_only_the_decisions_that_are_met(tmp_path, home, monkeypatch):
    path, read = written(tmp_path / "a.db", [decided(n, n) for n in range(1, 500)]), []
    batches = sqlite_cursor.Cursor.batches

    def counted(*arguments):
        for batch in batches(*arguments):
            read.extend(batch)
            yield batch

    monkeypatch.setattr(sqlite_cursor.Cursor, "batches", counted)
    assert next(next(around(path, home).by_device({"n": 9000}))).decision.config == {"BLOCK": 499}
    assert len(read) == 1


def test_what_is_written_to_sqlite_later_is_seen(tmp_path, home):
    path = written(tmp_path / "a.db", DECISIONS)
    assert Layer(path).lacks({"n": 130}) and blocks(around(path, home), 130)[0] == 2
    open_store(path).publish(decided(130, 7))
    assert not Layer(path).lacks({"n": 130}) and blocks(around(path, home), 130)[0] == 7


@pytest.mark.parametrize("store", [None, "a.db", "a.json"])
def test_a_winner_that_is_replaced_is_seen_though_the_problems_are_the_same(tmp_path, home, store):
    catalog = Catalog(Options(home=home, store=store and tmp_path / store), (), ())
    for block in 2, 32:
        catalog.store.publish(decided(100, block), supersede=True)
        assert blocks(Neighbourhood(catalog, "saxpy", DEVICE, BUILD), 128) == [block]


def test_a_workers_neighbours_come_from_its_present_assignment(home):
    options = Options(home=home)
    for block in 2, 32:
        store = RemoteStore(options, [pickle.dumps([decided(100, block, notes={})])], print)
        catalog = Catalog(options, (), (), store)
        assert blocks(Neighbourhood(catalog, "saxpy", DEVICE, BUILD), 128) == [block]


def test_a_listing_keeps_one_decision_for_each_distinct_remark(tmp_path):
    decisions = [decided(n, n, notes={"rejected": [{"BLOCK": n % 2}]}) for n in range(1, 9)]
    listing = Layer(written(tmp_path / "a", decisions)).listing("saxpy", BUILD)
    assert sorted(each["n"] for each in listing.problems[DEVICE]) == list(range(1, 9))
    assert sorted(each.rejected[0]["BLOCK"] for each in listing.noted) == [0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE problems SET json = '[1'",
        "UPDATE problems SET json = '7'",
        "UPDATE decisions SET notes = '{'",
        "UPDATE decisions SET time_ms = 9",
    ],
)
def test_a_damaged_row_is_never_a_neighbour(tmp_path, home, damage):
    path = written(tmp_path / "a.db", DECISIONS)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(damage)
    with pytest.warns(TunewellWarning, match="passed over"):
        assert blocks(around(path, home), 128) == []
