"""Cores do not sit idle while one config of a batch is slow to compile."""

import threading

import pytest

from tunewell.solvers.builds import Builds


def test_an_idle_thread_builds_spare_configs_until_the_slow_one_is_done():
    spares, enough = iter(range(2, 10**6)), threading.Event()

    def build(point):
        if point == (0,):
            assert enough.wait(60)
        elif point == (4,):
            enough.set()
        return 10 * point[0]

    built = Builds([]).run(build, [(0,), (1,)], 2, lambda: [] if enough.is_set() else [(next(spares),)])
    assert built == {(each,): 10 * each for each in range(5)}


def test_a_batch_of_one_thread_takes_no_spare_and_prepares_once():
    prepared = []
    builds = Builds([lambda: prepared.append(1)])
    for point in (0,), (1,):
        assert builds.run(sum, [point], 1, lambda: pytest.fail("it asked")) == {point: point[0]}
    assert prepared == [1]


def test_an_error_in_one_build_ends_the_threads_that_wait():
    with pytest.raises(ZeroDivisionError):
        Builds([]).run(lambda point: 1 / point[0], [(0,)], 4, list)
