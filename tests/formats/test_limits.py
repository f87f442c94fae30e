"""Every reader names the limit that a file is past. The limits of size are lowered, to keep this quick."""

import bz2
import gzip
import hashlib
import json
import lzma
import random
import sqlite3
import tracemalloc
import warnings
import zipfile

import pytest
from databases import content, decided, measured, sample, seeded, tunewell, values, written
from foreign_files import made, miopen, saved, tunableop
from hypothesis import given
from hypothesis import strategies as st

import tunewell as tw
from tunewell.catalog import bundle, layers
from tunewell.catalog.misses import Miss, read_misses
from tunewell.catalog.open import open_database
from tunewell.core.errors import FormatError
from tunewell.core.files import seal
from tunewell.formats import compression
from tunewell.formats.problems import read_problems
from tunewell.selector import model_file
from tunewell.store import json_file, limits, whole_file
from tunewell.store.codec import TooDeep
from tunewell.store.json_text import check_nesting
from tunewell.toolchain.binaries import Binary

PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
HEADER = b"problem.n,config.B,time_ms\n"
MISS = Miss("k", "d", {"n": 5}, {"n": 5}, "default", "m", {"n": 5})
LINE = MISS.line.encode() + b"\n"
DATABASE = b'{"format": "tunewell", "version": 1, "decisions": [{"problem": {}, "config": {"B": [%s 1]}}]}'
every_packer = pytest.mark.parametrize("suffix", PACKERS)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(compression, "_PIECE_BYTES", 1 << 16)
    for module in compression, bundle:
        monkeypatch.setattr(module, "ALWAYS_ALLOWED_BYTES", 4 << 20)


@every_packer
def test_a_sound_start_does_not_pay_for_a_file_that_swells(suffix, small, tmp_path):
    pack, noise = PACKERS[suffix], random.Random(0).randbytes(100_000).hex().encode()
    data = pack(HEADER + b"bad," + noise + b"\n") + pack(b"1,1,1\n" * 20_000) * 50
    assert len(data) * 200 > 7 << 20
    path = saved(tmp_path / f"t{suffix}", data)
    for read in content, read_misses, lambda path: read_problems(path, ["n"]):
        with pytest.raises(FormatError, match="expands over 200 times"):
            read(path)


def test_a_large_file_is_measured_and_then_read_or_refused(monkeypatch, small):
    data = random.Random(0).randbytes(300_000)
    monkeypatch.setattr(compression, "_MOST_HELD_UNMEASURED", 100_000)
    assert compression.expanded(gzip.compress(data), "f") == data
    monkeypatch.setattr(compression, "MOST_BYTES", 200_000)
    with pytest.raises(FormatError, match="over the limit of 1 GiB"):
        compression.expanded(gzip.compress(data), "f")


def test_an_endless_pipe_is_refused(monkeypatch):
    monkeypatch.setattr(whole_file, "_MOST_PIPED_BYTES", 2 << 20)
    assert "limit of 2 MiB for a pipe" in tunewell("show", "/dev/zero").err


@every_packer
def test_what_is_written_compressed_reads_back_or_is_not_written(suffix, small, tmp_path):
    source, out = written(tmp_path / "a.db", sample()), tmp_path / f"out.json{suffix}"
    assert tunewell("convert", source, out).status == 0 and content(out) == content(source)
    assert tunewell("prune", out, "--older-than", "1s").status == 0 and not list(
        open_database(out).decisions()
    )
    swelling = written(tmp_path / "b.json", [measured(notes={"text": "x" * (5 << 20)})])
    assert f"Leave {suffix} out" in tunewell("convert", swelling, tmp_path / f"big.json{suffix}").err
    assert not (tmp_path / f"big.json{suffix}").exists()


@pytest.mark.parametrize(
    ("start", "most"),
    [(HEADER.decode(), 16), (miopen(1), 1), (tunableop(1), 1)],
    ids=["table", "miopen", "torch"],
)
def test_a_long_line_is_refused(start, most, tmp_path):
    path, line = saved(tmp_path / "f", start + "1" * ((most << 20) + 1)), start.count("\n") + 1
    with pytest.raises(FormatError, match=f"line {line}: .* limit of {most} MiB for a line"):
        content(path)


