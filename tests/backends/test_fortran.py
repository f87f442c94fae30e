import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import ones, statuses

import tunewell as tw
from tunewell.backends.fortran.procedure import _extents
from tunewell.backends.native import program
from tunewell.backends.native.layouts import extent_of
from tunewell.core.expressions import scope_of

pytestmark = [pytest.mark.needs("gfortran"), pytest.mark.usefixtures("primed")]
ONE = tw.Space({"UNUSED": [0]})

MODULE = """
module grids
  implicit none
  private
  public :: shift
  integer, parameter :: wp = selected_real_kind(12)
contains
  subroutine shift(n, m, step, a, b) {binding}
    integer, value :: n
    integer, intent(in) :: m
    real(wp), intent(in) :: step, &
      a(0:n-1, m)
    real(wp), intent(out) :: b(n, m)
    integer :: i, j
    !$omp parallel do
    do j = 1, m
      INNER
      do i = 1, n
        b(i, j) = a(i - 1, j) + step * j
      end do
    end do
  end subroutine
end module
"""
FIXED = """\
C     A dot product, as it was written in 1978. It's upper case.
      REAL*8 FUNCTION DOT(N, X, Y,                                      DOT00010
     &                    INFO)
      IMPLICIT REAL*8 (A-H, O-Z)
      DIMENSION X(N), Y(*)
      DOT = 0
      DO 10 I = 1, N
         DOT = DOT + X(I) * Y(I)
   10 CONTINUE
      INFO = N
      END
"""


def kernel(text, name="f", space=ONE, **keywords):
    return tw.Kernel(name, tw.Fortran(text, **keywords), space=space)


def grid(n=3, m=2):
    return np.asfortranarray(np.arange(n * m, dtype="f8").reshape(n, m))


@pytest.mark.parametrize(
    ("binding", "entry"), [("", "SHIFT"), ("bind(c)", "grids::shift"), ("bind(c, name='Moved')", "Moved")]
)
def test_a_module_s_procedure_by_value_and_by_reference_in_column_major_order(binding, entry):
    source = tw.Fortran(MODULE.format(binding=binding), entry=entry, flags=["-fopenmp"])
    shift = tw.Kernel(
        "k",
        source,
        space=tw.Space({"INNER": tw.Unroll([4])}),
        reference=lambda n, m, step, a, b: {"b": a + step * np.arange(1, m + 1)},
    )
    a = grid()
    a.flags.writeable = False
    for _ in range(2):
        shift(3, 2, 0.5, a, b := grid())
        np.testing.assert_array_equal(b, a + np.array([0.5, 1]))
        for arguments, words in (
            ((3, 2, 0.5, np.ascontiguousarray(a), b), "C order.*asfortranarray"),
            ((2, 3, 0.5, a, b), r"has the shape \(3, 2\), but is declared as \(2, 3\)"),
            ((3, 3, 0.5, a, b), "has 6 elements, but needs at least"),
            ((3, 2, 0.5, b, a), r"read-only.*intent\(in\)"),
            ((3, 2, 0.5, a.astype("f4"), b), "must be float64"),
            ((2**31, 2, 0.5, a, b), "overflows"),
            ((3, 2, 0.5, None, b), "not `optional`"),
        ):
            with pytest.raises(tw.ArgumentError, match=words):
                shift(*arguments)
    assert type(shift.__call__).__name__.startswith("builtin")


@pytest.mark.parametrize("is_file", [False, True])
def test_fixed_form_with_implicit_types_a_result_and_a_number_that_is_assigned(is_file, project):
    (path := project.folder / "dot.f").write_text(FIXED)
    dot, info = kernel(path if is_file else FIXED, "dot"), np.zeros(1, "i4")
    assert [dot(n, ones(4, "f8"), 2 * ones(4, "f8"), info) for n in (4, 3)] == [8, 6]
    assert info[0] == 3
    with pytest.raises(tw.ArgumentError, match="array of one element"):
        dot(4, ones(4, "f8"), ones(4, "f8"), 0)


