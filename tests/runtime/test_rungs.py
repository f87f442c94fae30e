import gc
import json
import logging
import os
import time

import pytest
from fake_clock import spend
from projects import finish, ones, pacer, saxpy

import tunewell as tw
from tunewell.backends import python
from tunewell.catalog.open import open_database, open_store
from tunewell.core.device import host_device

GIB = 1 << 30
HERE = host_device().key


def table(path, *rows, header="device,problem.n,config.COST,time_ms"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def tuned(path, cost, n=1):
    """A database with an exact decision for COST=`cost`."""
    with tw.options(store=path.with_name("scratch"), budget=1, databases=[]):
        decision = pacer(default={"COST": cost}, name="paced").tune(n)
    record = next(each for each in open_database(decision.path).decisions() if each.problem == {"n": n})
    open_store(path).publish(record._replace(config={"COST": cost}))
    return path


def served(kernel, n=1):
    with tw.options(mode="serve"):
        decision = kernel.resolve(n)
    return decision.origin, decision.config["COST"]


@pytest.fixture
def device(monkeypatch):
    """A fake driver, whose device and capture state the test sets."""

    class Driver:
        part, capturing = tw.Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 80 * GIB, 132), False

    monkeypatch.setattr(python.HostWithTorch, "device", property(lambda _: Driver.part))
    monkeypatch.setattr(python.HostWithTorch, "is_capturing", lambda _: Driver.capturing)
    return Driver


@pytest.mark.parametrize("name", ["results.json", "results.db", "results"])
def test_any_store_can_be_written_and_then_be_a_layer_that_is_never_changed(tmp_path, home, name):
    path = tmp_path / name
    assert pacer(store=path).resolve(1).path == path
    assert not list(home.rglob("*.jsonl"))
    before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
    with tw.options(databases=[path]):
        decision = pacer(mode="strict").resolve(1)
        assert (decision.origin, decision.path, decision.config, len(decision.measurements)) == (
            "stored",
            path,
            {"COST": 1},
            3,
        )
        assert pacer().resolve(2).path == home
    assert {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")} == before


def test_the_application_s_databases_come_first_then_the_store_then_the_kernel_s_own(tmp_path, monkeypatch):
    first, second, store, shipped = (
        tuned(tmp_path / f"{at}.json", cost) for at, cost in enumerate((9, 4, 1, 4))
    )
    kernel = pacer(databases=[shipped])
    assert kernel.resolve(1).path == shipped
    tw.configure(store=store)
    assert kernel.resolve(1).path == store
    monkeypatch.setenv("TUNEWELL_DATABASES", f"{first}{os.pathsep}{second}")
    assert (kernel.resolve(1).path, kernel.resolve(1).config) == (first, {"COST": 9})
    with tw.options(databases=[second, first]):
        assert kernel.resolve(1).path == second
    with tw.options(databases=[], store=tmp_path / "empty.json"):
        assert kernel.resolve(1).path == shipped


def test_a_library_s_databases_are_found_beside_it(project):
    project.write(
        "library/__init__.py",
        """
        import tunewell as tw
        kernel = tw.Kernel("k", tw.Python(lambda V: V), space=tw.Space({"V": [1]}),
                           databases=["shipped.json"])
    """,
    )
    project.python("import library; library.kernel()", TUNEWELL_STORE="library/shipped.json")
    ran = project.python("import library; say(str(library.kernel.resolve().path))", TUNEWELL_MODE="strict")
    assert ran["value"] == str(project.folder / "library/shipped.json")


@pytest.mark.parametrize(
    "content", [None, b"", b'{"format": "tunew', b"PK\3\4junk", b"SQLite format 3\0junk", bytes(range(256))]
)
def test_a_broken_layer_costs_one_warning_and_the_others_still_answer(tmp_path, content):
    broken, sound = tmp_path / "broken.json", tuned(tmp_path / "sound.db", 4)
    if content is not None:
        broken.write_bytes(content)
    with tw.options(databases=[broken, sound]), pytest.warns(UserWarning, match="broken.json") as caught:
        assert [served(pacer(), n) for n in (1, 2, 1)] == [("stored", 4), ("nearest", 4), ("stored", 4)]
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["store.json", "store.db", "store.csv"])
def test_a_store_that_cannot_be_read_is_never_overwritten_and_never_fails_a_call(tmp_path, name, spent):
    (path := tmp_path / name).write_bytes(b"my notes, which are not a database")
    with pytest.warns(UserWarning, match="TUNEWELL_STORE") as caught:
        assert [pacer(store=path)(1), pacer(store=path)(1)] == [1, 1]
    assert (len(caught), spent("searches"), path.read_bytes()) == (
        1,
        1,
        b"my notes, which are not a database",
    )


