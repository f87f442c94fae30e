"""In mode `background` no call waits for a search, and the winner takes over when there is one."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from fake_clock import TAKES, spend
from projects import call_until, call_until_tuned, finish

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.tuning import background

pytestmark = pytest.mark.usefixtures("primed")

# STEP=3 is the fastest, but drops a remainder. Of the right ones, STEP=4 wins.
BUMP = """
int bump(long n, const float *x, float *y) {
    for (long i = 0; i < (STEP == 3 ? n - 1 : n); i++) y[i] += x[i];
    takes(STEP == 3 ? 0.1 : 0.25 + (STEP - 4) * (STEP - 4));
    return 0;
}
"""
DATA = np.random.default_rng(0).normal(size=2048).astype(np.float32)
STEPS = tw.Space({"STEP": [1, 2, 3, 4, 5]})


@pytest.fixture(autouse=True)
def _in_the_background():
    tw.configure(mode="background")
    yield
    background.stop_all()


def in_python(n, x, y, *, STEP):
    spend(0.1 if STEP == 3 else 0.25 + (STEP - 4) ** 2)
    y[: n - (STEP == 3)] += x[: n - (STEP == 3)]


def bump(language="C", space=STEPS, **keywords):
    source = tw.C(TAKES + BUMP) if language == "C" else tw.Python(in_python, outputs=["y"])
    return tw.Kernel("bump", source, space=space, **keywords)


def call(kernel, n=1024):
    """Each call must have the effect of exactly one run."""
    kernel(n, x := DATA[:n].copy(), y := np.ones(n, np.float32))
    assert np.array_equal(y, 1 + x)


def stored(home):
    return [each.config for each in open_database(home).decisions()]


@pytest.mark.parametrize("reference", [None, lambda n, x, y: {"y": x + y}])
@pytest.mark.parametrize("language", ["C", "Python"])
def test_a_miss_is_served_at_once_and_the_winner_takes_over(language, reference, home, spent):
    call(kernel := bump(language, reference=reference))
    assert (spent("trials"), spent("misses")) == (0, 1)
    call_until_tuned(lambda: call(kernel))
    assert (stored(home), spent("trials"), spent("searches")) == ([{"STEP": 4}], 5, 1)
    decision = kernel.resolve(1024, DATA[:1024], np.ones(1024, np.float32))
    assert (decision.config, decision.origin) == ({"STEP": 4}, "stored")
    assert [each.status for each in decision.measurements].count("wrong_result") == 1


def test_calls_are_warm_again_afterwards(monkeypatch):
    kernel = bump("Python")
    call_until_tuned(lambda: call(kernel))
    monkeypatch.setattr("tunewell.runtime.tunable.answer_for", None)
    call(kernel)


def test_no_candidate_is_compiled_by_the_calling_thread(monkeypatch):
    from tunewell.backends.c.program import CProgram

    threads, variant = {}, CProgram.variant

    def noted(self, config, *others):
        threads.setdefault(config["STEP"], threading.get_ident())
        return variant(self, config, *others)

    monkeypatch.setattr(CProgram, "variant", noted)
    kernel = bump()
    call_until_tuned(lambda: call(kernel))
    assert [step for step, thread in threads.items() if thread == threading.get_ident()] == [1]
    assert len(threads) == 5


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("language", ["C", "Python"])
def test_no_array_of_the_callers_is_kept_between_calls(language, make):
    kernel = bump(language, reference=lambda n, x, y: {"y": x + y})

    def checked():
        arrays = make(DATA), make(np.ones_like(DATA))
        kernel(len(DATA), *arrays)
        references = list(map(weakref.ref, arrays))
        del arrays
        assert [each() for each in references] == [None, None]

    call(kernel)
    gc.disable()
    try:
        call_until_tuned(checked)
    finally:
        gc.enable()


def test_the_sizes_of_one_bucket_share_a_search(home, spent):
    kernel, sizes = bump(key=["n"], bucket={"n": tw.pow2}), iter(np.resize([1024, 600, 777, 1000], 10**6))
    call_until_tuned(lambda: call(kernel, int(next(sizes))))
    assert (stored(home), spent("trials")) == ([{"STEP": 4}], 5)


def test_a_large_space_gets_the_search_that_mode_tune_gives(home, tmp_path):
    kernel = bump("Python", tw.Space({"STEP": range(4, 100)}, default={"STEP": 50}), budget=12)
    call_until_tuned(lambda: call(kernel))
    with tw.options(mode="tune", home=tmp_path):
        call(kernel)
    tried = [
        {each.config["STEP"] for each in open_database(path).measurements()} for path in (home, tmp_path)
    ]
    assert tried[0] == tried[1] and len(tried[0]) == 12 and stored(home) == stored(tmp_path)


def test_it_can_be_reproducible(home):
    def scaled(x, *, WAY):
        spend(3 - WAY)
        return x / np.float32(3) if WAY < 2 else x * np.float32(1 / 3)

    kernel = tw.Kernel("scaled", tw.Python(scaled), space=tw.Space({"WAY": [0, 1, 2]}), reproducible=True)
    call_until_tuned(lambda: np.testing.assert_array_equal(kernel(DATA), DATA / np.float32(3)))
    assert stored(home) == [{"WAY": 1}]


def test_a_search_that_fails_warns_once_and_the_program_goes_on(home, spent):
    kernel = bump(reference=lambda n, x, y: 1 / 0)
    with pytest.warns(UserWarning, match="could not be tuned in the background.*ZeroDivisionError") as caught:
        call_until_tuned(lambda: call(kernel))
        call(kernel)
    assert (len(caught), stored(home), spent("searches")) == (1, [], 1)


def test_it_adopts_the_decision_of_a_process_that_was_quicker(home, monkeypatch):
    monkeypatch.setattr(background, "_LOOK_SECONDS", 0)
    call(kernel := bump("Python"))
    call_until(lambda: list(open_database(home).measurements()), lambda: call(kernel))
    with tw.options(mode="tune"):
        call(bump("Python"))
    call_until_tuned(lambda: call(kernel))
    assert stored(home) == [{"STEP": 4}]


def test_many_threads_may_call_meanwhile(home, spent):
    kernel, errors = bump(), []

    def keep_calling():
        try:
            call_until(lambda: (home / "results").exists() and stored(home), lambda: call(kernel))
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=keep_calling) for _ in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert (errors, stored(home), spent("trials")) == ([], [{"STEP": 4}], 5)


def test_exit_does_not_wait_for_a_compile_and_leaves_none_running(project):
    project.with_answer()
    stuck = f'case "$*" in *DELAY=0*|*DELAY=1*) echo $$ > {project.folder}/pid; exec sleep 600;; esac'
    script = """
        from kernels import answer
        while not os.path.exists("pid") or not open("pid").read().strip():
            answer(1)
            time.sleep(0.002)
        say()
    """
    ran = finish(project.start(script, CC=project.compiler(stuck), TUNEWELL_MODE="background"))
    assert (ran.status, "Traceback" in ran.err, ran.warnings) == (0, False, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(int((project.folder / "pid").read_text()), signal.SIGCONT)


def test_the_next_process_resumes(project):
    script = """
        from tunewell.tuning import slices
        from kernels import answer
        slices._SLICE_SECONDS = 0
        while tw.stats()["trials"] < 2 and answer.resolve(1).origin != "stored":
            time.sleep(0.002)
        say(answer.resolve(1).config if tw.stats()["searches"] else None)
    """
    runs = [project.with_answer().python(script, TUNEWELL_MODE="background") for _ in range(2)]
    assert [(each["trials"], each["value"]) for each in runs] == [(2, None), (1, {"DELAY": 0})]


def test_a_forked_child_tunes_by_itself(project):
    script = """
        from kernels import answer
        answer(1)
        if not (child := os.fork()):
            while answer.resolve(1).origin != "stored":
                time.sleep(0.002)
            say(answer.resolve(1).config)
            os._exit(0)
        sys.exit(os.waitpid(child, 0)[1])
    """
    assert project.with_answer().python(script, TUNEWELL_MODE="background")["value"] == {"DELAY": 0}
