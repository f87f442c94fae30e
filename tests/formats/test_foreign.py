"""The one suite that every other tool's format passes."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pytest
from databases import content, held, seeded, snapshot, spelt, tricky, tunewell, values
from foreign_files import KINDS, as_its_tool_reads, made, saved
from hypothesis import given
from hypothesis import strategies as st

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.formats.export import Export
from tunewell.formats.input_file import InputFile, ignore
from tunewell.formats.registry import FORMATS, format_of, read_source
from tunewell.store.codec import checked

BY_NAME = {each.name: each for each in FORMATS}
WRITTEN = [kind for kind, (name, *_) in KINDS.items() if BY_NAME[name].export]
TEXT = [kind for kind in KINDS if kind != "migraphx-sqlite"]
JSON = [kind for kind, (_, name, _) in KINDS.items() if name.endswith(".json")]
every_kind = pytest.mark.parametrize("kind", KINDS)


def data_of(kind, *arguments):
    data = KINDS[kind][2](*arguments)
    return data if isinstance(data, bytes) else data.encode()


def read(kind, data, **options):
    return list(read_source(InputFile(Path(KINDS[kind][1]), data, **options)))


def test_the_suite_covers_every_format():
    assert {name for name, *_ in KINDS.values()} == {each.name for each in FORMATS if each.is_foreign}


@every_kind
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_it_is_detected_by_content(kind, pack):
    assert format_of(InputFile(Path("anything.dat"), pack(data_of(kind)))).name == KINDS[kind][0]


@every_kind
def test_a_compressed_file_reads_the_same(kind, tmp_path):
    path = made(kind, tmp_path)
    for suffix, pack in (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress):
        assert content(saved(tmp_path / (path.name + suffix), pack(path.read_bytes()))) == content(path)


@every_kind
def test_every_verb_reads_it_and_changes_nothing(kind, tmp_path):
    path, other = made(kind, tmp_path / "a"), made(kind, tmp_path / "b", seed=1)
    before = snapshot(tmp_path / "a")
    shown = json.loads(tunewell("show", path, "--json").out)
    assert len(shown) == len(list(open_database(path).decisions())) > 0
    assert tunewell("validate", path).status == tunewell("diff", path, path, "--exact").status == 0
    assert tunewell("diff", path, other, "--exact").status == 1
    assert tunewell("merge", path, other, "-o", tmp_path / "both.db", "--to", "sqlite").status == 0
    assert set(map(repr, open_database(tmp_path / "both.db").decisions()))
    assert "not pruned in place" in tunewell("prune", path, "--older-than", "1d").err
    assert "not overwritten" in tunewell("convert", other, path).err or kind == "miopen"
    assert snapshot(tmp_path / "a") == before


@every_kind
def test_a_look_up_finds_each_decision(kind, tmp_path):
    database = open_database(made(kind, tmp_path))
    for each in database.decisions():
        assert list(database.decisions(each.kernel, each.device, each.problem)) == [each]
        assert not any(each.build[:2])


@every_kind
@pytest.mark.parametrize("native", ["all.json", "all.db", "all", "all.csv"])
def test_a_round_trip_gives_an_equal_file(kind, native, tmp_path):
    path, name = made(kind, tmp_path / "in"), KINDS[kind][0]
    assert tunewell("convert", path, tmp_path / native).status == 0
    assert content(tmp_path / native) == content(path)
    back = tmp_path / "out" / path.name
    ran = tunewell("convert", tmp_path / native, back, "--to", name)
    if kind in WRITTEN:
        assert ran.status == 0
        assert "legacy layout" in ran.err if kind == "migraphx-legacy" else ran.err == ""
        assert as_its_tool_reads(back) == as_its_tool_reads(path)
        assert tunewell("diff", path, back, "--exact").status == 0
    else:
        assert ran.status == 2 and "only read" in ran.err


@pytest.mark.parametrize("kind", WRITTEN)
def test_a_merge_keeps_the_format_where_the_suffix_fits(kind, tmp_path):
    path = made(kind, tmp_path / "in")
    same, native = tmp_path / path.name, tmp_path / ("all.json" if path.suffix == ".csv" else "all.csv")
    assert tunewell("merge", path, path, "-o", same).status == 0
    assert as_its_tool_reads(same) == as_its_tool_reads(path)
    assert tunewell("merge", path, path, "-o", native).status == 0
    assert not format_of(InputFile(native, native.read_bytes())).is_foreign


@pytest.mark.parametrize("kind", TEXT)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\n") + "\n").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_a_resaved_file_reads_the_same(kind, resave):
    assert spelt(read(kind, resave(data_of(kind).decode()))) == spelt(read(kind, data_of(kind)))


@pytest.mark.parametrize("kind", JSON)
def test_json_that_an_editor_relaxed_names_the_cause(kind):
    data = data_of(kind).rstrip()
    with pytest.raises(tw.Error, match="Remove the comma"):
        read(kind, data[:-1] + b"," + data[-1:])
    with pytest.raises(tw.Error, match="no comments"):
        read(kind, b"// tuned on Monday\n" + data)


@pytest.mark.parametrize("kind", JSON)
def test_reformatted_json_has_the_same_results(kind):
    def results(data):
        return sorted(repr((sorted(each.config.items()), each.time_ms)) for each in read(kind, data))

    data = data_of(kind)
    assert results(json.dumps(json.loads(data), sort_keys=True, indent="\t").encode()) == results(data)


@pytest.mark.parametrize(
    ("kind", "old", "new", "place"),
    [
        ("migraphx-legacy", '"name": "fused_reduce"', '"name": 7', "[1]: name must be"),
        ("migraphx-keyed", '"problem": "', '"puzzle": "', "[0][1][2]: it has no problem"),
        ("migraphx-keyed", '"cu_count": 48', '"cu_count": "48"', "[1]: cu_count must be"),
        ("fused-moe", '"num_warps": 4', '"num_warps": NaN', '"1": num_warps must be'),
        ("migraphx-sqlite", "1003", "10x3", "solutions, row "),
        ("miopen", "GemmFwdRest:", "GemmFwdRest:x", "line 1: 'GemmFwdRest:x"),
        ("miopen", "NCHW-FP16-B", "NCHW-B", "line 2: the key"),
        ("kernel-tuner", '"block_size_x": 64, ', "", "cache['64,1,1,0,1,0,2,15']: it lacks"),
        ("kernel-tuner", '"RuntimeFailedConfig"', '"slow"', "cache['256,1,1,0,1,0,2,15']: the time"),
        ("t4", '"runtime"', '"maybe"', "results[3]: invalidity"),
        ("tunableop", ",0.", ",x0.", "line 4: the time"),
        ("tunableop", ",0.", ",0,", "line 4: the time 0,"),
        ("tunableop", "tn_512_6_", "tn_512_x_", "line 4: the line has parameters"),
        ("tunableop", "Gemm_Hipblaslt_197,", "", "line 4: the line has a time"),
        ("fused-moe", '"9"', '"nine"', "'nine': is no token count"),
        ("triton", '"kwargs"', '"args"', "configs_timings[0]: "),
    ],
)
def test_a_damaged_record_is_reported_with_its_place(kind, old, new, place, tmp_path):
    path = saved(tmp_path / KINDS[kind][1], data_of(kind).replace(old.encode(), new.encode(), 1))
    found = json.loads(tunewell("validate", path, "--json").out)
    assert len(found["faults"]) == 1 and found["faults"][0].startswith(f"{path}: {place}")
    assert found["decisions"] > 0
    ran = tunewell("convert", path, tmp_path / "out.db")
    assert ran.status == 2 and place in ran.err and not (tmp_path / "out.db").exists()


@pytest.mark.parametrize("kind", JSON)
@pytest.mark.parametrize("depth", [30, 200_000])
def test_deep_nesting_is_refused(kind, depth):
    deep = b'"]]\\"": ' + b"[" * depth + b"]" * depth + b", "
    data = data_of(kind)
    at = data.rindex(b"{") + 1
    with pytest.raises(tw.Error, match="nested too deeply"):
        read(kind, data[:at] + deep + data[at:])


@pytest.mark.parametrize("shift", range(12))
def test_strings_and_numbers_are_judged_whole_wherever_a_large_file_is_cut_up(shift):
    start = b'{"schema_version": "1.0.0", "results": [{'.ljust((1 << 16) - shift)
    data = start + b'"[[": 1e999, "configuration": {}, "invalidity": "compile"}]}'
    assert read("t4", data)[0].notes["t4"]["[["] == {"not_finite": "Infinity"}


@pytest.mark.parametrize("kind", TEXT)
def test_a_file_that_swells_is_refused(kind):
    with pytest.raises(tw.Error, match="expands over 200 times"):
        read(kind, gzip.compress(data_of(kind)) + gzip.compress(b"\n" * (1 << 20)) * 40)


def check_what_is_read(kind, data):
    """Only an `Error` comes out. Whatever is read can be stored, and offered to every writer."""
    try:
        records = read(kind, data, report=ignore)
    except tw.Error as error:
        assert str(error).startswith(f"{KINDS[kind][1]}: ")
        return
    assert spelt(map(checked, records)) == spelt(records)
    check_what_is_written(records)


def check_what_is_written(records):
    for each in FORMATS:
        try:
            files = (
                each.export(Export(each.name, records, Path("out"), is_folder=True)) if each.export else {}
            )
            for name, data in files.items():
                assert ".." not in Path(name).parts and not Path(name).is_absolute()
                list(each.read(InputFile(Path(name), data)))
        except tw.Error as error:
            assert str(error).startswith("out was not written") or any(
                word in str(error) for word in ("nested", "Upgrade")
            )


@seeded
@every_kind
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), tricky.map(str.encode) | st.binary(max_size=3)),
        max_size=3,
    )
)
def test_damaged_bytes_give_an_error_or_sound_records(kind, edits):
    data = data_of(kind, 4)
    for place, length, insert in edits:
        start = int(place * len(data))
        data = data[:start] + insert + data[start + length :]
    check_what_is_read(kind, data)


def replaced(document, path, value):
    """`document`, with `value` at the place that the numbers of `path` lead to."""
    if not path or not isinstance(document, list | dict) or not document:
        return value
    places = list(document) if isinstance(document, dict) else range(len(document))
    copy, place = document.copy(), places[path[0] % len(places)]
    copy[place] = replaced(document[place], path[1:], value)
    return copy


@seeded
@pytest.mark.parametrize("kind", JSON)
@given(path=st.lists(st.integers(0, 30), min_size=1, max_size=6), value=values | st.floats())
def test_any_value_anywhere_gives_an_error_or_sound_records(kind, path, value):
    check_what_is_read(kind, json.dumps(replaced(json.loads(data_of(kind, 4)), path, value)).encode())


@seeded
@pytest.mark.parametrize("kind", WRITTEN)
@given(path=st.lists(st.integers(0, 30), min_size=1, max_size=4), value=values, at=st.integers(0, 30))
def test_any_notes_are_only_data_to_a_writer(kind, path, value, at):
    records = read(kind, data_of(kind, 4))
    each = records[at % len(records)]
    records[at % len(records)] = each._replace(notes=replaced(dict(each.notes), path, value))
    check_what_is_written(records)


def test_a_folder_of_files_is_one_database_and_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr("tunewell.formats.folders._LIFE", 0)
    made("triton", tmp_path / "AAAA")
    saved(tmp_path / "AAAA" / "matmul.json", "{}")
    database = open_database(tmp_path)
    assert len(held(database)) == 7
    made("triton", tmp_path / "BBBB")  # The same problem, under another source or device.
    assert len({each.key for each in database.decisions("matmul")}) == 2
    saved(tmp_path / "CCCC" / "matmul.autotune.json", "")
    ran = tunewell("validate", tmp_path)
    assert ran.status == 1 and "CCCC" in ran.err and "empty" in ran.err
    assert "not overwritten" in tunewell("convert", tmp_path / "AAAA", tmp_path).err