def test_tune_and_retune_supersede_and_warn_of_a_shadow(tmp_path, home, spent):
    store, application = tuned(tmp_path / "store.json", 9), tuned(tmp_path / "app.json", 4)
    kernel = pacer(store=store)
    assert kernel.resolve(1).config == {"COST": 9}
    spent("searches")
    with tw.options(mode="retune"):
        assert [each.resolve(1).origin for each in (kernel, kernel, pacer(store=store))] == ["tuned"] * 3
    assert (spent("searches"), kernel.resolve(1).config, kernel.resolve(1).origin) == (
        1,
        {"COST": 1},
        "stored",
    )
    with tw.options(databases=[application], mode="strict"):
        with pytest.warns(UserWarning, match="app.json comes first"):
            assert kernel.tune(1).config == {"COST": 1}
        assert kernel.resolve(1).config == {"COST": 4}


def test_a_warm_kernel_runs_the_new_winner_after_tune(monkeypatch):
    def function(*, V):
        spend(0.05 if os.environ["FAST"] == V else 0.5)
        return V

    kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"V": ["a", "b"]}), check=False)
    monkeypatch.setenv("FAST", "a")
    assert [kernel(), kernel()] == ["a", "a"]
    monkeypatch.setenv("FAST", "b")
    kernel.tune()
    assert kernel() == "b"


def test_f13_f25_serving_never_times_and_never_stores_a_guess(home, spent):
    assert [served(pacer()), served(pacer(default={"COST": 4})), served(pacer(where="COST < 9"))] == [
        ("default", 9),
        ("default", 4),
        ("default", 1),
    ]
    assert spent("trials") == 0
    pacer().resolve(1000), pacer([9, 4]).resolve(10), spent("trials")
    assert [served(pacer(), n) for n in (1000, 900, 12, 10)] == [
        ("stored", 1),
        ("nearest", 1),
        ("nearest", 4),
        ("inherited", 4),
    ]
    assert served(pacer(where="COST > 1"), 900) == ("nearest", 4)
    with tw.options(mode="serve"):
        guess = pacer().resolve(900)
    assert (guess.time_ms, guess.path, guess.measurements, spent("trials")) == (None, home, [], 0)
    assert sorted(each.problem["n"] for each in open_database(home).decisions()) == [10, 1000]


def test_strict_raises_and_says_what_differs():
    pacer([9, 4]).resolve(1)
    with pytest.raises(tw.NotTuned, match=r"paced\(n=1\).*space: COST was 4, 9, now 1, 4, 9.*tunewell tune"):
        pacer(mode="strict")(1)


def test_a_table_with_a_label_for_this_device_is_inherited_and_a_legacy_entry_is_only_nearest(
    tmp_path, device
):
    for label, origin in (
        ("NVIDIA_H100_80GB_HBM3", "inherited"),
        ("H100", "inherited"),
        (device.part.key, "inherited"),
        ("H200", "nearest"),
        ("", "nearest"),
    ):
        with tw.options(databases=[table(tmp_path / f"{label}.csv", (label, 1, 4, 0.5), (label, 1, 1, 0.9))]):
            assert served(pacer()) == (origin, 4)
            assert served(pacer([9, 1])) == (origin, 1)


