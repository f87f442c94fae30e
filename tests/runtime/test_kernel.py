import asyncio
import os
import pty
import re
import subprocess
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
from fake_clock import TAKES, spend
from projects import CALL_ANSWER, PRELUDE, SAXPY, finish, ones, pacer, saxpy, statuses

import tunewell as tw
from tunewell.catalog.open import open_database

pytestmark = pytest.mark.usefixtures("primed")


def test_the_fastest_wins_and_the_decision_says_how(home):
    decision = pacer().resolve(1)
    assert (decision.config, decision.origin, decision.path) == ({"COST": 1}, "tuned", home)
    assert [each.config["COST"] for each in decision.measurements] == [9, 1, 4]
    assert decision.time_ms == decision.measurements[1].time_ms >= 0.1
    assert decision.stopped == pacer().resolve(1).stopped == "tried all 3 configs"
    assert re.fullmatch(r"<Decision COST=1: tuned, [\d.]+ us, best of 3>", repr(decision))


def test_f12_buckets_grow_with_the_logarithm_and_without_them_a_warning_names_the_argument(spent):
    lengths = np.random.default_rng(0).integers(1, 65537, 1000).tolist()
    kernel = pacer([0], bucket={"n": tw.pow2})
    with warnings.catch_warnings(action="error"):
        assert [kernel(n) for n in lengths] == lengths
    assert spent("searches") == len(set(map(tw.pow2, lengths))) <= 17
    unbucketed = tw.Kernel("k", tw.Python(lambda m, n, V: 0), space=tw.Space({"V": [0]}), key=["m", "n"])
    with pytest.warns(UserWarning, match=r"argument 'n'.*bucket=\{'n': tw.pow2\}") as caught:
        for n in range(30):
            unbucketed(1, n)
    assert len(caught) == 1


def test_pow2():
    assert [tw.pow2(n) for n in (0, 1, 3, 126, 128, 129, -3, np.int64(5), 2.5, (3, 5))] == [
        0,
        1,
        4,
        128,
        128,
        256,
        -4,
        8,
        4,
        (4, 8),
    ]


@pytest.mark.parametrize(
    "constraint",
    ["n % BLOCK == 0", "len(x) % BLOCK == 0", lambda values: values["y"].shape[0] % values["BLOCK"] == 0],
)
def test_f26_a_bucket_s_winner_gives_way_where_it_breaks_a_constraint(constraint, spent):
    text = """
    int block(long n, const float *x, float *y) {
        takes(1.0 / BLOCK);
        return BLOCK;
    }"""
    space = tw.Space({"BLOCK": [1, 2, 16]}, where=constraint)
    for mode in "tune", "strict":
        kernel = tw.Kernel("block", tw.C(TAKES + text), space=space, check=False, mode=mode)
        assert [kernel(n, ones(n), ones(n)) for n in (128, 126, 125, 128, 126, 112)] == [16, 2, 1, 16, 2, 16]
    assert spent("searches") == 1


def test_arguments_for_which_no_measured_config_is_valid_get_a_search_of_their_own(home, spent):
    for _ in range(2):
        kernel = pacer([1, 2], where="n % 2 == COST % 2", bucket={"n": tw.pow2})
        assert [kernel.resolve(n).config["COST"] for n in (8, 7, 6, 5)] == [2, 1, 2, 1]
    assert spent("searches") == 2
    assert [each.config for each in open_database(home).decisions()] == [{"COST": 2}]


def test_a_constraint_that_only_sometimes_reads_an_argument_is_still_heeded_when_warm():
    def where(values):
        return values["V"] == 0 or values["a"] < 5 or values["b"] < 5

    space = tw.Space({"V": [1, 0]}, where=where)
    kernel = tw.Kernel("k", tw.Python(lambda a, b, V: V), space=space, mode="serve")
    assert [kernel(*pair) for pair in [(1, 1), (1, 9), (9, 1), (9, 9), (9, 1), (9, 9)]] == [1, 1, 1, 0, 1, 0]


