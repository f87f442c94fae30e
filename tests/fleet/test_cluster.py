import collections
import itertools
import os
import re
import shutil
import signal
import socket
import time

import distributed
import psutil
import pytest
from clusters import Cluster
from projects import finish, wait_until

from tunewell.core.device import host_device
from tunewell.store.folder import FolderStore

# Each run leaves a line in the log. It is slower the farther V is from 3, and does what `extra` says.
LOGGED = """
import os, signal, time
import numpy as np, tunewell as tw
from fake_clock import spend
def function(n, x, *, V):
    started = time.monotonic()
    with open({log!r}, "a") as log:
        print(os.getenv("WORKER"), n, V, started, "began", file=log, flush=True)
        {extra}
        spend(0.2 if V == 3 else 3)
        time.sleep(0.003)  # One worker must not finish everything before the next has started.
        print(os.getenv("WORKER"), n, V, time.monotonic(), "ended", file=log)
    x += n
kernel = tw.Kernel(
    "logged", tw.Python(function), space=tw.Space({{"V": range({size})}}), key=["n"],
    inputs=lambda problem: (problem["n"], np.zeros(4)), {keywords})
"""
# As on a GPU after an illegal address, a candidate's failure leaves the device unusable.
SPOILING = """
from tunewell.measure.executors import FatalCrash, InCaller
def spoilt(self): raise FatalCrash("crash", "illegal address")
InCaller._require_working_gpu = spoilt
"""
Run = collections.namedtuple("Run", "worker n V time event")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, _support):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        for name in "a", "b", "pinned":
            shutil.copytree(_support, made.folder / name / "binaries")
        made.add_worker("a", "--nanny", "--nthreads", "2")
        made.add_worker("b")
        made.wait_for("a", "b")
        yield made


def logged(project, size=4, extra="pass", keywords=""):
    log = project.folder.parent / "runs"
    log.touch()
    project.write("logged.py", LOGGED.format(log=str(log), size=size, extra=extra, keywords=keywords))

    def runs(event="began"):
        lines = [line.split() for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]
        found = [Run(worker, int(n), int(v), float(time), what) for worker, n, v, time, what in lines]
        return [each for each in found if event in (None, each.event)]

    return runs


def tune(project, cluster, sizes, *words, kernel="logged.py:kernel", **environment):
    project.write("sizes.csv", "\n".join(["n", *map(str, sizes)]))
    words = ["tune", kernel, "--problems", "sizes.csv", "--scheduler", cluster.address, "--json", *words]
    return project._start(["-m", "tunewell", *words], environment)


def decisions(project):
    return list(FolderStore(project.home).decisions())


def test_the_rules_file_travels(project, cluster):
    runs = logged(project)
    project.write("rules.toml", '[kernels.logged]\nbucket = { n = "pow2" }\nbudget = 2')
    ran = finish(tune(project, cluster, [5, 7], TUNEWELL_RULES="rules.toml"))
    assert [each["problem"]["n"] for each in ran.json] == [8, 8] and len({each.V for each in runs()}) == 2


def test_files_travel_and_the_results_serve_from_a_bundle(project, cluster):
    original, moved = project.folder / "source", project.folder / "moved"
    project.with_answer(keywords=', flags=["-I", "../headers"]')
    project.write("source/headers/inner.h", "#define VALUE 42\n")
    project.write("source/package/__init__.py", "")
    project.write("source/package/sizes.py", "def of(problem): return (problem['n'],)")
    project.write("source/package/delays.txt", "2 0 1")
    (project.folder / "inner.h").unlink()
    for name in "answer.c", "outer.h":
        (project.folder / name).rename(original / "package" / name)
    project.write(
        "source/package/kernels.py",
        f"""
        import contextlib, os, pathlib, tunewell as tw
        if "WORKER" in os.environ:  # From here on, the client's disk is out of reach.
            with contextlib.suppress(OSError): os.rename({str(original)!r}, {str(moved)!r})
            assert "OMP_NUM_THREADS" not in os.environ
        def inputs(problem):
            from package import sizes
            return sizes.of(problem)
        delays = list(map(int, pathlib.Path(__file__).with_name("delays.txt").read_text().split()))
        answer = tw.Kernel("answer", tw.C("answer.c", flags=["-I", "../headers"]),
                           space=tw.Space({{"DELAY": delays}}), key=["n"], bucket={{"n": tw.pow2}},
                           inputs=inputs)
        """,
    )
    ran = finish(tune(project, cluster, [1, 7, 8, 30], kernel="package.kernels:answer", PYTHONPATH=original))
    assert (ran.status, ran.err) == (0, "")
    assert [(each["problem"]["n"], each["config"], each["origin"]) for each in ran.json] == [
        (n, {"DELAY": 0}, "stored" if at == 2 else "tuned") for at, n in enumerate([1, 8, 8, 32])
    ]
    bundled = project.tunewell("bundle", "-o", "all.zip")
    assert (bundled.status, bundled.err) == (0, "")
    code = "from package.kernels import answer; say([answer(7), answer.resolve(7).origin])"
    plain = project.python(code, PYTHONPATH=moved)
    assert (plain["value"], plain["trials"], plain["compiles"]) == ([42, "stored"], 0, 0)
    shipped = {"TUNEWELL_DATABASES": "all.zip", "TUNEWELL_HOME": "/proc/none", "TUNEWELL_MODE": "strict"}
    assert project.python(code, PYTHONPATH=moved, PATH="", **shipped)["value"] == [42, "stored"]
    assert not list(cluster.folder.glob("*.files/**/tunewell-*"))


