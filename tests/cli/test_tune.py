"""The loop from production, and a cluster on this machine."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from projects import SAXPY, finish, wait_until

import tunewell as tw
from tunewell.catalog.misses import read_misses
from tunewell.core import errors
from tunewell.runtime.arguments import NeedsInputs, arguments_for
from tunewell.runtime.finder import load_kernel

pytestmark = pytest.mark.usefixtures("primed")

KERNELS = """
import tunewell as tw
saxpy = tw.Kernel("saxpy", tw.C("saxpy.c"), space=tw.Space({"BLOCK": [4, 64]}), key=["n"],
                  bucket={"n": tw.pow2}, reference=lambda n, a, x, y: {"y": a * x + y})
"""
SERVE = """
    import logging; logging.basicConfig(filename="server.log")
    from kernels import saxpy
    for n in map(int, sys.argv[1:]):
        saxpy(n, 2.0, np.full(n, 12345.5, np.float32), y := np.ones(n, np.float32))
        assert (y == 24692).all()
    say()
"""


@pytest.mark.parametrize("where", [[], ["--workers", 2]], ids=["here", "workers"])
def test_serve_miss_tune_bundle_and_then_strict_with_no_miss(project, where):
    project.write("saxpy.c", SAXPY)
    project.write("kernels.py", KERNELS)
    nowhere = {"TUNEWELL_HOME": "/proc/nothing-is-writable"}
    for sizes in [10, 1000], [1000]:
        served = project.python(SERVE, *sizes, TUNEWELL_MODE="serve", **nowhere)
        assert (served["misses"], served["trials"]) == (len(sizes), 0)
    assert "12345" not in (project.folder / "server.log").read_text()
    words = ["tune", "--misses", "server.log", "--module", "kernels", "--json", *where]
    command, listening = project._start(["-m", "tunewell", *words], {}), set()
    if where:
        process = psutil.Process(command.pid)

        def children():  # `process_iter` copes with a process that ends meanwhile, as a compiler does.
            everyone = [each.info for each in psutil.process_iter(["ppid", "cmdline"])]
            return [each["cmdline"] for each in everyone if each["ppid"] == command.pid]

        wait_until(lambda: "fleet.tuner" in str(children()))
        listening = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    tuned = finish(command)
    assert (tuned.status, tuned.err, listening) == (0, "", {"127.0.0.1"} if where else set())
    assert [each["problem"] for each in tuned.json] == [{"n": 1024}, {"n": 16}]
    assert project.tunewell("bundle", "-o", "kernels.zip").err == ""
    if not where:
        assert project.tunewell("validate", "kernels.zip").err == ""
        shutil.rmtree(project.home / "binaries")
        assert "0 binaries" in project.tunewell("bundle", "-o", "bare.zip").out
        assert project.tunewell("validate", "bare.zip").err.count("has no binary") == 2
    shipped = {"TUNEWELL_MODE": "strict", "TUNEWELL_DATABASES": "kernels.zip", "PATH": "", **nowhere}
    strict = project.python(SERVE, 10, 1000, 600, **shipped)
    assert (strict["misses"], strict["trials"], strict["compiles"]) == (0, 0, 0)


def test_a_miss_that_no_longer_fits_its_kernel_does_not_stop_the_rest(project):
    project.write("saxpy.c", SAXPY)
    project.write("kernels.py", KERNELS)
    project.python(SERVE, 10, 1000, TUNEWELL_MODE="serve")
    log = project.folder / "server.log"
    log.write_text(log.read_text().replace("float32", "float64", 1))
    ran = project.tunewell("tune", "kernels.py:saxpy", "--misses", log, "--json")
    assert (ran.status, [each["problem"] for each in ran.json]) == (1, [{"n": 1024}]) and "float64" in ran.err


def test_a_problem_whose_inputs_raises_does_not_stop_the_rest(project):
    project.write("saxpy.c", SAXPY)
    inputs = "inputs=lambda problem: (n := problem['n'], 1 / (n - 2), np.ones(n, 'f'), np.ones(n, 'f')), "
    project.write("kernels.py", "import numpy as np" + KERNELS.replace("reference=", inputs + "reference="))
    ran = project.tunewell("tune", "kernels.py:saxpy", "--problem", "n=2", "--problem", "n=4", "--json")
    assert (ran.status, [each["problem"] for each in ran.json]) == (1, [{"n": 4}])
    assert "ZeroDivisionError" in ran.err


def test_misses_that_are_all_of_other_kernels_are_named(project):
    project.with_answer().write("log", json.dumps(FIELDS | {"kernel": "other", "module": "theirs"}))
    ran = project.tunewell("tune", "kernels.py:answer", "--misses", "log")
    assert ran.status == 0 and "They are of other (from theirs)." in ran.err


def test_the_operators_are_found_by_their_public_name(project):
    code = """
        sys.modules["torch"] = None  # Only the GPU's convolutions need it.
        from tunewell.runtime.finder import load_kernel, load_kernels
        named = load_kernel("tunewell.ops:matmul")
        say([each.name for each in (named, *load_kernels(None, ["tunewell.ops"]))])
    """
    named, *declared = project.python(code)["value"]
    assert named == "matmul" and {"matmul", "conv3d", "conv3d_backward_weight"} <= set(declared)


def keyworded(n, x, *, scale=1.0, V):
    pass


def missed(home, *args, inputs=None, **kwargs):
    kernel = tw.Kernel("k", tw.Python(keyworded), space=tw.Space({"V": [0, 1]}), key=["n"], inputs=inputs)
    with tw.options(mode="serve"):
        kernel(*args, **kwargs)
    return kernel, read_misses(home)[0]


def test_a_miss_gives_the_keywords_that_inputs_cannot(home):
    kernel, miss = missed(home, 3, np.arange(3), scale=-np.inf, inputs=lambda problem: (problem["n"], "x"))
    layout = {"shape": [3], "strides": [1], "dtype": "int64", "library": "numpy", "place": "cpu"}
    assert miss.arguments["x"] == layout
    assert arguments_for(kernel, miss.actual, miss.arguments) == ((3, "x"), {"scale": -np.inf})


@pytest.mark.parametrize(
    "change",
    [{"shape": [10**15]}, {"shape": "x"}, {"strides": []}, {"dtype": "float7"}, {"place": "nowhere"}],
    ids=json.dumps,
)
def test_an_array_that_cannot_be_made_up_asks_for_inputs(home, change):
    kernel, miss = missed(home, 3, np.zeros(3))
    with pytest.raises(NeedsInputs, match="argument x cannot be made up"):
        arguments_for(kernel, miss.actual, {**miss.arguments, "x": miss.arguments["x"] | change})


def test_a_kernel_is_found_through_its_wrappers(project, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    project.write(
        "wrapped_kernels.py",
        """
        from types import SimpleNamespace
        import tunewell as tw
        class Touchy:
            def __getattr__(self, name): raise RuntimeError
        touchy, circular = Touchy(), SimpleNamespace()
        circular.fn = circular
        outer = SimpleNamespace(fn=SimpleNamespace(_tunable=tw.Kernel(
            "inner", tw.Python(lambda V: 0), space=tw.Space({"V": [0]}))))
        """,
    )
    file = project.folder / "wrapped_kernels.py"
    assert load_kernel(f"{file}:outer") is load_kernel(f"{file}:inner")
    with pytest.raises(tw.Error, match=re.escape("called 'circular'")):
        load_kernel(f"{file}:circular")


LINE = (Path(__file__).parents[1] / "files/version1.log").read_text().strip()
FIELDS = json.loads(LINE[LINE.index("{") :])
KEPT = {
    "sorted": json.dumps(FIELDS, sort_keys=True),
    "indented": json.dumps(FIELDS, indent=2),
    "nested": json.dumps({"events": [{"at": 1, "message": FIELDS}]}, indent=4, sort_keys=True),
    "in an export": json.dumps({"events": [{"message": "x" * 600_000}] * 2 + [{"message": LINE}]}, indent=1),
    "floats": json.dumps(FIELDS | {"tunewell_miss": 1.0, "times": 1.0}),
    "logfmt": f'level=warn host="a" msg={json.dumps(LINE)}',
    "csv": 'time,message\n1,"' + LINE.replace('"', '""') + '"',
    "after a stray brace": f'{{\n{{"cut {LINE}',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", KEPT)
def test_a_miss_is_read_as_log_tools_rewrite_it(tmp_path, form, caplog):
    (tmp_path / "log").write_text(KEPT[form])
    [miss] = read_misses(tmp_path / "log")
    assert (json.loads(miss.line), caplog.text) == (FIELDS, "")


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    cut=st.integers(LINE.index(":", LINE.index("_miss")) + 1, len(LINE) - 1),
    form=st.sampled_from([str, json.dumps]),
)
def test_a_miss_that_is_cut_short_is_never_passed_over_in_silence(tmp_path, cut, form):
    (tmp_path / "log").write_text(f"{form(LINE[:cut])}\n{LINE}\n")
    errors._given.clear()
    with pytest.warns(UserWarning, match="line 1: the miss is cut short"):
        assert [each.times for each in read_misses(tmp_path / "log")] == [1]