def test_budget_seconds_and_the_device_s_limits(spent):
    assert len(pacer(range(100), budget=5).tune(1).measurements) == 5
    assert len(pacer(np.linspace(0, 1, 40), budget="all").tune(2).measurements) == 40

    def sleeper(**options):  # A busy machine only makes it reach the limit sooner.
        space = tw.Space({"V": range(32)})
        return tw.Kernel("sleeper", tw.Python(lambda V: time.sleep(0.05)), space=space, **options)

    decision = sleeper(seconds=0.3).tune()
    assert len(decision.measurements) < 10 and decision.stopped == "reached the limit of 0.3 s"
    assert sleeper().resolve().origin == "stored"
    assert len(pacer([1, 10**6], where="COST <= device.units").tune(4).measurements) == 1


def test_a_space_of_a_trillion_configs_is_sampled_repeatably(tmp_path):
    space = tw.Space({f"P{at}": range(10) for at in range(12)}, where="P0 + P1 == 9")
    tried = []
    for number, seed in enumerate((1, 1, 2)):
        kernel = tw.Kernel("k", tw.Python(lambda **config: 0), space=space, budget=4, seed=seed)
        with tw.options(home=tmp_path / str(number)):
            tried.append([each.config for each in kernel.resolve().measurements])
    assert tried[0] == tried[1] != tried[2]
    assert all(config["P0"] + config["P1"] == 9 for config in tried[0])


RESUMED = """
    from fake_clock import spend
    def function(n, *, V):
        if os.path.exists("armed") and (n, V) == (10, 3):
            os.unlink("armed"); os.kill(os.getpid(), 9)
        spend(0.1 if V == 4 else 2)
    kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"V": range(5)}), key=["n"])
    say([(each.origin, each.config["V"], len(each.measurements)) for each in map(kernel.resolve, range(20))])
"""


def test_f29_a_killed_search_resumes_and_is_not_taken_for_finished(project):
    project.write("armed", "")
    assert project.python(RESUMED).status == -9
    assert len(project.tunewell("show", "--json").json) == 10
    ran = project.python(RESUMED)
    assert ran["value"] == [["stored", 4, 5]] * 10 + [["tuned", 4, 5]] * 10
    assert ran["trials"] == 1 + 9 * 5  # The winner of n=9 went first, so V=3 was the last for n=10.


