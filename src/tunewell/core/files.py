"""Files that processes and users share: written whole, checked before use, and safe to load code from.

Home's default place is here too, since any write may be the one that creates it with its permissions.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunewell.core.errors import FormatError, refuse_newer, warn_once

# Marks a file that is still being written. One that is left over is safe to delete.
PARTIAL_SUFFIX = ".partial"
_ATTEMPTS = 12

_USUAL_SCRATCH_ROOTS = ("/tmp", "/var/tmp", "/dev/shm")

NOT_FOR_EVERYONE = 0o775  # The umask decides about the group, so that a team can share a home.
_PRIVATE = 0o700
_NAME = "tunewell"
_NOWHERE = Path(os.devnull, _NAME)  # Nothing can be read or made there.

named_homes: set[Path] = set()  # Those that options have named in this process.


def discard(path: str | Path) -> None:
    """Delete a file if that can be done: failed clean-up never fails a call."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def delete(path: str | Path) -> None:
    """Delete a file, or raise. Another process may have been first."""
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def attempts() -> Iterator[bool]:
    """For an operation that a network mount may fail for a moment. Yields whether this try is the last."""
    for attempt in range(_ATTEMPTS + 1):
        yield attempt == _ATTEMPTS
        if attempt > 2:
            time.sleep(0.001 * attempt)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With its missing parents, which allow no more than it does."""
    if not os.path.isdir(folder):
        mode &= mode_for(folder)
        if folder.parent != folder and not os.path.lexists(folder.parent):
            make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)


@contextlib.contextmanager
def naming(place: str | Path) -> Iterator[None]:
    """Makes an `OSError` name `place`, where it names a partial file or, as a failed write does, none."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(place)) from None
        raise


@contextlib.contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """An unused name next to `path`, to fill and then rename. Whatever is left there is deleted."""
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        with naming(path):
            yield partial
    finally:
        discard(partial)


def write_whole(
    path: Path, data: bytes, *, replace: bool = True, durable: bool = False, is_code: bool = False
) -> bool:
    """Write `path` atomically. Without `replace` an existing file stays, and the result is False.

    `durable` waits for the disk, which only matters if the machine itself goes down. Code is never
    made world-writable, whatever the umask, since it would then not be loaded.
    """
    mode = NOT_FOR_EVERYONE if is_code else 0o777
    make_folder(path.parent, mode)
    with partial_beside(path) as partial:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o666)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not replace:
            try:
                os.link(partial, path)  # Atomic on network mounts too, and needs no lock.
                return True
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if path.exists():  # This file system has no hard links.
                    return False
        os.replace(partial, path)
    return True


def seal(kind: str, version: int, body: bytes) -> bytes:
    """`body` under one line of JSON that gives its format, version and checksum."""
    header = {"format": kind, "version": version, "sha256": hashlib.sha256(body).hexdigest()}
    return json.dumps(header).encode() + b"\n" + body


def unseal(kind: str, version: int, data: bytes, place: str | Path) -> bytes:
    """The body that `seal` was given. Any other bytes are a `FormatError` that names `place`."""
    line, _, body = data.partition(b"\n")
    try:
        header = json.loads(line[:4096])
        found = header["version"] if header["format"] == kind else None
    except (ValueError, TypeError, KeyError, RecursionError):
        found = None
    refuse_newer(place, kind, found, version)
    if found != version:
        raise FormatError(f"{place}: line 1 is not the header of a {kind} file. Delete or restore the file.")
    if data != seal(kind, version, body):
        raise FormatError(f"{place}: its content does not match its checksum. Delete or restore the file.")
    return body


def is_world_writable(path: Path) -> bool:
    return bool(_mode(path) & stat.S_IWOTH)


