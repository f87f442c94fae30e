"""What the first release stored under a card's memory as its driver reported it."""

import json

import pytest
from projects import pacer

import tunewell as tw
from tunewell.catalog.home import Home
from tunewell.catalog.misses import Miss, note_miss, read_misses
from tunewell.catalog.open import open_database, open_store

A100 = tw.Device("cuda", "NVIDIA A100-SXM4-40GB", "sm_80", int(39.56 * 2**30), 108)
FORMER = "cuda-a100_sxm4_40gb-sm_80-39GiB-108u"


@pytest.fixture(autouse=True)
def on_the_card(monkeypatch):
    monkeypatch.setattr("tunewell.core.call.host_device", lambda: A100)


@pytest.fixture
def stored(tmp_path):
    """Fills a store with one search, whose winner is COST=9, under the former key."""
    with tw.options(home=tmp_path / "first"):
        pacer().tune(1)

    def fill(path):
        first, store = open_database(tmp_path / "first"), open_store(path)
        store.add(each._replace(device=FORMER) for each in first.measurements())
        [decision] = first.decisions()
        store.publish(decision._replace(device=FORMER, config={"COST": 9}, taken="2026-01-31T09:30:00.250Z"))
        return path

    return fill


@pytest.mark.parametrize("name", ["old.json", "old.db", "old"])
@pytest.mark.parametrize("option", ["store", "databases"])
def test_a_decision_is_exact_and_stays_as_it_was_stored(stored, tmp_path, name, option):
    with tw.options(mode="strict", **{option: (path := stored(tmp_path / name))}):
        decision = pacer().resolve(1)
    assert (decision.origin, decision.config, len(decision.measurements)) == ("stored", {"COST": 9}, 3)
    assert [each.device for each in open_database(path).decisions()] == [FORMER]


def test_a_new_search_outranks_it(stored, home):
    stored(home)
    winner = pacer(costs=(9, 1, 4)).tune(1)
    assert pacer().resolve(1).time_ms == winner.time_ms
    assert {each.device for each in open_database(home).decisions()} == {FORMER, A100.key}


def test_commands_find_it_by_today_s_key(stored, project):
    path = stored(project.folder / "old.json")
    assert FORMER in json.dumps(project.tunewell("show", path, "--device", A100.key, "--json").json)
    assert "Wrote 1 decision" in project.tunewell("bundle", path, "--device", A100.key, "-o", "b.zip").out


def test_a_miss_is_of_this_card_and_goes_once_it_is_tuned(home):
    note_miss(Miss("paced", FORMER, {"n": 1}, {"n": 1}, "default", "kernels", {}), Home(home))
    assert [each.device for each in read_misses(home)] == [A100.key]
    pacer()(1)
    assert not read_misses(home)