def test_f24_f25_spellings_share_results_and_a_sibling_s_are_only_nearest(device):
    pacer().resolve(1)
    device.part = tw.Device("cuda", "AMD Radeon Graphics", "gfx1100", 24 * GIB, 96)
    pacer([9, 4]).resolve(1)
    for name in "nvidia h100-80gb  hbm3", "H100_80GB_HBM3", "NVIDIA(R) H100 80GB HBM3 GPU":
        device.part = tw.Device("cuda", name, "sm_90", 80 * GIB - 400_000_000, 132)
        assert served(pacer()) == ("stored", 1)
    device.part = tw.Device("cuda", "NVIDIA H200", "sm_90", 140 * GIB, 132)
    assert served(pacer()) == ("nearest", 1)
    device.part = tw.Device("cuda", "AMD Radeon Graphics", "gfx1100", 20 * GIB, 84)
    assert served(pacer([9, 4, 1])) == ("nearest", 4)


def test_f11_during_capture_a_call_is_served_and_the_key_is_tuned_later(device, spent):
    kernel = tw.Kernel(
        "k", tw.Python(lambda V: spend(V / 10) or V), space=tw.Space({"V": [9, 1]}), check=False
    )
    device.capturing = True
    assert ([kernel(), kernel()], spent("trials")) == ([9, 9], 0)
    with pytest.raises(tw.Error, match="captured"):
        kernel.tune()
    device.capturing = False
    assert (kernel(), spent("trials")) == (1, 2)
    device.capturing = True
    assert kernel() == 1


def test_inherit_takes_an_earlier_build_s_winner_after_one_check(spent):
    def make(wrong):
        def function(*, V):
            spend(V / 10)
            return int(wrong == V)

        return tw.Kernel(
            "k", tw.Python(function), space=tw.Space({"V": [9, 1, 4]}), reference=lambda: {"return": 0}
        )

    make(None).resolve(), spent("trials"), spent("checks")
    tw.configure(inherit=True)
    outcomes = [
        (each.origin, each.config["V"], each.time_ms is None, spent("trials"), spent("checks"))
        for each in (make(wrong).resolve() for wrong in (0, 0, 1))
    ]
    assert outcomes == [("inherited", 1, True, 0, 1), ("inherited", 1, True, 0, 1), ("tuned", 4, False, 3, 1)]


def test_a_config_that_is_known_to_be_wrong_is_served_on_no_rung(tmp_path, home):
    def function(n, *, COST):
        spend(COST / 10)
        return COST == 1 and n % 2 == 1

    def make(**options):
        return tw.Kernel(
            "k",
            tw.Python(function),
            space=tw.Space({"COST": [9, 1, 4]}),
            key=["n"],
            reference=lambda n: {"return": False},
            **options,
        )

    assert [make().resolve(n).config["COST"] for n in (1000, 3)] == [1, 4]
    assert served(make(), 1001) == ("nearest", 4)
    wrong = next(open_database(home).decisions(problem={"n": 3}))
    open_store(path := tmp_path / "app.json").publish(wrong._replace(config={"COST": 1}))
    with tw.options(databases=[path]):
        assert served(make(), 3) == ("stored", 4)


@pytest.mark.usefixtures("primed")
def test_a_config_that_fails_to_build_gives_way_and_nothing_in_a_database_reaches_the_compiler(tmp_path):
    text = "#if COST == 9\n#error too large\n#endif\nint paced(long n) { return COST; }"
    database = table(tmp_path / "t.csv", (HERE, 1, f"1; touch {tmp_path}/ran", 0.1), (HERE, 1, 9, 0.2))
    kernel = tw.Kernel(
        "paced", tw.C(text), space=tw.Space({"COST": [9, 4]}), key=["n"], databases=[database], mode="serve"
    )
    assert (kernel(1), served(kernel)) == (4, ("default", 4))
    with pytest.raises(tw.TuningError, match="too large"):
        tw.Kernel("paced", tw.C(text), space=tw.Space({"COST": [9]}), mode="serve")(1)


