import subprocess
import sys

import pytest
from databases import seeded
from hypothesis import given
from hypothesis import strategies as st

from tunewell.core.errors import FormatError
from tunewell.core.text import decoded, sole_encoding
from tunewell.toolchain.inputs import Headers, decode

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("word", ["é", "ÄÖÜ", "Xeon® 2™", "5 µs", "€", "“q”"])
def test_a_short_file_reads_as_it_was_saved(word, encoding):
    for text in f"n,host\n1,{word}\n", f'{{"host": "{word}"}}':
        assert decoded(text.encode(encoding)) == text


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_utf_8_is_never_taken_for_anything_else(text):
    assert decoded(text.encode()) == text


def test_one_accent_at_the_end_of_a_long_file_is_found():
    text = "a,1,2\n" * 100_000 + "Café,1,2\n"
    assert decoded(text.encode("cp1252")) == text


def test_two_encodings_in_one_file_are_named_and_not_garbled():
    for first, line in ("a\nCafé\n".encode(), 2), ("a\n".encode("utf-8-sig"), 1):
        with pytest.raises(FormatError, match=f"f: line {line}: is UTF-8, but"):
            sole_encoding(first + "Café\n".encode("cp1252"), "f")


@seeded
@given(st.binary().map(lambda data: b"//" + data.replace(b"\r", b"")))
def test_a_c_source_keeps_its_bytes(data):
    assert decode(data).encode("utf-8", "surrogateescape") == data


def test_an_embedded_table_that_looks_like_utf_16_counts_byte_for_byte(tmp_path):
    def digest(table):
        (tmp_path / "t.bin").write_bytes(table.encode("utf-16-le"))
        return Headers('#embed "t.bin"\n', str(tmp_path), [], []).bare_texts

    assert digest("one two three four") != digest("one  two three four")


def test_a_plain_source_or_store_needs_no_library():
    code = (
        "import sys; from tunewell.toolchain.inputs import decode; from tunewell.store.json_file import *\n"
        "decode('// caf\\xe9'.encode()); decode_database(encode_database([], []), 'x')\n"
        "sys.exit('chardet' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