def test_workers_share_problems_take_turns_at_one_device_and_learn_from_each_other(project, cluster):
    runs = logged(project, size=6)
    ran = finish(tune(project, cluster, range(1, 13)))
    assert [(each["problem"]["n"], each["config"]["V"]) for each in ran.json] == [
        (n, 3) for n in range(1, 13)
    ]
    assert {each.worker for each in runs()} == {"a", "b"}
    assert len({(each.worker, each.n) for each in runs()}) == 12
    events = [each.event for each in sorted(runs(None), key=lambda each: each.time)]
    assert events == ["began", "ended"] * (len(events) // 2)
    measured = FolderStore(project.home).measurements()
    first = {each.problem["n"]: each.config["V"] for each in measured if each.notes.get("trial") == 1}
    # The default runs first, as the baseline, and next comes what won for a neighbour.
    assert first[1] == 0 and [v for v, _ in itertools.groupby(e.V for e in runs() if e.n == 12)][:2] == [0, 3]
    code = "from logged import kernel; say(kernel.resolve(5, np.zeros(4)).origin)"
    assert project.python(code)["value"] == "stored"
    before = {each.problem["n"]: each.run for each in decisions(project)}
    assert [each["origin"] for each in finish(tune(project, cluster, [1], "--again")).json] == ["tuned"]
    assert [each.problem["n"] for each in decisions(project) if each.run != before[each.problem["n"]]] == [1]


@pytest.mark.parametrize(("budget", "size"), [("all", 40), (24, 500)])
def test_one_large_search_is_spread_by_configs_with_finals_on_one_worker(project, cluster, budget, size):
    runs = logged(project, size, extra="x += V == 17", keywords=f"budget={budget!r}")
    ran = finish(tune(project, cluster, [1]))
    [decision], measured = decisions(project), list(FolderStore(project.home).measurements())
    looks = [each for each in measured if "stage" not in each.notes]
    tried = size if budget == "all" else budget
    assert sorted(each.notes["trial"] for each in looks) == list(range(1, tried + 1))
    assert len({each.config["V"] for each in looks}) == decision.notes["tried"] == tried
    assert {each.worker for each in runs()} == {"a", "b"} and len({each.run for each in looks}) > 2
    assert {each.run for each in measured if "stage" in each.notes} <= {decision.run}
    if budget == "all":
        assert (ran.json[0]["config"], decision.rejected) == ({"V": 3}, [{"V": 17}])
        assert [each.config for each in looks if each.status == "wrong_result"] == [{"V": 17}]


def test_a_candidate_that_kills_its_process_runs_once_and_a_callback_that_does_is_a_finding(project, cluster):
    keywords = "reference=lambda n, x: os._exit(7) if n == 2 else {'x': x + n}, tune_on_inputs=True"
    runs = logged(
        project, extra="V == 0 and n == 1 and os.kill(os.getpid(), signal.SIGTERM)", keywords=keywords
    )
    lost = cluster.log("scheduler").count("Remove worker")
    ran = finish(tune(project, cluster, [1, 2, 3]))
    assert (ran.status, [(each["problem"]["n"], each["config"]["V"]) for each in ran.json]) == (
        1,
        [(1, 3), (3, 3)],
    )
    assert "n=2" in ran.err and "status 7" in ran.err
    assert sum((each.n, each.V) == (1, 0) for each in runs()) == 1
    failed = [each for each in FolderStore(project.home).measurements() if each.status != "ok"]
    assert {(each.problem["n"], each.config["V"], each.status) for each in failed} == {(1, 0, "crash")}
    assert cluster.log("scheduler").count("Remove worker") == lost


def test_a_candidate_that_spoils_the_device_is_a_crash_and_the_search_goes_on(project, cluster):
    runs = logged(project, extra="assert V != 1")
    project.write("logged.py", (project.folder / "logged.py").read_text() + SPOILING)
    ran = finish(tune(project, cluster, [1, 2]))
    assert (ran.status, [each["config"] for each in ran.json]) == (0, [{"V": 3}] * 2)
    failed = [each for each in FolderStore(project.home).measurements() if each.status != "ok"]
    assert {(each.problem["n"], each.config["V"], each.status) for each in failed} == {
        (n, 1, "crash") for n in (1, 2)
    }
    assert sum(each.V == 1 for each in runs()) == 2


def test_an_interrupt_ends_the_tuners_of_a_local_cluster(project):
    runs = logged(project, extra="time.sleep(100)")
    words = ["tune", "logged.py:kernel", "--problem", "n=1", "--workers", "2"]
    client = project._start(["-m", "tunewell", *words], {})
    wait_until(runs)
    started = psutil.Process(client.pid).children()
    client.send_signal(signal.SIGINT)
    assert started and finish(client).status == 130
    wait_until(lambda: not any(map(_words, started)))


@pytest.mark.real_time
def test_a_candidate_that_cannot_be_interrupted_is_a_timeout(project, cluster):
    deaf = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG]), time.sleep(600)"
    extra = f"tw.measure.watchdog._STUCK_SECONDS = 0.1; V == 1 and ({deaf})"
    runs = logged(project, extra=extra, keywords="timeout=1")
    assert finish(tune(project, cluster, [1])).json[0]["config"] == {"V": 3}
    failed = [each for each in FolderStore(project.home).measurements() if each.status != "ok"]
    assert [(each.config["V"], each.status) for each in failed] == [(1, "timeout")]
    assert sum(each.V == 1 for each in runs()) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_client_that_is_stopped_leaves_no_tuner_and_repeats_no_finished_problem(project, cluster, how):
    gate = project.folder / "client is dead"
    runs = logged(project, extra=f"while n == 4 and not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    client = tune(project, cluster, [1, 2, 3, 4])
    wait_until(lambda: any(each.n == 4 for each in runs()))
    finished = {each.problem["n"] for each in decisions(project)}
    assert len(finished) >= 2 and len(tuners()) == 2
    assert list(cluster.folder.glob("*.files/*/worker-*/tunewell-*"))
    client.send_signal(how)
    ran = finish(client)
    assert (ran.status, ran.err) == (130 if how == signal.SIGINT else -how, "")
    wait_until(lambda: not tuners() and not list(cluster.folder.glob("*.files/*/worker-*/tunewell-*")))
    gate.touch()
    before = len(runs())
    ran = finish(tune(project, cluster, [1, 2, 3, 4]))
    assert (ran.status, len(ran.json)) == (0, 4)
    assert finished.isdisjoint(each.n for each in runs()[before:])


def tuners():
    processes = psutil.Process().children(recursive=True)
    return [each for each in processes if "fleet.tuner" in " ".join(_words(each))]


def _words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_a_killed_workers_problem_moves_to_another(project, cluster):
    runs = logged(project, extra="time.sleep(60 * (os.getenv('WORKER') == 'doomed'))")
    doomed = cluster.add_worker("doomed")
    cluster.wait_for("doomed")
    client = tune(project, cluster, [1, 2, 3, 4])
    wait_until(lambda: any(each.worker == "doomed" for each in runs()))
    [tuner] = psutil.Process(doomed.pid).children()
    cluster.remove(doomed)
    ran = finish(client)
    assert (ran.status, [each["config"] for each in ran.json]) == (0, [{"V": 3}] * 4)
    wait_until(lambda: _words(tuner) == [])


def test_trials_and_warnings_arrive_while_a_search_runs(project, cluster):
    gate = project.folder / "seen"
    steps = [
        "V == 1 and tw.core.errors.warn_once('gap', 'Mind the gap.')",
        f"while V == 3 and not os.path.exists({str(gate)!r}): time.sleep(0.01)",
    ]
    hurry = "tw.fleet.remote_store._NEWS_SECONDS = 0"
    logged(project, extra="\n        ".join([hurry, *steps]))
    client = tune(project, cluster, [1])
    wait_until(lambda: {each.config["V"] for each in FolderStore(project.home).measurements()} == {0, 1, 2})
    assert not decisions(project)
    gate.touch()
    ran = finish(client)
    assert ran.status == 0 and len(re.findall(r"On tcp://\S+: Mind the gap\.", ran.err)) == 1
    trials = [each.notes.get("trial") for each in FolderStore(project.home).measurements()]
    assert sorted(filter(None, trials)) == [1, 2, 3, 4]


@pytest.mark.skipif(host_device().units < 2, reason="a pinned worker is another device only with 2 cores")
def test_each_kind_of_device_gets_its_own_decisions_and_its_own_misses(project, cluster):
    core = min(os.sched_getaffinity(0))
    pinned = cluster.add_worker("pinned", core=core)
    try:
        runs = logged(project)
        serve = """
            import logging; logging.basicConfig(filename="server.log")
            if sys.argv[1] == "5": os.sched_setaffinity(0, [int(sys.argv[2])])
            from logged import kernel
            say(kernel.resolve(int(sys.argv[1]), np.zeros(4)).origin)
        """
        for n in 5, 6:
            assert project.python(serve, n, core, TUNEWELL_MODE="serve")["misses"] == 1
        log = project.folder / "server.log"
        log.write_text(log.read_text() + log.read_text().replace('"cpu-', '"cuda-'))
        cluster.wait_for("pinned")
        ran = project.tunewell("tune", "--misses", log, "--module", "logged", "--scheduler", cluster.address)
        assert ran.status == 1 and ran.err.count("Add a worker with such a device") == 2
        assert {(each.worker == "pinned", each.n) for each in runs()} == {(True, 5), (False, 6)}
        assert project.python(serve, 5, core, TUNEWELL_MODE="strict")["value"] == "stored"
        assert not list(project.home.glob("misses/*"))
        found = finish(tune(project, cluster, [5])).json
        assert {each["device"]: each["origin"] for each in found} == {
            host_device().key: "tuned",
            host_device()._replace(units=1).key: "stored",
        }
        source = (project.folder / "logged.py").read_text()
        project.write("logged.py", f"import os; assert os.getenv('WORKER') not in ('b', 'pinned'){source}")
        ran = finish(tune(project, cluster, [5]))
        assert (ran.status, [each["origin"] for each in ran.json]) == (1, ["stored"])
        assert f"logged was tuned only on {host_device().key}" in ran.err
        assert re.search(r"The worker (\S+) took no part", ran.err)[1] in cluster.log("pinned")
    finally:
        cluster.remove(pinned)


def test_a_worker_with_another_version_is_an_error_even_while_it_is_busy(project, cluster):
    runs = logged(project)
    other = cluster.add_worker(
        "old", "--name", "old", before="import tunewell; tunewell.__version__ = '0.0.0.1'"
    )
    try:
        cluster.wait_for("old")
        with distributed.Client(cluster.address, set_as_default=False) as client:
            sleeping = client.submit(time.sleep, 600, workers=["old"])
            wait_until(lambda: any(client.processing().values()))
            ran = finish(tune(project, cluster, [1]))
            assert not sleeping.done()
    finally:
        cluster.remove(other)
    assert (ran.status, ran.out, ran.err.count("\n"), runs()) == (2, "", 1, [])
    assert "has tunewell 0.0.0.1" in ran.err


def test_an_unreachable_scheduler_is_an_error(monkeypatch):
    from tunewell import Error
    from tunewell.fleet import cluster

    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        taken.listen()
        with pytest.raises(Error, match="no answer"), cluster.connected(address):
            pass
    for wrong, message in (
        (address, "cannot be reached"),
        (address.replace("tcp", "tls"), "TLS with certificates"),
        ("head", "HOST:8786"),
        ("none.json", "no scheduler file"),
    ):
        with pytest.raises(Error, match=message), cluster.connected(wrong):
            pass


def test_a_spread_search_in_which_most_disagree_stores_no_winner_and_blames_nobody(project, cluster):
    logged(project, 40, extra="x += V > 15", keywords="budget='all'")
    ran = finish(tune(project, cluster, [1]))
    assert (ran.status, decisions(project)) == (1, []) and "24 of 40 configs" in ran.err
    assert {each.status for each in FolderStore(project.home).measurements()} == {"ok"}


def test_an_adaptive_cluster_grows_with_the_waiting_problems(project):
    # No problem finishes until there are three workers, so only those that wait can have asked for them.
    gate = project.folder / "grown"
    runs = logged(project, 2, extra=f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=project.folder.parent / "workers",
    ) as adaptive:
        adaptive.address = adaptive.scheduler_address
        adaptive.adapt(minimum=0, maximum=3, interval="100ms", target_duration="1s")
        client = tune(project, adaptive, range(1, 13))
        wait_until(lambda: len(adaptive.scheduler.workers) == 3 and runs())
        gate.touch()
        ran = finish(client)
        assert (ran.status, len(ran.json)) == (0, 12)
        wait_until(lambda: not adaptive.scheduler.tasks)


def test_a_scheduler_that_dies_is_an_error(project, tmp_path):
    runs = logged(project, extra="time.sleep(60)")
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster") as doomed:
        doomed.add_worker("a")
        client = tune(project, doomed, [1])
        wait_until(runs)
        doomed.scheduler.kill()
        ran = finish(client)
    assert (ran.status, ran.err.count("\n")) == (2, 1) and "was lost" in ran.err
