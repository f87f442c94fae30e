import bz2
import csv
import gzip
import io
from pathlib import Path

import pytest
from databases import content, databases, decided, held, measured, sample, seeded, spelt, tricky, written
from hypothesis import given
from hypothesis import strategies as st

from tunewell.catalog.open import open_database
from tunewell.core.errors import Error, FormatError, TunewellWarning
from tunewell.core.records import Build
from tunewell.formats.input_file import InputFile
from tunewell.formats.registry import FORMATS, read_source
from tunewell.store.memory import MemoryStore

CLEAN = """\
kernel,device,problem.m,config.BLOCK,config.SCALE,time_ms,status
gemm,A100,1024,64,0.5,1.234,ok
gemm,A100,1024,128,0.5,0.75,ok
gemm,A100,1024,256,1,,compile_error
gemm,Café,2048,64,1,2.5,ok
"""
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace("1.234", "1,234").replace(".5", ",5").replace(".75", ",75")


def read(data, **options):
    data = data.encode() if isinstance(data, str) else data
    return MemoryStore("t.csv", read_source(InputFile(Path("t.csv"), data, **options)))


def encoded(name, records):
    file = io.BytesIO()
    next(each for each in FORMATS if each.name == name).write(records, file)
    return file.getvalue()


def test_a_plain_table_decides_on_its_fastest_rows():
    table = read(CLEAN)
    assert [(each.device, each.problem, each.config, each.time_ms) for each in table.decisions()] == [
        ("A100", {"m": 1024}, {"BLOCK": 128, "SCALE": 0.5}, 0.75),
        ("Café", {"m": 2048}, {"BLOCK": 64, "SCALE": 1}, 2.5),
    ]
    assert {(each.build, each.space) for each in table.decisions()} == {(Build(), "")}
    assert [each.status for each in table.measurements()] == ["ok", "ok", "compile_error", "ok"]
    assert encoded("table", table.records()).decode() == CLEAN


def test_a_tie_does_not_depend_on_the_order_of_rows():
    for rows in "128,1\n64,1.0", "64,1\n128,1":
        assert [each.config for each in read(f"config.B,time_ms\n{rows}").decisions()] == [{"B": 64}]


def test_one_problem_in_two_spellings_has_one_decision():
    table = read("problem.n,config.B,time_ms\n2,1,5\n2.0,2,3\n")
    assert [each.config for each in table.decisions()] == [{"B": 2}]


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1024", "1.024"),
    "quoted thousands": CLEAN.replace("1024", '"1,024"'),
    "fenced": f"```csv\n{CLEAN}```\n",
    "full width": CLEAN.replace("1024", "\uff11\uff10\uff12\uff14"),
    "semicolons": CLEAN.replace(",", ";"),
    "title": f"sep=,\nTimings, by kernel and device\n,,,\n\n{CLEAN}",
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "upper case": f"{HEADER.upper()}\n{BODY}",
    "title case": f"{HEADER.title()}\n{BODY}",
    "some case": CLEAN.replace("time_ms", "Time (ms)").replace("config.", "Config.").replace("ok", "OK"),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "pandas": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "joined": CLEAN + CLEAN,
    "unended": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it(way):
    assert held(read(SAVED[way])) == held(read(CLEAN))


def test_known_names_restore_a_headers_case():
    (decision,) = read("PROBLEM.M,CONFIG.TILE_X,TIME_MS\n1,2,3\n", names=["M", "tile_x"]).decisions()
    assert (decision.problem, decision.config) == ({"M": 1}, {"tile_x": 2})


def test_two_kernels_may_spell_a_name_in_two_ways():
    (decision,) = read("config.tile,config.TILE,time_ms\n1,2,3\n", names=["TILE"]).decisions()
    assert decision.config == {"tile": 1, "TILE": 2}


def test_times_with_three_decimals_need_no_other_evidence():
    for text in "config.B;time_ms\n1;1,234\n", "config.B,time_ms\n1,1.234\n", "config.B\ttime_ms\n1\t1.234\n":
        assert [each.time_ms for each in read(text).measurements()] == [1.234]


def test_the_times_tell_whether_a_comma_is_decimal():
    for time, value in ("0.5", "64,32"), ("0,5", 64.32):
        assert [each.config for each in read(f"config.B;time_ms\n64,32;{time}\n").decisions()] == [
            {"B": value}
        ]


