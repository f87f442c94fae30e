"""Never stale, never twice: what makes a new binary or decision, and what does not."""

import os
import shutil
import subprocess

import pytest
from fake_clock import TAKES
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import ANSWER, CALL_ANSWER

import tunewell as tw
from tunewell.toolchain.compiler import find_compiler
from tunewell.toolchain.inputs import bare

pytestmark = pytest.mark.usefixtures("primed")


def outcome(project, code=CALL_ANSWER, **environment):
    ran = project.python(code, **environment)
    return ran["value"], ran["compiles"], ran["trials"]


def answer(project, **keywords):
    """In this process. A new declaration reads the files again."""
    before = tw.stats()["compiles"]
    value = tw.Kernel(
        "answer", tw.C(project.folder / "answer.c", **keywords), space=tw.Space({"DELAY": [0]})
    )(1)
    return value, tw.stats()["compiles"] - before


def test_f5_a_nested_header_is_edited_keeping_its_size_and_time(project):
    assert outcome(project.with_answer()) == (42, 3, 3)
    before = os.stat(inner := project.folder / "inner.h")
    inner.write_text("#define VALUE 43\n")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outcome(project) == (43, 3, 3)
    inner.write_text("#define VALUE 42\n")
    assert outcome(project) == (42, 0, 0)


@pytest.mark.parametrize("flag", ["-I", "-isystem", "-iquote", "-idirafter"])
def test_f5_a_new_header_that_shadows_another_or_an_edit_in_any_folder(project, flag):
    (project.with_answer().folder / "inner.h").unlink()
    project.write("early/other.h", "")
    flags = [flag, project.folder / "early", f"{flag}{project.folder / 'late'}"]
    for name, value in ("late", 1), ("late", 2), ("early", 3):
        project.write(f"{name}/inner.h", f"#define VALUE {value}\n")
        assert [answer(project, flags=flags) for _ in range(2)] == [(value, 1), (value, 0)]


@pytest.mark.parametrize(
    ("outer", "flags"),
    [
        ('#if __has_include("extra.h")\n#include "extra.h"\n#else\n#define VALUE 1\n#endif\n', []),
        ("#include NAME\n", ['-DNAME="extra.h"']),
        ("#define TEXT(x) #x\n#define NAME(x) TEXT(x.h)\n#include NAME(extra)\n", []),
        ('# /* odd */ inc\\\nlude "extra.h"\n', []),
        ("", ["-include", "extra.h"]),
        ("", ["@flags.txt"]),
    ],
    ids=["has_include", "macro", "pasted", "spliced", "forced", "response"],
)
def test_f5_every_way_to_reach_a_header(project, monkeypatch, outer, flags):
    monkeypatch.chdir(project.with_answer().folder)
    project.write("outer.h", outer)
    project.write("flags.txt", "-include extra.h")
    if "has_include" in outer:
        assert answer(project) == (1, 1)
    for value in 2, 3:
        project.write("extra.h", f"#define VALUE {value}\n")
        assert [answer(project, flags=flags) for _ in range(2)] == [(value, 1), (value, 0)]


def test_a_further_source_file_counts_by_its_content(project):
    project.with_answer("other()").write("outer.h", 'int other(void);\n#include "inner.h"\n')
    for value in 1, 2:
        other = project.write("other.c", f"int other(void) {{ return {value}; }}")
        assert answer(project, flags=[other]) == (value, 1)


def test_a_header_that_is_edited_in_a_running_process_never_poisons_the_cache(project):
    kernel = tw.Kernel(
        "answer", tw.C(project.with_answer().folder / "answer.c"), space=tw.Space({"DELAY": [0, 1]})
    )
    assert kernel.run({"DELAY": 1}, 1) == 42
    project.write("inner.h", "#define VALUE 43\n")
    with pytest.warns(UserWarning, match="edited while this process ran"):
        kernel.run({"DELAY": 0}, 1)
    project.write("inner.h", "#define VALUE 42\n")
    assert answer(project) == (42, 1)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it names x86 CPUs")
def test_f6_two_cpus_that_share_a_cache_do_not_share_binaries(project):
    project.with_answer().write(
        "inner.h", "#ifdef __SSE4_2__\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n"
    )
    stub = project.compiler(
        'for word; do shift; [ "$word" = -march=native ] && word=-march=$CPU; set -- "$@" "$word"; done'
    )
    runs = [outcome(project, CC=stub, CPU=cpu) for cpu in ("x86-64", "nehalem", "x86-64")]
    assert runs == [(1, 3, 3), (2, 3, 3), (1, 0, 0)]


