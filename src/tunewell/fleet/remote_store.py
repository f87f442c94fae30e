"""The client's databases as a tuner sees them: what was sent with an assignment, and a way to send back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from tunewell.catalog.home import Home
from tunewell.catalog.layers import Catalog, WritableLayer
from tunewell.core.errors import BuildError
from tunewell.core.options import Options
from tunewell.core.records import Measurement, Problem, StoredDecision
from tunewell.fleet.messages import Assignment, Measured, unpacked
from tunewell.solvers.configs import Configs
from tunewell.store.memory import MemoryStore
from tunewell.toolchain.binaries import Binary, BinaryCache

_PLACE = Path("the client's store")


class RemoteStore(WritableLayer):
    """Measurements leave at once. A decision waits, so that it arrives with its binaries."""

    def __init__(self, home: Home, assignment: Assignment, send: Callable[[object], None]) -> None:
        super().__init__(home, _PLACE)
        self._send = send
        self._trials_before = assignment.trials_before
        self._records = MemoryStore(
            _PLACE, (record for part in unpacked(b"".join(assignment.known)) for record in part)
        )
        self._added: list[Measurement] = []
        self.disagreements = assignment.disagreements
        self.has_published = self.supersedes = False

    def all_decisions(self, kernel: str) -> list[StoredDecision]:
        return self.decisions(kernel)

    def measurements(self, kernel: str, device: str | None, problem: Problem) -> list[Measurement]:
        own = [*self.disagreements, *self._added]
        added = [each for each in own if device in (None, each.device) and each.problem == problem]
        return super().measurements(kernel, device, problem) + added

    def add(self, measurements: Sequence[Measurement]) -> None:
        self._added += measurements
        self._send(Measured(self.renumbered(measurements)))

    def renumbered(self, measurements: Sequence[Measurement]) -> Sequence[Measurement]:
        """Each piece of a search counts its trials from 1."""
        return [
            each._replace(notes={**each.notes, "trial": each.notes["trial"] + self._trials_before})
            if self._trials_before and "trial" in each.notes
            else each
            for each in measurements
        ]

    def publish(self, decision: StoredDecision, *, supersede: bool) -> StoredDecision:
        self.has_published, self.supersedes = True, supersede
        return self.hold(decision)

    def hold(self, decision: StoredDecision) -> StoredDecision:
        return self._records.publish(decision, supersede=True)

    def pending(self, key: str, patience: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _store(self) -> MemoryStore:
        return self._records


class TrackedBinaries(BinaryCache):
    """The worker's own cache, which notes the binaries that the client may need for a bundle."""

    def __init__(self, home: Home) -> None:
        super().__init__(home.path, home.wrote)
        self._support: dict[str, Binary] = {}
        self._noted: dict[str, Binary] | None = None
        self._sent: set[str] = set()

    def get(self, key: str) -> Binary | None:
        binary = super().get(key)
        return binary and self._note(key, binary)

    def build_once(self, key: str, build: Callable[[], Binary], still_true: Callable[[], bool]) -> Binary:
        return self._note(key, super().build_once(key, build, still_true))

    def _note(self, key: str, binary: Binary) -> Binary:
        if "build" not in binary.about:
            self._support[key] = binary
        elif self._noted is not None:
            self._noted[key] = binary
        return binary

    def unsent(self, configs: Configs, catalog: Catalog, decision: StoredDecision) -> dict[str, Binary]:
        """Those that a bundle of this decision would hold."""
        if not configs.declaration.compiled:
            return {}
        noted: dict[str, Binary] = {}
        self._noted = noted
        for config in decision.config, *(config for config, _ in decision.alternatives):
            if (point := configs.domain.valid_point(config)) is not None:
                with contextlib.suppress(BuildError):
                    configs.variant(configs.domain.config(point), catalog.shelf())
        self._noted = None
        unsent = {key: each for key, each in (noted | self._support).items() if key not in self._sent}
        self._sent.update(unsent)
        return unsent


def catalog_of(options: Options, store: RemoteStore, binaries: TrackedBinaries) -> Catalog:
    catalog = Catalog(options._replace(databases=()), (), (), store)
    catalog.home.binaries = binaries
    return catalog
