import gzip
from pathlib import Path

import pytest
from databases import (
    DEVICE,
    content,
    databases,
    decided,
    held,
    measured,
    sample,
    seeded,
    snapshot,
    spelt,
    written,
)
from hypothesis import given

from tunewell.catalog.open import open_database, open_store
from tunewell.core.errors import Error, FormatError

NAMES = ["version1", "version1.json", "version1.db", "version2.db", "version1.csv"]
FILES = Path(__file__).parents[1] / "files"


@pytest.mark.parametrize("name", NAMES)
def test_each_released_format_opens_whole(name):
    """Each file was made by `written(path, sample())` in the release that brought its version."""
    assert content(FILES / name) == spelt(sample())


@pytest.mark.parametrize("name", [*NAMES, "a.csv.gz", "a.json.bz2"])
def test_content_decides_and_reading_changes_nothing(tmp_path, name):
    path = written(tmp_path / name, sample()).rename(tmp_path / "misnamed.db")
    before = snapshot(tmp_path)
    assert content(path) == spelt(sample())
    assert snapshot(tmp_path) == before


@seeded
@given(records=databases)
def test_any_records_survive_each_store(tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("any")
    assert (
        content(written(folder / "a", records))
        == content(written(folder / "a.db", records))
        == spelt(records)
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.JSON", "JsonStore"), ("a.db", "SqliteStore"), ("a.sqlite", "SqliteStore"), ("a.b", "FolderStore")],
)
def test_a_store_goes_by_its_suffix_and_then_its_content(tmp_path, name, kind):
    open_store(tmp_path / name).publish(decided())
    store = open_store((tmp_path / name).rename(tmp_path / "renamed"))
    assert (type(store).__name__, held(store)) == (kind, spelt([decided()]))


def test_what_cannot_be_a_store(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "a.json").write_bytes(gzip.compress(b"{}"))
    for name in "new.csv", "new.zip", "notes":
        with pytest.raises(Error, match=f"{name} cannot be the writable store"):
            open_store(tmp_path / name)
    with pytest.raises(FormatError, match=r"a\.json"):
        open_store(tmp_path / "a.json").publish(decided())


def test_what_is_no_database(tmp_path):
    with pytest.raises(FormatError, match="no such file"):
        open_database(tmp_path / "missing.json")
    assert content(tmp_path) == []
    (tmp_path / "main.c").touch()
    with pytest.raises(FormatError, match="not a tunewell database"):
        open_database(tmp_path)
    (tmp_path / "binaries").mkdir()
    assert content(tmp_path) == []


def test_kernel_and_device_name_and_filter(tmp_path):
    unsaid = {"kernel": "", "device": ""}
    records = [decided(1, 1), decided(1, 2, **unsaid), decided(2, **unsaid), decided(3, kernel="other")]
    path = written(tmp_path / "a.json", [*records, measured(**unsaid), measured(device="other")])
    view = open_database(path, kernel="saxpy", device=DEVICE)
    assert held(view) == spelt([decided(1, 1), decided(2), measured()])
    assert list(view.decisions("saxpy", DEVICE, {"n": 2})) == [decided(2)]
    assert list(view.decisions("other")) == []
    assert list(open_database(path, kernel="saxpy").decisions("saxpy", "", {"n": 2})) == [
        decided(2, device="")
    ]


def test_a_changed_table_is_read_again(tmp_path):
    database = open_database(written(tmp_path / "a.csv", [decided(1)]))
    assert held(database) == spelt([decided(1)])
    written(tmp_path / "a.csv", [decided(2)])
    assert held(database) == spelt([decided(2)])