def test_f7_a_swapped_compiler_rebuilds_and_a_winner_that_it_rejects_is_set_aside(project):
    code = "from kernels import answer; answer(1); say(answer.resolve(1).config['DELAY'])"
    assert outcome(project.with_answer(), code, CC=project.compiler()) == (0, 3, 3)
    assert outcome(project, code, CC=project.compiler("# another build")) == (0, 1, 0)
    stub = project.compiler('case "$*" in *-DDELAY=0*) echo "unsupported" >&2; exit 1;; esac')
    # The runner-up is checked against the default, so both are built.
    assert outcome(project, code, CC=stub, TUNEWELL_MODE="strict") == (1, 2, 0)
    assert outcome(project, code, CC=stub) == (1, 0, 2)
    ran = project.python(code, CC=stub)
    assert (ran["value"], ran["trials"], ran.err) == (1, 0, "")


def test_f7_the_compiler_behind_a_launcher_counts_too(project):
    project.with_answer()
    for comment, compiles in ("# one", 3), ("# two", 1), ("# two", 0):
        assert outcome(project, CC=f"env {project.compiler(comment)}")[:2] == (42, compiles)


def test_f7_flags_and_the_environment_that_change_the_code(project, monkeypatch):
    (project.with_answer().folder / "inner.h").unlink()
    for variable in "CPATH", "C_INCLUDE_PATH":
        for value in len(variable), len(variable) + 1:
            monkeypatch.setenv(
                variable, str(project.write(f"{value}/inner.h", f"#define VALUE {value}\n").parent)
            )
            assert answer(project) == (value, 1)
        monkeypatch.delenv(variable)
    project.write("inner.h", "")
    assert [answer(project, flags=[f"-DVALUE={value}"]) for value in (1, 2, 1)] == [(1, 1), (2, 1), (1, 0)]
    stub = project.compiler(flags="$EXTRA")
    assert [outcome(project, CC=stub, EXTRA=f"-DVALUE={value}")[0] for value in (5, 6)] == [5, 6]


COUNTING_CHILDREN = """
children = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and children.append(event))
from kernels import answer
say([answer(1), bool(children)])
"""


def test_gcc_is_not_asked_again_until_something_that_it_reads_has_changed(project, monkeypatch):
    for name in "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "SOURCE_DATE_EPOCH":
        monkeypatch.delenv(name, raising=False)
    project.with_answer(keywords=f', flags=["-I{project.folder / "later"}"]')
    project.write("inner.h", "#ifndef VALUE\n#define VALUE 1\n#endif\n")
    assert [outcome(project, COUNTING_CHILDREN, CC="gcc")[0] for _ in range(2)] == [[1, True], [1, False]]
    for value in 2, 3:  # gcc reads this header unasked, so only its own answer can show the change.
        project.write("later/stdc-predef.h", f"#define VALUE {value}\n")
        assert outcome(project, COUNTING_CHILDREN, CC="gcc")[0] == [value, True]


def test_a_compiler_behind_a_script_is_asked_in_every_process(project):
    project.with_answer()
    stub = project.compiler()
    assert [outcome(project, COUNTING_CHILDREN, CC=stub)[0] for _ in range(2)] == [[42, True]] * 2


def test_f8_closures_of_constants_share_nothing(spent):
    def make(value):
        source = tw.C("int k(void) { return VALUE + 0 * MODE; }", constants=lambda problem: {"VALUE": value})
        return tw.Kernel("k", source, space=tw.Space({"MODE": [0]}))

    assert [(make(value)(), spent("compiles"), spent("trials")) for value in (1, 2, 1)] == [
        (1, 1, 1),
        (2, 1, 1),
        (1, 0, 0),
    ]