def test_other_tools_values_keep_their_meaning():
    rows = ['"64,32"', '"64,128"', '"(8, 4)"', "TRUE", "1x1", "1_000", "nan"]
    table = read("config.B,time_ms,host\n" + "".join(f'{row},0.5,"1,234"\n' for row in rows))
    assert [each.config["B"] for each in table.measurements()] == [
        "64,32",
        "64,128",
        [8, 4],
        True,
        "1x1",
        "1_000",
        "nan",
    ]
    assert {each.notes["host"] for each in table.measurements()} == {"1,234"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("problem.m;config.B;time_ms\n1;1;1\n1.024;1;2\n", "line 3: '1.024'.* 1024 or 1.024"),
        ('config.B,time_ms\n1,"1,234"\n', "line 2: '1,234'.* 1234 or 1.234"),
        ("config.B,time_ms\n1,1,5\n", "line 2: has 3 cells"),
        ('config.B,time_ms\n"64,128",0.5\n', r"line 2: '64,128'.*\[64,128\]"),
        (CLEAN.replace("256", "#REF!"), "line 4: .*#REF!"),
        (CLEAN + "Total,,5120,512,3,4.484,\n", "line 6: .*sums up"),
        (f"{HEADER}\n,,-,-,-,ms,\n{BODY}", "line 2: .*units"),
        (CLEAN[:-8], "line 5: has 5 of the header's 7"),
        (CLEAN + 'gemm,"A1', "line 6: .*quotes"),
        (CLEAN.replace("0.75", "fast"), "line 3: time_ms .*'fast'"),
        (CLEAN.replace("compile_error", "broken"), "line 4: status"),
        (CLEAN.replace("config.SCALE", "config.BLOCK"), "line 1: two columns"),
        (CLEAN.replace("time_ms", "time_us"), "line 1: .*no column time_ms"),
        (CLEAN.replace("config.", ""), "line 1: .*config.BLOCK"),
        (CLEAN.replace("0.5", "[" * 50 + "]" * 50), "line 2: .*nested"),
        ("config.B,time_ms,decision\n1,1,yes\n", "line 2: decision must"),
        ("config.B,time_ms,decision\n1,1,{}\n2,1,{}\n", "line 3: .*B=2.*line 2.*B=1"),
        ("name,age\nAda,36\n", "line 1: is not in a format"),
        (gzip.compress(CLEAN.encode())[:-12], "after 0 bytes: .*cut short"),
        (gzip.compress(b'{"format": ' + b" " * (40 << 20)), "expands over"),
    ],
    ids=lambda each: str(each)[-20:],
)
def test_a_fault_is_named_with_its_place(text, cause):
    with pytest.raises(FormatError, match=f"t.csv: {cause}"):
        read(text)


@pytest.mark.parametrize("time", ["0", "-1", "nan", "inf", ""])
def test_an_invalid_time_is_reported_and_never_wins(tmp_path, time):
    (path := tmp_path / "t.csv").write_text(f"config.B,time_ms,status\n1,{time},ok\n2,5,ok\n3,{time},crash\n")
    database = open_database(path)
    with pytest.warns(TunewellWarning, match="line 2: time_ms is"):
        assert [each.config for each in database.decisions()] == [{"B": 2}]
    assert [(each.config["B"], each.time_ms) for each in database.measurements()] == [(2, 5), (3, None)]


@pytest.mark.parametrize(
    "records",
    [sample(), [measured()], [decided(), decided(2, time_ms=None)], []],
    ids=["all", "unfinished", "decisions", "none"],
)
def test_a_round_trip_invents_and_loses_nothing(tmp_path, records):
    assert content(written(tmp_path / "t.csv.gz", records)) == spelt(records)


def test_a_winner_shares_its_measurements_row():
    rows = list(
        csv.DictReader(io.StringIO(encoded("table", [measured(), measured(block=2), decided()]).decode()))
    )
    assert [(row["config.BLOCK"], row["decision"]) for row in rows] == [
        ("64", '{"space":"space"}'),
        ("2", ""),
    ]


@seeded
@pytest.mark.parametrize("name", [each.name for each in FORMATS if each.write])
@given(records=databases)
def test_any_records_read_back_unchanged(name, records):
    assert held(read(encoded(name, records))) == spelt(records)


@seeded
@given(databases)
def test_no_cell_can_run_as_a_formula(records):
    for row in csv.reader(io.StringIO(encoded("table", records).decode(), newline="")):
        for cell in row:
            if cell.lstrip().startswith(("=", "+", "-", "@")):
                assert float(cell) <= 0


@seeded
@pytest.mark.parametrize("name", [each.name for each in FORMATS if each.write])
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), tricky.map(str.encode) | st.binary(max_size=3)),
        max_size=4,
    )
)
def test_damage_gives_an_error_or_records_that_can_be_stored(name, edits):
    data = encoded(name, sample())
    for place, length, insert in edits:
        start = int(place * len(data))
        data = data[:start] + insert + data[start + length :]
    try:
        records = list(read(data).records())
    except Error as error:
        assert str(error).startswith("t.csv: ")
    else:
        assert held(read(encoded("json", records))) == spelt(records)


def test_a_real_table():
    path = Path(__file__).parents[3] / "shared" / "data" / "selection" / "triton_moe.csv.gz"
    if not path.exists():
        pytest.skip("../shared is absent")
    table = open_database(path)
    assert len(list(table.decisions())) == 18
    assert len(list(table.measurements())) == 14_544
