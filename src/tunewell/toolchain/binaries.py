"""The binary cache: one sealed file for each key, built once however many processes ask."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.core.errors import BuildError, FormatError, NewerFormat, warn_once, warn_unwritable
from tunewell.core.files import discard, exposure, is_world_writable, seal, unseal, write_whole

FORMAT, VERSION = "tunewell-binary", 1
_BUILDER_PATIENCE = 600.0


class Binary(NamedTuple):
    """`about` says what it is, so that a bundle can find it: `variant`, `build`, `config`, `needs`."""

    image: bytes
    about: Mapping[str, Any]


class Rejected(BuildError):
    """The compiler will say the same again, so its answer is cached as a binary is."""


class _Exposed(OSError):
    """Any user could have written this file."""


class BinaryCache:
    def __init__(self, home: Path, wrote: Callable[[int], None] = lambda size: None) -> None:
        self._home, self._wrote = home, wrote
        self.folder = home / "binaries"

    def refusal(self) -> str | None:
        """Why no binary is loaded from this cache or kept in it, with the remedy. None if they are."""
        if not (places := [str(each) for each in (self._home, self.folder) if is_world_writable(each)]):
            return None
        return (
            f"Any user can write to {' and '.join(places)}, so binaries there are not used, and each process "
            f"builds its own. Run `chmod o-w` on that and delete {self.folder}, or set TUNEWELL_HOME "
            "to another folder."
        )

    def is_writable(self) -> bool:
        nearest = next(filter(os.path.exists, (self.folder, *self.folder.absolute().parents)))
        return os.access(nearest, os.W_OK) and not self._is_refused()

    def put(self, key: str, binary: Binary) -> None:
        """For what another tool has built. Nothing is lost if it cannot be kept, so that gives no warning."""
        if self.is_writable():
            self._put(key, binary)

    def _is_refused(self) -> bool:
        if refusal := self.refusal():
            warn_once(("exposed", self._home), refusal)
        return refusal is not None

    def get(self, key: str) -> Binary | None:
        if self._is_refused():
            return None
        path = self.folder / key
        try:
            binary = self._decode(path)
        except _Exposed:
            if is_world_writable(path):
                discard(path)
            return None
        except OSError:
            return None
        except NewerFormat as error:
            warn_once(("newer binaries", self._home), str(error))
            return None
        except FormatError:
            warn_once(("damaged", path), f"The cached binary {path} is damaged, so it will be built again.")
            discard(path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # The least recently used go first.
        if "rejected" in binary.about:
            raise Rejected(binary.about["rejected"])
        return binary

    def build_once(self, key: str, build: Callable[[], Binary], still_true: Callable[[], bool]) -> Binary:
        """What `build` makes, or another process made meanwhile. It is kept if the key is `still_true`."""
        from tunewell.core.claims import claim
        from tunewell.core.device_lock import is_held

        if self._is_refused():
            return build()
        with claim(self._home / "pending" / key, 0 if is_held() else _BUILDER_PATIENCE):
            if binary := self.get(key):
                return binary
            try:
                binary = build()
            except Rejected as error:
                if still_true():
                    self._put(key, Binary(b"", {"rejected": str(error)}))
                raise
            if still_true():
                self._put(key, binary)
            return binary

    def notes(self, key: str) -> Mapping[str, Any]:
        """What `keep_notes` left. Notes only save time, so a fault gives none, and no warning."""
        with contextlib.suppress(OSError, FormatError):
            return {} if self.refusal() else self._decode(self.folder / key).about
        return {}

    def keep_notes(self, key: str, notes: Mapping[str, Any]) -> None:
        """They replace earlier notes, so `key` must hold the package's version. The file has no image."""
        with contextlib.suppress(OSError):
            if not self.refusal():
                write_whole(self.folder / key, _encoded(Binary(b"", notes)), is_code=True)

    def _put(self, key: str, binary: Binary) -> None:
        data = _encoded(binary)
        try:
            write_whole(self.folder / key, data, replace=False, is_code=True)
        except OSError as error:
            warn_unwritable(self._home, "home", error)
        else:
            self._wrote(len(data))

    def __iter__(self) -> Iterator[Binary]:
        """Every sound binary, the most recently used last."""
        if not self.folder.exists() or self._is_refused():
            return
        used = {}
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.folder):
                with contextlib.suppress(OSError):
                    used[Path(entry.path)] = entry.stat().st_mtime_ns
        for path in sorted(used, key=lambda path: (used[path], path)):
            with contextlib.suppress(OSError, FormatError):
                if (binary := self._decode(path)).image:
                    yield binary

    def _decode(self, path: Path) -> Binary:
        with open(path, "rb") as file:
            if place := exposure(path, os.fstat(file.fileno())):
                message = f"Any user can write to {place}, so the cached binary {path.name} is not used."
                warn_once(("exposed", self._home), f"{message} Such binaries are built again.")
                raise _Exposed
            about, _, image = unseal(FORMAT, VERSION, file.read(), path).partition(b"\n")
        return Binary(image, json.loads(about))


def _encoded(binary: Binary) -> bytes:
    return seal(FORMAT, VERSION, json.dumps(binary.about).encode() + b"\n" + binary.image)


class Shelf(NamedTuple):
    """Everywhere that a binary may come from."""

    cache: BinaryCache
    shipped: Callable[[str], Binary | None] = lambda variant: None  # From a bundle, if it can run here.
    shipped_first: bool = False  # The decision came with its binary, so no compiler is asked.
    seconds: float = 600.0  # For one compile.
    mode: str = "tune"  # It says whether a compile is unwelcome, and whether a call may be made to wait.
    is_background: bool = False  # The program may exit during the compile, and must not have to wait for it.