@pytest.mark.parametrize("binding", ["", "bind(c)"])
@pytest.mark.parametrize("has_launcher", [True, False])
def test_assumed_shapes_and_optional_arrays(binding, has_launcher, monkeypatch):
    monkeypatch.setattr(program, "layouts_are_known", lambda: has_launcher)
    text = f"""
    subroutine f(a, z, sums, bias) {binding}
      real(8), intent(in) :: a(:, :)
      complex, intent(in) :: z
      complex, intent(out) :: sums(0:)
      integer, intent(in), optional :: bias(:)
      sums = z * sum(a, 1) + ubound(sums, 1)
      if (present(bias)) sums = sums + bias
    end"""
    f = kernel(text)
    for n, m in (3, 2), (3, 2), (5, 4), (0, 2):
        for bias in None, np.arange(m, dtype="i4"):
            f(a := grid(n, m), 2j, sums := ones(m, "c8"), bias)
            np.testing.assert_array_equal(sums, 2j * a.sum(0) + m - 1 + (0 if bias is None else bias))
    with pytest.raises(tw.ArgumentError, match="rank 2"):
        f(ones(6, "f8"), 2j, ones(2, "c8"), None)


def test_derived_types_logicals_and_a_complex_result():
    text = """
    module m
      use iso_c_binding
      type, bind(c) :: inner
        integer(c_int16_t) :: k
      end type
      type, bind(c) :: settings
        type(inner) :: count
        real(c_double) :: weights(2)
      end type
    contains
      complex(8) function f(s, t, on, z)
        type(settings), value :: s
        type(settings), intent(in) :: t
        logical, intent(in) :: on
        complex(8), value :: z
        f = merge(z * s%count%k, z, on) + t%weights(2)
      end function
    end module"""
    fields = [("count", [("k", "i2")]), ("weights", "f8", 2)]
    f, s = kernel(text), np.array(((3,), (1, 2)), np.dtype(fields, align=True))[()]
    assert [f(s, s, on, 1j) for on in (True, False, True)] == [2 + 3j, 2 + 1j, 2 + 3j]
    with pytest.raises(tw.ArgumentError, match="does not fit `struct settings`"):
        f(np.zeros((), fields)[()], s, True, 1j)


def test_extents_follow_each_problem_s_constants_and_a_real_macro_is_a_double():
    text = """
    real(8) function f(n, a)
      implicit none
      integer, value :: n
      real(8), intent(in) :: a(ROWS, 2)
      f = a(ROWS, 2) * SCALE
    end"""
    source = tw.Fortran(text, constants=lambda problem: {"ROWS": problem["n"]})
    f = tw.Kernel("f", source, space=tw.Space({"SCALE": [0.1]}), key=["n"])
    for _ in range(2):
        assert [f(n, grid(n)) for n in (3, 4)] == [5 * 0.1, 7 * 0.1]
        with pytest.raises(tw.ArgumentError, match=r"declared as \(3, 2\)"):
            f(3, grid(4))


def test_a_kind_that_constants_choose_needs_a_signature_which_is_checked():
    text = "subroutine f(n, y)\nimplicit none\ninteger, value :: n\nreal(WP) :: y(n)\ny = 2 * y\nend"

    def declare(**keywords):
        return kernel(
            text, constants=lambda problem: {"WP": 4 if problem["y.dtype"] == "float32" else 8}, **keywords
        )

    with pytest.raises(tw.Error, match=r'signature="void f\(.*T is left open'):
        declare()(4, ones(4))
    f = declare(signature="void f(int count, T *y)")
    for y in ones(4), ones(4, "f8"):
        f(4, y)
        assert y.sum() == 8
    with pytest.raises(tw.ArgumentError, match="int32, which does not fit"):
        f(4, ones(4, "i4"))
    with pytest.raises(tw.ArgumentError, match="at least count = 5"):
        f(5, ones(4))
    for wrong in "void f(long n, T *y)", "void f(int n, const T *y)", "void f(T *y, int n)":
        with pytest.raises(tw.TuningError, match=r'signature="void f\(int32_t n, float \*y\)"'):
            declare(signature=wrong)(y=ones(4), n=4)


def test_a_flag_that_changes_a_kind_is_that_config_s_failure():
    text = "subroutine f(y)\nreal :: y(4)\ny = 2\nend"
    decision = kernel(text, space=tw.Space({"F": tw.Flags([None, "-fdefault-real-8"])})).resolve(ones(4))
    assert statuses(decision, "F") == {None: "ok", "-fdefault-real-8": "compile_error"}


