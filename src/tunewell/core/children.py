"""Starts, watches and ends child processes. Each leads a process group, so that its own children end with it.

A `Child` runs one Python function and exchanges messages with its parent. It is spawned, not forked, since a
forked process hangs in OpenMP once its parent has used that. It never imports `__main__`.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import importlib
import marshal
import os
import selectors
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tunewell.core.state import in_forked_child, starting_process

if TYPE_CHECKING:
    from subprocess import Popen

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_MAIN = "from tunewell.core.children import _main; _main(*sys.argv[1:4])"
_HEADER_BYTES = 8
_MOST_FILES = 8
_LONGEST_SECONDS = 1e6  # A socket refuses a time limit that is much longer.
_EXITING_SECONDS = 2.0


def start_process(command: Sequence[str], **options: Any) -> Popen[bytes]:
    """Start a process with no input, on all usable cores. `options` must give it a group of its own."""
    # Imported here, since a child imports this module too and must start quickly.
    import subprocess

    from tunewell.core.device import unpin

    with starting_process():
        process: Popen[bytes] = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    unpin(process.pid)
    return process


def end_group(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)


class Supervisor:
    """Leaving its block ends every process that work inside the block still waits for, as after Ctrl-C.

    It covers other threads too, if they run in a copy of the block's context.
    """

    def __init__(self) -> None:
        self.groups: set[int] = set()
        self.is_over = False

    def __enter__(self) -> None:
        self._token = _supervisors.set((*_supervisors.get(), self))

    def __exit__(self, *_: object) -> None:
        self.end()
        _supervisors.reset(self._token)

    def end(self) -> None:
        """Any thread may end the work early."""
        with starting_process():  # A process that is being started is listed first.
            self.is_over = True
            for group in list(self.groups):
                end_group(group)


_supervisors: contextvars.ContextVar[tuple[Supervisor, ...]] = contextvars.ContextVar("above", default=())


def start_supervised(command: Sequence[str], **options: Any) -> Popen[bytes]:
    """Start a process and list it with the supervisors in one step. Call `unsupervise` once it is done."""
    with starting_process():
        if any(each.is_over for each in _supervisors.get()):
            raise InterruptedError("The work was interrupted.")
        process = start_process(command, process_group=0, **options)
        _supervise(process.pid)
    return process


def _supervise(group: int) -> None:
    for each in _supervisors.get():
        each.groups.add(group)
        if each.is_over:
            end_group(group)


def unsupervise(group: int) -> None:
    for each in _supervisors.get():
        each.groups.discard(group)


class Channel:
    """One end of a connection that carries open files and whatever `marshal` can write."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    def send(self, message: Any, files: Sequence[int] = ()) -> None:
        data = marshal.dumps(message)
        header = len(data).to_bytes(_HEADER_BYTES, "little")
        if files:
            socket.send_fds(self._socket, [header], files)
            header = b""
        self._socket.sendall(header + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> tuple[Any, list[int]]:
        """The next message and its files. Raises `EOFError` if the other side is gone."""
        header, files, _, _ = socket.recv_fds(self._socket, _HEADER_BYTES, _MOST_FILES)
        header += self._read(_HEADER_BYTES - len(header))
        return marshal.loads(self._read(int.from_bytes(header, "little"))), files

    def wait(self, seconds: float) -> bool:
        """Whether, within `seconds`, a message arrives or the other side goes."""
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(min(seconds, _LONGEST_SECONDS)))

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (piece := self._socket.recv(min(count - len(data), 1 << 20))):
                raise EOFError
            data += piece
        return bytes(data)


class Died(Exception):
    """A child ended by itself. A negative `status` is a signal; None means that it only stopped answering."""

    def __init__(self, status: int | None, last_words: str) -> None:
        cause = f"it exited with status {status}"
        if status is not None and status < 0:
            cause = signal.strsignal(-status) or f"signal {-status}"
        super().__init__(cause)
        self.status, self.last_words = status, last_words


