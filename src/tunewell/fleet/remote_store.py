"""The client's databases as a tuner sees them: what came with an assignment, and what is to go back."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tunewell.catalog.home import Home
from tunewell.catalog.layers import Catalog, WritableLayer
from tunewell.core.errors import BuildError
from tunewell.core.options import Options
from tunewell.core.records import Build, Measurement, Problem, StoredDecision
from tunewell.fleet.messages import News
from tunewell.solvers.configs import Configs, Offer
from tunewell.store.memory import MemoryStore
from tunewell.store.protocol import Listing
from tunewell.toolchain.binaries import Binary, BinaryCache

_PLACE = Path("the client's store")
_NEWS_SECONDS = 1.0  # Sending wakes the worker, which may disturb a timing, so it is done seldom.


class RemoteStore(WritableLayer):
    """For one assignment. A long search sends its measurements ahead, and the rest go with its answer."""

    def __init__(self, options: Options, known: Sequence[bytes], send: Callable[[News], None]) -> None:
        home, self.binaries = _tracked_home(options.home, options.cache_limit)
        super().__init__(home, _PLACE)
        self._records = MemoryStore(_PLACE, (record for part in known for record in pickle.loads(part)))
        self._send, self._sent, self._sent_at = send, 0, time.monotonic()
        self.added: list[Measurement] = []
        self.has_published = self.supersedes = False

    def listing(self, kernel: str, build: Build) -> Listing:
        return self._listed(kernel, build)

    def measurements(self, kernel: str, device: str | None, problem: Problem) -> list[Measurement]:
        added = [each for each in self.added if device in (None, each.device) and each.problem == problem]
        return super().measurements(kernel, device, problem) + added

    def add(self, measurements: Sequence[Measurement]) -> None:
        self.added += measurements
        if time.monotonic() - self._sent_at > _NEWS_SECONDS:
            self._send(News(self.take_unsent()))

    def take_unsent(self) -> list[Measurement]:
        unsent, self._sent, self._sent_at = self.added[self._sent :], len(self.added), time.monotonic()
        return unsent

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
        self._support: dict[str, Binary] = {}  # Those of no variant, such as the launcher, and Triton's.
        self._variants: dict[str, Binary] | None = None  # They are noted only while `unsent` runs.
        self._sent: set[str] = set()

    def get(self, key: str) -> Binary | None:
        binary = super().get(key)
        return binary and self._note(key, binary)

    def build_once(self, key: str, build: Callable[[], Binary], still_true: Callable[[], bool]) -> Binary:
        return self._note(key, super().build_once(key, build, still_true))

    def put(self, key: str, binary: Binary) -> None:
        super().put(key, self._note(key, binary))

    def _note(self, key: str, binary: Binary) -> Binary:
        if "build" not in binary.about or "triton" in binary.about:
            self._support[key] = binary
        elif self._variants is not None:
            self._variants[key] = binary
        return binary

    def unsent(self, configs: Configs, catalog: Catalog, decided: Offer) -> dict[str, Binary]:
        """Those that a bundle of this decision would hold, and that the client has not been sent yet."""
        if not (decision := decided.decision):
            return {}
        self._variants = {}
        for config in decision.config, *(config for config, _ in decision.alternatives):
            if configs.declaration.compiled and (point := configs.domain.valid_point(config)) is not None:
                with contextlib.suppress(BuildError):
                    configs.variant(configs.domain.config(point), catalog.shelf())
        noted, self._variants = self._variants | self._support, None
        unsent = {key: each for key, each in noted.items() if key not in self._sent}
        self._sent.update(unsent)
        return unsent


@functools.cache
def _tracked_home(path: Path, limit: int | None) -> tuple[Home, TrackedBinaries]:
    """It lasts as long as the process, which loads each support binary only once."""
    home = Home(path, limit)
    home.binaries = binaries = TrackedBinaries(home)
    return home, binaries
