import pytest
from fake_clock import TAKES, spend
from projects import ones

import tunewell as tw
from tunewell.catalog.open import open_database

pytestmark = pytest.mark.usefixtures("primed")

TEXT = """
void scale(long n, REAL *y) {
    takes(0.01 + DELAY * 0.1);
    for (long i = 0; i < n; i++) y[i] *= FACTOR;
}
"""


def compiled(name, delays, real="float", factor=2, where=(), **keywords):
    source = tw.C(TAKES + TEXT, entry="scale", flags=[f"-DREAL={real}", f"-DFACTOR={factor}"], **keywords)
    return tw.Kernel(name, source, space=tw.Space({"DELAY": delays}, where=where), key=["n"])


def slowly(n, y, *, WAIT):
    spend(WAIT)
    y[:n] *= 2


def op(*kernels, **keywords):
    return tw.Op("scale", kernels, reference=lambda n, y: {"y": 2 * y}, **keywords)


def python():
    return tw.Kernel("python", tw.Python(slowly), space=tw.Space({"WAIT": [1]}), key=["n"])


def test_rivals_of_either_kind_are_tuned_as_one_and_remembered(spent, home):
    for origin in "tuned", "stored":
        scale = op(python(), compiled("wrong", [0], factor=3), compiled("right", [4, 1]))
        decision = scale.resolve(8, y := ones(8))
        assert (decision.origin, decision.config) == (origin, {"solver": "right", "DELAY": 1})
        assert sorted((each.config["solver"], each.status) for each in decision.measurements) == [
            ("python", "ok"),
            ("right", "ok"),
            ("right", "ok"),
            ("wrong", "wrong_result"),
        ]
        scale(8, y), scale(8, y), scale.run({"solver": "python", "WAIT": 0}, 8, y)
        assert set(y) == {8}
    assert (spent("trials"), [each.kernel for each in open_database(home).decisions()]) == (4, ["scale"])


def test_members_that_do_not_apply_are_skipped_cold_and_warm():
    scale = op(
        compiled("even", [0], where="n % 2 == 0"), compiled("any", [3]), compiled("double", [3], "double")
    )
    for _ in range(2):
        for n, dtype, solver in (8, "f4", "even"), (7, "f4", "any"), (8, "f8", "double"):
            assert scale.resolve(n, ones(n, dtype)).config["solver"] == solver
            scale(n, y := ones(n, dtype))
            assert set(y) == {2}
        with pytest.raises(tw.ArgumentError, match=r"(?s)No solver.*must be float32.*must be float64"):
            scale(8, ones(8, "i4"))


def test_a_warm_solver_still_checks_sizes():
    scale = op(compiled("only", [0], sizes={"y": "n"}))
    scale(8, ones(8)), scale(8, ones(8))
    with pytest.raises(tw.ArgumentError, match="needs at least"):
        scale(8, ones(7))


def test_one_budget_reaches_every_solver_and_an_edit_to_one_retunes(spent):
    with tw.options(budget=5):
        decision = op(compiled("many", range(1, 40)), compiled("one", [0])).resolve(8, ones(8))
        assert (len(decision.measurements), decision.config["solver"]) == (5, "one")
        edited = op(compiled("many", range(1, 40), factor="2.0f"), compiled("one", [0]), mode="serve")
        assert edited.resolve(8, ones(8)).origin == "inherited"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: op(), "one or more"),
        (lambda: op(python(), python()), "its own name"),
        (
            lambda: op(python(), tw.Kernel("k", tw.Python(slowly), space=tw.Space({"WAIT": [1]}))),
            "differ in `key`",
        ),
        (lambda: op(tw.Kernel("k", tw.Python(print), space=tw.Space({"solver": [1]}))), "Rename"),
        (
            lambda: op(python(), tw.Kernel("k", tw.Python(lambda n, z: 0), space=tw.Space({}), key="n"))(
                1, ones(1)
            ),
            "same arguments",
        ),
        (lambda: op(python()).run({"solver": "pyton", "WAIT": 1}, 1, ones(1)), "Did you mean 'python'"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(tw.Error, match=words):
        mistake()