class Child:
    """A process that runs `function`, given as "module:name", with the `Channel` to its parent.

    It dies with its parent, and a fork of the parent leaves it alone. Raises `OSError` if it cannot start.
    `output` says what becomes of its standard error: "keep" holds it for `Died`, and "show" passes it on,
    with its standard output. A `bare` child skips `site`, to start sooner.
    """

    @starting_process()  # A fork must not copy the child's ends, or its death would go unnoticed.
    def __init__(
        self,
        function: str,
        *,
        output: Literal["drop", "keep", "show"] = "drop",
        bare: bool = True,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        from subprocess import DEVNULL

        if not sys.executable:
            raise FileNotFoundError("Python does not know its own executable")
        places = [os.path.abspath(place) for place in sys.path if isinstance(place, str)]
        flags, places = (["-S", "-P"], [_ROOT, *places]) if bare else (["-P"], [*places, _ROOT])
        program = f"import sys; sys.path{' +=' if bare else '[:] ='} sys.argv[4:]; {_MAIN}"
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            descriptor = theirs.enter_context(their_socket).fileno()
            self._errors, errors = None, None if output == "show" else DEVNULL
            if output == "keep":
                self._errors, errors = os.pipe()
                ours.callback(os.close, self._errors)
                theirs.callback(os.close, errors)
                for end in self._errors, errors:
                    os.set_blocking(
                        end, False
                    )  # A talkative child loses words, and never waits for a reader.
            self.process = start_process(
                [sys.executable, *flags, "-c", program, function, str(descriptor), str(os.getpid()), *places],
                env=environment,
                stdout=2 if output == "show" else DEVNULL,
                stderr=errors,
                pass_fds=[descriptor],
                start_new_session=True,
            )
            self._files = ours.pop_all()
        self._channel = Channel(self._socket)
        self.is_alive = True  # It has not been ended, though it may have died unnoticed.
        _children.add(self)

    def send(self, message: Any, seconds: float = _LONGEST_SECONDS, files: Sequence[int] = ()) -> None:
        """Raises `Died` or `TimeoutError`. After any exception the child has been ended."""
        with self._exchanging(seconds):
            self._channel.send(message, files)

    def receive(self, seconds: float = _LONGEST_SECONDS) -> Any:
        """The child's next message. It raises as `send` does."""
        with self._exchanging(seconds):
            return self._channel.receive()[0]

    def ask(self, message: Any, seconds: float, files: Sequence[int] = ()) -> Any:
        """Send a message and return the answer. It raises as `send` does."""
        self._read_errors()  # What it said earlier would not explain a death now.
        with self._exchanging(seconds):
            self._channel.send(message, files)
            return self._channel.receive()[0]

    def wait(self, seconds: float) -> bool:
        """Whether, within `seconds`, `receive` has something to return or raise. It ends nothing."""
        return not self.is_alive or self._channel.wait(seconds)

    def is_running(self) -> bool:
        return self.is_alive and self.process.poll() is None

    def end(self) -> None:
        """Kill its group, and wait for it."""
        if self.is_alive:
            if self.process.returncode is None:  # Otherwise its id may be another process's by now.
                end_group(self.process.pid)
            self._close()
            self.process.wait()

    @contextlib.contextmanager
    def _exchanging(self, seconds: float) -> Iterator[None]:
        try:
            self._socket.settimeout(min(seconds, _LONGEST_SECONDS))
            _supervise(self.process.pid)
            yield
        except BaseException as error:
            if isinstance(error, EOFError | OSError | ValueError) and not isinstance(error, TimeoutError):
                raise self._death() from None
            self.end()
            raise
        finally:
            unsupervise(self.process.pid)

    def _death(self) -> Died:
        from subprocess import TimeoutExpired

        if self.is_alive and self.process.returncode is None:
            with contextlib.suppress(TimeoutExpired):
                self.process.wait(_EXITING_SECONDS)
                end_group(self.process.pid)  # What it started may still run.
        died = Died(self.process.returncode, self._read_errors().strip()[-300:])
        self.end()
        return died

    def _read_errors(self) -> str:
        if self._errors is None or not self.is_alive:
            return ""
        try:
            return os.read(self._errors, 1 << 16).decode(errors="replace")
        except BlockingIOError:
            return ""

    def _close(self) -> None:
        self.is_alive = False
        self._files.close()


_children: weakref.WeakSet[Child] = weakref.WeakSet()
_inherited: list[Child] = []


@atexit.register
def _end_all() -> None:
    for child in list(_children):
        child.end()


@in_forked_child
def _disown() -> None:
    for child in list(_children):
        if child.is_alive:
            child._close()
            _inherited.append(child)  # Collecting it would warn that its process still runs.


def _main(function: str, descriptor: str, parent: str) -> None:
    """Where a child starts."""
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    end = socket.socket(fileno=int(descriptor))
    end.set_inheritable(False)
    module, _, name = function.partition(":")
    try:
        getattr(importlib.import_module(module), name)(Channel(end))
    except (EOFError, ConnectionError):  # The parent is gone, or has no more use for it.
        os.killpg(0, signal.SIGKILL)


def _die_with(parent: int) -> None:
    # Linux's own signal for this follows the parent's thread, which may end long before the parent.
    while os.getppid() == parent:
        time.sleep(0.25)
    os.killpg(0, signal.SIGKILL)
