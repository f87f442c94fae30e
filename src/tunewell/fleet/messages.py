"""What a client, a Dask worker and that worker's tuner tell each other. All three run one version."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from tunewell.core.records import Build, Config, Measurement, Problem
    from tunewell.fleet.kernel_files import KernelFiles
    from tunewell.runtime.offline import Decided, Failure
    from tunewell.toolchain.binaries import Binary

BATCH_SECONDS = 0.5  # Quick problems go in batches of about this long, since a Dask task costs milliseconds.

_LENGTH = 8

Step = Literal["decide", "propose", "try"]


class KernelSpec(NamedTuple):
    """A kernel to tune. One that was missed on several devices has one for each."""

    name: str
    module: str
    options: Mapping[str, Any]  # The client's, which steer the search.
    # One of its problems, since a Python kernel's device is where its arguments are.
    problem: Problem
    layout: Mapping[str, Any] | None


class Setup(NamedTuple):
    """What a tuner needs to load the kernels. With no `files`, it shares the client's disk and folder."""

    named: str | None
    modules: Sequence[str]
    files: KernelFiles | None
    specs: Sequence[KernelSpec]
    again: bool


class Assignment(NamedTuple):
    number: int
    kernel: int  # its place in `Setup.specs`
    problem: Problem
    layout: Mapping[str, Any] | None
    step: Step
    known: Sequence[bytes]  # Packed lists of records: all that the search can see of the client's databases.
    fatal: Mapping[str, tuple[str, str]]  # The status and reason of each config that has ended a tuner.
    configs: Sequence[Config]  # To `try`; or for `propose`, those that were asked for before.
    round_size: int  # How many to `propose`.
    trials_before: int  # How many of the search's trials come before those to `try`.
    disagreements: Sequence[Measurement]  # With the default. They are stored only once the search is over.


class Kind(NamedTuple):
    """Workers of one kind can stand in for each other."""

    device: str
    build: Build
    space: str


class Unable(NamedTuple):
    """Why a worker cannot tune a kernel."""

    reason: str
    device: str = ""  # The kernel's there; or where that is unknown, the worker's CPU.


class Ready(NamedTuple):
    kinds: Sequence[Kind | Unable]  # For each of `Setup.specs`.


class Measured(NamedTuple):
    measurements: Sequence[Measurement]


class Warned(NamedTuple):
    text: str


class Done(NamedTuple):
    number: int
    seconds: float = 0.0
    failure: Failure | None = None
    decided: Decided | None = None
    is_new: bool = False  # Whether the decision is to be stored.
    supersedes: bool = False
    binaries: Mapping[str, Binary] = {}
    proposed: Sequence[Config] = ()
    disagreements: Sequence[Measurement] = ()


class Poll(NamedTuple):
    """What one task asks of a worker. Unless it `stops`, it also says that the last reply has been stored."""

    client: str
    assignments: bytes = b""
    seconds: float = 0.0  # The longest that the poll waits for them.
    environment: Mapping[str, str] = {}
    dead_clients: Sequence[str] = ()  # Of the same store, whose results are still on the worker.
    stops: bool = False


class Reply(NamedTuple):
    output: bytes
    is_busy: bool
    recovered: bytes = b""
    status: int | None = None  # The tuner's exit status, if it has died.
    running: str = ""  # The config that it ran last.


def packed(message: object) -> bytes:
    """One frame. Frames can be joined, and read back with `unpacked`."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (dict, (dict(mapping),))}
    pickler.dump(message)
    return file.tell().to_bytes(_LENGTH, "little") + file.getvalue()


def unpacked(frames: bytes) -> Iterator[Any]:
    return (pickle.loads(frames[start:end]) for start, end in _spans(frames))


def whole_frames(frames: bytes) -> bytes:
    """Without the last one, if that is still being written."""
    return frames[: max((end for _, end in _spans(frames)), default=0)]


def _spans(frames: bytes) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := end + _LENGTH) <= len(frames):
        if (end := start + int.from_bytes(frames[end:start], "little")) <= len(frames):
            yield start, end
