"""State that the threads of a process share: locks, values computed once, and the counters.

A forked child has none of its parent's other threads, so nothing here may stay locked in it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args

_P = ParamSpec("_P")
_T = TypeVar("_T")


class ForkSafeLock:
    """A re-entrant lock that is free in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def acquire(self, timeout: float = -1) -> bool:
        return self._lock.acquire(timeout=timeout)

    def release(self) -> None:
        try:  # noqa: SIM105 - this is on paths where a context manager's cost shows
            self._lock.release()
        except RuntimeError:  # The holder itself forked, and this is the child's fresh lock.
            pass

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def in_forked_child(reset: Callable[[], _T]) -> Callable[[], _T]:
    """Decorates a function that a child must run straight after a fork."""
    os.register_at_fork(after_in_child=reset)
    return reset


@in_forked_child
def _free_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


@in_forked_child
def _abandon_imports() -> None:
    """The library imports much on first use, and Python leaves a child waiting on another thread's import."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            locks.pop(name, None)
            if name in sys.modules and not imported(name):
                del sys.modules[name]


def imported(name: str) -> Any:
    """A module that the program has imported, or None. One that another thread is importing is half empty."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def lock_that_forks_wait_for() -> threading.RLock:
    """It is re-entrant, and free in the child."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
    return lock


_starting = lock_that_forks_wait_for()


@contextlib.contextmanager
def starting_process() -> Iterator[None]:
    """A fork waits for it. The child would keep the new process's pipes open, and their reader waiting."""
    with _starting:
        yield


def once(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like `functools.cache`, but threads that ask together wait for one answer."""
    answers: dict[Hashable, _T] = {}
    lock = ForkSafeLock()

    @functools.wraps(function)
    def remembered(*args: Any) -> _T:
        if args not in answers:
            with lock:
                if args not in answers:
                    answers[args] = function(*args)  # type: ignore[call-arg]
        return answers[args]

    return remembered  # type: ignore[return-value]


class lazy(Generic[_T]):
    """`cached_property` without the lock that Python 3.11 shares among all instances, and forks inherit."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value


Counter = Literal["compiles", "binary_hits", "searches", "trials", "checks", "misses"]
Event = Literal["counted", "adopted", "left", "searched", "reproduced", "missed", "matched", "misruled"]

TALLY_FILE = "_TUNEWELL_TALLY"  # `tunewell run` sets this variable. The underscore marks it as no option.

_counts: dict[str, int] = dict.fromkeys(get_args(Counter), 0)
_lock = ForkSafeLock()


def count(counter: Counter) -> None:
    with _lock:
        _counts[counter] += 1
    tally("counted", counter)


def tally(event: Event, name: str, **facts: object) -> None:
    """Tell `tunewell run` of an event, for its summary. `name` is a kernel's, a counter's or a pattern's.

    Each event is appended to a file at once, as a line of JSON, so a process that is killed still counts.
    """
    if path := os.environ.get(TALLY_FILE):
        import json

        line = json.dumps({"event": event, "name": name, "process": os.getpid(), **facts})
        # The file is never made here, since a process may outlive the command that reads it.
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            file.write(f"{line}\n".encode())


@contextlib.contextmanager
def counted(counter: Counter | None, unless: type[Exception]) -> Iterator[None]:
    """Counts the block however it ends, but for that one error."""
    try:
        yield
    except unless:
        counter = None
        raise
    finally:
        if counter:
            count(counter)


def stats() -> dict[str, int]:
    """This process's counters.

    `compiles` are candidate binaries built and `binary_hits` those found in home or a bundle.
    `searches` are searches that have ended and `trials` the candidates that they tried. `checks` were made
    outside a search. `misses` are problems that had no stored decision.
    """
    return dict(_counts)
