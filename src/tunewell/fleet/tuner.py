"""The process that tunes for one client on one worker."""

from __future__ import annotations

import gc
import os
import queue
import signal
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunewell.catalog.home import Home
from tunewell.core.device import host_device
from tunewell.core.errors import Error, TunewellWarning
from tunewell.core.options import configure, current_options, options
from tunewell.fleet.hosting import OUTBOX, RUNNING
from tunewell.fleet.kernel_files import below
from tunewell.fleet.messages import (
    BATCH_SECONDS,
    Assignment,
    Done,
    KernelSpec,
    Kind,
    Ready,
    Setup,
    Unable,
    Warned,
    packed,
    unpacked,
)
from tunewell.fleet.remote_store import RemoteStore, TrackedBinaries, catalog_of
from tunewell.fleet.watching import WatchedConfigs
from tunewell.measure.executors import FatalCrash
from tunewell.measure.watchdog import when_stuck
from tunewell.runtime.arguments import configs_for, device_for
from tunewell.runtime.finder import load_kernels, namesake
from tunewell.runtime.offline import Task, decide, failure_of, modes_of, propose, try_share
from tunewell.runtime.tunable import Tunable
from tunewell.toolchain.commands import TIMED_OUT


def serve(descriptor: int, folder: str) -> None:
    pipe, inbox = Connection(descriptor), queue.SimpleQueue[bytes]()
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    when_stuck.append(lambda: os._exit(TIMED_OUT))
    tuner = _Tuner(Path(folder), next(unpacked(inbox.get())))
    while True:
        assignments, started = next(unpacked(inbox.get())), time.monotonic()
        tuner.load_once()
        for assignment in assignments:
            tuner.run(assignment)
            if time.monotonic() - started > 2 * BATCH_SECONDS:  # The rest may be as slow, so others share it.
                break
        pipe.send_bytes(b"")


def _listen(pipe: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            inbox.put(pipe.recv_bytes())
    finally:
        os.killpg(0, signal.SIGKILL)  # The worker is gone. This process leads a group of its own.


class _Tuner:
    def __init__(self, folder: Path, setup: Setup) -> None:
        self._setup, self._folder = setup, folder / "files"
        self._outbox = os.open(folder / OUTBOX, os.O_WRONLY | os.O_APPEND)
        self._running = os.open(folder / RUNNING, os.O_WRONLY)
        self._kernels: list[Tunable | None] = []
        self._homes: dict[Path, tuple[Home, TrackedBinaries]] = {}
        self._last_run = ""
        self._forward_warnings()

    def load_once(self) -> None:
        if self._kernels:
            return
        specs = self._setup.specs
        try:
            loaded = self._load()
        except (Error, OSError) as error:
            self._send(Ready([Unable(str(error), host_device().key)] * len(specs)))
            raise SystemExit(1) from None
        self._kernels = [namesake(loaded, each.name, each.module) for each in specs]
        self._send(Ready(list(map(_kind_of, self._kernels, specs))))
        gc.freeze()  # What is loaded stays, so no collection need walk it.

    def _load(self) -> list[Tunable]:
        named, modules, files = self._setup[:3]
        if files:
            files.unpack(self._folder)
            os.chdir(below(self._folder, files.working_folder))
            sys.path[:0] = [str(below(self._folder, each)) for each in files.search_path]
        configure(progress=False)
        return load_kernels(named and self._moved(named), list(map(self._moved, modules)))

    def _moved(self, place: str) -> str:
        files, name = self._setup.files, os.path.normpath(place)
        return str(below(self._folder, name)) if files and name in files.contents else place

    def run(self, assignment: Assignment) -> None:
        started, settings = time.monotonic(), dict(self._setup.specs[assignment.kernel].options)
        settings["selectors"] = list(map(self._moved, settings["selectors"]))
        kernel = self._kernels[assignment.kernel]
        assert kernel is not None
        try:
            with options(**settings, mode="tune", inherit=False), modes_of(assignment.problem):
                done = self._done(assignment, kernel)
        except Exception as error:
            if isinstance(error.__cause__, FatalCrash):
                os._exit(1)  # Only a new process can use the GPU again, and it goes on without that config.
            task = Task(kernel, assignment.problem, assignment.layout)
            done = Done(assignment.number, failure=failure_of(error, task))
        self._note_running("")
        self._send(done._replace(seconds=time.monotonic() - started))

    def _done(self, assignment: Assignment, kernel: Tunable) -> Done:
        settings = current_options(kernel._declaration.options)
        if (place := settings.home) not in self._homes:
            home = Home(place, settings.cache_limit)
            self._homes[place] = home, TrackedBinaries(home)
        home, binaries = self._homes[place]
        store = RemoteStore(home, assignment, self._send)
        catalog = catalog_of(settings, store, binaries)
        configs = configs_for(kernel, assignment.problem, assignment.layout, catalog)
        configs = WatchedConfigs(assignment.fatal, self._note_running, configs)
        if assignment.step == "try":
            disagreements = try_share(configs, catalog, assignment.configs, 0)
            return Done(assignment.number, disagreements=store.renumbered(disagreements))
        if assignment.step == "propose":
            proposed, disagreements = propose(configs, catalog, assignment.round_size, assignment.configs)
            return Done(assignment.number, proposed=proposed, disagreements=disagreements)
        decided = decide(configs, catalog)
        return Done(
            assignment.number,
            decided=decided,
            is_new=store.has_published,
            supersedes=store.supersedes or self._setup.again,
            binaries=binaries.unsent(configs, catalog, decided.decision),
            disagreements=store.disagreements,
        )

    def _note_running(self, config: str) -> None:
        if config != self._last_run:
            os.pwrite(self._running, config.encode() + b"\n", 0)
            self._last_run = config

    def _send(self, message: object) -> None:
        data = memoryview(packed(message))
        while data:
            data = data[os.write(self._outbox, data) :]

    def _forward_warnings(self) -> None:
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, TunewellWarning):
                self._send(Warned(str(message)))
            else:
                usual(message, category, *rest, **named)

        warnings.showwarning = show


def _kind_of(kernel: Tunable | None, spec: KernelSpec) -> Kind | Unable:
    device = host_device().key
    if kernel is None:
        return Unable("Its module does not declare it here.", device)
    try:
        device = device_for(kernel, spec.problem, spec.layout)
        return Kind(device, kernel._declaration.build, kernel._declaration.space)
    except Error as error:
        return Unable(str(error), device)
