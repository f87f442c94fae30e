from datetime import datetime, timedelta, timezone

import pytest
from databases import content, seeded, tunewell
from foreign_files import saved
from hypothesis import given
from hypothesis import strategies as st

from tunewell.catalog.open import open_database
from tunewell.formats.dates import OURS, read_date, taken_at


def table(path, *dates):
    rows = "".join(f"{n};1;0.5;{date}\n" for n, date in enumerate(dates))
    return saved(path, f"problem.n;config.B;time_ms;taken\n{rows}")


def dates_of(path):
    return [each.taken for each in open_database(path).decisions()]


@pytest.mark.parametrize(
    "spelt",
    [
        "2021-03-14T18:00:00Z",
        "2021-03-14 18:00",
        "2021-03-14 23:30:00+05:30",
        "2021-03-14 18:00:00.000000000 UTC",
        "2021/3/14 18:00",
        "3/14/2021 6:00 PM",
        "3/14/21 18:00",
        "14/03/2021 18:00:00",
        "14.03.2021, 18:00",
        "14-Mar-21 18:00",
        "March 14th, 2021 6:00pm",
        "Sun Mar 14 18:00:00 UTC 2021",
        "Sun, 14 Mar 2021 13:00:00 -0500",
        "44269.75",
        "44269,75",
        "1615744800",
        "1615744800000",
    ],
)
def test_a_date_as_people_save_it_reaches_the_decision(spelt, tmp_path):
    assert dates_of(table(tmp_path / "t.csv", spelt)) == ["2021-03-14T18:00:00.000Z"]


@seeded
@given(st.datetimes(datetime(2000, 1, 2), datetime(2099, 1, 1)), st.integers(-720, 720))
def test_every_spelling_of_a_moment_agrees(moment, minutes):
    moment = moment.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=minutes)))
    days = {"%d/%m/%Y": True, "%m/%d/%y": False, "%d.%m.%Y": None, "%Y/%m/%d": None}
    found = {read_date(moment.strftime(f"{day} %H:%M:%S %z"), order) for day, order in days.items()}
    assert [datetime.fromisoformat(each) for each in found] == [moment]


@seeded
@given(st.text("0123456789/-.:, +TZapmjn"))
def test_any_text_is_a_date_or_nothing(text):
    assert not (taken := taken_at(text)) or OURS.fullmatch(taken)


@pytest.mark.parametrize(("later", "expected"), [("25/12/2021", "2021-04-03"), ("12/25/2021", "2021-03-04")])
def test_any_row_may_show_whether_the_day_comes_first(later, expected, tmp_path):
    found = dates_of(table(tmp_path / "t.csv", "3/4/2021", later))
    assert [each[:10] for each in found] == [expected, "2021-12-25"]


@pytest.mark.parametrize(("date", "cause"), [("3/4/2021", "day or the month"), ("2021-02-30", "not a date")])
def test_an_unclear_date_is_named_once_and_its_row_is_kept(date, cause, tmp_path):
    path = table(tmp_path / "t.csv", "2021-01-01", date, "#####")
    ran = tunewell("convert", path, tmp_path / "t.db")
    assert ran.status == 0 and ran.err.count("warning") == 1 and "line 3" in ran.err and cause in ran.err
    assert sorted(dates_of(tmp_path / "t.db")) == sorted(["2021-01-01T00:00:00.000Z", date, "#####"])
    assert tunewell("validate", path).status == 1
    assert tunewell("convert", tmp_path / "t.db", tmp_path / "back.csv").status == 0
    assert content(tmp_path / "back.csv") == content(tmp_path / "t.db")


def test_old_rows_are_pruned_with_their_decisions(tmp_path):
    tunewell("convert", table(tmp_path / "t.csv", "3/14/2020", "1/1/2095", ""), tmp_path / "t.db")
    assert tunewell("prune", tmp_path / "t.db", "--older-than", "1d").status == 0
    assert sorted(dates_of(tmp_path / "t.db")) == ["", "2095-01-01T00:00:00.000Z"]


def test_dates_under_another_name_are_pointed_out(tmp_path):
    path = saved(tmp_path / "t.csv", "config.B,time_ms,Date\n1,2,2021-01-01\n")
    assert "name it taken" in tunewell("validate", path).err
