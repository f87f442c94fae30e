"""What the client and a worker's tuner send each other. Both run one version of tunewell."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from tunewell.core.records import Build, Config, Measurement, Problem
    from tunewell.fleet.kernel_files import KernelFiles
    from tunewell.measure.crashes import Blamed
    from tunewell.runtime.offline import Failure
    from tunewell.solvers.configs import Offer
    from tunewell.toolchain.binaries import Binary

BATCH_SECONDS = 0.5  # Quick assignments go in batches of about this long, since a task costs milliseconds.

# A whole search is one "decide". A spread one alternates "propose" and "try", and then decides.
Step = Literal["decide", "propose", "try"]


class KernelSpec(NamedTuple):
    """A kernel to tune. One that was missed on several devices has a spec for each."""

    name: str
    module: str
    options: Mapping[str, Any]  # The client's options that steer the search.
    problem: Problem  # Any of its problems, since a Python kernel's device is where its arguments are.
    layout: Mapping[str, Any] | None


class Setup(NamedTuple):
    """What a tuner needs to load the kernels. With no `files`, it shares the client's disk and folder."""

    named: str | None
    modules: Sequence[str]
    files: KernelFiles | None
    specs: Sequence[KernelSpec]
    rules: str | None  # The client's rules file.


class Kind(NamedTuple):
    """What a worker would tune a kernel for. Workers of one kind can stand in for each other."""

    device: str
    build: Build
    space: str


class Unable(NamedTuple):
    """Why a worker cannot tune a kernel."""

    reason: str
    device: str = ""  # The kernel's device on that worker, or the worker's CPU if that is unknown.


class Assignment(NamedTuple):
    """One step of the search for one problem."""

    kernel: int  # Its index in `Setup.specs`.
    problem: Problem
    layout: Mapping[str, Any] | None
    step: Step
    known: Sequence[bytes]  # Packed lists of records: all that the tuner sees of the client's databases.
    blamed: Blamed  # The configs that have ended a tuner, and must not run again.
    configs: Sequence[Config]  # Those to try; or for "propose", those that were proposed before.
    round_size: int  # How many configs to propose.
    trials_before: int  # How many of the search's trials come before those to try.


class Done(NamedTuple):
    """The answer to an assignment that has run to its end."""

    failure: Failure | None = None
    decided: Offer | None = None
    is_new: bool = False  # Whether the decision is to be stored.
    supersedes: bool = False
    binaries: Mapping[str, Binary] = {}
    proposed: Sequence[Config] = ()
    disagreements: Sequence[Measurement] = ()  # With the default's output. Only the last step can judge them.
    measurements: Sequence[Measurement] = ()  # Those that were not sent ahead as `News`.
    seconds: float = 0.0


class Death(NamedTuple):
    """The answer to an assignment whose tuner or worker has died."""

    cause: str
    status: int | None = None  # The tuner's exit status.
    config: str = ""  # What was running, as `measure.crashes` names it.


class News(NamedTuple):
    """What a tuner sends ahead of its answer, so that the death of its worker loses little."""

    measurements: Sequence[Measurement] = ()
    warning: str = ""


def packed(message: object) -> bytes:
    """A pickle. Dask carries only such bytes, so the scheduler needs no tunewell."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (dict, (dict(mapping),))}
    pickler.dump(message)
    return file.getvalue()