USER = """
import tunewell as tw
f = tw.Kernel("f", tw.{source}, space=tw.Space({{"UNUSED": [0]}}))
say(f())
"""
USES = "integer function f() bind(c)\n{}\nf = len(word // 'x')\nend\n"
WORD = "character(*), parameter :: word = 'a' // '{}'\n"


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("Fortran('f.f90')", "include 'word.inc'"),
        ("Fortran('f.f90')", '#include "word.inc"'),
        ("Fortran('f.f90', flags=['words.f90'])", "use words"),
        ("Fortran('f.f90', flags=['-Ibuilt'])", "USE :: &\n  Words, only: word"),
        ("C('int f(void);\\nint g(void) { return f(); }', entry='g', flags=['f.f90'])", "include 'word.inc'"),
    ],
)
def test_editing_an_included_file_or_a_used_module_makes_the_binary_stale(project, source, line):
    project.write("f.f90", USES.format(line))
    project.write("words.f90", "module words\ninclude 'word.inc'\nend module\n")
    (project.folder / "built").mkdir()
    seen = []
    for word in "b", "b", "bcd":
        project.write("word.inc", WORD.format(word))
        subprocess.run(["gfortran", "-fsyntax-only", "-Jbuilt", "words.f90"], cwd=project.folder, check=True)
        ran = project.python(USER.format(source=source))
        seen.append((ran["value"], ran["compiles"]))
    assert seen == [(3, 1), (3, 0), (5, 1)]
    assert not list(project.folder.glob("*.mod"))


def test_fortran_among_the_flags_does_not_make_c_look_like_cpp(project):
    project.write("f.f90", "integer function f() bind(c)\ninteger, parameter :: two = 2\nf = two\nend\n")
    source = tw.C("int f(void);\nint g(void) { return f(); }", flags=[str(project.folder / "f.f90")])
    assert tw.Kernel("g", source, space=ONE)() == 2


def test_a_bundle_serves_with_no_compiler(project):
    project.write("dot.f", FIXED)
    declaration = "dot = tw.Kernel('dot', tw.Fortran('dot.f'), space=tw.Space({'UNUSED': [0, 1]}))\n"
    call = declaration + "say(dot(3, np.ones(3), np.ones(3), np.zeros(1, 'i4')))"
    assert project.python(call)["value"] == 3
    assert project.tunewell("bundle", "-o", "dot.zip").status == 0
    elsewhere = {"TUNEWELL_HOME": project.folder / "empty", "PATH": project.folder / "nothing"}
    ran = project.python(call, TUNEWELL_DATABASES="dot.zip", TUNEWELL_MODE="strict", **elsewhere)
    assert (ran["value"], ran["compiles"]) == (3, 0)
    assert "Install gfortran" in project.python(call, **elsewhere).err


def test_inspect_judges_unrolling_and_flags():
    space = tw.Space({"INNER": tw.Unroll([None, 8]), "F": tw.Flags([None, "-O1", "-Wall"])})
    shift = kernel(MODULE.format(binding=""), "shift", space)
    seen = shift.inspect({"INNER": 8, "F": "-O1"})
    assert "__grids_MOD_shift:" in seen.assembly and seen.hints == {"INNER": True, "F": True}
    assert shift.inspect({"INNER": None, "F": "-Wall"}).hints["F"] is False


@pytest.mark.parametrize(
    ("text", "keywords", "words"),
    [
        ("subroutine f(y)\nreal y\ny = = 1\nend", {}, r"(?s)does not compile.*<f>:3:.*Error"),
        ("subroutine ff(y)\nend", {}, "Did you mean 'ff'"),
        ("subroutine f(y)\nuse absent\nend", {}, r"(?s)absent\.mod.*name the module's source"),
        ("subroutine f(y)\ncharacter(*) y\nend", {}, "argument y of f cannot be passed"),
        ("subroutine f(y)\nreal, allocatable :: y(:)\nend", {}, "cannot be passed"),
        ("subroutine f(y)\nreal(10) y\nend", {}, "cannot be passed"),
        ("subroutine f(y)\ninterface\nsubroutine y()\nend\nend interface\nend", {}, "cannot be passed"),
        ("function f(y)\nreal f(2)\nf = y\nend", {}, "What f returns"),
        (
            "module m\nprivate\ncontains\nsubroutine f(y)\nend\nend",
            {},
            "(?s)undefined reference.*procedure public",
        ),
        ("subroutine f(y)\nend", {"compiler": "no-such-fc"}, "no-such-fc.*not found"),
        ("subroutine f(y)\nend", {"compiler": "gcc"}, "is not gfortran"),
        ("subroutine f(y)\nend", {"flags": ["-lno-such"]}, "cannot find -lno-such"),
        ("subroutine f(y)\nend", {"space": tw.Space({"H": tw.Inline()})}, "no mark"),
    ],
)
def test_a_faulty_declaration_says_what_to_do(text, keywords, words):
    with pytest.raises(tw.Error, match=words):
        kernel(text, **keywords)(1.0)


