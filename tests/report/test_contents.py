"""What the page holds, and what the command refuses."""

import ast
import json
import re
from pathlib import Path

import foreign_files
import pytest
from databases import (
    BUILD,
    databases,
    decided,
    mappings,
    measured,
    sample,
    seeded,
    snapshot,
    tunewell,
    written,
)
from hypothesis import given

from tunewell.report import page as pages
from tunewell.report.cells import config_cells
from tunewell.report.results import Survey


def data_of(text):
    return json.loads(re.search(r'(?s)<script id="data" type="application/json">(.*?)</script>', text)[1])


def contents(records):
    return data_of(pages.page(Survey(records), "db").decode())


@pytest.fixture(autouse=True)
def _small_library(monkeypatch):
    """Only the browser's tests need Plotly's megabytes."""
    monkeypatch.setattr(pages, "_plotly", lambda: "/* Plotly */")


def test_the_figures_of_one_search():
    times = {(1, 0): 8.0, (1, 1): 8.0, (2, 0): 2.0, (2, 1): 2.0}
    records = [
        measured(config={"A": a, "B": b}, time_ms=time_ms, notes={"trial": at + 1})
        for at, ((a, b), time_ms) in enumerate(times.items())
    ]
    for at in 5, 6:
        notes = {"trial": at, "reason": f"In function f:\nk.c:{at}: error: too big"}
        records.append(measured(config={"A": at, "B": 0}, time_ms=None, status="compile_error", notes=notes))
    notes = {"default": {"config": {"A": 1, "B": 0}, "time_ms": 8.0}}
    notes |= {"work": {"flops": 4e6, "traffic": 1e6}, "roofline": {"least_ms": 0.5, "bound": "memory"}}
    found = contents([decided(config={"A": 2, "B": 0}, time_ms=2.0, notes=notes), *reversed(records)])
    (summary,), (view,) = found["overview"], found["views"]
    assert (summary["winner"], summary["gain"], summary["tried"], summary["failed"]) == ("A=2, B=0", 4, 6, 2)
    assert (view["problems"][0]["share"], view["problems"][0]["work"]) == (0.25, [4e6, 1e6])
    (search,) = view["alone"]
    assert [(step[0], step[2]) for step in search["progress"]] == [(1, 4), (3, 1), (6, 1)]
    assert [search["spread"][name] for name in ("least", "median", "most", "close")] == [1, 2, 4, 2]
    assert [(each["name"], each["share"]) for each in search["effects"]] == [("A", 1), ("B", 0)]
    assert search["failures"]["causes"] == [["compile_error", 2, "k.c:5: error: too big", ["5", "0"]]]


def test_the_size_of_a_problem_is_not_taken_for_a_parameters_effect():
    records = [
        measured(n, config={"TILE": n, "FAST": fast}, time_ms=n * (2.0 - fast))
        for n in (1, 100, 10_000)
        for fast in (0, 1)
    ]
    pooled = contents(records)["views"][0]["pooled"]
    assert {each["name"]: each["share"] for each in pooled["effects"]} == {"FAST": 1, "TILE": 0}
    assert pooled["progress"] == [[1, 2, 2, 2], [2, 1, 1, 1]]


def test_what_a_device_loses_on_anothers_winner():
    times = {"a": [1.0, 3.0, None], "b": [10.0, 5.0], "c": [4.0, 4.0, 2.0]}
    records = [
        measured(block=block, time_ms=time_ms, device=device, status="ok" if time_ms else "crash")
        for device, row in times.items()
        for block, time_ms in enumerate(row)
    ]
    cells = contents(records)["matrices"][0]["cells"]
    assert [[cell["mean"] for cell in row] for row in cells] == [[1, 3, None], [2, 1, None], [2, 2, 1]]
    assert (cells[0][2]["failed"], cells[1][2]["failed"]) == (1, 0)
    one = contents(records)["views"][0]["alone"][0]["matrix"]
    assert one["cells"] == [[1, 3, "failed"], [2, 1, "untimed"], [2, 2, 1]]


