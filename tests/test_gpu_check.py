"""The runner of `make gpu-check`, on parts that need no GPU, and its Triton benchmark, interpreted."""

import importlib
from pathlib import Path

import pytest

from tunewell.catalog.open import open_database

ROOT = Path(__file__).parents[1]
TUNES = """
import tunewell as tw
tw.Kernel("{}", tw.Python(lambda V: None), space=tw.Space({{"V": [1, 2]}})).tune()
"""
TESTS = """

def test_good(): pass
def test_bad(): assert 1 == 2, "the reason"
"""
INTERPRETED = """
sys.path.append(sys.argv[1])
import gpu_triton, gpu_workloads
from tunewell.catalog.open import open_database

class Interpreter(gpu_triton.Gpu):
    wait = lambda self: None
    time = lambda self, launch: 1.0

    def tuner(self, decorator, configs):
        return decorator(configs, ["n"], do_bench=lambda launch, quantiles: [1.0] * 3)

for name, workload in gpu_workloads.WORKLOADS.items():
    small = workload._replace(configs=workload.configs[:2], sizes=(128,), many=2)
    gpu_triton.compare(name, small, Interpreter("interpreter", "cpu"))
homes = [open_database(each.path) for each in os.scandir(os.environ["GPU_CHECK_HOMES"])]
say(sorted({each.kernel for home in homes for each in home.measurements()}))
"""


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "gpu")
    return importlib.import_module("check")


def script(check, name, code):
    return check.Part(name, ["-c", code])


def test_no_part_s_end_hides_another_s_figures_log_or_timings(check, tmp_path, capsys):
    chatty = "for n in range(300): print('figure', n, '9' * 200)\nprint('speed  2  <= 1 MISSED')"
    together = [
        script(check, "dies", TUNES.format("before_death") + "import os; os.abort()"),
        script(check, "raises", "raise ValueError('the cause')"),
        script(check, "chatty", chatty),
    ]
    stages = [
        check.Stage(1, [script(check, "hangs", "import time; time.sleep(600)")]),
        check.Stage(200, together),
        check.Stage(200, [script(check, "good", TUNES.format("afterwards") + "print('speed 1 <= 1 met')")]),
    ]
    assert not check.check(stages, tmp_path, 401)
    lines = (tmp_path / "table.txt").read_text().splitlines()
    assert capsys.readouterr().out.endswith("\n".join(lines) + "\n")
    assert len(lines) < 100 and sum(map(len, lines)) < 12_000
    assert [line.split()[:2] for line in lines[:-2] if not line.startswith(" ")] == [
        ["hangs", "TIMEOUT"],
        ["dies", "FAILED"],
        ["raises", "FAILED"],
        ["chatty", "MISSED"],
        ["good", "ok"],
    ]
    assert {"    ValueError: the cause", "    speed  2  <= 1 MISSED", "    speed 1 <= 1 met"} <= {*lines}
    assert lines[-1] == "Not passed: hangs, dies, raises, chatty"
    assert "figure 299" in (tmp_path / "log.txt").read_text()
    saved = {each.kernel for each in open_database(tmp_path / "timings.db").measurements()}
    assert saved == {"before_death", "afterwards"}


def test_tests_are_counted_and_a_part_that_ran_none_has_not_passed(check, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    some = project.write("test_some.py", TESTS)
    none = project.write("test_none.py", "import pytest; pytest.importorskip('no_such_package')")
    parts = [
        check.tests("mixed", [some]),
        check.tests("needed", [none]),
        check.tests("optional", [none], may_skip=True),
    ]
    check.check([check.Stage(1, parts)], project.folder, 200)
    shown = (project.folder / "table.txt").read_text()
    assert "1 failed, 1 passed\n    test_bad - AssertionError: the reason" in shown
    assert "no_such_package" in shown and shown.endswith("Not passed: mixed, needed\n")


def test_a_run_passes_only_if_every_part_does(check, tmp_path):
    assert check.check([check.Stage(1, [script(check, "good", "print('speed 1 <= 1 met')")])], tmp_path, 200)


def test_the_table_names_no_database_where_nothing_was_timed(check, tmp_path):
    check.check([check.Stage(1, [check.Part("quiet", ["-c", "pass"])])], tmp_path / "out", 60)
    assert "timings.db" not in (tmp_path / "out" / "table.txt").read_text()


def test_every_gpu_test_and_benchmark_is_in_a_part(check):
    words = {word for stage in check.stages() for part in stage.parts for word in part.words}
    programs = [each for each in ROOT.glob("benchmarks/gpu_*.py") if "__main__" in each.read_text()]
    assert {str(each.relative_to(ROOT)) for each in programs} <= words
    assert {str(each.resolve()) for each in ROOT.glob("tests/gpu/test_*.py")} <= words
    assert sum(stage.share for stage in check.stages()) <= check.SECONDS < 600


def test_the_benchmark_s_kernels_are_right_and_both_tuners_timings_are_kept(project, tmp_path):
    (homes := tmp_path / "homes").mkdir()
    ran = project.python(INTERPRETED, ROOT / "benchmarks", TRITON_INTERPRET=1, GPU_CHECK_HOMES=homes)
    names = "attention", "layer_norm", "matmul", "softmax"
    assert ran["value"] == [name + kind for name in names for kind in ("", "_by_triton", "_winners")]
    assert [line.split()[-1] for line in ran.out.splitlines() if "wrong results" in line] == ["met"] * 4