def test_each_miss_is_logged_once_as_a_line_of_json_without_array_contents(caplog, project, spent):
    kernel = tw.Kernel(
        "k",
        tw.Python(lambda n, x, V: 0),
        space=tw.Space({"V": [0]}),
        key=["n"],
        bucket={"n": tw.pow2},
        mode="serve",
    )
    with caplog.at_level(logging.WARNING, "tunewell"):
        for n in 100, 100, 101, 200:
            kernel(n, 12345 * ones(2))
    lines = [json.loads(each.getMessage()) for each in caplog.records]
    assert [(each["problem"]["n"], each["actual"]["n"], each["served"]) for each in lines] == [
        (128, 100, "default"),
        (256, 200, "default"),
    ]
    assert lines[0]["arguments"]["x"] == {
        "shape": [2],
        "strides": [1],
        "dtype": "float32",
        "library": "numpy",
        "place": "cpu",
    }
    assert (spent("misses"), "12345" in caplog.text) == (2, False)
    assert sorted(each["problem"]["n"] for each in project.tunewell("show", "--misses", "--json").json) == [
        128,
        256,
    ]


RANK = """
    import random
    from fake_clock import spend
    def function(*, V):
        time.sleep(0.002)  # So that the others arrive during the search.
        spend(2 * (1 + 0.002 * V + random.gauss(0, 0.03)))
        return 1 + V * 1e-15
    while len(os.listdir("ready")) < 4:
        open(f"ready/{os.getpid()}", "w").close(); time.sleep(0.001)
    say(tw.Kernel("k", tw.Python(function), space=tw.Space({"V": range(4)}))())
"""


@pytest.mark.parametrize("store", ["shared.json", "shared.db", "shared"])
def test_f22_ranks_that_share_a_store_tune_once_and_agree_bit_for_bit(project, store):
    (project.folder / "ready").mkdir()
    ranks = [
        finish(each)
        for each in [
            project.start(RANK, TUNEWELL_STORE=store, TUNEWELL_HOME=f"home{rank}") for rank in range(4)
        ]
    ]
    assert (len({each["value"] for each in ranks}), sum(each["searches"] for each in ranks)) == (1, 1)
    assert not list(project.folder.glob(".*pending"))


def test_when_searches_race_the_first_decision_wins_and_the_other_adopts_it(home, monkeypatch):
    store = open_store(home)
    rival = next(open_database(tuned(home.parent / "rival.json", 9)).decisions())
    monkeypatch.setattr("tunewell.tuning.messages.Progress.update", lambda *_: store.publish(rival))
    assert pacer().resolve(1).config == {"COST": 9}


BARRIER = """
    import multiprocessing
    context = multiprocessing.get_context("fork")
    def rank(number, barrier, results):
        def function(*, V):
            if barrier: barrier.wait()
        make = lambda: tw.Kernel("k", tw.Python(function), space=tw.Space({"V": range(50)}), budget="all")
        try:
            with tw.options(home=f"home{number}", mode=sys.argv[1], timeout=0.3):
                results.put(str(make()()))
        except tw.Error as error:
            results.put(str(error))
    barrier, results = context.Barrier(4), context.Queue()
    ranks = [context.Process(target=rank, args=(number, barrier, results)) for number in range(4)]
    for each in ranks: each.start()
    say([results.get(timeout=100) for _ in ranks])
"""


def test_f23_ranks_with_a_barrier_fail_clearly_when_tuning_and_work_when_serving(project):
    assert all("waits for other ranks" in each for each in project.python(BARRIER, "tune")["value"])
    assert project.python(BARRIER, "serve")["value"] == ["None"] * 4