def test_an_unfinished_search_has_no_winner_once_another_has_finished():
    records = [
        measured(n, block, 1.0 + block) for n in (1, 2, 3) for block in (1, 2, 3) if n == 3 or block > 1
    ]
    records += [measured(1, 9, None, status="crash"), decided(3, 1, 2.0), measured(3, 3, 5.0, device="other")]
    found = contents(records)
    summary, pooled = found["overview"][0], found["views"][0]["pooled"]
    assert [summary[name] for name in ("winner", "wins", "winners", "uncounted")] == ["BLOCK=1", 1, 1, 2]
    assert [(row[0], row[1]) for row in pooled["configs"]] == [(["1"], 1), (["2"], 0), (["3"], 0)]
    assert (pooled["spread"]["timed"], pooled["tried"], pooled["failures"]["kinds"]) == (2, 8, 1)
    assert sorted(cell["shared"] for row in found["matrices"][0]["cells"] for cell in row) == [0, 0, 0, 1]


def test_pooled_values_are_ranked_by_median_and_winners_are_not_their_own_rivals():
    # Each value wins once, and otherwise the larger is the faster.
    records = [
        measured(n, block, 1.0 if n == block else 40.0 - block) for n in range(30) for block in range(30)
    ]
    pooled = contents(records)["views"][0]["pooled"]
    assert [each[0] for each in pooled["effects"][0]["values"]] == list(map(str, range(29, 5, -1)))
    assert [pooled["spread"][name] for name in ("timed", "close", "least")] == [30 * 29, 0, 11]


def test_the_overview_omits_parameters_that_never_vary():
    records = [measured(config={"FIXED": 7, "A": a}, time_ms=1.0 * a) for a in (1, 2)]
    summaries = [contents(each)["overview"][0] for each in (records, records[:1])]
    assert [(each["winner"], each["omitted"]) for each in summaries] == [("A=1", 1), ("FIXED=7, A=1", 0)]
    assert "A=1 (+1 more)</td>" in pages.page(Survey(records), "db").decode()


@pytest.mark.parametrize("problems", [1, 2])
def test_a_sample_keeps_the_configs_that_the_page_points_to(monkeypatch, problems):
    monkeypatch.setattr(pages, "LARGEST_PAGE", 430_000)
    records = [
        measured(n, block, 0.5 if block == best else 1.0 + block, device=device)
        for device, best in [("a", 0), ("b", 2500), ("c", 2900)]
        for n in range(problems)
        for block in range(3000)
    ]
    for at, status in (1700, "crash"), (2800, "timeout"):
        records[at] = records[at]._replace(status=status, time_ms=None)
    default = {"default": {"config": {"BLOCK": 2222}, "time_ms": 2223.0}}
    records += [decided(n, 0, 0.5, device="a", notes=default) for n in range(problems)]
    view = contents(records)["views"][0]
    at = [row["problem"] for row in view["problems"]].index(["0"])
    trials = {int(row[1][0]): row[4:] for row in view["alone"][at]["trials"]}
    assert len(trials) < 300
    assert [trials[block] for block in (0, 2500, 2900, 1700, 2800, 2222)] == [[], ["b"], ["c"], [], [], []]
    if problems > 1:
        pooled = {int(row[0][0]): row[5:] for row in view["pooled"]["configs"]}
        assert len(pooled) < 300 and next(iter(pooled)) == 0
        assert [pooled[block] for block in (2500, 2900, 1700, 2800)] == [["b"], ["c"], [], []]


@seeded
@given(mappings)
def test_any_config_is_spelt_as_the_python_that_gives_it_back(config):
    names = list(config)
    cells = config_cells(config, names)
    literals = [each[1] for each in cells[-1]] if len(cells) > len(names) else cells
    assert repr(list(map(ast.literal_eval, literals))) == repr(list(config.values()))


def test_only_the_newest_decision_and_the_last_word_on_its_build_count():
    old = {"build": BUILD._replace(source="old"), "taken": "2025"}
    records = [measured(block=1, time_ms=0.1, **old), decided(block=1, time_ms=0.1, **old)]
    records += [measured(time_ms=3.0), measured(time_ms=2.0, notes={"stage": "final"}), decided(time_ms=2.0)]
    records.append(measured(time_ms=None, taken="2027", notes={"stage": "check"}))
    text = pages.page(Survey(records), "db").decode()
    assert data_of(text)["views"][0]["alone"][0]["trials"] == [[1, ["64"], 2, "ok"]]
    assert "leaves out 2 of the measurements and 1 of the decisions" in text


def test_repeats_with_no_dates_count_by_their_fastest():
    records = [measured(block=block, time_ms=ms, taken="") for block, ms in [(1, 5), (2, 4), (1, 2), (1, 9)]]
    assert contents(records)["views"][0]["alone"][0]["trials"] == [[1, ["1"], 2, "ok"], [2, ["2"], 4, "ok"]]


