import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from projects import CALL_ANSWER

import tunewell as tw
from tunewell.catalog.bundle import Bundle
from tunewell.catalog.misses import read_misses

pytestmark = pytest.mark.usefixtures("primed")
FILES = Path(__file__).parent.parent / "files"
SERVE = """
    from kernels import answer
    sizes = list(map(int, sys.argv[1:]))
    values = [answer(n) for n in sizes]
    chosen = [(each.origin, each.config["DELAY"]) for each in map(answer.resolve, sizes)]
    say([values, chosen, type(answer.__call__).__name__])
"""
DEPLOYED = {
    "PATH": "",
    "TUNEWELL_HOME": "/proc/nowhere",
    "TMPDIR": "/proc/nowhere",
    "TUNEWELL_DATABASES": "out.zip",
}


@pytest.fixture
def bundled(project):
    assert project.with_answer().python(CALL_ANSWER)["value"] == 42
    ran = project.tunewell("bundle", "-o", "out.zip")
    assert (ran.status, ran.err) == (0, "") and "1 decision, 2 binaries" in ran.out
    return project


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(members, manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def test_it_serves_with_no_compiler_and_nowhere_to_write(bundled):
    ran = bundled.python(SERVE, 1, TUNEWELL_MODE="strict", **DEPLOYED)
    assert (ran["value"], ran.err) == ([[42], [["stored", 0]], "builtin_function_or_method"], "")
    assert bundled.python(SERVE, 5, TUNEWELL_MODE="serve", **DEPLOYED)["value"][:2] == [
        [42],
        [["nearest", 0]],
    ]
    assert bundled.python(SERVE, 5, TUNEWELL_MODE="tune", **DEPLOYED)["trials"] == 2
    with_compiler = bundled.python(SERVE, 1, **DEPLOYED | {"PATH": "/usr/bin", "CC": "clang"})
    assert (with_compiler["value"][1], with_compiler["compiles"], with_compiler.err) == (
        [["stored", 0]],
        0,
        "",
    )


def test_it_is_reproducible_and_a_database_like_any_other(bundled):
    first = (bundled.folder / "out.zip").read_bytes()
    for words in ["bundle", "-o", "out.zip"], ["bundle", "out.zip", "-o", "out.zip"]:
        assert bundled.tunewell(*words).status == 0
        assert (bundled.folder / "out.zip").read_bytes() == first
        shutil.rmtree(bundled.home, ignore_errors=True)
    assert bundled.tunewell("validate", "out.zip").status == 0
    assert [each["config"] for each in bundled.tunewell("show", "out.zip", "--json").json] == [{"DELAY": 0}]


def test_binaries_come_from_other_machines_and_a_missing_one_is_named(bundled):
    bundled.tunewell("merge", bundled.home, "-o", "review.json", "--decisions-only")
    ran = bundled.tunewell("bundle", "review.json", "-o", "second.zip", TUNEWELL_HOME="elsewhere")
    assert "no binary is at hand for answer(n=1)" in ran.err
    for source in bundled.home, "out.zip":
        ran = bundled.tunewell(
            "bundle", "review.json", "-o", "second.zip", "--from", source, TUNEWELL_HOME="elsewhere"
        )
        assert "2 binaries" in ran.out and not ran.err


@pytest.mark.parametrize("mode", ["strict", "serve"])
def test_an_edited_header_is_never_served_the_old_binary(bundled, mode):
    bundled.write("inner.h", "// A comment makes no difference.\n#define VALUE 42\n")
    assert bundled.python(SERVE, 1, TUNEWELL_MODE=mode, **DEPLOYED)["value"][0] == [42]
    bundled.write("inner.h", "#define VALUE 43\n")
    ran = bundled.python(SERVE, 1, TUNEWELL_MODE=mode, **DEPLOYED)
    assert (
        ran.status == 1
        and ("the header inner.h has changed" if mode == "strict" else "from today's source") in ran.err
    )
    assert bundled.python(SERVE, 1, TUNEWELL_DATABASES="out.zip")["value"][0] == [43]


def test_a_binary_that_this_cpu_cannot_run_is_never_loaded(bundled):
    def demand_more(members, manifest):
        for each in manifest["binaries"]:
            each["needs"] += ["future_set"] * ("config" in each)

    rewritten(bundled.folder / "out.zip", demand_more)
    ran = bundled.python(SERVE, 1, TUNEWELL_MODE="strict", **DEPLOYED)
    assert "NotTuned" in ran.err and "need future_set, which this CPU lacks" in ran.err
    ran = bundled.python(SERVE, 1, **DEPLOYED | {"PATH": "/usr/bin", "TMPDIR": "/tmp"})
    assert (ran["value"][0], ran["compiles"]) == ([42], 1)


def test_a_damaged_binary_gives_way_to_the_next_and_validate_finds_it(bundled):
    def spoil(members, manifest):
        name = next(each["member"] for each in manifest["binaries"] if each.get("config") == {"DELAY": 0})
        members[name] = members[name][:-1] + b"!"

    rewritten(bundled.folder / "out.zip", spoil)
    ran = bundled.python(SERVE, 1, TUNEWELL_MODE="strict", **DEPLOYED)
    assert (ran["value"][:2], ran.warnings) == ([[42], [["stored", 2]]], 1)
    ran = bundled.tunewell("validate", "out.zip")
    assert ran.status == 1 and "checksum" in ran.out + ran.err


def test_nothing_is_unpacked_and_a_stranger_in_the_zip_is_a_finding(bundled, tmp_path):
    rewritten(
        bundled.folder / "out.zip",
        lambda members, _: members.update({"../escaped": b"x", f"{tmp_path}/absolute": b"x"}),
    )
    before = sorted(tmp_path.rglob("*"))
    assert bundled.python(SERVE, 1, TUNEWELL_MODE="strict", **DEPLOYED)["value"][0] == [42]
    assert bundled.tunewell("validate", "out.zip").status == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda members, manifest: manifest.update(version=3), "Upgrade tunewell"),
        (lambda members, manifest: manifest.update(binaries=[{"variant": 1}]), "manifest.json"),
        (lambda members, manifest: members.pop("database.json"), "has no database.json"),
        (lambda members, manifest: members.update({"database.json": b"{}"}), "checksum"),
    ],
)
def test_a_bundle_that_cannot_be_read_is_reported_and_never_overwritten(bundled, change, words):
    rewritten(path := bundled.folder / "out.zip", change)
    before = path.read_bytes()
    for command in ["show", "out.zip"], ["bundle", "-o", "out.zip"]:
        ran = bundled.tunewell(*command)
        assert (ran.status, words in ran.err, "Traceback" in ran.err, path.read_bytes()) == (
            2,
            True,
            False,
            before,
        )


