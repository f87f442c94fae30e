"""The databases of a running program, in order of priority. A broken one costs a warning, never the call."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from tunewell.catalog.home import Home
from tunewell.catalog.open import kind_of, open_database, open_store
from tunewell.core.device import current_key, stored_keys
from tunewell.core.errors import Error, FormatError, warn_once, warn_unwritable
from tunewell.core.files import bundle_refusal, discard
from tunewell.core.options import Options
from tunewell.core.records import Build, Measurement, Problem, StoredDecision, digest
from tunewell.core.state import ForkSafeLock
from tunewell.store.codec import AnyRecord
from tunewell.store.folder import FolderStore
from tunewell.store.protocol import Database, Listing, Store
from tunewell.toolchain.binaries import Binary, Shelf

if TYPE_CHECKING:
    from tunewell.catalog.bundle import Bundle

_ROOM_FOR_A_RECORD = 1024
_LEAST_COMPILE_SECONDS = 10.0

# A folder does not show that another process has written to it. Its listing is trusted for this many times
# what it cost, so that reading it again takes little of any process's time.
_LISTING_LIFE = 200
_CHEAP_SECONDS = 0.1
_MOST_LISTINGS = 1024


class _KeptListing(NamedTuple):
    listing: Listing
    signature: object
    expires: float
    is_cheap: bool


_ListingName = tuple[Path, tuple[str, ...], str, Build]
_listings: dict[_ListingName, _KeptListing] = {}
_listers: dict[_ListingName, ForkSafeLock] = collections.defaultdict(ForkSafeLock)
_opened: dict[tuple[Path, tuple[str, ...]], tuple[object, Database | FormatError]] = {}
_stores: dict[Path, Store] = {}
# What could not be written to a store, or must not be yet, lasts as long as the process.
_held: dict[Path, Store] = {}


class Layer:
    """A read-only database. Records that name no kernel are every kernel's."""

    def __init__(self, path: Path, names: tuple[str, ...] = ()) -> None:
        self.path, self._names = path, names

    def decisions(
        self, kernel: str, device: str | None = None, problem: Problem | None = None
    ) -> list[StoredDecision]:
        return list(self._read(StoredDecision, kernel, device, problem))

    def listing(self, kernel: str, build: Build) -> Listing:
        """For guesses, which may be a little out of date. It is the same object until it is read again."""
        name = self.path, self._names, kernel, build
        with _listers[name]:  # Threads that listed it side by side would each hold a copy.
            return self._current_listing(name, kernel, build)

    def _current_listing(self, name: _ListingName, kernel: str, build: Build) -> Listing:
        signature, started = self.signature, time.monotonic()
        known = _listings.get(name)
        if known and known.signature == signature and started < known.expires:
            return known.listing
        listing = self._listed(kernel, build)
        cost = time.monotonic() - started
        expires = math.inf if os.path.isfile(self.path) else started + _LISTING_LIFE * cost
        if len(_listings) >= _MOST_LISTINGS:
            _listings.clear()
            _listers.clear()
        _listings[name] = _KeptListing(listing, signature, expires, cost < _CHEAP_SECONDS)
        return listing

    def _listed(self, kernel: str, build: Build) -> Listing:
        with contextlib.suppress(Error, OSError):  # Reading it in full will say what is wrong.
            database, *others = self._databases()
            if not others and (skimmed := database.skim(_stored_names(kernel), build)):
                return skimmed
        return Listing.of(self._read(StoredDecision, kernel, None, None), build)

    def measurements(self, kernel: str, device: str | None, problem: Problem) -> list[Measurement]:
        return list(self._read(Measurement, kernel, device, problem))

    def lacks(self, problem: Problem) -> bool:
        with contextlib.suppress(Error, OSError):  # Reading it will say what is wrong.
            return all(database.lacks(problem) for database in self._databases())
        return False

    @property
    def bundle(self) -> Bundle | None:
        with contextlib.suppress(Error, OSError):
            for database in self._databases():
                if database.is_bundle:
                    return cast("Bundle", database)
        return None

    @property
    def signature(self) -> object:
        """Changes when a file does."""
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _databases(self) -> Iterable[Database]:
        signature, place = self.signature, (self.path, self._names)
        if place not in _opened or _opened[place][0] != signature:
            try:
                _opened[place] = signature, open_database(self.path, names=self._names)
            except FormatError as fault:
                # Only a bundle is slow to refuse, and an error of the system may be gone next time.
                if kind_of(self.path) != "bundle" or isinstance(fault.__context__, OSError):
                    raise
                _opened[place] = signature, type(fault)(*fault.args)  # A traceback would keep the data alive.
        if isinstance(opened := _opened[place][1], FormatError):
            raise type(opened)(*opened.args)
        return [opened]

    def _read(
        self, kind: type[AnyRecord], kernel: str, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        """Records under a card's former keys are given its present one."""
        keys = (None,) if device is None else stored_keys(device)
        try:
            for database, key in ((database, key) for database in self._databases() for key in keys):
                for name in _stored_names(kernel):
                    for each in database.select(kind, name, key, problem):
                        # What is stored under a bare function's name counts only if no run of ours made it.
                        if name in (kernel, "") or not each.run:
                            present = current_key(each.device)
                            yield each if present == each.device else each._replace(device=present)
        except (Error, OSError) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        cause = error if isinstance(error, Error) else f"{self.path} cannot be read ({error})."
        warn_once(
            ("unusable", str(self.path)),
            f"{cause} This database is passed over, and the others still answer.",
        )


def _stored_names(kernel: str) -> list[str]:
    """Triton's own files name a kernel without its module."""
    return list(dict.fromkeys([kernel, "", kernel.rpartition(".")[2]]))


class WritableLayer(Layer):
    def __init__(self, home: Home, store: Path | None) -> None:
        super().__init__(store or home.path)
        self.home, self._option = home, "store" if store else "home"
        self._trouble: Exception | None = None

    def add(self, measurements: Sequence[Measurement]) -> None:
        try:
            self._store().add(measurements)
        except (Error, OSError) as error:
            self._complain(error)
            self._memory().add(measurements)
        self._wrote(len(measurements))

    def publish(self, decision: StoredDecision, *, supersede: bool) -> StoredDecision:
        self._drop_cheap_listings()
        for key in stored_keys(decision.device):
            discard(self.home.miss_path(decision.kernel, key, decision.problem))
        try:
            standing = self._store().publish(decision, supersede=supersede)
        except (Error, OSError) as error:
            self._complain(error)
            return self._memory().publish(decision, supersede=supersede)
        if self.path in _held:
            self.hold(standing)
        self._wrote(1)
        return standing

    def hold(self, decision: StoredDecision) -> StoredDecision:
        """Publish to this process alone."""
        self._drop_cheap_listings()
        return self._memory().publish(decision, supersede=True)

    def pending(self, key: str, patience: float) -> contextlib.AbstractContextManager[None]:
        """Marks a problem as being tuned, beside the store, which is what the processes that wait share."""
        from tunewell.core.claims import claim
        from tunewell.core.device_lock import is_held

        try:
            is_folder = isinstance(self._store(), FolderStore)
        except (Error, OSError):
            is_folder = True
        name = digest(key)
        mark = (
            self.path / "pending" / name
            if is_folder
            else self.path.with_name(f".{self.path.name[:80]}.{name}.pending")
        )
        return claim(mark, 0 if is_held() else patience)

    def _drop_cheap_listings(self) -> None:
        for name, listing in list(_listings.items()):
            if name[0] == self.path and listing.is_cheap:
                _listings.pop(name, None)

    def _store(self) -> Store:
        if self.path not in _stores:
            _stores[self.path] = FolderStore(self.path) if self._option == "home" else open_store(self.path)
        return _stores[self.path]

    def _memory(self) -> Store:
        from tunewell.store.memory import MemoryStore

        return _held.setdefault(self.path, MemoryStore(self.path))

    def _databases(self) -> Iterable[Database]:
        if self.path in _held:
            yield _held[self.path]
        yield self._store()

    def _wrote(self, records: int) -> None:
        if self.path == self.home.path:
            self.home.wrote(records * _ROOM_FOR_A_RECORD)

    def require_sound(self) -> None:
        """For a command whose whole point is to store something, and so must not go on without the store."""
        try:
            next(self._store().decisions("", "", {}), None)
        except OSError as error:
            self._trouble = error
        if self._trouble:
            raise Error(
                f"Nothing can be stored in {self.path}: {self._trouble}. "
                f"Point TUNEWELL_{self._option.upper()} at a place that can be written."
            )

    def _complain(self, error: Exception) -> None:
        self._trouble = error
        warn_unwritable(self.path, self._option, error)


class Catalog:
    """All that one kernel can draw on. `names` are its own spellings, for tables that change their case."""

    def __init__(
        self,
        options: Options,
        shipped: Sequence[Path],
        names: tuple[str, ...],
        store: WritableLayer | None = None,
    ) -> None:
        self.options = options
        self.store = store or WritableLayer(Home(options.home, options.cache_limit), options.store)
        self.home = self.store.home
        self.application = [Layer(path, names) for path in options.databases]
        self.layers = [*self.application, self.store, *(Layer(path, names) for path in shipped)]

    @property
    def bundles(self) -> list[Bundle]:
        return [bundle for layer in self.layers if layer is not self.store and (bundle := layer.bundle)]

    def shelf(self, shipped_first: bool = False) -> Shelf:
        shelf = Shelf(self.home.binaries, self._shipped, shipped_first, mode=self.options.mode)
        timeout = self.options.timeout
        return shelf._replace(seconds=max(timeout, _LEAST_COMPILE_SECONDS)) if timeout else shelf

    def _shipped(self, variant: str) -> Binary | None:
        for bundle in self.bundles:
            if binary := bundle.binary(variant):
                if not (refusal := bundle_refusal(bundle.path)):
                    return binary
                warn_once(("exposed", bundle.path), refusal)
        return None