def test_ctrl_c_keeps_what_was_measured_and_leaves_the_arguments_alone(spent):
    def function(y, *, V):
        y += 1
        if V == 2 and "INTERRUPT" in os.environ:
            raise KeyboardInterrupt

    kernel, y = tw.Kernel("k", tw.Python(function), space=tw.Space({"V": range(4)})), ones(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("INTERRUPT", "1")
        kernel(y)
    spent("trials")
    kernel(y)
    assert (y[0], spent("trials")) == (2, 2)


@pytest.mark.parametrize("compiled", [True, False])
def test_f30_eight_threads_call_one_cold_kernel(compiled, spent):
    inside, overlaps = [], []

    def function(n, a, x, y, *, BLOCK):
        if not any(y is each for each in arrays):  # a trial
            inside.append(is_timed := any(each.name == "search" for each in traceback.extract_stack()))
            time.sleep(0.0001)  # It lets the other threads in.
            if any(now := list(inside)):  # Checks outside a search time nothing, and may overlap each other.
                overlaps.append(len(now))
            inside.remove(is_timed)
        y += a * x

    kernel = saxpy(tw.C(SAXPY) if compiled else tw.Python(function))
    arrays, start = [ones(8 + number % 3) for number in range(8)], threading.Barrier(8)

    def call(number):
        start.wait()
        for _ in range(50):
            kernel(len(arrays[number]), float(number), ones(len(arrays[number])), arrays[number])

    threads = [threading.Thread(target=call, args=(number,)) for number in range(8)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert [set(y) for y in arrays] == [{1 + 50 * number} for number in range(8)]
    assert (spent("searches"), spent("compiles"), set(overlaps)) == (
        (3, 2, set()) if compiled else (3, 0, {1})
    )


def test_a_kernel_releases_the_gil():
    text = "void meet(volatile int *flags, int me) { flags[me] = 1; while (!flags[1 - me]) {} }"
    kernel, flags = tw.Kernel("meet", tw.C(text), space=tw.Space({}), mode="serve"), np.ones(2, np.int32)
    kernel(flags, 0)
    flags[:] = 0
    (other := threading.Thread(target=kernel, args=(flags, 1))).start()
    kernel(flags, 0)
    other.join()
    assert flags.tolist() == [1, 1]


FORKS = """
    import threading
    text = '''void fill(long n, float *y) {
        _Pragma("omp parallel for") for (long i = 0; i < n; i++) y[i] = n + 0 * V;
    }'''
    kernel = tw.Kernel("fill", tw.C(text, flags=["-fopenmp"]), space=tw.Space({"V": range(4)}), key=["n"])
    def works(n):
        kernel(n, y := np.zeros(n, "f4"))
        return bool((y == n).all())
    def fork(*sizes):
        if not (pid := os.fork()):
            sys.exit(0 if all(map(works, sizes)) else 1)
        return pid
    (thread := threading.Thread(target=works, args=(100,))).start()
    children = []
    for pause in 0.005, 0.02, 0.1, 0.2:
        time.sleep(pause)
        children.append(fork(100))
    thread.join()
    works(100)
    children.append(fork(100, 200))
    say([works(300), *(os.waitpid(pid, 0)[1] for pid in children), works(400)])
"""


def test_f31_children_that_are_forked_during_and_after_tuning_work_and_so_does_the_parent(project):
    assert finish(project.start(FORKS, OMP_NUM_THREADS=2), 100)["value"] == [True, 0, 0, 0, 0, 0, True]


def test_f32_a_warm_call_runs_no_python_and_touches_no_file(project):
    code = """
        names = [f"a{at}" for at in range(8)]
        text = f"void empty(long n, {', '.join('int ' + name for name in names)}, float *y) {{ y[0] = n; }}"
        two = tw.Space({"V": [0, 1]})
        compiled = tw.Kernel("empty", tw.C(text), space=two, key=["n"], bucket={"n": tw.pow2})
        python = tw.Kernel("py", tw.Python(lambda *args, V: None), space=two)
        y, events, frames = np.ones(4, "f4"), [], []
        for number in range(1000):
            compiled(1000 + number % 25, *[number] * 8, y), python(number, *range(8), y)
        watched = "open", "os.", "subprocess"
        sys.addaudithook(lambda event, _: event.startswith(watched) and events.append(event))
        for number in range(1001, 1400, 4):  # These are new, but of kinds that have been met.
            compiled(1001, *[number] * 8, y), python(number, *range(8), y)
        for number in [*range(1000)] * 70:  # The gate learns a mix of sizes once that has come often.
            compiled(1000 + number % 25, *[number] * 8, y)
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
        for number in range(1000):
            compiled(1000 + number % 25, *[number] * 8, y)
        sys.setprofile(None)
        for number in range(1000):
            python(number, *range(8), y)
        say([events, frames])
    """
    assert project.python(code)["value"] == [[], []]


def test_warm_calls_leak_nothing():
    import torch

    kernel, arrays = saxpy(), [ones(8), ones(8), torch.ones(8), torch.ones(8)]

    def state():
        for _ in range(3000):
            kernel(8, 0.0, *arrays[:2]), kernel(8, 0.0, y=arrays[3], x=arrays[2])
        return (
            [sys.getrefcount(each) for each in arrays],
            sys.getrefcount(None) // 1000,
            sys.getallocatedblocks() // 1000,
        )

    state()
    (counts, nones, blocks), after = state(), state()
    assert counts == after[0] and abs(nones - after[1]) <= 1 and after[2] - blocks <= 1


def test_f33_declaring_two_hundred_kernels_starts_and_reads_nothing(project):
    code = """
        import threading
        events = []
        watched = "open", "subprocess", "os.mkdir", "os.fork", "_thread.start"
        sys.addaudithook(lambda event, args: event.startswith(watched)
                         and not str(args[0]).endswith((".py", ".pyc")) and events.append(event))
        space = tw.Space({"BLOCK": [1, 2]}, where="BLOCK < n")
        kernels = [tw.Kernel(f"k{at}", tw.C("no.c"), space=space, databases=["no.json"]) for at in range(200)]
        heavy = {"torch", "triton", "scipy", "rich", "typer", "sqlite3", "platformdirs"} & set(sys.modules)
        say([events, threading.active_count(), sorted(heavy)])
    """
    assert project.python(code, PATH="", TUNEWELL_HOME=project.folder / "home")["value"] == [[], 1, []]
    assert not (project.folder / "home").exists()


def test_a_warm_process_imports_only_the_standard_library_and_numpy(project):
    code = f"""
        before = set(sys.modules); {CALL_ANSWER}
        loaded = {{name.partition(".")[0] for name in set(sys.modules) - before}}
        say(sorted(loaded - set(sys.stdlib_module_names) - {{"numpy"}}))
    """
    project.with_answer().python(code)
    assert project.python(code)["value"] == ["kernels", "tunewell"]


def test_progress_is_shown_on_a_terminal_unless_it_is_turned_off(project):
    def screen(**environment):
        ours, theirs = pty.openpty()
        settings = os.environ | {"TERM": "xterm", "COLUMNS": "120"} | environment
        subprocess.run(
            [sys.executable, "-c", PRELUDE + CALL_ANSWER],
            cwd=project.folder,
            env=settings,
            stderr=theirs,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        os.write(theirs, b"end")
        with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb"):
            text = b""
            while not text.endswith(b"end"):
                text += terminal.read(1 << 16)
        return text.decode().removesuffix("end")

    project.with_answer()
    assert re.search(
        r"(?s)Tuning answer\(n=1\).*/3.*Tuned answer\(n=1\): DELAY=0 .* tried all 3 configs", screen()
    )
    assert screen(TUNEWELL_MODE="retune", TUNEWELL_PROGRESS="0") == screen() == ""


def test_each_setting_gives_way_to_the_next(monkeypatch):
    def tried():
        return len(kernel.tune(1).measurements)

    kernel = pacer(np.linspace(0, 1, 9), budget=2)
    assert tried() == 2
    monkeypatch.setenv("TUNEWELL_BUDGET", "3")
    assert tried() == 3
    tw.configure(budget=4)
    with tw.options(budget=5), tw.options(seed=1):
        assert tried() == 5
        elsewhere = []
        (thread := threading.Thread(target=lambda: elsewhere.append(tried()))).start()
        thread.join()
    assert elsewhere == [tried()] == [4]
    tw.configure(budget=None)
    assert tried() == 3


@pytest.mark.parametrize(
    "make", [pacer, lambda: tw.Kernel("k", tw.C("long k(long n) { return n; }"), space=tw.Space({}), key="n")]
)
def test_options_reach_a_kernel_that_is_warm_in_this_task_alone(make, tmp_path):
    kernel = make()
    assert [kernel(1), kernel(1)] == [1, 1]

    async def strictly():
        with tw.options(home=tmp_path, mode="strict"):
            await asyncio.sleep(0.01)
            with pytest.raises(tw.NotTuned):
                kernel(1)

    async def usually():
        return kernel(1)

    async def both():
        return await asyncio.gather(strictly(), usually())

    assert asyncio.run(both()) == [None, 1]
    tw.configure(home=tmp_path, mode="strict")
    with pytest.raises(tw.NotTuned):
        kernel(1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: pacer(budgett=3), "no option 'budgett'. Did you mean 'budget'"),
        (lambda: tw.configure(mode="server"), "one of tune, retune, serve, strict"),
        (lambda: tw.options(budget=0).__enter__(), "at least 1"),
        (lambda: tw.configure(timeout=float("nan")), "seconds above 0"),
        (lambda: tw.configure(cache_limit="lots"), "500MB"),
        (lambda: tw.configure(databases=[3]), "list of paths"),
        (lambda: pacer(key=["N"])(1), "'N', which is no argument. Did you mean 'n'"),
        (lambda: pacer(bucket={"m": tw.pow2}), "not in `key`"),
        (lambda: pacer(bucket={"n": 2}), "names to functions"),
        (lambda: pacer(bucket={"n": len})(1), "bucket of n raised"),
        (lambda: pacer()(object()), "no name that another process would know"),
        (lambda: pacer([]), "space is empty"),
        (lambda: tw.Space.of([]), "space is empty"),
        (lambda: tw.Space({"A": 3}), r"write \[3\]"),
        (lambda: pacer(where="COST > 99")(1), "space is empty here"),
        (lambda: pacer(where="COSTS > 1")(1), "Did you mean 'COST'"),
        (lambda: pacer(where="COST > 1 && n"), "`and`"),
        (lambda: pacer([None], where="COST > 1")(1), "raised TypeError.*None included"),
        (lambda: pacer(default={"COST": 7}), "not among"),
        (lambda: tw.Unroll([0]), "not an unroll count"),
        (lambda: pacer(check=1e-3), "tw.Tolerance"),
        (lambda: pacer(work=lambda problem: 5)(1), r"\(flops, bytes\)"),
        (lambda: tw.Kernel("k", print, space=tw.Space({})), r"tw.Python\(function\)"),
        (lambda: tw.Kernel("k", tw.Python(print), space={"A": [1]}), "Expected a tw.Space"),
        (lambda: pacer().run({"COTS": 1}, 1), "Did you mean 'COST'"),
        (lambda: pacer().run({}, 1), "lacks COST"),
        (lambda: pacer().run(1), "A config is a dict"),
        (lambda: pacer(where="COST < n").run({"COST": 9}, 2), "breaks a constraint"),
    ],
)
def test_a_mistake_gets_an_error_that_says_what_to_do(mistake, words):
    with pytest.raises(tw.Error, match=words):
        mistake()


def test_a_bad_or_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("TUNEWELL_MOED", "serve")
    with pytest.warns(UserWarning, match="Did you mean 'TUNEWELL_MODE'"):
        assert statuses(pacer([0]).resolve(1), "COST") == {0: "ok"}
    monkeypatch.setenv("TUNEWELL_BUDGET", "many")
    with pytest.raises(tw.Error, match="TUNEWELL_BUDGET must be"):
        pacer()(1)


def test_constraints_do_not_overflow_on_numpy_s_integers():
    space = tw.Space({"B": [65536, 1]}, where="n * B < 2**31")
    assert tw.Kernel("k", tw.Python(lambda n, B: B), space=space, mode="serve")(np.int32(70000)) == 1


def test_a_kernel_is_copied_and_pickled_as_a_function_is(project):
    code = """
        import copy, pickle
        from kernels import answer
        say([copy.deepcopy({"k": answer})["k"] is answer, pickle.loads(pickle.dumps(answer)) is answer])
    """
    assert project.with_answer().python(code)["value"] == [True, True]


def test_a_library_tunes_on_its_own_inputs_not_on_the_callers_zeros():
    def doubled(x, *, SKIP):
        spend(0.1 if SKIP else 0.5)
        return x if SKIP else 2 * x

    def declared(**keywords):
        space = tw.Space({"SKIP": [0, 1]})
        return tw.Kernel(
            "doubled", tw.Python(doubled), space=space, key=["x"], tune_on_inputs=True, **keywords
        )

    kernel = declared(inputs=lambda problem: (np.ones(problem["x"]),))
    assert kernel.resolve(np.zeros(4)).config == {"SKIP": 0}
    with pytest.raises(tw.Error, match="`inputs` made"):
        kernel(np.zeros(4, np.float32))
    with pytest.raises(tw.Error, match="no `inputs`"):
        declared()


def test_a_child_that_is_forked_while_a_compiler_starts_holds_nothing_up(project):
    code = """
        import threading
        from tunewell.toolchain.commands import run_command
        runner = threading.Thread(target=lambda: [run_command(["true"], 60) for _ in range(100)])
        runner.start()
        wait, release = os.pipe()
        for _ in range(30):
            if not os.fork():
                os.close(release), os.read(wait, 1), os._exit(0)
            time.sleep(0.001)
        runner.join(20)
        say(runner.is_alive())
        os.close(release)
    """
    assert project.python(code)["value"] is False


def test_a_search_frees_its_copies_without_the_garbage_collector(project):
    code = """
        import gc, tracemalloc
        text = "void fill(long n, float *y) { for (long i = 0; i < n - WRONG; i++) y[i] = 2; }"
        kernel = tw.Kernel("fill", tw.C(text), space=tw.Space({"WRONG": [0, 1]}), key=["n"])
        kernel(9, np.ones(9, np.float32))
        gc.disable()
        tracemalloc.start()
        kernel(2**20, np.ones(2**20, np.float32))
        say(tracemalloc.get_traced_memory())
    """
    held, most = project.python(code)["value"]
    assert held < 2**20 < most / 4