BOUNDS = st.recursive(
    st.sampled_from([("f:n", 7), ("f:m", 3), ("2_8", 2), ("-1", -1)]),
    lambda inner: st.one_of(
        st.builds(lambda a, b: (f"(+ {a[0]} {b[0]})", a[1] + b[1]), inner, inner),
        st.builds(lambda a, b: (f"(- {a[0]} {b[0]})", a[1] - b[1]), inner, inner),
        st.builds(lambda a, b: (f"(* {a[0]} {b[0]})", a[1] * b[1]), inner, inner),
        st.builds(lambda a, b: (f"__max_i4[[(({a[0]}) ({b[0]}))]]", max(a[1], b[1])), inner, inner),
        st.builds(lambda a: (f"(** (parens {a[0]}) 2)", a[1] ** 2), inner),
        st.builds(lambda a: (f"__mod_i4[[(({a[0]}) (5))]]", a[1] % 5), inner.filter(lambda a: a[1] >= 0)),
        st.builds(lambda a: (f"(U- (parens {a[0]}))", -a[1]), inner),
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(BOUNDS, BOUNDS)
def test_any_bounds_give_their_extent(low, high):
    [text] = _extents(f"{low[0]} {high[0]} ", 1, "f")
    assert extent_of(text, {"n", "m"}, ())(scope_of({"n": 7, "m": 3})) == high[1] - low[1] + 1


def test_the_example_is_tuned_exported_and_built(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "examples/fortran", tmp_path / "example")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | {"PATH": path, "TUNEWELL_BUDGET": "3"}
    subprocess.run(["make", "N=24"], cwd=folder, env=settings, check=True)
    assert subprocess.run([folder / "main"], capture_output=True, text=True).stdout == "mean: 2.00\n"
    assert "-DTILE_J=" in (folder / "tuned.rsp").read_text()
    # The module file that the build left beside the source is none of its inputs.
    subprocess.run(["make", "-B", "N=24"], cwd=folder, env=settings | {"TUNEWELL_MODE": "strict"}, check=True)


@pytest.mark.parametrize(("comment", "flags"), [("!", []), ("C", ["-ffixed-form"])])
def test_no_comment_hides_code_from_the_compiler(comment, flags):
    text = f"""
      integer function f()
{comment} It reads data/*.nc
      f = len('!/*') ! and /* too
{comment} and */ this, drawn as /\\
      f = f + 1
      end
"""
    assert kernel(text, flags=flags)() == 4


def test_a_macro_that_moves_code_across_column_72_is_that_config_s_failure():
    def found(line, **keywords):
        text = f"C     Fixed form.\n      INTEGER FUNCTION F()\n{line}\n      END\n"
        space = tw.Space({"TT": [10, 1, 100]})
        return list(
            statuses(tw.Kernel("f", tw.Fortran(text, **keywords), space=space).resolve(), "TT").items()
        )

    full = "      F = 0 * TT +".ljust(68) + "1000"
    for line, failing in (full, {100}), (full + "00000010", {1, 100}), (full[:-9] + "1 ! Notes.", set()):
        assert {value for value, status in found(line) if status != "ok"} == failing
    assert {status for _, status in found(full, flags=["-ffixed-line-length-none"])} == {"ok"}


def test_a_number_that_a_called_subroutine_sets_is_an_output():
    text = """
    subroutine f(n, x, total)
      real x(n)
      call add(n + 0, x(1:n), total, n)
    end
    recursive subroutine add(n, x, total, m)
      real x(n)
      if (n < 0) call add(m, x, total, m)
      total = sum(x)
    end"""
    f = kernel(text)
    f(4, ones(4), total := np.zeros((), "f4"))
    assert total == 4
    with pytest.raises(tw.ArgumentError, match=r"n of f is read as an input.*intent\(out\)"):
        f(np.array(4, "i4"), ones(4), total)


def test_a_macro_that_the_preprocessor_misses_is_not_left_as_a_variable(project):
    project.write("body.inc", "f = NB\n")

    def declare(line):
        path = project.write("f.f90", f"integer function f()\n{line}\nend\n")
        return kernel(path, space=tw.Space({"NB": [8]}))

    for line in "f = nb", "include 'body.inc'":
        with pytest.raises(tw.TuningError, match="uses NB where it is no macro"):
            declare(line)()
    for line in '#include "body.inc"', "nb = NB\nf = nb", "do nb = 1, NB\nf = nb\nend do":
        assert declare(line)() == 8