def test_an_op_s_solvers_are_bundled(project):
    project.with_answer().write(
        "ops.py",
        """
        import tunewell as tw
        from kernels import answer
        slow = tw.Kernel("slow", tw.C("answer.c", entry="answer"), space=tw.Space({"DELAY": [9]}), key=["n"])
        op = tw.Op("op", [slow, answer])
    """,
    )
    project.python("from ops import op; op(1)")
    assert "2 binaries" in project.tunewell("bundle", "-o", "out.zip").out
    ran = project.python(
        "from ops import op; say([op(1), op.resolve(1).config])", TUNEWELL_MODE="strict", **DEPLOYED
    )
    assert ran["value"] == [42, {"solver": "answer", "DELAY": 0}]


def test_a_bundle_of_version_1_opens_whole():
    bundle = Bundle(FILES / "version1.zip")
    bundle.verify()
    assert [(each.kernel, each.problem, each.config) for each in bundle.decisions()] == [
        ("answer", {"n": 1}, {"DELAY": 0})
    ]
    assert {each.config["DELAY"] for each in bundle.measurements()} == {0, 2}
    assert [each.image[:4] for each in bundle.binaries()] == [b"\x7fELF"] * 4


ANSWER_OF_VERSION_1 = """
#include "outer.h"
int answer(long n) {
    for (volatile int i = 0; i < DELAY * 20000; i++) {}
    return VALUE;
}
"""


def test_the_digests_that_version_1_stored_are_still_those_of_the_same_kernel(project):
    """Or every decision that users have shipped would stop being exact."""
    [decision] = Bundle(FILES / "version1.zip").decisions()
    code = "from kernels import answer; say([answer._declaration.build.source, answer._declaration.space])"
    project.with_answer().write("answer.c", ANSWER_OF_VERSION_1)
    assert project.python(code)["value"] == [decision.build.source, decision.space]


def test_a_miss_of_version_1_reads_the_same_however_the_log_was_kept(tmp_path):
    line = (FILES / "version1.log").read_text().strip()
    [miss] = read_misses(FILES / "version1.log")
    assert (miss.kernel, miss.problem, miss.served, miss.module, miss.arguments) == (
        "answer",
        {"n": 5},
        "nearest",
        "kernels",
        {"n": 5},
    )
    structured = json.dumps({"level": "WARNING", "message": line})
    kept = [
        line.encode("utf-16"),
        f"\ufeff{line}\r\n".encode(),
        b"\xff\x00 " + line.encode(),
        gzip.compress(line.encode()),
    ]
    for data in [*kept, structured.encode(), json.dumps({"log": structured}).encode()]:
        (tmp_path / "log").write_bytes(data)
        assert read_misses(tmp_path / "log") == [miss]
    (tmp_path / "log").write_text(line.replace('miss": 1', 'miss": 2'))
    with pytest.raises(tw.Error, match=r"line 1.*Upgrade"):
        read_misses(tmp_path / "log")


def test_f26_a_bucket_s_runners_up_travel_with_its_decision(project):
    project.with_answer().write(
        "kernels.py",
        """
        import tunewell as tw
        space = tw.Space({"DELAY": [0, 1, 4]}, where="n % 2 == 0 or DELAY > 0")
        answer = tw.Kernel("answer", tw.C("answer.c"), space=space, key=["n"], bucket={"n": tw.pow2})
    """,
    )
    project.python(SERVE, 8)
    project.tunewell("merge", project.home, "-o", "review.json", "--decisions-only")
    project.tunewell("bundle", "review.json", "-o", "out.zip")
    ran = project.python(SERVE, 8, 7, TUNEWELL_MODE="strict", **DEPLOYED)
    assert ran["value"][1] == [["stored", 0], ["stored", 1]]


@pytest.mark.needs("clang")
def test_a_guess_takes_a_bundled_binary_and_a_decision_without_one_holds_only_for_its_compiler(bundled):
    broken = DEPLOYED | {"CC": "/bin/false", "TMPDIR": "/tmp"}
    assert bundled.python(SERVE, 5, TUNEWELL_MODE="serve", **broken)["value"][:2] == [[42], [["nearest", 0]]]
    bundled.tunewell("convert", "out.zip", "plain.json")
    bundled.tunewell("bundle", "plain.json", "-o", "bare.zip", TUNEWELL_HOME="empty")
    settings = {"TUNEWELL_DATABASES": "bare.zip", "TUNEWELL_HOME": "other", "TUNEWELL_MODE": "serve"}
    origins = [bundled.python(SERVE, 1, CC=cc, **settings)["value"][1][0][0] for cc in ("cc", "clang")]
    assert origins == ["stored", "nearest"]