@pytest.mark.parametrize(("kernels", "problems", "configs"), [(1500, 1, 1), (1, 3000, 2), (1, 1, 6000)])
def test_the_page_keeps_to_its_size_and_its_totals(monkeypatch, kernels, problems, configs):
    monkeypatch.setattr(pages, "LARGEST_PAGE", 500_000)
    records = [
        measured(n, block, 1.0 + block * 7919 % 1009, kernel=f"k{kernel}")
        for kernel in range(kernels)
        for n in range(problems)
        for block in range(configs)
    ]
    text = pages.page(Survey(records), "db").decode()
    found = data_of(text)
    assert len(text) < 200_000 and f"{len(records):,} measurements" in text
    assert ("Of 1,500 pairs of kernel and device" in text) == (kernels > 1)
    assert found["overview"][0]["tried"] == problems * configs
    assert found["views"][0]["alone"][0]["trials"][0][2] == 1


@seeded
@given(databases.filter(bool))
def test_any_records_give_a_page(records):
    assert len(contents(records)["views"]) == len({each[:2] for each in records})


@pytest.mark.parametrize("note", [10**400, -1, "x", None, [], 1e-320])
def test_notes_may_be_anything(note):
    notes = {"work": {"flops": note, "traffic": note}, "peaks": [note, note], "roofline": {"least_ms": note}}
    notes |= {"default": {"config": {}, "time_ms": note}, "about": note, "reason": note, "trial": note}
    records = [decided(notes=notes), measured(notes=notes), measured(block=1, status="crash", notes=notes)]
    assert "work" not in contents(records)["views"][0]["problems"][0]


@pytest.mark.parametrize(
    "kind",
    [
        *("a.json", "a.db", "a.csv.gz", "folder.", "version1.zip", "migraphx-legacy", "migraphx-keyed"),
        *("kernel-tuner", "t4", "miopen", "tunableop", "fused-moe", "triton"),
    ],
)
def test_every_format_gives_the_kernels_that_show_lists(kind, tmp_path):
    if kind.endswith(".zip"):
        path = Path(__file__).parents[1] / "files" / kind
    else:
        path = written(tmp_path / kind, sample()) if "." in kind else foreign_files.made(kind, tmp_path, 6)
    assert tunewell("report", path, "-o", tmp_path / "r.html").status == 0
    found = data_of((tmp_path / "r.html").read_text())
    shown = {(each["kernel"], each["device"]) for each in json.loads(tunewell("show", path, "--json").out)}
    assert shown and shown <= {(each["kernel"], each["device"]) for each in found["overview"] if each["wins"]}


def test_an_empty_database_says_how_to_fill_it(tmp_path, home):
    assert tunewell("report", "-o", tmp_path / "r.html").status == 0
    assert "tunewell demo" in (tmp_path / "r.html").read_text()
    assert not home.exists()


def test_filters_and_unreadable_rows_are_named_on_the_page(tmp_path):
    (table := tmp_path / "t.csv").write_text("device,config.A,time_ms\na,1,2\nb,1,3\nb,2,0\n")
    ran = tunewell("report", table, "--device", "b", "--kernel", "k", "-o", tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    assert [(each["kernel"], each["device"]) for each in data_of(text)["overview"]] == [("k", "b")]
    assert "line 4" in ran.err and "1 part of the database could not be read" in text
    assert tunewell("report", table, "--device", "c", "-o", tmp_path / "r.html").status == 2
    assert tunewell("report", tmp_path / "absent.db", "-o", tmp_path / "r.html").status == 2
    assert (tmp_path / "r.html").read_text() == text


def test_only_a_page_is_ever_replaced(tmp_path):
    database = written(tmp_path / "a.json", sample())
    disguised = written(tmp_path / "b.db", sample()).rename(tmp_path / "b.html")
    (link := tmp_path / "link.html").symlink_to(database)
    (folder := tmp_path / "folder.html").mkdir()
    before = snapshot(tmp_path)
    for output in database, disguised, link, folder, tmp_path / "new.db":
        ran = tunewell("report", database, "-o", output)
        assert ran.status == 2 and "left alone" in ran.err
    assert snapshot(tmp_path) == before
    assert [tunewell("report", database, "-o", tmp_path / "r.html").status for _ in range(2)] == [0, 0]