@seeded
@given(st.text("a\r\n", max_size=30), st.integers(1, 4))
def test_lines_are_measured_wherever_the_pieces_end(text, size):
    parts = [text[at : at + size].encode() for at in range(0, len(text), size)]
    if "aaaaa" in text:
        with pytest.raises(FormatError, match="for a line"):
            limits.require_short_lines(parts, "f", 4)
    else:
        limits.require_short_lines(parts, "f", 4)


@pytest.mark.parametrize(
    ("name", "text", "encoding", "limit"),
    [
        ("a.csv", HEADER.decode(), "utf-8", "line 2: .* 16 MiB for a line"),
        ("a.json", '{"decisions": ' + "[" * 100, "utf-8", "32 levels"),
        ("a.json", '{"decisions": ' + "[" * 100, "utf-16", "32 levels"),
        ("a.zip", '{"decisions": ' + "[" * 100, "utf-8", "32 levels"),
    ],
    ids=["line", "nesting", "utf-16", "bundle"],
)
def test_a_large_file_is_refused_before_it_is_held(name, text, encoding, limit, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_MOST_HELD_UNSCREENED", 1 << 20)
    monkeypatch.setattr(limits, "PIECE_BYTES", 1 << 16)
    data = (text + "1" * (17 << 20)).encode(encoding)
    path = zipped(tmp_path / name, data) if name == "a.zip" else saved(tmp_path / name, data)
    limits.screen(iter(["{}".encode(encoding)]), "f")  # What this imports is not to be counted.
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=limit):
            content(path)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.json.gz"])
def test_a_sound_file_passes_the_screen(name, monkeypatch, tmp_path):
    expected = content(path := written(tmp_path / name, sample()))
    monkeypatch.setattr(limits, "_MOST_HELD_UNSCREENED", 0)
    monkeypatch.setattr(limits, "PIECE_BYTES", 50)
    assert content(path) == expected


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (HEADER + b"1," + b"2" * (5 << 20), "limit of 4,194,304 letters"),
        (HEADER + b'"%s\n",' % (b"x" * 1000) * 17_000, "row is over the limit of 16 MiB"),
        (HEADER + b"1,1,1\n" + b"," * (3 << 20), "line 3: .* limit of 1,048,576 cells"),
        (HEADER[:-1] + b"," * 20_000, "limit of 16,384 columns"),
        (HEADER + b"[" * 100_000 + b",1,1", "limit is 32 levels"),
    ],
    ids=["cell", "row", "cells", "header", "nesting"],
)
def test_a_table_and_a_problems_file_have_the_same_limits(data, limit, tmp_path):
    path = saved(tmp_path / "t.csv", data)
    for read in content, lambda path: read_problems(path, ["n"]):
        with pytest.raises(FormatError, match=limit):
            read(path)


def test_no_table_is_written_that_is_too_wide_to_read(tmp_path):
    source = written(tmp_path / "a.json", [measured(notes={f"n{at}": 1 for at in range(17_000)})])
    assert "limited to 16,384 columns" in tunewell("convert", source, tmp_path / "a.csv").err


def test_delimiters_in_quotes_are_no_cells(tmp_path):
    cell = "x" + "," * (2 << 20)
    [decision] = open_database(saved(tmp_path / "t.csv", HEADER + f'1,"{cell}",1\n'.encode())).decisions()
    assert decision.config == {"B": cell}


def test_a_long_cell_that_is_nearly_a_number_is_text(tmp_path):
    cell = "1" * 300_000 + "x"
    [decision] = open_database(saved(tmp_path / "t.csv", HEADER + f"1,{cell},1\n".encode())).decisions()
    assert decision.config == {"B": cell}


@seeded
@given(values, st.integers(1, 20))
def test_the_depth_is_found_whatever_the_strings_hold(value, size):
    def depth(value):
        items = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, items), default=0) if isinstance(value, dict | list) else 0

    text = json.dumps([[value]], ensure_ascii=False).encode()
    parts = [text[at : at + size] for at in range(0, len(text), size)]
    assert check_nesting(parts, depth(value) + 2) == 0
    with pytest.raises(TooDeep):
        check_nesting(parts, depth(value) + 1)