def test_a_search_starts_from_what_other_problems_found():
    def function(n, *, A, B):
        spend(0.05 + 0.09 * (abs(A - (7 if n < 3 else 8)) + abs(B - 2)) ** 0.5)

    kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"A": range(10), "B": range(10)}), key=["n"])
    with tw.options(budget="all"):
        assert kernel.resolve(1).config == {"A": 7, "B": 2}
    with tw.options(budget=5):
        tried = [each.config for each in kernel.resolve(2).measurements]
    assert {"A": 7, "B": 2} in tried[:2] and {"A": 0, "B": 0} in tried[:2]
    with tw.options(budget=10):
        assert kernel.resolve(3).config == {"A": 8, "B": 2}


def test_a_config_that_failed_on_one_size_of_a_bucket_runs_only_on_sizes_that_it_passed():
    def function(n, *, COST):
        spend(COST / 10)
        return COST == 1 and n % 16 != 0

    shared = {"key": ["n"], "bucket": {"n": tw.pow2}, "reference": lambda n: {"return": False}}
    kernel = tw.Kernel("k", tw.Python(function), space=tw.Space({"COST": [9, 1]}), **shared)
    assert [kernel.tune(n).config["COST"] for n in (126, 128)] == [9, 1]
    assert [served(kernel, n) for n in (126, 127, 128)] == [("stored", 9), ("stored", 9), ("stored", 1)]
    assert [kernel(126), kernel(127), kernel(128)] == [False] * 3


def test_a_search_in_which_everything_timed_out_does_not_keep_the_kernel_from_serving():
    def make(**options):
        source = tw.Python(lambda n, COST: time.sleep(COST))
        return tw.Kernel("k", source, space=tw.Space({"COST": [60]}), key=["n"], **options)

    with pytest.raises(tw.TuningError, match="timeout"):
        make(timeout=0.05)(1)
    assert served(make()) == ("default", 60)


def test_a_table_s_failures_count_against_guesses(tmp_path):
    rows = (HERE, 2, 9, 0.5, "ok"), (HERE, 1, 9, "", "wrong_result")
    path = table(tmp_path / "t.csv", *rows, header="device,problem.n,config.COST,time_ms,status")
    assert [served(pacer(databases=[path]), n) for n in (1, 3)] == [("default", 1), ("nearest", 9)]


def test_a_guess_is_dropped_once_the_problem_is_tuned(project):
    kernel = tw.Kernel(
        "k", tw.Python(lambda V: spend(V / 10) or V), space=tw.Space({"V": [9, 1]}), check=False
    )
    answers = []
    for mode in "serve", "serve", "tune", "serve":
        with tw.options(mode=mode):
            answers.append(kernel())
    assert (answers, project.tunewell("show", "--misses", "--json").json) == ([9, 9, 1, 1], [])


def test_a_served_call_that_nothing_can_be_built_for_is_a_miss_too(caplog):
    kernel = tw.Kernel(
        "absent", tw.C("void absent(long n) {}", compiler="no-such-cc"), space=tw.Space({}), mode="serve"
    )
    with pytest.raises(tw.Error, match="no-such-cc"):
        kernel(1)
    assert '"kernel": "absent"' in caplog.text


def test_a_server_leaves_the_garbage_collector_nothing_for_each_new_size(caplog):
    """Full collections would otherwise come every few thousand calls, and hold one up for tens of ms."""
    caplog.set_level(logging.ERROR, "tunewell")
    kernel, x = saxpy(), ones(9000)

    def objects_after(sizes):
        for n in sizes:
            kernel(n, 0.0, x[:n], x[:n].copy())
        garbage = gc.collect()
        return len(gc.get_objects()), garbage

    gc.disable()
    try:
        with tw.options(mode="serve"):
            (before, _), (after, garbage) = (objects_after(range(n, n + 400)) for n in (5000, 6000))
    finally:
        gc.enable()
    assert after - before < 200 and garbage < 200