def exposure(path: Path, status: os.stat_result) -> Path | None:
    """The world-writable file or folder through which any user could have put the file `path` there.

    Folders such as /tmp are above many a sound file, so they count only where the file may be a stranger's.
    """
    if status.st_mode & stat.S_IWOTH:
        return path
    is_ours = status.st_uid in (0, os.geteuid())
    is_the_teams = is_ours or status.st_gid in (os.getegid(), *os.getgroups())
    for spelling in dict.fromkeys([path.absolute(), Path(os.path.realpath(path))]):
        for height, folder in enumerate(spelling.parents):
            if (mode := _mode(folder)) & stat.S_IWOTH:
                # In a sticky folder anyone can add an entry, but only its owner can replace one.
                is_sticky = bool(mode & stat.S_ISVTX)
                is_safe = (is_sticky and is_ours) if height == 0 else (is_sticky or is_the_teams)
                if not is_safe:
                    return folder
    return None


def bundle_refusal(path: Path) -> str | None:
    """Why the binaries of this bundle must not be used, with the remedy. None if they may be."""
    try:
        place = exposure(path, path.stat())
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})."
    if place is None:
        return None
    remedy = "run `chmod o-w` on it" if place == path else "move it to a folder that is not world-writable"
    return (
        f"Any user can write to {place}, so no binary is taken from {path}. "
        f"If you trust the bundle, {remedy}."
    )


def scratch_root(preferred: Sequence[str] = ()) -> str:
    """Where to make a temporary folder for code: the first place in which nobody else could swap it."""
    import tempfile

    usual = tempfile.gettempdir()
    for root in *preferred, usual, *_USUAL_SCRATCH_ROOTS:
        real = Path(os.path.realpath(root))
        modes = [_mode(folder) & (stat.S_IWOTH | stat.S_ISVTX) for folder in (real, *real.parents)]
        if stat.S_IWOTH not in modes and os.access(real, os.W_OK | os.X_OK):
            return str(real)
    raise PermissionError(errno.EPERM, "Any user can replace what is in it, as it has no sticky bit", usual)


def _mode(path: str | Path) -> int:
    try:
        return os.stat(path).st_mode
    except OSError:
        return 0


def default_home() -> Path:
    """In the user's cache folder. With none, as in many containers, in the temporary folder."""
    if home := _in_cache_folder():
        return home
    home = _in_temporary_folder()
    outcome = f"results are kept in {home}" if home != _NOWHERE else "nothing is kept when this process ends"
    # The topic is that of a home that cannot be written, so that there is one warning in all.
    warn_once(
        ("unusable", str(home)),
        f"HOME is not set, and user {os.getuid()} has no home folder, so {outcome}. "
        "Set TUNEWELL_HOME to a folder that lasts.",
    )
    return home


def mode_for(folder: Path) -> int:
    """The most that a new folder may allow. Any writer may be the first to need a home."""
    if folder.name.startswith(_NAME):  # This spares other folders the look-ups.
        home = _in_cache_folder()
        if os.path.realpath(folder) == os.path.realpath(home) if home else folder.name == _temporary_name():
            return _PRIVATE
    return NOT_FOR_EVERYONE if folder in named_homes else 0o777


def has_cache_folder() -> bool:
    """Whether the user has one that can be written, as some libraries take for granted."""
    home = _in_cache_folder()
    return home is not None and os.access(next(filter(os.path.exists, home.parents)), os.W_OK)


def _in_cache_folder() -> Path | None:
    import platformdirs

    with contextlib.suppress(RuntimeError):  # Older versions return a path that starts with `~` instead.
        if (home := platformdirs.user_cache_path(_NAME, appauthor=False)).is_absolute():
            return home
    return None


def _in_temporary_folder() -> Path:
    """Its name can be guessed, so it is taken at once, and used only while it is this user's alone."""
    import tempfile

    with contextlib.suppress(OSError):
        home = Path(tempfile.gettempdir(), _temporary_name())
        home.mkdir(_PRIVATE, exist_ok=True)
        status = home.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return home
    return _NOWHERE


def _temporary_name() -> str:
    return f"{_NAME}-{os.geteuid()}"