@pytest.mark.parametrize(
    ("filler", "limit"),
    [(b"[]," * 200_000, "limit is one for each 8 letters"), (b"[" * 100_000, "limit is 32 levels")],
    ids=["dense", "deep"],
)
def test_json_is_refused_before_it_is_parsed(filler, limit, tmp_path):
    text = DATABASE % filler
    with pytest.raises(FormatError, match=limit):
        content(saved(tmp_path / "a.json", text))
    with pytest.raises(FormatError, match=limit):
        model_file.from_bytes(len(text).to_bytes(8, "little") + text, "a.safetensors")


def test_a_folder_and_a_sqlite_file_name_the_limit_on_nesting(tmp_path):
    deep, folder, file = "[" * 100_000, *(written(tmp_path / name, [decided()]) for name in ("a", "a.db"))
    [record] = folder.rglob("decision-*")
    header = json.loads(record.read_text().partition("\n")[0])
    record.write_bytes(seal(header["format"], header["version"], deep.encode()))
    connection = sqlite3.connect(file, isolation_level=None)
    connection.execute("UPDATE documents SET json = ?", [deep])
    connection.close()
    for path in folder, file:
        assert "limit is 32 levels" in "".join(tunewell("validate", path)[1:])


def test_a_migraphx_database_cannot_compute_its_cells(tmp_path):
    connection = sqlite3.connect(path := made("migraphx-sqlite", tmp_path), isolation_level=None)
    connection.execute("ALTER TABLE solutions RENAME solution TO old")
    connection.execute("ALTER TABLE solutions ADD solution AS (hex(zeroblob(1000)))")
    connection.close()
    assert "computed column" in tunewell("show", path).err


def zipped(path, database, method=zipfile.ZIP_DEFLATED, others=(), **changes):
    manifest = {"format": "tunewell-bundle", "version": 1, "binaries": [], "selectors": []}
    manifest |= {"sha256": {"database.json": hashlib.sha256(database).hexdigest()}} | changes
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("database.json", database, method)
        archive.writestr("manifest.json", json.dumps(manifest))
        for at, data in enumerate(others):
            archive.writestr(str(at), data)
    return path


BAD_BUNDLES = {
    "database.json expands over 200": lambda path: zipped(
        path, DATABASE % (b" " * (5 << 20)), others=[random.Random(0).randbytes(50_000)]
    ),
    "content expands over 200": lambda path: zipped(path, DATABASE % b"", others=[bytes(3 << 20)] * 2),
    "over 12 values": lambda path: zipped(path, DATABASE % (b"," * 3_000_000)),
    "limit is 32 levels": lambda path: zipped(path, DATABASE % (b"[" * 100_000)),
    "not packed with deflate": lambda path: zipped(path, DATABASE % b"", zipfile.ZIP_BZIP2),
    "limit of 1000 selectors": lambda path: zipped(path, DATABASE % b"", selectors=["s"] * 1001),
    "KeyError": lambda path: zipped(
        path, DATABASE % b"", binaries=[{"variant": "v", "member": "a.bin", "needs": []}]
    ),
}


def served(database):
    space = tw.Space({"B": [7]})
    return tw.Kernel("k", tw.Python(lambda n, B: n + B), space=space, mode="serve", databases=[database])(1)


@pytest.mark.parametrize("cause", BAD_BUNDLES)
def test_a_bad_bundle_costs_a_served_call_one_warning(cause, small, tmp_path):
    with pytest.warns(Warning, match=cause) as caught:
        assert served(BAD_BUNDLES[cause](tmp_path / "b.zip")) == 8
    assert len(caught) == 1


