"""The process that tunes for one client on one worker."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewell.catalog.layers import Catalog
from tunewell.core.children import Channel
from tunewell.core.device import host_device
from tunewell.core.errors import Error, TunewellWarning
from tunewell.core.options import Options, configure, current_options, options
from tunewell.core.records import canonical
from tunewell.fleet.kernel_files import below
from tunewell.fleet.messages import (
    BATCH_SECONDS,
    Assignment,
    Death,
    Done,
    KernelSpec,
    Kind,
    News,
    Setup,
    Unable,
    packed,
)
from tunewell.fleet.namesakes import namesake
from tunewell.fleet.remote_store import RemoteStore
from tunewell.measure import crashes
from tunewell.measure.executors import FatalCrash
from tunewell.measure.watchdog import when_stuck
from tunewell.runtime.arguments import configs_for, device_for
from tunewell.runtime.finder import load_kernels
from tunewell.runtime.offline import Failure, Task, decide, failure_of, modes_of, propose, try_share
from tunewell.runtime.tunable import Tunable
from tunewell.toolchain.commands import TIMED_OUT


def serve(channel: Channel) -> None:
    """Answer each list of assignments, and an empty list with this worker's kind for each kernel."""
    when_stuck.append(lambda: os._exit(TIMED_OUT))
    (setup, files, crash_note), _ = channel.receive()
    tuner = _Tuner(channel, pickle.loads(setup), Path(files), Path(crash_note))
    gc.freeze()  # What is loaded stays, so no collection need walk it.
    while True:
        assignments, started = pickle.loads(channel.receive()[0]), time.monotonic()
        if not assignments:
            tuner.send("answer", tuner.kinds())
        for assignment in assignments:
            answer = tuner.run(assignment)
            if isinstance(answer, Death):
                return tuner.send("last answer", answer)
            tuner.send("answer", answer)
            if time.monotonic() - started > 2 * BATCH_SECONDS:  # The rest may be as slow, so others share it.
                break
        tuner.send("end", None)


class _Tuner:
    def __init__(self, channel: Channel, setup: Setup, files: Path, crash_note: Path) -> None:
        self._channel, self._setup, self._files, self._crash_note = channel, setup, files, crash_note
        self._forward_warnings()
        self._kernels: Sequence[Tunable | str]  # For each spec, its kernel or why there is none.
        try:
            loaded = self._load()
            self._kernels = [
                namesake(loaded, each.name, each.module, each.layout)
                or "Its module does not declare it here."
                for each in setup.specs
            ]
        except (Error, OSError) as error:
            self._kernels = [str(error)] * len(setup.specs)

    def send(self, tag: str, message: object) -> None:
        self._channel.send((tag, packed(message)))

    def kinds(self) -> list[Kind | Unable]:
        return list(map(_kind_of, self._kernels, self._setup.specs))

    def run(self, assignment: Assignment) -> Done | Death:
        if isinstance(kernel := self._kernels[assignment.kernel], str):
            return Done(Failure(kernel))
        started, chosen = time.monotonic(), dict(self._setup.specs[assignment.kernel].options)
        chosen["selectors"] = list(map(self._moved, chosen["selectors"]))
        with options(**chosen, mode="tune", inherit=False):
            settings = current_options(kernel._declaration.options)
            store = RemoteStore(settings, assignment.known, functools.partial(self.send, "news"))
            try:
                with crashes.supervised(self._crash_note, assignment.blamed), modes_of(assignment.problem):
                    done = _carry_out(assignment, kernel, settings, store)
            except Exception as error:
                if isinstance(fatal := error.__cause__, FatalCrash):  # Only a new process can use the GPU.
                    self.send("news", News(store.take_unsent()))
                    crashed = [canonical(each.config) for each in store.added if each.status == "crash"]
                    return Death(fatal.reason, 1, crashes.name_of(crashed[-1]) if crashed else "")
                done = Done(failure_of(error, Task(kernel, assignment.problem, assignment.layout)))
        return done._replace(measurements=store.take_unsent(), seconds=time.monotonic() - started)

    def _load(self) -> list[Tunable]:
        named, modules, files, _, rules = self._setup
        if files:
            files.unpack(self._files)
            os.chdir(below(self._files, files.working_folder))
            sys.path[:0] = [str(below(self._files, each)) for each in files.search_path]
        configure(progress=False, rules=rules and self._moved(rules))
        return load_kernels(named and self._moved(named), list(map(self._moved, modules)))

    def _moved(self, place: str) -> str:
        """Where one of the client's files is here."""
        files, name = self._setup.files, os.path.normpath(place)
        return str(below(self._files, name)) if files and name in files.contents else place

    def _forward_warnings(self) -> None:
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, TunewellWarning):
                self.send("news", News(warning=str(message)))
            else:
                usual(message, category, *rest, **named)

        warnings.showwarning = show


def _carry_out(assignment: Assignment, kernel: Tunable, settings: Options, store: RemoteStore) -> Done:
    catalog = Catalog(settings._replace(databases=()), (), (), store)
    configs = configs_for(kernel, assignment.problem, assignment.layout, catalog)
    if assignment.step == "try":
        return Done(disagreements=try_share(configs, catalog, assignment.configs, assignment.trials_before))
    if assignment.step == "propose":
        proposed, disagreements = propose(configs, catalog, assignment.round_size, assignment.configs)
        return Done(proposed=proposed, disagreements=disagreements)
    decided = decide(configs, catalog)
    binaries = store.binaries.unsent(configs, catalog, decided)
    return Done(None, decided, store.has_published, store.supersedes, binaries)


def _kind_of(kernel: Tunable | str, spec: KernelSpec) -> Kind | Unable:
    device = host_device().key
    if isinstance(kernel, str):
        return Unable(kernel, device)
    try:
        device = device_for(kernel, spec.problem, spec.layout)
        return Kind(device, kernel._declaration.build, kernel._declaration.space)
    except Error as error:
        return Unable(str(error), device)
