import itertools

import pytest
from databases import content, decided, sample, snapshot, spelt, tunewell, written

from tunewell.catalog.open import open_database, open_store
from tunewell.catalog.output import OutputDatabase
from tunewell.core.errors import Error

NAMES = ["a", "a.json", "a.db", "a.csv", "a.csv.gz"]
TABLE = "device,problem.n,config.B,time_ms,host\n,1,64,2.5,ada\nA100,1,32,1.5,bob\n"


@pytest.mark.parametrize(("source", "target"), list(itertools.product(NAMES, NAMES)))
def test_any_format_to_any_other_or_itself(tmp_path, source, target):
    ran = tunewell("convert", written(tmp_path / source, sample()), tmp_path / target)
    assert ran == (0, f"Wrote 4 decisions and 6 measurements to {tmp_path / target}.\n", "")
    assert content(tmp_path / target) == spelt(sample())
    assert {path.name for path in tmp_path.iterdir()} == {source, target}


def test_a_plain_table_comes_back_as_it_was(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    tunewell("convert", tmp_path / "a.csv", tmp_path / "a.db")
    tunewell("convert", tmp_path / "a.db", tmp_path / "b.txt", "--to", "table")
    assert (tmp_path / "b.txt").read_text() == TABLE.replace("ms,", "ms,status,").replace(".5,", ".5,ok,")


def test_kernel_and_device(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE)
    tunewell("convert", tmp_path / "a.csv", tmp_path / "a.db", "--kernel", "k", "--device", "H100")
    assert [(*each[:2], each.config) for each in open_database(tmp_path / "a.db").decisions()] == [
        ("k", "H100", {"B": 64})
    ]
    before = snapshot(tmp_path)[tmp_path / "a.db"]
    assert tunewell("convert", tmp_path / "a.db", tmp_path / "a.db", "--kernel", "typo").status == 2
    assert snapshot(tmp_path)[tmp_path / "a.db"] == before


def test_a_row_that_is_left_out_is_named(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE + "A100,1,16,0,eve\n")
    ran = tunewell("convert", tmp_path / "a.csv", tmp_path / "a.json")
    assert ran.status == 0
    assert "line 4: time_ms is 0" in ran.err


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_input_leaves_the_output_as_it_was(tmp_path, name):
    (tmp_path / "bad.csv").write_text(TABLE + "A100,1,16,soon,eve\n")
    target = written(tmp_path / name, sample())
    for output in target, tmp_path / f"new{name}":
        ran = tunewell("convert", tmp_path / "bad.csv", output)
        assert ran.status == 2
        assert "bad.csv: line 4" in ran.err
    assert content(target) == spelt(sample())
    assert {path.name for path in tmp_path.iterdir()} == {"bad.csv", name}


def test_a_damaged_folder_is_not_copied_without_its_damage(tmp_path):
    next(written(tmp_path / "a", sample()).rglob("decision-*")).write_text("")
    before = snapshot(tmp_path / "a")
    assert tunewell("convert", tmp_path / "a", tmp_path / "b.json").status == 2
    assert snapshot(tmp_path / "a") == before
    assert not (tmp_path / "b.json").exists()


@pytest.mark.parametrize("name", ["package.json", "mine.db", "budget.csv", "project/main.c"])
def test_only_a_database_is_overwritten(tmp_path, name):
    source = written(tmp_path / "in.db", sample())
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"name": "mine"}')
    before = snapshot(tmp_path)
    ran = tunewell("convert", source, tmp_path / name.partition("/")[0])
    assert ran.status == 2
    assert "not overwritten" in ran.err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("words", [["out.xyz"], ["out.zip"], ["out.db.gz"], ["out", "--to", "yaml"]])
def test_an_unknown_output(tmp_path, words):
    assert tunewell("convert", written(tmp_path / "a.db", []), tmp_path / words[0], *words[1:]).status == 2
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["a.json", "a.db"])
def test_a_file_that_changed_meanwhile_is_not_replaced(tmp_path, name):
    path = written(tmp_path / name, [decided(1)])
    output = OutputDatabase(path, inputs=[path])
    open_store(path).publish(decided(2))
    with pytest.raises(Error, match="Run this again"):
        output.write([decided(1)])
    assert content(path) == spelt([decided(1), decided(2)])


def test_a_home_keeps_its_binaries_and_what_arrived_meanwhile(tmp_path):
    written(tmp_path, [decided(1)])
    (tmp_path / "binaries").mkdir()
    output = OutputDatabase(tmp_path, inputs=[tmp_path])
    open_store(tmp_path).publish(decided(2))
    output.write([decided(3)])
    assert content(tmp_path) == spelt([decided(2), decided(3)])
    assert {path.name for path in tmp_path.iterdir()} == {"binaries", "results", "tunewell-folder"}