def test_f10_moving_everything_and_adding_blank_lines_costs_nothing(project, tmp_path):
    project.with_answer(keywords=', flags=["-I", "include"]')
    (project.folder / "include").mkdir()
    (project.folder / "inner.h").rename(project.folder / "include/inner.h")
    assert outcome(project, PYTHONHASHSEED=1) == (42, 3, 3)
    project.folder = project.folder.rename(tmp_path / "moved elsewhere")
    shutil.move(project.home, moved := tmp_path / "moved home")
    for name in "answer.c", "kernels.py":
        project.write(name, "\n\n\n" + (project.folder / name).read_text())
    code = f"sys.path.insert(0, os.getcwd()); os.chdir('/'); {CALL_ANSWER}"
    assert outcome(project, code, PYTHONHASHSEED=2, TUNEWELL_HOME=moved) == (42, 0, 0)
    project.write("answer.c", "// A comment.\n" + ANSWER.replace("    ", "\t"))
    assert outcome(project, TUNEWELL_HOME=moved) == (42, 1, 0)


def test_lines_count_for_a_binary_that_can_tell_them(project):
    assert answer(project.with_answer("__LINE__")) == (5, 1)
    project.write("answer.c", "\n" + ANSWER)
    assert answer(project) == (6, 1)


def test_the_fingerprint_is_the_version_else_the_real_path_else_the_name(project, monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    talkative = project.compiler(
        '[ "$1" = --version ] && echo "stub 1.2 in $LC_ALL" && exit', name="talkative"
    )
    assert [find_compiler(talkative).fingerprint for _ in range(2)] == ["stub 1.2 in C\n"] * 2
    assert (project.folder / "cc.log").read_text() == "--version\n"
    silent = project.compiler('[ "$1" = --version ] && echo "no such flag" && exit 1', name="silent")
    os.symlink(silent, project.folder / "bin/link")
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}:{os.environ['PATH']}")
    assert find_compiler("link").fingerprint == os.path.realpath(silent)
    assert find_compiler("no-such-cc -m64").fingerprint == "no-such-cc -m64"


@pytest.mark.parametrize("name", ["gcc", pytest.param("clang", marks=pytest.mark.needs("clang"))])
def test_a_known_compiler_is_named_by_its_version_and_no_path(name):
    assert find_compiler(name).label.startswith(name + " ") and "/" not in find_compiler(name).fingerprint


TOKENS = ["a", "b1", "+", "-", "(", ")", ";", "1'000", '"x  // y"', "'\"'", '"/*"', 'R"(a\n\n b)"']
GAPS = [" ", "\t ", "/* c */", " /* a\nb */ ", " \\\n "]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(TOKENS), min_size=1, max_size=5), max_size=4),
    st.randoms(use_true_random=False),
)
def test_only_tokens_and_line_ends_decide_the_bare_text(lines, rng):
    def spelt(gaps, ends):
        return "".join(
            "".join(token + rng.choice(gaps) for token in line) + rng.choice(ends) for line in lines
        )

    plain = bare(spelt([" "], ["\n"]))
    assert bare(spelt(GAPS, ["\n", "\n\n  ", "// it's \"\n"])) == plain
    assert all(token in plain for line in lines for token in line)


def test_spaces_that_matter_are_kept():
    assert bare("a + +b") != bare("a ++b")
    assert bare("#define F (x)") != bare("#define F(x)")
    assert bare("#define A 1\nB") != bare("#define A 1 B")


@pytest.mark.parametrize("way", ["system header", "object file", "macro in a header"])
def test_a_winner_is_checked_again_when_its_binary_changes_under_the_decision(project, way, spent):
    text = TAKES + "int k(void) { takes(SLOW ? 1 : 0.01); return SLOW ? 1 : value(); }"

    def call(value):
        header = project.write("system/value.h", f"int value(void) {{ return {value}; }}")
        flags, prelude = ["-isystem", header.parent], "#include <value.h>\n"
        if way == "object file":
            subprocess.run(["cc", "-fPIC", "-xc", "-c", header, "-o", project.folder / "value.o"], check=True)
            flags, prelude = [project.folder / "value.o"], "int value(void);\n"
        elif way == "macro in a header":
            project.write("system/names.h", '#define NAME "value.h"\n')
            flags, prelude = ["-I", header.parent], '#include "names.h"\n#include NAME\n'
        space = tw.Space({"SLOW": [1, 0]})
        kernel = tw.Kernel(
            "k", tw.C(prelude + text, flags=flags), space=space, reference=lambda: {"return": 1}
        )
        return kernel(), kernel.resolve().config["SLOW"], spent("searches")

    is_new_build = way == "macro in a header"  # Otherwise the runner-up takes over, with no search.
    assert [call(1), call(1), call(2), call(2)] == [(1, 0, 1), (1, 0, 0), (1, 1, is_new_build), (1, 1, 0)]