def test_a_refused_bundle_is_opened_again_only_once_it_has_changed(monkeypatch, tmp_path):
    opened, path = [], zipped(tmp_path / "b.zip", DATABASE % (b"[" * 100))
    monkeypatch.setattr(
        layers, "open_database", lambda path, names: opened.append(path) or open_database(path)
    )
    with pytest.warns(Warning, match="32 levels"):
        assert [layers.Layer(path).decisions("k") for _ in range(3)] == [[], [], []]
    assert len(opened) == 1
    zipped(path, DATABASE % b"")
    assert [each.config for each in layers.Layer(path).decisions("k")] == [{"B": [1]}]


def test_a_selector_past_the_limit_is_not_read_whole(monkeypatch, tmp_path):
    database = written(tmp_path / "a.json", [decided()])
    monkeypatch.setenv("TUNEWELL_SELECTORS", "/dev/zero")
    assert "64 MiB for a selector" in tunewell("bundle", database, "-o", tmp_path / "a.zip").err
    packed = saved(tmp_path / "b.zip", bundle.pack([decided()], [], [], [bytes(100)]))
    monkeypatch.setattr(bundle, "LARGEST_SELECTOR", 99)
    with pytest.raises(FormatError, match="for a selector"):
        bundle.Bundle(packed).verify()


def test_a_verb_that_runs_out_of_memory_says_so(monkeypatch, tmp_path):
    source = written(tmp_path / "a.db", sample())
    monkeypatch.setattr(json_file, "encode_database", lambda *_: bytes(1 << 60))
    result = tunewell("convert", source, tmp_path / "a.json")
    assert result.status == 2 and "ran out of memory" in result.err


def test_running_out_of_memory_on_a_database_never_fails_a_served_call(monkeypatch, tmp_path):
    paths = zipped(tmp_path / "b.zip", DATABASE % b""), saved(tmp_path / "a.json", DATABASE % b"")
    monkeypatch.setattr(json_file, "_sharing", lambda: bytes(1 << 60))
    for path in paths:
        with pytest.warns(Warning, match="limit on memory"):
            assert served(path) == 8


def test_a_bundle_of_contents_that_shrink_very_far_still_reads(small, tmp_path):
    binary = Binary(bytes(5 << 20), {"variant": "v", "needs": []})
    path = saved(tmp_path / "b.zip", bundle.pack([decided()], [], [binary], []))
    assert bundle.Bundle(path).binary("v").image == binary.image


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@every_packer
def test_a_rotated_log_holds_its_misses(suffix, encoding, tmp_path):
    data = PACKERS[suffix](f"café {MISS.line}\n".encode(encoding) * 3)
    assert read_misses(saved(tmp_path / "log.1", data)) == [MISS._replace(times=3)]
    with pytest.raises(FormatError, match="cut short"):
        read_misses(saved(tmp_path / "log.2", data[:-9]))


def test_what_cannot_be_read_as_a_log_never_passes_for_one_without_misses(tmp_path):
    for data, cause in (b"\x28\xb5\x2f\xfd1234", "zstd"), (gzip.compress(lzma.compress(LINE)), "twice"):
        with pytest.raises(FormatError, match=f"{cause}.*Decompress it first"):
            read_misses(saved(tmp_path / "logs" / "a.log", data))
    with pytest.raises(FormatError, match="not a home"):
        read_misses(tmp_path / "logs")


@pytest.mark.parametrize(
    ("value", "limit"),
    [*((b"[" * depth + b"]" * depth, "32") for depth in (40, 600, 100_000)), (b"1" * (3 << 20), "1 MiB")],
    ids=["deep", "deeper", "deepest", "long"],
)
def test_a_miss_past_a_limit_is_named_and_the_others_are_read(value, limit, tmp_path):
    path = saved(tmp_path / "a.log", LINE + LINE.replace(b": 5", b": " + value, 1) + LINE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read_misses(path) == [MISS._replace(times=2)]
    [message] = [str(each.message) for each in caught]
    assert "line 2" in message and "limit" in message and limit in message


def test_open_braces_above_a_long_line_hide_no_miss(tmp_path):
    path = saved(tmp_path / "a.log", b"{\n" * 5000 + b"x" * ((1 << 20) - 10) + b"\n" + LINE)
    assert read_misses(path) == [MISS]
